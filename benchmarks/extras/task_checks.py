"""Checks a task for mapo.py against the protocol in docs/mapo.md, before any training."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from onefile_rl.datasets import InputError

PACKAGE_PREFIXES = ("onefile_rl.tasks:", "benchmarks.tasks:")


class CheckedTask:
    """A proxy for `task` that checks the problems it returns."""

    def __init__(self, task: Any, env_id: str) -> None:
        check_members(task, "num_tokens", "num_variables", "problems")
        self.unwrapped = task
        self.env_id = env_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwrapped, name)

    def problems(self, split: str) -> list[Any]:
        with self.report_invalid_files():
            problems = list(self.unwrapped.problems(split))
        if not problems:
            raise InputError(f"{self.env_id} has no {split} problems")
        check_problem(self.unwrapped, problems[0])
        expected = get_feature_widths(problems[0])
        for index, problem in enumerate(problems):
            if (widths := get_feature_widths(problem)) != expected:
                raise InputError(
                    f"problem {index} has `features()` of widths {widths}, not {expected}"
                )
        return problems

    def pose(self, table: str, question: str) -> Any:
        check_members(self.unwrapped, "pose")
        with self.report_invalid_files():
            return self.unwrapped.pose(table, question)

    @contextmanager
    def report_invalid_files(self) -> Iterator[None]:
        """The package's tasks raise these errors for a user's files. Other tasks' pass through."""
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            if not self.env_id.startswith(PACKAGE_PREFIXES):
                raise
            raise InputError(f"cannot use {self.env_id}: {error}") from error


def get_feature_widths(problem: Any) -> list[int]:
    return [array.shape[-1] for array in problem.features()]


def check_members(instance: object, *names: str) -> None:
    for name in names:
        # The class comes first, so that an exception in a property keeps its traceback.
        if not hasattr(type(instance), name) and not hasattr(instance, name):
            raise InputError(f"{type(instance).__name__} has no `{name}`; see docs/mapo.md")


def check_problem(task: Any, problem: Any) -> None:
    """Write one random program, and name the first member that breaks the protocol."""

    def check_value(member: str, is_valid: object, expected: str, actual: object) -> None:
        if not is_valid:
            name = type(problem).__name__
            raise InputError(f"`{member}` of {name} must be {expected}, not {actual!r}")

    check_members(problem, "features", "start", "reward", "promising", "show")
    features = problem.features()
    shapes = [x.shape if isinstance(x, np.ndarray) else () for x in features]
    expected = "arrays of shapes (L, w), (K, k) and (K, L, f), with L and f above 0"
    check_value("features()", list(map(len, shapes)) == [2, 2, 3], expected, shapes)
    words, keys, links = features
    is_consistent = links.shape[:2] == (len(keys), len(words))
    check_value("features()", is_consistent and min(links.shape[1:]) > 0, expected, shapes)

    tokens = set(range(task.num_tokens + task.num_variables + len(keys)))
    state = problem.start()
    check_members(state, "valid", "seen", "binds", "then")
    check_value("start().valid", len(state.valid), "non-empty", state.valid)
    seen_shape = (np.size(state.seen),)
    rng = random.Random(0)
    while len(state.valid):
        check_value("state.valid", tokens >= set(state.valid), f"below {len(tokens)}", state.valid)
        has_shape = np.shape(state.seen) == seen_shape
        check_value("state.seen", has_shape, f"of shape {seen_shape}", state.seen)
        is_variable = state.binds in range(-1, task.num_variables)
        check_value("state.binds", is_variable, "-1 or a variable's index", state.binds)
        state = state.then(rng.choice(state.valid))
    reward = problem.reward(state)
    is_number = isinstance(reward, int | float | np.number | np.bool)
    check_value("reward()", is_number, "a number", reward)
    record = problem.show(state)
    check_value("show()", isinstance(record, dict | None), "a dict or None", record)
