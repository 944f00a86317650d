import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in its own folder, on the CPU unless it names a device, and leaves the other cores alone.
    Trackers keep to that folder.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    torch.set_num_threads(1)
    torch.manual_seed(0)
