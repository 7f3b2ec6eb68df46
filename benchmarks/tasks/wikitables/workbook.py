"""The cells of an .xlsx workbook, as text."""

import io
import re
import zipfile
from datetime import datetime, timedelta
from typing import Any

from .sheet import MAX_BYTES, Sheet, collect_rows


def format_workbook_cell(value: object, number_format: str | None) -> str:
    """Return a cell's value at full precision, with its format's percent sign or zero padding."""
    number_format = re.sub(r'"[^"]*"|\[[^\]]*\]|\\|;.*', "", number_format or "")
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if "%" in number_format:
            return f"{100 * value:.15g}%"
        case int() if value >= 0 and re.fullmatch(r"0[-0 ]*0", number_format):
            digits = f"{value:0{number_format.count('0')}d}"
            if len(digits) > number_format.count("0"):
                return digits
            return number_format.replace("0", "{}").format(*digits)
        case float():
            return f"{value:.15g}"
        case datetime():
            return str(value).removesuffix(" 00:00:00")
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
    return str(value)


def load_worksheets(content: bytes, data_only: bool) -> list[Any]:
    """Return the visible worksheets, with formulas' stored results if `data_only`."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(x.file_size for x in archive.infolist() if ".xml" in x.filename) > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES:,} bytes when uncompressed")
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(f"it is not a complete .xlsx workbook ({error})") from error
    worksheets: list[Any] = [x for x in workbook.worksheets if x.sheet_state == "visible"]
    for worksheet in worksheets:
        worksheet.reset_dimensions()  # some writers declare too few rows
    return worksheets


def parse_workbook(content: bytes) -> Sheet:
    """Read the one worksheet that holds a table. Cover and note sheets have a single column."""
    worksheets = load_worksheets(content, data_only=True)
    rows_by_title = {
        worksheet.title: collect_rows(
            [format_workbook_cell(cell.value, cell.number_format) for cell in cells]
            for cells in worksheet.iter_rows()
        )
        for worksheet in worksheets
    }
    titles = [x for x, rows in rows_by_title.items() if sum(len(y.values) > 1 for y in rows) > 1]
    titles = titles or [title for title, rows in rows_by_title.items() if rows]
    if len(titles) > 1:
        raise ValueError(f"the sheets {titles} each hold a table; save one as a file of its own")
    if not titles:
        return Sheet([], None)
    check_formula_results(content, titles[0])
    return Sheet(rows_by_title[titles[0]], None)


def check_formula_results(content: bytes, title: str) -> None:
    """Reject a workbook from a program that writes formulas but does not calculate them."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
        if not any(b"</f>" in archive.read(name) for name in names):
            return
    formula_sheet, value_sheet = (
        next(x for x in load_worksheets(content, data_only) if x.title == title)
        for data_only in (False, True)
    )
    for formulas, results in zip(formula_sheet.iter_rows(), value_sheet.iter_rows(), strict=True):
        for formula, result in zip(formulas, results, strict=True):
            # An empty result of type "str" is a calculated empty string.
            if formula.data_type == "f" and result.value is None and result.data_type == "n":
                raise ValueError(
                    f"the formula in {formula.coordinate} has no stored result; "
                    "open the workbook in a spreadsheet program and save it"
                )
