"""Compiles full-size kernels with no GPU, and prints as JSON what Triton loads on each target.

The arguments are names of GPUS. It is a program because the tests' own Triton only interprets.
"""

import json
import multiprocessing
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from bench.backends.torch.common import DTYPES
from bench.run.plan import plan_points
from bench.workloads.decoding.model import transformers_config
from rlsweep import fused_grpo_loss, fused_logprobs
from rlsweep.kernels import processors, triton_overlap, triton_spans
from rlsweep.kernels.decode import triton_ops
from rlsweep.kernels.decode.cache import Cache
from rlsweep.kernels.decode.completions import Completions
from rlsweep.kernels.decode.copies import Copies
from rlsweep.kernels.decode.forward import Forward
from rlsweep.kernels.decode.models import read_weights
from rlsweep.kernels.decode.runner import Runner, Shape
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.scheduler import Prompt, Row, Span
from rlsweep.kernels.decode.weights import Linear, Lora, Projection
from rlsweep.kernels.grpo import head, loss
from rlsweep.kernels.grpo.triton_launch import Readback
from rlsweep.kernels.grpo.triton_workspace import TritonWorkspace
from rlsweep.kernels.qknorm.exchange import Exchange
from rlsweep.kernels.qknorm.triton_norm import normalise
from tests.kernels.gpus import GPUS

SIZES = ("BLOCK_", "TILE_", "num_")  # how the names of a tiling's arguments begin


def pretend(gpu):
    """Triton then checks a kernel against the GPU's limits as it really does, and runs nothing."""
    is_nvidia = isinstance(gpu.arch, int)
    target = GPUTarget("cuda", gpu.arch, 32) if is_nvidia else GPUTarget("hip", gpu.arch, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda *kernel: lambda *arguments: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1024 * gpu.shared_kib},
            load_binary=lambda *kernel: ("module", "function", 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    major, minor = divmod(gpu.arch, 10) if is_nvidia else (9, 4)
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=gpu.processors)
    torch.cuda.get_device_properties = lambda device: properties
    torch.version.hip = None if is_nvidia else "7.0"
    processors.INTERPRETED_PROCESSORS = gpu.processors
    triton_overlap.can_overlap = lambda device: is_nvidia and major >= 9
    head.select_workspace = loss.select_workspace = lambda weight: TritonWorkspace
    torch.is_autocast_enabled = lambda *device: False  # It refuses tensors with no data.
    Readback.read = lambda self: [4096, 0]


class Recorder:
    """Notes each kernel that loads, and each that Triton refuses. It compiles a tiling once."""

    def __init__(self):
        self.rows, self._kernels, self._refusals = None, {}, {}
        self._run = triton.JITFunction.run
        triton.JITFunction.run = lambda *arguments, **options: self._launch(*arguments, **options)

    def _launch(self, function, *arguments, **options):
        if options["warmup"]:  # It only asks how much memory the kernel would take.
            return self._run(function, *arguments, **options)
        given = dict(zip(function.arg_names, arguments, strict=False)) | options
        tiling = (function.__name__, self.rows)
        if "num_stages" in given:  # A pipeline also depends on which operands there are.
            tiling += tuple(v if k.startswith(SIZES) else v is None for k, v in given.items())
        if tiling in self._refusals:
            raise self._refusals[tiling]
        if tiling not in self._kernels:
            try:
                kernel = self._run(function, *arguments, **options)
            except triton.OutOfResources as refusal:
                self._refusals[tiling] = refusal
                raise
            self._kernels[tiling] = {
                "name": kernel.name,
                "rows": self.rows,
                "shared_bytes": kernel.metadata.shared,
                "assembly": kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"],
            }

    def report(self):
        refused = sorted({name for name, *_ in self._refusals})
        return {"kernels": list(self._kernels.values()), "refused": refused}


