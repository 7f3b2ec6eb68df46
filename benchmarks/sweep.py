"""Runs scripts x tasks x seeds x flag values, one run per core. Needs Linux or macOS.

    python benchmarks/sweep.py --scripts sac ddpg --seeds 1 2 --flags="--total-timesteps 1e5"
    python benchmarks/sweep.py --env-ids Hopper-v4 --vary q-lr=3e-4,1e-3 "hidden-sizes=64,64 64"

Run again, it skips the finished runs, resumes the interrupted ones, and extends any whose budget
has grown. Beside each run directory it keeps NAME.log, the output, and NAME.json, the record of the
command, commit and precision that produced the directory's checkpoint. On a Ray cluster, every node
must see the scripts and --out at the same paths.
"""

import fcntl
import hashlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tyro

TOOLS_DIRECTORY = Path(__file__).resolve().parent
IN_WHEEL = (TOOLS_DIRECTORY / "sac.py").is_file()
SCRIPTS_DIRECTORY = TOOLS_DIRECTORY if IN_WHEEL else TOOLS_DIRECTORY.parent / "algos"
BUDGET_FLAGS = {"total-timesteps", "total-updates", "rounds"}
RESERVED_FLAGS = {"env-id", "seed", "run-dir", "resume"}
MAX_RUNS = 100_000
# What a script writes before its first checkpoint. A finished run also has result.json.
UNSAVED_ATTEMPT_FILES = (
    ".lock",
    "config.json",
    "config.json.partial",
    "events.out.tfevents.*",
    "checkpoint.pt.partial",
    "videos/step-*.mp4",
    "pictures/*-*.png",
)

# Values by flag name, without the dashes. Not a `type` statement, which Ray cannot pickle by value.
Flags = dict[str, list[str]]


@dataclass(frozen=True)
class Args:
    """Train every combination, and continue where an earlier sweep into --out stopped."""

    scripts: tuple[str, ...] = ("sac",)  # names in algos/, or paths to your own copies
    env_ids: tuple[str, ...] = ()  # gymnasium ids (default: each script's own)
    seeds: tuple[int, ...] = (1, 2, 3)  # every setting runs once with each
    flags: str = ""  # for every run, as --flags="--total-timesteps 1e5 --no-compile"
    vary: tuple[str, ...] = ()  # each NAME=A,B,...; true and false stand for --NAME and --no-NAME
    out: Path = Path("runs/sweep")  # parent of the run directories
    workers: int = 0  # concurrent runs; 0 is one per core
    ray_address: str | None = None  # a Ray cluster to distribute the runs over, one per CPU
    allow_edits: bool = False  # keep and resume runs that another version of their script made


@dataclass(frozen=True)
class Script:
    path: Path
    label: str  # the start of its run directories' names
    commit: str | None
    sha256: str


@dataclass(frozen=True)
class Job:
    """One run, and the record of it that lies beside its directory."""

    script: Script
    flags: Flags
    directory: Path
    working_directory: Path
    allow_edits: bool

    def get_sidecar_path(self, suffix: str) -> Path:
        return self.directory.with_name(self.directory.name + suffix)

    def read_record(self) -> dict[str, Any]:
        return read_json(self.get_sidecar_path(".json"))

    def write_record(self, record: dict[str, Any]) -> None:
        temporary_path = self.get_sidecar_path(".partial")
        temporary_path.write_text(json.dumps(record, indent=2))
        temporary_path.replace(self.get_sidecar_path(".json"))

    def get_checkpoint_mtime(self) -> int | None:
        path = self.directory / "checkpoint.pt"
        return path.stat().st_mtime_ns if path.exists() else None

    def to_argv(self) -> list[str]:
        """The interpreter's arguments, without --run-dir or --resume."""
        argv = [os.path.relpath(self.script.path, self.working_directory)]
        if IN_WHEEL and self.script.path.parent == SCRIPTS_DIRECTORY:
            # Run by path, the package's `tasks` would shadow a user's module of that name.
            argv = ["-m", f"onefile_rl.{self.script.path.stem}"]
        for name, values in self.flags.items():
            argv += [f"--{name}", *values]
        return argv


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in `path`, or an empty one if the file does not exist."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return content


# Planning


