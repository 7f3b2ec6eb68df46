# /// script
# requires-python = ">=3.14"
# dependencies = ["gymnasium[mujoco]>=1.4", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#                 "tqdm>=4.70", "tyro>=1.0"]
# ///
"""Deep Deterministic Policy Gradient (DDPG): Q-learning for continuous actions.

A critic learns Q(s, a) from replayed transitions. A deterministic actor replaces the argmax over
actions, and ascends the critic's gradient. Slowly updated copies of both give the targets, and
noise is added only when acting. "DDPG" equations are from Lillicrap et al.,
https://arxiv.org/abs/1509.02971, and "DPG" ones from Silver et al.,
https://proceedings.mlr.press/v32/silver14.html.

    python algos/ddpg.py
    python algos/ddpg.py --preset paper --env-id Pendulum-v1 --total-timesteps 20000

Differences from the paper, all undone by --preset paper:

- The critic's loss weights overestimates more, which counters overestimation with one critic
  (--expectile; https://arxiv.org/abs/2402.09078).
- The critic has layer norm, which bounds its values on unseen actions (--layer-norm; RLPD,
  https://arxiv.org/abs/2302.02948).
- Targets sum three rewards, so values propagate faster (--n-step; D4PG,
  https://arxiv.org/abs/1804.08617).
- The actor's output is penalised before the tanh, whose saturation would stop its gradient
  (--action-penalty; HER, https://arxiv.org/abs/1707.01495).
- Standardised observations replace batch norm, and Gaussian noise replaces Ornstein-Uhlenbeck
  noise. Both are simpler (--normalize-obs, --batch-norm, --noise).
- The critic has no weight decay, the actor's rate is 3e-4 and not 1e-4, tau is 0.005 and not
  0.001, and batches are of 128 and not 64, near TD3's settings (https://arxiv.org/abs/1802.09477).
- Networks are 2x256 with the action at the critic's input, and the actor is updated every second
  step, for speed (--hidden-sizes, --action-layer, --policy-frequency).
- The first 5,000 actions are random, so that the critic starts from varied data.
- Matrix products use bf16 where the hardware has it, for speed (--precision).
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
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ddpg"
# Settings that --resume cannot change, in addition to preset, env_id and env_kwargs.
FIXED_SETTINGS = "num_envs buffer_size hidden_sizes layer_norm batch_norm normalize_obs".split()
PAPER_SETTINGS = {
    "n_step": 1,
    "tau": 0.001,
    "expectile": 0.5,
    "action_penalty": 0.0,
    "policy_lr": 1e-4,
    "weight_decay": 1e-2,
    "policy_frequency": 1,
    "hidden_sizes": (400, 300),
    "action_layer": 2,
    "layer_norm": False,
    "batch_norm": True,
    "normalize_obs": "off",
    "noise": "ou",
    "exploration_noise": 0.2,
    "batch_size": 64,
    "learning_starts": 64,
    "precision": "fp32",
}


@dataclass(kw_only=True)
class Args:
    """Train DDPG on a gymnasium task with continuous actions."""

    preset: Literal["default", "paper"] = "default"  # paper changes the settings not given here
    gamma: float = 0.99  # discount factor
    n_step: int = 3  # rewards summed before the target bootstraps
    tau: float = 0.005  # Polyak averaging coefficient of the target networks
    expectile: float = 0.3  # below 0.5, the critic's loss weights overestimates more
    action_penalty: float = 1e-3  # weight of the actor's squared output, before the tanh
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critic
    weight_decay: float = 0.0  # L2 penalty on the critic's weight matrices
    policy_frequency: int = 2  # critic updates per actor update
    hidden_sizes: tuple[int, ...] = (256, 256)  # widths of the hidden layers of each network
    action_layer: int = 1  # the critic's hidden layer that first receives the action, from 1
    layer_norm: bool = True  # layer norm in the critic's layers that receive the action
    batch_norm: bool = False  # batch norm in the actor, and in the critic before the action
    normalize_obs: Literal["standardize", "center", "off"] = "standardize"  # by running statistics

    noise: Literal["gaussian", "ou"] = "gaussian"  # ou is Ornstein-Uhlenbeck: correlated in time
    exploration_noise: float = 0.1  # sigma, as a fraction of half the action range
    ou_theta: float = 0.15  # fraction of the Ornstein-Uhlenbeck noise that decays each step

    buffer_size: int = 1_000_000  # capacity of the replay buffer, in transitions
    batch_size: int = 128  # transitions per update
    learning_starts: int = 5_000  # steps of uniformly random actions before the first update
    updates_per_step: float = 1.0  # update-to-data ratio, above or below 1

    env_id: str = "HalfCheetah-v5"  # a gymnasium id, or module:Env-v0 from the working directory
    env_kwargs: str = "{}"  # keyword arguments of gym.make, as a JSON object
    num_envs: int = 1  # env instances
    async_envs: bool = False  # step each env in a worker process, during the update
    total_timesteps: int = 1_000_000  # transitions, rounded up to a multiple of --num-envs
    seed: int = 1  # seeds the weights, the noise and every episode

    exp_name: str = ALGORITHM  # part of the run directory's name
    run_dir: str | None = None  # a new or empty output directory (default: under runs/)
    resume: str | None = None  # a run directory to continue; its settings become the defaults
    eval_only: bool = False  # with --resume: evaluate, write eval.json and change nothing else
    eval_freq: int = 25_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # episodes per evaluation; 0 disables evaluation
    save_freq: int = 100_000  # steps between checkpoints; 0 saves only at the start and the end
    save_full_state: bool = True  # store the replay buffer in checkpoints, for exact resume
    capture_video: bool = False  # record one episode of each evaluation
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
        defaults = (PAPER_SETTINGS if self.preset == "paper" else {}) | read_settings(self.resume)
        for name in defaults.keys() - vars(self)["explicit_fields"]:
            setattr(self, name, defaults[name])


# Networks


def build_hidden_layers(
    *sizes: int, batch_norm: bool = False, layer_norm: bool = False
) -> nn.Sequential:
    """ReLU layers. Batch norm goes on the input and before each ReLU (DDPG, Section 3)."""
    layers = nn.Sequential()
    if batch_norm:
        layers.append(nn.BatchNorm1d(sizes[0], affine=False))
    for in_dim, out_dim in pairwise(sizes):
        layers.append(nn.Linear(in_dim, out_dim))
        if batch_norm:
            layers.append(nn.BatchNorm1d(out_dim))
        if layer_norm:
            layers.append(nn.LayerNorm(out_dim))
        layers.append(nn.ReLU())
    return layers


def init_output_layer(layer: nn.Linear) -> nn.Linear:
    """Make the initial outputs near 0 (DDPG, Section 7)."""
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -3e-3, 3e-3)
    return layer


class ValueHead(nn.Linear):
    """nn.Linear(in_features, 1) that stays in fp32 under autocast; bf16 rounds 501 to 500."""

    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, 1)

    def forward(self, features: Tensor) -> Tensor:
        return (features * self.weight).sum(-1, keepdim=True) + self.bias


class Critic(nn.Module):
    """(B, obs), (B, action) -> (B,). Batch norm never sees the action, whose source varies."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        sizes = (obs_dim, *args.hidden_sizes)
        state_sizes = sizes[: args.action_layer]
        joint_sizes = (state_sizes[-1] + action_dim, *sizes[args.action_layer :])
        self.state = build_hidden_layers(*state_sizes, batch_norm=args.batch_norm)
        self.joint = build_hidden_layers(*joint_sizes, layer_norm=args.layer_norm)
        self.head = init_output_layer(ValueHead(sizes[-1]))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.head(self.joint(torch.cat([self.state(obs), action], -1))).squeeze(-1)


