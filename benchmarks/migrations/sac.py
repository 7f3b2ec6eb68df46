"""SAC's format 1 held both critics in stacked weights, and one-step transitions.

Formats 1 and 2 always took the critics' minimum, and had an actor as wide as the critics.
"""

import re

import torch

from . import Checkpoint, migrate_replay_buffer

FORMAT_1_SETTINGS = {
    "preset": "default",
    "n_step": 1,
    "initial_alpha": 1.0,
    "layer_norm": False,
    "init_policy": None,
}
FORMAT_2_SETTINGS = {
    "actor_q": "min",
    "target_q": "min",
    "anneal_steps": 0,
    "weight_decay": 0.0,
    "actor_width": 0,
}


def migrate_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_1_SETTINGS | checkpoint["settings"]
    checkpoint["agent"] = unstack_critics(checkpoint["agent"])
    migrate_replay_buffer(checkpoint, "reward")
    if buffer := checkpoint["buffer"]:
        buffer["step_count"] = torch.ones(len(buffer["obs"]))


def migrate_format_2(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_2_SETTINGS | checkpoint["settings"]
    checkpoint["agent"]["has_terminated"] = torch.tensor(False)


def unstack_critics(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Weights of shape (2, in, out) and biases of shape (2, 1, out) become nn.Linear's."""
    parameter_count = sum(key.startswith("critic.") for key in state)
    migrated = {}
    for key, tensor in state.items():
        if match := re.fullmatch(r"(critic|critic_target)\.(\d+\.\w+)", key):
            is_bias = key.endswith("bias")
            keys = [f"{match[1]}.{member}.{match[2]}" for member in range(2)]
        elif match := re.fullmatch(r"(critic_optimizer\.\w+)\.(\d+)", key):
            index = int(match[2])
            is_bias = index % 2 == 1
            keys = [f"{match[1]}.{member * parameter_count + index}" for member in range(2)]
        else:
            migrated[key] = tensor
            continue
        migrated |= dict(zip(keys, tensor.squeeze(1) if is_bias else tensor.mT, strict=True))
    return migrated
