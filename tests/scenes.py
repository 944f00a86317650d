"""Made-up images with masks, for the tests of the segmentation recipe."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.array([(40, 60, 200), (220, 50, 40), (60, 200, 70)], np.uint8)

TINY = "segmentation/small device=cpu data.path=data encoder.name=test_resnet encoder.pretrained=false steps=8"
TINY += " encoder.drop_stages=0 batch_size=4 images.sizes=40,48 images.crop=32 head.width=8 head.vertex_width=4"
TINY += " head.vertices=2,3 head.kmeans_images=4 lr_warmup=0 save_every=3 log_every=2 eval_every=4 eval.overlays=2"


def scene(seed, size=None):
    """Two boxes on a background: the pixels, and the class of each."""
    draw = np.random.default_rng(seed)
    height, width = size or ((40, 56), (52, 40), (44, 44))[seed % 3]
    classes = np.zeros((height, width), np.uint8)
    for number in (1, 2):
        top, left = draw.integers(height // 2), draw.integers(width // 2)
        classes[top : top + height // 2, left : left + width // (1 + number)] = number
    return (COLOURS[classes] + draw.integers(30, size=(height, width, 3))).astype(np.uint8), classes


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, form, **options)
    return file.getvalue()


def files(image="images/{split}/{n}.png", mask="masks/{split}/{n}.png", paint=lambda c: c, counts=(9, 3), lists=False):
    found = {}
    for split, numbers in (("train", range(counts[0])), ("val", range(50, 50 + counts[1]))):
        names = [[name.format(split=split, n=f"{n:02d}") for name in (image, mask)] for n in numbers]
        for n, (first, second) in zip(numbers, names, strict=True):
            found |= {first: encoded(scene(n)[0]), second: encoded(paint(scene(n)[1]))}
        if lists and names:
            rows = [json.dumps({"fpath_img": a, "fpath_segm": b, "width": 1, "height": 1}) for a, b in names]
            found[f"{split}.odgt"] = "\r\n\r\n".join(rows).encode("utf-8-sig")
    return found


def write(path="data", content=None):
    content = files() if content is None else content
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in reversed(content.items()):
                archive.writestr(name, data)
        return path
    for name, data in content.items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(path, name).write_bytes(data)
    return path
