"""The sequence-packing workload in this process, on four simulated devices."""

from dataclasses import replace
from functools import cache

from hydra.utils import instantiate

from bench.core.backend import Device
from bench.core.check import explain_failures
from bench.run.plan import plan_points

DEVICE = Device("cpu", "simulated", 2**32, {})


def plan(*overrides):
    usual = ["workload=sequence_packing", "model=tiny", "hardware=cpu_mesh", "dtype=fp32"]
    return plan_points([*usual, *overrides], multirun=False)[0]


@cache
def solved(*overrides):
    point = plan(*overrides).point
    return point, point.workload.solve(point, DEVICE)


def build(*overrides, **settings):
    """`settings` must be such as leave the reference as it is."""
    point, solution = solved(*overrides)
    return solution.build(replace(point, workload=replace(point.workload, **settings)), DEVICE)


def set_up(problem, name, **options):
    (entry,) = plan(f"only={name}").entries
    implementation = instantiate(entry.config | options)
    implementation.setup(*problem.setup_arguments())
    return implementation


def verdict(problem, implementation):
    """None if it passes."""
    return explain_failures(problem.check(problem.prepare(implementation)()))
