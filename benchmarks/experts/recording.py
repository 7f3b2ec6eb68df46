"""Records an expert's episodes as demonstrations."""

from collections.abc import Iterable

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from onefile_rl.datasets.demonstrations import Demonstrations, build_demonstrations
from onefile_rl.datasets.errors import wrap_load_errors
from onefile_rl.datasets.fields import Recording, Table

from .loading import Expert

FALLBACK_TIME_LIMIT = 100_000  # steps, for an env that has no max_episode_steps


def record_episode(expert: Expert, env: gym.Env, seed: int) -> Table:
    time_limit = (env.spec and env.spec.max_episode_steps) or FALLBACK_TIME_LIMIT
    obs, _ = env.reset(seed=seed)
    observations = [np.array(spaces.flatten(env.observation_space, obs))]
    actions = []
    rewards = []
    for _ in range(time_limit):
        action = expert(observations[-1])
        actions.append(np.array(action))
        obs, reward, terminated, truncated, _ = env.step(action)
        observations.append(np.array(spaces.flatten(env.observation_space, obs)))
        rewards.append(np.asarray(reward, float).item())
        if terminated or truncated:
            break
    return {
        "observations": np.array(observations),
        "actions": np.array(actions),
        "rewards": np.array(rewards),
    }


def record_demonstrations(expert: Expert, env: gym.Env, seeds: Iterable[int]) -> Demonstrations:
    """Run `expert` in `env` for one episode per seed."""
    episodes = [record_episode(expert, env, seed) for seed in seeds]
    with wrap_load_errors("the expert's episodes", "demonstrations"):
        return build_demonstrations(Recording(iter(episodes), has_table_per_episode=True), env, 0)
