"""PubTabNet's format: a line of JSON for each image, with the tokens of its HTML."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from onward import OnwardError
from onward.readers import images
from onward.readers.rows import json_lines
from onward.readers.tree import Tree
from onward.recipes.tables.record import Entry, Truth, as_box, split_of
from onward.recipes.tables.table import Cell, Text, as_markup, completed, require_size

_INLINE = re.compile(r"</?(b|i|u|sup|sub|em|strong|underline|overline|strike)>")


def lists_in(tree: Tree) -> list[str]:
    return [name for name in tree.names if name.lower().endswith(".jsonl")]


def entries(tree: Tree, lists: Sequence[str]) -> Iterator[Entry]:
    by_name = defaultdict(list)
    for name in filter(images.is_image, tree.names):
        by_name[name.rpartition("/")[2].casefold()].append(name)
    for name in lists:
        folder = PurePosixPath(name).parent
        for number, row in json_lines(tree.lines(name), tree.place(name)):
            place = f"{tree.place(name)}, line {number}"
            if not isinstance(row.get("filename"), str) or "html" not in row:
                raise OnwardError(f"{place} has no filename and html, so it is not PubTabNet's. Move the file away.")
            file, split = row["filename"].replace("\\", "/"), str(row.get("split") or "")
            usual = [str(folder / split / file), str(folder / file)]
            namesakes = by_name[file.rpartition("/")[2].casefold()]
            image = next((own for own in usual if own in namesakes), namesakes[0] if len(namesakes) == 1 else usual[0])
            yield Entry(
                image, split_of(split or f"{name}/{image.rpartition('/')[0]}"), partial(read, row["html"], place)
            )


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
