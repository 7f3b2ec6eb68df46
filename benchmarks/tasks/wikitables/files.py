"""Size-limited reading of files, in a directory or in a zip archive."""

import csv
import zipfile
from pathlib import Path

from .delimited import parse_csv
from .sheet import MAX_BYTES, Sheet
from .workbook import parse_workbook

type DataPath = Path | zipfile.Path


def read_bytes(path: DataPath) -> bytes:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES:,} bytes")
    return content


def read_sheet(path: DataPath) -> Sheet:
    content = read_bytes(path)
    try:
        return parse_workbook(content) if content.startswith(b"PK\3\4") else parse_csv(content)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error
