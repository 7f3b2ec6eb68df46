"""A split's questions and tables, from the release or from a user's directory."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from . import release
from .columns import Table
from .files import DataPath, read_sheet
from .number_formats import rewrite_bare_number
from .spreadsheet import read_spreadsheet

FIELDS = ("question", "table", "answer")
RELEASE_FIELDS = {"utterance": "question", "context": "table", "targetvalue": "answer"}


class Example(NamedTuple):
    question: str
    table_name: str
    answers: list[str]


def open_directory(path: Path) -> DataPath:
    if not (path.is_dir() or zipfile.is_zipfile(path)):
        raise ValueError(f"{path} is not a directory or a complete zip file")
    root: DataPath = path if path.is_dir() else zipfile.Path(path)
    return root / "WikiTableQuestions" if (root / "WikiTableQuestions").exists() else root


def find_question_file(root: DataPath, split: str) -> DataPath:
    paths = {path.name.lower(): path for path in root.iterdir()}
    names = [f"{split}.{extension}" for extension in ("csv", "tsv", "xlsx")]
    return next((paths[name] for name in names if name in paths), root / f"{split}.csv")


def parse_examples(path: DataPath, rows: list[list[str]]) -> list[Example]:
    """Parse the rows below the first that names all of FIELDS."""
    remaining_rows = iter(rows)
    for row in remaining_rows:
        header = [RELEASE_FIELDS.get(cell.lower(), cell.lower()) for cell in row]
        if set(FIELDS) <= set(header):
            break
    else:
        raise ValueError(f"{path} needs the columns question, table and answer")
    examples = []
    for row in remaining_rows:
        if any(row[len(header) :]):
            raise ValueError(f"{path} has a row with more cells than its header: {row}")
        record = dict(zip(header, row, strict=False))
        if not all(record.get(field) for field in FIELDS):
            raise ValueError(f"{path} has a row that lacks its question, table or answer: {row}")
        examples.append(Example(record["question"], record["table"], record["answer"].split("|")))
    return examples


def normalize_answer(answer: str, decimal_mark: str) -> str:
    """Rewrite a number with a decimal point, as the table's cells are."""
    is_number = re.fullmatch(r"[-+]?[\d.,]+", answer)
    return rewrite_bare_number(answer, decimal_mark) if is_number else answer


def load_split(path: Path, split: str) -> tuple[list[Example], dict[str, Table]]:
    """Return a split's examples, and the tables that they name."""
    root = open_directory(path)
    is_release = release.is_release(root)
    if is_release:
        question_path = root / release.SPLIT_PATHS[split]
        rows = release.read_tsv(question_path)
    else:
        question_path = find_question_file(root, split)
        rows = [row.cells for row in read_sheet(question_path).rows]
    examples = parse_examples(question_path, rows)
    tables = {
        name: release.read_table(root, name) if is_release else read_spreadsheet(root / name, name)
        for name in sorted({example.table_name for example in examples})
    }
    for _, table_name, answers in examples:
        if conventions := tables[table_name].conventions:
            answers[:] = [normalize_answer(x.strip(), conventions.decimal_mark) for x in answers]
        else:
            answers[:] = map(release.unescape_text, answers)
    return examples, tables
