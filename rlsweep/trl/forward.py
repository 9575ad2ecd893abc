"""Teaches a transformers model to score a pack, with its own layers and our head."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlsweep.kernels.errors import UnsupportedModel
from rlsweep.kernels.grpo.logprobs import fused_logprobs
from rlsweep.kernels.grpo.model_head import read_head
from rlsweep.trl import attention, private
from rlsweep.trl.packs import Pack

# In these, tokens meet only in causal attention, and positions count only through RoPE.
FAMILIES = (
    "cohere", "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "phi",
    "phi3", "qwen2", "qwen3", "smollm3",
)  # fmt: skip
REQUIRED = {
    "attention_dropout": 0.0,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
}
# Their frequencies depend on the longest position, which padding changes.
VARYING_ROPES = ("dynamic", "longrope")
ATTENTION = "rlsweep_pack"

AttentionInterface.register(ATTENTION, attention.attend)


def require_packable(model: Any) -> None:
    """Raises UnsupportedModel unless a pack gives the log-probs that padded rows would."""
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            raise UnsupportedModel("of PEFT's methods, only LoRA on all tokens is packed")
    config = model.config
    if config.model_type not in FAMILIES:
        raise UnsupportedModel(f"{config.model_type} is not among the models that are packed")
    for key, required in REQUIRED.items():
        if bool(value := getattr(config, key, required)) != bool(required):
            raise UnsupportedModel(f"attention with {key}={value} is not packed")
    ropes = config.rope_parameters
    for rope in [ropes, *(part for part in ropes.values() if isinstance(part, dict))]:
        if rope.get("rope_type") in VARYING_ROPES:
            raise UnsupportedModel(f"{rope['rope_type']} RoPE depends on the padded length")
    if len({tensor.device for tensor in model.parameters()}) > 1:
        raise UnsupportedModel("the weights are on several devices")
    read_head(model)
    for layer in model.get_decoder().layers:
        if getattr(layer.forward, "__func__", None) not in (type(layer).forward, _layer_forward):
            raise UnsupportedModel("something else has replaced the layers' forward method")


def breaks_graphs(model: Any) -> bool:
    """Whether compiling its layers would start over for each length, as it does under DoRA."""
    adapters = getattr(model, "peft_config", {}).values()
    has_variants = any(getattr(module, "lora_variant", None) for module in model.modules())
    return has_variants or any(adapter.target_parameters for adapter in adapters)


def accept_packs(
    model: Any, temperature: float, *, fp32_head: bool, may_compile: bool, is_sharded: bool
) -> None:
    """Makes `model(pack=..., entropy=...)` return log-probs and entropies.

    Callers go through the model and its layers as usual, so the hooks of DDP, FSDP2 and gradient
    checkpointing all run. A call without a pack is not affected.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    transform, usual = read_head(model), model.forward.__func__

    @wraps(usual)  # `generate` reads the signature, and Accelerate unwraps its autocast
    def forward(self: Any, *args: Any, pack: Pack | None = None, **kwargs: Any) -> Any:
        if pack is None:
            return usual(self, *args, **kwargs)
        with private.attention_set_to(self.config, ATTENTION):  # so that no mask is built
            hidden = self.base_model(
                input_ids=pack.tokens, position_ids=pack.positions, use_cache=False, pack=pack,
                may_compile=may_compile,
            ).last_hidden_state[0, : len(pack.targets)]  # fmt: skip
        head = transform._replace(linear=self.get_output_embeddings())  # resizing replaces it
        weight = head.weight
        if fp32_head:
            hidden, weight = hidden.float(), weight.float()
        keep_logits = not (fp32_head or is_sharded) and _has_room_for_logits(self)
        with torch.autocast(hidden.device.type, enabled=False) if fp32_head else nullcontext():
            logps, entropies = fused_logprobs(
                hidden, weight, pack.targets, temperature=temperature, entropy=kwargs["entropy"],
                keep_logits=keep_logits, **head.keywords(),
            )  # fmt: skip
        return pack.spread(logps), None if entropies is None else pack.spread(entropies)

    model.forward = MethodType(forward, model)
    for layer in model.base_model.layers:
        layer.forward = MethodType(_layer_forward, layer)


def _has_room_for_logits(model: Any) -> bool:
    """Whether they are few beside what the layers keep, which is several times the MLPs' width."""
    layers, config = model.base_model.layers, model.config
    kept_layers = sum(not layer.gradient_checkpointing for layer in layers)
    return bool(config.vocab_size <= kept_layers * config.intermediate_size)


def _layer_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pack") is None:
        return type(layer).forward(layer, *args, **kwargs)
    forward, checkpoint = private.split_checkpointing(layer)
    return checkpoint(partial(_run_on_pack, forward, layer, **kwargs), *args)


_layer_forward.__name__ = "forward"  # A bound method is unpickled by its name.


def _run_on_pack(
    forward: Callable[..., Any], layer: Any, hidden: Tensor, *args: Any, may_compile: bool,
    **kwargs: Any,
) -> Any:  # fmt: skip
    pack, dtype = kwargs["pack"], attention.compute_dtype(hidden)
    use_flash = attention.has_flash(hidden.device, dtype, layer.self_attn.head_dim)
    if use_flash and may_compile:
        forward = private.compiled(forward)
        # Checkpointing makes the embeddings require gradients, which would cost a compilation.
        hidden = hidden if torch.is_grad_enabled() else hidden.detach()
        private.mark_varying(pack.keys, 0)
        rope = kwargs["position_embeddings"]
        for tensor in (hidden, *rope, pack.positions, pack.starts, pack.host_starts):
            private.mark_varying(tensor, 1)
    # Each layer sets it, since gradient checkpointing runs layers again in the backward pass.
    with private.attention_set_to(layer.self_attn.config, ATTENTION):
        return forward(layer, hidden, *args, use_flash=use_flash, **kwargs)
