"""What the hardware group refuses, resolves and asks of Slurm."""

from dataclasses import replace

import pytest
import torch

from bench.core.backend import Ceilings, Device
from bench.core.errors import InputError
from bench.run.messages import DeviceInfo
from bench.run.plan import plan_points
from bench.run.plan.tasks import fit_to_device
from bench.run.pool import local

TWO_GPUS = DeviceInfo(
    Device("gpu", "Toy", 2**30, {}), "bf16", True, Ceilings(1e9, 1e9, 1e9), gpus=2
)
NORM = "workload=tp_qknorm hardware=multi_gpu"
NODES = "workload=tp_qknorm hardware=multi_cpu hardware.nnodes=2"


def planned(arguments):
    return plan_points(arguments.split(), multirun=True)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hardware=multi_cpu", "workload grpo_loss is not distributed"),
        ("workload=rollout hardware=multi_gpu hardware.world_size=1", "is not distributed"),
        ("workload=tp_qknorm hardware.world_size=2", "hardware=auto is one process"),
        ("workload=tp_qknorm hardware=cpu hardware.share_device=true", "is one process"),
        (f"{NORM} hardware.world_size=0", "hardware.world_size=0: must be"),
        (f"{NORM} hardware.world_size=two", "hardware.world_size"),
        (f"{NORM} hardware.world_size=200", "at most 128 ranks"),
        (f"{NORM} hardware.world_size=2 hardware.nnodes=0", "hardware.nnodes=0: must be"),
        (f"{NORM} hardware.devices=[0,1]", "CUDA_VISIBLE_DEVICES"),
        (f"{NORM} hardware.launcher=mpirun", "choose from torchrun"),
        (f"{NORM} seq_len=8", "does not use it"),
        (f"{NORM} workload.layers=0", "workload.layers=0"),
        (f"{NORM} workload.time_unit=s", "workload.time_unit=s"),
        (f"{NODES} hardware.share_device=true", "is for GPUs"),
        (f"{NODES} hardware.world_size=3", "a multiple of hardware.nnodes=2"),
        (f"{NODES} hardware.node_rank=2", "must be below hardware.nnodes=2"),
        (f"{NODES} hardware.node_rank=0,1", "cannot be swept"),
        (f"{NODES} hardware.rdzv_endpoint=first:port", "host:port, not first:port"),
        (f"{NODES} hardware.rdzv_endpoint=tcp://first:1", "host:port, not tcp"),
    ],
)
def test_refused_before_anything_runs(arguments, message):
    with pytest.raises(InputError, match=message):
        planned(arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (NODES, "hardware.rdzv_endpoint: must be node 0's address"),
        (f"{NODES} hardware.rdzv_endpoint=127.0.0.1", "set RLSWEEP_SECRET"),
        (f"{NODES} hardware.rdzv_endpoint=127.0.0.1 hardware.node_rank=1", "set RLSWEEP_SECRET"),
        pytest.param(
            NORM,
            "finds no CUDA GPU; use hardware=multi_cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
        ),
    ],
)
def test_refused_by_the_launch(launch, monkeypatch, arguments, message):
    monkeypatch.delenv("RLSWEEP_SECRET", raising=False)
    run = launch(*arguments.split())
    assert (run.code, run.rows) == (2, [])
    assert message in run.err


def test_more_ranks_than_gpus_are_refused_before_the_first_point(launch, monkeypatch):
    monkeypatch.setattr(local, "device_info", lambda query, gpu: TWO_GPUS)
    run = launch(*NORM.split(), "-m", "hardware.world_size=2,4")
    assert (run.code, run.rows) == (2, [])
    assert "needs 4 GPUs on this node, which has 2; hardware.share_device=true" in run.err


def test_the_default_is_a_rank_for_each_gpu_of_each_node():
    task = fit_to_device(planned(f"{NORM} hardware.nnodes=3"), TWO_GPUS)
    assert task.point.identity()["hardware.world_size"] == 6


def test_ranks_that_share_a_gpu_share_its_memory():
    point = planned(f"{NORM} hardware.world_size=4 hardware.share_device=true batch_size=12000")
    assert "three_step" not in fit_to_device(point, replace(TWO_GPUS, gpus=4)).refusals
    assert "a rank's share is 0.5" in fit_to_device(point, TWO_GPUS).refusals["three_step"][1]


def test_slurm_is_asked_for_each_nodes_ranks():
    plan = plan_points([*NORM.split(), "hardware.nnodes=2", "hardware.world_size=2,16"], True)
    requests = [tuple(vars(found.point.hardware.slurm).values()) for found in plan]
    assert requests == [(1, 4, 32), (8, 32, 256)]
