"""`GraphDecoder`'s arguments and results."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlsweep import GraphDecoder
from tests.language_models import assert_greedy, left_padded, logits_alone, make_model


def test_padding_may_be_anywhere_and_hold_anything(monkeypatch):
    monkeypatch.setattr("rlsweep.kernels.decode.runner.PREFILL_TOKENS", 4)  # prompts are cut
    model, (prompts, _) = make_model(), left_padded([6] * 3)
    mask = torch.tensor([[1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1], [0, 1, 1, 1, 1, 1]])
    assert_greedy(GraphDecoder(model), model, prompts.where(mask == 1, -100), mask)


def test_later_calls_give_the_new_answer(decoder_device):
    model = make_model(device=decoder_device, num_hidden_layers=1)
    decoder, batch = GraphDecoder(model), left_padded([9, 5], decoder_device)
    first = assert_greedy(decoder, model, *batch)
    kept = first.tokens.clone()
    assert_greedy(decoder, model, *left_padded([3, 4], decoder_device, seed=1))
    assert torch.equal(first.tokens, kept)

    model(batch[0], labels=batch[0]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.equal(assert_greedy(decoder, model, *batch).tokens, kept)

    for tensor in model.parameters():  # as after offloading: new addresses
        tensor.data = tensor.data.flip(0)
    assert_greedy(decoder, model, *batch)


def test_other_rows_and_longer_prompts_get_new_buffers(monkeypatch):
    monkeypatch.setattr("rlsweep.kernels.decode.runner.MIN_POSITIONS", 8)
    model = make_model()
    decoder = GraphDecoder(model)
    decoder.prepare(2, 8)
    for lengths in ([4, 4], [5, 2, 1], [130, 2, 1]):
        assert_greedy(decoder, model, *left_padded(lengths))
    decoder.release()
    assert_greedy(decoder, model, *left_padded([4]))


def test_no_weight_is_copied():
    model = make_model(hidden_size=1024, num_attention_heads=64, num_key_value_heads=8)
    decoder = GraphDecoder(model, cache_gib=2**-11)
    decoder.prepare(1, 4)
    with torch.profiler.profile(profile_memory=True) as profiler:
        decoder.generate(*left_padded([2]), max_new_tokens=2)
    largest = max(event.self_cpu_memory_usage for event in profiler.events())
    assert 0 < largest < model.model.layers[0].mlp.up_proj.weight.nbytes


@pytest.mark.parametrize("pad", [None, 7])
def test_rows_stop_at_their_first_eos(pad):
    decoder, batch = GraphDecoder(make_model()), left_padded([4, 4])
    free = decoder.generate(*batch, max_new_tokens=5, temperature=1, seed=0)
    ends = [int(free.tokens[0, 1]), int(free.tokens[1, 3])]
    out = decoder.generate(
        *batch, max_new_tokens=5, temperature=1, seed=0, eos_token_id=ends, pad_token_id=pad
    )
    assert out.mask.tolist() == [[True, True, False, False], [True] * 4]
    assert out.tokens[0].tolist() == [*free.tokens[0, :2], *[pad or ends[0]] * 2]
    assert torch.equal(out.logprobs, free.logprobs[:, :4] * out.mask)


def test_eos_defaults_to_the_models_own():
    model, batch = make_model(), left_padded([4])
    first = GraphDecoder(model).generate(*batch, max_new_tokens=1).tokens.item()
    model.generation_config.eos_token_id = first
    decoder = GraphDecoder(model)
    assert decoder.generate(*batch, max_new_tokens=200).tokens.tolist() == [[first]]
    assert decoder.generate(*batch, max_new_tokens=3, eos_token_id=[]).mask.sum() == 3


def test_a_seed_decides_the_draws(decoder_device):
    model = make_model(device=decoder_device, num_hidden_layers=1)
    decoder, (prompt, _) = GraphDecoder(model), left_padded([5], decoder_device)
    prompts = prompt.expand(2, -1)
    settings = {"max_new_tokens": 4, "temperature": 1.5, "top_k": 50, "top_p": 0.95}
    first, again, other = (decoder.generate(prompts, seed=s, **settings) for s in (3, 3, 4))
    assert torch.equal(first.tokens, again.tokens)
    assert not torch.equal(first.tokens, other.tokens)
    assert not torch.equal(*first.tokens)
    expected = logits_alone(model, prompts, torch.ones_like(prompts), first.tokens) / 1.5
    expected = expected.log_softmax(2).gather(2, first.tokens.cpu()[..., None])[..., 0]
    assert_close(first.logprobs.cpu(), expected, atol=2e-4, rtol=0)


def test_outputs_serve_a_trainer_whatever_its_modes():
    model, batch = make_model().train(), left_padded([4])
    decoder = GraphDecoder(model)
    with torch.inference_mode():
        tokens = decoder.generate(*batch, max_new_tokens=3).tokens
    assert torch.equal(assert_greedy(decoder, model, *batch).tokens, tokens)
    model(tokens, labels=tokens).loss.backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_new_tokens": 253}, "prompt of 4 tokens, that is beyond the model's 256 positions"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_k": -1}, "top_k=-1"),
        ({"top_k": 2.5}, "top_k=2.5"),
        ({"top_p": 0}, "top_p=0"),
        ({"min_p": 1.5}, "min_p=1.5"),
        ({"repetition_penalty": 0}, "repetition_penalty=0"),
        ({"max_new_tokens": [2, 2]}, "max_new_tokens: must be one number, or one for each"),
        ({"max_new_tokens": [0]}, "max_new_tokens=0"),
        ({"max_new_tokens": 2.5}, "max_new_tokens: must be integers"),
        ({"return_logits": [1]}, "return_logits: rows must be from 0 to 0"),
        ({"eos_token_id": "end"}, "eos_token_id: must be integers"),
        ({"pad_token_id": [1, 2]}, "must be one id"),
        ({"input_ids": [[1], [1, 2]]}, "input_ids: must be integers, in rows of one length"),
        ({"input_ids": torch.ones(1, 4)}, "input_ids: must be integers, not float32"),
        ({"input_ids": torch.ones(4).long()}, "input_ids: must be token ids"),
        ({"input_ids": torch.full((1, 4), 200)}, "input_ids: must be from 0 to 199"),
        ({"attention_mask": torch.zeros(1, 4)}, "leaves a row with no prompt"),
        ({"attention_mask": torch.ones(1, 5)}, "attention_mask: has shape"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"input_ids": torch.ones(1, 4).long(), "max_new_tokens": 2} | changes
    with pytest.raises(ValueError, match=message):
        GraphDecoder(make_model()).generate(**arguments)


def test_the_last_position_can_be_used():
    model = make_model("opt")
    assert_greedy(GraphDecoder(model), model, *left_padded([253]))


@pytest.mark.parametrize("option", [{"cache_gib": 0}, {"dtype": torch.int8}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}="):
        GraphDecoder(make_model(), **option)


def test_none_leaves_an_option_unset():
    decoder, batch = GraphDecoder(make_model()), left_padded([4, 2])
    unset = dict.fromkeys(["top_k", "top_p", "min_p", "repetition_penalty", "return_logits"])
    for given, plain in (({"temperature": None}, {}), ({"temperature": 1, "seed": 1},) * 2):
        out = decoder.generate(*batch, max_new_tokens=4, **given, **unset)
        assert_close(out, decoder.generate(*batch, max_new_tokens=4, **plain))


@pytest.mark.parametrize("convert", [np.array, np.int32, torch.tensor])
def test_numbers_may_be_numpys_or_tensors(convert):
    decoder, (prompts, mask) = GraphDecoder(make_model()), left_padded([4, 2])
    settings = {"max_new_tokens": [5, 4], "temperature": 1, "top_k": 90, "seed": 3}
    eos = int(decoder.generate(prompts, mask, **settings).tokens[1, 1])
    for ends in (eos, [eos, 200]):
        settings |= {"input_ids": prompts.tolist(), "attention_mask": mask.tolist()}
        settings |= {"eos_token_id": ends, "pad_token_id": 7, "return_logits": [1]}
        expected = decoder.generate(**settings)
        assert expected.tokens[1, 1:3].tolist() == [eos, 7]
        assert_close(decoder.generate(**{k: convert(v) for k, v in settings.items()}), expected)


def test_chosen_rows_keep_their_logits_in_the_order_given():
    decoder, batch = GraphDecoder(make_model()), left_padded([4, 2, 3])
    whole = decoder.generate(*batch, max_new_tokens=[4, 1, 2], return_logits=True)
    out = decoder.generate(*batch, max_new_tokens=[4, 1, 2], return_logits=[2, 0])
    assert out.mask.sum(1).tolist() == [4, 1, 2]
    assert torch.equal(out.logits, whole.logits[[2, 0]])
    assert decoder.generate(*batch, max_new_tokens=1, return_logits=[]).logits is None


def test_the_repetition_penalty_is_transformers_and_leaves_the_logprobs_alone(decoder_device):
    model, (prompts, _) = make_model(device=decoder_device, num_hidden_layers=1), left_padded([90])
    prompts, settings = prompts.to(decoder_device), {"max_new_tokens": 6, "repetition_penalty": 3.0}
    decoder, mask = GraphDecoder(model), torch.ones_like(prompts)
    out = decoder.generate(prompts, **settings)
    assert torch.equal(out.tokens, model.generate(prompts, attention_mask=mask, **settings)[:, 90:])
    logprobs = logits_alone(model, prompts, mask, out.tokens).log_softmax(2)
    assert not torch.equal(logprobs.argmax(2), out.tokens.cpu())
    expected = logprobs.gather(2, out.tokens.cpu()[..., None])[..., 0]
    assert_close(out.logprobs.cpu(), expected, atol=2e-4, rtol=0)


def test_padding_is_not_penalised():
    decoder, (prompts, mask) = GraphDecoder(make_model()), left_padded([9, 3])
    settings = {"max_new_tokens": 1, "repetition_penalty": 50}
    alone = decoder.generate(prompts[1:, -3:], **settings).tokens[0]
    padded = decoder.generate(prompts.where(mask == 1, alone), mask, **settings)
    assert torch.equal(padded.tokens[1], alone)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "spoiled", "temperature"),
    [("qwen2", "layers.0.self_attn.v_proj", 1), ("opt", "decoder.layers.0.fc1", 0)],
)
def test_nan_raises_and_spoils_no_later_call(decoder_device, name, spoiled, temperature):
    model = make_model(name, decoder_device, num_hidden_layers=1)
    decoder, weight = GraphDecoder(model), model.model.get_submodule(spoiled).weight.data
    kept, weight[0, 0] = float(weight[0, 0]), torch.nan
    with pytest.raises(FloatingPointError, match="row 0: its logits are NaN"):
        decoder.generate(
            *left_padded([20], decoder_device), max_new_tokens=2, temperature=temperature, top_p=0.9
        )
    weight[0, 0] = kept
    assert_greedy(decoder, model, *left_padded([3], decoder_device), steps=2)


@pytest.mark.parametrize("is_allowed", [True, False])
def test_dependent_launch_can_be_turned_off_for_one_decoder(is_allowed, monkeypatch):
    overlap = pytest.importorskip("rlsweep.kernels.triton_overlap")
    monkeypatch.setattr(overlap, "can_overlap", lambda device: True)
    decoder, seen = GraphDecoder(make_model(), dependent_launch=is_allowed), []

    def look(*arguments):
        seen.append("launch_pdl" in overlap.overlap_options("gpu"))

    monkeypatch.setattr("rlsweep.kernels.decode.runner.Runner.warm_up", look)
    decoder.prepare(1, 4)
    decoder.generate(*left_padded([2]), max_new_tokens=1, on_first_token=look)
    look()
    assert seen == [is_allowed, is_allowed, True]
