"""bc_dagger's format 1 held its optimiser, statistics and reported figures as buffers."""

import math

from . import Checkpoint
from .mapo import migrate_optimizer

FORMAT_1_SETTINGS = {"preset": "default", "activation": "tanh"}


def migrate_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_1_SETTINGS | checkpoint["settings"]
    checkpoint["settings"]["compile"] = False  # it compiled the whole update, and not the actor
    agent = checkpoint["agent"]
    expert_return, expert_return_std, expert_episode_count = agent["expert_score"].tolist()
    checkpoint["agent_attributes"] = {
        "normalizer": {name: agent[f"normalizer.{name}"].double() for name in ("mean", "std")},
        "label_count": int(agent["labels"]),
        "expert_return": expert_return if expert_episode_count else None,
        "expert_return_std": expert_return_std if expert_episode_count else None,
    }
    checkpoint["agent"] = {key: value for key, value in agent.items() if key.startswith("actor")}
    migrate_optimizer(checkpoint)

    obs, action = checkpoint["buffer"]
    *_, output_bias = (value for key, value in agent.items() if key.startswith("actor."))
    if len(output_bias) != action.shape[1]:  # one logit per discrete action, and float indices
        action = action.squeeze(1).long()
    round_count = math.ceil(checkpoint["step"] / checkpoint["settings"]["gradient_steps"])
    if checkpoint["settings"]["demos"]:
        round_count = max(round_count, 1)
    checkpoint["buffer"] = {"obs": obs, "action": action, "round_count": round_count}
    checkpoint["envs"] = []
