"""Finds where episodes end in a table of consecutive steps."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from .fields import Table
from .observations import get_arrays, has_row_shape, index_rows, reshape_rows


class UnknownEpisodesError(ValueError):
    """A table's episodes cannot be told apart. Its rows are still valid."""


def get_column(table: Table, field: str, row_count: int) -> np.ndarray:
    """Return a field that has one number per row as (N,), or zeros if the table lacks it."""
    if field not in table:
        return np.zeros(row_count, bool)
    column = reshape_rows(field, table[field], ()).ravel()
    if len(column) != row_count:
        raise ValueError(f"expected {row_count} {field}, one per action, not {len(column)}")
    return column


def get_flags(table: Table, field: str, row_count: int) -> np.ndarray:
    column = get_column(table, field, row_count)
    flags = column.astype(bool)
    if not np.array_equal(column, flags):
        raise ValueError(f"expected {field} to be 0 or 1, found {np.unique(column)[:5]}")
    return flags


def read_explicit_ends(table: Table, row_count: int) -> np.ndarray | None:
    """Flag each episode's last row from a field that delimits every episode, if there is one."""
    if "episode_ids" in table:
        episode_ids = get_column(table, "episode_ids", row_count)
        is_end = np.append(episode_ids[1:] != episode_ids[:-1], True)
        if is_end.sum() > 2 * len(np.unique(episode_ids)):
            raise UnknownEpisodesError("the rows of its episodes are shuffled or interleaved")
        return is_end
    if "episode_starts" in table:
        starts = reshape_rows("episode_starts", table["episode_starts"], ()).ravel()
        if starts.dtype.kind in "iu" and starts[0] == 0 and (np.diff(starts) > 0).all():
            is_start = np.isin(np.arange(row_count), starts)  # row numbers, and not flags
        else:
            is_start = get_flags(table, "episode_starts", row_count)
        return np.append(is_start[1:], True)
    for field in ("episode_ends", "episode_lengths"):
        if field in table:
            values = reshape_rows(field, table[field], ()).ravel().astype(int)
            if field == "episode_ends" and len(values) == row_count and values.max() <= 1:
                return values.astype(bool)
            ends = values if field == "episode_ends" else values.cumsum()
            if ends[-1] != row_count or (np.diff(ends, prepend=0) <= 0).any():
                raise ValueError(f"expected {field} to divide {row_count} rows, found {values}")
            return np.bincount(ends - 1).astype(bool)
    return None


def find_episode_ends(
    table: Table, row_count: int, is_continued: np.ndarray | None, has_float_obs: bool
) -> np.ndarray:
    """Flag the last row of each complete episode, shape (N,).

    `is_continued`, shape (N - 1,), says whether a row's next observation is the following row's
    observation. It is None if the table has no next observations.
    """
    is_timeout = get_flags(table, "timeouts", row_count)
    is_done = get_flags(table, "terminals", row_count) | get_flags(table, "dones", row_count)
    if "not_dones" in table:
        is_done |= ~get_flags(table, "not_dones", row_count)
    is_end = read_explicit_ends(table, row_count)
    if is_end is None:
        is_end = is_timeout | merge_repeated_flags(is_done, is_timeout, is_continued, has_float_obs)
    if is_continued is not None:
        # D4RL's qlearning_dataset drops the timeouts, but the jump to a new start shows them.
        is_unmarked_jump = ~is_continued & ~is_end[:-1]
        if is_unmarked_jump.sum() > (~is_end[:-1]).sum() / 2:
            raise UnknownEpisodesError("its rows are shuffled, interleaved or subsampled")
        is_end[:-1] |= is_unmarked_jump
    return is_end


