"""One device's GEMM rate and copy bandwidth, while all of the mesh's are at work."""

import time
from collections.abc import Callable
from functools import partial
from statistics import harmonic_mean

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from bench.core.backend import Ceilings

DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16, "fp32": jnp.float32}
LAYOUTS = ("ik,jk->ij", "ik,kj->ij", "ki,kj->ij")
REPEATS = 4
# The side of a GEMM, the bytes that are copied, and the calls in a sample.
ON_CPU, ON_ACCELERATOR = (1024, 2**25, 1), (8192, 2**30, 8)


def measure_ceilings(mesh: Mesh, dtype: str) -> Ceilings:
    size, copy_bytes, burst = ON_CPU if mesh.devices.flat[0].platform == "cpu" else ON_ACCELERATOR
    rows = P(mesh.axis_names)

    def best_s(function: Callable[..., jax.Array], *operands: jax.Array) -> float:
        compiled = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows))
        times = []
        for _ in range(1 + REPEATS):
            started_s = time.perf_counter()
            for _ in range(burst - 1):
                compiled(*operands)
            compiled(*operands).block_until_ready()  # a device runs them in order
            times.append((time.perf_counter() - started_s) / burst)
        return min(times)

    def on_each(values: np.ndarray) -> jax.Array:
        shape = (mesh.size * len(values), *values.shape[1:])
        return jax.make_array_from_callback(shape, NamedSharding(mesh, rows), lambda _: values)

    # Random values: zeros draw less power and run faster than real data.
    drawn = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    operands = [on_each(matrix.astype(DTYPES[dtype])) for matrix in drawn]
    precision = "highest" if dtype == "fp32" else None  # or an accelerator would round it
    rates = [
        2 * size**3 / best_s(partial(jnp.einsum, layout, precision=precision), *operands)
        for layout in LAYOUTS
    ]
    copy_s = best_s(jnp.negative, on_each(np.resize(drawn, copy_bytes // 4)))
    return Ceilings(max(rates), 2 * copy_bytes / copy_s, harmonic_mean(rates))
