"""QK-norms with faults, each on one rank."""

import ctypes
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from bench import Unavailable
from bench.workloads.tp_qknorm.implementations.three_step import ThreeStep

RANKS = ["workload=tp_qknorm", "model=tiny", "hardware=multi_cpu", "measure=quick"]
QUICK = [*RANKS, "measure.samples=2", "measure.warmup=0"]


def entry(name, target="Faulty", **settings):
    fields = "".join(f",{key}:{value}" for key, value in settings.items())
    return f"+workload.implementations.{name}={{_target_:{__name__}.{target}{fields}}}"


def faulty(*faults, **settings):
    return [entry(fault, fault=fault, **settings) for fault in faults]


class Faulty(ThreeStep):
    """Fails from its call number `after` on."""

    def __init__(self, fault, rank=1, after=0):
        super().__init__()
        self.fault = getattr(self, fault) if rank in (dist.get_rank(), "all") else None
        self.after, self.calls, self.seen = after, 0, {}

    def __call__(self, *inputs):
        self.calls += 1
        normalise = super().__call__
        if self.fault and self.calls > self.after:
            return self.fault(normalise, inputs) or normalise(*inputs)
        return normalise(*inputs)

    def raises(self, normalise, inputs):
        raise ValueError("planted")

    def segfaults(self, normalise, inputs):
        ctypes.string_at(0)

    def exhausts(self, normalise, inputs):
        torch.empty(2**50, device=inputs[0].device)

    def declines(self, normalise, inputs):
        raise Unavailable("planted")

    def sleeps(self, normalise, inputs):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path("asleep").touch()
        time.sleep(600)

    def seizes(self, normalise, inputs):
        ctypes.PyDLL(None).pause()  # with the GIL, until the signal that asks for its stack
        ctypes.PyDLL(None).pause()

    def reduces_alone(self, normalise, inputs):
        outputs = normalise(*inputs)
        if self.calls % 8 == 0:  # the last layer
            dist.all_reduce(torch.ones(1, device=inputs[0].device))
        return outputs

    def dawdles(self, normalise, inputs):
        outputs = normalise(*inputs)
        time.sleep(0.05 * (self.calls % 8 == 0))
        self.hoard = torch.empty(2**20, device=inputs[0].device)
        return outputs

    def stays_local(self, normalise, inputs):
        normalise(*inputs)
        return [torch.rms_norm(x, w.shape, w, 1e-6) for x, w in (inputs[::2], inputs[1::2])]

    def skips_k(self, normalise, inputs):
        return normalise(*inputs)[0], inputs[1]

    def remembers(self, normalise, inputs):
        return self.seen.setdefault(inputs[0].data_ptr(), normalise(*inputs))

    def shares_a_buffer(self, normalise, inputs):
        q, k = normalise(*inputs)
        return self.seen.setdefault("q", q).copy_(q), k

    def damages_weights(self, normalise, inputs):
        outputs = normalise(*inputs)
        inputs[3].zero_()
        return outputs

    def returns_one(self, normalise, inputs):
        return [normalise(*inputs)[0]]


class InPlace(ThreeStep):
    def __call__(self, q, k, q_weight, k_weight):
        assert not torch.equal(q, getattr(self, "written", q + 1)), "it got its own output"
        normed_q, normed_k = super().__call__(q, k, q_weight, k_weight)
        self.written = normed_q
        return q.copy_(normed_q), k.copy_(normed_k)
