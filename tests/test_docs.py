"""Every example in the docs runs, page by page, in the order in which it is written."""

import re
import runpy
import shlex
from pathlib import Path

import jobs
import pytest

from onward.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def shortened(words):
    """The presets take minutes, so their examples run for a hundredth of their steps, on less at a time."""
    if words[0] != "train" or ".py:" in words[1]:
        return words
    steps = next((int(word[6:]) for word in words if word.startswith("steps=")), 3000)
    smaller = SMALLER.get(words[1]) or SMALLER.get(words[1].partition("/")[0], SMALLER["imm"])
    return [*words, f"steps={steps // 100}", *smaller.split()]


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page):
    script = []
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            script.append(text)
        elif language == "sh":
            for words in (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()):
                if words[0] == "onward":
                    jobs.cli(shlex.join(shortened(words[1:])))
                elif Path(words[1]).is_file():
                    runpy.run_path(words[1], run_name="__main__")
                else:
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
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_setting_is_documented():
    documented = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in documented] == []
