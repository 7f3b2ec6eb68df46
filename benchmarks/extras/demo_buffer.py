"""girm.py's --demos and --expert: obtains the demonstrations, and samples batches of them."""

from collections.abc import Iterable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from onefile_rl.datasets import InputError, load_demonstrations
from onefile_rl.experts import load_expert, record_demonstrations


class DemoBatch(NamedTuple):
    obs: Tensor
    action: Tensor


class DemoBuffer:
    """Every demonstrated step, for cloning, and those with a known next observation, for the VAE.

    A new buffer is empty until `load_state_dict`.
    """

    def __init__(self) -> None:
        self.steps = DemoBatch(torch.empty(0), torch.empty(0))
        self.transitions: dict[str, Tensor] = {}  # under the keys of GIRM's rollouts
        self.mean_return: float | None = None

    def sample_steps(self, batch_size: int, device: torch.device) -> DemoBatch:
        indices = torch.randint(len(self.steps.obs), (batch_size,))
        obs = self.steps.obs.index_select(0, indices).to(device, torch.float32)
        return DemoBatch(obs, self.steps.action.index_select(0, indices).to(device))

    def sample_rollouts(self, size: int) -> dict[str, np.ndarray]:
        """Transitions as GIRM takes them, (size, 1, ...)."""
        indices = torch.randint(len(self.transitions["actions"]), (size, 1))
        return {name: column[indices].numpy() for name, column in self.transitions.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return self.steps._asdict() | self.transitions

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.steps = DemoBatch(state["obs"], state["action"])
        self.transitions = {name: x for name, x in state.items() if name not in DemoBatch._fields}


def load_demo_buffer(
    env: gym.Env, demos: str | None, expert: str | None, episode_count: int, seeds: Iterable[int]
) -> DemoBuffer:
    """Read `episode_count` episodes of `demos`, or record one episode of `expert` per seed."""
    if demos:
        demonstrations = load_demonstrations(demos, env, episode_count)
    else:
        demonstrations = record_demonstrations(load_expert(str(expert), env), env, list(seeds))
    transitions = demonstrations.get_transitions()
    if len(transitions.obs) == 0:
        raise InputError(f"{demos or expert} has no step with a known next observation")
    arrays = {
        "obs": demonstrations.obs,
        "action": demonstrations.action,
        "observations": transitions.obs,
        "actions": transitions.action,
        "next_observations": transitions.next_obs,
    }
    buffer = DemoBuffer()
    buffer.load_state_dict({name: torch.as_tensor(array) for name, array in arrays.items()})
    if demonstrations.returns:
        buffer.mean_return = float(np.mean(demonstrations.returns))
    return buffer
