"""Where the time goes. A clock that only the test moves stands in for the real one."""

import json
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest
import ranks

from onward.engine import timing
from onward.run.saver import Saver


def shares(run="run"):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{kind: row[f"time/{kind}"] for kind in timing.KINDS} for row in rows if "samples" in row]


@pytest.mark.parametrize("loading", [0.5, 4])
def test_each_row_has_the_shares_and_slow_loading_is_named(loading, monkeypatch):
    clock, save = SimpleNamespace(now=0), Saver.save

    def taking(seconds, function):
        def slowed(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slowed

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Saver, "save", taking(2, save))
    collate, loss, metrics = (
        taking(loading, jobs.torch.utils.data.default_collate),
        *(taking(n, jobs.cross_entropy) for n in (3, 1)),
    )
    options = {"validation": jobs.onward.Stream(jobs.points(8)), "metrics": metrics, "collate": collate}
    jobs.fit(loss=loss, steps=8, log_every=4, eval_every=2, save_every=4, **options)
    seconds = {"compute": 12, "loading": 4 * loading, "communication": 0, "saving": 2, "evaluation": 2}
    assert shares()[1] == pytest.approx({kind: own / sum(seconds.values()) for kind, own in seconds.items()})
    assert jobs.log().count("Loading limits the speed") == (loading == 4) and "% compute, " in jobs.log()


def test_processes_count_their_communication():
    ranks.run(2, jobs.fit, steps=4, log_every=2)
    assert all(
        row["communication"] > 0 and row["compute"] > 0 and sum(row.values()) == pytest.approx(1) for row in shares()
    )


@pytest.mark.parametrize("steps", [2, 14])
def test_a_profile_is_a_trace_of_a_few_steps_and_changes_nothing(steps):
    jobs.classifier(steps=steps, out="plain")
    jobs.classifier(steps=steps, profile=True)
    names = [event["name"] for event in json.loads(Path("run/profile.json").read_text())["traceEvents"]]
    assert sum(name.startswith("Optimizer.step") for name in names) == (5 if steps > 2 else 1)
    assert not Path("plain/profile.json").exists()
    jobs.assert_identical("run", "plain")
