"""Spreadsheet files: encodings, delimiters, workbooks, headers, totals rows and size limits."""

from datetime import datetime
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onefile_rl.tasks.wikitables.spreadsheet import read_spreadsheet

HEADER = "Name,Gold,Day\n"
BODY = "Jos\u00e9,1234.5,2001-05-13\nAnn,2,2001-06-01\n"
CLEAN = HEADER + BODY
CLEAN_COLUMNS = [
    ("Name", ["Jos\u00e9", "Ann"]),
    ("Gold", [1234.5, 2]),
    ("Day", ["2001-05-13", "2001-06-01"]),
    ("Day", [(2001, 5, 13), (2001, 6, 1)]),
]
WORKBOOK_ROWS = [
    ["Name", "Gold", "Day"],
    ["Jos\u00e9", 1234.5, datetime(2001, 5, 13)],
    ["Ann", 2, datetime(2001, 6, 1)],
]


def read_columns(path):
    return [(column.name, column.cells) for column in read_spreadsheet(Path(path), path).columns]


def read_csv(text, encoding="utf-8"):
    Path("table.csv").write_bytes(text.encode(encoding))
    return read_columns("table.csv")


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    return workbook


def read_workbook(workbook):
    workbook.save("table.xlsx")
    return read_columns("table.xlsx")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_encodings(encoding):
    assert read_csv(CLEAN, encoding) == CLEAN_COLUMNS


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\u00e9", "e\u0301"),
        CLEAN.replace("Ann", '"Ann" '),
        CLEAN.replace("Ann", "\x1b[32mAnn\x1b[0m\0"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace("\nAnn", "\n" + HEADER + "Ann"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        f"```csv\n{CLEAN}```",
        "|" + (HEADER + "---,---,---\n" + BODY).replace(",", "|").replace("\n", "|\n|"),
        "Medals\n\n" + CLEAN,
        '"Medals, by nation",,\n,Draft,\n' + CLEAN,
        "Medals, by nation;;\n;;\n" + CLEAN.replace(",", ";").replace("1234.5", "1.234,5"),
        "# Exported: 2020-11-17\n# Source: a, b\n" + CLEAN,
        "Account:,123\nPrinted,2020-11-17\n" + CLEAN,
        "Details,Values,\n" + CLEAN,
        CLEAN + "\nAll figures are provisional.\n",
        HEADER + ",-,\n" + BODY,
        CLEAN + "Total,1236.5,\n\nSource: the organisers,,\n",
    ],
)
def test_layout_variant_equals_clean_file(text):
    assert read_csv(text) == CLEAN_COLUMNS


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Name,Q1,,\nAnn,1,2,3\nBob,4,5,6\nCy,7,8,9", ["Name", "Q1", "", ""]),
        ("Name,Q1,,\nAnn,1,,\nBob,4,5,6\nCy,7,8,9", ["Name", "Q1", "", ""]),
        ("Name,Q1,,\nAnn,,,\nBob,4,5,6\nCy,7,8,9", ["Name", "Q1", "", ""]),
        ("Report\nBy Acme, Inc.\n\nName,Gold\nAnn,1\nBob,2\nCy,3", ["Name", "Gold"]),
        ("Name,,,\nAnn,1,2,3\nBob,4,5,6\nCy,7,8,9", ["Name", "", "", ""]),
        ("Report\n\nName,Q1,,\nAnn,1,2,3\nBob,4,5,6\nCy,7,8,9", ["Name", "Q1", "", ""]),
        (",Gold\nAnn,1\nBob,2\nCy,3", ["", "Gold"]),
        (",City\nAnn,Lima\nBob,Oslo\nCy,Rome", ["", "City"]),
        ("Staff\nName,City\nAnn,Lima\nBob,Oslo\nCy,Rome", ["Name", "City"]),
        ("Sales,,\nName,2023,2024\nAnn,1,2\nBob,4,5\nCy,7,8", ["Name", "2023", "2024"]),
        ("Name,2024-01-31\nAnn,1\nBob,4\nCy,7", ["Name", "2024-01-31"]),
        (
            "Name,A,,B,\n,x,y,x,y\nAnn,1,2,3,4\nBob,1,2,3,4\nCy,1,2,3,4",
            ["Name", "A x", "A y", "B x", "B y"],
        ),
        ("Golf,,,\nName,1,2,Total\nAnn,1,2,3\nBob,4,5,9\nCy,1,1,2", ["Name", "1", "2", "Total"]),
        ("Name,Mass\n,kg\nAnn,1\nBob,4\nCy,7", ["Name", "Mass kg"]),
        ("Name,Gold\nAnn,n/a\nBob,4\nCy,7", ["Name", "Gold"]),
        ("Name,Gold,Note\nAnn,,\nBob,4,\nCy,,", ["Name", "Gold", "Note"]),
        ("Name\nAnn\nBob\nCy", ["Name"]),
    ],
)
def test_header_and_every_data_row_are_kept(text, names):
    columns = read_csv(text)
    assert columns[0][1] == ["Ann", "Bob", "Cy"]
    table = read_spreadsheet(Path("table.csv"), "table")
    assert table.header == names


