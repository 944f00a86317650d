"""Onward as users get it: built, installed outside the checkout, and perhaps without its extras."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import jobs
import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains_the_digits(route):
    """The new environment borrows the dependencies of this one, which would take minutes to install, but not Onward."""
    shutil.copytree(ROOT / "src", "source/src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    if route == "wheel":
        call(*pip, "wheel", "--no-deps", "--no-build-isolation", "./source")
        (what,) = Path().glob("onward-*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m source"):
            call("git", *words.split(), cwd="source")
        what = f"git+{Path('source').absolute().as_uri()}"
    venv.create("env", symlinks=True)
    call(*pip, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", "--prefix", "env", what)
    shutil.rmtree("source")
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    script = """
import sys, onward.cli
assert sys.prefix in onward.__file__, onward.__file__
for line in ("train imm/digits steps=3 batch_size=8 eval.count=20 --out run", "report run"):
    onward.cli.app(line.split(), standalone_mode=False)
"""
    call(
        "env/bin/python", "-c", script, env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    )
    assert "Finished at step 3" in jobs.log() and Path("report.html").exists() and Path("env/bin/onward").exists()


@pytest.mark.parametrize(
    ("module", "line", "command"),
    [
        ("mlxtend", "train imm/digits", 'pip install "mlxtend>=0.23" "scikit-learn>=1.4"'),
        ("wandb", "train imm/digits trackers=wandb eval.count=20", 'pip install "wandb>='),
        ("optuna", "sweep imm/digits --search lr=1..2 --out sweep", 'pip install "optuna>='),
        ("submitit", "submit imm/digits", 'pip install "submitit>='),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(module, line, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    jobs.refused(line, command)
