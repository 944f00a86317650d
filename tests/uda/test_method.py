"""The parts of the method, against values from the official code."""

import base64
from pathlib import Path

import jobs
import numpy as np
import pytest
import texts
import torch
import transformers
from hypothesis import given as drawn
from hypothesis import strategies as st
from torch import nn

import onward
from onward.engine.terms import as_terms, objective
from onward.recipes.uda import bert, encoder, layouts, loss, optimizer, sources, tensorflow
from onward.recipes.uda.augment import TfIdf, Uniform
from onward.recipes.uda.config import Columns, Data, Method, Model, Optimizer
from onward.recipes.uda.corpus import Corpus
from onward.recipes.uda.masks import SeededDropout, spread
from onward.recipes.uda.tokens import Tokeniser

CPU = torch.device("cpu")


def close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual).float(), torch.tensor(expected).float(), rtol=1e-5, atol=1e-5)


@jobs.reference("uda", "tsa")
def test_annealing(given, expected):
    for name, values in expected.items():
        fractions = [step / given["total_steps"] for step in given["steps"]]
        close([loss.annealing_threshold(Method(tsa=name).tsa, x, given["classes"]) for x in fractions], values)


@jobs.reference("uda", "loss")
def test_objective(given, expected):  # pitfall 40
    method = Method(**{key: given[key] for key in ("tsa", "temperature", "confidence")}, weight=given["coefficient"])
    labelled, original, augmented = (
        torch.tensor(given[f"{name}_logits"], requires_grad=True) for name in ("labelled", "original", "augmented")
    )
    threshold = loss.annealing_threshold(method.tsa, given["step"] / given["total_steps"], labelled.shape[1])
    kept = loss.unlearnt(labelled, labels := torch.tensor(given["labels"]), threshold)
    terms = as_terms(loss.terms(labelled, labels, kept, original, augmented, method), CPU)
    objective(terms).backward()
    assert kept.tolist() == expected["tsa_keep"]
    assert loss.confident(original, method).tolist() == expected["confidence_keep"]
    close(objective(terms), expected["official"]["total"])
    close(objective({"alone": terms["supervised"]}), expected["official"]["supervised"])
    close(labelled.grad, expected["official"]["grad_labelled"])
    close(augmented.grad, expected["official"]["grad_augmented"])
    assert original.grad is None


@jobs.reference("uda", "optimizer")
@pytest.mark.parametrize("tier", ["eager", "rule", "from weights"])
def test_bert_adam_through_the_engine(given, expected, tier, monkeypatch):
    model = nn.ParameterDict({name: torch.tensor(value) for name, value in given["initial"].items()})
    model["weight"] = model["weight"].detach()[None]  # matrices are decayed
    gradients = {name: torch.tensor([step[name] for step in given["gradients"]]) for name in model}
    monkeypatch.setattr("onward.engine.lowering.lower", lambda graph, *_: graph)
    torch.save(model.state_dict(), "first.pt")
    steps = len(expected["official"])
    onward.fit(
        model,
        lambda model, index: sum((model[name] * gradients[name][index]).sum() for name in ("weight", "bias")),
        torch.arange(steps),
        optimizer.build(model, Optimizer(), given["lr"]),
        scheduler=lambda step: optimizer.rate(step.index / given["total_steps"], given["warmup"]),
        weights="first.pt" if tier == "from weights" else None,
        **{"steps": steps, "batch_size": 1, "shuffle": False, "clip": 1.0, "log_every": 1, "out": "run"},
        **{"device": "cpu", "compile": tier == "rule"},
    )
    assert ("compiled whole" in jobs.log()) == (tier == "rule")
    close([row["lr/0"] for row in jobs.rows("run")], expected["lr"])
    for name, values in expected["official"][-1].items():
        close(model[name].detach().flatten(), values)


def corpus_of(documents, vocabulary):
    tokeniser = texts.tokeniser(vocabulary)
    texts.write("documents.csv", [(" ".join(words), "") for words in documents])
    corpus = Corpus([sources.Source(Path("documents.csv"), Columns())], tokeniser)
    spelt = [corpus.spell(np.array([word])).tolist() for word in range(len(corpus.spelling_bounds) - 1)]
    return corpus, [tokeniser.backend.decode(pieces) for pieces in spelt]


