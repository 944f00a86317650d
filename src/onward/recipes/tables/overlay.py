"""Predicted cells, drawn over their image."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from onward.recipes.tables.prediction import Prediction

_LINE, _HEADER, _SPANNING = (220, 30, 30, 255), (30, 110, 255, 50), (255, 170, 0, 70)


def painted(image: Image.Image, prediction: Prediction) -> Image.Image:
    """The header is tinted blue, and spanning cells orange."""
    (table, rows, columns), picture = prediction, image.copy()
    draw, thickness = ImageDraw.Draw(picture, "RGBA"), 1 + max(image.size) // 1500
    rows, columns = rows.clip(0, image.height - 1), columns.clip(0, image.width - 1)
    for cell in table.cells:
        box = [int(line) for line in (columns[cell.left], rows[cell.top], columns[cell.right], rows[cell.bottom])]
        for colour in [_HEADER] * (cell.top < table.header) + [_SPANNING] * cell.is_spanning:
            draw.rectangle(box, colour)
        draw.rectangle(box, outline=_LINE, width=thickness)
    return picture


def sheet(pictures: Sequence[Image.Image], gap: int = 12) -> Image.Image:
    size = max(picture.width for picture in pictures), sum(picture.height + gap for picture in pictures) - gap
    page, top = Image.new("RGB", size, "white"), 0
    for picture in pictures:
        page.paste(picture, (0, top))
        top += picture.height + gap
    return page
