"""TensorFlow checkpoints, read without TensorFlow: a LevelDB table of protobuf entries, and files of raw tensors."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.tensor_shape_pb2 import TensorShapeProto
from torch import Tensor

from onward import OnwardError

MAX_INDEX_BYTES = 2**24

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FLOAT32 = 1


def prefix_of(path: Path) -> Path | None:
    """The checkpoint that `path` names, by its prefix or by one of its files."""
    bare = path.with_suffix("") if path.suffix.startswith((".index", ".meta", ".data-")) else path
    return bare if ".ckpt" in bare.name and not bare.is_file() else None


def read(prefix: Path) -> dict[str, Tensor]:
    """The float32 variables. An optimizer's slots are passed over."""
    index = prefix.with_name(f"{prefix.name}.index")
    try:
        with index.open("rb") as file:
            entries = dict(_table(file.read(MAX_INDEX_BYTES)))
        shards, tensors = _fields(entries.pop(b"")).get(1, 1), {}
        for name, entry in entries.items():
            fields = _fields(entry)
            if fields.get(1) == _FLOAT32 and not name.endswith((b"/adam_m", b"/adam_v")):
                shape = [dimension.size for dimension in TensorShapeProto.FromString(fields.get(2, b"")).dim]
                data = prefix.with_name(f"{prefix.name}.data-{fields.get(3, 0):05d}-of-{shards:05d}")
                mapped = np.memmap(data, "<f4", "r", offset=fields.get(4, 0), shape=math.prod(shape))
                tensors[name.decode()] = torch.from_numpy(np.array(mapped, np.float32)).view(shape)
        return tensors
    except OSError as error:
        raise OnwardError(
            f"Cannot read {error.filename}: {error.strerror}. Keep the checkpoint's files together."
        ) from None
    except (ValueError, LookupError, TypeError, OverflowError, DecodeError):
        raise OnwardError(f"{prefix} is damaged, or is no TensorFlow checkpoint. Download it again.") from None


def _varints(data: bytes, at: int, count: int) -> list[int]:
    """So many numbers, and the place after them."""
    numbers = []
    for _ in range(count):
        end = at + [byte < 128 for byte in data[at : at + 10]].index(True) + 1
        numbers.append(sum((byte & 127) << 7 * i for i, byte in enumerate(data[at:end])))
        at = end
    return [*numbers, at]


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not data.endswith(_MAGIC):
        raise ValueError
    _, _, offset, size, _ = _varints(data[-48:], 0, 4)
    for _, handle in _block(data[offset : offset + size]):
        offset, size, _ = _varints(handle, 0, 2)
        yield from _block(data[offset : offset + size])


def _block(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at, key, end = 0, b"", len(data) - 4 * (int.from_bytes(data[-4:], "little") + 1)
    while at < end:
        shared, own, size, at = _varints(data, at, 3)
        key, at = key[:shared] + data[at : at + own], at + own + size
        yield key, data[at - size : at]


def _fields(message: bytes) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    at = 0
    while at < len(message):
        tag, at = _varints(message, at, 1)
        if tag & 7 == 5:  # a checksum of four bytes
            at += 4
            continue
        fields[tag >> 3], at = _varints(message, at, 1)
        if tag & 7 == 2:  # that number was a length
            fields[tag >> 3], at = message[at : at + fields[tag >> 3]], at + fields[tag >> 3]
    return fields
