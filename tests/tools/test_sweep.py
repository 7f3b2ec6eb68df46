"""Sweeps run every combination once, and survive failures, interruptions and lost nodes."""

import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

import sac
from helpers import ROOT, assert_same_state, build_argv, read_directory, train
from onefile_rl import sweep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SWEEP_COMMAND = [sys.executable, ROOT / "benchmarks/sweep.py"]
STUB_SCRIPT = '''
"""Writes the files of a run at once. Its checkpoint is the step that it has reached."""
import argparse, json, pathlib, sys

parser = argparse.ArgumentParser()
parser.add_argument("--total-timesteps", type=int, default=100)
parser.add_argument("--run-dir", "--resume", type=pathlib.Path)
args, _ = parser.parse_known_args()
args.run_dir.mkdir(exist_ok=True)
checkpoint = args.run_dir / "checkpoint.pt"
if checkpoint.exists() and int(checkpoint.read_text()) > args.total_timesteps:
    sys.exit("error: the budget is below the checkpoint's step")
(args.run_dir / "result.json").unlink(missing_ok=True)
print(f"Env on cpu: {'bf16' if checkpoint.exists() else 'fp32'}, compiled, 1 thread(s)")
if pathlib.Path("crash").exists():
    checkpoint.write_text(str(args.total_timesteps - 1))
    sys.exit("the env crashed")
checkpoint.write_text(str(args.total_timesteps))
(args.run_dir / "result.json").write_text(json.dumps({"step": args.total_timesteps}))
'''
BLOCKING_SCRIPT = '''
"""Records how it was started, and blocks until the file `release` exists."""
import os, pathlib, sys, time

directory = pathlib.Path(sys.argv[-1])
directory.mkdir(exist_ok=True)
with (directory / "checkpoint.pt").open("a") as file:
    print(sys.argv[-2], os.getpid(), os.getppid(), file=file, flush=True)
while not os.path.exists("release"):
    time.sleep(0.05)
'''


