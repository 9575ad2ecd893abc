"""The platform that JAX starts, which is never left to its own choice, and the mesh on it."""

import os
from itertools import groupby
from typing import Any

import jax
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import Mesh

from bench.backends.nvidia import memory_sizes, start_cuda
from bench.core.errors import InputError, Unavailable, first_line
from bench.core.hardware import HardwareConfig

AXES = ("fsdp", "tp")
PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}  # loaders stage on the host
GPU_MEMORY_SHARE, JAX_MEMORY_SHARE = 0.95, 0.75  # JAX's own would make `oom` of what fits
NCCL_BYTES = 4 * 2**30  # Its buffers lie outside JAX's share. This is 5% of an H100.
# Off unless XLA_FLAGS says: on an H100, Tunix's step both runs and compiles faster without.
TRITON_GEMM = "--xla_gpu_enable_triton_gemm"
# A full queue blocks one of XLA's threads for each simulated device. With no others left to run
# its collectives, it deadlocks.
THREADS_PER_DEVICE = 4
# Without these, a host of a pod waits for the others.
ONE_TPU_CHIP = {
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_VISIBLE_CHIPS": "0",
}


def make_mesh(hardware: HardwareConfig) -> Mesh:
    """On a host that has not joined its peers, it is of what that host can use alone."""
    is_apart = hardware.nnodes > 1 and not jax.distributed.is_initialized()
    count = hardware.devices_per_node
    if is_apart and hardware.device == "tpu":
        os.environ.update(ONE_TPU_CHIP)
        count = 1
    hosts = groupby(sorted(_start(hardware), key=_host_of), _host_of)
    devices = [device for _, own in hosts for device in _enough(list(own), count, hardware)]
    shape = (count, 1) if is_apart else hardware.mesh_shape
    # JAX splits an axis of the torus only where it must, as for [8,2] on the 4 x 4 of a v5e-16.
    return Mesh(create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)


def _host_of(device: Any) -> int:
    return int(device.process_index)


def _start(hardware: HardwareConfig) -> list[Any]:
    kind = hardware.device
    if kind in ("auto", "gpu"):
        kind = "gpu" if start_cuda() else "cpu"
        if hardware.device == "gpu" != kind:
            raise _absent(hardware, "no CUDA GPU")
    if kind == "gpu" and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", f"{_memory_share(hardware):.2f}")
    if kind == "gpu" and TRITON_GEMM not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {TRITON_GEMM}=false".strip()
    jax.config.update("jax_platforms", PLATFORMS[kind])
    if kind == "cpu":
        jax.config.update("jax_num_cpu_devices", hardware.devices_per_node)
    if kind == "cpu" and hardware.mesh_devices > 1:
        threads = max(len(os.sched_getaffinity(0)), THREADS_PER_DEVICE * hardware.devices_per_node)
        os.environ.setdefault("PJRT_NPROC", str(threads))
    try:
        return list(jax.devices(kind))
    except RuntimeError as error:
        if kind == "gpu":
            raise Unavailable(
                f"JAX cannot use the GPU ({first_line(error)}): pip install 'jax[cuda13]', or use "
                f"hardware={_on_cpu(hardware)}"
            ) from None
        print(error)
        raise _absent(hardware, "no TPU (on one, it needs: pip install 'jax[tpu]')") from None


def _memory_share(hardware: HardwareConfig) -> float:
    """It goes by the GPUs in sight, since the mesh may not yet know how many it takes."""
    sizes = memory_sizes()
    if hardware.mesh is None or len(sizes) * hardware.nnodes == 1:
        return GPU_MEMORY_SHARE
    return max(JAX_MEMORY_SHARE, min(GPU_MEMORY_SHARE, 1 - NCCL_BYTES / min(sizes)))


def _enough(devices: list[Any], count: int, hardware: HardwareConfig) -> list[Any]:
    if len(devices) < count:
        raise InputError(
            f"hardware.mesh={hardware.identity()['mesh']}: needs {count} devices on this node, "
            f"which has {len(devices)}"
        )
    return devices[:count]


def _absent(hardware: HardwareConfig, what: str) -> InputError:
    return InputError(
        f"hardware={hardware.name}: jax {jax.__version__} finds {what}; "
        f"use hardware={_on_cpu(hardware)}"
    )


def _on_cpu(hardware: HardwareConfig) -> str:
    return "cpu_mesh" if hardware.mesh else "cpu"
