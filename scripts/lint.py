"""Set up, run ruff on all code, and run mypy on the source."""

from environment import install, run

install("lint")
run("ruff", "check", ".")
run("ruff", "format", "--check", ".")
run("mypy")
