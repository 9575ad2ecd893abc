"""How a step's GEMMs are cut into programs. The sizes were tuned on an H100."""

from typing import NamedTuple

import torch
import triton

from rlsweep.kernels.decode.triton_parts import count_parts
from rlsweep.kernels.processors import processors

COLUMNS = 64  # the weights are the left operand, of which Hopper's MMA takes 64 rows
FEW_ROWS = 64  # up to here, a GEMM costs only the reading of its weights
MAX_PARTS = 8
STAGE_BYTES = 16 * 1024  # of weights, in each stage of the pipeline


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int = 1  # the most into which the depth is split


def tile_parts(rows: int, width: int, depth: int, itemsize: int, device: torch.device) -> Tiling:
    """For a GEMM whose reader sums its parts."""
    if rows <= FEW_ROWS or itemsize > 2:
        tiling, each = _for_few_rows(rows, COLUMNS, STAGE_BYTES // (COLUMNS * itemsize)), 2
    elif width * depth < 2**23:
        tiling, each = Tiling(64, 64, 128, 4, 3), 1
    else:
        tiling, each = Tiling(128, 128, 64, 8, 4), 1
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(width, tiling.columns)
    most = min(MAX_PARTS, triton.cdiv(depth, tiling.depth * tiling.stages))  # a part fills them
    return tiling._replace(parts=count_parts(tiles, most, device, each))


def tile_whole(rows: int, width: int, matrices: int, itemsize: int, device: torch.device) -> Tiling:
    """For a GEMM that is not split. Each of the `matrices` has `width` rows."""
    if rows <= FEW_ROWS or itemsize > 2:
        # Halved tiles even out a GPU that whole ones barely fill; with more rows, x costs more.
        is_halved = rows <= 16 and width < 2 * COLUMNS * processors(device)
        depth = STAGE_BYTES // (COLUMNS * itemsize * matrices)
        return _for_few_rows(rows, COLUMNS // (1 + is_halved), depth)
    return Tiling(128, 128 // matrices, 64, 4, 3)


def _for_few_rows(rows: int, columns: int, depth: int) -> Tiling:
    """It has as many stages as let two programs share a processor's shared memory."""
    block_rows = min(FEW_ROWS, max(16, triton.next_power_of_2(rows)))
    return Tiling(block_rows, columns, depth, columns // 16, 4 if rows <= 32 else 3)
