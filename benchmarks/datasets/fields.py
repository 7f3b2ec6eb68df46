"""The form in which every reader returns a file, and the names that files give to its fields."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gymnasium import spaces

from .observations import Rows

# The keys that each field goes by, as `normalize_key` spells them. The first that a file has is
# used: robomimic has both `obs` and the simulator's `states`.
FIELD_KEYS = {
    "observations": ("observation", "ob", "state"),
    "next_observations": (
        *("nextobservation", "nextob", "observationnext", "obsnext", "newob", "obs2"),
        *("nextstate", "statenext"),
    ),
    "actions": ("action", "act", "ac"),
    "rewards": ("reward", "rew"),
    # One flag per row.
    "terminals": ("terminal", "termination", "terminated", "isterminal"),
    "timeouts": ("timeout", "truncation", "truncated", "timelimittruncated"),
    "dones": ("done", "donesfloat", "isdone", "islast"),
    "not_dones": ("notdone",),
    "episode_starts": ("episodestart", "isfirst", "first"),
    # One number per row, which changes between episodes.
    "episode_ids": (
        *("episodeid", "episodeindex", "episodeidx", "episode", "epsid"),
        *("trajectoryid", "trajid"),
    ),
    # One number per episode.
    "episode_ends": ("episodeend",),
    "episode_lengths": ("episodelength", "trajectorylength", "trajlength", "eplength", "length"),
    "split_indices": ("indice",),  # imitation's, which leave out the last episode's end
}

type Table = dict[str, Rows]  # by the names of FIELD_KEYS


@dataclass(frozen=True)
class Recording:
    """The contents of a file, not yet checked against an env."""

    tables: Iterator[Table]  # read when needed, and released once used
    has_table_per_episode: bool
    env_id: str | None = None
    observation_space: spaces.Space | None = None


def normalize_key(key: object) -> str:
    """Drop case, punctuation and the plural: Next_Observations gives nextobservation."""
    return re.sub(r"[\W_]", "", str(key)).casefold().removesuffix("s")


def read_table(keys: Iterable[str], read_entry: Callable[[str], Rows]) -> Table:
    """Read the entries that FIELD_KEYS names, and no others, which may hold pickles."""
    keys = list(keys)
    table = {}
    for field, aliases in FIELD_KEYS.items():
        for alias in aliases:
            matches = [key for key in keys if normalize_key(key) == alias]
            if len(matches) > 1:
                raise ValueError(f"expected one entry for the {field}, found {matches}")
            if matches:
                table[field] = read_entry(matches[0])
                break
    for field in ("observations", "actions"):
        if field not in table:
            raise ValueError(f"expected an entry named {field!r}, found {keys[:20]}")
    return table
