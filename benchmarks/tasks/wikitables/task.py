"""The task that mapo.py loads: the questions of a split, with their tables and word vectors."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from . import dataset, release
from .columns import Table
from .encoder import embed_words, l2_normalize
from .features import Embeddings
from .language import FIRST_VARIABLE, MAX_EXPRESSIONS
from .question import Question
from .spreadsheet import read_spreadsheet

LANGUAGE_VERSION = 1  # stored programs are token numbers: increment this if their meaning changes


class WikiTables(gym.Env[Any, Any]):
    """Implements the task protocol of docs/mapo.md. Files are read on first use."""

    observation_space = action_space = gym.spaces.Discrete(1)  # gym.make requires them
    num_tokens = FIRST_VARIABLE
    num_variables = MAX_EXPRESSIONS
    updates = 10_000  # the default --total-updates

    def __init__(
        self,
        data: str | None = None,
        model: str = "sentence-transformers/all-MiniLM-L6-v2",
        url: str = release.URL,
    ) -> None:
        self.data = data
        self.model = model
        self.url = url
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.cache_directory = Path(cache_home, "onefile-rl")
        self.fingerprint = ""  # of the training data, once it is loaded

    def problems(self, split: str) -> list[Question]:
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        if self.data:
            path = Path(self.data).expanduser()
        else:
            path = release.download_archive(self.url, self.cache_directory)
        examples, tables = dataset.load_split(path, split)
        if split == "train":
            cells = {name: [table.header, *table.rows] for name, table in tables.items()}
            content = json.dumps([LANGUAGE_VERSION, examples, cells])
            self.fingerprint = hashlib.sha256(content.encode()).hexdigest()
        questions = [Question(x.question, tables[x.table_name], x.answers) for x in examples]
        attach_embeddings(questions, self.model, self.cache_directory)
        return questions

    def pose(self, table: str, question: str) -> Question:
        problem = Question(question, read_spreadsheet(Path(table).expanduser(), table), [])
        attach_embeddings([problem], self.model, None)
        return problem


def get_column_phrases(table: Table) -> list[tuple[str, str]]:
    """Return each column's name and the first five words of its first two non-empty cells."""
    phrases = []
    for column in table.columns:
        cells = [row[column.index] for row in table.rows if row[column.index]]
        sample = " ".join(", ".join(cells[:2]).lower().split()[:5])
        phrases.append((column.name.lower(), sample))
    return phrases


def attach_embeddings(questions: list[Question], model: str, cache_directory: Path | None) -> None:
    """Set each question's `embeddings`, encoding every distinct column phrase once."""
    tables = {question.table for question in questions}
    pairs_by_table = {table: get_column_phrases(table) for table in tables}
    phrases = sorted({x for pairs in pairs_by_table.values() for pair in pairs for x in pair})
    texts = [question.words for question in questions]
    texts += [phrase.split() or ["-"] for phrase in phrases]
    vectors = embed_words(texts, model, cache_directory)

    phrase_vectors = {
        phrase: l2_normalize(word_vectors.mean(0, np.float32)).astype(np.float16)
        for phrase, word_vectors in zip(phrases, vectors[len(questions) :], strict=True)
    }
    names = {}
    samples = {}
    for table, pairs in pairs_by_table.items():
        names[table] = np.array([phrase_vectors[name] for name, _ in pairs])
        samples[table] = np.array([phrase_vectors[sample] for _, sample in pairs])
    for question, words in zip(questions, vectors, strict=False):
        question.embeddings = Embeddings(words, names[question.table], samples[question.table])
