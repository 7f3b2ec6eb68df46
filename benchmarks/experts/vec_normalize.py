"""Finds and applies the VecNormalize statistics that a Stable-Baselines3 model was trained with."""

import base64
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from onefile_rl.datasets.pickle_files import RestrictedUnpickler, load_pickle

type Observation = np.ndarray | dict[str, np.ndarray]


@dataclass(frozen=True)
class ObservationNormalizer:
    """The pickled attributes of a VecNormalize that has norm_obs set."""

    attributes: dict[str, Any]

    def __call__(self, obs: Observation) -> Observation:
        moments = self.attributes["obs_rms"]
        if isinstance(obs, dict):
            return obs | {key: self.standardize(obs[key], moments[key].state) for key in moments}
        return self.standardize(obs, moments.state)

    def standardize(self, obs: np.ndarray, moments: dict[str, np.ndarray]) -> np.ndarray:
        std = np.sqrt(moments["var"] + self.attributes["epsilon"])
        limit = self.attributes["clip_obs"]
        return ((obs - moments["mean"]) / std).clip(-limit, limit).astype(np.float32)


def is_vec_normalize_file(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() not in (".pkl", ".pickle", ".p", ""):
        return False
    with path.open("rb") as file:
        header = file.read(200)
    return header.startswith(b"\x80") and b"VecNormalize" in header


def get_model_name(path: Path) -> str:
    """The model that a file is named after: a_vecnormalize_5_steps.pkl gives a5steps."""
    return re.sub(r"vec_?norm(ali[sz]e)?|stats|[\W_]", "", path.stem.casefold())


def find_statistics_file(zip_path: Path) -> Path | None:
    """Look beside the zip, and in the subdirectory where RL Baselines3 Zoo puts the file."""
    parent = zip_path.parent
    zoo_directories = [path.parent for path in parent.glob("*/config.yml")]
    model_name = get_model_name(zip_path)
    other_names = {get_model_name(path) for path in parent.glob("*.zip")} - {model_name, ""}
    neighbours = list(filter(is_vec_normalize_file, parent.iterdir()))
    for paths in (
        [path for path in neighbours if get_model_name(path) == model_name],
        list(filter(is_vec_normalize_file, (parent / zip_path.stem).glob("*"))),
        [path for path in neighbours if get_model_name(path) not in other_names],
        [path for directory in zoo_directories for path in directory.glob("vecnormalize.pkl")],
    ):
        if len(paths) > 1:
            raise ValueError(
                f"several VecNormalize files lie beside it, {sorted(map(str, paths))}; "
                f"rename its own to {zip_path.stem}_vecnormalize.pkl"
            )
        if paths:
            return paths[0]
    return None


def decode_observations(entry: dict[str, str] | None) -> Any:
    """The arrays of `_last_obs` or `_last_original_obs` in a zip's `data`, or None."""
    if entry is None:
        return None
    file = io.BytesIO(base64.b64decode(entry[":serialized:"]))
    return RestrictedUnpickler(file, allow_objects=False).load()


def compute_distance(first: Any, second: Any) -> float:
    if isinstance(first, dict):
        return sum(compute_distance(first[key], second[key]) for key in first)
    return float(abs(first.astype(float) - second).sum())


def is_normalized(obs: Any, raw_obs: Any, space: spaces.Space) -> bool:
    """Whether a batch `obs` cannot have come from the env: VecNormalize casts to float32."""
    if isinstance(space, spaces.Dict):
        return any(is_normalized(obs[key], raw_obs[key], space[key]) for key in space)
    if not isinstance(space, spaces.Box) or obs.shape[1:] != space.shape:
        return False
    is_outside = [((rows < space.low) | (rows > space.high)).any() for rows in (obs, raw_obs)]
    return obs.dtype != raw_obs.dtype or is_outside == [True, False]


def load_normalizer(
    zip_path: Path, data: dict[str, Any], space: spaces.Space
) -> ObservationNormalizer | None:
    """The normaliser that the model in `zip_path` needs, if any. `data` is the zip's JSON entry."""
    is_trained = data.get("_last_obs") is not None
    if "buffer_size" in data and is_trained:
        # Off-policy models always store two observations. With VecNormalize they are the last one
        # normalised and raw; without it, the last two raw.
        last_obs = decode_observations(data["_last_obs"])
        raw_obs = decode_observations(data.get("_last_original_obs") or data["_last_obs"])
        is_required = is_normalized(last_obs, raw_obs, space)
    else:
        last_obs = raw_obs = None
        is_required = data.get("_last_original_obs") is not None
        if is_trained and not is_required:
            return None

    path = find_statistics_file(zip_path)
    if path is None:
        if is_required:
            raise ValueError(
                "it was trained under VecNormalize, and the statistics are missing; put the file "
                "that VecNormalize.save wrote beside it, as vecnormalize.pkl"
            )
        return None
    attributes = load_pickle(path, allow_objects=True).state
    if not attributes["norm_obs"]:
        return None
    moments = attributes["obs_rms"]
    shape = None if isinstance(moments, dict) else moments.state["mean"].shape
    if shape != space.shape:
        if raw_obs is not None and not is_required:
            return None  # another model's file
        raise ValueError(f"{path} has statistics of shape {shape}, not {space.shape}")
    normalizer = ObservationNormalizer(attributes)
    if raw_obs is not None and not is_required:
        error = compute_distance(normalizer(raw_obs), last_obs)
        if error > compute_distance(raw_obs, last_obs) / 2:
            return None  # another model's file
    return normalizer
