# /// script
# requires-python = ">=3.14"
# dependencies = ["gymnasium[mujoco]>=1.4", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#                 "tqdm>=4.70", "tyro>=1.0"]
# ///
"""Diversity Is All You Need (DIAYN): skills learned without the task's reward.

One policy holds many skills. Each episode draws a skill z; a discriminator q(z|s) learns to infer
z from the states reached; and soft actor-critic maximises log q(z|s) - log p(z), so the skills move
apart. The task's reward only ranks them. "DIAYN" equations are from Eysenbach et al.,
https://arxiv.org/abs/1802.06070, and "SAC" ones from Haarnoja et al.,
https://arxiv.org/abs/1812.05905. The value network is that of https://arxiv.org/abs/1801.01290.

    python algos/diayn.py
    python algos/diayn.py --preset locomotion --env-id Ant-v5
    python algos/diayn.py --resume runs/NAME --eval-only --capture-video --skill 3

Differences from the paper and its code:

- The discriminator's input is noisy, so that nearly equal static poses do not count as different
  skills (--discriminator-noise).
- The discriminator's loss is adjusted for each skill's frequency in the buffer. Otherwise a skill
  whose episodes terminate early becomes rare, earns less for that, and terminates earlier still.
- The reward scores the state after the action, which the action can influence, and z is drawn per
  episode. The authors' code scores the state before, and draws z every 1,000 steps.
- Targets bootstrap after n steps, as in sac.py, and the last state's reward stands for all n.
  Values then propagate n times as fast, for no more work (--n-step).
- The learning rates fall linearly, so that gaits settle (--anneal-steps).
- The policy is one reparameterised Gaussian and Q has a twin, as in later SAC, for a less noisy
  gradient and less overestimation.
- With discrete actions the policy is a softmax, and the soft value an exact sum over the actions.
- Small networks, 16 envs and one update in 8 steps make a run cheap enough for a CPU.
- The best skill is searched for rarely, and with deterministic episodes, as it is later used.
- --learn-p-z scores a skill by its latest episode, which needs no history of steps.
- Observations are standardised and products use bf16, as in sac.py.

log q(z|s) saturates once poses differ. --objective metra replaces the discriminator with an
embedding phi, and rewards displacement in it, which does not saturate: Park et al., "METRA",
https://arxiv.org/abs/2310.08887. Its skills are evenly spaced unit vectors in the plane, so that
they stay discrete. --preset locomotion departs from it in three ways:

- phi sees the position alone, which is faster to learn (--discriminator-dims).
- phi learns only a scale. A network magnifies a region in which the body is slow, which rewards a
  slow gait, and a matrix shrinks the axis that is learned last (--embedding scale).
- Displacement across a skill's direction is penalised. Otherwise all skills that point roughly
  along an easy direction follow it, at full speed (--lateral-penalty).
"""

import copy
import io
import json
import math
import os
import re
import signal
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import batched, cycle, pairwise, product
from operator import itemgetter
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical, Normal, TanhTransform
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "diayn"
# Settings that --resume cannot change, in addition to env_id and env_kwargs.
FIXED_SETTINGS = (
    "preset objective num_skills discriminator_dims position_dims include_actions num_envs "
    "buffer_size hidden_sizes layer_norm normalize_obs freeze_obs_statistics embedding "
    "one_hot_skills"
).split()
# --preset locomotion also adds a MuJoCo body's position to the observation, as --position-dims
# and --discriminator-dims, and limits episodes to 200 steps.
LOCOMOTION_SETTINGS = {
    "objective": "metra",
    "num_skills": 16,
    "scale_entropy": 0.03,
    "embedding": "scale",
    "lateral_penalty": 0.3,
    "gamma": 0.98,
    "n_step": 3,
    "tau": 0.05,
    "layer_norm": True,
    "freeze_obs_statistics": True,  # running ones would shrink the position as the skills spread
    "total_timesteps": 750_000,
    "eval_episodes": 3,
}


@dataclass(kw_only=True)
class Args:
    """Discover skills with DIAYN on a gymnasium task with continuous or discrete actions."""

    preset: Literal["default", "locomotion"] = "default"  # changes the settings not given here
    objective: Literal["diayn", "metra"] = "diayn"  # reward log q(z|s), or METRA's displacement
    num_skills: int = 20  # skills to discover
    scale_entropy: float = 0.1  # alpha, the fixed weight of the policy's entropy
    discriminator_dims: tuple[int, ...] = ()  # indices of the observations it sees (default: all)
    position_dims: tuple[int, ...] = ()  # indices of observations hidden from the policy, Q and V
    discriminator_noise: float = 0.5  # std on its normalised input in updates; metra uses none
    include_actions: bool = False  # the discriminator sees the action as well as the state
    add_p_z: bool = True  # subtract log p(z) in the reward, which rewards staying alive
    learn_p_z: bool = False  # sample the skills that are easy to discriminate more often
    find_best_skill_interval: int = 250_000  # steps between searches; 0 searches only at the end
    best_skill_n_rollouts: int = 2  # episodes per skill in the search for the best task return

    embedding: Literal["network", "scale"] = "network"  # metra: what phi learns
    lateral_penalty: float = 0.0  # metra: weight of the squared displacement across z
    one_hot_skills: bool = False  # metra: the networks see z's index instead of its vector

    gamma: float = 0.99  # discount factor
    n_step: int = 4  # steps before the target bootstraps
    tau: float = 0.01  # Polyak averaging coefficient of the target value network
    learning_rate: float = 1e-3  # of all four networks
    anneal_steps: int = 500_000  # until the learning rates are a tenth; 0 keeps them
    hidden_sizes: tuple[int, ...] = (128, 128)  # widths of the hidden layers of each network
    layer_norm: bool = False  # normalise the hidden layers of Q and V
    normalize_obs: Literal["standardize", "center", "off"] = "standardize"  # by running statistics
    freeze_obs_statistics: bool = False  # keep those of the random steps, and do not clip

    buffer_size: int = 1_000_000  # capacity of the replay buffer, in transitions
    batch_size: int = 128  # transitions per update
    learning_starts: int = 5_000  # steps of uniformly random actions before the first update
    updates_per_step: float = 0.125  # update-to-data ratio, above or below 1

    env_id: str = "Hopper-v5"  # a gymnasium id, or module:Env-v0 from the working directory
    env_kwargs: str = "{}"  # keyword arguments of gym.make, as a JSON object
    num_envs: int = 16  # env instances, in training and in evaluation
    async_envs: bool = False  # step each env in a worker process, during the update
    total_timesteps: int = 500_000  # transitions, rounded up to a multiple of --num-envs
    seed: int = 1  # seeds the weights, the noise and every episode

    exp_name: str = ALGORITHM  # part of the run directory's name
    run_dir: str | None = None  # a new or empty output directory (default: under runs/)
    resume: str | None = None  # a run directory to continue; its settings become the defaults
    eval_only: bool = False  # with --resume: evaluate, write eval.json and change nothing else
    skill: int = -1  # with --eval-only: evaluate and record this skill alone; -1 selects all
    eval_freq: int = 250_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 2  # episodes per skill in each evaluation; 0 disables it and the search
    save_freq: int = 100_000  # steps between checkpoints; 0 saves only at the start and the end
    save_full_state: bool = True  # store the replay buffer in checkpoints, for exact resume
    plot: bool = True  # plot the skills' traces, and Q under the policy, at each evaluation
    capture_video: bool = False  # record a grid of all skills at each evaluation
    track: bool = False  # log to Weights & Biases as well

    device: str = "auto"  # cpu, cuda, cuda:N or mps (untested); auto selects CUDA if available
    num_threads: int = 1  # CPU threads for torch
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto selects bf16 where it is native
    compile: bool = True  # compile the update, which needs a C++ compiler

    def __new__(cls, **explicit: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["explicit_fields"] = set(explicit)
        return args

    def __post_init__(self) -> None:
        """Fields that were not passed take the resumed run's values, or else the preset's."""
        preset_settings = LOCOMOTION_SETTINGS if self.preset == "locomotion" else {}
        defaults = preset_settings | read_settings(self.resume)
        for name in defaults.keys() - vars(self)["explicit_fields"]:
            setattr(self, name, defaults[name])


# Networks


def build_hidden_layers(*sizes: int, layer_norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for in_dim, out_dim in pairwise(sizes):
        layers.append(nn.Linear(in_dim, out_dim))
        if layer_norm:
            layers.append(nn.LayerNorm(out_dim))
        layers.append(nn.ReLU())
    return layers


class ValueHead(nn.Linear):
    """nn.Linear(in_features, 1) that stays in fp32 under autocast; bf16 rounds 501 to 500."""

    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, 1)

    def forward(self, features: Tensor) -> Tensor:
        return (features * self.weight).sum(-1, keepdim=True) + self.bias


class TwinCritic(nn.ModuleList):
    """Two independent Q-networks: (B, obs), (B, action) -> (2, B)."""

    def __init__(self, in_dim: int, hidden_sizes: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        for _ in range(2):
            network = build_hidden_layers(in_dim, *hidden_sizes, layer_norm=layer_norm)
            network.append(ValueHead(hidden_sizes[-1]))
            self.append(network)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, action], -1)
        return torch.stack([network(inputs).squeeze(-1) for network in self])


