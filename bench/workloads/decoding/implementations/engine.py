"""What the serving engines' entries share. They take lists of ids, and give no logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.workloads.decoding.interface import Completions, Request

FREE_MEMORY_SHARE = 0.7  # the rest is for the engine's activations, the scorer and the check
LOOPBACK_ONLY = {"DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def unpadded(prompts: Tensor, mask: Tensor) -> list[list[int]]:
    rows = zip(prompts.tolist(), mask.sum(1).tolist(), strict=True)
    return [row[-length:] for row, length in rows]


def padded(tokens: Sequence[Sequence[int]], logprobs: Sequence[Sequence[float]]) -> Completions:
    def stack(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)

    return Completions(stack(tokens, torch.int64), stack(logprobs, torch.float32))


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in model.parameters())


def block_bytes(model: Any, block_tokens: int) -> int:
    """Of the keys and values in one block of a pool, over all layers."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(
        2 * config.num_hidden_layers * heads * head_dim * model.dtype.itemsize * block_tokens
    )


def pool_blocks(
    model: Any, request: Request, block_tokens: int, pool_gib: float | None, taken_bytes: int = 0
) -> int:
    """Enough that no row ever waits, as far as a GPU has room once `taken_bytes` are gone."""
    size = block_bytes(model, block_tokens)
    if pool_gib is not None:
        return max(1, int(pool_gib * 2**30 / size))
    row_blocks = (request.prompt_tokens + request.new_tokens) // block_tokens + 2
    wanted = (request.batch_size + 1) * row_blocks  # engines keep a few blocks for themselves
    if model.device.type != "cuda":
        return wanted
    torch.cuda.empty_cache()
    room = FREE_MEMORY_SHARE * (torch.cuda.mem_get_info()[0] - taken_bytes)
    return min(wanted, max(2 * row_blocks, int(room / size)))
