"""Numbers as spreadsheets format them: signs, currencies, grouping, exponents and scales."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

from .columns import Conventions, Views, build_number_views, normalize_value_text
from .text import BARE_NUMBER, PUNCTUATION_MAP, SCALE_WORDS, find_numbers

MAX_LENGTH = 60  # characters in a formatted number
# By decimal mark. Groups have three digits, or two as in India, and one kind of separator.
DIGIT_PATTERNS = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}([{group} '_])(?:\d{{3}}\1)*\d{{3}}"
        rf"|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}})(?:[{mark}]\d*)?"
    )
    for mark, group in (".,", ",.")
}
FORMATTED_NUMBER = re.compile(
    r"(?P<prefix>\D*?)(?P<digits>(?:\d|(?<![^\W\d])[.,](?=\d))(?:[\d.,' _]*\d)?)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3}))?(?P<suffix>\D*)"
)
NUMBER_IN_TEXT = re.compile(  # in a normalized question
    r"(?:(?<![\w-])-)?(?:[^\w\s.,:(-]-?)?(?<![\w:.])\d+(?:[.,']\d+)*(?:e[-+]?\d+)?(?![\d:])"
    r"(?:[a-z]+| (?:hundred|thousand|[mb]illion|trillion|lakh|crore|[kmb]|[mb]n)\b)?"
)
CURRENCY_ABBREVIATIONS = set(
    "usd eur gbp r rs rp kr fr sfr lei z\u0142 k\u010d \u0440\u0443\u0431 \u5186 \u5143".split()
)
SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207a\u207b"
SCALES = (
    SCALE_WORDS
    | dict.fromkeys(["thousands", "tsd"], 1e3)
    | dict.fromkeys(["\u4e07"], 1e4)
    | dict.fromkeys(["lakh", "lakhs", "lac"], 1e5)
    | dict.fromkeys(["millions", "millionen", "millones", "mn", "mln", "mio", "mil", "mill"], 1e6)
    | dict.fromkeys(["crore", "crores"], 1e7)
    | dict.fromkeys(["\u4ebf", "\u5104"], 1e8)
    | dict.fromkeys(["billions", "bn", "bln", "bil", "mrd", "mld", "milliard", "milliards"], 1e9)
    | dict.fromkeys(["milliarde", "milliarden"], 1e9)
    | dict.fromkeys(["trillion", "trillions", "tn", "trn"], 1e12)
)
# These are also units and parts of identifiers: 5 m, 2 t, seat 12B.
SCALE_SUFFIXES = {"k": 1e3, "m": 1e6, "mm": 1e6, "cr": 1e7, "b": 1e9, "t": 1e12}
# Units of one dimension, as multiples of its base unit.
UNIT_SCALES: list[dict[str, float]] = [
    {"mm": 1e-3, "cm": 0.01, "m": 1, "km": 1e3, "in": 0.0254, "ft": 0.3048, "mi": 1609.344},
    {"mg": 1e-3, "g": 1, "kg": 1e3, "t": 1e6, "oz": 28.349523125, "lb": 453.59237},
    {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60}
    | {"h": 3600, "hr": 3600, "hour": 3600, "day": 86_400, "week": 604_800},
    {"ml": 1e-3, "cl": 0.01, "l": 1},
    {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12},
]
YEARS = re.compile(r"(1[5-9]|20)\d\d( ?[-\u2013].*|(, ?(19|20)\d\d)*)")
FRACTION = re.compile(r"(?P<sign>-?)(?:(?P<whole>\d+) )?(?P<fraction>\d+[/\u2044][1-9]\d*)")
MISSING_VALUE = re.compile(r"(?i)[-?.\u2013\u2014]*|n/?a|nan|null|none|tb[ad]|#[a-z/0]+[!?]|#n/a")


class Quantity(NamedTuple):
    """A formatted number's parts, before its column decides the decimal mark and the scale."""

    is_negative: bool
    digits: str
    exponent: int
    has_currency: bool
    unit: str  # the text after the digits, without sign and currency
    decimal_marks: tuple[str, ...]  # those under which `digits` is well formed

    @property
    def scale_name(self) -> str:
        return self.unit and re.split(r"[ ./+*]", self.unit.lower())[0]

    @property
    def is_ambiguous(self) -> bool:
        """Whether the value depends on the decimal mark, as that of 1,234 does."""
        return len(self.decimal_marks) == 2 and ("," in self.digits or "." in self.digits)

    def format_digits(self, decimal_mark: str) -> str:
        """Return the signed digits with a decimal point and no grouping."""
        mark = decimal_mark if decimal_mark in self.decimal_marks else self.decimal_marks[0]
        digits = "".join(x for x in self.digits if x.isdecimal() or x == mark).replace(mark, ".")
        return "-" + digits if self.is_negative else digits

    def compute_value(self, decimal_mark: str, scale: float) -> float:
        number = Decimal(self.format_digits(decimal_mark)).scaleb(self.exponent)
        return float(number * Decimal(str(scale)))  # exact, so that 1.1M equals 1,100,000


