from onward.cli.arguments import ConfigName, Overrides, Weights
from onward.errors import BadFiles, OnwardError


def command(config: ConfigName, overrides: Overrides = None, weights: Weights = None) -> None:
    """Read all the data, take trial steps, and tell the run's size and duration. No run is made."""
    from onward.config import Config

    recipe, _ = Config().read(config).override(overrides or ()).recipe()

    from onward.engine.checking import check
    from onward.run.journal import Journal

    try:
        with Journal() as journal:
            for line in check(recipe, weights, journal):
                print(line, flush=True)
    except BadFiles as error:
        print(*error.problems, sep="\n", flush=True)
        raise OnwardError(error.conclusion) from None
