"""Doubles a number. It imports no framework, so that a launch of it is quick."""

from dataclasses import dataclass

from bench.core.check import Deviation
from bench.core.workload import Work, Workload


@dataclass
class Toy(Workload):
    def work(self, point):
        return Work(1, 1, 1, {})

    def build(self, point, device):
        return Problem(point)


@dataclass
class ReplayedToy(Toy):
    """A call stands for four of the work."""

    replayed = True

    def work(self, point):
        return Work(1, 1, 1, {}, repeats=4)


@dataclass
class JaxToy(Toy):
    sharded = True

    def solve(self, point, device):
        import toy_jax

        toy_jax.note("solved")
        return toy_jax.Solution()


class Problem:
    input_bytes = 0

    def __init__(self, point):
        self.point, self.value = point, 1 + point.seed

    def setup_arguments(self):
        return ()

    def prepare(self, implementation):
        return lambda: implementation(self.value, self.point)

    def check(self, outputs):
        return {"double": Deviation(abs(outputs - 2 * self.value), 0)}

    def restore_inputs(self):
        return []

    def change_inputs(self):
        self.value += 1
