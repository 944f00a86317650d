"""Settings of the UDA recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from onward import Listed, Section


def _as_name(value: Any) -> Any:
    """YAML reads the name 1 as a number, and true as a truth value."""
    return str(value).lower() if isinstance(value, int | float) else value


def _off_at_minus_one(value: Any) -> Any:
    return None if value in (-1, "-1") else value


Name = Annotated[str, BeforeValidator(_as_name)]
_Optional = BeforeValidator(_off_at_minus_one)
_Annealing = BeforeValidator(lambda value: value.removesuffix("_schedule") if isinstance(value, str) else value)


class Columns(Section):
    """Which columns hold what: names, or numbers from 0 for a file without a header."""

    text: Name | None = Field(default=None, description="The text. Left out: text, content, sentence or review.")
    pair: Name | None = Field(default=None, description="A second text, for tasks on pairs.")
    label: Name | None = Field(default=None, description="The label. Left out: label, class, category or sentiment.")
    augmented: Name | None = Field(default=None, description="A paraphrase of the text. Left out: augmented.")
    augmented_pair: Name | None = Field(default=None, description="That of the second text. Left out: augmented_pair.")
    clean: bool = Field(default=True, description="Replace <br />, <p> and backslashes by spaces, and drop link tags.")


class Data(Columns):
    path: str | None = Field(default=None, description="A file or folder of texts. Left out, the IMDb reviews.")
    unlabelled: str | None = Field(default=None, description="A file or folder of more texts, whose labels go unused.")
    classes: Listed[Name] = Field(
        default=(), description="The classes, in order. Left out, those in the training data."
    )
    no_label: Listed[Name] = Field(default=(), description="What stands for no label, besides nothing and unsup.")
    labels: PositiveInt | None = Field(
        default=None, description="Use at most this many labels, evenly from the classes. Left out, all; 500 of IMDb's."
    )
    holdout: NonNegativeInt | None = Field(
        default=None, description="Labelled texts kept out of both streams, to validate on. Left out, see the docs."
    )
    min_characters: NonNegativeInt = Field(default=0, description="Leave out shorter texts that have no label.")
    max_length: int = Field(default=128, ge=5, description="The most tokens of a text, special ones included.")
    keep: Literal["tail", "head"] = Field(default="tail", description="Which end of a longer text is kept.")

    @property
    def markers(self) -> tuple[str, ...]:
        """All that stands for no label."""
        return ("", "unsup", *self.no_label)


class Augment(Section):
    method: Literal["auto", "tfidf", "uniform", "pairs"] = Field(
        default="auto", description="auto takes ready-made pairs if the data has them, and otherwise tfidf."
    )
    rate: float = Field(default=0.7, gt=0, le=1, description="The share of words that tfidf or uniform replaces.")
    path: str | None = Field(default=None, description="Paraphrases, one on each line, for the unlabelled file's rows.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path and self.method not in ("auto", "pairs"):
            raise ValueError(f"method={self.method} would not read augment.path; set augment.method=pairs")
        return self


class Method(Section):
    supervised: bool = Field(default=False, description="Train on the labels alone: no consistency, no annealing.")
    ratio: PositiveInt = Field(default=3, description="μ, the unlabelled pairs in a step for each labelled text.")
    weight: float = Field(default=1.0, ge=0, description="λ, the weight of the consistency term.")
    tsa: Annotated[Literal["linear", "log", "exp"] | None, _Annealing] = Field(
        default="linear", description="How the confidence above which a labelled text is dropped rises from 1/K to 1."
    )
    temperature: Annotated[PositiveFloat | None, _Optional] = Field(
        default=0.85, description="τ, which sharpens the target."
    )
    confidence: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, _Optional] = Field(
        default=0.45, description="β. A pair counts if its original's top probability, unsharpened, is above it."
    )


class Model(Section):
    name: str = Field(default="google-bert/bert-base-uncased", description="A Hugging Face encoder: name or folder.")
    pretrained: bool = Field(default=True, description="False starts from random weights.")
    dropout: float | None = Field(default=None, ge=0, lt=1, description="Every dropout rate. Left out, the encoder's.")


class Optimizer(Section):
    kind: Literal["bert_adam", "adamw"] = Field(default="bert_adam", description="BertAdam has no bias correction.")
    weight_decay: float = Field(default=0.01, ge=0, description="Biases and norms are exempt.")


class Scoring(Section):
    validation: str | None = Field(default=None, description="Labelled texts, which name the best checkpoint.")
    test: str | None = Field(default=None, description="Labelled texts, which are scored at the end and name nothing.")
    batch_size: PositiveInt = Field(default=64, description="Texts in one pass of evaluation or prediction.")
