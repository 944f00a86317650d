"""Presets, YAML files and overrides."""

from pathlib import Path

import jobs
import pytest

from onward import OnwardError
from onward.config import Config, presets

RECIPE = """
import onward

class Data(onward.Section):
    path: str | None = None
    flip: bool = True
    sizes: list[int] = [1]

class Mine(onward.Recipe):
    steps: int = 100
    lr: float = 0.1
    data: Data = Data()
"""


@pytest.fixture(autouse=True)
def recipe_file(scratch):
    Path("mine.py").write_text(RECIPE)


def load(text=None, *overrides):
    if text is not None:
        Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Config().read("mine.py:Mine" if text is None else "c.yaml").override(overrides).recipe()[0]


def test_text_becomes_the_settings_type():  # pitfall 19
    recipe = load(
        "recipe: mine.py:Mine\nlr: 1e-4\nsteps: 1e3\n", "data.flip=False", "data.path=007", "data.sizes=[2, 3]"
    )
    assert (recipe.lr, recipe.steps, recipe.data.flip, recipe.data.path) == (1e-4, 1000, False, "007")
    assert recipe.data.sizes == [2, 3]
    recipe = load(None, "steps=1e4", "batch_size=1_024", "compile=False", "precision=BF16", "clip=none", "device=CPU")
    assert (recipe.steps, recipe.batch_size, recipe.compile, recipe.precision) == (10_000, 1024, False, "bf16")
    assert (recipe.clip, recipe.device) == (None, "cpu")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffrecipe: mine.py:Mine\r\nlr: 0.5\r\ndata:\r\n  flip: no\r\n",
        "# title\n---\n\nrecipe: mine.py:Mine\n\nlr: '.5'  # half\ndata.flip: OFF\n",
        "recipe: mine.py:Mine\nlr: 5E-1\ndata: {flip: false}".encode("utf-16"),
        '{"recipe": "mine.py:Mine", "lr": 0.5, "data": {"flip": false}}',
        "recipe: mine.py:Mine\nlr: 0.5\ndata.flip: false\ndata:\n",
    ],
)
def test_files_as_people_save_them(text):
    assert load(text).as_config() == load(None, "lr=0.5", "data.flip=false").as_config()


def test_a_file_extends_another_beside_it_and_a_length_replaces_the_inherited_one():
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text("recipe: ../mine.py:Mine\nsteps: 5\nlr: 0.2\ndata: {path: a, flip: false}")
    recipe = load("extends: sub/base.yaml\nepochs: 2\ndata: {path: b}")
    assert (recipe.steps, recipe.epochs, recipe.lr, recipe.data.path, recipe.data.flip) == (None, 2, 0.2, "b", False)
    assert load(None, "samples=9").steps is None


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (None, ["bach_size=3"], "command line: bach_size: unknown setting. Did you mean batch_size?"),
        (None, ["flip=false"], "Did you mean data.flip?"),
        (None, ["dat.flip=false"], "Did you mean data.flip?"),
        (None, ["lr"], "key=value"),
        (None, ["compile=maybe"], "compile: should be 'auto', or should be a valid boolean"),
        (None, ["steps=3", "epochs=2"], "only one of"),
        (None, ["batch_size=0"], "batch_size: should be greater than 0"),
        (None, ["lr=nan"], "lr: should be a finite number"),
        ("recipe: mine.py:Mine\ndata:\n  flipp: true", [], "c.yaml, line 3: data.flipp: unknown setting. Did you mean"),
        ("recipe: mine.py:Mine\nlr: 0,5", [], "c.yaml, line 2: lr: should be a valid number"),
        ("recipe: mine.py:Mine\nsteps: true", [], "line 2: steps: should be a number"),
        ("recipe: mine.py:Mine\nlr: 1\nlr: 2", [], 'line 3: not valid YAML: found duplicate key "lr"'),
        ("recipe: mine.py:Mine\ndata:\n\tflip: true", [], "line 3: not valid YAML"),
        ("recipe: mine.py:Mine\nlr: !!python/object/apply:os.getpid []", [], "lr: should be a valid number"),
        ("recipe: mine.py:Other", [], "no subclass of onward.Recipe called Other. It has ['Mine']"),
        ("recipe: gone.py:Mine", [], "gone.py does not exist"),
        ("lr=0.1", [], "key: value"),
        ("lr: 0.1", [], "name no recipe"),
        ("extends: c.yaml", [], "extends itself"),
        ("extends: imm/digit", [], "Did you mean imm/digits?"),
        (b"lr: \xe9", [], "UTF-8"),
        (BOMB, [], "over 100,000 values"),
        ("a: " + "[" * 5000 + "]" * 5000, [], "nested more than"),
        ("# " + "x" * 2**20, [], "over 128 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_name_the_place_and_the_remedy(text, overrides, message):  # pitfall 19
    with pytest.raises(OnwardError) as refusal:
        load(text, *overrides)
    assert message in str(refusal.value)


def test_fit_refuses_a_misspelt_setting_before_it_touches_the_disk():
    with pytest.raises(OnwardError, match="Did you mean save_every"):
        jobs.fit(save_evry=3)
    assert not Path("run").exists()


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name):
    assert Config().read(name).recipe()[1].partition(".")[0] == name.partition("/")[0]
