"""The commands, on a user's own recipe."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import torch
from safetensors.torch import load_file

from onward import OnwardError

RECIPE = """
import copy
import pydantic
import torch
import onward

class Line(onward.Recipe):
    steps: int = 30
    batch_size: int = 8
    device: str = "cpu"
    lr: float = 0.1
    slope: float = 3.0
    token: pydantic.SecretStr | None = None

    def state(self):
        model = torch.nn.Linear(1, 1)
        return {"model": model, "ema": copy.deepcopy(model)}

    def error(self, state, x):
        return onward.Mean((state["model"](x) - self.slope * x).square())

    def stages(self, state):
        points = torch.linspace(-1, 1, 32)[:, None]
        return onward.Stage(
            state=state,
            data=onward.Stream(points),
            phases=[onward.Phase(self.error, torch.optim.SGD(state["model"].parameters(), lr=self.lr))],
            updates=[onward.ema(state["model"], state["ema"], decay=0.5)],
            evals=[onward.Eval(self.error, onward.Stream(points), every=10, best="min")],
        )
"""


@pytest.fixture(autouse=True)
def recipe_file(scratch):
    Path("line.py").write_text(RECIPE)


def test_train_eval_and_export():
    jobs.cli("train line.py:Line slope=2 token=hunter2")
    run = Path("runs/001-line")
    names = {
        "config.yaml",
        "environment.json",
        "experiment.json",
        "history.jsonl",
        "log.txt",
        "metrics.jsonl",
        "tensorboard",
        "checkpoints",
    }
    assert {path.name for path in run.iterdir()} - {".lock"} == names
    assert json.loads((run / "environment.json").read_text())[0]["torch"] in torch.__version__
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())

    logged = {row["step"]: row["val/loss"] for row in jobs.rows(run)}
    for where, step in [
        (run, 30),
        (f"{run} --at best", 30),
        (f"{run} --at 20", 20),
        (run / "checkpoints/step-00000010", 10),
    ]:
        assert json.loads(jobs.cli(f"eval {where}").splitlines()[-1]) == {"step": step, "val/loss": logged[step]}
    assert json.loads(jobs.cli(f"eval {run} slope=5"))["val/loss"] > 1

    saved = jobs.final_state(run)["weights"]
    jobs.cli(f"export {run} new/ema.safetensors")
    jobs.cli(f"export {run} raw.safetensors --state model")
    torch.testing.assert_close({"model": load_file("raw.safetensors"), "ema": load_file("new/ema.safetensors")}, saved)


def test_the_seed_makes_the_model_and_the_saved_config_repeats_the_run():
    jobs.cli("train line.py:Line slope=2 --out first")
    jobs.cli("train first/config.yaml --out second")
    jobs.assert_identical("first", "second")


def test_a_new_rate_and_length_continue_and_other_changes_say_how_to_fork():
    jobs.cli("train line.py:Line --out run")
    jobs.cli("train line.py:Line lr=0.05 steps=40 --out run")
    assert "lr: 0.1 → 0.05" in jobs.log() and jobs.rows("run")[-1]["lr"] == 0.05
    refusal = jobs.command("train", "line.py:Line", "slope=1", "--out", "run", fails=True).stderr
    assert "slope: 3.0 → 1.0" in refusal and "onward fork run/checkpoints/step-00000040" in refusal
    jobs.cli("train line.py:Line slope=1 --out fork --weights run/checkpoints/step-00000040")
    assert "Starting at step 0 with the weights of model, ema" in jobs.log("fork")


def test_an_edited_loss_is_refused():
    jobs.cli("train line.py:Line --out run")
    Path("line.py").write_text(RECIPE.replace(".square()", ".abs()"))
    with pytest.raises(OnwardError, match="loss: changed"):
        jobs.cli("train line.py:Line --out run")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval nowhere", "not a directory"),
        ("eval .", "has no checkpoint"),
        ("eval run --at 15", r"one of \[10, 20, 30\]"),
        ("eval script", "trained by a script"),
        ("eval script --at best", "named a best"),
        ("sample run --out pictures", "cannot sample"),
        ("export run weights.pt", "weights.safetensors"),
        ("export run w.safetensors --state G", "one of model, ema"),
        ("export run line.py/w.safetensors", "Cannot write"),
        ("export run run/checkpoints/step-00000030/weights.safetensors", "inside a checkpoint"),
        ("train line.py:Line --out line.py", "Cannot use line.py"),
        ("train line.py:Line --weights gone.safetensors", "does not exist"),
        ("train line.py:Line device=cuda:99", "not available"),
        ("train line.py", "which class"),
    ],
)
def test_mistakes_are_explained(line, message):
    jobs.cli("train line.py:Line --out run")
    jobs.fit(out="script")
    with pytest.raises(OnwardError, match=message):
        jobs.cli(line)


def test_a_script_shows_the_message_without_a_traceback():
    done = subprocess.run([sys.executable, "-c", "import onward; raise onward.OnwardError('why')"], capture_output=True)
    assert (done.returncode, done.stderr.strip()) == (1, b"Error: why")


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["list"]])
def test_help_and_list_do_not_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onward", *arguments], capture_output=True, text=True
    )
    assert ("imm/digits" if "list" in arguments else "Usage: onward") in done.stdout
    assert " torch" not in done.stderr and " numpy" not in done.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines():
    import pty

    piped = jobs.command("train", "line.py:Line").stderr
    assert "\x1b" not in piped and "step 30/30  loss" in piped
    shutil.rmtree("runs")
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "onward", "train", "line.py:Line", "steps=1500", "device=cpu"]
    with subprocess.Popen(arguments, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # Linux's way of saying that the other end has closed
            pass
    bars = [line for line in shown.decode().splitlines() if "━" in line and "loss" in line]
    assert bars and all(word in bars[-1] for word in ("/1500", "samples/s", "GB", "left"))
