"""The GPUs that the kernels are compiled for, and the decoder's steps that each is tried with."""

from typing import NamedTuple


class Step(NamedTuple):
    model: str  # overrides
    rows: int
    dtype: str = "bf16"
    lora_rank: int = 0


class Gpu(NamedTuple):
    arch: int | str
    shared_kib: int  # the most that one program may have, by CUDA's programming guide or ROCm's
    processors: int
    steps: list[Step]


QWEN = "model=qwen2_5_1_5b"
DEEPEST = Step(QWEN, 24)  # in a tile of 32 rows, the most that get four stages
NORMED_HEADS = Step(f"{QWEN} model.model_type=qwen3", DEEPEST.rows)
MANY_ROWS = Step("model=opt_6_7b", 256, "fp16", lora_rank=16)
WIDE_HEADS = Step(f"{QWEN} model.model_type=qwen3 model.head_dim=256", 256)  # as Gemma 3 has
GPUS = {
    "sm_80": Gpu(80, 163, 108, [DEEPEST]),  # A100
    "sm_89": Gpu(89, 99, 128, [DEEPEST, WIDE_HEADS]),  # RTX 4090
    "sm_90": Gpu(90, 227, 132, [Step(QWEN, 8), MANY_ROWS]),  # H100
    "sm_100": Gpu(100, 227, 148, [DEEPEST]),  # B200
    "sm_120": Gpu(120, 99, 170, [DEEPEST]),  # RTX 5090
    "gfx942": Gpu("gfx942", 64, 304, [NORMED_HEADS]),  # MI300X
}
