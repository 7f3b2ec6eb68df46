"""Times our scripts beside SBX, Stable-Baselines3 and RLtools, and prints a Markdown table.

    pip install -r benchmarks/requirements.txt
    python benchmarks/speed.py --all
    python benchmarks/speed.py --algorithm ddpg --width 512
    python benchmarks/speed.py --contenders ours baseline --baseline ../another-checkout

The implementations are measured in rotation, each time in a new process. A case's first repeat
compiles from cold, and the later ones from the cache. Needs Linux and an idle machine.
"""

import re
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro

from onefile_rl.timing.harness import (
    ROOT,
    Implementation,
    Measurement,
    MeasurementError,
    measure_case,
)
from onefile_rl.timing.monitors import PPO_ROLLOUT_STEPS, Case

Contender = Literal[
    "ours", "ours-fp32", "ours-defaults", "baseline", "baseline-defaults", "sbx", "sb3", "rltools"
]
type Results = dict[Contender, list[Measurement]]

PAGE_PATH = ROOT / "docs" / "speed.md"
HEADER = (
    "| case | | steps/s | range | against {} | first update, cold s | cached s | peak MB |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|\n"
)
SUPPORTED_ALGORITHMS = {  # of the contenders that cannot run all four
    "ours-defaults": ("sac", "ddpg"),
    "baseline-defaults": ("sac", "ddpg"),
    "sbx": ("sac", "ddpg", "ppo"),
    "sb3": ("sac", "ddpg", "ppo"),
    "rltools": ("sac",),
}
PUBLISHED_CASES: dict[Case, tuple[Contender, ...]] = {
    Case(): ("ours", "ours-fp32", "sbx", "sb3", "rltools"),
    Case(width=64): ("ours", "sbx", "rltools"),
    Case(algorithm="ddpg"): ("ours", "ours-fp32", "sbx"),
    Case(algorithm="ppo", env_id="Hopper-v5", width=64, env_count=16, core_count=2): (
        "ours",
        "sbx",
    ),
}


@dataclass(frozen=True)
class Args:
    """Time equal work: one update of every network a step. PPO is girm.py with --beta 0."""

    all: bool = False  # time the cases of docs/speed.md, and rewrite its table
    algorithm: Literal["sac", "ddpg", "diayn", "ppo"] = "sac"  # the learner to time
    env_id: str = "HalfCheetah-v5"  # a gymnasium id
    width: int = 256  # of both hidden layers; girm.py's default is 64
    batch_size: int = 256  # transitions per gradient step
    envs: int = 1  # PPO only; girm.py's default is 16
    async_envs: bool = False  # give our scripts --async-envs; the peers step their envs in-process
    cores: int = 1  # CPU cores that each process is pinned to
    device: Literal["cpu", "cuda"] = "cpu"  # for every contender; on cuda SBX needs jax[cuda13]
    steps: int = 50  # minimum transitions in a measurement
    seconds: float = 3.0  # minimum duration of a measurement
    repeats: int = 3  # measurements of each contender
    # *-defaults have the script's default sizes and schedule instead of the case's
    contenders: tuple[Contender, ...] = ("ours", "ours-fp32", "sbx", "sb3")
    baseline: Path | None = None  # another checkout of this project, for the baseline contenders
    peer_python: str = sys.executable  # the interpreter that has the peers installed
    cache: Path | None = None  # keep compiled code here between commands; no start is then cold


def build_implementation(args: Args, contender: Contender) -> Implementation:
    match contender:
        case "ours":
            return Implementation("onefile-rl")
        case "ours-fp32":
            return Implementation("onefile-rl, fp32", overrides={"precision": "fp32"})
        case "ours-defaults":
            return Implementation("onefile-rl, defaults", equal_work=False)
        case "sbx":
            return Implementation("SBX", "sbx", python=args.peer_python)
        case "sb3":
            return Implementation("Stable-Baselines3", "stable_baselines3", python=args.peer_python)
        case "rltools":
            return Implementation("RLtools", "rltools", python=args.peer_python)
    if not (args.baseline and (args.baseline / "algos").is_dir()):
        raise MeasurementError(f"{contender} needs --baseline, a checkout that has algos/")
    if contender == "baseline":
        return Implementation("baseline", checkout=args.baseline)
    return Implementation("baseline, defaults", equal_work=False, checkout=args.baseline)


