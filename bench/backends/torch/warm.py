"""Imported before workers fork: does once what Triton would do in each before its first kernel."""

from contextlib import suppress

from bench.backends.nvidia import cuda_driver

# These are Triton's internals, and a release that moves them costs only time.
with suppress(Exception):
    if cuda_driver():
        from triton import knobs
        from triton.backends.nvidia.compiler import get_ptxas_version
        from triton.backends.nvidia.driver import library_dirs
        from triton.runtime.build import platform_key
        from triton.runtime.cache import triton_key

        triton_key()  # hashes hundreds of megabytes
        for asks_a_subprocess in (platform_key, library_dirs, lambda: knobs.nvidia.ptxas):
            asks_a_subprocess()
        get_ptxas_version(90)
        import triton.experimental.gluon.nvidia.hopper  # noqa: F401 - or the first launch does
