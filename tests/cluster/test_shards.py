"""`shard=true`."""

import copy
import math
from pathlib import Path

import jobs
import pytest
import ranks
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from onward import Mean
from onward.run import tensors


class Model(nn.Module):
    """Blocks, tied weights, a scalar, and a tensor with fewer rows than there are processes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.out = nn.Embedding(7, 8), nn.Linear(8, 7, bias=False)
        self.out.weight = self.words.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 1), nn.Tanh(), nn.Linear(1, 8)) for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def encode(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = x + block(x)
        return x


def loss(model, tokens):
    logits = model.out(model.encode(tokens)) * model.temperature
    errors = F.cross_entropy(logits.mT, (tokens + 1) % 7, reduction="none")
    return {"ce": Mean(errors, mask=tokens > 1), "size": Mean(logits.square(), weight=0.01)}


def job(**settings):
    model, tokens = Model(), torch.arange(150).view(50, 3) ** 2 % 7
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    options = {"steps": 12, "save_every": 4, "clip": 0.3, "ema": 0.9, "validation": tokens[:7], "eval_every": 5}
    _, result = jobs.fit(model, loss, tokens, optimizer, **options | settings)
    assert type(model) is Model and model.out.weight is model.words.weight
    assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], model.parameters(), strict=True))
    loss(copy.deepcopy(model), tokens)["ce"].total.backward()
    saved = jobs.final_state(result.path)["weights"]
    torch.testing.assert_close({"model": model.state_dict(), "ema": result.ema.state_dict()}, saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("count", "settings"), [(2, {}), (3, {"micro_batch": 2, "recompute": True}), (3, {"batch_size": 2})]
)
def test_sharded_training_equals_plain_and_leaves_a_plain_model(count, settings):
    job(out="one", **settings)
    ranks.run(count, job, shard=True, **settings)
    jobs.assert_close("run", "one", tolerance=3e-5)
    jobs.cli("export run w.safetensors")
    Model().load_state_dict(load_file("w.safetensors"))


def test_sharded_training_resumes_exactly():
    ranks.run(2, job, shard=True, out="unbroken")
    ranks.crash(2, job, at=7, shard=True)
    ranks.run(2, job, shard=True)
    jobs.assert_identical("run", "unbroken")


def watching_reads(**settings):
    read = tensors.Stored.__getitem__

    def checked(self, rows):
        tensor = read(self, rows)
        if "exp_avg" in self.key and self.shape and not Path("run/checkpoints/step-00000012").exists():
            assert len(tensor) <= math.ceil(self.shape[0] / int(ranks.os.environ["WORLD_SIZE"]))
        return tensor

    tensors.Stored.__getitem__ = checked
    job(**settings)


def test_checkpoints_move_between_layouts_and_no_process_holds_all_the_optimizer_state():
    job(out="one")
    jobs.crashing(job, at=3, save_every=2)
    ranks.crash(3, watching_reads, at=6, shard=True)
    with safe_open("run/checkpoints/step-00000005/training-2.safetensors", "pt") as file:
        assert file.get_slice("drivers//slots/1/exp_avg").get_shape() == [1, 8]  # the last of 7 rows
    ranks.crash(2, watching_reads, at=10, shard=True)
    job()
    jobs.assert_close("run", "one", tolerance=3e-5)


def without_penalty(**settings):
    jobs.gan(lambda state, batch: Mean(state["D"](batch["real"]).square()), **settings)


def test_several_phases():
    without_penalty(out="one")
    ranks.run(2, without_penalty, shard=True)
    jobs.assert_close("run", "one")


def two_heads(norm=False, **settings):
    """Each of two processes uses only its own head."""
    torch.manual_seed(0)
    model = nn.Module()
    model.a, model.b = (nn.BatchNorm1d(4) if norm else nn.Linear(4, 4) for _ in range(2))
    x = jobs.points(8).tensors[0]

    def loss(model, index):
        heads = [(model.a, index[index < 4]), (model.b, index[index >= 4])]
        return Mean(torch.cat([head(x[rows]) for head, rows in heads if len(rows)]).square())

    jobs.fit(model, loss, torch.arange(8), shuffle=False, **settings)


def test_parameters_that_only_one_process_uses():
    two_heads(out="one")
    ranks.run(2, two_heads, shard=True)
    jobs.assert_close("run", "one")
    assert "different batch-norm layers" in ranks.fail(2, two_heads, norm=True, sync_batch_norm=True, out="norm")[0]
