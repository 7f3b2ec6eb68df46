"""Words, numbers and dates in free text, such as a question or a cell of a Wikipedia table."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

# Year, month and day, then optionally 1 + the seconds since midnight. A field is 0 if unknown.
type Date = tuple[float, ...]

MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
MONTH = (
    r"(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?\b"
YEAR = r"(?P<year>[12]\d{3})\b"
ANY_YEAR = rf"(?:{YEAR}|(?P<short_year>\d\d)\b)"
DATE_PATTERNS = [
    re.compile(rf"(?<![\w.]){pattern}")
    for pattern in (
        rf"{YEAR}[-/](?P<month>[01]?\d)[-/]{DAY}",
        rf"(?P<month_or_day>[0-3]?\d)[-/]{DAY}[-/]{ANY_YEAR}",
        rf"{DAY}\. ?(?P<month>[01]?\d)\. ?{ANY_YEAR}",
        rf"{DAY}[ -](?:of )?{MONTH}(?:(?:,? |-){YEAR}|-(?P<short_year>\d\d)\b)?",
        rf"{MONTH} {DAY}(?:-\d\d?\b)?(?:,? {YEAR})?",
        rf"{MONTH}(?:,? (?:of )?{YEAR})?",
    )
]
BARE_YEAR = re.compile(r"[12]\d{3}")
DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+"
BARE_NUMBER = re.compile(rf"[-+]?(?:{DIGITS})")
NUMBER = re.compile(rf"(?:(?<![\w)%])(?<!\d )-)?(?:{DIGITS})")
DURATION = re.compile(r"(?<![\d:.])(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)(?![\d:])")
WORD = re.compile(rf"\d+(?::\d\d)+(?:\.\d+)?|(?:{DIGITS})[^\W\d_]*|[^\W_]+|[#%]")
SCALE_WORDS = {"hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9}
STOP_WORDS = set(
    """a about above after all also an and any are as at be been before below besides between both
    but by came did do does each for from had has have he her his how i if in is it its last least
    less list listed many more most much name next no not number of on only or other s same she
    than that the their there these they this those to top total under was were what when where
    which who whose with""".split()
)
GAME_RESULT_STEMS = {"win": "w", "won": "w", "loss": "l", "losse": "l", "lost": "l", "lose": "l"}
PUNCTUATION_MAP = str.maketrans(
    dict.fromkeys("\u2018\u2019\u00b4`", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
)


class DateMatch(NamedTuple):
    date: Date
    start: int  # character offsets
    stop: int


@lru_cache(2**16)
def normalize_text(text: str) -> str:
    """Lower-case `text`, remove accents, and unify whitespace, dashes and quotes."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(char for char in decomposed if unicodedata.category(char) != "Mn")
    return " ".join(text.translate(PUNCTUATION_MAP).lower().split())


@lru_cache(2**16)
def stem_word(word: str) -> str:
    """Remove plurals and digit grouping. "wins" and "won" both become "w", as in result columns."""
    word = re.sub(r"(?<=\w{3})ies$", "y", word)
    word = re.sub(r"(?<=\w{3})(?<!s)s$|,", "", word)
    return GAME_RESULT_STEMS.get(word, word)


def stem_text(text: str) -> list[str]:
    return [stem_word(word) for word in WORD.findall(normalize_text(text))]


def expand_year(short_year: int) -> int:
    """Map a two-digit year to 1940-2039."""
    return 1940 + (short_year - 40) % 100


def find_numbers(text: str) -> list[float]:
    """Return the numbers in normalized text. A duration such as 3:45 is one number, in minutes."""
    if duration := DURATION.search(text):
        hours, minutes, seconds = (float(part or 0) for part in duration.groups())
        return [60 * hours + minutes + seconds / 60]
    if re.fullmatch(r"\d{1,3}( \d{3})+", text):
        text = text.replace(" ", "")
    return [float(digits.replace(",", "")) for digits in NUMBER.findall(text)]


def find_date(text: str, start: int = 0, day_first: bool = False) -> DateMatch | None:
    """Return the first date with a month in normalized text, from offset `start`."""
    matches = [match for pattern in DATE_PATTERNS if (match := pattern.search(text, start))]
    if not matches:
        return None
    match = min(matches, key=re.Match.start)
    fields = {name: value for name, value in match.groupdict().items() if value}
    year, month, day = (int(fields.get(name, 0)) for name in ("year", "month", "day"))
    if "short_year" in fields:
        year = expand_year(int(fields["short_year"]))
    if "name" in fields:
        month = 1 + MONTHS.index(fields["name"][:3])
    if "month_or_day" in fields:
        month = int(fields["month_or_day"])
        if day_first or month > 12:
            month, day = day, month
    if not 1 <= month <= 12 or day > 31:
        return None
    return DateMatch((year, month, day), *match.span())
