"""Saving in the background. Training waits only while the state is copied to spare memory."""

import contextlib
import json
import mmap
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from torch import Tensor

from onward.cluster.watch import pulse
from onward.cluster.world import World
from onward.run.checkpoint import FORMAT, Damaged, best_saved, checkpoints_in, name_of, seal
from onward.run.files import sync
from onward.run.journal import Journal
from onward.run.metrics import MetricLog
from onward.run.packing import is_sharded, pack
from onward.run.tensors import Part, write_parts


class Saver:
    """Runs on each of the `writers`: the leader alone, or all processes where each holds state of its own."""

    def __init__(self, run: Path, keep: int, writers: World, metrics: MetricLog | None, journal: Journal) -> None:
        self.run, self.keep, self.writers, self.metrics, self.journal = run, keep, writers, metrics, journal
        self.folder = run / "checkpoints"
        self.staged: dict[str, dict[str, Tensor]] = {}  # reused: fresh memory costs more to touch than to fill
        self.thread = ThreadPoolExecutor(1, "onward-save")
        self.writing: Future[None] | None = None
        self.saved: int | None = None
        self.has_room: bool | None = None  # for a second copy of the state, without which training waits for the disk

    def prepare(self, parts: Mapping[str, Any]) -> None:
        """Get the spare memory in the background, so that the first save is as quick as later ones."""
        wanted = _tensors(parts)

        def touch() -> None:
            for part, key, tensor in wanted:
                self.staged.setdefault(part, {})[key] = spare = _spare_like(tensor)
                spare.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE] = 0

        if not self.staged and not self.writing and self._fits(parts):
            self.writing = self.thread.submit(touch)

    def _fits(self, parts: Mapping[str, Any]) -> bool:
        if self.has_room is None:
            size = sum(tensor.nbytes for *_, tensor in _tensors(parts) if tensor.is_cpu)
            self.has_room = size < psutil.virtual_memory().available / 2
            if not self.has_room:
                self.journal.info("Memory is too short for a copy of the state, so training waits while it is saved.")
        return self.has_room

    def save(self, step: int, meta: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
        self.wait()
        about = {"format": FORMAT, "step": step, "writers": self.writers.size}
        problem = None
        try:
            about["metrics_bytes"] = self.metrics.flush() if self.metrics else 0
        except OSError as error:
            problem = str(error)
        copies = self._fits(parts)
        staged = {name: self._stage(name, state) if copies else _as_it_is(state) for name, state in parts.items()}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.writing = self.thread.submit(self._write, step, json.dumps({**about, **meta}, indent=1), staged, problem)
        if not copies:
            self.wait()

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            with pulse.patient():
                writing.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self.thread.shutdown(wait=False)

    def _stage(self, part: str, state: Any) -> Part:
        spare, tensors = self.staged.get(part, {}), {}

        def store(key: str, tensor: Any) -> None:
            tensor = _local(tensor)
            copy = spare.get(key)
            if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
                copy = _spare_like(tensor)
            tensors[key] = copy.copy_(tensor, non_blocking=tensor.is_cuda)

        tree = pack(state, store)
        self.staged[part] = tensors
        return Part(tree, tensors)

    def _write(self, step: int, meta: str, parts: Mapping[str, Part], problem: str | None) -> None:
        """The checkpoint gets its name only once every writer's files are on the disk."""
        partial, writers = self.folder / ".partial", self.writers
        if writers.leads:
            shutil.rmtree(partial, ignore_errors=True)
        writers.barrier()
        sums = {}
        try:
            partial.mkdir(parents=True, exist_ok=True)
            sums = write_parts(partial, parts, writers.rank)
        except (OSError, SafetensorError) as error:
            problem = str(error)
        outcomes = writers.collect((sums, problem))
        if not self.metrics:
            return
        problem = next((problem for _, problem in outcomes if problem), None)
        try:
            if not problem:
                seal(partial, meta, {name: value for sums, _ in outcomes for name, value in sums.items()})
                sync(self.metrics.path)
                partial.rename(self.folder / name_of(step))
                sync(self.folder)
                self.saved = step
                self._prune(partial)
        except OSError as error:
            problem = str(error)
        if self.saved != step:
            shutil.rmtree(partial, ignore_errors=True)
            self.journal.warn(f"Could not save step {step}: {problem}. Earlier checkpoints are unharmed.")

    def _prune(self, trash: Path) -> None:
        """Keep the newest, and whichever each of those calls the best, in case the run must go back to it."""
        checkpoints, sound = checkpoints_in(self.run), 0
        kept: set[int | None] = set()
        for step, checkpoint in checkpoints.items():
            if sound < self.keep:
                kept.add(step)
                with contextlib.suppress(Damaged):
                    kept.add(best_saved(checkpoints, checkpoint))
                    sound += 1
            elif step not in kept:
                shutil.rmtree(checkpoint.path.rename(trash))  # renamed first, so that none is ever half deleted


def _tensors(parts: Mapping[str, Any]) -> list[tuple[str, str, Tensor]]:
    found: list[tuple[str, str, Tensor]] = []
    for part, state in parts.items():
        pack(state, lambda key, tensor, part=part: found.append((part, key, _local(tensor))))  # type: ignore[misc]
    return found


def _as_it_is(state: Any) -> Part:
    tensors, storages = {}, set()

    def store(key: str, tensor: Any) -> None:
        tensor = _local(tensor).detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)

    return Part(pack(state, store), tensors)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _spare_like(tensor: Tensor) -> Tensor:
    with torch.cuda.device(tensor.device if tensor.is_cuda else -1):  # a new thread would pin through GPU 0
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
