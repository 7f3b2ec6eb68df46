"""Reads other projects' demonstration formats, without running code from the files.

docs/demonstrations.md describes the formats.
"""

from pathlib import Path

import gymnasium as gym

from .demonstrations import Demonstrations, Transitions, build_demonstrations
from .errors import InputError, wrap_load_errors
from .fields import Recording
from .minari_files import find_minari_directory, read_minari
from .npz_files import read_npz
from .pickle_files import read_pickle

__all__ = ["Demonstrations", "InputError", "Transitions", "load_demonstrations"]


def load_demonstrations(source: str | Path, env: gym.Env, episode_count: int = 0) -> Demonstrations:
    """Load the first `episode_count` episodes of `source`, or all for 0, checked against `env`.

    Only the env's spaces and spec are read, so it may be closed.
    """
    with wrap_load_errors(source, "demonstrations"):
        return build_demonstrations(read_recording(source), env, episode_count)


def read_recording(source: str | Path) -> Recording:
    path = Path(source).expanduser()
    if directory := find_minari_directory(source):
        return read_minari(directory)
    if (path / "state.json").is_file():
        from .arrow_files import read_arrow_directory

        return read_arrow_directory(path)
    if not path.is_dir():
        match path.suffix.lower():
            case ".npz":
                return read_npz(path)
            case ".pkl" | ".pickle" | ".p":
                return read_pickle(path)
            case ".hdf5" | ".h5" | ".hdf":
                from .hdf5_files import read_hdf5

                return read_hdf5(path)
    raise ValueError(
        "expected a .npz, .hdf5 or .pkl file, a directory that imitation saved, "
        "or the directory or id of a downloaded Minari data set"
    )
