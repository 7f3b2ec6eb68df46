"""DIAYN's objectives, update, options and learning."""

import copy
import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import diayn
import envs
from helpers import (
    ROOT,
    assert_rejected,
    assert_same_state,
    build_args,
    load_actor_weights,
    load_checkpoint,
    read_scalars,
    resume,
    train,
)
from onefile_rl.extras.skill_metrics import count_distinct_skills

LINE_SETTINGS = {
    "env_id": "envs:Line-v0",
    "env_kwargs": {"offset": 1000},
    "hidden_sizes": (32, 32),
    "batch_size": 64,
    "learning_starts": 200,
    "total_timesteps": 3000,
    "updates_per_step": 0.25,
    "num_envs": 4,
    "learning_rate": 3e-3,
    "gamma": 0.8,
    "discriminator_noise": 0.1,
}


def set_constant_discriminator(agent, probabilities):
    agent.discriminator[-1].weight.data.zero_()
    agent.discriminator[-1].bias.data = tensor(probabilities).log()


# Objectives


@given(st.integers(2, 300))
def test_reward_is_zero_at_chance_and_log_k_at_certainty(k):
    log_p = torch.full((k,), -math.log(k))
    skill = torch.arange(k)
    uniform = torch.zeros(k, k).log_softmax(1)
    certain = (99 * torch.eye(k)).log_softmax(1)
    torch.testing.assert_close(diayn.compute_skill_reward(uniform, log_p, skill, True), 0 * log_p)
    torch.testing.assert_close(diayn.compute_skill_reward(certain, log_p, skill, True), -log_p)


def test_reward_and_discriminator_loss_match_hand_computed_values():
    log_q = tensor([[0.5, 0.5], [0.9, 0.1]]).log()
    log_p = tensor([0.25, 0.75]).log()
    skill = tensor([0, 1])
    with_prior = diayn.compute_skill_reward(log_q, log_p, skill, add_p_z=True)
    without_prior = diayn.compute_skill_reward(log_q, log_p, skill, add_p_z=False)
    assert with_prior.exp().tolist() == pytest.approx([2, 2 / 15])
    assert without_prior.exp().tolist() == pytest.approx([0.5, 0.1])
    loss = diayn.compute_discriminator_loss(log_q, torch.zeros(2), skill)
    assert loss == pytest.approx(math.log(20) / 2)


@pytest.mark.parametrize(("gamma", "expected"), [(0.5, [2, 3, 3.5]), (1, [2, 4, 6]), (0, [2] * 3)])
def test_n_step_reward_matches_hand_computed_values(gamma, expected):
    reward = diayn.compute_n_step_reward(torch.full((3,), 2.0), tensor([1.0, 2, 3]), gamma)
    assert reward.tolist() == expected


def test_discrete_soft_value_matches_hand_computed_value():
    agent = diayn.Agent(1, 2, build_args(diayn), discrete=True)
    agent.actor = torch.nn.Linear(1, 2).requires_grad_(False)
    agent.actor.weight[:] = 0
    agent.actor.bias[:] = tensor([0.25, 0.75]).log()
    del agent.critic
    agent.critic = lambda state, action: 10 * state.T + tensor([[1.0, 8], [2, 4]]) @ action.T
    value, entropy = diayn.compute_policy_value(agent, tensor([[0.0], [1]]), alpha=0.5)
    expected_entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    expected_value = 0.25 * 1 + 0.75 * 4 + 0.5 * expected_entropy
    assert entropy.tolist() == pytest.approx([expected_entropy] * 2)
    assert value.tolist() == pytest.approx([expected_value, expected_value + 10])


# The update


def test_discriminator_ignores_skill_frequencies_in_the_buffer():
    """Three skills in the same state are at chance, though one has nine tenths of the rows."""
    args = build_args(diayn, learning_rate=0.01, discriminator_noise=0)
    agent = diayn.Agent(1, 1, args)
    zeros = torch.zeros(20, 1)
    ones = torch.ones(20)
    batch = diayn.Batch(zeros, zeros, tensor([0] * 18 + [1, 2]), zeros, ones, ones)
    for _ in range(500):
        diayn.update_discriminator(args, agent, batch)
    probabilities = agent.discriminator(zeros[:1]).softmax(1)[0]
    assert probabilities.tolist() == pytest.approx([1 / 3] * 3, abs=0.05)


