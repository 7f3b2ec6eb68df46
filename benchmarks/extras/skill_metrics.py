"""How far DIAYN's skills spread, and how many of them differ."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Episode(Protocol):
    @property
    def observations(self) -> Sequence[np.ndarray]: ...

    @property
    def actions(self) -> Sequence[np.ndarray]: ...

    @property
    def infos(self) -> Sequence[dict[str, Any]]: ...


def count_visited_cells(episodes: Sequence[Episode]) -> int:
    """Count the unit cells of the infos' x_position and y_position, as METRA's coverage does."""
    positions = [
        np.hstack([info["x_position"], info.get("y_position", 0)])
        for episode in episodes
        for info in episode.infos
        if "x_position" in info
    ]
    return len(np.unique(np.floor(positions), axis=0))


def count_distinct_skills(mean_states: Tensor) -> int:
    """Count the rows of `mean_states`, (skill, dim), that are not close to one already counted.

    Close means within 1 standard deviation, or a tenth of the largest distance between two rows.
    """
    distances = torch.cdist(mean_states, mean_states)
    threshold = max(1.0, 0.1 * distances.max().item())
    distinct: list[int] = []
    for skill, skill_distances in enumerate(distances):
        if (skill_distances[distinct] > threshold).all():
            distinct.append(skill)
    return len(distinct)


def measure_diversity(
    episodes: Sequence[Episode],
    skill_count: int,
    normalize: Callable[[Tensor], Tensor],
    dims: Sequence[int],
) -> dict[str, int]:
    """`episodes` cycles through the skills, which are compared in `dims`, or in all if empty."""
    episode_means = [normalize(torch.tensor(np.array(x.observations))).mean(0) for x in episodes]
    mean_states = torch.stack(episode_means).unflatten(0, (-1, skill_count)).mean(0)
    return {
        "coverage": count_visited_cells(episodes),
        "distinct_skills": count_distinct_skills(mean_states[:, list(dims) or slice(None)]),
    }