def make_target_network[Network: nn.Module](network: Network) -> Network:
    target = copy.deepcopy(network).requires_grad_(False).eval()
    for layer in target.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.momentum = 1.0  # so that adopt_statistics keeps only the latest batch's
    return target


class Agent(nn.Module):
    """All learned state. Any nn.Module with the same shapes can replace a network."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.normalizer = Normalizer(obs_dim, args.normalize_obs)
        # (B, obs) -> (B, action), before the tanh
        self.actor = build_hidden_layers(obs_dim, *args.hidden_sizes, batch_norm=args.batch_norm)
        self.actor.append(init_output_layer(nn.Linear(args.hidden_sizes[-1], action_dim)))
        self.critic = Critic(obs_dim, action_dim, args)
        self.actor_target = make_target_network(self.actor)
        self.critic_target = make_target_network(self.critic)
        self.noise = nn.Buffer(torch.zeros(args.num_envs, action_dim))  # each env's latest

        self.actor_optimizer = Adam(self.actor.parameters(), lr=args.policy_lr)
        self.critic_optimizer = Adam(self.critic.parameters(), lr=args.q_lr)


# Objectives


def compute_td_target(
    reward: Tensor, terminated: Tensor, next_value: Tensor, discount: Tensor | float
) -> Tensor:
    """The Bellman backup. Truncation is not termination, so it bootstraps."""
    return reward + discount * (1 - terminated) * next_value


def compute_critic_loss(q: Tensor, target: Tensor, expectile: float) -> Tensor:
    """The expectile loss. At 0.5 it is the mean squared error (DDPG, Eq. 4; DPG, Eq. 16)."""
    weight = torch.where(q < target, expectile, 1 - expectile)
    return (2 * weight * (q - target).square()).mean()


def compute_l2_penalty(network: nn.Module, weight_decay: float) -> Tensor | float:
    """Its gradient is weight_decay * W for each matrix W, and 0 for biases and norm layers."""
    matrices = [x for x in network.parameters() if weight_decay and x.ndim > 1]
    return 0.5 * weight_decay * sum(matrix.square().sum() for matrix in matrices)


def compute_actor_loss(q: Tensor, pre_tanh: Tensor, action_penalty: float) -> Tensor:
    """By the chain rule, the gradient of -Q is -E[dQ/da * dmu/dtheta] over replayed states.

    That is the off-policy deterministic policy gradient (DPG, Eq. 15; DDPG, Eq. 6). It integrates
    over states alone, so it needs no importance weights for the actions.
    """
    return -q.mean() + action_penalty * pre_tanh.square().mean()


def compute_next_noise(args: Args, noise: Tensor, normal: Tensor) -> Tensor:
    """One step of the exploration process N (DDPG, Eq. 7). Gaussian noise has theta = 1."""
    theta = args.ou_theta if args.noise == "ou" else 1.0
    return (1 - theta) * noise + args.exploration_noise * normal


# Update


def update_agent(args: Args, agent: Agent, batch: Batch, update_actor: bool) -> dict[str, Tensor]:
    """One gradient step of DDPG's Algorithm 1. Returns the metrics to log."""
    agent.normalizer.update(batch.obs)
    obs = agent.normalizer(batch.obs)
    next_obs = agent.normalizer(batch.next_obs)

    # Critic
    with torch.no_grad():  # DDPG, Eq. 5: the critic moves towards the target, never the reverse
        if args.batch_norm:
            adopt_statistics(agent.actor_target, obs)
            adopt_statistics(agent.critic_target.state, obs)
        next_action = agent.actor_target(next_obs).float().tanh()
        next_q = agent.critic_target(next_obs, next_action)
        discount = args.gamma**batch.step_count
        target = compute_td_target(batch.reward, batch.terminated, next_q, discount)
    q = agent.critic(obs, batch.action)
    critic_loss = compute_critic_loss(q, target, args.expectile)
    (critic_loss + compute_l2_penalty(agent.critic, args.weight_decay)).backward()
    agent.critic_optimizer.step()
    agent.critic_optimizer.zero_grad()
    metrics = {"qf1_values": q.mean(), "qf1_loss": critic_loss}

    # Actor
    if update_actor:
        pre_tanh = agent.actor(obs).float()
        actor_q = agent.critic(obs, pre_tanh.tanh())
        actor_loss = compute_actor_loss(actor_q, pre_tanh, args.action_penalty)
        # The gradient passes through the critic, and must not accumulate in it.
        actor_loss.backward(inputs=[x for x in agent.actor.parameters() if x.requires_grad])
        agent.actor_optimizer.step()
        agent.actor_optimizer.zero_grad()
        metrics["actor_loss"] = actor_loss

    update_target(agent.actor_target, agent.actor, args.tau)
    update_target(agent.critic_target, agent.critic, args.tau)
    return {name: value.detach() for name, value in metrics.items()}


