import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlsweep import fused_grpo_loss
from tests.oracle import (
    assert_close,
    error,
    make_inputs,
    run,
    true_logps,
    truth,
    with_bias,
    with_policies,
)

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo"]


def fused(inputs, **settings):
    return run(lambda given: fused_grpo_loss(**given, **settings).loss, inputs)


def inputs_on(route, lengths, **sizes):
    return make_inputs(lengths, dtype=route.dtype, device=route.device, **sizes)


def test_temperature_divides_the_logits(route):
    inputs = with_policies(inputs_on(route, [5, 8]), temperature=0.7)
    assert_close(fused(inputs, temperature=0.7), truth(inputs, temperature=0.7), route.tolerance)


@pytest.mark.parametrize(("level", "std"), [("token", 2), ("token", 100), ("sequence", 2)])
def test_a_head_with_a_bias_a_scale_and_a_cap(route, level, std):
    head = {"temperature": 0.7, "logit_scale": 0.5, "softcap": std / 2}
    inputs = with_policies(with_bias(inputs_on(route, [5, 8, 3], std=std)), **head)
    inputs["advantages"][2] = 0
    settings = {**head, "importance_level": level}
    assert_close(fused(inputs, **settings), truth(inputs, **settings), route.tolerance)


@pytest.mark.parametrize(("hidden", "vocab"), [(64, 128), (72, 131)])
def test_without_tma(route, hidden, vocab):
    inputs = inputs_on(route, [18, 3], seq_len=18, hidden=hidden, vocab=vocab, std=12)
    found = fused(inputs, tma=False, chunk_tokens=18)
    assert_close(found, truth(inputs), max(route.tolerance, 1e-3))


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize(("level", "beta"), [("token", 0), ("token", 0.3), ("sequence", 0.3)])
def test_advantages_for_each_token_and_the_corrected_kl(route, level, beta, on_policy):
    inputs = inputs_on(route, [5, 8], vocab=100)
    advantages = torch.tensor([2.0, 0.0, -0.5, 1.0], device=route.device).repeat(2, 2)
    inputs["advantages"] = advantages.masked_fill(inputs["mask"] == 0, torch.nan)
    inputs |= {"old_logps": None} if on_policy else {}
    settings = {"importance_level": level, "beta": beta, "use_bias_correction_kl": True}
    settings["loss_type"] = "bnpo"
    assert_close(fused(inputs, **settings), truth(inputs, **settings), route.tolerance)


@pytest.mark.parametrize(("level", "beta"), [("token", 0), ("token", 0.1), ("sequence", 0)])
def test_a_zero_advantage_hides_a_ratio_that_overflows(route, level, beta):
    inputs, settings = (
        inputs_on(route, [5, 8], vocab=100),
        {"importance_level": level, "beta": beta},
    )
    inputs["advantages"][1] = 0
    expected = truth(inputs, **settings)
    inputs["old_logps"][1] = -1000
    assert_close(fused(inputs, **settings), expected, route.tolerance)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_rows_of_one_and_seven_tokens(route, loss_type, level):
    inputs = inputs_on(route, [1, 7])
    settings = {
        "loss_type": loss_type,
        "importance_level": level,
        "beta": 0.1,
        "max_completion_length": 11,
        "num_items_in_batch": 19,
    }
    assert_close(fused(inputs, **settings), truth(inputs, **settings), route.tolerance)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("lengths", [[0, 6], [0, 0]])
def test_fully_masked_rows(route, lengths, loss_type):
    inputs, settings = inputs_on(route, lengths), {"beta": 0.1, "loss_type": loss_type}
    found = fused(inputs, **settings)
    assert_close(found, truth(inputs, **settings), route.tolerance)
    assert not found[1][0].any()
    assert fused_grpo_loss(**inputs, **settings).kl.isfinite()


