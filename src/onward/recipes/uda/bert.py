"""A quicker forward pass for the BERT family, over the layers and under the weight names of `transformers`.

It gives the same logits with less arithmetic: padding is left out on a CPU, queries, keys and values come from one
product, and the last layer works out the first position alone. Dropout is a function of each text's seed, so a text
gets the same masks in any batch and as often as it is run.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward.recipes.uda.masks import SeededDropout, spread


class _Family(NamedTuple):
    """Where the parts lie."""

    layers: str
    layer: dict[str, str]
    head: list[str]  # from the first position to the logits


_BERT_LAYER = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "weights_dropout": "attention.self.dropout",
    "merge": "attention.output.dense",
    "merge_dropout": "attention.output.dropout",
    "first_norm": "attention.output.LayerNorm",
    "widen": "intermediate.dense",
    "activation": "intermediate.intermediate_act_fn",
    "narrow": "output.dense",
    "narrow_dropout": "output.dropout",
    "second_norm": "output.LayerNorm",
}
_DISTILBERT_LAYER = {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "weights_dropout": "attention.dropout",
    "merge": "attention.out_lin",
    "first_norm": "sa_layer_norm",
    "widen": "ffn.lin1",
    "activation": "ffn.activation",
    "narrow": "ffn.lin2",
    "narrow_dropout": "ffn.dropout",
    "second_norm": "output_layer_norm",
}
_ROBERTA_HEAD = ["classifier.dropout", "classifier.dense", "tanh", "classifier.dropout", "classifier.out_proj"]
FAMILIES = {
    "bert": _Family("encoder.layer", _BERT_LAYER, ["bert.pooler.dense", "tanh", "dropout", "classifier"]),
    "distilbert": _Family("transformer.layer", _DISTILBERT_LAYER, ["pre_classifier", "relu", "dropout", "classifier"]),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _Family("encoder.layer", _BERT_LAYER, _ROBERTA_HEAD)),
}


def shapes_may_vary(tensor: Tensor) -> bool:
    """A GPU would have to wait to learn each shape, and could not replay the step as one graph."""
    return tensor.is_cpu


class _Gather(torch.autograd.Function):
    """`x[there]`, whose gradient is `gradient[back]` where `used`. Unlike a scatter, that fuses with what follows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, used: Tensor | None) -> Tensor:
        ctx.save_for_backward(back, used)
        return x.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        back, used = ctx.saved_tensors
        gradient = gradient.index_select(0, back)
        return gradient if used is None else torch.where(used[:, None], gradient, 0), None, None, None


