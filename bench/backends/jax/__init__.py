"""JAX on a mesh of TPUs, GPUs or simulated CPU devices, on one host or several."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.core.backend import Backend
from bench.core.errors import Unavailable
from bench.core.hardware import HardwareConfig

PRELOAD = tuple(f"{__name__}.{module}" for module in ("backend", "warm"))
PRELOAD_ENV: dict[str, str] = {}
ISOLATES = True  # the allocator's peak cannot be reset
SWITCHES = (
    "jax_default_matmul_precision", "jax_enable_x64", "jax_disable_jit", "jax_debug_nans",
    "jax_debug_infs", "jax_default_prng_impl", "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion", "jax_numpy_rank_promotion", "jax_disable_most_optimizations",
    "jax_optimization_level",
)  # fmt: skip


@contextmanager
def keeping_forkable() -> Iterator[None]:
    from bench.backends.jax.private import has_started_devices

    yield
    if has_started_devices():
        raise RuntimeError("it starts JAX's devices, which a fork cannot use")


def share_compilations(folder: Path) -> None:
    from bench.backends.jax import compiler

    compiler.cache_in(folder)


def open_backend(hardware: HardwareConfig) -> Backend:
    if not find_spec("jax"):
        raise Unavailable("jax is not installed: pip install jax")
    from bench.backends.jax.backend import JaxBackend

    return JaxBackend(hardware)


def read_switches() -> dict[str, Any]:
    import jax

    values = jax.config.values
    return {name: values[name] for name in SWITCHES if name in values}


def set_switch(name: str, value: Any) -> None:
    import jax

    jax.config.update(name, value)


def join_ranks(hardware: HardwareConfig) -> dict[str, Any]:
    from bench.backends.jax import hosts

    import_module(f"{__name__}.warm")
    return hosts.join(hardware)


def count_progress() -> tuple[int, ...]:
    from bench.backends.jax import hosts

    return (hosts.host_state.calls_returned,)
