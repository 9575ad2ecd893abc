import math
from types import SimpleNamespace

import pynvml
import pytest

from bench.backends import energy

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
