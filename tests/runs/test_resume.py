"""Exact resume, signals, failed saves and NaNs."""

import itertools
import json
import pickle
import resource
import shutil
import signal
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

from helpers import (
    ROOT,
    assert_identical,
    assert_same_state,
    build_args,
    build_argv,
    control_scripts,
    edit_constructor,
    get_budget_field,
    get_budget_flag,
    load_buffer,
    load_checkpoint,
    off_policy_scripts,
    parametrize_scripts,
    read_directory,
    read_scalars,
    resume,
    run_python,
    train,
    transition_budget_scripts,
)


@off_policy_scripts
@pytest.mark.parametrize(
    "changes",
    [
        {"env_id": "Hopper-v5"},
        {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 60}, "buffer_size": 50},
        {"env_id": "envs:Line-v0", "num_envs": 3, "updates_per_step": 0.3, "precision": "bf16"},
        {"env_id": "envs:Line-v0", "learning_starts": 150},
    ],
    ids=["mujoco", "time-limit-and-wrapped-buffer", "three-envs-bf16", "within-warm-up"],
)
def test_resume_mid_episode_equals_uninterrupted_run(script, changes):
    changes = {"learning_starts": 80} | changes
    whole = train(script, "whole", total_timesteps=200, **changes)
    train(script, "parts", total_timesteps=109, **changes)
    assert all(len(actions) > 0 for _, actions, _ in load_checkpoint("parts")["envs"])
    parts = resume(script, "parts", total_timesteps=200)
    assert_same_state("whole", "parts")
    assert parts["eval_return"] == whole["eval_return"]
    assert read_scalars("charts/episodic_return", "parts") == read_scalars(
        "charts/episodic_return", "whole"
    )


@off_policy_scripts
def test_env_that_cannot_be_replayed_starts_new_episode(script, capsys):
    train(script, env_id="envs:Line-v0", env_kwargs={"seeded": False}, total_timesteps=25)
    resume(script, total_timesteps=26)
    assert "starts a new episode" in capsys.readouterr().out
    assert load_buffer()["obs"][-2:, 1].tolist() == pytest.approx([0.4, 0])  # the episode's clock


def test_explicit_settings_override_stored_ones(script):
    train(script, seed=7, eval_episodes=2)
    args = script.Args(resume="run", seed=script.Args.seed)
    budget = getattr(args, get_budget_field(script))
    assert (args.seed, args.eval_episodes, budget) == (script.Args.seed, 2, 30)


def test_resume_into_another_directory_leaves_source_unchanged(script):
    train(script)
    Path("run").rename("moved")
    before = read_directory("moved")
    resume(script, "moved", run_dir="fork", total_timesteps=40)
    assert read_directory("moved") == before
    resume(script, "fork", total_timesteps=50)
    assert load_checkpoint("fork")["step"] == 50
    assert read_directory("moved") == before


@off_policy_scripts
def test_without_the_buffer_updates_wait_for_new_data(script, update_calls, capsys):
    train(script, save_full_state=False)
    assert load_checkpoint()["buffer"] is None
    update_calls.clear()
    assert resume(script, total_timesteps=45)["step"] == 45
    assert len(update_calls) == 5
    assert "no replay buffer" in capsys.readouterr().out


@control_scripts
def test_eval_only_repeats_the_evaluation_and_changes_nothing_else(script):
    result = train(script, env_id="envs:Line-v0", env_kwargs={"offset": 1000})
    before = read_directory()
    run_python(script.__file__, "--resume", "run", "--eval-only").check_returncode()
    after = read_directory()
    evaluation = json.loads(after.pop("eval.json"))
    assert after == before
    assert evaluation.items() <= result.items()
    assert evaluation["eval_return"] == result["eval_return"]
    doubled = resume(script, eval_only=True, env_kwargs='{"offset": 1000, "reward_scale": 2}')
    assert doubled["eval_return"] == 2 * result["eval_return"]


