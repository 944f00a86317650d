from onward.cli.arguments import At, Overrides, Run


def command(run: Run, overrides: Overrides = None, at: At = "last") -> None:
    """Score a checkpoint. The last line is one JSON object."""
    from onward.run.journal import Journal
    from onward.run.metrics import as_json
    from onward.run.weights import locate
    from onward.trained import Trained

    with Journal() as journal:
        trained = Trained(locate(run, at, journal), overrides or ())
        scores = trained.scores(journal)
    print(as_json({"step": trained.step, **scores}))
