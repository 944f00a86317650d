import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward import OnwardError
from onward.data.order import BucketOrder, Order
from onward.data.seeding import key_for, mix

keys = st.integers(0, 2**64 - 1)


@given(keys, st.integers(1, 3000), st.integers(0, 10**9))
def test_every_pass_is_a_permutation(key, size, epoch):
    assert sorted(Order(key, size).indices(epoch * size, (epoch + 1) * size)) == list(range(size))


@given(keys, st.integers(1, 10**12), st.integers(0, 10**12), st.integers(0, 99))
def test_an_index_depends_on_its_position_alone(key, size, start, offset):
    stretch = Order(key, size).indices(start, start + 100)
    assert Order(key, size).indices(start + offset, start + offset + 1)[0] == stretch[offset] < size


@pytest.mark.parametrize("size", [3, 10, 33])
def test_each_sample_is_as_likely_at_each_place_and_after_each_other(size):
    passes = Order(1, size).indices(0, size * 20_000).reshape(-1, size)
    places = np.stack([np.bincount(column, minlength=size) for column in passes.T])
    assert np.abs(places - 20_000 / size).max() < 5 * np.sqrt(20_000 / size)
    pairs = np.bincount(passes[:, 0] * size + passes[:, 1], minlength=size**2).reshape(size, size)
    expected = 20_000 / size / (size - 1)
    assert np.abs(pairs[~np.eye(size, dtype=bool)] - expected).max() < 5 * np.sqrt(expected)


def test_weighted_draws_follow_the_weights():
    counts = np.bincount(Order(0, 4, weights=[0, 1, 3, 0]).indices(0, 40_000), minlength=4)
    assert counts[0] == counts[3] == 0
    assert counts[2] / counts[1] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("weights", [[1, 2], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(OnwardError, match="sample_weights"):
        Order(0, 3, weights=weights)


@given(keys, st.integers(0, 2**40))
def test_python_and_numpy_derive_the_same_seed(key, position):
    assert mix(key, np.array([position], np.uint64))[0] == mix(key, position)


def test_seeds_are_splitmix64():
    assert mix(0, 0) == 0xE220A8397B1DCDAF
    assert key_for(0, "order", "a") != key_for(0, "order", "b")


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 5), st.integers(0, 3))
def test_a_batch_is_from_one_bucket_and_every_sample_has_its_share(buckets, batch_size, rounds):
    size, buckets = len(buckets), np.array(buckets)
    order = BucketOrder(7, buckets, size, batch_size, shuffle=True)
    starts = (rounds * size + np.arange(size)) * batch_size
    batches = [order.indices(start, start + batch_size) for start in starts.tolist()]
    assert all(len(set(buckets[batch])) == 1 for batch in batches)
    for bucket in set(buckets):
        members, taken = np.flatnonzero(buckets == bucket), [b for b in batches if buckets[b[0]] == bucket]
        assert (np.sort(np.concatenate(taken).reshape(batch_size, -1)) == members).all()  # whole passes, in turn
