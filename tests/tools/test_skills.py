"""Plots and videos of DIAYN's skills, and their use in fine-tuning, hierarchy and imitation."""

import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import diayn
import girm
import sac
from helpers import ROOT, assert_rejected, assert_same_state, build_args, resume, train
from onefile_rl import load_policy, skills
from onefile_rl.datasets import InputError
from onefile_rl.extras.skill_plots import plot_q_values, plot_traces

POINT = "onefile_rl.tasks:Point-v0"
SKILLS = "onefile_rl.tasks:Skills-v0"
SHORT_POINT = {"env_id": POINT, "env_kwargs": {"max_episode_steps": 12}}
LEARNING_SETTINGS = {
    "num_skills": 4,
    "hidden_sizes": (32, 32),
    "batch_size": 64,
    "learning_rate": 3e-3,
    "gamma": 0.8,
    "num_envs": 4,
    "learning_starts": 200,
    "total_timesteps": 2400,
    "updates_per_step": 0.25,
}


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """The directory of a run with four skills on the point task."""
    directory = tmp_path_factory.mktemp("skills") / "run"
    result = train(diayn, directory, **SHORT_POINT, **LEARNING_SETTINGS)
    assert result["accuracy"] > 0.85
    return directory


def run_skill(directory, skill):
    """The states of one episode of a skill, using only policy.pt."""
    policy = load_policy(directory, skill=skill)
    env = gym.make(POINT)
    states = [env.reset(seed=0)[0]]
    for _ in range(12):
        states.append(env.step(policy.act(states[-1]))[0])
    return np.array(states)


def locate_point(image):
    """The position of the red square in a rendering of the point task."""
    is_red = image[..., 0].astype(int) - image[..., 1] > 100
    row, column = np.argwhere(is_red).mean(0) / len(image)
    return [column, 1 - row]


# Plots and videos


@pytest.mark.parametrize(
    "task", [SHORT_POINT, {"env_id": "envs:Line-v0"}, {"env_kwargs": {"actions": "discrete"}}]
)
def test_plots_are_logged_and_do_not_affect_training(task):
    train(diayn, "plotted", plot=True, eval_freq=20, num_skills=2, **task)
    events = EventAccumulator("plotted").Reload()
    for name in ("traces", "q_and_policy"):
        assert [image.step for image in events.Images(f"eval/{name}")] == [20, 30]
        assert imageio.imread(f"plotted/pictures/{name}-30.png").std() > 10
    train(diayn, "plain", num_skills=2, **task)
    assert_same_state("plotted", "plain")


def test_plots_show_the_trajectories_and_the_q_values(trained_run):
    args, agent = skills.load_run(trained_run)
    episodes = diayn.run_skill_episodes(args, agent, range(4), seeds=[0], signals=[])
    lines = plot_traces(episodes).axes[0].lines
    assert len(lines) == 4
    for skill, line in enumerate(lines):
        np.testing.assert_allclose(line.get_xydata(), run_skill(trained_run, skill), atol=1e-4)

    figure = plot_q_values(
        episodes[:1], lambda obs, skill, action: action[:, 0], lambda obs, skill: obs, False
    )
    lowest_band = figure.axes[0].collections[0].get_paths()[0].vertices
    assert lowest_band[:, 0].max() < -0.7  # Q is the first action, so it is lowest on the left
    assert np.ptp(lowest_band[:, 1]) == 2


def test_video_is_a_labelled_grid_of_the_skills(trained_run):
    resume(diayn, trained_run, eval_only=True, capture_video=True)
    *_, last_frame = imageio.get_reader(trained_run / "videos/eval.mp4").iter_data()
    assert last_frame.shape == (480, 480, 3)
    tiles = last_frame.reshape(2, 240, 2, 240, 3).swapaxes(1, 2).reshape(4, 240, 240, 3)
    for skill, tile in enumerate(tiles):
        np.testing.assert_allclose(locate_point(tile), run_skill(trained_run, skill)[-1], atol=0.1)
        assert tile[:25, :20].sum(-1).min() < 100  # the label's black outline