def write_stub(path="stub.py"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(STUB_SCRIPT)


def parse_command(options):
    return sweep.parse_args(shlex.split(options))


def run_stub(options="", script="stub.py"):
    return sweep.run_sweep(parse_command(f"--scripts {script} --seeds 1 --out out {options}"))


def read_record(name="stub__1"):
    return json.loads(Path(f"out/{name}.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    with suppress(OSError):
        return "zombie" not in Path("/proc", pid, "status").read_text()
    return False


def read_launches():
    """For each run of BLOCKING_SCRIPT, the directory flag, pid and parent pid of each launch."""
    paths = sorted(Path("out").glob("*/checkpoint.pt"))
    return [[line.split() for line in path.read_text().splitlines()] for path in paths]


def test_plan_is_the_product_of_the_axes():
    vary = ("hidden_sizes=8 8, 16", "autotune=True,false", 'env-kwargs={"a": 1, "b": {}},{}')
    flags = "--tau=0.5 --hidden-sizes 4 --no-autotune"
    jobs = sweep.plan_jobs(sweep.Args(("sac", "ddpg.py"), ("a:B-v0",), (5, 6), flags, vary))
    assert len({job.directory for job in jobs}) == len(jobs) == 2 * 2 * 2 * 2 * 2
    assert " ".join(jobs[0].to_argv()[1:]) == (
        '--env-id a:B-v0 --tau 0.5 --hidden-sizes 8 8 --autotune --env-kwargs {"a": 1, "b": {}} '
        "--seed 5"
    )
    assert jobs[-1].script.path == ROOT / "algos/ddpg.py"
    assert " ".join(jobs[-1].to_argv()[5:]) == (
        "--hidden-sizes 16 --no-autotune --env-kwargs {} --seed 6"
    )


def test_repeated_options_accumulate():
    args = parse_command(
        "--vary a=1,2 --seeds 4 --flags='--x 1' --scripts sac --env-ids A --workers 2 --vary=b=3 "
        "--seeds 5 6 --flags '--y=2 --seeds' --scripts ddpg --env_ids B --out here --vary a=7"
    )
    assert args == sweep.Args(
        scripts=("sac", "ddpg"),
        env_ids=("A", "B"),
        seeds=(4, 5, 6),
        flags="--x 1 --y=2 --seeds",
        vary=("a=1,2", "b=3", "a=7"),
        out=Path("here"),
        workers=2,
    )
    variations = {(job.flags["a"][0], job.flags["b"][0]) for job in sweep.plan_jobs(args)}
    assert variations == {("1", "3"), ("2", "3"), ("7", "3")}
    assert parse_command("") == sweep.Args()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scripts": ("sca",)}, "sca is neither a file nor a script"),
        ({"flags": "--seed 4"}, "the sweep sets --seed"),
        ({"flags": "tau 1"}, "must begin with a flag"),
        ({"vary": ("tau",)}, "takes NAME=A,B"),
        ({"seeds": (1, 1)}, "two runs would share"),
        ({"seeds": range(100_001)}, "the limit is 100,000"),
        ({"workers": -1}, "--workers must be"),
    ],
)
def test_invalid_args_are_rejected_before_any_run(changes, message):
    with pytest.raises(ValueError, match=message):
        sweep.run_sweep(sweep.Args(**changes))
    assert not os.listdir()


@pytest.mark.parametrize("name", ["stub__1/notes.txt", "stub__1.json"])
def test_files_that_no_sweep_made_are_not_overwritten(name):
    write_stub()
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(ValueError, match="was not made by a sweep"):
        run_stub()
    assert path.read_text() == "{}"


def test_failure_is_isolated_and_finished_runs_are_skipped_or_extended(capsys):
    def run_sac(taus, **changes):
        flags = " ".join(build_argv(sac, env_id=None, **changes))
        vary = (f"tau={taus}",)
        return sweep.run_sweep(
            sweep.Args(("sac",), ("Pendulum-v1",), (1,), flags, vary, Path("out"))
        )

    ((failed_name, error_message),) = run_sac("7,0.5").items()
    assert failed_name == "sac__Pendulum-v1__tau=7__1"
    assert error_message.startswith("exit 1: error: --tau must be")
    name = "sac__Pendulum-v1__tau=0.5__1"
    assert read_record(name)["precision"] == "fp32"
    assert read_record(name)["command"].endswith("--tau 0.5 --seed 1")

    original_files = read_directory(f"out/{name}")
    assert not run_sac("0.5")
    assert "0 to run, 1 finished before" in capsys.readouterr().out
    with pytest.raises(ValueError, match="was run with another --gamma"):
        run_sac("0.5", gamma=0.5)
    assert read_directory(f"out/{name}") == original_files

    assert not run_sac("0.5", total_timesteps=45)
    train(sac, "uninterrupted", env_id="Pendulum-v1", tau=0.5, total_timesteps=45)
    assert_same_state(f"out/{name}", "uninterrupted")


def test_scripts_of_one_name_have_separate_directories():
    for path in ("mine/sac.py", "a/agent.py", "b/agent.py", "c/other.py"):
        write_stub(path)
    args = parse_command("--scripts sac mine/sac.py a/agent.py b/agent.py c/other.py --seeds 1")
    names = [job.directory.name for job in sweep.plan_jobs(args)]
    assert names == ["sac__1", "mine-sac__1", "a-agent__1", "b-agent__1", "other__1"]
    (job,) = sweep.plan_jobs(parse_command("--scripts mine/sac.py --seeds 1"))
    assert job.directory.name == "mine-sac__1"
    assert job.script.commit is None


@pytest.mark.parametrize("edited_path", ["stub.py", "elsewhere/stub.py"])
def test_runs_of_other_code_are_kept_only_with_allow_edits(edited_path, capsys):
    write_stub()
    assert not run_stub()
    write_stub(edited_path)
    Path(edited_path).write_text(STUB_SCRIPT + "tau = 0.5")
    with pytest.raises(ValueError, match=r"was run with other code than .*--allow-edits"):
        run_stub(script=edited_path)
    assert not run_stub("--allow-edits", edited_path)
    assert "0 to run, 1 finished before" in capsys.readouterr().out


def test_queued_run_does_not_start_on_edited_code():
    Path("stub.py").write_text(STUB_SCRIPT + "print('# edited', file=open(__file__, 'a'))")
    ((name, error_message),) = run_stub("--seeds 2 --workers 1").items()
    assert name == "stub__2"
    assert "was edited while this run was queued" in error_message


def test_record_of_release_0_3_is_matched_by_script_path():
    Path("out/sac__1").mkdir(parents=True)
    args = parse_command("--seeds 1 --out out")
    record = {"flags": {"seed": ["1"]}, "commit": "abc", "precision": "fp32", "finished": True}
    path = Path("out/sac__1.json")
    path.write_text(json.dumps(record | {"command": "python ../algos/sac.py --seed 1"}))
    assert sweep.is_finished(*sweep.plan_jobs(args))
    path.write_text(json.dumps(record | {"command": "python mine/sac.py --seed 1"}))
    with pytest.raises(ValueError, match="was run with other code"):
        sweep.plan_jobs(args)


def test_failed_rerun_keeps_the_finished_record(capsys):
    write_stub()
    assert not run_stub("--flags='--total-timesteps 30'")
    finished_record = read_record()
    assert "below the checkpoint" in run_stub("--flags='--total-timesteps 20'")["stub__1"]
    with pytest.raises(ValueError, match="was run with --total-timesteps; give that flag"):
        run_stub()
    assert read_record() == finished_record
    assert not run_stub("--flags='--total-timesteps 30'")
    assert "0 to run, 1 finished before" in capsys.readouterr().out


def test_record_follows_the_checkpoint_through_a_crash_and_its_resume():
    write_stub()
    assert not run_stub("--flags='--total-timesteps 30'")
    Path("out/stub__1.json").write_text(json.dumps(read_record() | {"commit": "earlier"}))
    Path("crash").touch()
    assert run_stub("--flags='--total-timesteps 50'") == {"stub__1": "exit 1: the env crashed"}
    assert not read_record()["finished"]
    Path("crash").unlink()
    assert not run_stub("--flags='--total-timesteps 50'")
    record = read_record()
    assert record["command"] == "python stub.py --total-timesteps 50 --seed 1"
    assert record["commit"] == "earlier"
    assert record["precision"] == "fp32, bf16"
    assert record["finished"]


def test_run_continued_outside_the_sweep_is_not_reported_as_finished():
    write_stub()
    assert not run_stub("--flags='--total-timesteps 30'")
    subprocess.run([sys.executable, "stub.py", "--resume", "out/stub__1"], check=True)
    assert "below the checkpoint" in run_stub("--flags='--total-timesteps 30'")["stub__1"]


def create_unsaved_attempt(*file_names):
    write_stub()
    directory = Path("out/stub__1")
    (directory / "notes").mkdir(parents=True)
    Path("out/stub__1.json").write_text('{"flags": {"seed": ["1"]}, "finished": false}')
    for name in ("config.json", "events.out.tfevents.1", ".lock", *file_names):
        (directory / name).write_text("original")
    return directory


@pytest.mark.parametrize("retained", ["result.json", "policy.pt", "notes/ideas.txt"])
def test_directory_without_checkpoint_is_deleted_only_if_it_holds_only_logs(retained):
    directory = create_unsaved_attempt(retained)
    assert f"holds {retained}" in run_stub()["stub__1"]
    assert (directory / retained).read_text() == "original"
    assert (directory / "events.out.tfevents.1").read_text() == "original"

    (directory / retained).unlink()
    assert not run_stub()
    assert set(os.listdir(directory)) == {"checkpoint.pt", "result.json"}


def test_directory_locked_by_a_live_run_is_not_deleted():
    directory = create_unsaved_attempt()
    with (directory / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "is in use" in run_stub()["stub__1"]
    assert (directory / "config.json").read_text() == "original"


def test_terminated_sweep_stops_its_runs_and_resumes_them():
    Path("blocking.py").write_text(BLOCKING_SCRIPT)
    command = SWEEP_COMMAND + "--scripts blocking.py --seeds 1 2 3 --workers 2 --out out".split()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: sum(map(len, read_launches())) == 2)
        process.terminate()
        assert "The same command continues" in process.stderr.read()
    assert not any(is_alive(pid) for ((_, pid, _),) in read_launches())
    Path("release").touch()
    subprocess.run(command, check=True)
    flags = [[flag for flag, _, _ in launches] for launches in read_launches()]
    assert flags == [["--run-dir", "--resume"], ["--run-dir", "--resume"], ["--run-dir"]]


@pytest.fixture
def ray_cluster(monkeypatch):
    """A head node and a worker node, with a CPU each, on loopback."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too, this is loopback
    import ray
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    options = {"object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
    with patch.object(ray._private.node.Node, "start_api_server"):  # it queries cloud metadata
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False, **options)
            cluster.add_node(num_cpus=1, **options)
            assert cluster.address.startswith("127.0.0.1:")
            yield cluster
        finally:
            cluster.shutdown()


def test_run_on_a_lost_ray_node_resumes_on_another(ray_cluster):
    def is_ray_worker_dead():
        return not all(is_alive(launches[0][2]) for launches in read_launches())

    Path("blocking.py").write_text(BLOCKING_SCRIPT)
    options = f"--scripts blocking.py --seeds 1 2 --out out --ray-address {ray_cluster.address}"
    with subprocess.Popen(SWEEP_COMMAND + options.split()) as process:
        try:
            wait_until(lambda: sum(map(len, read_launches())) == 2 or process.poll() is not None)
            assert process.poll() is None
            ray_cluster.remove_node(*ray_cluster.worker_nodes, allow_graceful=False)
            wait_until(is_ray_worker_dead)
            Path("release").touch()
            assert process.wait(120) == 0
        finally:
            process.send_signal(signal.SIGKILL)
    flags = sorted([flag for flag, _, _ in launches] for launches in read_launches())
    assert flags == [["--run-dir"], ["--run-dir", "--resume"]]
