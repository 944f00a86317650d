"""The recipe through the commands."""

import itertools
import json
import shutil
from pathlib import Path

import jobs
import pytest
import ranks
import texts
import torch
import transformers
from safetensors.torch import load_file, save_file
from texts import TINY

from onward.config import Config
from onward.recipes.uda import bert, sources
from onward.recipes.uda.config import Columns


@pytest.fixture(autouse=True)
def files(scratch):
    texts.save_encoder()
    texts.write("reviews.csv", texts.reviews())


def test_the_small_preset_learns_real_reviews_with_its_pretrained_encoder():
    reviews = itertools.islice(sources.imdb_reviews(Columns()), 0, None, 25)
    texts.write("imdb.csv", [(review.text[0], review.label) for review in reviews])
    settings = "data.max_length=48 method.ratio=1 batch_size=16 steps=100 lr=5e-4 method.tsa=log"
    jobs.cli(f"train uda/small device=cpu data.path=imdb.csv {settings} --out run")
    assert json.loads(jobs.cli("eval run"))["val/accuracy"] == jobs.rows("run")[-1]["val/accuracy"] > 0.6


@pytest.mark.parametrize("optimizer", ["adamw", "bert_adam"])
def test_it_resumes_exactly(optimizer):  # pitfall 41
    line = f"train {TINY} optimizer.kind={optimizer} eval.validation=reviews.csv"
    jobs.cli(f"{line} --out unbroken")
    jobs.crashing(lambda: jobs.cli(f"{line} --out run"), at=8)
    Path("encoder/model.safetensors").unlink()  # only a new run needs the pretrained weights
    jobs.cli(f"{line} workers=2 --out run")
    jobs.assert_identical("run", "unbroken")
    texts.write("reviews.csv", texts.reviews(seed=1))
    jobs.refused(f"{line} --out run", "unlabelled/data")
    jobs.refused("eval run", "other texts than the run was trained on")


