"""How many streaming multiprocessors a kernel has to fill."""

from functools import cache

import torch

INTERPRETED_PROCESSORS = 8


@cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
