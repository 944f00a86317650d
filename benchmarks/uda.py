"""UDA beside the same method written plainly in Lightning.

The baseline uses the `transformers` classifier with fused attention, fused AdamW, and one pass for the labelled and
augmented texts together. It reads the recipe's cached token arrays. Eager on a CPU, it pads to a batch's longest text.

The timed steps are a run's first, in which annealing drops about half of the labelled texts.
"""

import beside
import lightning
import torch
import torch.nn.functional as F
import transformers

from onward.recipes.uda import loss, optimizer


class Plain(lightning.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.classes = recipe, len(recipe.found_facts["classes"])
        classifier = transformers.AutoModelForSequenceClassification
        self.model = classifier.from_pretrained(recipe.model.name, num_labels=self.classes).train()

    def forward(self, inputs):
        inputs = inputs[..., : inputs[:, 2].sum(1).max()] if inputs.is_cpu and not self.recipe.compile else inputs
        ids, types, mask = inputs.long().unbind(1)
        return self.model(input_ids=ids, token_type_ids=types, attention_mask=mask).logits.float()

    def training_step(self, batch, index):
        threshold = loss.annealing_threshold(self.recipe.method.tsa, index / self.recipe.steps, self.classes)
        self.log("loss", total := self.loss(batch, torch.full((), threshold, device=self.device)))
        return total

    def loss(self, batch, threshold):
        (inputs, labels, _), (originals, augmented, *_) = batch
        method = self.recipe.method
        with torch.no_grad():
            original = self(originals)
        labelled, augmented = self(torch.cat([inputs, augmented])).split([len(inputs), len(originals)])
        losses = F.cross_entropy(labelled, labels, reduction="none")
        kept = (-losses).exp() <= threshold
        target = (original / (method.temperature or 1)).softmax(1)
        divergence = F.kl_div(augmented.log_softmax(1), target, reduction="none").sum(1)
        confident = original.softmax(1).amax(1) > (method.confidence or 0)
        return (losses * kept).sum() / kept.sum().clamp(min=1) + method.weight * (divergence * confident).mean()

    def configure_optimizers(self):
        recipe = self.recipe
        adam = torch.optim.AdamW(self.parameters(), recipe.lr, eps=1e-6, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            adam, lambda t: optimizer.rate(t / recipe.steps, recipe.lr_warmup_share)
        )
        return [adam], [{"scheduler": schedule, "interval": "step"}]

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        torch.nn.utils.clip_grad_norm_(
            self.parameters(), gradient_clip_val
        )  # Lightning's own refuses fused AdamW in bf16


def with_lightning(layout, config, watch, folder):
    recipe = config.recipe()[0]
    module = Plain(recipe)
    streams = recipe.stages({"model": torch.nn.Embedding(1, 1)}).data.values()
    loaders = [beside.loader(stream.dataset, stream.batch_size or recipe.batch_size, recipe) for stream in streams]
    beside.fit_with_lightning(module, loaders, recipe, watch, folder)
