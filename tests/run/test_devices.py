"""`hardware.devices`, on the toy backend's made-up GPUs."""

import pytest

from bench.run.pool.local import select_gpus

OCCUPIES = "+workload.implementations.own={_target_:toy_kernels.Occupies,company:3}"


def test_points_spread_over_the_visible_gpus_one_at_a_time(desk):
    sweep = [OCCUPIES, "only=own", "hardware.devices=[0,2,3]", "timeout_s=60", "seed=range(9)"]
    done = desk.run("-m", *sweep, CUDA_VISIBLE_DEVICES="7,5,GPU-ab,4")
    assert done.returncode == 0
    assert done.stdout.startswith("9 points on 3 x Toy")
    assert sorted(desk.ran()) == [(seed, "own", "ok") for seed in range(9)]
    assert {path.name for path in desk.folder.glob("gpu-*")} == {"gpu-7", "gpu-GPU-ab", "gpu-4"}
    for result in desk.results():
        (log,) = desk.folder.glob(f"outputs/*/*seed={result['point']['seed']}/worker.log")
        assert set(log.read_text().splitlines()) == {f"on {result['provenance']['gpu']}"}


def test_indices_are_the_machines_without_a_mask(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert select_gpus([3, 1]) == ["3", "1"]


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        ("4", "has 1, but counts from 0 within CUDA_VISIBLE_DEVICES=4"),
        ("4,absent", "GPU absent: finds no GPU"),
        ("4,other", "GPU 4 is Toy and GPU other is Other"),
    ],
)
def test_unusable_gpus_are_refused_before_anything_runs(desk, visible, message):
    done = desk.run("hardware.devices=[0,1]", CUDA_VISIBLE_DEVICES=visible)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, message in line) == (2, "", True)
