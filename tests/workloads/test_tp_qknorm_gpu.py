"""Real kernels and NCCL under graph replay. Ranks share GPUs where there are too few."""

from importlib.util import find_spec

import pytest
import torch

from tests.planted_norms import faulty

pytestmark = pytest.mark.gpu
QUICK = ["workload=tp_qknorm", "model=minimax_m2", "measure.samples=3", "measure.warmup=1"]


def launch_ranks(launch, world_size, *arguments):
    ranks = [f"hardware.world_size={world_size}", "hardware.share_device=true"]
    run = launch(*QUICK, *ranks, *arguments, hardware="multi_gpu")
    is_shared = world_size > torch.cuda.device_count()
    for result in run.results():
        assert result["provenance"]["topology"]["collectives"].startswith("nccl")
        timed = [row for row in result["implementations"].values() if row["samples_ms"]]
        assert {row["timer"] for row in timed} <= {"cuda_graph"}
    for row in (row for row in run.rows if row["status"] == "ok"):
        assert ("shared_device" in row["flags"]) == is_shared
        assert not (is_shared and (row["winner"] or row["speedup"]))
    return run


@pytest.mark.parametrize("world_size", [2, 4])
def test_ours_and_nccl_pass(launch, world_size):
    names = "three_step,fused" + ",three_step_compiled" * (world_size == 2)
    run = launch_ranks(launch, world_size, f"only=[{names}]", "-m", "batch_size=1,67,16384")
    assert {(row["status"], row["reason"]) for row in run.rows} == {("ok", None)}


@pytest.mark.skipif(not find_spec("sglang"), reason="needs the sglang extra")
def test_sglang_passes(launch):
    targets = [
        f"workload.implementations.{name}._target_=tests.sglang_sharing.{target}"
        for name, target in {
            "sglang_fused": "SglangFused",
            "sglang_three_step": "SglangThreeStep",
        }.items()
    ]
    run = launch_ranks(
        launch, 2, *targets, "only=[sglang_fused,sglang_three_step]", "-m", "batch_size=1,67,16384"
    )
    assert {(row["status"], row["reason"]) for row in run.rows} == {("ok", None)}
    assert all(row["occupancy"] for row in run.rows if row["implementation"] == "sglang_fused")


def test_a_graph_that_ignores_new_inputs_and_a_rank_that_hangs(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faults = [*faulty("remembers", "sleeps"), "only=[fused,remembers,sleeps]", "timeout_s=20"]
    run = launch_ranks(launch, 2, "batch_size=4", *faults)
    assert run["remembers"]["reason"].startswith("after timing, on changed inputs: rank 1: q errs")
    assert run["sleeps"]["reason"].startswith("rank 1: ran past 20 s")
    assert run["fused"]["status"] == "ok"