def parse_flags(text: str) -> Flags:
    flags: Flags = {}
    for word in shlex.split(text):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            values = [value] if equals else []
            flags = override_flags(flags, {name.replace("_", "-"): values})
        elif flags:
            values.append(word)
        else:
            raise ValueError(f"--flags must begin with a flag, not {word}")
    return flags


def override_flags(flags: Flags, overrides: Flags) -> Flags:
    """`flags | overrides`, where --NAME and --no-NAME replace each other."""
    negations = {name[3:] if name.startswith("no-") else f"no-{name}" for name in overrides}
    return {name: values for name, values in flags.items() if name not in negations} | overrides


def parse_vary_options(options: tuple[str, ...]) -> list[list[tuple[str, Flags]]]:
    """An axis for each NAME in NAME=A,B: per value, its part of the directory name and its flag."""
    axes: dict[str, list[tuple[str, Flags]]] = {}
    for option in options:
        name, _, text = option.lstrip("-").partition("=")
        name = name.strip().replace("_", "-")
        values = re.findall(r"(?:\{.*?\}(?=\s*,\s*\{|\s*$)|[^,])+", text)  # JSON keeps its commas
        if not values:
            raise ValueError(f"--vary takes NAME=A,B,..., not {option}")
        for value in map(str.strip, values):
            switch = {"true": name, "false": f"no-{name}"}.get(value.lower())
            words = [value] if value.startswith("{") else value.split()
            flag: Flags = {switch: []} if switch else {name: words}
            axes.setdefault(name, []).append((f"{name}={value}", flag))
    return list(axes.values())


def resolve_script_path(name: str) -> Path:
    if Path(name).is_file():
        return Path(name).resolve()
    path = SCRIPTS_DIRECTORY / f"{name.removesuffix('.py')}.py"
    if not path.is_file():
        raise ValueError(f"{name} is neither a file nor a script in {SCRIPTS_DIRECTORY}")
    return path.resolve()


def get_script_label(path: Path, all_paths: list[Path]) -> str:
    """`sac` for algos/sac.py, and `mine-sac` for mine/sac.py."""
    stock_path = SCRIPTS_DIRECTORY / path.name
    if path == stock_path:
        return path.stem
    shares_name = any(other != path and other.stem == path.stem for other in all_paths)
    if shares_name or stock_path.is_file():
        return f"{path.parent.name}-{path.stem}"
    return path.stem


def get_commit(path: Path) -> str | None:
    """The wheel's version, the commit of the repository that tracks `path`, or None."""
    if IN_WHEEL and path.parent == SCRIPTS_DIRECTORY:
        return f"onefile-rl {version('onefile-rl')}"
    git = ["git", "-C", str(path.parent)]
    check_tracked = [*git, "ls-files", "--error-unmatch", path.name]
    if not shutil.which("git") or subprocess.run(check_tracked, capture_output=True).returncode:
        return None
    describe = [*git, "describe", "--always", "--dirty"]
    return subprocess.run(describe, capture_output=True, text=True).stdout.strip() or None


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def find_scripts(names: tuple[str, ...]) -> list[Script]:
    paths = [resolve_script_path(name) for name in names]
    return [
        Script(
            path=path,
            label=get_script_label(path, paths),
            commit=get_commit(path),
            sha256=compute_sha256(path),
        )
        for path in paths
    ]


def plan_jobs(args: Args) -> list[Job]:
    """Every run, seed by seed, so that an interrupted sweep has tried each setting."""
    scripts = find_scripts(args.scripts)
    common_flags = parse_flags(args.flags)
    output_directory = args.out.resolve()
    axes: list[Any] = [args.seeds, scripts, args.env_ids or [None], *parse_vary_options(args.vary)]
    if (run_count := math.prod(map(len, axes))) > MAX_RUNS:
        raise ValueError(f"this sweep has {run_count:,} runs; the limit is {MAX_RUNS:,}")

    jobs: dict[Path, Job] = {}
    for seed, script, env_id, *variations in itertools.product(*axes):
        flags = common_flags
        for _, flag in variations:
            flags = override_flags(flags, flag)
        if reserved := RESERVED_FLAGS & flags.keys():
            raise ValueError(f"the sweep sets --{min(reserved)}; use --env-ids, --seeds and --out")
        env_flag = {"env-id": [env_id]} if env_id else {}

        parts = [script.label, env_id, *(label for label, _ in variations), str(seed)]
        directory = output_directory / re.sub(r"[^\w.=+-]", "_", "__".join(filter(None, parts)))
        if directory in jobs:
            raise ValueError(f"two runs would share {directory}")
        jobs[directory] = Job(
            script=script,
            flags=env_flag | flags | {"seed": [str(seed)]},
            directory=directory,
            working_directory=Path.cwd(),
            allow_edits=args.allow_edits,
        )
        if error_message := find_conflict(jobs[directory]):
            raise ValueError(error_message)
    return list(jobs.values())


