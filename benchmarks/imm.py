"""Inductive Moment Matching beside the same model written plainly in Lightning.

    python benchmarks/imm.py small data.path=cifar10.zip
    python benchmarks/imm.py cifar10 data.path=cifar10.zip batch_size=8
    python benchmarks/imm.py imagenet256 data.path=imagenet.zip data.limit=4096 batch_size=64 --device cuda

The baseline has the recipe's layers, augmentation and loss, with torch's own convolutions and dropout (the generator is
rewound between the two passes), a fused optimizer where torch has one, and an EMA by `_foreach_lerp_`. It is timed in
both memory formats.
"""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import beside
import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from onward import Step
from onward.recipes.imm import unet

CASES = {
    "small": ("imm/small", ["eval.features=null"], 30),
    "cifar10": (
        "imm/cifar10",
        ["eval.features=null", "batch_size=128", "method.half_target=true", "method.min_gap=1e-4"],
        2,
    ),
    "imagenet256": ("imm/imagenet256", ["eval.features=null", "batch_size=64"], 1),
}


class Plain(lightning.LightningModule):
    def __init__(self, recipe, state, stage, layout):
        super().__init__()
        self.recipe, self.objective, self.optimizer = recipe, stage.phases[0].loss, stage.phases[0].optimizer
        self.model = state["model"].to(memory_format=layout)
        for layer in self.model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.__class__ = nn.Conv2d
        self.ema = copy.deepcopy(self.model).requires_grad_(False)
        if recipe.network.dropout:
            self.model.register_forward_pre_hook(self.share_masks)
        if recipe.network.kind == "unet":
            first = next(iter(self.model.enc.values()))
            first.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=layout))

    @torch.compiler.disable
    def share_masks(self, *_):
        torch.manual_seed(self.global_step)

    def training_step(self, batch, index):
        self.log("loss", loss := self.loss(batch))
        return loss

    def loss(self, batch):
        seeds = torch.randint(2**62, batch[1].shape, device=self.device)
        mean = self.objective({"model": self.model}, {"images": batch, "seeds": seeds})
        return mean.total / mean.count

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        rate = 1 - 0.5 ** (self.recipe.batch_size / self.recipe.ema.half_life)
        torch._foreach_lerp_(list(self.ema.parameters()), list(self.model.parameters()), rate)

    def configure_optimizers(self):
        for group in self.optimizer.param_groups:
            if "fused" in group:
                group["fused"] = True
        schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda t: self.recipe.rate(Step(t, 0, t / self.recipe.steps, 1))
        )
        return [self.optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(layout, config, watch, folder):
    unet.keyed = SimpleNamespace(dropout=lambda x, p, *_, **__: F.dropout(x, p))
    torch.backends.cudnn.benchmark = True
    recipe = config.recipe()[0]
    state = recipe.state()
    stage = recipe.stages({"model": state["model"], "ema": state["ema"]})
    module, loader = (
        Plain(recipe, state, stage, layout),
        beside.loader(stage.data["images"].dataset, recipe.batch_size, recipe),
    )
    del state, stage
    beside.fit_with_lightning(module, loader, recipe, watch, folder)


def operations(recipe):
    """In the matrix products of a step: the student's pass, twice that for its gradient, and the target's pass."""
    assert recipe.found_facts  # which reads real files, so not on the meta device
    with torch.device("meta"), mock.patch("torch.autocast"), FlopCounterMode(display=False) as counter:
        time, label = torch.zeros(1), torch.zeros(1).long()
        recipe.state()["model"].eval()(torch.zeros(1, *recipe.shape), time, time, label, label)
    return 4 * recipe.batch_size * counter.get_total_flops()


if __name__ == "__main__":
    baselines = {
        "Lightning": partial(with_lightning, torch.contiguous_format),
        "Lightning, channels-last": partial(with_lightning, torch.channels_last),
    }
    beside.main(__doc__, CASES, baselines, lambda recipe, _: recipe.batch_size, operations)
