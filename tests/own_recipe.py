"""A user's recipe, as a file, for the tests of the commands."""

from pathlib import Path

LINE = """
import os
import time

import pydantic
import torch

import onward

class Data(onward.Section):
    path: str | None = pydantic.Field(None, description="A folder with a number in each file.")

class Files(torch.utils.data.Dataset):
    def __init__(self, path):
        self.files = sorted(os.path.join(path, name) for name in os.listdir(path))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with open(self.files[index]) as file:
            if (text := file.read()) == "bad":
                raise ValueError(f"{self.files[index]} is bad")
        return torch.tensor([float(text)])

class Line(onward.Recipe):
    steps: int = 20
    batch_size: int = 8
    device: str = "cpu"
    log_every: int = 2
    save_every: int = 5
    eval_every: int = 10
    lr: float = pydantic.Field(0.1, description="The rate of SGD.")
    momentum: float = 0.5
    slope: float = 3.0
    width: int = 1
    note: str = ""
    token: pydantic.SecretStr | None = None
    data: Data = Data()

    def state(self):
        return {"model": torch.nn.Linear(1, self.width)}

    def error(self, state, x):
        time.sleep(0.1 * os.path.exists("slow"))
        return onward.Mean((state["model"](x) - self.slope * x).square())

    def look(self, state, x):
        return {"loss": self.error(state, x), "y": state["model"](x)}

    def draw(self, gathered):
        return {"loss": gathered["loss"], "line": onward.Picture(gathered["y"].T[None].sigmoid())}

    def stages(self, state):
        optimizer = torch.optim.SGD(state["model"].parameters(), lr=self.lr, momentum=self.momentum)
        return onward.Stage(
            state=state,
            data=onward.Stream(Files(self.data.path) if self.data.path else torch.randn(64, 1)),
            phases=[onward.Phase(self.error, optimizer)],
            evals=[onward.Eval(self.look, torch.linspace(-1, 1, 21)[:, None], reduce=self.draw, best="min")],
        )

    def samples_from(self, state):
        yield "weight", onward.Picture(state["model"].weight[None])

    def predictions_from(self, state, inputs, out):
        out.mkdir()
        for path in inputs:
            (out / path.name).write_text(f"{state['model'](torch.tensor([float(path.read_text())])).item():.1f}")
            yield 1
"""


def write():
    Path("line.py").write_text(LINE)
