"""Invalid input gets one message that names its cause, and leaves nothing behind."""

import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from helpers import (
    SCRIPTS,
    UnpicklingSentinel,
    assert_rejected,
    build_argv,
    control_scripts,
    load_checkpoint,
    off_policy_scripts,
    parametrize_scripts,
    read_directory,
    resume,
    train,
)

INVALID_ARGS = [
    ({"env_id": "Hoper-v5"}, "Did you mean: `Hopper`"),
    ({"env_id": "nowhere:Toy-v0"}, "No module named 'nowhere'"),
    ({"env_kwargs": "{g: 1}"}, "--env-kwargs must be a JSON object"),
    ({"env_kwargs": "[1]"}, "--env-kwargs must be a JSON object"),
    ({"env_id": "Pendulum-v1", "env_kwargs": {"gravity": 1}}, "keyword argument 'gravity'"),
    ({"env_id": "envs:Line-v0", "env_kwargs": {"offset": 1.7e9}}, "too large for float32"),
    ({"env_kwargs": {"actions": "unbounded"}}, "give the Box finite bounds"),
    ({"env_kwargs": {"actions": "integer"}}, "needs a Box of floats"),
    ({"env_kwargs": {"actions": "dict"}}, "needs a Box of floats"),
    ({"env_kwargs": {"observations": "sequence"}}, "cannot flatten the observation space"),
    ({"env_id": "envs:NoRender-v0", "capture_video": True}, "needs an env that renders rgb_array"),
    ({"batch_size": 0}, "--batch-size must be above 0"),
    ({"seed": -1}, "--seed must be 0 or more"),
    ({"num_threads": 0}, "--num-threads must be from 1"),
    ({"eval_episodes": -1}, "--eval-episodes must be 0 or more"),
    ({"hidden_sizes": ()}, "--hidden-sizes must be"),
    ({"hidden_sizes": (8, 0)}, "--hidden-sizes must be"),
    ({"hidden_sizes": (10**6,)}, "--hidden-sizes must be from 1 to 8,192"),
    ({"precision": "fp16"}, "--precision must be one of"),
    ({"device": "cuda:99"}, "--device must be auto or one of"),
    ({"eval_only": True}, "--eval-only must be used with --resume"),
    ({"resume": "missing"}, "there is no missing/checkpoint.pt"),
]
OFF_POLICY_INVALID_ARGS = [
    ({"buffer_size": 10**13, "total_timesteps": 10**13}, "needs ..0,000.0 GB.*lower --buffer-size"),
    ({"buffer_size": 4}, "--buffer-size must be at least --batch-size"),
    ({"total_timesteps": 0}, "--total-timesteps must be above 0"),
    ({"total_timesteps": 10.5}, "--total-timesteps must be of type int"),
    ({"gamma": 1.5}, "--gamma must be from 0 to 1"),
    ({"gamma": float("nan")}, "--gamma must be a finite number"),
    ({"learning_starts": -1}, "--learning-starts must be 0 or more"),
    ({"tau": 0}, "--tau must be above 0"),
    ({"updates_per_step": 0}, "--updates-per-step must be above 0"),
    ({"num_envs": 0}, "--num-envs must be from 1"),
]


def parametrize_invalid_args(cases):
    return pytest.mark.parametrize(("changes", "message"), cases, ids=[str(c) for c, _ in cases])


@control_scripts
@parametrize_invalid_args(INVALID_ARGS)
def test_invalid_args_are_rejected_before_any_work(script, changes, message):
    if script.ALGORITHM == "bc_dagger" and "float32" in message:
        pytest.skip("bc_dagger normalises in float64, and learns such observations")
    assert_rejected(script, message, **changes)


@off_policy_scripts
@parametrize_invalid_args(OFF_POLICY_INVALID_ARGS)
def test_off_policy_invalid_args_are_rejected_before_any_work(script, changes, message):
    assert_rejected(script, message, **changes)


@parametrize_scripts("sac", "ddpg")
def test_discrete_actions_are_rejected_where_they_cannot_work(script):
    assert_rejected(script, "needs a Box of floats", env_kwargs={"actions": "discrete"})


@pytest.mark.parametrize("changes", [{"env_id": "Hoper-v5"}, {"batch_size": 0}])
def test_command_line_exits_with_one_line(script, monkeypatch, changes):
    monkeypatch.setattr(sys, "argv", ["script.py", *build_argv(script, **changes)])
    with pytest.raises(SystemExit, match=r"\Aerror: .*\Z"):
        script.main()


