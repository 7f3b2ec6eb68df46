"""DDPG's format 1 held one-step transitions, and had none of the settings below."""

import torch

from . import Checkpoint, migrate_replay_buffer

FORMAT_1_SETTINGS = {"n_step": 1, "layer_norm": False, "expectile": 0.5, "action_penalty": 0.0}


def migrate_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_1_SETTINGS | checkpoint["settings"]
    migrate_replay_buffer(checkpoint, "reward")
    if buffer := checkpoint["buffer"]:
        buffer["step_count"] = torch.ones(len(buffer["obs"]))
