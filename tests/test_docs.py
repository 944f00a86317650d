"""Every example in the docs runs, page by page, in the order in which it is written."""

import re
import runpy
import shlex
from pathlib import Path

import jobs
import pytest
import typer.main

from onward.cli import app
from onward.config import Config

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


SMALLER = {
    "imm": "batch_size=16 eval.count=20",
    "stylegan": "batch_size=4 eval.count=8 eval.real=8",
    "stylegan/encoder": "batch_size=4 data.holdout=4",
    "imm/small": "batch_size=4 eval.count=8 eval.real=8",
    "tables": "batch_size=2 eval.beam=1",
    "uda": "batch_size=2",
    "segmentation": "batch_size=2 images.sizes=64 images.crop=32 head.kmeans_images=2",
}


#: The commands behind the measured figures name data that a page's own script has a stand-in for.
STAND_INS = {
    "data.path=cats.zip": "data.path=discs",
    "data.path=cifar10-train-8k.zip": "data.path=shapes",
    "eval.path=cifar10-test-2k.zip": "eval.path=shapes",
    "data.path=pubtables.tar.xz": "data.path=tables",
    "samples=28000": "steps=200",
}


def shortened(words):
    """The presets take minutes, so their examples run for a hundredth of their steps, on less at a time."""
    if words[0] not in ("train", "check", "sweep", "fork") or ".py:" in words[1]:
        return words
    words = [STAND_INS.get(word, word) for word in words]
    steps = next((int(word[6:]) for word in words if word.startswith("steps=")), 3000)
    smaller = SMALLER.get(words[1]) or SMALLER.get(words[1].partition("/")[0], SMALLER["imm"])
    return [*words, f"steps={steps // 100}", *smaller.split()]


def command_lines(text):
    lines = text.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def parse(words):
    """For a command that needs a cluster, or weights that are not ours to ship: its options and settings are sound."""
    given = typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:]).params
    if "/" in given.get("config", ""):
        Config().read(given["config"]).override(given["overrides"] or ()).recipe()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    monkeypatch.setattr("onward.sweep.local._start", jobs.TrialHere)
    monkeypatch.setattr("onward.engine.checking._SECONDS_TO_TIME", 0.1)
    script = []
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            script.append(text)
        elif language == "text":
            for words in (words for words in command_lines(text) if words[0] == "onward"):
                jobs.cli(shlex.join(shortened(words[1:]))) if STAND_INS.keys() & set(words) else parse(words[1:])
        elif language == "sh":
            for words in command_lines(text):
                if words[0] == "onward":
                    jobs.cli(shlex.join(shortened(words[1:])))
                elif Path(words[1]).is_file():
                    runpy.run_path(words[1], run_name="__main__")
                else:  # the scripts that set up and test, and the examples, which have a test of their own
                    assert (ROOT / words[1]).is_file()
    if script:
        Path("page.py").write_text("\n\n".join(script))
        runpy.run_path("page.py", run_name="__main__")
        logs = [log.read_text() for log in Path("runs").glob("*/log.txt")]
        assert len(logs) >= len(re.findall(r"onward\.(?:fit|train)\(", "".join(script)))
        assert all("Finished" in log or "Stopped early" in log for log in logs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_is_that_of_the_types():
    reference = runpy.run_path(ROOT / "scripts/reference.py")
    assert reference["PAGE"].read_text() == reference["page"](), "run scripts/reference.py"


def test_the_classifier_learns(capsys):
    runpy.run_path(ROOT / "examples/classifier.py")
    assert float(re.search(r"Accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 95


def test_the_gan_learns(capsys):
    runpy.run_path(ROOT / "examples/gan.py")
    radius, spread = map(float, re.search(r"Radius: (\S+) ± (\S+),", capsys.readouterr().out).groups())
    assert radius == pytest.approx(2, abs=0.2) and spread < 0.5
