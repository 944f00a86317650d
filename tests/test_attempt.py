"""Restarted processes get keys of their own, whatever the dead ones left in the store."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from onward.cluster.attempt import fresh_keys


def test_each_attempt_starts_empty_whoever_comes_last():
    store = dist.HashStore()

    def attend(rank, late):
        time.sleep(0.1 * (rank == late))
        return fresh_keys(store, rank, 3, timeout=30)

    for late in (0, 1, 2, 0):
        with ThreadPoolExecutor(3) as threads:
            parts = list(threads.map(attend, range(3), [late] * 3))
        assert [part.add("count", 1) for part in parts] == [1, 2, 3]


def test_a_question_left_by_a_dead_process_does_not_count():
    store = dist.HashStore()
    store.set("onward/asks/1", "dead")
    with pytest.raises(TimeoutError, match="process 1 did not come"):
        fresh_keys(store, 0, 2, timeout=0.1)
