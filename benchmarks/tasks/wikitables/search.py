"""Pruning of the warm start's search. It uses the answer, so it is for training questions only."""

import re

from .answers import Answer, answers_match, parse_prediction
from .columns import Column
from .language import (
    AGGREGATIONS,
    ALL_ROWS,
    COMPARISONS,
    END,
    FILTERS,
    FIRST_COLUMN,
    FUNCTIONS,
    MATCH_FILTERS,
    PROJECTIONS,
)
from .program import Program

# The warm start tries a function only if the question has one of its words, since most other
# programs that reach the answer do so by accident. These extend the lists of the paper's authors.
DEGREE = r"\w{2,}(er|est)|more|less|most|least|best|worst|max\w*|min\w*|top"
TRIGGERS = {
    ("count",): "how|many|total|number|amount|count",
    ("sum",): r"all|combine\w*|total|sum|together|how",
    ("average",): "average|mean",
    ("same",): r"same|equal\w*|tied?|as|also|besides|other",
    ("mode",): "most|more|largest|highest|greatest|top|twice",
    ("diff",): "difference|more|than|between|after|before|apart|long",
    ("first",): "first|top|1st|earliest",
    ("last",): "last|bottom|final|latest|recent",
    ("next", "previous"): r"next|previous\w*|after|before|above|below|prior|preced\w+|follow\w*"
    r"|succe\w+|behind|ahead",
    ("argmax", "argmin"): f"{DEGREE}|first|bottom|last",
    ("maximum", "minimum"): DEGREE,
    ("filter_greater", "filter_ge"): "more|than|least|above|after|over|since|between|greater|later",
    ("filter_less", "filter_le"): "less|than|most|below|before|under|prior|top|between|first",
    ("filter_not_eq", "filter_str_contain_not_any"): "not|other|besides|another|aside|except|t",
}


class SearchPruner:
    """Selects the tokens that may lead to one question's answer with no redundant expression."""

    def __init__(self, words: list[str], columns: list[Column], targets: list[Answer]) -> None:
        self.words = words
        self.functions = set(FUNCTIONS)  # those that the question triggers
        for names, pattern in TRIGGERS.items():
            if not any(re.fullmatch(pattern, word) for word in words):
                self.functions -= set(names)
        if len(targets) != 1 or not isinstance(targets[0].value, float):
            self.functions -= set(AGGREGATIONS)
        self.answer_column_tokens = {
            token
            for token, column in enumerate(columns, FIRST_COLUMN)
            if any(
                answers_match(targets[0], parse_prediction(cell))
                for cell in set(column.cells) - {None}
            )
        }
        self.is_solvable = bool(self.answer_column_tokens or self.functions & set(AGGREGATIONS))

    def select_tokens(self, program: Program) -> list[int]:
        if program.ended or not self.is_solvable:
            return []
        pending = program.pending
        tokens = list(program.get_candidates(pending))
        if not pending:
            functions = self.select_functions(program)
            return [x for x in tokens if x == END or FUNCTIONS[x] in functions]
        function = FUNCTIONS[pending[0]]
        if function in PROJECTIONS and len(pending) == 2:
            # "more wins than X" reads X's wins, which are not the answer.
            is_threshold = function == "hop" and "than" in self.words and len(program.results) == 1
            if is_threshold and program.results[0].bit_count() == 1:
                return tokens
            return [token for token in tokens if token in self.answer_column_tokens]
        if function in FILTERS and len(pending) == 2:  # each literal is used once
            return [x for x in tokens if not any(x in used for used in program.expressions)]
        if function in FILTERS and len(pending) == 3 and program.has_values:
            source_column = program.expressions[-1][-1]
            return [token for token in tokens if token == source_column]
        if len(pending) == 1 and program.results and not program.has_values:
            return [token for token in tokens if token != ALL_ROWS or "diff" in self.functions]
        return tokens

    def select_functions(self, program: Program) -> set[str]:
        """Return the functions that may start the next expression."""
        used = [FUNCTIONS[function_token] for function_token, *_ in program.expressions]
        if program.has_values:
            is_threshold = used[0] in MATCH_FILTERS and used[1:] == ["hop"] and "than" in self.words
            return {"filter_greater", "filter_less"} if is_threshold else set()
        functions = self.functions - (set(used) - set(MATCH_FILTERS))
        if used:
            input_rows = program.get_operand(program.expressions[-1][1])
            if program.results[-1] == input_rows:
                return set()
            if not program.results[-1]:
                functions &= {"count"}
        if len(used) == 2 and set(used) <= set(FILTERS):
            functions -= set(FILTERS)
        elif len(used) == 2:  # only a program with two filters gets a fourth expression
            functions &= {*PROJECTIONS, *AGGREGATIONS}
        if not COMPARISONS.keys().isdisjoint(used) and "between" not in self.words:
            functions -= set(COMPARISONS)
        return functions
