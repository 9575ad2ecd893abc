"""Fits a kernel's pipeline to the GPU's shared memory, of which an L4 has under half an H100's."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor
from triton import OutOfResources
from triton.runtime import driver


class FittedStages:
    """Wraps a Triton kernel, so that a launch's `num_stages` is the most that it takes.

    Only the compiler knows what a tiling needs, since that differs by target and by release.
    Fewer stages do not change the result. With `residents`, it also gives up all but two stages
    until that many programs fit on a processor.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._fewer: dict[tuple[Any, ...], int] = {}  # since a refused launch is slow

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self._launch, grid)

    def _launch(
        self, grid: tuple[int, ...], *arguments: Any, num_stages: int, residents: int = 1,
        **options: Any,
    ) -> Any:  # fmt: skip
        key = tuple(
            (value.device, value.dtype) if isinstance(value, Tensor) else value
            for value in (num_stages, residents, *arguments, *options.values())
        )
        while True:
            stages = self._fewer.get(key, num_stages)
            try:
                if residents > 1 and stages > 2:
                    compiled = self._kernel.warmup(
                        *arguments, grid=grid, num_stages=stages, **options
                    )
                    _require_room(compiled, residents)
                return self._kernel[grid](*arguments, num_stages=stages, **options)
            except OutOfResources:
                if stages == 1:
                    raise
                self._fewer[key] = stages - 1


def _require_room(compiled: Any, residents: int) -> None:
    if compiled is not None:  # The interpreter compiles nothing.
        room = _shared_bytes(driver.active.get_current_device()) // residents
        if compiled.metadata.shared > room:
            raise OutOfResources(compiled.metadata.shared, room, "shared memory")


@cache
def _shared_bytes(device: int) -> int:
    return int(driver.active.utils.get_device_properties(device)["max_shared_mem"])
