"""The Triton kernels against plain PyTorch in fp32, at sizes that span several blocks."""

import json
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.state import Cache, State
from rlsweep.kernels.decode.weights import Linear, Norm

triton_ops = pytest.importorskip("rlsweep.kernels.decode.triton_ops")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.fixture(
    params=[
        "float32",
        "float16",
        pytest.param("bfloat16", marks=pytest.mark.gpu),
    ],  # NumPy lacks it
)
def noise(request, quick_interpreter):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE).to(getattr(torch, request.param))


def in_fp32(*arguments):
    return tree_map_only(torch.Tensor, lambda t: t.to(torch.float32, copy=True), arguments)


def assert_near(found, expected, dtype):
    assert_close(found.float(), expected, atol=TOLERANCES[dtype], rtol=0)


def linear(noise, outputs, inputs, biased):
    return Linear(noise(outputs, inputs) * inputs**-0.5, noise(outputs) if biased else None)


def blank_state(rows, capacity):
    weights = SimpleNamespace(
        embedding=torch.zeros(1, device=DEVICE), layers=(), kv_heads=1, head_dim=1, rotary=None
    )
    return State(weights, rows, capacity)


@pytest.mark.parametrize(
    ("rows", "widths", "biased"),
    [(1, [70], False), (17, [130, 24, 64], True), (3, [64, 8, 8], False), (65, [8, 8, 8], True)],
)
def test_project(noise, rows, widths, biased):
    x, linears = noise(rows, 600), [linear(noise, width, 600, biased) for width in widths]
    parts = triton_ops.project(x, *linears)
    assert_near(parts.sum(0), torch_ops.project(*in_fp32(x, *linears))[0], x.dtype)
    assert len(parts) > 1 or rows > 64


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_expand(noise, gated, biased):
    x, up, gate = noise(5, 300), *(linear(noise, 100, 300, biased) for _ in range(2))
    arguments = (x, up, gate if gated else None)
    assert_near(triton_ops.expand(*arguments), torch_ops.expand(*in_fp32(*arguments)), x.dtype)


@pytest.mark.parametrize("rows", [3, 20, 65])
def test_the_head_is_not_activated(noise, rows):
    arguments = (noise(rows, 300), linear(noise, 100, 300, biased=False))
    expected = torch_ops.linear(*in_fp32(*arguments))
    assert_near(triton_ops.linear(*arguments), expected, arguments[0].dtype)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("parts", [0, 1, 3])
def test_add_norm(noise, centred, parts):
    norm = Norm(noise(80), noise(80) if centred else None, 0.1, centred)
    arguments = (noise(3, 80) + 1, noise(parts, 3, 80).float() if parts else None, norm)
    plain, dtype = in_fp32(*arguments), norm.weight.dtype
    assert_near(triton_ops.add_norm(*arguments), torch_ops.add_norm(*plain), dtype)
    assert_near(arguments[0], plain[0], dtype)


@pytest.mark.parametrize(
    ("positions", "heads", "kv_heads", "head_dim", "rotated"),
    [
        ([0, 64, 255], 6, 1, 128, True),  # split, with some splits empty
        ([129, 63, 1], 3, 3, 80, False),  # not split
        ([200], 18, 1, 20, True),
    ],
)
@pytest.mark.parametrize("small_bytes", [0, 2**30])
def test_attend(noise, monkeypatch, small_bytes, positions, heads, kv_heads, head_dim, rotated):
    monkeypatch.setattr("rlsweep.kernels.decode.triton_attention.SMALL_CACHE_BYTES", small_bytes)
    state = blank_state(len(positions), 256)
    state.positions.copy_(torch.tensor(positions))
    norms = None
    if rotated:
        angles = noise(256, head_dim // 2).float().repeat(1, 2)
        state.rotation = torch.stack([angles.cos(), angles.sin()])
        norms = tuple(Norm(1 + noise(head_dim) / 9, None, 0.1, False) for _ in range(2))
    cache = Cache(*(noise(len(positions), kv_heads, 256, head_dim) for _ in range(2)))
    parts = noise(2, len(positions), (heads + 2 * kv_heads) * head_dim).float()
    plain_cache, plain_norms = in_fp32(cache, norms)
    expected = torch_ops.attend(parts, SimpleNamespace(qk_norms=plain_norms), plain_cache, state)
    layer = SimpleNamespace(qk_norms=norms, up=linear(noise, 300, 70, False), gate=None)
    found = triton_ops.attend(parts, layer, cache, state)
    for pair in zip((found, *cache), (expected, *plain_cache), strict=True):
        assert_near(*pair, cache.keys.dtype)


SAMPLINGS = [Sampling(), Sampling(0.7), Sampling(1, 5), Sampling(2, 0, 0.6), Sampling(1, 40, 0.9)]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_draw(noise, sampling):
    logits, state = 3 * noise(6, 5000), blank_state(6, 4)
    logits[0, :2048] = -torch.inf
    logits[1, -1] = 40
    state.uniforms.uniform_()
    state.steps += 2
    plain = deepcopy(state)
    triton_ops.draw(logits, state, sampling)
    torch_ops.draw(logits, plain, sampling)
    assert_close(vars(state), vars(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize("ops", [torch_ops, triton_ops])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_the_extreme_draws_are_allowed_tokens(ops, uniform):
    torch.manual_seed(0)
    logits, state = torch.randn(4, 5000, device=DEVICE), blank_state(4, 1)
    state.uniforms.fill_(uniform)
    ops.draw(logits, state, Sampling(1, top_k=3))
    allowed = logits.topk(3).indices
    assert torch.equal(state.current, allowed.amax(1) if uniform else allowed.amin(1))


@pytest.mark.parametrize("sampling", SAMPLINGS[1:])
def test_draws_follow_transformers_distribution(sampling):
    torch.manual_seed(0)
    rows, logits = 4000, 2 * torch.randn(1, 60, device=DEVICE)
    state = blank_state(rows, 1)
    state.uniforms[:, 0] = (torch.arange(rows) + 0.5) / rows
    torch_ops.draw(logits.expand(rows, -1), state, sampling)
    kept = TopKLogitsWarper(sampling.top_k or 60)(None, logits / sampling.temperature)
    chances = TopPLogitsWarper(sampling.top_p)(None, kept).softmax(1)[0]
    assert_close(state.current.bincount(minlength=60) / rows, chances, atol=1 / rows, rtol=0)


@pytest.mark.parametrize("case", ["qwen2_5_1_5b bf16 8", "opt_6_7b fp16 64"])
def test_kernels_compile_for_hopper_and_two_fit_a_processor(case, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper", "step", *case.split()]
    names, shared_bytes, _ = zip(*json.loads(subprocess.check_output(command)), strict=True)
    assert set(names) >= {"_add_norm", "_project", "_expand", "_attend", "_summarise", "_choose"}
    assert max(shared_bytes) <= 113 * 1024