@cache
def get_currency_codes() -> set[str]:
    from babel.numbers import list_currencies

    return list_currencies() | {"Ft", "RM"}


@lru_cache(2**10)
def remove_currency(affix: str) -> str:
    """Remove symbols such as $ and US$, and names such as EUR and kr."""
    for symbol in {char for char in affix if unicodedata.category(char) == "Sc"}:
        affix = re.sub(rf"(?i)(\b(us?|au?|ca?|nz|hk|nt|mx|[rs]))?{re.escape(symbol)}", " ", affix)

    def replace_name(match: re.Match[str]) -> str:
        name = match["name"]
        if match["hyphen"] and name not in ("USD", "EUR", "GBP", "CHF"):
            return match[0]  # BMD-1 is a model, not a debt in Bermudian dollars
        is_currency = name.lower() in CURRENCY_ABBREVIATIONS or name in get_currency_codes()
        return match["hyphen"] if is_currency else match[0]

    return re.sub(r"(?P<name>[^\W\d]+)\.?(?P<hyphen>-?)", replace_name, affix)


def normalize_number_text(cell: str) -> str:
    """Convert full-width digits, typographic signs, vulgar fractions and powers of ten to ASCII."""
    if not cell.isascii():
        cell = re.sub(rf"(?<=10)(?=[{SUPERSCRIPTS}])", "^", cell)
        if "^" not in cell:
            cell = re.sub(f"[{SUPERSCRIPTS}]", "", cell)  # footnote marks
        cell = re.sub(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])", " ", cell)
        cell = unicodedata.normalize("NFKC", cell).translate(PUNCTUATION_MAP)
    return re.sub(r"(?<=\d) ?[x*\u00d7\u00b7] ?10\^", "e", cell)


@lru_cache(2**16)
def parse_quantity(cell: str) -> Quantity | None:
    """Split a cell that holds one number. Returns None for any other text."""
    if cell.isdecimal() and len(cell) <= MAX_LENGTH:
        return Quantity(False, cell, 0, False, "", (".", ","))
    if len(cell) > MAX_LENGTH or re.fullmatch(r"(19|20)\d\d,(19|20)\d\d", cell):  # two years
        return None
    text = re.sub(r"\[\w+\]$", "", normalize_number_text(cell))  # a citation
    text = re.sub(r"(?<=\d)[.,]--?(?!\d)", "", text)  # the empty cents of 12,-
    if "-" in text and remove_currency(text) != text and remove_currency(text).strip() == "-":
        text = text.replace("-", "0")  # the accounting format's zero
    if not (match := FORMATTED_NUMBER.fullmatch(text)):
        return None
    marks = tuple(x for x, pattern in DIGIT_PATTERNS.items() if pattern.fullmatch(match["digits"]))
    prefix = remove_currency(match["prefix"])
    suffix = remove_currency(match["suffix"])
    has_currency = prefix + suffix != match["prefix"] + match["suffix"]
    sign = re.sub(r"(?i)[ ~\u2248<>=\u2264\u2265+]|about|approx\.?|ca?\.", "", prefix)
    if not marks or sign not in ("", "-", "(", "(-", "-(") or ("(" in sign and ")" not in suffix):
        return None
    unit = suffix.replace(")", "", sign.count("(")).strip()
    has_trailing_minus = re.fullmatch(r"%? ?- ?%?", unit) is not None
    if has_trailing_minus:
        unit = unit.replace("-", "").strip()
    if "(" in sign and unit and unit.lower().strip(".") not in {"%", *SCALES, *SCALE_SUFFIXES}:
        return None  # a remark, such as (3 players)
    is_negative = bool(sign) or has_trailing_minus
    exponent = int(match["exponent"] or 0)
    return Quantity(is_negative, match["digits"], exponent, has_currency, unit, marks)


