"""Which sequences share a pack: few packs, all about as full, so that little padding is left."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BALANCING_ROUNDS = 16
SWAPPABLE = 8  # of a pack's longest sequences; one with more has short ones that level it already

Integers = NDArray[np.int64]


def pack_lengths(lengths: Sequence[int], capacity: int, multiple: int = 1) -> list[list[int]]:
    """Indices into `lengths`, by pack. The packs number a multiple of `multiple`."""
    if capacity < 1 or multiple < 1:
        raise ValueError(f"capacity={capacity} and multiple={multiple} must be at least 1")
    sizes = np.asarray(lengths, dtype=np.int64)
    if not len(sizes):
        return []
    if sizes.min() < 1:
        raise ValueError(f"sequence {sizes.argmin()} has {sizes.min()} tokens")
    if sizes.max() > capacity:
        raise ValueError(
            f"sequence {sizes.argmax()} has {sizes.max()} tokens, and a pack holds {capacity}; "
            "sequences are never cut or dropped"
        )
    order = np.argsort(-sizes, kind="stable")
    falling = sizes[order].tolist()
    count = round_up(-(-int(sizes.sum()) // capacity), multiple)
    packs = _fill(falling, capacity, count)
    if len(packs) > count and falling[-1] <= capacity // 2:  # those opened late have room left
        packs = _fill(falling, capacity, round_up(len(packs), multiple))
    packs += [[] for _ in range(-len(packs) % multiple)]
    indices = order.tolist()
    return [[indices[rank] for rank in pack] for pack in _balance(packs, sizes[order])]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _fill(falling: Sequence[int], capacity: int, count: int) -> list[list[int]]:
    """Each goes to the emptiest pack, or to a new one where that has no room."""
    packs: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for rank, size in enumerate(falling):
        load, number = loads[0]
        if load + size <= capacity:
            heapq.heapreplace(loads, (load + size, number))
            packs[number].append(rank)
        else:
            heapq.heappush(loads, (size, len(packs)))
            packs.append([rank])
    return packs


def _balance(packs: list[list[int]], sizes: Integers) -> list[list[int]]:
    """Pairs full packs with empty ones, and makes the swap that levels each pair best."""
    vacant = len(sizes)  # a sequence of no tokens, so that a move is a swap too
    sizes = np.append(sizes, 0)
    slots = np.array([(pack[:SWAPPABLE] + [vacant] * SWAPPABLE)[:SWAPPABLE] for pack in packs])
    listed = sizes.tolist()
    loads = np.array([sum(listed[rank] for rank in pack) for pack in packs])
    half = len(packs) // 2
    for turn in range(BALANCING_ROUNDS if half else 0):
        by_load = np.argsort(loads, kind="stable")
        light, heavy = np.roll(by_load[:half], -(turn % 4)), by_load[::-1][:half]
        uneven = loads[heavy] - loads[light] > 1
        heavy, light = heavy[uneven], light[uneven]
        moved = sizes[slots[heavy]][:, :, None] - sizes[slots[light]][:, None, :]
        gap = loads[heavy] - loads[light]
        gap_after = np.abs(gap[:, None] - 2 * moved.reshape(-1, SWAPPABLE**2))
        gains = gap_after.min(axis=1) < gap
        heavy, light = heavy[gains], light[gains]
        give, take = np.divmod(gap_after.argmin(axis=1)[gains], SWAPPABLE)
        given, taken = slots[heavy, give], slots[light, take]
        slots[heavy, give], slots[light, take] = taken, given
        loads[heavy] -= sizes[given] - sizes[taken]
        loads[light] += sizes[given] - sizes[taken]
    return [
        [rank for rank in first if rank != vacant] + pack[SWAPPABLE:]
        for first, pack in zip(slots.tolist(), packs, strict=True)
    ]