def find_conflict(job: Job) -> str | None:
    """An error message if the directory holds a run that `job` must neither skip nor resume."""
    record = job.read_record()
    if "flags" not in record:
        paths = [path for path in (job.directory, job.get_sidecar_path(".json")) if path.exists()]
        return f"{paths[0]} was not made by a sweep; choose another --out" if paths else None
    if not (job.directory.exists() and (record["finished"] or job.get_checkpoint_mtime())):
        return None  # no saved progress, so the run starts again

    for name in sorted(record["flags"] | job.flags):
        if name in BUDGET_FLAGS:
            if name not in job.flags:  # --resume would keep the stored budget, not the default
                return f"{job.directory} was run with --{name}; give that flag to continue it"
        elif record["flags"].get(name) != job.flags.get(name):
            return f"{job.directory} was run with another --{name}; choose another --out"

    if "script_sha256" in record:
        is_same_script = record["script_sha256"] == job.script.sha256
    else:  # a record of release 0.3 has only the script's relative path
        recorded_path = shlex.split(record["command"])[1].replace("../", "")
        is_same_script = job.script.path.as_posix().endswith(f"/{recorded_path}")
    if not (is_same_script or job.allow_edits):
        return (
            f"{job.directory} was run with other code than {job.script.path} holds now; choose "
            "another --out, or give --allow-edits to keep and resume its runs"
        )
    return None


def is_finished(job: Job) -> bool:
    """Whether the job's command has completed, and nothing has continued the run since."""
    record = job.read_record()
    if not (job.directory.exists() and record.get("finished") and record["flags"] == job.flags):
        return False
    result = read_json(job.directory / "result.json")
    return record.get("result", result) == result


# Running


