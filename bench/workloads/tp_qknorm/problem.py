"""Each layer's shards, and the unsharded reference that they are checked against."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bench.backends.torch import TORCH_DEVICES
from bench.backends.torch.common import DTYPES
from bench.backends.torch.compare import deviations, find_defect, named_errors
from bench.backends.torch.private import copy_all
from bench.core.backend import Device
from bench.core.check import ERROR_FLOORS, Deviation, error_bound, worst_of
from bench.core.point import Point
from bench.workloads.tp_qknorm.interface import Sizes

NAMES = ("q", "k", "q_weight", "k_weight")
STRIPES = 64  # of a row, each with a scale of its own
SPOT_ROWS = 256  # at most, of each layer in a spot check


class Outputs(NamedTuple):
    layers: list[Any]  # unchecked
    metrics: dict[str, float]


class QkNormProblem:
    """The reference is remade for each check: that is quicker than fetching it from the host."""

    def __init__(self, point: Point, device: Device) -> None:
        assert point.batch_size and point.dtype and point.seed is not None
        workload, where = point.workload, torch.device(TORCH_DEVICES[device.kind])
        (q_width, k_width), dtype = workload.widths(point.model), DTYPES[point.dtype]
        self._sizes = Sizes(
            point.batch_size, q_width, k_width, point.hardware.ranks, workload.eps, dtype, where
        )
        self._layer_count, self._floor = workload.layers, ERROR_FLOORS[point.dtype]
        self._seed = 2 * point.seed
        self._draw()
        self._live = [[stack[n].clone() for stack in self._stacks] for n in range(workload.layers)]

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self._live for tensor in layer)

    def setup_arguments(self) -> tuple[Any, Sizes]:
        return dist.group.WORLD, self._sizes

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        """With q and k as new, or a kernel that works in place would read its own outputs."""
        for live, *originals in zip(self._live, *self._stacks[:2], strict=True):
            copy_all(live[:2], originals)
        return lambda: Outputs(
            [implementation(*layer) for layer in self._live], getattr(implementation, "metrics", {})
        )

    def check(self, outputs: Outputs) -> dict[str, Deviation]:
        checks = []
        for layer, pair in enumerate(outputs.layers):
            for side, found in enumerate(_as_pair(pair)):
                checks.append(self._check(side, found, layer, slice(None)))
        return worst_of(checks)

    def vary_inputs(self, variant: int) -> None:
        """Flips columns' signs and scales by a power of two, which are both exact.

        The signs change the outputs, and the scale changes the sums that the ranks exchange.
        """
        source, scale = torch.Generator().manual_seed(variant), 2 ** (variant % 3)
        for side, before in enumerate(self._factors):
            flips = torch.randint(2 if variant else 1, before.shape, generator=source)
            self._factors[side] = scale * (1.0 - 2 * flips)
            self._stacks[side].mul_((self._factors[side] / before).to(self._stacks[side]))
        self._variant, self._scale = variant, scale

    def spot_check(self, outputs: Outputs) -> dict[str, Deviation]:
        """Judges evenly spaced tokens of all layers at once, and other tokens each time."""
        step = -(-self._sizes.tokens // SPOT_ROWS)
        rows = slice(hash((self._variant, step)) % step, None, step)
        checked: dict[str, Deviation] = {}
        for side, layers in enumerate(zip(*map(_as_pair, outputs.layers), strict=True)):
            if any(find_defect(found, self._stacks[side].shape[1:]) for found in layers):
                return self.check(outputs)
            sample = torch.stack([found[rows] for found in layers])
            checked |= self._check(side, sample, slice(None), rows)
        return checked

    def restore_inputs(self) -> list[str]:
        """The weights; q and k may be overwritten."""
        changed = set()
        for layer, *originals in zip(self._live, *self._stacks, strict=True):
            for name, live, original in list(zip(NAMES, layer, originals, strict=True))[2:]:
                if not torch.equal(live, original):
                    changed.add(name)
                    live.copy_(original)
        return sorted(changed)

    def change_inputs(self) -> None:
        self._seed += 1
        del self._stacks
        self._draw()
        for live, *originals in zip(self._live, *self._stacks, strict=True):
            copy_all([tensor.data for tensor in live], originals)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return dict(outputs.metrics)

    def _draw(self) -> None:
        """Keeps this rank's shards, stacked by layer, and the mean squares of the whole rows."""
        self._stacks: list[Tensor] = []  # under NAMES
        mean_squares = []
        for layer, whole in enumerate(self._unsharded()):
            shards = [self._shard(tensor) for tensor in whole]
            self._stacks = self._stacks or [
                s.new_empty(self._layer_count, *s.shape) for s in shards
            ]
            copy_all([stack[layer] for stack in self._stacks], shards)
            mean_squares.append(torch.stack([x.float().square().mean(1, True) for x in whole[:2]]))
        self._mean_squares = torch.stack(mean_squares, 1)  # [q or k, layers, tokens, 1]
        self._factors = [torch.ones(stack.shape[-1]) for stack in self._stacks[:2]]
        self._variant, self._scale = 0, 1

    def _unsharded(self) -> Iterator[list[Tensor]]:
        """The same on every rank. Shards differ in scale, so that a sum left out shows."""
        sizes = self._sizes
        source = torch.Generator(sizes.device).manual_seed(self._seed)
        normal = partial(torch.randn, generator=source, device=sizes.device)

        def activations(width: int) -> Tensor:
            stripes = torch.arange(width, device=sizes.device) * STRIPES // width
            scales = (normal(sizes.tokens, STRIPES) / 2 + normal(sizes.tokens, 1)).exp()
            return normal(sizes.tokens, width).mul_(scales[:, stripes]).to(sizes.dtype)

        for _ in range(self._layer_count):
            widths = (sizes.q_width, sizes.k_width)
            gains = [(1 + normal(width) / 4).to(sizes.dtype) for width in widths]
            yield [*map(activations, widths), *gains]

    def _shard(self, whole: Tensor) -> Tensor:
        return whole.chunk(self._sizes.world_size, -1)[dist.get_rank()].contiguous()

    def _check(
        self, side: int, found: Any, layers: int | slice, rows: slice
    ) -> dict[str, Deviation]:
        """`side` is 0 for q and 1 for k."""
        name, weight = NAMES[side], self._stacks[2 + side][layers, None]
        mean_squares = self._scale**2 * self._mean_squares[side, layers, rows]
        normed = self._stacks[side][layers, rows] * torch.rsqrt(mean_squares + self._sizes.eps)
        expected = normed * weight
        plain = normed.to(weight.dtype) * weight  # as transformers' RMSNorm rounds
        errors = named_errors(name, plain, expected, self._sizes.device)
        bounds = {key: error_bound(error, self._floor) for key, error in errors.items()}
        return deviations(name, found, expected, self._sizes.device, bounds)


def _as_pair(found: Any) -> Sequence[Any]:
    return found if isinstance(found, tuple | list) and len(found) == 2 else (None, None)