@jobs.reference("uda", "tf_idf")
def test_tf_idf(given, expected):
    words = [word for word in expected["idf"] if word != "music"]  # which is then two pieces, but still one word
    corpus, names = corpus_of(given["documents"], [*texts.VOCABULARY[:5], *words, "mu", "##sic", "b"])
    replace = TfIdf(corpus, np.arange(len(given["documents"])), given["p"])
    close(replace.idf, [expected["idf"][name] for name in names])
    close(replace.scores, [expected["corpus_score"][name] for name in names])
    sampling = [expected["sampling_probability"][name] for name in names]
    close(np.diff(replace.cumulative, prepend=0) / replace.cumulative[-1], sampling)
    for row, chances in enumerate(expected["replace_probability"]):
        own = corpus.text(row)[0]
        close(replace.chances(own), chances or [0] * len(own))

    np.random.seed(0)
    first, chances = corpus.text(0)[0], np.minimum(expected["replace_probability"][0], 1)
    changed = np.mean([replace(first) != first for _ in range(3000)], 0)
    assert np.abs(changed - chances * (1 - np.array(sampling)[first])).max() < 0.03


def test_uniform_replacement_spares_short_texts_and_draws_only_from_the_pool():
    corpus, names = corpus_of([["good", "film"], ["the", "dull", "plot"], ["great"]], texts.VOCABULARY)
    np.random.seed(0)
    replace = Uniform(corpus, np.arange(2), 0.5)
    assert all((replace(corpus.text(0)[0]) == corpus.text(0)[0]).all() for _ in range(20))
    made = np.array([replace(corpus.text(1)[0]) for _ in range(2000)])
    assert {names[word] for word in made.ravel()} == {"good", "film", "the", "dull", "plot"}
    assert (made != corpus.text(1)[0]).mean() == pytest.approx(0.5 * 4 / 5, abs=0.02)


@jobs.reference("uda", "paraphrase_filter")
def test_paraphrase_filter(given, expected):
    assert [sources.usable(*pair) for pair in given["pairs"]] == expected["kept"]


@jobs.reference("uda", "clean_text")
def test_cleaning(given, expected):
    assert [sources.clean(text) for text in given["texts"]] == expected["cleaned"]


@jobs.reference("uda", "encoding")
@pytest.mark.parametrize("keep", ["tail", "head"])
def test_encoding(given, expected, keep):
    tokeniser = texts.tokeniser([*given["vocabulary"], "[MASK]"], max_length=given["max_length"], keep=keep)
    pieces = tokeniser.split([(given["text"], "")]).ids
    assert [given["vocabulary"][piece] for piece in pieces] == expected["pieces"]
    ids, types, mask = tokeniser.input(pieces, pieces[:0]).tolist()
    assert {"input_ids": ids, "input_mask": mask} == expected[f"keep_{keep}"] and not any(types)


def test_a_pair_loses_pieces_from_its_longer_text():
    definition = texts.tokeniser().definition

    @drawn(st.integers(0, 20), st.integers(1, 20), st.integers(5, 24), st.sampled_from(["head", "tail"]))
    def check(first, second, length, keep):
        a, b = list(range(100, 100 + first)), list(range(200, 200 + second))
        ids, types, mask = Tokeniser(definition, 0, length, keep).input(np.array(a), np.array(b)).tolist()
        while len(a) + len(b) > length - 3:
            (a if len(a) > len(b) else b).pop(-1 if keep == "head" else 0)
        assert ids[: sum(mask)] == [2, *a, 3, *b, 3] and not any(ids[sum(mask) :])
        assert types[: sum(mask)] == [0] * (len(a) + 2) + [1] * (len(b) + 1)

    check()


def classifier(folder="encoder", length=5, **options):
    description = encoder.describe(Model(name=folder, **options), Data(max_length=length))
    return encoder.build(description, ["a", "b"], folder, length), description


