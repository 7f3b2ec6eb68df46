"""Games with image observations. They need the `pixels` extra: minatar, or ale-py and OpenCV."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation


class MinAtar(gym.Env[Any, Any]):
    """A 10x10 game of Young and Tian (https://arxiv.org/abs/1903.03176), one channel per object."""

    def __init__(self, game: str = "breakout") -> None:
        import minatar

        self.game = minatar.Environment(game)
        self.actions = self.game.minimal_action_set()
        self.observation_space = gym.spaces.Box(0, 1, self.game.state_shape(), np.uint8)
        self.action_space = gym.spaces.Discrete(len(self.actions))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.seed(int(self.np_random.integers(2**32)))
        self.game.reset()
        self.game.last_action = 0  # or a sticky action would carry over from the last episode
        return self.game.state().astype(np.uint8), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated = self.game.act(self.actions[action])
        return self.game.state().astype(np.uint8), reward, bool(terminated), False, {}


def make_atari(game: str = "Pong", **options: Any) -> gym.Env[Any, Any]:
    """An ale-py game as four stacked 84x84 grey frames, with a frame skip of 4."""
    env = gym.make(f"ale_py:ALE/{game}-v5", frameskip=1, **options)
    return FrameStackObservation(AtariPreprocessing(env), 4)
