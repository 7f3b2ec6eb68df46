"""Turns a recording into demonstrations for one env."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .actions import flatten_actions, normalize_actions
from .episodes import (
    UnknownEpisodesError,
    check_timeouts_marked,
    find_episode_ends,
    get_column,
    has_episode_axis,
    split_episode_axis,
)
from .fields import Recording, Table
from .observations import Rows, check_resolution, flatten_observations, get_arrays
from .task_names import check_task


class Transitions(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray


@dataclass(frozen=True)
class Demonstrations:
    """An expert's steps. A next observation is stored only where it is not the following row."""

    obs: np.ndarray  # (N, obs_dim)
    action: np.ndarray  # (N, action_dim) in [-1, 1], or (N,) indices from 0
    episode_ends: np.ndarray  # the row after each episode's last; empty if they are unknown
    returns: list[float]  # of the complete episodes, if there are rewards
    is_continued: np.ndarray  # (N,): the next observation is obs[i + 1]
    has_stored_next_obs: np.ndarray  # (N,): the next observation is in stored_next_obs
    stored_next_obs: np.ndarray  # (has_stored_next_obs.sum(), obs_dim)

    def get_transitions(self) -> Transitions:
        """The steps whose next observation is known."""
        rows = np.flatnonzero(self.is_continued | self.has_stored_next_obs)
        next_obs = self.obs.take(rows + 1, axis=0, mode="clip")
        next_obs[self.has_stored_next_obs[rows]] = self.stored_next_obs
        return Transitions(self.obs[rows], self.action[rows], next_obs)


@dataclass(frozen=True)
class Segment:
    """One table, checked and flattened."""

    columns: dict[str, np.ndarray]  # Demonstrations' arrays, with actions in the env's units
    episode_lengths: list[int]
    returns: list[float]
    unknown_episodes_reason: str | None


def build_demonstrations(recording: Recording, env: gym.Env, episode_count: int) -> Demonstrations:
    """Keep the first `episode_count` episodes of `recording`, or all of them for 0."""
    check_task(recording.env_id, env)
    chunks: dict[str, list[np.ndarray]] = {}
    episode_lengths: list[int] = []
    returns: list[float] = []
    for segment in build_segments(recording, env, episode_count):
        if episode_count and segment.unknown_episodes_reason:
            raise ValueError(
                f"--demo-episodes needs episode boundaries, but {segment.unknown_episodes_reason}"
            )
        episode_lengths += segment.episode_lengths
        returns += segment.returns
        for name in list(segment.columns):
            chunks.setdefault(name, []).append(segment.columns.pop(name))
    if not chunks:
        raise ValueError("it has no episodes")
    if len(episode_lengths) < episode_count:
        raise ValueError(f"--demo-episodes is {episode_count}, but it has {len(episode_lengths)}")
    # One column at a time, so that no more than one exists twice.
    columns = {name: concatenate_chunks(chunks.pop(name)) for name in list(chunks)}
    columns["action"] = normalize_actions(columns["action"], env.action_space)
    return Demonstrations(
        episode_ends=np.cumsum(episode_lengths, dtype=np.int64), returns=returns, **columns
    )