class Scale(nn.Module):
    """Multiplies all its inputs by one learned factor."""

    def __init__(self) -> None:
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.factor * inputs


class Agent(nn.Module):
    """All learned state. Any nn.Module with the same shapes can replace a network."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args, discrete: bool = False) -> None:
        super().__init__()
        self.discrete = discrete  # discrete actions are one-hot everywhere
        self.normalizer = Normalizer(obs_dim, args.normalize_obs)
        if args.freeze_obs_statistics:
            self.normalizer.clip = math.inf
        is_visible = [index not in args.position_dims for index in range(obs_dim)]
        self.obs_mask = nn.Buffer(torch.tensor(is_visible).float(), persistent=False)

        skill_codes = torch.eye(args.num_skills)  # row z is the networks' input for skill z
        if args.objective == "metra":
            angles = 2 * math.pi * torch.arange(args.num_skills) / args.num_skills
            self.skill_vectors = nn.Buffer(torch.stack([angles.cos(), angles.sin()], -1))
            self.log_lambda = nn.Parameter(torch.tensor(math.log(30)))  # a Lagrange multiplier
            self.lambda_optimizer = Adam([self.log_lambda], lr=3e-4)
            self.penalty_weight = nn.Buffer(torch.tensor(args.lateral_penalty), persistent=False)
            if not args.one_hot_skills:
                skill_codes = self.skill_vectors.clone()
        self.skill_codes = nn.Buffer(skill_codes, persistent=False)

        sizes = args.hidden_sizes
        state_dim = obs_dim + skill_codes.shape[1]  # a state is an observation and a skill's code
        # (B, state) -> (B, 2 * action): the Gaussian's mean, then its log standard deviation;
        # or (B, action): the logits of discrete actions
        self.actor = build_hidden_layers(state_dim, *sizes)
        self.actor.append(nn.Linear(sizes[-1], action_dim if discrete else 2 * action_dim))
        self.critic = TwinCritic(state_dim + action_dim, sizes, args.layer_norm)
        # (B, state) -> (B, 1): the soft value
        self.value = build_hidden_layers(state_dim, *sizes, layer_norm=args.layer_norm)
        self.value.append(ValueHead(sizes[-1]))
        self.value_target = copy.deepcopy(self.value).requires_grad_(False).eval()
        # (B, input) -> (B, skill): the logits of q(z|s); or (B, 2): METRA's embedding phi(s)
        input_dim = (len(args.discriminator_dims) or obs_dim) + action_dim * args.include_actions
        output_dim = args.num_skills if args.objective == "diayn" else 2
        self.discriminator = build_hidden_layers(input_dim, *sizes)
        self.discriminator.append(nn.Linear(sizes[-1], output_dim))
        if args.objective == "metra" and args.embedding == "scale":
            self.discriminator = nn.Sequential(Scale(), nn.ZeroPad1d((0, 2 - input_dim)))

        self.actor_optimizer = Adam(self.actor.parameters(), lr=args.learning_rate)
        self.critic_optimizer = Adam(self.critic.parameters(), lr=args.learning_rate)
        self.value_optimizer = Adam(self.value.parameters(), lr=args.learning_rate)
        self.discriminator_optimizer = Adam(self.discriminator.parameters(), lr=args.learning_rate)

        uniform = torch.full((args.num_skills,), 1 / args.num_skills)
        self.prior_logits = nn.Buffer(uniform.log())  # of p(z); only --learn-p-z changes them
        self.skill_frequencies = nn.Buffer(uniform)  # in the replay buffer, as a running average
        self.skills = nn.Buffer(torch.randint(args.num_skills, (args.num_envs,)))  # one per env
        self.best_skill = nn.Buffer(torch.tensor(0))

    def append_skill(self, obs: Tensor, skill: Tensor) -> Tensor:
        """The input of the policy, Q and V: (B, obs), (B,) -> (B, state)."""
        return torch.cat([obs * self.obs_mask, self.skill_codes[skill]], -1)


def select_discriminator_dims(args: Args, obs: Tensor) -> Tensor:
    """The paper's prior f(s), such as the position alone."""
    if not args.discriminator_dims:
        return obs
    return torch.stack([obs[:, index] for index in args.discriminator_dims], -1)


def compute_log_q(args: Args, agent: Agent, next_obs: Tensor, action: Tensor | None) -> Tensor:
    """log q(z|s) of every skill, (B, skill). `action` is read only with --include-actions."""
    inputs = select_discriminator_dims(args, next_obs)
    if args.include_actions and action is not None:
        inputs = torch.cat([inputs, action], -1)
    return agent.discriminator(inputs).float().log_softmax(-1)


def compute_embedding(args: Args, agent: Agent, obs: Tensor) -> Tensor:
    """METRA's phi(s), (B, 2). In fp32, since bf16 would round away one step's displacement."""
    with torch.autocast(obs.device.type, enabled=False):
        return agent.discriminator(select_discriminator_dims(args, obs))


# Objectives


def compute_skill_reward(log_q: Tensor, log_p: Tensor, skill: Tensor, add_p_z: bool) -> Tensor:
    """log q(z|s) - log p(z) (DIAYN, Eq. 3): 0 at chance, and -log p(z) at certainty."""
    reward = log_q.gather(1, skill[:, None]).squeeze(1)
    return reward - log_p[skill] if add_p_z else reward


def compute_discriminator_loss(log_q: Tensor, logit_adjustment: Tensor, skill: Tensor) -> Tensor:
    """Cross-entropy, whose descent tightens the bound on the mutual information (DIAYN, Eq. 2).

    `logit_adjustment` is log(frequency in the buffer / p(z)). Adding it here keeps it out of q,
    which would otherwise penalise a skill with short episodes for being rare.
    """
    return F.cross_entropy(log_q + logit_adjustment, skill)


def compute_metra_reward(displacement: Tensor, skill_vector: Tensor) -> Tensor:
    """(phi(s') - phi(s)) . z (METRA, Algorithm 1), whose sum grows with the distance covered."""
    return (displacement * skill_vector).sum(-1)


def compute_lateral_cost(displacement: Tensor, skill_vector: Tensor) -> Tensor:
    """The squared length of the displacement's component orthogonal to the unit `skill_vector`."""
    return displacement.square().sum(-1) - compute_metra_reward(displacement, skill_vector).square()


def compute_metra_losses(
    reward: Tensor, displacement: Tensor, log_lambda: Tensor
) -> tuple[Tensor, Tensor]:
    """The losses of phi and lambda (METRA, Algorithm 1), in the form of the authors' code.

    phi maximises the reward, subject to a mean squared displacement of at most 1 in each step.
    """
    slack = (1 - displacement.square().mean(-1)).clamp(max=1e-3).mean()
    # Dual gradient descent: each of the two treats the other as a constant.
    embedding_loss = -reward.mean() - log_lambda.detach().exp() * slack
    lambda_loss = log_lambda * slack.detach()
    return embedding_loss, lambda_loss


def compute_gaussian(actor: nn.Module, obs: Tensor) -> Normal:
    """The policy's distribution before the tanh."""
    mean, log_std = actor(obs).float().chunk(2, -1)
    return Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)


