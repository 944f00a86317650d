"""PubTabNet's score: the edit distance between the trees of two tables, by Zhang and Shasha's algorithm.

Tables are wide and shallow, so each step of its recurrence is taken for all the other tree's subtrees of one height at
once. General libraries take seconds for one table.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.readers.extras import optional

Costs = NDArray[np.float64]


class _Tree:
    """Its nodes in post-order, so that the subtree of node i is the run from `firsts[i]` to i."""

    def __init__(self, table: Any) -> None:
        self.kinds: list[tuple[str, str, str]] = []
        self.contents: list[list[str]] = []
        self.firsts: list[int] = []
        self.elements = len(table.xpath(".//*"))
        by_height: dict[int, dict[int, int]] = defaultdict(dict)
        heights = dict(self._add(table))
        for first, root in {first: node for node, first in enumerate(self.firsts)}.items():  # the highest above a leaf
            if root != first:
                by_height[heights[root]][first] = root
        #: The runs of the subtrees that need a table of their own, lowest first.
        self.runs = [[range(f, root + 1) for f, root in by_height[height].items()] for height in sorted(by_height)]

    def _add(self, element: Any) -> Iterator[tuple[int, int]]:
        """Yields each node with its height."""
        first, height, is_cell = len(self.kinds), 0, element.tag == "td"
        for child in () if is_cell else element:
            for node, below in self._add(child):
                height = max(height, below + 1)
                yield node, below
        self.kinds.append((element.tag, element.get("rowspan", "1"), element.get("colspan", "1")))
        self.contents.append(list(_tokens(element)) if is_cell else [])
        self.firsts.append(first)
        yield len(self.kinds) - 1, height


def _tokens(element: Any) -> Iterator[str]:
    yield from element.text or ""
    for child in element:
        yield from (f"<{child.tag}>", *_tokens(child), f"</{child.tag}>", *(child.tail or ""))


def _parsed(html: str) -> _Tree | None:
    lxml = optional("lxml.html", "tables")
    parser = lxml.HTMLParser(remove_comments=True, remove_pis=True, encoding="utf-8")
    tables = lxml.document_fromstring(f"<html>{html}".encode(errors="replace"), parser).xpath("body/table")
    return _Tree(tables[0]) if tables else None


def teds(truth: str, predicted: str) -> tuple[float, float]:
    """The similarity of two tables' HTML, with the cells' content and without."""
    if not ((one := _parsed(truth)) and (other := _parsed(predicted))):
        return 0, 0
    if one.kinds == other.kinds and one.firsts == other.firsts and one.contents == other.contents:
        return 1, 1
    rapidfuzz, numbers = optional("rapidfuzz", "tables"), defaultdict[object, int](itertools.count().__next__)
    texts = [[[numbers[token] for token in content] for content in tree.contents] for tree in (one, other)]
    content = rapidfuzz.process.cdist(*texts, scorer=rapidfuzz.distance.Levenshtein.normalized_distance, dtype="d")
    structure = np.not_equal.outer(*([numbers[kind] for kind in tree.kinds] for tree in (one, other)))
    distances = _distances(one, other, np.stack([np.where(structure, 1, content), structure], 1))
    with_content, without = (1 - distances / max(one.elements, other.elements, 1)).tolist()
    return with_content, without


def _distances(one: _Tree, other: _Tree, relabel: Costs) -> Costs:
    """`relabel` is [node of one, kind of cost, node of the other], at most the 1 of an insertion or a deletion."""
    between = np.zeros_like(relabel)  # the distance between two subtrees
    # A leaf becomes the cheapest node of the other subtree, and the rest is inserted.
    for node, first in enumerate(one.firsts):
        between[node] = relabel[first : node + 1].min(0) + node - first
    leaves = np.flatnonzero(np.arange(len(one.firsts)) == one.firsts)
    of_leaves = relabel[leaves]
    for node, first in enumerate(other.firsts):
        between[leaves, :, node] = of_leaves[..., first : node + 1].min(2) + node - first

    firsts = np.array(other.firsts)
    for theirs in other.runs:
        # Shorter runs are padded with their root. What is worked out for the padding is never read.
        starts, lengths = np.array([(run.start, len(run)) for run in theirs]).T[:, :, None]
        steps = np.arange(lengths.max() + 1)
        nodes = starts + np.minimum(steps[:-1], lengths - 1)
        before = firsts[nodes] - starts  # the nodes of the run that lie before each one's subtree
        whole, runs = (before == 0) & (steps[:-1] < lengths), np.arange(len(theirs))[:, None]
        for own in (run for height in one.runs for run in height):
            forests = np.empty((len(own) + 1, relabel.shape[1], len(theirs), len(steps)))
            forests[0] = steps
            for count, node in enumerate(own, 1):
                last, earlier = forests[count - 1], one.firsts[node] - own.start
                kept = forests[earlier][:, runs, before] + between[node][:, nodes]
                if not earlier:
                    kept = np.where(whole, last[..., :-1] + relabel[node][:, nodes], kept)
                row = last + 1
                np.minimum(row[..., 1:], kept, out=row[..., 1:])
                forests[count] = np.minimum.accumulate(row - steps, -1) + steps
                if not earlier:
                    between[node][:, nodes[whole]] = forests[count][..., 1:][:, whole]
    return between[-1, :, -1]
