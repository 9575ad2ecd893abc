"""What a hub model or a folder says without its weights: its config.json and its tokenizer."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.core.errors import InputError, describe, first_line
from bench.core.model import EXPERT_KEYS, HEAD_KEYS, SHAPE_KEYS

CONFIG_FILE = "config.json"
MAX_CONFIG_BYTES = 16 * 2**20
SAMPLED_BYTES = 2**16
# In order of preference. OPT-350m projects its hidden states to a narrower LM head.
FIELDS = {name: (name,) for name in (*SHAPE_KEYS, *EXPERT_KEYS)} | {
    "hidden_size": ("word_embed_proj_dim", "hidden_size", "d_model", "n_embd"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "intermediate_size": ("intermediate_size", "ffn_dim", "n_inner"),
    "layer_width": ("hidden_size",),
    "num_experts": ("num_experts", "num_local_experts"),
}
SIZE_KEYS = (*HEAD_KEYS, "num_hidden_layers", "num_attention_heads", "intermediate_size")
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


def model_name(model_id: str | None) -> str:
    if not model_id:
        raise InputError("model.id: model=hf needs a hub name or a folder, as in Qwen/Qwen3-4B")
    return str(Path(model_id))


def model_shape(model_id: str | None, name: str) -> int | str | None:
    """One of FIELDS. Those that only some workloads need may be None."""
    source = model_name(model_id)
    absent = set(absent_sizes(source))
    if absent & {"hidden_size", "num_attention_heads"}:  # and what transformers derives from them
        absent |= {"head_dim", "num_key_value_heads"} - config_record(source).keys()
    value: int | str | None = None if name in absent else stored_shape(source)[name]
    if value is None and name in HEAD_KEYS:
        raise lacks(source, name)
    return value


def lacks(model_id: str, name: str) -> InputError:
    return InputError(f"model.id={model_id}: its {CONFIG_FILE} has no {name}; add model.{name}=")


@cache
def stored_shape(model_id: str) -> Mapping[str, Any]:
    """All of FIELDS as transformers takes them, with its defaults."""
    config, shape = _read(model_name(model_id))[1], {}
    for name, keys in FIELDS.items():
        kind = str if name == "model_type" else int
        value = next((config[key] for key in keys if isinstance(config.get(key), kind)), None)
        shape[name] = None if type(value) is int and value < 1 else value
    return shape | {"layer_width": None} if shape["layer_width"] == shape["hidden_size"] else shape


@cache
def absent_sizes(model_id: str) -> list[str]:
    """Those for which transformers would take another model's, since the file gives none.

    A section such as `text_config` is different: transformers leaves its defaults out of that.
    """
    record, shape = config_record(model_id), stored_shape(model_id)  # these need transformers too
    from transformers import CONFIG_MAPPING

    if record.get("model_type") not in CONFIG_MAPPING:
        return []
    family = CONFIG_MAPPING[record["model_type"]]
    if any(record.get(section) for section in (*TEXT_SECTIONS, *family.sub_configs)):
        return []
    spelt = {name: (*FIELDS[name], family.attribute_map.get(name)) for name in SIZE_KEYS}
    absent = [name for name in SIZE_KEYS if shape[name] and not record.keys() & spelt[name]]
    if not absent:
        return []
    # Some come from other keys, such as the layers from a list of their kinds.
    usual = _language_part({"model_type": record["model_type"]})
    return [name for name in absent if shape[name] in map(usual.get, FIELDS[name])]


def config_record(model_id: str) -> dict[str, Any]:
    return dict(_read(model_name(model_id))[0])


@cache
def files_digest(model_id: str, with_weights: bool) -> str:
    """Digests config.json and, with the weights of a folder, the rest of its files.

    Weights take minutes to read, so a large file counts by its size and 16 pieces of it.
    """
    digest = hashlib.sha256(json.dumps(config_record(model_id), sort_keys=True).encode())
    folder = Path(model_id).expanduser()
    for path in sorted(folder.glob("*") if with_weights else ()):
        with suppress(OSError), path.open("rb") as file:
            digest.update(str(size := path.stat().st_size).encode())
            for start in range(0, size, max(SAMPLED_BYTES, size // 16)):
                file.seek(start)
                digest.update(file.read(SAMPLED_BYTES))
    return digest.hexdigest()[:10]


def language_fields(model_id: str) -> dict[str, Any]:
    """Of a known architecture, in today's spelling and with the defaults filled in."""
    return dict(_read(model_name(model_id))[1])


@cache
def load_tokenizer(source: str, key: str = "model.id") -> Any:
    """Of a hub model or a folder. Errors name the setting `key`."""
    if not find_spec("transformers"):
        raise InputError(f"{key}={source}: needs transformers: pip install transformers")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(Path(source).expanduser()), trust_remote_code=False
        )
    except Exception as error:  # of many kinds, from three libraries
        raise InputError(f"{key}={source}: no usable tokenizer: {describe(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # made empty, where files are missing
        raise InputError(f"{key}={source}: has no tokenizer files")
    return tokenizer


@cache
def _read(model_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's contents, and its language model's fields."""
    if not find_spec("transformers"):
        raise InputError(f"model.id={model_id}: needs transformers: pip install transformers")
    try:
        file = _locate(model_id)
        if file.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES // 2**20} MiB")
        record = json.loads(file.read_bytes())
        return record, _language_part(deepcopy(record))
    except InputError:
        raise
    except Exception as error:  # transformers' config classes raise errors of many kinds
        raise InputError(
            f"model.id={model_id}: its {CONFIG_FILE} cannot be read: {describe(error)}"
        ) from None


def _language_part(record: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING

    # A known architecture's class knows its own names, and the defaults that the file leaves
    # out. Another's code is never fetched or run.
    if record.get("model_type") in CONFIG_MAPPING:
        config = CONFIG_MAPPING[record["model_type"]].from_dict(record)
        text = config.get_text_config(decoder=True)
        shapes = {field: getattr(text, field, None) for names in FIELDS.values() for field in names}
        return {**text.to_dict(), **shapes}
    return next((record[name] for name in TEXT_SECTIONS if record.get(name)), record)


def _locate(model_id: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    path = Path(model_id).expanduser()
    if path.exists():
        return path / CONFIG_FILE if path.is_dir() else path
    try:
        return Path(hf_hub_download(model_id, CONFIG_FILE))
    except errors.HFValidationError:
        cause = "no such folder"
    except errors.GatedRepoError:
        cause = "is gated; ask for access on its hub page, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "no such folder or hub model; for a private one, set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        cause = f"is no folder, is not cached, and the hub did not give it ({_reason(error)})"
    except errors.EntryNotFoundError:
        cause = f"has no {CONFIG_FILE}; for an adapter or a GGUF file, name its base model"
    raise InputError(f"model.id={model_id}: {cause}")


def _reason(error: BaseException) -> str:
    return first_line(error.__cause__) if error.__cause__ else "offline"
