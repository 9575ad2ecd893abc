"""The path of 16-bit training on a GPU: FlashAttention inside compiled layers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from accelerate.state import AcceleratorState
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from rlsweep.trl import GRPOTrainer, attention
from rlsweep.trl.packs import Pack, Row
from tests.language_models import make_model
from tests.trl.flash_on_cpu import flash_on_cpu
from tests.trl.training import assert_trains_as_trl, make_trainer, train, update_error

LENGTHS = {"long": [(150, 70), (150, 1), (1, 200), (150, 131), (9, 3)], "single": [(2, 1), (2, 1)]}


def assert_agrees_with_plain_attention(
    lengths, device, dtype, window=None, heads=6, kv_heads=2, head_dim=64
):
    rows = [Row(np.arange(prompt), np.arange(new)) for prompt, new in lengths]
    pack = Pack(rows, 200, torch.device(device))
    source, tokens = torch.Generator().manual_seed(0), pack.tokens.shape[1]
    *parts, grad = (
        torch.randn(1, tokens, count, head_dim, generator=source).to(device, dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    def results(dtype, use_flash):
        inputs = [part.to(dtype).transpose(1, 2).requires_grad_() for part in parts]
        out, _ = attention.attend(
            None, *inputs, None, pack=pack, use_flash=use_flash, scaling=0.2, sliding_window=window
        )
        return out, *torch.autograd.grad(out, inputs, grad.to(dtype))

    with flash_on_cpu():
        flash = results(dtype, use_flash=True)
    for part, expected in zip(flash, results(torch.float32, use_flash=False), strict=True):
        assert_close(part.float(), expected, atol=0.02 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("lengths", "window"), [("long", None), ("long", 3), ("single", None)])
def test_flash_attention_agrees_with_plain_attention(device, lengths, window, monkeypatch):
    monkeypatch.setattr(attention, "own_kernels", lambda query, window: None)
    assert_agrees_with_plain_attention(LENGTHS[lengths], device, torch.bfloat16, window)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles here")
@pytest.mark.parametrize("lengths", [[(40, 30), (40, 1), (1, 50), (9, 3)], LENGTHS["single"]])
def test_our_kernels_agree_with_plain_attention_in_small_tiles(lengths, monkeypatch):
    kernels = pytest.importorskip("rlsweep.kernels.triton_spans")
    monkeypatch.setattr(attention, "own_kernels", lambda query, window: kernels)
    for name in ("FORWARD", "QUERY_GRADS", "KEY_GRADS"):
        monkeypatch.setattr(kernels, name, getattr(kernels, name)._replace(keys=32))
    monkeypatch.setattr(kernels, "KEY_GRADS_ROWS", 64)
    monkeypatch.setattr(kernels, "SPAN_BLOCK", type(kernels.SPAN_BLOCK)(4))
    assert_agrees_with_plain_attention(lengths, "cpu", torch.float16, head_dim=16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim"),
    [(torch.bfloat16, 14, 2, 64), (torch.bfloat16, 32, 8, 128), (torch.float16, 1, 1, 128)],
)
def test_our_kernels_agree_with_plain_attention(dtype, heads, kv_heads, head_dim):
    if not attention.own_kernels(torch.empty(1, heads, head_dim, device="cuda"), 0):
        pytest.skip("needs Hopper")
    for lengths in (*LENGTHS.values(), [(900, 200), *[(3, 2)] * 200]):
        assert_agrees_with_plain_attention(lengths, "cuda", dtype, None, heads, kv_heads, head_dim)


@pytest.mark.parametrize(
    ("capability", "head_dim", "window", "deterministic", "expected"),
    [
        ((9, 0), 128, 0, False, True),
        ((8, 0), 128, 0, False, False),
        ((9, 0), 96, 0, False, False),
        ((9, 0), 128, 512, False, False),
        ((9, 0), 128, 0, True, False),
    ],
)
def test_where_our_kernels_run(monkeypatch, capability, head_dim, window, deterministic, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    query = SimpleNamespace(is_cuda=True, device="cuda", shape=(9, 4, head_dim))
    assert bool(attention.own_kernels(query, window)) == expected


def test_layers_compile_once_for_each_use_whatever_the_lengths(tmp_path):
    counter = CompileCounterWithBackend("aot_eager")
    with flash_on_cpu(counter):
        assert_trains_as_trl(tmp_path, gradient_checkpointing=True, num_iterations=2, max_steps=3)
    assert counter.frame_count == 2  # the old policy's pass, and the policy's


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "lora"),
    [("qwen2", torch.float32, False), ("mistral", torch.bfloat16, True)],
)
def test_in_bf16_the_gradient_is_as_close_to_fp32_as_trls(name, dtype, lora, tmp_path):
    def gradients(kind, dtype, bf16):
        AcceleratorState._reset_state(reset_partial_state=True)
        model = make_model(name, dtype=torch.bfloat16, hidden_size=64, head_dim=16).to(dtype)
        given = {"peft_config": LoraConfig(r=4, target_modules="all-linear")} if lora else {}
        options = {"use_cpu": False, "bf16": bf16, "max_steps": 1, "gradient_checkpointing": True}
        return train(make_trainer(kind, tmp_path, model, given=given, **options))[0]

    exact = gradients(trl.GRPOTrainer, torch.float32, bf16=False)
    assert update_error(gradients(GRPOTrainer, torch.float32, bf16=False), exact) < 1e-3
    ours, theirs = (gradients(kind, dtype, bf16=True) for kind in (GRPOTrainer, trl.GRPOTrainer))
    assert update_error(ours, exact) < min(0.2, 2 * update_error(theirs, exact))
