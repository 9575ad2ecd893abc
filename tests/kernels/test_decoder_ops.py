"""The Triton kernels against plain PyTorch in fp32, at sizes that span several blocks."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.batch import Batch, cut_tiles, page_tables
from rlsweep.kernels.decode.cache import Cache, count_pages
from rlsweep.kernels.decode.completions import ENDED, RUNNING, Completions, Slots
from rlsweep.kernels.decode.sampling import Sampling, last_within
from rlsweep.kernels.decode.scheduler import Prompt, Row
from rlsweep.kernels.decode.weights import Attention, Linear, Lora, Norm, Projection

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


def projection(noise, widths, inputs, biased=False, rank=0):
    linears = (
        Linear(noise(n, inputs) * inputs**-0.5, noise(n) if biased else None) for n in widths
    )
    lora = rank and Lora(
        noise(rank, inputs) * inputs**-0.5, noise(sum(widths), rank) / rank**0.5 / 2
    )
    return Projection(tuple(linears), lora or None)


@pytest.mark.parametrize(
    ("rows", "widths", "biased", "rank"),
    [
        (1, [70], False, 0),
        (17, [130, 24, 64], True, 80),
        (3, [64, 8, 8], False, 16),
        (65, [8, 8, 8], True, 48),
        (200, [70], False, 16),
    ],
)
def test_project(noise, rows, widths, biased, rank):
    arguments = (noise(rows, 792), projection(noise, widths, 792, biased, rank))
    parts = triton_ops.project(*arguments, projection(noise, [300] * (1 + biased), 70))
    assert_near(parts.sum(0), torch_ops.project(*in_fp32(*arguments))[0], arguments[0].dtype)
    assert len(parts) > 1 or rows > 64


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize(("rows", "biased", "rank"), [(5, False, 0), (5, True, 0), (200, True, 32)])
def test_expand(noise, activation, rows, biased, rank):
    widths = [100] * (1 if activation == "relu" else 2)
    x, up = noise(rows, 300) / 2, projection(noise, widths, 300, biased, rank)
    expected = torch_ops.expand(*in_fp32(x, up), activation)
    assert_near(triton_ops.expand(x, up, activation), expected, x.dtype)


@pytest.mark.parametrize("rows", [3, 20, 65])
def test_the_head_is_not_activated(noise, rows):
    arguments = (noise(rows, 300), projection(noise, [100], 300))
    expected = torch_ops.linear(*in_fp32(*arguments))
    assert_near(triton_ops.head(*arguments), expected, arguments[0].dtype)


@pytest.mark.parametrize("rows", [3, 130])
def test_an_fp32_head_is_not_rounded_to_16_bits(noise, rows):
    x, head = noise(rows, 300), Linear(torch.randn(100, 300, device=DEVICE) / 17, None)
    assert_near(triton_ops.head(x, Projection((head,))), x.float() @ head.weight.T, torch.float32)


@pytest.mark.parametrize(
    ("centred", "parts", "is_gemma"),
    [(False, 0, False), (True, 0, False), (True, 1, False), (False, 3, False), (False, 3, True)],
)
def test_add_norm(noise, centred, parts, is_gemma):
    norm = Norm(noise(80), noise(80) if centred else None, 0.1, centred, float(is_gemma))
    parts_norm = norm._replace(weight=noise(80)) if is_gemma else None
    arguments = (noise(3, 80) + 1, noise(parts, 3, 80).float() if parts else None, norm, parts_norm)
    plain, dtype = in_fp32(*arguments), norm.weight.dtype
    expected = torch_ops.add_norm(*plain, torch.float32)
    assert_near(triton_ops.add_norm(*arguments, dtype), expected, dtype)
    assert_near(arguments[0], plain[0], dtype)


def attention_of(noise, heads, kv_heads, head_dim, window):
    """With as many key heads as heads it is OPT's, which has no norms and no RoPE."""
    norms, rotations = None, {}
    if heads != kv_heads:
        angles = noise(700, head_dim // 2).float().repeat(1, 2)
        rotations[None] = torch.stack([angles.cos(), angles.sin()])
        query, key = noise(2, head_dim) / 9
        key = key.float() if window else key  # A trainer may keep only one of them in fp32.
        norms = tuple(Norm(gain, None, 0.1, False, 1.0) for gain in (query, key))
    return Attention(1, heads, kv_heads, head_dim, head_dim**-0.5, norms, window), rotations


def filled_cache(attention, stored, source, dtype):
    """For rows of (prompt length, own tokens). Whatever they have not stored is NaN."""
    layers = [SimpleNamespace(attention=attention)] * 2
    cache = Cache(SimpleNamespace(layers=layers, dtype=dtype, device=DEVICE), None)

    def fill(tokens, spare):
        addresses = cache.take(count_pages(tokens + spare))
        for number, address in enumerate(addresses):
            count = min(64, max(0, tokens - 64 * number))
            cache.pages[address].fill_(torch.nan)[:, :, :, :count] = source[:, :, :, :count]
            cache.pages[address][:, 1] += number / 2  # so that no two pages have the same values
        return addresses

    prompts = {length: Prompt(length, fill(length, 0)) for length, _ in stored}
    return cache, [Row(0, prompts[length], own, fill(own, 70)) for length, own in stored]


def assert_same_attention(noise, attention, rotations, stored, parts, layout, run):
    source = noise(2, 2, attention.kv_heads, 64, attention.head_dim) / 2
    results = []
    for ops, dtype in ((triton_ops, source.dtype), (torch_ops, torch.float32)):
        cache, rows = filled_cache(attention, stored, source, dtype)
        arrays = layout | {"prompt_lengths": [length for length, _ in stored]}
        arrays["tables"] = page_tables(rows, 16)
        fields = {
            name: value if isinstance(value, int) else torch.tensor(value, device=DEVICE)
            for name, value in arrays.items()
        }
        given = (parts, attention) if ops is triton_ops else in_fp32(parts, attention)
        out = run(ops, *given, Batch(cache, rotations, **fields))
        pages = [cache.pages[page] for row in rows for page in row.pages]
        results.append((out[fields["positions"] >= 0], torch.stack(pages).nan_to_num(9)))
    for pair in zip(*results, strict=True):
        assert_near(*pair, source.dtype)


@pytest.mark.parametrize(
    ("stored", "shape", "window"),
    [
        ([(0, 0), (64, 0), (70, 185)], (6, 1, 128), 0),  # split, with some splits empty
        ([(70, 64), (70, 3), (70, 9), (5, 63)], (3, 3, 80), 20),  # not split
        ([(600, 2), (600, 70)], (18, 1, 20), 400),  # the prompt is split too
        ([(64, 63), (64, 64)], (14, 2, 64), 0),  # the new token ends or starts a split
    ],
)
@pytest.mark.parametrize("way", ["few", "many", "tiled", "tiled_whole"])
def test_attend(noise, monkeypatch, way, stored, shape, window):
    if way != "few":
        monkeypatch.setattr("rlsweep.kernels.decode.triton_attention.FEW_SCANS", 0)
    if way == "tiled_whole":  # a row's program then merges the prompt's splits itself
        monkeypatch.setattr("rlsweep.kernels.decode.triton_attention.MAX_ROW_SPLITS", 1)
    attention, rotations = attention_of(noise, *shape, window)
    stored = [*stored, stored[-1]]  # it is idle
    positions = [length + own for length, own in stored[:-1]] + [-1]
    runs = np.unique([-length for length, _ in stored], return_counts=True)[1].tolist()
    runs = runs if stored[0][0] else runs[::-1]
    tiles = [*cut_tiles(runs, 2), (0, 0)] if "tiled" in way else []
    layout = {"positions": positions, "owners": range(len(stored)), "tiles": tiles}
    layout |= {"tile_tokens": 2, "longest_prompt": 1024}
    parts = noise(2, len(stored), (shape[0] + 2 * shape[1]) * shape[2]).float() / 2

    def run(ops, *arguments):
        return ops.attend(*arguments)

    assert_same_attention(noise, attention, rotations, stored, parts, layout, run)


@pytest.mark.parametrize(
    ("shape", "window"), [((6, 2, 128), 0), ((3, 3, 80), 20), ((2, 1, 256), 0)]
)
def test_attend_to_spans_that_continue_what_is_stored(noise, shape, window):
    attention, rotations = attention_of(noise, *shape, window)
    stored, counts = [(70, 60), (0, 0)], [9, 23]
    layout = {
        "positions": [*range(130, 139), *range(23)],
        "owners": np.repeat([0, 1], counts),
        "tiles": cut_tiles(counts, 10),
        "tile_tokens": 10,
    }
    parts = noise(1, sum(counts), (shape[0] + 2 * shape[1]) * shape[2])

    def run(ops, *arguments):
        ops.store(*arguments)
        return ops.attend_stored(*arguments)

    assert_same_attention(noise, attention, rotations, stored, parts, layout, run)


SAMPLINGS = [
    Sampling(),
    Sampling(0.7),
    Sampling(1, 5),
    Sampling(2, 0, 0.6),
    Sampling(1, 40, 0.9),
    Sampling(1.5, min_p=0.1),
    Sampling(1.5, 0, 0.99, 0.05),
]


def about_to_draw(rows, sampling, limit=4, eos=()):
    prompts = [np.arange(row, 5000, 100) for row in range(rows)] if rows < 99 else [[0]] * rows
    seed = 0 if sampling.temperature else None
    completions = Completions(prompts, [limit] * rows, eos, seed, torch.device(DEVICE))
    each = torch.arange(rows, device=DEVICE)
    return Slots(each.flip(0), each * 0, each + 7), completions


@pytest.mark.parametrize("sampling", [*SAMPLINGS, Sampling(1, 0, 0.8, repetition_penalty=2.0)])
def test_draw(noise, sampling):
    logits = 3 * noise(5, 5000)
    logits[0, :2048] = -torch.inf
    logits[1, -1] = 40
    logits[2, 2:5000:100] += 9  # these are in its prompt
    slots, completions = about_to_draw(5, sampling, eos=[4999])
    slots.positions[3] = -1
    completions.lengths += torch.tensor([3, 2, 2, 0, 1], device=DEVICE)
    plain_slots, plain = deepcopy((slots, completions))
    triton_ops.draw(logits, slots, completions, sampling)
    torch_ops.draw(logits, plain_slots, plain, sampling)
    assert_close((slots, vars(completions)), (plain_slots, vars(plain)), atol=1e-4, rtol=0)
    assert completions.states.tolist() == [ENDED, RUNNING, RUNNING, ENDED, RUNNING]


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95])
def test_top_p_keeps_the_tokens_that_sorting_would(noise, top_p):
    from rlsweep.kernels.decode.triton_nucleus import nucleus

    scores = 2 * noise(3, 2500)
    scores[1:] -= scores.new_tensor([[20], [5]])
    ranked = scores.double().sort(descending=True).values
    expected = scores >= last_within(ranked, (ranked * 0.8).softmax(1), top_p)[:, None]
    for search in (nucleus, torch_ops.nucleus):
        assert torch.equal(scores >= search(scores, 0.8, top_p)[:, None], expected)


