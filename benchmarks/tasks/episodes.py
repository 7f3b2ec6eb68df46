"""Adapts a deterministic gymnasium env with Discrete actions to mapo.py's task protocol.

A problem is a reset seed, and a program is an episode's actions.
"""

import hashlib
import math
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from onefile_rl.datasets import InputError

STEP_LIMIT = 500  # for an env without a time limit
RANDOM_EPISODE_COUNT = 30
# Seeds, or distinct initial observations, are assigned to the splits in these proportions.
SPLIT_CYCLE = ("train", "train", "train", "train", "dev", "test")
SEEDS_PER_SHARE = 100

type Actions = tuple[int, ...]


class Recording(NamedTuple):
    episode_seed: int
    actions: list[int]


class EpisodeTask:
    """An episode's reward is its return minus `return_offset`, a random policy's median return.

    A state can be continued more than once, but an env cannot be copied. So up to
    `max_instances` envs wait at recent states, and any other state is reached again by replay.
    """

    num_variables = 0
    updates = 150
    memory_size = 2  # episodes are long, and most of them succeed once the policy has learned
    reward_mode = "best"

    def __init__(
        self,
        env: gym.Env,
        make_env: Callable[..., gym.Env],
        max_instances: int,
        disjoint_splits: bool = True,
    ) -> None:
        self.name = env.spec.id if env.spec else type(env).__name__
        self.make_env = make_env
        self.instances = [env]
        self.idle_envs = [env]
        self.cached_envs: dict[tuple[int, Actions], gym.Env] = {}
        self.max_instances = max_instances
        self.max_rollouts = 1 if max_instances == 1 else sys.maxsize
        self.step_limit = (env.spec and env.spec.max_episode_steps) or STEP_LIMIT
        try:
            if not isinstance(env.action_space, gym.spaces.Discrete):
                raise InputError(f"the action space is {env.action_space}, and mapo needs Discrete")
            if not env.observation_space.is_np_flattenable:
                raise InputError(f"cannot flatten the observation space {env.observation_space}")
            self.num_tokens = int(env.action_space.n)
            self.first_action = int(env.action_space.start)
            episodes = [self.run_random_episode(seed) for seed in range(RANDOM_EPISODE_COUNT)]
            self.check_determinism(episodes)
            if max_instances > 1:
                self.check_second_instance(episodes[0])
            self.return_offset = float(np.median([x[-1].episode_return for x in episodes]))
            self.seeds, self.held_out = self.split_seeds(disjoint_splits)
        except BaseException:
            self.close()
            raise

    def problems(self, split: str) -> list[Episode]:
        return [Episode(self, seed) for seed in self.seeds[split]]

    def close(self) -> None:
        while self.instances:
            self.instances.pop().close()

    def record_video(self, problem: Episode, tokens: Actions, path: Path) -> None:
        from onefile_rl.extras.video import record_episode

        actions = [self.first_action + token for token in tokens]
        record_episode(self.make_env, Recording(problem.seed, actions), path)

    def acquire_env(self) -> gym.Env:
        """An idle env, a new one, or if there are `max_instances` the least recently used."""
        if self.idle_envs:
            return self.idle_envs.pop()
        if len(self.instances) >= self.max_instances and self.cached_envs:
            return self.cached_envs.pop(next(iter(self.cached_envs)))
        self.instances.append(self.make_env())
        return self.instances[-1]

    def release_env(self, env: gym.Env, state: EpisodeState) -> None:
        key = (state.seed, state.actions)
        if state.valid and key not in self.cached_envs:
            self.cached_envs[key] = env
        else:
            self.idle_envs.append(env)

    def reset_episode(self, seed: int) -> EpisodeState:
        env = self.acquire_env()
        obs, info = env.reset(seed=seed)
        state = EpisodeState(self, seed, (), flatten_obs(env, obs), self.get_tokens(info), 0.0)
        self.release_env(env, state)
        return state

    def step_episode(self, state: EpisodeState, token: int) -> EpisodeState:
        env = self.cached_envs.pop((state.seed, state.actions), None)
        if env is None:
            env = self.acquire_env()
            env.reset(seed=state.seed)
            for previous_token in state.actions:
                env.step(self.first_action + previous_token)
        obs, reward, terminated, truncated, info = env.step(self.first_action + token)
        episode_return = state.episode_return + float(np.asarray(reward).item())
        if not math.isfinite(episode_return):
            raise InputError(f"expected a finite reward from the env, but got {reward}")
        actions = (*state.actions, token)
        is_done = terminated or truncated or len(actions) >= self.step_limit
        valid = [] if is_done else self.get_tokens(info)
        state = EpisodeState(
            self, state.seed, actions, flatten_obs(env, obs), valid, episode_return
        )
        self.release_env(env, state)
        return state

    def get_tokens(self, info: dict[str, Any]) -> list[int]:
        if "action_mask" in info:
            return np.flatnonzero(info["action_mask"]).tolist()
        return list(range(self.num_tokens))

    def run_random_episode(self, seed: int) -> list[EpisodeState]:
        rng = random.Random(seed)
        states = [self.reset_episode(seed)]
        while states[-1].valid:
            states.append(states[-1].then(rng.choice(states[-1].valid)))
        return states

    def check_determinism(self, episodes: list[list[EpisodeState]]) -> None:
        """Replay each episode, with another random generator after the reset."""
        for states in episodes:
            seed = states[0].seed
            state = self.reset_episode(seed)
            self.cached_envs[seed, ()].unwrapped.np_random = np.random.default_rng([seed, 1])
            for index, expected in enumerate(states):
                state = state.then(expected.actions[-1]) if index else state
                if not are_equal(state, expected):
                    raise InputError(
                        f"{self.name} is not deterministic: replaying seed {seed} gave a different "
                        f"observation or reward at step {index}. MAPO reuses stored rewards; "
                        "disable the randomness with --env-kwargs"
                    )

    def check_second_instance(self, states: list[EpisodeState]) -> None:
        """Replay an episode while resetting another instance, which must not affect it."""
        try:
            other_env = self.make_env()
        except Exception as error:
            raise InputError(f"a second env raised {error!r}; pass --eval-episodes 0") from error
        self.instances.append(other_env)
        state = self.reset_episode(states[0].seed)
        for expected in states[1:]:
            other_env.reset(seed=state.seed + 1)
            state = state.then(expected.actions[-1])
            if not are_equal(state, expected):
                raise InputError(f"instances of {self.name} share state; pass --eval-episodes 0")
        self.idle_envs.append(other_env)

    def split_seeds(self, disjoint: bool) -> tuple[dict[str, list[int]], bool]:
        """The seeds of each split, and whether no two splits share an initial observation."""
        env = self.acquire_env()
        seeds = range(len(SPLIT_CYCLE) * SEEDS_PER_SHARE)
        keys = [hash_obs(flatten_obs(env, env.reset(seed=seed)[0])) for seed in seeds]
        self.idle_envs.append(env)
        ranks = {key: rank for rank, key in enumerate(dict.fromkeys(keys))}
        if disjoint and len(ranks) >= len(SPLIT_CYCLE):
            splits = [SPLIT_CYCLE[ranks[key] % len(SPLIT_CYCLE)] for key in keys]
        else:
            splits = [SPLIT_CYCLE[seed // SEEDS_PER_SHARE] for seed in seeds]
        is_held_out = len(set(zip(keys, splits, strict=True))) == len(ranks)
        return {x: [seed for seed in seeds if splits[seed] == x] for x in SPLIT_CYCLE}, is_held_out


class EpisodeState(NamedTuple):
    task: EpisodeTask
    seed: int
    actions: Actions
    seen: np.ndarray
    valid: list[int]
    episode_return: float
    binds: int = -1

    def then(self, token: int) -> EpisodeState:
        return self.task.step_episode(self, token)


class Episode:
    def __init__(self, task: EpisodeTask, seed: int) -> None:
        self.task = task
        self.seed = seed
        self.searched: set[bytes] = set()

    def features(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One constant word and no own tokens: the policy's input is each state's `seen`."""
        return np.ones((1, 1)), np.zeros((0, 1)), np.zeros((0, 1, 1))

    def start(self) -> EpisodeState:
        self.searched.clear()
        return self.task.reset_episode(self.seed)

    def reward(self, state: EpisodeState) -> float:
        return 0.0 if state.valid else state.episode_return - self.task.return_offset

    def promising(self, state: EpisodeState) -> list[int]:
        """A search expands each observation once."""
        key = hash_obs(state.seen)
        tokens = [] if key in self.searched else state.valid
        self.searched.add(key)
        return tokens

    def show(self, state: EpisodeState) -> dict[str, Any]:
        return {"seed": self.seed, "program": state.actions, "return": state.episode_return}


def flatten_obs(env: gym.Env, obs: Any) -> np.ndarray:
    flat_obs = np.array(gym.spaces.flatten(env.observation_space, obs), np.float32)
    if not np.isfinite(flat_obs).all():
        raise InputError(f"expected finite values from the env, but got {obs}")
    return flat_obs


def hash_obs(obs: np.ndarray) -> bytes:
    return hashlib.sha256(obs.data).digest()


def are_equal(first: EpisodeState, second: EpisodeState) -> bool:
    same_result = first.episode_return == second.episode_return and first.valid == second.valid
    return same_result and np.array_equal(first.seen, second.seen)
