"""SAC's mathematics against hand-computed values and against torch's own classes."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor

import sac
from helpers import ROOT, build_args, load_checkpoint, read_scalars, train

identity = nn.Identity()  # an actor whose input is the mean and log std that it outputs


@given(st.floats(-2, 2), st.floats(-3, 0), st.integers(0, 99))
def test_log_probability_is_that_of_a_tanh_gaussian(mean, log_std, seed):
    torch.manual_seed(seed)
    action, log_prob = sac.sample_action(identity, tensor([[mean, log_std]]))
    torch.manual_seed(seed)
    noise = torch.randn(1, 1).item()
    expected_action = math.tanh(mean + math.exp(log_std) * noise)
    density = math.exp(-(noise**2) / 2 - log_std) / math.sqrt(2 * math.pi)
    assert action.item() == pytest.approx(expected_action, abs=1e-6)
    assert log_prob.item() == pytest.approx(math.log(density / (1 - expected_action**2)), abs=1e-4)


@pytest.mark.parametrize(("u", "log_jacobian"), [(10, -18.614), (50, -98.614), (-50, -98.614)])
def test_log_probability_is_finite_at_a_saturated_tanh(u, log_jacobian, monkeypatch):
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda gaussian: gaussian.mean)
    output = tensor([[float(u), 0.0]], requires_grad=True)
    _, log_prob = sac.sample_action(identity, output)
    log_prob.backward()
    assert log_prob.item() == pytest.approx(-0.9189 - log_jacobian, abs=1e-3)
    assert output.grad.tolist() == [[math.copysign(2, u), -1]]


def test_losses_by_hand():
    q, log_prob = tensor([[1.0, 5.0], [3.0, 2.0]]), tensor([-2.0, 4.0])
    assert sac.combine_critics(q, use_min=False).tolist() == [2, 3.5]
    min_q = sac.combine_critics(q, use_min=True)
    assert sac.compute_soft_value(min_q, log_prob, 0.5).tolist() == [1 + 1, 2 - 2]
    assert sac.compute_actor_loss(min_q, log_prob, 0.5).item() == -1
    assert sac.compute_critic_loss(q, tensor([1.0, 2.0])).item() == (9 / 2 + 4 / 2) / 2
    loss = sac.compute_alpha_loss(tensor(math.log(0.5)), tensor(-1.0), target_entropy=-3)
    assert loss.item() == pytest.approx(0.5 * (-1 + 3))


@pytest.mark.parametrize(("entropy", "direction"), [(-5.0, 1), (1.0, -1)])
def test_temperature_pushes_the_entropy_to_its_target(entropy, direction):
    log_alpha = nn.Parameter(tensor(0.0))
    sac.compute_alpha_loss(log_alpha, tensor(entropy), -2).backward()
    sac.Adam([log_alpha], 0.1).step()
    assert log_alpha.item() == pytest.approx(0.1 * direction)


def test_temperature_ignores_the_scale_of_the_actions():
    for name in ("unit", "wide"):
        train(sac, name, env_kwargs={"actions": name})
    unit, wide = (load_checkpoint(name)["agent"]["log_alpha"] for name in ("unit", "wide"))
    assert unit == wide != pytest.approx(math.log(sac.Args.initial_alpha))


def test_a_fixed_temperature_is_the_one_in_the_loss():
    for alpha in (0.0, 0.5):
        train(sac, f"run{alpha}", autotune=False, alpha=alpha, total_timesteps=11, q_lr=1e-9)
    (cold,), (warm,) = (read_scalars("losses/actor_loss", f"run{alpha}") for alpha in (0.0, 0.5))
    ((_, entropy),) = read_scalars("losses/entropy", "run0.5")
    assert cold[1] - warm[1] == pytest.approx(0.5 * entropy)
    assert load_checkpoint("run0.5")["agent"]["log_alpha"] == pytest.approx(
        math.log(sac.Args.initial_alpha)
    )


def test_paper_preset_matches_a_transcription_of_algorithm_1():
    args = build_args(sac, preset="paper", gamma=0.9, tau=0.25, q_lr=0.01, policy_lr=0.003)
    agent = sac.Agent(3, 2, args)
    reference = copy.deepcopy(agent)
    critic_optimizer = torch.optim.Adam(reference.critic.parameters(), 0.01)
    actor_optimizer = torch.optim.Adam(reference.actor.parameters(), 0.003)
    alpha_optimizer = torch.optim.Adam([reference.log_alpha], 0.01)

    def minimize_loss(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for seed in range(5):
        obs, next_obs = torch.randn(2, 8, 3)
        action = torch.rand(8, 2)
        reward = torch.randn(8)
        terminated = torch.randint(2, (8,)).float()
        step_count = torch.randint(1, 4, (8,)).float()
        batch = sac.Batch(obs, action, reward, next_obs, terminated, step_count)
        torch.manual_seed(seed)
        sac.update_agent(args, agent, batch, update_actor=True)

        torch.manual_seed(seed)
        alpha = reference.log_alpha.exp().item()
        next_action, next_log_prob = sac.sample_action(reference.actor, next_obs)
        value = torch.min(*reference.critic_target(next_obs, next_action)) - alpha * next_log_prob
        y = torch.where(terminated == 1, reward, reward + 0.9**step_count * value).detach()
        errors = [q - y for q in reference.critic(obs, action)]
        minimize_loss(critic_optimizer, sum(error.pow(2).mean() / 2 for error in errors))
        new_action, log_prob = sac.sample_action(reference.actor, obs)
        q = torch.min(*reference.critic(obs, new_action))
        minimize_loss(actor_optimizer, (alpha * log_prob - q).mean())
        minimize_loss(
            alpha_optimizer, -(reference.log_alpha.exp() * (log_prob.detach() - 2)).mean()
        )
        pairs = zip(
            reference.critic_target.parameters(), reference.critic.parameters(), strict=True
        )
        for old, new in pairs:
            old.data = 0.75 * old.data + 0.25 * new.data

    for name in ("actor", "critic", "critic_target"):
        actual, expected = (getattr(x, name).state_dict() for x in (agent, reference))
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert agent.log_alpha.item() == pytest.approx(reference.log_alpha.item(), abs=1e-6)


def make_agent_with_constant_critics(args):
    """Its critics return 1 and 3, and so do their targets."""
    agent = sac.Agent(1, 1, args)
    for critic in (agent.critic, agent.critic_target):
        for network, value in zip(critic, (1, 3), strict=True):
            nn.init.zeros_(network[-1].weight)
            nn.init.constant_(network[-1].bias, value)
    return agent


def make_zero_reward_batch(terminated):
    obs = torch.zeros(1, 1)
    return sac.Batch(obs, obs, torch.zeros(1), obs, tensor([terminated]), torch.ones(1))


CONSTANT_CRITIC_SETTINGS = {"autotune": False, "alpha": 0, "gamma": 1, "q_lr": 1e-12}


@pytest.mark.parametrize(("target_q", "first_target"), [("auto", 2), ("min", 1)])
def test_target_is_the_minimum_from_the_first_termination_on(target_q, first_target):
    args = build_args(sac, target_q=target_q, **CONSTANT_CRITIC_SETTINGS)
    agent = make_agent_with_constant_critics(args)
    for terminated, target in [(0.0, first_target), (1.0, 0), (0.0, 1)]:
        metrics = sac.update_agent(args, agent, make_zero_reward_batch(terminated), False)
        assert metrics["qf_loss"] == pytest.approx(((1 - target) ** 2 + (3 - target) ** 2) / 2)


@pytest.mark.parametrize(("actor_q", "expected"), [("mean", -2), ("min", -1)])
def test_actor_ascends_the_selected_combination_of_critics(actor_q, expected):
    args = build_args(sac, actor_q=actor_q, **CONSTANT_CRITIC_SETTINGS)
    agent = make_agent_with_constant_critics(args)
    metrics = sac.update_agent(args, agent, make_zero_reward_batch(1.0), True)
    assert metrics["actor_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [128, 128]),
        ({"hidden_sizes": (512, 64)}, [128, 64]),
        ({"actor_width": 0}, [256, 256]),
        ({"init_policy": "run"}, [256, 256]),
    ],
)
def test_actor_width_is_an_upper_limit(changes, expected):
    actor = sac.Agent(3, 1, sac.Args(**changes)).actor
    assert [actor[0].out_features, actor[2].out_features] == expected


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_stored_run_resumes_as_the_algorithm_that_it_was(format_name):
    args = sac.Args(resume=str(ROOT / "tests/stored" / format_name / "sac"))
    assert (args.actor_q, args.target_q) == ("min", "min")
    assert args.anneal_steps == 0
    assert (args.weight_decay, args.actor_width, args.initial_alpha) == (0, 0, 1)


def test_format_1_critics_keep_their_values_and_moments():
    directory = ROOT / "tests/stored/format-1/sac"
    stored = load_checkpoint(directory)["agent"]
    args = sac.Args(resume=str(directory))
    assert (args.n_step, args.layer_norm, args.policy_frequency) == (1, False, 1)
    agent = sac.Agent(3, 1, args)
    sac.load_agent(args, agent)
    inputs = torch.randn(5, 4)
    hidden = (inputs @ stored["critic.0.weight"] + stored["critic.0.bias"]).relu()
    expected = hidden @ stored["critic.2.weight"] + stored["critic.2.bias"]
    torch.testing.assert_close(agent.critic(inputs[:, :3], inputs[:, 3:]), expected[..., 0])
    assert agent.critic_optimizer.weights[6] is agent.critic[1][2].weight
    assert torch.equal(agent.critic_optimizer.exp_avg[6], stored["critic_adam.means.2"][1].T)


@pytest.mark.parametrize(("anneal_steps", "expected"), [(0, 1), (58, 0.55), (10, 0.1)])
def test_rates_fall_linearly_to_a_tenth(anneal_steps, expected):
    train(sac, anneal_steps=anneal_steps)  # the last update is at step 29
    agent = load_checkpoint()["agent"]
    for name in ("actor", "critic"):
        assert agent[f"{name}_optimizer.rate_scale"].item() == pytest.approx(expected)


def test_policy_frequency_counts_critic_updates():
    train(sac, policy_frequency=4)
    agent = load_checkpoint()["agent"]
    for name, updates in (("critic", 20), ("actor", 5), ("alpha", 5)):
        assert agent[f"{name}_optimizer.bias_correction1"].item() == pytest.approx(1 - 0.9**updates)


def test_exploration_draws_from_the_distribution_that_the_update_trains():
    agent = sac.Agent(1, 2, build_args(sac))
    obs = torch.ones(4, 1)
    torch.manual_seed(1)
    acted = sac.select_action(agent, obs.numpy(), explore=True)
    torch.manual_seed(1)
    sampled, _ = sac.sample_action(agent.actor, obs)
    torch.testing.assert_close(tensor(acted), sampled)