@pytest.mark.parametrize("ops", [torch_ops, triton_ops])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_the_extreme_draws_are_allowed_tokens(ops, uniform):
    torch.manual_seed(0)
    logits, sampling = torch.randn(4, 5000, device=DEVICE), Sampling(1, top_k=3)
    slots, completions = about_to_draw(4, sampling)
    completions.uniforms.fill_(uniform)
    ops.draw(logits, slots, completions, sampling)
    allowed = logits.topk(3).indices
    assert torch.equal(slots.tokens, allowed.amax(1) if uniform else allowed.amin(1))


@pytest.mark.parametrize("sampling", SAMPLINGS[1:])
def test_draws_follow_transformers_distribution(sampling):
    torch.manual_seed(0)
    rows, logits = 4000, 2 * torch.randn(1, 60, device=DEVICE)
    slots, completions = about_to_draw(rows, sampling)
    completions.uniforms[:, 0] = (torch.arange(rows) + 0.5) / rows
    torch_ops.draw(logits.expand(rows, -1), slots, completions, sampling)
    kept = TopKLogitsWarper(sampling.top_k or 60)(None, logits / sampling.temperature)
    kept = MinPLogitsWarper(sampling.min_p)(None, TopPLogitsWarper(sampling.top_p)(None, kept))
    chances = kept.softmax(1)[0]
    assert_close(slots.tokens.bincount(minlength=60) / rows, chances, atol=1 / rows, rtol=0)
