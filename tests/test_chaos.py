"""A short, seeded version of benchmarks/chaos.py."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the file size of other processes")


@pytest.mark.parametrize("name", ["classifier", "two streams, 2 processes", "changing layout"])
def test_faults_at_random_instants_change_nothing(name):
    import mayhem

    scenario = mayhem.SCENARIOS[name]
    outcome = mayhem.survive(scenario, faults=7, seed=0, steps=120)
    assert outcome.faults.total() >= 7
    assert outcome.difference <= (0 if scenario.faults is mayhem.EXACT else 1e-5)
