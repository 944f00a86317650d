"""Writing files so that a kill at any instant leaves the old content or the new."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from onward.errors import OnwardError


def file_name(key: str) -> str:
    return re.sub(r"[^\w.]+", "-", key).strip(".-")


def files_named(path: Path) -> list[Path]:
    """What lies at `path`, or else the files that add a suffix to it, as those of a TensorFlow checkpoint do."""
    return [path] if path.exists() else sorted(filter(Path.is_file, path.parent.glob(f"{glob.escape(path.name)}.*")))


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a directory
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once the block has written it."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path`, absent or empty so far, once the block has filled it."""
    temporary = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.iterdir(), temporary):
            sync(written)
        temporary.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def writable(path: Path) -> Iterator[Path]:
    """For a file that the user asked for: make its folder, and explain a failure to write it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise OnwardError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from None
