"""The buffers that a decode step reads and writes. A CUDA graph holds their addresses."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlsweep.kernels.decode.weights import Weights


class Cache(NamedTuple):
    """Of one layer. A row's first token is at index 0, however its prompt was padded."""

    keys: Tensor  # [rows, kv_heads, capacity, head_dim]
    values: Tensor


class State:
    def __init__(self, weights: Weights, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        like = weights.embedding
        shape = (rows, weights.kv_heads, capacity, weights.head_dim)
        self.caches = [Cache(like.new_zeros(shape), like.new_zeros(shape)) for _ in weights.layers]
        self.rotation: Tensor | None = None  # [2, capacity, head_dim]: cosines and sines
        with like.device:
            self.current = torch.zeros(rows, dtype=torch.int64)  # the token to feed next
            self.positions = torch.zeros(rows, dtype=torch.int64)  # of that token
            self.steps = torch.zeros(rows, dtype=torch.int64)  # tokens drawn so far
            self.uniforms = torch.zeros(rows, capacity, dtype=torch.float32)  # by step
            self.tokens = torch.zeros(rows, capacity, dtype=torch.int64)
            self.logprobs = torch.zeros(rows, capacity, dtype=torch.float32)
            if weights.rotary:
                self.rotation = torch.cat(
                    weights.rotary(self.logprobs, torch.arange(capacity)[None])
                )
