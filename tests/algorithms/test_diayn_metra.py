"""diayn.py's --objective metra and --preset locomotion."""

import copy
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import diayn
from helpers import (
    ROOT,
    assert_rejected,
    assert_same_state,
    build_args,
    load_checkpoint,
    resume,
    train,
)
from onefile_rl import load_policy, skills
from onefile_rl.extras.locomotion import POSITION_DIMS

POINT_SETTINGS = {
    "env_id": "onefile_rl.tasks:Point-v0",
    "env_kwargs": {"max_episode_steps": 5},  # just enough to reach a wall
    "objective": "metra",
    "embedding": "scale",
    "lateral_penalty": 0.5,
    "anneal_steps": 2000,
    "num_skills": 4,
    "scale_entropy": 0.03,
    "freeze_obs_statistics": True,
    "hidden_sizes": (32, 32),
    "batch_size": 64,
    "learning_rate": 3e-3,
    "gamma": 0.8,
    "num_envs": 4,
    "learning_starts": 200,
    "total_timesteps": 2000,
    "updates_per_step": 0.25,
}


def test_reward_and_losses_match_hand_computed_values():
    displacement = tensor([[1.0, 3], [0.5, -0.5]], requires_grad=True)
    log_lambda = tensor(math.log(2), requires_grad=True)
    reward = diayn.compute_metra_reward(displacement, tensor([[0.0, 1], [-1, 0]]))
    assert reward.tolist() == [3, -0.5]

    embedding_loss, lambda_loss = diayn.compute_metra_losses(reward, displacement, log_lambda)
    slack = ((1 - 5) + 0.001) / 2  # the first row violates the constraint; the second is clipped
    assert embedding_loss.item() == pytest.approx(-1.25 - 2 * slack)
    assert lambda_loss.item() == pytest.approx(math.log(2) * slack)
    (embedding_loss + lambda_loss).backward()
    assert log_lambda.grad.item() == pytest.approx(slack)  # negative, so lambda rises
    torch.testing.assert_close(displacement.grad, tensor([[1, 3 - 0.5], [0.5, 0]]))


def test_lateral_cost_matches_hand_computed_values():
    displacement = tensor([[3.0, 4], [3, 4], [3, 4], [-3, -4]])
    vectors = tensor([[1.0, 0], [0.6, 0.8], [0.8, -0.6], [0.6, 0.8]])
    cost = diayn.compute_lateral_cost(displacement, vectors)
    assert cost.tolist() == pytest.approx([16, 0, 25, 0], abs=1e-5)


@given(st.integers(2, 40))
def test_skill_vectors_are_unit_vectors_that_sum_to_zero(skill_count):
    args = build_args(diayn, objective="metra", num_skills=skill_count)
    vectors = diayn.Agent(1, 1, args).skill_vectors
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(skill_count))
    torch.testing.assert_close(vectors.mean(0), torch.zeros(2))


@pytest.mark.parametrize("use_bf16", [False, True])
def test_update_rewards_displacement_in_fp32(use_bf16):
    args = build_args(diayn, objective="metra", num_skills=4, normalize_obs="off")
    agent = diayn.Agent(2, 1, args)
    obs = 100 + torch.randn(8, 2)  # in bf16, a step of 0.1 from here rounds to 0
    skill = torch.arange(8) % 4
    batch = diayn.Batch(obs, torch.rand(8, 1), skill, obs + 0.1, torch.ones(8), torch.ones(8))
    old = copy.deepcopy(agent)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
        reward, _ = diayn.update_embedding(args, agent, batch)
    displacement = old.discriminator(obs + 0.1) - old.discriminator(obs)
    vectors = tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    expected = (displacement * vectors[skill]).sum(1)
    torch.testing.assert_close(reward, expected, atol=1e-4, rtol=0)
    assert expected.abs().mean() > 1e-3
    assert agent.log_lambda < old.log_lambda  # the constraint is satisfied


def test_scaled_position_rewards_the_mean_step_less_its_lateral_cost():
    options = {"embedding": "scale", "lateral_penalty": 0.5, "normalize_obs": "off"}
    args = build_args(diayn, objective="metra", num_skills=4, **options)
    agent = diayn.Agent(2, 1, args)
    agent.discriminator[0].factor.data.fill_(2)
    obs = torch.zeros(2, 2)
    next_obs = tensor([[1.0, 3], [1, 3]])  # a step's displacement is (1, 3), then (2, 6)
    batch = diayn.Batch(obs, obs, tensor([0, 1]), next_obs, torch.zeros(2), tensor([2.0, 1]))
    reward, _ = diayn.update_embedding(args, agent, batch)
    assert reward.tolist() == pytest.approx([1 - 0.5 * 9, 6 - 0.5 * 4], abs=1e-5)


@pytest.mark.parametrize(
    ("one_hot_skills", "expected"), [(False, [7, 0, -1]), (True, [7, 0, 0, 0, 1])]
)
def test_networks_see_the_skill_vector_or_its_index(one_hot_skills, expected):
    args = build_args(diayn, objective="metra", num_skills=4, one_hot_skills=one_hot_skills)
    state = diayn.Agent(1, 1, args).append_skill(tensor([[7.0]]), tensor([3]))
    assert state[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("step", "anneal_steps", "expected"), [(0, 8, 0), (2, 8, 0.1), (9, 8, 0.4), (0, 0, 0.4)]
)
def test_lateral_penalty_rises_linearly(step, anneal_steps, expected):
    args = build_args(diayn, objective="metra", lateral_penalty=0.4, anneal_steps=anneal_steps)
    agent = diayn.Agent(1, 1, args)
    diayn.apply_schedules(args, agent, step)
    assert agent.penalty_weight.item() == pytest.approx(expected)


