"""A file's rows of cleaned text, and the limits on their size."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

MAX_ROWS = 10_000
MAX_COLUMNS = 100
MAX_BYTES = 50_000_000
MAX_PREAMBLE_ROWS = 50  # titles and export details above the header
# Excel's own limits. They bound the empty rows and columns, which the limits above do not count.
MAX_SHEET_ROWS = 2**20
MAX_SHEET_COLUMNS = 2**14
SIZE_ERROR = f"it has over {MAX_ROWS:,} rows or {MAX_COLUMNS} columns"

# Terminal colours, control characters, zero-width spaces and direction marks.
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0-\x08\x0e-\x1f\u200b\u200e\u200f\u202a-\u202e]|^\ufeff")
TEXT_GUARD = re.compile(r"""="([^"]*)"|'(0\d+|\d{8,})""")  # stops Excel from parsing digits


class Row(NamedTuple):
    number: int  # from 1, as a spreadsheet shows it
    cells: list[str]

    @property
    def values(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Sheet(NamedTuple):
    rows: list[Row]  # the non-empty ones
    delimiter: str | None  # None for a workbook


def clean_cell(cell: str) -> str:
    if not (cell.isascii() and cell.isprintable()):
        cell = unicodedata.normalize("NFC", INVISIBLE.sub("", cell))
    cell = "\n".join(" ".join(line.split()) for line in cell.strip().splitlines())
    guard = TEXT_GUARD.fullmatch(cell)
    return guard[1] or guard[2] or "" if guard else cell


def collect_rows(records: Iterable[list[str]]) -> list[Row]:
    """Return the non-empty rows. Stops at the first row past a limit, before cleaning any cell."""
    rows = []
    for number, cells in enumerate(records, 1):
        if number > MAX_SHEET_ROWS or len(cells) > MAX_SHEET_COLUMNS:
            raise ValueError(SIZE_ERROR)
        if "".join(cells).strip():
            rows.append(Row(number, cells))
            value_count = len(cells) - cells.count("")
            if len(rows) > MAX_ROWS + MAX_PREAMBLE_ROWS or value_count > MAX_COLUMNS:
                raise ValueError(SIZE_ERROR)
    rows = [Row(number, [cell and clean_cell(cell) for cell in cells]) for number, cells in rows]
    return [row for row in rows if row.values]
