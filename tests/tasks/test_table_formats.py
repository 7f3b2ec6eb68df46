"""Numbers, dates and identifiers as spreadsheets format them, in cells, questions and answers."""

import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onefile_rl.tasks.wikitables.answers import format_value
from onefile_rl.tasks.wikitables.question import Question
from onefile_rl.tasks.wikitables.spreadsheet import read_spreadsheet


def read_column(cells, name="Value", delimiter=",", other_cells=None):
    """Write the |-separated `cells` as a table's second column, and read the table."""
    columns = [[name, *cells.split("|")]]
    if other_cells:
        columns.append(["Other", *other_cells.split("|")])
    with Path("table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            zip(["Name", *"ABCDEFGHIJKL"], *columns, strict=False)
        )
    return read_spreadsheet(Path("table.csv"), "table.csv")


def get_views(table):
    return {column.type: column.cells for column in table.columns if column.index == 1}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("$1,200|-$300|$100", [1200, -300, 100]),
        ("$-3|($4)|$(5.50)|$6-|- $7|-US$8|$ -", [-3, -4, -5.5, -6, -7, -8, 0]),
        ("(1,200)|300-|\u2212400|+5|(6%)", [-1200, -300, -400, 5, -6]),
        ("USD -3|-CHF 4|CHF-1'234.50|(5 EUR)|Rs. 6|R$ 7", [-3, -4, -1234.5, -5, 6, 7]),
        ("1.234,50 \u20ac|999,00 \u20ac|-12,50 \u20ac|12,- \u20ac", [1234.5, 999, -12.5, 12]),
        ("1,50|1,95|1.234,50", [1.5, 1.95, 1234.5]),
        ("1,234|0,5|2.000", [1.234, 0.5, 2000]),
        ("1.234.567|2.000", [1234567, 2000]),
        ("1,234|2,000|3", [1234, 2000, 3]),
        ("1.234|2.001|3", [1.234, 2.001, 3]),
        ("1 234,5|1\u00a0000|2\u202f000,25 kr", [1234.5, 1000, 2000.25]),
        ("1\u2019234.5|\u20b912,34,567|.5|-.25", [1234.5, 1234567, 0.5, -0.25]),
        ("0.001|1e-05|0.01|-1.5E+03|2 \u00d7 10\u207b\u00b3", [1e-3, 1e-5, 0.01, -1500, 2e-3]),
        ("1,5E-03|2,25E+2", [0.0015, 225]),
        ("$1.2B|$900M|$3 million|($1.1m)|$2bn|$5k", [1.2e9, 9e8, 3e6, -1.1e6, 2e9, 5e3]),
        ("900K|1.2M|15|1T", [9e5, 1.2e6, 15, 1e12]),
        ("1,2 Mrd. \u20ac|900 Mio. \u20ac|5 Tsd. \u20ac", [1.2e9, 9e8, 5e3]),
        ("2 crore|50 lakh|3\u4e07|1 trillion", [2e7, 5e6, 3e4, 1e12]),
        ("100 m|400m", [100, 400]),
        ("12A|12B|14K", [12, 12, 14]),
        ("900 m|1.2 km", [900, 1200]),
        ("900 MB|1.2 GB", [9e8, 1.2e9]),
        ("45 mins|2 hours", [2700, 7200]),
        ("12.5%|-3 %|100%", [12.5, -3, 100]),
        ("1 1/2|3/4|2\u00bc|3", [1.5, 0.75, 2.25, 3]),
        ("\uff11\uff12|100\u00b9|about 5|<3|7[a]", [12, 100, 5, 3, 7]),
        ("1|#DIV/0!|n/a|NaN||inf|2", [1, None, None, None, None, float("inf"), 2]),
        ("1990-|1985\u20131989|1969,1978", [1990, 1985, 1969]),
        ("1969,1978|1980 (shared)", [1969, 1980]),
        ("(1979)|(1995)", [1979, 1995]),
        ("BMD-1|Alien (1979)|(3 players)", [1, 1979, 3]),
        ("2009-10|2010-11", [2009, 2010]),
        ("9:30 AM|1:00 PM|12:15 a.m.|12:30pm|7 PM|14:00", [9.5, 13, 0.25, 12.5, 19, 14]),
        ("09:30:00|18:00:00", [9.5, 18]),
        ("59:30|1:02:00", [59.5, 62]),
    ],
)
def test_number_formats(cells, expected):
    assert get_views(read_column(cells))["number"] == expected


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from(["en_US", "de_DE", "de_CH", "fr_FR", "en_IN", "pt_BR", "sv_SE", "nl_NL"]),
    st.sampled_from(["USD", "EUR", "GBP", "CHF", "INR", "BRL"]),
    st.sampled_from(["standard", "accounting"]),
)
def test_locale_currency_formats_round_trip(cents, locale, currency, format_type):
    from babel.numbers import format_currency

    amounts = [amount / 100 for amount in cents]
    cells = [format_currency(x, currency, locale=locale, format_type=format_type) for x in amounts]
    assert get_views(read_column("|".join(cells)))["number"] == amounts


