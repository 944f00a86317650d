"""Set up and run the tests. Arguments go to pytest."""

import os
import sys

from environment import install, run

install("test")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin on the other workers' cores
# One more worker than CI has cores, as many tests wait for other processes.
run("pytest", "-q", "-rs", "--numprocesses=3", "--dist=worksteal", *sys.argv[1:])
