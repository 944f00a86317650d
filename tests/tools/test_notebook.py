"""`onward.load`, and `fit` in a real kernel."""

import jobs
import nbclient
import nbformat
import pytest
import torch

import onward


def test_load_builds_a_recipes_model_and_fills_a_scripts():
    jobs.cli("train line.py:Line keep=9 --out recipe")
    state = torch.get_rng_state()
    last, early = onward.load("recipe"), onward.load("recipe", at=5)
    assert last.weight.equal(jobs.final_state("recipe")["weights"]["model"]["weight"]) and not last.training
    assert not early.weight.equal(last.weight) and torch.get_rng_state().equal(state)

    model, result = jobs.fit(ema=0.9)
    assert onward.load("run", jobs.network(seed=1))[0].weight.equal(result.ema[0].weight)
    assert onward.load("run", jobs.network(seed=1), name="model")[0].weight.equal(model[0].weight)
    with pytest.raises(onward.OnwardError, match=r"onward.load\(run, model\)"):
        onward.load("run")


BUILD = """
import os, signal, torch, onward
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 1), torch.randn(64, 4)
optimizer = torch.optim.AdamW(model.parameters())
cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 5 and os.environ.pop("STOP", ""):
            os.kill(os.getpid(), signal.SIGINT)
        return x[index]
"""
FIT = """
def loss(model, batch):
    return onward.Mean(model(batch).square())

onward.fit(model, loss, Data(), optimizer, scheduler=cosine, steps=30, batch_size=4, device="cpu", ema=0.9)
"""


def test_a_cell_can_be_stopped_and_run_again_and_again():
    cells = [BUILD, "os.environ['STOP'] = '1'", FIT, FIT, FIT, BUILD, FIT, FIT.replace("square", "abs")]
    cells += [BUILD, FIT.replace("ema=0.9", "ema=0.9, out='unbroken'"), FIT.replace("steps", "stepz")]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, allow_errors=True, timeout=120).execute()
    shown = ["".join(o.get("text") or "".join(o.get("traceback", "")) for o in cell.outputs) for cell in notebook.cells]
    assert shown[2].endswith("Run the cell again to continue.") and "Finished at step 30" in shown[3]
    assert all("already finished" in text and "Warning" not in text for text in (shown[4], shown[6]))
    assert "optimizer has taken steps before" in shown[7]
    assert shown[10] == "Error: stepz: unknown setting. Did you mean steps?"
    jobs.assert_identical("runs/001-linear", "unbroken")
