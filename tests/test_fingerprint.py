"""What counts as the same model, loss and data."""

import argparse
import json
import runpy
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from onward.engine.experiment import Change, changes
from onward.run.fingerprint import fingerprint


def changed(first, second):
    old, new = (
        json.loads(json.dumps(fingerprint("it", thing, saved=isinstance(thing, nn.Module))))
        for thing in (first, second)
    )
    return [key for key, kind in changes(old, new).items() if kind is not Change.PLACE]


SCRIPT = """
import torch
WEIGHT, UNUSED, device, calls = 0.5, 1, "cpu", 0
settings = {"smoothing": 0.1, "lr": 0.01}
history = []

def helper(x):
    return x * 2

def loss(model, batch):
    global calls
    calls += 1
    history.append(batch)
    return helper(model(batch.to(device))) * WEIGHT + settings["smoothing"]

short, steps = lambda model, batch: model(batch) + 1, 10
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "keys"),
    [
        ("loss", "* WEIGHT", "/ WEIGHT", ["it"]),
        ("loss", "x * 2", "x * 3", ["it"]),
        ("loss", "= 0.5", "= 0.7", ["it.WEIGHT"]),
        ("loss", "0.1", "0.2", ["it.settings"]),
        ("loss", "0.01", "0.02", []),
        ("loss", '1, "cpu", 0', '2, "cuda:1", 7', []),
        ("loss", "history = []", "history = [1]", []),
        ("loss", "    global calls", '    """Why."""\n\n    global calls  # a comment', []),
        ("short", "+ 1,", "+ 2,", ["it"]),
        ("short", ", 10", ", 20", []),
    ],
)
def test_functions(name, old, new, keys):
    assert old in SCRIPT
    Path("a.py").write_text(SCRIPT)
    Path("b.py").write_text(SCRIPT.replace(old, new))
    first, second = (runpy.run_path(file)[name] for file in ("a.py", "b.py"))
    assert changed(first, second) == keys


def test_closures_count_by_the_attributes_that_they_read():
    def make(**values):
        args = argparse.Namespace(**{"temperature": 1.0, "workers": 0} | values)
        return lambda model, batch: model(batch) / args.temperature

    assert changed(make(), make(temperature=2.0)) == ["it.args"]
    assert changed(make(), make(workers=8)) == []


def test_functions_without_source():
    assert changed(eval("lambda x: x + 1"), eval("lambda x: x + 2")) == ["it"]
    assert changed(eval("lambda x: x + 1"), eval("lambda x:  x+1")) == []


class Scaled(nn.Linear):
    def __init__(self, scale, unread=None):
        super().__init__(2, 2)
        self.scale, self.unread = scale, unread

    def forward(self, x):
        return super().forward(x) * self.scale


def test_models_count_by_structure_and_settings_not_by_weights():
    assert changed(Scaled(1.0), Scaled(1.0, unread=object())) == []
    assert changed(Scaled(1.0), torch.compile(Scaled(1.0))) == []
    assert changed(Scaled(1.0), Scaled(2.0)) == ["it.scale"]
    assert changed(Scaled(1.0), Scaled(1.0).requires_grad_(False)) == ["it"]
    assert changed(nn.Sequential(nn.ReLU()), nn.Sequential(nn.GELU())) == ["it"]
    assert changed(nn.Sequential(nn.Dropout(0.1)), nn.Sequential(nn.Dropout(0.2))) == ["it"]
    assert changed(nn.CrossEntropyLoss(), nn.CrossEntropyLoss(label_smoothing=0.1)) == ["it.label_smoothing"]
    assert changed(nn.CrossEntropyLoss(torch.ones(2)), nn.CrossEntropyLoss(torch.arange(2.0))) == ["it"]
    assert changed(nn.Dropout(), nn.Dropout().eval()) == ["it.training"]


def test_data_may_differ_by_rounding_and_no_more():
    x = torch.randn(10_000, 50)
    edited = x.clone()
    edited[1234, 5] += 1
    assert changed(TensorDataset(x), TensorDataset(x * 3 / 3 + 1e-8)) == []
    assert changed(TensorDataset(x), TensorDataset(edited)) == ["it.tensors"]
    assert changed(TensorDataset(x), TensorDataset(x.flip(0))) == ["it.tensors"]
    assert changed(np.arange(9), np.arange(9)[::-1]) == ["it"]
    assert changed(list(range(5000)), [*range(4997), 1, 4998, 4999]) == ["it"]
    assert changed(DataLoader(x, 4), DataLoader(x, 4, num_workers=2)) == []
    assert changed(DataLoader(x, 4), DataLoader(x, 4, shuffle=True))


class Files(Dataset):
    def __init__(self, root, flip=True):
        self.root, self.files, self.flip, self.cache = root, sorted(root.iterdir()), flip, {}

    def __getitem__(self, index):
        self.cache[index] = (self.root / self.files[index]).read_text()
        return self.cache[index][:: -1 if self.flip else 1]


@pytest.mark.parametrize("count", [1, 3])
def test_files_count_by_name_and_size_wherever_they_lie(tmp_path, count):
    for folder, text in (("a", "x"), ("b", "x"), ("c", "longer")):
        (tmp_path / folder).mkdir()
        for name in range(count):
            (tmp_path / folder / str(name)).write_text(text)
    first, used = Files(tmp_path / "a"), Files(tmp_path / "a")
    assert used[0] == "x" and changed(first, used) == []
    assert changed(first, Files(tmp_path / "b")) == []
    assert "it.files" in changed(first, Files(tmp_path / "c"))
    assert changed(first, Files(tmp_path / "a", flip=False)) == ["it.flip"]


def test_strings_are_stored_only_as_hashes():
    token = "hunter2"
    assert token not in json.dumps(fingerprint("it", lambda: token))


def test_code_and_values_in_a_module_of_ones_own():
    def loss_with(text):
        Path("helpers.py").write_text(text)
        helpers = types.ModuleType("helpers")
        helpers.__file__ = str(Path("helpers.py").resolve())
        exec(compile(text, helpers.__file__, "exec"), vars(helpers))
        return json.dumps(fingerprint("it", lambda x: helpers.scale(x) + helpers.SHIFT))

    text = "SHIFT, OTHER = 1, 2\ndef scale(x):\n    return x * 3\n"
    assert loss_with(text) == loss_with(text.replace("2", "5"))
    assert len({loss_with(text), loss_with(text.replace("1", "10")), loss_with(text.replace("3", "300"))}) == 3


def test_tensors_that_no_checkpoint_holds_count_by_value():
    def distilled(seed):
        torch.manual_seed(seed)
        teacher = nn.Linear(2, 2)
        return lambda model, batch: teacher(batch)

    def rotary(base):
        layer = nn.Linear(2, 2)
        layer.register_buffer("angles", base ** torch.arange(4.0), persistent=False)
        return layer

    assert changed(distilled(0), distilled(0)) == [] != changed(distilled(0), distilled(1))
    assert changed(rotary(2), rotary(3)) == ["it"]


class Columns(Dataset):
    def __init__(self, x):
        self.data = {"x": x, "y": torch.zeros(4)}

    def __len__(self):
        return len(self.data["y"])

    def __getitem__(self, index):
        data = {}
        for name, column in self.data.items():
            data[name] = column[index]
        return data


def test_neither_a_local_name_nor_a_named_key_hides_data():
    assert changed(Columns(torch.ones(4)), Columns(torch.arange(4.0)))


class Lazy(Dataset):
    def __init__(self, path):
        self.path = path

    def __getitem__(self, index):
        return Path(self.path)


def test_a_path_counts_by_what_is_there():
    for name, text in (("a", "x"), ("b", "x"), ("c", "y")):
        Path(name).write_text(text)
        Path(f"in_{name}").mkdir()
        Path(f"in_{name}", text).touch()
    for prefix in ("", "in_"):
        assert changed(Lazy(f"{prefix}a"), Lazy(Path(f"{prefix}b").resolve())) == []
        assert changed(Lazy(f"{prefix}a"), Lazy(f"./{prefix}c")) == ["it.path"]
    before = fingerprint("it", Lazy("a"))
    Path("a").write_text("rewritten")
    assert list(changes(before, fingerprint("it", Lazy("a")))) == ["it.path"]