def select_cases(args: Args) -> dict[Case, tuple[Contender, ...]]:
    if args.all:
        has_native_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()  # if not, ours is fp32
        return {
            case: tuple(name for name in contenders if has_native_bf16 or name != "ours-fp32")
            for case, contenders in PUBLISHED_CASES.items()
        }
    if PPO_ROLLOUT_STEPS % args.envs or (args.envs > 1 and args.algorithm != "ppo"):
        raise MeasurementError(f"--envs must be 1, or for PPO a divisor of {PPO_ROLLOUT_STEPS}")
    for contender in args.contenders:
        if args.algorithm not in SUPPORTED_ALGORITHMS.get(contender, [args.algorithm]):
            raise MeasurementError(f"{contender} has no {args.algorithm}; give other --contenders")
    if args.device == "cuda" and "rltools" in args.contenders:
        raise MeasurementError("rltools runs only with --device cpu")
    case = Case(
        algorithm=args.algorithm,
        env_id=args.env_id,
        width=args.width,
        batch_size=args.batch_size,
        env_count=args.envs,
        async_envs=args.async_envs,
        core_count=args.cores,
        device=args.device,
    )
    return {case: args.contenders}


def measure_interleaved(args: Args, case: Case, contenders: tuple[Contender, ...]) -> Results:
    implementations = {name: build_implementation(args, name) for name in contenders}
    results: Results = {name: [] for name in contenders}
    case = replace(case, min_steps=args.steps, min_seconds=args.seconds)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for _ in range(args.repeats):
            for name, implementation in implementations.items():
                # One for each case, since rltools keeps only its latest build.
                cache_name = f"{name}-{case.algorithm}-{case.width}"
                cache = Path(args.cache or temporary_directory, cache_name)
                measurement = measure_case(case, implementation, cache)
                results[name].append(measurement)
                rate = measurement["steps_per_second"]
                print(f"{format_case(case)}, {name}: {rate:.0f} steps/s", file=sys.stderr)
    return results


def format_case(case: Case) -> str:
    hardware = "1 core" if case.core_count == 1 else f"{case.core_count} cores"
    if case.device == "cuda":
        hardware += " and a GPU"
    return f"{case.algorithm.upper()}, {case.env_id}, width {case.width}, {hardware}"


def format_rows(args: Args, case: Case, results: Results, reference: Contender) -> str:
    """Medians over the repeats. A ratio compares with `reference` in the same repeat."""
    reference_rates = [x["steps_per_second"] for x in results.get(reference, [])]
    rows: list[str] = []
    for contender, measurements in results.items():
        rates = [x["steps_per_second"] for x in measurements]
        cold_seconds, *cached_seconds = (x["startup_seconds"] for x in measurements)
        ratios = [rate / other for rate, other in zip(rates, reference_rates, strict=False)]
        cells = [
            "" if rows else format_case(case),
            build_implementation(args, contender).label,
            f"{statistics.median(rates):,.0f}",
            f"{min(rates):,.0f}-{max(rates):,.0f}",
            f"{statistics.median(ratios):.2f}x" if ratios and contender != reference else "",
            "" if args.cache else f"{cold_seconds:.1f}",
            f"{statistics.median(cached_seconds):.1f}" if cached_seconds else "",
            f"{statistics.median(x['peak_megabytes'] for x in measurements):,.0f}",
        ]
        rows.append(f"| {' | '.join(cells)} |\n")
    return "".join(rows)


def replace_table(page: str, table: str) -> str:
    """`page` with `table` instead of its own table of steps per second."""
    header = HEADER.format("SBX")
    page, match_count = re.subn(re.escape(header) + r"(\|.*\n)*", lambda _: table, page)
    if match_count != 1:
        raise MeasurementError(f"{PAGE_PATH} must have one table with the header\n{header}")
    return page


def main(args: Args) -> None:
    if min(args.steps, args.repeats, args.envs) < 1:
        raise MeasurementError("--steps, --repeats and --envs must be above 0")
    if args.all:
        replace_table(PAGE_PATH.read_text("utf-8"), "")  # to fail before the measurements
    reference: Contender = "baseline" if "baseline" in args.contenders and not args.all else "sbx"
    table = HEADER.format(build_implementation(args, reference).label)
    for case, contenders in select_cases(args).items():
        table += format_rows(args, case, measure_interleaved(args, case, contenders), reference)
    print(table, end="")
    if args.all:
        PAGE_PATH.write_text(replace_table(PAGE_PATH.read_text("utf-8"), table), "utf-8")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except MeasurementError as error:
        sys.exit(f"error: {error}")
