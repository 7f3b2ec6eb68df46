"""The cells of a delimited text file, such as a CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .sheet import Sheet, collect_rows

DELIMITERS = "\t;,|"  # in order of preference: decimal commas can be as regular as semicolons


def split_csv(text: str, delimiter: str, **dialect: Any) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def score_delimiter(sample: str, delimiter: str) -> int:
    """Count the rows that `delimiter` splits into the most common number of cells."""
    records = split_csv(sample.replace('\\"', ""), delimiter)
    width_counts = Counter(len(cells) for cells in records if len(cells) > 1)
    return max(width_counts.values(), default=0)


def parse_csv(content: bytes) -> Sheet:
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    sample = text[:100_000]
    if sample.startswith("%PDF") or ("\0" in sample[:1_000] and "\1" in sample):
        raise ValueError("it is not a text file; save it as CSV or .xlsx")
    if declaration := re.match(r'"?sep=([^\r\n])"?(?=[\r\n])', sample):
        delimiter = declaration[1]
        text = text[declaration.end() :]
    else:
        delimiter = max(DELIMITERS, key=lambda x: score_delimiter(sample, x))
        if score_delimiter(sample, delimiter) < 2:  # a single column
            delimiter = ","

    try:
        return Sheet(collect_rows(split_csv(text, delimiter, strict=True)), delimiter)
    except csv.Error:
        # Not RFC 4180: quotes are escaped with backslashes, or text follows a closing quote.
        escapes = {"escapechar": "\\", "doublequote": False, "strict": True}
        dialect = escapes if '\\"' in text else {}
    rows = collect_rows(split_csv(text, delimiter, **dialect))
    for row in rows:
        if not dialect and any("\n" in cell for cell in row.cells):
            raise ValueError(f"row {row.number} has an unclosed quote")
    return Sheet(rows, delimiter)
