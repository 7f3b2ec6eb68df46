"""Checks recorded actions against a space, and converts them to the policy's units."""

import numpy as np
from gymnasium import spaces

from .observations import Rows, encode_one_hot, reshape_rows

# Experts' outputs are often stored unclipped, so values out of bounds are not an error by
# themselves: 44% of those in CS285's Hopper file are, by up to 5 times. Each pair is a multiple
# of the bounds, and the largest fraction of a dimension's non-zero values that may exceed it.
OUT_OF_BOUNDS_LIMITS = ((8.0, 0.15), (25.0, 0.05))
UNIT_CHECK_ROWS = 100_000


def flatten_actions(rows: Rows, space: spaces.Space) -> np.ndarray:
    """Return (N, action_dim) in the env's units, or for a Discrete space (N,) indices from 0."""
    if isinstance(space, spaces.Discrete):
        return encode_one_hot("actions", rows, space).argmax(1)
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        raise ValueError(f"expected a Discrete or bounded Box action space, not {space}")
    return reshape_rows("actions", rows, space.shape)


def normalize_actions(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Map flat actions of a Box to float32 in [-1, 1]. Indices are returned as they are."""
    if not isinstance(space, spaces.Box):
        return actions
    scale = space.high.ravel().astype(float) / 2 - space.low.ravel().astype(float) / 2
    bias = space.low.ravel() + scale
    normalized = np.empty(actions.shape, np.float32)
    np.subtract(actions, bias, out=normalized)  # in float64, without a float64 copy
    normalized /= np.where(scale > 0, scale, np.inf)
    stride = len(actions) // UNIT_CHECK_ROWS + 1
    check_action_units(actions[::stride], normalized[::stride], space)
    return normalized.clip(-1, 1, out=normalized)


def check_action_units(actions: np.ndarray, normalized: np.ndarray, space: spaces.Box) -> None:
    """Raise ValueError if clipping `actions` to the bounds would replace most of what they say."""
    magnitude = np.abs(normalized)
    nonzero_count = np.count_nonzero(actions, axis=0)
    for multiple, max_fraction in OUT_OF_BOUNDS_LIMITS:
        is_invalid = (magnitude > multiple).sum(0) > max_fraction * nonzero_count
        if is_invalid.any():
            index = is_invalid.argmax()
            raise ValueError(
                f"its actions are in other units than the env's: dimension {index} runs from "
                f"{actions[:, index].min():g} to {actions[:, index].max():g}, and its bounds are "
                f"{space.low.flat[index]:g} and {space.high.flat[index]:g}; rescale or clip them"
            )
    fraction_outside = (magnitude > 1.001).mean()
    spans_unit_range = actions.min() < -0.9 and actions.max() > 0.9
    if np.abs(actions).max() <= 1 and fraction_outside > (0.25 if spans_unit_range else 0.9):
        raise ValueError(
            f"its actions are in other units than the env's: all lie in [-1, 1], and "
            f"{fraction_outside:.0%} are outside {space}; rescale them to its bounds"
        )
