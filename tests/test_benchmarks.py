"""The benchmarks run, and their contenders do the same work. Nothing is timed here."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


class Losses(list):
    def begin(self):
        pass

    def tick(self, loss):
        import race

        self.append((loss() if callable(loss) else loss).item())
        if len(self) == 4:
            raise race.Done


def test_every_trainer_takes_the_same_steps(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import models
    import peers
    import race

    def one_batch(*_):
        data = TensorDataset(torch.randn(16, 4) * 10, torch.arange(16) % 3)
        return models.Job(torch.nn.Linear(4, 3), data, models.classify, 16, lr=0.1)

    monkeypatch.setattr(models, "small", one_batch)
    with pytest.raises(race.Done):
        peers.onward_fit(ours := Losses(), "ours", "small", "cpu", {"compile": False})
    for trainer in peers.TRAINERS:
        with pytest.raises(race.Done):
            peers.peer(theirs := Losses(), "theirs", trainer, "small", "cpu", None)
        assert theirs == pytest.approx(ours, rel=1e-5), trainer
    assert ours[-1] < ours[0]


def test_the_command_prints_its_tables(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("sys.argv", ["run.py", "small", "--turns", "1", "--only", "Ignite", "=false"])
    import run

    monkeypatch.setitem(run.MODELS, "small", 20)
    entries = run.model_entries
    monkeypatch.setattr(run, "model_entries", lambda *given: [e for e in entries(*given) if "compiled" not in e.name])
    run.main()
    printed = capsys.readouterr().out
    assert "The mean losses agree" in printed and "| small | Ignite, " in printed
