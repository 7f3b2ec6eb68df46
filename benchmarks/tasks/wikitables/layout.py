"""The header and the body of a sheet, which may also have titles, unit rows and footnotes."""

import re
from collections import Counter
from statistics import median_high
from typing import NamedTuple

from .date_formats import parse_day, parse_hours, split_time
from .number_formats import MISSING_VALUE, parse_quantity
from .sheet import MAX_COLUMNS, MAX_PREAMBLE_ROWS, MAX_ROWS, SIZE_ERROR, Row, Sheet

SAMPLE_SIZE = 30  # rows that decide a column's type
MARKDOWN = re.compile(r"```\w*|:?-{3,}:?")  # a code fence, or the rule under a header
FOOTNOTE = re.compile(r"(?i)(sources?|notes?|exported|generated|updated)( on| by)?:|[*#] \D")


class Evidence(NamedTuple):
    """A row's cells in the columns that hold numbers or dates below it."""

    value_count: int  # cells of the column's type
    label_count: int  # other cells

    @property
    def is_header(self) -> bool:
        return self.label_count > 0 and self.value_count == 0


def classify_cell(cell: str) -> str | None:
    if MISSING_VALUE.fullmatch(cell):
        return None
    if re.fullmatch(r"(19|20)\d\d", cell):
        return "year"
    if parse_day(split_time(cell)[0], False):
        return "date"
    return "number" if parse_quantity(cell) or parse_hours(cell) is not None else "text"


def count_evidence(rows: list[Row], index: int) -> Evidence:
    value_count = 0
    label_count = 0
    sample = rows[index + 1 : index + 1 + SAMPLE_SIZE]
    for column_index, cell in enumerate(rows[index].cells):
        if not (cell_type := classify_cell(cell)):
            continue
        cells = [row.cells[column_index] for row in sample if column_index < len(row.cells)]
        types = Counter(filter(None, map(classify_cell, cells)))
        if 2 * types["text"] >= types.total():
            continue
        # A year above other numbers is a label. So is "100 m", unless such cells follow it.
        if cell_type == "year":
            is_value = 2 * types["year"] > types.total() or types["date"] > 0
        elif cell_type == "number" and cell[-1].isalpha():
            is_value = any(other[-1:].isalpha() for other in cells)
        else:
            is_value = cell_type != "text" and types[cell_type] + types["year"] > 0
        value_count += is_value
        label_count += not is_value
    return Evidence(value_count, label_count)


def follows_empty_row(rows: list[Row], index: int) -> bool:
    return rows[index].number > rows[index - 1].number + 1


def is_key_value_row(row: Row) -> bool:
    """Whether the row is an export detail, such as "Account:", 123."""
    return len(row.values) <= 2 and row.values[0].endswith(":") and row.values[-1][-1] != ":"


def find_first_table_row(rows: list[Row]) -> int:
    """Return the index of the first row that is too full to be a title."""
    counts = [len(row.values) for row in rows]
    typical_count = median_high([count for count in counts if count > 1] or [1])
    candidates = [i for i, row in enumerate(rows[:MAX_PREAMBLE_ROWS]) if not is_key_value_row(row)]
    index = next((i for i in candidates if 2 * counts[i] > typical_count), 0)

    # That row is a title too if it has gaps or an empty row below it, and labels follow.
    for later in [i for i in candidates if i > index]:
        is_full = counts[index] >= typical_count
        is_separated = follows_empty_row(rows, later)
        if is_full and not is_separated:
            break
        evidence = count_evidence(rows, later)
        if evidence.is_header and counts[later] >= counts[index]:
            # One label may be a data cell such as "absent".
            if evidence.label_count == 1 and (not is_separated or (is_full and index == 0)):
                raise make_ambiguous_header_error(rows[index], rows[later])
            index = later
        elif is_full or counts[later] >= typical_count:
            break
    return index


def find_sparse_header(rows: list[Row], data_index: int) -> int:
    """Return the index of the header, which has many empty cells, above a row of data."""
    evidence = {index: count_evidence(rows, index) for index in range(data_index)}
    if labelled := [index for index in evidence if evidence[index].is_header]:
        return labelled[-1]
    index = max((index for index in evidence if not evidence[index].value_count), default=0)
    if len(rows[index].values) == 1 and rows[index].cells[0] and follows_empty_row(rows, index + 1):
        raise make_ambiguous_header_error(rows[index], rows[index + 1])
    return index


def find_header_index(rows: list[Row]) -> int:
    """Return the index of the header. Any rows above it are titles."""
    index = find_first_table_row(rows)
    row = rows[index]
    evidence = count_evidence(rows, index)
    is_data = evidence.value_count > 0 and evidence.label_count == 0
    if index == 0:
        if is_data and row.cells[0]:
            raise ValueError(
                f"row {row.number} holds values like the rows below it, so the header may be "
                f"missing; add a row of column names that are not numbers: {row.cells}"
            )
        return 0
    if is_data:
        return find_sparse_header(rows, index)
    previous = rows[index - 1]
    if evidence.is_header or follows_empty_row(rows, index) or is_key_value_row(previous):
        return index

    # The types do not decide, which leaves the shape of the previous row.
    if len(previous.values) > 1:
        raise make_ambiguous_header_error(previous, row)
    if evidence.label_count:
        return index
    if len(row.values) == 2 and not previous.cells[0]:  # pandas' unnamed index column
        return index - 1
    if len(previous.cells) == len(row.cells) and " " not in previous.values[0]:
        raise make_ambiguous_header_error(previous, row)
    return index


