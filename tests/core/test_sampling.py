import random
from itertools import pairwise

import pytest

from bench.core.sampling import MeasureConfig, take_turns
from bench.core.statistics import median_interval


def play(times, **settings):
    measure = MeasureConfig("test", 1, 0.01, 6, 100, **settings)
    samples, turns = {name: [] for name in times}, []
    for name in take_turns(samples, measure):
        samples[name].append(times[name]())
        turns.append(name)
    return {name: len(taken) for name, taken in samples.items()}, turns


def test_steady_times_stop_at_the_minimum():
    assert play({"a": lambda: 1.0, "b": lambda: 2.0})[0] == {"a": 6, "b": 6}


def test_a_noisy_peer_keeps_all_with_budget_in_the_rounds():
    noise = random.Random(0)
    times = {"noisy": lambda: noise.uniform(1, 9), "steady": lambda: 1.0, "slow": lambda: 400.0}
    assert play(times)[0] == {"noisy": 100, "steady": 100, "slow": 3}


def test_fixed_counts_ignore_the_budget_and_orders_vary():
    counts, turns = play(dict.fromkeys("abc", lambda: 5000.0), samples=20)
    assert counts == dict.fromkeys("abc", 20)
    assert all(set(turns[start : start + 3]) == set("abc") for start in range(0, 60, 3))
    assert {before for before, after in pairwise(turns) if after == "a"} >= {"b", "c"}


@pytest.mark.parametrize(
    ("count", "ranks"), [(3, (1, 3)), (6, (1, 6)), (20, (6, 15)), (100, (40, 61))]
)
def test_interval_has_the_tabulated_ranks(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


def test_interval_covers_the_median_of_skewed_times():
    draw = random.Random(0)
    intervals = [
        median_interval([draw.lognormvariate(0, 1) for _ in range(25)]) for _ in range(2000)
    ]
    assert 0.94 < sum(low <= 1 <= high for low, high in intervals) / 2000 < 0.98
