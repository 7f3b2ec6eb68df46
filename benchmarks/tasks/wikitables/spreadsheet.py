"""A user's CSV or .xlsx file as a `Table`. Formats are decided per column.

Where a file has two plausible readings, a ValueError names the row or column.
"""

import re
from collections.abc import Sequence

import numpy as np

from . import date_formats, number_formats
from .columns import (
    Conventions,
    Identifier,
    Table,
    Views,
    build_columns,
    build_date_views,
    extract_dates,
    extract_views,
)
from .files import DataPath, read_sheet
from .layout import split_header
from .sheet import Sheet
from .totals import find_totals_rows

IDENTIFIER_NAME = re.compile(
    r"(?i)(?<![a-z])(id|code|zip|postcode|sku|isbn|ean|phone|version|seat)$"
)
IDENTIFIER_VALUE = re.compile(r"0\d+(-\d{4,})?|\+\d{8,}|\d{16,}")
MAX_EXACT_DIGITS = 15  # of a float


def read_spreadsheet(path: DataPath, name: str) -> Table:
    sheet = read_sheet(path)
    try:
        return build_table(sheet, name)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def is_identifier_column(name: str, cells: Sequence[str]) -> bool:
    if not any(char.isdigit() for cell in cells for char in cell):
        return False
    return bool(IDENTIFIER_NAME.search(name)) or any(map(IDENTIFIER_VALUE.fullmatch, cells))


def is_bare_quantity(cell: str) -> bool:
    """Whether the cell is empty, or a number with no unit that could be a month's name."""
    quantity = number_formats.parse_quantity(cell)
    return not cell or (quantity is not None and not quantity.unit)


def parse_identifier_views(cells: Sequence[str]) -> Views:
    """Return views that print each cell as written. Short numeric identifiers keep their order."""
    values = [cell for cell in cells if not number_formats.MISSING_VALUE.fullmatch(cell)]
    numeric = {x for x in values if re.fullmatch(r"[-+]?\d+(\.\d+)?", x)}
    views: Views = {}
    if numeric != set(values) or any(map(IDENTIFIER_VALUE.fullmatch, values)):
        views["text"] = [cell or None for cell in cells]
    if 2 * len(numeric) > len(set(values)) and max(map(len, numeric)) <= MAX_EXACT_DIGITS:
        views["number"] = [Identifier.parse(cell) if cell in numeric else None for cell in cells]
    return views


class ColumnParser:
    """Parses a file's columns. The others' evidence resolves a column that has none of its own."""

    def __init__(self, header: list[str], columns: list[Sequence[str]], sheet: Sheet) -> None:
        self.delimiter = sheet.delimiter
        self.decimal_marks: set[str] = set()
        self.field_orders: set[bool] = set()
        for name, cells in zip(header, columns, strict=True):
            if not is_identifier_column(name, cells):
                self.decimal_marks |= number_formats.find_decimal_marks(cells, self.delimiter)
                self.field_orders |= date_formats.find_field_orders(cells)
        if not self.field_orders and self.decimal_marks == {","} and self.delimiter == ";":
            self.field_orders = {True}  # no locale with decimal commas writes the month first
        self.conventions = Conventions(
            decimal_mark="," if self.decimal_marks == {","} else ".",
            day_first=self.field_orders == {True},
        )

    def parse_column(self, name: str, cells: Sequence[str]) -> tuple[Sequence[str], Views]:
        """Return the cells, with bare numbers rewritten in one format, and their typed views."""
        cells = date_formats.rewrite_numeric_dates(name, cells)
        if is_identifier_column(name, cells):
            return cells, parse_identifier_views(cells)
        if views := self.parse_date_views(cells):
            return cells, views
        if date_formats.is_time_column(cells):
            self.conventions.has_times_of_day = True
            return cells, {"number": [date_formats.parse_hours(cell) for cell in cells]}
        if number_formats.is_year_column(cells):
            return cells, extract_views(cells)
        mark = number_formats.resolve_decimal_mark(cells, self.decimal_marks, self.delimiter)
        views = number_formats.parse_number_views(cells, mark)
        self.conventions.has_scale_suffixes |= number_formats.uses_scale_suffixes(cells)
        if number_formats.parse_quantities(cells):
            cells = [number_formats.rewrite_bare_number(cell, mark) for cell in cells]
        return cells, views

    def parse_date_views(self, cells: Sequence[str]) -> Views:
        day_first = date_formats.resolve_day_first(cells, self.field_orders)
        dates = date_formats.parse_dates(cells, day_first)
        if not all(dates) and not all(map(is_bare_quantity, cells)):
            embedded_dates = extract_dates(cells, day_first)
            dates = [a or b for a, b in zip(dates, embedded_dates, strict=True)]
        return build_date_views(cells, dates)


def build_table(sheet: Sheet, name: str) -> Table:
    header, rows = split_header(sheet)
    raw_columns: list[Sequence[str]] = [[x.cells[i] for x in rows] for i in range(len(header))]
    parser = ColumnParser(header, raw_columns, sheet)
    parsed_columns = []
    for index, (column_name, cells) in enumerate(zip(header, raw_columns, strict=True)):
        try:
            parsed_columns.append(parser.parse_column(column_name, cells))
        except ValueError as error:
            raise ValueError(f"in column {column_name or index + 1}, {error}") from error

    numbers = [views.get("number", [None] * len(rows)) for _, views in parsed_columns]
    totals = find_totals_rows(header, rows, np.array(numbers, float).T)
    indices = [index for index in range(len(rows)) if index not in totals]
    columns = []
    for index, (cells, views) in enumerate(parsed_columns):
        data_cells = [cells[i] for i in indices]
        data_views = {key: [values[i] for i in indices] for key, values in views.items()}
        columns += build_columns(header[index], index, data_cells, data_views)
    text_rows = [[cells[index] for cells, _ in parsed_columns] for index in range(len(rows))]
    return Table(name, header, text_rows, columns, parser.conventions)
