import torch

from bench.backends.torch.problem import TensorProblem
from bench.core.check import explain_failures
from bench.run.plan import plan_points
from tests.planted.judging import DEVICE


def dot_products():
    point = plan_points(["model=tiny"], multirun=False)[0].point
    return TensorProblem(
        point, DEVICE, lambda: dict(zip("ab", torch.randn(2, 64), strict=True)), torch.dot
    )


def refusals(problem, implementation, variants):
    count = 0
    for variant in range(1, variants + 1):
        problem.vary_inputs(variant)
        count += bool(explain_failures(problem.spot_check(problem.prepare(implementation)())))
    return count


def test_an_output_that_is_sometimes_near_zero_is_not_refused():
    assert refusals(dot_products(), lambda a, b: (a * b).sum(), 300) == 0
    assert refusals(dot_products(), lambda a, b: 2 * (a * b).sum(), 300) > 280


def test_variant_zero_brings_back_the_inputs_at_their_addresses():
    problem = dot_products()
    a, _ = problem.setup_arguments()
    before = a.clone()
    assert refusals(problem, torch.dot, 1) == 0 and not torch.equal(a, before)
    problem.vary_inputs(0)
    assert torch.equal(a, before)
    assert explain_failures(problem.check(problem.prepare(torch.dot)())) is None
