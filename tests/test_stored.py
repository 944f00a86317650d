"""Runs stored by earlier releases still open, and go on as they would have.

Each folder of `stored/` is a format. Its runs were stopped after step 5, and `ended.json` holds their logs, less
what hangs on a tie that rounding may break.
`inputs/` is the made-up data and the encoder that they read.
"""

import json
import shutil
from pathlib import Path

import jobs
import pytest

from tests.stored.job import job

FORMATS = sorted(Path(__file__).with_name("stored").glob("format-*"))


@pytest.mark.parametrize("name", ["plain", "sharded", "imm", "uda", "segmentation", "unet", "stylegan", "tables"])
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_run_continues(folder, name):
    shutil.copytree(folder / name, "run")
    shutil.copytree(folder / "inputs", ".", dirs_exist_ok=True)
    assert "step 5" in jobs.cli("export run weights.safetensors")
    if name in ("plain", "sharded"):
        job(out="run")
    else:
        assert json.loads(jobs.cli("eval run"))["step"] == 5
        jobs.cli("train run/config.yaml --out run")
    assert "Continuing from step 5" in jobs.log() and "Changed" not in jobs.log()
    expected = json.loads((folder / "ended.json").read_text())[name]
    rows = [{key: row[key] for key in own} for row, own in zip(jobs.rows("run"), expected, strict=True)]
    assert rows == [pytest.approx(row, rel=1e-3) for row in expected]