def test_numpy_scalars_and_paths_are_stored_as_plain_values(script):
    train(script, Path("run"), batch_size=np.float64(4), seed=np.int64(3), total_timesteps=3e1)
    stored = load_checkpoint()["settings"]
    assert (stored["run_dir"], stored["batch_size"], stored["seed"]) == ("run", 4, 3)


@transition_budget_scripts
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGHUP, -1)]
)
def test_signals_save_first(script, number, status):
    argv = build_argv(script, run_dir="run", env_kwargs={"at_step": [20, int(number)]})
    process = run_python(script.__file__, *argv)
    assert (process.returncode, "Traceback" in process.stderr) == (status, False)
    assert process.stdout.splitlines()[-1].endswith("--resume run")
    assert load_checkpoint()["step"] == 20
    assert not Path("run/result.json").exists()
    resume(script)
    train(script, "whole")
    assert_same_state("run", "whole")


@transition_budget_scripts
def test_signal_interrupts_evaluation_and_reaches_the_caller(script):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):  # only an evaluation episode gets to step 50
        train(script, eval_freq=15, env_kwargs={"length": -1, "at_step": [50, int(signal.SIGINT)]})
    assert load_checkpoint()["step"] == 15
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(KeyError):
        read_scalars("eval/episodic_return")


