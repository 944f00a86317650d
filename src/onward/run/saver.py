"""Saving in the background. Training waits only while the state is copied to spare memory."""

import json
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from onward.run.checkpoint import FORMAT, Damaged, Part, checkpoints_in, write_checkpoint
from onward.run.files import sync
from onward.run.journal import Journal
from onward.run.metrics import MetricLog
from onward.run.packing import pack


class Saver:
    def __init__(self, run: Path, keep: int, metrics: MetricLog, journal: Journal) -> None:
        self.run, self.keep, self.metrics, self.journal = run, keep, metrics, journal
        self.folder = run / "checkpoints"
        self.staged: dict[str, dict[str, Tensor]] = {}  # reused: fresh memory costs more to touch than to fill
        self.thread = ThreadPoolExecutor(1, "onward-save")
        self.writing: Future[None] | None = None
        self.saved: int | None = None

    def save(self, step: int, meta: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
        self.wait()
        try:
            text = json.dumps({"format": FORMAT, "step": step, "metrics_bytes": self.metrics.flush(), **meta}, indent=1)
        except OSError as error:
            self._failed(step, error)
            return
        staged = {name: self._stage(name, state) for name, state in parts.items()}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.writing = self.thread.submit(self._write, step, text, staged)

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self.thread.shutdown()
        self.wait()

    def _stage(self, part: str, state: Any) -> Part:
        spare, tensors = self.staged.get(part, {}), {}

        def store(key: str, tensor: Tensor) -> None:
            copy = spare.get(key)
            if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            tensors[key] = copy.copy_(tensor, non_blocking=tensor.is_cuda)

        tree = pack(state, store)
        self.staged[part] = tensors
        return Part(tree, tensors)

    def _write(self, step: int, meta: str, parts: Mapping[str, Part]) -> None:
        partial = self.folder / ".partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            write_checkpoint(partial, meta, parts)
            sync(self.metrics.path)
            partial.rename(self.folder / f"step-{step:08d}")
            sync(self.folder)
            self.saved = step
            self._prune(partial)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            self._failed(step, error)

    def _failed(self, step: int, error: Exception) -> None:
        self.journal.warn(f"Could not save step {step}: {error}. Earlier checkpoints are unharmed.")

    def _prune(self, trash: Path) -> None:
        """Keep the newest, and whichever each of those calls the best, in case the run must go back to it."""
        checkpoints, kept, sound = checkpoints_in(self.run), set(), 0
        for step, checkpoint in checkpoints.items():
            if sound < self.keep:
                try:
                    kept |= {step, checkpoint.meta["best"]["step"]}
                    sound += 1
                except Damaged:
                    kept.add(step)
            elif step not in kept:
                shutil.rmtree(checkpoint.path.rename(trash))  # renamed first, so that none is ever half deleted