@pytest.mark.parametrize(
    "cells",
    [
        "2024-03-15|2023-01-02",
        "2024/3/15|2023.01.02",
        "15/03/2024|02/01/2023",
        "3/15/24|1/2/23",
        "15.03.2024|2. 1. 2023",
        "15-MAR-24|02JAN2023",
        "15/Mar/2024|2 Jan 23",
        "Friday, March 15, 2024|Mon 2nd Jan 2023",
        "15. M\u00e4rz 2024|2 de enero de 2023",
        "15 mars 2024|2 janv. 2023",
        "2024\u5e743\u670815\u65e5|2023\u5e741\u67082\u65e5",
        "2024-03-15T00:00:00|2023-01-02 12:00 AM",
        "45366|44928",
        "20240315|20230102",
    ],
)
def test_date_formats(cells):
    assert get_views(read_column(cells, "Due date"))["date"] == [(2024, 3, 15), (2023, 1, 2)]


@pytest.mark.parametrize("cells", ["2024-03|2023-01", "Mar-24|Jan-23", "03/2024|January 2023"])
def test_month_formats(cells):
    assert get_views(read_column(cells))["date"] == [(2024, 3, 0), (2023, 1, 0)]


@pytest.mark.parametrize(
    "cells",
    [
        "2024-03-15T09:30:00|2024-03-15T13:00:00",
        "3/15/2024 9:30 AM|3/15/2024 1:00 PM",
        "15.03.2024, 09:30 Uhr|15.03.2024, 13:00 Uhr",
        "March 15, 2024 at 9:30am|1 p.m. 15 March 2024",
        "Fri Mar 15 09:30:00 2024|Fri, 15 Mar 2024 13:00:00 GMT",
        "2024-03-16T00:30:00+15:00|2024-03-15T13:00:00.000Z",
        "2024-03-15 11:30 GMT+2|2024-03-15 09:00 EDT",
    ],
)
def test_dates_keep_their_times(cells):
    dates = get_views(read_column(cells))["date"]
    assert list(map(format_value, dates)) == ["2024-03-15 09:30:00", "2024-03-15 13:00:00"]
    assert dates == sorted(dates)


def test_numbers_are_not_serial_dates_under_other_names():
    assert get_views(read_column("45366|44928", "Sales to date")) == {"number": [45366, 44928]}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Zip", "02134|00501|94110"),
        ("Account", "12345678901234567890|12345678901234567891"),
        ("Barcode", "4006381333931|4006381333932"),
        ("Contact", "+442079460000|+442079460001"),
        ("SKU", "12E3|7M|5K"),
        ("Version", "1.10|1.9|2.0"),
    ],
)
def test_every_view_of_an_identifier_prints_it_as_written(name, cells):
    views = get_views(read_column(cells, name))
    assert {"|".join(map(format_value, values)) for values in views.values()} == {cells}


