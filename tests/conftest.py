import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in its own folder, on the CPU unless it names a device, and leaves the other cores alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