@pytest.mark.parametrize(("add_p_z", "include_actions"), [(True, False), (False, True)])
def test_update_computes_each_loss_from_the_right_networks(add_p_z, include_actions):
    options = {"add_p_z": add_p_z, "include_actions": include_actions, "scale_entropy": 0.3}
    args = build_args(
        diayn, normalize_obs="off", gamma=0.9, tau=0.25, discriminator_noise=0.5, **options
    )
    agent = diayn.Agent(2, 1, args)
    agent.value_target[-1].bias += 5  # distinguishes it from the value network
    skill = torch.arange(8) % 3
    terminated = (torch.arange(8) % 2).float()
    step_count = tensor([1.0, 3]).repeat_interleave(4)
    reward_weight = tensor([1, 2.71]).repeat_interleave(4)
    discount = tensor([0.9, 0.729]).repeat_interleave(4)
    obs, next_obs = torch.randn(2, 8, 2)
    batch = diayn.Batch(obs, torch.rand(8, 1), skill, next_obs, terminated, step_count)
    state = torch.cat([batch.obs, torch.eye(3)[skill]], 1)
    next_state = torch.cat([batch.next_obs, torch.eye(3)[skill]], 1)

    for _ in range(2):  # the second reward must come from the updated discriminator
        old = copy.deepcopy(agent)
        with torch.random.fork_rng():  # the expected values use the same noise
            metrics = diayn.update_agent(args, agent, batch)
        inputs = batch.next_obs + 0.5 * torch.randn(8, 2)
        if include_actions:
            inputs = torch.cat([inputs, batch.action], 1)
        logits = old.discriminator(inputs)
        adjusted_logits = logits + agent.skill_frequencies.log()
        reward = logits.log_softmax(1)[range(8), skill] + math.log(3) * add_p_z
        next_value = (1 - terminated) * old.value_target(next_state)[:, 0]
        target = reward_weight * reward + discount * next_value
        action, log_prob = diayn.sample_action(old.actor, state)
        soft_value = torch.min(*agent.critic(state, action)) - 0.3 * log_prob
        expected = {
            "skill_reward": reward.mean(),
            "qf_loss": sum((q - target).pow(2).mean() / 2 for q in old.critic(state, batch.action)),
            "vf_loss": (old.value(state)[:, 0] - soft_value).pow(2).mean() / 2,
            "actor_loss": -soft_value.mean(),
            "discriminator_loss": -adjusted_logits.log_softmax(1)[range(8), skill].mean(),
        }
        torch.testing.assert_close({name: metrics[name] for name in expected}, expected)
        for name in ("actor", "critic", "value", "discriminator"):
            weight = next(getattr(agent, name).parameters())
            assert not torch.equal(weight, next(getattr(old, name).parameters()))
        assert all(parameter.grad is None for parameter in agent.parameters())
        average = 0.75 * old.value_target[-1].bias + 0.25 * agent.value[-1].bias
        torch.testing.assert_close(agent.value_target[-1].bias, average)


def test_discriminator_sees_only_the_selected_dimensions():
    args = build_args(diayn, discriminator_dims=(2, 0))
    obs = torch.arange(6.0).reshape(2, 3)
    assert diayn.select_discriminator_dims(args, obs).tolist() == [[2, 0], [5, 3]]
    train(diayn, env_id="envs:Line-v0", discriminator_dims=np.array([1]))
    assert resume(diayn, total_timesteps=40)["step"] == 40
    with pytest.raises(diayn.RunError, match="--discriminator-dims must be"):
        resume(diayn, total_timesteps=50, discriminator_dims=(0,))


