# /// script
# requires-python = ">=3.14"
# dependencies = ["gymnasium[mujoco]>=1.4", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#                 "tqdm>=4.70", "tyro>=1.0"]
# ///
"""PPO with a Generative Intrinsic Reward Module (GIRM), to explore or to imitate.

A conditional VAE infers the action from (s, s') and predicts s' from (s, action). Its error is
small on transitions like those it was fitted to, which gives it two uses:

- Exploration, the default. The VAE learns from the agent's rollouts, and its error, scaled by
  beta (1 - kappa)^step, is added to the task's reward. --beta 0 is plain PPO.
- Imitation, with --demos or --expert. The VAE learns from the demonstrations, its error is the
  only source of reward, and PPO never sees the task's.

GIRM is from Yu et al., "Intrinsic Reward Driven Imitation Learning via Generative Model",
https://proceedings.mlr.press/v119/yu20d.html, and PPO from Schulman et al.,
https://arxiv.org/abs/1707.06347. The exploration mode and the GIRM class's API follow the module
of that name in Hsuanwu, by the RLE-Foundation, https://github.com/RLE-Foundation/Hsuanwu.

    python algos/girm.py
    python algos/girm.py --env-id Hopper-v5 --beta 0
    python algos/girm.py --env-id Hopper-v5 --expert shipped
    python algos/girm.py --env-id Hopper-v5 --demos hopper.npz --demo-episodes 1

Differences from the papers and their code:

- Imitation rewards a LOW error. The paper rewards a high one, which is highest away from the
  demonstrations (--intrinsic error).
- The VAE keeps training while imitating, to raise its error on the agent's transitions. A fixed
  model also predicts what the expert never does, such as standing still (--intrinsic near). Noise
  on its input keeps it from memorising one episode (--input-noise 0).
- Imitation starts from a behaviour clone and keeps a cloning term in PPO's loss, which saves
  steps (--clone-steps 0 --clone-coef 0).
- Only an episode's first visit to an observation has a bonus, so repeating a high-error transition
  is not rewarded (--no-first-visit; NovelD, https://github.com/tianjunz/NovelD).
- The bonus is centred, since a positive one penalises termination at a goal (--no-center-bonus).
- Rewards are divided by the RMS of the latest rollout's discounted returns, not by their standard
  deviation over the whole run, so that the scale follows a decaying bonus.
- The KL term is a mean with a weight of 0.01. Summed, at a weight of 1, it turns z into noise.
- With discrete actions the decoder trains on softmax(z), since scoring gives it one-hot vectors.
- Scoring uses the mean of z, so that a transition has one reward, and there is no batch norm.
- The CNN decoder convolves the state and the action together, so that they can interact.
- PPO has its KL penalty as well as its clip. The clip has no gradient outside its range, so with
  it alone Adam's momentum can ruin a converged policy in one update (--kl-coef 0).
- PPO's actor and critic share nothing, so no weight balances their losses. Gradients are not
  clipped. The learning rate decays independently of the budget, so that a run can be extended.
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
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

if TYPE_CHECKING:
    from onefile_rl.extras.demo_buffer import DemoBatch, DemoBuffer

ALGORITHM = "girm"
# Settings that --resume cannot change, in addition to env_id and env_kwargs.
FIXED_SETTINGS = (
    "num_envs num_steps hidden_sizes normalize_obs latent_dim demos expert demo_episodes".split()
)
IMITATION_SETTINGS = {  # the defaults with --demos or --expert
    "intrinsic": "adversarial",
    "input_noise": 0.5,
    "gamma": 0.98,  # the reward is dense, so a shorter horizon learns faster
    "gae_lambda": 0.9,
    "ent_coef": 0.001,
    "action_std": 0.3,
    "hidden_sizes": (128, 128),
}
NO_CLONE_SETTINGS = {"ent_coef": 0.005, "action_std": 0.4}  # --clone-steps 0 needs more exploration


@dataclass(kw_only=True)
class Args:
    """Train PPO with the GIRM reward on a gymnasium task, to explore or to imitate."""

    # The intrinsic reward. error: the VAE's; adversarial (the default when imitating) and near: a
    # decreasing function of it; constant and state-norm: controls without a VAE
    intrinsic: Literal["error", "adversarial", "near", "constant", "state-norm"] = "error"
    beta: float = 0.05  # initial weight of the exploration bonus; 0 is plain PPO
    kappa: float = 5e-6  # decay rate of that weight, per step
    first_visit: bool = True  # no bonus for an observation that the episode has already reached
    center_bonus: bool = True  # subtract each rollout's mean bonus
    lambd: float = 0.5  # weight of the true action, against the inferred one, when scoring
    train_vae: bool = True  # --no-train-vae is a control that keeps the VAE's initial weights
    latent_dim: int = 64  # features that the VAE's encoder computes from (s, s')
    lr: float = 1e-3  # learning rate of the VAE
    batch_size: int = 256  # transitions per gradient step of the VAE, and of cloning
    input_noise: float = 0.0  # std on the VAE's standardised training states; 0.5 when imitating
    lambda_recon: float = 1.0  # weight of the VAE's reconstruction loss
    lambda_action: float = 1.0  # weight of its action loss
    kld_loss_beta: float = 0.01  # weight of its KL divergence

    demos: str | None = None  # imitate a .npz, .hdf5 or .pkl file, or a Minari or imitation dataset
    expert: str | None = None  # or this expert: shipped, a run, a policy file or module:function
    demo_episodes: int = 0  # episodes to imitate; 0 is all of --demos, or one of --expert
    vae_steps: int = 500  # gradient steps of the VAE on the demonstrations, before PPO starts
    clone_steps: int = 3_000  # gradient steps of behaviour cloning, before PPO starts
    clone_coef: float = 1.0  # weight of the cloning term in PPO's loss
    freeze_obs_statistics: bool = False  # standardise by the demonstrations' statistics only

    num_steps: int = 128  # steps of each env per rollout
    update_epochs: int = 10  # passes over each rollout
    num_minibatches: int = 8  # gradient steps per pass
    learning_rate: float = 1e-3  # of the actor and the critic
    anneal_steps: int = 1_000_000  # until the rate is a tenth; 0 keeps it
    critic_warmup: int = 0  # initial steps in which only the critic learns
    gamma: float = 0.99  # discount factor; 0.98 when imitating
    gae_lambda: float = 0.98  # decay of the advantage's trace; 0.9 when imitating
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    kl_coef: float = 0.2  # weight of the KL divergence from the policy that acted
    ent_coef: float = 0.0  # weight of the policy's entropy; 0.001 after cloning
    action_std: float = 1.0  # initial standard deviation of continuous actions; 0.3 after cloning
    hidden_sizes: tuple[int, ...] = (64, 64)  # actor and critic widths; 128 128 when imitating
    normalize_obs: Literal["standardize", "center", "off"] = "standardize"  # by running statistics

    env_id: str = "MountainCar-v0"  # a gymnasium id, or module:Env-v0 from the working directory
    env_kwargs: str = "{}"  # keyword arguments of gym.make, as a JSON object
    num_envs: int = 16  # env instances
    async_envs: bool = False  # step each env in a worker process
    total_timesteps: int = 1_000_000  # transitions, rounded up to a multiple of --num-envs
    seed: int = 1  # seeds the weights, the noise and every episode

    exp_name: str = ALGORITHM  # part of the run directory's name
    run_dir: str | None = None  # a new or empty output directory (default: under runs/)
    resume: str | None = None  # a run directory to continue; its settings become the defaults
    eval_only: bool = False  # with --resume: evaluate, write eval.json and change nothing else
    eval_freq: int = 200_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # episodes per evaluation; 0 disables evaluation
    save_freq: int = 100_000  # steps between checkpoints; 0 saves only at the start and the end
    capture_video: bool = False  # record one episode of each evaluation
    track: bool = False  # log to Weights & Biases as well

    device: str = "auto"  # cpu, cuda, cuda:N or mps (untested); auto selects CUDA if available
    num_threads: int = 1  # CPU threads for torch
    precision: Literal["auto", "fp32", "bf16"] = "fp32"  # bf16 is faster only for wide networks
    compile: bool = True  # compile PPO's update, which needs a C++ compiler

    def __new__(cls, **explicit: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["explicit_fields"] = set(explicit)
        return args

    def __post_init__(self) -> None:
        """Fields that were not passed take the resumed run's values, or else imitation's."""
        imitation = IMITATION_SETTINGS | ({} if self.clone_steps else NO_CLONE_SETTINGS)
        defaults = (imitation if self.imitating else {}) | read_settings(self.resume)
        for name in defaults.keys() - vars(self)["explicit_fields"]:
            setattr(self, name, defaults[name])

    @property
    def imitating(self) -> bool:
        return bool(self.demos or self.expert)

    @property
    def vae_loss_weights(self) -> tuple[float, float, float]:
        return self.lambda_recon, self.lambda_action, self.kld_loss_beta


# The reward module. To use it elsewhere, copy this section and the classes Adam and Normalizer.

type Rollouts = dict[str, np.ndarray]  # each (n_steps, n_envs, ...)


class Transitions(NamedTuple):
    obs: Tensor
    action: Tensor
    next_obs: Tensor


def is_image(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and sorted(shape)[1] >= 8


class Image(nn.Module):
    """(B, obs) -> (B, C, H, W), for an env whose channels come first or last."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.env_shape = tuple(shape)
        self.channel_axis = 0 if shape[0] < shape[2] else 2
        axes = (0, 1, 2) if self.channel_axis == 0 else (2, 0, 1)
        self.channels, self.height, self.width = (shape[axis] for axis in axes)
        self.shape = nn.Buffer(torch.tensor(shape))  # buffers, so that policy.pt has them
        self.axes = nn.Buffer(torch.tensor(axes))

    def forward(self, obs: Tensor) -> Tensor:
        return obs.unflatten(1, self.env_shape).movedim(1 + self.channel_axis, 1)


