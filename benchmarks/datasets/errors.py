"""The one exception that the readers of demonstrations and experts raise."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A user's file or setting is invalid. The message is one line that names it and the cause."""


@contextmanager
def wrap_load_errors(source: str | Path, role: str) -> Iterator[None]:
    """Raise any failure to read `source` as an InputError. Do not run users' code inside it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0] or repr(error)
        if isinstance(error, KeyError):
            cause = f"expected an entry named {error}"
        elif isinstance(error, ModuleNotFoundError):
            cause += "; install it with `pip install 'onefile-rl[imitation]'`"
        raise InputError(f"cannot use {source} as {role}: {cause}") from error


def check_not_empty(path: Path) -> None:
    if path.stat().st_size == 0:
        raise ValueError("the file is empty")


def check_zip_archive(path: Path) -> None:
    """Tell a truncated .npz, .pt or .zip file from a file of another format."""
    check_not_empty(path)
    if zipfile.is_zipfile(path):
        return
    with path.open("rb") as file:
        header = file.read(24)
    if header.startswith(b"PK"):
        raise ValueError("the file is truncated")
    raise ValueError(f"expected {path.suffix} format, but the file starts with {header!r}")
