"""Finding the checkpoint of a run, and exporting its weights."""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from onward.errors import OnwardError
from onward.readers.outputs import replaced
from onward.run.checkpoint import SUMS, Checkpoint, Damaged, best_saved, checkpoints_in
from onward.run.journal import Journal


def newest_sound(
    checkpoints: Mapping[int, Checkpoint], verify: Callable[[Checkpoint], object], journal: Journal
) -> Checkpoint | None:
    """The newest checkpoint that `verify` finds no damage in, or None if the run has no checkpoint at all."""
    for checkpoint in checkpoints.values():
        try:
            verify(checkpoint)
            return checkpoint
        except Damaged as damage:
            journal.warn(f"{damage} Passing over it.")
    if checkpoints:
        folder = next(iter(checkpoints.values())).path.parent
        raise OnwardError(
            f"No checkpoint in {folder} is sound. Restore one from a copy, or train into another directory."
        )
    return None


def locate(path: Path, at: str, journal: Journal) -> Checkpoint:
    """The checkpoint that `path` is, or the one of the run at `path` that `at` names: last, best or a step."""
    if (path / SUMS).exists() or (path / "meta.json").exists():
        if at != "last":
            raise OnwardError(f"{path} is one checkpoint. Give its run directory to choose with --at.")
        return Checkpoint(path)
    if not path.is_dir():
        raise OnwardError(f"{path} is not a directory. Give a run directory or one of its checkpoints.")
    checkpoints, at = checkpoints_in(path), at.lower()
    if at in ("last", "best"):
        wanted = ["weights"] if at == "last" else []
        found = newest_sound(checkpoints, lambda c: (c.meta, [c.verified(name) for name in c.files(*wanted)]), journal)
        if found is None:
            raise OnwardError(f"{path} has no checkpoint. Give the directory of a run that has saved one.")
        if at == "last":
            return found
        if (best := best_saved(checkpoints, found)) is None:
            raise OnwardError(f"No eval of {path} has named a best checkpoint. Use --at last.")
        if best != found.meta["best"]["step"]:
            journal.warn(f"The best step, {found.meta['best']['step']}, is not saved. Using the best before it.")
        at = str(best)
    if not at.isdecimal() or int(at) not in checkpoints:
        raise OnwardError(f"at: {path} has no checkpoint {at}. Use best, last or one of {sorted(checkpoints)}.")
    return checkpoints[int(at)]


def export(checkpoint: Checkpoint, name: str, path: Path) -> None:
    states = checkpoint.read("weights")
    if name not in states:
        raise OnwardError(f"--state: {checkpoint.path} has no {name!r}. Choose one of {', '.join(states)}.")
    if (path.parent / SUMS).exists() and (path.parent / "meta.json").exists():
        raise OnwardError(f"{path} lies inside a checkpoint. Export to another folder.")
    tensors = {key: value for key, value in states[name].items() if isinstance(value, Tensor)}
    with replaced(path) as temporary:
        temporary.write_bytes(save(tensors, {"format": "pt"}))
