"""GCU segmentation beside the same model written plainly in Lightning.

The baseline has timm's encoder, the units' outputs joined to its features, and a fused optimizer; it is timed in both
memory formats. It shares the recipe's loading and its units, so it too never makes a [pixels, V, d] tensor.
"""

from functools import partial

import beside
import lightning
import timm
import torch
import torch.nn.functional as F
from torch import nn

from onward import Step
from onward.recipes.segmentation.gcu import Units
from onward.recipes.segmentation.inputs import Training


def classifier(channels, width, dropout, classes):
    layers = nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.Dropout2d(dropout), nn.Conv2d(width, classes, 1))


class Plain(lightning.LightningModule):
    def __init__(self, recipe, layout):
        super().__init__()
        self.recipe, self.layout, head, classes = recipe, layout, recipe.head, len(recipe.classes)
        stages = (3 - recipe.encoder.drop_stages, 4 - recipe.encoder.drop_stages)
        self.encoder = timm.create_model(
            recipe.encoder.name, True, features_only=True, output_stride=8, out_indices=stages
        )
        earlier, channels = self.encoder.feature_info.channels()
        self.units = Units(channels, head.vertices, head.vertex_width, head.vertex_norm)
        self.main = classifier(channels + len(head.vertices) * head.vertex_width, head.width, head.dropout, classes)
        self.auxiliary = classifier(earlier, channels // 4, head.dropout, classes)
        for name, value in recipe.state()["model"].named_buffers(recurse=False):
            self.register_buffer(name, value)
        self.to(memory_format=layout)

    def training_step(self, batch, index):
        total, accuracy = self.loss(batch)
        self.log_dict({"loss": total, "accuracy": accuracy})
        return total

    def loss(self, batch):
        pixels, extents, targets = batch
        x = ((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2).contiguous(memory_format=self.layout)
        earlier, last = self.encoder(x)
        maps, parts = self.units(last, (extents + 7) // 8)
        columns = zip(maps.split(self.units.vertices, 3), parts, strict=True)
        context = [(q.flatten(1, 2) @ part).unflatten(1, last.shape[2:]).permute(0, 3, 1, 2) for q, part in columns]
        logits = (
            self.main(torch.cat([last, *context], 1).contiguous(memory_format=self.layout)),
            self.auxiliary(earlier),
        )
        main, other = (F.interpolate(each, targets.shape[1:], mode="bilinear") for each in logits)
        loss = partial(F.cross_entropy, target=targets.long(), weight=self.class_weights, ignore_index=-1)
        total = loss(main) + self.recipe.loss.auxiliary * loss(other)
        return total, (main.max(1).indices == targets).sum() / (targets >= 0).sum()

    def configure_optimizers(self):
        recipe, heads = self.recipe, nn.ModuleList([self.units, self.main, self.auxiliary])
        groups = [{"params": self.encoder.parameters(), "lr": recipe.encoder.lr}, {"params": heads.parameters()}]
        make = torch.optim.AdamW if recipe.optimizer.kind == "adamw" else partial(torch.optim.SGD, momentum=0.9)
        optimizer = make(groups, recipe.head.lr, weight_decay=recipe.optimizer.weight_decay, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: recipe.rate(Step(t, 0, t / (recipe.steps or 1e5), 1))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(layout, config, watch, folder):
    recipe = config.recipe()[0]
    module, training = Plain(recipe, layout), Training(recipe.survey.train, recipe.images)
    loader = beside.loader(range(len(training)), recipe.batch_size, recipe, collate_fn=training.batch)
    torch.backends.cudnn.benchmark = True
    beside.fit_with_lightning(module, loader, recipe, watch, folder)
