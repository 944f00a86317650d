import platform
import resource

import psutil
import pytest
import ranks
import torch

from onward.engine.allocator import freed_memory_kept


def steps():
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert len([torch.ones(2**20) for _ in range(50)]) == 50  # 51,200 pages
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with freed_memory_kept():
        assert min(faults() for _ in range(4)) < 5000
        held = psutil.Process().memory_info().rss
    assert psutil.Process().memory_info().rss < held - 150 * 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_later_steps_reuse_their_pages_which_go_back_after_the_run():
    ranks.run(1, steps)