@jobs.reference("uda", "bert")
def test_the_ports_and_tensorflows_weights(given, expected):  # pitfall 42
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "intermediate_size": 6, "max_position_embeddings": 5}
    texts.save_encoder(vocabulary=[*texts.VOCABULARY[:5], "a", "b"], **sizes)
    weights = {name: torch.tensor(value) for name, value in given["state_dict"].items()}
    torch.save(weights, "model_steps_100.pt")
    for name, content in given["tf_files_base64"].items():
        Path(name).write_bytes(base64.b64decode(content))
    assert {n: list(v.shape) for n, v in tensorflow.read(Path("bert_model.ckpt")).items()} == expected["tf_shapes"]

    ids, mask = torch.tensor(given["input_ids"]), torch.tensor(given["input_mask"])
    for name in ("model_steps_100.pt", "bert_model.ckpt", *given["tf_files_base64"]):
        model = classifier()[0].eval()
        head = {key: weights[key] for key in ("classifier.weight", "classifier.bias")} if "ckpt" in name else {}
        model.load_state_dict(encoder.completed(model, layouts.read(Path(name), classes_given=True) | head, name))
        close(encoder.logits(model, torch.stack([ids, 0 * ids, mask], 1), torch.arange(2)), expected["logits"])

    assert "classifier.weight" not in layouts.read(Path("model_steps_100.pt"))
    texts.write("reviews.csv", texts.reviews())
    jobs.cli(f"train {texts.TINY} data.max_length=5 steps=1 --weights bert_model.ckpt --out run")  # its rate is 0
    pooler = jobs.final_state("run")["weights"]["model"]["bert.pooler.dense.weight"]
    assert torch.equal(pooler, weights["fc.weight"])
    texts.save_encoder()
    jobs.refused(f"train {texts.TINY} --weights bert_model.ckpt", r"word_embeddings.weight has shape \(7, 4\), but")
    for name in given["tf_files_base64"]:
        whole = Path(name).read_bytes()
        for cut in (0, 60, len(whole) // 2):
            Path(name).write_bytes(whole[:cut])
            with pytest.raises(onward.OnwardError, match="bert_model.ckpt is damaged"):
                layouts.read(Path("bert_model.ckpt"))
        Path(name).write_bytes(whole)


def random_inputs(count, length=12):
    mask = torch.arange(length) < torch.randint(3, length + 1, (count, 1))
    return torch.stack([torch.randint(2, 20, mask.shape) * mask, (torch.arange(length) > 4) * mask, mask], 1).int()


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_quick_forward_pass_has_the_logits_and_gradients_of_transformers(kind, as_on_a_gpu, monkeypatch):
    model, description = classifier(texts.save_encoder(kind=kind), 12, dropout=0)
    config = encoder.config_of(description, ["a", "b"])
    plain = transformers.AutoModelForSequenceClassification.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    plain.load_state_dict(model.state_dict())
    monkeypatch.setattr(bert, "shapes_may_vary", lambda _: not as_on_a_gpu)
    inputs = random_inputs(5)
    ours, theirs = (encoder.logits(each, inputs, torch.arange(5)) for each in (model, plain))
    assert isinstance(model, bert.Bert)
    torch.testing.assert_close(ours, theirs)
    (ours.square().sum() + theirs.square().sum()).backward()
    for name, parameter in plain.named_parameters():
        own = model.get_parameter(name).grad
        torch.testing.assert_close(torch.zeros_like(parameter) if own is None else own, parameter.grad, msg=name)


def test_leaving_out_masked_texts_changes_neither_loss_nor_gradient_despite_dropout():
    model = classifier(texts.save_encoder(), 12)[0]
    nn.init.normal_(model.classifier.weight)
    labelled = random_inputs(9), torch.arange(9) % 2, torch.arange(9) << 20
    pairs = random_inputs(14), random_inputs(14), torch.arange(10, 24) << 20, torch.arange(30, 44) << 20
    method, threshold = Method(confidence=0.8), torch.tensor(0.6)

    def plainly():
        logits = encoder.logits(model, labelled[0], labelled[2])
        kept = loss.unlearnt(logits, labelled[1], threshold)
        original, augmented = (encoder.logits(model, pairs[i], pairs[i + 2]) for i in (0, 1))
        return loss.terms(logits, labelled[1], kept, original, augmented, method)

    results = []
    for means in (plainly(), loss.uda(model, method, {"labelled": labelled, "unlabelled": pairs}, threshold)):
        assert 0 < means["labelled_kept"].total < 9 and 0 < means["unlabelled_kept"].total < 14
        total = objective(as_terms(means, CPU))
        results.append((total, torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_seeded_dropout_drops_its_share_and_ties_no_two_masks():
    dropout, seeds = SeededDropout(0.1, 64), spread(torch.arange(64), 128, axis=1)
    first, second = (dropout(torch.ones(64, 128, 64), seeds, salt) for salt in (1, 2))
    assert torch.equal(first[3:5, :9], dropout(torch.ones(2, 9, 64), seeds[3:5, :9], 1))
    assert first.mean() == pytest.approx(1, abs=0.003) and (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    for a, b in [(first, second), *((first, first.roll(1, axis)) for axis in range(3))]:
        assert abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]) < 0.015
