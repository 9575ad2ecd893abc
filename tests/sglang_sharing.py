"""SGLang's implementations, talked into running with several ranks on one GPU."""

import os

os.environ["SGLANG_HOST_IP"] = "127.0.0.1"  # or it looks for a route to the internet

from sglang.srt.distributed.device_communicators import custom_all_reduce_v2

from bench.workloads.tp_qknorm.implementations import sglang_comm
from bench.workloads.tp_qknorm.implementations.sglang_fused import SglangFused
from bench.workloads.tp_qknorm.implementations.sglang_three_step import SglangThreeStep

__all__ = ["SglangFused", "SglangThreeStep"]

custom_all_reduce_v2.can_use_custom_all_reduce_v2 = lambda group, device: True
sglang_comm.require_separate_gpus = lambda: None
