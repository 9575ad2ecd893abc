import pytest
import torch

from bench.backends.torch import open_backend
from bench.backends.torch.compare import Snapshot, relative_errors
from bench.core.phases import note_peak_memory
from bench.core.point import HardwareConfig

MIB = 2**20


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    monkeypatch.setattr("bench.backends.torch.cpu.limit_to_free_memory", lambda sharers: None)
    return open_backend(HardwareConfig("test", request.param))


def test_meter_sees_the_peak_above_what_was_there(backend):
    def block(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device=backend.torch_device)

    held = [block(64)]
    with backend.meter_memory() as meter:
        block(128)
        held.append(block(2))
        meter.forget_peak()
        block(16)
    assert meter.peak_bytes == 18 * MIB
    assert backend.size_of({"held": held, "other": None}) == 66 * MIB


def test_each_phase_has_a_peak_of_its_own(backend):
    with backend.meter_memory() as meter:
        for name, mib in [(None, 32), ("large", 16), ("small", 2)]:
            torch.empty(mib * MIB, dtype=torch.uint8, device=backend.torch_device)
            note_peak_memory(name)
    assert (meter.peak_bytes, meter.held_bytes) == (32 * MIB, {"large": 16 * MIB, "small": 2 * MIB})


@pytest.mark.parametrize(
    ("features", "fast"), [({"avx2": True}, False), ({"amx_bf16": True}, True)]
)
def test_cpu_knows_whether_it_has_bf16(monkeypatch, features, fast):
    monkeypatch.setattr("bench.backends.torch.cpu.limit_to_free_memory", lambda sharers: None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    backend = open_backend(HardwareConfig("cpu", "cpu"))
    assert (backend.has_fast_gemm("bf16"), backend.has_fast_gemm("fp32")) == (fast, True)


def test_one_bad_row_among_many_shows(monkeypatch):
    monkeypatch.setattr("bench.backends.torch.compare.BLOCK_ELEMENTS", 1000)
    reference = torch.ones(10_000, 4)
    actual = reference.clone()
    actual[-1] = 0
    assert relative_errors(actual, reference) == pytest.approx((0.01, 1.0))


def test_a_reference_of_zeros_is_an_error():
    with pytest.raises(ValueError, match="all zeros"):
        relative_errors(torch.zeros(2, 2), torch.zeros(2, 2))


def test_snapshot_names_and_undoes_changes():
    tensors = {"kept": torch.ones(3), "changed": torch.ones(2, 3)}
    snapshot = Snapshot(tensors)
    tensors["changed"][1, 2] = torch.nan
    assert (snapshot.restore(), snapshot.restore()) == (["changed"], [])
