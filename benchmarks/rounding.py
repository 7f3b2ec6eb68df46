"""Measures how far bf16 moves the gradients of a SAC or DDPG run, at its latest checkpoint.

    python benchmarks/rounding.py runs/NAME

The same batches and noise go through the uncompiled update in fp32 and in bf16. The error is given
relative to the sampling noise that learning already has: the RMS distance of one batch's fp32
gradient from the mean of all. The bias is the part of the error that remains in that mean.
"""

import copy
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import tyro
from torch import Tensor, nn

from onefile_rl import ddpg, sac

SCRIPTS = {"sac": sac, "ddpg": ddpg}
NETWORKS = ("critic", "actor")

type Gradients = dict[str, Tensor]  # flat, by network


@dataclass(frozen=True)
class Args:
    """Compare the gradients in bf16 and in fp32."""

    runs: tyro.conf.Positional[tuple[Path, ...]]  # run directories, saved with their replay buffers
    batches: int = 100  # batches to compare on


class RelativeError(NamedTuple):
    total: float
    bias: float


def compute_gradients(
    update: Callable[..., Any], args: Any, agent: nn.Module, inputs: tuple[Any, ...], bf16: bool
) -> Gradients:
    """The gradients that `update` gives each optimiser. The agent and the RNG stay unchanged."""
    agent = copy.deepcopy(agent)
    gradients = {}

    def record_gradient(name: str) -> None:
        parameters = agent.get_submodule(name).parameters()
        gradients[name] = torch.cat([x.grad.flatten() for x in parameters if x.grad is not None])

    for name in NETWORKS:
        getattr(agent, f"{name}_optimizer").step = partial(record_gradient, name)
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        update(args, agent, *inputs)
    return gradients


def compute_relative_error(exact: Tensor, rounded: Tensor) -> RelativeError:
    """Both inputs have the shape (batches, parameters)."""
    error = rounded - exact
    noise = exact.var(0, correction=0).sum().sqrt()
    return RelativeError(
        total=float(error.square().mean(0).sum().sqrt() / noise),
        bias=float(error.mean(0).norm() / noise),
    )


def measure_run(directory: Path, batch_count: int) -> tuple[int, dict[str, RelativeError]]:
    """The checkpoint's step, and the error of each network's gradient.

    The run is resumed in a temporary directory, with each update replaced by the comparison.
    """
    checkpoint = torch.load(directory / "checkpoint.pt", "cpu", weights_only=True, mmap=True)
    name = checkpoint["algorithm"]
    if name not in SCRIPTS:
        raise ValueError(f"{directory} is a run of {name}.py, not of sac.py or ddpg.py")
    if not (checkpoint["buffer"] and checkpoint["step"]):
        raise ValueError(f"{directory} was saved without its replay buffer")
    script = SCRIPTS[name]
    update = script.update_agent
    exact: list[Gradients] = []
    rounded: list[Gradients] = []

    def compare_precisions(args: Any, agent: nn.Module, *inputs: Any) -> dict[str, Tensor]:
        exact.append(compute_gradients(update, args, agent, inputs, bf16=False))
        rounded.append(compute_gradients(update, args, agent, inputs, bf16=True))
        return {}

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        patch.object(script, "update_agent", compare_precisions),
        redirect_stdout(sys.stderr),
    ):
        args = script.Args(
            resume=str(directory),
            run_dir=temporary_directory,
            total_timesteps=checkpoint["step"] + batch_count,
            learning_starts=0,
            updates_per_step=1,
            policy_frequency=1,
            eval_episodes=0,
            save_full_state=False,
            capture_video=False,
            track=False,
            device="cpu",
            precision="fp32",
            compile=False,
        )
        script.train(args)

    errors = {
        network: compute_relative_error(
            torch.stack([gradients[network] for gradients in exact]),
            torch.stack([gradients[network] for gradients in rounded]),
        )
        for network in NETWORKS
    }
    return checkpoint["step"], errors


def main(args: Args) -> None:
    if args.batches < 2:
        raise ValueError(f"--batches must be 2 or more, not {args.batches}")
    rows = ["| run | step | critic: error, bias | actor: error, bias |", "|---|--:|--:|--:|"]
    for directory in args.runs:
        step, errors = measure_run(directory, args.batches)
        cells = [f"{error.total:.0%}, {error.bias:.0%}" for error in errors.values()]
        rows.append(f"| {directory.name} | {step:,} | {' | '.join(cells)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError, sac.RunError, ddpg.RunError) as error:
        sys.exit(f"error: {error}")
