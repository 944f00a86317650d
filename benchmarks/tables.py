"""Split, Embed and Merge beside the same method written plainly in Lightning.

The baseline has torch's own reflect padding and convolutions, timed in both memory formats, a fused optimizer, and a
merger that loops over tables and cells. It starts from the same weights, gets the same batches, and shares the
recipe's loading, labels and batched embedder.
"""

from types import MethodType

import beside
import lightning
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from onward import Step
from onward.data.batches import collate
from onward.data.feed import open_source
from onward.recipes.tables import loss, network
from onward.recipes.tables.frame import Frame
from onward.trained import first_state


class PlainFrame(Frame):
    layout = torch.contiguous_format

    def convolve(self, x, weight, bias, stride=1):
        x = F.pad(x.contiguous(memory_format=self.layout), [weight.shape[-1] // 2] * 4, "reflect")
        return F.conv2d(x, weight, bias, stride)

    def doubled(self, x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")


def merge_in_loops(self, embeddings, layouts, counts):
    every_logit, every_class = [], []
    for embedding, layout, count in zip(embeddings, layouts, counts, strict=True):
        rows, columns = int((layout[:, 0] >= 0).sum()), int((layout[0] >= 0).sum())
        embedding, layout = embedding[:rows, :columns].flatten(0, 1), layout[:rows, :columns]
        keys, context = self.key(embedding), embedding.mean(0, keepdim=True)
        state, logits, classes = self.start(context), [], []
        attention = covered = embedding.new_zeros(1, 1, rows, columns)
        for mask in (layout == torch.arange(count, device=layout.device)[:, None, None]).float():
            state = self.before(context, state)
            near = F.conv2d(attention, self.attended.weight, self.attended.bias, padding=3)
            near = near + F.conv2d(covered, self.covered.weight, self.covered.bias, padding=3)
            own = self.logit(torch.tanh(keys + self.query(torch.cat([context, state], 1)) + near[0].flatten(1).T))
            attention, covered = own.softmax(0).view_as(covered), covered + mask
            context = mask.view(1, -1) @ embedding / mask.sum()
            state = self.after(context, state)
            logits.append(own.view(rows, columns))
            classes.append(self.classify(torch.cat([context, state], 1)))
        every_logit.append(F.pad(torch.stack(logits), (0, layouts.shape[2] - columns, 0, layouts.shape[1] - rows)))
        every_class.append(torch.cat(classes))
    masks = layouts.flatten(1)[:, None] == torch.arange(max(counts), device=layouts.device)[:, None]
    return pad_sequence(every_logit, True).flatten(2), masks, pad_sequence(every_class, True)


class Plain(lightning.LightningModule):
    def __init__(self, recipe, model, steps):
        super().__init__()
        self.recipe, self.model, self.steps = recipe, model, steps
        model.merger.forward = MethodType(merge_in_loops, model.merger)
        for part in (model.backbone, model.pyramid, model.splitter):
            part.to(memory_format=PlainFrame.layout)

    def training_step(self, batch, index):
        terms = loss.terms(self.model, *batch, self.recipe.loss)
        means = {name: term.total / term.count for name, term in terms.items()}
        self.log_dict(means, batch_size=len(batch[1]))
        return sum(means[name] * term.weight for name, term in terms.items())

    def configure_optimizers(self):
        optimizer = self.recipe.optimizer_for(self.model)
        for group in optimizer.param_groups:
            group["fused"] = True
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: self.recipe.rate(Step(t, 0, t / self.steps, 1))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def source_of(recipe, state):
    return open_source(recipe.stages(state).data, "data", recipe.batch_size, recipe.seed, torch.device("cpu"))


def with_lightning(layout, config, watch, folder):
    network.Frame, PlainFrame.layout, recipe = PlainFrame, layout, config.recipe()[0]
    source = source_of(recipe, state := first_state(recipe))
    size = source.batch_size
    batches = [source.order.indices(start, start + size).tolist() for start in range(0, 300 * size, size)]
    workers = {"num_workers": 8, "pin_memory": True} if recipe.device == "cuda" else {}
    loader = torch.utils.data.DataLoader(source.stream.dataset, batch_sampler=batches, collate_fn=collate, **workers)
    module = Plain(recipe, state["model"], recipe.steps or recipe.epochs * source.size / size)
    beside.fit_with_lightning(module, loader, recipe, watch, folder)
