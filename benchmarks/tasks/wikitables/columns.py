"""A table as programs see it: each column of cells becomes one or more typed views."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from .text import BARE_NUMBER, BARE_YEAR, Date, find_date, find_numbers, normalize_text, stem_text

COLUMN_TYPES = ("text", "number", "number2", "date")  # number2 is the 1 of a score such as 3-1
MAX_VALUE_WORDS = 9  # a longer cell is prose, and has no number or date

type Value = str | float | Date
type Views = dict[str, list[Any]]  # column type -> a value or None for each row


class Identifier(float):
    """A number such as the postal code 02134, which is printed as it was written."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        identifier = cls(text)
        identifier.text = text
        return identifier


@dataclass(eq=False)
class Column:
    """One typed view of a table's column. A row set is an integer, with bit i for row i."""

    name: str
    index: int  # in the table
    type: str  # one of COLUMN_TYPES
    cells: list[Any]  # values of that type, or None
    non_null_rows: int = field(init=False)
    keys: list[Any] = field(init=False)  # what filters compare: for text, space-delimited stems

    def __post_init__(self) -> None:
        self.non_null_rows = sum(1 << i for i, cell in enumerate(self.cells) if cell is not None)
        self.keys = self.cells
        if self.type == "text":
            self.keys = [cell and f" {' '.join(stem_text(cell))} " for cell in self.cells]


@dataclass
class Conventions:
    """How a spreadsheet writes its values. Its questions and answers are parsed likewise."""

    decimal_mark: str = "."
    day_first: bool = False
    has_scale_suffixes: bool = False  # 5m is five million
    has_times_of_day: bool = False  # 9:30:00 is 9.5 hours, not a duration of 570 minutes


@dataclass(eq=False)
class Table:
    name: str
    header: list[str]
    rows: list[list[str]]  # totals rows included; `columns` excludes them
    columns: list[Column]
    conventions: Conventions | None = None  # None for the release's tables

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError(f"{self.name} has no values")


def count_non_empty(cells: Sequence[str]) -> int:
    return sum(bool(normalize_text(cell).strip("-?")) for cell in cells)


def normalize_value_text(cell: str) -> str:
    """Return the normalized cell, or "" if it is too long to be read as a number or a date."""
    text = normalize_text(cell)
    return text if text.count(" ") < MAX_VALUE_WORDS else ""


def extract_dates(cells: Sequence[str], day_first: bool = False) -> list[Date | None]:
    """Return the first date in each cell's text. A day above 12 shows the order of the fields."""
    texts = [normalize_value_text(cell) for cell in cells]
    day_first = day_first or any(re.match(r"(1[3-9]|[23]\d)[-/]\d+[-/]\d", x) for x in texts)
    matches = [find_date(text, 0, day_first) for text in texts]
    return [match.date if match else None for match in matches]


def build_date_views(cells: Sequence[str], dates: list[Date | None]) -> Views:
    """Return a date view if most cells have a date, in which a bare year is a date too."""
    if 2 * sum(map(bool, dates)) <= count_non_empty(cells):
        return {}
    texts = map(normalize_value_text, cells)
    years = [(int(text), 0, 0) if BARE_YEAR.fullmatch(text) else None for text in texts]
    return {"date": [date or year for date, year in zip(dates, years, strict=True)]}


def build_number_views(numbers_by_row: list[list[float]]) -> Views:
    return {
        "number": [numbers[0] if numbers else None for numbers in numbers_by_row],
        "number2": [numbers[1] if len(numbers) > 1 else None for numbers in numbers_by_row],
    }


def extract_views(cells: Sequence[str]) -> Views:
    """Return the date view or the number views of a column of free text."""
    return build_date_views(cells, extract_dates(cells)) or build_number_views(
        [find_numbers(normalize_value_text(cell)) for cell in cells]
    )


def build_columns(name: str, index: int, cells: Sequence[str], views: Views) -> list[Column]:
    """Add a text view unless the cells are bare numbers, and keep views that a fifth have."""
    texts = map(normalize_text, cells)
    if "text" in views or not all(BARE_NUMBER.fullmatch(x) for x in texts if x.strip("-?")):
        views = {"text": [cell.strip() or None for cell in cells]} | views
    min_count = max(count_non_empty(cells) / 5, 1)
    return [
        Column(" ".join(name.split()), index, column_type, values)
        for column_type, values in views.items()
        if sum(value is not None for value in values) >= min_count
    ]
