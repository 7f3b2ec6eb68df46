"""Caches the warm start of mapo.py, for a task that has a `fingerprint`."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

PROBE_COUNT = 20

type Search = Callable[[Any], list[tuple[int, ...]]]


def search_with_cache(
    task: Any, problems: Sequence[Any], search: Search, settings: object
) -> list[list[tuple[int, ...]]]:
    """`search(problem)` for each problem. `settings` is all else that the result depends on."""
    path = get_cache_path(task, problems, search, settings)
    if path and path.exists():
        return [list(map(tuple, programs)) for programs in json.loads(path.read_text())]
    found = [search(problem) for problem in tqdm(problems, "Warm start", leave=False)]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}.partial")
        temporary_path.write_text(json.dumps(found))
        temporary_path.replace(path)
    return found


def get_cache_path(
    task: Any, problems: Sequence[Any], search: Search, settings: object
) -> Path | None:
    """A path that changes with the task's data, and with any source file beside its classes."""
    owners = (getattr(task, "unwrapped", task), problems[0], problems[0].start())
    try:
        directories = {Path(inspect.getfile(type(owner))).parent for owner in owners}
        sources = sorted(path.read_bytes() for x in directories for path in x.glob("*.py"))
        search_source = inspect.getsource(getattr(search, "func", search))  # of a partial
    except OSError, TypeError:  # a class that was defined in a notebook has no source file
        return None
    # A few searches detect changes from elsewhere, such as an imported library or a global.
    probes = [search(problem) for problem in problems[:: max(len(problems) // PROBE_COUNT, 1)]]
    key = repr((task.fingerprint, settings, sources, search_source, probes)).encode()
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onefile-rl")
    return directory / f"warm-start-{hashlib.sha256(key).hexdigest()[:24]}.json"
