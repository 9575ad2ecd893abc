import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from rlsweep import fused_grpo_loss, fused_logprobs
from tests.oracle import assert_close, error, make_inputs, run, true_logits, truth, with_bias

HEAD = {"temperature": 0.7, "logit_scale": 0.5, "softcap": 3.0}


def ours(given, **settings):
    tensors = (given[name] for name in ("hidden", "weight", "token_ids", "mask"))
    return fused_logprobs(*tensors, bias=given.get("bias"), **settings)


def exact(given, **head):
    logps = true_logits(given, **head).log_softmax(-1)
    chosen = logps.gather(-1, given["token_ids"][..., None])[..., 0]
    return chosen * given["mask"], -(logps.exp() * logps).sum(-1) * given["mask"]


def total(results, shares=(1, 1)):
    """Each token has its own upstream gradients, of both signs, and some are zero."""
    cycle = torch.arange(results[0].numel(), device=results[0].device).view_as(results[0])
    upstreams = cycle % 4 - 1, cycle % 3 - 1
    return sum(
        (r * u).sum() for r, u, share in zip(results, upstreams, shares, strict=True) if share
    )


def assert_right(inputs, tolerance, head, shares=(1, 1), **options):
    results = []

    def loss_of(given):
        results.extend(ours(given, **head, **options))
        return total(results, shares)

    found = run(loss_of, inputs)
    assert [result.dtype for result in results] == [torch.float32] * 2
    assert_close(results, exact(inputs, **head), max(1e-4, tolerance / 10))
    expected = run(lambda given: total(exact(given, **head), shares), inputs, torch.float64)
    assert_close(found[1:], expected[1:], tolerance)


def inputs_on(route, lengths, **sizes):
    return make_inputs(lengths, dtype=route.dtype, device=route.device, **sizes)


@pytest.mark.parametrize("shares", [(1, 0), (0, 1)], ids=["logps", "entropy"])
def test_a_plain_head(route, shares):
    assert_right(inputs_on(route, [5, 8]), route.tolerance, {}, shares)


@pytest.mark.parametrize("tma", [True, False])
def test_a_bias_a_scale_and_a_cap_in_several_chunks(route, tma):
    inputs = with_bias(inputs_on(route, [7, 12], seq_len=12, hidden=40, vocab=257))
    inputs["token_ids"][:, ::2] = 256  # alone in its tile
    assert_right(inputs, route.tolerance, HEAD, chunk_tokens=10, tma=tma)


@pytest.mark.parametrize(
    ("head", "std", "shares"), [(HEAD, 3, (1, 0)), ({}, 60, (1, 0)), ({}, 3, (1, 1))]
)
def test_kept_logits_give_the_same_results(route, head, std, shares):
    inputs = with_bias(inputs_on(route, [7, 12], seq_len=12, vocab=257, std=std))
    tolerance = max(route.tolerance, 1e-3 * (std > 40))
    assert_right(inputs, tolerance, head, shares, keep_logits=True, chunk_tokens=10)


@pytest.mark.parametrize("lengths", [[5, 8], [0, 0]])
def test_kept_logits_with_no_slope_give_no_gradient(route, lengths):
    inputs = with_bias(inputs_on(route, lengths, vocab=100))
    _, *gradients = run(lambda given: 0 * ours(given, keep_logits=True).logps.sum(), inputs)
    assert [gradient.any().item() for gradient in gradients] == [False] * 3


def test_kept_logits_outlast_other_calls_and_go_with_the_first_backward_pass(route):
    inputs = inputs_on(route, [5, 8], vocab=100)
    hidden = inputs["hidden"].requires_grad_()
    logps = ours(inputs, keep_logits=True).logps
    ours(inputs_on(route, [2, 1], vocab=100))
    kept = weakref.ref(logps.grad_fn.next_functions[0][0].head)
    first, second = (torch.autograd.grad(logps.sum(), hidden, retain_graph=True) for _ in range(2))
    assert kept() is None
    assert_close(first, [second[0].double()], route.tolerance)


def test_a_vocabulary_of_many_blocks(route, monkeypatch):
    monkeypatch.setattr("rlsweep.kernels.grpo.torch_workspace.VOCAB_BLOCK", 128)
    monkeypatch.setattr("rlsweep.kernels.grpo.triton_workspace.PART_BLOCK", 2)
    assert_right(inputs_on(route, [8], vocab=600), route.tolerance, {})


def test_targets_far_below_the_largest_logit(route):
    assert_right(inputs_on(route, [8], std=60), max(route.tolerance, 1e-3), {})


def test_confident_targets_keep_their_small_entropy(route):
    inputs = inputs_on(route, [8], std=1)
    aligned = inputs["weight"][inputs["token_ids"]].float()
    inputs["hidden"] = (30 * aligned / aligned.square().sum(-1, keepdim=True)).to(route.dtype)
    assert exact(inputs)[1].max() < 1e-2
    assert_right(inputs, route.tolerance, {})


def test_fp16(route):
    assert_right(make_inputs([8], dtype=torch.float16, device=route.device, std=6), 2e-3, {})


