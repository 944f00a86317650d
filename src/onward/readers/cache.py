"""Work on a data set that is done once, and kept for every later run."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from onward.errors import OnwardError
from onward.run.files import new_folder

_SIZES = "sizes.json"


def cached(kind: str, inputs: object, make: Callable[[Path], object]) -> Path:
    """A folder that `make` has filled with files. The `repr` of `inputs` must cover all that they depend on.

    Of several processes, one makes it while the others wait. One that was cut short, then or later, is made again.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onward"
    root = Path(os.environ.get("ONWARD_CACHE") or home).expanduser()
    folder = root / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
    if _is_whole(folder):
        return folder
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)  # it holds the user's data
        with FileLock(root / f".{folder.name}.lock"):
            if not _is_whole(folder):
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


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
