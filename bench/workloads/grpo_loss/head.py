"""What the point's model does to its logits."""

from functools import cache
from typing import NamedTuple

from bench.core.errors import InputError, describe
from bench.core.hub import config_record, language_fields


class HeadKind(NamedTuple):
    has_bias: bool = False
    logit_scale: float = 1.0
    softcap: float | None = None


@cache
def head_kind(model_id: str | None) -> HeadKind:
    """A preset's head is plain."""
    if not model_id:
        return HeadKind()
    from transformers import CONFIG_MAPPING

    from rlsweep.kernels.grpo.model_head import read_head, scale_and_cap

    record = config_record(model_id)
    model_type = record.get("model_type") or "a model of no type"
    try:
        if model_type not in CONFIG_MAPPING:  # its code is never run, so only its keys can tell
            return HeadKind(False, *scale_and_cap(model_type, language_fields(model_id)))
        head = read_head(CONFIG_MAPPING[model_type].from_dict(record))
    except Exception as error:  # building a model raises errors of many kinds
        raise InputError(
            f"model.id={model_id}: its head cannot be measured: {describe(error)}; for a plain "
            "head of its size, give a preset its model.hidden_size and model.vocab_size"
        ) from error
    return HeadKind(head.bias is not None, head.logit_scale, head.softcap)