def adopt_statistics(target: nn.Module, obs: Tensor) -> None:
    """Make a target's batch norm use its activations' statistics on this batch of states.

    The batch's noise then enters Q and its target alike, and cancels; with running averages the
    paper's settings fail on Pendulum. The next states' own statistics would hide a drift from s.
    """
    for layer in target.modules():
        layer.training = isinstance(layer, nn.BatchNorm1d)
    target(obs)
    target.eval()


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
    reward: Tensor  # the discounted sum of step_count rewards
    next_obs: Tensor  # step_count steps after obs
    terminated: Tensor
    step_count: Tensor  # n_step, or less near the end of an episode


class ReplayBuffer:
    """A ring buffer in main memory, with one array per field of Batch."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        capacity = get_buffer_capacity(args, row_bytes=4 * (2 * obs_dim + action_dim + 3))
        self.obs = np.zeros((capacity, obs_dim), np.float32)
        self.action = np.zeros((capacity, action_dim), np.float32)
        self.reward = np.zeros(capacity, np.float32)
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


def store_transitions(args: Args, buffer: ReplayBuffer, env: EpisodeRecorder) -> None:
    """Store the transition that began n_step steps ago and, if the episode ended, all later."""
    longest = min(args.n_step, len(env.actions))
    shortest = 1 if env.done else args.n_step
    for step_count in range(longest, shortest - 1, -1):
        rewards = env.rewards[-step_count:]
        buffer.add(
            obs=env.observations[-step_count - 1],
            action=env.actions[-step_count],
            reward=sum(args.gamma**delay * reward for delay, reward in enumerate(rewards)),
            next_obs=env.observations[-1],
            terminated=env.terminated,
            step_count=step_count,
        )


# Training


@torch.inference_mode()
def select_action(agent: Agent, obs: np.ndarray, explore: bool) -> np.ndarray:
    """Actions in [-1, 1] for (N, obs) observations: with each env's noise if `explore`."""
    inputs = agent.normalizer(torch.as_tensor(obs, device=agent.normalizer.mean.device))
    agent.actor.eval()
    action = agent.actor(inputs).tanh()
    agent.actor.train()
    if explore:
        action = (action + agent.noise).clamp(-1, 1)
    return action.cpu().numpy()


