"""What a transformers causal LM does between its last hidden state and its logits."""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlsweep.kernels.errors import UnsupportedModel

# The keys that transformers 5.17 applies, each with the model types that do. A multimodal model
# counts by its own type, as PaliGemma, for one, ignores the cap of its Gemma.
MULTIPLIERS = {
    "logit_scale": "cohere cohere2 cohere2_moe cohere_compass cohere_compass_text",
    "logits_scaling": "hyperclovax",
    "lm_head_multiplier": "falcon_h1",
    "output_multiplier": "muse_glimmer",
}
DIVISORS = {
    "logits_scaling": "granite granite_swa granite4_vision granitemoe granitemoe_swa "
    "granitemoehybrid granitemoeshared",
}
CAPS = {
    "final_logit_softcapping": "gemma2 gemma3_text gemma3n gemma3n_text gemma4 gemma4_text "
    "gemma4_unified gemma4_unified_text muse_glimmer nanochat vaultgemma",
    "logits_soft_cap": "recurrent_gemma",
    "output_logit_soft_cap": "xlstm",
}
# Elsewhere, a key of this kind may change the logits in a way that we do not know.
SUSPECT_KEY = re.compile(r"(logit|lm_head|^output).*(scal|cap|mult)|dim_model_base|unpadded_vocab")
OTHER_LOGITS = re.compile(r"attn|attention|router|init")


class ModelHead(NamedTuple):
    """The logits are `cap(logit_scale * (hidden @ weight.T + bias))`."""

    linear: nn.Linear
    logit_scale: float
    softcap: float | None

    @property
    def weight(self) -> Tensor:
        # Read at each use, since FSDP2 swaps a module's parameters as it gathers them.
        return self.linear.weight

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    def keywords(self) -> dict[str, Any]:
        """For `fused_logprobs` and `fused_grpo_loss`."""
        return {"bias": self.bias, "logit_scale": self.logit_scale, "softcap": self.softcap}


def read_head(model: Any) -> ModelHead:
    """The head of a causal LM, of a PEFT model around one, or of a config, with meta tensors.

    Raises `UnsupportedModel`, with the reason, unless `ModelHead` describes the head exactly.
    """
    from transformers import PreTrainedModel

    if not isinstance(model, nn.Module):
        model = _without_weights(model)
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedModel(f"{name} is not a transformers model")
    if any(kind.__module__.startswith("transformers_modules.") for kind in type(model).__mro__):
        raise UnsupportedModel(f"{name} is remote code, whose head may do anything")
    linear = model.get_output_embeddings()
    if not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
        kind = type(linear)
        raise UnsupportedModel(
            f"the head of {name} is a {kind.__module__}.{kind.__name__}, not a plain linear layer"
        )
    for part, child in model.named_children():
        if child is not linear and not isinstance(child, PreTrainedModel | nn.Dropout):
            raise UnsupportedModel(f"the head of {name} has more than a linear layer: {part}")
    fields = model.config.get_text_config().to_dict()
    return ModelHead(linear, *scale_and_cap(model.config.model_type, fields))


def scale_and_cap(model_type: str, fields: Mapping[str, Any]) -> tuple[float, float | None]:
    """From the fields of a language model's config. Raises `UnsupportedModel`."""
    scale, softcap = 1.0, None
    for key, value in fields.items():
        if value is None or not SUSPECT_KEY.search(key) or OTHER_LOGITS.search(key):
            continue
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UnsupportedModel(f"{key}={value!r} is not a number above zero")
        if model_type in CAPS.get(key, "").split():
            softcap = float(value)
        elif model_type in MULTIPLIERS.get(key, "").split():
            scale *= value
        elif model_type in DIVISORS.get(key, "").split():
            scale /= value
        elif (model_type, key) == ("minicpm3", "dim_model_base"):
            scale *= value / fields["hidden_size"]
        elif value != 1:
            raise UnsupportedModel(
                f"what {key}={value} does to the logits of {model_type} is not known"
            )
    return scale, softcap


def _without_weights(config: Any) -> Any:
    import transformers

    kinds: list[tuple[Any, Any]] = [
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.AutoModelForImageTextToText,
        ),
    ]
    for mapping, builder in kinds:
        if type(config) in mapping:
            with torch.device("meta"):
                # Building changes the config, and another attention may need a library.
                return builder.from_config(
                    deepcopy(config), attn_implementation="eager", trust_remote_code=False
                )
    raise UnsupportedModel(f"transformers has no causal LM of type {config.model_type}")
