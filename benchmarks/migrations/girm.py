"""GIRM's format 1 held the rollout's columns in a list, and discrete actions with shape (1,).

Up to format 3, every step earned the whole bonus, and imitation froze the observation statistics.
"""

import torch

from . import Checkpoint

FORMAT_1_SETTINGS = {"kl_coef": 0.0, "train_vae": True}
FORMAT_3_SETTINGS = {"first_visit": False, "center_bonus": False, "input_noise": 0.0}


def migrate_format_1(checkpoint: Checkpoint) -> None:
    checkpoint["settings"] = FORMAT_1_SETTINGS | checkpoint["settings"]
    checkpoint["girm_attributes"] = {}
    agent = checkpoint["agent"]
    expert_return, episode_count = agent.pop("demo_score").tolist()
    checkpoint["agent_attributes"]["expert_return"] = expert_return if episode_count else None

    (obs, action, next_obs, reward, terminated, truncated), demos = checkpoint["buffer"]
    is_discrete = action.shape[-1] != len(agent["log_std"])

    def convert_actions(actions: torch.Tensor) -> torch.Tensor:
        return actions.squeeze(-1).long() if is_discrete else actions

    checkpoint["buffer"] = {
        "obs": obs,
        "action": convert_actions(action),
        "reward": reward,
        "next_obs": next_obs,
        "terminated": terminated,
        "done": torch.maximum(terminated, truncated),
        "step_count": len(obs),
    }
    if demos:
        demo_obs, demo_action = demos
        checkpoint["buffer"]["demos"] = {"obs": demo_obs, "action": convert_actions(demo_action)}
    checkpoint["envs"] = [
        (seed, convert_actions(actions), last_obs) for seed, actions, last_obs in checkpoint["envs"]
    ]


def migrate_format_3(checkpoint: Checkpoint) -> None:
    settings = checkpoint["settings"]
    settings |= FORMAT_3_SETTINGS
    settings["freeze_obs_statistics"] = bool(settings["demos"] or settings["expert"])
