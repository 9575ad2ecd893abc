"""Turns the settings of transformers' `generate` into a call of `GraphDecoder`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlsweep.kernels.decode.decoder import GraphDecoder
from rlsweep.kernels.errors import UnsupportedModel
from rlsweep.trl import private

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
FOLLOWED = (*SAMPLING, "do_sample", "max_new_tokens", "eos_token_id")
# These do not change which tokens are drawn.
IGNORED = (
    "_from_model_config", "bos_token_id", "cache_config", "cache_implementation", "compile_config",
    "disable_compile", "max_length", "output_attentions", "output_hidden_states", "pad_token_id",
    "transformers_version", "use_cache",
)  # fmt: skip


def read_options(config: Any, model_config: Any, eos_token_ids: Sequence[int]) -> dict[str, Any]:
    """The decoder's options, from two `GenerationConfig`s. Raises UnsupportedModel."""
    settings = defaults = private.generation_defaults()
    for source in (model_config, config):
        settings = settings | {k: v for k, v in source.to_dict().items() if v is not None}
    for key, value in settings.items():
        if key not in (*FOLLOWED, *IGNORED) and value != defaults.get(key):
            raise UnsupportedModel(f"GraphDecoder does not generate with {key}={value}")
    if "max_new_tokens" not in settings:
        raise UnsupportedModel("GraphDecoder needs a max_completion_length")
    options = {key: settings.get(key) for key in (*SAMPLING, "max_new_tokens")}
    # TRL would count a row that ends at another id as truncated, and might mask it.
    if others := {*np.ravel(settings.get("eos_token_id", [])).tolist()} - {*eos_token_ids}:
        raise UnsupportedModel(f"{min(others)} ends generation, but is no EOS of the model")
    options["eos_token_id"] = sorted({*eos_token_ids} - {None})
    return options if settings["do_sample"] else options | {"temperature": 0.0}


def complete(
    decoder: GraphDecoder, prompts: Sequence[Sequence[int]], options: dict[str, Any],
    device: torch.device,
) -> list[list[int]]:  # fmt: skip
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(prompts)
    # As transformers does, this draws on the device. The host's generator shuffles TRL's rows.
    seed = int(torch.randint(2**62, (), device=device))
    out = decoder.generate(torch.from_numpy(ids), torch.from_numpy(mask), seed=seed, **options)
    return [
        row[:n].tolist() for row, n in zip(out.tokens.cpu(), out.mask.sum(1).tolist(), strict=True)
    ]