def concatenate_chunks(chunks: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(chunks[0]) if len(chunks) == 1 else np.concatenate(chunks)


def build_segments(recording: Recording, env: gym.Env, episode_count: int) -> Iterator[Segment]:
    remaining_count = episode_count or None
    for outer_table in recording.tables:
        is_stacked = has_episode_axis(outer_table, env.action_space)
        if is_stacked and recording.has_table_per_episode:
            shape = get_arrays(outer_table["actions"])[0].shape
            raise ValueError(f"expected one action per step of an episode, found shape {shape}")
        for table in split_episode_axis(outer_table) if is_stacked else [outer_table]:
            segment = build_segment(table, recording, env, is_stacked, remaining_count)
            yield segment
            if remaining_count is not None:
                remaining_count -= len(segment.episode_lengths)
                if remaining_count == 0:
                    return


def convert_observations(name: str, rows: Rows, recording: Recording, env: gym.Env) -> np.ndarray:
    space = env.observation_space
    if not isinstance(rows, np.ndarray) and isinstance(space, spaces.Box):
        # The env is flattened by a wrapper, and the file is not.
        for inner_space in (env.unwrapped.observation_space, recording.observation_space):
            is_composite = isinstance(inner_space, spaces.Dict | spaces.Tuple)
            if is_composite and inner_space and spaces.flatdim(inner_space) == space.low.size:
                space = inner_space
                break
    obs = flatten_observations(name, rows, space)
    if space.dtype == np.uint8:
        return obs.astype(np.uint8, copy=False)
    if spaces.flatten_space(space).dtype == np.float64:
        if obs.dtype == np.float64:
            return obs
        check_resolution(name, obs)
    return obs.astype(np.float32, copy=False)


def build_segment(
    table: Table, recording: Recording, env: gym.Env, is_stacked: bool, max_episodes: int | None
) -> Segment:
    action = flatten_actions(table["actions"], env.action_space)
    obs = convert_observations("observations", table["observations"], recording, env)
    row_count = len(action)
    reward = get_column(table, "rewards", row_count)
    if len(obs) not in (row_count, row_count + 1):
        raise ValueError(f"expected one observation per action, found {len(obs)} for {row_count}")
    has_final_obs = len(obs) > row_count
    next_obs = obs[1:] if has_final_obs else None
    obs = obs[:row_count]
    is_continued = np.arange(row_count) < row_count - 1
    if "next_observations" in table:
        rows = table["next_observations"]
        next_obs = convert_observations("next_observations", rows, recording, env)
        if len(next_obs) != row_count:
            raise ValueError(f"expected {row_count} next_observations, found {len(next_obs)}")
        is_continued[:-1] = compare_rows(next_obs[:-1], obs[1:])

    is_end = np.arange(row_count) == row_count - 1
    reason = None
    if not recording.has_table_per_episode:
        try:
            is_end = read_episode_ends(table, is_continued, env, is_stacked or has_final_obs)
        except UnknownEpisodesError as error:
            reason = str(error)
            is_end[:] = False
    if has_final_obs and is_end[:-1].any() and not is_stacked:
        raise ValueError(
            f"expected one observation per action, found {row_count + 1} for {row_count}"
        )

    has_stored_next_obs = np.zeros(row_count, bool)
    if next_obs is not None:
        # At an episode's end, a next observation that equals the following row is the reset's.
        has_stored_next_obs = ~is_continued
        if (is_end & is_continued).sum() > is_end[:-1].sum() / 2:
            has_stored_next_obs[-1] = False
    is_continued &= ~is_end

    ends = [0, *(np.flatnonzero(is_end) + 1).tolist()]
    returns = [float(reward[start:end].sum(dtype=float)) for start, end in pairwise(ends)]
    if not reason and not is_end[-1]:
        ends.append(row_count)  # an unfinished episode, which has no return
    episode_lengths = np.diff(ends).tolist()[:max_episodes]
    kept_count = sum(episode_lengths) or row_count
    columns = {
        "obs": obs,
        "action": action,
        "is_continued": is_continued,
        "has_stored_next_obs": has_stored_next_obs,
    }
    if kept_count < row_count:  # copies, which release the remaining rows
        columns = {name: column[:kept_count].copy() for name, column in columns.items()}
    stored_rows = np.flatnonzero(columns["has_stored_next_obs"])
    columns["stored_next_obs"] = (obs if next_obs is None else next_obs)[stored_rows]
    return Segment(
        columns, episode_lengths, returns[:max_episodes] if "rewards" in table else [], reason
    )


def compare_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row-wise equality, at float32 precision if either side has only that."""
    dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return (first.astype(dtype, copy=False) == second.astype(dtype, copy=False)).all(1)


def read_episode_ends(
    table: Table, is_continued: np.ndarray, env: gym.Env, is_episode_if_unmarked: bool
) -> np.ndarray:
    flat_dtype = spaces.flatten_space(env.observation_space).dtype
    is_end = find_episode_ends(
        table,
        row_count=len(is_continued),
        is_continued=is_continued[:-1] if "next_observations" in table else None,
        has_float_obs=flat_dtype is not None and flat_dtype.kind == "f",
    )
    check_timeouts_marked(table, is_end, env.spec.max_episode_steps if env.spec else None)
    if not is_end.any():
        if not is_episode_if_unmarked:
            raise UnknownEpisodesError(
                "it marks no episodes; add terminations and truncations, dones or episode_starts"
            )
        is_end[-1] = True
    return is_end
