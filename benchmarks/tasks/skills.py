"""Any task, controlled through DIAYN's frozen skills, so that PPO can be their meta-controller."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from onefile_rl import load_policy
from onefile_rl.datasets import InputError


class Skills(gym.Env[Any, Any]):
    """Action z runs skill z of `policy`, a run directory or policy.pt, for `steps` of `env_id`.

    The reward is the sum over those steps. Further keyword arguments go to `env_id`, whose
    observations and actions must be those that the skills were trained on.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, policy: str, env_id: str, steps: int = 25, **env_kwargs: Any) -> None:
        if not (isinstance(steps, int) and steps > 0):
            raise InputError(f"steps must be an integer above 0, not {steps!r}")
        skill_count = load_policy(policy, skill=0).skill_count
        self.policies = [load_policy(policy, skill=skill) for skill in range(skill_count)]
        self.steps = steps
        self.task = gym.make(env_id, **env_kwargs)
        self.policies[0].check_spaces(self.task.observation_space, self.task.action_space)
        self.observation_space = self.task.observation_space
        self.action_space = spaces.Discrete(skill_count)
        self.render_mode = self.task.render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.obs, info = self.task.reset(seed=seed, options=options)
        return self.obs, info

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total_reward = 0.0
        for _ in range(self.steps):
            flat_obs: Any = spaces.flatten(self.observation_space, self.obs)
            task_action = self.policies[action].act(flat_obs)
            self.obs, reward, terminated, truncated, info = self.task.step(task_action)
            total_reward += float(reward)
            if terminated or truncated:
                break
        return self.obs, total_reward, terminated, truncated, info

    def render(self) -> Any:
        return self.task.render()

    def close(self) -> None:
        self.task.close()
