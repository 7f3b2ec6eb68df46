"""Dates and times of day as spreadsheets format them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import cache, lru_cache
from typing import Any

from .text import Date, expand_year, normalize_text

MAX_LENGTH = 80  # characters in a formatted date
LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da")  # of month and weekday names
ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8}
ZONE_HOURS |= {"PDT": -7, "BST": 1, "CET": 1, "CEST": 2, "JST": 9}
SERIAL_EPOCH = datetime(1899, 12, 30)  # day 0 of spreadsheets' serial dates

# These match normalized text.
MERIDIEM = r" ?[ap]\.? ?m\b\.?"
TIME = rf"(?<![\d:.])(?:\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:{MERIDIEM})?|\d\d?(?:\.\d\d)?{MERIDIEM})"
ZONE = rf"(?: ?(?:z|utc|gmt|{'|'.join(ZONE_HOURS).lower()})\b)?(?: ?[-+]\d\d?(?::?\d\d)?\b)?"
TIME_IN_DATE = re.compile(rf"(?:^|(?<=\d)t|,? (?:at |- )?)({TIME}{ZONE})(?: uhr)?")
YEAR_FIRST = re.compile(
    r"([12]\d{3}) ?[-/.\u5e74] ?(\d\d?)(?: ?[-/.\u6708] ?(\d\d?)[.\u65e5]?|\u6708)?"
)
YEAR_LAST = re.compile(r"(?:[a-z]+,? )?(\d\d?)([-/.]) ?(\d\d?)\2 ?([12]\d{3}|\d\d)\.?")
MONTH_AND_YEAR = re.compile(r"(\d\d?)[-/]([12]\d{3})")
# "Sales to date" and "Candidate" do not match.
DATE_COLUMN_NAME = re.compile(r"(?i)(?<![a-z])(?<!to.)date\b|(?-i:[a-z]Date$)|^(day|datum|fecha)$")


@cache
def build_date_parser() -> Any:
    """Return dateutil's parser, with the month and weekday names of LANGUAGES."""
    from babel.dates import get_day_names, get_month_names
    from dateutil.parser import parser, parserinfo

    def get_names(lookup: Any, index: int) -> tuple[str, ...]:
        widths = ("wide", "abbreviated")
        names = [lookup(width, locale=x)[index] for x in LANGUAGES for width in widths]
        return tuple(normalize_text(name).strip(".") for name in names)

    months = [get_names(get_month_names, month) for month in range(1, 13)]
    months[2] += ("mrz",)  # Excel's German abbreviation
    weekdays = [name for day in range(7) for name in get_names(get_day_names, day)]

    class Vocabulary(parserinfo):
        MONTHS = months  # type: ignore[assignment]
        WEEKDAYS = ()  # type: ignore[assignment]  # skipped instead: "mar" is also a Tuesday
        JUMP = (*parserinfo.JUMP, "de", "er", *weekdays)  # type: ignore[assignment]

        def convertyear(self, year: int, century_specified: bool = False) -> int:
            return year if year > 99 else expand_year(year)

    return parser(Vocabulary())


@lru_cache(2**16)
def parse_time(text: str) -> time | None:
    """Parse normalized text that matches TIME, with an optional ZONE."""
    text = re.sub(r"([ap])\.? ?m\b\.?", r"\1m", text)
    text = re.sub(r"^(\d\d?)\.", r"\1:", text)
    text = re.sub(r"(utc|gmt) ?(?=[-+])", "", text)  # dateutil inverts the sign of GMT+2
    zones = {name: 3600 * hours for name, hours in ZONE_HOURS.items()}
    try:
        return build_date_parser().parse(text.upper(), tzinfos=zones).timetz()
    except ValueError, OverflowError:
        return None


def count_seconds(value: time) -> float:
    return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6


def append_time(day: Date, value: time) -> Date:
    return (*day, 1 + count_seconds(value))


def parse_hours(cell: str) -> float | None:
    """Parse a time of day, so that 1:30 PM and 13:30 are both 13.5."""
    text = normalize_text(cell)
    text = {"noon": "12:00", "midnight": "0:00"}.get(text, text)
    value = parse_time(text) if re.fullmatch(TIME + ZONE, text) else None
    return None if value is None else count_seconds(value) / 3600


def is_time_column(cells: Sequence[str]) -> bool:
    """Whether most cells are times of day. A bare 3:45 may be a duration, and parses alike."""
    texts = [normalize_text(cell) for cell in cells if cell]
    times = [text for text in texts if parse_hours(text) is not None]
    if 2 * len(times) <= len(texts):
        return False
    if any(re.search(MERIDIEM, text) for text in times):
        return True
    clock_count = sum(":" in text for text in texts)
    return clock_count == sum(bool(re.fullmatch(r"\d\d?:\d\d:\d\d", text)) for text in times)


def split_time(cell: str) -> tuple[str, time | None]:
    """Return a cell's normalized text without its time of day, and that time."""
    text = normalize_text(cell) if len(cell) <= MAX_LENGTH else ""
    if (":" in text or "m" in text) and (match := TIME_IN_DATE.search(text)):
        remainder = text[: match.start()] + text[match.end() :]
        return remainder.strip(", "), parse_time(match[1])
    return text, None


