"""Stable-Baselines3 zips. Its own `load` runs their pickles, so this reads the JSON and weights."""

import io
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from onefile_rl.datasets.errors import check_zip_archive

from .vec_normalize import load_normalizer

# By the module of the policy's class. A2C and TRPO use PPO's, and DDPG uses TD3's.
ALGORITHMS: dict[str, Any] = {
    "stable_baselines3.common.policies": sb3.PPO,
    "stable_baselines3.dqn.policies": sb3.DQN,
    "stable_baselines3.sac.policies": sb3.SAC,
    "stable_baselines3.td3.policies": sb3.TD3,
}
IGNORED_KWARGS = (":type:", ":serialized:", "optimizer_class", "optimizer_kwargs")
CUSTOM_CODE_HINT = "if you trust the file, load it in a module:function"


def parse_policy_kwargs(data: dict[str, Any]) -> dict[str, Any]:
    """Beside a pickle, the JSON holds plain values as they are, and a class as its repr."""
    kwargs = {
        name: value
        for name, value in data.get("policy_kwargs", {}).items()
        if name not in IGNORED_KWARGS and value is not None
    }
    for name, value in kwargs.items():
        if not isinstance(value, str):
            continue
        if match := re.fullmatch(r"<class 'torch\.nn\.modules\.activation\.(\w+)'>", value):
            kwargs[name] = getattr(torch.nn.modules.activation, match[1])
        elif match := re.fullmatch(r"<class 'stable_baselines3.common.torch_layers.(\w+)'>", value):
            kwargs[name] = getattr(sb3.common.torch_layers, match[1])
        else:
            raise ValueError(f"its {name} is pickled code, {value}; {CUSTOM_CODE_HINT}")
    if data.get("use_sde"):
        kwargs["use_sde"] = True
    return kwargs


def transpose_images(space: spaces.Space) -> spaces.Space:
    """The space that the model saw, since Stable-Baselines3 puts images' channels first."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, transpose_images(part)) for key, part in space.items()])
    is_image = isinstance(space, spaces.Box) and is_image_space(space)
    if is_image and isinstance(space, spaces.Box) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


def check_stored_spaces(
    data: dict[str, Any], observation_space: spaces.Space, action_space: spaces.Space
) -> None:
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        stored = data[name]
        stored_type = stored[":type:"].rpartition(".")[2].removesuffix("'>")
        if stored_type != type(space).__name__:
            raise ValueError(f"its {name} is a {stored_type}, and the env's is {space}")
        shape = stored.get("_shape", stored.get("shape"))
        if shape is not None and tuple(shape) != space.shape:
            raise ValueError(f"its {name} has shape {tuple(shape)}, and the env's {space.shape}")
    if isinstance(action_space, spaces.Box):
        for name, bound in (("low", action_space.low), ("high", action_space.high)):
            text = data["action_space"][name]  # as NumPy prints an array
            if not np.allclose(np.array(re.findall(r"[^][\s]+", text), float), bound.ravel()):
                raise ValueError(f"its actions' {name} bound is {text}, and the env's {bound}")


def read_sb3_policy(path: Path, env: gym.Env) -> Callable[[Any], Any]:
    """Return a function from one observation, in the env's form, to the deterministic action."""
    check_zip_archive(path)
    with zipfile.ZipFile(path) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise ValueError(
                f"expected a Stable-Baselines3 zip with data and policy.pth, "
                f"found {archive.namelist()[:8]}"
            )
        data = json.loads(archive.read("data"))
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    module_name = data["policy_class"].get("__module__")
    if module_name not in ALGORITHMS:
        raise ValueError(f"its policy class is from {module_name}; {CUSTOM_CODE_HINT}")
    observation_space = transpose_images(env.observation_space)
    check_stored_spaces(data, observation_space, env.action_space)

    alias = "CnnPolicy" if any(".cnn." in name for name in weights) else "MlpPolicy"
    if isinstance(observation_space, spaces.Dict):
        alias = "MultiInputPolicy"
    with torch.random.fork_rng(devices=[]):  # the layers' initialisation draws random numbers
        policy = ALGORITHMS[module_name].policy_aliases[alias](
            observation_space, env.action_space, lambda _: 0.0, **parse_policy_kwargs(data)
        )
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        details = " ".join(str(error).split())[:300]
        raise ValueError(f"its weights do not fit the env's spaces: {details}") from error
    normalizer = load_normalizer(path, data, env.observation_space)

    def predict_action(obs: Any) -> Any:
        action, _ = policy.predict(normalizer(obs) if normalizer else obs, deterministic=True)
        return action

    return predict_action