def get_update_indices(args: Args, collected_steps: int) -> range:
    """The updates that are due with the `num_envs` steps that follow `collected_steps`."""
    start = max(collected_steps - args.learning_starts, 0)
    stop = max(collected_steps + args.num_envs - args.learning_starts, 0)
    return range(int(start * args.updates_per_step), int(stop * args.updates_per_step))


def train(args: Args) -> dict[str, Any]:
    """Train, or continue `args.resume`, and return the contents of result.json."""
    validate_args(args)
    device = configure_torch(args)
    if args.eval_only:
        return evaluate_checkpoint(args)

    with defer_signals() as signals, ExitStack() as stack:
        envs = open_envs(args, stack, history_length=args.n_step + 1)
        obs_dim = envs[0].obs_dim
        action_dim = envs[0].action_dim
        agent = Agent(obs_dim, action_dim, args).to(device)
        buffer = ReplayBuffer(obs_dim, action_dim, args)

        directory = lock_run_directory(args, stack)
        step, start_time = restore_checkpoint(args, agent, buffer, envs)
        if len(buffer) == 0:  # a new run, or one saved with --no-save-full-state
            buffer.start_step = step
        writer = open_writer(args, stack, directory, step, device)

        def save() -> None:
            save_checkpoint(args, directory, agent, buffer, envs, step, start_time)

        stack.enter_context(save_on_error(directory, save))
        use_bf16 = select_bf16(args, device, agent.critic_target, obs_dim, action_dim)
        update = compile_update(args, update_agent, device, use_bf16)
        progress = stack.enter_context(
            tqdm(total=args.total_timesteps, initial=step, mininterval=1)
        )
        metrics: dict[str, Tensor] = {}

        while step < args.total_timesteps and not signals:
            if step < args.learning_starts:
                actions = torch.empty(args.num_envs, action_dim).uniform_(-1, 1).numpy()
            else:
                normal = torch.randn_like(agent.noise)
                agent.noise.copy_(compute_next_noise(args, agent.noise, normal))
                obs = np.array([env.observations[-1] for env in envs])
                actions = select_action(agent, obs, explore=True)

            if args.async_envs:  # the workers simulate during the updates
                for env, action in zip(envs, actions, strict=True):
                    env.get_wrapper_attr("step_async")(action)

            for update_index in get_update_indices(args, step - buffer.start_step):
                if len(buffer) > 0:
                    batch = buffer.sample(args.batch_size, device)
                    update_actor = update_index % args.policy_frequency == 0
                    metrics |= update(args, agent, batch, update_actor)

            for index, env in enumerate(envs):
                env.step(actions[index])
                store_transitions(args, buffer, env)
                step += 1
                if env.done:
                    statistics = env.get_statistics()
                    for name, value in statistics.items():
                        writer.add_scalar(f"charts/episodic_{name}", value, step)
                    progress.set_postfix_str(f"return {statistics['return']:.1f}", refresh=False)
                    env.reset(seed=derive_seed(args, "train", step))
                    agent.noise[index] = 0
            progress.update(args.num_envs)

            if is_due(args, step, 100):  # not at every step, since it waits for the GPU
                check_finite(metrics, step)
            if is_due(args, step, 1_000) or step >= args.total_timesteps:
                for name, metric in metrics.items():
                    writer.add_scalar(f"losses/{name}", metric.float().mean().item(), step)
                writer.add_scalar("charts/SPS", step / (time.perf_counter() - start_time), step)
            if is_due(args, step, args.eval_freq):
                log_evaluation(args, agent, writer, step, signals)
            if is_due(args, step, args.save_freq):
                save()

        save()
        progress.close()
        evaluation = log_evaluation(args, agent, writer, step, signals)
        return write_result(directory, evaluation, step, start_time, signals)


