"""Set up and run the tests. Arguments go to pytest."""

import sys

from environment import install, run

install("test")
run("pytest", "-q", "-rs", "--numprocesses=2", "--dist=worksteal", *sys.argv[1:])
