"""Stages, schedules, updates and terms."""

import random

import jobs
import pytest
import torch
from torch import nn

import onward
from onward import Eval, Mean, OnwardError, Phase, Stage, Stream, Update


def growing(seen=None, **settings):
    """Two stages with their own batch size, loss and optimizer, as progressive growing has."""
    seen = [] if seen is None else seen
    state = {"model": jobs.network(), "fine": nn.Linear(3, 3)}
    nn.init.eye_(state["fine"].weight), nn.init.zeros_(state["fine"].bias)
    data = torch.arange(10.0)[:, None].expand(10, 4)

    def coarse(state, batch):
        seen.append(batch[:, 0].tolist())
        return Mean(state["model"](batch).square())

    def fading(state, batch, step):
        seen.append(batch[:, 0].tolist())
        y = state["model"](batch)
        return {"size": Mean(torch.lerp(y, state["fine"](y), step["fade"]).square()), "draw": step["draw"]}

    both = [*state["model"].parameters(), *state["fine"].parameters()]
    stages = [
        Stage(
            state={"model": state["model"]},
            data=Stream(data, 4, shuffle=False),
            phases=[Phase(coarse, torch.optim.Adam(state["model"].parameters(), lr=0.01))],
            samples=12,
        ),
        Stage(
            state=state,
            data=Stream(data, 2, shuffle=False),
            phases=[Phase(fading, torch.optim.Adam(both, lr=0.02), schedule=lambda step: 1 - step.fraction)],
            schedules={"fade": lambda step: (step.samples - 12) / 8, "draw": lambda step: random.random()},
            steps=4,
        ),
    ]
    return onward.train(stages, **{"out": "run", "log_every": 1, "save_every": 1, "device": "cpu"} | settings)


def test_stages_continue_the_stream_and_the_counters():
    seen = []
    growing(seen)
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    rows = jobs.rows("run")
    assert [row["samples"] for row in rows] == [4, 8, 12, 14, 16, 18, 20]
    assert [row["lr"] for row in rows] == pytest.approx([0.01] * 3 + [0.02, 0.015, 0.01, 0.005])
    assert len({row["draw"] for row in rows[3:]}) == 4


@pytest.mark.parametrize("at", [2, 4, 6])
def test_stages_resume_exactly(at):
    growing(out="unbroken")
    jobs.crashing(growing, at=at)
    growing()
    jobs.assert_identical("run", "unbroken")


def test_a_length_in_the_settings_cuts_or_stretches_the_stages():
    assert growing(steps=2).step == 2
    assert growing().step == 7
    growing(out="unbroken")
    jobs.assert_identical("run", "unbroken")
    assert growing(samples=30).step == 12


def test_a_gan_learns_and_resumes_between_lazy_steps():
    jobs.gan(out="unbroken", steps=400)
    jobs.crashing(jobs.gan, at=12, steps=400)
    state, result = jobs.gan(steps=400)
    jobs.assert_identical("run", "unbroken")
    assert (state["centre"] - jobs.GAN_DATA.mean(0)).norm() < 0.5
    assert {"d_loss/sign", "r1/loss", "g_loss/grad_norm", "g_loss/lr"} <= result.metrics.keys()


def test_a_shared_optimizers_scheduler_and_each_update_advance_once_a_step():  # pitfall 16
    model, counts = jobs.network(), torch.zeros(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def loss(state, batch):
        return jobs.cross_entropy(state["model"], batch)

    stage = Stage(
        state={"model": model, "counts": counts},
        data=Stream(jobs.points(), 8),
        phases=[Phase(loss, optimizer, schedule=scheduler), Phase(loss, optimizer, schedule=scheduler)],
        updates=[Update(lambda s, *_: s["counts"][0].add_(1)), Update(lambda s, *_: s["counts"][1].add_(1), every=4)],
    )
    result = onward.train(stage, steps=6, micro_batch=2, out="run", device="cpu")
    assert counts.tolist() == [6, 2] and scheduler.last_epoch == 6
    assert result.metrics["loss1/lr"] == result.metrics["loss2/lr"] == 0.5**5


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: None, "returned NoneType"),
        (lambda model, batch: model(batch[0]), "Wrap it in onward.Mean"),
        (lambda model, batch: model(batch[0]).sum().item(), "no gradient"),
        (lambda model, batch: jobs.network()(batch[0]).sum(), "no gradient"),
        (lambda model, batch: {"loss": (y := model(batch[0]).sum()), "part": y}, "detach it"),
        (lambda batch: 0, "must take the model"),
        (nn.CrossEntropyLoss(), "not predictions and targets"),
        (lambda model, batch, step: step / 10, "step.index"),
    ],
)
def test_mistakes_in_a_loss_are_explained(loss, message):
    with pytest.raises(OnwardError, match=message):
        jobs.fit(loss=loss)


