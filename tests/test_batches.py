from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from onward.data.batches import collate, cut, layout, length, to_device
from onward.data.feed import even_spans

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


def test_regular_samples_collate_as_in_torch():
    samples = [
        {"a": Pair(torch.randn(2), i), "b": [np.ones(3, "float32"), torch.zeros(1)], "c": i / 2} for i in range(3)
    ]
    torch.testing.assert_close(collate(samples), default_collate(samples))
    assert isinstance(collate(samples)["a"], Pair)


def test_ragged_parts_and_strings_stay_lists():
    batch = collate([(torch.ones(n), [7] * n, [1, 2], "text", Record(torch.ones(2), "r")) for n in (1, 3)])
    assert [len(tensor) for tensor in batch[0]] == [1, 3]
    assert batch[1:4] == ([[7], [7, 7, 7]], [[1, 2], [1, 2]], ["text", "text"])
    assert batch[4].x.shape == (2, 2) and batch[4].name == ["r", "r"]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_slicing_finds_the_samples(size):
    x, y, ragged = torch.randn(size, 3), torch.arange(size), [torch.ones(i + 1) for i in range(size)]
    for batch, expected in [
        ([x, y], [x[1:2], y[1:2]]),
        ((x, x), (x[1:2], x[1:2])),
        ({"x": x, "n": 5, "r": ragged}, {"x": x[1:2], "n": 5, "r": ragged[1:2]}),
        ([ragged, y], [ragged[1:2], y[1:2]]),
    ]:
        torch.testing.assert_close(cut(batch, size, [(1, 2)]), [expected])
        assert length(batch, 8, exact=True) == size
    assert cut(["a", "b", "c", "d"][:size], size, [(1, 2)]) == [["b"]]


def test_slicing_gives_up_rather_than_guess():
    assert cut((torch.ones(4), torch.ones(9)), 4, [(0, 2)]) is None
    assert cut([torch.ones(2, 5), torch.ones(2, 5)], 2, [(0, 1)]) is None
    assert length((torch.ones(9), torch.ones(4), 3), 4, exact=True) is None


def test_moving_keeps_the_containers():
    batch = UserDict(a=Pair(torch.ones(1), "s"), b=Record(torch.ones(1), "r"))
    moved = to_device(batch, torch.device("meta"))
    assert isinstance(moved, UserDict) and moved["a"].x.is_meta and moved["b"].x.is_meta and moved["a"].y == "s"
    assert not batch["a"].x.is_meta and layout(moved) == layout(batch)


@given(st.integers(1, 50), st.integers(1, 60), st.integers(1, 5))
def test_spans_cover_the_batch_in_whole_groups(groups, count, group):
    spans = even_spans(groups * group, count, group)
    assert [i for span in spans for i in range(*span)] == list(range(groups * group))
    sizes = [stop - start for start, stop in spans]
    assert all(size and size % group == 0 for size in sizes) and max(sizes) - min(sizes) <= group
