"""A run that begins as a copy of another at some checkpoint: weights, optimizers, step and metrics."""

import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from onward.errors import OnwardError
from onward.run import history
from onward.run.checkpoint import SUMS, best_saved, checkpoints_in, digest, name_of
from onward.run.files import new_folder, replacing, writable, write_text
from onward.run.journal import Journal
from onward.run.pictures import pictures_in
from onward.run.weights import locate

FILE = "origin.json"


def origin_of(run: Path) -> dict[str, Any]:
    """Where a fork came from, the `step`, and the `config` there. Other runs have none."""
    return json.loads((run / FILE).read_bytes()) if (run / FILE).exists() else {}


class Fork(NamedTuple):
    source: Path
    at: str = "last"

    def is_made(self, run: Path) -> bool:
        """Once it is, the source may move on or be deleted."""
        if not checkpoints_in(run):
            return False
        origin = origin_of(run)
        if not origin or origin["at"] != self.at.lower() or not self._is_source_of(origin):
            raise OnwardError(f"{run} holds a run that is not this fork. Choose another directory.")
        return True

    def _is_source_of(self, origin: dict[str, Any]) -> bool:
        """By the checkpoint's content while the source has it, and else by its name."""
        there = checkpoints_in(self.source).get(origin["step"])
        if (sums := (there.path if there else self.source) / SUMS).exists():
            return digest(sums) == origin["digest"]
        return bool({str(self.source), str(self.source.resolve())} & set(origin["source"]))

    def make(self, run: Path, journal: Journal) -> None:
        if self.is_made(run):
            return
        checkpoint = locate(self.source, self.at, journal)
        checkpoint.verify_all()
        parent, step = checkpoint.path.resolve().parents[1], checkpoint.meta["step"]
        others = checkpoints_in(parent)
        best = best_saved(others, checkpoint)
        with writable(run / FILE):
            origin = {"checkpoint": str(checkpoint.path), "step": step, "config": checkpoint.meta["config"]}
            origin |= {"source": [str(self.source), str(self.source.resolve())], "at": self.at.lower()}
            write_text(run / FILE, json.dumps(origin | {"digest": digest(checkpoint.path / SUMS)}, indent=1))
            if (parent / "metrics.jsonl").exists():  # a checkpoint may have been taken out of its run
                with replacing(run / "metrics.jsonl") as copy:
                    shutil.copyfile(parent / "metrics.jsonl", copy)
                    os.truncate(copy, min(copy.stat().st_size, checkpoint.meta["metrics_bytes"]))
            for _, drawn_at, picture in pictures_in(parent):
                if drawn_at <= step:
                    (run / "pictures").mkdir(exist_ok=True)
                    shutil.copyfile(picture, run / "pictures" / picture.name)
            history.record(run, "forked", step, f"from {checkpoint.path}")
            with new_folder(run / "checkpoints") as folder:
                for number, copied in (({best: others[best]} if best else {}) | {step: checkpoint}).items():
                    shutil.copytree(copied.path, folder / name_of(number), copy_function=_link)
        journal.info(f"Forked from {checkpoint.path}.")


def _link(source: str, target: str) -> None:
    """A checkpoint's files never change, so two runs can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
