"""The 2-D navigation task of the DIAYN paper (https://arxiv.org/abs/1802.06070, Appendix C)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Point(gym.Env[Any, Any]):
    """A point that starts at the centre of the unit box, and moves by up to 0.1 on each axis.

    The reward is -|position - goal|^2.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 12}  # noqa: RUF012

    def __init__(self, goal: tuple[float, float] = (0.9, 0.9), render_mode: str | None = None):
        self.goal = np.reshape(goal, 2).astype(float)
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 1, (2,), np.float64)
        self.action_space = spaces.Box(-0.1, 0.1, (2,))

    def get_info(self) -> dict[str, Any]:
        return {"x_position": self.position[0], "y_position": self.position[1]}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = np.full(2, 0.5)
        return self.position, self.get_info()

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = (self.position + action.clip(-0.1, 0.1)).clip(0, 1)
        reward = -float(np.sum((self.position - self.goal) ** 2))
        return self.position, reward, False, False, self.get_info()

    def render(self) -> Any:
        image = np.full((128, 128, 3), 255, np.uint8)
        column, height = (self.position * 120).astype(int)
        image[120 - height : 128 - height, column : column + 8] = 200, 30, 30
        return image
