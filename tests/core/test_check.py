import math

import pytest

from bench.core.check import Deviation, error_bound, explain_failures


@pytest.mark.parametrize(
    ("plain", "bound"), [(0.01, 0.03), (0.0, 0.001), (0.4, 0.5), (math.nan, 0.5), (math.inf, 0.5)]
)
def test_bound_is_three_times_plain_between_floor_and_ceiling(plain, bound):
    assert error_bound(plain, floor=0.001) == pytest.approx(bound)


@pytest.mark.parametrize("error", [0.2, math.nan, math.inf])
def test_only_the_failures_are_named(error):
    reason = explain_failures({"good": Deviation(0.1, 0.1), "bad": Deviation(error, 0.1)})
    assert reason == f"bad errs by {error} (bound 0.1)"
