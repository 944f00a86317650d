"""Inductive Moment Matching beside the same model written plainly in Lightning.

The baseline has the recipe's layers, augmentation and loss, with torch's own convolutions and dropout (the generator is
rewound between the two passes), a fused optimizer where torch has one, and an EMA by `_foreach_lerp_`. It is timed in
both memory formats.
"""

import copy
from types import SimpleNamespace

import beside
import lightning
import torch
import torch.nn.functional as F
from torch import nn

from onward import Step
from onward.recipes.imm import unet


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