def sample_action(actor: nn.Module, obs: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterised action in [-1, 1] and its log-probability (SAC, Eq. 8 and Appendix C)."""
    gaussian = compute_gaussian(actor, obs)
    u = gaussian.rsample()
    action = u.tanh()
    log_prob = gaussian.log_prob(u) - TanhTransform().log_abs_det_jacobian(u, action)
    return action, log_prob.sum(-1)


def compute_soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor | float) -> Tensor:
    """V(s) from one sampled action (SAC, Eq. 3)."""
    return q - alpha * log_prob


def compute_td_target(
    reward: Tensor, terminated: Tensor, next_value: Tensor, discount: Tensor | float
) -> Tensor:
    """The Bellman backup. Truncation is not termination, so it bootstraps."""
    return reward + discount * (1 - terminated) * next_value


def compute_n_step_reward(reward: Tensor, step_count: Tensor, gamma: float) -> Tensor:
    """The discounted sum of `step_count` steps that each earn `reward`."""
    return reward * (step_count if gamma == 1 else (1 - gamma**step_count) / (1 - gamma))


def compute_critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """Half the mean squared error of each critic, summed over the critics (SAC, Eq. 5)."""
    return 0.5 * (q - target).square().mean(-1).sum()


def compute_policy_value(agent: Agent, state: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """The soft value of the actor's actions in each state (SAC, Eq. 3), and their entropy.

    The minimum of the two critics counters overestimation.
    """
    if not agent.discrete:
        action, log_prob = sample_action(agent.actor, state)
        q = agent.critic(state, action).amin(0)
        return compute_soft_value(q, log_prob, alpha), -log_prob
    log_prob = agent.actor(state).float().log_softmax(-1)  # (B, action)
    all_actions = torch.eye(log_prob.shape[1], device=state.device)
    states = state.repeat_interleave(len(all_actions), 0)  # (B * action, state)
    q = agent.critic(states, all_actions.repeat(len(state), 1)).amin(0).view_as(log_prob)
    soft_value = (log_prob.exp() * compute_soft_value(q, log_prob, alpha)).sum(-1)
    return soft_value, -(log_prob.exp() * log_prob).sum(-1)


# Update


def update_agent(args: Args, agent: Agent, batch: Batch) -> dict[str, Tensor]:
    """One gradient step of DIAYN's Algorithm 1. Returns the metrics to log."""
    if not args.freeze_obs_statistics:
        agent.normalizer.update(batch.obs)
    batch = batch._replace(
        obs=agent.normalizer(batch.obs), next_obs=agent.normalizer(batch.next_obs)
    )
    state = agent.append_skill(batch.obs, batch.skill)
    next_state = agent.append_skill(batch.next_obs, batch.skill)

    # Discriminator
    if args.objective == "diayn":
        reward, discriminator_loss = update_discriminator(args, agent, batch)
    else:
        reward, discriminator_loss = update_embedding(args, agent, batch)

    # Critics
    with torch.no_grad():  # the critics move towards the target, never the reverse
        next_value = agent.value_target(next_state).squeeze(-1)
        n_step_reward = compute_n_step_reward(reward, batch.step_count, args.gamma)
        discount = args.gamma**batch.step_count
        target = compute_td_target(n_step_reward, batch.terminated, next_value, discount)
    q = agent.critic(state, batch.action)
    critic_loss = compute_critic_loss(q, target)
    critic_loss.backward()
    agent.critic_optimizer.step()
    agent.critic_optimizer.zero_grad()

    # Actor
    soft_value, entropy = compute_policy_value(agent, state, args.scale_entropy)
    actor_loss = -soft_value.mean()  # SAC, Eq. 9
    # The gradient passes through the critics, and must not accumulate in them.
    actor_loss.backward(inputs=[x for x in agent.actor.parameters() if x.requires_grad])
    agent.actor_optimizer.step()
    agent.actor_optimizer.zero_grad()

    # Value network
    value = agent.value(state).squeeze(-1)
    value_loss = compute_critic_loss(value, soft_value.detach())  # this loss trains V alone
    value_loss.backward()
    agent.value_optimizer.step()
    agent.value_optimizer.zero_grad()
    update_target(agent.value_target, agent.value, args.tau)

    metrics = {
        "skill_reward": reward.mean(),
        "discriminator_loss": discriminator_loss,
        "qf1_values": q[0].mean(),
        "qf_loss": critic_loss,
        "actor_loss": actor_loss,
        "entropy": entropy.mean(),
        "vf_values": value.mean(),
        "vf_loss": value_loss,
    }
    return {name: metric.detach() for name, metric in metrics.items()}


def update_discriminator(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """Train q(z|s) on a normalised batch. Returns the rewards and the loss, before the step."""
    noise = args.discriminator_noise * torch.randn_like(batch.next_obs)
    log_q = compute_log_q(args, agent, batch.next_obs + noise, batch.action)
    log_p = agent.prior_logits.log_softmax(0)
    reward = compute_skill_reward(log_q, log_p, batch.skill, args.add_p_z)

    agent.skill_frequencies.lerp_(F.one_hot(batch.skill, args.num_skills).float().mean(0), 0.01)
    logit_adjustment = agent.skill_frequencies.clamp(min=1e-6).log() - log_p
    loss = compute_discriminator_loss(log_q, logit_adjustment, batch.skill)
    loss.backward()
    agent.discriminator_optimizer.step()
    agent.discriminator_optimizer.zero_grad()
    return reward.detach(), loss  # Q's loss must not train the network that rewards it


def update_embedding(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """METRA's counterpart of `update_discriminator`, which trains phi and lambda."""
    embeddings = compute_embedding(args, agent, torch.cat([batch.obs, batch.next_obs]))
    embedding, next_embedding = embeddings.chunk(2)
    displacement = (next_embedding - embedding) / batch.step_count[:, None]  # per step
    skill_vector = agent.skill_vectors[batch.skill]
    reward = compute_metra_reward(displacement, skill_vector)

    loss, lambda_loss = compute_metra_losses(reward, displacement, agent.log_lambda)
    (loss + lambda_loss).backward()
    for optimizer in (agent.discriminator_optimizer, agent.lambda_optimizer):
        optimizer.step()
        optimizer.zero_grad()
    penalty = agent.penalty_weight * compute_lateral_cost(displacement, skill_vector)
    return (reward - penalty).detach(), loss


@torch.no_grad()
def update_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak-average the parameters, and copy buffers such as batch norm's statistics."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.add_(tau * (new - old))
    for old_buffer, new_buffer in zip(target.buffers(), source.buffers(), strict=True):
        old_buffer.copy_(new_buffer)


# Replay buffer


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    skill: Tensor  # instead of the task's reward, which is never stored
    next_obs: Tensor  # step_count steps after obs
    terminated: Tensor
    step_count: Tensor  # n_step, or less near either end of an episode


class ReplayBuffer:
    """A ring buffer in main memory, with one array per field of Batch."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        capacity = get_buffer_capacity(args, row_bytes=4 * (2 * obs_dim + action_dim + 4))
        self.obs = np.zeros((capacity, obs_dim), np.float32)
        self.action = np.zeros((capacity, action_dim), np.float32)
        self.skill = np.zeros(capacity, np.int64)
        self.next_obs = np.zeros((capacity, obs_dim), np.float32)
        self.terminated = np.zeros(capacity, np.float32)
        self.step_count = np.zeros(capacity, np.float32)
        self.add_count = 0
        self.start_step = 0  # the env step at which this buffer was empty

    def __len__(self) -> int:
        return min(self.add_count, len(self.obs))

    def add(self, **transition: np.ndarray | float) -> None:
        index = self.add_count % len(self.obs)
        for name in Batch._fields:
            getattr(self, name)[index] = transition[name]
        self.add_count += 1

    def sample(self, batch_size: int, device: torch.device) -> Batch:
        indices = torch.randint(len(self), (batch_size,)).numpy()
        columns = [getattr(self, name).take(indices, axis=0) for name in Batch._fields]
        return Batch(*(torch.from_numpy(column).to(device) for column in columns))


def store_transitions(args: Args, buffer: ReplayBuffer, env: EpisodeRecorder, skill: int) -> None:
    """Store the transition that began n_step steps ago and, if the episode ended, all later.

    An episode's first transitions are shorter, so that the discriminator sees every state.
    """
    longest = min(args.n_step, len(env.actions))
    shortest = 1 if env.done else longest
    for step_count in range(longest, shortest - 1, -1):
        buffer.add(
            obs=env.observations[-step_count - 1],
            action=env.actions[-step_count],
            skill=skill,
            next_obs=env.observations[-1],
            terminated=env.terminated,
            step_count=step_count,
        )


# Training


@torch.inference_mode()
def select_action(agent: Agent, obs: np.ndarray, skill: Tensor, explore: bool) -> np.ndarray:
    """Actions in [-1, 1] or one-hot, for (N, obs) observations: sampled if `explore`."""
    inputs = agent.normalizer(torch.as_tensor(obs, device=agent.normalizer.mean.device))
    state = agent.append_skill(inputs, skill)
    agent.actor.eval()
    if agent.discrete:
        logits = agent.actor(state)
        policy = Categorical(logits=logits, validate_args=False)
        action = F.one_hot(policy.sample() if explore else policy.mode, logits.shape[1]).float()
    else:
        gaussian = compute_gaussian(agent.actor, state)
        action = (gaussian.rsample() if explore else gaussian.mean).tanh()
    agent.actor.train()
    return action.cpu().numpy()


def sample_next_skill(args: Args, agent: Agent, episode: EpisodeRecorder, skill: int) -> Tensor:
    """Sample p(z). --learn-p-z first updates it by the `episode` that `skill` has just ended."""
    if args.learn_p_z:
        agent.prior_logits[skill] = compute_episode_log_q(args, agent, episode)[:, skill].mean()
    return Categorical(logits=agent.prior_logits.cpu()).sample()


def get_update_indices(args: Args, collected_steps: int) -> range:
    """The updates that are due with the `num_envs` steps that follow `collected_steps`."""
    start = max(collected_steps - args.learning_starts, 0)
    stop = max(collected_steps + args.num_envs - args.learning_starts, 0)
    return range(int(start * args.updates_per_step), int(stop * args.updates_per_step))


def compute_rate_scale(step: int, anneal_steps: int) -> float:
    """Falls linearly from 1 to 0.1. It is independent of the budget, so a run can be extended."""
    return max(1 - 0.9 * step / anneal_steps, 0.1) if anneal_steps else 1.0


def apply_schedules(args: Args, agent: Agent, step: int) -> None:
    """Over --anneal-steps, the learning rates fall, and the lateral penalty rises from 0."""
    rate_scale = compute_rate_scale(step, args.anneal_steps)
    agent.actor_optimizer.rate_scale.fill_(rate_scale)
    agent.critic_optimizer.rate_scale.fill_(rate_scale)
    agent.value_optimizer.rate_scale.fill_(rate_scale)
    agent.discriminator_optimizer.rate_scale.fill_(rate_scale)
    if args.objective == "metra":  # before there is a gait, the penalty rewards standing still
        progress = min(step / args.anneal_steps, 1) if args.anneal_steps else 1
        agent.penalty_weight.fill_(progress * args.lateral_penalty)


def train(args: Args) -> dict[str, Any]:
    """Train, or continue `args.resume`, and return the contents of result.json."""
    validate_args(args)
    device = configure_torch(args)
    if args.eval_only:
        return evaluate_checkpoint(args)

    with defer_signals() as signals, ExitStack() as stack:
        envs = open_envs(args, stack, history_length=None if args.learn_p_z else args.n_step + 1)
        obs_dim = envs[0].obs_dim
        action_dim = envs[0].action_dim
        agent = make_agent(args, envs[0]).to(device)
        buffer = ReplayBuffer(obs_dim, action_dim, args)

        directory = lock_run_directory(args, stack)
        step, start_time = restore_checkpoint(args, agent, buffer, envs)
        if len(buffer) == 0:  # a new run, or one saved with --no-save-full-state
            buffer.start_step = step
        writer = open_writer(args, stack, directory, step, device)

        def save() -> None:
            save_checkpoint(args, directory, agent, buffer, envs, step, start_time)

        stack.enter_context(save_on_error(directory, save))
        critic = copy.deepcopy(agent.critic).eval()  # a trial call must not change its buffers
        state_dim = obs_dim + agent.skill_codes.shape[1]
        use_bf16 = select_bf16(args, device, critic, state_dim, action_dim)
        update = compile_update(args, update_agent, device, use_bf16)
        progress = stack.enter_context(tqdm(total=args.total_timesteps, initial=step))
        metrics: dict[str, Tensor] = {}

        while step < args.total_timesteps and not signals:
            if step < args.learning_starts:
                noise = torch.empty(args.num_envs, action_dim).uniform_(-1, 1)
                one_hot = F.one_hot(noise.argmax(-1), action_dim).float()
                actions = (one_hot if agent.discrete else noise).numpy()
            else:
                obs = np.array([env.observations[-1] for env in envs])
                actions = select_action(agent, obs, agent.skills, explore=True)

            if args.async_envs:  # the workers simulate during the updates
                for env, action in zip(envs, actions, strict=True):
                    env.get_wrapper_attr("step_async")(action)

            apply_schedules(args, agent, step)
            for _ in get_update_indices(args, step - buffer.start_step):
                if args.freeze_obs_statistics and agent.normalizer.count == 0:
                    agent.normalizer.update(torch.tensor(buffer.obs[: len(buffer)], device=device))
                if len(buffer) > 0:
                    metrics |= update(args, agent, buffer.sample(args.batch_size, device))

            for index, (env, skill) in enumerate(zip(envs, agent.skills.tolist(), strict=True)):
                env.step(actions[index])
                store_transitions(args, buffer, env, skill)
                step += 1
                if env.done:
                    statistics = env.get_statistics()
                    for name, value in statistics.items():
                        writer.add_scalar(f"charts/episodic_{name}", value, step)
                    progress.set_postfix_str(f"return {statistics['return']:.1f}", refresh=False)
                    agent.skills[index] = sample_next_skill(args, agent, env, skill)
                    env.reset(seed=derive_seed(args, "train", step))
            progress.update(args.num_envs)

            if is_due(args, step, 100):  # not at every step, since it waits for the GPU
                check_finite(metrics, step)
            if is_due(args, step, 1_000) or step >= args.total_timesteps:
                for name, metric in metrics.items():
                    writer.add_scalar(f"losses/{name}", metric.float().mean().item(), step)
                writer.add_scalar("charts/SPS", step / (time.perf_counter() - start_time), step)
            if is_due(args, step, args.find_best_skill_interval):
                find_best_skill(args, agent, signals)
            if is_due(args, step, args.eval_freq):
                log_evaluation(args, agent, writer, step, signals)
            if is_due(args, step, args.save_freq):
                save()

        find_best_skill(args, agent, signals)
        save()
        progress.close()
        evaluation = log_evaluation(args, agent, writer, step, signals)
        return write_result(directory, evaluation, step, start_time, signals)


def make_agent(args: Args, env: EpisodeRecorder) -> Agent:
    description = f"from 0 to {env.obs_dim - 1} for this env"
    indices = set(range(env.obs_dim))
    check_args(args, description, indices.issuperset, "discriminator_dims", "position_dims")
    input_dim = len(args.discriminator_dims) or env.obs_dim
    if args.objective == "metra" and input_dim > 2:
        description = f"network for {input_dim} --discriminator-dims, since scale takes at most 2"
        check_args(args, description, lambda x: x == "network", "embedding")
    discrete = isinstance(env.get_wrapper_attr("base_env").action_space, gym.spaces.Discrete)
    return Agent(env.obs_dim, env.action_dim, args, discrete)


# Evaluation


def run_skill_episodes(
    args: Args, agent: Agent, skills: Sequence[int], seeds: Sequence[int], signals: list[int]
) -> list[EpisodeRecorder]:
    """For each seed, a deterministic episode of each skill. A signal leaves them incomplete."""
    episodes: list[EpisodeRecorder] = []
    with ExitStack() as stack:
        env_count = min(args.num_envs, len(seeds) * len(skills))
        envs = [stack.enter_context(make_env(args)) for _ in range(env_count)]
        for pairs in batched(product(seeds, skills), env_count, strict=False):
            running = {}  # each episode's skill
            for env, (seed, skill) in zip(envs, pairs, strict=False):
                episodes.append(EpisodeRecorder(env, history_length=None))
                episodes[-1].reset(seed=seed)
                running[episodes[-1]] = skill
            while running and not signals:
                obs = np.array([episode.observations[-1] for episode in running])
                actions = select_action(
                    agent, obs, torch.tensor([*running.values()]), explore=False
                )
                for episode, action in zip(running, actions, strict=True):
                    episode.step(action)
                running = {episode: skill for episode, skill in running.items() if not episode.done}
    return episodes


def find_best_skill(args: Args, agent: Agent, signals: list[int]) -> None:
    """Select the skill with the highest task return, on seeds that evaluation does not use."""
    if args.eval_episodes == 0:
        return
    seeds = [derive_seed(args, "search", index) for index in range(args.best_skill_n_rollouts)]
    cpu_agent = copy.deepcopy(agent).cpu()
    episodes = run_skill_episodes(args, cpu_agent, range(args.num_skills), seeds, signals)
    returns = np.reshape([x.get_statistics()["return"] for x in episodes], (len(seeds), -1))
    if not signals:
        agent.best_skill.fill_(int(returns.mean(0).argmax()))


@torch.no_grad()
def infer_skills(args: Args, agent: Agent, obs: Tensor, actions: Tensor | None = None) -> Tensor:
    """log q(z|s) at each state of a trajectory but the first: (T + 1, obs) -> (T, skill).

    With METRA, a skill's logit is the reward that it would have earned up to that state.
    """
    obs = agent.normalizer(obs)
    agent.discriminator.eval()
    if args.objective == "diayn":
        log_q = compute_log_q(args, agent, obs[1:], actions)
    else:
        embedding = compute_embedding(args, agent, obs)
        log_q = ((embedding[1:] - embedding[0]) @ agent.skill_vectors.T).log_softmax(-1)
    agent.discriminator.train()
    return log_q


def compute_episode_log_q(args: Args, agent: Agent, episode: EpisodeRecorder) -> Tensor:
    device = agent.prior_logits.device
    obs = torch.tensor(np.array(episode.observations), device=device)
    # As in the buffer, a state is paired with the action taken n_step steps before it.
    indices = (np.arange(len(episode.actions)) + 1 - args.n_step).clip(min=0)
    actions = torch.tensor(np.array(episode.actions)[indices], device=device)
    return infer_skills(args, agent, obs, actions)


def evaluate_agent(
    args: Args, agent: Agent, video: Path, signals: list[int], plot: Callable | None = None
) -> dict[str, Any]:
    """Run --eval-episodes deterministic episodes of every skill, or of --skill."""
    skills = range(args.num_skills) if args.skill < 0 else [args.skill]
    seeds = [derive_seed(args, "evaluate", index) for index in range(args.eval_episodes)]
    episodes = run_skill_episodes(args, agent, skills, seeds, signals)
    if signals:
        return {}
    log_p = agent.prior_logits.log_softmax(0)
    records = [episode.get_statistics() for episode in episodes]
    for record, episode, skill in zip(records, episodes, cycle(skills)):
        log_q = compute_episode_log_q(args, agent, episode)
        labels = torch.full((len(log_q),), skill)
        record["accuracy"] = (log_q.argmax(-1) == labels).float().mean().item()
        record["reward"] = compute_skill_reward(log_q, log_p, labels, args.add_p_z).mean().item()
    tables = {  # each (episode, skill)
        name: np.reshape([record.get(name, 0) for record in records], (len(seeds), -1))
        for name in set().union(*records)
    }

    column = int(agent.best_skill) if args.skill < 0 else 0
    result: dict[str, Any] = {
        "eval_return": float(tables["return"][:, column].mean()),
        "eval_return_std": float(tables["return"][:, column].std()),
        "best_skill" if args.skill < 0 else "skill": skills[column],
        "accuracy": float(tables["accuracy"].mean()),
        "skill_returns": tables["return"].mean(0).tolist(),
        "skill_lengths": tables["length"].mean(0).tolist(),
        "skill_accuracies": tables["accuracy"].mean(0).tolist(),
    }
    if args.objective == "diayn":
        result["pseudo_reward"] = float(tables["reward"].mean())
        result["effective_skills"] = Categorical(logits=log_p).perplexity().item()  # exp H[Z]
    if "success" in tables:
        result["success_rate"] = float(tables["success"][:, column].mean())
    if find_spec("onefile_rl"):
        from onefile_rl.extras.skill_metrics import measure_diversity

        result |= measure_diversity(
            episodes, len(skills), agent.normalizer, args.discriminator_dims
        )
        if plot:
            plot(episodes[: len(skills)])
    if args.capture_video:
        from onefile_rl.extras.skill_video import record_skills

        record_skills(partial(make_env, args), episodes[: len(skills)], video)
    return result


def format_result(result: dict[str, Any]) -> str:
    lines = ["skill    return  length  accuracy"]
    columns = itemgetter("skill_returns", "skill_lengths", "skill_accuracies")(result)
    rows = enumerate(zip(*columns, strict=True), start=result.get("skill", 0))
    for skill, (episode_return, length, accuracy) in rows:
        marker = "  best" if skill == result.get("best_skill") else ""
        lines.append(f"{skill:5d} {episode_return:9.1f} {length:7.0f} {accuracy:9.2f}{marker}")
    names = [name for name in ("accuracy", "coverage", "distinct_skills") if name in result]
    lines.append(", ".join(f"{name} {round(result[name], 2)}" for name in names))
    return "\n".join(lines)


# Optimiser and observation statistics


class Adam(nn.Module):
    """torch.optim.AdamW with its default betas and eps, without the graph breaks in its `step`."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.weights = [parameter for parameter in parameters if parameter.requires_grad]
        self.lr = lr
        self.weight_decay = weight_decay
        self.rate_scale = nn.Buffer(torch.ones(()))  # for a schedule, fill_ it in the training loop
        self.exp_avg = nn.ParameterList(map(torch.zeros_like, self.weights)).requires_grad_(False)
        self.exp_avg_sq = copy.deepcopy(self.exp_avg)
        self.bias_correction1 = nn.Buffer(torch.zeros(()))  # 1 - beta1^t, after t steps
        self.bias_correction2 = nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def step(self) -> None:
        lr = self.lr * self.rate_scale
        correction1 = self.bias_correction1.mul_(0.9).add_(0.1)
        root_correction2 = self.bias_correction2.mul_(0.999).add_(0.001).sqrt()
        step_size = lr * root_correction2 / correction1
        for weight, mean, square in zip(self.weights, self.exp_avg, self.exp_avg_sq, strict=True):
            if weight.grad is not None:
                mean.mul_(0.9).add_(weight.grad, alpha=0.1)
                mean.masked_fill_(mean.abs() < 1e-30, 0)  # or it decays to slow subnormal floats
                square.mul_(0.999).add_(weight.grad.square(), alpha=0.001)
                weight.mul_(1 - lr * self.weight_decay)
                weight.sub_(step_size * mean / (square.sqrt() + 1e-8 * root_correction2))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.weights:
            weight.grad = None


class Normalizer(nn.Module):
    """Centres or standardises observations by their moments in about the last 1,000 batches."""

    def __init__(self, dim: int, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.clip = 10.0 if mode == "standardize" else math.inf
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(dim))
        self.variance = nn.Buffer(torch.ones(dim))
        self.std = nn.Buffer(torch.ones(dim))

    def update(self, obs: Tensor) -> None:
        rate = self.count.add_(1).reciprocal().clamp(min=1e-3)
        if self.mode != "off":
            self.mean.add_(rate * (obs - self.mean).mean(0))
        if self.mode == "standardize":
            self.variance.mul_(1 - rate).add_(rate * (obs - self.mean).square().mean(0))
            # A constant feature's deviation is rounding error, and would saturate any later change.
            is_constant = self.variance.sqrt() <= 1e-6 * self.mean.abs() + 1e-12
            self.std.copy_(self.variance.sqrt().where(~is_constant, self.mean.abs().clamp(min=1)))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std).clamp(-self.clip, self.clip)


# Settings


class RunError(Exception):
    """Invalid input or configuration. `main` prints the message and exits with status 1."""


def validate_args(args: Args) -> None:
    dims = ("discriminator_dims", "position_dims")
    check_args(args, "integers", lambda x: all(index == int(index) for index in x), *dims)
    if args.preset == "locomotion":
        with require_package("--preset locomotion"):
            from onefile_rl.extras.locomotion import configure_body

            configure_body(args)
    validate_common_args(args)
    check_args(args, "above 0", lambda x: x > 0, "total_timesteps", "updates_per_step", "n_step")
    check_args(args, "above 0", lambda x: x > 0, "learning_rate", "best_skill_n_rollouts")
    check_args(args, "0 or more", lambda x: x >= 0, "learning_starts", "find_best_skill_interval")
    check_args(args, "0 or more", lambda x: x >= 0, "scale_entropy", "discriminator_noise")
    check_args(args, "0 or more", lambda x: x >= 0, "anneal_steps", "lateral_penalty")
    check_args(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma")
    check_args(args, "above 0 and at most 1", lambda x: 0 < x <= 1, "tau")
    check_args(args, "from 1 to 1,024", lambda x: 1 <= x <= 1024, "num_envs")
    check_args(args, "from 2 to 1,024", lambda x: 2 <= x <= 1024, "num_skills")
    check_args(args, "at least --batch-size", lambda x: x >= args.batch_size, "buffer_size")
    check_args(args, "used with --eval-only", lambda x: x == -1 or args.eval_only, "skill")
    skills = range(-1, args.num_skills)
    check_args(args, f"from 0 to {args.num_skills - 1}", skills.__contains__, "skill")
    if args.freeze_obs_statistics:
        minimum = max(args.batch_size, args.num_envs)
        description = f"at least {minimum} with --freeze-obs-statistics"
        check_args(args, description, lambda x: x >= minimum, "learning_starts")
    if args.objective == "metra" and (args.include_actions or args.learn_p_z or not args.add_p_z):
        raise RunError("--include-actions, --learn-p-z and --no-add-p-z need --objective diayn")
    if args.plot and not args.eval_only and not find_spec("onefile_rl"):
        print("Plots, coverage and distinct_skills need onefile-rl; training without them.")
    if args.total_timesteps <= args.learning_starts and not args.eval_only:
        print("Nothing will be learned: the run ends within --learning-starts.")


def check_args(args: Args, description: str, predicate: Callable[[Any], bool], *names: str) -> None:
    for name in names:
        with suppress(TypeError, ValueError, OverflowError):
            if predicate(getattr(args, name)):
                continue
        flag = "--" + name.replace("_", "-")
        raise RunError(f"{flag} must be {description}, not {getattr(args, name)!r}")


def validate_common_args(args: Args) -> None:
    """Check `args`, and convert NumPy scalars and paths, which `weights_only` cannot load."""
    check_args(args, "a JSON object", lambda x: isinstance(json.loads(x), dict), "env_kwargs")
    check_args(args, "from 1 to 8,192", lambda x: 1 <= min(x) <= max(x) <= 8192, "hidden_sizes")
    args.env_kwargs = json.dumps(json.loads(args.env_kwargs), sort_keys=True)
    for field in fields(args):
        kind: Any = str if field.default is None else type(field.default)
        if kind is float:
            check_args(args, "a finite number", math.isfinite, field.name)
        if kind in (int, bool):
            check_args(args, f"of type {kind.__name__}", lambda x: x == int(x), field.name)
        if get_origin(field.type) is Literal:
            choices = get_args(field.type)
            check_args(args, f"one of {choices}", choices.__contains__, field.name)
        if (value := getattr(args, field.name)) is not None:
            setattr(args, field.name, tuple(map(int, value)) if kind is tuple else kind(value))
    check_args(args, "0 or more", lambda x: x >= 0, "seed", "eval_episodes")
    check_args(args, "0 or more", lambda x: x >= 0, "eval_freq", "save_freq")
    check_args(args, "above 0", lambda x: x > 0, "batch_size")
    check_args(args, "from 1 to 1,024", lambda x: 1 <= x <= 1024, "num_threads")
    check_args(args, "used with --resume", lambda x: bool(args.resume) or not x, "eval_only")
    if args.eval_only or args.capture_video:
        check_args(args, "above 0 to evaluate or record", lambda x: x > 0, "eval_episodes")
    for name, stored in read_settings(args.resume).items():
        is_env_setting = name in ("env_id", "env_kwargs") and not args.eval_only
        if name in FIXED_SETTINGS or name == "preset" or is_env_setting:
            check_args(args, f"{stored!r} to resume this run", [stored].__contains__, name)
    if args.capture_video:
        with require_package("--capture-video"):
            from onefile_rl.extras.video import check_rendering

            check_rendering(partial(make_env, args))


@contextmanager
def require_package(feature: str) -> Iterator[None]:
    """Raise a RunError if the package is missing, or if it rejects the user's input."""
    try:
        from onefile_rl.datasets import InputError
    except ModuleNotFoundError as error:
        raise RunError(f"{feature} needs onefile-rl; run `pip install .` in a clone") from error
    try:
        yield
    except InputError as error:
        raise RunError(str(error)) from error


def enable_local_import(args: Args, reference: str) -> None:
    """Let `module:name` be imported from the working directory, but not from a resumed run."""
    if ":" not in reference:
        return
    search_roots = [*sys.path, os.getcwd()] if args.resume else []
    for root in search_roots:
        path = Path(root, *reference.partition(":")[0].split(".")).absolute()
        if Path(str(args.resume)).resolve() in map(Path.resolve, [path, *path.parents]):
            raise RunError(f"{reference} could import code from the run {args.resume}; move it out")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


# Seeds, hardware and compilation


def derive_seed(args: Args, stream: str, *index: int) -> int:
    """A seed that is independent of other streams, indices and values of `args.seed`."""
    key = (*stream.encode(), *index)
    return int(np.random.SeedSequence(args.seed, spawn_key=key).generate_state(1)[0])


def configure_torch(args: Args) -> torch.device:
    """Seed the global generators, set the thread count and select the device."""
    torch.manual_seed(derive_seed(args, "torch"))
    np.random.seed(derive_seed(args, "numpy"))
    torch.set_num_threads(args.num_threads)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices += [name for name in ("cuda", "mps") if torch.get_device_module(name).is_available()]
    check_args(args, f"auto or one of {devices}", lambda x: x in ("auto", *devices), "device")
    default = "cuda" if "cuda" in devices else "cpu"
    device = torch.device(default if args.device == "auto" else args.device)
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def get_available_memory() -> int:
    """The bytes of main memory, or of the container's share, that leave 1 GB free."""
    memory = sys.maxsize
    with suppress(AttributeError, OSError, ValueError):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(memory - 10**9, 10**8)


def get_buffer_capacity(args: Args, row_bytes: int) -> int:
    """--buffer-size, or fewer rows if those would leave under 1 GB and the run needs fewer."""
    available = get_available_memory()
    required = row_bytes * min(args.buffer_size, args.total_timesteps + args.num_envs)
    if required > available:
        raise RunError(f"the buffer needs {required / 1e9:,.1f} GB of memory; lower --buffer-size")
    return min(args.buffer_size, available // row_bytes)


def select_bf16(args: Args, device: torch.device, critic: nn.Module, *input_dims: int) -> bool:
    """`auto` selects bf16 if it is native, and `critic` still outputs fp32 values with it."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # x86 calls it avx512_bf16, and Arm bf16
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "bf16")))
    if args.precision != "auto" or device.type == "mps" or not is_native:
        return args.precision == "bf16"
    with torch.autocast(device.type, torch.bfloat16):
        value = critic(*(torch.zeros(2, dim, device=device) for dim in input_dims))
    return value.dtype == torch.float32


def compile_update(
    args: Args, function: Callable[..., dict[str, Tensor]], device: torch.device, use_bf16: bool
) -> Callable[..., dict[str, Tensor]]:
    """`function` under autocast, compiled into one graph for as long as that is possible."""
    compiled = None
    if args.compile and device.type != "mps":
        print("The first update compiles, which takes a minute unless torch has cached it.")
        torch._dynamo.config.trace_autograd_ops = True  # backward() becomes part of the graph
        options: dict[str, Any] = {"fallback_random": True}  # the same noise as when uncompiled
        options["triton.cudagraphs" if device.type == "cuda" else "cpp_wrapper"] = True
        limits: dict[str, Any] = {"recompile_limit": 4, "isolate_recompiles": True}
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options, **limits)
    mode = f"{'bf16' if use_bf16 else 'fp32'}, {'compiled' if compiled else 'uncompiled'}"
    print(f"{args.env_id} on {device}: {mode}, {args.num_threads} thread(s)", flush=True)

    # The autocast cache would become stale, since weights change within an update.
    @torch.autocast(device.type, torch.bfloat16, enabled=use_bf16, cache_enabled=False)
    def update(*inputs: Any, **named_inputs: Any) -> dict[str, Tensor]:
        nonlocal compiled
        if compiled:
            try:
                metrics = compiled(*inputs, **named_inputs)
                # A CUDA graph overwrites its outputs at the next call.
                return {name: x.clone() if x.is_cuda else x for name, x in metrics.items()}
            except Exception as error:  # a bug in `function` is raised again below
                compiled = None
                reason = str(error).strip().partition("\n")[0]
                if "RecompileLimit" in type(error).__name__:
                    reason = "a Python value or a tensor's shape changes between updates"
                print(f"Training uncompiled, which is slower: {reason}", flush=True)
        return function(*inputs, **named_inputs)

    return update


# Environment

STEP_LIMIT = 100_000  # for an env without a time limit, so that evaluation terminates


class ScaleAction(gym.ActionWrapper):
    """Maps flat actions in [-1, 1] to the bounds of a Box, and one-hot actions to a Discrete."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.base_env = env
        self.env_space = space = env.action_space
        if isinstance(space, gym.spaces.Discrete):
            if space.n > 1024:  # each update evaluates Q at every action
                raise RunError(f"the action space is {space}, and {ALGORITHM} takes at most 1,024")
        elif not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            accepted = "a Box of floats or Discrete"
            raise RunError(f"the action space is {space}, and {ALGORITHM} needs {accepted}")
        elif not space.is_bounded():
            raise RunError(f"the action space is {space}; give the Box finite bounds")
        else:
            self.scale = space.high.astype(float) / 2 - space.low.astype(float) / 2
        self.action_space = gym.spaces.Box(-1, 1, (gym.spaces.flatdim(space),))

    def action(self, action: np.ndarray) -> np.ndarray | int:
        space: Any = self.env_space
        if isinstance(space, gym.spaces.Discrete):
            return int(space.start + action.argmax())
        scaled = space.low + self.scale + self.scale * action.reshape(space.shape)
        return np.asarray(scaled.clip(space.low, space.high), space.dtype)


def make_env(args: Args, **overrides: Any) -> gym.Env:
    """An env with a time limit, flat observations, and actions in the policy's units."""
    enable_local_import(args, args.env_id)
    if os.environ.get("MUJOCO_GL") == "osmesa":
        with suppress(ImportError):  # torch imports triton later, which crashes after OSMesa
            import triton  # noqa: F401
    try:
        env = gym.make(args.env_id, **json.loads(args.env_kwargs) | overrides)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" not in str(error):
            raise  # a bug in the env keeps its traceback
        raise RunError(f"cannot make {args.env_id}: {error}") from error
    if not env.observation_space.is_np_flattenable:
        raise RunError(f"cannot flatten the observation space {env.observation_space}")
    if not (env.spec and env.spec.max_episode_steps):
        gym.logger.warn(f"--env-kwargs has no max_episode_steps; truncating at {STEP_LIMIT} steps")
        env = gym.wrappers.TimeLimit(env, STEP_LIMIT)
    return gym.wrappers.FlattenObservation(ScaleAction(env))


class EpisodeRecorder(gym.Wrapper):
    """Records the current episode, with its last `history_length` observations and infos."""

    def __init__(self, env: gym.Env, history_length: int | None = 1) -> None:
        super().__init__(env)
        self.history_length = history_length
        self.obs_dim = gym.spaces.flatdim(env.observation_space)
        self.action_dim = gym.spaces.flatdim(env.action_space)
        self.dtype = np.uint8 if env.observation_space.dtype == np.uint8 else np.float32

    def record_observation(self, obs: np.ndarray, info: dict[str, Any]) -> None:
        obs = np.array(obs, self.dtype)  # a copy, since an env may reuse its array
        if obs.size != self.obs_dim or not np.isfinite(obs).all():
            raise RunError(f"expected {self.obs_dim} finite values from the env, but got {obs}")
        self.observations.append(obs)
        self.infos.append(dict(info))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.observations: deque[np.ndarray] = deque(maxlen=self.history_length)
        self.infos: deque[dict[str, Any]] = deque(maxlen=self.history_length)
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.episode_seed = seed
        self.done = False
        self.record_observation(obs, info)
        return obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if math.isnan(action.sum()):
            raise DivergenceError("the policy chose a NaN action; reduce the learning rates")
        obs, raw_reward, self.terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(raw_reward).item())
        if not math.isfinite(reward):
            raise RunError(f"expected a finite reward from the env, but got {reward}")
        self.record_observation(obs, info)
        self.actions.append(action)
        self.rewards.append(reward)
        self.done = bool(self.terminated or truncated)
        return obs, reward, self.terminated, truncated, info

    def get_statistics(self) -> dict[str, float]:
        statistics = {"return": sum(self.rewards), "length": len(self.rewards)}
        match self.infos[-1]:
            case {"episode": {"r": raw_return}}:  # RecordEpisodeStatistics, under a reward wrapper
                statistics["return"] = float(np.asarray(raw_return).item())
        if "is_success" in self.infos[-1]:
            statistics["success"] = float(bool(self.infos[-1]["is_success"]))
        return statistics

    def get_state(self) -> tuple[int | None, Tensor, Tensor]:
        actions = torch.tensor(np.array(self.actions))
        return self.episode_seed, actions, torch.tensor(self.observations[-1])

    def restore_state(self, seed: int, actions: Tensor, obs: Tensor) -> None:
        """Replay the episode from its seed and actions, since a simulator cannot be pickled."""
        self.reset(seed=seed)
        for action in actions.numpy().copy():
            if not self.done:
                self.step(action)
        if self.done or not np.array_equal(self.observations[-1], obs.numpy()):
            print("An env did not replay to its saved state, so it starts a new episode.")
            self.reset(seed=seed + 1)


def open_envs(args: Args, stack: ExitStack, history_length: int | None) -> list[EpisodeRecorder]:
    """The training envs, reset, after a trial step. `stack` closes them."""
    create_env: Callable[[], gym.Env] = partial(make_env, args)
    if args.async_envs:
        with require_package("--async-envs"):
            from onefile_rl.extras.workers import WorkerEnv
        create_env = partial(WorkerEnv, create_env)
    envs = [
        stack.enter_context(EpisodeRecorder(create_env(), history_length))
        for _ in range(args.num_envs)
    ]
    probe_env(args, envs[0])
    for index, env in enumerate(envs):
        env.reset(seed=derive_seed(args, "first", index))
    return envs


def probe_env(args: Args, env: EpisodeRecorder) -> None:
    """Check that float32 resolves the observations, and that evaluation can open another env."""
    obs = np.array(env.reset(seed=0)[0], float)
    change = abs(env.step(np.zeros(env.action_space.shape or (), env.action_space.dtype))[0] - obs)
    is_unresolved = (abs(obs) > 2**24) & (change > 0) & (change < 1e-6 * abs(obs))
    if is_unresolved.any():
        index = is_unresolved.argmax()
        raise RunError(f"observation {index} is {obs[index]:g}, too large for float32; centre it")
    try:
        if args.eval_episodes > 0:
            make_env(args).close()
    except Exception as error:
        raise RunError(f"a second env raised {error!r}; pass --eval-episodes 0") from error


# Run directory and logging


class DivergenceError(RunError):
    """A NaN or infinity in the learner. The last checkpoint is left as it is."""


def check_finite(tensors: dict[str, Tensor], step: int) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            advice = "reduce the learning rates or the reward scale"
            raise DivergenceError(f"{name} is NaN or infinite at step {step}; {advice}")


def is_due(args: Args, step: int, interval: int) -> bool:
    """Whether the last `num_envs` steps crossed a multiple of `interval`, before the run's end."""
    return interval > 0 and step % interval < args.num_envs and step < args.total_timesteps


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect termination signals, and raise the first on exit. A second Ctrl-C raises at once."""
    received: list[int] = []

    def handle_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        for number in signal.Signals if current_thread() is main_thread() else []:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as SIGHUP under nohup
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not is_ignored:
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield received
    if received:
        signal.raise_signal(received[0])


def lock_run_directory(args: Args, stack: ExitStack) -> Path:
    """Create or reopen the run directory, and exclude other processes until `stack` exits."""
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
    name = re.sub(r"[^\w.-]", "-", f"{name}-{uuid.uuid4().hex[:6]}")
    directory = Path(args.run_dir or args.resume or Path("runs", name))
    in_place = args.resume and directory.resolve() == Path(args.resume).resolve()
    if not in_place and any(path.name != ".lock" for path in directory.glob("*")):
        raise RunError(f"{directory} is in use; pass --resume or another --run-dir")
    try:
        stack.enter_context(filelock.FileLock(directory / ".lock", blocking=False))
    except filelock.Timeout as error:
        raise RunError(f"{directory} is in use by another process") from error
    except OSError as error:
        raise RunError(f"cannot write to {directory}: {error}") from error
    return directory


@contextmanager
def save_on_error(directory: Path, save: Callable[[], None]) -> Iterator[None]:
    """Make `directory` resumable from the start, and save again if the run raises."""
    if not (directory / "checkpoint.pt").exists():
        save()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, DivergenceError):
            with suppress(RunError, OSError):  # the original exception is the one to report
                save()
                print(f"Saved. Continue with --resume {directory}", flush=True)
        raise


def open_writer(
    args: Args, stack: ExitStack, directory: Path, step: int, device: torch.device
) -> SummaryWriter:
    """Open the logs of a run that is at `step`, and write config.json."""
    # purge_step discards the events that a killed run logged after its last checkpoint.
    if args.track:
        with require_package("--track"):
            from onefile_rl.extras.tracking import TrackingWriter

            writer: SummaryWriter = TrackingWriter(directory, step + 1, asdict(args))
    else:
        writer = SummaryWriter(directory, purge_step=step + 1)
    stack.enter_context(writer)
    config: dict[str, Any] = asdict(args) | {"changes": []}
    with suppress(OSError, ValueError, KeyError):
        config["changes"] = json.loads((directory / "config.json").read_text())["changes"]
    if changed := {k: x for k, x in read_settings(args.resume).items() if x != config[k]}:
        config["changes"].append({"step": step} | changed)  # the values that held until `step`
    config["versions"] = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
    cpu_name = torch.cpu.get_capabilities().get("cpu_name")
    config["hardware"] = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name
    (directory / "result.json").unlink(missing_ok=True)  # it describes an earlier step
    write_atomically(directory / "config.json", config)
    return writer


def log_evaluation(
    args: Args, agent: Agent, writer: SummaryWriter, step: int, signals: list[int]
) -> dict[str, Any]:
    """Evaluate without affecting training. The result is empty if a signal interrupts it."""
    if args.eval_episodes == 0:
        return {}
    agent = copy.deepcopy(agent).cpu().eval()  # the CPU is faster for a few observations

    def plot(episodes: list[EpisodeRecorder]) -> None:
        from onefile_rl.extras.skill_plots import log_plots

        sample_actions = partial(select_action, agent, explore=True)
        log_plots(writer, step, episodes, agent, sample_actions, args.discriminator_dims)

    video = Path(writer.log_dir, "videos", f"step-{step}.mp4")
    with torch.random.fork_rng(devices=[]):
        result = evaluate_agent(args, agent, video, signals, plot if args.plot else None)
    for name, value in result.items():
        if isinstance(value, int | float):
            writer.add_scalar(f"eval/{name.replace('eval_', 'episodic_')}", value, step)
    for skill, episode_return in enumerate(result.get("skill_returns", [])):
        writer.add_scalar(f"skill_returns/{skill}", episode_return, step)
    return result


def write_result(
    directory: Path, evaluation: dict[str, Any], step: int, start_time: float, signals: list[int]
) -> dict[str, Any]:
    """Write result.json, unless a signal has stopped the run."""
    if signals:
        print(f"Stopped and saved. Continue with --resume {directory}", flush=True)
        return {}
    seconds = time.perf_counter() - start_time
    timing = {"step": step, "wall_seconds": seconds, "steps_per_second": step / seconds}
    write_atomically(directory / "result.json", evaluation | timing)
    print(format_result(evaluation) if evaluation else "Evaluation is disabled.")
    print(f"Results are in {directory}")
    return evaluation | timing


# Checkpoints

FORMAT_VERSION = 5  # of checkpoint.pt; policy.pt has format 1


def write_atomically(path: Path, content: dict[str, Any]) -> None:
    """Write a .json or .pt file under a temporary name, and then rename it to `path`."""
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with temporary_path.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode() + b"\n")
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        temporary_path.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}: {error.__context__ or error}") from error


def get_attributes(owner: Any) -> dict[str, Any]:
    """What `nn.Module.state_dict` omits: arrays, counters, torch.optim optimisers and the like."""
    state = {}
    for name in sorted(vars(owner).keys() - vars(nn.Module()).keys()):
        value = getattr(owner, name)
        try:
            if isinstance(value, np.ndarray):
                is_column = isinstance(owner, Sized) and len(value) == len(vars(owner)["obs"])
                state[name] = torch.from_numpy(value[: len(owner)] if is_column else value)
            elif hasattr(value, "state_dict") or not callable(value):
                value = value.item() if isinstance(value, np.generic) else value
                state[name] = value.state_dict() if hasattr(value, "state_dict") else value
                torch.save(state[name], file := io.BytesIO())
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception as error:
            advice = "use arrays, tensors or plain values, or give it a state_dict"
            raise RunError(f"cannot save {type(owner).__name__}.{name}; {advice}") from error
    return state


def set_attributes(owner: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        current: Any = getattr(owner, name, None)
        if hasattr(current, "load_state_dict"):
            current.load_state_dict(copy.deepcopy(value))
        elif isinstance(current, np.ndarray) and len(value) <= len(current):
            current[: len(value)] = value.numpy()  # a buffer saves only the rows in use
        elif isinstance(current, np.ndarray):
            setattr(owner, name, value.numpy().copy())
        elif isinstance(current, Tensor):
            current.data = value.to(current.device, copy=True)
        else:
            setattr(owner, name, copy.deepcopy(value))


def get_rng_state() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    cuda_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"torch": torch.get_rng_state(), "numpy": numpy_state, "cuda": cuda_state}


def set_rng_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


def save_checkpoint(
    args: Args,
    directory: Path,
    agent: Agent,
    buffer: ReplayBuffer,
    envs: list[EpisodeRecorder],
    step: int,
    start_time: float,
) -> None:
    """Write all that an exact resume needs, and the policy alone."""
    attributes = get_attributes(agent)
    agent = copy.deepcopy(agent).cpu()
    check_finite(agent.state_dict(), step)
    checkpoint = {
        "algorithm": ALGORITHM,
        "format_version": FORMAT_VERSION,
        "settings": asdict(args),
        "step": step,
        "wall_seconds": time.perf_counter() - start_time,
        "agent": agent.state_dict(),
        "agent_attributes": attributes,
        "buffer": get_attributes(buffer) if args.save_full_state else None,
        "envs": [env.get_state() for env in envs],
        "rng": get_rng_state(),
    }
    write_atomically(directory / "checkpoint.pt", checkpoint)
    write_atomically(directory / "policy.pt", export_policy(args, agent, envs[0]))


def restore_checkpoint(
    args: Args, agent: Agent, buffer: ReplayBuffer, envs: list[EpisodeRecorder]
) -> tuple[int, float]:
    """Load --resume, if any. Returns the step, and a start time that counts the time so far."""
    for owner in (agent, buffer):
        get_attributes(owner)  # raises now if an attribute cannot be saved
    if not args.resume:
        return 0, time.perf_counter()
    checkpoint = load_agent(args, agent)
    step = checkpoint["step"]
    description = f"at least the checkpoint's step, {step}"
    check_args(args, description, lambda x: x + args.num_envs > step, "total_timesteps")
    if checkpoint["buffer"]:
        set_attributes(buffer, checkpoint["buffer"])
    else:
        print("The checkpoint has no replay buffer; updates wait for --learning-starts steps.")
    for env, state in zip(envs, checkpoint["envs"], strict=True):
        env.restore_state(*state)
    set_rng_state(checkpoint["rng"])
    return step, time.perf_counter() - checkpoint["wall_seconds"]


def export_policy(args: Args, agent: Agent, env: gym.Env) -> dict[str, Any]:
    """The contents of policy.pt, which can be evaluated without this script."""
    layers = agent.actor if isinstance(agent.actor, nn.Sequential) else [agent.actor]
    policy = {
        "algorithm": ALGORITHM,
        "format_version": 1,
        "env_id": args.env_id,
        "env_kwargs": args.env_kwargs,
        "obs_mean": agent.normalizer.mean,
        "obs_std": agent.normalizer.std.where(agent.obs_mask > 0, 1e20),  # hides --position-dims
        "obs_clip": agent.normalizer.clip,
        "context": agent.skill_codes[agent.best_skill],
        "skill_contexts": agent.skill_codes,
        "layers": [(type(layer).__name__, dict(layer.state_dict())) for layer in layers],
    }
    space = env.get_wrapper_attr("base_env").action_space
    if agent.discrete:
        return policy | {"output": "argmax", "action_start": int(space.start)}
    bounds = {"action_low": torch.tensor(space.low), "action_high": torch.tensor(space.high)}
    return policy | {"output": "tanh"} | bounds


def read_checkpoint(directory: str) -> dict[str, Any]:
    """The checkpoint in `directory`, memory-mapped and in the current format."""
    path = Path(directory, "checkpoint.pt")
    if not path.is_file():
        raise RunError(f"--resume needs a run directory, but there is no {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        algorithm, number, _ = itemgetter("algorithm", "format_version", "settings")(checkpoint)
    except Exception as error:
        raise RunError(f"{path} is damaged, or is not a checkpoint of this project") from error
    if algorithm != ALGORITHM or number > FORMAT_VERSION:
        raise RunError(f"{path} needs a {algorithm}.py that reads format {number}")
    if number < FORMAT_VERSION:
        with require_package(f"a format {number} checkpoint"):
            from onefile_rl.migrations import migrate_checkpoint
        return migrate_checkpoint(checkpoint)
    return checkpoint


def read_settings(directory: str | None) -> dict[str, Any]:
    """The settings of the run in `directory`, if any, without those that only locate it."""
    settings = read_checkpoint(directory)["settings"] if directory else {}
    names = {field.name for field in fields(Args)} - {"run_dir", "resume"}
    return {name: value for name, value in settings.items() if name in names}


def load_agent(args: Args, agent: Agent) -> dict[str, Any]:
    """Load the checkpoint of --resume into `agent`, and return the checkpoint."""
    checkpoint = read_checkpoint(str(args.resume))
    try:
        agent.load_state_dict(checkpoint["agent"])
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise RunError(f"{args.resume} does not fit this env and network: {reason}") from error
    set_attributes(agent, checkpoint["agent_attributes"])
    return checkpoint


def evaluate_checkpoint(args: Args) -> dict[str, Any]:
    with EpisodeRecorder(make_env(args)) as env:
        agent = make_agent(args, env)
    step = load_agent(args, agent)["step"]
    if args.skill < 0:  # the run may have stopped long after its last search
        find_best_skill(args, agent, signals=[])
    directory = Path(str(args.resume))
    video = directory / "videos" / ("eval.mp4" if args.skill < 0 else f"skill-{args.skill}.mp4")
    result = evaluate_agent(args, agent, video, signals=[]) | {"step": step}
    write_atomically(directory / "eval.json", result)
    print(f"{format_result(result)}\nResults are in {directory / 'eval.json'}")
    return result


# Command line


def normalize_argv(argv: list[str]) -> list[str]:
    """Rewrite what W&B sweeps pass and tyro rejects: --count=1e+06, --switch=False and [8, 8]."""
    types = {f"--{field.name.replace('_', '-')}": field.type for field in fields(Args)}
    words = [part for x in argv for part in (x.split("=", 1) if x.startswith("--") else [x])]
    normalized: list[str] = []
    for previous, word in pairwise(["", *words]):
        flag = previous.replace("_", "-")
        if types.get(flag) is bool and word.lower() in ("true", "false"):
            normalized[-1] = flag if word.lower() == "true" else f"--no-{flag[2:]}"
        elif types.get(flag) is int and re.fullmatch(r"\d+(\.\d*|(\.\d*)?[eE]\+?\d+)", word):
            normalized.append(f"{float(word):.15g}")
        elif types.get(flag) == tuple[int, ...]:
            normalized += word.strip("[]").replace(",", " ").split()
        else:
            normalized.append(word)
    return normalized


def main() -> None:
    argv = normalize_argv(sys.argv[1:])
    try:
        args = tyro.cli(Args, args=argv)
        # Parse again, with the defaults that --resume or --preset implies.
        defaults = Args(resume=args.resume) if args.resume else Args(preset=args.preset)
        train(tyro.cli(Args, args=argv, default=defaults))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
