"""The keys and values, in pages that are allocated as they are needed."""

import math
import sys

import torch
from torch import Tensor

from rlsweep.kernels.decode.weights import Weights

PAGE_TOKENS = 64
CHUNK_BYTES = 64 * 2**20  # the cache grows by up to this much at a time
CHUNK_PAGES = 32
ACTIVATION_BYTES = 4 * 2**30  # a cache with no budget leaves this much free, or half if less


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Cache:
    """A page is known by its address, so the cache grows with no copy and no new CUDA graph.

    A chunk is [layers, pages, keys and values, kv_heads, PAGE_TOKENS, head_dim].
    """

    def __init__(self, weights: Weights, budget_gib: float | None) -> None:
        attention, layers = weights.layers[0].attention, len(weights.layers)
        page = (2, attention.kv_heads, PAGE_TOKENS, attention.head_dim)
        self.dtype, self._device, self._budget_gib = weights.dtype, weights.device, budget_gib
        self.token_bytes = math.prod(page) // PAGE_TOKENS * self.dtype.itemsize  # in one layer
        self._page_bytes = self.token_bytes * PAGE_TOKENS * layers
        chunk_pages = max(1, min(CHUNK_PAGES, CHUNK_BYTES // self._page_bytes))
        self._limit = 0
        if budget_gib is not None:
            pages = int(budget_gib * 2**30 // self._page_bytes)
            chunk_pages = max(1, min(chunk_pages, pages // CHUNK_PAGES))
            self._limit = pages - pages % chunk_pages
        self._chunk_shape = (layers, chunk_pages, *page)
        self.layer_stride = math.prod(self._chunk_shape[1:])
        self.pages: dict[int, Tensor] = {}  # by address; each has all layers
        self._free: list[int] = []

    @property
    def room(self) -> int:
        """How many more pages may be taken."""
        return self._limit - len(self.pages) + len(self._free)

    def reset(self, row_pages: int) -> None:
        """Frees all pages for a new call, in which one row may need `row_pages`."""
        self._free = list(self.pages)[::-1]
        if self._budget_gib is None:
            free = _free_bytes(self._device)
            spare = max(free - ACTIVATION_BYTES, free // 2) // self._page_bytes
            self._limit = max(row_pages, len(self.pages) + spare)
        elif row_pages > self._limit:
            raise ValueError(
                f"cache_gib={self._budget_gib}: holds {self._limit * PAGE_TOKENS} tokens, and one "
                f"row with its prompt may need {row_pages * PAGE_TOKENS}"
            )

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            chunk = torch.empty(self._chunk_shape, dtype=self.dtype, device=self._device)
            added = {page.data_ptr(): page for page in chunk.unbind(1)}
            self.pages |= added
            self._free += reversed(added)
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += pages

    def release(self) -> None:
        self.pages, self._free = {}, []


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return sys.maxsize
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(allowed, free + torch.cuda.memory_reserved(device))
    return max(0, reachable - torch.cuda.memory_allocated(device))