@pytest.mark.parametrize(
    "rows",
    [
        "Alien,100\nHeat,180\nTotal,280",
        "Alien,100\nHeat,180\nTOTAL (2 films),$280.00",
        "Alien,100\nHeat,180\nTotal Gross:,280",
        "Alien,100\nHeat,180\nAll films,280",
        "Alien,100\nHeat,180\nGesamt,280",
        "Alien,100\nHeat,180\nGrand total,999",
        "Alien,100\nHeat,180\n,280",
        "Alien,100\nHeat,180\nTotal,",
        "Alien,100\nHeat,180\nTotal,280\nAverage,140",
        "Total,280\nAlien,100\nHeat,180",
        "Alien,100\nSubtotal,100\nHeat,180\nSubtotal,180\nTotal,280",
        "Alien,100\nHorror Total,100\nHeat,180\nCrime Total,180\nGrand Total,280",
    ],
)
def test_totals_rows_are_excluded(rows):
    assert read_csv("Film,Gross\n" + rows) == [("Film", ["Alien", "Heat"]), ("Gross", [100, 180])]


@pytest.mark.parametrize(
    "row", ["Total Recall,260", "Total Recall,", "Total,150", "Sum 41,90", "Mean Girls,140", ",5"]
)
def test_data_row_that_resembles_a_total_is_kept(row):
    (_, names), *_ = read_csv(f"Name,Gross\nAlien,100\nHeat,180\n{row}")
    assert names == ["Alien", "Heat", row.split(",")[0] or None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"a","b"\n"say \\"hi\\", Al","x\\\\y"', ['say "hi", Al', "x\\y"]),
        ('"a","b"\n"say ""hi"", Al","C:\\"', ['say "hi", Al', "C:\\"]),
        ('a,b\n"two\nlines",6" nail', ["two\nlines", '6" nail']),
    ],
)
def test_quote_escapes(text, expected):
    Path("table.csv").write_text(text)
    assert read_spreadsheet(Path("table.csv"), "table").rows == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header and at least one row"),
        ("a,b\n", "needs a header and at least one row"),
        ("a,b\n1,2\n1,2,3\n", "row 3 has more cells than the header"),
        ('a,b\nx,"1\ny,2\n', "row 2 has an unclosed quote"),
        ("Ann,1,2\nBob,3,4\n", "row 1 holds values .* the header may be missing"),
        ("Name,City,,\nAnn,Lima,x,y\nBob,Oslo,x,y\n", "the header may be row 1 .* or row 2"),
        ("Name,,\nAnn,x,y\nBob,z,w\n", "the header may be row 1 .* or row 2"),
        ("Name,Gold\n\nAnn,absent\nBob,1\n", "the header may be row 1 .* or row 3"),
        ("a,b\nx,1\ny,2\n\nc,d\nz,3\n", "row 5 looks like the header of a second table"),
        ("a,b\nx,1\ny,2\nTotal,9\n", r'row 4 \("Total"\) may be a totals row or data'),
        ("a,b\nx,1\ny,2\nTotal Recall,3\n", r'row 4 \("Total Recall"\) may be a totals row'),
        ("a,b\n" + "1,2\n" * 10_001, "over 10,000 rows"),
        ("a,b\n" + "1,2\n" * 20_000 + '"', "over 10,000 rows"),  # the rest is never parsed
        ("a," * 101 + "\n" + "1," * 101, "or 100 columns"),
        ("\0\0\1\2", "not a text file"),
        ("PK\3\4 truncated", r"not a complete \.xlsx workbook"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_or_ambiguous_file_is_rejected(text, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        read_csv(text)


CELLS = ["", "a", "Total", "1", "1,5", "(2)", "$-", "2001", "1/2/03", "9:30 PM", "007", "-", "x:"]


@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=3), max_size=5))
def test_any_file_is_read_or_rejected_by_name(rows):
    try:
        columns = read_csv("\n".join(map(";".join, rows)))
    except ValueError as error:
        assert str(error).startswith("table.csv: ")
    else:
        assert len({len(cells) for _, cells in columns}) == 1


def test_workbook_with_cover_sheet_and_offset_table_equals_clean_file():
    rows = [[], [None, "Medals"], *([None, *row] for row in WORKBOOK_ROWS)]
    assert read_workbook(build_workbook(Cover=[["Read me"]], Data=rows)) == CLEAN_COLUMNS


def test_workbook_number_formats():
    workbook = build_workbook(Data=[["Zip", "Share", "Mass"], [2134, 0.07, 1.234], [1, 1, 950]])
    for zip_code, share, _ in workbook["Data"].iter_rows(min_row=2):
        zip_code.number_format = "00000"
        share.number_format = "0%"
    columns = read_workbook(workbook)
    assert ("Zip", ["02134", "00001"]) in columns
    assert ("Share", [7, 100]) in columns
    assert ("Mass", [1.234, 950]) in columns


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"A": WORKBOOK_ROWS, "B": WORKBOOK_ROWS}, r"the sheets \['A', 'B'\] each hold a table"),
        ({"A": [["a", "b"], [1, "=A2*2"]]}, "the formula in B2 has no stored result"),
    ],
)
def test_ambiguous_workbook_is_rejected(sheets, message):
    with pytest.raises(ValueError, match=message):
        read_workbook(build_workbook(**sheets))
