"""Measures one implementation on one case, in a new process that is pinned to the case's cores."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from .monitors import CASE_VARIABLE, RESULT_PREFIX, Case

ROOT = Path(__file__).resolve().parents[2]

type Measurement = dict[str, float]  # a monitor's result, and peak_megabytes


class MeasurementError(Exception):
    """The case cannot run on this machine, or its process ended without a result."""


@dataclass(frozen=True)
class Implementation:
    label: str
    library: str = "onefile_rl"  # or sbx, stable_baselines3 or rltools
    equal_work: bool = True  # the case's sizes, rather than the library's defaults
    overrides: dict[str, Any] = field(default_factory=dict)  # further settings, by its own names
    python: str = sys.executable
    checkout: Path = ROOT  # whose algos/ is measured


def build_environment(case: Case, implementation: Implementation, cache: Path) -> dict[str, str]:
    """The environment variables of the measured process."""
    python_path = [ROOT, implementation.checkout.resolve() / "algos"]
    variables = {
        CASE_VARIABLE: json.dumps(asdict(replace(case, launch_time=time.time()))),
        "PYTHONPATH": os.pathsep.join(map(str, python_path)),
        "OMP_NUM_THREADS": str(case.core_count),
        "MKL_NUM_THREADS": str(case.core_count),
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "JAX_PLATFORMS": case.device,
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if implementation.library == "rltools":
        variables["TMPDIR"] = str(cache)  # where it keeps its build
    return os.environ | variables


def read_peak_megabytes(pid: int) -> float:
    """The peak resident memory of a live process, without its children."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) / 1024


def measure_case(case: Case, implementation: Implementation, cache: Path) -> Measurement:
    """Train until the env's monitor prints its result. Compilers keep their work in `cache`."""
    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= case.core_count <= len(cores):
        raise MeasurementError(f"--cores must be from 1 to {len(cores)}, not {case.core_count}")
    cache = cache.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    trainer_arguments = {
        "library": implementation.library,
        "equal_work": implementation.equal_work,
        "overrides": implementation.overrides,
    }
    python = os.path.abspath(implementation.python)  # resolving the symlink would leave its venv
    with (
        tempfile.TemporaryDirectory() as working_directory,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
        subprocess.Popen(
            [python, "-m", "benchmarks.timing.trainers", json.dumps(trainer_arguments)],
            cwd=working_directory,
            env=build_environment(case, implementation, cache),
            preexec_fn=lambda: os.sched_setaffinity(0, cores[: case.core_count]),
            process_group=0,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as process,
    ):
        output = []
        try:
            for line in process.stdout or ():
                if line.startswith(RESULT_PREFIX):
                    result = json.loads(line.removeprefix(RESULT_PREFIX))
                    return result | {"peak_megabytes": read_peak_megabytes(process.pid)}
                if "uncompiled" in line:
                    print(f"{implementation.label}: {line.strip()}", file=sys.stderr)
                output.append(line)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the learner and its workers
        stderr.seek(0)
        raise MeasurementError(
            f"{implementation.label} failed; is benchmarks/requirements.txt installed for "
            f"{python}?\n{''.join(output)}{stderr.read()}"
        )
