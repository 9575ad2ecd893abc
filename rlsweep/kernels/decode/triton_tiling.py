"""How a step's GEMMs are cut into programs. The sizes were tuned on an H100."""

from typing import NamedTuple

import torch
import triton

from rlsweep.kernels.decode.triton_parts import count_parts
from rlsweep.kernels.processors import processors

COLUMNS = 64  # the weights are the left operand, of which Hopper's MMA takes 64 rows
FEW_ROWS = 64  # up to here, a GEMM costs only the reading of its weights
MAX_PARTS = 8
SMALL_MATRIX = 2**23  # weights; larger tiles of such a matrix would leave processors idle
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
    most, each = triton.cdiv(depth, tiling.depth * tiling.stages), 2  # a part fills its pipeline
    if rows > 16 and itemsize == 2:
        # Parts now cost their reader more, so each processor has one program with a deep pipeline.
        most, each = depth // (384 if rows <= FEW_ROWS else 512), 1
        if rows <= FEW_ROWS:
            tiling = tiling._replace(stages=6 if rows <= 32 else 4)
        elif width * depth < SMALL_MATRIX:
            tiling = tiling._replace(stages=5)
        elif rows <= 2 * FEW_ROWS:
            tiling = Tiling(128, COLUMNS, 128, 4, 4)
        else:
            tiling = Tiling(128, 128, 64, 8, 5)
    tiles = _count_tiles(rows, width, tiling)
    return tiling._replace(parts=count_parts(tiles, min(MAX_PARTS, most), device, each))


def tile_whole(rows: int, width: int, matrices: int, itemsize: int, device: torch.device) -> Tiling:
    """For a GEMM that is not split. Each of the `matrices` has `width` rows."""
    waves = width / (COLUMNS * processors(device))
    # Small tiles even out a GPU that large ones barely fill, until reading x again costs more.
    columns = COLUMNS // 2 if rows <= 32 and waves < 2 else COLUMNS
    tiling = _for_few_rows(rows, columns, STAGE_BYTES // (COLUMNS * itemsize * matrices))
    if itemsize > 2:
        return tiling
    if rows > FEW_ROWS and waves >= 1.5:
        return Tiling(128, 128 // matrices, 64, 8, 3)
    # With three stages, three programs share a processor, and two tiles of rows are one wave.
    return tiling._replace(stages=4) if matrices > 1 and rows != 2 * FEW_ROWS else tiling


def _for_few_rows(rows: int, columns: int, depth: int) -> Tiling:
    """It has as many stages as let two programs share a processor's shared memory."""
    block_rows = min(FEW_ROWS, max(16, triton.next_power_of_2(rows)))
    return Tiling(block_rows, columns, depth, columns // 16, 4 if rows <= 32 else 3)


def _count_tiles(rows: int, width: int, tiling: Tiling) -> int:
    return int(triton.cdiv(rows, tiling.rows) * triton.cdiv(width, tiling.columns))
