"""`metrics.jsonl`, TensorBoard events and pictures. A step has at most one row, however often the run restarts."""

import contextlib
import io
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from onward.picture import Picture
from onward.run.files import file_name
from onward.run.pictures import pictures_in


class MetricLog:
    """Continues after step `done`, at which the file was `size` bytes long; what a crashed run wrote later goes."""

    def __init__(self, directory: Path, done: int, size: int) -> None:
        self.path, self.pictures = directory / "metrics.jsonl", directory / "pictures"
        with self.path.open("ab") as file:
            self.size = file.truncate(min(size, file.tell()))
        self.unwritten = b""
        for _, step, picture in pictures_in(directory):
            if step > done:
                picture.unlink()
        self.events = directory / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._event(file_version="brain.Event:2")
        self._event(step=done + 1, session_log=SessionLog(status=SessionLog.START))  # hides events from that step on

    def write(self, step: int, row: Mapping[str, Any]) -> None:
        values = [Summary.Value(tag=key, simple_value=v) for key, v in row.items() if isinstance(v, int | float)]
        values += [self._picture(step, key, value) for key, value in row.items() if isinstance(value, Picture)]
        self._event(step=step, summary=Summary(value=values))
        self.unwritten += as_json({"step": step, **row}).encode() + b"\n"
        with contextlib.suppress(OSError):  # rows wait in memory while the disk is full
            self.flush()

    def flush(self) -> int:
        """Write all rows, and return the size of the file."""
        if self.unwritten:
            with self.path.open("r+b") as file:
                file.seek(self.size)
                file.write(self.unwritten)
            self.size, self.unwritten = self.size + len(self.unwritten), b""
        return self.size

    def _picture(self, step: int, key: str, picture: Picture) -> Any:
        encoded = io.BytesIO()
        picture.image.save(encoded, "PNG")
        path = self.pictures / f"{file_name(key)}-{step:08d}.png"
        with contextlib.suppress(OSError):
            self.pictures.mkdir(exist_ok=True)
            path.write_bytes(encoded.getvalue())
        width, height = picture.image.size
        image = Summary.Image(width=width, height=height, encoded_image_string=encoded.getvalue())
        return Summary.Value(tag=key, image=image)

    def _event(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            self.events.parent.mkdir(exist_ok=True)
            with self.events.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def as_json(row: Mapping[str, Any]) -> str:
    """One line of strict JSON, which has null where Python has NaN or an infinity."""

    def strict(value: Any) -> Any:
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({key: strict(value) for key, value in row.items() if not isinstance(value, Picture)})
