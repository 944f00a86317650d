"""UDA as a recipe: one classifier, a labelled and an unlabelled stream, one loss of two terms."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from safetensors.torch import save
from torch import Tensor

import onward
from onward import Eval, Mean, OnwardError, Phase, Stage, Step, Stream
from onward.readers.outputs import distinct_names
from onward.recipes.uda import encoder, labels, layouts, loss, optimizer, predict
from onward.recipes.uda.config import Augment, Data, Method, Model, Optimizer, Scoring
from onward.recipes.uda.corpus import Corpus
from onward.recipes.uda.data import Files, Split
from onward.recipes.uda.sources import Source

State = dict[str, Any]


class UDA(onward.Recipe):
    batch_size: PositiveInt = Field(default=8, description="Labelled texts in a step.")
    lr: PositiveFloat = Field(default=2e-5, description="The peak learning rate.")
    embedding_lr: PositiveFloat | None = Field(default=None, description="That of the word embeddings, if another.")
    lr_warmup_share: float = Field(default=0.1, ge=0, le=1, description="The share of the run in which it rises.")
    optimizer: Optimizer = Optimizer()
    model: Model = Model()
    data: Data = Data()
    augment: Augment = Augment()
    method: Method = Method()
    eval: Scoring = Scoring()

    def find_facts(self) -> dict[str, Any]:
        files = Files(self.data, self.augment, self.eval)
        description = encoder.describe(self.model, self.data)
        corpus = Corpus(files.training, encoder.tokeniser_of(description, self.data), self.data)
        classes = labels.find_classes(corpus, self.data, files.training[0].path)
        return {"classes": classes, "texts": corpus.digest, "encoder": description}

    def state(self) -> State:
        facts = self.found_facts
        return {"model": encoder.build(facts["encoder"], facts["classes"], self.model.name, self.data.max_length)}

    def fill_first_weights(self, state: State) -> None:
        if self.model.pretrained:
            state["model"].load_state_dict(encoder.pretrained(state["model"], self.model.name))

    def weights_from(self, state: State, file: Path) -> dict[str, Tensor]:
        return encoder.completed(state["model"], layouts.read(file, classes_given=bool(self.data.classes)), file)

    def weights_of_run(self, state: State, weights: dict[str, Tensor], facts: dict[str, Any]) -> dict[str, Tensor]:
        same = facts.get("classes") == self.found_facts["classes"]
        return weights if same else weights | encoder.last_layer(state["model"])

    def stages(self, state: State) -> Stage:
        tokeniser = encoder.tokeniser_of(self.found_facts["encoder"], self.data)
        files = Files(self.data, self.augment, self.eval)
        split = Split(files, tokeniser, self.data, self.found_facts["classes"], self.seed)
        if split.corpus.digest != self.found_facts["texts"]:
            raise OnwardError(
                "data.path holds other texts than the run was trained on. To score FILE, add eval.test=FILE."
            )
        streams = {"labelled": Stream(split.labelled)}
        if not self.method.supervised:
            streams["unlabelled"] = Stream(split.pool(self.augment), self.batch_size * self.method.ratio)
        scored = {role: Stream(texts, self.eval.batch_size) for role, texts in split.scored.items()}
        evals = (
            [Eval(self.measure, scored["validation"], best="max", monitor="accuracy")] if "validation" in scored else []
        )
        evals += [Eval(self.measure, scored["test"], every="end", name="test")] if "test" in scored else []
        if not evals:
            split.notes.append("Nothing is held out, so only the training texts are scored. Give eval.validation=FILE.")
            evals = [Eval(self.measure, Stream(split.labelled, self.eval.batch_size), every="end", name="train")]
        adam = optimizer.build(state["model"], self.optimizer, self.lr, self.embedding_lr)
        return Stage(
            state=state,
            data=streams,
            phases=[Phase(self.loss, adam, schedule=self.rate)],
            schedules={"threshold": self.threshold},
            evals=evals,
            notes=split.notes,
        )

    def loss(self, state: State, batch: dict[str, Any], step: Step[Tensor]) -> dict[str, Mean]:
        if not self.method.supervised:
            return loss.uda(state["model"], self.method, batch, step["threshold"])
        return {"supervised": self.measure(state, batch["labelled"])["loss"]}

    def measure(self, state: State, batch: Sequence[Tensor]) -> dict[str, Mean]:
        inputs, classes, seeds = batch
        logits = encoder.logits(state["model"], inputs, seeds)
        return {
            "accuracy": Mean(logits.argmax(1) == classes),
            "loss": Mean(F.cross_entropy(logits, classes, reduction="none")),
        }

    def rate(self, step: Step[float]) -> float:
        return optimizer.rate(step.fraction, self.lr_warmup_share)

    def threshold(self, step: Step[float]) -> float:
        return loss.annealing_threshold(self.method.tsa, step.fraction, len(self.found_facts["classes"]))

    def predictions_from(self, state: State, inputs: Sequence[Path], out: Path) -> Iterator[int]:
        tokeniser, classes = encoder.tokeniser_of(self.found_facts["encoder"], self.data), self.found_facts["classes"]
        stems = distinct_names([path.resolve().name if path.is_dir() else path.stem for path in inputs])
        for path, stem in zip(inputs, stems, strict=True):
            source, table = Source(path, self.data, labelled=False), out / f"{stem}.predictions.csv"
            yield from predict.write(state["model"], tokeniser, classes, source, table, self.eval.batch_size)

    def export_folder(self, state: State, folder: Path) -> None:
        for name, text in self.found_facts["encoder"].items():
            if Path(name).name != name or not name.endswith(".json"):
                raise OnwardError(
                    f"The checkpoint names a file {name!r}, which no encoder has. Export to .safetensors."
                )
            (folder / name).write_text(text, encoding="utf-8")
        encoder.config_of(self.found_facts["encoder"], self.found_facts["classes"]).save_pretrained(folder)
        weights = {key: value.clone() for key, value in state["model"].state_dict().items()}  # some share memory
        (folder / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))


RECIPE = UDA
