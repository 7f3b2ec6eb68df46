"""Tiny environments with known answers. Subprocesses reach them as `envs:Name-v0`."""

import os
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CREATED = []  # every Counter of this process, oldest first

ACTION_SPACES = {
    "unit": spaces.Box(-1, 1, (2,)),
    "wide": spaces.Box(-100, 100, (2,)),
    "asymmetric": spaces.Box(np.float32([2, -10]), np.float32([4, 0])),
    "pinned": spaces.Box(np.float32([0, -1]), np.float32([0, 1])),
    "matrix": spaces.Box(0, 1, (2, 3), np.float64),
    "scalar": spaces.Box(0, 1, ()),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "integer": spaces.Box(0, 5, (1,), np.int64),
    "discrete": spaces.Discrete(3),
    "dict": spaces.Dict(a=spaces.Box(-1, 1, (1,))),
}
OBSERVATIONS = {  # a space, and the observation for a count
    "box": (spaces.Box(-np.inf, np.inf, (1,)), lambda n: np.float32([n])),
    "discrete": (spaces.Discrete(4), lambda n: n),
    "dict": (
        spaces.Dict(position=spaces.Box(0, 9, (2,)), mode=spaces.Discrete(3)),
        lambda n: {"position": np.float32([n, 9]), "mode": n % 3},
    ),
    "tuple": (
        spaces.Tuple([spaces.Discrete(4), spaces.Dict(on=spaces.MultiBinary(1))]),
        lambda n: (n, {"on": np.int8([1])}),
    ),
    "image": (spaces.Box(0, 255, (2, 2, 1), np.uint8), lambda n: np.full((2, 2, 1), n, np.uint8)),
    "text": (spaces.Dict(words=spaces.Text(4)), lambda n: {"words": "a"}),
    "sequence": (spaces.Sequence(spaces.Discrete(2)), lambda n: (0,)),
}


class Counter(gym.Env):
    """Resets to 0, adds 1 and pays `reward` at each step, and ends at `length`.

    `at_step` is [n, event]: at this copy's nth step, return a NaN, raise, or send a signal.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        length=3,
        end="terminated",
        actions="unit",
        observations="box",
        reward=1.0,
        reuse_array=False,
        at_step=(0, None),
        render_mode=None,
        **extra,
    ):
        self.action_space = ACTION_SPACES[actions]
        self.observation_space, self.observe = OBSERVATIONS[observations]
        self.lengths, self.end, self.reward = np.atleast_1d(length), end, reward
        self.array = np.zeros(1, np.float32) if reuse_array else None
        self.at_step, self.render_mode, self.extra = at_step, render_mode, extra
        self.received, self.seeds, self.closed = [], [], False
        CREATED.append(self)

    def get_observation(self):
        if self.array is None:
            return self.observe(self.count)
        self.array[0] = self.count
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.seeds == [0]:  # a script's trial step at start-up does not count
            self.seeds.clear()
            self.received.clear()
        self.count = 0
        self.length = self.lengths[len(self.seeds) % len(self.lengths)]
        self.seeds.append(seed)
        return self.get_observation(), {}

    def step(self, action):
        self.received.append(action)
        self.count += 1
        obs, reward, over = self.get_observation(), self.reward, bool(self.count == self.length)
        event = self.at_step[1] if len(self.received) == self.at_step[0] else None
        if event == "nan_obs":
            obs = obs * np.nan
        elif event in ("nan_reward", "huge_reward"):
            reward = np.nan if event == "nan_reward" else 1e30
        elif event == "bug":
            raise KeyError("reward")
        elif event:
            os.kill(os.getpid(), event)
        terminated, truncated = over and self.end != "truncated", over and self.end != "terminated"
        return obs, reward, terminated, truncated, {"x_position": self.count / 2}

    def render(self):
        return np.full((32, 32, 3), 60 * self.count % 256, np.uint8)

    def close(self):
        self.closed = True


class NoRender(Counter):
    """Takes no render mode."""

    def __init__(self):
        super().__init__()


class Match(gym.Env):
    """One step. The observation is offset + k / 10 for k in -2..2, and the best action is k / 4.

    The optimal return is 0. A policy that cannot see the observation averages -0.125 at best.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, offset=0.0):
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.k = self.np_random.integers(-2, 3)
        return np.array([self.offset + self.k / 10]), {}

    def step(self, action):
        return np.array([self.offset]), -(float(action[0] - self.k / 4) ** 2), True, False, {}