# Skills in the training loop


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_n_step_transitions_stop_at_the_episode_end(end):
    changes = {"num_envs": 3, "buffer_size": 18, "env_kwargs": {"length": 4, "end": end}}
    train(diayn, n_step=3, total_timesteps=36, **changes)
    buffer = load_checkpoint()["buffer"]
    names = ("obs", "next_obs", "step_count", "terminated")
    rows = torch.column_stack([buffer[name] for name in names]).tolist()
    last = int(end == "terminated")
    episode = [[0, 1, 1, 0], [0, 2, 2, 0], [0, 3, 3, 0]]
    episode += [[1, 4, 3, last], [2, 4, 2, last], [3, 4, 1, last]]
    assert sorted(rows) == sorted(episode * 3)


def test_evaluation_pairs_states_and_actions_as_the_buffer_does():
    args = build_args(diayn, n_step=3, include_actions=True, env_kwargs={"length": 5})
    agent = diayn.Agent(1, 2, args)
    agent.discriminator = torch.nn.Identity()  # logits: the state, then the action
    env = diayn.EpisodeRecorder(diayn.make_env(args), history_length=None)
    env.reset(seed=0)
    for action in (0.1, 0.2, 0.3, 0.4, 0.5):
        env.step(np.float32([action, 0]))
    log_q = diayn.compute_episode_log_q(args, agent, env)
    inputs = log_q[:, :2] - log_q[:, 2:]
    torch.testing.assert_close(inputs, tensor([[1, 0.1], [2, 0.1], [3, 0.1], [4, 0.2], [5, 0.3]]))


def test_learning_rates_fall_linearly():
    train(diayn, total_timesteps=21, anneal_steps=40)
    state = load_checkpoint()["agent"]
    for name in ("actor", "critic", "value", "discriminator"):
        assert state[f"{name}_optimizer.rate_scale"] == pytest.approx(0.55)


def test_each_transition_is_stored_with_the_skill_that_acted():
    """An untrained policy's mean action differs by skill, so the stored actions identify it."""
    train(diayn, "initial", total_timesteps=1, num_envs=2, normalize_obs="off")
    checkpoint = load_checkpoint("initial")
    weights = checkpoint["agent"]
    weights["actor.2.weight"][2:] = 0
    weights["actor.2.bias"][2:] = -15  # the log standard deviation
    torch.save(checkpoint, "initial/checkpoint.pt")
    resume(diayn, "initial", total_timesteps=120, learning_starts=0, updates_per_step=1e-6)

    agent = diayn.Agent(1, 2, diayn.Args(resume="initial"))
    agent.load_state_dict(weights)
    buffer = load_checkpoint("initial")["buffer"]
    expected = diayn.select_action(agent, buffer["obs"].numpy(), buffer["skill"], explore=False)
    np.testing.assert_allclose(buffer["action"][2:], expected[2:], atol=1e-5)
    skills = buffer["skill"].reshape(20, 3, 2)  # episode, step, env
    assert (skills == skills[:, :1]).all()
    assert set(skills[:, 0, 0].tolist()) == set(skills[:, 0, 1].tolist()) == {0, 1, 2}


def test_skill_indices_can_exceed_255():
    result = train(diayn, num_skills=300, total_timesteps=150, updates_per_step=0.1)
    assert load_checkpoint()["buffer"]["skill"].max() > 255
    assert result["skill_returns"] == [3] * 300


def test_task_reward_only_ranks_the_skills():
    line = {"env_id": "envs:Line-v0", "find_best_skill_interval": 8}
    right = train(diayn, "right", **line)
    left = train(diayn, "left", env_kwargs={"reward_scale": -1}, **line)
    assert torch.equal(load_actor_weights("right"), load_actor_weights("left"))
    assert right["eval_return"] == max(right["skill_returns"])
    assert left["eval_return"] == -min(right["skill_returns"])
    assert left["best_skill"] != right["best_skill"]
    policy = torch.load("left/policy.pt", weights_only=True)
    assert policy["context"].tolist() == torch.eye(3)[left["best_skill"]].tolist()


