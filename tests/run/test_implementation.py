import sys
from functools import partial

import pytest

from bench.run.plan import plan_points
from bench.run.worker.implementation import Implementation

HERE = "tests.run.test_implementation"


def caller_of(inner=None):
    return inner() if inner else sys._getframe(1).f_code.co_name


def make_caller_of():
    made = partial(caller_of)
    made.reset = list
    return made


@pytest.mark.parametrize(
    ("entry", "caller"),
    [
        (f"_target_:{HERE}.caller_of,_partial_:true", "timed"),
        (f"_target_:{HERE}.make_caller_of", "timed"),
        (
            f"_target_:{HERE}.caller_of,_partial_:true,"
            f"inner:{{_target_:{HERE}.caller_of,_partial_:true}}",
            "caller_of",
        ),
    ],
    ids=["partial", "factory", "nested"],
)
def test_nothing_stands_between_the_timer_and_the_function(entry, caller):
    overrides = ["model=tiny", f"+workload.implementations.mine={{{entry}}}", "only=mine"]
    implementation = Implementation(plan_points(overrides, multirun=False)[0].entries[0])

    def timed():
        return implementation.function()

    assert (timed(), implementation.has("reset")) == (caller, "make_" in entry)
