"""The models that `GraphDecoder` runs, against transformers and PEFT, and those that it refuses."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from rlsweep import GraphDecoder, UnsupportedModel
from tests.language_models import (
    ARCHITECTURES,
    WINDOWED,
    assert_greedy,
    left_padded,
    logits_alone,
    make_model,
)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def with_lora(peft, model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False} | settings)
    return peft.get_peft_model(model, config).eval()


def error_of(decoder, model, batch):
    """The logits' RMS error, and their type."""
    out = decoder.generate(*batch, max_new_tokens=2, return_logits=True)
    error = out.logits - logits_alone(model, *batch, out.tokens)
    return float(error.square().mean().sqrt()), out.logits.dtype


@pytest.mark.parametrize("name", ARCHITECTURES | WINDOWED)
def test_rows_of_very_different_lengths_equal_each_alone(decoder_device, name):
    model = make_model(name, decoder_device)
    assert_greedy(GraphDecoder(model), model, *left_padded([67, 1], decoder_device), steps=2)


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_a_window_slides_off_the_prompt_and_across_pages(name):
    model = make_model(name)
    assert_greedy(GraphDecoder(model), model, *left_padded([66, 3]), steps=72)


def test_yarn_goes_beyond_the_models_positions():
    model = make_model("qwen3", max_position_embeddings=64)
    assert_greedy(GraphDecoder(model), model, *left_padded([260]))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {"target_modules": "all-linear", "rank_pattern": {"up_proj": 70}}),
        ("llama", {"target_modules": ["v_proj", "gate_proj", "lm_head"], "use_rslora": True}),
        ("opt_post_norm", {"target_modules": "all-linear"}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    ],
)
def test_lora_is_followed_as_it_trains_and_the_base_is_untouched(
    peft, decoder_device, name, settings
):
    model = with_lora(peft, make_model(name, decoder_device), **settings)
    frozen = [tensor for tensor in model.parameters() if not tensor.requires_grad]
    before, batch = deepcopy(frozen), left_padded([5, 2], decoder_device)
    decoder = GraphDecoder(model)
    first = assert_greedy(decoder, model, *batch, steps=1)
    decoder.release()
    model(batch[0], labels=batch[0]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    trained = assert_greedy(decoder, model, *batch, steps=1)
    assert (trained.logits - first.logits).abs().max() > 0.01
    assert all(map(torch.equal, frozen, before))


def test_adapters_may_be_disabled_combined_and_merged(peft):
    model, batch = with_lora(peft, make_model("llama"), modules_to_save=["norm"]), left_padded([5])
    model.base_model.model.model.norm.weight.data *= 2
    decoder = GraphDecoder(model)
    adapted = assert_greedy(decoder, model, *batch)
    with model.disable_adapter():
        assert_close(
            assert_greedy(decoder, model, *batch).logits,
            assert_greedy(GraphDecoder(make_model("llama")), model, *batch).logits,
        )
    model.merge_adapter()
    assert_close(assert_greedy(decoder, model, *batch).logits, adapted.logits, atol=1e-4, rtol=0)

    model = with_lora(peft, make_model("llama"))
    model.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
    for names in (["other"], ["default", "other"]):
        model.base_model.set_adapter(names)
        assert_greedy(GraphDecoder(model), model, *batch)


def low_type(device):
    return torch.bfloat16 if device == "cuda" else torch.float16  # Triton's interpreter lacks bf16


@pytest.mark.parametrize("name", ["qwen2", "opt_post_norm"])
def test_fp32_weights_are_cast_under_autocast_and_followed_as_they_train(decoder_device, name):
    model, batch = make_model(name, decoder_device), left_padded([3], decoder_device)
    decoder, dtype = GraphDecoder(model), low_type(decoder_device)
    for _ in range(2):
        with torch.autocast(decoder_device, dtype):
            out = decoder.generate(*batch, max_new_tokens=1, return_logits=True)
        error = (out.logits - logits_alone(model, *batch, out.tokens)).abs().max()
        assert 2e-4 < error < 20 * torch.finfo(dtype).eps * out.logits.std()
        for tensor in model.parameters():
            tensor.data.copy_(tensor.data.flip(0))
    assert {tensor.dtype for tensor in model.parameters()} == {torch.float32}


def test_a_dtype_does_what_autocast_does():
    model, batch = make_model(), left_padded([5])
    with torch.autocast("cpu"):
        expected = GraphDecoder(model).generate(*batch, max_new_tokens=3)
    decoder = GraphDecoder(model, dtype=torch.bfloat16)
    for _ in range(2):
        assert_close(decoder.generate(*batch, max_new_tokens=3), expected, atol=0, rtol=0)
        decoder.release()


@pytest.mark.parametrize("name", ["qwen2", "gemma3"])  # the first is tied to its embedding
def test_an_fp32_head_and_fp32_adapters_on_a_16_bit_body(peft, decoder_device, name):
    dtype, batch = low_type(decoder_device), left_padded([5], decoder_device)
    model = with_lora(peft, make_model(name, decoder_device, dtype))
    model.lm_head.float()
    error, found = error_of(GraphDecoder(model), deepcopy(model).float(), batch)
    assert found == torch.float32
    assert error < 10 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gemma", {}, "not gemma"),
        ("llama", {"hidden_act": "gelu"}, "llama with gelu"),
        ("llama", {"is_causal": False}, "llama with is_causal=False"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
    ],
)
def test_unsupported_models_are_named(name, fields, message):
    with pytest.raises(UnsupportedModel, match=message):
        GraphDecoder(make_model(name, **fields))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("LoraConfig", {"use_dora": True}, "not DoraLinearVariant"),
        ("LoraConfig", {"lora_bias": True}, "lora_bias=True"),
        ("LoraConfig", {"target_modules": ["embed_tokens"]}, "peft.tuners.lora.layer.Embedding"),
        ("IA3Config", {}, "not IA3Config"),
        ("PromptTuningConfig", {"num_virtual_tokens": 2}, "not PromptTuningConfig"),
    ],
)
def test_other_peft_methods_are_named(peft, kind, settings, message):
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    with pytest.raises(UnsupportedModel, match=message):
        GraphDecoder(peft.get_peft_model(make_model("llama_biased"), config))


def test_an_unknown_layer_is_refused_rather_than_ignored():
    class Adapted(torch.nn.Linear):
        pass

    model = make_model()
    decoder = GraphDecoder(model)
    model.model.layers[1].self_attn.q_proj = Adapted(48, 48)
    with pytest.raises(UnsupportedModel, match="Adapted; merge adapters"):
        decoder.generate(*left_padded([2]), max_new_tokens=1)
    del model.model.norm
    with pytest.raises(UnsupportedModel, match=r"not built like transformers' qwen2: .*norm"):
        GraphDecoder(model)
