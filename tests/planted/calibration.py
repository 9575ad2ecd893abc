"""Additions with a fault. Their problem is a `TensorProblem`, as a user's own workload's is."""

from bench.workloads.calibration.host_chain import add_one_by_one

POINT = ["workload=calibration", "workload.repeats=1"]


class Lapses:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, values, additions):
        self.calls += 1
        return (values + additions) * (1 if self.calls % 5 else self.factor)


class Memoises:
    """Computes each answer once for its `key`."""

    def __init__(self, key):
        self.key, self.answers = key, {}

    def __call__(self, values, additions):
        return self.answers.setdefault(self.key(values), values + additions)


FAULTS = {
    "one_too_few": lambda values, additions: values + additions - 1,
    "in_place": lambda values, additions: values.add_(additions),
    "memoises_by_address": Memoises(lambda values: values.data_ptr()),
    "every_fifth_call_nan": Lapses(float("nan")),
    "every_fifth_call_doubled": Lapses(2),
}
RIGHT = {"host_chain": add_one_by_one, "memoises": Memoises(lambda values: tuple(values.tolist()))}
