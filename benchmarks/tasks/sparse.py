"""Tasks whose reward a random policy almost never finds."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv

type Step = tuple[Any, float, bool, bool, dict[str, Any]]


class DeepSea(gym.Env[Any, Any]):
    """Osband et al.'s task (https://arxiv.org/abs/1908.03568): a grid descended one row per step.

    Each move right costs 0.01 / size, and only moving right every time earns the reward of 1, so
    the best return is 0.99. Which of the two actions moves right differs from cell to cell.
    """

    def __init__(self, size: int = 14) -> None:
        self.size = size
        self.right_action = np.random.default_rng(0).integers(2, size=(size, size))
        self.observation_space = spaces.Discrete((size + 1) * (size + 2) // 2)  # a triangle
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return 0, {}

    def step(self, action: int) -> Step:
        moves_right = bool(action == self.right_action[self.row, self.column])
        self.row += 1
        self.column = self.column + 1 if moves_right else max(self.column - 1, 0)
        reward = (self.column == self.size) - 0.01 * moves_right / self.size
        cell = self.row * (self.row + 1) // 2 + self.column
        return cell, reward, self.row == self.size, False, {}


class SwingUp(PendulumEnv):
    """Pendulum-v1 from hanging, with low torque and a reward of 1 within 18 degrees of upright."""

    def __init__(self, max_torque: float = 0.25, **options: Any) -> None:
        super().__init__(**options)
        self.max_torque = max_torque
        self.action_space = spaces.Box(-max_torque, max_torque, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed, options={"x_init": 0.1, "y_init": 0.1})
        self.state[0] += np.pi
        return self._get_obs(), {}

    def step(self, action: np.ndarray) -> Step:
        obs, *_ = super().step(action)
        return obs, float(obs[0] > 0.95), False, False, {}


class GoalReward(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces the reward by 1 for each step that ends within 1 of x = `goal` or -`goal`."""

    def __init__(self, env: gym.Env[Any, Any], goal: float) -> None:
        super().__init__(env)
        self.goal = goal

    def step(self, action: np.ndarray) -> Step:
        obs, _, terminated, truncated, info = self.env.step(action)
        is_at_goal = abs(abs(info["x_position"]) - self.goal) < 1
        return obs, float(is_at_goal), terminated, truncated, info


def make_cheetah_goal(goal: float = 10.0, **options: Any) -> GoalReward:
    """HalfCheetah-v5 under GoalReward, with the x position as its first observation."""
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

    env = HalfCheetahEnv(exclude_current_positions_from_observation=False, **options)
    return GoalReward(env, goal)


class PlanarGoal(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces the reward by 1 for arriving within 1 of the point `goal`, which ends an episode."""

    def __init__(self, env: gym.Env[Any, Any], goal: tuple[float, float]) -> None:
        super().__init__(env)
        self.goal = goal

    def step(self, action: np.ndarray) -> Step:
        obs, _, terminated, truncated, info = self.env.step(action)
        is_at_goal = math.dist((info["x_position"], info["y_position"]), self.goal) < 1
        info["is_success"] = is_at_goal
        return obs, float(is_at_goal), terminated or is_at_goal, truncated, info


def make_ant_goal(goal: tuple[float, float] = (6.0, 8.0), **options: Any) -> PlanarGoal:
    """Ant-v5 under PlanarGoal, with the observations of diayn.py's --preset locomotion."""
    from gymnasium.envs.mujoco.ant_v5 import AntEnv

    env = AntEnv(
        exclude_current_positions_from_observation=False,
        include_cfrc_ext_in_observation=False,
        **options,
    )
    return PlanarGoal(env, goal)
