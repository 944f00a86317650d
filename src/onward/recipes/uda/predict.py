"""From a file of texts to a table of labels and probabilities."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from onward.readers.outputs import replaced
from onward.readers.rows import as_cell
from onward.recipes.uda import encoder
from onward.recipes.uda.sources import Ids, Record, Source
from onward.recipes.uda.tokens import Tokeniser, chunks


def probabilities(model: nn.Module, tokeniser: Tokeniser, records: Sequence[Record], batch_size: int) -> Tensor:
    pieces = tokeniser.split([record.text for record in records])
    texts = np.split(pieces.ids, pieces.bounds[1:-1])
    inputs = torch.from_numpy(np.stack([tokeniser.input(*pair) for pair in zip(texts[::2], texts[1::2], strict=True)]))
    lengths, order = inputs[:, 2].sum(1).sort(stable=True)  # texts of like length need little padding
    device, parts = next(model.parameters()).device, []
    for rows, length in zip(order.split(batch_size), lengths.split(batch_size), strict=True):
        batch = inputs[rows, :, : int(length[-1])].to(device)
        parts.append(encoder.logits(model, batch, rows.to(device)).softmax(1))
    return torch.cat(parts).cpu()[order.argsort()]


def write(
    model: nn.Module, tokeniser: Tokeniser, classes: Sequence[str], source: Source, path: Path, batch_size: int
) -> Iterator[int]:
    """One row for each text, in order. Yields the size of each run of rows."""
    texts = ["text", "pair"][: 2 if source.columns.pair else 1]
    # The mark at the start tells spreadsheets that this is UTF-8.
    with replaced(path) as temporary, temporary.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        table.writerow(
            ["file" if source.path.is_dir() else "line", "label", *(f"p_{name}" for name in classes), *texts]
        )
        for chunk in chunks(source):
            for record in (record for record in chunk if isinstance(record.text, Ids)):
                tokeniser.require_own(record.text, source.place(record.place))  # type: ignore[arg-type]
            chances = probabilities(model, tokeniser, chunk, batch_size)
            for record, row, best in zip(chunk, chances.tolist(), chances.argmax(1).tolist(), strict=True):
                text = (tokeniser.backend.decode(record.text.ids), "") if isinstance(record.text, Ids) else record.text
                numbers = [f"{chance:.6g}" for chance in row]
                table.writerow(map(as_cell, [str(record.place), classes[best], *numbers, *text[: len(texts)]]))
            yield len(chunk)