def test_masked_places_may_hold_anything(route):
    inputs = inputs_on(route, [3, 6])
    expected, masked = truth(inputs, beta=0.1), inputs["mask"] == 0
    inputs["token_ids"][masked] = -100
    for name in ("hidden", "old_logps", "ref_logps"):
        inputs[name][masked] = torch.nan
    assert_close(fused(inputs, beta=0.1), expected, route.tolerance)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_on_policy(route, level):
    inputs = inputs_on(route, [4, 8]) | {"old_logps": None}
    settings = {"importance_level": level}
    assert_close(fused(inputs, **settings), truth(inputs, **settings), route.tolerance)


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("zero_rows", [[1], [0, 1, 2]])
def test_zero_advantages_still_get_logps(route, zero_rows, beta):
    inputs = inputs_on(route, [4, 8, 6])
    inputs["advantages"][zero_rows] = 0
    assert_close(fused(inputs, beta=beta), truth(inputs, beta=beta), route.tolerance)
    hidden = inputs["hidden"].clone().requires_grad_()
    logps = fused_grpo_loss(**inputs | {"hidden": hidden}, beta=beta).logps
    assert error(logps, true_logps(inputs) * inputs["mask"]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_masks_of_any_type_and_length(route, dtype):
    inputs = inputs_on(route, [3, 5], seq_len=530)
    inputs["mask"][:, 7] = 1
    inputs["mask"] = inputs["mask"].to(dtype)
    assert_close(fused(inputs), truth(inputs), route.tolerance)


@pytest.mark.parametrize(("clipped", "vocab"), [(0.3, 100), (0.3, 288), (0.8, 100), (1.0, 288)])
def test_clipped_tokens_are_packed_away(route, clipped, vocab):
    inputs = inputs_on(route, [130], seq_len=130, vocab=vocab)
    chosen = torch.rand(1, 130, generator=torch.Generator().manual_seed(0)) < clipped
    inputs["old_logps"] = true_logps(inputs).float() - chosen.to(route.device).float()
    for _ in range(2):  # the second call launches remembered kernels
        assert_close(fused(inputs, chunk_tokens=100), truth(inputs), route.tolerance)


def test_kl_near_the_reference_is_not_rounding(route):
    inputs = inputs_on(route, [8, 8])
    inputs["ref_logps"] = fused_grpo_loss(**inputs).logps + 2**-7
    assert fused_grpo_loss(**inputs).kl.item() == pytest.approx(2**-15 + 2**-21 / 6, rel=1e-3)


def test_first_chunk_is_evened_out(route):
    inputs = inputs_on(route, [250], seq_len=260, vocab=100)
    assert_close(fused(inputs, chunk_tokens=200), truth(inputs), route.tolerance)


@pytest.mark.parametrize("vocab", [259, 288, 384])
@pytest.mark.parametrize("accumulate_fp32", [False, True])
def test_many_chunks_and_repeated_targets(route, accumulate_fp32, vocab):
    inputs = inputs_on(route, [40, 23], seq_len=40, hidden=40, vocab=vocab)
    inputs["token_ids"][:, ::2] = vocab - 1
    inputs = with_policies(inputs)
    found = fused(inputs, chunk_tokens=20, accumulate_fp32=accumulate_fp32)
    assert_close(found, truth(inputs), route.tolerance)


@pytest.mark.parametrize("std", [12, 60, 300])
def test_targets_far_below_the_largest_logit(route, std):
    inputs = inputs_on(route, [8, 8], std=std)
    assert true_logps(inputs).min() < -3 * std
    assert_close(fused(inputs), truth(inputs), max(route.tolerance, 1e-3))


def test_confident_targets_keep_their_small_gradient(route):
    inputs = inputs_on(route, [8, 8], std=1)
    aligned = inputs["weight"][inputs["token_ids"]].float()
    inputs["hidden"] = (25 * aligned / aligned.square().sum(-1, keepdim=True)).to(route.dtype)
    inputs = with_policies(inputs)
    assert true_logps(inputs).min() > -1e-2
    assert_close(fused(inputs), truth(inputs), route.tolerance)


def test_nan_in_a_counted_token_reaches_the_loss(route):
    inputs = inputs_on(route, [8, 8])
    inputs["hidden"][1, 3, 0] = torch.nan
    assert fused(inputs)[0].isnan()


def test_sliced_and_int32_inputs(route):
    inputs = inputs_on(route, [9, 5], seq_len=9)
    inputs = {k: v[:, 1:] if k not in ("weight", "advantages") else v for k, v in inputs.items()}
    inputs["token_ids"] = inputs["token_ids"].int()
    inputs["weight"] = inputs["weight"].T.contiguous().T
    assert_close(fused(inputs), truth(inputs), route.tolerance)


def test_logged_figures(route):
    inputs = inputs_on(route, [5, 8])
    out = fused_grpo_loss(**inputs)
    kept, logps = inputs["mask"].bool(), true_logps(inputs)
    ratio, positive = (logps - inputs["old_logps"]).exp(), inputs["advantages"][:, None] > 0
    clipped = torch.where(positive, ratio > 1.2, ratio < 0.8)[kept].double().mean()
    gap = (inputs["ref_logps"] - logps)[kept]
    assert 0 < out.clip_fraction.item() == pytest.approx(clipped.item())
    assert out.kl.item() == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-3)


