"""Compiles full-size kernels for an H100, with no GPU, and prints their shared memory and PTX.

Arguments: `step PRESET DTYPE ROWS LORA_RANK`, or `qknorm WORLD_SIZE`. It is a program because the
tests' own Triton only interprets.
"""

import json
import sys
from functools import partial

import torch
import triton
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from bench.backends.torch.common import DTYPES
from bench.run.plan import plan_points
from bench.workloads.decoding.model import transformers_config
from rlsweep.kernels import processors, triton_overlap
from rlsweep.kernels.decode import triton_ops
from rlsweep.kernels.decode.cache import Cache
from rlsweep.kernels.decode.completions import Completions
from rlsweep.kernels.decode.copies import Copies
from rlsweep.kernels.decode.forward import Forward
from rlsweep.kernels.decode.models import read_weights
from rlsweep.kernels.decode.runner import Runner, Shape
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.scheduler import Prompt, Row, Span
from rlsweep.kernels.decode.weights import Linear, Lora
from rlsweep.kernels.qknorm.exchange import Exchange
from rlsweep.kernels.qknorm.triton_norm import normalise

kernels = {}


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(function, grid):
    def launch(*arguments, **options):
        kernel = function.run(*arguments, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    return launch


def compile_step(preset, dtype, rows, rank):
    overrides = ["workload=generation", f"model={preset}", "model.num_hidden_layers=2"]
    config = transformers_config(plan_points(overrides, multirun=False)[0].point.model)
    with torch.device("meta"):
        weights = read_weights(AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]))
    weights = weights._replace(rotary=weights.rotary and rotary_of(weights))
    if int(rank):
        weights = tree_map_only(Linear, partial(with_lora, int(rank)), weights, is_leaf=is_linear)
    rows = int(rows)
    completions = Completions([[0] * 257] * rows, [9] * rows, [], 0, torch.device("cpu"))
    completions.history = completions.history.to("meta")
    with torch.no_grad():
        forward = Forward(Copies().refresh(weights, weights.dtype), triton_ops)
        runner = Runner(weights, rows, 1152, Cache(weights, None), has_graphs=False)
        runner.prefill(forward, [Span(Row(0, Prompt(256)), 0, 256)], completions)
        shape = Shape(rows, is_small=True) if rows <= 16 else Shape(rows, rows // 8, 256)
        triton_ops.draw(*runner.step(forward, shape), completions, Sampling(0.7, top_p=0.9))


def is_linear(part):
    return isinstance(part, Linear)


def with_lora(rank, linear):
    (outputs, inputs), empty = linear.weight.shape, linear.weight.new_empty
    return linear._replace(loras=(Lora(empty(rank, inputs), empty(outputs, rank)),))


def rotary_of(weights):
    """transformers' own does not run on tensors with no data."""
    head_dim = weights.layers[0].attention.head_dim
    return lambda like, positions: [like.new_empty(*positions.shape, head_dim)] * 2


def compile_qknorm(world_size):
    q, k = (torch.zeros(64, width // int(world_size)).bfloat16() for width in (6144, 1024))
    mailbox, counts = torch.zeros(2, 64, int(world_size), 2).long(), torch.zeros(64).int()
    exchange = Exchange(0, mailbox, mailbox[0, 0, :, 0], counts, counts, 60.0)
    normalise(q, k, q[0], k[0], 1e-6, exchange)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Hopper())
    triton.JITFunction.__getitem__ = compile_only
    processors.INTERPRETED_PROCESSORS = 132
    triton_overlap.can_overlap = lambda device: True
    {"step": compile_step, "qknorm": compile_qknorm}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps([(k.name, k.metadata.shared, k.asm["ptx"]) for k in kernels.values()]))
