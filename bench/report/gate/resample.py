"""How the gate does on real runs of unchanged code, dealt at random to an old and a new side."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.report.gate.estimate import UP, Reading, Rule, estimate_change

TRIALS = 2000
SLOWDOWN = 0.05
MOST_FALSE_ALARMS = 1
FEWEST_CAUGHT = 90

Runs = Sequence[Sequence[Reading]]


@dataclass(frozen=True)
class Rates:
    """In 100 comparisons."""

    replicates: int  # on each side
    false_alarms: float  # by any row
    caught: float  # of slowdowns planted in one row
    false_alarms_in_a_row: float  # where each side's runs follow one another, and so share drift

    @property
    def are_good(self) -> bool:
        return self.false_alarms <= MOST_FALSE_ALARMS and self.caught >= FEWEST_CAUGHT


def resample(runs: Runs, replicates: int, rule: Rule) -> Rates:
    """`runs` has each process's reading of each row, oldest first. None is on both sides."""
    draw, alarms, caught, alarms_in_a_row = random.Random(0), 0, 0, 0
    for _ in range(TRIALS):
        dealt = draw.sample(runs, 2 * replicates)
        old, new = dealt[:replicates], dealt[replicates:]
        alarms += _raises_alarm(old, new, rule, replicates > 1)
        row = draw.randrange(len(runs[0]))
        slowed = [[replace(run[row], log=run[row].log + math.log1p(SLOWDOWN))] for run in new]
        caught += _raises_alarm([[run[row]] for run in old], slowed, rule, replicates > 1)

        first, second = sorted(draw.choices(range(len(runs) - 2 * replicates + 1), k=2))
        stretches = [runs[start : start + replicates] for start in (first, second + replicates)]
        draw.shuffle(stretches)
        alarms_in_a_row += _raises_alarm(stretches[0], stretches[1], rule, False)
    return Rates(replicates, *(100 * count / TRIALS for count in (alarms, caught, alarms_in_a_row)))


def _raises_alarm(old: Runs, new: Runs, rule: Rule, took_turns: bool) -> bool:
    rows = zip(zip(*old, strict=True), zip(*new, strict=True), strict=True)
    return any(estimate_change(*row, rule, took_turns).direction == UP for row in rows)
