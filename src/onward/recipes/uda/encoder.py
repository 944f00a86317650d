"""Any Hugging Face encoder as a classifier: its description, its pretrained weights, and its logits."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onward import OnwardError
from onward.readers.extras import optional
from onward.readers.hub import Description, describe_encoder, hub, located
from onward.readers.weights import require_fit
from onward.recipes.uda import bert
from onward.recipes.uda.config import Data, Model
from onward.recipes.uda.tokens import Tokeniser


def describe(model: Model, data: Data) -> Description:
    options = {"model_max_length": data.max_length, "truncation_side": "left" if data.keep == "tail" else "right"}
    return describe_encoder("model.name", model.name, "uda", model.dropout, **options)


def tokeniser_of(description: Description, data: Data) -> Tokeniser:
    pad = json.loads(description["config.json"])["pad_token_id"]
    return Tokeniser(description["tokenizer.json"], pad, data.max_length, data.keep)


def config_of(description: Description, classes: Sequence[str]) -> Any:
    values = json.loads(description["config.json"])
    values |= {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}
    values |= {"problem_type": "single_label_classification", "dtype": "float32"}
    transformers = optional("transformers", "uda")
    config = transformers.AutoConfig.for_model(**values)
    config.architectures = [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
    return config


def build(description: Description, classes: Sequence[str], name: str, max_length: int) -> nn.Module:
    """With random weights. Its state dict is that of the `transformers` class."""
    with hub("model.name", name, "uda") as transformers:
        config = config_of(description, classes)
        classifier = transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    nn.init.trunc_normal_(next(iter(last_layer(classifier).values())), std=0.02, a=-0.04, b=0.04)
    usual = getattr(config, "position_embedding_type", "absolute") == "absolute" and not getattr(
        config, "is_decoder", 0
    )
    model = bert.Bert(classifier) if usual and config.model_type in bert.FAMILIES else classifier
    positions = getattr(config, "max_position_embeddings", max_length) - getattr(model, "first_position", 0)
    if max_length > positions:
        raise OnwardError(
            f"data.max_length={max_length}, but {name} has {positions} positions. Set it to that or less."
        )
    return model.train()


def last_layer(model: nn.Module) -> dict[str, Tensor]:
    """The weight and the bias that have a row for each class."""
    name, layer = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]
    return layer.state_dict(prefix=f"{name}.")


def base_name(model: Any) -> str:
    """The prefix of the encoder's weights, as against the head's."""
    return model.base if isinstance(model, bert.Bert) else model.base_model_prefix


def pretrained(model: nn.Module, name: str) -> dict[str, Tensor]:
    name = located(name)
    with hub("model.name", name, "uda") as transformers:
        options = {"trust_remote_code": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
        source, report = transformers.AutoModel.from_pretrained(name, **options)
    # It makes up what is missing or has another shape, and drops what it has no place for.
    found = {key: value for key, value in source.state_dict().items() if key not in report["missing_keys"]}
    found |= {key: torch.empty(shape, device="meta") for key, shape, _ in report["mismatched_keys"]}
    surplus = {key: torch.empty(0) for key in report["unexpected_keys"] if re.search(r"\blayer\.\d+\..*weight", key)}
    return completed(model, {f"{base_name(model)}.{key}": value for key, value in found.items()} | surplus, name)


def completed(model: nn.Module, weights: Mapping[str, Tensor], origin: object) -> dict[str, Tensor]:
    """The model's state dict with these weights in it. All of the encoder must be there; the head may be new."""
    own = model.state_dict()
    head = {key: value for key, value in own.items() if not key.startswith(f"{base_name(model)}.") or ".pooler." in key}
    # Files also hold the heads of pretraining. More layers than the model has, though, mean another model.
    weights = head | {key: value for key, value in weights.items() if key in own or ".layer." in key}
    if any(weights[key].shape != value.shape for key, value in last_layer(model).items()):
        weights |= last_layer(model)  # for another number of classes
    require_fit({"model": own}, {"model": weights}, origin, "Set model.name to the encoder that they are from.")
    return dict(weights)


def logits(model: Any, inputs: Tensor, seeds: Tensor, needed: Tensor | None = None) -> Tensor:
    """For inputs [N, 3, L]. Where it saves time, rows that are not `needed` are left out and come back as 0."""
    if needed is not None and bert.shapes_may_vary(inputs):
        # At least two, since every weight must still get a gradient, and the compiler treats one row as a special case.
        rows = (needed | ((needed.sum() < 2) & (torch.arange(len(needed)) < 2))).nonzero()[:, 0]
        torch._check(rows.shape[0] >= 2)
        some = logits(model, inputs[rows], seeds[rows])
        return some.new_zeros(len(inputs), some.shape[1]).index_copy(0, rows, some)
    if bert.shapes_may_vary(inputs) and not torch.compiler.is_compiling():
        inputs = inputs[..., : int(inputs[:, 2].sum(1).max())]
    if isinstance(model, bert.Bert):
        return model(inputs, seeds).float()
    ids, types, mask = inputs.long().unbind(1)
    segments = {"token_type_ids": types} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
    return model(input_ids=ids, attention_mask=mask, **segments).logits.float()