def parse_named_month(text: str) -> Date | None:
    """Parse a date such as 15 mars 2024, 15MAR24 or Mar-24, which has a year and a month name."""
    if not any(build_date_parser().info.month(x) for x in re.findall(r"[a-z]{3,}", text)):
        return None
    numbers = re.findall(r"\d+", text)
    if short_year := re.fullmatch(r"([a-z]+)\.?(?:-| ?')(\d\d)", text):  # Excel's mmm-yy
        text = f"{short_year[1]} {expand_year(int(short_year[2]))}"
    elif (len(numbers) != 2 and [len(number) for number in numbers] != [4]) or re.search(
        r"\d ?- ?\d\d?\b", text
    ):
        return None
    try:
        parsed = build_date_parser().parse(re.sub(r"[-/.,]", " ", text), datetime(2000, 1, 1))
    except ValueError, OverflowError:
        return None
    return parsed.year, parsed.month, parsed.day if len(numbers) == 2 else 0


@lru_cache(2**16)
def parse_day(text: str, day_first: bool) -> Date | None:
    """Parse normalized text that is one date with a year."""
    if match := YEAR_LAST.fullmatch(text):
        month, day, year = map(int, match.group(1, 3, 4))
        if month > 12 or (day_first and day <= 12):
            month, day = day, month
        year = year if year > 99 else expand_year(year)
    elif match := YEAR_FIRST.fullmatch(text):
        year, month, day = (int(field or 0) for field in match.groups())
        if not day and "." in text:  # a decimal number
            return None
    elif match := MONTH_AND_YEAR.fullmatch(text):
        month, year = map(int, match.groups())
        day = 0
    else:
        return parse_named_month(text)
    with suppress(ValueError):
        date(year, month, day or 1)
        return year, month, day
    return None


def is_season_column(texts: list[str]) -> bool:
    """Whether cells such as 2010-11 are ranges of years, rather than months."""
    matches = [match for text in texts if (match := re.fullmatch(r"(\d{4})[-/](\d\d)", text))]
    if 2 * len(matches) <= sum(map(bool, texts)):
        return False
    is_consecutive = all((int(x[1]) + 1) % 100 == int(x[2]) for x in matches)
    return is_consecutive or any(int(match[2]) > 12 for match in matches)


def parse_dates(cells: Sequence[str], day_first: bool) -> list[Date | None]:
    """Parse each cell that is one date. Times with different UTC offsets are converted to UTC."""
    pairs = [split_time(cell) for cell in cells]
    if is_season_column([text for text, _ in pairs]):
        return [None] * len(cells)
    offsets = {value.utcoffset() for _, value in pairs if value and value.tzinfo}
    has_times = len(offsets) > 1 or any(value and count_seconds(value) for _, value in pairs)
    dates = []
    for text, value in pairs:
        day = parse_day(text, day_first)
        if day and value and has_times:
            if value.tzinfo and len(offsets) > 1 and all(day):
                moment = datetime.combine(date(*map(int, day)), value).astimezone(UTC)
                day = moment.year, moment.month, moment.day
                value = moment.time()
            day = append_time(day, value)
        dates.append(day)
    return dates


def match_year_last_dates(cells: Sequence[str]) -> list[re.Match[str]]:
    """Match the cells such as 03/04/2024, if most of the column is dates."""
    texts = [split_time(cell)[0] for cell in cells if cell.strip("-?")]
    dates = [text for text in texts if parse_day(text, False)]
    matches = [match for text in dates if (match := YEAR_LAST.fullmatch(text))]
    return matches if 2 * len(dates) > len(texts) else []


def find_field_orders(cells: Sequence[str]) -> set[bool]:
    """Return the values of `day_first` that the column's fields above 12 imply."""
    matches = match_year_last_dates(cells)
    return {int(x[1]) > 12 for x in matches if max(int(x[1]), int(x[3])) > 12}


def resolve_day_first(cells: Sequence[str], file_orders: set[bool]) -> bool:
    """Decide by the column's own cells, then by its separator, then by the other columns'."""
    orders = find_field_orders(cells)
    ambiguous = [
        match
        for match in match_year_last_dates(cells)
        if int(match[1]) != int(match[3]) and max(int(match[1]), int(match[3])) <= 12
    ]
    if not orders and ambiguous and all(match[2] == "." for match in ambiguous):
        return True
    orders = orders or file_orders
    if ambiguous and len(orders) != 1:
        raise ValueError(f"{ambiguous[0][0]} may be day or month first; write dates as 2024-03-31")
    return orders == {True}


def rewrite_numeric_dates(name: str, cells: Sequence[str]) -> Sequence[str]:
    """Under a name such as "Due date", rewrite 45366 and 20240315 as 2024-03-15."""
    if not DATE_COLUMN_NAME.search(name):
        return cells
    if all(re.fullmatch(r"[2-5]\d{4}([.,]\d+)?", cell) for cell in cells if cell):
        seconds = [round(86_400 * float(cell.replace(",", ".") or 0)) for cell in cells]
        moments = [str(SERIAL_EPOCH + timedelta(seconds=x)) if x else "" for x in seconds]
        return [moment.removesuffix(" 00:00:00") for moment in moments]
    if all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", cell) for cell in cells if cell):
        return [cell and f"{cell[:4]}-{cell[4:6]}-{cell[6:]}" for cell in cells]
    return cells
