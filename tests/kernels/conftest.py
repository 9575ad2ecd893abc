from typing import NamedTuple

import pytest
import torch

from rlsweep.kernels.decode import decoder
from rlsweep.kernels.grpo import head, loss


class Route(NamedTuple):
    device: str
    dtype: torch.dtype
    tolerance: float


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Triton patches its language again for each call inside a kernel, for a third of the time."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture(params=["torch", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def route(request, monkeypatch):
    """Each way that the kernel runs."""
    if request.param == "gpu":
        return Route("cuda", torch.bfloat16, 1e-2)
    if request.param == "interpreted":
        if torch.cuda.is_available():
            pytest.skip("Triton compiles here")
        request.getfixturevalue("quick_interpreter")
        module = pytest.importorskip("rlsweep.kernels.grpo.triton_workspace")
        tiling = module.Tiling(16, 128, 16, warps=4, stages=1, programs=2)
        monkeypatch.setattr(module, "tiling_for", lambda device, tma=True: tiling._replace(tma=tma))
        for user in (head, loss):
            monkeypatch.setattr(user, "select_workspace", lambda weight: module.TritonWorkspace)
    return Route("cpu", torch.float32, 1e-4)


@pytest.fixture(params=["torch", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder_device(request, monkeypatch):
    """Each way that the decoder runs."""
    if request.param == "interpreted":
        if torch.cuda.is_available():
            pytest.skip("Triton compiles here")
        request.getfixturevalue("quick_interpreter")
        ops = pytest.importorskip("rlsweep.kernels.decode.triton_ops")
        monkeypatch.setattr(decoder, "select_ops", lambda device: ops)
        # Each program is slow here, and the kernels' own tests split the keys.
        monkeypatch.setattr("rlsweep.kernels.decode.triton_attention.MAX_ROW_SPLITS", 1)
    return "cuda" if request.param == "gpu" else "cpu"
