"""Times behaviour cloning beside the `imitation` library, on the same data and gradient steps.

    python -m venv .venv-imitation && .venv-imitation/bin/pip install imitation
    python benchmarks/cloning_speed.py demos.pkl HalfCheetah-v4 .venv-imitation/bin/python

imitation pins an old gymnasium, so it needs its own venv, and this file imports onefile_rl only
inside functions. Both fit a 2x64 tanh network with batches of 100, in alternating processes on one
core. Needs Linux, an idle machine, and a task whose actions lie in [-1, 1].
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

DEMOS_NAME = "demos.npz"  # in the working directory of each timed process


def prepare_bc_dagger(env_id: str, steps: int) -> Callable[[], object]:
    from onefile_rl.bc_dagger import Args, train

    args = Args(
        preset="cs285", env_id=env_id, demos=DEMOS_NAME, gradient_steps=steps, eval_episodes=1
    )
    return lambda: train(args)  # which also loads, evaluates and saves


def prepare_imitation(env_id: str, steps: int) -> Callable[[], object]:
    from imitation.algorithms.bc import BC
    from imitation.data.types import Transitions
    from stable_baselines3.common.policies import ActorCriticPolicy

    with np.load(DEMOS_NAME) as arrays:
        obs = arrays["observations"]
        actions = arrays["actions"]
    obs_space = gym.spaces.Box(-np.inf, np.inf, obs.shape[1:])
    action_space = gym.spaces.Box(-1, 1, actions.shape[1:])
    # Transitions requires infos, next_obs and dones, which cloning does not use.
    infos = np.array([{}] * len(obs))
    transitions = Transitions(obs, actions, infos, next_obs=obs, dones=np.zeros(len(obs), bool))
    net_arch = {"pi": [64, 64], "vf": []}  # nor does it use the value network
    learner = BC(
        observation_space=obs_space,
        action_space=action_space,
        rng=np.random.default_rng(1),
        policy=ActorCriticPolicy(obs_space, action_space, lambda _: 0.0, net_arch=net_arch),
        demonstrations=transitions,
        batch_size=100,
        device="cpu",
    )
    return lambda: learner.train(n_batches=steps, progress_bar=False)


def print_training_seconds(name: str, env_id: str, steps: int) -> None:
    prepare_training = prepare_imitation if name == "imitation" else prepare_bc_dagger
    train = prepare_training(env_id, steps)
    start_time = time.perf_counter()
    train()
    print(time.perf_counter() - start_time)


def main(
    demos: str, env_id: str, peer_python: str, /, steps: int = 10_000, repeats: int = 3
) -> None:
    """Print the median seconds of the training call and of the whole process."""
    from onefile_rl.datasets import load_demonstrations

    with gym.make(env_id) as env:
        data = load_demonstrations(demos, env)
    interpreters = {"bc_dagger": sys.executable, "imitation": os.path.abspath(peer_python)}
    training_seconds: dict[str, list[float]] = {name: [] for name in interpreters}
    process_seconds: dict[str, list[float]] = {name: [] for name in interpreters}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with TemporaryDirectory() as directory:
        obs = data.obs.astype(np.float32)
        np.savez(Path(directory, DEMOS_NAME), observations=obs, actions=data.action)
        for name in list(interpreters) * repeats:
            job = json.dumps({"name": name, "env_id": env_id, "steps": steps})
            # -P keeps this file's directory off sys.path, where it would shadow `datasets`.
            command = [interpreters[name], "-P", os.path.abspath(__file__), "--job", job]
            start_time = time.perf_counter()
            process = subprocess.run(
                command, cwd=directory, env=environment, capture_output=True, text=True
            )
            if process.returncode:
                sys.exit(f"{name} failed:\n{process.stderr}")
            process_seconds[name].append(time.perf_counter() - start_time)
            training_seconds[name].append(float(process.stdout.split()[-1]))
    print("| | training, s | whole process, s |\n|---|--:|--:|")
    for name in interpreters:
        training = statistics.median(training_seconds[name])
        print(f"| {name} | {training:.1f} | {statistics.median(process_seconds[name]):.1f} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--job", job]:
            print_training_seconds(**json.loads(job))
        case _:
            import tyro

            tyro.cli(main)
