"""The path of 16-bit training on a GPU: FlashAttention inside compiled layers."""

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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("lengths", "window"), [("long", None), ("long", 3), ("single", None)])
def test_flash_attention_agrees_with_plain_attention(device, lengths, window):
    rows = [Row(np.arange(prompt), np.arange(new)) for prompt, new in LENGTHS[lengths]]
    pack = Pack(rows, 200, torch.device(device))
    source, tokens = torch.Generator().manual_seed(0), pack.tokens.shape[1]
    *parts, grad = (
        torch.randn(1, tokens, heads, 64, generator=source).to(device, torch.bfloat16)
        for heads in (6, 2, 2, 6)
    )

    def results(dtype, use_flash):
        inputs = [part.to(dtype).transpose(1, 2).requires_grad_() for part in parts]
        out, _ = attention.attend(
            None, *inputs, None, pack=pack, use_flash=use_flash, scaling=0.2, sliding_window=window
        )
        return out, *torch.autograd.grad(out, inputs, grad.to(dtype))

    with flash_on_cpu():
        flash = results(torch.bfloat16, use_flash=True)
    for part, expected in zip(flash, results(torch.float32, use_flash=False), strict=True):
        assert_close(part.float(), expected, atol=0.02 * expected.abs().max().item(), rtol=0)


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
