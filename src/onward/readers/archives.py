"""Zip and tar files, read a member at a time. No member's name is ever used as a path on the disk."""

import bz2
import contextlib
import gzip
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from onward.errors import OnwardError
from onward.readers.cache import cached

MAX_EXPANSION, ALWAYS_UNPACKED = 200, 2**30  # for a compressed tar
DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)

_UNPACKERS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_TARS = (".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *_TARS)) and not path.is_dir()


class Zip:
    def __init__(self, path: Path) -> None:
        self.file = zipfile.ZipFile(path)
        self.sizes = {member.filename: member.file_size for member in self.file.infolist()}

    def read(self, member: str) -> bytes:
        return self.file.read(member)

    def open(self, member: str) -> IO[bytes]:
        return self.file.open(member)


class Tar:
    """A link to another member reads as that member. One that leads outside is left out."""

    def __init__(self, path: Path) -> None:
        self.path = _uncompressed(path)
        with tarfile.open(self.path, "r:") as file:
            members = {posixpath.normpath(member.name): member for member in file}
            end = file.offset
        with self.path.open("rb") as raw:  # tarfile takes a missing or broken header for the end
            raw.seek(end)
            if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
        self.offsets: dict[str, int] = {}
        self.sizes: dict[str, int] = {}
        for name, member in members.items():
            if member.islnk() or member.issym():
                folder = posixpath.dirname(name) if member.issym() else ""
                member = members.get(posixpath.normpath(posixpath.join(folder, member.linkname)), member)
            if member.isreg() and not member.issparse():
                self.offsets[name], self.sizes[name] = member.offset_data, member.size

    def read(self, member: str) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offsets[member])
            return file.read(self.sizes[member])

    @contextlib.contextmanager
    def open(self, member: str) -> Iterator[Any]:
        header = tarfile.TarInfo(member)
        header.offset_data, header.size = self.offsets[member], self.sizes[member]
        with tarfile.open(self.path, "r:") as file:
            yield file.extractfile(header)


def _uncompressed(path: Path) -> Path:
    """A compressed tar can be read only from its start, so a plain copy of it is kept in the cache."""
    with path.open("rb") as file:
        start, status = file.read(8), path.stat()
    if not (unpack := next((opener for magic, opener in _UNPACKERS.items() if start.startswith(magic)), None)):
        return path

    def make(folder: Path) -> None:
        with unpack(path) as packed, (folder / "plain.tar").open("wb") as plain:  # type: ignore[operator]
            while True:
                try:
                    block = packed.read(2**24)
                except DAMAGE:
                    raise EOFError from None  # and not an OSError, which would be blamed on the cache
                if not plain.write(block):
                    return
                if plain.tell() > max(ALWAYS_UNPACKED, MAX_EXPANSION * status.st_size):
                    raise OnwardError(f"{path} unpacks to over {MAX_EXPANSION} times its size. Unpack it yourself.")

    return cached("tar", (str(path.resolve()), status.st_size, status.st_mtime_ns), make) / "plain.tar"


def opened(path: Path) -> Zip | Tar:
    kind = "tar" if path.name.lower().endswith(_TARS) else "zip"
    try:
        status = path.stat()
        # A forked worker would share its parent's place in an open zip.
        return _opened(path.absolute(), kind, status.st_mtime_ns, status.st_size, kind == "zip" and os.getpid())
    except DAMAGE:
        raise OnwardError(f"{path} is not a {kind} file, or is damaged. Unpack it and give the folder.") from None


@lru_cache(maxsize=16)
def _opened(path: Path, kind: str, *_state: int) -> Zip | Tar:
    return Tar(path) if kind == "tar" else Zip(path)
