"""What an import must leave alone for workers to be forked after it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bench.backends.nvidia import has_started_cuda


@contextmanager
def keeping_forkable() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a fork of a process with OpenMP's pool hangs when it needs one
    yield
    if torch.get_num_threads() == 1:  # else the module has chosen
        torch.set_num_threads(threads)
    if has_started_cuda():
        raise RuntimeError("it starts CUDA, which a fork cannot use")
