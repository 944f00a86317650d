"""Table structure as a recipe: one network, batches under a pixel budget, and scores table by table."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.utils.data import Subset

import onward
from onward import Eval, Mean, Phase, Picture, Stage, Step, Stream
from onward.muon import Muon
from onward.readers.hub import describe_encoder
from onward.recipes.tables import inputs, loss, overlay, predict, prediction, scores
from onward.recipes.tables.config import (
    Backbone,
    Data,
    Embedder,
    Images,
    Loss,
    Merger,
    Optimizer,
    Scoring,
    Splitter,
    Words,
)
from onward.recipes.tables.data import Survey
from onward.recipes.tables.inputs import Page
from onward.recipes.tables.network import Network
from onward.recipes.tables.prediction import Prediction
from onward.recipes.tables.reader import Reader
from onward.recipes.tables.store import Store
from onward.recipes.tables.table import Text

State = dict[str, Any]
Batch = tuple[Tensor, list[Page]]


class Tables(onward.Recipe):
    batch_size: PositiveInt = Field(default=8, description="The most tables in a step; images.pixels may allow fewer.")
    compile: Literal["auto"] | bool = Field(default=False, description="Never, as the grid depends on the splitter.")
    lr: PositiveFloat = Field(default=1e-4, description="The first learning rate.")
    lr_last: float = Field(default=0.01, ge=0, le=1, description="The share of it to which a cosine falls.")
    lr_warmup: NonNegativeInt = Field(default=0, description="Steps over which it first rises.")
    optimizer: Optimizer = Optimizer()
    data: Data = Data()
    images: Images = Images()
    backbone: Backbone = Backbone()
    splitter: Splitter = Splitter()
    embedder: Embedder = Embedder()
    text: Words = Words()
    merger: Merger = Merger()
    loss: Loss = Loss()
    eval: Scoring = Scoring()

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.embedder.width % self.embedder.heads or self.backbone.pyramid % self.embedder.heads:
            raise ValueError("embedder.width and backbone.pyramid must be multiples of embedder.heads.")
        if self.compile is True:
            raise ValueError(
                "Each step's grid depends on what the splitter finds, so none compiles. Leave out compile."
            )
        if self.optimizer.kind == "muon" and self.shard:
            raise ValueError("Muon needs whole matrices. With shard=true, set optimizer.kind=adamw.")
        if (self.embedder.level or 0) > len(self.backbone.widths):
            raise ValueError(f"embedder.level is beyond the backbone's {len(self.backbone.widths)} stages. Lower it.")
        if math.prod(step + self.backbone.multiple for step in self.images.steps) > self.images.pixels / 4:
            raise ValueError("images.pixels leaves no room beside the padding. Raise it, or lower images.bucket.")
        return self

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.data, self.eval, self.is_trained)

    @property
    def sizing(self) -> inputs.Sizing:
        return inputs.Sizing(self.images, self.backbone.multiple)

    def find_facts(self) -> dict[str, Any]:
        facts = {"text": describe_encoder("text.name", self.text.name, "tables")} if self.text.name else {}
        return facts | {"tables": self.survey.train and self.survey.train.digest}

    def state(self) -> State:
        description, size = self.found_facts.get("text"), self.embedder
        reader = description and Reader(self.text, description, size.width, size.heads)
        return {"model": Network(self.backbone, self.splitter, self.embedder, self.merger, reader)}

    def fill_first_weights(self, state: State) -> None:
        for part in filter(None, (state["model"].backbone, state["model"].reader)):
            part.fill_first_weights()

    def stages(self, state: State) -> Stage:
        survey, evals = self.survey, []
        if survey.train and survey.train.digest != self.found_facts["tables"]:
            raise onward.OnwardError(
                "data.path holds other tables than the run was trained on. To score them, give them as eval.path."
            )
        for name, part in survey.scored.items():
            scored = inputs.Scored(part, self.sizing)
            when: dict[str, Any] = {"best": "max", "monitor": "f1"} if name == "val" else {"every": "end"}
            evals.append(Eval(self.compare, Stream(scored, 1), reduce=self.summarise, name=name, **when))
            if len(evals) == 1 and (count := min(self.eval.overlays, len(part))):
                shown = Stream(Subset(scored, [number * len(part) // count for number in range(count)]), 1)
                show = partial(self.show, part.store)
                evals.append(Eval(show, shown, reduce=self.draw, every=when.get("every"), name="overlays"))
        data, notes = evals[0].data, survey.notes  # a stage needs a stream, also where it will take no step
        if survey.train:
            training = inputs.Training(survey.train, self.sizing, self.splitter.narrowest)
            smaller = (training.sizes < (survey.train.index["size"] * self.images.scale).astype(int)).any(1).sum()
            data = Stream(training, buckets=training.buckets)
            notes = [*notes, f"Buckets: {len(training.buckets.largest):,}. Scaled down to images.pixels: {smaller:,}."]
        return Stage(
            state=state,
            data=data,
            phases=[Phase(self.terms, self.optimizer_for(state["model"]), schedule=self.rate)],
            evals=evals,
            notes=notes,
        )

    def optimizer_for(self, model: Network) -> torch.optim.Optimizer:
        pretrained = set(model.reader.encoder.parameters() if model.reader else ())
        groups: dict[tuple[bool, bool], dict[str, Any]] = {}
        for parameter in model.parameters():
            key = is_text, decays = parameter in pretrained, bool(self.optimizer.weight_decay) and parameter.ndim > 1
            options = {"lr": self.text.lr if is_text else self.lr, "weight_decay": self.optimizer.weight_decay * decays}
            groups.setdefault(key, {"params": [], "ranks": [] if is_text else [2, 4], **options})["params"].append(
                parameter
            )
        kind = Muon if self.optimizer.kind == "muon" else torch.optim.AdamW
        return kind(list(groups.values()), self.lr, (self.optimizer.betas[0], self.optimizer.betas[1]), weight_decay=0)

    def rate(self, step: Step[float]) -> float:
        cosine = self.lr_last + (1 - self.lr_last) * (1 + math.cos(math.pi * step.fraction)) / 2
        return step.warmed(self.lr_warmup) * cosine

    def terms(self, state: State, batch: Batch) -> dict[str, Mean]:
        return loss.terms(state["model"], *batch, self.loss)

    def compare(self, state: State, batch: Batch) -> dict[str, Any]:
        (pixels,), (page,) = batch
        predicted = (
            prediction.predict(state["model"], pixels, page, self.eval.beam).table if page.record.truth else None
        )
        return {"rows": [scores.row_of(page.record, predicted, self.eval.blanks)]}

    def summarise(self, compared: dict[str, Any]) -> dict[str, float]:
        return scores.summary(np.array(compared["rows"], np.float64))

    def show(self, store: Store, state: State, batch: Batch) -> dict[str, Any]:
        (pixels,), (page,) = batch
        image = store.image_of(page.record)
        picture = overlay.painted(image, prediction.predict(state["model"], pixels, page, self.eval.beam))
        picture.thumbnail((1200, 1200))
        return {"pictures": [picture]}

    def draw(self, shown: dict[str, Any]) -> dict[str, Picture]:
        return {"sheet": Picture(torch.from_numpy(np.array(overlay.sheet(shown["pictures"]))).permute(2, 0, 1))}

    def predictions_from(self, state: State, paths: Sequence[Path], out: Path) -> Iterator[int]:
        def recognise(image: Image.Image, texts: Sequence[Text]) -> Prediction:
            pixels, page = self.sizing.input_for(image, texts)
            return prediction.predict(state["model"], pixels.to(state["model"].mean.device), page, self.eval.beam)

        return predict.write(recognise, paths, out, needs_texts=bool(state["model"].reader))


RECIPE = Tables
