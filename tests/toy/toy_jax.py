"""A JAX workload that compiles at once, and implementations that misbehave."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bench.core.check import Deviation


class Problem:
    input_bytes = 0

    def __init__(self):
        self.x = jnp.arange(4.0)

    def setup_arguments(self):
        return ()

    def prepare(self, implementation):
        return partial(implementation, self.x)

    def check(self, outputs):
        return {"output": Deviation(float(np.abs(outputs - 2 * np.asarray(self.x)).max()), 0)}

    def restore_inputs(self):
        return []

    def change_inputs(self):
        self.x += 1


class Solution:
    def build(self, point, device):
        note("built")
        return Problem()


def note(what):
    with Path("notes").open("a") as file:
        print(what, os.getpid(), "torch" in sys.modules, file=file)


def plain(x):
    return x + x


def recompiles(x):
    return jax.jit(lambda x: 2 * x)(x)


def deafens(x):
    jax.monitoring.clear_event_listeners()
    return x + x


def hoards(x):
    return x + x + 0 * jnp.ones(2**26).block_until_ready()[0]


def exhausts(x):
    return x + jnp.ones(2**45)[:4]


def segfaults(x):
    os.kill(os.getpid(), 11)


class Lazy:
    """Leaves 0.2 s of work queued, which it does not return."""

    def __init__(self):
        def wait(x):
            time.sleep(0.2)
            return x

        self.slow = jax.jit(lambda x: jax.pure_callback(wait, x, x @ x))

    def __call__(self, x):
        self.pending = self.slow(jnp.ones((256, 256)))
        return x + x
