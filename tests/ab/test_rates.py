"""The error rates of `rlsweep ab` under its own stopping rule.

cpu_pairs.csv has the 49 pairs that a virtual machine (2 threads of an AMD EPYC) made in the default
budget, from unchanged code:
rlsweep ab HEAD HEAD model=tiny dtype=fp32 seq_len=512 only=[eager,fused] --threshold 0

H100_RATIOS are those of the 8 pairs that an H100 made in 85 seconds, also from unchanged code:
rlsweep ab . . workload=grpo_loss model=qwen3_4b seq_len=8192 only=fused --threshold 0 --budget 85
"""

import csv
import math
import random
from pathlib import Path

import pytest

from bench.report.gate import estimate
from bench.report.gate.estimate import UNDECIDED, UP, Rule, estimate_paired_change, paired_shift
from bench.report.gate.verdicts import DEFAULT_THRESHOLD

TRIALS = 300


def read_shifts():
    with Path(__file__).with_name("cpu_pairs.csv").open() as file:
        records = list(csv.DictReader(file))
    shifts = {}
    for old, new in zip(records[::2], records[1::2], strict=True):
        samples = (list(map(float, side["samples_ms"].split())) for side in (old, new))
        shifts.setdefault(old["row"], []).append(paired_shift(*samples))
    return shifts


CPU_SHIFTS = list(read_shifts().values())
H100_RATIOS = [0.9978, 0.996, 0.9918, 0.9979, 0.9983, 0.9958, 1.0008, 1.0037]
H100_SHIFTS = [[math.log(ratio) for ratio in H100_RATIOS]]


def is_called_slower(shifts, threshold, rows=1):
    rule = Rule(threshold, rows, noise_floor=0)
    for count in range(1, len(shifts) + 1):
        if (found := estimate_paired_change(0, shifts[:count], rule).direction) != UNDECIDED:
            return found == UP
    return False


def rate(shifts, slowdown, threshold):
    """Of runs that draw as many pairs as the budget held, with the slowdown in every row."""
    draw, alarms = random.Random(0), []
    for _ in range(TRIALS):
        pairs = draw.choices(range(len(shifts[0])), k=len(shifts[0]))
        rows = ([row[pair] + math.log1p(slowdown) for pair in pairs] for row in shifts)
        alarms.append([is_called_slower(row, threshold, len(shifts)) for row in rows])
    by_row = [sum(row) / TRIALS for row in zip(*alarms, strict=True)]
    return sum(map(any, alarms)) / TRIALS, min(by_row)


@pytest.mark.parametrize(
    ("shifts", "slowdown", "threshold"),
    [(CPU_SHIFTS, 0.1, DEFAULT_THRESHOLD), (H100_SHIFTS, 0.02, 0.01)],
    ids=["cpu", "h100"],
)
def test_1_false_alarm_in_100_at_most_and_9_of_10_slowdowns_caught(shifts, slowdown, threshold):
    assert rate(shifts, 0, threshold)[0] <= 0.01
    assert rate(shifts, slowdown, threshold)[1] >= 0.9


def test_looking_after_every_pair_would_fool_a_plain_interval(monkeypatch):
    def alarms():
        draw = random.Random(0)
        runs = ([draw.gauss(0, 0.1) for _ in range(30)] for _ in range(1000))
        return sum(is_called_slower(shifts, threshold=0) for shifts in runs) / 1000

    allowed, student = estimate.FALSE_ALARM_RATE / 2, estimate._student
    assert alarms() <= allowed
    monkeypatch.setattr(estimate, "_student", lambda freedom, tail: student(freedom, allowed))
    assert alarms() > 3 * allowed
