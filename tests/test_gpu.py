"""The paths that need an accelerator."""

import jobs
import pytest
import torch

from onward.engine.buffers import Buffers, restore_unless
from onward.engine.step import Stepper

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)])
@pytest.mark.parametrize("job", [jobs.gan, jobs.two_streams])
def test_an_accelerator_is_chosen_and_trains_as_the_cpu_does(job, device):
    job(out="cpu")
    job(device="auto")
    assert " on cpu " not in jobs.log()
    jobs.assert_close("run", "cpu", tolerance=1e-3)


@cuda
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
@pytest.mark.parametrize("settings", [{"compile": False}, {"compile": True}, {"compile": True, "micro_batch": 4}])
def test_deterministic_runs_resume_to_the_bit(settings, precision):
    settings = settings | {"device": "cuda", "deterministic": True, "precision": precision}
    jobs.classifier(out="unbroken", **settings)
    jobs.crashing(jobs.classifier, at=20, **settings)
    jobs.classifier(**settings)
    jobs.assert_identical("run", "unbroken")


@cuda
def test_the_step_is_replayed_as_cuda_graphs_and_equals_the_eager_one():
    from torch._inductor.cudagraph_trees import get_manager

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    graphs = []
    take = Stepper.take

    def watched(*arguments):
        take(*arguments)
        graphs.append(any(get_manager(0).get_roots()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "take", watched)
        jobs.gan(device="cuda", compile=True)
    assert graphs[-1] and not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    jobs.gan(device="cuda", compile=False, out="eager")
    jobs.assert_close("run", "eager", tolerance=1e-4)


@cuda
@pytest.mark.parametrize("settings", [{"compile": False}, {"compile": True}, {"compile": False, "micro_batch": 4}])
def test_steps_do_not_wait_for_the_device(settings, monkeypatch):
    take = Stepper.take

    def strict(self, pieces, index, *rest):
        torch.cuda.set_sync_debug_mode("error" if index > 3 else "default")
        try:
            take(self, pieces, index, *rest)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "take", strict)
    assert jobs.classifier(device="cuda", precision="fp16", **settings)[1].step == 40


@cuda
def test_a_run_moves_between_gpu_and_cpu():  # pitfall 7
    jobs.two_streams(out="cpu")
    jobs.crashing(jobs.two_streams, at=8, device="cuda", compile=True)
    jobs.crashing(jobs.two_streams, at=13, device="cpu")
    jobs.two_streams(device="cuda")
    jobs.assert_close("run", "cpu", tolerance=1e-3)


@pytest.mark.parametrize("ok", [False, True])
def test_buffers_are_restored_by_a_condition_that_the_host_does_not_read(ok):
    class Elsewhere(torch.Tensor):
        is_cpu = False

    norm = torch.nn.BatchNorm1d(3)
    snapshot = Buffers({"norm": norm}).snapshot()
    norm(torch.full((2, 3), torch.nan))
    restore_unless(snapshot, torch.tensor(ok).as_subclass(Elsewhere))
    assert norm.running_mean.isnan().all() == ok and norm.num_batches_tracked == ok
