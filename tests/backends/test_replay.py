import pytest
import torch

from bench.backends.torch import open_backend
from bench.backends.torch.replay import Overhead
from bench.core.point import HardwareConfig


@pytest.mark.parametrize(
    ("read_ms", "sample_ms"), [(0.058, 0.056), (0.0025, 0.001), (0.0004, 0.0004)]
)
def test_a_replays_fixed_cost_is_taken_off_but_no_kernels(read_ms, sample_ms):
    overhead = Overhead.measure(lambda kernels: 0.002 + 0.001 * kernels)
    assert overhead.taken_from(read_ms) == pytest.approx(sample_ms)


@pytest.mark.parametrize("disturbed", [1, 8, 32])
def test_a_disturbed_measure_takes_nothing_off(disturbed):
    overhead = Overhead.measure(lambda kernels: 0.002 + 0.001 * kernels + (kernels == disturbed))
    assert overhead.taken_from(0.058) == 0.058


@pytest.mark.gpu
def test_a_recorded_call_runs_again_in_each_sample():
    backend, count = open_backend(HardwareConfig("test", "gpu")), torch.zeros(1, device="cuda")
    replay = backend.record(lambda: count.add_(1))
    assert all(replay()[0].ms > 0 for _ in range(3))
    assert count.item() == 3