def merge_repeated_flags(
    is_done: np.ndarray,
    is_timeout: np.ndarray,
    is_continued: np.ndarray | None,
    has_float_obs: bool,
) -> np.ndarray:
    """Keep one flag per episode where, as in D4RL's AntMaze, every step at the goal is flagged.

    Consecutive flags can also be episodes of one step, which are common in Blackjack.
    """
    is_repeated = np.append(is_done[:-1] & is_done[1:] & ~is_timeout[:-1], False)
    if is_done.all() or not is_repeated.any():
        return is_done
    is_last_of_run = is_done & ~is_repeated
    if is_continued is not None:
        flags_repeat = is_continued[is_repeated[:-1]].all()
    else:
        long_run_count = (is_repeated[:-1] & is_last_of_run[1:]).sum()
        flags_repeat = has_float_obs and long_run_count > is_last_of_run.sum() / 2
    if not flags_repeat:
        return is_done
    timeout_intervals = np.diff(np.flatnonzero(is_timeout))
    if len(timeout_intervals) > 1 and np.ptp(timeout_intervals) == 0:
        return is_timeout  # episodes have one length, and may leave the goal and return to it
    return is_last_of_run


def check_timeouts_marked(table: Table, is_end: np.ndarray, time_limit: int | None) -> None:
    """Raise if terminations alone are marked, and so episodes that timed out have run together."""
    if table.keys() - {"observations", "actions", "rewards", "terminals"} or not time_limit:
        return
    longest = np.diff(np.flatnonzero(is_end), prepend=-1, append=len(is_end) - 1).max()
    if is_end.any() and longest > time_limit:
        raise UnknownEpisodesError(
            f"it marks no timeouts, and has {longest} rows without an episode end "
            f"where the env's time limit is {time_limit}"
        )


def has_episode_axis(table: Table, action_space: spaces.Space) -> bool:
    """Whether the arrays are (episodes, steps, ...) and not (rows, ...)."""
    actions = table["actions"]
    obs = get_arrays(table["observations"])[0]
    if not isinstance(actions, np.ndarray) or min(actions.ndim, obs.ndim) < 2 or not actions.size:
        return False
    shape = action_space.shape or ()
    has_steps = len(obs) == len(actions) and obs.shape[1] - actions.shape[1] in (0, 1)
    if has_row_shape(actions, shape) or not has_steps:
        return False
    is_one_hot = (
        isinstance(action_space, spaces.Discrete)
        and actions.shape[1:] == (action_space.n,)
        and np.isin(actions, (0, 1)).all()
        and (actions.sum(1) == 1).all()
    )
    return has_row_shape(actions[0], shape) and not is_one_hot


def split_episode_axis(table: Table) -> Iterator[Table]:
    """Yield each episode of (episodes, steps, ...) arrays, without its padding."""
    lengths = table.get("episode_lengths")
    step_fields = {
        field: rows
        for field, rows in table.items()
        if all(array.ndim > 1 for array in get_arrays(rows))
        and field not in ("episode_lengths", "episode_ends")
    }
    for index in range(len(table["actions"])):
        episode = {field: index_rows(rows, index) for field, rows in step_fields.items()}
        step_count = len(episode["actions"])
        if isinstance(lengths, np.ndarray):
            padding = step_count - int(lengths.flat[index])
        else:
            padding = count_padding_rows(episode, step_count)
        if padding > 0:
            episode = {field: index_rows(rows, slice(-padding)) for field, rows in episode.items()}
        yield episode


def count_padding_rows(episode: Table, step_count: int) -> int:
    """Count the last steps in which every observation, action and reward is 0 or NaN."""
    is_padding = np.ones(step_count, bool)
    for field in episode.keys() & {"observations", "actions", "rewards"}:
        for array in get_arrays(episode[field]):
            values = array[-step_count:].reshape(step_count, -1)
            is_padding &= ~np.nan_to_num(values).any(1)
    for field in episode.keys() & {"terminals", "timeouts", "dones"}:
        flags = np.nan_to_num(get_arrays(episode[field])[0]).ravel()
        if flags.any():
            is_padding[: flags.argmax() + 1] = False  # steps up to a marked end are real
    return int(is_padding[::-1].argmin())
