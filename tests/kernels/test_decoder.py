import pytest
import torch
from torch.testing import assert_close

from rlsweep import GraphDecoder, UnsupportedModel
from tests.language_models import ARCHITECTURES, left_padded, logits_alone, make_model


def assert_greedy(decoder, model, prompts, mask, steps=3):
    out = decoder.generate(prompts, mask, max_new_tokens=steps, return_logits=True)
    expected = logits_alone(model, prompts, mask, out.tokens)
    assert_close(out.logits, expected, atol=2e-4, rtol=0)
    likeliest = expected.log_softmax(2).max(2)
    assert torch.equal(out.tokens.cpu(), likeliest.indices)
    assert_close(out.logprobs.cpu(), likeliest.values, atol=2e-4, rtol=0)
    return out


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_rows_of_very_different_lengths_equal_each_alone(decoder_device, name):
    model = make_model(name, decoder_device)
    assert_greedy(GraphDecoder(model), model, *left_padded([70, 1], decoder_device))


def test_padding_may_be_anywhere_and_hold_anything(monkeypatch):
    monkeypatch.setattr("rlsweep.kernels.decode.forward.PREFILL_TOKENS", 12)  # two rows at a time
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


def test_other_rows_and_longer_prompts_get_a_new_cache():
    model = make_model()
    decoder = GraphDecoder(model)
    decoder.prepare(2, 8)
    for lengths in ([4, 4], [5, 2, 1], [130, 2, 1]):
        assert_greedy(decoder, model, *left_padded(lengths))
    decoder.release()
    assert_greedy(decoder, model, *left_padded([4]))


def test_no_weight_is_copied():
    model = make_model(hidden_size=256, intermediate_size=1024)
    with torch.profiler.profile(profile_memory=True) as profiler:
        GraphDecoder(model).generate(*left_padded([2]), max_new_tokens=2)
    largest = max(event.self_cpu_memory_usage for event in profiler.events())
    assert 0 < largest < model.model.layers[0].self_attn.k_proj.weight.nbytes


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


def test_the_models_own_eos_ends_the_work_early(monkeypatch):
    model, batch = make_model(), left_padded([4])
    first = GraphDecoder(model).generate(*batch, max_new_tokens=1).tokens.item()
    model.generation_config.eos_token_id = first
    decoder = GraphDecoder(model)
    assert decoder.generate(*batch, max_new_tokens=200).tokens.tolist() == [[first]]
    assert decoder._stepper.forward.state.steps.item() < 20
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
    with torch.inference_mode(), torch.autocast("cpu"):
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
        ({"top_p": 0}, "top_p=0"),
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


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gemma", {}, "not gemma"),
        ("llama", {"hidden_act": "gelu"}, "llama with gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding-window"),
    ],
)
def test_unsupported_models_are_named(name, fields, message):
    with pytest.raises(UnsupportedModel, match=message):
        GraphDecoder(make_model(name, **fields))


def test_an_adapter_is_refused_rather_than_ignored():
    class Adapted(torch.nn.Linear):
        pass

    model = make_model()
    decoder = GraphDecoder(model)
    model.model.layers[1].self_attn.q_proj = Adapted(48, 48)
    with pytest.raises(UnsupportedModel, match="Adapted; merge adapters"):
        decoder.generate(*left_padded([2]), max_new_tokens=1)


def test_each_row_has_its_own_limit_and_chosen_rows_keep_their_logits():
    decoder, batch = GraphDecoder(make_model()), left_padded([4, 2, 3])
    whole = decoder.generate(*batch, max_new_tokens=4, return_logits=True)
    out = decoder.generate(*batch, max_new_tokens=[4, 1, 4], return_logits=[2, 0])
    assert out.mask.sum(1).tolist() == [4, 1, 4]
    assert_close(out.logits, whole.logits[[2, 0]])
