"""A question about a table. Implements mapo.py's `Problem` protocol."""

from functools import cached_property
from typing import Any

from .answers import Answer, deduplicate_answers, format_value, is_correct, parse_target
from .columns import Conventions, Table
from .date_formats import parse_dates
from .features import Embeddings, Features, compute_features, concatenate_features
from .language import FUNCTIONS, MAX_EXPRESSIONS
from .literals import extract_literals
from .number_formats import parse_number
from .program import Program, Scope
from .search import SearchPruner
from .text import WORD, normalize_text

MAX_WORDS = 200


class Question:
    embeddings: Embeddings  # set by the task, which encodes all questions in batches

    def __init__(self, text: str, table: Table, answers: list[str]) -> None:
        self.text = text
        self.table = table
        self.answers = answers
        self.words = WORD.findall(normalize_text(text))
        if not 0 < len(self.words) <= MAX_WORDS:
            raise ValueError(f"a question needs 1 to {MAX_WORDS} words: {text[:80]!r}")
        self.literals = extract_literals(text, table)
        self.targets = deduplicate_answers(parse_answer(x, table.conventions) for x in answers)

    @cached_property
    def handwritten_features(self) -> Features:
        return compute_features(self.words, self.table.columns, self.literals, self.embeddings)

    @cached_property
    def empty_program(self) -> Program:
        """Shared by all rollouts, so that its valid tokens are computed once."""
        return Program(Scope(self.table.columns, self.literals))

    @cached_property
    def pruner(self) -> SearchPruner:
        return SearchPruner(self.words, self.table.columns, self.targets)

    def features(self) -> Features:
        return concatenate_features(self.embeddings, self.handwritten_features)

    def start(self) -> Program:
        return self.empty_program

    def reward(self, program: Program) -> float:
        return float(program.ended and is_correct(self.targets, program.results[-1]))

    def promising(self, program: Program) -> list[int]:
        return self.pruner.select_tokens(program)

    def get_token_names(self) -> list[str]:
        return [
            *FUNCTIONS,
            "END",
            "all_rows",
            *(f"v{index}" for index in range(MAX_EXPRESSIONS)),
            *(f"[{column.name}].{column.type}" for column in self.table.columns),
            *(f'"{" ".join(self.words[literal.span])}"' for literal in self.literals),
        ]

    def show(self, program: Program) -> dict[str, Any] | None:
        if not program.ended:
            return None
        names = self.get_token_names()
        expressions = [" ".join(names[x] for x in tokens) for tokens in program.expressions]
        return {
            "question": self.text,
            "table": self.table.name,
            "program": " ".join(f"({expression})" for expression in expressions),
            "answer": [format_value(value) for value in program.results[-1]],
            "target": self.answers,
        }


def parse_answer(text: str, conventions: Conventions | None) -> Answer:
    """Parse an expected answer, which may be formatted like the cells of its spreadsheet."""
    target = parse_target(text)
    if conventions is None:
        return target
    (date,) = parse_dates([text], conventions.day_first)
    value = date or parse_number(text, conventions)
    return target if value is None else Answer(target.text, value)
