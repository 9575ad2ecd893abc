"""The chunk's steps as Triton launches.

The GPU idles until the first GEMM is launched, and every allocation or launch before that costs
10 to 100 microseconds of host time. So that GEMM comes second, and reads its number of rows on the
device; the host learns the number while it runs.
"""

from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlsweep.kernels.grpo import triton_gather, triton_objective, triton_pack, triton_rows
from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.triton_gemm import LIFTED, RAISE, REDO, SCORE, TRY, exp_gemm
from rlsweep.kernels.grpo.triton_launch import launch, own_readback
from rlsweep.kernels.grpo.triton_stats import SPREAD, SUMS
from rlsweep.kernels.grpo.workspace import TILE_TOKENS, Inputs, Scores, Slopes, Workspace, blocks

ROW_BLOCK = 1024
SCAN_PROGRAMS = 1024
WEIGHED_TOKENS = 8
PART_BLOCK = 256
VOCAB_PARTS = 4
LEAD_SHARE = 8  # an eighth
COPY_BLOCK = 4096
COPY_LANES = 64


class Tiling(NamedTuple):
    tokens: int
    vocab: int
    depth: int
    warps: int
    stages: int
    programs: int
    tma: bool = True


@cache
def tiling_for(device: torch.device, tma: bool = True) -> Tiling:
    properties = torch.cuda.get_device_properties(device)
    major, processors = properties.major, properties.multi_processor_count
    if torch.version.hip or major > 9:
        # Untuned: small enough for any shared memory.
        return Tiling(128, 128, 32, 8, 3, 2 * processors, tma and not torch.version.hip)
    # A stage takes 48 KiB, and before Hopper the last needs none. Only sm_80 has room for three.
    stages = 4 if properties.minor == 0 else 3
    return Tiling(128, 256, 64, 8, stages, processors, tma and major == 9)


