"""The WikiTableQuestions release: its download, and its escaped TSV files."""

import re
import shutil
import zipfile
from pathlib import Path
from urllib.request import urlopen

from .columns import Table, build_columns, extract_views
from .files import DataPath, read_bytes
from .text import normalize_text

URL = (
    "https://github.com/ppasupat/WikiTableQuestions/releases/download/v1.0.2/"
    "WikiTableQuestions-1.0.2-compact.zip"
)
SPLIT_PATHS = {
    "train": "data/random-split-1-train.tsv",
    "dev": "data/random-split-1-dev.tsv",
    "test": "data/pristine-unseen-tables.tsv",
}
ESCAPES = {"n": "\n", "p": "|", "\\": "\\"}
TOTAL_LABEL = re.compile(r"(grand )?totals?\b")


def download_archive(url: str, cache_directory: Path) -> Path:
    path = cache_directory / url.rpartition("/")[2]
    if path.exists():
        return path
    print(f"Downloading {url}", flush=True)
    temporary_path = path.with_suffix(".partial")
    try:
        with urlopen(url, timeout=60) as response, temporary_path.open("wb") as file:
            shutil.copyfileobj(response, file)
        zipfile.ZipFile(temporary_path).close()
    except (OSError, zipfile.BadZipFile) as error:
        temporary_path.unlink(missing_ok=True)
        raise ValueError(f'cannot download {url} ({error}); pass a copy as "data"') from error
    return temporary_path.replace(path)


def is_release(root: DataPath) -> bool:
    return any((root / path).exists() for path in SPLIT_PATHS.values())


def unescape_text(text: str) -> str:
    return re.sub(r"\\([np\\])", lambda match: ESCAPES[match[1]], text)


def read_tsv(path: DataPath) -> list[list[str]]:
    """Return the rows, still escaped."""
    lines = read_bytes(path).decode("utf-8-sig").split("\n")
    return [line.removesuffix("\r").split("\t") for line in lines if line]


def read_table(root: DataPath, name: str) -> Table:
    """Read a Wikipedia table. Its layout is known, and its cells are free text.

    Stored programs refer to these columns by position: see LANGUAGE_VERSION before changing them.
    """
    path = root / (name.removesuffix(".csv") + ".tsv")
    header, *rows = [[unescape_text(cell) for cell in row] for row in read_tsv(path)]
    data_rows = rows
    if len(rows) > 2 and any(TOTAL_LABEL.match(normalize_text(cell)) for cell in rows[-1][:2]):
        data_rows = rows[:-1]
    columns = []
    for index, (column_name, *cells) in enumerate(zip(header, *data_rows, strict=True)):
        columns += build_columns(column_name, index, cells, extract_views(cells))
    return Table(name, header, rows, columns)
