"""The pictures that a run's evals have drawn."""

from pathlib import Path


def pictures_in(run: Path) -> list[tuple[str, int, Path]]:
    """The name, the step and the file of each, in that order."""
    named = ((*path.stem.rpartition("-"), path) for path in (run / "pictures").glob("*.png"))
    return sorted((name, int(step), path) for name, _, step, path in named if step.isdecimal())