def clear_unsaved_attempt(directory: Path) -> str | None:
    """Delete the logs of a run that was killed before its first checkpoint.

    If `directory` holds any other file, or is in use, delete nothing and return an error message.
    """
    files = [path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir()]
    for path in files:
        name = path.relative_to(directory)
        if not any(name.full_match(pattern) for pattern in UNSAVED_ATTEMPT_FILES):
            return f"{directory} has no checkpoint.pt to resume, but holds {name}; move it away"
    if (directory / ".lock").exists():
        with (directory / ".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return f"{directory} is in use by another process"
    shutil.rmtree(directory, ignore_errors=True)
    return None


def join_distinct(*lists: str | None) -> str:
    """Merge comma-separated lists, keeping each item's first occurrence."""
    items = [item for text in lists if text for item in text.split(", ")]
    return ", ".join(dict.fromkeys(items))


def build_record(job: Job, previous: dict[str, Any], output: str, finished: bool) -> dict[str, Any]:
    """A resumed run keeps the commits and precisions of its `previous` record beside the new."""
    precisions = re.findall(r": (bf16|fp32), \w+, \d+ thread", output)
    return {
        "flags": job.flags,
        "command": shlex.join(["python", *job.to_argv()]),
        "script": job.script.label,
        "script_sha256": job.script.sha256,
        "commit": join_distinct(previous.get("commit"), job.script.commit) or None,
        "precision": join_distinct(previous.get("precision"), *precisions),
        "finished": finished,
        "result": read_json(job.directory / "result.json"),
    }


def execute_job(job: Job, processes: list[subprocess.Popen[bytes]]) -> str | None:
    """Start or resume one run, and return an error message if it fails."""
    log_path = job.get_sidecar_path(".log")
    if not (log_path.exists() and job.script.path.exists()):
        return f"this node does not share {job.directory.parent} and {job.script.path}"
    with log_path.open("a+b", buffering=0) as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # the run inherits it, so a directory has one writer
        # Another sweep may have run this job since it was planned.
        if error_message := find_conflict(job):
            return error_message
        if is_finished(job):
            return None
        if not job.allow_edits and compute_sha256(job.script.path) != job.script.sha256:
            return f"{job.script.path} was edited while this run was queued, so it was not started"

        checkpoint_mtime = job.get_checkpoint_mtime()
        if checkpoint_mtime:
            directory_flag = "--resume"
            previous_record = job.read_record()
        elif error_message := clear_unsaved_attempt(job.directory):
            return error_message
        else:
            directory_flag = "--run-dir"
            previous_record = {}
            job.write_record(build_record(job, previous_record, "", finished=False))

        command = [sys.executable, *job.to_argv(), directory_flag, str(job.directory)]
        log.write(f"$ {shlex.join(command)}\n".encode())
        output_offset = log.tell()
        process = subprocess.Popen(command, cwd=job.working_directory, stdout=log, stderr=log)
        processes.append(process)
        succeeded = process.wait() == 0
        log.seek(output_offset)
        output = log.read().decode(errors="replace")
        # The record describes the checkpoint, so a failure that saved nothing leaves it as it was.
        if succeeded or job.get_checkpoint_mtime() != checkpoint_mtime:
            job.write_record(build_record(job, previous_record, output, finished=succeeded))

    if succeeded:
        return None
    lines = [line.strip("│ ") for line in output.splitlines() if re.search(r"\w", line)]
    return f"exit {process.returncode}: {lines[-1] if lines else 'no output'}"


def run_locally(jobs: list[Job], worker_count: int) -> Iterator[tuple[Job, str | None]]:
    """Yields each job as it ends, with its error message if it failed."""
    processes: list[subprocess.Popen[bytes]] = []
    with ThreadPoolExecutor(worker_count or os.process_cpu_count()) as pool:
        pending = {pool.submit(execute_job, job, processes): job for job in jobs}
        try:
            for future in as_completed(pending):
                yield pending[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.terminate()  # a run saves its checkpoint on SIGTERM


def run_on_ray(jobs: list[Job], address: str) -> Iterator[tuple[Job, str | None]]:
    """A run whose node is lost resumes from its checkpoint on another."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with ray.init(address, log_to_driver=False):
        execute_remotely: Any = ray.remote(num_cpus=1, max_retries=3)(execute_job)
        pending = {execute_remotely.remote(job, []): job for job in jobs}
        while pending:
            (ready,), _ = ray.wait(list(pending))
            try:
                error_message = ray.get(ready)
            except ray.exceptions.RayError as error:
                error_message = str(error)
            yield pending.pop(ready), error_message


def run_sweep(args: Args) -> dict[str, str]:
    """Returns the error message of each run that failed, by its directory's name."""
    if args.workers < 0:
        raise ValueError(f"--workers must be 0 or more, not {args.workers}")
    planned_jobs = plan_jobs(args)
    jobs = [job for job in planned_jobs if not is_finished(job)]
    print(f"{len(jobs)} to run, {len(planned_jobs) - len(jobs)} finished before", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        job.get_sidecar_path(".log").touch()  # shows a Ray node that it shares --out

    if args.ray_address:
        outcomes = run_on_ray(jobs, args.ray_address)
    else:
        outcomes = run_locally(jobs, args.workers)
    failures = {}
    for job, error_message in outcomes:
        status = f"FAILED, {error_message}" if error_message else "finished"
        print(f"{job.directory.name}: {status}", flush=True)
        if error_message:
            failures[job.directory.name] = error_message
    return failures


def parse_args(argv: list[str]) -> Args:
    """Parse the command line. Repeats of a list option or of --flags accumulate."""
    other_words: list[str] = []
    accumulated: dict[str, list[str]] = {}
    values = other_words
    for previous_word, word in itertools.pairwise(["", *argv]):
        option, equals, value = word.partition("=")
        option = option.replace("_", "-")
        if previous_word == "--flags" or not re.match(r"--|-h$", word):
            values.append(word)
        elif option in ("--scripts", "--env-ids", "--seeds", "--vary", "--flags"):
            values = accumulated.setdefault(option, [])
            values += [value] if equals else []
        else:
            values = other_words
            values.append(word)

    merged_argv = [*other_words, f"--flags={' '.join(accumulated.pop('--flags', []))}"]
    for option, values in accumulated.items():
        merged_argv += [option, *values]
    return tyro.cli(Args, args=merged_argv)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failures = run_sweep(parse_args(sys.argv[1:]))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues the sweep.")
    if failures:
        sys.exit(f"{len(failures)} failed; the .log beside each run directory has its output")


if __name__ == "__main__":
    main()
