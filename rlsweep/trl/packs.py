"""Divides padded rows into packs, and lays a pack out with no padding and each prompt once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlsweep.kernels.decode.batch import upload

# Attention gathers a prompt's keys for each of its rows, and that copy has to stay small too.
KEYS_PER_TOKEN = 4

Ids = NDArray[np.int64]


class Row(NamedTuple):
    prompt: Ids
    completion: Ids  # empty if it is masked


def read_rows(input_ids: Tensor, attention_mask: Tensor, completion_width: int) -> list[Row]:
    """Copies TRL's batch to the host. Its last `completion_width` columns are completions."""
    edge = input_ids.shape[1] - completion_width
    rows = [
        Row(ids[:edge][real[:edge]], ids[edge:][real[edge:]])
        for ids, real in zip(
            input_ids.cpu().numpy(), attention_mask.bool().cpu().numpy(), strict=True
        )
    ]
    if not all(len(row.prompt) for row in rows):
        raise ValueError("a prompt has no tokens, so nothing predicts its completion's first token")
    return rows


def plan_packs(rows: Sequence[Row], max_tokens: int) -> list[list[int]]:
    """Each pack's rows. Packs are few and about equal, and divide a group only if it cannot fit."""
    pieces = [piece for group in _groups(rows) for piece in _cut(rows, group, max_tokens)]
    pieces.sort(reverse=True)
    for number in count(1):
        sizes, packs = [0] * number, list[list[int]]([] for _ in range(number))
        for size, members in pieces:
            lightest = sizes.index(min(sizes))
            sizes[lightest] += size
            packs[lightest] += members
        if max(sizes) <= max_tokens or number == len(pieces):
            break
    return packs


def divide_packs(packs: list[list[int]], number: int) -> list[list[int]]:
    """Halves those with the most rows until there are `number`."""
    while len(packs) < number:
        *others, largest = sorted(packs, key=len)
        packs = [*others, largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return packs


def _groups(rows: Sequence[Row]) -> list[list[int]]:
    """The rows of each prompt. Its last token may differ, since each row computes that itself."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[row.prompt[:-1].tobytes()].append(index)
    return list(groups.values())


def _cut(rows: Sequence[Row], group: list[int], max_tokens: int) -> Iterator[tuple[int, list[int]]]:
    """Yields pieces of a group that fit in a pack, each with the room that it takes."""
    prefix = len(rows[group[0]].prompt) - 1

    def size(members: list[int]) -> int:
        tokens = prefix + sum(len(rows[index].completion) for index in members)
        return max(tokens, (tokens + prefix * len(members)) // KEYS_PER_TOKEN)

    piece: list[int] = []
    for index in group:
        if piece and size([*piece, index]) > max_tokens:
            yield size(piece), piece
            piece = []
        piece.append(index)
    yield size(piece), piece


class Pack:
    """Rows as one sequence of spans: first each row's own span, then each prefix.

    A prefix is a prompt without its last token. A row's span is that token and all of the
    completion but its last, so the pack's first `len(targets)` positions are the scored ones.

    It is a plain class because DDP and FSDP copy and move the tensors in tuples and dataclasses.
    """

    def __init__(self, rows: Sequence[Row], completion_width: int, device: torch.device) -> None:
        self.shape = (len(rows), completion_width)
        scored = [(index, row) for index, row in enumerate(rows) if len(row.completion)]
        # Other ranks wait for this one's pass, so it runs even if all of its rows are masked.
        scored = scored or [(len(rows), Row(rows[0].prompt[:1], rows[0].prompt[:1]))]
        targets = np.concatenate([row.completion for _, row in scored])

        tokens, positions, keys = [], [], []
        prefixes, prefix_keys = [], {}
        start, prefix_start = 0, len(targets)
        for _, (prompt, completion) in scored:
            prefix = prompt[:-1]
            if (name := prefix.tobytes()) not in prefix_keys:
                prefix_keys[name] = prefix_start + np.arange(len(prefix))
                prefix_start += len(prefix)
                prefixes += [prefix] if len(prefix) else []
            tokens.append(np.concatenate([prompt[-1:], completion[:-1]]))
            positions.append(len(prefix) + np.arange(len(completion)))
            keys.append(np.concatenate([prefix_keys[name], start + np.arange(len(completion))]))
            start += len(completion)
        tokens += prefixes
        positions += [np.arange(len(prefix)) for prefix in prefixes]
        keys += [prefix_keys[prefix.tobytes()] for prefix in prefixes]
        places = [
            index * completion_width + np.arange(len(row.completion)) for index, row in scored
        ]

        def joined(parts: Sequence[Ids]) -> Tensor:
            return upload(np.concatenate(parts), device)

        self.tokens, self.positions = joined(tokens)[None], joined(positions)[None]
        self.targets, self._places = joined([targets]), joined(places)
        self.keys = joined(keys)  # for each span in turn, the positions that it attends to
        starts = [np.cumsum([0, *map(len, spans)], dtype=np.int32) for spans in (tokens, keys)]
        # Where each span's queries and keys start. The host reads its own copy without waiting.
        self.host_starts = torch.from_numpy(np.stack(starts))
        self.starts = upload(np.stack(starts), device)

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each target to `[rows, completion_width]`, with 0 for padding."""
        rows, width = self.shape
        grid = values.new_zeros((rows + 1) * width).index_copy(0, self._places, values)
        return grid.view(rows + 1, width)[:rows].clone()  # FSDP2 warns of a model's views
