"""MAPO's format 1 had its own Adam and a tuple for the memory, and split problems by seed."""

import torch

from . import Checkpoint

FORMAT_1_SETTINGS = {
    "min_weight": 0.0,
    "reward_mode": "raw",
    "warm_start": True,
    "exploring_rollouts": True,
    "disjoint_splits": False,
}


def migrate_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_1_SETTINGS | checkpoint["settings"]
    names = ("fingerprint", "programs", "exhausted")
    checkpoint["buffer"] = dict(zip(names, checkpoint["buffer"], strict=True))
    migrate_optimizer(checkpoint)


def migrate_optimizer(checkpoint: Checkpoint) -> None:
    """Move Adam's moments out of the agent's state, into the state dict of torch.optim.Adam."""
    agent = checkpoint["agent"]
    parameter_count = sum(key.startswith("actor.") for key in agent)
    state = {
        index: {
            "step": torch.tensor(float(checkpoint["step"])),
            "exp_avg": agent[f"actor_optimizer.exp_avg.{index}"],
            "exp_avg_sq": agent[f"actor_optimizer.exp_avg_sq.{index}"],
        }
        for index in range(parameter_count)
    }
    group = {
        "params": list(state),
        "lr": checkpoint["settings"]["learning_rate"],
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0,
        "fused": True,
    }
    checkpoint["agent_attributes"]["actor_optimizer"] = {"state": state, "param_groups": [group]}
    checkpoint["agent"] = {k: x for k, x in agent.items() if not k.startswith("actor_optimizer.")}