class Line(gym.Env):
    """A point that moves by up to 0.1 a step for 10 steps, and is paid its position at the last.

    The optimal return is 1. With `seeded` off, its start ignores the seed.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, offset=0.0, reward_scale=1.0, seeded=True):
        self.offset, self.reward_scale, self.seeded = offset, reward_scale, seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random if self.seeded else np.random.default_rng()
        self.x, self.time = rng.uniform(-0.01, 0.01), 0
        return np.array([self.x, 0]) + self.offset, {}

    def step(self, action):
        self.x, self.time = self.x + 0.1 * float(action[0]), self.time + 1
        over = self.time == 10
        obs = np.array([self.x, self.time / 10]) + self.offset
        return obs, self.reward_scale * self.x * over, over, False, {}


class Ridge(gym.Env):
    """Pays 1 a step for up to 100 steps on a ridge, where any error grows by half each step.

    Its expert never leaves 0, so its demonstrations do not show the way back.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = np.zeros(1), 0
        return self.x, {}

    def step(self, action):
        self.x, self.time = 1.5 * self.x + action + 0.23, self.time + 1
        return self.x, 1.0, abs(self.x[0]) > 0.3, self.time == 100, {}


class Lock(gym.Env):
    """Shows one of three codes, and pays 1 for typing it: `length` digits, counting up modulo 3.

    The optimal return is 1, and a random policy's 3 ** -length.
    """

    metadata = Counter.metadata
    action_space = spaces.Discrete(3)

    def __init__(self, length=2, render_mode=None):
        self.observation_space = spaces.MultiDiscrete([3, length + 1, 2])
        self.length, self.render_mode = length, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.code, self.time, self.right = self.np_random.integers(3), 0, True
        return np.array([self.code, 0, 1]), {}

    def step(self, action):
        self.right &= action == (self.code + self.time) % 3
        self.time += 1
        over = self.time == self.length
        obs = np.array([self.code, self.time, self.right])
        return obs, float(over and self.right), over, False, {}

    def render(self):
        return np.full((32, 32, 3), 60 * self.time % 256, np.uint8)


class Dot(gym.Env):
    """One step. An image has a dot in its upper or lower half, and naming the half pays 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(10, 10, 2)):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, self.image = self.np_random.integers(2), self.observation_space.low.copy()
        rows = self.image.swapaxes(0, 1) if len(self.image) < 8 else self.image
        rows[1 + self.half * len(rows) // 2] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.half), True, False, {}


class Exclusive(Line):
    """Like a simulator on a fixed port: a second open instance raises."""

    instances: ClassVar[list] = []

    def __init__(self):
        if self.instances:
            raise ConnectionError("the port is in use")
        self.instances.append(self)
        super().__init__()

    def close(self):
        self.instances.clear()


class SharedRobot(gym.Env):
    """Every instance drives the same position, which grows by 1 at each step."""

    observation_space = spaces.Box(-999, 999, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    position = 0

    def reset(self, *, seed=None, options=None):
        SharedRobot.position = 0
        return np.float32([0]), {}

    def step(self, action):
        SharedRobot.position += 1
        return np.float32([self.position]), 0.0, False, self.position == 20, {}


class Rendezvous(Line):
    """Its third step waits until `count` processes have reached theirs."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def step(self, action):
        if self.time == 2:
            os.makedirs(f"arrived/{os.getpid()}", exist_ok=True)
            deadline = time.monotonic() + 60
            while len(os.listdir("arrived")) < self.count:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        return super().step(action)


class Goal(Counter):
    """Succeeds in the episodes that last 3 steps."""

    def step(self, action):
        *transition, _ = super().step(action)
        return *transition, {"is_success": np.float32(self.length == 3)}


def make_scaled_counter():
    """The agent gets a tenth of the reward that RecordEpisodeStatistics sees."""
    env = gym.wrappers.RecordEpisodeStatistics(Counter())
    return gym.wrappers.TransformReward(env, lambda reward: reward / 10)


def ridge_expert(obs):
    return -1.5 * obs - 0.23


def constant_expert(obs):
    """An expert for whichever env was made last: always the action nearest to 0.5."""
    space = CREATED[-1].action_space if CREATED else spaces.Box(-1, 1, (1,))
    return space.start if isinstance(space, spaces.Discrete) else np.full(space.shape, 0.5)


def wrong_shape_expert(obs):
    return np.full(3, 0.5)


def match_expert(obs):
    return 2.5 * (obs - obs.round())


def cartpole_expert(obs):
    return int(obs @ [0.1, 0.3, 3, 1] > 0)


for env_class in (
    Counter,
    NoRender,
    Match,
    Line,
    Ridge,
    Lock,
    Dot,
    Exclusive,
    SharedRobot,
    Rendezvous,
    Goal,
):
    gym.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)

gym.register("ScaledCounter-v0", make_scaled_counter, disable_env_checker=True)
