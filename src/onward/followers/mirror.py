"""A copy of the run at an fsspec URL, laid out as the run directory is.

A checkpoint there counts once it has its `SHA256SUMS`, which goes up last, after the metrics that lead to it.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec

from onward.errors import OnwardError
from onward.readers.extras import first_line, missing, without_secrets
from onward.run import directory, fork, history
from onward.run.checkpoint import (
    SUMS,
    Checkpoint,
    Damaged,
    best_saved,
    by_step,
    checkpoints_in,
    name_of,
    newest_readable,
)
from onward.run.files import new_folder, replacing
from onward.run.journal import Journal

_RECORDS = (
    *(directory.ID, directory.MARKER, fork.FILE, history.FILE),
    *("config.yaml", "environment.json", "memory.json", "metrics.jsonl", "log.txt"),
)
_GROWING = ("pictures", "tensorboard")
_KEPT = 2  # besides the best, so that a damaged one has another behind it


class Mirror:
    def __init__(self, run: Path, url: str) -> None:
        self.run, self.url = run, url
        self.sent: dict[str, Any] = {}  # each file's size and time, as it went up
        self.newest: int | None = None
        try:
            self.files, root = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except ImportError as error:
            if url.startswith("s3"):
                raise missing("s3fs", "s3") from None
            raise OnwardError(f"mirror: {first_line(error)}, with pip.") from None
        except ValueError as error:
            raise OnwardError(f"mirror: {first_line(error)}. Give a folder, or a URL as in s3://bucket/run.") from None
        self.root = root.rstrip("/")
        if run.resolve() in (Path(self.root).resolve(), *Path(self.root).resolve().parents) and "://" not in url:
            raise OnwardError(f"mirror: {url} lies in the run directory. Give another place.")

    def _listed(self, folder: str = "") -> dict[str, int]:
        """The names there, with their sizes."""
        try:
            found = self.files.ls(f"{self.root}/{folder}".rstrip("/"), detail=True)
        except FileNotFoundError:
            return {}
        return {PurePosixPath(entry["name"]).name: entry["size"] for entry in found}

    def _complete(self) -> dict[int, str]:
        there = by_step(self._listed("checkpoints")).items()
        return {step: name for step, name in there if SUMS in self._listed(f"checkpoints/{name}")}

    def _require_own(self, adopts: bool = False) -> None:
        """With `adopts`, any run there will do. So does one that never got to a checkpoint."""
        names = self._listed()
        if directory.ID not in names or ".lock" in names:  # with a lock, it is a run directory itself
            if taken := [name for name in directory.OWN_NAMES if name in names]:
                raise OnwardError(f"mirror: {self.url} is no mirror, but holds {taken[0]}. Give an empty place.")
        elif not adopts and self._read(directory.ID).decode() != directory.identity(self.run) and self._complete():
            raise OnwardError(f"mirror: {self.url} holds another run than {self.run}. Give each run its own URL.")

    def _read(self, name: str) -> bytes:
        return self.files.cat_file(f"{self.root}/{name}")

    # Down

    def restore(self, objection: Callable[[dict[str, Any]], str], journal: Journal) -> None:
        """Fetch the run, if the mirror is further on than the directory is. Nothing here is changed if there is an
        `objection` to its checkpoint's `meta`.
        """
        own = max(checkpoints_in(self.run), default=0)
        try:
            self._require_own(adopts=not own)
            if (
                not own
                and {directory.ID, directory.MARKER} <= self._listed().keys()
                and self._read(directory.MARKER) == (self.run / directory.MARKER).read_bytes()
            ):
                self._fetch(directory.ID, self.run / directory.ID)  # for its trackers, even if it has no checkpoint
            ahead = {step: name for step, name in self._complete().items() if step > own}
            if ahead and self._fetch_run(ahead, objection, journal):
                journal.info(f"Fetched step {max(checkpoints_in(self.run))} from {self.url}.")
            elif ahead and not own:
                raise OnwardError(f"No checkpoint in {self.url} is sound. Restore one, or give another mirror.")
        except OnwardError:
            raise
        except Exception as error:  # each file system has errors of its own
            problem = f"Cannot read the mirror {self.url}: {without_secrets(first_line(error))}."
            if not own:
                raise OnwardError(f"{problem} Check the URL and the credentials.") from None
            journal.warn(f"{problem} Going on from the checkpoint here.")

    def _fetch_run(self, ahead: dict[int, str], objection: Callable[[dict[str, Any]], str], journal: Journal) -> bool:
        """The newest sound checkpoint gets its name last, so that a fetch which is cut short begins again."""
        for name in ahead.values():
            try:
                with self._fetched(name) as checkpoint:
                    origin = json.loads(self._read(fork.FILE)) if fork.FILE in self._listed() else {}
                    if origin.get("step") != checkpoint.meta["step"] and (differences := objection(checkpoint.meta)):
                        raise OnwardError(f"mirror: {self.url} holds a run of another experiment:{differences}")
                    for record in filter(self._listed().__contains__, _RECORDS):
                        self._fetch(record, self.run / record)
                    for folder in _GROWING:
                        for file in (file for file in self._listed(folder) if not file.startswith(".")):
                            self._fetch(f"{folder}/{file}", self.run / folder / file)
                    best, there = checkpoint.meta["best"]["step"], self._complete()
                    if best in there and there[best] != name and best not in checkpoints_in(self.run):
                        with contextlib.suppress(Damaged), self._fetched(there[best]):
                            pass
                return True
            except Damaged:
                journal.warn(f"The checkpoint {name} in {self.url} is damaged. Passing over it.")
        return False

    @contextlib.contextmanager
    def _fetched(self, name: str) -> Iterator[Checkpoint]:
        with new_folder(self.run / "checkpoints" / name) as folder:
            for file in self._listed(f"checkpoints/{name}"):
                self._fetch(f"checkpoints/{name}/{file}", folder / file)
            checkpoint = Checkpoint(folder)
            checkpoint.verify_all()
            yield checkpoint

    def _fetch(self, name: str, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as temporary:
            self.files.get_file(f"{self.root}/{name}", str(temporary))

    # Up

    def catch_up(self) -> None:
        newest = newest_readable(self.run)
        step = newest.meta["step"] if newest else 0
        if step == self.newest:
            return
        self._require_own()
        here, there = checkpoints_in(self.run), self._complete()
        if max(there, default=0) > step:  # it is damaged, or was out of reach at the start
            return
        best = best_saved(here, newest) if newest else None
        with contextlib.ExitStack() as files:
            # Once open, they can be read to the end, even if the run prunes them meanwhile.
            opened = {
                number: {path.name: files.enter_context(path.open("rb")) for path in here[number].path.iterdir()}
                for number in (best, step)
                if number
            }
            self._send_records()
            for number, parts in opened.items():
                self._send_checkpoint(f"checkpoints/{name_of(number)}", parts, is_complete=number in there)
        kept = {best, *sorted({*there, step}, reverse=True)[:_KEPT]}
        for number, name in by_step(self._listed("checkpoints")).items():
            if number not in kept:
                self._remove(f"checkpoints/{name}")
        self.newest = step

    def close(self) -> None:
        if max(self._complete(), default=0) != max(checkpoints_in(self.run), default=0):
            raise OnwardError("it has a later checkpoint than the run")
        self._send_records()

    def _send_records(self) -> None:
        names = [name for name in _RECORDS if (self.run / name).exists()]
        for folder in _GROWING:
            there, paths = self._listed(folder), (self.run / folder).glob("[!.]*")
            names += [f"{folder}/{path.name}" for path in paths if there.get(path.name) != path.stat().st_size]
        for name in names:
            status = (self.run / name).stat()
            if self.sent.get(name) != (stamp := (status.st_size, status.st_mtime_ns)):
                final = PurePosixPath(name)
                partial = str(final.with_name(f".{final.name}.partial"))  # not every file system writes at one stroke
                with (self.run / name).open("rb") as file:
                    self._send(file, partial)
                self.files.mv(f"{self.root}/{partial}", f"{self.root}/{name}")
                self.sent[name] = stamp

    def _send_checkpoint(self, folder: str, parts: Mapping[str, IO[bytes]], is_complete: bool) -> None:
        if is_complete and self._read(f"{folder}/{SUMS}") == parts[SUMS].read():
            return
        self._remove(folder)
        for name in sorted(parts, key=lambda name: name == SUMS):
            self._send(parts[name], f"{folder}/{name}")

    def _send(self, file: IO[bytes], name: str) -> None:
        path = f"{self.root}/{name}"
        if not getattr(self.files, "async_impl", False):  # object stores have no folders, and would make a bucket
            self.files.makedirs(path.rpartition("/")[0], exist_ok=True)
        file.seek(0)
        with self.files.open(path, "wb") as target:
            shutil.copyfileobj(file, target, 2**23)

    def _remove(self, folder: str) -> None:
        for name in sorted(self._listed(folder), key=lambda name: name != SUMS):
            self.files.rm_file(f"{self.root}/{folder}/{name}")
        with contextlib.suppress(Exception):  # an object store's is gone with its last file
            self.files.rmdir(f"{self.root}/{folder}")
