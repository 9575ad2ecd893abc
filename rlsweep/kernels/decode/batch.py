"""The tokens of one forward pass, and where their rows' keys and values lie."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlsweep.kernels.decode.cache import Cache
from rlsweep.kernels.decode.scheduler import Row
from rlsweep.kernels.decode.weights import Weights

TILE_BYTES = 32 * 1024  # of the queries that a program of a prefill holds
STEP_TILE_QUERIES = 64  # of which Hopper's MMA takes no fewer


class Batch(NamedTuple):
    """A row's table lists its prompt's pages and then its own, which begin on a new page."""

    cache: Cache
    rotations: dict[str | None, Tensor]  # by `Attention.rope`: [cosines and sines, positions, dim]
    positions: Tensor  # [tokens]; -1 where a slot is idle
    owners: Tensor  # [tokens]: each token's row in the next two
    prompt_lengths: Tensor  # [rows]
    tables: Tensor  # [rows, pages]: addresses
    tiles: Tensor  # [tiles, (first token, count)]: tokens that read the same pages together
    tile_tokens: int  # the most in a tile
    longest_prompt: int = 0  # of a step with tiles, rounded up


def tile_tokens(weights: Weights, is_step: bool) -> int:
    attention = weights.layers[0].attention
    queries = TILE_BYTES // (max(128, attention.head_dim) * weights.dtype.itemsize)
    if weights.dtype.itemsize > 2:  # without tensor cores, a tile needs more registers
        queries //= 2
    if is_step:
        queries = min(queries, STEP_TILE_QUERIES)
    return max(1, queries * attention.kv_heads // attention.heads)


def cut_tiles(counts: Iterable[int], most: int) -> list[tuple[int, int]]:
    """Cuts consecutive runs of tokens, so that no tile spans two runs."""
    tiles, start = [], 0
    for count in counts:
        tiles += [(start + done, min(most, count - done)) for done in range(0, count, most)]
        start += count
    return tiles


def page_tables(rows: Sequence[Row], width: int) -> NDArray[np.int64]:
    tables = np.zeros((len(rows), width), np.int64)
    for table, row in zip(tables, rows, strict=True):
        pages = row.prompt.pages + row.pages
        table[: len(pages)] = pages
    return tables


def upload(values: Any, device: torch.device) -> Tensor:
    """It goes through pinned memory, so that the host does not wait for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