@pytest.mark.parametrize("learn_p_z", [False, True])
def test_learned_prior_favours_discriminable_skills(learn_p_z):
    args = build_args(diayn, learn_p_z=learn_p_z)
    agent = diayn.Agent(1, 2, args)
    set_constant_discriminator(agent, [0.9, 0.05, 0.05])
    env = diayn.EpisodeRecorder(diayn.make_env(args), history_length=None)
    env.reset(seed=0)
    env.step(np.zeros(2, np.float32))
    diayn.sample_next_skill(args, agent, env, 1)
    samples = torch.stack([diayn.sample_next_skill(args, agent, env, 0) for _ in range(1000)])
    weights = tensor([0.9, 0.05, 1 / 3] if learn_p_z else [1.0, 1.0, 1.0])  # skill 2 has not run
    expected = weights / weights.sum()
    torch.testing.assert_close(agent.prior_logits.softmax(0), expected)
    torch.testing.assert_close(samples.bincount() / 1000, expected, atol=0.05, rtol=0)


def test_resume_is_exact_with_every_option():
    options = {"env_id": "envs:Line-v0", "learn_p_z": True, "include_actions": True, "num_envs": 2}
    options["n_step"] = 4
    train(diayn, "whole", total_timesteps=90, **options)
    train(diayn, "parts", total_timesteps=46, **options)
    resume(diayn, "parts", total_timesteps=90)
    assert_same_state("whole", "parts")
    assert load_checkpoint("whole")["agent"]["prior_logits"].std() > 0


def test_format_1_run_resumes_with_its_own_settings_and_weights():
    shutil.copytree(ROOT / "tests/stored/format-1/diayn", "run")
    stored = load_checkpoint()
    expected = json.loads(Path("run/result.json").read_text())
    result = resume(diayn, eval_only=True)
    for name in ("skill_returns", "skill_accuracies", "best_skill"):
        assert result[name] == pytest.approx(expected[name], rel=1e-4)

    args = diayn.Args(resume="run")
    assert (args.objective, args.layer_norm, args.discriminator_noise) == ("diayn", False, 0.4)
    agent = diayn.Agent(3, 1, args)
    diayn.load_agent(args, agent)
    state = torch.randn(5, 6)
    weights = stored["agent"]
    hidden = (state @ weights["value.0.weight"] + weights["value.0.bias"]).relu()
    value = hidden @ weights["value.2.weight"] + weights["value.2.bias"]
    torch.testing.assert_close(agent.value(state), value[0])

    resume(diayn, total_timesteps=40)
    rows = torch.cat(stored["buffer"][1])
    assert load_checkpoint()["buffer"]["skill"][:30].tolist() == rows[:, -2].tolist()


# Evaluation


def test_search_runs_when_due_on_its_own_seeds():
    train(diayn, find_best_skill_interval=12, best_skill_n_rollouts=2, eval_episodes=4)
    *searches, evaluation = (set(env.seeds) for env in envs.CREATED[1:] if env.seeds)
    assert [len(seeds) for seeds in searches] == [2, 2, 2]  # at steps 12, 24 and 30
    assert len(evaluation) == 4
    assert not evaluation & searches[0]


def test_eval_only_repeats_the_search():
    result = train(diayn, env_id="envs:Line-v0")
    flipped = resume(diayn, eval_only=True, env_kwargs={"reward_scale": -1})
    assert flipped["eval_return"] == -min(result["skill_returns"])


def test_evaluation_does_not_depend_on_how_skills_are_batched():
    args = build_args(diayn, env_id="envs:Line-v0", env_kwargs={}, num_skills=5, eval_episodes=2)
    agent = diayn.Agent(2, 1, args)
    expected = diayn.evaluate_agent(args, agent, None, [])["skill_returns"]
    assert len(set(expected)) == 5
    for args.num_envs in (2, 16):
        result = diayn.evaluate_agent(args, agent, None, [])
        assert result["skill_returns"] == pytest.approx(expected, abs=1e-5)


def test_result_and_table_report_every_skill(capsys):
    result = train(diayn)
    assert result["accuracy"] == pytest.approx(1 / 3)  # every skill visits the same states
    assert result["distinct_skills"] == 1
    assert result["coverage"] == 2  # x is 0.5, 1 and 1.5
    assert read_scalars("eval/accuracy") == [(30, pytest.approx(1 / 3))]
    assert read_scalars("skill_returns/2") == [(30, 3)]
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    start = rows.index(["skill", "return", "length", "accuracy"]) + 1
    assert [row[:3] for row in rows[start : start + 3]] == [[z, "3.0", "3"] for z in "012"]


