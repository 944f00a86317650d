"""The switch to oneDNN's matrix products. Where it would cost precision, it must undo itself."""

import jobs
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onward import Mean, products

LARGE = [torch.empty(128, 128)]


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(products.Rate, "halved", True)
    monkeypatch.setattr(products, "_LARGE_PRODUCT", 1000)


def test_products_and_attention_keep_the_precision_of_float32():
    def results(x):
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x[0, 0] @ x[0, 1].T, x[0] @ x[0].mT, attended, *torch.autograd.grad(attended.square().sum(), x)

    x = torch.randn(1, 2, 96, 64)
    with products.quick_products(LARGE):
        found = *results(x.requires_grad_()), *products.with_onednn(results, x)
    for ours, exact in zip(found, 2 * results(x.double()), strict=True):
        assert (ours - exact).norm() < 2e-6 * exact.norm()


def test_a_processor_that_would_round_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(products, "_is_exact", lambda: False)
    with products.quick_products(LARGE):
        assert products.Rate.halved and not products.Rate.restored


def test_a_run_puts_the_switches_back():
    switches = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    before = [switch.fp32_precision for switch in switches]
    jobs.fit(nn.Linear(128, 128), lambda model, x: Mean(model(x).square()), torch.randn(16, 128), steps=2)
    assert [switch.fp32_precision for switch in switches] == before
    assert torch.get_float32_matmul_precision() == "highest" and products.Rate.halved


def test_small_models_are_left_alone():
    with products.quick_products([torch.empty(64, 64), torch.empty(100_000)]):
        assert products.Rate.halved


@pytest.mark.parametrize(("rows", "gains"), [(4, False), (64, True)])
def test_a_program_of_small_products_keeps_mkl(rows, gains, monkeypatch):
    found, model = [], nn.Linear(256, 256)
    monkeypatch.setattr(products.Rate, "restored", True)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: model(x) @ model.weight, backend=lambda g, _: found.append(products.gain_in(g.graph)) or g
    )
    compiled(torch.randn(rows, 256))
    assert found == [gains]