def test_excel_text_guards_are_removed():
    assert get_views(read_column('="02134"|\'00501'))["text"] == ["02134", "00501"]


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        ("03/04/2001|05/06/2001", ",", "03/04/2001 may be day or month first"),
        ("03/04/2001 9:30 PM", ",", "03/04/2001 may be day or month first"),
        ("13/04/2001|04/13/2001|03/04/2001", ",", "03/04/2001 may be day or month first"),
        ("1,234|5", ";", "1,234 may be thousands or a fraction"),
        ("1.234|950", "\t", "1.234 may be thousands or a fraction"),
        ("1.200|950", ",", "1.200 may be thousands or a fraction"),
        ("\u20ac1.234|\u20ac5", ",", "1.234 may be thousands or a fraction"),
        ("1,5|2.5|1,234", ",", "1,234 may be thousands or a fraction"),
        ("6,120|" * 6 + "12,34", ",", "6,120 may be thousands or a fraction"),
        ("5 CR|7 DR", ",", "CR and DR may each mean a negative amount"),
        ("50%|0.75", ",", "0.75 may be a fraction or a percentage"),
    ],
)
def test_ambiguous_column_is_rejected_by_name(cells, delimiter, message):
    with pytest.raises(ValueError, match=f"table.csv: in column Value, {message}"):
        read_column(cells, delimiter=delimiter)


@pytest.mark.parametrize(
    ("cells", "other_cells", "column_type", "expected"),
    [
        ("1.234|5", "1,5|2", "number", [1234, 5]),
        ("1.234|5", "1.5|2", "number", [1.234, 5]),
        ("1.234|0.5", "1,5|2", "number", [1.234, 0.5]),
        ("03/04/2001", "25/12/2001", "date", [(2001, 4, 3)]),
        ("03/04/2001", "12/25/2001", "date", [(2001, 3, 4)]),
        ("03/04/2001", "1,5", "date", [(2001, 4, 3)]),
    ],
)
def test_other_columns_resolve_only_a_column_without_evidence(
    cells, other_cells, column_type, expected
):
    table = read_column(cells, delimiter=";", other_cells=other_cells)
    assert get_views(table)[column_type] == expected


@pytest.mark.parametrize(
    ("cells", "phrase", "expected"),
    [
        ("$1.2B|$900M", "$1B", 1e9),
        ("$1.2B|$900M", "1.1 billion", 1.1e9),
        ("100 m|400 m", "200m", 200),
        ("-$300|$100", "-$200", -200),
        ("-300|100", "-200", -200),
        ("0.001|1e-05", "1e-04", 1e-4),
        ("1,50|1,95", "1,75", 1.75),
        ("9:30 AM|1:00 PM", "12:30 pm", 12.5),
        ("9:30 AM|1:00 PM", "2pm", 14),
        ("25/12/2001|01/02/2001", "03/04/2001", (2001, 4, 3)),
        ("2024-03-15 09:30|2024-03-15 13:00", "March 15, 2024 at 1 am", (2024, 3, 15, 3601)),
    ],
)
def test_question_values_follow_the_table_formats(cells, phrase, expected):
    question = Question(f"which is over {phrase}?", read_column(cells), [])
    assert [x for y in question.literals for x in y.numbers + y.dates] == [expected]


@pytest.mark.parametrize(
    ("cells", "answer", "expected"),
    [
        ("-$300|$100", "-$200", -200),
        ("$1.2B|$900M", "$2.1B", 2.1e9),
        ("1,50|1,95", "3,45 \u20ac", 3.45),
        ("25/12/2001|01/02/2001", "01/02/2001", (2001, 2, 1)),
    ],
)
def test_expected_answers_follow_the_table_formats(cells, answer, expected):
    (target,) = Question("what?", read_column(cells), [answer]).targets
    assert target.value == expected
