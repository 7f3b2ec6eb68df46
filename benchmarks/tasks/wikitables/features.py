"""The policy's inputs: word vectors, and hand-written features that link words to columns.

Stored policies depend on the order and meaning of every feature.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .columns import COLUMN_TYPES, Column
from .language import get_matching_rows
from .literals import Literal
from .text import STOP_WORDS, stem_text, stem_word

# Words that choose a function. A text model puts opposites close together, so each gets a feature.
CUE_WORDS = """above after ago all amount and another appear at average before behind below besides
best between biggest bottom combined compared consecutive did difference different earlier earliest
equal fastest few fewer fewest final first following greater greatest had higher highest how in
larger largest last later latest least less list listed long longer longest lower lowest many more
most much name next no not number of older oldest on once one only or other over previous prior rank
ranked recent same second shorter shortest slowest smaller smallest sum tallest than time times top
total under what when where which who with worst year years youngest""".split()

# A token's features: 15 for a column, then 8 for a literal.
COLUMN_FEATURES = slice(0, 15)
MATCHES_CELL = 15
MATCHES_WHOLE_CELL = 16
LITERAL_FEATURES = slice(17, 23)

# The features of a link between a token and a word.
LINK_WIDTH = 5
IN_LITERAL, IN_COLUMN_NAME, IN_CELL, IS_WHOLE_CELL, NAME_SIMILARITY = range(LINK_WIDTH)


class Embeddings(NamedTuple):
    words: np.ndarray  # (words, width): each of the question's words in its context
    names: np.ndarray  # (columns, width)
    samples: np.ndarray  # (columns, width): of the column's first cells


class Features(NamedTuple):
    words: np.ndarray  # (words, width)
    tokens: np.ndarray  # (columns + literals, width)
    links: np.ndarray  # (columns + literals, words, LINK_WIDTH)


def compute_column_features(column: Column, columns: list[Column]) -> list[float]:
    cells = [cell for cell in column.cells if cell is not None]
    directions = [] if column.type == "text" else [(a < b) - (a > b) for a, b in pairwise(cells)]
    return [
        *(column.type == name for name in COLUMN_TYPES),
        column.index == 0,
        column.index == 1,
        column.index == columns[-1].index,
        column is next((other for other in columns if other.type == "text"), None),
        sum(other.index == column.index for other in columns) == 1,
        len(cells) / len(column.cells),
        len(set(cells)) / len(cells),
        sum(directions) / max(len(directions), 1),  # 1 if ascending, -1 if descending
        column.type == "number" and all(1500 < cell < 2100 for cell in cells),  # years
        column.type == "number" and cells[0] == 1,  # ranks
    ]


def compute_features(
    words: list[str], columns: list[Column], literals: list[Literal], embeddings: Embeddings
) -> Features:
    """Compute the hand-written features of each word, token, and pair of the two."""
    stems = [None if word in STOP_WORDS else stem_word(word) for word in words]
    token_count = len(columns) + len(literals)
    tokens = np.zeros((token_count, LITERAL_FEATURES.stop), np.float16)
    links = np.zeros((token_count, len(words), LINK_WIDTH), np.float16)
    similarity = embeddings.names.astype(np.float32) @ embeddings.words.T.astype(np.float32)
    links[: len(columns), :, NAME_SIMILARITY] = 2 * (similarity - 0.25).clip(0)

    for column_token, column in enumerate(columns):
        name_stems = set(stem_text(column.name)) - STOP_WORDS
        name_overlap = len(name_stems & set(stems)) / max(len(name_stems), 1)
        links[column_token, :, IN_COLUMN_NAME] = [stem in name_stems for stem in stems]
        column_features = compute_column_features(column, columns)
        tokens[column_token, COLUMN_FEATURES] = [*column_features, name_overlap]
        for literal_token, literal in enumerate(literals, len(columns)):
            if not get_matching_rows("filter_eq", literal, column):
                continue
            links[column_token, literal.span, IN_CELL] = 1
            tokens[literal_token, MATCHES_CELL] = 1
            if column.type != "text" or any(f" {text} " in column.keys for text in literal.texts):
                links[column_token, literal.span, IS_WHOLE_CELL] = 1
                tokens[literal_token, MATCHES_WHOLE_CELL] = 1

    for literal_token, literal in enumerate(literals, len(columns)):
        links[literal_token, literal.span, IN_LITERAL] = 1
        value_counts = [len(literal.texts), len(literal.numbers), len(literal.dates)]
        tokens[literal_token, LITERAL_FEATURES] = [
            *map(bool, value_counts),
            max(value_counts) > 1,
            literal.stop - literal.start > 1,
            links[: len(columns), literal.span, IN_COLUMN_NAME].max(0).mean(),
        ]

    is_cue = np.array(words)[:, None] == np.array(CUE_WORDS)
    is_numeric = [[word[0].isdigit()] for word in words]
    return Features(np.hstack([is_cue, is_numeric], dtype=np.float16), tokens, links)


def concatenate_features(embeddings: Embeddings, features: Features) -> Features:
    """Prepend the embeddings to the hand-written features. A literal's embedding is zero."""
    column_count, width = embeddings.names.shape
    token_vectors = np.zeros((len(features.tokens), 2 * width), np.float16)
    token_vectors[:column_count, :width] = embeddings.names
    token_vectors[:column_count, width:] = embeddings.samples
    return Features(
        words=np.hstack([embeddings.words, features.words]),
        tokens=np.hstack([token_vectors, features.tokens]),
        links=features.links,
    )
