"""A model as transformers builds it, and what it counts there on the meta device."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice
from typing import Any, NamedTuple

from bench.core.errors import InputError, Unavailable, describe
from bench.core.hub import FIELDS, TEXT_SECTIONS, config_record, stored_shape
from bench.core.model import SHAPE_KEYS, ModelConfig

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
CHOSEN_EXPERT_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
# Other kinds, such as chunked or sparse attention, read fewer keys than their caches hold.
COUNTED_LAYERS = {
    "full_attention", "sliding_attention", "linear_attention", "attention", "hybrid", "mamba",
    "conv", "moe", "mlp",
}  # fmt: skip
UNCOUNTED_KEYS = ("index_topk", "window_size")  # the same, where `layer_types` does not say


class Attention(NamedTuple):
    """The sums over all layers that have one window."""

    window: float  # the most keys that a query sees; infinite in full attention
    cached_values: int  # for each token
    products: int  # for each pair of a query and a key


@dataclass(frozen=True)
class Counts:
    parameters: int
    active_parameters: int  # those that one token passes through before the head
    attention: tuple[Attention, ...]
    state_values: int = 0  # what recurrent layers keep for each row
    is_complete: bool = True  # otherwise only `parameters` can be relied on


def point_record(model: ModelConfig) -> dict[str, Any]:
    """Returns the config.json of `model.id`, with the sizes that the point has changed."""
    assert model.id
    record, stored = config_record(model.id), stored_shape(model.id)
    asked = {key: value for key in SHAPE_KEYS if (value := getattr(model, key)) is not None}
    if not (changed := {key: value for key, value in asked.items() if value != stored[key]}):
        return record
    # Sizes that the file derives keep their values, since the point's identity shows them.
    own = causal_config(record).get_text_config(decoder=True).to_dict()
    names = {key: next((name for name in FIELDS[key] if name in own), key) for key in asked}
    sizes = {names[key]: asked[key] for key in asked if names[key] in own or key in changed}
    if model.model_type == "opt":
        sizes["hidden_size"] = model.layer_width or model.hidden_size
    for key, kinds in own.items():  # such as `layer_types`, which is cut or repeated to fit
        if "layer" in key and isinstance(kinds, list) and len(kinds) == stored["num_hidden_layers"]:
            sizes[key] = _fit_layers(kinds, model.num_hidden_layers or len(kinds))
    if section := next((name for name in TEXT_SECTIONS if record.get(name)), None):
        shared = {key: sizes[key] for key in changed.keys() & {"tie_word_embeddings"}}
        return record | shared | {section: record[section] | sizes}
    return record | sizes


def _fit_layers(kinds: list[Any], layers: int) -> list[Any]:
    """transformers cannot generate with a hybrid model that has lost all its attention."""
    attending = [n for n, kind in enumerate(kinds) if kind in ("attention", "full_attention")]
    if attending and layers <= attending[0] and "sliding_attention" not in kinds[:layers]:
        raise InputError(
            f"model.num_hidden_layers={layers}: leaves this hybrid model no attention layer; "
            f"keep at least {attending[0] + 1}"
        )
    return list(islice(cycle(kinds), layers))


def causal_config(record: Mapping[str, Any]) -> Any:
    """Raises Unavailable for a model of another kind, and InputError for sizes that do not fit."""
    import transformers

    family, config = record.get("model_type"), None
    if family in transformers.CONFIG_MAPPING:
        try:
            config = transformers.AutoConfig.for_model(**json.loads(json.dumps(record)))
        except Exception as error:  # transformers' config classes raise errors of many kinds
            cause = describe(error.__cause__ or error)
            raise InputError(f"model: {family} does not take these sizes: {cause}") from None
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config is None or not is_causal or config.is_encoder_decoder:
        raise Unavailable(f"{family} is no decoder-only language model that transformers knows")
    return config


def require_accepted(model: ModelConfig) -> None:
    """That the family takes the point's sizes. A model of another kind gets `unavailable` rows."""
    with suppress(Unavailable):
        causal_config(point_record(model))


def count_model(model: ModelConfig) -> Counts | None:
    """Returns None where transformers cannot build it."""
    with suppress(Unavailable):
        return _count(json.dumps(point_record(model)))
    return None


@cache
def _count(record: str) -> Counts | None:
    import torch
    from transformers import AutoModelForCausalLM

    config, counts = causal_config(json.loads(record)), None
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):  # these read the positions' values
        rope["rope_type"] = "default"
    # Some models need real values to run. A true fault recurs in the worker, which reports it.
    with suppress(Exception), _quiet(), torch.device("meta"), torch.no_grad():
        built: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        built.tie_weights()
        parameters = sum(tensor.numel() for tensor in built.parameters() if tensor.dim() > 1)
        counts = Counts(parameters, parameters, (), is_complete=False)
        body = built if text is config else built.get_decoder()  # without a vision tower
        counts = replace(counts, active_parameters=_active_parameters(body, text))
        kinds = set(getattr(text, "layer_types", None) or ())
        if kinds <= COUNTED_LAYERS and not vars(text).keys() & UNCOUNTED_KEYS:
            token = torch.zeros(1, 1, dtype=torch.long)
            layers = body(token, use_cache=True).past_key_values.layers
            states = sum(_values(getattr(layer, "recurrent_states", None)) for layer in layers)
            counts = Counts(parameters, counts.active_parameters, _attention(layers, text), states)
    return counts


def _active_parameters(body: Any, text: Any) -> int:
    """Embeddings are looked up, not multiplied."""
    import torch

    experts, chosen = (
        next(filter(None, (getattr(text, key, None) for key in keys)), None)
        for keys in (EXPERT_COUNT_KEYS, CHOSEN_EXPERT_KEYS)
    )
    tables = [module for module in body.modules() if isinstance(module, torch.nn.Embedding)]
    idle = {id(module.weight) for module in (*tables, body.get_output_embeddings()) if module}
    active = 0
    for name, tensor in body.named_parameters():
        if tensor.dim() < 2 or id(tensor) in idle:
            continue
        is_stack = tensor.dim() == 3 and len(tensor) == experts and "conv" not in name
        if not (is_stack or ".experts." in name):
            active += tensor.numel()
        elif experts and chosen:
            active += tensor.numel() * chosen // experts
        else:
            raise LookupError(f"{name}: the config does not say how many a token takes")
    return active


def _attention(layers: Any, text: Any) -> tuple[Attention, ...]:
    """From the cache that one token has left."""
    cached: Counter[float] = Counter()
    products: Counter[float] = Counter()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(layers)
    for layer, kind in zip(layers, kinds, strict=False):  # the last ones may share a cache
        if not _values(getattr(layer, "keys", None)):
            continue
        window = (kind == "sliding_attention" and getattr(text, "sliding_window", 0)) or math.inf
        if rank := getattr(text, "kv_lora_rank", None):  # latent attention need keep no more
            cached[window] += rank + text.qk_rope_head_dim
            widths = text.qk_nope_head_dim + text.qk_rope_head_dim + text.v_head_dim
        else:
            cached[window] += (layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2]
            widths = layer.keys.shape[-1] + layer.values.shape[-1]
        products[window] += text.num_attention_heads * widths
    return tuple(Attention(window, cached[window], products[window]) for window in cached)


def _values(state: Any) -> int:
    if isinstance(state, dict):  # as later versions of transformers keep states
        return sum(map(_values, state.values()))
    return 0 if state is None else int(state.numel())


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' advice on faster kernels is for the worker, which runs the model."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
