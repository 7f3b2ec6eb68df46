"""Runs a script with its usual flags, and prints where the wall time went. Needs Linux or macOS.

    python benchmarks/phases.py sac --total-timesteps 30000
    python benchmarks/phases.py mapo

A phase is a function that the script's `train` calls, with all that it calls in turn; importing and
compiling are counted apart. The stack is sampled, so the script may be your own edited copy.
"""

import runpy
import signal
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path
from types import FrameType

from onefile_rl.sweep import resolve_script_path

SAMPLE_INTERVAL = 0.005  # seconds
MIN_SHARE = 0.005  # of the total time, for a phase to have its own row
COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


def get_phase(frame: FrameType, script_path: str) -> str:
    """The phase of the call stack whose innermost frame is `frame`."""
    stack = [entry.f_code for entry, _ in traceback.walk_stack(frame)]
    stack.reverse()
    if any(code.co_filename.endswith(COMPILER_FILES) for code in stack):
        return "compiling"
    if any(code.co_filename.startswith("<frozen importlib") for code in stack):
        return "importing"
    is_train = [code.co_filename == script_path and code.co_name == "train" for code in stack]
    if not any(is_train):
        return "other"
    callees = stack[is_train.index(True) + 1 :]
    # The script's own function says more than a closure or a library's wrapper around it.
    own_functions = [
        code for code in callees if code.co_filename == script_path and "<" not in code.co_qualname
    ]
    candidates = own_functions + callees
    return candidates[0].co_qualname if candidates else "train"


def profile_script(path: Path, argv: list[str]) -> dict[str, float]:
    """Run the script as __main__, and return the seconds of each phase."""
    seconds: dict[str, float] = defaultdict(float)
    previous_time = time.perf_counter()

    def record_sample(_signal_number: int, frame: FrameType | None) -> None:
        # Python runs this only after a native call returns, so intervals vary in length.
        nonlocal previous_time
        now = time.perf_counter()
        elapsed_seconds = now - previous_time
        previous_time = now
        seconds[get_phase(frame, str(path)) if frame else "other"] += elapsed_seconds

    sys.argv[1:] = argv
    previous_handler = signal.signal(signal.SIGALRM, record_sample)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL, SAMPLE_INTERVAL)
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    return seconds


def format_table(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    merged_seconds: dict[str, float] = defaultdict(float)
    for phase, value in seconds.items():
        merged_seconds[phase if value >= MIN_SHARE * total else "other"] += value
    lines = [f"{total:.1f} s in all\n", "| phase | seconds | share |", "|---|--:|--:|"]
    for phase, value in sorted(merged_seconds.items(), key=lambda item: -item[1]):
        lines.append(f"| {phase} | {value:.1f} | {value / total:.1%} |")
    return "\n".join(lines)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        path = resolve_script_path(sys.argv[1])
    except ValueError as error:
        sys.exit(f"error: {error}")
    print(format_table(profile_script(path, sys.argv[2:])))


if __name__ == "__main__":
    main()
