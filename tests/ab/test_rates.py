"""The error rates of `rlsweep ab` under its own stopping rule.

cpu_pairs.csv has the 49 pairs that a virtual machine (2 threads of an AMD EPYC) made in the default
budget, from unchanged code:
rlsweep ab HEAD HEAD model=tiny dtype=fp32 seq_len=512 only=[eager,fused] --threshold 0
"""

import csv
import math
import random
from pathlib import Path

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


SHIFTS = read_shifts()


def is_called_slower(shifts, threshold=DEFAULT_THRESHOLD):
    rule = Rule(threshold, len(SHIFTS), noise_floor=0)
    for count in range(1, len(shifts) + 1):
        if (found := estimate_paired_change(0, shifts[:count], rule).direction) != UNDECIDED:
            return found == UP
    return False


def rate(slowdown):
    """Of runs that draw as many pairs as the budget held, with the slowdown in every row."""
    draw, alarms = random.Random(0), []
    for _ in range(TRIALS):
        pairs = draw.choices(range(len(SHIFTS["eager"])), k=len(SHIFTS["eager"]))
        rows = ([row[pair] + math.log1p(slowdown) for pair in pairs] for row in SHIFTS.values())
        alarms.append(list(map(is_called_slower, rows)))
    by_row = [sum(row) / TRIALS for row in zip(*alarms, strict=True)]
    return sum(map(any, alarms)) / TRIALS, min(by_row)


def test_unchanged_code_raises_at_most_1_alarm_in_100():
    assert rate(0)[0] <= 0.01


def test_9_of_10_slowdowns_of_10_percent_are_caught_in_each_row():
    assert rate(0.1)[1] >= 0.9


def test_looking_after_every_pair_would_fool_a_plain_interval(monkeypatch):
    def alarms():
        draw = random.Random(0)
        runs = ([draw.gauss(0, 0.1) for _ in range(30)] for _ in range(1000))
        return sum(is_called_slower(shifts, threshold=0) for shifts in runs) / 1000

    allowed, student = estimate.FALSE_ALARM_RATE / (2 * len(SHIFTS)), estimate._student
    assert alarms() <= allowed
    monkeypatch.setattr(estimate, "_student", lambda freedom, tail: student(freedom, allowed))
    assert alarms() > 3 * allowed