def build_conv_layers(channels: int, height: int, width: int) -> tuple[list[nn.Module], int]:
    """DQN's three layers, or MinAtar's one for a small image, and the size of their flat output."""
    layers: list[nn.Module] = []
    sizes = [(32, 8), (64, 4), (64, 3)] if min(height, width) >= 36 else [(16, 3)]
    for out_channels, kernel_size in sizes:
        stride = kernel_size // 2
        layers += [nn.Conv2d(channels, out_channels, kernel_size, stride), nn.ReLU()]
        channels = out_channels
        height = (height - kernel_size) // stride + 1
        width = (width - kernel_size) // stride + 1
    return [*layers, nn.Flatten()], channels * height * width


def build_leaky_mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.LeakyReLU())]
    return nn.Sequential(*layers[:-1])


class MlpEncoder(nn.Module):
    def __init__(self, obs_shape: Sequence[int], latent_dim: int) -> None:
        super().__init__()
        self.layers = build_leaky_mlp(2 * math.prod(obs_shape), 64, 64, latent_dim)

    def forward(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        return self.layers(torch.cat([obs, next_obs], 1))


class MlpDecoder(nn.Module):
    def __init__(self, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__()
        obs_dim = math.prod(obs_shape)
        self.layers = build_leaky_mlp(action_dim + obs_dim, 64, 64, obs_dim)

    def forward(self, z: Tensor, obs: Tensor) -> Tensor:
        return self.layers(torch.cat([z, obs], 1))


class CnnEncoder(nn.Module):
    def __init__(self, obs_shape: Sequence[int], latent_dim: int) -> None:
        super().__init__()
        self.image = image = Image(obs_shape)
        layers, feature_count = build_conv_layers(2 * image.channels, image.height, image.width)
        self.layers = nn.Sequential(*layers, nn.Linear(feature_count, latent_dim))

    def forward(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        return self.layers(torch.cat([self.image(obs), self.image(next_obs)], 1))


class CnnDecoder(nn.Module):
    """Predicts how each patch of the image changes, from its surroundings and the action."""

    def __init__(self, obs_shape: Sequence[int], action_dim: int) -> None:
        super().__init__()
        self.image = image = Image(obs_shape)
        patch, channels = (4, 32) if min(image.height, image.width) >= 36 else (1, 16)
        remainder = (image.height % patch, image.width % patch)
        self.state = nn.Conv2d(image.channels, channels, 3 * patch, stride=patch, padding=patch)
        self.action = nn.Linear(action_dim, channels)
        self.change = nn.Sequential(
            nn.LeakyReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.LeakyReLU(),
            nn.ConvTranspose2d(channels, image.channels, patch, patch, output_padding=remainder),
        )

    def forward(self, z: Tensor, obs: Tensor) -> Tensor:
        change = self.change(self.state(self.image(obs)) + self.action(z)[:, :, None, None])
        return obs + change.movedim(1, 1 + self.image.channel_axis).flatten(1)


def compute_prior_kl(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL(N(mean, var) || N(0, 1)), averaged over the batch and the dimensions of z."""
    return 0.5 * (mean.square() + log_var.exp() - 1 - log_var).mean()


def compute_adversarial_loss(demo_error: Tensor, agent_error: Tensor) -> Tensor:
    """Lowers the error on demonstrations, and raises it on the agent's transitions.

    Its minimum has 1 / (1 + error) = min(1, sqrt(p_demo / p_agent)). So the error is high wherever
    the agent goes more often than the expert, and low everywhere once the two agree.
    """
    return demo_error.mean() + (1 / (1 + agent_error)).mean()


def update_normalizer(normalizer: Normalizer, obs: Tensor) -> None:
    """Track the moments of each feature, or of all the pixels of about 64 images."""
    if obs.dtype == torch.float64:
        spread = obs.amax(0) - obs.amin(0)
        for index in ((spread > 1e-3) & (spread < 1e-6 * obs[0].abs())).nonzero().flatten():
            raise ValueError(
                f"observation {index} is {obs[0, index]:g} and varies by {spread[index]:g}, "
                "which float32 cannot resolve; centre it"
            )
    if len(normalizer.mean) < obs.shape[1]:
        obs = obs[:: 1 + len(obs) // 64].reshape(-1, 1)
    normalizer.update(obs.to(normalizer.mean))


class GIRM(nn.Module):
    """A conditional VAE whose latent z stands for the action, and the reward from its error.

    `action_type` is "cont", or "dis" with `action_shape` (the number of actions,). `rollouts` holds
    "observations", "actions" and "next_observations", each (n_steps, n_envs, ...). At an episode's
    end the next observation is its last one, never the first of the next episode.
    """

    def __init__(
        self,
        obs_shape: Sequence[int],
        action_shape: Sequence[int],
        action_type: Literal["cont", "dis"],
        device: torch.device | str = "cpu",
        beta: float = 0.05,
        kappa: float = 5e-6,
        latent_dim: int = 64,
        lr: float = 1e-3,
        batch_size: int = 256,
        lambd: float = 0.5,
        input_noise: float = 0.0,
    ) -> None:
        super().__init__()
        if action_type not in ("cont", "dis"):
            raise ValueError(f'action_type must be "cont" or "dis", not {action_type!r}')
        self.discrete = action_type == "dis"
        self.action_dim = math.prod(action_shape)
        self.beta = beta
        self.kappa = kappa
        self.batch_size = batch_size
        self.lambd = lambd
        self.input_noise = input_noise
        if self.discrete and self.action_dim < 2:
            raise ValueError(f"action_shape must be (n,) for Discrete(n), not {action_shape}")

        image = is_image(obs_shape)
        self.normalizer = Normalizer(1 if image else math.prod(obs_shape), "standardize")
        self.encoder = (CnnEncoder if image else MlpEncoder)(obs_shape, latent_dim)
        self.head = nn.Sequential(nn.LeakyReLU(), nn.Linear(latent_dim, 2 * self.action_dim))
        self.decoder = (CnnDecoder if image else MlpDecoder)(obs_shape, self.action_dim)
        self.optimizer = Adam(self.parameters(), lr=lr)
        self.to(device)

    def compute_irs(self, rollouts: Rollouts, step: int) -> np.ndarray:
        """The exploration bonus of each transition, (n_steps, n_envs, 1). Changes no state."""
        bonus = self.beta * (1 - self.kappa) ** step * self.score(rollouts, self.compute_error)
        return bonus[..., None].numpy()

    def update(
        self,
        rollouts: Rollouts,
        lambda_recon: float = 1.0,
        lambda_action: float = 1.0,
        kld_loss_beta: float = 0.01,
    ) -> dict[str, Tensor]:
        """Update the observation statistics, and then the VAE. Returns the last batch's losses."""
        self.update_statistics(rollouts)
        return self.fit(rollouts, lambda_recon, lambda_action, kld_loss_beta)

    def update_statistics(self, rollouts: Rollouts) -> None:
        update_normalizer(self.normalizer, self.flatten_rollouts(rollouts).obs)

    def fit(
        self,
        rollouts: Rollouts,
        lambda_recon: float,
        lambda_action: float,
        kld_loss_beta: float,
        negatives: Rollouts | None = None,
    ) -> dict[str, Tensor]:
        """One shuffled pass over `rollouts`, which raises the error on as many `negatives`."""
        negative_batches = self.iterate_batches(negatives, training=True) if negatives else None
        for batch in self.iterate_batches(rollouts, training=True):
            mean, log_var = self.encode(batch)
            z = mean + (0.5 * log_var).exp() * torch.randn_like(mean)
            recon_loss = F.mse_loss(self.decoder(self.to_action(z), batch.obs), batch.next_obs)
            action_loss = (F.cross_entropy if self.discrete else F.mse_loss)(z, batch.action)
            kl_loss = compute_prior_kl(mean, log_var)
            loss = lambda_recon * recon_loss + lambda_action * action_loss + kld_loss_beta * kl_loss
            if negative_batches:
                negative_error = self.compute_error(next(negative_batches))
                loss = loss + compute_adversarial_loss(self.compute_error(batch), negative_error)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        losses = {"vae_recon": recon_loss, "vae_action": action_loss, "vae_kl": kl_loss}
        return {name: value.detach() for name, value in losses.items()}

    def encode(self, batch: Transitions) -> tuple[Tensor, ...]:
        """The mean and log variance of z."""
        return self.head(self.encoder(batch.obs, batch.next_obs)).chunk(2, 1)

    def to_action(self, z: Tensor) -> Tensor:
        return z.softmax(1) if self.discrete else z

    def compute_error(self, batch: Transitions) -> Tensor:
        """The mean squared error in s', (B,), decoded from a mix of true and inferred actions."""
        mean, _ = self.encode(batch)
        action = self.lambd * batch.action + (1 - self.lambd) * self.to_action(mean)
        return (self.decoder(action, batch.obs) - batch.next_obs).square().mean(1)

    @torch.no_grad()
    def score(self, rollouts: Rollouts, function: Callable[[Transitions], Tensor]) -> Tensor:
        """`function` of each standardised transition, (n_steps, n_envs), on the CPU."""
        scores = [function(batch) for batch in self.iterate_batches(rollouts, training=False)]
        return torch.cat(scores).reshape(rollouts["actions"].shape[:2]).cpu()

    def flatten_rollouts(self, rollouts: Rollouts) -> Transitions:
        """(n_steps, n_envs, ...) -> (n_steps * n_envs, features)."""
        if "next_observations" not in rollouts:
            raise ValueError('rollouts need "next_observations": the next row may follow a reset')
        row_count = math.prod(rollouts["actions"].shape[:2])
        names = ("observations", "actions", "next_observations")
        return Transitions(*(torch.as_tensor(rollouts[x]).reshape(row_count, -1) for x in names))

    def iterate_batches(self, rollouts: Rollouts, training: bool) -> Iterator[Transitions]:
        """Standardised batches with one-hot actions, shuffled and noisy if `training`."""
        rows = self.flatten_rollouts(rollouts)
        if self.discrete and rows.action.max() >= self.action_dim:
            raise ValueError(
                f"got action {rows.action.max():g} with action_shape ({self.action_dim},); "
                "action_shape must be (n,) for Discrete(n)"
            )
        normalizer = self.normalizer
        if normalizer.count == 0:  # before the first update, use these rollouts' own statistics
            normalizer = copy.deepcopy(normalizer)
            update_normalizer(normalizer, rows.obs)
        order = torch.randperm(len(rows.obs)) if training else torch.arange(len(rows.obs))
        for indices in order.split(self.batch_size):  # pixels become floats a batch at a time
            obs, action, next_obs = (column[indices].to(normalizer.mean) for column in rows)
            if self.discrete:
                action = F.one_hot(action.squeeze(1).long(), self.action_dim).float()
            obs = normalizer(obs)
            next_obs = normalizer(next_obs)
            if training and self.input_noise > 0:
                obs = obs + self.input_noise * torch.randn_like(obs)
                next_obs = next_obs + self.input_noise * torch.randn_like(next_obs)
            yield Transitions(obs, action, next_obs)


# PPO's networks


class ValueHead(nn.Linear):
    """nn.Linear(in_features, 1) that stays in fp32 under autocast; bf16 rounds 501 to 500."""

    def __init__(self, in_features: int) -> None:
        super().__init__(in_features, 1)

    def forward(self, features: Tensor) -> Tensor:
        return (features * self.weight).sum(-1, keepdim=True) + self.bias


def build_network(
    obs_shape: Sequence[int], hidden_sizes: Sequence[int], head: nn.Linear, head_gain: float
) -> nn.Sequential:
    """Tanh layers with orthogonal initial weights, after convolutions for an image."""
    layers = nn.Sequential()
    feature_count = math.prod(obs_shape)
    if is_image(obs_shape):
        image = Image(obs_shape)
        conv_layers, feature_count = build_conv_layers(image.channels, image.height, image.width)
        layers.extend([image, *conv_layers])
    for in_dim, out_dim in pairwise([feature_count, *hidden_sizes]):
        layers.extend([nn.Linear(in_dim, out_dim), nn.Tanh()])
    for layer in layers.append(head):
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, head_gain if layer is head else 1.0)
            nn.init.zeros_(layer.bias)
    return layers


class Agent(nn.Module):
    """All learned state. Any nn.Module with the same shapes can replace a network."""

    def __init__(
        self, obs_shape: Sequence[int], action_dim: int, args: Args, discrete: bool = False
    ) -> None:
        super().__init__()
        self.discrete = discrete
        statistic_count = 1 if is_image(obs_shape) else math.prod(obs_shape)
        self.normalizer = Normalizer(statistic_count, args.normalize_obs)
        width = args.hidden_sizes[-1]
        # (B, obs) -> (B, action): the Gaussian's mean, or one logit per discrete action
        self.actor = build_network(obs_shape, args.hidden_sizes, nn.Linear(width, action_dim), 0.01)
        self.log_std = nn.Parameter(torch.full((action_dim,), math.log(args.action_std)))
        # (B, obs) -> (B, 1): the value, in units of return_scale
        self.critic = build_network(obs_shape, args.hidden_sizes, ValueHead(width), 0.1)
        names = ("beta", "kappa", "latent_dim", "lr", "batch_size", "lambd", "input_noise")
        settings = {name: getattr(args, name) for name in names}
        self.girm = GIRM(obs_shape, (action_dim,), "dis" if discrete else "cont", **settings)
        self.running_return = nn.Buffer(torch.zeros(args.num_envs))
        self.return_scale = nn.Buffer(torch.tensor(1e-8))
        self.demo_error = nn.Buffer(torch.ones(()))  # the pretrained VAE's mean error
        self.expert_return: float | None = None  # the demonstrations' mean return, if known

        self.actor_optimizer = Adam([*self.actor.parameters(), self.log_std], lr=args.learning_rate)
        self.critic_optimizer = Adam(self.critic.parameters(), lr=args.learning_rate)


# Objectives


def compute_policy(agent: Agent, obs: Tensor) -> Distribution:
    """pi(.|s) for normalised observations. Actions are (B,) indices or (B, action) vectors."""
    output = agent.actor(obs).float()
    if agent.discrete:
        return Categorical(logits=output, validate_args=False)
    gaussian = Normal(output, agent.log_std.exp(), validate_args=False)
    return Independent(gaussian, 1, validate_args=False)


def compute_running_returns(reward: Tensor, done: Tensor, start: Tensor, gamma: float) -> Tensor:
    """Each env's discounted sum of its episode's rewards so far, (num_steps, num_envs)."""
    returns = torch.empty_like(reward)
    for t in range(len(reward)):
        returns[t] = gamma * start + reward[t]
        start = returns[t] * (1 - done[t])
    return returns


def compute_td_target(
    reward: Tensor, terminated: Tensor, next_value: Tensor, discount: Tensor | float
) -> Tensor:
    """The Bellman backup. Truncation is not termination, so it bootstraps."""
    return reward + discount * (1 - terminated) * next_value


def compute_gae(td_error: Tensor, done: Tensor, decay: float) -> Tensor:
    """Advantages (PPO, Eq. 11), (num_steps, num_envs). Truncation also ends the trace."""
    advantage = td_error.clone()
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay * (1 - done[t]) * advantage[t + 1]
    return advantage


def compute_clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Minus the clipped surrogate objective (PPO, Eq. 7)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def compute_sampled_kl(log_ratio: Tensor) -> Tensor:
    """KL(old || new) from the old policy's actions, for the penalty of PPO's Eq. 8."""
    return (log_ratio.exp() - 1 - log_ratio).mean()


def compute_clone_loss(output: Tensor, action: Tensor) -> Tensor:
    """Cross-entropy to the expert's discrete actions, or squared error to continuous ones."""
    if not action.is_floating_point():
        return F.cross_entropy(output, action)
    # The env clips actions to [-1, 1], so an output past the bound that the action is on is right.
    is_saturated = (action.abs() >= 1) & (output * action >= 1)
    return torch.where(is_saturated, 0, output - action).square().mean()


# Update


def update_agent(
    args: Args, agent: Agent, batch: Batch, demos: DemoBatch | None
) -> dict[str, Tensor]:
    """One gradient step of PPO (Eq. 9). Returns the metrics to log."""
    obs = agent.normalizer(batch.obs)

    # Actor
    policy = compute_policy(agent, obs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    policy_loss = compute_clipped_loss(log_ratio.exp(), advantage, args.clip_coef)
    approx_kl = compute_sampled_kl(log_ratio)
    entropy = policy.entropy().mean()
    actor_loss = policy_loss + args.kl_coef * approx_kl - args.ent_coef * entropy
    metrics = {"policy_loss": policy_loss, "approx_kl": approx_kl, "entropy": entropy}
    if demos is not None:
        output = agent.actor(agent.normalizer(demos.obs)).float()
        clone_loss = compute_clone_loss(output, demos.action)
        actor_loss = actor_loss + args.clone_coef * clone_loss
        metrics["clone_loss"] = clone_loss
    actor_loss.backward()
    agent.actor_optimizer.step()
    agent.actor_optimizer.zero_grad()

    # Critic
    value_loss = 0.5 * (agent.critic(obs).squeeze(1) - batch.value_target).square().mean()
    value_loss.backward()
    agent.critic_optimizer.step()
    agent.critic_optimizer.zero_grad()
    metrics["value_loss"] = value_loss

    return {name: value.detach() for name, value in metrics.items()}


# Rollout buffer


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    log_prob: Tensor  # under the policy that acted
    advantage: Tensor
    value_target: Tensor


class RolloutBuffer:
    """The current rollout, in arrays of (num_steps, num_envs, ...), and any demonstrations."""

    def __init__(self, env: EpisodeRecorder, demos: DemoBuffer | None, args: Args) -> None:
        shape = (args.num_steps, args.num_envs)
        try:
            self.obs = np.zeros((*shape, env.obs_dim), env.dtype)  # pixels stay uint8
            self.action = np.zeros(shape + (env.action_space.shape or ()), env.action_space.dtype)
            self.reward = np.zeros(shape, np.float32)
            self.next_obs = np.zeros((*shape, env.obs_dim), env.dtype)
            self.terminated = np.zeros(shape, np.float32)
            self.done = np.zeros(shape, np.float32)
        except (MemoryError, ValueError) as error:
            raise RunError(f"{error}; lower --num-steps or --num-envs") from error
        self.step_count = 0  # of each env
        self.demos = demos

    def add(self, env_index: int, **transition: np.ndarray | float) -> None:
        for name, value in transition.items():
            getattr(self, name)[self.step_count, env_index] = value

    def get_rollouts(self) -> Rollouts:
        """The rollout as GIRM takes it, with continuous actions clipped as they were in the env."""
        action = self.action.clip(-1, 1) if self.action.dtype == np.float32 else self.action
        return {"observations": self.obs, "actions": action, "next_observations": self.next_obs}


# Rewards and advantages


def compute_intrinsic_reward(args: Args, agent: Agent, rollouts: Rollouts) -> Tensor:
    """The reward that --intrinsic selects, (num_steps, num_envs), before any weight."""
    if args.intrinsic == "constant":
        return torch.ones(args.num_steps, args.num_envs)
    if args.intrinsic == "state-norm":  # the error of a model that always predicts the mean
        return agent.girm.score(rollouts, lambda batch: batch.next_obs.square().mean(1))
    error = agent.girm.score(rollouts, agent.girm.compute_error)
    if args.intrinsic == "adversarial":  # the root keeps a slope far from the demonstrations
        return (1 + error).rsqrt()
    if args.intrinsic == "near":
        return 1 / (1 + error / (4 * agent.demo_error.item()))
    return error


def find_first_visits(next_obs: np.ndarray, done: np.ndarray) -> Tensor:
    """Whether each observation is new to its episode in this rollout, (num_steps, num_envs)."""
    is_first = np.zeros(done.shape, bool)
    visited: list[set[bytes]] = [set() for _ in range(done.shape[1])]
    for t, env_index in np.ndindex(done.shape):
        key = next_obs[t, env_index].tobytes()
        is_first[t, env_index] = key not in visited[env_index]
        visited[env_index].add(key)
        if done[t, env_index]:
            visited[env_index].clear()
    return torch.from_numpy(is_first)


def compute_bonus(
    args: Args, agent: Agent, buffer: RolloutBuffer, step: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """Exploration: score the rollout, and then train the VAE on it. Also returns its losses."""
    if args.beta == 0:
        return torch.zeros(args.num_steps, args.num_envs), {}
    rollouts = buffer.get_rollouts()
    bonus = args.beta * (1 - args.kappa) ** step * compute_intrinsic_reward(args, agent, rollouts)
    if args.first_visit:
        bonus = bonus * find_first_visits(buffer.next_obs, buffer.done)
    agent.girm.update_statistics(rollouts)
    if args.intrinsic == "error" and args.train_vae:
        return bonus, agent.girm.fit(rollouts, *args.vae_loss_weights)
    return bonus, {}


def compute_imitation_reward(
    args: Args, agent: Agent, rollouts: Rollouts, demos: DemoBuffer
) -> tuple[Tensor, dict[str, Tensor]]:
    """Imitation: train the VAE against the rollout, and then score it. Also returns its losses."""
    losses = {}
    if args.intrinsic == "adversarial" and not args.freeze_obs_statistics:
        agent.girm.update_statistics(rollouts)
    if args.intrinsic == "adversarial" and args.train_vae:
        demo_rollouts = demos.sample_rollouts(args.num_steps * args.num_envs)
        losses = agent.girm.fit(demo_rollouts, *args.vae_loss_weights, negatives=rollouts)
    return compute_intrinsic_reward(args, agent, rollouts), losses


def scale_reward(agent: Agent, reward: Tensor, done: Tensor, gamma: float) -> Tensor:
    """Divide by max(RMS of this rollout's discounted returns, 0.8 * the previous scale)."""
    returns = compute_running_returns(reward, done, agent.running_return.cpu(), gamma)
    agent.running_return.copy_(returns[-1] * (1 - done[-1]))
    rms = returns.double().square().mean().sqrt().item()
    scale = max(rms, 0.8 * agent.return_scale.item(), 1e-8)
    agent.return_scale.fill_(scale)
    return reward / scale


@torch.no_grad()  # the advantages and targets are constants of the update
def estimate_advantages(args: Args, agent: Agent, buffer: RolloutBuffer, reward: Tensor) -> Batch:
    """The whole rollout as one batch, (num_steps * num_envs, ...), on the CPU."""
    obs = torch.from_numpy(buffer.obs).flatten(0, 1)
    action = torch.from_numpy(buffer.action).flatten(0, 1)
    next_obs = torch.from_numpy(buffer.next_obs).flatten(0, 1)
    log_prob = torch.empty(len(obs))
    value = torch.empty(len(obs))
    next_value = torch.empty(len(obs))
    device = agent.log_std.device
    agent.eval()
    for start in range(0, len(obs), 512):  # in chunks, since pixels become floats
        rows = slice(start, start + 512)
        inputs = agent.normalizer(obs[rows].to(device))
        log_prob[rows] = compute_policy(agent, inputs).log_prob(action[rows].to(device))
        value[rows] = agent.critic(inputs).squeeze(1)
        next_value[rows] = agent.critic(agent.normalizer(next_obs[rows].to(device))).squeeze(1)
    agent.train()

    done = torch.from_numpy(buffer.done)
    terminated = torch.from_numpy(buffer.terminated)
    reward = scale_reward(agent, reward, done, args.gamma)
    target = compute_td_target(reward, terminated, next_value.view_as(reward), args.gamma)
    td_error = target - value.view_as(reward)
    advantage = compute_gae(td_error, done, args.gamma * args.gae_lambda).flatten()
    return Batch(obs, action, log_prob, advantage, value_target=advantage + value)


# Training


@torch.inference_mode()
def select_action(agent: Agent, obs: np.ndarray, explore: bool) -> np.ndarray:
    """Actions for (N, obs) observations: sampled if `explore`, else the policy's mode."""
    inputs = agent.normalizer(torch.as_tensor(obs, device=agent.normalizer.mean.device))
    agent.actor.eval()
    policy = compute_policy(agent, inputs)
    agent.actor.train()
    return (policy.sample() if explore else policy.mode).cpu().numpy()


def compute_rate_scale(step: int, anneal_steps: int) -> float:
    """Falls linearly from 1 to 0.1. It is independent of the budget, so a run can be extended."""
    return max(1 - 0.9 * step / anneal_steps, 0.1) if anneal_steps else 1.0


def update_on_rollout(
    args: Args,
    agent: Agent,
    buffer: RolloutBuffer,
    step: int,
    update: Callable[..., dict[str, Tensor]],
) -> dict[str, Tensor]:
    """The second half of PPO's Algorithm 1. `update` is `update_agent`, compiled."""
    if buffer.demos:
        rollouts = buffer.get_rollouts()
        intrinsic_reward, metrics = compute_imitation_reward(args, agent, rollouts, buffer.demos)
        reward = intrinsic_reward
    else:
        intrinsic_reward, metrics = compute_bonus(args, agent, buffer, step)
        baseline = intrinsic_reward.mean() if args.center_bonus else 0
        reward = intrinsic_reward - baseline + torch.from_numpy(buffer.reward)
    rollout = estimate_advantages(args, agent, buffer, reward)

    rate_scale = compute_rate_scale(step, args.anneal_steps)
    agent.actor_optimizer.rate_scale.fill_(rate_scale if step > args.critic_warmup else 0)
    agent.critic_optimizer.rate_scale.fill_(rate_scale)

    device = agent.log_std.device
    demos = buffer.demos if args.clone_coef > 0 else None
    for _ in range(args.update_epochs):
        for indices in torch.randperm(reward.numel()).chunk(args.num_minibatches):
            batch = Batch(*(column.index_select(0, indices).to(device) for column in rollout))
            demo_batch = demos.sample_steps(args.batch_size, device) if demos else None
            metrics |= update(args, agent, batch, demo_batch)

    if not args.freeze_obs_statistics:
        update_normalizer(agent.normalizer, rollout.obs)
    return metrics | {"intrinsic_reward": intrinsic_reward.mean()}


def train(args: Args) -> dict[str, Any]:
    """Train, or continue `args.resume`, and return the contents of result.json."""
    validate_args(args)
    device = configure_torch(args)
    if args.eval_only:
        return evaluate_checkpoint(args)
    demos = open_demos(args) if args.imitating else None

    with defer_signals() as signals, ExitStack() as stack:
        envs = open_envs(args, stack, history_length=1)
        agent = build_agent(args, envs[0]).to(device)
        buffer = RolloutBuffer(envs[0], demos, args)
        if demos and not args.resume:
            set_demo_statistics(args, agent, demos)

        directory = lock_run_directory(args, stack)
        step, start_time = restore_checkpoint(args, agent, buffer, envs)
        if demos and not args.resume:
            pretrain_actor(args, agent, demos, signals)
            pretrain_vae(args, agent, demos, signals)
            if signals:  # no checkpoint, since a resumed run would skip the rest of pretraining
                return {}
        writer = open_writer(args, stack, directory, step, device)

        def save() -> None:
            save_checkpoint(args, directory, agent, buffer, envs, step, start_time)

        stack.enter_context(save_on_error(directory, save))
        use_bf16 = select_bf16(args, device, copy.deepcopy(agent.critic).eval(), envs[0].obs_dim)
        update = compile_update(args, update_agent, device, use_bf16)
        progress = stack.enter_context(
            tqdm(total=args.total_timesteps, initial=step, mininterval=1)
        )
        metrics: dict[str, Tensor] = {}

        while step < args.total_timesteps and not signals:
            obs = np.array([env.observations[-1] for env in envs])
            actions = select_action(agent, obs, explore=True)
            if args.async_envs:
                for env, action in zip(envs, actions, strict=True):
                    env.get_wrapper_attr("step_async")(action)

            for index, (env, action) in enumerate(zip(envs, actions, strict=True)):
                next_obs, reward, terminated, _, _ = env.step(action)
                buffer.add(
                    index,
                    obs=obs[index],
                    action=action,
                    reward=reward,
                    next_obs=next_obs,
                    terminated=terminated,
                    done=env.done,
                )
                step += 1
                if env.done:
                    statistics = env.get_statistics()
                    for name, value in statistics.items():
                        writer.add_scalar(f"charts/episodic_{name}", value, step)
                    progress.set_postfix_str(f"return {statistics['return']:.1f}", refresh=False)
                    env.reset(seed=derive_seed(args, "train", step))
            progress.update(args.num_envs)

            buffer.step_count = (buffer.step_count + 1) % args.num_steps
            if buffer.step_count == 0:  # the rollout is complete
                metrics = update_on_rollout(args, agent, buffer, step, update)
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


def build_agent(args: Args, env: EpisodeRecorder) -> Agent:
    shape = env.get_wrapper_attr("base_env").observation_space.shape or ()
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    return Agent(shape if is_image(shape) else (env.obs_dim,), env.action_dim, args, discrete)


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
    result = {
        "eval_return": float(np.mean(returns)),
        "eval_return_std": float(np.std(returns)),
        "eval_length": float(np.mean([episode["length"] for episode in episodes])),
        "expert_return": agent.expert_return,
    }
    if any("success" in episode for episode in episodes):
        result["success_rate"] = float(np.mean([x.get("success", 0) for x in episodes]))
    return result


def format_result(result: dict[str, Any]) -> str:
    text = "Return {eval_return:.1f} ± {eval_return_std:.1f} in {eval_length:.0f} steps"
    if result["expert_return"] is not None:
        text += "; the demonstrations' is {expert_return:.1f}"
    return text.format(**result)


# Demonstrations and pretraining


def open_demos(args: Args) -> DemoBuffer:
    """The episodes of --demos or --expert. A resumed run's are loaded from its checkpoint."""
    with require_package("--demos" if args.demos else "--expert"), closing(make_env(args)) as env:
        from onefile_rl.extras.demo_buffer import DemoBuffer, load_demo_buffer

        if args.resume:
            return DemoBuffer()
        enable_local_import(args, args.expert or "")
        seeds = (derive_seed(args, "demonstrate", i) for i in range(args.demo_episodes or 1))
        base_env = env.get_wrapper_attr("base_env")
        return load_demo_buffer(base_env, args.demos, args.expert, args.demo_episodes, seeds)


def set_demo_statistics(args: Args, agent: Agent, demos: DemoBuffer) -> None:
    agent.expert_return = demos.mean_return
    try:
        update_normalizer(agent.normalizer, demos.steps.obs)
        update_normalizer(agent.girm.normalizer, demos.steps.obs)
    except ValueError as error:
        raise RunError(f"in {args.demos or args.expert}, {error}") from error


def pretrain_actor(args: Args, agent: Agent, demos: DemoBuffer, signals: list[int]) -> None:
    """Behaviour cloning, with a learning rate that decays linearly to 0."""
    device = agent.log_std.device
    optimizer = Adam(agent.actor.parameters(), lr=3e-3).to(device)
    for index in tqdm(range(args.clone_steps), "Cloning", leave=False):
        if signals:
            return
        optimizer.rate_scale.fill_(1 - index / args.clone_steps)
        batch = demos.sample_steps(args.batch_size, device)
        clone_loss = compute_clone_loss(agent.actor(agent.normalizer(batch.obs)), batch.action)
        clone_loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def pretrain_vae(args: Args, agent: Agent, demos: DemoBuffer, signals: list[int]) -> None:
    for _ in tqdm(range(args.vae_steps if args.train_vae else 0), "Fitting the VAE", leave=False):
        if signals:
            return
        agent.girm.fit(demos.sample_rollouts(args.batch_size), *args.vae_loss_weights)
    error = agent.girm.score(demos.sample_rollouts(2_000), agent.girm.compute_error)
    agent.demo_error.fill_(error.mean().item() + 1e-12)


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
    check_args(args, "omitted with --demos", lambda x: not (x and args.demos), "expert")
    if not args.imitating:
        names = ("demo_episodes", "freeze_obs_statistics")
        check_args(args, "used with --demos or --expert", lambda x: not x, *names)
        choices = ("error", "constant", "state-norm")
        check_args(args, f"one of {choices} without --demos", choices.__contains__, "intrinsic")
    check_args(args, "above 0", lambda x: x > 0, "total_timesteps", "num_steps", "update_epochs")
    check_args(args, "above 0", lambda x: x > 0, "lr", "learning_rate", "clip_coef", "action_std")
    check_args(args, "0 or more", lambda x: x >= 0, "beta", "kl_coef", "ent_coef", "clone_coef")
    check_args(args, "0 or more", lambda x: x >= 0, "lambda_recon", "lambda_action")
    check_args(args, "0 or more", lambda x: x >= 0, "demo_episodes", "vae_steps", "clone_steps")
    check_args(args, "0 or more", lambda x: x >= 0, "anneal_steps", "critic_warmup")
    check_args(args, "0 or more", lambda x: x >= 0, "kld_loss_beta", "input_noise")
    check_args(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma", "gae_lambda", "kappa", "lambd")
    check_args(args, "from 1 to 8,192", lambda x: 1 <= x <= 8192, "latent_dim")
    check_args(args, "from 1 to 1,024", lambda x: 1 <= x <= 1024, "num_envs")
    size = args.num_envs * args.num_steps
    description = f"a divisor of the rollout's {size} steps that leaves 2 or more in each"
    check_args(args, description, lambda x: 0 < x <= size / 2 and size % x == 0, "num_minibatches")
    if args.total_timesteps <= size - args.num_envs and not args.eval_only:
        print("PPO will learn nothing: the run ends within its first rollout.")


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
    """Maps flat actions in [-1, 1] to a Box's bounds, or indices from 0 to a Discrete space."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        self.base_env = env
        if isinstance(space, gym.spaces.Discrete):
            self.start = int(space.start)
            self.action_space = gym.spaces.Discrete(space.n)
            return
        if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            expected = "a Box of floats or Discrete"
            raise RunError(f"the action space is {space}, and {ALGORITHM} needs {expected}")
        if not space.is_bounded():
            raise RunError(f"the action space is {space}; give the Box finite bounds")
        self.bounds = space
        self.scale = space.high.astype(float) / 2 - space.low.astype(float) / 2
        self.action_space = gym.spaces.Box(-1, 1, (space.low.size,))

    def action(self, action: np.ndarray) -> np.ndarray | int:
        if isinstance(self.action_space, gym.spaces.Discrete):
            return self.start + int(action)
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
    buffer: RolloutBuffer,
    envs: list[EpisodeRecorder],
    step: int,
    start_time: float,
) -> None:
    """Write all that an exact resume needs, and the policy alone."""
    attributes = get_attributes(agent)
    # Those that are also settings come from `args`, which --resume may change.
    girm_attributes = {k: x for k, x in get_attributes(agent.girm).items() if not hasattr(args, k)}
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
        "girm_attributes": girm_attributes,
        "buffer": get_attributes(buffer),
        "envs": [env.get_state() for env in envs],
        "rng": get_rng_state(),
    }
    write_atomically(directory / "checkpoint.pt", checkpoint)
    write_atomically(directory / "policy.pt", export_policy(args, agent, envs[0]))


def restore_checkpoint(
    args: Args, agent: Agent, buffer: RolloutBuffer, envs: list[EpisodeRecorder]
) -> tuple[int, float]:
    """Load --resume, if any. Returns the step, and a start time that counts the time so far."""
    for owner in (agent, agent.girm, buffer):
        get_attributes(owner)  # raises now if an attribute cannot be saved
    if not args.resume:
        return 0, time.perf_counter()
    checkpoint = load_agent(args, agent)
    step = checkpoint["step"]
    description = f"at least the checkpoint's step, {step}"
    check_args(args, description, lambda x: x + args.num_envs > step, "total_timesteps")
    set_attributes(agent.girm, checkpoint["girm_attributes"])
    set_attributes(buffer, checkpoint["buffer"])
    if args.intrinsic == "adversarial" and buffer.demos and not buffer.demos.transitions:
        raise RunError(f"--intrinsic adversarial needs transitions that {args.resume} lacks")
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
        "obs_std": agent.normalizer.std,
        "obs_clip": agent.normalizer.clip,
        "context": torch.zeros(0),
        "layers": [(type(layer).__name__, dict(layer.state_dict())) for layer in layers],
    }
    space = env.get_wrapper_attr("base_env").action_space
    if agent.discrete:
        return policy | {"output": "argmax", "action_start": int(space.start)}
    bounds = {"action_low": torch.tensor(space.low), "action_high": torch.tensor(space.high)}
    return policy | {"output": "clip"} | bounds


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
        agent = build_agent(args, env)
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
    flags = [word.replace("_", "-") for word in argv if word.startswith("--")]
    names = [flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in flags]
    try:
        parsed = tyro.cli(Args, args=argv)
        # Only the flags that were passed, since the other settings' defaults depend on them.
        train(Args(**{name: getattr(parsed, name) for name in names if name}))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
