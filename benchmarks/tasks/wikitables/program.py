"""A program's state, and the tokens that may come next.

A program is a series of expressions, `function arguments`, each of which binds a new variable.
Every variable must be used, so an expression takes the last one, except to find the second row of
a `diff`. Nothing in this file depends on a question's answer.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from .columns import Column
from .language import (
    ACCEPTED_COLUMN_TYPES,
    AGGREGATIONS,
    ALL_ROWS,
    ARITY,
    COMPARISONS,
    END,
    FILTERS,
    FIRST_COLUMN,
    FIRST_VARIABLE,
    FUNCTION_TOKENS,
    FUNCTIONS,
    MATCH_FILTERS,
    MAX_EXPRESSIONS,
    PROJECTIONS,
    execute_function,
    get_matching_rows,
)
from .literals import Literal, make_literal

FILTER_TOKENS = [FUNCTION_TOKENS[name] for name in FILTERS]
FINAL_TOKENS = [FUNCTION_TOKENS[name] for name in PROJECTIONS + AGGREGATIONS]
BRANCH_FUNCTIONS = {*MATCH_FILTERS, "first", "last", "argmax", "argmin"}
ANY_SIZE_FUNCTIONS = {"hop", "count", *COMPARISONS}

type Tokens = tuple[int, ...]


class Scope:
    """The operands that all programs for one question share."""

    def __init__(self, columns: list[Column], literals: list[Literal]) -> None:
        self.all_rows = (1 << len(columns[0].cells)) - 1
        self.columns = dict(enumerate(columns, FIRST_COLUMN))
        self.literals = dict(enumerate(literals, FIRST_COLUMN + len(columns)))
        self.operands: dict[int, Any] = {ALL_ROWS: self.all_rows, **self.columns, **self.literals}


class Program:
    """An immutable, possibly unfinished program. Implements mapo.py's `State` protocol."""

    __slots__ = ("ended", "expressions", "literal", "pending", "results", "scope", "valid_cache")

    def __init__(
        self,
        scope: Scope,
        expressions: tuple[Tokens, ...] = (),
        results: tuple[Any, ...] = (),
        pending: Tokens = (),
        ended: bool = False,
    ) -> None:
        self.scope = scope
        self.expressions = expressions  # the finished ones
        self.results = results  # one for each finished expression
        self.pending = pending  # the tokens of the unfinished expression
        self.ended = ended
        self.literal: Literal | None = None  # the last result as a filter's operand, once used
        self.valid_cache: list[int] | None = None

    def then(self, token: int) -> Program:
        pending = (*self.pending, token)
        if token == END or not is_complete(pending):
            return Program(self.scope, self.expressions, self.results, pending, token == END)
        function = FUNCTIONS[pending[0]]
        rows, *arguments = map(self.get_operand, pending[1:])
        results = (*self.results, execute_function(function, rows, arguments, self.scope.all_rows))
        ended = function in AGGREGATIONS or len(results) == MAX_EXPRESSIONS
        return Program(self.scope, (*self.expressions, pending), results, (), ended)

    @property
    def binds(self) -> int:
        """The variable that the last token has defined, or -1."""
        return -1 if self.pending else len(self.results) - 1

    @property
    def seen(self) -> list[bool]:
        """The policy's observation: the type and size of the last result."""
        result = self.results[-1] if self.results else ()
        row_count = result.bit_count() if isinstance(result, int) else -1
        value_count = len(result) if isinstance(result, tuple) else 0
        return [
            row_count == 0,
            row_count == 1,
            row_count == 2,
            row_count > 2,
            result == self.scope.all_rows,
            value_count == 1,
            value_count > 1,
            not self.pending,
        ]

    @property
    def valid(self) -> list[int]:
        """The tokens from which the current expression can be finished."""
        if self.valid_cache is None:
            tokens = () if self.ended else self.get_candidates(self.pending)
            self.valid_cache = [x for x in tokens if self.can_finish((*self.pending, x))]
        return self.valid_cache

    @property
    def has_values(self) -> bool:
        """Whether the last result is values, rather than a row set."""
        return bool(self.results) and isinstance(self.results[-1], tuple)

    @property
    def has_second_branch(self) -> bool:
        """Whether the last expression left a row set unused, which only `diff` can consume."""
        if len(self.results) < 2:
            return False
        return isinstance(self.results[-2], int) and self.expressions[-1][1] == ALL_ROWS

    def get_operand(self, token: int) -> Any:
        """Return the row set, literal or column that `token` stands for."""
        if not FIRST_VARIABLE <= token < FIRST_COLUMN:
            return self.scope.operands[token]
        result = self.results[token - FIRST_VARIABLE]
        if isinstance(result, int):
            return result
        if self.literal is None:
            self.literal = make_literal(result, self.scope.columns[self.expressions[-1][-1]])
        return self.literal

    def can_finish(self, pending: Tokens) -> bool:
        if pending[0] == END or is_complete(pending):
            return True
        return any(self.can_finish((*pending, token)) for token in self.get_candidates(pending))

    def get_candidates(self, pending: Tokens) -> Iterable[int]:
        """Return the tokens that fit the next position, even if no later position can be filled."""
        if not pending:
            return self.get_function_tokens()
        function = FUNCTIONS[pending[0]]
        last_variable = FIRST_VARIABLE + len(self.results) - 1
        if function == "diff" and len(pending) < 3:
            if not self.has_second_branch:
                return ()
            first_row, second_row = self.results[-2:]
            if second_row.bit_count() != 1 or first_row == second_row:
                return ()
            return [last_variable - 1 if len(pending) == 1 else last_variable]
        if len(pending) == 1:
            return self.get_row_tokens(function, last_variable)
        if function in FILTERS and len(pending) == 2:
            return [last_variable] if self.has_values else self.scope.literals
        return self.iterate_column_tokens(function, pending)

    def get_function_tokens(self) -> Iterable[int]:
        is_last_expression = len(self.results) == MAX_EXPRESSIONS - 1
        if self.has_values:
            return [END] if is_last_expression else [*FILTER_TOKENS, END]
        if self.has_second_branch:
            return [FUNCTION_TOKENS["diff"]]
        return FINAL_TOKENS if is_last_expression else FUNCTION_TOKENS.values()

    def get_row_tokens(self, function: str, last_variable: int) -> list[int]:
        if not self.results or self.has_values:
            tokens = [ALL_ROWS]
        elif function in BRANCH_FUNCTIONS and self.results[-1].bit_count() == 1:
            tokens = [last_variable, ALL_ROWS]  # ALL_ROWS starts the second branch of a diff
        else:
            tokens = [last_variable]
        all_rows = self.scope.all_rows
        return [x for x in tokens if accepts_rows(function, self.get_operand(x), all_rows)]

    def iterate_column_tokens(self, function: str, pending: Tokens) -> Iterator[int]:
        rows = self.get_operand(pending[1])
        columns = self.scope.columns.items()
        if function in FILTERS:
            literal = self.get_operand(pending[2])
            return (x for x, column in columns if can_filter(function, rows, literal, column))
        other_rows = self.results[-1] if function == "diff" else rows
        return (
            token
            for token, column in columns
            if column.type in ACCEPTED_COLUMN_TYPES[function]
            and column.non_null_rows & rows
            and column.non_null_rows & other_rows
        )


def is_complete(expression: Tokens) -> bool:
    return len(expression) > ARITY[FUNCTIONS[expression[0]]]


def accepts_rows(function: str, rows: int, all_rows: int) -> bool:
    if function in ("next", "previous"):
        return rows != all_rows and bool(execute_function(function, rows, [], all_rows))
    if function == "same":
        return rows.bit_count() == 1
    return function in ANY_SIZE_FUNCTIONS or rows.bit_count() >= 2


def can_filter(function: str, rows: int, literal: Literal, column: Column) -> bool:
    """A comparison needs only the right types. The other filters need a row that matches."""
    if (column.type == "text") != ("_str_" in function):
        return False
    if function in COMPARISONS:
        return bool(literal.get_values(column.type) and rows & column.non_null_rows)
    return bool(rows & get_matching_rows(function, literal, column))
