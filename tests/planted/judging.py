"""The harness's checks of one implementation, in their order, but in this process and untimed."""

from copy import deepcopy
from dataclasses import replace
from functools import cache

from bench.core.backend import Device
from bench.core.check import explain_failures
from bench.run.plan import plan_points

DEVICE = Device("cpu", "simulated", 2**32, {})
TIMED_CALLS = 4  # after the two that are checked alone, these reach the fifth call


@cache
def _planned(*overrides):
    return plan_points(["model=tiny", "hardware=cpu", *overrides], multirun=False)[0].point


@cache
def _solved(seed, *overrides):
    point = replace(_planned(*overrides), seed=seed)
    return point, point.workload.solve(point, DEVICE) or point.workload


def make_problem(overrides, seed=0):
    point, builder = _solved(seed, *overrides)
    return builder.build(point, DEVICE)


def verdict(problem, prototype):
    """Returns why copies of `prototype` are wrong, or None. The problem is spent afterwards."""
    return next(filter(None, _complaints(problem, prototype)), None)


def _complaints(problem, prototype):
    implementation = deepcopy(prototype)
    if hasattr(implementation, "setup"):
        implementation.setup(*problem.setup_arguments())

    def call(prepare=problem.prepare):
        getattr(implementation, "reset", lambda: None)()
        return prepare(implementation)()

    def judge(outputs):
        found, changed = problem.check(outputs), problem.restore_inputs()
        return f"changed its inputs: {changed}" if changed else explain_failures(found)

    yield judge(call(getattr(problem, "prepare_probe", problem.prepare)))
    yield judge(call())
    if hasattr(problem, "check_miniature"):
        yield explain_failures(problem.check_miniature(lambda: deepcopy(prototype)))
    for variant in range(1, TIMED_CALLS + 1):
        problem.vary_inputs(variant)
        yield explain_failures(problem.spot_check(call()))
    problem.vary_inputs(0)
    assert problem.restore_inputs() == []
    problem.change_inputs()
    yield judge(call())
