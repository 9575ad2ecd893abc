"""In what way a tensor is wrong, for the person who has to mend it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def diagnose(
    blocks: Iterable[tuple[Tensor, Tensor]],
    grid: torch.Size,
    bound: float,
    row_bound: float,
    kinds: Mapping[str, Tensor],
) -> str | None:
    """`blocks` pairs its rows with the reference's. Each of `kinds` marks places of the `grid`."""
    sums = [_row_sums(found.double(), expected.double()) for found, expected in blocks]
    own, expected, shared, error = torch.cat(sums, 1).cpu()
    if not own.any():
        return "is all zeros"
    factor = shared.sum() / expected.sum()
    scaled = factor * shared.sum()
    if own.sum() - scaled <= bound**2 * scaled and abs(factor - 1) > bound:
        return f"is {factor:.3g} times the reference"
    is_wrong = (error > row_bound**2 * expected.max()).view(grid)
    if not grid or not is_wrong.any():
        return None
    counts = [
        f"{count} of {int(places.sum())} {kind}"
        for kind, places in (kinds or {"rows": torch.ones_like(is_wrong)}).items()
        if (count := int(is_wrong[places].sum()))
    ]
    worst = [int(index) for index in torch.unravel_index(error.argmax(), grid)]
    return f"is off in {' and '.join(counts)}, most at {worst}"


def _row_sums(found: Tensor, expected: Tensor) -> Tensor:
    gap = found - expected
    pairs = ((found, found), (expected, expected), (found, expected), (gap, gap))
    return torch.stack([torch.linalg.vecdot(*pair) for pair in pairs])