def test_pieces_processes_and_shards_give_the_whole_batchs_gradient_with_both_masks_and_dropout():
    line = f"train {TINY} optimizer.kind=bert_adam lr=3e-4 method.confidence=0.53 log_every=1"
    jobs.cli(f"{line} --out whole")
    assert any(0 < row["labelled_kept"] < 1 and 0 < row["unlabelled_kept"] < 1 for row in jobs.rows("whole"))
    jobs.cli(f"{line} micro_batch=2 recompute=true --out pieces")
    ranks.run(2, jobs.commands, lines=[f"{line} --out two", f"{line} shard=true micro_batch=2 --out shards"])
    for run in ("pieces", "two", "shards"):
        jobs.assert_close(run, "whole", tolerance=1e-4)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_step_is_captured_whole_and_equals_the_eager_one(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(bert, "shapes_may_vary", lambda _: not as_on_a_gpu)
    monkeypatch.setattr("onward.engine.lowering.lower", lambda graph, *_: graph)
    jobs.cli(f"train {TINY} lr=3e-4 compile=true --out run")
    jobs.cli(f"train {TINY} lr=3e-4 --out eager")
    assert "compiled whole" in jobs.log()
    jobs.assert_close("run", "eager", tolerance=1e-4)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_half_precision_trains(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(bert, "shapes_may_vary", lambda _: not as_on_a_gpu)
    jobs.cli(f"train {TINY} precision=bf16 method.tsa={'none' if as_on_a_gpu else 'log'} --out run")
    assert all(0 < row["loss"] < 2 and "skipped" not in row for row in jobs.rows("run"))


def test_a_runs_last_layer_is_kept_only_for_the_same_classes():
    jobs.cli(f"train {TINY} steps=3 --out first")
    for run, classes in (("same", "neg,pos"), ("swapped", "pos,neg")):
        jobs.cli(f"train {TINY} steps=1 seed=1 data.classes={classes} --weights first --out {run}")  # its rate is 0
    first, same, swapped = (jobs.final_state(run)["weights"]["model"] for run in ("first", "same", "swapped"))
    torch.testing.assert_close(same, first, rtol=0, atol=0)
    assert {key for key in first if not torch.equal(first[key], swapped[key])} == {
        "classifier.weight",
        "classifier.bias",
    }
    assert "but new: classifier.weight, classifier.bias" in jobs.log("swapped") and "but new" not in jobs.log("same")


def test_masks_that_keep_nothing_give_zero_and_are_logged():  # pitfall 40
    texts.write("reviews.csv", [("good film", "pos"), ("the dull plot", "neg")])
    jobs.cli(
        f"train {TINY} method.tsa=exp method.confidence=0.9999 model.dropout=0 lr=0.01 steps=30 log_every=1 --out run"
    )
    rows = jobs.rows("run")
    assert all(row["consistency"] == row["unlabelled_kept"] == 0 and "skipped" not in row for row in rows)
    assert {row["supervised"] for row in rows if row["labelled_kept"] == 0} == {0}


def test_supervised_training_runs_its_steps_without_annealing_and_scores_every_text():  # pitfall 42
    texts.write("test.csv", texts.reviews(67, 0, seed=1))
    jobs.cli(f"train {TINY} method.supervised=true steps=15 eval.test=test.csv eval.batch_size=16 --out run")
    jobs.cli("predict run test.csv --out out")
    last, found = jobs.rows("run")[-1], texts.read("out/test.predictions.csv")
    right = [row["label"] == truth["label"] for row, truth in zip(found, texts.read("test.csv"), strict=True)]
    assert last["step"] == 15 and "labelled_kept" not in last and 0.5 < sum(right) / 67 == last["test/accuracy"]
    jobs.refused("eval run --at best", "No eval")  # test data never chooses a checkpoint


@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_a_run_alone_predicts_and_exports_what_transformers_then_computes(kind):
    texts.save_encoder(kind=kind)
    classes = ["=bad", "fine", "so so"]
    rows = [(text, "the plot", classes[n % 3]) for n, (text, _) in enumerate(texts.reviews())]
    jobs.cli(f"train {TINY} data.path={texts.write('a.csv', rows, ('text', 'b', 'label'))} data.pair=b --out run")
    shutil.rmtree("encoder")
    Path("a.csv").unlink()
    new = [("=1+1 good", "film"), (rows[0][0] * 3, "a"), ("unwatchable, [SEP]\nplot", "b")]
    jobs.cli(f"predict run {texts.write('new.csv', new, ('Body', 'b'))} data.text=body --out .")
    found = texts.read("new.predictions.csv")
    assert [row["line"] for row in found] == ["2", "3", "4"] and found[0]["text"] == "'=1+1 good"

    jobs.cli("export run exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    inputs = transformers.AutoTokenizer.from_pretrained("exported")(new, truncation=True, padding=True)
    chances = model(**{name: torch.tensor(rows) for name, rows in inputs.items()}).logits.softmax(1)
    torch.testing.assert_close(chances, torch.tensor([[float(row[f"p_{c}"]) for c in classes] for row in found]))
    assert [row["label"].lstrip("'") for row in found] == [model.config.id2label[i] for i in chances.argmax(1).tolist()]
    jobs.refused("export run exported", "already exists")


def test_weights_or_a_vocabulary_that_do_not_fit_stop_the_start():  # pitfall 42
    weights = load_file("encoder/model.safetensors")
    for changed, message in (
        ({f"other.{key}": value for key, value in weights.items()}, "word_embeddings.weight is missing"),
        (weights | {"embeddings.LayerNorm.bias": torch.zeros(3)}, r"LayerNorm.bias has shape \(3,\), but \(16,\)"),
        (weights | {"encoder.layer.2.output.dense.weight": torch.zeros(3)}, "layer.2.output.dense.weight is not in"),
    ):
        save_file(changed, "encoder/model.safetensors", {"format": "pt"})
        jobs.refused(f"train {TINY}", message)
    Path("weights.txt").write_text("nothing")
    jobs.refused(f"train {TINY} --weights weights.txt", "weights.txt is damaged")
    jobs.refused(f"train {TINY} data.max_length=41", "has 40 positions")
    jobs.refused(f"train {TINY} model.name=./nowhere", "model.name: cannot load ./nowhere")
    jobs.refused(f"train {TINY} model.name={texts.save_encoder('wide', vocab_size=40)}", "has 25 entries, but")
    assert not list(Path().glob("runs/*/checkpoints/*"))


def test_the_published_presets_hold_the_published_settings():
    uda, plain = (Config().read(name).recipe()[0] for name in ("uda/imdb", "uda/imdb-supervised"))
    assert (uda.steps, uda.batch_size, uda.lr, uda.clip, uda.optimizer.kind) == (10_000, 8, 2e-5, 1, "bert_adam")
    assert list(uda.method.model_dump().values()) == [False, 3, 1, "linear", 0.85, 0.45]
    assert (plain.steps, plain.batch_size, plain.lr, plain.method.supervised) == (3000, 32, 3e-5, True)
    assert uda.data == plain.data and (uda.data.labels, uda.data.max_length, uda.data.keep) == (20, 128, "tail")
