"""Loading every sample of a stream once, to find those that fail."""

import contextlib
import sys
from collections.abc import Callable

from torch.utils.data import DataLoader, Dataset

from onward.data.indexed import DatasetSource, TensorSource
from onward.data.source import Request, Source, one_thread
from onward.data.workers import end_with_parent, supervised
from onward.errors import OnwardError
from onward.readers.extras import first_line

_AT_A_TIME = 64


def problems_in(source: Source, workers: int, advance: Callable[[int], None]) -> tuple[int, list[str]]:
    """How many samples were read, and what is wrong with which. A stream without a length may be endless."""
    if isinstance(source, TensorSource):
        return len(source.stream.dataset), []  # already in memory
    if isinstance(source, DatasetSource):
        attempts, context = _Attempts(source), "fork" if workers and sys.platform == "linux" else None
        loader = DataLoader(
            attempts, None, num_workers=workers, worker_init_fn=end_with_parent, multiprocessing_context=context
        )
        problems: list[str] = []
        with supervised(loader, source.name) as results, one_thread():
            for found in results:
                problems += found
                advance(_AT_A_TIME)
        return attempts.count, problems
    if not source.size:
        return 0, []
    # Read in order, it cannot go on past a failure.
    with contextlib.closing(source.read(Request(0, None, 1, lambda size: [(0, size)], 0, 0))) as batches:
        count = sum(loaded.size for loaded in batches)
    source.load_state_dict(source.state_dict() | {"offset": 0})
    return count, []


class _Attempts(Dataset[list[str]]):
    """Each item is what went wrong in a run of samples."""

    def __init__(self, source: Source) -> None:
        self.dataset, self.name, self.count = source.stream.dataset, source.name, len(source.stream.dataset)

    def __len__(self) -> int:
        return -(-self.count // _AT_A_TIME)

    def __getitem__(self, index: int) -> list[str]:
        problems = []
        for number in range(index * _AT_A_TIME, min(self.count, (index + 1) * _AT_A_TIME)):
            try:
                self.dataset[number]
            except OnwardError as error:
                problems.append(str(error))
            except Exception as error:
                problems.append(f"Sample {number} of {self.name!r}: {type(error).__name__}: {first_line(error)}.")
        return problems
