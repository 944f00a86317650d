"""The paths that need an accelerator."""

import grids
import jobs
import own_recipe
import pictures
import pytest
import ranks
import scenes
import texts
import torch

from onward import Mean
from onward.engine.buffers import Buffers, restore_unless
from onward.engine.peers import FlatGradients
from onward.engine.step import Stepper
from onward.precision import tf32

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
def test_sizes_that_vary_are_compiled_and_resume_to_the_bit():
    def job(**settings):
        torch.manual_seed(0)
        rows = [torch.randn(2 + number % 7, 4) for number in range(40)]
        settings |= {"collate": torch.cat, "device": "cuda", "deterministic": True, "compile": True, "save_every": 3}
        jobs.fit(loss=lambda model, batch: Mean(model(batch).square()), data=rows, **settings)

    job(out="unbroken")
    jobs.crashing(job, at=8)
    job()
    assert "for sizes that vary" in jobs.log() and "compiled whole" in jobs.log()
    jobs.assert_identical("run", "unbroken")


@cuda
def test_check_tells_the_memory_of_the_gpu():
    own_recipe.write()
    assert f"on {torch.cuda.get_device_name()}" in jobs.cli("check line.py:Line device=cuda")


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


@cuda
@pytest.mark.parametrize("compile", [False, True])
def test_a_killed_process_resumes_to_the_bit_with_convolutions(compile):
    settings = {"device": "cuda", "deterministic": True, "precision": "fp16", "compile": compile}
    ranks.run(1, jobs.convolutional, out="unbroken", **settings)
    ranks.crash(1, jobs.convolutional, at=8, **settings)
    ranks.run(1, jobs.convolutional, **settings)
    jobs.assert_identical("run", "unbroken")