def test_fp16_with_a_loss_scale(route):
    inputs = make_inputs([5, 8], dtype=torch.float16, device=route.device, std=6)
    scaled = run(lambda given: 1024 * fused_grpo_loss(**given).loss, inputs)
    assert_close([part.double() / 1024 for part in scaled], truth(inputs), 2e-3)


@given(
    lengths=st.lists(st.integers(0, 8), min_size=1, max_size=4),
    vocab=st.integers(2, 5000),
    chunk_tokens=st.sampled_from([None, 1, 5]),
    settings=st.fixed_dictionaries(
        {
            "loss_type": st.sampled_from(LOSS_TYPES),
            "importance_level": st.sampled_from(["token", "sequence"]),
            "beta": st.sampled_from([0.0, 0.3]),
            "epsilon_high": st.sampled_from([0.2, 0.9]),
        }
    ),
)
def test_any_shape_and_setting(lengths, vocab, chunk_tokens, settings):
    inputs = make_inputs(lengths, hidden=5, vocab=vocab)
    found = fused(inputs, chunk_tokens=chunk_tokens, **settings)
    assert_close(found, truth(inputs, **settings), 1e-3)


@pytest.mark.parametrize("std", [2, 40])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_gradients_are_as_accurate_as_eager(device, std):
    inputs = make_inputs([256], 256, 64, 3000, torch.bfloat16, device, std) | {"old_logps": None}

    def eager(given):
        logits = (given["hidden"] @ given["weight"].T).float()
        logps = logits.log_softmax(-1).gather(-1, given["token_ids"][..., None])
        return -(logps - logps.detach()).exp().mean()

    results = (fused(inputs, chunk_tokens=32)[1:], run(eager, inputs)[1:], truth(inputs)[1:])
    for ours, theirs, exact in zip(*results, strict=True):
        assert error(ours, exact) <= 1.1 * error(theirs, exact)


@pytest.mark.parametrize("chunk_tokens", [None, 16384])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_last_row_past_two_to_the_31_logits(device, chunk_tokens):
    if device == "cpu" and chunk_tokens:
        pytest.skip("one chunk would take 10 GiB")
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 1e-2)
    last = make_inputs([1], 1, 8, 151936, dtype, device) | {"old_logps": None, "ref_logps": None}
    hidden = torch.randn(1, 16384, 8, generator=torch.Generator().manual_seed(1)).to(last["hidden"])
    hidden[:, -1:] = last["hidden"]
    grid = {name: last[name].expand(1, 16384) for name in ("token_ids", "mask")}
    inputs = last | grid | {"hidden": hidden.requires_grad_()}
    out = fused_grpo_loss(**inputs, chunk_tokens=chunk_tokens)
    out.loss.backward()
    assert error(out.logps[:, -1:], true_logps(last)) < 1e-4
    assert error(hidden.grad[:, -1:].double() * 16384, truth(last)[1]) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("major", ["batch", "position", "feature"])
def test_strides_past_two_to_the_31(major):
    inputs = make_inputs([2, 2], 2, 8, 300, torch.bfloat16, "cuda")
    strides = {"batch": (2**31, 8, 1), "position": (8, 2**31, 1), "feature": (2, 1, 2**29)}[major]
    hidden = torch.empty_strided((2, 2, 8), strides, dtype=torch.bfloat16, device="cuda")
    found = fused(inputs | {"hidden": hidden.copy_(inputs["hidden"])}, chunk_tokens=2)
    assert_close(found, truth(inputs), 1e-2)


@pytest.mark.gpu
def test_a_scaled_gradient_of_more_than_two_to_the_31_values():
    last = make_inputs([1], 1, 2048, 300, torch.bfloat16, "cuda")
    last |= {"old_logps": None, "ref_logps": None}
    positions = 2**20 + 1
    inputs = dict(last)
    for name in ("hidden", "token_ids", "mask"):
        inputs[name] = last[name].new_zeros(1, positions, *last[name].shape[2:])
        inputs[name][:, -1:] = last[name].detach()
    loss = fused_grpo_loss(**inputs | {"hidden": inputs["hidden"].requires_grad_()}).loss
    (gradient,) = torch.autograd.grad(4 * loss, inputs["hidden"])
    assert error(gradient[:, -1:] / 4, truth(last)[1]) < 1e-2