def test_pseudo_reward_and_effective_skills_match_hand_computed_values():
    args = build_args(diayn)
    agent = diayn.Agent(1, 2, args)
    set_constant_discriminator(agent, [0.5, 0.3, 0.2])
    agent.prior_logits[:] = tensor([0.5, 0.25, 0.25]).log()
    result = diayn.evaluate_agent(args, agent, None, [])
    assert result["pseudo_reward"] == pytest.approx(math.log(1 * 1.2 * 0.8) / 3, abs=1e-6)
    assert result["effective_skills"] == pytest.approx(2**1.5)


@pytest.mark.parametrize(
    ("mean_states", "expected"),
    [
        ([[0.0], [0.1], [0.9]], 1),  # within one standard deviation
        ([[0.0], [1.5], [3.0]], 3),
        ([[40.0], [34], [-1], [-2], [-41], [-50], [-51]], 4),  # within a tenth of the range
        ([[0.0, 0], [0.8, 0.8]], 2),
    ],
)
def test_distinct_skill_count(mean_states, expected):
    assert count_distinct_skills(tensor(mean_states)) == expected


def test_skill_flag_evaluates_one_skill(capsys):
    all_skills = train(diayn, env_id="envs:Line-v0")
    for skill, expected in enumerate(all_skills["skill_returns"]):
        result = resume(diayn, eval_only=True, skill=skill)
        assert result["skill"] == skill
        assert result["skill_returns"] == [result["eval_return"]] == pytest.approx([expected])
        assert capsys.readouterr().out.splitlines()[-3].split()[0] == str(skill)
    with pytest.raises(diayn.RunError, match="--skill must be from 0 to 2, not 3"):
        resume(diayn, eval_only=True, skill=3)


class ArrayPosition(envs.Counter):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {"x_position": np.float32([info["x_position"]])}


gym.register("ArrayPosition-v0", ArrayPosition, max_episode_steps=9, disable_env_checker=True)


def test_position_may_be_an_array():
    assert train(diayn, env_id="ArrayPosition-v0", plot=True)["coverage"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_skills": 1}, "--num-skills must be from 2"),
        ({"discriminator_dims": (1,)}, "--discriminator-dims must be from 0 to 0"),
        ({"discriminator_dims": (-1,)}, "--discriminator-dims must be from 0 to 0"),
        ({"discriminator_dims": (0.5,)}, "--discriminator-dims must be integers"),
        ({"position_dims": (1,)}, "--position-dims must be from 0 to 0"),
        ({"n_step": 0}, "--n-step must be above 0"),
        ({"lateral_penalty": -1}, "--lateral-penalty must be 0 or more"),
        ({"skill": 1}, "--skill must be used with --eval-only"),
        ({"objective": "metra", "learn_p_z": True}, "need --objective diayn"),
        ({"freeze_obs_statistics": True, "learning_starts": 0}, "--learning-starts must be"),
        ({"preset": "locomotion"}, "as --position-dims"),
        ({"preset": "locomotion", "env_kwargs": "{"}, "must be a JSON object"),
    ],
)
def test_invalid_settings_are_rejected(changes, message):
    assert_rejected(diayn, message, **changes)


# Learning


@pytest.mark.parametrize(("precision", "n_step"), [("fp32", 4), ("bf16", 1)])
def test_skills_spread_over_a_line_with_observation_offset_1000(precision, n_step):
    result = train(diayn, precision=precision, n_step=n_step, **LINE_SETTINGS)
    assert result["accuracy"] > 0.75  # chance is 1/3
    assert result["eval_return"] - min(result["skill_returns"]) > 0.6


def test_control_skills_do_not_spread_if_the_discriminator_sees_only_the_time():
    result = train(diayn, discriminator_dims=(1,), **LINE_SETTINGS)
    assert result["accuracy"] < 0.4
    assert result["eval_return"] - min(result["skill_returns"]) < 0.3
