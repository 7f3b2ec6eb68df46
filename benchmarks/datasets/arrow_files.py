"""The directories that `imitation` writes: a Hugging Face data set with one row per episode."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .fields import Recording, Table, read_table
from .observations import Rows


def read_arrow_directory(directory: Path) -> Recording:
    state = json.loads((directory / "state.json").read_bytes())
    paths = [directory / entry["filename"] for entry in state["_data_files"]]
    return Recording(read_episodes(paths), has_table_per_episode=True)


def read_episodes(paths: list[Path]) -> Iterator[Table]:
    for path in paths:
        with pa.memory_map(str(path)) as file:
            for batch in pa.ipc.open_stream(file):
                for row_index in range(batch.num_rows):
                    yield read_episode(batch.slice(row_index, 1))


def read_episode(row: pa.RecordBatch) -> Table:
    names = [field.name for field in row.schema if pa.types.is_nested(field.type)]
    return read_table(names, lambda name: convert_column(row[name], shape=()))


def convert_column(values: pa.Array, shape: tuple[int, ...]) -> Rows:
    """Unnest one row's lists into an array, without making a Python object per number."""
    if pa.types.is_struct(values.type):
        parts = zip(values.type, values.flatten(), strict=True)
        return {field.name: convert_column(part, shape) for field, part in parts}
    if pa.types.is_nested(values.type):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) != 1:
            raise ValueError(f"expected rows of one length, found the lengths {lengths}")
        return convert_column(values.flatten(), (*shape, *lengths))
    return np.array(values.to_numpy(zero_copy_only=False)).reshape(shape)
