def command() -> None:
    """Show the presets."""
    from onward.config import presets

    known = presets()
    for name, path in known.items():
        description = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{max(map(len, known))}}  {description}")
