"""Times our SAC and SBX's to a target return on one core, and prints a Markdown table.

    pip install -r benchmarks/requirements.txt
    python benchmarks/time_to_return.py --env-id Walker2d-v4 --target 3000

Each has its own defaults, except that sbx-matched is SBX with ours, as far as its options allow.
The clock starts with the process, and stops when the last ten training episodes average the target.
Each compiles from cold on the first seed. On an idle machine the two clocks agree; on a shared one,
read the CPU seconds.
"""

import sys
import tempfile
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import tyro

from onefile_rl import sac
from onefile_rl.timing.harness import Implementation, MeasurementError, measure_case
from onefile_rl.timing.monitors import Case

Contender = Literal["ours", "ours-fp32", "sbx", "sbx-matched", "sb3"]


@dataclass(frozen=True)
class Args:
    """Measure SAC's time to a return."""

    env_id: str = "HalfCheetah-v4"  # a gymnasium id
    target: float = 5_000  # the mean return of ten consecutive training episodes
    seeds: tuple[int, ...] = (1, 2, 3)  # each contender runs once with each
    minutes: float = 60  # of CPU time, after which a run is stopped
    contenders: tuple[Contender, ...] = ("ours", "sbx", "sbx-matched")  # run in this order
    peer_python: str = sys.executable  # the interpreter that has the peers installed


def convert_to_sbx_settings(args: sac.Args) -> dict[str, Any]:
    """Our settings as arguments of sbx.SAC. It normalises observations through VecNormalize.

    Precision, weight decay, annealing and the critics' mean are not matched.
    """
    update_ratio = Fraction(args.updates_per_step).limit_denominator(100)
    return {
        "gamma": args.gamma,
        "n_steps": args.n_step,
        "tau": args.tau,
        "ent_coef": f"auto_{args.initial_alpha}" if args.autotune else args.alpha,
        "learning_rate": args.policy_lr,
        "qf_learning_rate": args.q_lr,
        "policy_delay": args.policy_frequency,
        "buffer_size": args.buffer_size,
        "batch_size": args.batch_size,
        "learning_starts": args.learning_starts,
        "gradient_steps": update_ratio.numerator,
        "train_freq": update_ratio.denominator,
        "normalize_obs": args.normalize_obs != "off",
        "policy_kwargs": {
            "net_arch": {"pi": sac.get_actor_sizes(args), "qf": args.hidden_sizes},
            "layer_norm": args.layer_norm,
        },
    }


def build_implementation(args: Args, contender: Contender) -> Implementation:
    match contender:
        case "ours":
            return Implementation("onefile-rl", equal_work=False)
        case "ours-fp32":
            overrides = {"precision": "fp32"}
            return Implementation("onefile-rl, fp32", equal_work=False, overrides=overrides)
        case "sbx":
            return Implementation("SBX", "sbx", equal_work=False, python=args.peer_python)
        case "sbx-matched":
            return Implementation(
                "SBX, our settings",
                "sbx",
                equal_work=False,
                overrides=convert_to_sbx_settings(sac.Args()),
                python=args.peer_python,
            )
        case "sb3":
            return Implementation(
                "Stable-Baselines3", "stable_baselines3", equal_work=False, python=args.peer_python
            )


def main(args: Args) -> None:
    print("| | seed | reached | seconds | CPU seconds | steps | return |\n|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as cache:
        for seed in args.seeds:
            case = Case(
                env_id=args.env_id,
                seed=seed,
                target_return=args.target,
                max_cpu_seconds=60 * args.minutes,
            )
            for contender in args.contenders:
                implementation = build_implementation(args, contender)
                measurement = measure_case(case, implementation, Path(cache, contender))
                cells = [implementation.label, str(seed), "yes" if measurement["reached"] else "no"]
                for key in ("wall_seconds", "cpu_seconds", "step_count", "mean_return"):
                    cells.append(f"{measurement[key]:,.0f}")
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except MeasurementError as error:
        sys.exit(f"error: {error}")
