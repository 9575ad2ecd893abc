"""Runs what the scheduler has chosen: it lays rows out as a batch, and launches forward passes."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlsweep.kernels.decode.batch import Batch, cut_tiles, page_tables, tile_tokens, upload
from rlsweep.kernels.decode.cache import Cache, count_pages
from rlsweep.kernels.decode.completions import Completions, Slots
from rlsweep.kernels.decode.forward import Forward
from rlsweep.kernels.decode.graphs import Graphs
from rlsweep.kernels.decode.scheduler import Row, Span
from rlsweep.kernels.decode.weights import Weights

PREFILL_TOKENS = 16384  # at a time; it bounds the activations
MAX_SLOTS = 1024  # rows that run at once
SLOT_STEP = 64  # graphs are for powers of two up to this many rows, and then for its multiples
MIN_POSITIONS = 2048
# Of a layer's cache. Sparing less does not pay for a kernel that reads each prompt once, since L2
# serves all rows but the first.
MIN_SPARED_BYTES = 80 * 2**20


class Shape(NamedTuple):
    """What differs between the graphs of a step. Each count is rounded up, so they are few."""

    slots: int
    tiles: int = 0
    longest_prompt: int = 0


class Runner:
    """Owns the buffers whose addresses the graphs hold. It holds no weights and no pages."""

    def __init__(
        self, weights: Weights, rows: int, length: int, cache: Cache, has_graphs: bool
    ) -> None:
        self.cache, self._device = cache, weights.device
        self.max_slots = min(MAX_SLOTS, _round_slots(rows))
        self._max_length = max(MIN_POSITIONS, _power_of_two(length))
        self._width = count_pages(self._max_length) + 1  # a prompt's last page may be partly empty
        self._tile_tokens = tile_tokens(weights, is_step=True)
        self._graphs = Graphs() if has_graphs else None
        self._rotations = _rotations(weights, self._max_length)
        with self._device:
            self._owners = torch.arange(self.max_slots)
            self._slots = Slots(*(torch.zeros_like(self._owners) for _ in range(3)))
            self._prompt_lengths = torch.zeros_like(self._owners)
            self._tables = self._owners.new_zeros(self.max_slots, self._width)
            self._tiles = self._owners.new_zeros(_power_of_two(self.max_slots), 2)

    def fits(self, rows: int, length: int) -> bool:
        return min(rows, MAX_SLOTS) <= self.max_slots and length <= self._max_length

    def prefill(self, forward: Forward, spans: Sequence[Span], completions: Completions) -> None:
        most = tile_tokens(forward.weights, is_step=False)
        send = partial(upload, device=self._device)
        for chunk in _chunks(spans):
            rows, counts = [span.row for span in chunk], [span.stop - span.start for span in chunk]
            owners = np.repeat(np.arange(len(chunk)), counts)
            positions = np.concatenate([np.arange(span.start, span.stop) for span in chunk])
            indices, lengths = np.array([(row.index, row.prompt.length) for row in rows]).T
            firsts = indices * completions.history.shape[1] + completions.start - 1 - lengths
            tokens = completions.history.take(send(firsts[owners] + positions))
            batch = Batch(
                self.cache, self._rotations, send(positions), send(owners), send(lengths),
                send(page_tables(rows, self._width)), send(cut_tiles(counts, most)), most,
            )  # fmt: skip
            forward.prefill(tokens, batch)

    def load(self, rows: Sequence[Row], completions: Completions) -> Shape:
        """Puts the rows into the first slots, and returns the shape of their steps."""
        count, device = len(rows), self._device
        self._slots.rows[:count] = upload([row.index for row in rows], device)
        self._prompt_lengths[:count] = upload([row.prompt.length for row in rows], device)
        self._tables[:count] = upload(page_tables(rows, self._width), device)
        self._slots.positions[count:] = -1
        completions.resume(self._first_slots(count), self._prompt_lengths[:count])

        slots = _round_slots(count) if self._graphs else count
        runs = [len(list(run)) for _, run in groupby(row.prompt for row in rows)]
        tiles = cut_tiles(runs, self._tile_tokens)
        spared = sum(rows[first].prompt.length * (size - 1) for first, size in tiles)
        if spared * self.cache.token_bytes <= MIN_SPARED_BYTES:
            return Shape(slots)
        tiles += [(0, 0)] * (_power_of_two(len(tiles)) - len(tiles))
        self._tiles[: len(tiles)] = upload(tiles, device)
        return Shape(slots, len(tiles), _power_of_two(max(row.prompt.length for row in rows)))

    def step(self, forward: Forward, shape: Shape) -> tuple[Tensor, Slots]:
        """The logits of each slot's next token. It never waits for a GPU that has graphs."""
        count, slots = shape.slots, self._first_slots(shape.slots)

        def run() -> Tensor:
            batch = Batch(
                self.cache, self._rotations, slots.positions, self._owners[:count],
                self._prompt_lengths[:count], self._tables[:count], self._tiles[: shape.tiles],
                self._tile_tokens, shape.longest_prompt,
            )  # fmt: skip
            return forward.step(slots.tokens, batch)

        return forward.logits(self._graphs.run(shape, run) if self._graphs else run()), slots

    def warm_up(self, forward: Forward, rows: int) -> None:
        """Captures a step for each batch size that `rows` can shrink to."""
        if self._graphs:
            self._slots.positions.fill_(-1)
            sizes = {_round_slots(count + 1) for count in range(min(rows, self.max_slots))}
            for slots in sorted(sizes, reverse=True):  # so that each fits in the memory of the last
                self.step(forward, Shape(slots))

    def _first_slots(self, count: int) -> Slots:
        return Slots(*(values[:count] for values in self._slots))


def _rotations(weights: Weights, length: int) -> dict[str | None, Tensor]:
    if weights.rotary is None:
        return {}
    like = torch.empty(0, dtype=torch.float32, device=weights.device)
    positions = torch.arange(length, device=weights.device)[None]
    return {
        rope: torch.cat(weights.rotary(like, positions, *([rope] if rope else [])))
        for rope in {layer.attention.rope for layer in weights.layers}
    }


def _chunks(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """At most PREFILL_TOKENS at a time. The rest of a span that is cut reads what was stored."""
    chunk: list[Span] = []
    room = PREFILL_TOKENS
    for row, start, stop in spans:
        while start < stop:
            count = min(room, stop - start)
            chunk.append(Span(row, start, start + count))
            start, room = start + count, room - count
            if not room:
                yield chunk
                chunk, room = [], PREFILL_TOKENS
    if chunk:
        yield chunk


def _round_slots(rows: int) -> int:
    return _power_of_two(rows) if rows <= SLOT_STEP else -(-rows // SLOT_STEP) * SLOT_STEP


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
