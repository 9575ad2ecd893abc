"""The kernels under their older import path. New code imports them from `rlsweep`."""

from typing import TYPE_CHECKING

from rlsweep import __all__ as __all__
from rlsweep import __getattr__ as __getattr__

if TYPE_CHECKING:
    from rlsweep import *  # noqa: F403
