"""Set up, train imm/digits, and print where the picture of samples is. Arguments go to `onward train`."""

import sys

from environment import install, run

install("digits")
run("onward", "train", "imm/digits", *sys.argv[1:])
