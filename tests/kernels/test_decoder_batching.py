"""Rows that retire, prompts that are shared, and a cache that grows within its budget."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlsweep import GraphDecoder
from rlsweep.kernels.decode import runner
from rlsweep.kernels.decode.cache import PAGE_TOKENS, Cache
from rlsweep.kernels.decode.decoder import ROUND_STEPS
from rlsweep.kernels.decode.runner import Runner
from rlsweep.kernels.decode.scheduler import Prompt, Scheduler
from tests.language_models import assert_greedy, left_padded, logits_alone, make_model

PAGE_GIB = PAGE_TOKENS * 2 * 2 * 2 * 12 * 4 / 2**30  # of `make_model()` in fp32
SAMPLED = {"temperature": 1.0, "seed": 5}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def work(monkeypatch):
    """The shape of each step, and the length of each span that is prefilled."""
    seen, step, prefill = SimpleNamespace(shapes=[], spans=[]), Runner.step, Runner.prefill

    def noting_step(self, forward, shape):
        seen.shapes.append(shape)
        return step(self, forward, shape)

    def noting_prefill(self, forward, spans, completions):
        seen.spans += [span.stop - span.start for span in spans]
        return prefill(self, forward, spans, completions)

    monkeypatch.setattr(Runner, "step", noting_step)
    monkeypatch.setattr(Runner, "prefill", noting_prefill)
    return seen


def grouped(lengths, size, device="cpu"):
    """The rows of a group are not side by side."""
    return [part.repeat(size, 1) for part in left_padded(lengths, device)]


def held_pages(decoder):
    return len(decoder._runner.cache.pages)


def assert_logprobs(out, model, batch, atol=2e-4):
    logprobs = logits_alone(model, *batch, out.tokens).log_softmax(2)
    expected = logprobs.gather(2, out.tokens.cpu()[..., None])[..., 0] * out.mask.cpu()
    assert_close(out.logprobs.cpu(), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_that_have_ended_leave_the_batch(work, device):
    model, batch = make_model(device=device), left_padded([4, 9, 2, 3, 5], device)
    assert_greedy(GraphDecoder(model), model, *batch, steps=[1, 30, 2, 13, 2])
    assert [work.shapes[step].slots for step in (2 * ROUND_STEPS, -1)] == [2, 1]
    assert len(work.shapes) == 30


def test_a_limit_does_just_the_work_that_eos_would(work):
    decoder, batch = GraphDecoder(make_model()), left_padded([4, 70, 2, 3])
    free = decoder.generate(*batch, max_new_tokens=70, **SAMPLED).tokens
    eos = next(token for token in free[0].tolist() if not (free == token).any(1).all())
    runs, settings = [], {"max_new_tokens": 70, "eos_token_id": eos}
    for _ in range(2):
        work.shapes.clear()
        out = decoder.generate(*batch, pad_token_id=0, **settings, **SAMPLED)
        runs.append((out.tokens.tolist(), work.shapes.copy()))
        settings = {"max_new_tokens": out.mask.sum(1)}
    assert runs[0] == runs[1]
    assert work.shapes[-1].slots < 4


def test_the_call_ends_soon_after_its_last_row(work):
    decoder, batch = GraphDecoder(make_model()), left_padded([4])
    first = decoder.generate(*batch, max_new_tokens=1).tokens.item()
    decoder.generate(*batch, max_new_tokens=200, eos_token_id=first)
    assert len(work.shapes) <= 1 + 2 * ROUND_STEPS


@pytest.mark.parametrize("device", DEVICES)
def test_a_rows_draws_depend_only_on_the_seed_and_its_index(device):
    decoder, (prompts, mask) = GraphDecoder(make_model(device=device)), left_padded([5] * 4, device)
    alone = decoder.generate(prompts[:2], mask[:2], max_new_tokens=12, **SAMPLED).tokens[1]
    prompts[0] = prompts[3]
    among = decoder.generate(prompts, mask, max_new_tokens=[1, 12, 40, 3], **SAMPLED).tokens
    assert torch.equal(among[1, :12], alone)


def test_without_a_seed_pytorchs_generator_decides():
    decoder, batch, found = GraphDecoder(make_model()), left_padded([5]), []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        found.append(decoder.generate(*batch, max_new_tokens=6, temperature=1).tokens.tolist())
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_equal_prompts_are_prefilled_stored_and_read_once(work, monkeypatch, decoder_device, name):
    monkeypatch.setattr(runner, "MIN_SPARED_BYTES", 0)
    monkeypatch.setattr("rlsweep.kernels.decode.cache.CHUNK_PAGES", 1)
    model, batch = make_model(name, decoder_device), grouped([67, 3], 2, decoder_device)
    batch[0][3], batch[1][3] = batch[0][3].roll(3), batch[1][3].roll(3)  # padded on the other side
    decoder = GraphDecoder(model)
    assert_logprobs(decoder.generate(*batch, max_new_tokens=[3, 1, 2, 3], **SAMPLED), model, batch)
    assert work.spans == [66, 2]
    assert held_pages(decoder) == (2 + 1) + 4
    assert {shape.tiles for shape in work.shapes} == {2}


def test_the_cache_grows_with_the_tokens_drawn_and_release_frees_it(monkeypatch):
    monkeypatch.setattr("rlsweep.kernels.decode.cache.CHUNK_PAGES", 1)
    decoder, batch = GraphDecoder(make_model()), grouped([9], 6)
    decoder.generate(*batch, max_new_tokens=[2] * 5 + [200])
    assert held_pages(decoder) == 1 + 6  # the last row takes the pages that the others leave
    decoder.release()
    assert held_pages(decoder) == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pages", [5, 7])
def test_rows_that_do_not_fit_wait_and_draw_the_same_tokens(work, device, pages):
    model, batch = make_model(device=device), grouped([66, 3], 3, device)
    settings = {"max_new_tokens": [130, 70, 140, 9, 100, 129], "return_logits": [5, 2], **SAMPLED}
    decoder = GraphDecoder(model, cache_gib=pages * PAGE_GIB)
    out = decoder.generate(*batch, **settings)
    assert held_pages(decoder) <= pages
    assert {64, 128} & set(work.spans)  # a row gave up its pages, and was prefilled again
    assert_close(out, GraphDecoder(model).generate(*batch, **settings), atol=2e-4, rtol=0)
    assert_logprobs(out, model, batch)


def test_rows_beyond_the_slots_wait(work, monkeypatch):
    monkeypatch.setattr(runner, "MAX_SLOTS", 2)
    model = make_model()
    assert_greedy(GraphDecoder(model), model, *grouped([5, 2], 3), steps=[9, 2, 5, 1, 9, 3])
    assert max(shape.slots for shape in work.shapes) == 2


def test_a_budget_too_small_for_one_row_is_refused():
    decoder = GraphDecoder(make_model(), cache_gib=2 * PAGE_GIB)
    assert decoder.generate(*left_padded([9]), max_new_tokens=64).mask.all()
    with pytest.raises(ValueError, match=r"cache_gib=.*holds 128 tokens, and one row .* need 192"):
        decoder.generate(*left_padded([9]), max_new_tokens=65)


def test_512_rows_with_a_limit_of_4096_are_scheduled_within_8_gib():
    """The cache has Qwen2.5-1.5B's shape. Nothing is written to it, so it takes no real memory."""
    layers = [SimpleNamespace(attention=SimpleNamespace(kv_heads=2, head_dim=128))] * 28
    cache = Cache(SimpleNamespace(layers=layers, dtype=torch.bfloat16, device="cpu"), 8)
    prompts = [prompt for _ in range(64) for prompt in [Prompt(255)] * 8]
    lengths = np.random.default_rng(0).lognormal(np.log(1500), 0.9, 512).clip(1, 4096).astype(int)
    scheduler, drawn, redone = Scheduler(prompts, 4096, 512, cache), np.zeros(512, int), 0
    while scheduler.has_rows:
        redone += sum(span.stop - span.start for span in scheduler.schedule(16) if span.start)
        held = [page for row in scheduler.running for page in row.pages]
        assert len(set(held)) == len(held)
        scheduler.advance(16)
        drawn[[row.index for row in scheduler.running]] += 16
        scheduler.retire((drawn >= lengths).tolist())
    assert (drawn >= lengths).all()
    assert 7 * 2**30 < sum(page.nbytes for page in cache.pages.values()) <= 8 * 2**30
    assert 0 < redone < lengths.sum() / 2


