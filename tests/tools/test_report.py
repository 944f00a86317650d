import json
import shutil
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from machines import lacking

from onward import Mean
from onward.report.curves import MOST_POINTS, curves_of

HOSTILE = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture
def opened():
    """Gives the function that opens a page in Chromium. No error, dialog or request may come of it."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        lacking("needs chromium")
    with sync_playwright() as playwright:
        page, trouble = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.set_viewport_size({"width": 1300, "height": 2600})
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        yield lambda name: page.goto(Path(name).absolute().as_uri()) and page
        assert not trouble


def lines(page, key):
    chart = page.locator("#curves h3").get_by_text(key, exact=True).locator("+ .js-plotly-plot")
    return chart.evaluate("chart => ({y: chart.data.map(trace => trace.y), marks: chart.layout.shapes.map(s => s.x0)})")


def test_the_page_compares_runs_and_keeps_their_words_as_text(opened):
    def poisoned(model, batch, step):
        return {HOSTILE: Mean(model(batch[0]).square() * torch.where(step.index == 3, torch.nan, 1))}

    jobs.crashing(lambda: jobs.cli("train line.py:Line --out runs/a"), at=13)
    jobs.cli("train line.py:Line --out runs/a")
    jobs.cli(f"train line.py:Line lr=0.02 token=hunter2 'note=</script>{HOSTILE}' --out 'runs/{HOSTILE}'")
    jobs.fit(loss=poisoned, log_every=2, out="script")
    jobs.cli("report runs")
    assert "hunter2" not in Path("report.html").read_text()

    page = opened("report.html")
    assert page.locator("#settings table").first.locator("th").all_inner_texts() == ["Run", "lr", "note", "token"]
    assert f"</script>{HOSTILE}" in page.inner_text("#settings") and page.locator("main b").count() == 0
    losses = [[row["loss"] for row in jobs.rows(run)] for run in (f"runs/{HOSTILE}", "runs/a")]
    assert np.allclose(lines(page, "loss")["y"], losses, rtol=1e-5) and lines(page, "loss")["marks"] == [10]
    assert f"{jobs.rows('runs/a')[-1]['val/loss']:.4g}" in page.inner_text("#scores")
    assert "Crash" in page.inner_text("#events") and HOSTILE in page.locator("#time .ytick").all_text_contents()
    film = page.locator("#pictures figure").last
    film.locator("input").fill("0")
    assert film.inner_text().strip() == "a, step 10" and film.locator("img").evaluate("i => i.naturalWidth") == 21
    page.locator("#overview input").first.uncheck()
    assert np.allclose(lines(page, "loss")["y"], losses[1:], rtol=1e-5)

    jobs.cli("report script --out one.html")
    page = opened("one.html")
    assert lines(page, HOSTILE)["marks"] == [4] and "skipped: 1" in page.inner_text("#events")


def test_a_long_log_is_thinned_without_losing_a_spike_or_tripping_on_a_torn_line():
    rows = [{"step": step, "loss": 99 if step == 12_345 else None if step % 7 == 0 else 1} for step in range(1, 50_001)]
    rows[9] |= {"val/each": [1, 2], "val/score": 0.5}
    Path("metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 50001, "lo')
    curves = curves_of(Path())
    assert curves.keys() == {"loss", "val/score"} and curves["val/score"].thinned() == {"x": [10], "y": [0.5]}
    thin = curves["loss"].thinned()
    assert len(thin["x"]) == MOST_POINTS and thin["x"][-1] == 50_000 and sorted(thin["x"]) == thin["x"]
    assert sorted(thin["high"])[-2:] == [1, 99] and set(thin["low"]) == {1} and thin["y"].count(1) == MOST_POINTS - 1
