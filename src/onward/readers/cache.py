"""Work on a data set that is done once, and kept for every later run."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from onward.errors import OnwardError
from onward.run.files import new_folder

_SIZES = "sizes.json"


def folder_for(kind: str, inputs: object) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onward"
    root = Path(os.environ.get("ONWARD_CACHE") or home).expanduser()
    return root / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


def cached(kind: str, inputs: object, make: Callable[[Path], object], wait: bool = True) -> Path:
    """A folder that `make` has filled with files. The `repr` of `inputs` must cover all that they depend on.

    Of several processes, one makes it while the others wait. One that was cut short, then or later, is made again.
    """
    if is_whole(folder := folder_for(kind, inputs)):
        return folder
    root = folder.parent
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)  # it holds the user's data
        with contextlib.suppress(Timeout), FileLock(root / f".{folder.name}.lock", blocking=wait):
            if not is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                with new_folder(folder) as temporary:
                    make(temporary)
                    sizes = {file.name: file.stat().st_size for file in temporary.iterdir()}
                    (temporary / _SIZES).write_text(json.dumps(sizes), encoding="utf-8")
    except OSError as error:
        raise OnwardError(
            f"Cannot write the cache in {root}: {error.strerror}. Make room, or name another folder in ONWARD_CACHE."
        ) from None
    return folder


def cached_parts(kind: str, inputs: Sequence[object], make: Callable[[int, Path], object]) -> list[Path]:
    """The same for long work, in numbered parts. Processes share them out, and a kill loses only those in hand."""
    for wait in (False, True):
        folders = [cached(kind, own, partial(make, number), wait) for number, own in enumerate(inputs)]
    return folders


def is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
