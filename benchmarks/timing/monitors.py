"""Env wrappers that measure any learner from outside, and print the result as a line of JSON.

Importing this module registers Monitored-v0, the env of the case in ONEFILE_RL_CASE. The case is
an environment variable so that a learner's worker processes find it too.
"""

import json
import os
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

CASE_VARIABLE = "ONEFILE_RL_CASE"
RESULT_PREFIX = "measurement: "
LEARNING_STARTS = 512
WARMUP_STEPS = 32  # after the first update, before timing starts
PPO_ROLLOUT_STEPS = 2_048
PPO_EPOCHS = 10
RETURN_WINDOW = 10  # training episodes that must average the target


@dataclass(frozen=True, kw_only=True)
class Case:
    algorithm: str = "sac"  # sac, ddpg, diayn, or ppo, which is girm.py with --beta 0
    env_id: str = "HalfCheetah-v5"
    width: int = 256  # of both hidden layers
    batch_size: int = 256
    env_count: int = 1  # PPO only
    async_envs: bool = False  # for our scripts only
    core_count: int = 1
    device: str = "cpu"
    seed: int = 1
    min_steps: int = 50  # transitions to time
    min_seconds: float = 3.0  # of steady training to time
    target_return: float | None = None  # if set, measure the time to it instead of the throughput
    max_cpu_seconds: float = 3_600  # with target_return
    launch_time: float = 0.0  # time.time() when the learner's process was started


def print_result(**result: float) -> None:
    print(f"\n{RESULT_PREFIX}{json.dumps(result)}", flush=True)


class ThroughputMonitor(gym.Wrapper[Any, Any, Any, Any]):
    """Measures the time to the first update and, after a warm-up, the steps per second."""

    def __init__(self, env: gym.Env[Any, Any], case: Case) -> None:
        super().__init__(env)
        self.case = case
        self.step_times: list[float] = []
        # In this env's own steps. PPO is timed over whole rollouts, each with its update.
        is_ppo = case.algorithm == "ppo"
        self.update_period = PPO_ROLLOUT_STEPS // case.env_count if is_ppo else 1
        self.first_update_step = self.update_period if is_ppo else LEARNING_STARTS

    def step(self, action: Any) -> Any:
        self.step_times.append(time.time())
        start_step = self.first_update_step + WARMUP_STEPS
        timed_steps = len(self.step_times) - 1 - start_step
        if timed_steps > 0 and timed_steps % self.update_period == 0:
            seconds = self.step_times[-1] - self.step_times[start_step]
            transitions = self.case.env_count * timed_steps
            if seconds >= self.case.min_seconds and transitions >= self.case.min_steps:
                # Learners differ by a step or two in when they first update.
                first_update_time = self.step_times[self.first_update_step + 2]
                print_result(
                    steps_per_second=transitions / seconds,
                    startup_seconds=first_update_time - self.case.launch_time,
                )
        return self.env.step(action)


class TargetReturnMonitor(gym.Wrapper[Any, Any, Any, Any]):
    """Measures the time until the last RETURN_WINDOW training episodes average the target."""

    # The first instance to end an episode. Any other belongs to an evaluation.
    training_instance: ClassVar[TargetReturnMonitor | None] = None

    def __init__(self, env: gym.Env[Any, Any], case: Case, target_return: float) -> None:
        super().__init__(env)
        self.case = case
        self.target_return = target_return
        self.step_count = 0
        self.episode_return = 0.0
        self.returns: deque[float] = deque(maxlen=RETURN_WINDOW)

    def reset(self, **kwargs: Any) -> Any:
        self.episode_return = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.step_count += 1
        self.episode_return += float(reward)
        if (terminated or truncated) and self.training_instance in (None, self):
            TargetReturnMonitor.training_instance = self
            self.record_episode()
        return obs, reward, terminated, truncated, info

    def record_episode(self) -> None:
        self.returns.append(self.episode_return)
        mean_return = float(np.mean(self.returns))
        reached = len(self.returns) == RETURN_WINDOW and mean_return >= self.target_return
        times = os.times()  # the children's time is the compiler's
        cpu_seconds = times.user + times.system + times.children_user + times.children_system
        if reached or cpu_seconds > self.case.max_cpu_seconds:
            print_result(
                reached=reached,
                wall_seconds=time.time() - self.case.launch_time,
                cpu_seconds=cpu_seconds,
                step_count=self.step_count,
                mean_return=mean_return,
            )


def read_case() -> Case:
    return Case(**json.loads(os.environ[CASE_VARIABLE]))


def make_monitored_env(**_kwargs: Any) -> gym.Env[Any, Any]:
    case = read_case()
    env = gym.make(case.env_id)
    if case.target_return is None:
        return ThroughputMonitor(env, case)
    return TargetReturnMonitor(env, case, case.target_return)


gym.register("Monitored-v0", make_monitored_env)
