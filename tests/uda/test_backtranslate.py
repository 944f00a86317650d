"""Back-translation, with two tiny models that are trained here: one to swap words for others, one to swap back."""

import json
import os
import random
import signal
from pathlib import Path

import jobs
import pytest
import ranks
import texts
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from onward.recipes.uda.backtranslate import MAX_SENTENCE, sentences

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "good", "fine", "bad", "poor", "bon", "mal"]
THERE = {"good": ["bon"], "fine": ["bon"], "bad": ["mal"], "poor": ["mal"]}
BACK = {"bon": ["good", "fine"], "mal": ["bad", "poor"]}


def translator(folder, words):
    torch.manual_seed(0)
    draw, tokeniser = random.Random(0), transformers.BertTokenizer(vocab={p: i for i, p in enumerate(PIECES)})
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in (("layers", 1), ("ffn_dim", 32))}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 3, "forced_eos_token_id": None}
    config = transformers.MarianConfig(vocab_size=len(PIECES), d_model=32, dropout=0, init_std=0.2, **sizes, **ids)
    model = transformers.MarianMTModel(config)
    adam = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        given = draw.choices(list(words), k=32)
        labels = tokeniser([f"{draw.choice(words[word])} ." for word in given], return_tensors="pt")["input_ids"]
        inputs = tokeniser([f"{word} ." for word in given], return_tensors="pt")["input_ids"]
        model(inputs, labels=labels[:, 1:].contiguous()).loss.backward()
        adam.step()
        adam.zero_grad()
    model.generation_config.num_beams = 4  # as the published ones ask, which must not replace sampling
    model.save_pretrained(folder)
    tokeniser.save_pretrained(folder)


def test_it_paraphrases_each_sentence_continues_after_a_kill_and_feeds_training():
    translator("there", THERE)
    translator("back", BACK)
    rows = [(" ".join([("bad.", "good.")[n % 2]] * (3 + n % 5)), ("neg", "pos")[n % 2] * (n < 9)) for n in range(320)]
    texts.write("reviews.csv", [*rows, ("good.", "")])
    line = "backtranslate reviews.csv {}.jsonl --there there --back back device=cpu"
    jobs.cli(line.format("unbroken"))
    *made, short = map(json.loads, Path("unbroken.jsonl").read_text().splitlines())
    assert [(row["text"], row["label"]) for row in made] == rows and short["augmented"] == "good."
    same_sense = [
        set(row["augmented"].replace(".", " ").split()) <= set(BACK[THERE[row["text"].split(".")[0]][0]])
        for row in made
    ]
    assert sum(same_sense) > 0.85 * len(made) and len({row["augmented"] for row in made}) > 60

    partial, (process,) = Path("run.jsonl.partial"), ranks.start(1, jobs.cli, line=line.format("run"))
    ranks.wait_until(lambda: partial.exists() and partial.stat().st_size > 100, [process])
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    with partial.open("a") as file:
        file.write('{"text": "half a r')
    jobs.refused(f"{line.format('run')} seed=1", "from other texts or settings")
    jobs.cli(line.format("run"))
    assert Path("run.jsonl").read_bytes() == Path("unbroken.jsonl").read_bytes() and not partial.exists()

    texts.save_encoder()
    jobs.cli(f"train {texts.TINY} data.path=run.jsonl steps=1 --out run")
    assert "321 ready-made pairs" in jobs.log()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.csv out.csv --there x --back y", "Call it out.jsonl"),
        ("a.csv out.jsonl --there ./x --back y", "--there: cannot load ./x"),
        ("a.csv out.jsonl --there x --back y temprature=1", "Did you mean temperature"),
        ("gone.csv out.jsonl --there x --back y", "Cannot read gone.csv"),
    ],
)
def test_mistakes(line, message):
    texts.write("a.csv", texts.reviews())
    jobs.refused(f"backtranslate {line}", message)


@given(st.lists(st.sampled_from(["word", "stop.", 'said."', "and,", "x" * 400, "y " * 200]), max_size=30))
def test_sentences_are_short_and_lose_nothing(words):
    parts = sentences(" ".join(words))
    assert all(0 < len(part) <= MAX_SENTENCE for part in parts)
    assert "".join(parts).replace(" ", "") == "".join(words).replace(" ", "")
