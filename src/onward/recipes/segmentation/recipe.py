"""Segmentation as a recipe: one network with two learning rates, and one confusion matrix."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor
from torch.utils.data import Subset

import onward
from onward import Eval, Mean, Phase, Picture, Stage, Step, Stream, Sum
from onward.recipes.segmentation import encoder, inputs, network, overlay, predict, scores
from onward.recipes.segmentation.classes import Class
from onward.recipes.segmentation.config import BatchNorm, Data, Encoder, Head, Images, Loss, Optimizer, Scoring
from onward.recipes.segmentation.data import Survey
from onward.recipes.segmentation.network import Network

State = dict[str, Any]
Scales = Sequence[Tensor]


class Segmentation(onward.Recipe):
    batch_size: PositiveInt = Field(default=16, description="Images in a step.")
    lr_power: float = Field(default=0.9, ge=0, description="Both rates fall as the rest of the run to this power.")
    lr_warmup: NonNegativeInt = Field(default=0, description="Steps over which they first rise.")
    optimizer: Optimizer = Optimizer()
    data: Data = Data()
    images: Images = Images()
    encoder: Encoder = Encoder()
    head: Head = Head()
    batch_norm: BatchNorm = BatchNorm()
    loss: Loss = Loss()
    eval: Scoring = Scoring()

    @model_validator(mode="after")
    def _can_normalise(self) -> Self:
        alone = self.batch_size == 1 or (self.micro_batch == 1 and not self.sync_batch_norm)
        if alone and self.head.kind == "ppm" and self.batch_norm.frozen is not True:
            raise ValueError(
                "PPM pools an image to one value, so its batch norm needs two images at once. Raise batch_size and "
                "micro_batch, set batch_norm.frozen=true, or run several processes with sync_batch_norm=true."
            )
        return self

    @property
    def classes(self) -> list[Class]:
        return [Class(*entry) for entry in self.found_facts["classes"]]

    @property
    def test_sides(self) -> tuple[list[int], list[int]]:
        """The short side at a single scale, and those of all scales."""
        single = [self.eval.size or sorted(self.images.sizes)[len(self.images.sizes) // 2]]
        return single, sorted(set(self.images.sizes if self.eval.sizes is None else self.eval.sizes)) or single

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.data, self.eval, known=vars(self).get("found_facts"))

    def find_facts(self) -> dict[str, Any]:
        return self.survey.facts()

    def state(self) -> State:
        return {"model": Network(self.encoder, self.head, self.loss, self.batch_norm, self.found_facts["pixels"])}

    def fill_first_weights(self, state: State) -> None:
        model = state["model"]
        model.encoder.load_state_dict(encoder.first_weights(model.encoder, self.encoder))
        if self.head.weights:
            model.head.load_state_dict(encoder.from_file(model.head, "head", Path(self.head.weights).expanduser()))
        elif self.head.kind == "gcu" and self.head.kmeans_images:
            training = inputs.Training(self.survey.train, self.images)
            chosen = random.sample(range(len(training)), min(self.head.kmeans_images, len(training)))
            model.place_vertices(training.batch(chosen[start : start + 4]) for start in range(0, len(chosen), 4))

    def weights_of_run(self, state: State, weights: dict[str, Tensor], facts: dict[str, Any]) -> dict[str, Tensor]:
        same = [entry[0] for entry in facts.get("classes", ())] == [entry.name for entry in self.classes]
        return weights if same else weights | state["model"].last_layers()

    def stages(self, state: State) -> Stage:
        survey = self.survey
        training = inputs.Training(survey.train, self.images)
        whole = {} if self.images.crop else {"collate": training.batch, "buckets": training.is_upright()}
        single, several = (inputs.Scored(survey.validation or survey.train, s, self.images) for s in self.test_sides)
        if survey.validation:
            evals = [Eval(self.count, Stream(single, 1), reduce=self.summarise, best="max", monitor="miou")]
        else:
            evals = [Eval(self.count, Stream(single, 1), reduce=self.summarise, every="end", name="train")]
        if several.short_sides != single.short_sides:
            name = f"{evals[0].name}_multi_scale"
            evals.append(Eval(self.count, Stream(several, 1), reduce=self.summarise, every="end", name=name))
        if count := min(self.eval.overlays, len(single)):
            shown = Subset(single, [number * len(single) // count for number in range(count)])
            evals.append(Eval(self.show, Stream(shown, 1), reduce=self.draw, name="overlays"))
        return Stage(
            state=state,
            data=Stream(training, **whole),  # type: ignore[arg-type]
            phases=[Phase(self.terms, self.optimizer_for(state["model"]), schedule=self.rate)],
            evals=evals,
            notes=survey.notes,
        )

    def optimizer_for(self, model: Network) -> torch.optim.Optimizer:
        decayed, settings = model.decayed(), self.optimizer
        groups = [
            {"params": [p for p in part.parameters() if (p in decayed) == decays], "lr": lr}
            | {"weight_decay": settings.weight_decay * decays}
            for part, lr in ((model.encoder, self.encoder.lr), (model.head, self.head.lr))
            for decays in (True, False)
        ]
        if settings.kind == "adamw":
            return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999))
        return torch.optim.SGD(groups, momentum=settings.momentum)

    def rate(self, step: Step[float]) -> float:
        return step.warmed(self.lr_warmup) * (1 - step.fraction) ** self.lr_power

    def terms(self, state: State, batch: inputs.Sample) -> dict[str, Mean]:
        (pixels, extents, targets), model = batch, state["model"]
        logits = model(pixels, extents, auxiliary=self.loss.auxiliary > 0)
        return network.terms(logits, targets, model.class_weights, self.loss.auxiliary)

    def segment(self, state: State, scales: Scales, size: Sequence[int]) -> Tensor:
        """The class of each pixel of one image, given as a batch of one at each scale."""
        return scores.classes_of([state["model"](pixels)[0][0] for pixels in scales], (size[0], size[1]))

    def count(self, state: State, batch: tuple[Scales, Tensor]) -> dict[str, Sum]:
        scales, (targets,) = batch
        return {
            "confusion": Sum(scores.confusion(targets, self.segment(state, scales, targets.shape), len(self.classes)))
        }

    def summarise(self, counted: dict[str, Tensor]) -> dict[str, float]:
        return scores.summary(counted["confusion"], [entry.name for entry in self.classes])

    def show(self, state: State, batch: tuple[Scales, Tensor]) -> dict[str, Any]:
        scales, (targets,) = batch
        return {"rows": [(scales[0][0], targets, self.segment(state, scales, targets.shape))]}

    def draw(self, shown: dict[str, Any]) -> dict[str, Picture]:
        page = overlay.sheet([[part.numpy() for part in row] for row in shown["rows"]], self.classes)
        return {"sheet": Picture(torch.from_numpy(np.array(page)).permute(2, 0, 1))}

    def predictions_from(self, state: State, paths: Sequence[Path], out: Path) -> Iterator[int]:
        def segment(image: Image.Image) -> NDArray[np.integer]:
            scales = inputs.for_testing(image, self.test_sides[1], self.images)
            batches = [pixels[None].to(state["model"].mean.device) for pixels in scales]
            return self.segment(state, batches, image.size[::-1]).cpu().numpy()

        return predict.write(segment, self.classes, paths, out)


RECIPE = Segmentation
