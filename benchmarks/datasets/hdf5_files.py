"""HDF5 files: D4RL's flat arrays, and robomimic's group per episode."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from .errors import check_not_empty
from .fields import FIELD_KEYS, Recording, Table, normalize_key, read_table
from .observations import Rows


def read_hdf5(path: Path) -> Recording:
    check_not_empty(path)
    with h5py.File(path) as file:
        root = file["data"] if isinstance(file.get("data"), h5py.Group) else file
        env_id = json.loads(root.attrs.get("env_args", "{}")).get("env_name")
        episode_names = {
            f"{root.name}/{name}": int(match[1])
            for name in root
            if (match := re.fullmatch(r"\D*(\d+)", name)) and isinstance(root[name], h5py.Group)
        }
        has_actions = any(normalize_key(name) in FIELD_KEYS["actions"] for name in root)
        if has_actions or not episode_names:
            return Recording(iter([read_group(root)]), has_table_per_episode=False, env_id=env_id)
    names = sorted(episode_names, key=episode_names.__getitem__)  # demo_2 precedes demo_10
    return Recording(read_episodes(path, names), has_table_per_episode=True, env_id=env_id)


def read_episodes(path: Path, names: list[str]) -> Iterator[Table]:
    with h5py.File(path) as file:
        for name in names:
            yield read_group(file[name])


def read_group(group: h5py.Group) -> Table:
    return read_table(group, lambda key: read_node(group[key]))


def read_node(node: h5py.Group | h5py.Dataset) -> Rows:
    if isinstance(node, h5py.Group):
        return {name: read_node(child) for name, child in node.items()}
    return np.asarray(node[()])
