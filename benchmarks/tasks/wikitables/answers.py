"""WikiTableQuestions' rule for matching a program's result against the expected answers."""

import re
from collections.abc import Iterable
from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

from .columns import Identifier, Value
from .text import DIGITS, SCALE_WORDS, Date, find_date, normalize_text

CITATION = re.compile(r"(?:(?<=.)\[[^\]]*\]|\[\d+\]|[\u2022\u2666\u2020\u2021*#+])$")
TARGET_NUMBER = re.compile(rf"[#$\u00a3\u20ac+]?(?P<digits>-?(?:{DIGITS})) ?(?P<unit>%|[a-z]*)")


class Answer(NamedTuple):
    text: str
    value: float | Date | None


def strip_annotations(text: str) -> str:
    """Remove trailing citations and parentheses, enclosing quotes and a final period."""
    previous = None
    while text != previous:
        previous = text
        text = CITATION.sub("", text).strip()
        text = re.sub(r"(?<=.) \([^)]*\)$", "", text).strip()
        text = re.sub(r'^"([^"]*)"$', r"\1", text).strip()
    return text.removesuffix(".")


def format_value(value: Value) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Identifier):
        return value.text
    if isinstance(value, tuple):
        date = "-".join(f"{field:02d}" if field else "xx" for field in value[:3])
        return date if len(value) == 3 else f"{date} {timedelta(seconds=value[3] - 1)!s:0>8}"
    return f"{value:.15g}" if value.is_integer() else f"{value:.12g}"


def parse_target(text: str) -> Answer:
    """Parse an expected answer. "10 years" and "2nd" are numbers too, and "May 3" is a date."""
    text = strip_annotations(normalize_text(text))
    match = find_date(text)
    if match and match.start == 0 and match.stop == len(text):
        return Answer(text, match.date)
    if number := TARGET_NUMBER.fullmatch(text):
        scale = SCALE_WORDS.get(number["unit"], 1)
        return Answer(text, float(number["digits"].replace(",", "")) * scale)
    return Answer(text, None)


@lru_cache(2**16, typed=True)
def parse_prediction(value: Value) -> Answer:
    """As in the official evaluator, a cell's text is a number only if it is bare digits."""
    if not isinstance(value, str):
        return Answer(format_value(value), value)
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", value.strip())
    return Answer(strip_annotations(normalize_text(value)), float(value) if is_number else None)


def answers_match(a: Answer, b: Answer) -> bool:
    if isinstance(a.value, float) and isinstance(b.value, float) and abs(a.value - b.value) < 1e-6:
        return True
    return a.text == b.text or (a.value is not None and a.value == b.value)


def deduplicate_answers(answers: Iterable[Answer]) -> list[Answer]:
    return list({x.text if x.value is None else x.value: x for x in answers}.values())


def is_correct(targets: list[Answer], values: Iterable[Value]) -> bool:
    """Whether there are as many distinct values as targets, and a match for each target."""
    predictions = deduplicate_answers(map(parse_prediction, values))
    return len(predictions) == len(targets) and all(
        any(answers_match(target, prediction) for prediction in predictions) for target in targets
    )
