"""One kernel of a chosen length, to compare timers with."""

from bench.workloads.calibration.config import Calibration

__all__ = ["Calibration"]
