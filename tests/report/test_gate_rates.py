"""The gate's error rates, on real measurements.

cpu_runs.csv has 100 processes of a virtual machine with busy neighbours (2 threads of an AMD EPYC):
bench.calibrate model=tiny dtype=fp32 seq_len=512 only=[eager,fused] measure.samples=40 --runs 100

gpu_runs.csv has 32 processes of an H200 at its power cap:
bench.calibrate --part noise only=[fused,eager] measure.samples=30
"""

import csv
import math
from pathlib import Path

import pytest

from bench.report.gate import estimate
from bench.report.gate.estimate import Reading, Rule
from bench.report.gate.resample import resample
from bench.report.gate.verdicts import DEFAULT_THRESHOLD, DISTURBED_NOISE_FLOOR, NOISE_FLOORS


def read_runs(file_name, rows):
    with Path(__file__).with_name(file_name).open() as file:
        records = [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]
    return [
        [
            Reading(math.log(run[f"{row}_ms"]), run[f"{row}_error"], run.get("pulse_ms"))
            for row in rows
        ]
        for run in records
    ]


CPU_RUNS = read_runs("cpu_runs.csv", ("fused", "twin_a", "twin_b"))
GPU_RUNS = read_runs("gpu_runs.csv", ("eager", "twin_a", "twin_b"))
CPU_RULE = Rule(DEFAULT_THRESHOLD, 3, NOISE_FLOORS["cpu"])
GPU_RULE = Rule(DEFAULT_THRESHOLD, 3, NOISE_FLOORS["gpu"])
THROTTLED_RULE = Rule(DEFAULT_THRESHOLD, 3, DISTURBED_NOISE_FLOOR)


@pytest.mark.parametrize("replicates", [1, 2, 3, 5, 10])
@pytest.mark.parametrize(
    ("runs", "rule"), [(CPU_RUNS, CPU_RULE), (GPU_RUNS, GPU_RULE)], ids=["cpu", "gpu"]
)
def test_unchanged_code_raises_at_most_1_alarm_in_100(runs, rule, replicates):
    rates = resample(runs, replicates, rule)
    assert max(rates.false_alarms, rates.false_alarms_in_a_row) <= 1


@pytest.mark.parametrize("replicates", [4, 5])
def test_90_in_100_slowdowns_of_5_percent_are_caught_on_a_gpu(replicates):
    rates = resample(GPU_RUNS, replicates, THROTTLED_RULE)
    assert (rates.false_alarms <= 1, rates.caught >= 90) == (True, True)


def test_the_cpu_runs_do_fool_a_gate_that_ignores_the_noise_or_the_drift(monkeypatch):
    assert resample(CPU_RUNS, 1, Rule(DEFAULT_THRESHOLD, 3, noise_floor=0)).false_alarms > 10
    monkeypatch.setattr(estimate, "_drift", lambda old, new: 0)
    assert resample(CPU_RUNS, 10, CPU_RULE).false_alarms_in_a_row > 5