def rewrite_bare_number(cell: str, decimal_mark: str) -> str:
    """Rewrite a number with no currency or unit, such as (1.234,5), as -1234.5."""
    quantity = parse_quantity(cell)
    if not quantity or quantity.has_currency or quantity.unit or re.search(r"[<>~\[]", cell):
        return cell
    if BARE_NUMBER.fullmatch(cell) and not (decimal_mark == "," and quantity.is_ambiguous):
        return cell
    digits = quantity.format_digits(decimal_mark)
    return f"{Decimal(digits).scaleb(quantity.exponent):f}" if quantity.exponent else digits


def get_scale(quantity: Quantity, has_scale_suffixes: bool) -> float:
    if quantity.scale_name in SCALE_SUFFIXES and (has_scale_suffixes or quantity.has_currency):
        return SCALE_SUFFIXES[quantity.scale_name]
    return SCALES.get(quantity.scale_name, 1)


def parse_number(text: str, conventions: Conventions) -> float | None:
    """Parse a number in a question or an answer."""
    if not (quantity := parse_quantity(text)):
        return None
    has_scale_suffixes = conventions.has_scale_suffixes or quantity.unit == "k"
    return quantity.compute_value(conventions.decimal_mark, get_scale(quantity, has_scale_suffixes))


def parse_quantities(cells: Sequence[str]) -> list[Quantity]:
    """Return the cells' quantities, or none if at most half of the values are quantities."""
    values = [cell for cell in cells if not MISSING_VALUE.fullmatch(cell)]
    quantities = [quantity for cell in values if (quantity := parse_quantity(cell))]
    return quantities if 2 * len(quantities) > len(values) else []


def find_decimal_marks(cells: Sequence[str], delimiter: str | None) -> set[str]:
    """Return the decimal marks that a numeric column's unambiguous cells use."""
    if is_year_column(cells):
        return set()
    quantities = parse_quantities(cells)
    marks = [x.decimal_marks[0] for x in quantities if len(x.decimal_marks) == 1]
    is_rare = 5 * len(marks) < sum(quantity.is_ambiguous for quantity in quantities)
    if "," in marks and is_rare and delimiter != ";":  # one 12,34 among many 5,678 may be a typo
        return {",", "."}
    return set(marks)


def resolve_decimal_mark(cells: Sequence[str], file_marks: set[str], delimiter: str | None) -> str:
    """Decide by the column's own cells, then by the other columns', then by the delimiter."""
    marks = find_decimal_marks(cells, delimiter) or (file_marks if delimiter else set())
    if len(marks) == 1:
        return min(marks)
    quantities = parse_quantities(cells)
    ambiguous = [quantity for quantity in quantities if quantity.is_ambiguous]
    if not ambiguous:
        return "."
    # Beside 950, the point of 1.200 is more likely a group separator than a decimal mark.
    may_group_with_points = (
        delimiter is not None
        and any(re.fullmatch(r"\d{3}", x.digits) for x in quantities)
        and any("." in x.digits and (delimiter != "," or x.digits[-1] == "0") for x in ambiguous)
    )
    has_euro_points = any(re.search(r"\u20ac ?\d+\.\d{3}|\.\d{3} ?\u20ac", x) for x in cells)
    if marks or delimiter == ";" or may_group_with_points or has_euro_points:
        raise ValueError(
            f"{ambiguous[0].digits} may be thousands or a fraction; save it without digit grouping"
        )
    return "."


