"""Turns any value of `--expert` into a function."""

import importlib
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from onefile_rl.datasets.actions import flatten_actions
from onefile_rl.datasets.errors import InputError, wrap_load_errors

from .cs285 import read_cs285_policy
from .policy import load_policy
from .shipped import find_shipped_expert

type Expert = Callable[[np.ndarray], Any]  # one flat observation -> one action for env.step


def load_expert(source: str | Path, env: gym.Env) -> Expert:
    """Load `source` as an expert for `env`, whose spaces and spec are all that is read."""
    path = Path(source).expanduser()
    if source == "shipped" and not (path / "policy.pt").exists():
        path = find_shipped_expert(env.spec.id if env.spec else None)
    if path.is_dir() or path.suffix.lower() in (".pt", ".pth"):
        policy = load_policy(path)
        policy.check_env(env)
        return policy.act
    predict_action = load_predictor(str(source), env)
    space = env.action_space

    def compute_action(flat_obs: np.ndarray) -> Any:
        output = predict_action(flat_obs)  # the user's own exceptions keep their traceback
        with wrap_load_errors(source, "an expert"):
            (action,) = flatten_actions(np.asarray(output)[None], space)
        if isinstance(space, spaces.Discrete):
            return int(action + space.start)
        assert isinstance(space, spaces.Box)
        return np.asarray(action.reshape(space.shape).clip(space.low, space.high), space.dtype)

    return compute_action


def load_predictor(source: str, env: gym.Env) -> Expert:
    """Another project's policy or a function, whose output is not yet checked or clipped."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        with wrap_load_errors(source, "an expert"):
            policy = read_cs285_policy(path)
        policy.check_env(env)
        return policy.act

    if suffix == ".zip" or Path(f"{path}.zip").is_file():  # model.save("a") writes a.zip
        with wrap_load_errors(source, "an expert"):
            from .stable_baselines import read_sb3_policy

            function = read_sb3_policy(path if suffix == ".zip" else Path(f"{path}.zip"), env)
    elif source == "swing-up":
        if env.observation_space.shape != (3,):
            raise InputError("--expert swing-up is for Pendulum-v1")
        function = import_function("onefile_rl.bc_dagger:compute_pendulum_action")
    elif re.fullmatch(r"\w[\w.]*:\w[\w.]*", source):
        function = import_function(source)
    else:
        raise InputError(
            f"cannot use {source} as an expert: expected shipped, a run directory, "
            "a .pt, .pkl or .zip file, or module:function"
        )
    return lambda flat_obs: function(spaces.unflatten(env.observation_space, flat_obs.copy()))


def import_function(source: str) -> Callable[[Any], Any]:
    module_name, _, function_name = source.replace(".py:", ":").partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module
        raise InputError(f"cannot use {source} as an expert: {error}") from error
    with wrap_load_errors(source, "an expert"):
        function = operator.attrgetter(function_name)(module)
        if not callable(function):
            raise ValueError(f"{function_name} is not callable")
    return function
