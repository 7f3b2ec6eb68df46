"""DIAYN's format 1 held Q and V in stacked weights, and had only the discriminator's objective.

Formats 1 to 4 held one-step transitions, and always showed the networks a one-hot skill.
"""

import re

import torch

from . import Checkpoint, migrate_replay_buffer
from .sac import unstack_critics

FORMAT_1_SETTINGS = {
    "preset": "default",
    "objective": "diayn",
    "discriminator_dims": (),
    "position_dims": (),
    "layer_norm": False,
    "freeze_obs_statistics": False,
}
FORMAT_4_SETTINGS = {
    "n_step": 1,
    "anneal_steps": 0,
    "embedding": "network",
    "lateral_penalty": 0.0,
    "one_hot_skills": True,
}


def migrate_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_1_SETTINGS | checkpoint["settings"]
    state = unstack_value_network(unstack_critics(checkpoint["agent"]))
    state["skill_frequencies"] = state.pop("buffer_shares")
    checkpoint["agent"] = state
    migrate_replay_buffer(checkpoint, "skill")


def migrate_format_4(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_4_SETTINGS | checkpoint["settings"]
    if buffer := checkpoint["buffer"]:
        buffer["step_count"] = torch.ones(len(buffer["obs"]))


def unstack_value_network(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Weights of shape (1, in, out) and biases of shape (1, 1, out) become nn.Linear's."""
    migrated = dict(state)
    for key, tensor in state.items():
        if key.startswith("value") and tensor.ndim == 3:
            # The optimiser lists weights and biases alternately.
            is_bias = re.search(r"(bias|[13579])$", key)
            migrated[key] = tensor.flatten() if is_bias else tensor[0].T
    return migrated
