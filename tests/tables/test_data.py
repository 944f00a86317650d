"""Reading SciTSR, PubTabNet, and the text boxes of images to predict from."""

import itertools
import json
import shutil
from pathlib import Path

import grids
import jobs
import numpy as np
import pytest
from PIL import Image, ImageOps

from onward import OnwardError
from onward.readers.tree import Tree
from onward.recipes.tables import adjacency, boxes, decoding, labels, pubtabnet, scitsr, scores, splitter, store
from onward.recipes.tables.config import Data, Images, Scoring
from onward.recipes.tables.data import Survey
from onward.recipes.tables.filling import filled
from onward.recipes.tables.inputs import Sizing, Training
from onward.recipes.tables.store import Store
from onward.recipes.tables.table import Cell, Table, Text, Unusable


def records(path):
    found = Store(Path(path), "data.path", "pubtabnet")
    return [found.record(number) for number in range(found.count)]


def survey(**data):
    return Survey(Data(path="tables", **data), Scoring())


def edit_line(number, change):
    lines = [json.loads(line) for line in Path("tables/labels.jsonl").read_text().splitlines()]
    change(lines[number]["html"])
    Path("tables/labels.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@jobs.reference("tables", "pubtabnet_layout")
def test_pubtabnets_tokens(given, expected):
    table, _, html = pubtabnet.read(given["html"], "")
    found = table.layout().tolist(), table.header, [c.kind for c in table.cells], f"<html><body>{html}</body></html>"
    assert found == tuple(expected.values()) and table.html() == html


@pytest.mark.parametrize("packing", [None, "zip", "xztar"])
@pytest.mark.parametrize(("kind", "corner"), [("pubtabnet", (0, 0)), ("scitsr", (0, 0)), ("scitsr", (131.3, 502.9))])
def test_either_format_loose_or_packed_gives_labels_that_decode_to_the_truth(kind, corner, packing):  # pitfalls 34, 36
    grids.write(grids.files(kind, corner=corner), "wrapped/tables")
    found = records(shutil.make_archive("tables", packing, "wrapped") if packing else "wrapped/tables")
    assert len(found) == 16
    for number, record in enumerate(found):
        (image, truth), (table, texts, _) = grids.table(number), record.truth
        assert [cell[:5] for cell in table.cells] == [cell[:5] for cell in truth.cells] and table.header == 1
        for ours, true in zip(table.cells, truth.cells, strict=True):
            assert ours.box == (true.box and pytest.approx(true.box, abs=2 * any(corner) + 0.01))
        profiles = [labels.separators(*axis) * 1.0 for axis in zip(record.edges, image.size[::-1], strict=True)]
        rows, columns = map(splitter.closed_lines, profiles)
        cells = decoding.search(grids.Oracle(table.layout()), (len(rows) - 1, len(columns) - 1), 1)
        summary = scores.summary(np.array([scores.row_of(record, Table(filled(cells, rows, columns, texts), 1))]))
        assert summary["f1"] == summary["teds"] == 1


def test_chunks_find_their_cells_though_texts_repeat_differ_or_come_late():  # pitfall 34
    contents = ["tall one", "0", "", "0", "first line second line", "\\alpha_1", "x"]
    chunks = ["0", "0", "first line", "tall one", "second line", "α1", "stray", "x"]
    cells = [Cell(0, n, 1, n + 1, content) for n, content in enumerate(contents)]
    found = scitsr.matched(cells, [Text((n, 0, n + 1, 1), chunk) for n, chunk in enumerate(chunks)])
    assert [cell.box and cell.box[::2] for cell in found] == [(3, 4), (0, 1), None, (1, 2), (2, 5), (5, 6), (7, 8)]


def test_scitsrs_quirks_change_nothing():
    grids.write(grids.files("scitsr", 1, 0))
    (clean,) = records("tables")
    structure, chunks = grids.scitsr(grids.table(0)[1], grids.table(0)[0].height)
    cells = [cell | {"start_row": cell["start_row"] + 1, "end_row": cell["end_row"] + 1} for cell in structure["cells"]]
    first, last = chunks["chunks"][0], chunks["chunks"][-1]
    first["pos"][:2], last["text"] = first["pos"][1::-1], last["text"] + "1"
    Path("tables/train/structure/00.json").write_text(
        "\ufeff" + json.dumps({"cells": [c for c in cells if c["content"]]})
    )
    Path("tables/train/chunk/00.chunk").write_text(json.dumps(chunks))
    Path("tables/train/img/00.png").rename("tables/train/img/00.PNG")
    assert records("tables")[0].truth == clean.truth


def test_boxes_in_other_cells_and_overlapping_cells_are_unusable():
    image, table = grids.table(2)
    swapped = [cell._replace(box=other.box) for cell, other in zip(table.cells, table.cells[::-1], strict=True)]
    for cells in (swapped, [table.cells[0]._replace(right=2), *table.cells[1:]]):
        with pytest.raises(Unusable):
            labels.bands(labels.as_seen(Table(cells, 1)), image.size[::-1])


def test_rows_and_columns_that_no_image_shows_are_not_learnt():
    box = (0, 0, 1, 1)
    tall = [Cell(0, 0, 2, 1, " "), Cell(0, 1, 2, 2), Cell(0, 2, 2, 3, "a", box)]
    below = [Cell(2, 0, 3, 1, "b", box), Cell(2, 1, 3, 2), Cell(2, 2, 3, 3, "c", box), Cell(3, 0, 4, 3)]
    table = labels.as_seen(Table(tall + below, 2))
    assert [cell[:5] for cell in table.cells if cell.box] == [(0, 1, 1, 2, "a"), (1, 0, 2, 1, "b"), (1, 1, 2, 2, "c")]
    assert (table.shape, table.header, len(table.cells)) == ((2, 2), 1, 4) and table.cells[0].markup == " "


def test_unusable_tables_are_counted_named_and_scored_and_damaged_ones_need_consent():  # pitfalls 10, 34
    def without_boxes(html):
        html["cells"] = [{"tokens": cell["tokens"]} for cell in html["cells"]]

    grids.write()
    edit_line(1, without_boxes)
    edit_line(13, without_boxes)
    edit_line(2, lambda html: html["structure"]["tokens"].insert(2, '<td colspan="99999999999">'))
    found = survey()
    assert (len(found.train), len(found.scored["val"])) == (10, 4)
    assert all(word in "\n".join(found.notes) for word in ("3 of 16", "01.png", "02.png", "13.png", "text box"))

    Path("tables/val/14.png").write_bytes(Path("tables/val/14.png").read_bytes()[:90])
    edit_line(3, lambda html: html["cells"].pop())
    with Path("tables/labels.jsonl").open("a") as file:
        file.write('{"filename": "00.png", "split": "other", "html": {}}\n{"filename": "01.pn')
    with pytest.raises(OnwardError, match="(?s)jsonl, line 4.*14.png is cut.*'other'.*line 18.*4 of 18.*skip_bad"):
        survey()
    jobs.cli(f"train {grids.TINY} data.skip_bad=true steps=1 --out run")
    assert jobs.rows("run")[-1]["val/tables"] == 4 and jobs.rows("run")[-1]["val/recall"] <= 0.5


def test_labels_are_built_once_and_again_when_a_file_changes(monkeypatch):
    grids.write()
    first = survey().train.digest
    with monkeypatch.context() as patch:
        patch.setattr(labels, "bands", None)
        grids.write({f"runs/a/{name}": b"{}" for name in ("experiment.json", "metrics.jsonl", "pictures/1.png")})
        assert survey().train.digest == first
    edit_line(0, lambda html: html["cells"][0]["tokens"].append("!"))
    assert survey().train.digest != first


def test_labels_are_built_in_parts_of_which_a_kill_loses_only_one(monkeypatch):
    grids.write()
    whole, bands, calls = records("tables"), labels.bands, itertools.count(1)
    monkeypatch.setattr(store, "TABLES_IN_A_PART", 5)
    monkeypatch.setattr(labels, "bands", lambda *arguments: 1 / (next(calls) - 12) and bands(*arguments))
    with pytest.raises(ZeroDivisionError):
        records("tables")
    assert [record.truth for record in records("tables")] == [record.truth for record in whole]
    assert next(calls) == 12 + 6 + 1


@pytest.mark.parametrize(("factor", "message"), [(2, "span only"), (0.5, "lies outside")])
def test_images_at_another_scale_than_their_boxes_are_refused(factor, message):
    grids.write()
    for path in Path("tables").glob("*/*.png"):
        ImageOps.scale(Image.open(path), factor).save(path)
    jobs.refused(f"train {grids.TINY}", f"(?s)no usable table.*00.png: .*{message}")


def test_the_test_part_never_chooses_the_checkpoint_and_the_complicated_tables_are_scored_apart():
    grids.write({name.replace("val/", "test/"): data for name, data in grids.files("scitsr", 20).items()})
    Path("tables/SciTSR-COMP.list").write_text("21\r\n23\r\n")
    jobs.cli(f"train {grids.TINY} steps=2 eval_every=1 --out run")
    first, last = jobs.rows("run")
    assert (first["val/tables"], last["test/tables"], last["test/comp/tables"]) == (2, 4, 2)
    assert "test/f1" not in first and "Tables to train on: 18" in jobs.log()
    grids.write(folder="own")
    other = Survey(Data(path="own"), Scoring(path="tables"))
    assert {name: part.store.kind for name, part in other.scored.items()} == {"val": "PubTabNet", "test": "SciTSR"}


@pytest.mark.parametrize("size", [(3000, 4000), (20, 30_000), (700, 1100)])
def test_an_oversized_table_is_scaled_into_the_budget(size):
    sizing = Sizing(Images(), 8)
    height, width = sizing.rounded(sizing.scaled(size)) + 49
    assert height * width <= 800_000 and sizing.scaled([300, 400]).tolist() == [300, 400]


def test_its_labels_are_scaled_with_it():
    grids.write()
    pixels, page = Training(survey().train, Sizing(Images(scale=16, pixels=40_000), 8), 1)[0]
    assert 20_000 < pixels.shape[0] * pixels.shape[1] <= 40_000
    dark = (pixels[: page.size[0]].amin((1, 2)) < 128).numpy()
    assert (dark != labels.separators(page.edges[0], page.size[0])).mean() > 0.95


def test_what_is_no_data_set_is_refused():
    Path("tables").mkdir()
    jobs.refused(f"train {grids.TINY}", "tables has no tables.*PubTabNet.*SciTSR")
    grids.write({"labels.jsonl": b'{"text": "a"}\n'})
    jobs.refused(f"train {grids.TINY} data.path=tables/labels.jsonl", "labels.jsonl, line 1 needs a filename")


BOXES = {
    "a.json": '[{"text": "1 < 2", "box": [1, 2, 11.5, 9]}]',
    "a.JSON": '\ufeff{"words": [{"Text": "1 < 2", "bbox": [1, 2, 11.5, 9]}]}',
    "a.png.jsonl": '{"text": "1 < 2", "box": [1, 2, 11.5, 9]}\n\n',
    "a.jsonl": '{"text": "1 < 2", "box": [[1, 2], [11.5, 2], [11.5, 9], [1, 9]]}',
    "a.csv": "Words\r\n\r\nText;X0;Y0;X1;Y1\r\n1 < 2;1;2;11,5;9\r\n",
    "a.tsv": "level\tleft\ttop\twidth\theight\tconf\ttext\n1\t0\t0\t20\t20\t-1\t\n5\t1\t2\t10.5\t7\t96\t1 < 2\n",
}


@pytest.mark.parametrize("name", BOXES)
def test_text_boxes_as_people_save_them(name):
    Path(name).write_text(BOXES[name])
    assert boxes.beside(Tree(Path()), "a.png", Image.new("RGB", (20, 20))) == [Text((1, 2, 11.5, 9), "1 &lt; 2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a", "box": [1, 2, 3]}]', "item 1: .*1, 2, 3.* is no text box"),
        ('[{"text": "a", "box": [9, 9, 3, 3]}]', "item 1: .* is no text box"),
        ('[{"text": "a", "box": [30, 2, 40, 9]}]', "outside the 20 × 20 image"),
        ('[{"text": "a", "box": [0.1, 0.2, 0.5, 0.9]}]', "fractions"),
        ('[\n{"text": "a"', "line 2: this is not JSON"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=range(6),
)
def test_bad_text_boxes_are_explained(content, message):
    Path("a.json").write_text(content)
    with pytest.raises(OnwardError, match=f"a.json.*{message}"):
        boxes.beside(Tree(Path()), "a.png", Image.new("RGB", (20, 20)))


def test_adjacency_sees_through_markup():
    assert adjacency.compared("<b>a &lt; b</b>\n") == "A<B"
