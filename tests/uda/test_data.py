"""Texts in every layout, and mistakes in them."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import texts

from onward import OnwardError
from onward.data.seeding import seed_all
from onward.recipes.uda import labels
from onward.recipes.uda.config import Augment, Data, Scoring
from onward.recipes.uda.corpus import Corpus
from onward.recipes.uda.data import Files, Split
from onward.recipes.uda.sources import Source
from onward.recipes.uda.tokens import Tokeniser

ROWS = texts.reviews(8, 6)


@pytest.fixture(scope="module")
def definition(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("encoder"))
        return texts.tokeniser().definition


@pytest.fixture
def load(definition):
    def load(path, augment=None, scoring=None, seed=0, **settings):
        data, augment = Data(path=str(path), **settings), Augment(**augment or {})
        files, tokeniser = Files(data, augment, Scoring(**scoring or {})), Tokeniser(definition, 0, 24, "tail")
        classes = labels.find_classes(Corpus(files.training, tokeniser, data), data, path)
        split = Split(files, tokeniser, data, classes, seed)
        split.pairs = split.pool(augment)
        return split

    return load


def contents(split):
    labelled = sorted((sample[0].tolist(), split.classes[sample[1]]) for sample in split.labelled)
    return labelled, sorted(split.pairs[i][0].tolist() for i in range(len(split.pairs)))


def words(split, tokens):
    return split.tokeniser.backend.decode(tokens[0].tolist())


def test_every_layout_gives_the_same_streams(load):  # pitfall 26
    clean = load(texts.write("clean.csv", ROWS))
    assert (len(clean.labelled), len(clean.pairs), clean.classes) == (8, 14, ["neg", "pos"])

    messy = [(text.upper(), f" {label.title() if n == 3 else label} ", "") for n, (text, label) in enumerate(ROWS)]
    texts.write("messy.csv", [("Reviews, 2026",), (), (" Text", "LABEL ", ""), *messy, ("", "", "")], (), delimiter=";")
    Path("messy.csv").write_bytes(b"\xef\xbb\xbf" + Path("messy.csv").read_bytes())
    lines = [json.dumps({"text": text} | ({"label": label} if label else {})) for text, label in reversed(ROWS)]
    Path("rows.jsonl").write_text("\n\n".join(lines))
    official = [(text, label or "unsup", number) for number, (text, label) in enumerate(ROWS)]
    texts.write("official/train.csv", official, ("content", "label", "id"), delimiter="\t")
    for number, (text, label) in enumerate(ROWS):
        file = Path("wrapper/aclImdb/train", label or "unsup", f"{number}_7.txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.replace(" ", "<br /><br />", 1))
    for litter in ("README", "imdb.vocab", "train/urls_pos.txt", "train/pos/._1_7.txt", "train/labeledBow.feat"):
        Path("wrapper/aclImdb", litter).write_text("litter")
    texts.write("port/imdb_sup_train.txt", [(*"abcdef", t, int(y == "pos")) for t, y in ROWS[:8]], (), delimiter="\t")
    Path("lines.txt").write_text("".join(f"{text}\r\n\r\n" for text, _ in ROWS[8:]))

    for path, settings in {
        "messy.csv": {},
        "rows.jsonl": {},
        "official": {},
        "wrapper": {},
        "port": {"unlabelled": "lines.txt", "classes": "neg,pos"},
        texts.write("named.tsv", ROWS, ("Body Text", "mood"), delimiter="\t"): {"text": "body_text", "label": "Mood"},
        texts.write("bare.csv", [row[::-1] for row in ROWS], ()): {"text": 1, "label": 0},
        texts.write("r.csv", [(text, label or "NA") for text, label in ROWS]): {"no_label": "NA"},
    }.items():
        assert contents(load(path, **settings)) == contents(clean), path
    assert load("messy.csv").corpus.digest == clean.corpus.digest


def test_token_ids_are_cut_to_the_length_and_keep_their_pairs(load):  # pitfall 41
    def cells(ids, length=40):
        return [str(row + [0] * (length - len(row))) for row in (ids, [1] * len(ids), [])]

    names = ["input_ids", "input_mask", "input_type_ids"]
    long = [2, *range(5, 25), *range(5, 15), 3]
    labelled = [(*cells(long), 0), (*cells([2, 12, 13, 14, 3]), 1)]
    texts.write("port/imdb_sup_train.txt", labelled, (*names, "label_ids"), delimiter="\t")
    texts.write("port/imdb_sup_test.txt", labelled[1:], (*names, "label_ids"), delimiter="\t")
    pairs = [(*cells([2, 5 + n, 3]), *cells([2, 15 + n, 16, 3])) for n in range(5)]
    texts.write("port/imdb_unsup_train.txt", pairs, [p + n for p in ("ori_", "aug_") for n in names], delimiter="\t")
    split = load("port")
    assert split.labelled[0][0][0].tolist() == [2, *long[-23:]] and len(split.scored["test"]) == 1
    assert len(split.corpus.text(1)[0]) == 1  # un ##watch ##able
    assert [(a[0, 1], b[0, 1]) for a, b, *_ in split.pairs] == [(5 + n, 15 + n) for n in range(5)]

    texts.write("other.tsv", [(*cells([101, 7, 102]), 0)], (*names, "label_ids"), delimiter="\t")
    with pytest.raises(OnwardError, match="other.tsv, line 2: these ids are not from the encoder's"):  # pitfall 42
        load("other.tsv")


def test_ready_made_pairs_stay_together_and_must_be_as_many(load):  # pitfall 41
    rows = [("the film was good", "pos", "a fine film"), ("the plot was dull", "neg", ""), ("a fun plot .", "", "fun")]
    split = load(texts.write("pairs.csv", rows, ("text", "label", "augmented")))
    assert [words(split, pair[1]) for pair in split.pairs] == [
        "a fine film",
        "fun",
    ] and "1 texts have none" in split.notes[-1]

    texts.write("plain.csv", [row[:2] for row in rows])
    Path("again.txt").write_text("the film was fine\n\nthe fun plot\n\n")
    split = load("plain.csv", {"path": "again.txt"})
    assert [words(split, pair[1]) for pair in split.pairs] == ["the film was fine", "the plot was dull", "the fun plot"]
    for count in (2, 4):
        Path("again.txt").write_text("the film was fine\n" * count)
        with pytest.raises(OnwardError, match=f"again.txt has {count} lines, but plain.csv has 3 texts"):
            load("plain.csv", {"path": "again.txt"})
    with pytest.raises(OnwardError, match="No training file has the column 'augmented'"):
        load("plain.csv", {"method": "pairs"})


def test_both_texts_of_a_pair_are_augmented_afresh_by_whole_words(load):
    rows = [(text, "the unwatchable film [SEP]", label) for text, label in ROWS]
    split = load(texts.write("pairs.csv", rows, ("text", "second", "label")), {"method": "uniform"}, pair="second")
    made = set()
    for key in range(30):
        seed_all(key << 32)
        original, augmented, *_ = split.pairs[1]
        for ids, types, _ in (original, augmented):
            assert (ids == 3).sum() == 2 and (ids[types == 1] == 3).sum() == 1
            assert (ids[np.flatnonzero(ids == 12) + 1] == 13).all()
        made.add(augmented[0][augmented[1] == 1].tobytes())
    assert len(made) > 25


def test_what_is_held_out_reaches_neither_stream_whatever_the_seed_or_order(load):
    rows = texts.reviews(200, 0)
    rows += [(text, "") for text, _ in rows] + rows[:50]
    splits = [load(texts.write(f"{s}.csv", rows[:: 1 - 2 * s]), seed=s, labels=21) for s in (0, 1)]
    held = [{texts.corpus.hash[row] for row in texts.rows} for texts in (s.scored["validation"] for s in splits)]
    assert held[0] == held[1] and len(held[0]) == len({text for text, _ in rows}) // 5
    for split in splits:
        assert held[0].isdisjoint(split.corpus.hash[np.concatenate([split.pairs.rows, split.labelled.rows])])
        assert sorted(np.bincount(split.labelled.classes)) == [10, 11]
    assert contents(splits[0])[0] != contents(splits[1])[0]


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["10", "2.0", "2", "1,00", "1.000e+01", "２"], ["1", "2", "10"]),
        (["-1", "1"], ["-1", "1"]),
        (["Sport", "sport", "sport", "sport.", "World  news", "art"], ["art", "sport", "World news"]),
    ],
)
def test_classes_as_people_write_them(load, written, classes):
    assert load(texts.write("a.csv", [("a film", label) for label in written])).classes == classes


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("text\tlabel\ngood\tpos\r\n\r\nbad\n", {}, "a.csv, line 4: 1 cells"),
        ("text,label\ngood,pos\nbad, dull,neg\n", {}, "line 3: 3 cells"),
        ('text,label\n"two\nlines",pos\nbad,ngative\n', {"classes": "neg,pos"}, "line 4: the label 'ngative'"),
        ("text,label\ngood,pos\nbad,neg\nfilm,NA\n", {}, "line 4: the label 'NA' may be a class"),
        ("text,label\ngood,1\nbad,0\nfilm,-1\n", {}, "data.no_label=-1"),
        ("body,label\ngood,pos\n", {}, "no column 'text'. It begins 'body,label'"),
        ("text,mood\ngood,pos\n", {}, "has no labels.*data.label"),
        ("text,label\ngood,pos\n", {}, "only the class 'pos'"),
        ("text,label\n,pos\n,neg\n", {}, "holds no text"),
        ("\n", {}, "a.csv is empty"),
        ("text,label\ngood,1\nbad,2\nfilm,#DIV/0!\n", {}, "line 4: the label '#DIV/0!' may be"),
        ("text,label\ngood,pos\n", {"pair": "second"}, r"no column 'second'. Its columns are \['text', 'label'\]"),
        ("text,label\ngood,pos\nbad,neg\n", {"labels": 1}, "too few for 2 classes"),
        ("text,category,sentiment\ngood,a,pos\n", {}, "Choose one with data.label"),
        ('{"text": "good", "label": ["a", "b"]}', {}, "line 1: 'label' holds several values"),
        ("text,label\ngood,pos\nbad,neg\n", {"holdout": 1}, "leave a class without"),
        ("input_ids\tinput_mask\tinput_type_ids\n[2, 3]\t[1]\t[0, 0]\n", {}, "line 2: input_ids"),
    ],
)
def test_mistakes_name_the_file_and_line(load, content, settings, message):  # pitfall 26
    Path("a.csv").write_text(content, newline="")
    with pytest.raises(OnwardError, match=message):
        load("a.csv", **settings)


def test_nothing_is_lost_or_relabelled_in_silence(load):
    Path("lines.txt").write_text("Loved it.\nReview\nstyle, content, and acting\n")
    rows = [*ROWS, ("good", "NA"), ("bad", "unsup")]
    split = load(texts.write("a.csv", rows), unlabelled="lines.txt", no_label="na", min_characters=5)
    assert (split.classes, len(split.pairs), split.corpus.short) == (["neg", "pos"], len(ROWS) + 3, 2)
    with pytest.raises(OnwardError, match="test.csv, line 2: the label '0' is none of the classes"):
        load(texts.write("a.csv", ROWS), scoring={"test": texts.write("test.csv", [("good", 0)])})
    texts.write("set/train.csv", ROWS)
    with pytest.raises(OnwardError, match="set is a whole data set"):
        list(Source(Path("set"), Data()))
    many = texts.write("many.csv", texts.reviews(150))
    assert contents(load(many, scoring={"test": "a.csv"})) == contents(load(many))


def test_a_file_is_tokenised_once_and_again_if_it_or_the_cache_changes(load, capsys):
    def tokenised():
        return "Tokenising" in capsys.readouterr().err

    first = load(texts.write("once.csv", texts.reviews(seed=7)))
    expected = contents(first)
    assert tokenised() and contents(load("once.csv")) == expected and not tokenised()
    os.truncate(first.corpus.folder / "words", 8)
    assert contents(load("once.csv")) == expected and tokenised()
    assert contents(load(texts.write("once.csv", texts.reviews(seed=8)))) != expected


def test_more_texts_need_less_memory_than_their_tokens(load):
    peaks, sizes = [], []
    for count in (2500, 7500):  # both fill the bounded runs in which texts are tokenised and counted
        texts.write("many.csv", ROWS + [(f"{'a b ' * 110}{n}", "") for n in range(count)])
        tracemalloc.start()
        sizes.append(load("many.csv").corpus.words.nbytes)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < (sizes[1] - sizes[0]) / 2
