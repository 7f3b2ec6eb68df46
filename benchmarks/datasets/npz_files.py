"""NumPy's .npz archives, including those of the `imitation` library before version 1."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from .errors import check_zip_archive
from .fields import Recording, Table, read_table
from .observations import Rows, get_arrays, index_rows


def read_npz(path: Path) -> Recording:
    check_zip_archive(path)
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        # The parts of a Dict observation are named obs/goal or obs.goal.
        prefixes = {name: re.split(r"[/.]", name)[0] for name in archive}

        def read_array(name: str) -> np.ndarray:
            try:
                return archive[name]
            except ValueError as error:
                raise ValueError(f"expected {name!r} to be a numeric array: {error}") from error

        def read_entry(key: str) -> Rows:
            if key in archive:
                return read_array(key)
            names = [name for name in archive if prefixes[name] == key]
            return {name[len(key) + 1 :]: read_array(name) for name in names}

        table = read_table(dict.fromkeys(prefixes.values()), read_entry)
    if "split_indices" in table:
        (split_indices,) = get_arrays(table.pop("split_indices"))
        obs_count = len(get_arrays(table["observations"])[0])
        if obs_count == len(table["actions"]) + len(split_indices) + 1:
            return Recording(split_episodes(table, split_indices), has_table_per_episode=True)
        if "terminals" in table and len(table["terminals"]) == len(split_indices) + 1:
            raise ValueError(
                f"expected one observation per action and one more per episode, found {obs_count} "
                f"for {len(table['actions'])} actions in {len(split_indices) + 1} episodes"
            )
        if len(split_indices) < obs_count:  # otherwise they number the rows
            table["episode_ends"] = np.append(split_indices, obs_count)
    return Recording(iter([table]), has_table_per_episode=False)


def split_episodes(table: Table, split_indices: np.ndarray) -> Iterator[Table]:
    """Split imitation's layout, in which an episode has one more observation than actions."""
    boundaries = [0, *split_indices.astype(int), len(table["actions"])]
    for episode_index, (start, end) in enumerate(pairwise(boundaries)):
        episode = {
            field: index_rows(table[field], slice(start, end))
            for field in ("actions", "rewards")
            if field in table
        }
        obs_rows = slice(start + episode_index, end + episode_index + 1)
        yield episode | {"observations": index_rows(table["observations"], obs_rows)}
