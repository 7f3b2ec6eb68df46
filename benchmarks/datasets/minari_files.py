"""Minari data sets, by directory or by id."""

import json
import os
from pathlib import Path

from .fields import Recording


def find_minari_directory(source: str | Path) -> Path | None:
    """The directory that holds the data set's metadata.json, if `source` names a data set."""
    root = os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets")
    path = Path(source).expanduser()
    directories = [path, path / "data", Path(root, source, "data")]
    if path.name in ("main_data.hdf5", "metadata.json"):
        directories.append(path.parent)
    return next((entry for entry in directories if (entry / "metadata.json").is_file()), None)


def read_minari(directory: Path) -> Recording:
    import minari

    metadata = json.loads((directory / "metadata.json").read_bytes())
    # Without the spaces, minari would import and call the entry point that the file names.
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError("expected metadata.json to give observation_space and action_space")
    dataset = minari.MinariDataset(directory)
    return Recording(
        tables=(
            {
                "observations": episode.observations,
                "actions": episode.actions,
                "rewards": episode.rewards,
            }
            for episode in dataset
        ),
        has_table_per_episode=True,
        env_id=dataset.env_spec.id if dataset.env_spec else None,
        observation_space=dataset.observation_space,
    )
