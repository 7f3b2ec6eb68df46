"""The SAC policies in this directory. returns.json gives each task's file and return."""

import json
from pathlib import Path

from onefile_rl.datasets.errors import InputError

INDEX_PATH = Path(__file__).with_name("returns.json")


def find_shipped_expert(env_id: str | None) -> Path:
    index = json.loads(INDEX_PATH.read_bytes())
    if env_id not in index:
        raise InputError(
            f"pass --expert or --demos for {env_id}; the shipped experts cover {', '.join(index)}"
        )
    return INDEX_PATH.with_name(index[env_id]["file"])
