"""Episode boundaries, counting, seeding and evaluation."""

import json
from pathlib import Path

import pytest
import torch

import envs
from helpers import (
    assert_same_state,
    build_argv,
    control_scripts,
    load_actor_weights,
    load_buffer,
    off_policy_scripts,
    read_scalars,
    run_python,
    train,
    transition_budget_scripts,
)


@off_policy_scripts
@pytest.mark.parametrize("reuse_array", [False, True])
def test_only_true_transitions_are_stored(script, reuse_array):
    train(script, total_timesteps=6, env_kwargs={"reuse_array": reuse_array})
    assert load_buffer()["obs"].flatten().tolist() == [0, 1, 2] * 2
    assert load_buffer()["next_obs"].flatten().tolist() == [1, 2, 3] * 2
    assert read_scalars("charts/episodic_return") == [(3, 3), (6, 3)]


@off_policy_scripts
@pytest.mark.parametrize("reuse_array", [False, True])
def test_a_wrapped_buffer_keeps_final_observations(script, reuse_array, update_calls):
    kwargs = {"reuse_array": reuse_array}
    train(
        script,
        total_timesteps=10,
        learning_starts=0,
        buffer_size=4,
        batch_size=4,
        env_kwargs=kwargs,
    )
    assert len(load_buffer()["obs"]) == 4
    assert len(update_calls) == 9  # the buffer is empty during the first step
    for _, batch, *_ in update_calls:
        assert torch.equal(batch.next_obs, batch.obs + 1)


@off_policy_scripts
@pytest.mark.parametrize(("end", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
def test_only_termination_stops_the_bootstrap(script, end, target):
    train(script, total_timesteps=3, env_kwargs={"end": end})
    terminated = load_buffer()["terminated"]
    targets = script.compute_td_target(torch.ones(3), terminated, torch.full((3,), 10.0), 0.9)
    assert targets.tolist() == [10, 10, target]


@transition_budget_scripts
def test_simultaneous_endings_are_each_logged(script):
    train(script, num_envs=4, total_timesteps=36)
    for tag in ("charts/episodic_return", "charts/episodic_length"):
        steps, values = zip(*read_scalars(tag), strict=True)
        assert values == (3,) * 12
        assert len(set(steps)) == 12


@off_policy_scripts
def test_budgets_and_intervals_count_transitions(script):
    result = train(script, num_envs=3, total_timesteps=300, eval_freq=100, learning_starts=290)
    assert result["step"] == len(load_buffer()["obs"]) == 300
    assert [step for step, _ in read_scalars("eval/episodic_return")] == [102, 201, 300]


@off_policy_scripts
@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(("ratio", "updates"), [(1, 20), (0.25, 5), (2.5, 50)])
def test_updates_follow_the_ratio_for_any_env_count(script, update_calls, num_envs, ratio, updates):
    train(script, num_envs=num_envs, updates_per_step=ratio)
    assert len(update_calls) == updates


@control_scripts
def test_a_seed_fixes_the_run_in_any_process(script):
    line = {"env_id": "envs:Line-v0"}
    train(script, "here", **line)
    train(script, "other", seed=2, **line)
    run_python(script.__file__, *build_argv(script, run_dir="there", **line)).check_returncode()
    assert_same_state("here", "there")
    assert not torch.equal(load_actor_weights("here"), load_actor_weights("other"))


@transition_budget_scripts
def test_neighbouring_seeds_share_no_episode(script):
    seeds = []
    for seed in (0, 1):
        envs.CREATED.clear()
        train(script, f"run{seed}", seed=seed, num_envs=4, total_timesteps=36)
        training, evaluation = envs.CREATED[:4], envs.CREATED[-1]
        seeds += [s for env in [*training, evaluation] for s in env.seeds]
    assert len(set(seeds)) == len(seeds) == 2 * (16 + 1)


@control_scripts
def test_evaluation_does_not_favour_short_episodes(script):
    result = train(script, eval_episodes=2, env_kwargs={"length": [1, 100]})
    assert result["eval_return"] == 50.5


@control_scripts
def test_evaluation_and_checkpoints_do_not_affect_training(script):
    train(script, "quiet", env_id="envs:Line-v0", save_freq=0)
    train(script, "busy", env_id="envs:Line-v0", eval_freq=7, save_freq=4)
    assert_same_state("quiet", "busy")


@control_scripts
def test_only_env_without_time_limit_is_given_one(script, monkeypatch):
    monkeypatch.setattr(script, "STEP_LIMIT", 50)
    with pytest.warns(UserWarning, match="max_episode_steps"):
        assert train(script, "endless", env_kwargs={"length": -1})["eval_return"] == 50
    assert train(script, env_kwargs={"length": -1, "max_episode_steps": 70})["eval_return"] == 70


@control_scripts
def test_every_env_is_closed(script):
    train(script)
    assert len(envs.CREATED) >= 2
    assert all(env.closed for env in envs.CREATED)


@control_scripts
def test_run_directory_contents_and_final_output(script, capsys):
    result = train(script, seed=5, env_kwargs={"length": 1})
    assert json.loads(Path("run/result.json").read_text()) == result
    assert result["steps_per_second"] == result["step"] / result["wall_seconds"]
    config = json.loads(Path("run/config.json").read_text())
    assert config["seed"] == 5
    assert config["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    names = {path.name.split(".")[0] for path in Path("run").iterdir()}
    assert names - {""} == {"checkpoint", "config", "events", "policy", "result"}
    assert read_scalars("charts/SPS")
    output = capsys.readouterr()
    assert output.out.splitlines()[-1] == "Results are in run"
    assert "return 1.0" in output.err  # the progress bar


def test_simultaneous_launches_get_separate_directories(script, monkeypatch):
    monkeypatch.setattr(script.time, "strftime", lambda _: "now")
    for _ in range(2):
        train(script, None)
    assert len(list(Path("runs").glob("*/result.json"))) == 2


@off_policy_scripts
def test_shared_robot_stores_true_transitions_without_evaluation(script):
    train(script, env_id="envs:SharedRobot-v0", eval_episodes=0, eval_freq=7)
    assert torch.equal(load_buffer()["next_obs"], load_buffer()["obs"] + 1)


@transition_budget_scripts
def test_success_is_logged(script):
    result = train(script, env_id="envs:Goal-v0", env_kwargs={"length": [3, 2]}, eval_episodes=2)
    assert read_scalars("charts/episodic_success")[:4] == [(3, 1), (5, 0), (8, 1), (10, 0)]
    assert read_scalars("eval/success_rate") == [(30, result["success_rate"])]
    assert 0 < result["success_rate"] < 1 or script.ALGORITHM == "diayn"  # an env for each skill


@transition_budget_scripts
def test_raw_return_is_logged_under_a_reward_wrapper(script):
    assert train(script, env_id="envs:ScaledCounter-v0")["eval_return"] == 3
    assert read_scalars("charts/episodic_return")[0] == (3, 3)
