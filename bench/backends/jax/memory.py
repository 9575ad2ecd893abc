"""Memory in use, and its peak, on the fullest of this process's devices."""

import ctypes
import gc
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

# A TPU counts only arrays as in use, and reserves a program's temporaries beside them.
PEAKS = {"gpu": ["peak_bytes_in_use"], "tpu": ["peak_bytes_in_use", "peak_bytes_reserved"]}


def bytes_per_device(arrays: Any) -> int:
    """Of any tree of arrays, or of their shapes with shardings."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(arrays)
        if hasattr(leaf, "sharding")
    )


def wait_for_devices() -> None:
    """For all that is queued, whether or not a call returns it."""
    jax.block_until_ready(_live_arrays())


def _live_arrays() -> list[jax.Array]:
    return [array for array in jax.live_arrays() if not array.is_deleted()]


class AllocatorMeter:
    """An accelerator's peak is its process's, so it is an upper bound unless it rises."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices = devices
        self._before_bytes, self._earlier_peaks = self.in_use(), self._peaks()
        self.peak_bytes, self.is_upper_bound = 0, False
        self.held_bytes: dict[str, int] = {}

    def in_use(self) -> int:
        wait_for_devices()
        return max(int(device.memory_stats()["bytes_in_use"]) for device in self._devices)

    def note(self, name: str) -> None:
        self.held_bytes[name] = max(0, self.in_use() - self._before_bytes)

    def forget_peak(self) -> None:
        """JAX has no way to."""

    def finish(self) -> None:
        peaks, earlier = max(
            zip(self._peaks(), self._earlier_peaks, strict=True), key=lambda pair: sum(pair[0])
        )
        self.peak_bytes = sum(peaks) - self._before_bytes
        self.is_upper_bound = any(0 < now == then for now, then in zip(peaks, earlier, strict=True))

    def _peaks(self) -> list[list[int]]:
        """Returns each device's peaks, which add up."""
        return [
            [int(device.memory_stats().get(name, 0)) for name in PEAKS[device.platform]]
            for device in self._devices
        ]


class ResidentMeter:
    """The CPU's devices keep no count, so each gets a share of the growth in resident memory."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._shares = len(devices)
        self._before_bytes, self.peak_bytes = self.in_use(), 0
        self.held_bytes: dict[str, int] = {}
        self.forget_peak()

    def in_use(self) -> int:
        wait_for_devices()
        buffers = {
            shard.data.unsafe_buffer_pointer(): shard.data.nbytes
            for array in _live_arrays()
            for shard in array.addressable_shards
        }
        return sum(buffers.values()) // self._shares

    def note(self, name: str) -> None:
        self.held_bytes[name] = max(0, self.in_use() - self._before_bytes)

    def forget_peak(self) -> None:
        """From here on, what the compiler has taken is left out."""
        gc.collect()
        self._kept_bytes = self.in_use() - self._before_bytes
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self._resident_bytes = psutil.Process().memory_info().rss

    def finish(self) -> None:
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        growth = 1024 * int(peak_kib) - self._resident_bytes
        self.peak_bytes = max(0, self._kept_bytes + growth // self._shares)
