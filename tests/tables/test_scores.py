"""Adjacency and TEDS."""

import json
from pathlib import Path

import apted
import jobs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from onward.recipes.tables import adjacency
from onward.recipes.tables.scitsr import _cell
from onward.recipes.tables.table import Cell, Table, completed
from onward.recipes.tables.teds import teds


def tables(given):
    return [completed([_cell(cell, 0, 0) for cell in given[side]["cells"]], 0) for side in ("truth", "predicted")]


@jobs.reference("tables", "adjacency")
def test_adjacency(given, expected):
    for table, side in zip(tables(given), ("truth", "predicted"), strict=True):
        wanted = [
            (adjacency.compared(a), adjacency.compared(b), *rest) for a, b, *rest in expected[f"{side}_relations"]
        ]
        assert sorted(adjacency.relations(table)) == sorted(wanted)
    for blanks, key in ((True, "comparing_blanks"), (False, "ignoring_blanks")):
        counts = adjacency.counts(*tables(given), blanks)
        assert adjacency.macro(np.array([counts])) | {"matched": counts[0]} == pytest.approx(expected[key], abs=1e-8)


@jobs.reference("tables", "adjacency_corpus")
def test_macro_and_micro(given, expected):
    cases = {case["id"]: case for case in json.loads(Path(__file__).with_name("reference.json").read_text())["cases"]}
    rows = np.array([adjacency.counts(*tables(cases[name]["inputs"])) for name in given["case_ids"]])
    assert adjacency.macro(rows) == pytest.approx(expected["macro"], abs=1e-8)
    assert adjacency.micro(rows) == pytest.approx(expected["micro"], abs=1e-8)


def test_f1_is_defined_without_relations_and_is_one_for_the_truth():  # pitfall 35
    truth = Table([Cell(0, 0, 2, 1, "a"), Cell(0, 1, 1, 3, "b"), Cell(1, 1, 2, 2), Cell(1, 2, 2, 3, "b")], 1)
    one = Table([Cell(0, 0, 1, 1, "a b b")], 0)
    for pair, f1 in (((truth, one), 0), ((one, one), 0), ((truth, truth), 1)):
        rows = np.array([adjacency.counts(*pair)])
        assert adjacency.macro(rows) == adjacency.micro(rows) == {"f1": f1, "precision": f1, "recall": f1}


@jobs.reference("tables", "teds")
def test_teds(given, expected):
    assert teds(given["truth"], given["predicted"]) == pytest.approx(list(expected.values()), abs=1e-8)


class Costs(apted.Config):
    def children(self, node):
        return node[2]

    def rename(self, one, other):
        return 1 if one[0] != other[0] else Levenshtein.normalized_distance(one[1], other[1])


def node(tag, children):
    return st.tuples(tag, st.just(""), st.lists(children, max_size=4))


CELL = st.tuples(st.sampled_from(["td", 'td colspan="2"']), st.text("ab", max_size=3), st.just([]))
ROW = node(st.just("tr"), CELL)
TABLE = node(st.just("table"), node(st.sampled_from(["thead", "tbody"]), ROW) | ROW)


def html(tree):
    return f"<{tree[0]}>{tree[1]}{''.join(map(html, tree[2]))}</{tree[0].split()[0]}>"


@given(TABLE, TABLE)
def test_the_tree_distance_is_that_of_a_general_library(one, other):
    one, other = (json.loads(json.dumps(tree)) for tree in (one, other))  # it tells nodes apart by their identity
    nodes = max(1, *(html(tree).count("</") - 1 for tree in (one, other)))
    distance = apted.APTED(one, other, Costs()).compute_edit_distance()
    assert teds(html(one), html(other))[0] == pytest.approx(1 - distance / nodes)