class TritonWorkspace(Workspace):
    def __init__(
        self, inputs: Inputs, keep_exps: bool, with_entropy: bool, slopes: Slopes | None
    ) -> None:
        super().__init__(inputs, keep_exps, with_entropy, slopes)
        device = self.weight.device
        self._tiling, self._counts = tiling_for(device, inputs.tma), own_readback(device)
        self._parts = blocks(self.vocab_size, self._tiling.vocab)
        height = SUMS.value + self._parts
        self._stats = self.weight.new_empty(height, self.capacity, dtype=torch.float32)
        self._source = (
            self.hidden, self.weight, self.bias, self.token_ids, self.rows, self._stats,
            self.capacity, self.scale, self.cap,
            self.hidden.shape[1], *self.hidden.stride(), *self.token_ids.stride(),
            self.vocab_size, self.hidden_size, ROW_BLOCK,
        )  # fmt: skip

    def start(self, mask: Tensor, movers: Tensor | None) -> None:
        size = mask.numel()
        span = max(4, blocks(size, SCAN_PROGRAMS))
        self._found = mask.new_empty(2, size, dtype=torch.int64)
        launch(
            triton_gather.list_and_gather, (max(1, blocks(size, span)), 1),
            mask.contiguous(), movers, self._found, self._counts.buffer, size, span,
            movers is not None and movers.ndim == 2, TILE_TOKENS,
            *self._source, sanitize_overflow=False,
        )  # fmt: skip
        self._counts.mark_written()
        self._multiply(self._found)

    def listed(self) -> tuple[Tensor, Tensor]:
        live, idle = self._counts.read()
        return self._found[0, :live], self._found[1, :idle]

    def exponentiate(self, positions: Tensor) -> None:
        grid = (len(positions), 1)
        launch(triton_gather.gather, grid, positions, *self._source, sanitize_overflow=False)
        self._multiply(positions)

    def write_scores(self, positions: Tensor, scores: Scores) -> None:
        launch(
            triton_rows.write_scores, (blocks(len(positions), WEIGHED_TOKENS), 1),
            positions, self._stats, self.capacity, *self._peaks_and_moments, *scores,
            self._parts, WEIGHED_TOKENS, PART_BLOCK, num_warps=8,
        )  # fmt: skip

    def weigh_rows(
        self,
        positions: Tensor,
        source: Objective | Tensor,
        logps: Tensor,
        slopes: Tensor,
        pulls: Tensor,
    ) -> None:
        slope_arguments: tuple[Any, ...] = (source, *[None] * 4, 0.0, 0.0, 0.0, False, False)
        if isinstance(source, Objective):
            slope_arguments = (None, *_arguments_of(source))
        launch(
            triton_rows.weigh_rows, (blocks(len(positions), WEIGHED_TOKENS), 1),
            positions, self._stats, self.capacity, self.rows, logps, slopes, pulls, self.scale,
            self.cap, None if self.blend is None else self.blend[2], *slope_arguments,
            logps.shape[1], self.hidden_size, self._parts, WEIGHED_TOKENS, ROW_BLOCK, num_warps=8,
        )  # fmt: skip

    def spread_of(self, positions: Tensor) -> Tensor:
        return self._stats[SPREAD.value, : len(positions)]

    def pack(self) -> None:
        assert self.exps is not None
        stats, width = (self._stats, self.capacity), self.exps.shape[1]
        launch(triton_pack.order_rows, (1, 1), *stats, self._counts.buffer, 2 * ROW_BLOCK)
        self._counts.mark_written()
        self._is_packed = True
        launch(
            triton_pack.fill_holes, (blocks(max(width, self.hidden_size), COPY_BLOCK), COPY_LANES),
            self.rows, self.exps, *stats, self.hidden_size, width, COPY_BLOCK,
        )  # fmt: skip

    def rows_in_use(self, positions: Tensor) -> int:
        return self._counts.read()[0] if self._is_packed else len(positions)

    def mix(self, positions: Tensor) -> None:
        tokens, vocab_size = len(positions), self.vocab_size
        exps, weight, self._lead = self.exps_of(tokens), self.weight, None
        # After packing, a share of the vocabulary goes ahead with all the rows: it keeps the GPU
        # busy while the host learns how many are in use.
        if self._is_packed:
            lead = min(vocab_size - 1, blocks(vocab_size, 128 * LEAD_SHARE) * 128)
            self._lead = exps[:, :lead] @ weight[:lead]
            exps, weight = exps[:, lead:], weight[lead:]
            exps = exps[: self.rows_in_use(positions)]
        parts = self._vocab_parts(tokens, len(weight))
        if parts == 1:
            self._mixed = (exps @ weight)[None]
        else:
            left = exps.unflatten(1, (parts, -1)).transpose(0, 1)
            self._mixed = left @ weight.unflatten(0, (parts, -1))

    def write_hidden_rows(self, positions: Tensor, pulls: Tensor, grad_hidden: Tensor) -> None:
        parts, used, _ = self._mixed.shape
        launch(
            triton_rows.write_hidden_rows, (used, blocks(self.hidden_size, ROW_BLOCK)),
            positions, self._stats, self.capacity, self._lead, self._mixed, self.weight, pulls,
            grad_hidden, parts, self.hidden_size, ROW_BLOCK,
        )  # fmt: skip
        del self._lead, self._mixed

    def add_target_rows(self, positions: Tensor, pulls: Tensor, grad_weight: Tensor) -> None:
        targets, order = self.token_ids.take(positions).int().sort(stable=True)
        triton_rows.add_target_rows[(len(positions), blocks(self.hidden_size, ROW_BLOCK))](
            grad_weight, targets, order, self.hidden, positions, pulls, len(positions),
            self.hidden.shape[1], *self.hidden.stride(), self.hidden_size, ROW_BLOCK,
        )  # fmt: skip

    def evaluate(self, objective: Objective, logps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not objective.is_per_token:
            return objective.evaluate(logps)
        loss, clip_fraction, kl = (logps.new_empty(()) for _ in range(3))
        triton_objective.evaluate[(1,)](
            logps, objective.raw_mask.contiguous(), loss, clip_fraction, kl, logps.numel(),
            *_arguments_of(objective), logps.shape[1], 4 * ROW_BLOCK, num_warps=16,
        )  # fmt: skip
        return loss, clip_fraction, kl

    @staticmethod
    def scale_in_place(tensor: Tensor, factor: Tensor) -> None:
        programs = 8 * tiling_for(tensor.device).programs
        triton_rows.scale_unless_one[(programs,)](tensor, factor, tensor.numel(), 4 * ROW_BLOCK)

    @property
    def _peaks_and_moments(self) -> tuple[Tensor | None, Tensor | None]:
        """Beside each tile's sum: its largest exponent, and its sum of exps times exponents."""
        return self._peaks if self.exps is None else None, self._moments

    @cached_property
    def _peaks(self) -> Tensor:
        return self._stats.new_empty(self._parts, self.capacity)

    @cached_property
    def _moments(self) -> Tensor | None:
        return self._stats.new_empty(self._parts, self.capacity) if self.with_entropy else None

    def _multiply(self, positions: Tensor) -> None:
        tiling, self._is_packed = self._tiling, False
        passes: tuple[Any, ...] = (TRY, RAISE, REDO)
        if self.exps is None:
            passes = (SCORE,)
        elif self.lifts is not None:
            passes, blend = (LIFTED,), (None, None) if self.blend is None else self.blend[:2]
            launch(
                triton_gather.gather_known, (blocks(self.capacity, ROW_BLOCK), 1),
                positions, self._stats, self.capacity, self.lifts, *blend, ROW_BLOCK,
            )  # fmt: skip
        matrices = (
            self._tiles_of(self.rows, tiling.tokens, tiling.depth),
            self._tiles_of(self.weight, tiling.vocab, tiling.depth),
            self._tiles_of(self.exps, tiling.tokens, tiling.vocab // 2),
        )
        for which in passes:
            launch(
                exp_gemm, (tiling.programs, 1),
                *matrices, self.bias, *self._peaks_and_moments, self._stats, self.capacity,
                self.scale, self.cap, self.headroom, self.vocab_size, self.hidden_size,
                *tiling[:3], tiling.programs, tiling.tma, self.blend is not None, which.value,
                num_warps=tiling.warps, num_stages=tiling.stages,
            )  # fmt: skip

    def _tiles_of(self, matrix: Tensor | None, height: int, width: int) -> Any:
        if matrix is None or not self._tiling.tma:
            return matrix
        return TensorDescriptor.from_tensor(matrix, [height, width])

    def _vocab_parts(self, tokens: int, vocab_size: int) -> int:
        """`exps @ weight` has few, long tiles; where they leave SMs idle, its sum is split."""
        processors = self._tiling.programs
        for width in (256, 320):  # cuBLAS's tiles on Hopper, by 128 rows
            waves = blocks(blocks(tokens, 128) * blocks(self.hidden_size, width), processors)
            if tokens * self.hidden_size > 0.95 * waves * processors * 128 * width:
                return 1
        return VOCAB_PARTS if vocab_size % (8 * VOCAB_PARTS) == 0 else 1


def _arguments_of(objective: Objective) -> tuple[Any, ...]:
    return (
        objective.advantages, objective.row_weights, objective.old_logps, objective.ref_logps,
        1.0 - objective.epsilon_low, 1.0 + objective.epsilon_high, float(objective.beta),
        objective.advantages.ndim == 2, objective.use_bias_correction_kl,
    )  # fmt: skip