def test_a_third_parameter_with_a_default_is_not_taken_for_the_step():
    def loss(model, batch, factor=2.0):
        return {"loss": jobs.cross_entropy(model, batch), "factor": factor}

    assert jobs.fit(loss=loss)[1].metrics["factor"] == 2


@pytest.mark.parametrize(
    ("precision", "dtype"), [("tf32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precisions_follow_the_float32_run(precision, dtype):
    dtypes = set()

    def loss(model, batch):
        dtypes.add(model(batch[0]).dtype)
        return jobs.cross_entropy(model, batch)

    expected = jobs.fit(out="fp32", steps=30, clip=0.5)[1].metrics
    model, result = jobs.fit(loss=loss, precision=precision, steps=30, clip=0.5)
    assert dtypes == {dtype} and model[0].weight.dtype == torch.float32
    for name in ("loss", "grad_norm"):
        assert result.metrics[name] == pytest.approx(expected[name], rel=0.03)


def test_fp16_scales_the_loss_so_that_small_gradients_survive_and_backs_off_from_overflow():
    def job(weight, **settings):
        def loss(model, batch):
            return Mean(model(batch[0]).float().square(), weight=weight)

        return jobs.fit(loss=loss, lr=0, steps=30, log_every=15, out=f"{weight}{settings}", **settings)[1]

    assert job(1e-7, precision="fp16").metrics["grad_norm"] == pytest.approx(job(1e-7).metrics["grad_norm"], rel=0.02)
    first, second = jobs.rows(job(1e3, precision="fp16").path)
    assert first["skipped"] > 3 and "skipped" not in second and second["loss_scale"] == 2.0 ** (16 - first["skipped"])


def test_the_callers_generators_and_switches_are_handed_back():
    model = jobs.network(dropout=0.5)
    before = torch.get_rng_state(), random.getstate()
    jobs.fit(model, data=jobs.Augmented(), threads=2)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert not torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == 1


def square(state, batch):
    return Mean(state["model"](batch[0]).square())


def in_two_stages(data, first=None, second=None, **settings):
    model = jobs.network()
    common = {"state": {"model": model}, "data": Stream(data, 4), "steps": 4}
    phases = [Phase(square, torch.optim.SGD(model.parameters(), lr=0.1))]
    stages = [Stage(**common, phases=phases, **own or {}) for own in (first, second)]
    return onward.train(stages, **{"out": "run", "device": "cpu", "log_every": 1} | settings)


class InOrder(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(jobs.points(30))


def test_an_iterable_keeps_its_place_across_stages_and_restarts():
    jobs.crashing(in_two_stages, at=6, data=InOrder())
    in_two_stages(InOrder())
    model = jobs.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    jobs.fit(model, lambda m, b: square({"model": m}, b), InOrder(), optimizer, steps=8, batch_size=4, out="one")
    torch.testing.assert_close(jobs.final_state("run")["weights"]["model"], model.state_dict(), rtol=0, atol=0)


def test_a_later_stage_with_another_score_has_its_own_best():
    def judged(score, best):
        return {"evals": [Eval(lambda state, batch: score, Stream(jobs.points(4)), every=1, best=best, patience=4)]}

    result = in_two_stages(jobs.points(), judged(9.0, "min"), judged(1.0, "max"))
    assert (result.step, result.best_step, result.best_score) == (8, 5, 1)


def test_a_run_cut_short_does_not_hurry_an_earlier_stage():
    seen = []
    in_two_stages(jobs.points(), {"updates": [Update(lambda s, m, step: seen.append(step.fraction))]}, steps=2)
    assert seen[-1] == 0.25


def test_a_statistic_that_is_not_finite_does_not_poison_an_update():
    model, total = jobs.network(), torch.zeros(())

    def loss(state, batch, step):
        return {"size": square(state, batch), "statistic": 1 / (step.index != 2).float()}

    stage = Stage(
        state={"model": model, "total": total},
        data=Stream(jobs.points(), 4),
        phases=[Phase(loss, torch.optim.SGD(model.parameters(), lr=0.1))],
        updates=[Update(lambda state, means, step: state["total"].add_(means["statistic"]))],
    )
    onward.train(stage, steps=5, device="cpu")
    assert total == 4


def test_what_would_fail_or_mislead_later_is_refused_at_the_start():
    with pytest.raises(OnwardError, match="half-precision average"):
        jobs.fit(jobs.network().bfloat16(), ema=0.999)
    with pytest.raises(OnwardError, match="give batch_size"):
        jobs.fit(data=Stream(jobs.points(), 4), batch_size=8)
    model = jobs.network()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(OnwardError, match="total_steps=10"):
        jobs.fit(model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 5))
