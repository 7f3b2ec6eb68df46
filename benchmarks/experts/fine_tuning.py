"""Starts a SAC actor from a stored policy, for `sac.py --init-policy`."""

from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl.datasets.errors import wrap_load_errors

from .policy import load_policy


class ObservationStatistics(NamedTuple):
    mean: Tensor
    std: Tensor


def get_linear_layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.children() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def init_actor_from_policy(
    path: str | Path, actor: nn.Module, env: gym.Env, obs_clip: float
) -> ObservationStatistics:
    """Make `actor` act as the policy at `path` does, on inputs normalised by the result.

    Hidden units beyond the policy's keep their input weights, and start without effect.
    """
    policy = load_policy(path)
    sources = get_linear_layers(policy.layers)
    targets = get_linear_layers(actor)
    with wrap_load_errors(path, "--init-policy"):
        if policy.algorithm not in ("sac", "diayn") or policy.output != "tanh":
            raise ValueError(
                f"expected a continuous sac or diayn policy, found one from {policy.algorithm}"
            )
        policy.check_spaces(env.observation_space, env.action_space)
        if policy.obs_clip != obs_clip:
            raise ValueError("it was trained with another --normalize-obs; pass the same value")
        source_sizes = [layer.out_features for layer in sources[:-1]]
        target_sizes = [layer.out_features for layer in targets[:-1]]
        if len(source_sizes) != len(target_sizes) or any(
            source > target for source, target in zip(source_sizes, target_sizes, strict=True)
        ):
            raise ValueError(f"--hidden-sizes must be {source_sizes} or wider, not {target_sizes}")
        source_types = [type(layer).__name__ for layer in policy.layers]
        target_types = [type(layer).__name__ for layer in actor.children()]
        if source_types != target_types or not set(source_types) <= {"Linear", "ReLU"}:
            raise ValueError(
                f"expected the same Linear and ReLU layers in it and in the actor, "
                f"found {source_types} and {target_types}"
            )

    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        weight: Tensor = source.weight
        bias: Tensor = source.bias
        if index == 0:  # the skill is a constant input, so it becomes part of the bias
            weight, skill_weight = weight.tensor_split([policy.obs_dim], dim=1)
            bias = bias + skill_weight @ policy.context
        padding = target.in_features - weight.shape[1]
        target.weight[: source.out_features] = F.pad(weight, (0, padding))
        target.bias[: source.out_features] = bias
    return ObservationStatistics(policy.obs_mean, policy.obs_std)
