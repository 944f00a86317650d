"""Tiny encoders and made-up reviews, for the tests of the UDA recipe."""

import csv
import random
from pathlib import Path

import torch
import transformers

from onward.recipes.uda import encoder
from onward.recipes.uda.config import Data, Model

GOOD, BAD = ["good", "great", "fun", "fine"], ["bad", "dull", "poor", "unwatchable"]
FILLERS = ["the", "film", "was", "plot", "and", "acting", "a", "b", ",", "."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD[:3], "un", "##watch", "##able", *FILLERS]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}

TINY = "uda/small device=cpu model.name=encoder data.path=reviews.csv data.max_length=16 steps=12 batch_size=6"
TINY += " method.ratio=2 method.confidence=0.52 lr=3e-3 embedding_lr=none save_every=5 log_every=3 eval_every=6"


def save_encoder(folder="encoder", kind="bert", vocabulary=VOCABULARY, **config):
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": len(vocabulary), "max_position_embeddings": 40, "pad_token_id": 0}
    sizes |= {"initializer_range": 0.3} | ({"hidden_dim": 24} if kind == "distilbert" else {})
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes | config)).save_pretrained(
        folder
    )
    transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(vocabulary)}).save_pretrained(folder)
    return folder


def tokeniser(vocabulary=VOCABULARY, **data):
    description = encoder.describe(Model(name=save_encoder(vocabulary=vocabulary)), Data(**data))
    return encoder.tokeniser_of(description, Data(**data))


def reviews(labelled=24, unlabelled=60, seed=0):
    draw, rows = random.Random(seed), []
    for number in range(labelled + unlabelled):
        words = draw.choices((BAD, GOOD)[number % 2], k=3) + draw.choices(FILLERS, k=draw.randint(2, 14))
        rows.append((" ".join(draw.sample(words, len(words))), ("neg", "pos")[number % 2] * (number < labelled)))
    return rows


def write(path, rows, header=("text", "label"), **dialect):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([*[header] * bool(header), *rows])
    return path


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
