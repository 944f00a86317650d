"""Every way of keeping a set of images gives the same pixels and classes."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import jobs
import lmdb
import numpy as np
import pictures
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onward import OnwardError
from onward.generative import data
from onward.generative.data import ImageData
from onward.readers import archives
from onward.readers.tree import Tree

NUMBERS = [0, 2, 4, 1, 3, 5]
NAMES = [f"{('blue', 'red')[n % 2]}/{n:03d}.png" for n in NUMBERS]
PIXELS, LABELS = np.stack([pictures.disc(n) for n in NUMBERS]), [0, 0, 0, 1, 1, 1]


@pytest.fixture(autouse=True)
def discs():
    pictures.write(6)


def opened(path, **settings):
    return ImageData(**{"path": str(path), "side": 16, "classes": "auto"} | settings).open()


def packed(kind):
    for litter in ("discs/.DS_Store", "discs/red/._001.png", "discs/__MACOSX/red/001.png", "discs/red/notes.txt"):
        Path(litter).parent.mkdir(parents=True, exist_ok=True)
        Path(litter).write_text("litter")
    return shutil.make_archive("set", kind, ".", "discs")


def written(name, text):
    Path(name).write_bytes(text.encode())
    return name


def listed(name, form, head=""):
    rows = zip(NAMES, LABELS, strict=True)
    return written(name, head + "".join(form.format(f"discs/{path}", label, path[:-8]) for path, label in rows))


def with_label_file(labels=LABELS):
    Path("flat").mkdir()
    for place, name in enumerate(NAMES):
        shutil.copy(Path("discs", name), f"flat/{place}.PNG")
    pairs = labels and [[f"{place}.PNG", label] for place, label in enumerate(labels)][::-1]
    written("flat/dataset.json", "\ufeff" + json.dumps({"labels": pairs}))
    return "flat"


def in_lmdb(keys=("{:05d}",)):
    with lmdb.open("set.lmdb") as database, database.begin(write=True) as writing:
        writing.put(b"length", b"6")
        for place, image in enumerate(PIXELS):
            for step, key in enumerate(keys, 1):
                writing.put(key.format(place).encode(), pictures.encoded(image[::step, ::step]))
    return "set.lmdb"


def saved(name, array, **others):
    np.savez(name, images=array, **others) if name.endswith(".npz") else np.save(name, array)
    return name


def one_array_each():
    for name, image in zip(NAMES, PIXELS, strict=True):
        Path("discs", name).unlink()
        np.save(Path("discs", name).with_suffix(".npy"), image.transpose(2, 0, 1))
    return "discs"


WITH_CLASSES = {
    "folders": lambda: "discs",
    **{kind: lambda kind=kind: packed(kind) for kind in ("zip", "tar", "gztar", "bztar", "xztar")},
    "dataset.json": with_label_file,
    "list": lambda: listed("list.txt", "{} {}\n"),
    "list with names": lambda: listed("list.txt", '"{0}"\t{2}\r\n\r\n', "\ufeff# made by hand\r\n"),
    "csv": lambda: listed("list.csv", "{},{}.0\n"),
    "csv with a title": lambda: listed("list.csv", "{2};{0}\n;\n", "My discs\nLabel;File name\n"),
    "csv with parts": lambda: listed("list.csv", "{},{},train\n", "sep=,\nimage,class_id,split\n"),
    "npz": lambda: saved("set.npz", PIXELS, labels=LABELS),
    "npy files": one_array_each,
}
WITHOUT = {
    "null labels": lambda: with_label_file(None),
    "bare list": lambda: listed("list.txt", "{}\n"),
    "lmdb": in_lmdb,
    "lmdb at two sides": lambda: in_lmdb(["16-{:05d}", "8-{:05d}"]),
    "npy": lambda: saved("set.npy", PIXELS.transpose(0, 3, 1, 2)),
}


@pytest.mark.parametrize("kind", WITH_CLASSES | WITHOUT)
def test_every_source_gives_the_same(kind):  # pitfall 25
    images = opened((WITH_CLASSES | WITHOUT)[kind]())
    assert np.array_equal(images.decoded.permute(0, 2, 3, 1), PIXELS)
    assert torch.equal(images.read(torch.arange(6)), images.decoded)
    assert images.labels.tolist() == (LABELS if kind in WITH_CLASSES else [0] * 6)
    assert len(images.classes) == 2 * (kind in WITH_CLASSES)


def test_modes_depths_and_rotations_all_load_as_they_look():  # pitfalls 22, 23, 24
    Path("mixed").mkdir()
    red = PIL.Image.new("RGB", (40, 24), (200, 0, 0))
    for number, mode in enumerate(("RGB", "RGBA", "P", "CMYK", "L", "LA")):
        (red.quantize() if mode == "P" else red.convert(mode)).save(f"mixed/{number}.tiff")
    PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("mixed/6.png")
    PIL.Image.fromarray(np.tile(np.linspace(0, 65535, 16).astype(np.uint16), (16, 1))).save("mixed/7.png")
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(PIXELS[0])).save("mixed/8.png", exif=exif)
    *plain, ramp, turned = opened("mixed").decoded
    assert [image[:, 8, 8].tolist() for image in plain] == [[200, 0, 0]] * 4 + [[60] * 3] * 2 + [[255] * 3]
    assert ramp[0, 0].tolist() == list(range(0, 256, 17))
    assert np.array_equal(turned.permute(1, 2, 0), PIXELS[0])
    assert opened("mixed", channels=1).decoded[:6, :, 8, 8].tolist() == [[60]] * 6


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 20))
def test_the_middle_square_of_any_size_is_kept(width, height, side):
    array, short = np.zeros((height, width), np.uint8), min(width, height)
    array[(height - short) // 2 :, (width - short) // 2 :][:short, :short] = 200
    square = data.squared(pictures.encoded(array), "", 1, side)
    assert square.shape == (1, side, side) and (square == 200).all()


def test_a_subset_is_fixed_and_nested_and_a_part_must_be_chosen():
    pictures.write(40, "split/Train")
    pictures.write(4, "split/test")
    with pytest.raises(OnwardError, match="has the parts Train and test. Choose one, as in data.folder=Train"):
        opened("split")
    few, more = (opened("split", folder="train", limit=limit) for limit in (10, 20))
    assert len(few) == 10 and set(few.chosen) < set(more.chosen) and set(few.labels.tolist()) == {0, 1}
    assert torch.equal(few.decoded, opened("split", folder="train").decoded[few.chosen])


@pytest.mark.parametrize(
    ("training", "other"),
    [
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("x/training_set", "x/test_set"),
        ("train/train", "dev/train"),
    ],
)
def test_parts_are_never_mixed_or_taken_for_classes(training, other):
    pictures.write(6, f"set/{training}")
    pictures.write(2, f"set/{other}")
    Path("set/preview.png").write_bytes(pictures.encoded(PIXELS[0]))
    part = training.removeprefix("x/").partition("/")[0]
    with pytest.raises(OnwardError, match=f"as in data.folder={part}"):
        opened("set", classes=0)
    assert opened("set", folder=part).labels.tolist() == LABELS


def test_a_list_has_parts_too_and_what_only_looks_like_one_is_a_class():
    written(
        "list.csv",
        "path,label,split\n" + "".join(f"discs/{n},0,{('Train', 'test')[i > 3]}\n" for i, n in enumerate(NAMES)),
    )
    with pytest.raises(OnwardError, match="as in data.folder=train"):
        opened("list.csv")
    assert len(opened("list.csv", folder="train")) == 4
    Path("discs/red").rename("discs/bullet train"), Path("discs/blue").rename("discs/test tube")
    written("discs/test tube/1.tga", "")
    assert (
        opened("discs").classes == ["bullet train", "test tube"]
        and "1, such as test tube/1.tga" in opened("discs").note()
    )


def test_a_set_is_decoded_once_until_a_file_changes(monkeypatch):
    first = opened("discs").decoded
    with monkeypatch.context() as patch:
        patch.setattr(data, "squared", None)
        assert torch.equal(opened("discs").decoded, first)
    Path("discs", NAMES[0]).write_bytes(pictures.encoded(255 - PIXELS[0]))
    assert torch.equal(opened("discs").decoded[0], 255 - first[0])


@pytest.mark.parametrize("source", [in_lmdb, lambda: packed("zip"), lambda: packed("tar")], ids=["lmdb", "zip", "tar"])
def test_a_set_too_large_to_keep_trains_the_same_from_workers(source, monkeypatch):
    line = f"train {pictures.IMM} data.path={source()} steps=2"
    jobs.cli(f"{line} --out kept")
    monkeypatch.setattr(data, "MOST_DECODED_BYTES", 0)
    jobs.cli(f"{line} workers=2 --out run")
    jobs.assert_identical("run", "kept")


def test_nothing_in_a_tar_leads_outside_it(monkeypatch):
    Path("secret.png").write_bytes(b"secret")
    with tarfile.open("set.tgz", "w:gz") as archive:
        for name in ("a.png", "../outside.png", "/absolute.png"):
            member = tarfile.TarInfo(name)
            member.size = 2
            archive.addfile(member, io.BytesIO(b"ok"))
        for name, kind, target in (("b.png", tarfile.LNKTYPE, "a.png"), ("c.png", tarfile.SYMTYPE, "secret.png")):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    tree = Tree(Path("set.tgz"))
    assert {name: tree.read(name) for name in tree.names} == {"a.png": b"ok", "b.png": b"ok"}
    assert not Path("../outside.png").exists()
    shutil.copy("set.tgz", "bomb.tgz")
    monkeypatch.setattr(archives, "MAX_EXPANSION", 2)
    monkeypatch.setattr(archives, "ALWAYS_UNPACKED", 0)
    with pytest.raises(OnwardError, match="over 2 times its size"):
        Tree(Path("bomb.tgz")).read("a.png")


def cut(path, kept):
    Path(path).write_bytes(Path(path).read_bytes()[:kept])
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "gone", "cannot read gone"),
        (lambda: Path("empty").mkdir() or "empty", "empty holds no image"),
        (lambda: cut("discs/red/003.png", 60) and "discs", "red/003.png is cut short"),
        (lambda: cut(packed("tar"), 4096), "set.tar is not a tar file, or is damaged"),
        (lambda: cut(packed("gztar"), 400), "set.tar.gz is not a tar file, or is damaged"),
        (lambda: cut(f"{in_lmdb()}/data.mdb", 8192), "data.mdb is cut short"),
        (lambda: written("set.mdb", "no database" * 1000), "Cannot read set.mdb"),
        (lambda: shutil.copy("discs/red/001.png", "discs") and "discs", "001.png lies beside the class folders"),
        (lambda: with_label_file(LABELS[:5]), "dataset.json, 5.PNG: the class is missing"),
        (lambda: with_label_file([*LABELS[:5], -1]), "dataset.json, 5.PNG: the class is '-1'"),
        (lambda: written("discs/dataset.json", "[" * 10**5) and "discs", "dataset.json should be JSON"),
        (lambda: written("list.txt", "discs/red/001.png 0\ndiscs/no.png 1"), "line 2: discs/no.png does not exist"),
        (lambda: written("list.txt", "discs/red/001.png 0\ndiscs/red/003.png"), "line 2: the class is missing"),
        (lambda: listed("list.csv", "{},{},train\n"), "line 1: more than a class follows"),
        (lambda: listed("list.txt", "{} {}.5\n"), "line 1: the class is '0.5'"),
        (lambda: listed("list.txt", "{0} {2}\n", "discs/red/001.png NaN\n"), "line 1: the class is 'NaN'"),
        (lambda: listed("list.csv", "{},{}\n", "path,colour\n"), "which of colour is the class"),
        (lambda: written("discs/red/metadata.csv", "") and "discs/red", "not read from discs/red/metadata.csv"),
        (lambda: with_label_file([*LABELS, 1]), "lists 6.PNG, but there is no such file"),
        (lambda: written("discs/dataset.json", '{"labels": [["red/1.png", 0]]}') and "discs/red", "data.folder=red"),
        (lambda: saved("set.npy", PIXELS / 255), "image 0 is a float64 array"),
        (lambda: saved("set.npy", np.array([{}])), "holds Python objects"),
        (lambda: saved("set.npz", PIXELS, labels=[1]), "and 1 labels"),
    ],
)
def test_bad_data_is_named(make, message):  # pitfall 10
    with pytest.raises(OnwardError, match=message):
        assert opened(make()).dataset
