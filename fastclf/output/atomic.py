"""Write a file whole or not at all, and never over an input."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from fastclf.errors import InputError


def check_target(path: Path, inputs: Iterable[Path]) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: name a file in a folder that exists.")
    if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
        raise InputError(f"{str(path)!r} is an input, and would be lost. Choose another output.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path`, with its permissions, if the block succeeds."""
    try:
        with _drafted(path) as out:
            yield out
    except BrokenPipeError:
        raise
    except OSError as error:  # which would name the draft, or no file at all
        raise type(error)(f"Cannot write {str(path)!r}: {error.strerror or error}") from error


@contextlib.contextmanager
def _drafted(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # a device or a pipe must stay what it is
        with path.open("wb") as out:
            yield out
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as out:
            if path.exists():
                shutil.copymode(path, draft)
            yield out
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
