"""Keeps PyTorch out of JAX's workers: tensorboardX, which Tunix logs with, imports it if it can."""

import sys
from contextlib import suppress
from importlib import import_module

if "torch" not in sys.modules:
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import_module("tensorboardX")
    finally:
        del sys.modules["torch"]
