"""Images and masks in every layout, and mistakes in them."""

import random
from pathlib import Path

import numpy as np
import pytest
import scenes
from PIL import Image
from scenes import COLOURS, encoded, files, scene

from onward import OnwardError
from onward.recipes.segmentation.config import Data, Images, Scoring
from onward.recipes.segmentation.data import Survey
from onward.recipes.segmentation.inputs import Training

TABLE = b"name,r,g,b\nsky,40,60,200\nbox,220,50,40\nbar,60,200,70\n"
HEX_TABLE = "Mine\r\nID;Name;Colour\r\n4;a;#283cc8\r\n5;b;DC3228\r\n9;c;(60, 200, 70)\r\n0;Void;black\r\n;;"


def survey(content, path="data", validation=None, **settings):
    return Survey(Data(path=scenes.write(path, content), **settings), Scoring(validation=validation))


def with_palette(classes, colours=((9, 9, 9), (0, 0, 0), (200, 1, 1))):
    image = Image.fromarray(classes)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def wrapped(content):
    litter = dict.fromkeys(("__MACOSX/set/images/train/._00.png", "set/images/train/.DS_Store"), b"litter")
    return {f"set/{name}": data for name, data in content.items()} | litter | {"set/masks/train/._01.png": b""}


LAYOUTS = {
    "folders": (files(), {}),
    "zip with litter": (wrapped(files()), {"path": "data.zip"}),  # pitfall 25
    "splits above": (files("{split}/Images/{n}.PNG", "{split}/Labels/{n}_mask.png"), {}),
    "splits in names": (files("{split}_images/{n}.png", "{split}_masks/{n}.png") | {"test_images/1.png": b""}, {}),
    "years": (files("my_test/images/{split}2017/{n}.png", "my_test/annotations/{split}2017/{n}.png"), {}),
    "only masks are marked": (files("{split}/{n}.png", "{split}_labels/{n}_L.png"), {}),
    "side by side": (files("{split}/{n}.png", "{split}/{n}_mask.png") | {"train/00.mask.png": b""}, {}),
    "VOC": (
        files("JPEGImages/{n}.png", "SegmentationClass/{n}.png")
        | {"JPEGImages/99.png": b"", "ImageSets/Segmentation/val.txt": b"50\n51\n52\n"}
        | {"ImageSets/Segmentation/train.txt": b"".join(b"0%d\r\n" % n for n in range(9))},
        {},
    ),
    "lists": (files("a/{n}.png", "b/{n}.png", lambda c: c + 1, lists=True), {}),  # pitfall 38
    "zipped lists": (wrapped(files("a/{n}.png", "b/{n}.png", lambda c: c + 1, lists=True)), {"path": "data.zip"}),
    "lists from 0": (files(lists=True), {"ignore": 255}),
    "palette": (files(paint=with_palette) | {"classes.csv": TABLE}, {}),  # pitfall 37
    "colours": (files(paint=lambda c: COLOURS[c]) | {"classes.csv": TABLE}, {}),
    "colours, shrunk to a palette": (
        files(paint=lambda c: with_palette(2 - c, COLOURS[::-1])) | {"classes.csv": TABLE},
        {},
    ),
    "hex colours": (
        files(paint=lambda c: np.dstack([COLOURS[c], c * 0 + 255])) | {"mine.csv": HEX_TABLE.encode("utf-8-sig")},
        {"table": "mine.csv"},
    ),
    "grey as RGB": (files(paint=lambda c: np.dstack([c] * 3)), {}),
    "visible greys": (files(paint=lambda c: np.array([0, 128, 255], np.uint8)[c]), {}),
    "16 bits": (files(paint=lambda c: np.array([0, 255, 900], np.uint16)[c]), {}),
    "ids from 1": (files(paint=lambda c: c + 1) | {"objectInfo150.txt": b"Idx\tName\n1\ta, b\n2\tc\n3\td\n"}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_examples(layout):
    found = survey(LAYOUTS[layout][0], **LAYOUTS[layout][1])
    assert (len(found.train), len(found.validation), len(found.classes)) == (9, 3, 3)
    for examples, first in ((found.train, 0), (found.validation, 50)):
        for index in range(len(examples)):
            assert all(map(np.array_equal, examples.read(index), scene(first + index)))


@pytest.mark.parametrize(
    ("stored", "settings", "targets"),
    [
        ([0, 1, 255], {}, [0, 1, -1]),
        ([0, 255, 255], {}, [0, 1, 1]),
        ([3, 130, 255], {"threshold": 128}, [0, 1, 1]),
        ([0, 1, 2], {"ignore": 0}, [-1, 0, 1]),
        ([0, 7, 255], {"classes": 19}, [0, 7, -1]),
        ([0, 1, 150], {"classes": 150, "ignore": [0]}, [-1, 0, 149]),
        ([0, 1, 255], {"ignore": []}, [0, 1, 2]),
    ],
)
def test_what_means_unlabelled(stored, settings, targets):  # pitfall 38
    found = survey(files(paint=lambda c: np.array(stored, np.uint8)[c]), **settings)
    assert np.array_equal(found.train.read(0)[1], np.array(targets)[scene(0)[1]])


@pytest.mark.parametrize("paint", [lambda c: (c > 0) * np.uint8(255), lambda c: c > 0])
def test_black_and_white_masks_meet_a_table_of_two_names(paint):
    found = survey(files(paint=paint) | {"classes.csv": b"name\nbackground\ncrack\n"})
    assert np.array_equal(found.train.read(0)[1], scene(0)[1] > 0)


def test_a_turned_photo_meets_its_mask():  # pitfall 24
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels, classes = scene(0)
    content = files() | {"images/train/00.png": encoded(np.rot90(pixels), exif=exif)}
    assert all(map(np.array_equal, survey(content).train.read(0), (pixels, classes)))
    with pytest.raises(
        OnwardError, match="images/train/00.png is 56×40, but its mask .*masks/train/00.png is 40×56.*EXIF"
    ):
        survey(content | {"masks/train/00.png": encoded(np.rot90(classes))})


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"images/train/03.png": encoded(scene(3)[0], "JPEG")[:-200]}, {}, "train/03.png is cut short"),  # pitfall 10
        ({"images/train/77.png": encoded(scene(3)[0])}, {}, "train/77.png has no mask"),
        ({"masks/val/50.png": encoded(scene(50)[1] * 4)}, {"classes": 3}, "val/50.png holds the value 4"),  # pitfall 37
        (
            {"masks/train/03.png": encoded(COLOURS[scene(3)[1]])},
            {},
            r"03.png has the colour \(40, 60, 200\).*data.table",
        ),
        ({"masks/train/03.png": encoded(scene(3)[1], "JPEG")}, {}, "03.png is a JPEG"),
    ],
)
def test_a_bad_pair_stops_the_start_or_is_left_out_and_counted(changes, settings, message):
    with pytest.raises(OnwardError, match=f"(?s){message}.*data.skip_bad=true"):
        survey(files() | changes, **settings)
    found = survey({}, skip_bad=True, **settings)
    assert found.notes[0].startswith("Left out 1 of") and next(iter(changes)) in found.notes[1]
    assert len(found.train) + len(found.validation) == len(files() | changes) - 13


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ({}, {}, "data.path: data does not exist"),  # pitfall 10
        ({"a.png": b""}, {}, "data holds neither"),
        ({"train.odgt": b"\n"}, {}, "train.odgt lists no image"),
        ({"train.odgt": b'\n{"fpath_img": "a.png"}'}, {}, "train.odgt, line 2: give the paths"),
        ({"train.odgt": b'{"fpath_img": "a.png", "fpath_segm": "b.png"}'}, {}, "data/a.png does not exist"),
        ({"a.odgt": b"", "b.odgt": b""}, {}, "Choose one with data.train"),
        (files() | {"images/train/00.jpg": b""}, {}, "have one name"),
        (files() | {"classes.csv": b"id,name\n0,a\nx,b"}, {}, "classes.csv, line 3: an id is"),
        (files() | {"classes.csv": TABLE}, {"classes": 4}, "the class table has 3"),
        (
            files(paint=lambda c: np.array([0, 255, 1], np.uint8)[c])
            | {"masks/val/50.png": encoded((scene(50)[1] > 0) * np.uint8(255))},
            {},
            "255 covers more",
        ),
        (files(paint=lambda c: c * 0) | {"classes.csv": TABLE}, {}, "fewer than two classes occur"),
        (
            files(paint=with_palette) | {"masks/train/02.png": encoded(with_palette(scene(2)[1], COLOURS))},
            {},
            "one palette",
        ),
        (
            LAYOUTS["colours"][0] | {"masks/train/02.png": encoded(scene(2)[0] * 0)},
            {},
            r"02.png has the colour \(0, 0, 0",
        ),
        (files() | {"images/train/a.heic": b"", "masks/train/a.png": b""}, {}, "a.heic is cut short, damaged, or none"),
        (files(), {"ignore": [0, 1]}, "fewer than two"),
        (files(), {"validation": "gone.odgt"}, "eval.validation: gone.odgt is neither"),
    ],
)
def test_mistakes(content, settings, message):
    with pytest.raises(OnwardError, match=message):
        survey(content, **settings)


def test_without_validation_images_a_tenth_is_held_out_and_a_mended_file_is_seen():
    found = survey(files("images/{n}.png", "masks/{n}.png", counts=(30, 0)))
    assert (len(found.train), len(found.validation)) == (27, 3)
    Path("data", found.train.checked[0].pair.mask).write_bytes(b"")
    with pytest.raises(OnwardError, match="1 of 30 pairs"):
        survey({})


@pytest.mark.parametrize("settings", [{}, {"crop": 50}, {"crop": 24, "rotate": 30}])
def test_targets_follow_their_pixels_through_scaling_turning_cropping_and_mirroring(settings):  # pitfall 37
    training = Training(survey(files()).train, Images(sizes=[33, 71], label_rate=1, **settings))
    random.seed(0)
    batches = [training.batch([0, 1, 2]) for _ in range(12)]
    assert len({pixels.numpy().tobytes() for pixels, _, _ in batches}) > 6
    for pixels, extents, targets in batches:
        nearest = np.abs(pixels.numpy()[..., None, :] - (COLOURS + 15.0)).sum(-1).argmin(-1)
        assert (nearest == targets.numpy())[targets >= 0].mean() > 0.96
        assert "rotate" in settings or (targets >= 0).sum() == extents.prod(1).sum()
