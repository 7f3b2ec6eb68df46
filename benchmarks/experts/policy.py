"""A run's policy.pt as a torch module. docs/runs.md describes the file."""

import math
import pickle
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from onefile_rl.datasets.errors import check_zip_archive, wrap_load_errors
from onefile_rl.datasets.task_names import check_task

from .layers import build_layer

FORMAT_VERSION = 1

type Observations = Tensor | Mapping[str, Observations] | tuple[Observations, ...]


class Policy(nn.Module):
    """Maps a batch of raw observations to deterministic actions in the env's units and dtype."""

    def __init__(
        self,
        stored: Mapping[str, Any],
        skill: int | None = None,
        observation_space: spaces.Space | None = None,
        source: str | Path = "the policy",
    ) -> None:
        """`stored` is the contents of a policy.pt, and `source` its name in error messages."""
        super().__init__()
        self.source = str(source)
        self.algorithm: str | None = stored.get("algorithm")
        self.env_id: str | None = stored.get("env_id")
        self.observation_space = observation_space
        self.obs_mean = nn.Buffer(torch.as_tensor(stored["obs_mean"]))
        self.obs_std = nn.Buffer(torch.as_tensor(stored["obs_std"]))
        self.obs_clip = float(stored["obs_clip"])

        self.context = nn.Buffer(torch.as_tensor(stored["context"]).float())
        # Without skill_contexts, the context is one-hot or empty.
        skill_contexts = stored.get("skill_contexts", torch.eye(len(self.context)))
        self.skill_count = len(skill_contexts)
        if skill is not None:
            if not self.skill_count:
                raise ValueError(f"skill is {skill}, but only a diayn policy has skills")
            if skill not in range(self.skill_count):
                raise ValueError(f"skill must be from 0 to {self.skill_count - 1}, not {skill!r}")
            self.context = nn.Buffer(skill_contexts[int(skill)].clone())

        with torch.random.fork_rng(devices=[]):  # the layers' initialisation draws random numbers
            self.layers = nn.Sequential(*(build_layer(*layer) for layer in stored["layers"]))
        # An image's pixels share one mean and deviation.
        self.obs_dim: int = getattr(self.layers[0], "pixel_count", self.obs_mean.numel())

        self.output: str = stored["output"]
        if self.output == "argmax":
            self.action_start = int(stored["action_start"])
        elif self.output in ("tanh", "clip"):
            self.action_low = nn.Buffer(torch.as_tensor(stored["action_low"]))
            self.action_high = nn.Buffer(torch.as_tensor(stored["action_high"]))
            dtype = torch.promote_types(self.action_low.dtype, torch.float32)
            scale = self.action_high.double() / 2 - self.action_low.double() / 2
            self.action_scale = nn.Buffer(scale.to(dtype))
            self.action_bias = nn.Buffer((self.action_low + scale).to(dtype))
        elif self.output != "raw":
            raise ValueError(f"expected output to be tanh, clip or argmax, not {self.output!r}")
        self.eval()
        self.requires_grad_(False)

    def forward(self, obs: Observations) -> Tensor:
        """(B, *obs_shape) or (B, obs_dim) -> (B, *action_shape), or (B,) discrete actions."""
        flat_obs = flatten_batch(obs, self.observation_space, self.obs_mean.dtype)
        if flat_obs.shape[1] != self.obs_dim:
            raise ValueError(
                f"expected a batch of observations of {self.obs_dim} values each, found "
                f"{tuple(flat_obs.shape)} when flattened; add a batch axis to a single "
                "observation, and give load_policy the observation_space if it is not a Box"
            )
        return self.compute_action(flat_obs)

    def compute_action(self, flat_obs: Tensor) -> Tensor:
        inputs = ((flat_obs - self.obs_mean) / self.obs_std).float()
        if math.isfinite(self.obs_clip):
            inputs = inputs.clamp(-self.obs_clip, self.obs_clip)
        if self.skill_count:
            inputs = torch.cat([inputs, self.context.expand(inputs.shape[0], -1)], dim=1)
        outputs = self.layers(inputs)
        if self.output == "argmax":
            return outputs.argmax(dim=1) + self.action_start
        if self.output == "raw":
            return outputs
        low = self.action_low
        outputs = outputs[:, : low.numel()].reshape(-1, *low.shape)  # SAC's log_std follows
        if self.output == "tanh":
            outputs = outputs.tanh()
        action = (self.action_bias + self.action_scale * outputs).to(low.dtype)
        return action.clamp(low, self.action_high)

    @torch.inference_mode()
    def act(self, flat_obs: np.ndarray) -> Any:
        """The action for one flat observation, as `env.step` takes it."""
        batch = torch.tensor(flat_obs, dtype=self.obs_mean.dtype, device=self.obs_mean.device)
        action = self.compute_action(batch.reshape(1, self.obs_dim))[0].cpu().numpy()
        return int(action) if self.output == "argmax" else action

    def check_env(self, env: gym.Env) -> None:
        """Raise InputError unless the policy fits the spaces of `env` and was made for its task."""
        self.check_spaces(env.observation_space, env.action_space)
        with wrap_load_errors(self.source, "a policy"):
            check_task(self.env_id, env)

    def check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Raise InputError unless the policy takes these observations and gives these actions."""
        origin = f"it was made for {self.env_id or 'a task'} with"
        with wrap_load_errors(self.source, "a policy"):
            if (obs_dim := spaces.flatdim(observation_space)) != self.obs_dim:
                raise ValueError(f"{origin} {self.obs_dim} observation values, not {obs_dim}")
            image_shape = getattr(self.layers[0], "env_shape", observation_space.shape)
            if image_shape != observation_space.shape:
                raise ValueError(f"{origin} images of {image_shape}, not {observation_space.shape}")
            stored_space = self.get_action_space()
            if self.output == "raw":
                is_match = isinstance(action_space, spaces.Box) and (
                    action_space.shape == stored_space.shape
                )
            else:
                is_match = is_same_action_space(stored_space, action_space)
            if not is_match:
                raise ValueError(f"{origin} actions in {stored_space}, not {action_space}")

    def get_action_space(self) -> spaces.Space:
        if self.output in ("tanh", "clip"):
            low = self.action_low.cpu().numpy()
            return spaces.Box(low, self.action_high.cpu().numpy(), low.shape, low.dtype.type)
        inputs = self.context.new_zeros(1, self.obs_dim + len(self.context))
        output_dim = self.layers(inputs).shape[1]
        if self.output == "argmax":
            return spaces.Discrete(output_dim, start=self.action_start)
        return spaces.Box(-np.inf, np.inf, (output_dim,))


def is_same_action_space(first: spaces.Space, second: spaces.Space) -> bool:
    """Equality that ignores the dtype of a Box."""
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box)):
        return first == second
    return (
        first.shape == second.shape
        and np.allclose(first.low, second.low)
        and np.allclose(first.high, second.high)
    )


def flatten_batch(obs: Any, space: spaces.Space | None, dtype: torch.dtype) -> Tensor:
    """`spaces.flatten` for a batch, in operations that export. Flat batches pass unchanged."""
    if isinstance(obs, Mapping | tuple | list):
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            raise ValueError("give load_policy the observation_space of Dict or Tuple observations")
        parts: Any = obs
        subspaces = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return torch.cat([flatten_batch(parts[key], part, dtype) for key, part in subspaces], dim=1)
    obs = torch.as_tensor(obs)
    rows = obs.reshape(obs.shape[0], math.prod(obs.shape[1:]))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        if rows.shape[1] == len(sizes):
            starts = np.ravel(space.start).tolist()
            one_hot = [
                rows[:, i : i + 1] == torch.arange(start, start + size, device=rows.device)
                for i, (start, size) in enumerate(zip(starts, sizes, strict=True))
            ]
            rows = torch.cat(one_hot, dim=1)
    return rows.to(dtype)


def read_policy_file(source: str | Path) -> dict[str, Any]:
    """The contents of a policy.pt, given by its path or by its run directory."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "policy.pt"
    expected = f"expected a format {FORMAT_VERSION} policy.pt from any script but mapo"
    with wrap_load_errors(source, "a policy"):
        check_zip_archive(path)
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise ValueError(
                f"{expected}, found a file that torch cannot load as plain tensors, such as a "
                "pickled module or TorchScript; if you trust it, load it in a module:function"
            ) from error
        if not isinstance(stored, dict):
            raise ValueError(f"{expected}, found a {type(stored).__name__}")
        if not {"layers", "format_version"} <= stored.keys():
            raise ValueError(f"{expected}, found the entries {list(stored)[:8]}")
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{expected}, found format {stored['format_version']}")
    return stored


def get_toy_text_space(stored: Mapping[str, Any]) -> spaces.Space | None:
    """The observation space of FrozenLake and its like. Making another env could run its code."""
    spec = gym.registry.get(stored["env_id"])
    if not (spec and str(spec.entry_point).startswith("gymnasium.envs.toy_text.")):
        return None
    with closing(gym.make(spec)) as env:
        space = env.observation_space
    obs_dim = len(stored["obs_mean"])  # env_kwargs may have chosen another map
    return spaces.Discrete(obs_dim) if isinstance(space, spaces.Discrete) else space


def load_policy(
    path: str | Path, skill: int | None = None, observation_space: spaces.Space | None = None
) -> Policy:
    """Load the policy of a sac, ddpg, diayn, bc_dagger or girm run.

    `path` is the run directory or its policy.pt. `skill` picks a diayn skill other than the best.
    `observation_space` is needed for raw Discrete, MultiDiscrete, Dict and Tuple observations,
    except those of gymnasium's toy text envs. Flattened observations never need it.
    """
    stored = read_policy_file(path)
    with wrap_load_errors(path, "a policy"):
        if observation_space is None:
            observation_space = get_toy_text_space(stored)
        return Policy(stored, skill, observation_space, source=path)