@cuda
def test_a_real_lack_of_memory_is_survived():
    def loss(model, batch):
        torch.empty(len(batch[0]), torch.cuda.mem_get_info()[1] // 6, dtype=torch.uint8, device="cuda")
        return jobs.cross_entropy(model, batch)

    jobs.fit(out="cpu")
    jobs.fit(loss=loss, device="cuda")
    assert "Out of memory in step 1" in jobs.log()
    jobs.assert_close("run", "cpu", tolerance=1e-3)


@cuda
@pytest.mark.parametrize("settings", [{"backend": "gloo"}, {"backend": "nccl"}, {"backend": "nccl", "shard": True}])
def test_two_processes_train_as_one_does(settings):
    if settings["backend"] == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    jobs.two_streams(out="cpu")
    ranks.run(2, jobs.two_streams, device="cuda", **settings)
    jobs.assert_close("run", "cpu", tolerance=1e-3)


def as_on_a_gpu(**settings):
    """Hosts agree in one message and tensors travel in another, which on a CPU are normally one."""
    init = FlatGradients.__init__

    def pretend(self, *arguments):
        init(self, *arguments)
        self.on_host = False

    FlatGradients.__init__ = pretend
    jobs.two_streams(**settings)


def test_the_exchange_that_gpus_use():
    jobs.two_streams(out="one")
    ranks.run(2, as_on_a_gpu, micro_batch=2)
    jobs.assert_close("run", "one")


def test_tf32_can_be_switched_whichever_interface_the_script_used():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with tf32(False):
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("ok", [False, True])
def test_buffers_are_restored_by_a_condition_that_the_host_does_not_read(ok):
    class Elsewhere(torch.Tensor):
        is_cpu = False

    norm = torch.nn.BatchNorm1d(3)
    snapshot = Buffers({"norm": norm}).snapshot()
    norm(torch.full((2, 3), torch.nan))
    restore_unless(snapshot, torch.tensor(ok).as_subclass(Elsewhere))
    assert norm.running_mean.isnan().all() == ok and norm.num_batches_tracked == ok


@cuda
@pytest.mark.parametrize("compiles", ["false", "true"])
@pytest.mark.parametrize("recipe", ["uda", "gcu", "ppm"])
def test_recipes_follow_the_cpu_and_resume_to_the_bit_in_bf16(recipe, compiles):
    texts.save_encoder()
    texts.write("reviews.csv", texts.reviews())
    scenes.write()
    line = f"{texts.TINY} lr=1e-4" if recipe == "uda" else f"{scenes.TINY} head.kind={recipe} optimizer.kind=sgd"
    exact = "model.dropout=0" if recipe == "uda" else "head.dropout=0 head.kmeans_images=0"
    jobs.commands(
        f"train {line} {exact} device={device} compile={compiles} --out {device}" for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(*(jobs.final_state(run)["weights"] for run in ("cpu", "cuda")), rtol=1e-2, atol=1e-3)

    line = f"train {line} device=cuda precision=bf16 deterministic=true compile={compiles}"
    jobs.cli(f"{line} --out unbroken")
    jobs.crashing(lambda: jobs.cli(f"{line} --out run"), at=7)
    jobs.cli(f"{line} --out run")
    jobs.assert_identical("run", "unbroken")
    assert ("compiled whole" in jobs.log()) == (compiles == "true")
    assert "predictions" in jobs.cli(f"predict run {'reviews.csv' if recipe == 'uda' else 'data'} --out out")


@cuda
@pytest.mark.parametrize("compiles", ["false", "true"])
@pytest.mark.parametrize("recipe", ["unet", "dit", "ada", "growing", "encoder"])
def test_generative_recipes_follow_the_cpu_and_resume_to_the_bit_in_bf16(recipe, compiles):
    pictures.write()
    pictures.save_vae()
    jobs.cli(f"train {pictures.STYLEGAN} steps=2 --out gan")
    line = {
        "unet": f"{pictures.UNET} {pictures.FEATURES} optimizer.kind=radam",
        "dit": pictures.DIT,
        "ada": f"{pictures.STYLEGAN} {pictures.EVERYTHING}",
        "growing": f"{pictures.STYLEGAN} {pictures.GROWING}",
        "encoder": f"{pictures.ENCODER} generator=gan loss.perceptual=0.17 precision=fp32",
    }[recipe]
    if recipe in ("unet", "dit"):
        line += f" {pictures.random_weights(line)}"
    elif recipe == "growing":  # whose first gradient is mostly magnified rounding
        jobs.cli(f"train {line} steps=3 --out first")
        line += " --weights first"
    jobs.commands(f"train {line} lr=1e-7 device={where} compile={compiles} --out {where}" for where in ("cpu", "cuda"))
    ours, theirs = (
        [v for row in jobs.rows(run) for k, v in row.items() if k.endswith(("loss", "grad_norm"))]
        for run in ("cuda", "cpu")
    )
    assert ours == pytest.approx(theirs, rel=2e-2, abs=1e-4)

    line = f"train {line} device=cuda precision=bf16 deterministic=true compile={compiles}"
    jobs.cli(f"{line} --out unbroken")
    jobs.crashing(jobs.cli, at=5, line=f"{line} --out run")
    jobs.cli(f"{line} --out run")
    jobs.assert_identical("run", "unbroken")
    assert ("compiled whole" in jobs.log()) == (compiles == "true")
    jobs.commands(f"{line} precision={precision} --out {precision}" for precision in ("fp16", "tf32"))
    assert "not finite" not in jobs.log("fp16") + jobs.log("tf32")
    use = "predict run discs" if recipe == "encoder" else "sample run sample.count=4"
    assert "Wrote" in jobs.cli(f"{use} --out out")


@cuda
@pytest.mark.parametrize("settings", ["", f"{grids.PUBLISHED} text.name=encoder"])
def test_tables_follow_the_cpu_and_resume_to_the_bit_in_bf16(settings):
    grids.write()
    texts.save_encoder(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    line = f"train {grids.TINY} {settings}"
    jobs.commands(f"{line} lr=1e-7 device={where} --out {where}" for where in ("cpu", "cuda"))
    ours, theirs = ([row[key] for row in jobs.rows(run) for key in ("loss", "grad_norm")] for run in ("cuda", "cpu"))
    assert ours == pytest.approx(theirs, rel=2e-2)

    line += " device=cuda precision=bf16 deterministic=true"
    jobs.cli(f"{line} --out unbroken")
    jobs.crashing(jobs.cli, at=5, line=f"{line} --out run")
    jobs.cli(f"{line} --out run")
    jobs.assert_identical("run", "unbroken")
    assert "val/f1" in jobs.cli("eval run")
