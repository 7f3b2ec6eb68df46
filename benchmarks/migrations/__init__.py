"""Converts checkpoints of earlier formats to the current one, in memory.

The module named after a script holds what is particular to it.
"""

import importlib
import re
from typing import Any

import numpy as np
import torch

type Checkpoint = dict[str, Any]

FORMAT_VERSION = 5
FORMAT_1_ADAM_NAMES = {
    "means": "exp_avg",
    "squares": "exp_avg_sq",
    "mean_bias": "bias_correction1",
    "square_bias": "bias_correction2",
}


def migrate_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Apply the script's `migrate_format_N`, if any, for each format from the checkpoint's on."""
    script_migrations = importlib.import_module(f".{checkpoint['algorithm']}", __name__)
    if checkpoint["format_version"] == 1:
        migrate_common_format_1(checkpoint)
    for number in range(checkpoint["format_version"], FORMAT_VERSION):
        if migrate := getattr(script_migrations, f"migrate_format_{number}", None):
            migrate(checkpoint)
    checkpoint["format_version"] = FORMAT_VERSION
    return checkpoint


def migrate_common_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["agent"] = migrate_agent(checkpoint["agent"])
    checkpoint["agent_attributes"] = {}
    numpy_state: Any = np.random.RandomState(checkpoint["step"]).get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    checkpoint["rng"] = {"torch": checkpoint["rng"], "numpy": numpy_state, "cuda": None}


def migrate_agent(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename the optimisers' entries, and add the buffers that Adam and Normalizer have gained."""
    migrated = {}
    for key, tensor in state.items():
        if match := re.fullmatch(r"(.*)adam\.(\w+)(\.\d+)?", key):
            prefix, name, index = match.groups(default="")
            key = f"{prefix}optimizer.{FORMAT_1_ADAM_NAMES[name]}{index}"
            migrated[f"{prefix}optimizer.rate_scale"] = torch.ones(())
        elif key.endswith("normalizer.std"):
            migrated[key.removesuffix("std") + "variance"] = tensor.square()
        migrated[key] = tensor
    return migrated


class ReplayColumn:
    """Columns of a format 1 replay buffer, whose rows are split into chunks.

    They are copied only by `numpy`, so that reading a large run's settings stays cheap.
    """

    def __init__(self, chunks: list[torch.Tensor], columns: slice | int) -> None:
        self.chunks = chunks
        self.columns = columns

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    def numpy(self) -> np.ndarray:
        return np.concatenate([chunk.numpy()[:, self.columns] for chunk in self.chunks])


def migrate_replay_buffer(checkpoint: Checkpoint, scalar_name: str) -> None:
    """Name the columns of a replay buffer: obs, action, next_obs, `scalar_name`, terminated."""
    if not checkpoint["buffer"]:
        return
    add_count, chunks = checkpoint["buffer"]
    obs_dim = len(checkpoint["agent"]["normalizer.mean"])
    columns: dict[str, slice | int] = {
        "obs": slice(obs_dim),
        "action": slice(obs_dim, -obs_dim - 2),
        "next_obs": slice(-obs_dim - 2, -2),
        scalar_name: -2,
        "terminated": -1,
    }
    checkpoint["buffer"] = {name: ReplayColumn(chunks, x) for name, x in columns.items()}
    checkpoint["buffer"] |= {"add_count": add_count, "start_step": checkpoint["step"] - add_count}