def test_skill_flag_records_one_skill_at_full_length_and_size(trained_run):
    long_episodes = {"max_episode_steps": 130}  # the grid stops at 100 frames
    resume(
        diayn, trained_run, eval_only=True, capture_video=True, skill=1, env_kwargs=long_episodes
    )
    frames = list(imageio.get_reader(trained_run / "videos/skill-1.mp4").iter_data())
    assert np.shape(frames) == (130, 128, 128, 3)
    np.testing.assert_allclose(locate_point(frames[12]), run_skill(trained_run, 1)[-1], atol=0.1)


# Export and fine-tuning


def test_discrete_skills_are_learned_and_exported():
    """On a frozen lake without holes, each skill goes to a different cell."""
    lake = {"desc": ["FFF", "FSF", "FFF"], "is_slippery": False, "max_episode_steps": 8}
    settings = {"env_id": "FrozenLake-v1", "env_kwargs": lake} | LEARNING_SETTINGS
    settings |= {"num_skills": 3, "discriminator_noise": 0.1}
    assert train(diayn, **settings)["accuracy"] > 0.85
    assert train(diayn, "control", **settings | {"total_timesteps": 1})["accuracy"] < 0.6
    _, agent = skills.load_run(Path("run"))
    states = np.eye(9, dtype=np.float32)
    expected = diayn.select_action(agent, states, agent.best_skill.expand(9), explore=False)
    assert load_policy("run")(torch.arange(9)).tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize("hidden_sizes", [(32, 32), (48, 40)])
def test_sac_starts_from_an_exported_skill(trained_run, hidden_sizes):
    skills.export_skill(trained_run, 2, Path("skill.pt"))
    train(sac, init_policy="skill.pt", hidden_sizes=hidden_sizes, total_timesteps=5, **SHORT_POINT)
    states = torch.tensor(run_skill(trained_run, 2))
    expected = load_policy(trained_run, skill=2)(states)
    torch.testing.assert_close(load_policy("skill.pt")(states), expected)
    torch.testing.assert_close(load_policy("run")(states), expected)
    Path("skill.pt").unlink()
    assert resume(sac, total_timesteps=30)["step"] == 30
    assert torch.equal(load_policy("run").obs_std, load_policy(trained_run).obs_std)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_sizes": (16, 32)}, r"\[32, 32\] or wider"),
        ({"hidden_sizes": (32,)}, r"\[32, 32\] or wider"),
        ({"env_id": "envs:Line-v0"}, "made for onefile_rl.tasks:Point-v0"),
        ({"normalize_obs": "off"}, "another --normalize-obs"),
        ({"init_policy": "nowhere"}, "cannot use nowhere as a policy"),
        ({"init_policy": ROOT / "tests/stored/format-1/ddpg"}, "continuous sac or diayn policy"),
    ],
)
def test_incompatible_initial_policy_is_rejected(trained_run, changes, message):
    compatible = {"init_policy": trained_run, "hidden_sizes": (32, 32), **SHORT_POINT}
    assert_rejected(sac, message, **compatible | changes)


def test_export_rejects_an_existing_file_and_an_unknown_skill(trained_run, monkeypatch):
    before = (trained_run / "policy.pt").read_bytes()
    with pytest.raises(InputError, match="must be a new file"):
        skills.export_skill(trained_run, 1, trained_run / "policy.pt")
    assert (trained_run / "policy.pt").read_bytes() == before
    monkeypatch.setattr(sys, "argv", ["skills.py", "export", str(trained_run), "4", "skill.pt"])
    with pytest.raises(SystemExit, match="skill must be from 0 to 3, not 4"):
        skills.main()


# Hierarchy


def test_meta_action_runs_its_skill_and_sums_the_rewards(trained_run):
    env = gym.make(SKILLS, policy=str(trained_run), env_id=POINT, steps=5)
    for skill in range(4):
        env.reset(seed=0)
        obs, reward, *_ = env.step(skill)
        states = run_skill(trained_run, skill)[1:6]
        np.testing.assert_allclose(obs, states[-1], atol=1e-5)
        assert reward == pytest.approx(-((states - 0.9) ** 2).sum(), abs=1e-4)
    with pytest.raises(InputError, match="2 observation values, not 3"):
        gym.make(SKILLS, policy=str(trained_run), env_id="Pendulum-v1")