def test_format_4_run_resumes_with_its_own_settings():
    stored = ROOT / "tests/stored/format-4/diayn-metra"
    expected = json.loads((stored / "result.json").read_text())
    result = resume(diayn, stored, run_dir="run")
    for name in ("skill_returns", "skill_accuracies"):
        assert result[name] == pytest.approx(expected[name], rel=1e-3)
    args = diayn.Args(resume="run")
    assert (args.n_step, args.lateral_penalty, args.anneal_steps) == (1, 0, 0)
    obs = torch.randn(4, 18)
    assert torch.equal(load_policy(stored, skill=1)(obs), load_policy("run", skill=1)(obs))
    assert resume(diayn, total_timesteps=40)["step"] == 40


def measure_end_positions(directory):
    """Each skill's last position relative to the start, using only policy.pt."""
    env = gym.make(POINT_SETTINGS["env_id"])
    positions = []
    for skill in range(4):
        policy = load_policy(directory, skill=skill)
        obs, _ = env.reset(seed=0)
        for _ in range(5):
            obs, *_ = env.step(policy.act(obs))
        positions.append(obs - 0.5)
    return np.array(positions)


def test_skills_reach_the_walls_in_opposite_directions_and_untrained_ones_do_not():
    result = train(diayn, **POINT_SETTINGS)
    positions = measure_end_positions("run")
    assert np.abs(positions).max(1).min() > 0.4  # the optimum is 0.5
    assert np.linalg.norm(positions[:2] - positions[2:], axis=1).min() > 0.8
    assert result["distinct_skills"] == 4
    assert result["accuracy"] > 0.9
    assert not {"pseudo_reward", "effective_skills"} & result.keys()
    assert skills.measure_retrieval("run") > 0.9

    control = train(diayn, "control", **POINT_SETTINGS | {"total_timesteps": 1})
    assert np.abs(measure_end_positions("control")).max() < 0.2
    assert control["distinct_skills"] == 1


def test_preset_sets_the_position_of_each_body():
    for env_id in POSITION_DIMS:
        args = diayn.Args(preset="locomotion", env_id=env_id)
        diayn.validate_args(args)
        with diayn.make_env(args) as env:
            env.reset(seed=0)
            obs, *_, info = env.step(np.zeros(env.action_space.shape))
            assert env.spec.max_episode_steps == 200
        position = [info[key] for key in ("x_position", "y_position") if key in info]
        assert args.discriminator_dims == args.position_dims
        np.testing.assert_allclose(obs[list(args.position_dims)], position)


def test_scale_embeds_a_line_on_the_first_axis_and_rejects_three_dimensions():
    options = {"objective": "metra", "embedding": "scale"}
    args = build_args(diayn, **options)
    embedding = diayn.compute_embedding(args, diayn.Agent(1, 1, args), tensor([[3.0], [-1]]))
    assert embedding.tolist() == [[3, 0], [-1, 0]]
    assert_rejected(diayn, "--embedding must be network for 3", env_id="Pendulum-v1", **options)


def test_flags_override_the_preset():
    args = diayn.Args(
        preset="locomotion",
        env_id="HalfCheetah-v5",
        objective="diayn",
        env_kwargs='{"max_episode_steps": 7}',
    )
    diayn.validate_args(args)
    assert (args.objective, args.num_skills) == ("diayn", 16)
    expected = {"max_episode_steps": 7, "exclude_current_positions_from_observation": False}
    assert json.loads(args.env_kwargs) == expected


def test_preset_trains_resumes_and_exports_a_policy_that_ignores_the_position():
    settings = {"preset": "locomotion", "env_id": "Ant-v5", "env_kwargs": {"max_episode_steps": 8}}
    train(diayn, "whole", plot=True, **settings)
    train(diayn, "parts", total_timesteps=20, **settings)
    resume(diayn, "parts", total_timesteps=30)
    assert_same_state("whole", "parts")
    checkpoint = load_checkpoint("whole")
    random_obs = checkpoint["buffer"]["obs"][:10]
    torch.testing.assert_close(checkpoint["agent"]["normalizer.mean"], random_obs.mean(0))

    args, agent = skills.load_run("whole")
    moved_obs = random_obs + 50 * (torch.arange(29) < 2)
    expected = diayn.select_action(agent, random_obs.numpy(), torch.full((10,), 2), explore=False)
    np.testing.assert_allclose(load_policy("whole", skill=2)(moved_obs), expected, atol=1e-5)
    assert agent.normalizer(moved_obs).max() > 10  # the embedding's input is not clipped

    task_kwargs = json.loads(args.env_kwargs)
    for env_id, kwargs in [("Ant-v5", task_kwargs), ("onefile_rl.tasks:AntGoal-v0", {})]:
        env = gym.make("onefile_rl.tasks:Skills-v0", policy="whole", env_id=env_id, **kwargs)
        env.reset(seed=0)
        assert env.action_space.n == 3
        assert env.step(2)[0].shape == (29,)

    skills.export_skill("whole", 2, Path("skill.pt"))
    np.testing.assert_allclose(load_policy("skill.pt")(moved_obs), expected, atol=1e-5)
