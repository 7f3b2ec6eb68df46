"""The literals of a question: its phrases that occur in cells, its numbers and its dates."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .columns import Column, Conventions, Table
from .date_formats import TIME, append_time, parse_hours, parse_time
from .number_formats import NUMBER_IN_TEXT, parse_number
from .text import (
    BARE_YEAR,
    SCALE_WORDS,
    STOP_WORDS,
    WORD,
    Date,
    DateMatch,
    find_date,
    find_numbers,
    normalize_text,
    stem_word,
)

CARDINALS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen twenty""".split()
ORDINALS = "zeroth first second third fourth fifth sixth seventh eighth ninth tenth".split()
NUMBER_WORDS = {word: float(i) for words in (CARDINALS, ORDINALS) for i, word in enumerate(words)}
TIME_AFTER_DATE = re.compile(rf",? (?:at )?({TIME})")

type Span = tuple[int, int]  # start and stop, as word indices


@dataclass(eq=False)
class Literal:
    """Words of a question, or a program's result, as each type that a cell could match."""

    start: int = 0  # word indices
    stop: int = 0
    texts: tuple[str, ...] = ()  # stems; each tuple has several values for "A or B"
    numbers: tuple[float, ...] = ()
    dates: tuple[Date, ...] = ()
    row_cache: dict[object, int] = field(default_factory=dict)  # of `get_matching_rows`

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def get_values(self, column_type: str) -> tuple[Any, ...]:
        if column_type == "text":
            return self.texts
        return self.dates if column_type == "date" else self.numbers


def make_literal(values: tuple[Any, ...], column: Column) -> Literal:
    """Convert values that were read from `column` to a filter's operand."""
    if column.type == "text":
        keys = dict(zip(column.cells, column.keys, strict=True))
        return Literal(texts=tuple(keys[value].strip() for value in values))
    return Literal(dates=values) if column.type == "date" else Literal(numbers=values)


def find_cell_phrases(words: list[str], columns: list[Column]) -> Iterator[tuple[Span, str]]:
    """Yield each maximal span of words that occurs in a cell, with its stems."""
    cells = "|".join({key for x in columns if x.type == "text" for key in x.keys if key})
    stems = [stem_word(word) for word in words]
    previous_stop = 0
    for start, word in enumerate(words):
        stop = start
        while stop < len(words) and f" {' '.join(stems[start : stop + 1])} " in cells:
            stop += 1
        is_small_number = stop == start + 1 and re.fullmatch(r"\d{1,3}|\d+\.\d+", word)
        if word in STOP_WORDS or is_small_number:
            continue
        if stop > max(start, previous_stop):
            yield (start, stop), " ".join(stems[start:stop])
            previous_stop = stop
        elif stop == start and len(word) > 5 and word.isalpha():  # "italian" for "Italy"
            prefix = word[: max(4, len(word) - 3)]
            if similar_words := re.findall(rf" ({prefix}[a-z]{{0,3}})(?= )", cells):
                yield (start, start + 1), min(similar_words)


def find_dates(text: str, conventions: Conventions | None) -> Iterator[DateMatch]:
    """Yield the dates in `text`. For a spreadsheet, a date includes the time that follows it."""
    offset = 0
    while match := find_date(text, offset, bool(conventions and conventions.day_first)):
        suffix = TIME_AFTER_DATE.match(text, match.stop) if conventions else None
        if suffix and (time := parse_time(suffix[1])):
            match = DateMatch(append_time(match.date, time), match.start, suffix.end())
        yield match
        offset = match.stop


def find_plain_numbers(words: list[str]) -> Iterator[tuple[Span, float]]:
    for index, word in enumerate(words):
        scale = SCALE_WORDS.get("".join(words[index + 1 : index + 2]), 1)
        if word in NUMBER_WORDS:
            yield (index, index + 1), NUMBER_WORDS[word] * scale
        elif not word[0].isalpha() and (numbers := find_numbers(word)):
            yield (index, index + 1), numbers[0] * scale


def find_formatted_numbers(text: str, conventions: Conventions) -> Iterator[tuple[Span, float]]:
    """Yield numbers such as -$1.2B, 1e-05 and 2 pm, with spans in characters."""
    for match in NUMBER_IN_TEXT.finditer(text):
        if (number := parse_number(match[0], conventions)) is not None:
            yield match.span(), number
    if conventions.has_times_of_day:
        for match in re.finditer(TIME, text):
            if (hours := parse_hours(match[0])) is not None:
                yield match.span(), hours


def join_alternatives(words: list[str], literals: list[Literal]) -> None:
    """Append a literal for each "A or B" whose sides have a type in common."""
    for index, word in enumerate(words):
        if word != "or":
            continue
        left = next((x for x in reversed(literals) if index - 2 <= x.stop <= index), None)
        right = next((x for x in literals if index < x.start <= index + 3), None)
        if left and right:
            union = Literal(left.start, right.stop)
            if left.texts and right.texts:
                union.texts = left.texts + right.texts
            if left.numbers and right.numbers:
                union.numbers = left.numbers + right.numbers
            if left.dates and right.dates:
                union.dates = left.dates + right.dates
            if union.texts or union.numbers or union.dates:
                literals.append(union)


def extract_literals(question: str, table: Table) -> list[Literal]:
    text = normalize_text(question)
    words = WORD.findall(text)
    word_offsets = [match.start() for match in WORD.finditer(text)]
    literals_by_span: dict[Span, Literal] = {}

    def get_literal(span: Span) -> Literal:
        return literals_by_span.setdefault(span, Literal(*span))

    def get_word_span(start: int, stop: int) -> Span:
        return bisect_left(word_offsets, start), bisect_left(word_offsets, stop)

    for span, phrase in find_cell_phrases(words, table.columns):
        get_literal(span).texts = (phrase,)

    date_word_indices: set[int] = set()
    if any(column.type == "date" for column in table.columns):
        for match in find_dates(text, table.conventions):
            span = get_word_span(match.start, match.stop)
            get_literal(span).dates = (match.date,)
            date_word_indices.update(range(*span))

    numbers = dict(find_plain_numbers(words))
    if table.conventions:
        for character_span, number in find_formatted_numbers(text, table.conventions):
            start, stop = get_word_span(*character_span)
            for index in range(start + 1, stop):  # such as the 05 of 1e-05
                numbers.pop((index, index + 1), None)
            numbers[start, start + 1] = number
    for (start, stop), number in numbers.items():
        if start not in date_word_indices:
            get_literal((start, stop)).numbers = (number,)
            if BARE_YEAR.fullmatch(words[start]):
                get_literal((start, stop)).dates = ((int(words[start]), 0, 0),)

    literals = [literals_by_span[span] for span in sorted(literals_by_span)]
    join_alternatives(words, literals)
    return literals