def make_ambiguous_header_error(first: Row, second: Row) -> ValueError:
    return ValueError(
        f"the header may be row {first.number} {first.cells} or row {second.number} "
        f"{second.cells}; name every column, and delete any rows above the header"
    )


def merge_header_rows(upper: list[str], lower: list[str]) -> list[str]:
    """Qualify the lower row's empty and repeated names by the group names above them."""
    names = []
    group = ""
    for upper_name, name in zip(upper, lower, strict=False):
        group = upper_name or group
        if not name:
            names.append(upper_name)
        else:
            names.append(f"{group} {name}".strip() if lower.count(name) > 1 else name)
    return names + lower[len(upper) :]


def is_footnote(row: Row) -> bool:
    return len(row.values) == 1 and FOOTNOTE.match(row.values[0]) is not None


def ends_with_remark(rows: list[Row]) -> bool:
    """Whether a lone sentence, longer than the rows' first cells, follows an empty row."""
    if len(rows) < 3 or len(rows[-1].values) > 1 or not follows_empty_row(rows, len(rows) - 1):
        return False
    (text,) = rows[-1].values
    is_sentence = len(text.split()) > 3 and len(rows[-2].values) > 1
    return is_sentence and all(len(text) > len(row.values[0]) for row in rows[1:-1][-SAMPLE_SIZE:])


def remove_empty_columns(rows: list[Row]) -> list[Row]:
    used = sorted({index for row in rows for index, cell in enumerate(row.cells) if cell})
    if len(used) > MAX_COLUMNS:
        raise ValueError(SIZE_ERROR)
    return [Row(number, [cells[i] for i in used if i < len(cells)]) for number, cells in rows]


def split_header(sheet: Sheet) -> tuple[list[str], list[Row]]:
    """Return the column names, and the body's rows padded to the same width."""
    rows = [row for row in sheet.rows if not all(map(MARKDOWN.fullmatch, row.values))]
    while rows and (is_footnote(rows[-1]) or ends_with_remark(rows)):
        rows.pop()
    while rows and is_footnote(rows[0]):
        rows.pop(0)
    rows = remove_empty_columns(rows)
    index = find_header_index(rows) if rows else 0
    if len(rows) < index + 2:
        raise ValueError("it needs a header and at least one row under it")
    for row in rows[index + 1 :]:
        if sheet.delimiter and any(row.cells[len(rows[index].cells) :]):
            raise ValueError(f"row {row.number} has more cells than the header: {row.cells}")
    width = max(len(row.cells) for row in rows[index:])
    rows = [Row(number, (cells + [""] * width)[:width]) for number, cells in rows]

    header = rows[index].cells
    if index and not follows_empty_row(rows, index) and len(rows[index - 1].values) > 1:
        header = merge_header_rows(rows[index - 1].cells, header)
    body = [row for row in rows[index + 1 :] if row.cells != rows[index].cells]
    if len(body) > 1 and is_subheader(body):
        subheader = body.pop(0)
        header = append_subheader(header, subheader.cells)
    check_single_table(body)
    if len(body) > MAX_ROWS:
        raise ValueError(SIZE_ERROR)
    return header, body


def is_subheader(body: list[Row]) -> bool:
    """Whether the body's first row holds units or the header's second line."""
    row = body[0]
    evidence = count_evidence(body, 0)
    if all(re.fullmatch(r"\(.*\)|\[.*\]", cell) for cell in row.values):
        return evidence.is_header
    if row.cells[0] or not body[1].cells[0]:
        return False
    return set(row.values) == {"-"} or evidence == Evidence(0, len(row.values))


def append_subheader(header: list[str], subheader: list[str]) -> list[str]:
    names = []
    group = ""
    for name, suffix in zip(header, subheader, strict=True):
        group = name or group
        names.append(f"{group} {suffix}".strip() if suffix.strip("-") else name)
    return names


def check_single_table(body: list[Row]) -> None:
    """Reject a second table: an empty row, then labels above numbers or dates."""
    for index in range(1, len(body)):
        row = body[index]
        may_be_header = len(row.values) > 1 and follows_empty_row(body, index)
        if not may_be_header or any(classify_cell(cell) != "text" for cell in row.values):
            continue
        is_double_spaced = index + 1 < len(body) and follows_empty_row(body, index + 1)
        if not is_double_spaced and count_evidence(body, index).is_header:
            raise ValueError(
                f"row {row.number} looks like the header of a second table: {row.cells}; "
                "save each table as a file of its own"
            )
