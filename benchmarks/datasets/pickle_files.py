"""Pickles of arrays and containers, such as CS285's, read without running code from them."""

import codecs
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy._core import multiarray, numeric

from .errors import check_not_empty
from .fields import FIELD_KEYS, Recording, Table, normalize_key, read_table
from .observations import Rows

ALLOWED_GLOBALS = {
    "numpy.dtype": np.dtype,
    # The class is only ever an argument of _reconstruct. Called, it could wrap raw pointers.
    "numpy.ndarray": None,
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy._core.multiarray.scalar": multiarray.scalar,
    "numpy._core.numeric._frombuffer": numeric._frombuffer,  # type: ignore[attr-defined]
    "_codecs.encode": codecs.encode,
    "builtins.list": list,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": defaultdict,
}


class InertObject:
    """Stands in for an object of any other class: it holds the object's state and runs nothing."""

    state: Any = None

    def __init__(self, *_args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class RestrictedUnpickler(pickle.Unpickler):
    """Imports nothing. Other globals than ALLOWED_GLOBALS are rejected or made inert."""

    def __init__(self, file: IO[bytes], allow_objects: bool) -> None:
        super().__init__(file, encoding="latin1")
        self.allow_objects = allow_objects

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
        if full_name in ALLOWED_GLOBALS:
            return ALLOWED_GLOBALS[full_name]
        if self.allow_objects:
            return InertObject
        raise ValueError(f"expected only arrays and containers, found {module}.{name}")


def load_pickle(path: Path, allow_objects: bool = False) -> Any:
    check_not_empty(path)
    with path.open("rb") as file:
        try:
            return RestrictedUnpickler(file, allow_objects).load()
        except (EOFError, pickle.UnpicklingError) as error:
            file.seek(0)
            header = file.read(24)
            is_pickle = header.startswith(pickle.PROTO)
            if is_pickle and (isinstance(error, EOFError) or "truncated" in str(error)):
                raise ValueError("the file is truncated") from error
            raise ValueError(
                f"expected a plain pickle ({error}); the file starts with {header!r}"
            ) from error


def read_pickle(path: Path) -> Recording:
    contents = load_pickle(path)
    if isinstance(contents, dict):
        contents = split_ragged_lists(contents) or contents
    if isinstance(contents, dict):
        return Recording(iter([convert_table(contents)]), has_table_per_episode=False)
    is_sequence = isinstance(contents, list | tuple | np.ndarray) and len(contents) > 0
    if not (is_sequence and all(isinstance(episode, dict) for episode in contents)):
        raise ValueError("expected a dict of arrays, or a list with one such dict per episode")
    return Recording(convert_episodes(list(reversed(contents))), has_table_per_episode=True)


def split_ragged_lists(entries: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a dict that holds a list of unequally long episodes per key. Otherwise return []."""
    action_keys = [key for key in entries if normalize_key(key) in FIELD_KEYS["actions"]]
    actions = entries[action_keys[0]] if action_keys else []
    is_list = isinstance(actions, list | tuple) or getattr(actions, "dtype", None) == np.object_
    if not is_list or len({np.shape(episode)[:1] for episode in actions}) < 2:
        return []
    keys = [key for key, value in entries.items() if isinstance(value, type(actions))]
    keys = [key for key in keys if len(entries[key]) == len(actions)]
    return [{key: entries[key][index] for key in keys} for index in range(len(actions))]


def convert_episodes(reversed_episodes: list[dict[str, Any]]) -> Iterator[Table]:
    while reversed_episodes:
        yield convert_table(reversed_episodes.pop())  # releases each episode once it is used


def convert_table(entries: dict[str, Any]) -> Table:
    return read_table(entries, lambda key: stack_rows(entries[key]))


def stack_rows(values: Any) -> Rows:
    """Convert a dict of sequences, or a sequence of per-step values or dicts, to arrays."""
    if isinstance(values, dict):
        return {key: stack_rows(part) for key, part in values.items()}
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if isinstance(values, list | tuple) and values and isinstance(values[0], dict):
        return {key: stack_rows([step[key] for step in values]) for key in values[0]}
    return np.asarray(values)