class _Places(NamedTuple):
    """Moves between padded texts, [N, L, …], and a list of their tokens, [T, …], which on a GPU includes padding."""

    mask: Tensor
    seeds: Tensor  # [N, L]
    taken: Tensor | None
    slots: Tensor | None

    def listed(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        if self.taken is None or not x.is_floating_point():
            return x if self.taken is None else x.index_select(0, self.taken)
        return _Gather.apply(x, self.taken, self.slots, self.mask.flatten())

    def padded(self, x: Tensor) -> Tensor:
        """Padding repeats a token. Nothing attends to it, so it has no gradient."""
        x = x if self.slots is None else _Gather.apply(x, self.slots, self.taken, None)
        return x.view(*self.mask.shape, x.shape[-1])


class _Layer(nn.Module):
    def __init__(self, layer: nn.Module, paths: dict[str, str], heads: int, number: int, last: bool) -> None:
        super().__init__()
        self._modules.update(layer._modules)
        self.parts: dict[str, Any] = {name: layer.get_submodule(path) for name, path in paths.items()}
        self.heads, self.salt, self.last = heads, 3 * number + 1, last

    def forward(self, x: Tensor, places: _Places) -> Tensor:
        parts = self.parts
        if self.last:
            texts, seeds = places.padded(x), places.seeds[:, 0]
            x, read = texts[:, 0], self._first_reads(texts, places)
        else:
            read, seeds = self._all_read(x, places), places.listed(places.seeds)
        change = parts["merge"](read)
        if "merge_dropout" in parts:
            change = parts["merge_dropout"](change, seeds, self.salt + 1)
        x = parts["first_norm"](x + change)
        # Transposed, or a CPU's GELU would build and keep a kernel for each count of tokens, and so fragment the heap.
        change = parts["narrow"](parts["activation"](parts["widen"](x).T).T)
        return parts["second_norm"](x + parts["narrow_dropout"](change, seeds, self.salt + 2))

    def _all_read(self, x: Tensor, places: _Places) -> Tensor:
        three = [self.parts[name] for name in ("query", "key", "value")]
        x = F.linear(x, torch.cat([part.weight for part in three]), torch.cat([part.bias for part in three]))
        q, k, v = places.padded(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        dropout = self.parts["weights_dropout"]
        if shapes_may_vary(x) and dropout.training and dropout.p:
            read = self._weights(q * q.shape[-1] ** -0.5 @ k.transpose(2, 3), places, places.seeds) @ v
        else:  # on a GPU no text is run twice, so the fused kernel may draw its own masks
            read = F.scaled_dot_product_attention(q, k, v, places.mask[:, None, None], dropout.p * dropout.training)
        return places.listed(read.transpose(1, 2).flatten(2))

    def _first_reads(self, texts: Tensor, places: _Places) -> Tensor:
        """With one query, no key or value need be made: q·(Wx) is (Wᵀq)·x, and Σ a(Wx + b) is W Σ ax + b Σ a."""
        key, value, width = self.parts["key"], self.parts["value"], texts.shape[-1]
        q = self.parts["query"](texts[:, 0]).unflatten(1, (self.heads, -1)).transpose(0, 1)
        probes = (q * q.shape[-1] ** -0.5 @ key.weight.view(self.heads, -1, width)).transpose(0, 1)
        weights = self._weights((probes @ texts.transpose(1, 2))[:, :, None], places, places.seeds[:, :1])[:, :, 0]
        read = (weights @ texts).transpose(0, 1) @ value.weight.view(self.heads, -1, width).transpose(1, 2)
        return (read.transpose(0, 1) + weights.sum(2, keepdim=True) * value.bias.view(self.heads, -1)).flatten(1)

    def _weights(self, scores: Tensor, places: _Places, seeds: Tensor) -> Tensor:
        weights = scores.add_(torch.where(places.mask, 0, -torch.inf)[:, None, None]).softmax(3)
        return self.parts["weights_dropout"](weights, spread(seeds, self.heads, axis=1), self.salt)


class Bert(nn.Module):
    """Takes over the parts of a `transformers` sequence classifier of one of the `FAMILIES`."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        config, family = classifier.config, FAMILIES[classifier.config.model_type]
        self._modules.update(classifier._modules)
        self.base, self.layers, self.head = classifier.base_model_prefix, family.layers, family.head
        self.first_position = getattr(classifier.base_model.embeddings, "padding_idx", -1) + 1  # RoBERTa's is 2
        widest = max(config.hidden_size, config.max_position_embeddings)
        seeded = functools.cache(lambda p: SeededDropout(p, widest))
        for owner in list(self.modules()):
            owner._modules.update({n: seeded(m.p) for n, m in owner.named_children() if isinstance(m, nn.Dropout)})
        layers = classifier.base_model.get_submodule(family.layers)
        for number, layer in enumerate(layers):
            layers[number] = _Layer(layer, family.layer, config.num_attention_heads, number, number == len(layers) - 1)

    def forward(self, inputs: Tensor, seeds: Tensor) -> Tensor:
        """Logits from inputs of shape [N, 3, L], as `Tokeniser.input` makes them, and a seed for each."""
        base: Any = self.get_submodule(self.base)
        ids, types, mask = inputs[:, 0], inputs[:, 1], inputs[:, 2] > 0
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        places = _Places(mask, spread(seeds, ids.shape[1], axis=1), None, None)
        if shapes_may_vary(inputs):
            taken = mask.flatten().nonzero()[:, 0]
            torch._check(taken.shape[0] >= 2)
            places = places._replace(taken=taken, slots=mask.flatten().cumsum(0) - 1)

        tables = base.embeddings
        x = tables.word_embeddings(places.listed(ids))
        x = x + tables.position_embeddings(places.listed(positions) + self.first_position)
        if hasattr(tables, "token_type_embeddings"):
            x = x + tables.token_type_embeddings(places.listed(types))
        x = tables.dropout(tables.LayerNorm(x), places.listed(places.seeds), salt=0)
        for layer in base.get_submodule(self.layers):
            x = layer(x, places)
        for number, name in enumerate(self.head):
            part: Any = getattr(torch, name) if name in ("tanh", "relu") else self.get_submodule(name)
            x = part(x, seeds, number) if isinstance(part, SeededDropout) else part(x)
        return x
