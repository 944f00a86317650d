"""The classes: what each is called, which value stands for it in a mask, and its colour."""

import colorsys
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from PIL import ImageColor

from onward import OnwardError
from onward.readers import rows
from onward.recipes.segmentation.config import Data
from onward.recipes.segmentation.pairs import Layout

Colour = tuple[int, int, int]

_TABLES = r"(_?classes|class_dict|colou?rs|object150_info|objectinfo150)\.(csv|tsv|txt)"
_NAME, _VALUE = ("name", "class", "class_name", "label"), ("id", "idx", "index", "value", "class_id", "pixel_value")
_UNLABELLED = ("unlabelled", "unlabeled", "void", "ignore")
_FIRST_COLOURS = (
    *("deepskyblue", "red", "yellow", "darkviolet", "lightpink", "green", "darkorange", "saddlebrown", "blue"),
    *("lime", "magenta", "aquamarine", "olive", "teal", "navy", "khaki", "maroon"),
)


class Class(NamedTuple):
    name: str
    value: int
    colour: Colour | None


def read_table(layout: Layout, data: Data) -> list[Class]:
    """The rows of the user's table, unlabelled ones included. Without ids, rows count from 0."""
    usual = [name for name in layout.tree.names if re.fullmatch(_TABLES, name.rpartition("/")[2].lower())]
    if not (data.table or usual):
        return []
    holder, name = layout.find(data.table or min(usual, key=len), "data.table")
    table = rows.Table(holder.path / name, _NAME, holder.read(name))
    if not (title := table.column(_NAME)):
        if not data.table and name.lower().endswith(".txt"):
            return []  # such a file is often a bare list for another tool, which does not say where its ids start
        raise OnwardError(f"{table.path} has no column `name`. Give it a header such as id,name,r,g,b.")
    identity, colour = table.column(_VALUE), table.column(("colour", "color", "rgb", "hex"))
    parts = [table.column((part[0], part)) for part in ("red", "green", "blue")]
    found: list[Class] = []
    for number, row in table:
        written = row[colour].strip() if colour else " ".join(row[part] for part in parts if part).strip()
        try:
            entry = Class(
                row[title].strip(), _whole(row[identity], 65535) if identity else len(found), _colour(written)
            )
        except ValueError:
            raise OnwardError(
                f"{table.path}, line {number}: an id is a whole number from 0 to 65535, and a colour is three numbers "
                "from 0 to 255 or is written as #rrggbb. Correct the row."
            ) from None
        if any(entry.value == other.value or (entry.colour and entry.colour == other.colour) for other in found):
            raise OnwardError(f"{table.path}, line {number}: an earlier class has this id or colour. Change one.")
        found.append(entry)
    return found


def _whole(text: str, most: int) -> int:
    if (number := rows.whole_number(text)) is None or not 0 <= number <= most:
        raise ValueError
    return number


def _colour(text: str) -> Colour | None:
    if not text:
        return None
    numbers = re.split(r"[\s,;]+", text.strip("()[] "))
    if len(numbers) == 1:
        numbers = list(map(str, ImageColor.getrgb(f"#{text}" if re.fullmatch(r"[\da-fA-F]{6}", text) else text)[:3]))
    red, green, blue = (_whole(number, 255) for number in numbers)
    return red, green, blue


def settle(table: list[Class], seen: Mapping[int, int], data: Data, listed: bool) -> tuple[list[Class], list[int]]:
    """The classes, each with a colour and a name of its own, and the values that mean unlabelled.

    `seen` is how many pixels of the masks hold each value.
    """
    if set(seen) == {0, 255} and [entry.value for entry in table] == [0, 1] and not data.ignore:
        table = [table[0], table[1]._replace(value=255)]  # black and white
    ignored = sorted(_usually_ignored(table, seen, data, listed) if data.ignore is None else set(data.ignore))
    minor = sorted(count for value, count in seen.items() if value not in ignored)[:-1]
    if data.ignore is None and 255 in ignored and seen.get(255, 0) > sum(minor) > 0:
        raise OnwardError(
            "The value 255 covers more of the masks than all classes but the largest. If it means unlabelled, set "
            f"data.ignore={','.join(map(str, ignored))}. If the masks are black and white, set data.threshold=128."
        )
    known = {entry.value: entry for entry in table if entry.value not in ignored}
    values = list(known) or sorted(set(seen) - set(ignored))
    if data.classes and not (known and len(known) == data.classes):
        if known:
            raise OnwardError(
                f"data.classes={data.classes}, but the class table has {len(known)} besides the unlabelled {ignored}. "
                "To go by the table alone, set data.classes=none data.ignore=none."
            )
        if len(values) != data.classes:
            values = list(
                itertools.islice((value for value in itertools.count() if value not in ignored), data.classes)
            )
    if len(values) < 2:
        raise OnwardError(
            f"The masks hold the values {sorted(seen)}, and {ignored} mean unlabelled, which leaves fewer than two "
            "classes. Give each pixel its class as a grey value"
            + ", or set data.ignore=[]" * bool(seen.keys() & ignored)
            + "."
        )
    classes: dict[str, Class] = {}
    for number, value in enumerate(values):
        name, _, colour = known.get(value, ("", value, None))
        name = re.split(r"[;,]", name)[0].strip() or str(value)  # ADE20K lists synonyms
        name = f"{name} {value}" if name in classes else name
        is_background = number == 0 and (name.lower() == "background" or len(values) == 2)
        classes[name] = Class(name, value, colour or ((0, 0, 0) if is_background else _distinct_colour(number)))
    return list(classes.values()), ignored


def _usually_ignored(table: list[Class], seen: Mapping[int, int], data: Data, listed: bool) -> set[int]:
    if table:
        named = {entry.value for entry in table if entry.name.lower() in _UNLABELLED}
        return named | ({0, 255} - {entry.value for entry in table})
    # In masks that are meant to be looked at, such as 0 and 255 or 0, 128 and 255, white is a class.
    counted = any(value + 1 in seen for value in seen) or (data.classes or 0) > len(seen)
    white_is_class = not counted or max(*seen, data.classes or 0, 0) > 255
    return ({0} if listed else set()) | (set() if white_is_class else {255})


def _distinct_colour(number: int) -> Colour | None:
    """After those with names, hues a golden angle apart, so that neighbours in the list look unlike."""
    if number < len(_FIRST_COLOURS):
        return _colour(_FIRST_COLOURS[number])
    parts = colorsys.hsv_to_rgb(number * 0.618034 % 1, (0.9, 0.55)[number // 3 % 2], (1.0, 0.6, 0.8)[number % 3])
    red, green, blue = (round(255 * part) for part in parts)
    return red, green, blue
