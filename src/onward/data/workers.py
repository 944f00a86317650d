"""Loader processes that outlive a stop signal, so that the step can finish, and never outlive the run."""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from onward.cluster.signals import children_shielded
from onward.errors import OnwardError


@contextlib.contextmanager
def supervised(loader: Iterable[Any], name: str) -> Iterator[Iterator[Any]]:
    """The iterator of a `DataLoader`, or of anything else. Whatever workers it starts end with the block."""
    others = set(multiprocessing.active_children())
    with children_shielded():
        items = iter(loader)
    workers = set(multiprocessing.active_children()) - others
    try:
        yield items
    except RuntimeError as error:
        if "DataLoader timed out" in str(error):
            raise OnwardError(
                f"A loader worker of the stream {name!r} hangs: {error}. If loading is only slow, raise timeout."
            ) from None
        if workers and "CUDA" in str(error):
            error.add_note("A loader worker cannot use the GPU. Keep the data on the CPU, or set workers=0.")
        raise
    finally:
        if workers:
            _end(items, workers)
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None  # type: ignore[attr-defined]


def _end(items: Any, workers: Iterable[Any]) -> None:
    if hasattr(items, "_shutdown_workers"):  # first, or torch would report the kills as failures
        items._shutdown_workers()
    for worker in workers:
        worker.kill()
        worker.join()


def end_with_parent(_worker_id: int) -> None:
    """Torch's own check runs only between batches, so it would miss a worker that hangs."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
