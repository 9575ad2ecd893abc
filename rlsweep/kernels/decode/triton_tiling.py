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
    tiling = _for_few_rows(rows, COLUMNS, STAGE_BYTES // (COLUMNS * itemsize))
    least_depth = tiling.depth * tiling.stages  # of a part, which then fills its pipeline
    if rows > FEW_ROWS and itemsize == 2:
        least_depth *= 2  # each part now costs its reader more
        is_sparse = _count_tiles(rows, width, tiling) <= processors(device)
        if rows > (3 if is_sparse else 2) * FEW_ROWS:
            tiling = Tiling(128, COLUMNS, 64, 4, 4)
    most = min(MAX_PARTS, triton.cdiv(depth, least_depth))
    return tiling._replace(parts=count_parts(_count_tiles(rows, width, tiling), most, device))


def tile_whole(rows: int, width: int, matrices: int, itemsize: int, device: torch.device) -> Tiling:
    """For a GEMM that is not split. Each of the `matrices` has `width` rows."""
    waves = width / (COLUMNS * processors(device))
    # Small tiles even out a GPU that large ones barely fill, until reading x again costs more.
    columns = COLUMNS // 2 if rows <= 16 and waves < 2 else COLUMNS
    tiling = _for_few_rows(rows, columns, STAGE_BYTES // (COLUMNS * itemsize * matrices))
    if itemsize > 2:
        return tiling
    if rows > (3 if waves < 1.5 else 1) * FEW_ROWS:
        return Tiling(128, 128 // matrices, 64, 8, 3)
    # With three stages, three programs share a processor, and two tiles of rows are one wave.
    return tiling._replace(stages=4) if matrices > 1 and rows != 2 * FEW_ROWS else tiling


def _for_few_rows(rows: int, columns: int, depth: int) -> Tiling:
    """It has as many stages as let two programs share a processor's shared memory."""
    block_rows = min(FEW_ROWS, max(16, triton.next_power_of_2(rows)))
    return Tiling(block_rows, columns, depth, columns // 16, 4 if rows <= 32 else 3)


def _count_tiles(rows: int, width: int, tiling: Tiling) -> int:
    return int(triton.cdiv(rows, tiling.rows) * triton.cdiv(width, tiling.columns))
