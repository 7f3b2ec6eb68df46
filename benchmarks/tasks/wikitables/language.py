"""The 23 functions of MAPO's table language: their signatures, token numbers and semantics."""

import operator
from collections import Counter
from functools import lru_cache
from typing import Any

from .columns import Column, Value
from .literals import Literal

type Result = int | tuple[Value, ...]  # a row set, or values

MAX_EXPRESSIONS = 4
COMPARISONS = {
    "filter_greater": operator.gt,
    "filter_ge": operator.ge,
    "filter_less": operator.lt,
    "filter_le": operator.le,
}
MATCH_FILTERS = ("filter_eq", "filter_str_contain_any")
NEGATED_FILTERS = ("filter_not_eq", "filter_str_contain_not_any")
FILTERS = (*MATCH_FILTERS, *NEGATED_FILTERS, *COMPARISONS)  # rows, literal, column -> rows
POSITIONAL_FUNCTIONS = ("first", "last", "next", "previous")  # rows -> rows
ROW_SELECTORS = ("argmax", "argmin", "same")  # rows, column -> rows
PROJECTIONS = ("hop", "mode", "maximum", "minimum")  # rows, column -> values
AGGREGATIONS = ("count", "sum", "average", "diff")  # these end the program
FUNCTIONS = (*FILTERS, *POSITIONAL_FUNCTIONS, *ROW_SELECTORS, *PROJECTIONS, *AGGREGATIONS)
ARITY = (
    dict.fromkeys(FUNCTIONS, 2)
    | dict.fromkeys([*FILTERS, "diff"], 3)
    | dict.fromkeys([*POSITIONAL_FUNCTIONS, "count"], 1)
)
ACCEPTED_COLUMN_TYPES = (
    dict.fromkeys(["argmax", "argmin", "maximum", "minimum"], ("number", "number2", "date"))
    | dict.fromkeys(["sum", "average", "diff"], ("number", "number2"))
    | dict.fromkeys(["hop", "mode", "same"], ("text", "number", "number2"))
)

# Token numbers: the functions, END, ALL_ROWS, the variables, a table's columns, then the literals.
FUNCTION_TOKENS = {name: token for token, name in enumerate(FUNCTIONS)}
END = len(FUNCTIONS)
ALL_ROWS = END + 1
FIRST_VARIABLE = ALL_ROWS + 1
FIRST_COLUMN = FIRST_VARIABLE + MAX_EXPRESSIONS


@lru_cache(2**14)
def get_row_indices(rows: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(bin(rows))) if bit == "1"]


def cell_matches(function: str, column_type: str, key: Any, value: Any) -> bool:
    if column_type == "text":
        return f" {value} " in key
    if column_type == "date":  # compare only the fields that both dates have
        shared_fields = [pair for pair in zip(key, value, strict=False) if all(pair)]
        if not shared_fields:
            return False
        key, value = zip(*shared_fields, strict=True)
    return COMPARISONS.get(function, operator.eq)(key, value)


def get_matching_rows(function: str, literal: Literal, column: Column) -> int:
    """Return the rows of the whole table that pass a filter, before any negation."""
    is_comparison = function in COMPARISONS
    cache_key = (function, column) if is_comparison else column
    rows = literal.row_cache.get(cache_key)
    if rows is None:
        rows = 0
        quantifier = all if is_comparison else any
        if literal_values := literal.get_values(column.type):
            for index in get_row_indices(column.non_null_rows):
                key = column.keys[index]
                if quantifier(cell_matches(function, column.type, key, x) for x in literal_values):
                    rows |= 1 << index
        literal.row_cache[cache_key] = rows
    return rows


def execute_function(function: str, rows: int, arguments: list[Any], all_rows: int) -> Result:
    """Apply `function` to `rows` and its remaining `arguments`, of which a column is the last."""
    match function:
        case "first":
            return rows & -rows
        case "last":
            return 1 << rows.bit_length() >> 1
        case "next":
            return rows << 1 & all_rows
        case "previous":
            return rows >> 1
        case "count":
            return (float(rows.bit_count()),)
    if function in FILTERS:
        matching_rows = get_matching_rows(function, *arguments)
        return rows & (~matching_rows if function in NEGATED_FILTERS else matching_rows)

    column = arguments[-1]
    indices = get_row_indices(rows & column.non_null_rows)
    values = [column.cells[index] for index in indices]
    match function:
        case "hop":
            return tuple(dict.fromkeys(values))
        case "mode":
            counts = Counter(values)
            max_count = max(counts.values())
            return tuple(value for value, count in counts.items() if count == max_count)
        case "maximum":
            return (max(values),)
        case "minimum":
            return (min(values),)
        case "argmax" | "argmin":
            extremum = max(values) if function == "argmax" else min(values)
            return sum(1 << index for index in indices if column.cells[index] == extremum)
        case "same":
            row_key = column.keys[indices[0]]
            return sum(1 << i for i, key in enumerate(column.keys) if key == row_key) & ~rows
        case "diff":
            other_row, _ = arguments
            return (abs(values[0] - column.cells[get_row_indices(other_row)[0]]),)
        case "sum":
            return (sum(values),)
        case "average":
            return (sum(values) / len(values),)
    raise NotImplementedError(function)
