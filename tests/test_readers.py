"""Files as people really save them."""

import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import encoded

from onward import OnwardError
from onward.readers import images, rows
from onward.readers.cache import cached
from onward.readers.outputs import distinct_names
from onward.readers.tree import Tree


def pixels(data, channels=3):
    return np.asarray(images.with_channels(images.decode(data, "a.png"), channels), int)


@pytest.mark.parametrize("channels", [1, 3])
def test_every_colour_mode_and_transparency_on_white(channels):  # pitfall 22
    orange = Image.new("RGB", (4, 4), (255, 153, 0))
    grey = orange.convert("L").getpixel((0, 0))
    half = orange.convert("RGBA")
    half.putalpha(128)
    for data, colour in (
        (encoded(orange), (255, 153, 0)),
        (encoded(orange.convert("P")), (255, 153, 0)),
        (encoded(orange.convert("CMYK"), "JPEG", quality=100), (255, 153, 0)),
        (encoded(orange.convert("RGBA"), "WEBP", lossless=True), (255, 153, 0)),
        (encoded(orange.convert("L"), "BMP"), (grey,) * 3),
        (encoded(half), (255, 204, 127)),
        (encoded(Image.new("LA", (4, 4), (0, 51))), (204,) * 3),
        (encoded(Image.new("P", (4, 4), 0), transparency=0), (255,) * 3),
    ):
        expected = np.asarray(Image.new("RGB", (4, 4), colour).convert("L" if channels == 1 else "RGB"))
        assert pixels(data, channels).shape == expected.shape and np.abs(pixels(data, channels) - expected).max() <= 1


@pytest.mark.parametrize(("form", "kind"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "i4")])
def test_a_16_bit_ramp_keeps_its_range(form, kind):  # pitfall 23
    assert pixels(encoded((np.arange(256) * 257).astype(kind)[None], form))[0, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize(("tag", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_photos_load_upright(tag, turns):  # pitfall 24
    upright, exif = np.kron([[0, 80, 160], [240, 40, 120]], np.ones((8, 8))).astype(np.uint8), Image.Exif()
    exif[0x0112], exif[0x010F] = tag, "maker"
    mistyped = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")  # a resolution that is text
    for form, tags in (("JPEG", exif), ("JPEG", mistyped), ("TIFF", exif), ("PNG", exif)):
        assert np.abs(pixels(encoded(np.rot90(upright, turns), form, exif=tags), 1) - upright).max() <= 2


def test_damaged_and_huge_images_are_named():  # pitfall 10
    whole = encoded(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    for data in (b"", whole[:10], whole[:40], whole[:2000], b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"):
        with pytest.raises(OnwardError, match="a.png is cut short"):
            pixels(data)
    with pytest.raises(OnwardError, match="a.png has over 178 megapixels"):
        pixels(b"P5 20000 20000 255 ")


def test_a_zip_and_its_folder_agree_and_litter_is_left_out():  # pitfall 25
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in ("set/b/a.png", "set/B.JPG", "set/a.png", "__MACOSX/set/._a.png", "set/._a.png", "set/.DS_Store"):
            archive.writestr(name, name)
        archive.mkdir("set/empty")
        archive.extractall("folder")
        for name in ("../outside.png", "/absolute.png", "set/../../up.png"):
            archive.writestr(name, name)
    Path("folder/set/b/loop").symlink_to("..")
    for tree in (Tree(Path("set.zip")), Tree(Path("folder"))):
        assert list(filter(images.is_image, tree.names)) == ["set/B.JPG", "set/a.png", "set/b/a.png"] == tree.names
        assert tree.read("set/B.JPG") == b"set/B.JPG"
    Path("cut.zip").write_bytes(Path("set.zip").read_bytes()[:-30])
    with pytest.raises(OnwardError, match="cut.zip is not a zip file, or is damaged"):
        Tree(Path("cut.zip")).read("set/a.png")


CELLS = st.text('ab,;\t|"\n é', max_size=8).map(lambda text: f"x{text}")


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "sep=;\n", "My texts, 2026\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_comes_back_however_it_was_saved(cells, separator, ending, above, quoting):  # pitfall 26
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(
        [("Text", "LABEL "), (), *cells]
    )
    table = rows.Table(Path("a.csv"), ["text"], (above + file.getvalue()).encode())
    assert [(row["text"], row["label"]) for _, row in table] == cells


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (b'text\tlabel\n"Heat" is fine\t1\nso "is\t0\n', ['"Heat" is fine', 'so "is']),
        (b'text\tlabel\n"Heat\t1\nfine\t1\na 15"\t0\n', ['"Heat', "fine", 'a 15"']),
        (b"text\none, two; three\n", ["one, two; three"]),
        (b'label, text\r1, "one, two"\r', ["one, two"]),
        (b'{"label": 1}\n{"Text": 5, "label": NaN}\n{"text": "cut \\ud83d"}', ["", "5", "cut ?"]),
    ],
)
def test_tables_as_people_type_them(content, texts):
    assert [row["text"] for _, row in rows.Table(Path("a.txt"), ["text"], content)] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,1\ncafé,1".encode("cp1252"), "line 3: this is not UTF-8"),
        ("text,label".encode("utf-16"), "line 1: this is not UTF-8"),
        (b'text,label\na,1\n"open,1\nb,0\n', "line 3: a quote opens"),
        (b'{"text": "a"}\n{"text": ' + b"[" * 10**5, "line 2: not a JSON object"),
        (b"text\n" + b"a" * 2**23, "line 2: over 4,194,304 characters"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_names_its_line(content, message):
    with pytest.raises(OnwardError, match=f"a.csv, {message}"):
        list(rows.Table(Path("a.csv"), ["text"], content))


def test_cells_stay_text_and_names_stay_apart():
    assert [rows.as_cell(text) for text in ("=A1", " @x", "-1+2", "-1.5", "a=b")] == [
        "'=A1",
        "' @x",
        "'-1+2",
        "-1.5",
        "a=b",
    ]
    assert list(distinct_names(["a", "a-2", "A", "a"])) == ["a", "a-2", "A-3", "a-4"]


def test_the_cache_keeps_only_finished_work(monkeypatch):
    def failing(folder):
        (folder / "half").write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setenv("ONWARD_CACHE", "cache")
    with pytest.raises(KeyboardInterrupt):
        cached("kind", 1, failing)
    folder = cached("kind", 1, lambda folder: (folder / "whole").write_text("whole"))
    assert cached("kind", 1, failing) == folder and not (folder / "half").exists()
    monkeypatch.setenv("ONWARD_CACHE", str(folder / "whole"))
    with pytest.raises(OnwardError, match="ONWARD_CACHE"):
        cached("kind", 1, failing)
