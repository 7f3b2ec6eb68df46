"""The measured process: trains one library on the monitored env until the harness ends it.

Each library is driven through its public interface only, and imported only if it is the one
measured: rltools cannot share a process with torch.
"""

import ctypes
import importlib
import json
import sys
import sysconfig
from dataclasses import fields
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from . import monitors
from .monitors import LEARNING_STARTS, PPO_EPOCHS, PPO_ROLLOUT_STEPS, Case

TOTAL_STEPS = 10**8  # never reached
# One update of every network a step, on plain MLPs, whatever a script's defaults are. A script
# gets those of these settings that it has.
EQUAL_WORK_SETTINGS = {
    "updates_per_step": 1,
    "policy_frequency": 1,
    "n_step": 1,
    "layer_norm": False,
    "batch_norm": False,
    "normalize_obs": "standardize",
    "precision": "auto",
}


def get_equal_work_settings(case: Case, field_names: set[str]) -> dict[str, Any]:
    """Arguments for the `Args` of one of our scripts, which has the fields `field_names`."""
    widths = (case.width, case.width)
    settings: dict[str, Any] = {name: widths for name in field_names if "hidden_sizes" in name}
    settings["num_envs"] = case.env_count
    if case.algorithm == "ppo":
        return settings | {
            "beta": 0,
            "num_steps": PPO_ROLLOUT_STEPS // case.env_count,
            "update_epochs": PPO_EPOCHS,
            "num_minibatches": PPO_ROLLOUT_STEPS // case.batch_size,
        }
    if case.algorithm == "sac" and "preset" in field_names:
        settings["preset"] = "paper"
    settings["batch_size"] = case.batch_size
    return settings | {k: value for k, value in EQUAL_WORK_SETTINGS.items() if k in field_names}


def train_onefile_rl(case: Case, equal_work: bool, overrides: dict[str, Any]) -> None:
    """The harness has put the algos/ directory of the checkout to measure on PYTHONPATH."""
    script = importlib.import_module("girm" if case.algorithm == "ppo" else case.algorithm)
    settings: dict[str, Any] = {
        "env_id": f"{monitors.__name__}:Monitored-v0",
        "total_timesteps": TOTAL_STEPS,
        "seed": case.seed,
        "device": case.device,
        "num_threads": 1 if case.async_envs else case.core_count,
    }
    if case.async_envs:
        settings["async_envs"] = True
    if case.target_return is None:
        settings["eval_freq"] = 0
        if case.algorithm != "ppo":
            settings["learning_starts"] = LEARNING_STARTS
    if equal_work:
        settings |= get_equal_work_settings(case, {field.name for field in fields(script.Args)})
    script.train(script.Args(**settings | overrides))


def train_stable_baselines(
    library_name: str, case: Case, equal_work: bool, overrides: dict[str, Any]
) -> None:
    """SBX or Stable-Baselines3. The override `normalize_obs` adds VecNormalize."""
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

    env: VecEnv = DummyVecEnv([monitors.make_monitored_env] * case.env_count)
    settings: dict[str, Any] = {"seed": case.seed, "device": case.device}
    if equal_work:
        settings["batch_size"] = case.batch_size
        settings["policy_kwargs"] = {"net_arch": [case.width, case.width]}
    if case.algorithm == "ppo":
        settings["n_steps"] = PPO_ROLLOUT_STEPS // case.env_count
        settings["n_epochs"] = PPO_EPOCHS
    if case.algorithm == "ddpg":
        mean = np.zeros(env.action_space.sample().shape)
        settings["action_noise"] = NormalActionNoise(mean, sigma=mean + 0.1)
    settings |= overrides
    if case.algorithm != "ppo" and case.target_return is None:
        settings["learning_starts"] = LEARNING_STARTS
    if settings.pop("normalize_obs", False):
        env = VecNormalize(env, norm_reward=False)
    algorithm = getattr(importlib.import_module(library_name), case.algorithm.upper())
    algorithm("MlpPolicy", env, **settings).learn(TOTAL_STEPS)


def train_rltools(case: Case) -> None:
    """SAC at equal work. Its defaults are two hidden layers and every network updated each step."""
    import rltools

    # Its module links libpython without a search path, which fails outside the system's Python.
    library_name = f"libpython{sysconfig.get_python_version()}.so"
    for path in Path(sysconfig.get_config_var("LIBDIR")).glob(library_name):
        ctypes.CDLL(str(path))

    def make_env() -> gym.Env[Any, Any]:
        env = monitors.make_monitored_env()
        env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
        env.reset(seed=case.seed)
        return env

    module = rltools.SAC(
        make_env,
        enable_evaluation=False,
        force_blas=True,  # without MKL or BLAS it would fall back to far slower loops
        ACTOR_HIDDEN_DIM=case.width,
        CRITIC_HIDDEN_DIM=case.width,
        ACTOR_BATCH_SIZE=case.batch_size,
        CRITIC_BATCH_SIZE=case.batch_size,
        N_WARMUP_STEPS=LEARNING_STARTS,
        REPLAY_BUFFER_CAP=1_000_000,
        STEP_LIMIT=TOTAL_STEPS,
    )
    state = module.State(case.seed)
    while not state.step():
        pass


def run_trainer(library: str, equal_work: bool, overrides: dict[str, Any]) -> None:
    case = monitors.read_case()
    if library == "onefile_rl":
        train_onefile_rl(case, equal_work, overrides)
    elif library == "rltools":
        train_rltools(case)
    else:
        train_stable_baselines(library, case, equal_work, overrides)


if __name__ == "__main__":
    run_trainer(**json.loads(sys.argv[1]))
