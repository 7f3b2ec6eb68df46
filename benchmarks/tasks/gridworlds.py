"""MiniGrid's tasks (https://minigrid.farama.org). They need the `pixels` extra's minigrid."""

from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

CATEGORY_COUNTS = (len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX))


class OneHotView(gym.ObservationWrapper):
    """The agent's partial view alone, with each cell's object, colour and state one-hot.

    The direction and the mission text are dropped. A positive reward is reported as a success.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        view_size = env.get_wrapper_attr("agent_view_size")
        shape = (view_size, view_size, sum(CATEGORY_COUNTS))
        self.observation_space = gym.spaces.Box(0, 1, shape, np.uint8)
        self.category_offsets = np.cumsum([0, *CATEGORY_COUNTS[:-1]])

    def observation(self, observation: dict[str, Any]) -> np.ndarray:
        one_hot = np.zeros(self.observation_space.shape or (), np.uint8)
        np.put_along_axis(one_hot, observation["image"] + self.category_offsets, 1, axis=-1)
        return one_hot

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, float(reward), terminated, truncated, info | {"is_success": float(reward) > 0}


def make_minigrid(game: str = "DoorKey-8x8", **options: Any) -> OneHotView:
    """`game` is a MiniGrid id, such as MiniGrid-DoorKey-8x8-v0, or its middle, DoorKey-8x8."""
    env_id = game if game.startswith("MiniGrid-") else f"MiniGrid-{game}-v0"
    return OneHotView(gym.make(env_id, **options))
