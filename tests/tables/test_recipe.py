"""The recipe through the commands."""

import csv
import json
import shutil
from pathlib import Path

import grids
import jobs
import lxml.html
import pytest
import ranks
import texts
import torch
from grids import PUBLISHED, TINY
from PIL import Image


@pytest.fixture(autouse=True)
def data(scratch):
    grids.write()


def test_it_learns_and_a_run_alone_predicts_files_in_which_text_stays_text():  # pitfall 36
    grids.write(grids.files(train=40, val=8))
    wider = "backbone.widths=8,12 backbone.pyramid=8 splitter.width=12 embedder.width=24 merger.width=16"
    wider += " images.shrink=0 lr=8e-3"
    jobs.cli(f"train {TINY} {wider} steps=200 eval_every=200 save_every=200 log_every=200 --out run")
    scores = json.loads(jobs.cli("eval run"))
    assert scores["val/f1"] == jobs.rows("run")[-1]["val/f1"] > 0.95 and scores["val/spans/teds"] > 0.95
    assert Image.open("run/pictures/overlays-sheet-00000200.png").width > 60

    shutil.rmtree("tables")
    Path("scans").mkdir()
    image, truth = grids.table(41)
    words = ["<script>alert(1)</script>", "=1+1", "-3.5", 'a,"b" & ç', *map(str, range(20))]
    boxes = [{"text": word, "box": cell.box} for word, cell in zip(words, truth.cells, strict=False)]
    for name in ("<i>", "bare", "bad"):
        image.save(f"scans/{name}.png")
    Path("scans/<i>.json").write_text(json.dumps(boxes))
    Path("scans/bad.json").write_text("{")
    for _ in range(2):  # results among the inputs are not taken for more of them
        jobs.refused("predict run scans --out scans", "(?s)bad.json, line 1.*1 of 3 files")

    result = json.loads(Path("scans/<i>.table.json").read_text())
    spans = [(c["row"], c["column"], c["row"] + c["rowspan"], c["column"] + c["colspan"]) for c in result["cells"]]
    assert spans == [cell[:4] for cell in truth.cells] and result["header_rows"] == 1
    page = lxml.html.parse("scans/<i>.table.html")
    assert [cell.text for cell in page.iter("td")] == [c["text"] for c in result["cells"]] == words[: len(spans)]
    assert not page.xpath("//script | //i") and page.findtext(".//title") == "<i>.png"
    with Path("scans/<i>.table.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert [text for row in rows for text in row if text][:4] == [words[0], "'=1+1", "-3.5", words[3]]
    assert {len(row) for row in rows} == {truth.shape[1]} and Image.open("scans/bare.table.png").size == image.size


@pytest.mark.parametrize("settings", ["", f"{PUBLISHED} text.name=encoder"])
def test_it_resumes_exactly_also_from_a_zip(settings):
    texts.save_encoder()
    jobs.cli(f"train {TINY} {settings} --out unbroken")
    jobs.crashing(jobs.cli, at=6, line=f"train {TINY} {settings} --out run")
    archive = shutil.make_archive("tables", "zip", "tables")
    jobs.cli(f"train {TINY} {settings} data.path={archive} workers=2 --out run")
    jobs.assert_identical("run", "unbroken")
    shutil.rmtree("encoder")
    assert "val/teds" in jobs.cli("eval run")
    if settings:
        jobs.refused("predict run tables/val --out out", "has no text boxes beside it")
    grids.write(grids.files(train=11), "others")
    jobs.refused("eval run data.path=others", "other tables than the run was trained on")
    Path(archive).unlink()
    assert json.loads(jobs.cli("eval run eval.path=others"))["val/tables"] == 4


def test_pieces_and_processes_give_the_whole_batchs_gradient():
    line = f"train {TINY} steps=3 lr=1e-7 log_every=1 clip=null eval.overlays=0"
    jobs.commands([f"{line} --out whole", f"{line} micro_batch=1 --out pieces"])
    ranks.run(2, jobs.cli, line=f"{line} --out two")
    for run in ("pieces", "two"):
        torch.testing.assert_close(jobs.rows(run), jobs.rows("whole"), rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(*(jobs.final_state(r)["optimizers"] for r in (run, "whole")), rtol=1e-3, atol=1e-6)


def test_half_precision_trains_and_odd_images_get_a_grid():
    jobs.cli(f"train {TINY} {PUBLISHED} precision=bf16 steps=2 --out run")
    assert "not finite" not in jobs.log()
    for number, size in enumerate([(1, 1), (3, 900), (40, 2)]):
        Image.new("LA", size).save(f"{number}.png")
    assert "3 predictions" in jobs.cli("predict run 0.png 1.png 2.png --out out")


@pytest.mark.parametrize("preset", ["scitsr", "pubtabnet"])
def test_a_published_preset_starts_from_imagenets_weights_and_takes_a_step(preset):
    grids.write(grids.files(preset, train=1, val=0), "one")
    smaller = "backbone.pretrained=resnet18.a1_in1k backbone.depths=2,2,2,2 backbone.pyramid=8 embedder.width=8"
    jobs.cli(f"train tables/{preset} {smaller} data.path=one images.scale=0.5 device=cpu steps=1 --out run")
    assert jobs.final_state("run")["weights"]["model"]["backbone.layer4.1.bn2.num_batches_tracked"] > 1
    jobs.refused(
        f"train tables/{preset} {smaller} data.path=one backbone.depths=2,2,2,1", "layer4.1.conv1.weight is not"
    )
