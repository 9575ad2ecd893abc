"""A transformers model as flash-attn's. Only the matrices that it joins are copied."""

from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config

from bench.core.errors import Unavailable


def require_supported(model: Any) -> None:
    config = model.config
    family = config.model_type
    if family == "opt":
        is_usual = config.enable_bias and config.layer_norm_elementwise_affine
        is_usual &= config.tie_word_embeddings and not config._remove_final_layer_norm
        is_usual &= config.activation_function == "relu"
    elif family in ("qwen2", "llama"):
        attention = model.model.layers[0].self_attn
        is_usual = attention.head_dim * config.num_attention_heads == config.hidden_size
        is_usual &= model.model.rotary_emb.rope_type in ("default", "linear", "llama3")
        is_usual &= "sliding_attention" not in (getattr(config, "layer_types", None) or ())
        is_usual &= config.hidden_act == "silu"
    else:
        raise Unavailable(f"flash-attn's model is run as opt, llama or qwen2, not {family}")
    if not is_usual:
        raise Unavailable(f"flash-attn's model does not run this variant of {family}")


def convert(model: Any, fused: bool) -> Any:
    # Imported only here, since the import opens the GPU.
    from flash_attn.models.gpt import GPTLMHeadModel
    from flash_attn.models.opt import opt_config_to_gpt2_config, remap_state_dict_hf_opt

    is_opt = model.config.model_type == "opt"
    config = opt_config_to_gpt2_config(model.config) if is_opt else _llama_config(model)
    config.use_flash_attn = config.fused_bias_fc = config.fused_dropout_add_ln = fused
    config.fused_mlp = fused and is_opt  # it has no gated form
    with torch.device("meta"):
        converted = GPTLMHeadModel(config, device="meta", dtype=model.dtype)
    weights = (
        remap_state_dict_hf_opt(model.state_dict(), config) if is_opt else _llama_weights(model)
    )
    torch.nn.Module.load_state_dict(converted, weights, assign=True)  # its own has no `assign`
    if not is_opt:
        # One module serves all layers. These are the model's frequencies, scaled or not.
        rotary = converted.transformer.layers[0].mixer.rotary_emb
        rotary.inv_freq = model.model.rotary_emb.inv_freq.float()
    return converted.eval()


def _llama_config(model: Any) -> Any:
    config, block = model.config, model.model.layers[0]
    fields = {
        "vocab_size": config.vocab_size,
        "n_positions": 0,  # no learned positions
        "n_embd": config.hidden_size,
        "n_layer": config.num_hidden_layers,
        "n_head": config.num_attention_heads,
        "n_head_kv": config.num_key_value_heads,
        "n_inner": config.intermediate_size,
        "mlp_multiple_of": 1,
        "activation_function": "swiglu",
        "rms_norm": True,
        "layer_norm_epsilon": config.rms_norm_eps,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,  # transformers' layout
        "qkv_proj_bias": block.self_attn.q_proj.bias is not None,
        "out_proj_bias": block.self_attn.o_proj.bias is not None,
        "mlp_fc1_bias": block.mlp.up_proj.bias is not None,
        "mlp_fc2_bias": block.mlp.down_proj.bias is not None,
        "tie_word_embeddings": False,  # both are assigned, and may be one tensor
    }
    return GPT2Config(**fields)


def _llama_weights(model: Any) -> dict[str, Tensor]:
    body = model.model
    sources = {
        "lm_head": [model.lm_head],
        "transformer.embeddings.word_embeddings": [body.embed_tokens],
        "transformer.ln_f": [body.norm],
    }
    for index, block in enumerate(body.layers):
        attention, mlp = block.self_attn, block.mlp
        parts = {
            "norm1": [block.input_layernorm],
            "mixer.Wqkv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "mixer.out_proj": [attention.o_proj],
            "norm2": [block.post_attention_layernorm],
            "mlp.fc1": [mlp.up_proj, mlp.gate_proj],
            "mlp.fc2": [mlp.down_proj],
        }
        sources |= {f"transformer.layers.{index}.{name}": found for name, found in parts.items()}
    return {
        f"{name}.{kind}": torch.cat([m.state_dict()[kind] for m in modules])
        if modules[1:]
        else tensor
        for name, modules in sources.items()
        for kind, tensor in modules[0].state_dict().items()
    }
