"""Implementations with a fault planted in them.

The modules are the catalogue of wrong answers, one for each workload. Here are losses that try
the harness in other ways.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import bench
from bench.workloads.grpo_loss.implementations.plain import eager
from tests.planted.grpo_loss import CachesItsAnswer, KeepsOldWeights, wrong  # noqa: F401


def entry(name, **settings):
    """The override that enters one of this module's functions or classes."""
    target = settings.pop("target", name)
    settings = {"_target_": f"tests.planted.{target}", "_partial_": target.islower(), **settings}
    fields = ",".join(f"{key}:{value}" for key, value in settings.items())
    return f"+workload.implementations.{name}={{{fields}}}"


def only(*names):
    return f"only=[{','.join(names)}]"


class Misbehaves:
    """Is `eager` for `after` calls."""

    def __init__(self, how, after=0, factor=1, note=None):
        self.how, self.left, self.factor, self.note = how, after, factor, note

    def __call__(self, batch, objective):
        self.left -= 1
        loss = self.factor * eager(batch, objective)
        if self.left < 0:
            getattr(self, self.how)(batch)
        return loss

    def raises(self, batch):
        raise ValueError("planted [bold]fault")

    def segfaults(self, batch):
        ctypes.string_at(0)

    def is_killed(self, batch):
        os.kill(os.getpid(), signal.SIGKILL)

    def exits(self, batch):
        sys.exit(0)

    def hangs(self, batch):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        if self.note:
            Path(self.note).write_text(f"{os.getpid()} {child.pid}\n")
        time.sleep(600)

    def overallocates(self, batch):
        torch.empty(2**42, dtype=torch.uint8, device=batch.weight.device)

    def asserts_on_device(self, batch):
        batch.weight[batch.token_ids + len(batch.weight)]

    def damages_inputs(self, batch):
        batch.old_logps[0, 0] += 1

    def declines(self, batch):
        raise bench.Unavailable("only odd sizes: use seq_len=127")

    def lacks_a_library(self, batch):
        import a_library_that_is_not_there  # noqa: F401


class FitsOnlyAlone:
    alive = 0

    def setup(self, batch, objective):
        FitsOnlyAlone.alive += 1

    def close(self):
        FitsOnlyAlone.alive -= 1

    def __call__(self, batch, objective):
        if FitsOnlyAlone.alive > 1:
            raise torch.OutOfMemoryError("two do not fit")
        return eager(batch, objective)


class Stateful:
    """Notes each step in a file, and holds `held_mib` between them."""

    def __init__(self, note, held_mib):
        self.note, self.held_mib = Path(note), held_mib

    def _write(self, letter):
        with self.note.open("a") as file:
            file.write(letter)

    def setup(self, batch, objective):
        self.held = batch.weight.new_empty(self.held_mib * 2**20, dtype=torch.uint8)
        self._write("S")

    def reset(self):
        self._write("r")

    def close(self):
        self._write("C")

    def __call__(self, batch, objective):
        self._write("c")
        with bench.phase("own"):
            return eager(batch, objective)


def honest(batch, objective, unused=None):
    return eager(batch, objective)
