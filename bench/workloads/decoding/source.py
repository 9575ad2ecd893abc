"""Where a model's weights come from, and what keeps it from being built. No framework here."""

from pathlib import Path

from bench.core.errors import InputError
from bench.core.hub import model_shape
from bench.core.model import PRETRAINED, SHAPE_KEYS, ModelConfig
from bench.workloads.decoding.shape import Shape

FAMILIES = ("qwen2", "qwen3", "llama", "opt")  # those that a preset can describe
NEEDED_KEYS = ("model_type", "num_hidden_layers", "num_attention_heads")
MAX_LAYERS = 10_000
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


def weights_source(model: ModelConfig) -> str | None:
    """The hub name or folder; None for random weights."""
    source = (model.id or model.repo) if model.weights == PRETRAINED else None
    return source and str(Path(source).expanduser())


def max_positions(model: ModelConfig) -> int | None:
    if source := weights_source(model):
        return int(model_shape(source, "max_position_embeddings") or 0) or None
    return model.max_position_embeddings


def require_usable(model: ModelConfig) -> None:
    for key in NEEDED_KEYS if model.id else (*NEEDED_KEYS, "max_position_embeddings"):
        if getattr(model, key) is None:
            raise InputError(f"model.{key}: this workload needs it, and {model.name} has none")
    if not model.id and model.model_type not in FAMILIES:
        raise InputError(
            f"model.model_type={model.model_type}: a preset is one of {', '.join(FAMILIES)}; "
            "for another, use model=hf"
        )
    _require_consistent(model)
    if model.weights == PRETRAINED:
        _require_weights(model)


def _require_consistent(model: ModelConfig) -> None:
    shape, is_opt = Shape.of(model), model.model_type == "opt"
    if shape.layers > MAX_LAYERS:
        raise InputError(f"model.num_hidden_layers={shape.layers}: must be at most {MAX_LAYERS}")
    if model.model_type not in FAMILIES:
        return
    if shape.heads % shape.kv_heads or (is_opt and shape.heads != shape.kv_heads):
        rule = "equal" if is_opt else "divide"
        raise InputError(f"model.num_key_value_heads={shape.kv_heads}: must {rule} {shape.heads}")
    if shape.width % shape.heads and model.model_type != "qwen3":
        raise InputError(f"model.num_attention_heads={shape.heads}: must divide {shape.width}")
    if is_opt and shape.head_dim * shape.heads != shape.width:
        raise InputError(f"model.head_dim={shape.head_dim}: OPT's is its width over its heads")
    if not is_opt and (shape.head_dim % 2 or not shape.head_dim):
        raise InputError(f"model.head_dim: is {shape.head_dim}, and RoPE needs an even size")
    if not is_opt and (model.layer_width or model.do_layer_norm_before is not None):
        raise InputError("model.layer_width and model.do_layer_norm_before: are OPT's alone")


def _require_weights(model: ModelConfig) -> None:
    source = weights_source(model)
    if source is None:
        raise InputError(f"model.weights=pretrained: {model.name} has none; add model.id=")
    stored = ModelConfig(**{key: model_shape(source, key) for key in SHAPE_KEYS})  # type: ignore[arg-type]
    asked, found = (vars(Shape.of(m)) | {"model_type": m.model_type} for m in (model, stored))
    for key in asked:
        if asked[key] != found[key]:
            raise InputError(
                f"model.weights=pretrained: {source} has {key}={found[key]}, and the point "
                f"{asked[key]}; model=hf takes a model as it is"
            )
    folder = Path(source)
    if folder.exists() and not any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES):
        raise InputError(f"model.id={source}: holds no weights ({' or '.join(WEIGHT_FILES)})")