def test_ppo_selects_the_skill_that_reaches_the_goal(trained_run):
    goal = run_skill(trained_run, 3)[-1].tolist()
    task = {"policy": str(trained_run), "env_id": POINT, "steps": 12, "goal": goal}
    task["max_episode_steps"] = 1  # one choice of skill, as in the paper
    ppo = {"beta": 0, "gamma": 0, "total_timesteps": 640, "num_steps": 64, "update_epochs": 8}
    train(girm, env_id=SKILLS, env_kwargs=task, learning_rate=0.01, **ppo)
    assert load_policy("run").act(np.full(2, 0.5)) == 3


def test_point_stops_at_the_walls():
    env = gym.make(POINT, goal=(1, 1))
    env.reset(seed=0)
    observations, rewards, *_ = zip(
        *(env.step(np.float32([5, -0.05])) for _ in range(6)), strict=True
    )
    np.testing.assert_allclose(observations[::5], [[0.6, 0.45], [1, 0.2]], atol=1e-6)
    assert rewards[-1] == pytest.approx(-0.64)


@pytest.mark.parametrize(("goal", "expected_reward"), [(0.5, 1), (6, 0)])
def test_cheetah_is_rewarded_only_at_its_goal(goal, expected_reward):
    env = gym.make("onefile_rl.tasks:CheetahGoal-v0", goal=goal)
    env.reset(seed=0)
    obs, reward, *_, info = env.step(np.zeros(6))
    assert (obs[0], reward) == (info["x_position"], expected_reward)


@pytest.mark.parametrize(
    ("position", "expected_success"),
    [((0, 0), False), ((6, 8), True), ((5.4, 7.4), True), ((5.2, 7.2), False), ((8, 6), False)],
)
def test_ant_succeeds_only_within_a_metre_of_its_goal(position, expected_success):
    env = gym.make("onefile_rl.tasks:AntGoal-v0")
    env.reset(seed=0)
    env.unwrapped.data.qpos[:2] = position
    obs, reward, terminated, _, info = env.step(np.zeros(8))
    assert obs[:2] == pytest.approx(position, abs=0.1)
    assert reward == terminated == info["is_success"] == expected_success


# Imitation


def test_trajectory_is_identified_by_a_trained_run_only(trained_run):
    for expected_skill in range(4):
        np.save("states.npy", run_skill(trained_run, expected_skill))
        np.savez("states.npz", Observations=run_skill(trained_run, expected_skill))
        skill, confidence = skills.identify_skill(trained_run, Path("states.npy"))
        assert skill == expected_skill
        assert confidence > 0.9
        assert skills.identify_skill(trained_run, Path("states.npz")) == (skill, confidence)
    assert skills.measure_retrieval(trained_run) >= 0.9
    train(diayn, **SHORT_POINT, **LEARNING_SETTINGS | {"total_timesteps": 1})
    assert skills.measure_retrieval(Path("run")) < 0.6
    np.save("wide.npy", np.zeros((5, 3)))
    with pytest.raises(InputError, match=r"shape \(N, 2\), found \(5, 3\)"):
        skills.identify_skill(trained_run, Path("wide.npy"))


@given(st.integers(1, 6))
def test_confidence_is_the_normalised_product_over_states(state_count):
    args = build_args(diayn)
    agent = diayn.Agent(1, 1, args)
    q = np.array([0.5, 0.3, 0.2])
    agent.discriminator[-1].weight.data.zero_()
    agent.discriminator[-1].bias.data = torch.tensor(q).log().float()
    posterior = skills.compute_posterior(args, agent, np.zeros((state_count, 1)))
    np.testing.assert_allclose(posterior, q**state_count / (q**state_count).sum(), rtol=1e-5)
