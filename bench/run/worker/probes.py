"""Answers the launcher's questions about a device and about implementations."""

from collections.abc import Sequence

from bench.core.backend import load_backend
from bench.core.cpu import cpu_model
from bench.core.errors import InputError, Unavailable, describe
from bench.core.hardware import HardwareConfig
from bench.core.point import Point
from bench.run.entries import Entry
from bench.run.messages import DeviceInfo, DeviceQuery, Send
from bench.run.worker.implementation import Implementation, classify


def measure_device(send: Send, query: DeviceQuery) -> None:
    """Sends a DeviceInfo, or an InputError that says why the device cannot be used."""
    try:
        hardware = HardwareConfig(query.hardware, query.device, nnodes=query.nnodes)
        hardware.mesh = list(query.mesh) if query.mesh else None
        backend, dtype = load_backend(query.backend).open_backend(hardware), query.dtype
        if dtype == "auto":
            dtype = "bf16" if backend.has_fast_gemm("bf16") else "fp32"
        info = DeviceInfo(
            backend.device,
            dtype,
            backend.has_fast_gemm(dtype),
            backend.measure_ceilings(dtype),
            gpus=getattr(backend, "gpus", 0),
            knows_compile_time=backend.compile_ms() is not None,
            uuids=tuple(getattr(backend, "uuids", ())),
            host_cpu=cpu_model(),
        )
        send(info)
    except InputError as error:
        send(error)
    except Unavailable as error:
        send(DeviceInfo.unknown(query, str(error)))
    except Exception as error:
        send(unusable(query, error))


def unusable(query: DeviceQuery, error: Exception) -> InputError:
    return InputError(f"hardware={query.hardware}: cannot be used: {describe(error)}")


def load_entries(send: Send, point: Point, entries: Sequence[Entry]) -> None:
    """Sends for each entry why it fails to load, or None."""
    backend = load_backend(point.workload.backend).open_backend(point.hardware)
    for entry in entries:
        try:
            Implementation(entry)
        except Exception as error:
            send(classify(error, entry, backend)[1])
        else:
            send(None)
