"""`torch.compile` as a benchmark wants it."""

import os
import shutil
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from bench.core.errors import Unavailable

P = ParamSpec("P")
R = TypeVar("R")


def require_compiler() -> None:
    """Inductor builds C++ for the CPU, and Triton builds a launcher for the GPU."""
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise Unavailable("torch.compile needs a C++ compiler: apt-get install g++, or set CXX")


def compile_whole(function: Callable[P, R], mode: str = "default") -> Callable[P, R]:
    """Specialised to its shapes, and raising where it would otherwise fall back to eager."""
    require_compiler()
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)
