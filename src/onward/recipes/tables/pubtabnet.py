"""PubTabNet's format: a line of JSON for each image, with the tokens of its HTML."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from onward import OnwardError
from onward.readers import images
from onward.readers.rows import json_lines
from onward.readers.tree import Tree
from onward.recipes.tables.record import Entries, Entry, Truth, as_box, split_of
from onward.recipes.tables.table import Cell, Text, as_markup, completed, require_size

_INLINE = re.compile(r"</?(b|i|u|sup|sub|em|strong|underline|overline|strike)>")


def lists_in(tree: Tree) -> list[str]:
    """Other files of JSON lines, such as text boxes or a run's metrics, are told apart by their first."""

    def is_list(name: str) -> bool:
        first = next(filter(str.strip, tree.lines(name)), "").lower()
        return '"filename"' in first or '"html"' in first

    return [name for name in tree.names if name.lower().endswith(".jsonl") and is_list(name)]


def entries(tree: Tree, lists: Sequence[str]) -> Entries:
    by_name = defaultdict(list)
    for name in filter(images.is_image, tree.names):
        by_name[name.rpartition("/")[2].casefold()].append(name)

    def entry(name: str, number: int, line: str) -> Entry:
        ((_, row),), place = json_lines([line], tree.place(name), number), f"{tree.place(name)}, line {number}"
        if not isinstance(row.get("filename"), str) or "html" not in row:
            raise OnwardError(f"{place} needs a filename and html. Mend or remove the line.")
        file, split, folder = (
            row["filename"].replace("\\", "/"),
            str(row.get("split") or ""),
            PurePosixPath(name).parent,
        )
        if split and not split_of(split):
            raise OnwardError(f"{place}: split is {split[:40]!r}. Make it train, val or test.")
        usual, namesakes = [str(folder / split / file), str(folder / file)], by_name[file.rpartition("/")[2].casefold()]
        image = next((own for own in usual if own in namesakes), namesakes[0] if len(namesakes) == 1 else usual[0])
        part = split_of(split or f"{name}/{image.rpartition('/')[0]}") or "train"
        return Entry(image, part, partial(read, row["html"], place))

    for name in lists:
        yield from (partial(entry, name, n, line) for n, line in enumerate(tree.lines(name), 1) if line.strip())


def read(html: Any, place: str, _image: object = None) -> Truth:
    try:
        return _read(html["structure"]["tokens"], html["cells"])
    except (TypeError, ValueError, LookupError, AttributeError):
        raise OnwardError(
            f"{place}: html needs structure.tokens and, for each <td> in those, one of cells, with tokens and any "
            "bbox as four numbers. Mend or remove the line."
        ) from None


def _read(tokens: Sequence[str], contents: Sequence[dict[str, Any]]) -> Truth:
    cells: list[Cell] = []
    busy_until: dict[int, int] = {}  # for each column, the row below the last cell that covers it
    row, column, header, html = -1, 0, 0, ""
    for closing, tag, attributes in re.findall(r"<(/?)(thead|tbody|tr|td|th)\b([^>]*)>", "".join(tokens).lower()):
        if tag not in ("td", "th"):
            html += f"<{closing}{tag}>"
            row, column = (row + 1, 0) if tag == "tr" and not closing else (row, column)
            header = row + 1 if tag == "thead" and closing else header
        elif not closing:
            spans = {name: max(1, int(n)) for name, n in re.findall(r"(rowspan|colspan)\W+(\d+)", attributes)}
            while busy_until.get(column, 0) > row:
                column += 1
            bottom, right = row + spans.get("rowspan", 1), column + spans.get("colspan", 1)
            require_size(bottom, right)
            busy_until |= dict.fromkeys(range(column, right), bottom)
            content = contents[len(cells)]
            markup = "".join(token if _INLINE.fullmatch(token) else as_markup(token) for token in content["tokens"])
            box = as_box(*content["bbox"]) if content.get("bbox") else None
            cells.append(Cell(row, column, bottom, right, markup, box))
            html += "<td" + "".join(f' {name}="{span}"' for name, span in spans.items()) + f">{markup}</td>"
    if len(cells) != len(contents):
        raise ValueError("more contents than cells")
    cells = [cell._replace(bottom=min(cell.bottom, row + 1)) for cell in cells]  # as a browser would
    table = completed(cells, 0)
    texts = [Text(cell.box, cell.markup) for cell in cells if cell.box]
    return Truth(table._replace(header=min(header, table.shape[0])), texts, f"<table>{html}</table>")
