"""The `onefile_rl` package: the six scripts, with their tasks, readers, experts and tools."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onefile_rl.experts import load_policy

__all__ = ["load_policy"]

# A wheel holds the tools, such as `onefile_rl.sweep`, in this directory. A clone has them here.
TOOLS_DIRECTORY = Path(__file__).parent.parent / "benchmarks"
if (TOOLS_DIRECTORY.parent / "algos" / "sac.py").is_file():
    __path__.append(str(TOOLS_DIRECTORY))


def __getattr__(name: str) -> object:
    """Import `load_policy` on first use, so that importing a tool does not import torch."""
    if name == "load_policy":
        from onefile_rl.experts import load_policy

        return load_policy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
