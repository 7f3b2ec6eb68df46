"""Totals rows, which must not count as data. A label alone is no proof: Total Recall is a film."""

import re
from enum import Enum, auto

import numpy as np

from .number_formats import parse_quantity
from .sheet import Row
from .text import normalize_text, stem_word

TOTAL_WORDS = set(
    """total totals totale totales totaal totalt sum summe suma soma gesamt gesamtsumme insgesamt
    overall \u0438\u0442\u043e\u0433\u043e \u5408\u8ba1 \u5408\u8a08 \u603b\u8ba1""".split()
)
MEAN_WORDS = {"average", "avg", "mean"}
FILLER_WORDS = {"all", "of", "for", "the", "general", "net"}
EXPLICIT_LABEL = re.compile(r"\b(grand|sub)[- ]?totals?\b|gesamtergebnis|zwischensumme|sous-total")
RELATIVE_TOLERANCE = 0.005  # for totals of rounded values


class Label(Enum):
    EXPLICIT = auto()  # "Grand total": never data
    TOTAL = auto()  # "Total", "Total sales" above Sales: but also a company's name
    SECTION = auto()  # "North Total"
    PARTIAL = auto()  # "Total expenses", "Total Recall"
    IMPLICIT = auto()  # "All", or no label in the last row
    MEAN = auto()


def classify_label(text: str, header_stems: set[str]) -> Label | None:
    text = normalize_text(text)
    if EXPLICIT_LABEL.search(text):
        return Label.EXPLICIT
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=.)\([^()]*\)", "", text[:80]))
    other_words = {x for x in words if stem_word(x) not in header_stems} - FILLER_WORDS
    if TOTAL_WORDS.intersection(words):
        if other_words <= TOTAL_WORDS:
            return Label.TOTAL
        return Label.SECTION if words[-1] in TOTAL_WORDS else Label.PARTIAL
    if MEAN_WORDS.intersection(words) and other_words <= MEAN_WORDS:
        return Label.MEAN
    return Label.IMPLICIT if words[:1] == ["all"] and not other_words else None


def find_label(row: Row, header_stems: set[str]) -> tuple[Label | None, str]:
    for cell in row.values[:2]:
        if label := classify_label(cell, header_stems):
            return label, cell
    return None, ""


def count_matches(values: np.ndarray, expected: list[np.ndarray]) -> int:
    """Count the columns whose non-zero value is close to that of any row of `expected`."""
    is_close = np.isclose(values, expected, rtol=RELATIVE_TOLERANCE, atol=0).any(0)
    return int((is_close & (values != 0)).sum())


def find_totals_rows(header: list[str], rows: list[Row], numbers: np.ndarray) -> set[int]:
    """Return the indices of totals rows. `numbers` is (rows, columns), with NaN for no number."""
    header_stems = {stem_word(x) for x in re.findall(r"\w+", normalize_text(" ".join(header)))}
    labels = [find_label(row, header_stems) for row in rows]
    addends = np.nan_to_num(numbers, posinf=0, neginf=0)
    table_sum = np.zeros(len(header))  # of the data rows so far
    section_sum = np.zeros(len(header))  # of those since the last totals row
    value_counts = np.zeros(len(header))
    totals: set[int] = set()
    for index, (row, (label, text)) in enumerate(zip(rows, labels, strict=True)):
        data_row_count = index - len(totals)
        is_last = all(x for x, _ in labels[index + 1 : index + 3])  # only summaries follow
        if not label and is_last and not row.cells[0] and all(map(parse_quantity, row.values)):
            label = Label.IMPLICIT
        is_total = False
        if label:
            expected = [table_sum, section_sum]
            if label is Label.MEAN:
                expected = [table_sum / value_counts.clip(1)]
            elif index == 0 and label is not Label.PARTIAL and len(rows) > 2:
                expected = [addends[1:].sum(0)]
            match_count = count_matches(numbers[index], expected)
            if data_row_count == 1 and label not in (Label.TOTAL, Label.SECTION):
                match_count = 0  # two equal values are no evidence of a sum
            is_total = label is Label.EXPLICIT or match_count > 0
            if label is Label.PARTIAL and match_count == 1 and is_proper_name(text, rows, index):
                raise make_ambiguous_total_error(row, text)
            if label is Label.TOTAL and not is_total and index == len(rows) - 1 and index > 1:
                is_total = resolve_unmatched_total(rows, numbers, text)
        if is_total:
            totals.add(index)
            section_sum = np.zeros(len(header))
        else:
            table_sum += addends[index]
            section_sum += addends[index]
            value_counts += ~np.isnan(numbers[index])
    return totals


def is_proper_name(label: str, rows: list[Row], index: int) -> bool:
    """Whether the label reads like a title, and its row is as full as the one above."""
    is_title_case = re.search(r"\w [A-Z][a-z]", label) is not None
    is_full = len(rows[index].values) >= len(rows[index - 1].values)
    return is_title_case and is_full


def resolve_unmatched_total(rows: list[Row], numbers: np.ndarray, label: str) -> bool:
    """Decide whether a last row labelled "Total", which matches no sum, is a totals row."""
    *data_rows, row = rows
    if row.cells.count(label) > 1:  # a merged cell
        return True
    for index, cell in enumerate(row.cells):
        if not cell and all(other.cells[index] for other in data_rows):
            return True
    maxima = np.fmax.reduce(numbers[:-1])
    if (numbers[-1] > maxima).any():
        raise make_ambiguous_total_error(row, label)
    return bool(np.isnan(maxima).all() and (numbers[-1] == len(data_rows)).any())  # a row count


def make_ambiguous_total_error(row: Row, label: str) -> ValueError:
    return ValueError(
        f'row {row.number} ("{label}") may be a totals row or data; if it is a total, delete it or '
        'label it "Grand total"; if it is data, make it the first row'
    )
