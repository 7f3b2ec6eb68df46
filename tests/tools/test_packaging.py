"""Each script stands alone, and the wheel carries the scripts, the packages and the tools."""

import ast
import json
import re
import shutil
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch

from helpers import (
    ROOT,
    SCRIPTS,
    assert_same_state,
    build_argv,
    get_budget_flag,
    load_actor_weights,
    run_python,
    train,
)

REQUIREMENTS = (ROOT / "requirements.txt").read_text().split()
TOOLS = {"report", "skills", "sweep"}


def read_inline_metadata(script):
    block = re.search(r"# /// script\n(.*?)# ///", Path(script.__file__).read_text("utf-8"), re.S)
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block[1]))


def get_distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0]


def list_files(directory):
    paths = [path for path in directory.rglob("*.*") if "__pycache__" not in path.parts]
    return {path.relative_to(directory) for path in paths}


def test_inline_metadata_agrees_with_the_project(script):
    metadata = read_inline_metadata(script)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata["requires-python"] == project["requires-python"]
    assert set(metadata["dependencies"]) <= set(REQUIREMENTS)


def test_only_declared_packages_are_imported(script):
    imported = set()
    for node in ast.parse(Path(script.__file__).read_text("utf-8")).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported.add((getattr(node, "module", None) or node.names[0].name).split(".")[0])
    declared = set(map(get_distribution_name, read_inline_metadata(script)["dependencies"]))
    assert "filelock" in map(get_distribution_name, requires("torch"))
    assert imported - sys.stdlib_module_names <= declared | {"filelock"}


def test_lone_copy_trains_and_resumes_without_the_package(script):
    shutil.copy(script.__file__, "alone.py")
    task = {"env_id": script.Args.env_id}
    if hasattr(script.Args, "expert"):
        task["expert"] = None
    if script.ALGORITHM == "mapo":  # its gradient is zero until a sample earns a reward
        task |= {"batch_size": 50, "bloom_capacity": 100_000}
    launcher = (
        "import runpy, sys; sys.modules['onefile_rl'] = None; "  # makes its import fail
        "runpy.run_path('alone.py', run_name='__main__')"
    )
    start_argv = build_argv(script, run_dir="run", total_timesteps=17, **task)
    for argv in (start_argv, ["--resume", "run", get_budget_flag(script), 30]):
        process = run_python("-I", "-c", launcher, *argv)
        assert process.returncode == 0, process.stderr
    train(script, "whole", **task)
    assert_same_state("run", "whole")
    train(script, "untrained", total_timesteps=1, **task)
    assert not torch.equal(load_actor_weights("run"), load_actor_weights("untrained"))


@pytest.fixture
def run_from_wheel():
    """Installs the wheel in site/, and returns a function that runs Python with it."""
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "*venv*"))
    pip = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    run_python(*pip, "--target", "site", "./source").check_returncode()
    shutil.rmtree("source")

    def run(*argv, returncode=0):
        process = run_python(*argv, PYTHONPATH=str(Path("site").resolve()))
        assert process.returncode == returncode, process.stdout + process.stderr
        return process.stdout + process.stderr

    return run


def test_wheel_runs_outside_the_clone(run_from_wheel):
    package = Path("site/onefile_rl")
    assert {path.stem for path in package.glob("[a-z]*.py")} == set(SCRIPTS) | TOOLS
    subpackages = {path.parent.name for path in ROOT.glob("benchmarks/*/__init__.py")} - {"timing"}
    for name in subpackages:
        assert list_files(package / name) == list_files(ROOT / "benchmarks" / name)

    # A user's module may have the name of one of the package's.
    Path("tasks.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Mine-v0', gym.spec('Pendulum-v1').entry_point, max_episode_steps=5)\n"
    )
    flags = " ".join(build_argv(SCRIPTS["diayn"], env_id=None))
    options = ["--scripts", "diayn", "--env-ids", "tasks:Mine-v0", "--seeds", 1, f"--flags={flags}"]
    run_from_wheel("-m", "onefile_rl.sweep", *options)
    run_directory = "runs/sweep/diayn__tasks_Mine-v0__1"
    record = json.loads(Path(f"{run_directory}.json").read_text())
    assert record["command"].startswith("python -m onefile_rl.diayn ")
    assert record["commit"].startswith("onefile-rl ")
    report = ["-m", "onefile_rl.report", "runs", "--tag", "eval/accuracy"]
    assert "| tasks:Mine-v0 | diayn | 30 | 1 |" in run_from_wheel(*report)
    assert "needs a clone" in run_from_wheel(*report, "--publish", "mine", returncode=1)
    run_from_wheel("-m", "onefile_rl.skills", "export", run_directory, 0, "skill.pt")
    assert Path("skill.pt").exists()

    copy = shutil.copy(SCRIPTS["girm"].__file__, "copied.py")
    task = {"env_id": "HalfCheetah-v5", "env_kwargs": {"max_episode_steps": 50}}
    for name, command, changes in [
        ("bc_dagger", ["-m", "onefile_rl.bc_dagger"], {"expert": None}),
        ("girm", [copy], {"expert": "shipped", "vae_steps": 2, "clone_steps": 2}),
    ]:
        run_from_wheel(*command, *build_argv(SCRIPTS[name], run_dir=name, **task, **changes))
        assert json.loads(Path(name, "result.json").read_text())["expert_return"] > 100
