"""Makes .venv in the checkout and installs Onward into it. Needs nothing but Python 3.11 or later."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extras):
    """Install the checkout with the given extras, unless that was done for this pyproject.toml."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Onward needs Python 3.11 or later. Run this script with a newer Python.")
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = VENV / f"installed-{extras}"
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing Onward into {VENV}. With PyTorch, this takes some minutes the first time.", flush=True)
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        run("pip", "install", "--quiet", "--editable", f".[{extras}]")
        stamp.write_text(wanted)


def run(module, *arguments):
    if status := subprocess.call([PYTHON, "-m", module, *arguments], cwd=ROOT):
        sys.exit(status)
