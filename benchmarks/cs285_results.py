"""Prints the CS285 figures of docs/bc_dagger.md, with `bc_dagger.py --preset cs285`.

    python benchmarks/cs285_results.py --data cs285 --study rounds

`cs285` holds experts/TASK.pkl and demos/expert_data_TASK-v4.pkl. A cell is the learner's return as
a fraction of the expert's from the same initial states, averaged over the seeds.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from onefile_rl import bc_dagger
from onefile_rl.cs285_experts import adapt_expert
from onefile_rl.datasets import load_demonstrations
from onefile_rl.experts import load_expert

HUMANOID_SETTINGS = {  # it has no demonstrations, and needs more labels than the other tasks
    "transitions_per_round": 10_000,
    "gradient_steps": 3_000,
    "hidden_sizes": (128, 128),
    "batch_size": 256,
    "learning_rate": 1e-3,
}
TRANSITION_COUNTS = (100, 500, 2_000, 20_000)
COLUMN_NAMES = {
    "experts": ["largest error"],
    "rounds": [f"round {index}" for index in range(10)],
    "amounts": [f"{count:,} transitions" for count in TRANSITION_COUNTS],
}


def measure_relative_returns(seeds: tuple[int, ...], **settings: Any) -> list[str]:
    """The learner's return over the expert's after each round, as percentages."""
    curves = []
    for seed in seeds:
        with TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
            args = bc_dagger.Args(
                preset="cs285", seed=seed, run_dir=directory, eval_freq=1, **settings
            )
            expert_return = bc_dagger.train(args)["expert_return"]
            events = EventAccumulator(directory).Reload().Scalars("eval/episodic_return")
        curves.append([event.value / expert_return for event in events])
    return [f"{fraction:.0%}" for fraction in np.mean(curves, axis=0)]


def measure_largest_error(env_id: str, expert_path: Path, demos_path: Path) -> float:
    """How far the loaded expert is from the stored actions, both clipped to [-1, 1]."""
    with gym.make(env_id) as env:
        expert = load_expert(expert_path, env)
        demos = load_demonstrations(demos_path, env)
    return np.abs([expert(obs) for obs in demos.obs] - demos.action).max()


def main(
    data: Path,
    study: Literal["experts", "rounds", "amounts"] = "rounds",
    tasks: tuple[str, ...] = ("Ant", "HalfCheetah", "Hopper", "Walker2d"),
    seeds: tuple[int, ...] = (1, 2, 3),
) -> None:
    """Experts against their stored actions, DAgger by round, or cloning by amount of data."""
    print(f"| task | {' | '.join(COLUMN_NAMES[study])} |")
    print("|---|" + "--:|" * len(COLUMN_NAMES[study]))
    for task in tasks:
        env_id = f"{task}-v4"
        demos_path = data / "demos" / f"expert_data_{env_id}.pkl"
        with TemporaryDirectory() as directory:
            expert_path = Path(directory, "expert.pkl")
            adapt_expert(data / "experts" / f"{task}.pkl", env_id, expert_path)
            settings: dict[str, Any] = {"env_id": env_id, "expert": expert_path}
            if study == "experts":
                cells = [f"{measure_largest_error(env_id, expert_path, demos_path):.1e}"]
            elif study == "rounds":
                settings |= HUMANOID_SETTINGS if task == "Humanoid" else {"demos": demos_path}
                cells = measure_relative_returns(seeds, **settings)
            else:
                cells = []
                for count in TRANSITION_COUNTS:
                    cells += measure_relative_returns(
                        seeds, rounds=1, transitions_per_round=count, **settings
                    )
        print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
