"""Fits a kernel's pipeline to the GPU's shared memory, of which an L4 has under half an H100's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from triton import OutOfResources


class FittedStages:
    """Wraps a Triton kernel, so that a launch's `num_stages` is the most that it takes.

    Only the compiler knows what a tiling needs, since that differs by target and by release.
    Fewer stages do not change the result.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._fewer: dict[tuple[Any, ...], int] = {}  # since a refused launch is slow

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self._launch, self._kernel[grid])

    def _launch(
        self, launch: Callable[..., Any], *arguments: Any, num_stages: int, **options: Any
    ) -> Any:
        key = tuple(
            (value.device, value.dtype) if isinstance(value, Tensor) else value
            for value in (num_stages, *arguments, *options.values())
        )
        while True:
            stages = self._fewer.get(key, num_stages)
            try:
                return launch(*arguments, num_stages=stages, **options)
            except OutOfResources:
                if stages == 1:
                    raise
                self._fewer[key] = stages - 1
