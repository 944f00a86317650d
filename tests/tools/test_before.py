"""Before a run: check, help, and references in YAML."""

import importlib.metadata
import re
from pathlib import Path

import jobs
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from onward import OnwardError
from onward.catalogue import entries
from onward.cli import app
from onward.config import Config, presets
from onward.run.summary import Summary


def numbers(bad=(), count=150):
    Path("numbers").mkdir()
    for number in range(count):
        Path(f"numbers/{number:03d}.txt").write_text("bad" if number in bad else f"{number / count}")


def test_check_tells_size_and_duration_and_leaves_nothing(monkeypatch):
    numbers()
    Path("slow").touch()
    monkeypatch.setattr("onward.engine.checking._SECONDS_TO_TIME", 0.3)
    before = set(Path().iterdir())
    printed = jobs.cli("check line.py:Line data.path=numbers width=5 steps=36000")
    assert "Read 150 samples of 'data'" in printed and "Read 21 samples of 'val'" in printed
    assert re.search(r"model +10 +10\n", printed) and re.search(r"Memory: \d\.\d GB", printed)
    step = float(re.search(r"([\d.]+) ms a step", printed)[1])
    amount, unit = re.search(r"Expected: ([\d.]+) (min|h) for 36,000 steps", printed).groups()
    assert step >= 100 and float(amount) * {"min": 1, "h": 60}[unit] == pytest.approx(0.6 * step, rel=0.05)
    assert set(Path().iterdir()) - before <= {Path("__pycache__")}


@pytest.mark.parametrize("workers", [0, 2])
def test_check_names_every_bad_file_of_a_users_data_set(workers):
    numbers(bad=range(0, 150, 10))
    done = CliRunner().invoke(app, ["check", "line.py:Line", "data.path=numbers", f"workers={workers}"])
    assert re.findall(r"(\d+)\.txt is bad", done.stdout) == [f"{number:03d}" for number in range(0, 150, 10)]
    assert str(done.exception) == "15 samples cannot be loaded."


def test_training_names_ten_bad_images_and_check_all():
    Path("images").mkdir()
    for number in range(30):
        Image.new("RGB", (8, 8)).save(path := Path(f"images/{number:02d}.png"))
        path.write_bytes(path.read_bytes()[: 45 if number % 2 else None])
    line = "imm/small data.path=images eval.features=null"
    jobs.refused(f"train {line}", r"(?s)19\.png.*And 5 more, which `onward check` names.*15 of 30 images")
    done = CliRunner().invoke(app, ["check", *line.split()])
    assert re.findall(r"images/(\d+)\.png", done.stdout) == [f"{number:02d}" for number in range(1, 30, 2)]


def test_check_fails_on_a_loss_that_is_not_finite():
    jobs.refused("check line.py:Line slope=1e30", "trial step was skipped")


@pytest.mark.parametrize("preset", presets())
def test_each_setting_of_a_preset_has_a_meaning_and_its_value_is_shown(preset):
    config, shown = Config().read(preset), jobs.cli(f"train {preset} --help")
    assert "--nproc" in shown and presets()[preset].read_text().partition("\n")[0][2:] in jobs.cli("list")
    for entry in entries(config.recipe_class()):
        assert entry.meaning and f"\n  {entry.key}=" in shown, entry.key
    # What is shown can be typed back.
    typed = re.findall(r"^  (\S+=.*)", jobs.cli(f"list {preset}"), re.MULTILINE)
    if "imagenet" not in preset:  # whose network.size stands for three others
        assert Config().read(preset).override(typed).recipe()[0].as_config() == config.recipe()[0].as_config()


def test_a_users_recipe_gets_help_and_every_command():
    shown = jobs.cli("list line.py:Line token=hunter2")
    assert "lr=0.1\n      The rate of SGD." in shown and "batch_size=8\n      Samples per step" in shown
    assert "hunter2" not in shown
    Path("x.txt").write_text("2")
    jobs.cli("train line.py:Line steps=100 --out run")
    jobs.commands(["eval run", "sample run --out made", "predict run x.txt --out told", "export run w.safetensors"])
    assert Path("told/x.txt").read_text() == "6.0" and Path("made/weight.png").exists()


def settings(text, *overrides):
    Path("a.yaml").write_text(f"recipe: line.py:Line\n{text}")
    return Config().read("a.yaml").override(overrides).recipe()[0]


def test_references_follow_inheritance_overrides_and_defaults():
    Path("base.yaml").write_text("recipe: line.py:Line\nsave_every: ${steps}\nnote: w${width}-${ data.path }-$${x}\n")
    recipe = settings("extends: base.yaml\neval_every: ${save_every}\ndata: {path: here}", "steps=70")
    assert (recipe.save_every, recipe.eval_every, recipe.note) == (70, 70, "w1-here-${x}")
    assert settings("accept: ['${note}', b]\nnote: a").accept == ("a", "b")


def test_text_from_the_command_line_stays_text_through_the_saved_config():
    jobs.cli("train line.py:Line 'note=${steps} $${a' --out run")
    assert Config().read("run/config.yaml").recipe()[0].note == Summary(Path("run")).config["note"] == "${steps} $${a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: ${slop}", r"a.yaml, line 2: lr: \${slop} is no setting.*Did you mean slope"),
        ("lr: ${slope}\nslope: ${lr}", "go in a circle"),
        ("token: hunter2\nnote: x${token}", "token is a secret"),
        ("accept: " + "a" * 60_000 + "\nnote: ${accept}${accept}${accept}", "over 128 KiB"),
        ("lr: ${note}", "line 2: lr: should be a valid number"),
    ],
    ids=["unknown", "circle", "secret", "large", "type"],
)
def test_bad_references_are_named(text, message):
    with pytest.raises(OnwardError, match=message):
        settings(text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train line.py:Line --batch-size 4", "A setting is written batch_size=4"),
        ("train line.py:Line out=here", "write --out"),
        ("sweep line.py:Line --grid lr=1,2 steps=3,4 --out sweep", "write --grid steps=3,4"),
    ],
)
def test_habits_from_elsewhere_get_a_hint(line, message):
    jobs.refused(line, message)


def test_the_version():
    assert jobs.cli("--version") == f"onward {importlib.metadata.version('onward')}\n"


@pytest.mark.parametrize(("unit", "span", "warns"), [("step", 3, True), ("epoch", 3, False), ("step", 19, False)])
def test_a_scheduler_that_seems_to_count_epochs_is_pointed_out(unit, span, warns):
    optimizer = torch.optim.SGD((model := jobs.network()).parameters())
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, span)
    jobs.fit(model, optimizer=optimizer, scheduler=cosine, schedule_unit=unit, epochs=3)
    assert ("look like epochs" in jobs.log()) == warns
