"""The transformers model that every decoder is built from."""

from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from bench.core.architecture import causal_config, point_record
from bench.core.errors import InputError, describe
from bench.core.model import SHAPE_KEYS, ModelConfig
from bench.core.shape import Shape
from bench.workloads.decoding.source import weights_source

EOS_TOKEN_ID = 1  # of a preset with random weights, and its PAD too
LOGIT_SCALE = 2.0
# Of queries and keys. Attention then picks out tokens, so a wrong position or mask shows.
SHARPNESS = 1.4
SHARPENED = ("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")
JITTER = 0.1  # of gains and biases; at their usual 1 and 0, leaving one out would not show


def build_model(model: ModelConfig, dtype: torch.dtype, device: str, seed: int) -> Any:
    config = transformers_config(model)
    if source := weights_source(model):
        return _load(source, dtype).to(device).eval()
    with torch.device(device), no_init_weights():
        built = AutoModelForCausalLM.from_config(config, dtype=dtype)
    built.tie_weights()
    randomise(built, seed)
    return built.eval()


def transformers_config(model: ModelConfig) -> Any:
    """Raises Unavailable."""
    if model.id:
        return causal_config(point_record(model))
    ids = {"bos_token_id": None, "eos_token_id": EOS_TOKEN_ID, "pad_token_id": EOS_TOKEN_ID}
    return causal_config(ids | _config_fields(model))


@torch.no_grad()
def randomise(model: Any, seed: int) -> None:
    source = torch.Generator(model.device).manual_seed(seed)
    for name, tensor in model.named_parameters():
        gain = SHARPNESS if name.endswith(SHARPENED) else 1.0
        if tensor is model.get_output_embeddings().weight:
            gain = LOGIT_SCALE
        if tensor.dim() > 1:
            tensor.normal_(0, gain * tensor.shape[-1] ** -0.5, generator=source)
        else:
            tensor.normal_(0 if name.endswith("bias") else gain, JITTER, generator=source)


def _config_fields(model: ModelConfig) -> dict[str, Any]:
    shape = Shape.of(model)
    fields = {key: value for key in SHAPE_KEYS if (value := getattr(model, key)) is not None}
    fields |= {"hidden_size": shape.width, "tie_word_embeddings": shape.tied}
    if model.model_type == "opt":
        return fields | {"word_embed_proj_dim": shape.embedding_width, "ffn_dim": shape.mlp_width}
    return fields | {
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp_width,
    }


def _load(source: str, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model_and_report: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # of many kinds, from three libraries
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise MemoryError(f"loading {source}") from error
        raise InputError(
            f"model.id={source}: its weights do not load: {describe(error)}"
        ) from error
    loaded, report = model_and_report
    # transformers would fill these at random, with only a warning.
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.id={source}: its weights lack {missing[0]} ({len(missing)} in all)"
        )
    return loaded