def evaluate_agent(args: Args, agent: Agent, video: Path, signals: list[int]) -> dict[str, Any]:
    """The deterministic policy's return, from the same initial states in every evaluation."""
    episodes = []
    with EpisodeRecorder(make_env(args)) as env:
        for index in range(args.eval_episodes):
            env.reset(seed=derive_seed(args, "evaluate", index))
            while not env.done:
                if signals:
                    return {}
                env.step(select_action(agent, env.observations[-1][None], explore=False)[0])
            episodes.append(env.get_statistics())
            if args.capture_video and index == 0:
                from onefile_rl.extras.video import record_episode

                record_episode(partial(make_env, args), env, video)
    returns = [episode["return"] for episode in episodes]
    result = {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns))}
    if any("success" in episode for episode in episodes):
        result["success_rate"] = float(np.mean([x.get("success", 0) for x in episodes]))
    return result


def format_result(result: dict[str, Any]) -> str:
    return f"Return {result['eval_return']:.1f} ± {result['eval_return_std']:.1f}"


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
    validate_common_args(args)
    check_args(args, "above 0", lambda x: x > 0, "total_timesteps", "updates_per_step", "n_step")
    check_args(args, "above 0", lambda x: x > 0, "policy_lr", "q_lr", "policy_frequency")
    check_args(args, "between 0 and 1", lambda x: 0 < x < 1, "expectile")
    check_args(args, "0 or more", lambda x: x >= 0, "learning_starts", "weight_decay")
    check_args(args, "0 or more", lambda x: x >= 0, "exploration_noise", "action_penalty")
    check_args(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma")
    check_args(args, "above 0 and at most 1", lambda x: 0 < x <= 1, "tau", "ou_theta")
    depth = len(args.hidden_sizes)
    check_args(args, f"from 1 to {depth}", lambda x: 1 <= x <= depth, "action_layer")
    check_args(args, "above 1 with --batch-norm", lambda x: x > args.batch_norm, "batch_size")
    check_args(args, "from 1 to 1,024", lambda x: 1 <= x <= 1024, "num_envs")
    check_args(args, "at least --batch-size", lambda x: x >= args.batch_size, "buffer_size")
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
    """Maps flat actions in [-1, 1] to the env's bounds. RescaleAction can round past them."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            raise RunError(f"the action space is {space}, and {ALGORITHM} needs a Box of floats")
        if not space.is_bounded():
            raise RunError(f"the action space is {space}; give the Box finite bounds")
        self.base_env = env
        self.bounds = space
        self.scale = space.high.astype(float) / 2 - space.low.astype(float) / 2
        self.action_space = gym.spaces.Box(-1, 1, (space.low.size,))

    def action(self, action: np.ndarray) -> np.ndarray:
        scaled = self.bounds.low + self.scale + self.scale * action.reshape(self.bounds.shape)
        return np.asarray(scaled.clip(self.bounds.low, self.bounds.high), self.bounds.dtype)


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
    video = Path(writer.log_dir, "videos", f"step-{step}.mp4")
    with torch.random.fork_rng(devices=[]):  # on the CPU, which is faster for one observation
        result = evaluate_agent(args, copy.deepcopy(agent).cpu(), video, signals)
    for name, value in result.items():
        if isinstance(value, int | float):
            writer.add_scalar(f"eval/{name.replace('eval_', 'episodic_')}", value, step)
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
    return {
        "algorithm": ALGORITHM,
        "format_version": 1,
        "env_id": args.env_id,
        "env_kwargs": args.env_kwargs,
        "obs_mean": agent.normalizer.mean,
        "obs_std": agent.normalizer.std,
        "obs_clip": agent.normalizer.clip,
        "context": torch.zeros(0),
        "layers": [(type(layer).__name__, dict(layer.state_dict())) for layer in layers],
        "output": "tanh",
        "action_low": torch.tensor(env.get_wrapper_attr("bounds").low),
        "action_high": torch.tensor(env.get_wrapper_attr("bounds").high),
    }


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
        agent = Agent(env.obs_dim, env.action_dim, args)
    step = load_agent(args, agent)["step"]
    directory = Path(str(args.resume))
    result = evaluate_agent(args, agent, directory / "videos" / "eval.mp4", []) | {"step": step}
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
