import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from onward import winograd


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(winograd.Rate, "halved", False)
    monkeypatch.setattr(winograd, "_NARROWEST", 80)


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 5e-6 * theirs.norm()


@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.integers(1, 4), st.booleans())
def test_values_and_gradients_are_those_of_conv2d(count, height, width, dilation, channels_last):
    torch.manual_seed(0)
    x, weight, seed = (
        torch.randn(count, 8, height, width),
        torch.randn(6, 8, 3, 3),
        torch.randn(count, 6, height, width),
    )
    x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    x, weight = x.requires_grad_(), weight.requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_pays", lambda *_: True)
        results = winograd.convolve(x, weight, dilation), F.conv2d(x, weight, None, 1, dilation, dilation)
    assert_alike(*((y, *torch.autograd.grad(y, (x, weight), seed)) for y in results))


def test_a_model_keeps_its_weights_and_results_and_compiles():
    plain = nn.Sequential(
        nn.Conv2d(96, 96, 3, padding=1),
        nn.Conv2d(96, 96, 3, padding=2, dilation=2, bias=False),
        nn.Conv2d(96, 96, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(96, 96, 3, padding=1, groups=2),
        nn.Conv2d(96, 96, 3, padding=1, stride=2),
    )
    quick, x = copy.deepcopy(plain), torch.randn(2, 96, 16, 16)
    winograd.adopt(quick)
    quick.load_state_dict(plain.state_dict())
    assert_alike([quick(x), torch.compile(quick, backend="eager", fullgraph=True)(x)], [plain(x)] * 2)
    assert not torch.equal(quick(x), plain(x)) and torch.equal(quick[2:](x), plain[2:](x))
    with torch.autocast("cpu"):  # half precision would round the transforms too coarsely
        assert torch.equal(quick[1](x), plain[1](x))
