"""Every planted fault is caught, and no right implementation is refused.

To add a workload, list its module in TABLES. It has `POINT`, the overrides of a tiny point, and
`FAULTS` and `RIGHT`, which map names to implementations that have not been set up.
"""

import pytest

from tests.planted import calibration, grpo_loss, sequence_packing, tp_qknorm
from tests.planted.judging import make_problem, verdict

TABLES = {
    table.__name__.rpartition(".")[2]: table
    for table in (grpo_loss, tp_qknorm, sequence_packing, calibration)
}
FAULTS = [(workload, name) for workload, table in TABLES.items() for name in table.FAULTS]
SEEDS = 20


def test_there_are_at_least_fifty_faults():
    assert len(FAULTS) >= 50


@pytest.mark.parametrize(("workload", "name"), FAULTS)
def test_the_fault_is_caught(workload, name):
    table = TABLES[workload]
    assert verdict(make_problem(table.POINT), table.FAULTS[name])


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("workload", TABLES)
def test_no_right_implementation_is_refused(workload, seed):
    table = TABLES[workload]
    found = {n: verdict(make_problem(table.POINT, seed), right) for n, right in table.RIGHT.items()}
    assert found == dict.fromkeys(table.RIGHT)
