from pathlib import Path
from typing import Annotated

import typer

from onward.cli.arguments import At, Run
from onward.errors import OnwardError

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".onnx", ".pkl", ".h5", ".safetensor")


def command(
    run: Run,
    target: Annotated[Path, typer.Argument(metavar="FILE.safetensors|FOLDER", help="What to write.")],
    at: At = "last",
    state: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which model. [default: the main one, averaged if it has an EMA]")
    ] = None,
) -> None:
    """Write one model's plain weights, or a folder that another library loads."""
    if target.suffix.lower() in _OTHER_FORMATS:
        raise OnwardError(f"Weights are exported as safetensors. Call the file {target.stem}.safetensors.")

    from onward.run.files import new_folder, writable
    from onward.run.journal import Journal
    from onward.run.weights import export, locate

    checkpoint = locate(run, at, Journal())
    name = state or checkpoint.meta["preferred"]
    if target.suffix.lower() == ".safetensors":
        export(checkpoint, name, target)
    elif state or "recipe" not in checkpoint.meta["config"]:
        raise OnwardError(f"Only a recipe's main model is exported as a folder. Call the file {target}.safetensors.")
    elif target.exists() and (target.is_file() or any(target.iterdir())):
        raise OnwardError(f"{target} already exists. Export to a new or empty folder.")
    else:
        from onward.trained import Trained

        trained = Trained(checkpoint, ["device=cpu"])
        with trained.state() as models, writable(target), new_folder(target.absolute()) as folder:
            trained.recipe.export_folder(models, folder)
    print(f"Wrote {name!r} of step {checkpoint.meta['step']} to {target}")
