"""W&B and MLflow. Neither can take a step back, so each gets the rows of `metrics.jsonl` after the last that it has."""

import itertools
import json
import logging
import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from onward.readers.extras import optional
from onward.run import directory, history
from onward.run.files import write_text
from onward.run.journal import Journal
from onward.run.pictures import pictures_in
from onward.run.summary import Summary

PROJECT = "onward"  # unless the tracker's own variables name one

_ROWS_AT_A_TIME = 200


class Row(NamedTuple):
    step: int
    numbers: dict[str, float]
    pictures: dict[str, Path]


class Tracker(ABC):
    def __init__(self, run: Path) -> None:
        self.run, self.id, self.offset, self.sent = run, directory.identity(run), 0, 0

    @abstractmethod
    def send(self, rows: list[Row]) -> None:
        """Moves `sent` on, to the last step that the tracker has."""

    @abstractmethod
    def close(self) -> None: ...

    def catch_up(self) -> None:
        with (self.run / "metrics.jsonl").open("rb") as file:
            file.seek(self.offset)
            while lines := [line for line in itertools.islice(file, _ROWS_AT_A_TIME) if line.endswith(b"\n")]:
                if rows := [row for row in map(json.loads, lines) if row["step"] > self.sent]:
                    drawn: dict[int, dict[str, Path]] = defaultdict(dict)
                    for name, step, path in pictures_in(self.run):
                        drawn[step][name] = path
                    self.send([Row(row["step"], _numbers(row), drawn[row["step"]]) for row in rows])
                self.offset += sum(map(len, lines))
                file.seek(self.offset)

    @property
    def ending(self) -> str:
        return next((event["event"] for event in reversed(history.read(self.run))), "finished")


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}


class Wandb(Tracker):
    """Online, the server says how far it is. Offline, each start has a folder, and `sent.json` lists those that were
    closed. One that was cut short is removed, and its rows are sent again.
    """

    def __init__(self, run: Path) -> None:
        super().__init__(run)
        self.wandb, self.ledger = optional("wandb", "wandb"), run / "wandb" / "sent.json"
        self.closed: dict[str, int] = json.loads(self.ledger.read_bytes()) if self.ledger.exists() else {}
        for folder in self.ledger.parent.glob(f"offline-run-*-{self.id}"):
            if folder.name not in self.closed:
                shutil.rmtree(folder)
        self.client = self.wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            id=self.id,
            dir=run,
            resume="allow",
            config=Summary(run).config,
            allow_val_change=True,
            settings=self.wandb.Settings(silent=True, console="off", x_disable_meta=True, disable_code=True),
        )
        self.sent = max([self.client.step - 1, 0, *(step for name, step in self.closed.items() if self.id in name)])
        where = f"`wandb sync {Path(self.client.dir).parent}` uploads it" if self.client.offline else self.client.url
        Journal(run / "log.txt").info(f"W&B: {where}")

    def send(self, rows: list[Row]) -> None:
        for step, numbers, pictures in rows:
            images = {name: self.wandb.Image(str(path)) for name, path in pictures.items()}
            self.client.log(numbers | images, step=step, commit=True)
            self.sent = step

    def close(self) -> None:
        folder, offline = Path(self.client.dir).parent.name, self.client.offline
        self.client.finish(exit_code=int(self.ending == "failed"))
        if offline:
            write_text(self.ledger, json.dumps(self.closed | {folder: self.sent}, indent=1))


class Mlflow(Tracker):
    """A metric called `step` goes with each row, so the store itself says how far it is."""

    def __init__(self, run: Path) -> None:
        super().__init__(run)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self.mlflow = optional("mlflow", "mlflow")
        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self.client = client = self.mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.onward = '{self.id}'", max_results=1)
        own = earlier[0] if earlier else client.create_run(experiment, tags={"onward": self.id}, run_name=run.name)
        self.key = own.info.run_id
        client.update_run(self.key, status="RUNNING")
        for key, value in Summary(run).config.items():  # a parameter cannot change, so a tag gets its later value
            first = own.data.params.get(key)
            if first is None:
                client.log_param(self.key, key, value)
            elif first != str(value):
                client.set_tag(self.key, f"now.{key}", value)
        Journal(run / "log.txt").info(f"MLflow: the run {self.key} of the experiment {name}")

    def catch_up(self) -> None:
        if self.sent <= 0:
            self.sent = int(self.client.get_run(self.key).data.metrics.get("step", 0))
        super().catch_up()

    def send(self, rows: list[Row]) -> None:
        self.sent = 0  # until it is known that the store has them
        for step, numbers, pictures in rows:
            for name, path in pictures.items():
                self.client.log_artifact(self.key, str(path), f"pictures/{name}")
            now, named = int(time.time() * 1000), [*numbers.items(), ("step", step)]
            metrics = [self.mlflow.entities.Metric(re.sub(r"[^\w./ -]", "_", k), v, now, step) for k, v in named]
            self.client.log_batch(self.key, metrics)
        self.sent = rows[-1].step

    def close(self) -> None:
        self.client.set_terminated(self.key, {"finished": "FINISHED", "failed": "FAILED"}.get(self.ending, "KILLED"))
