"""BERT's weights under the names that Google's TensorFlow code and UDA's PyTorch port give them."""

import re
from pathlib import Path

from torch import Tensor

from onward.readers.weights import read_file
from onward.recipes.uda import tensorflow

_PORT = {
    r"^transformer\.embed\.tok_embed": "bert.embeddings.word_embeddings",
    r"^transformer\.embed\.pos_embed": "bert.embeddings.position_embeddings",
    r"^transformer\.embed\.seg_embed": "bert.embeddings.token_type_embeddings",
    r"^transformer\.embed\.norm": "bert.embeddings.LayerNorm",
    r"^transformer\.blocks": "bert.encoder.layer",
    r"attn\.proj_q": "attention.self.query",
    r"attn\.proj_k": "attention.self.key",
    r"attn\.proj_v": "attention.self.value",
    r"(?<=\d\.)proj": "attention.output.dense",
    r"norm1": "attention.output.LayerNorm",
    r"pwff\.fc1": "intermediate.dense",
    r"pwff\.fc2": "output.dense",
    r"norm2": "output.LayerNorm",
    r"^fc\.": "bert.pooler.dense.",
}
_TENSORFLOW = {r"/": ".", r"layer_(?=\d)": "layer.", r"kernel$": "weight", r"(?<=_embeddings)$": ".weight"}
_NORMS = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}


def read(path: Path, classes_given: bool = False) -> dict[str, Tensor]:
    """A file's tensors under the names of `transformers`, which it may also have already."""
    if prefix := tensorflow.prefix_of(path):
        variables = {name: value for name, value in tensorflow.read(prefix).items() if name.startswith("bert/")}
        return _renamed({n: value.T if n.endswith("kernel") else value for n, value in variables.items()}, _TENSORFLOW)
    weights = {name.removeprefix("module."): value for name, value in read_file(path).items()}
    if "transformer.embed.tok_embed.weight" not in weights:
        return _renamed(weights, {})
    # The port's last layer has 0 for positive, so it is of use only if the user has said which class is which.
    return _renamed(
        {n: value for n, value in weights.items() if classes_given or not n.startswith("classifier.")}, _PORT
    )


def _renamed(weights: dict[str, Tensor], rules: dict[str, str]) -> dict[str, Tensor]:
    for pattern, replacement in (rules | _NORMS).items():
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    return weights
