"""Whole runs of girm.py against a transcription of PPO that shares no code with it.

The transcription replays the actions that the env received. With one minibatch per epoch and
identical demonstration rows, it depends on no random number.
"""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import envs
import girm
from helpers import build_args, load_checkpoint, read_scalars, train

EPISODE_LENGTH = 3
ROLLOUT_LENGTH = 8
TOTAL_STEPS = 4 * ROLLOUT_LENGTH
DEMO_OBS = 2.0
DEMO_ACTION = 0.25


class ReferencePPO(nn.Module):
    """PPO on Counter-v0, with a reward of 1 per step, whose observation is the step index."""

    def __init__(self, args, weights, discrete, terminates):
        super().__init__()
        self.args = args
        self.discrete = discrete
        self.terminates = terminates
        output_count = 3 if discrete else 2
        self.actor = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, output_count))
        self.critic = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        self.log_std = nn.Parameter(torch.zeros(output_count))
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_std])
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters())
        self.return_scale = 0

    def get_policy(self, obs):
        if self.discrete:
            return Categorical(logits=self.actor(obs))
        return torch.distributions.Independent(Normal(self.actor(obs), self.log_std.exp()), 1)

    @torch.no_grad()
    def compute_advantages(self, obs):
        gamma = self.args.gamma
        returns_so_far = (1 - gamma ** (obs + 1)) / (1 - gamma)
        self.return_scale = max(returns_so_far.square().mean().sqrt(), 0.8 * self.return_scale)
        advantages = torch.zeros(len(obs) + 1)
        for t in reversed(range(len(obs))):
            ended = obs[t].item() == EPISODE_LENGTH - 1
            next_value = 0 if ended and self.terminates else self.critic(obs[t] + 1)
            td_error = 1 / self.return_scale + gamma * next_value - self.critic(obs[t])
            trace = 0 if ended else gamma * self.args.gae_lambda * advantages[t + 1]
            advantages[t] = td_error + trace
        return advantages[:-1]

    def update(self, obs, action, step):
        args = self.args
        advantage = self.compute_advantages(obs)
        value_target = advantage + self.critic(obs).detach().flatten()
        advantage = (advantage - advantage.mean()) / advantage.std()
        old_log_prob = self.get_policy(obs).log_prob(action).detach()
        lr = args.learning_rate
        if args.anneal_steps:
            lr *= np.interp(step, [0, args.anneal_steps], [1, 0.1])
        self.actor_optimizer.param_groups[0]["lr"] = lr if step > args.critic_warmup else 0
        self.critic_optimizer.param_groups[0]["lr"] = lr
        for _ in range(args.update_epochs):
            policy = self.get_policy(obs)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            loss = torch.max(-advantage * ratio, -advantage * clipped_ratio).mean()
            loss += args.kl_coef * (ratio - 1 - ratio.log()).mean()
            loss -= args.ent_coef * policy.entropy().mean()
            if args.demos:
                clone_error = self.actor(torch.tensor([DEMO_OBS])) - DEMO_ACTION
                loss += args.clone_coef * clone_error.square().mean()
            loss += 0.5 * (self.critic(obs).flatten() - value_target).square().mean()
            self.zero_grad()
            loss.backward()
            self.actor_optimizer.step()
            self.critic_optimizer.step()


def assert_matches_reference(actions="unit", end="terminated", **overrides):
    settings = {
        "env_kwargs": {"actions": actions, "end": end, "length": EPISODE_LENGTH},
        "num_steps": ROLLOUT_LENGTH,
        "num_minibatches": 1,
        "update_epochs": 3,
        "learning_rate": 0.01,
        "action_std": 0.1,  # small enough that the env clips no action
        "normalize_obs": "off",
        "beta": 0,
    } | overrides
    train(girm, "initial", total_timesteps=1, **settings)
    train(girm, total_timesteps=TOTAL_STEPS, **settings)
    received = max((env.received for env in envs.CREATED), key=len)[-TOTAL_STEPS:]
    action = torch.tensor(np.array(received))
    obs = (torch.arange(TOTAL_STEPS) % EPISODE_LENGTH).float()[:, None]

    reference = ReferencePPO(
        build_args(girm, **settings),
        load_checkpoint("initial")["agent"],
        discrete=actions == "discrete",
        terminates=end == "terminated",
    )
    for step in range(ROLLOUT_LENGTH, TOTAL_STEPS + 1, ROLLOUT_LENGTH):
        rows = slice(step - ROLLOUT_LENGTH, step)
        reference.update(obs[rows], action[rows], step)

    expected = reference.state_dict()
    weights = load_checkpoint()["agent"]
    actual = {name: weights[name] for name in expected}
    torch.testing.assert_close(actual, dict(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("actions", ["unit", "discrete"])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_beta_0_is_plain_ppo(actions, end):
    assert_matches_reference(actions, end, kl_coef=0, anneal_steps=0)
    assert read_scalars("losses/intrinsic_reward") == [(TOTAL_STEPS, 0)]


@pytest.mark.parametrize("actions", ["unit", "discrete"])
@pytest.mark.parametrize(
    "overrides",
    [{"ent_coef": 0.5}, {"kl_coef": 3}, {"anneal_steps": 20}, {"critic_warmup": 16}],
    ids=lambda overrides: next(iter(overrides)),
)
def test_ppo_settings_match_reference(actions, overrides):
    assert_matches_reference(actions, **overrides)


def test_cloning_term_matches_reference():
    np.savez("demos", observations=np.full((4, 1), DEMO_OBS), actions=np.full((4, 2), DEMO_ACTION))
    assert_matches_reference(
        demos="demos.npz",
        intrinsic="constant",
        clone_coef=2,
        clone_steps=0,
        vae_steps=0,
        critic_warmup=0,
    )
