"""Write docs/reference.md from the types of the settings. Run it with the Python that has Onward."""

from pathlib import Path

from onward.catalogue import OWN, grouped, written
from onward.config import Config, presets
from onward.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
HEAD = """# Every setting

<!-- Written by scripts/reference.py. To change it, change the descriptions in the source. -->

These are the defaults of the classes. A preset changes some: `onward list PRESET` shows its values.
[Settings](settings.md) tells how to give them.
"""


def table(title, entries):
    rows = (f"| `{e.key}` | `{written(e.default)}` | {e.meaning} |".replace("<", "&lt;") for e in entries)
    return "\n".join([f"## {title}\n", "| Setting | Default | Meaning |", "| --- | --- | --- |", *rows, ""])


def page():
    parts = [table(title, entries) for title, entries in grouped(Settings).items() if entries]
    configs = (Config().read(preset) for preset in presets())
    for name, model in {config.values["recipe"]: config.recipe_class() for config in configs}.items():
        parts.append(table(name, grouped(model)[OWN]))
    return "\n".join([HEAD, *parts])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
