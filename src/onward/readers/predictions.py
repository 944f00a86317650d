"""Going through the images that `onward predict` was given."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from onward.errors import OnwardError
from onward.readers import images
from onward.readers.archives import is_archive
from onward.readers.outputs import distinct_names
from onward.readers.tree import Tree


class BadInput(OnwardError):
    """Something is wrong with one input, which need not hold up the others."""


def image_files(inputs: Sequence[Path], choose: Callable[[list[str]], list[str]]) -> list[tuple[Tree, str, str]]:
    """Where each image lies, and a name for its results that no other has. `choose` picks among those of a folder."""
    files = []
    for path in inputs:
        tree = Tree(path if path.is_dir() or is_archive(path) else path.parent)
        names = choose(list(filter(images.is_image, tree.names))) if tree.path == path else [path.name]
        if not names:
            raise OnwardError(f"{path} holds no image. Their names end in one of {' '.join(images.SUFFIXES)}.")
        files += [(tree, name) for name in names]
    stems = [name.removesuffix(Path(name).suffix) for _, name in files]
    uses = Counter(stems)
    results = distinct_names(stem if uses[stem] == 1 else name for stem, (_, name) in zip(stems, files, strict=True))
    return [(*file, result) for file, result in zip(files, results, strict=True)]


def for_each_image(
    files: Sequence[tuple[Tree, str, str]], write: Callable[[Image.Image, Tree, str, str], None]
) -> Iterator[int]:
    """Call `write` with each RGB image and its entry in `image_files`. Unreadable files are reported at the end."""
    problems = []
    for tree, name, result in files:
        try:
            with blamed_on_the_input():
                image = images.with_channels(images.decode(tree.read(name), tree.place(name)))
            write(image, tree, name, result)
        except BadInput as error:
            problems.append(str(error))
        else:
            yield 1
    if problems:
        count = f"{len(problems):,} of {len(files):,} files could not be read."
        count += " The others' predictions are written." * (len(problems) < len(files))
        raise OnwardError("\n".join([*problems[:10], count]))


@contextlib.contextmanager
def blamed_on_the_input() -> Iterator[None]:
    try:
        yield
    except OnwardError as error:
        raise BadInput(str(error)) from None