@pytest.mark.gpu
@pytest.mark.parametrize("has_lora", [False, True])
def test_hundreds_of_rows_in_bf16_pass_through_every_batch_size(work, has_lora):
    """The kernels overlap on a GPU, so a missing wait would show as a call that differs."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
    model = make_model("qwen2", "cuda", torch.bfloat16, max_position_embeddings=1024, **sizes)
    if has_lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
    batch, decoder = grouped([*range(600, 300, -10)], 8, "cuda"), GraphDecoder(model)
    limits = [2 + 150 // (1 + row // 3) + row % 8 * 4 for row in range(240)]
    out = decoder.generate(*batch, max_new_tokens=limits, **SAMPLED)
    assert {shape.slots for shape in work.shapes} >= {256, 192, 128, 64, 32, 4}
    assert {shape.tiles > 0 for shape in work.shapes} == {False, True}
    for _ in range(3):
        decoder.release()
        again = decoder.generate(*batch, max_new_tokens=limits, **SAMPLED)
        assert_close(again, out, atol=0, rtol=0)
    serial = GraphDecoder(model, dependent_launch=False)
    in_series = serial.generate(*batch, max_new_tokens=limits, **SAMPLED)
    assert_logprobs(out, model.float(), batch, atol=0.3)
    assert_logprobs(in_series, model, batch, atol=0.3)
