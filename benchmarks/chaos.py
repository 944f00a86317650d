"""Faults at random instants, on several kinds of job: python benchmarks/chaos.py

Each job is run once unbroken, and then again and again with faults until it finishes. After kills, signals, damaged
checkpoints, a full disk and changed workers, it must end bit-identical. After changes in the number of processes or
the micro-batch, and after running out of memory, it must have seen the same samples and agree to rounding.

The jobs and the fault injector are those of the tests, which run a short version of this.
"""

import argparse
import collections
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import mayhem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=24, help="at least this many for each job")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    totals, began = collections.Counter(), time.monotonic()
    print("| Job | Faults | Runs | Largest difference in a weight |\n| --- | --- | --- | --- |")
    for name, scenario in mayhem.SCENARIOS.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            outcome = mayhem.survive(scenario, options.faults, options.seed)
            os.chdir("/")
        totals += outcome.faults
        print(f"| {name} | {outcome.faults.total()} | {outcome.runs} | {outcome.difference:.2g} |", flush=True)
    print(f"\n{totals.total()} faults in {time.monotonic() - began:.0f} s: {dict(totals.most_common())}")


if __name__ == "__main__":
    main()
