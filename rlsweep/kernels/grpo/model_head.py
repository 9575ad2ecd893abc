"""What a transformers causal LM does between its last hidden state and its logits."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlsweep.kernels.errors import UnsupportedModel

# Each key's meaning, and the prefixes of the model types whose forward pass applies it.
MULTIPLIERS = {
    "logit_scale": ("cohere",),
    "logits_scaling": ("hyperclovax",),
    "lm_head_multiplier": ("falcon_h1",),
}
DIVISORS = {"logits_scaling": ("granite",)}
CAPS = {
    "final_logit_softcapping": ("gemma", "nanochat", "vaultgemma"),
    "logits_soft_cap": ("recurrent_gemma",),
    "output_logit_soft_cap": ("xlstm",),
}
# Any other key of this kind may change the logits in a way that we do not know.
SUSPECT_KEY = re.compile(r"(logit|lm_head|^output).*(scal|cap|mult)|dim_model_base|unpadded_vocab")
OTHER_LOGITS = re.compile(r"attn|attention|router|audio|init")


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
    return ModelHead(linear, *_scale_and_cap(model.config.get_text_config()))


def _without_weights(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise UnsupportedModel(
            f"transformers builds no causal LM from a config of type {config.model_type!r}"
        ) from error


def _scale_and_cap(config: Any) -> tuple[float, float | None]:
    scale, softcap = 1.0, None
    for key, value in config.to_dict().items():
        if value is None or not SUSPECT_KEY.search(key) or OTHER_LOGITS.search(key):
            continue
        if config.model_type.startswith(CAPS.get(key, ())):
            softcap = float(value)
        elif config.model_type.startswith(MULTIPLIERS.get(key, ())):
            scale *= value
        elif config.model_type.startswith(DIVISORS.get(key, ())):
            scale /= value
        elif value != 1:
            raise UnsupportedModel(
                f"what {key}={value} does to the logits of {config.model_type} is not known"
            )
    return scale, softcap
