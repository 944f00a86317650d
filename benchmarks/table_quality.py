"""What a table run's score means: beside it, a method that learns nothing, and the most that its labels allow.

    python benchmarks/table_quality.py runs/tables --worst worst.png
    python benchmarks/table_quality.py runs/tables --teds sample_gt.json sample_pred.json sample_teds.json

The baseline removes rules, and cuts at the gaps in the ink. Its thresholds are chosen on the run's training tables.
The ceiling passes the true labels through label building and decoding; an unusable table scores 0 in it.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

from onward.recipes.tables import adjacency, decoding, labels, overlay, scores, splitter
from onward.recipes.tables.filling import filled
from onward.recipes.tables.prediction import predict
from onward.recipes.tables.table import Cell, Table, completed
from onward.recipes.tables.teds import teds
from onward.run.journal import Journal
from onward.run.weights import locate
from onward.trained import Trained


def ink_of(image):
    grey = np.asarray(image.convert("L"), np.int32)
    ink = np.abs(grey - np.median(grey, 1, keepdims=True)) > 70  # against each line's own shading
    for shape in ((1, 25), (25, 1)):
        ink = ink & ~ndimage.maximum_filter(ndimage.minimum_filter(ink, shape), np.add(shape, 2))
    return ink


def cut_at_gaps(ink, texts, row_gap, column_gap, crossing):
    """A gap between columns may be crossed by some of the ink, as it is by a heading."""

    def lines(empty, least):
        gaps = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2)
        inner = [(a + b) // 2 for a, b in gaps if b - a >= least and a > 0 and b < len(empty)]
        return np.array([0, *inner, len(empty)])

    rows = lines(~ink.any(1), row_gap)
    in_row = ndimage.binary_closing(np.maximum.reduceat(ink, rows[:-1]), np.ones((1, 4)))
    columns = lines(in_row.mean(0) <= crossing, column_gap)
    cells = [Cell(row, column, row + 1, column + 1) for row, column in np.ndindex(len(rows) - 1, len(columns) - 1)]
    return Table(filled(cells, rows, columns, texts), 1)


def without_blank_lines(table):
    """The texts now have a say in the grid, which the run is not given."""
    cells = [cell for cell in table.cells if cell.markup] or table.cells[:1]
    tops, lefts = (sorted({cell[side] for cell in cells}) for side in (0, 1))
    places = [(tops.index(cell.top), lefts.index(cell.left), cell.markup) for cell in cells]
    return completed([Cell(row, column, row + 1, column + 1, markup) for row, column, markup in places], 1)


class Oracle:
    def __init__(self, table):
        self.table, self.layout, self.step = table, table.layout(), 0

    def look(self):
        return (self.layout == self.step)[None].astype(float)

    def follow(self, parents, cells):
        self.step += 1
        return [self.table.cells[self.step - 1].kind]


def from_labels(record, image):
    if not record.edges:
        return None
    table, texts = labels.as_seen(record.truth.table), record.truth.texts
    marks = [labels.separators(edges, length) for edges, length in zip(record.edges, image.size[::-1], strict=True)]
    rows, columns = (splitter.closed_lines(ndimage.distance_transform_edt(own)) for own in marks)  # peaks in the middle
    if (len(rows) - 1, len(columns) - 1) != table.shape:
        return None
    return Table(filled(decoding.search(Oracle(table), table.shape, 1), rows, columns, texts), table.header)


def tables_of(part, most=None):
    return [(r, part.store.image(r.image)) for r in map(part.store.record, part.numbers[:most]) if r.truth]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--worst", type=Path, help="draw the ten worst predictions into this file")
    parser.add_argument("--teds", type=Path, nargs=3, help="the three files of PubTabNet's worked example")
    options = parser.parse_intermixed_args()
    trained = Trained(locate(options.run, "last", Journal()), options.overrides)
    recipe = trained.recipe

    training = [(record.truth, ink_of(image)) for record, image in tables_of(recipe.survey.train, 300)]

    def best_of(tidy):
        def merit(choice):
            counts = [
                adjacency.counts(true.table, tidy(cut_at_gaps(ink, true.texts, *choice))) for true, ink in training
            ]
            return adjacency.macro(np.array(counts))["f1"]

        choice = max(itertools.product((1, 2, 3, 4), (4, 6, 8, 11), (0, 0.1, 0.2, 0.3)), key=merit)
        return [tidy(cut_at_gaps(ink_of(image), record.truth.texts, *choice)) for record, image in scored]

    scored = tables_of(part := next(iter(recipe.survey.scored.values())))
    lost = [scores.row_of(record, None) for record in map(part.store.record, part.numbers) if not record.truth]
    with trained.state() as state:
        inputs = (recipe.sizing.input_for(image, record.truth.texts) for record, image in scored)
        made = [predict(state["model"], x.to(trained.hardware.device), page, recipe.eval.beam) for x, page in inputs]
    methods = {
        "The run": [prediction.table for prediction in made],
        "Gaps in the ink": best_of(lambda table: table),
        "The same, less rows and columns that get no text": best_of(without_blank_lines),
        "The labels": [from_labels(*pair) for pair in scored],
    }
    names = "f1", "spans/f1", "no_spans/f1", "micro/f1", "teds", "teds_structure"
    print(f"| {len(part)} tables | {' | '.join(names)} |\n|{' --- |' * (len(names) + 1)}")
    for name, tables in methods.items():
        summary = scores.summary(
            np.array([scores.row_of(r, t) for (r, _), t in zip(scored, tables, strict=True)] + lost, float)
        )
        print(f"| {name} | {' | '.join(f'{summary.get(key, np.nan):.3f}' for key in names)} |")

    pairs = [(record.truth.table, prediction.table) for (record, _), prediction in zip(scored, made, strict=True)]
    start = time.perf_counter()
    counts = [adjacency.counts(*pair) for pair in itertools.islice(itertools.cycle(pairs), max(3000, len(pairs)))]
    print(f"\nAdjacency of {len(counts):,} tables: {time.perf_counter() - start:.1f} s")
    if options.worst:
        worst = np.argsort([adjacency.macro(np.array([own]))["f1"] for own in counts[: len(pairs)]])[:10]
        overlay.sheet([overlay.painted(scored[number][1], made[number]) for number in worst]).save(options.worst)
    if options.teds:
        truths, predictions, printed = (json.loads(path.read_bytes()) for path in options.teds)
        errors = [abs(teds(truths[name]["html"], predictions[name])[0] - value) for name, value in printed.items()]
        print(f"TEDS differs from the authors' by at most {max(errors):.1e}, on {len(errors)} tables")


if __name__ == "__main__":
    main()