def test_kill_9_during_a_save_leaves_the_last_checkpoint(script):
    Path("killed.py").write_text(
        "import os, runpy, sys, torch\n"
        "save = torch.save\n"
        "def save_or_exit(content, file):\n"
        "    if isinstance(content, dict) and content.get('step') == 24:\n"
        "        file.write(b'half a checkpoint'), file.flush(), os.kill(os.getpid(), 9)\n"
        "    save(content, file)\n"
        "torch.save = save_or_exit\n"
        f"runpy.run_path({script.__file__!r}, run_name='__main__')\n"
    )
    assert (
        run_python("killed.py", *build_argv(script, run_dir="run", save_freq=12)).returncode == -9
    )
    assert load_checkpoint()["step"] == 12
    resume(script)
    train(script, "whole")
    assert_same_state("run", "whole")
    assert not list(Path("run").glob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint(script):
    train(script)
    before, limits = read_directory()["checkpoint.pt"], resource.getrlimit(resource.RLIMIT_FSIZE)
    Path("full.py").write_text(
        "import resource, runpy\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) // 2}, {limits[1]}))\n"
        f"runpy.run_path({script.__file__!r}, run_name='__main__')\n"
    )
    process = run_python("-B", "full.py", "--resume", "run", get_budget_flag(script), 40)
    assert process.stderr.splitlines()[-1].startswith("error: cannot write run/checkpoint.pt")
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    assert read_directory()["checkpoint.pt"] == before
    assert not list(Path("run").glob("*.partial"))


@transition_budget_scripts
@pytest.mark.parametrize("event", ["nan_obs", "nan_reward"])
def test_nan_from_env_stops_the_run_and_is_not_stored(script, event):
    with pytest.raises(script.RunError, match=r"finite .* from the env, but got \[?nan"):
        train(script, env_kwargs={"at_step": [20, event]})
    assert load_checkpoint()["step"] == 19
    assert all(x.isfinite().all() for x in load_buffer().values() if torch.is_tensor(x))


@transition_budget_scripts
def test_env_exception_is_saved_first_and_keeps_its_traceback(script):
    argv = build_argv(script, run_dir="run", env_kwargs={"at_step": [20, "bug"]})
    process = run_python(script.__file__, *argv)
    assert process.stderr.splitlines()[-1] == "KeyError: 'reward'"
    assert 'envs.py", line' in process.stderr
    assert load_checkpoint()["step"] == 19
    assert resume(script)["step"] == 30


@transition_budget_scripts
def test_killed_run_resumes_from_step_0_and_logged_steps_never_go_backwards(script):
    argv = build_argv(script, run_dir="run", env_kwargs={"at_step": [20, int(signal.SIGKILL)]})
    assert run_python(script.__file__, *argv).returncode == -9
    checkpoint = load_checkpoint()
    assert checkpoint["step"] == 0
    checkpoint["settings"]["env_kwargs"] = "{}"
    torch.save(checkpoint, "run/checkpoint.pt")
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    resume(script)
    assert [step for step, _ in read_scalars("charts/episodic_return")] == list(range(3, 31, 3))


@transition_budget_scripts
def test_interrupted_extension_leaves_no_stale_result(script):
    train(script, env_kwargs={"at_step": [35, int(signal.SIGINT)]})
    with pytest.raises(KeyboardInterrupt):
        resume(script, total_timesteps=100)
    assert 30 < load_checkpoint()["step"] < 100
    assert not Path("run/result.json").exists()


def test_second_process_cannot_resume_a_running_directory(script):
    train(script)
    with filelock.FileLock("run/.lock"):
        before = read_directory()
        with pytest.raises(script.RunError, match="in use by another process"):
            resume(script, total_timesteps=40)
        assert read_directory() == before
    assert resume(script, total_timesteps=40)["step"] == 40


@transition_budget_scripts
def test_directory_is_locked_during_training(script, monkeypatch):
    update_agent = script.update_agent
    attempts = []

    def update_and_lock(*inputs, **named_inputs):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock("run/.lock").acquire(blocking=False)
        attempts.append(True)
        return update_agent(*inputs, **named_inputs)

    monkeypatch.setattr(script, "update_agent", update_and_lock)
    train(script)
    assert attempts


@pytest.mark.parametrize("eval_only", [False, True])
@pytest.mark.parametrize(("cwd", "module"), [(".", "run.payload"), ("run", "payload")])
def test_no_code_is_imported_from_a_stored_run(script, monkeypatch, cwd, module, eval_only):
    train(script)
    directory = Path("run").absolute()
    (directory / "payload.py").write_text(f"open({str(directory / 'ran')!r}, 'w').close()")
    checkpoint = load_checkpoint()
    checkpoint["settings"]["env_id"] = f"{module}:Counter-v0"
    torch.save(checkpoint, directory / "checkpoint.pt")
    monkeypatch.chdir(cwd)
    with pytest.raises(script.RunError, match="could import code from the run"):
        resume(script, directory, eval_only=eval_only)
    assert not (directory / "ran").exists()


def test_config_records_the_settings_that_a_resume_changed(script):
    train(script, seed=7)
    resume(script, seed=8)
    (change,) = json.loads(Path("run/config.json").read_text())["changes"]
    assert (change["step"], change["seed"]) == (30, 7)


@off_policy_scripts
@pytest.mark.parametrize(
    ("network", "cause"),
    [("critic", "NaN or infinite at step 16"), ("actor", "policy chose a NaN action")],
)
def test_nan_in_the_learner_leaves_the_last_checkpoint(script, monkeypatch, network, cause):
    update_agent = script.update_agent
    remaining_updates = itertools.count(5 if network == "critic" else 4, -1)

    def update_and_corrupt(args, agent, *inputs):
        metrics = update_agent(args, agent, *inputs)
        if next(remaining_updates) == 0:
            next(getattr(agent, network).parameters()).data.fill_(np.nan)
        return metrics

    monkeypatch.setattr(script, "update_agent", update_and_corrupt)
    with pytest.raises(script.RunError, match=cause):
        train(script, save_freq=4)
    assert load_checkpoint()["step"] == 12


@off_policy_scripts
def test_infinite_loss_is_named_within_100_steps_and_not_saved(script, monkeypatch):
    monkeypatch.setattr(script, "update_agent", lambda *_: {"q_loss": torch.tensor(np.inf)})
    with pytest.raises(script.RunError, match="q_loss is NaN or infinite at step 100"):
        train(script, total_timesteps=250)
    assert load_checkpoint()["step"] == 0


def test_infinite_state_never_replaces_a_checkpoint(script, monkeypatch):
    agents = []

    def add_statistic(agent):
        agent.statistic = torch.nn.Buffer(torch.zeros(()))
        agents.append(agent)

    def corrupt_and_raise(*_, **__):
        agents[-1].statistic.fill_(np.inf)
        raise ZeroDivisionError

    edit_constructor(monkeypatch, script.Agent, add_statistic)
    train(script)
    before = read_directory()["checkpoint.pt"]
    monkeypatch.setattr(script, "update_agent", corrupt_and_raise)
    with pytest.raises(ZeroDivisionError):
        resume(script, total_timesteps=40)
    assert read_directory()["checkpoint.pt"] == before


@pytest.mark.parametrize("number", [2, 3, 4])
def test_later_format_resumes_with_its_state_unchanged(script, number):
    """The files in tests/stored were written by the code of their format. Never rewrite them."""
    stored = ROOT / "tests" / "stored" / f"format-{number}" / script.ALGORITHM
    expected = json.loads((stored / "result.json").read_text())["eval_return"]
    result = resume(script, stored, run_dir="migrated")
    assert result["eval_return"] == pytest.approx(expected, rel=1e-3)
    old, new = map(load_checkpoint, (stored, "migrated"))
    if number == 2:
        new["agent"].pop("has_terminated", None)  # sac's, added in format 3
    if script.ALGORITHM == "diayn":  # added in format 5
        assert new["buffer"].pop("step_count").tolist() == [1] * len(old["buffer"]["obs"])
    for key in ("step", "agent", "agent_attributes", "buffer", "envs", "rng"):
        assert_identical(old[key], new[key], key)
    changed = {name for name, value in old["settings"].items() if value != new["settings"][name]}
    assert changed == {"run_dir", "resume"}
    assert resume(script, "migrated", total_timesteps=40)["step"] == 40


def test_format_1_still_resumes(script):
    stored = ROOT / "tests" / "stored" / "format-1" / script.ALGORITHM
    expected = json.loads((stored / "result.json").read_text())["eval_return"]
    evaluation = resume(script, shutil.copytree(stored, "copy"), eval_only=True)
    assert evaluation["eval_return"] == pytest.approx(expected, rel=1e-3)
    assert resume(script, stored, run_dir="run", total_timesteps=40)["step"] == 40

    # Migration may rename and reshape, but every stored weight, moment and statistic remains.
    resume(script, stored, run_dir="migrated")
    old, new = (
        torch.cat([x.flatten().double() for x in load_checkpoint(directory)["agent"].values()])
        for directory in (stored, "migrated")
    )
    if script.ALGORITHM == "bc_dagger":  # its statistics and reported figures became attributes
        attributes = load_checkpoint("migrated")["agent_attributes"]
        figures = [attributes[x] for x in ("label_count", "expert_return", "expert_return_std")]
        figures.append(1)  # the count of the expert's episodes became "is not None"
        new = torch.cat([new, torch.tensor(figures).double(), *attributes["normalizer"].values()])
    if script.ALGORITHM == "girm":  # a count of 0 demonstrated episodes became None
        assert load_checkpoint("migrated")["agent_attributes"]["expert_return"] is None
        new = torch.cat([new, torch.zeros(1)])
    if script.ALGORITHM in ("bc_dagger", "mapo"):  # torch's Adam counts steps instead
        moments = load_checkpoint("migrated")["agent_attributes"]["actor_optimizer"]["state"]
        new = torch.cat([new, *(x.flatten() for state in moments.values() for x in state.values())])
        agent = load_checkpoint(stored)["agent"]
        new = torch.cat([new, *(agent[f"actor_adam.{x}_bias"][None] for x in ("mean", "square"))])
    assert np.isin(old, new).all()


@parametrize_scripts("sac", "diayn", "ddpg")
def test_format_1_replay_buffer_is_migrated_whole(script):
    stored = ROOT / "tests" / "stored" / "format-1" / script.ALGORITHM
    resume(script, stored, run_dir="run")
    names = ["obs", "action", "next_obs", "skill" if script.ALGORITHM == "diayn" else "reward"]
    rows = torch.column_stack([load_buffer()[name] for name in [*names, "terminated"]])
    assert torch.equal(rows.float(), torch.cat(load_buffer(stored)[1]))


def test_args_are_picklable(script):
    args = build_args(script, seed=5)
    assert pickle.loads(pickle.dumps(args)) == args
