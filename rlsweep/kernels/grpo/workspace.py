"""The steps on one chunk of tokens, which PyTorch and Triton each implement.

With z the logits over the temperature and t the target, a chunk holds only
exps[i, j] = exp(z[i, j] - shift[i]), with zero at j = t. The gradient by the products, which are
hidden @ weight.T + bias, is then

    spread[i] * exps[i, j]   away from the target, with spread = -scale * slope / sum of exps
    pull[i]                  at the target,        with pull = scale * slope * (1 - p[t])

where slope is d loss / d log-prob. Both factors are one number a row, so they scale the small
operands of the backward GEMMs and no pass over `exps` is needed. A soft cap's derivative, and the
blend that a gradient through the entropy needs, multiply `exps` after it is summed, and the pull.

The shift is the target's logit plus a lift, which raises it to the row's maximum. Scoring finds
every row's lift. Without those, only rows whose maximum is more than the headroom above the target
are lifted, by repeating the GEMM. `positions` index the flattened [B, S] grid.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective

MAX_CHUNK_TOKENS = 2048
MAX_CHUNK_BYTES = 640 * 2**20
TILE_TOKENS = 128
# Rows of `exps` start on 128-byte lines, which tile stores and cuBLAS's fast kernels need.
LINE_VALUES = 64
HEADROOM = 40.0  # e^40 leaves bf16 and fp32 room for the sums and for 1 / sum


class Inputs(NamedTuple):
    """z = scale * cap * tanh(products / cap), or without a cap, scale * products."""

    hidden: Tensor  # [B, S, H]
    weight: Tensor  # [V, H], contiguous
    bias: Tensor | None  # [V], contiguous
    token_ids: Tensor  # [B, S]
    scale: float
    cap: float | None
    accumulate_fp32: bool
    chunk_tokens: int | None
    tma: bool

    @property
    def needs_gradients(self) -> bool:
        leaves = self.hidden, self.weight, self.bias
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in leaves)


class Scores(NamedTuple):
    """Contiguous fp32 [B, S] grids. Those that are None are not wanted."""

    logps: Tensor
    lifts: Tensor | None = None
    entropy: Tensor | None = None


class Slopes(NamedTuple):
    """What a backward pass knows of each token before its first GEMM, in contiguous fp32."""

    values: Tensor  # [B, S]; a token with zero is left out
    lifts: Tensor | None  # [B, S]
    # [3, B, S], with lifts. Exps are multiplied by blend[0] + blend[1] * (z - shift), and
    # blend[2] stands for 1 - p[t] in the pull.
    blend: Tensor | None = None


class Workspace(ABC):
    def __init__(
        self, inputs: Inputs, keep_exps: bool, with_entropy: bool, slopes: Slopes | None
    ) -> None:
        self.hidden, self.weight, self.bias, self.token_ids, self.scale, self.cap = inputs[:6]
        self.with_entropy = with_entropy
        self.lifts, self.blend = (None, None) if slopes is None else slopes[1:]
        self.vocab_size, self.hidden_size = self.weight.shape
        affordable = MAX_CHUNK_BYTES // (self.vocab_size * self.weight.element_size())
        limit = min(MAX_CHUNK_TOKENS, max(1, affordable // TILE_TOKENS) * TILE_TOKENS)
        # The Triton kernels index a chunk's sums, one a token and tile, in 32 bits.
        indexable = 2**31 // (blocks(self.vocab_size, TILE_TOKENS) + 16)
        self.capacity = max(1, min(inputs.chunk_tokens or limit, indexable, self.token_ids.numel()))
        self.headroom = 0.0 if self.weight.dtype == torch.float16 else HEADROOM
        self.rows = self.weight.new_empty(self.capacity, self.hidden_size)
        width = blocks(self.vocab_size, LINE_VALUES) * LINE_VALUES
        self.exps = self.weight.new_empty(self.capacity, width) if keep_exps else None

    def split(self, positions: Tensor) -> tuple[Tensor, ...]:
        """Chunks of near-equal size: a short last one would pay a whole pass over the weight."""
        if not (tokens := len(positions)):
            return ()
        even = blocks(tokens, blocks(tokens, self.capacity))
        return tuple(positions.split(min(self.capacity, blocks(even, TILE_TOKENS) * TILE_TOKENS)))

    def exps_of(self, rows: int) -> Tensor:
        assert self.exps is not None
        return self.exps[:rows, : self.vocab_size]

    @abstractmethod
    def start(self, mask: Tensor, movers: Tensor | None) -> None:
        """Begins to list the mask's non-zero places: idle where `movers` is zero.

        `movers` is [B] or [B, S].
        """

    @abstractmethod
    def listed(self) -> tuple[Tensor, Tensor]:
        """The live and the idle positions. The first chunk of the live is already exponentiated."""

    @abstractmethod
    def exponentiate(self, positions: Tensor) -> None:
        """Makes this the current chunk: fills `rows`, the sums and, unless it is None, `exps`."""

    @abstractmethod
    def write_scores(self, positions: Tensor, scores: Scores) -> None:
        """For a chunk that was exponentiated with no known lifts."""

    @abstractmethod
    def weigh_rows(
        self,
        positions: Tensor,
        source: Objective | Tensor,
        logps: Tensor,
        slopes: Tensor,
        pulls: Tensor,
    ) -> None:
        """Fills the three grids, with slopes from `source`, and multiplies `rows` by spread."""

    @abstractmethod
    def spread_of(self, positions: Tensor) -> Tensor:
        """[tokens], between `weigh_rows` and `pack`."""

    @abstractmethod
    def pack(self) -> None:
        """Moves the rows whose spread is not zero to the front; the later steps skip the rest."""

    @abstractmethod
    def rows_in_use(self, positions: Tensor) -> int: ...

    @abstractmethod
    def mix(self, positions: Tensor) -> None:
        """Computes exps @ weight."""

    @abstractmethod
    def write_hidden_rows(self, positions: Tensor, pulls: Tensor, grad_hidden: Tensor) -> None:
        """grad_hidden[positions] = spread * (exps @ weight) + pull * weight[targets]."""

    @abstractmethod
    def add_target_rows(self, positions: Tensor, pulls: Tensor, grad_weight: Tensor) -> None:
        """grad_weight[targets] += pull * hidden[positions], summed in fp32, for any number."""

    def evaluate(self, objective: Objective, logps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return objective.evaluate(logps)

    @staticmethod
    @abstractmethod
    def scale_in_place(tensor: Tensor, factor: Tensor) -> None: ...


def blocks(size: int, block: int) -> int:
    return -(-size // block)