def uses_scale_suffixes(cells: Sequence[str]) -> bool:
    """Whether a column's k, M and B are scales, rather than units or parts of identifiers."""
    quantities = parse_quantities(cells)
    names = {quantity.scale_name for quantity in quantities} - {""}
    if not names & SCALE_SUFFIXES.keys():
        return False
    if any(quantity.has_currency for quantity in quantities):
        return True
    if not names <= SCALES.keys() | SCALE_SUFFIXES.keys() or names == {"m", "mm"}:
        return False
    return len(names) > 1 or any(re.match(r"[kKMB]\b", quantity.unit) for quantity in quantities)


def get_unit_scales(quantities: list[Quantity]) -> dict[str, float]:
    """If a column mixes multiples of one unit, such as g and kg, map each to the base unit."""
    units = {quantity.unit for quantity in quantities}
    names = {unit: re.sub(r"(?<=\w\w)s$", "", unit.lower()) for unit in units}
    for scales in UNIT_SCALES:
        unit_scales = {unit: scales[name] for unit, name in names.items() if name in scales}
        if len(set(unit_scales.values())) > 1:
            return unit_scales
    return {}


def check_units(quantities: list[Quantity]) -> None:
    units = {quantity.unit for quantity in quantities}
    if len(units) > 1 and (units & {"CR", "DR", "Dr"}):
        raise ValueError("CR and DR may each mean a negative amount; write minus signs")
    unitless = [x for x in quantities if not x.unit and x.digits.strip("0.,")]
    if "%" in units and unitless and all(re.match(r"0?[.,]", x.digits) for x in unitless):
        raise ValueError(f"{unitless[0].digits} may be a fraction or a percentage; use one format")


def parse_fraction(cell: str) -> float | None:
    if cell.isascii() and "/" not in cell:
        return None
    if len(cell) > MAX_LENGTH or not (match := FRACTION.fullmatch(normalize_number_text(cell))):
        return None
    value = int(match["whole"] or 0) + Fraction(match["fraction"].replace("\u2044", "/"))
    return float(-value if match["sign"] else value)


def is_year_column(cells: Sequence[str]) -> bool:
    """Whether the dash of 1990- and the parentheses of (1990) are punctuation, not signs."""
    values = [cell for cell in cells if not MISSING_VALUE.fullmatch(cell)]
    if all(cell.startswith("(") for cell in values):
        values = [cell.strip("()") for cell in values]
    return all(YEARS.fullmatch(cell) for cell in values)


def parse_number_views(cells: Sequence[str], decimal_mark: str) -> Views:
    """Parse each cell as a formatted number, or else search it as free text."""
    quantities = parse_quantities(cells)
    check_units(quantities)
    has_scale_suffixes = uses_scale_suffixes(cells)
    unit_scales = {} if has_scale_suffixes else get_unit_scales(quantities)
    # 3/5 alone may be a score, but not in a column with 1 1/2 or a vulgar fraction.
    has_fractions = any(parse_fraction(x) and not re.fullmatch(r"\d+/\d+", x) for x in cells)
    swap_marks = str.maketrans(".,", ",.") if decimal_mark == "," and quantities else {}

    def parse_cell(cell: str) -> list[float]:
        if MISSING_VALUE.fullmatch(cell):
            return []
        if has_fractions and (fraction := parse_fraction(cell)) is not None:
            return [fraction]
        if quantity := parse_quantity(cell):
            scale = unit_scales.get(quantity.unit) or get_scale(quantity, has_scale_suffixes)
            return [quantity.compute_value(decimal_mark, scale)]
        if quantities and re.fullmatch(r"[-+]?(inf|Inf|Infinity)", cell):
            return [float(cell)]
        return find_numbers(normalize_value_text(cell).translate(swap_marks))

    return build_number_views([parse_cell(cell) for cell in cells])
