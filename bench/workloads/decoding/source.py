"""Where a model's weights come from, and what keeps it from being built. No framework here."""

from pathlib import Path
from typing import Any

from bench.core.architecture import require_accepted
from bench.core.errors import InputError
from bench.core.hub import model_shape
from bench.core.model import EXPERT_KEYS, PRETRAINED, SHAPE_KEYS, ModelConfig
from bench.core.shape import Shape
from bench.core.whole_model import require_layers, require_rotary_heads, require_stored_shape

FAMILIES = ("qwen2", "qwen3", "llama", "opt")  # those that a preset can describe
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


def weights_source(model: ModelConfig) -> str | None:
    """The hub name or folder; None for random weights."""
    source = (model.id or model.repo) if model.weights == PRETRAINED else None
    return source and str(Path(source).expanduser())


def whole_model_keys(model: ModelConfig) -> dict[str, Any]:
    shape = {name: getattr(model, name) for name in SHAPE_KEYS}
    return {"weights": model.weights, "id": weights_source(model) or model.id, **shape}


def max_positions(model: ModelConfig) -> int | None:
    if source := weights_source(model):
        return int(model_shape(source, "max_position_embeddings") or 0) or None
    return model.max_position_embeddings


def require_positions(model: ModelConfig, prompt_tokens: int, new_tokens: int) -> None:
    if (positions := max_positions(model)) and prompt_tokens + new_tokens > positions:
        raise InputError(
            f"workload.new_tokens={new_tokens}: with a prompt of {prompt_tokens} tokens, that "
            f"is beyond the {positions} positions of {model.name}"
        )


def require_usable(model: ModelConfig) -> None:
    require_layers(model, [] if model.id else ["max_position_embeddings"])
    if not model.id and model.model_type not in FAMILIES:
        raise InputError(
            f"model.model_type={model.model_type}: a preset is one of {', '.join(FAMILIES)}; "
            "for another, use model=hf"
        )
    if model.model_type in FAMILIES:
        _require_consistent(model)
    if model.weights == PRETRAINED:
        _require_weights(model)
    if model.id:
        require_accepted(model)
    for key in EXPERT_KEYS:
        if getattr(model, key) != (model_shape(model.id, key) if model.id else None):
            raise InputError(f"model.{key}: this workload takes experts only as model=hf has them")


def _require_consistent(model: ModelConfig) -> None:
    shape = Shape.of(model)
    if shape.width % shape.heads and model.model_type != "qwen3":
        raise InputError(f"model.num_attention_heads={shape.heads}: must divide {shape.width}")
    if model.model_type != "opt":
        require_rotary_heads(model)
    elif shape.heads != shape.kv_heads:
        raise InputError(f"model.num_key_value_heads={shape.kv_heads}: must equal {shape.heads}")
    elif shape.head_dim * shape.heads != shape.width:
        raise InputError(f"model.head_dim={shape.head_dim}: OPT's is its width over its heads")


def _require_weights(model: ModelConfig) -> None:
    source = weights_source(model)
    if source is None:
        raise InputError(f"model.weights=pretrained: {model.name} has none; add model.id=")
    require_stored_shape(model, source)
    folder = Path(source)
    if folder.exists() and not any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES):
        raise InputError(f"model.id={source}: holds no weights ({' or '.join(WEIGHT_FILES)})")
