import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from rlsweep import UnsupportedModel, fused_logprobs, read_head

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
CAP = {"final_logit_softcapping": 2.0}
FAMILIES = {
    "qwen2": {},
    "phi": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 32},
    "gemma2": CAP,
    "gemma3_text": CAP,
    "nanochat": CAP,
    "recurrent_gemma": {"logits_soft_cap": 2.0, "num_hidden_layers": 3},
    "granite": {"logits_scaling": 4.0},
    "granitemoe": {"logits_scaling": 4.0},
    "hyperclovax": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "cohere2": {"logit_scale": 0.25},
    "minicpm3": {"dim_model_base": 8},
}


def config_of(family, **fields):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return AutoConfig.for_model(family, **SIZES | fields)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_head_gives_the_models_own_logps(family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of(family, **FAMILIES[family])).eval()
    for parameter in model.get_output_embeddings().parameters():
        parameter.normal_()
    ids, head = torch.randint(1, 50, (2, 5)), read_head(model)
    hidden = model.base_model(ids, use_cache=False).last_hidden_state
    expected = model(ids, use_cache=False).logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    found = fused_logprobs(hidden, head.weight, ids, **head.keywords()).logps
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    of_config = read_head(model.config)
    assert of_config.weight.is_meta and of_config[1:] == head[1:]
    assert (of_config.bias is None) == (head.bias is None) == (family != "phi")


def test_lora_is_served_unless_it_is_on_the_head():
    from peft import LoraConfig, get_peft_model

    def adapted(target):
        model = AutoModelForCausalLM.from_config(config_of("qwen2"))
        return get_peft_model(model, LoraConfig(target_modules=[target]))

    model = adapted("q_proj")
    assert read_head(model).weight is model.get_output_embeddings().weight
    with pytest.raises(UnsupportedModel, match=r"is a peft\..*, not a plain linear layer"):
        read_head(adapted("lm_head"))


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("bert", {"is_decoder": True}, "more than a linear layer: cls"),
        ("llama", {"logits_multiplier": 3}, "logits_multiplier=3 does to the logits of llama"),
        ("llama", CAP, "final_logit_softcapping=2.0 does"),
        ("cohere", {"logit_scale": -1.0}, "not a number above zero"),
        ("vit", {}, "no causal LM of type vit"),
    ],
)
def test_a_head_that_we_cannot_serve_is_refused(family, fields, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        read_head(config_of(family, **fields))


def test_remote_code_is_refused():
    model = AutoModelForCausalLM.from_config(config_of("qwen2"))
    model.__class__ = type("Own", (type(model),), {"__module__": "transformers_modules.own"})
    with pytest.raises(UnsupportedModel, match="Own is remote code"):
        read_head(model)