def test_an_existing_run_is_never_overwritten(script):
    Path("run").mkdir()  # an empty directory is accepted
    train(script)
    before = read_directory()
    with pytest.raises(script.RunError, match="run is in use"):
        train(script)
    assert read_directory() == before


@control_scripts
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "Counter-v0"}, "--env-id must be 'envs:Counter-v0' to resume"),
        ({"env_kwargs": {"length": 4}}, "--env-kwargs must be '{}' to resume"),
        ({"hidden_sizes": (9,)}, r"--hidden-sizes must be \(8,\) to resume"),
        ({"normalize_obs": "off"}, "--normalize-obs must be '.*' to resume"),
        ({"total_timesteps": 20}, "must be at least the checkpoint's .*30"),
        ({"env_id": "Pendulum-v1", "eval_only": True}, "does not fit this env"),
    ],
)
def test_a_resume_that_cannot_work_is_rejected(script, changes, message):
    train(script)
    before = read_directory()
    with pytest.raises(script.RunError, match=message):
        resume(script, **changes)
    assert read_directory() == before


@pytest.mark.parametrize("fault", ["empty", "truncated", "policy", "code"])
def test_a_bad_checkpoint_is_rejected_without_running_it(script, fault):
    train(script)
    path, files = Path("run/checkpoint.pt"), read_directory()
    if fault == "code":
        torch.save(load_checkpoint() | {"extra": UnpicklingSentinel()}, path)
    else:
        bad = {"empty": b"", "truncated": files[path.name][:999], "policy": files["policy.pt"]}
        path.write_bytes(bad[fault])
    with pytest.raises(script.RunError, match="damaged, or is not a checkpoint"):
        resume(script)
    assert not Path("ran").exists()


def test_a_checkpoint_of_another_script_or_a_later_format_is_rejected(script):
    train(script)
    other = next(module for module in SCRIPTS.values() if module is not script)
    with pytest.raises(other.RunError, match=f"needs a {script.ALGORITHM}.py"):
        resume(other)
    torch.save(load_checkpoint() | {"format_version": 99}, "run/checkpoint.pt")
    with pytest.raises(script.RunError, match="reads format 99"):
        resume(script)


def parse_command_line(script, monkeypatch, *argv):
    parsed = []
    monkeypatch.setattr(script, "train", parsed.append)
    monkeypatch.setattr(sys, "argv", ["script.py", *argv])
    script.main()
    return parsed[0]


def test_every_flag_has_a_description(script, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        parse_command_line(script, monkeypatch, "--help")
    text = " ".join(re.sub(r"\x1b\[[\d;]*m|│", " ", capsys.readouterr().out).split())
    source = Path(script.__file__).read_text("utf-8")
    for field in fields(script.Args):
        comment = re.search(rf"(?m)(?:^    # (.*)\n)?^    {field.name}: .*?(?:  # (.*))?$", source)
        assert (comment[2] or comment[1]) in text


@pytest.mark.parametrize("count", ["1e6", "1e+06", "1000000.0", "1_000_000"])
def test_flags_are_accepted_as_wandb_sweeps_write_them(script, monkeypatch, count):
    argv = [f"--eval_freq={count}", "--save-freq", count, "--hidden_sizes=[3, 4]"]
    args = parse_command_line(script, monkeypatch, *argv, "--compile=False", "--track=true")
    assert (args.eval_freq, args.save_freq, args.hidden_sizes) == (10**6, 10**6, (3, 4))
    assert (args.compile, args.track) == (False, True)


def test_command_line_flags_override_stored_settings(script, monkeypatch):
    train(script, seed=7)
    args = parse_command_line(script, monkeypatch, "--resume", "run", "--seed", "1", "--compile")
    assert (args.seed, args.compile, args.hidden_sizes) == (1, True, (8,))


@control_scripts
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "envs:Counter-v0"])
def test_bug_in_env_keeps_its_exception_and_leaves_no_directory(script, env_id):
    env_kwargs = {"g": "high"} if env_id == "Pendulum-v1" else {"actions": "misspelt"}
    with pytest.raises((TypeError, KeyError)):
        train(script, env_id=env_id, env_kwargs=env_kwargs)
    assert not Path("run").exists()


@control_scripts
def test_env_that_opens_once_trains_without_evaluation(script):
    assert_rejected(script, "port is in use.*--eval-episodes 0", env_id="envs:Exclusive-v0")
    result = train(script, env_id="envs:Exclusive-v0", eval_episodes=0, eval_freq=10)
    assert result["step"] == 30
    assert "eval_return" not in result
    assert resume(script, total_timesteps=40)["step"] == 40
    assert "eval_return" in resume(script, eval_only=True, eval_episodes=1)
