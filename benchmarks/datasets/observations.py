"""Checks recorded observations against a space, and flattens them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

# One row per step: an array, or for a Dict or Tuple space a container of arrays.
type Rows = np.ndarray | dict[str, Rows] | tuple[Rows, ...]


def get_arrays(rows: Rows) -> list[np.ndarray]:
    if isinstance(rows, np.ndarray):
        return [rows]
    parts = rows.values() if isinstance(rows, dict) else rows
    return [array for part in parts for array in get_arrays(part)]


def index_rows(rows: Rows, index: int | slice) -> Rows:
    if isinstance(rows, dict):
        return {key: index_rows(part, index) for key, part in rows.items()}
    if isinstance(rows, tuple):
        return tuple(index_rows(part, index) for part in rows)
    return np.asarray(rows[index])


def has_row_shape(rows: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether `rows` is (N, *shape) or (N, size), apart from axes of length 1."""
    row_shape = [length for length in rows.shape[1:] if length != 1]
    layouts = (shape, (int(np.prod(shape)),))
    return rows.ndim > 0 and any(
        row_shape == [length for length in layout if length != 1] for layout in layouts
    )


def reshape_rows(name: str, rows: Rows, shape: tuple[int, ...]) -> np.ndarray:
    """Return `rows` as finite numbers of shape (N, size)."""
    if not isinstance(rows, np.ndarray):
        raise ValueError(f"expected {name} in one array, found the parts {describe_parts(rows)}")
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"expected numeric {name}, found dtype {rows.dtype}")
    if not rows.size or not has_row_shape(rows, shape):
        expected = ", ".join(["N", *map(str, shape)])
        raise ValueError(f"expected {name} of shape ({expected}), found {rows.shape}")
    rows = rows.reshape(len(rows), -1)
    if rows.dtype.kind == "f" and not (is_finite := np.isfinite(rows).all(1)).all():
        raise ValueError(
            f"expected finite {name}, found NaN or infinity in row {is_finite.argmin()}"
        )
    return rows


def check_resolution(name: str, obs: np.ndarray) -> None:
    """Raise ValueError if a narrow float dtype has rounded away a large feature's variation."""
    if obs.dtype.kind != "f":
        return
    low = obs.min(0)
    high = obs.max(0)
    resolution = np.spacing(np.maximum(abs(low), abs(high))).astype(float)
    is_lost = (resolution >= 16) & (high.astype(float) - low < 16 * resolution)
    if is_lost.any():
        index = is_lost.argmax()
        raise ValueError(
            f"its {name} are {obs.dtype}, which rounds feature {index}, near {high[index]:g}, to "
            f"multiples of {resolution[index]:g}; record them in the env's float64"
        )


def describe_parts(rows: Mapping[str, Any] | tuple[Any, ...]) -> list[Any]:
    return list(rows) if isinstance(rows, Mapping) else list(range(len(rows)))


def flatten_observations(name: str, rows: Rows, space: spaces.Space) -> np.ndarray:
    """Apply `spaces.flatten` to every row, giving (N, flatdim). Flat rows are kept as they are."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return flatten_composite(name, rows, space)
    if isinstance(rows, dict) and len(rows) == 1:
        (rows,) = rows.values()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return encode_one_hot(name, rows, space)
    shape = space.shape or ()
    if isinstance(rows, np.ndarray) and len(shape) == 3 and rows.ndim == 4:
        rows = move_channel_axis(rows, shape)
    rows = reshape_rows(name, rows, shape)
    if space.dtype == np.uint8 and not np.array_equal(rows, rows.astype(np.uint8, copy=False)):
        raise ValueError(
            f"expected {name} to be integers from 0 to 255, "
            f"found {rows.dtype} values from {rows.min():g} to {rows.max():g}"
        )
    return rows


def flatten_composite(name: str, rows: Rows, space: spaces.Dict | spaces.Tuple) -> np.ndarray:
    """Concatenate the parts in the order of `space`, whatever their order in the file."""
    is_tuple = isinstance(space, spaces.Tuple)
    subspaces: dict[Any, spaces.Space] = dict(
        enumerate(space.spaces) if isinstance(space, spaces.Tuple) else space.spaces
    )
    if isinstance(rows, np.ndarray):
        flat_shape = (spaces.flatdim(space),)
        has_column_per_part = is_tuple and rows.ndim > 1 and rows.shape[1] == len(subspaces)
        if has_row_shape(rows, flat_shape) or not has_column_per_part:
            return reshape_rows(name, rows, flat_shape)
        rows = tuple(rows.swapaxes(0, 1))  # np.array of tuples, such as Blackjack's
    parts: dict[Any, Rows] = dict(enumerate(rows)) if isinstance(rows, tuple) else dict(rows)
    if not parts.keys() >= subspaces.keys():
        raise ValueError(f"expected {name} with the parts {list(subspaces)}, found {list(parts)}")
    columns = [
        flatten_observations(f"{name}[{key!r}]", parts[key], subspace)
        for key, subspace in subspaces.items()
    ]
    if len(row_counts := {len(column) for column in columns}) > 1:
        raise ValueError(f"expected the parts of {name} to be equally long, found {row_counts}")
    return np.hstack(columns)


def move_channel_axis(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert between (N, C, H, W) and (N, H, W, C) where only that gives `shape`."""
    if images.shape[1:] == shape:
        return images
    layouts = (np.moveaxis(images, 1, 3), np.moveaxis(images, 3, 1))
    return next((layout for layout in layouts if layout.shape[1:] == shape), images)


def encode_one_hot(
    name: str, rows: Rows, space: spaces.Discrete | spaces.MultiDiscrete
) -> np.ndarray:
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    flat_shape = (int(sizes.sum()),)
    if isinstance(rows, np.ndarray) and sizes.max() > 1 and has_row_shape(rows, flat_shape):
        one_hot = reshape_rows(name, rows, flat_shape)
    else:
        indices = reshape_rows(name, rows, space.shape or ()) - np.ravel(space.start)
        one_hot = np.hstack([indices[:, [i]] == np.arange(size) for i, size in enumerate(sizes)])
    is_valid = ((one_hot == 1).sum(1) == len(sizes)) & ((one_hot != 0).sum(1) == len(sizes))
    if not is_valid.all():
        row_index = int(is_valid.argmin())
        raise ValueError(
            f"expected {name} in {space}, found {index_rows(rows, row_index)} in row {row_index}"
        )
    return one_hot.astype(bool)