def read_model(step):
    overrides = ["workload=generation", "model.num_hidden_layers=2", *step.model.split()]
    config = transformers_config(plan_points(overrides, multirun=False)[0].point.model)
    with torch.device("meta"):
        weights = read_weights(AutoModelForCausalLM.from_config(config, dtype=DTYPES[step.dtype]))
    weights = weights._replace(rotary=weights.rotary and rotary_of(weights))
    if step.lora_rank:
        add_lora = partial(with_lora, step.lora_rank)
        weights = tree_map_only(Linear, add_lora, weights, is_leaf=is_linear)
    return weights


def compile_step(weights, rows):
    completions = Completions([[0] * 257] * rows, [9] * rows, [], 0, torch.device("cpu"))
    completions.history = completions.history.to("meta")
    with torch.no_grad():
        forward = Forward(Copies().refresh(weights, weights.dtype), triton_ops)
        runner = Runner(weights, rows, 1152, Cache(weights, None), has_graphs=False)
        runner.prefill(forward, [Span(Row(0, Prompt(256)), 0, 256)], completions)
        shape = Shape(rows) if rows <= 32 else Shape(rows, rows // 8, 256)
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


def compile_gate():
    """Only a gated MLP with many rows has it."""
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    up = Projection((Linear(empty(8960, 1536), None),) * 2, Lora(empty(32, 1536), empty(17920, 32)))
    triton_ops.expand(empty(256, 1536), up, "silu")


def compile_head(has_options):
    """The loss and the log-probs, at Qwen3-4B's sizes and in several chunks."""
    with torch.device("meta"):
        hidden, weight, bias = (
            torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
            for shape in [(2, 4096, 2560), (151936, 2560), 151936]
        )
        token_ids, old_logps = torch.empty(2, 4096, dtype=torch.int64), torch.empty(2, 4096)
        batch = (token_ids, token_ids.bool(), torch.empty(2), old_logps)
    fused_grpo_loss(hidden, weight, *batch).loss.backward()
    options = {"bias": bias, "softcap": 30} if has_options else {}
    sum(fused_logprobs(hidden, weight, token_ids, **options)).sum().backward()
    if has_options:
        fused_logprobs(hidden, weight, token_ids, keep_logits=True, **options)


def compile_spans():
    with torch.device("meta"):
        query, key = (torch.empty(8192, heads, 128, dtype=torch.bfloat16) for heads in (12, 2))
        starts, origins = torch.empty(2, 25, dtype=torch.int32), torch.arange(8192)
    results = triton_spans.forward(query, key, key, starts, 0.1)
    triton_spans.backward(query, query, key, key, *results, starts, 1280, origins, 0.1)


def compile_qknorm(world_size):
    q, k = (torch.zeros(64, width // 8).bfloat16() for width in (6144, 1024))
    mailbox, counts = torch.zeros(2, 64, world_size, 2).long(), torch.zeros(64).int()
    exchange = Exchange(0, mailbox, mailbox[0, 0, :, 0], counts, counts, 60.0)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True  # or it would refuse tensors on the CPU
        normalise(q, k, q[0], k[0], 1e-6, exchange if world_size > 1 else None)


def compile_for(name):
    gpu = GPUS[name]
    pretend(gpu)
    recorder = Recorder()
    for step in gpu.steps:
        recorder.rows = step.rows
        compile_step(MODELS[step], step.rows)
    recorder.rows = None
    compile_gate()
    compile_head(has_options=name == "sm_90")  # which they bring within 2 KiB of its limit
    compile_qknorm(1 if torch.version.hip else 8)
    if name == "sm_90":
        compile_spans()
    return recorder.report()


if __name__ == "__main__":
    names = sys.argv[1:]
    # Each target needs a fresh process, which inherits what is slow to make.
    MODELS = {step: read_model(step) for name in names for step in GPUS[name].steps}
    triton_key()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(names, pool.map(compile_for, names, 1), strict=True))))
