"""--track: sends a run's scalars to Weights & Biases as well as to TensorBoard."""

import os
import uuid
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from onefile_rl.datasets import InputError


class TrackingWriter(SummaryWriter):
    """A run directory keeps its W&B id in wandb.txt, so that --resume continues the same run."""

    def __init__(self, directory: Path, purge_step: int, config: dict[str, Any]) -> None:
        id_path = directory / "wandb.txt"
        run_id = id_path.read_text().strip() if id_path.exists() else uuid.uuid4().hex
        try:
            import wandb

            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "onefile-rl"),
                group=config["exp_name"],
                id=run_id,
                resume="allow",
                config=config,
            )
        except Exception as error:
            message = f"--track needs `pip install wandb` and `wandb login`: {error}"
            raise InputError(message) from error
        self.run.define_metric("*", step_metric="global_step")
        id_path.write_text(run_id)
        super().__init__(directory, purge_step=purge_step)

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        super().add_scalar(tag, scalar_value, global_step, *args, **kwargs)
        self.run.log({tag: scalar_value, "global_step": global_step})

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        self.close()
        self.run.finish(exit_code=int(error is not None))