@pytest.mark.parametrize("lengths", [[0, 5], [0, 0]])
def test_masked_places_may_hold_anything(route, lengths):
    inputs = with_bias(inputs_on(route, lengths, vocab=100))
    expected, masked = run(lambda given: total(exact(given)), inputs), inputs["mask"] == 0
    inputs["token_ids"][masked], inputs["hidden"][masked] = -100, torch.nan
    poison = torch.where(masked, torch.nan, 1.0)

    def loss_of(given):
        results = ours(given)
        assert not any(result[masked].any() for result in results)
        return total([result * poison for result in results])

    assert_close(
        run(loss_of, inputs)[1:], [part.double() for part in expected[1:]], route.tolerance
    )


@pytest.mark.parametrize("shape", [(), (0,), (6,), (2, 0), (2, 1, 3)])
def test_any_leading_shape_and_no_mask(shape):
    hidden, weight = torch.randn(*shape, 8), torch.randn(20, 8)
    inputs = {"hidden": hidden, "weight": weight, "token_ids": torch.randint(20, shape), "mask": 1}
    found = fused_logprobs(hidden, weight, inputs["token_ids"].int(), entropy=False)
    assert found.entropy is None and found.logps.shape == shape
    assert error(found.logps, exact(inputs)[0]) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_returns_gradients_in_the_leaves_type(device):
    inputs = with_bias(make_inputs([5, 8], device=device))

    def loss_of(given):
        with torch.autocast(device, torch.bfloat16):
            return total(ours(given))

    found = run(loss_of, inputs)[1:]
    expected = run(lambda given: total(exact(given)), inputs, torch.float64)[1:]
    assert {gradient.dtype for gradient in found} == {torch.float32}
    assert_close(found, expected, 3e-2)
    assert error(found[0], expected[0]) > 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"tma": False}, {"keep_logits": True}], ids=str)
def test_a_real_heads_size(options):
    inputs = make_inputs([1100, 700], 1100, 1536, 151936, torch.bfloat16, "cuda")
    assert_right(inputs, 1e-2, {}, (1, 0), chunk_tokens=1024, **options)


def count_gemms(monkeypatch, step, inputs):
    """Over the whole vocabulary, in PyTorch and in Triton, as a multiple of one GEMM's FLOPs."""
    from rlsweep.kernels.grpo import triton_workspace

    launched, launch = [], triton_workspace.launch

    def noting(kernel, *arguments, **options):
        launched.append(kernel)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(triton_workspace, "launch", noting)
    # PyTorch counts no GEMM that works in place.
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **keywords: 2 * a.numel() * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        step()
    one = 2 * inputs["hidden"].numel() * len(inputs["weight"])
    return counter.get_total_flops() / one + launched.count(triton_workspace.exp_gemm)


@pytest.mark.parametrize(
    ("trained", "gemms"), [([], 1), (["hidden"], 3), (["hidden", "weight", "bias"], 4)]
)
def test_the_number_of_gemms(route, monkeypatch, trained, gemms):
    """The targets lie so far below the largest logits that the loss would repeat its first GEMM."""
    inputs = with_bias(inputs_on(route, [8], vocab=100, std=60))
    for name in trained:
        inputs[name].requires_grad_()

    def step():
        logps, entropy = ours(inputs)
        if trained:
            (logps + entropy).sum().backward()

    assert count_gemms(monkeypatch, step, inputs) == pytest.approx(gemms, abs=0.05)


@pytest.mark.parametrize(("trained", "gemms"), [(["hidden"], 1), (["hidden", "weight"], 2)])
def test_with_kept_logits_the_backward_pass_takes_a_gemm_a_matrix(
    route, monkeypatch, trained, gemms
):
    inputs = inputs_on(route, [8], vocab=100)
    for name in trained:
        inputs[name].requires_grad_()
    loss = ours(inputs, keep_logits=True).logps.sum()
    assert count_gemms(monkeypatch, loss.backward, inputs) == pytest.approx(gemms, abs=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": torch.ones(16).long()}, r"token_ids must be \[2, 8\]"),
        ({"mask": torch.ones(8, 2)}, r"mask must be \[2, 8\]"),
        ({"weight": torch.ones(32, 300)}, r"hidden must be \[..., H\] and weight \[V, H\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        ours(make_inputs([5, 8]) | change)


def sharded_rank(rank, store):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    # The ranks have different tokens, and no even share of the vocabulary.
    batches = [with_bias(make_inputs(lengths, vocab=101)) for lengths in ([5, 8], [2, 0])]
    cases = [
        (lambda given: total(ours(given)), lambda b: run(lambda given: total(exact(given)), b)),
        (lambda given: fused_grpo_loss(**given).loss, truth),
    ]
    for loss_of, solve in cases:
        head = torch.nn.Linear(32, 101)
        head.load_state_dict({name: batches[0][name] for name in ("weight", "bias")})
        fully_shard(head, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        loss_of(batches[rank] | dict(head.named_parameters())).backward()
        means = [(a + b).double() / 2 for a, b in zip(*map(solve, batches), strict=True)]
        assert all(part.grad.placements == part.placements for part in head.parameters())
        assert_close([part.grad.full_tensor() for part in head.parameters()], means[2:], 1e-4)
    dist.destroy_process_group()


def test_a_head_sharded_by_fsdp2_gets_the_ranks_mean_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(sharded_rank, (str(tmp_path / "store"),), nprocs=2)
