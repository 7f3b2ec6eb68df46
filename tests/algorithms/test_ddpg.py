"""The deterministic policy gradient, exploration noise, batch norm and the paper's preset."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor

import ddpg
import envs
from helpers import (
    assert_rejected,
    assert_same_state,
    build_args,
    build_argv,
    edit_constructor,
    load_buffer,
    load_checkpoint,
    resume,
    run_python,
    train,
)


def make_random_batch(size=8, offset=0.0):
    obs, next_obs = offset + torch.randn(2, size, 3)
    terminated = (torch.arange(size) % 2).float()
    step_count = 1.0 + torch.arange(size) % 3
    return ddpg.Batch(obs, torch.rand(size, 2), torch.randn(size), next_obs, terminated, step_count)


def compute_unpenalized_loss(actor, critic, obs):
    return ddpg.compute_actor_loss(critic(obs, actor(obs).tanh()), actor(obs), action_penalty=0)


@given(st.integers(0, 99))
def test_the_actors_gradient_matches_finite_differences(seed):
    torch.manual_seed(seed)
    actor, obs = nn.Linear(3, 2), torch.randn(16, 3)

    def critic(obs, action):
        return (3 * action + obs[:, :2]).sin().sum(-1)

    (gradient,) = torch.autograd.grad(compute_unpenalized_loss(actor, critic, obs), actor.weight)
    direction, returns = torch.randn(2, 3), []
    for step in (1e-5, -1e-5):
        weight = actor.weight.double() + step * direction.double()
        returns.append(critic(obs, (obs.double() @ weight.T + actor.bias).tanh()).mean().item())
    slope = (returns[0] - returns[1]) / 2e-5
    assert -(gradient * direction).sum().item() == pytest.approx(slope, abs=1e-4)


def test_the_stochastic_gradient_tends_to_the_deterministic_one():
    """DPG, Theorem 2, with the expectation over actions taken by quadrature."""
    actor, obs = nn.Linear(3, 1), torch.randn(16, 3)

    def critic(obs, action):
        return (3 * action[..., 0] + obs[:, 0]).sin()

    (exact,) = torch.autograd.grad(-compute_unpenalized_loss(actor, critic, obs), actor.weight)
    nodes, weights = map(tensor, np.polynomial.hermite_e.hermegauss(40))
    gaps = []
    for sigma in (1, 0.3, 0.1, 0.01):
        mean = actor(obs).tanh().double()
        actions = (mean + sigma * nodes[:, None, None]).detach()  # (node, B, 1)
        log_prob = torch.distributions.Normal(mean, sigma).log_prob(actions)[..., 0]
        surrogate = weights @ (log_prob * critic(obs, actions)).mean(1) / weights.sum()
        (stochastic,) = torch.autograd.grad(surrogate, actor.weight)
        gaps.append(((stochastic - exact).norm() / exact.norm()).item())
    assert gaps == pytest.approx([1 - np.exp(-4.5 * s**2) for s in (1, 0.3, 0.1, 0.01)], abs=1e-4)


def test_losses_by_hand():
    q = tensor([1.0, 5.0])
    assert ddpg.compute_critic_loss(q, tensor([2.0, 2.0]), expectile=0.5) == 5
    assert ddpg.compute_critic_loss(q, tensor([2.0, 2.0]), expectile=0.25) == 0.25 * 1 + 0.75 * 9
    assert ddpg.compute_actor_loss(q, tensor([[1.0], [-3.0]]), action_penalty=0.5) == -3 + 2.5
    network = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1))
    network[0].weight.data = tensor([[3.0, 4.0]])
    assert ddpg.compute_l2_penalty(network, 0.1).item() == pytest.approx(0.05 * 25)
    assert ddpg.compute_l2_penalty(network, 0.0) == 0


def test_the_update_uses_both_targets_and_then_moves_them():
    args = build_args(
        ddpg, normalize_obs="off", gamma=0.9, tau=0.25, expectile=0.5, action_penalty=0
    )
    agent, batch = ddpg.Agent(3, 2, args), make_random_batch()
    for parameter in [*agent.actor_target.parameters(), *agent.critic_target.parameters()]:
        parameter.normal_()
    old = copy.deepcopy(agent)
    metrics = ddpg.update_agent(args, agent, batch, True)
    next_q = old.critic_target(batch.next_obs, old.actor_target(batch.next_obs).tanh())
    target = torch.where(
        batch.terminated == 1, batch.reward, batch.reward + 0.9**batch.step_count * next_q
    )
    q_loss = (old.critic(batch.obs, batch.action) - target).pow(2).mean()
    actor_loss = -agent.critic(batch.obs, old.actor(batch.obs).tanh()).mean()
    torch.testing.assert_close((metrics["qf1_loss"], metrics["actor_loss"]), (q_loss, actor_loss))
    for name in ("actor", "critic"):
        before = next(getattr(old, f"{name}_target").parameters())
        after = next(getattr(agent, f"{name}_target").parameters())
        online = next(getattr(agent, name).parameters())
        torch.testing.assert_close(after, 0.75 * before + 0.25 * online)


def test_policy_frequency_counts_critic_updates():
    train(ddpg, policy_frequency=4)
    for name, updates in (("critic", 20), ("actor", 5)):
        assert load_checkpoint()["agent"][f"{name}_optimizer.bias_correction1"] == pytest.approx(
            1 - 0.9**updates
        )


@pytest.mark.parametrize(
    ("noise", "std", "autocorrelation"), [("gaussian", 0.1, 0), ("ou", 0.19, 0.85)]
)
def test_noise_is_shared_by_no_two_envs_or_dimensions(monkeypatch, noise, std, autocorrelation):
    edit_constructor(monkeypatch, ddpg.Agent, lambda agent: agent.actor[-1].weight.data.zero_())
    changes = {"total_timesteps": 6000, "learning_starts": 0, "updates_per_step": 1e-9}
    train(
        ddpg, noise=noise, exploration_noise=0.1, num_envs=2, env_kwargs={"length": 1500}, **changes
    )
    added = load_buffer()["action"].numpy().reshape(-1, 4)  # step, then env and dimension
    np.testing.assert_allclose(added.std(0), std, rtol=0.15)
    np.testing.assert_allclose(np.corrcoef(added.T), np.eye(4), atol=0.15)
    assert np.corrcoef(added[1:, 0], added[:-1, 0])[0, 1] == pytest.approx(
        autocorrelation, abs=0.06
    )


def test_ou_noise_restarts_with_each_episode_of_each_env():
    train(
        ddpg,
        num_envs=20,
        total_timesteps=400,
        env_id="Hopper-v5",
        learning_starts=0,
        updates_per_step=0.01,
        exploration_noise=0.5,
    )
    fresh = [len(actions) == 0 for _, actions, _ in load_checkpoint()["envs"]]
    assert 0 < sum(fresh) < 20
    assert (load_checkpoint()["agent"]["noise"] == 0).all(1).tolist() == fresh


def test_noisy_actions_are_stored_as_the_env_got_them():
    train(ddpg, exploration_noise=5, learning_starts=0)
    assert load_buffer()["action"].abs().max() == 1
    np.testing.assert_array_equal(load_buffer()["action"], envs.CREATED[0].received)


def test_the_papers_networks():
    agent = ddpg.Agent(17, 6, ddpg.Args(preset="paper"))
    kinds = [type(layer).__name__ for layer in agent.actor]
    assert kinds == ["BatchNorm1d", *["Linear", "BatchNorm1d", "ReLU"] * 2, "Linear"]
    assert [type(layer).__name__ for layer in agent.critic.state] == kinds[:4]
    assert [type(layer).__name__ for layer in agent.critic.joint] == ["Linear", "ReLU"]
    for network, shapes in (
        (agent.actor, [(400, 17), (300, 400), (6, 300)]),
        (agent.critic, [(400, 17), (300, 406), (1, 300)]),
    ):
        weights = [layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)]
        assert [tuple(weight.shape) for weight in weights] == shapes
        bounds = [shapes[0][1] ** -0.5, shapes[1][1] ** -0.5, 3e-3]
        assert [weight.abs().max().item() for weight in weights] == pytest.approx(bounds, rel=0.05)


def test_flags_beside_the_preset_apply_even_at_their_default_values():
    argv = ["--preset", "paper", "--tau", ddpg.Args.tau, "--no-batch-norm", "--run-dir=run"]
    run_python(ddpg.__file__, *build_argv(ddpg, hidden_sizes=(8, 8)), *argv).check_returncode()
    config = json.loads(Path("run/config.json").read_text())
    assert (config["tau"], config["batch_norm"]) == (ddpg.Args.tau, False)
    assert (config["weight_decay"], config["action_layer"]) == (1e-2, 2)
    assert ddpg.Args(resume="run").tau == ddpg.Args.tau


def test_batch_norm_in_each_of_its_modes():
    args = ddpg.Args(preset="paper", hidden_sizes=(8, 8))
    agent = ddpg.Agent(3, 2, args)
    for _ in range(150):
        ddpg.update_agent(args, agent, make_random_batch(64, offset=1000), True)
    batch, state = make_random_batch(64, offset=1000), copy.deepcopy(agent.state_dict())

    # Acting and reading a target use stored statistics, and do not change them.
    together = ddpg.select_action(agent, batch.obs.numpy(), explore=False)
    np.testing.assert_allclose(
        ddpg.select_action(agent, batch.obs[:1].numpy(), False), together[:1], atol=1e-4
    )
    q = agent.critic_target(batch.obs, batch.action)
    torch.testing.assert_close(agent.critic_target(batch.obs[:1], batch.action[:1]), q[:1])
    for norm in (agent.actor[0], agent.actor_target[0], agent.critic_target.state[0]):
        assert norm.running_mean.tolist() == pytest.approx([1000] * 3, abs=0.5)
    torch.testing.assert_close(agent.state_dict(), state, rtol=0, atol=0)

    # Training uses the batch's own, also after acting: shifting the whole batch changes nothing.
    torch.testing.assert_close(
        agent.actor(batch.obs), agent.actor(batch.obs - 7), atol=1e-3, rtol=0
    )

    # A target takes the statistics of its own activations on the batch's states.
    agent.actor_target[1].weight.mul_(10)
    ddpg.adopt_statistics(agent.actor_target, batch.obs)
    normalised = agent.actor_target[:3](batch.obs)
    assert normalised.std(0).tolist() == pytest.approx([1] * 8, abs=0.05)


def test_batch_norm_does_not_hide_the_step_from_s_to_the_next_state():
    """Normalised by their own statistics, Counter's next states 1, 2, 3 would look like 0, 1, 2."""
    train(
        ddpg,
        batch_norm=True,
        hidden_sizes=(16,),
        batch_size=64,
        total_timesteps=500,
        tau=0.1,
        q_lr=0.01,
        gamma=1,
        expectile=0.5,
    )
    agent = ddpg.Agent(1, 2, ddpg.Args(resume="run"))
    agent.load_state_dict(load_checkpoint()["agent"])
    obs = agent.eval().normalizer(tensor([[0.0], [1.0], [2.0]]))
    q = agent.critic(obs, agent.actor(obs).tanh())
    assert q.tolist() == pytest.approx([3, 2, 1], abs=0.4)


def test_the_preset_resumes_exactly():
    paper = {"preset": "paper", "hidden_sizes": (8, 8), "env_id": "envs:Line-v0", "num_envs": 2}
    train(ddpg, "whole", total_timesteps=60, eval_freq=8, **paper)
    train(ddpg, "parts", total_timesteps=34, **paper)
    resume(ddpg, "parts", total_timesteps=60)
    assert_same_state("whole", "parts")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_norm": True, "batch_size": 1}, "--batch-size must be above 1 with --batch-norm"),
        ({"action_layer": 2}, "--action-layer must be from 1 to 1"),
        ({"noise": "pink"}, "--noise must be one of"),
        ({"ou_theta": 2}, "--ou-theta must be above 0 and at most 1"),
    ],
)
def test_invalid_args_are_rejected(changes, message):
    assert_rejected(ddpg, message, **changes)
