"""Every kernel compiles for each GPU, fits its shared memory, and loads its data in vectors."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from tests.kernels.gpus import GPUS

triton = pytest.importorskip("triton")
triton_stages = pytest.importorskip("rlsweep.kernels.triton_stages")

ONLY_ON_HOPPER = {"_attend_spans", "_query_grads", "_key_grads"}
PIPELINED = {"_project", "_expand", "_attend_row", "_attend_tile", "exp_gemm", *ONLY_ON_HOPPER}
# These read a few numbers for each token, and no rows.
SCALAR = {"evaluate", "gather_known", "order_rows", "write_scores"}
WIDE_LOAD = re.compile(r"cp\.async\.(cg|bulk\.tensor)|ld\.global\S*\.v\d\.b(32|64)|load_dwordx\d")
ASYNC_LOAD = re.compile(r"cp\.async\.(cg|bulk\.tensor\S*\.shared\S*\.global)")
# Where a pipeline has to be shortened. Nothing is on an H100, for which the tilings were tuned.
SHORTENED = {
    "sm_89": ["_attend_tile", "_project"],
    "sm_120": ["_project"],
    "gfx942": ["_attend_tile", "_expand", "_project"],
}


def launched_kernels():
    """The Triton functions that no other one calls."""
    functions = [
        node
        for path in Path("rlsweep").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if any("triton.jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))
    ]
    calls = [node for each in functions for node in ast.walk(each) if isinstance(node, ast.Call)]
    called = {ast.unparse(call.func).rpartition(".")[2] for call in calls}
    return {function.name for function in functions} - called


def test_every_kernel_compiles_fits_and_loads_in_vectors(monkeypatch, tmp_path, subtests):
    """It is one test, so that the imports are paid for once."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")  # It still refuses what the target lacks.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", *GPUS]
    reports = json.loads(subprocess.check_output(command))
    for target, gpu in GPUS.items():
        with subtests.test(target):
            kernels = reports[target]["kernels"]
            unused = set() if target == "sm_90" else ONLY_ON_HOPPER
            assert {kernel["name"] for kernel in kernels} == launched_kernels() - unused
            assert max(kernel["shared_bytes"] for kernel in kernels) <= 1024 * gpu.shared_kib
            assert set(reports[target]["refused"]) <= set(SHORTENED.get(target, []))
            assert set(lacking(WIDE_LOAD, kernels)) <= SCALAR
            if target.startswith("sm_"):
                assert not PIPELINED & set(lacking(ASYNC_LOAD, kernels))
                (norm,) = [kernel["assembly"] for kernel in kernels if kernel["name"] == "_qk_norm"]
                # Once each: more would mean that a thread has several lanes, and waits for each.
                needed = ("st.relaxed.sys.global.b64", "ld.relaxed.sys.global.b64", "%globaltimer")
                assert [norm.count(text) for text in needed] == [1, 1, 1]
    assert all(reports[target]["refused"] for target in SHORTENED)
    for kernel in reports["sm_90"]["kernels"]:
        if kernel["rows"] == 8 and kernel["name"] != "_attend_tile":
            assert kernel["shared_bytes"] <= 113 * 1024  # With few rows, two share a processor.


def lacking(instruction, kernels):
    return [kernel["name"] for kernel in kernels if not instruction.search(kernel["assembly"])]


def test_a_pipeline_is_shortened_once_and_only_where_it_must_be():
    tried = []

    def launch(x, stage_kib, num_stages):
        tried.append(num_stages)
        if (needed := num_stages * stage_kib * x.itemsize) > 99:
            raise triton.OutOfResources(needed, 99, "shared memory")

    kernel = triton_stages.FittedStages(MagicMock(**{"__getitem__.return_value": launch}))
    for dtype, expected in [(torch.float32, [4, 3, 2]), (torch.half, [4]), (torch.float32, [2])]:
        tried.clear()
        kernel[1,](torch.empty(1, dtype=dtype), 10, num_stages=4)
        assert tried == expected
    with pytest.raises(triton.OutOfResources):
        kernel[1,](torch.empty(1), 30, num_stages=4)


@pytest.mark.parametrize(("residents", "stages"), [(1, 4), (2, 3), (3, 2), (9, 2)])
def test_a_pipeline_is_shortened_until_enough_programs_share_a_processor(
    monkeypatch, residents, stages
):
    monkeypatch.setattr(triton_stages, "driver", MagicMock())
    monkeypatch.setattr(triton_stages, "_shared_bytes", lambda device: 227)
    kernel = MagicMock()
    kernel.warmup = lambda grid, num_stages: MagicMock(metadata=MagicMock(shared=33 * num_stages))
    triton_stages.FittedStages(kernel)[1,](num_stages=4, residents=residents)
    kernel[1,].assert_called_once_with(num_stages=stages)
