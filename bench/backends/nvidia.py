"""What NVIDIA's driver says of its GPUs, whatever the framework."""

import ctypes
import time
from collections.abc import Iterable
from uuid import UUID

import pynvml

THROTTLE_REASONS = (
    pynvml.nvmlClocksEventReasonSwPowerCap
    | pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)
POLL_INTERVAL_S = 0.1


def cuda_driver() -> ctypes.CDLL | None:
    """Loading it does not start it."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def start_cuda() -> bool:
    """Returns whether there is a GPU to use."""
    driver = cuda_driver()
    return driver is not None and driver.cuInit(0) == 0


def has_started_cuda() -> bool:
    """Asked of the driver, since Triton and others start it without a framework's knowledge."""
    driver = cuda_driver()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def uuid_of(ordinal: int) -> str:
    """NVML's indices ignore CUDA_VISIBLE_DEVICES. Needs `start_cuda`."""
    driver, device, uuid = cuda_driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    assert driver
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetUuid_v2(uuid, device)  # the first version names a MIG slice's whole board
    return f"GPU-{UUID(bytes=uuid.raw)}"


def memory_sizes() -> list[int]:
    """Returns the bytes of each GPU that this process can see. Needs `start_cuda`."""
    driver, count, device, size = cuda_driver(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    assert driver
    driver.cuDeviceGetCount(ctypes.byref(count))
    sizes = []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        sizes.append(size.value)
    return sizes


def driver_version() -> str:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:  # a container can have CUDA without it; rows are then `unmonitored`
        return "unknown"


class NvmlMonitor:
    """Flags a power or heat limit on the clocks, and other processes on the devices."""

    def __init__(self, *uuids: str, own_processes: int = 1, flags: Iterable[str] = ()) -> None:
        self._uuids, self._own_processes, self._flags = uuids, own_processes, set(flags)
        self._next_poll_s = 0.0

    def poll(self) -> None:
        if time.monotonic() < self._next_poll_s:
            return
        try:
            for handle in map(pynvml.nvmlDeviceGetHandleByUUID, self._uuids):
                if pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle) & THROTTLE_REASONS:
                    self._flags.add("throttled")
                # Counted, because in a container NVML's process ids are not ours.
                if len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) > self._own_processes:
                    self._flags.add("other_processes")
        except pynvml.NVMLError:  # MIG slices and some virtual GPUs do not answer
            self._flags.add("unmonitored")
        self._next_poll_s = time.monotonic() + POLL_INTERVAL_S

    def flags(self) -> set[str]:
        return self._flags
