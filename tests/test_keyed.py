import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onward import keyed


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=6), st.integers(0, 1000))
def test_a_row_depends_on_its_seed_alone(seeds, salt):
    together = keyed.uniform(torch.tensor(seeds), 2, 5, salt=salt)
    assert torch.equal(together, torch.cat([keyed.uniform(torch.tensor([seed]), 2, 5, salt=salt) for seed in seeds]))
    assert together.min() > 0 and together.max() < 1


def test_consecutive_seeds_and_salts_give_independent_normals():
    values = torch.cat([keyed.normal(torch.arange(20), 20_000, salt=salt) for salt in range(3)])
    torch.testing.assert_close(torch.cov(values), torch.eye(60), atol=0.04, rtol=0)
    assert values.mean().abs() < 0.005
    assert (values**4).mean() == pytest.approx(3, abs=0.05)
    assert (values[:, 1:] * values[:, :-1]).mean().abs() < 0.005


def test_dropout_keeps_the_mean_and_repeats_its_mask():
    ones, seeds = torch.ones(100, 1000), torch.arange(100)
    dropped = keyed.dropout(ones, 0.25, seeds)
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(keyed.dropout(2 * ones, 0.25, seeds), 2 * dropped)


@pytest.mark.parametrize("first", [0, -5000, 2**32, 2**62])
def test_each_element_is_uniform_across_consecutive_seeds(first):
    values = keyed.uniform(first + torch.arange(5000), 16).sort(0).values
    assert (values - torch.linspace(0, 1, 5000)[:, None]).abs().max() < 0.03
