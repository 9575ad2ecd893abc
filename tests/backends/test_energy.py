import math
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from bench.backends import energy, nvidia

WATTS = {"GPU-a": 700, "GPU-b": 100}


class Bench:
    """Counters that move every 0.1 s, on a clock that each wait of the watcher advances."""

    def __init__(self, monkeypatch):
        self.now_s = 12.345
        monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: self.now_s))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", WATTS.get)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", self.millijoules)

    def millijoules(self, watts):
        if watts is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return watts * 100 * math.floor(10 * self.now_s)

    def joules(self, seconds, *uuids):
        meter, end_s = energy.energy_meter(*uuids), self.now_s + seconds

        def wait(interval_s):
            self.now_s = min(end_s, self.now_s + interval_s)
            return self.now_s == end_s

        meter._is_over.wait = wait
        with meter:
            meter._watcher.join()
        return meter.joules


@pytest.mark.parametrize("seconds", [0.45, 0.549, 1.0])
def test_the_counters_steps_do_not_show(monkeypatch, seconds):
    assert Bench(monkeypatch).joules(seconds, *WATTS) == pytest.approx(800 * seconds, rel=0.015)


def test_too_short_a_span_or_no_counter_gives_nothing(monkeypatch):
    assert Bench(monkeypatch).joules(0.1, "GPU-a") is None
    assert energy.energy_meter("GPU-a", "MIG-c") is None


def test_without_nvml_the_gpu_is_only_unmonitored(monkeypatch):
    def missing(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", missing)
    (monitor := nvidia.NvmlMonitor("GPU-a")).poll()
    assert (nvidia.driver_version(), monitor.flags()) == ("unknown", {"unmonitored"})
    assert energy.energy_meter("GPU-a") is None


@pytest.mark.parametrize(("reasons", "flags"), [(0x1, set()), (0x4, {"throttled"})])
def test_a_power_cap_is_throttling_and_idling_is_not(reasons, flags, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle: reasons)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: [])
    (monitor := nvidia.NvmlMonitor("GPU-a")).poll()
    assert monitor.flags() == flags


@pytest.mark.gpu
def test_the_driver_and_nvml_answer_as_pytorch_does():
    pynvml.nvmlInit()
    assert nvidia.start_cuda()
    properties = torch.cuda.get_device_properties(0)
    assert nvidia.memory_sizes()[0] == properties.total_memory
    assert nvidia.uuid_of(0) == f"GPU-{properties.uuid}"
    (monitor := nvidia.NvmlMonitor(nvidia.uuid_of(0))).poll()
    assert "unmonitored" not in monitor.flags()


def test_a_mig_slice_is_not_taken_for_its_board(monkeypatch):
    def giving(byte):
        return lambda uuid, device: setattr(uuid, "raw", bytes([byte] * 16))

    driver = SimpleNamespace(cuDeviceGetUuid=giving(0xBB), cuDeviceGetUuid_v2=giving(0x55))
    driver.cuDeviceGet = lambda device, ordinal: 0
    monkeypatch.setattr(nvidia, "cuda_driver", lambda: driver)
    assert nvidia.uuid_of(0).startswith("GPU-55555555-")


@pytest.mark.gpu
def test_watching_the_counter_does_not_disturb_it():
    """Some drivers are reported to lose energy at each reading."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    pynvml.nvmlInit()
    uuid = nvidia.uuid_of(torch.cuda.current_device())
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def work():
        end_s = time.perf_counter() + 4
        while time.perf_counter() < end_s:
            (matrix @ matrix)[0, 0].item()

    work()
    before_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    work()
    unwatched_j = (pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - before_mj) / 1e3
    with energy.energy_meter(uuid) as meter:
        work()
    assert meter.joules == pytest.approx(unwatched_j, rel=0.1)
