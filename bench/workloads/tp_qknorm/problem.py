"""Each layer's shards, and the unsharded reference that they are checked against."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bench.backends.torch import TORCH_DEVICES
from bench.backends.torch.common import DTYPES
from bench.backends.torch.compare import deviations, named_errors
from bench.core.backend import Device
from bench.core.check import ERROR_FLOORS, Deviation, error_bound, worst_of
from bench.core.point import Point
from bench.workloads.tp_qknorm.interface import Sizes

NAMES = ("q", "k", "q_weight", "k_weight")
STRIPES = 64  # of a row, each with a scale of its own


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
        self._originals = [[self._shard(t).clone() for t in layer] for layer in self._unsharded()]
        self._live = [[tensor.clone() for tensor in layer] for layer in self._originals]

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self._live for tensor in layer)

    def setup_arguments(self) -> tuple[Any, Sizes]:
        return dist.group.WORLD, self._sizes

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        """With q and k as new, or a kernel that works in place would read its own outputs."""
        for live, originals in zip(self._live, self._originals, strict=True):
            torch._foreach_copy_(live[:2], originals[:2])
        return lambda: Outputs(
            [implementation(*layer) for layer in self._live], getattr(implementation, "metrics", {})
        )

    def check(self, outputs: Outputs) -> dict[str, Deviation]:
        checks = []
        for found, (q, k, q_weight, k_weight) in zip(
            outputs.layers, self._unsharded(), strict=True
        ):
            is_pair = isinstance(found, tuple | list) and len(found) == 2
            found_q, found_k = found if is_pair else (None, None)
            checks += [
                self._check("q", found_q, q, q_weight),
                self._check("k", found_k, k, k_weight),
            ]
        return worst_of(checks)

    def restore_inputs(self) -> list[str]:
        """The weights; q and k may be overwritten."""
        changed = set()
        for layer in zip(self._live, self._originals, strict=True):
            for name, live, original in list(zip(NAMES, *layer, strict=True))[2:]:
                if not torch.equal(live, original):
                    changed.add(name)
                    live.copy_(original)
        return sorted(changed)

    def change_inputs(self) -> None:
        self._seed += 1
        for live, originals, whole in zip(
            self._live, self._originals, self._unsharded(), strict=True
        ):
            torch._foreach_copy_(originals, [self._shard(tensor) for tensor in whole])
            torch._foreach_copy_([tensor.data for tensor in live], originals)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return dict(outputs.metrics)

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

    def _check(self, name: str, found: Any, whole: Tensor, weight: Tensor) -> dict[str, Deviation]:
        exact = whole.float()
        normed = self._shard(exact) * torch.rsqrt(exact.square().mean(1, True) + self._sizes.eps)
        expected = normed * self._shard(weight).float()
        plain = normed.to(whole.dtype) * self._shard(weight)  # as transformers' RMSNorm rounds
        errors = named_errors(name, plain, expected, self._sizes.device)
        bounds = {key: error_bound(error, self._floor) for key, error in errors.items()}
        return deviations(name, found, expected, self._sizes.device, bounds)
