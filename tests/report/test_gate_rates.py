"""The gate's error rates, on real measurements.

cpu_runs.csv has 100 processes of a virtual machine with busy neighbours (2 threads of an AMD EPYC):
bench.calibrate model=tiny dtype=fp32 seq_len=512 only=[eager,fused] measure.samples=40 --runs 100
"""

import csv
import math
from pathlib import Path

import pytest

from bench.report.gate import estimate
from bench.report.gate.estimate import Reading, Rule
from bench.report.gate.resample import resample
from bench.report.gate.verdicts import DEFAULT_THRESHOLD, NOISE_FLOORS

with Path(__file__).with_name("cpu_runs.csv").open() as file:
    RECORDS = [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]
RUNS = [
    [
        Reading(math.log(record[f"{name}_ms"]), record[f"{name}_error"], record["pulse_ms"])
        for name in ("fused", "twin_a", "twin_b")
    ]
    for record in RECORDS
]
RULE = Rule(DEFAULT_THRESHOLD, 3, NOISE_FLOORS["cpu"])


@pytest.mark.parametrize("replicates", [1, 2, 3, 5, 10])
def test_unchanged_code_raises_at_most_1_alarm_in_100(replicates):
    rates = resample(RUNS, replicates, RULE)
    assert max(rates.false_alarms, rates.false_alarms_in_a_row) <= 1


def test_90_in_100_slowdowns_of_5_percent_are_caught_where_the_machine_holds_still():
    """One twin over the other has the noise of real samples, without the neighbours' drift."""
    steadied = [[Reading(b.log - a.log, b.error)] for _, a, b in RUNS]
    rates = resample(steadied, 20, Rule(DEFAULT_THRESHOLD, 1, NOISE_FLOORS["cpu"]))
    assert (rates.false_alarms <= 1, rates.caught >= 90) == (True, True)


def test_these_runs_do_fool_a_gate_that_ignores_the_noise_or_the_drift(monkeypatch):
    assert resample(RUNS, 1, Rule(DEFAULT_THRESHOLD, 3, noise_floor=0)).false_alarms > 10
    monkeypatch.setattr(estimate, "_drift", lambda old, new: 0)
    assert resample(RUNS, 10, RULE).false_alarms_in_a_row > 5
