import gzip
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest

from bench.backends import jax as jax_backend
from bench.backends import nvidia
from bench.backends.jax import memory
from bench.backends.jax import mesh as meshes
from bench.backends.jax.compiler import CompileClock
from bench.core.hardware import HardwareConfig
from bench.core.result import Outcome, Status
from bench.run.messages import DeviceQuery
from bench.run.plan import plan_points
from bench.run.plan.tasks import fit_to_device, on_device
from bench.run.worker.probes import measure_device
from tests.launching import FOR_TESTS_ALONE, TOY

JAX_TOY = [*TOY, "workload=toy_jax", "hardware=cpu"]


def test_each_is_checked_in_a_process_of_its_own_and_all_are_timed_in_one(desk):
    names = "only=[plain,hoards,lazy,deafens,recompiles,exhausts,segfaults]"
    done = desk.run(names, "profile=true", usual=JAX_TOY)
    rows = {row["implementation"]: row for row in desk.rows()}
    assert done.returncode == 1
    assert (rows["exhausts"]["status"], rows["segfaults"]["status"]) == ("oom", "crashed")
    timed = {name: row for name, row in rows.items() if row["status"] == "ok"}
    assert len(timed) == 5 and not any("not_interleaved" in row["flags"] for row in timed.values())
    assert [name for name, row in timed.items() if "recompiled" in row["flags"]] == ["recompiles"]
    assert timed["hoards"]["peak_memory_gib"] > 0.24 > 10 * timed["deafens"]["peak_memory_gib"]

    (result,) = desk.results()
    assert min(result["implementations"]["lazy"]["samples_ms"]) >= 200  # its own, and no peer's
    steps, pids, _ = zip(*map(str.split, (desk.folder / "notes").open()), strict=True)
    assert (steps, len(set(pids))) == (("solved", *["built"] * 8), 9)
    (trace,) = desk.folder.glob("outputs/*/000_*/trace-plain/**/perfetto_trace.json.gz")
    assert "add" in str(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    desk.await_no_process()


def test_one_sweep_holds_both_frameworks_and_neither_worker_has_the_other(desk):
    (desk.folder / "noting.py").write_text(
        "import sys\n"
        "from bench.workloads.grpo_loss.implementations.plain import eager\n"
        "def loss(*inputs, **options):\n"
        "    assert 'jax' not in sys.modules\n"
        "    return eager(*inputs, **options)\n"
    )
    (desk.folder / "with_tunix.py").write_text("import tunix\nfrom toy_jax import plain\n")
    (desk.folder / "both.yaml").write_text(
        "parts:\n"
        "- set: {workload: grpo_loss, workload.implementations.eager._target_: noting.loss,\n"
        "        only: eager}\n"
        "- set: {workload: toy_jax, workload.implementations.plain._target_: with_tunix.plain}\n"
    )
    desk.run(
        "sweep=both.yaml", "model=tiny", "hardware=cpu", usual=[a for a in TOY if "=toy" not in a]
    )
    assert desk.verdicts() == {"eager": ("ok", None), "plain": ("ok", None)}
    assert {line.split()[2] for line in (desk.folder / "notes").open()} == {"False"}


@pytest.mark.slow
def test_simulated_devices_survive_a_full_queue_of_collectives():
    code = """
import jax, numpy as np
from bench.backends.jax.mesh import HardwareConfig, make_mesh
mesh = make_mesh(HardwareConfig("cpu_mesh", "cpu", mesh=[4, 1]))
rows = jax.device_put(np.ones((64, 500)), jax.NamedSharding(mesh, jax.P("fsdp")))
total = jax.jit(lambda x: x.sum(0), out_shardings=jax.NamedSharding(mesh, jax.P()))
print(sum(jax.device_get([total(rows) for _ in range(5000)]))[0])
"""
    environment = {k: v for k, v in os.environ.items() if k not in FOR_TESTS_ALONE}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 320_000


@pytest.mark.parametrize("kind", ["tpu", "gpu"])
def test_a_missing_device_is_said_at_once_and_never_replaced(desk, kind):
    done = desk.run(f"hardware={kind}_mesh", usual=JAX_TOY, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, desk.results()) == (2, "", [])
    assert f"hardware={kind}_mesh: " in done.stderr and "use hardware=cpu_mesh" in done.stderr


def test_without_jax_every_row_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(jax_backend, "find_spec", lambda name: None)
    (planned,), answers = plan_points(["workload=sequence_packing"], False), []
    measure_device(answers.append, DeviceQuery.of(planned.point))
    task = fit_to_device(planned, answers[0])
    advice = "jax is not installed: pip install jax"
    assert list(task.refusals.values()) == [(Status.UNAVAILABLE, advice)] * len(planned.entries)
    assert (task.floor_ms, task.estimate_s) == (0, 0)


@pytest.mark.parametrize(
    ("overrides", "mesh"),
    [
        ([], [8, 1]),
        (["hardware.mesh=[-1,2]", "hardware.nnodes=2"], [8, 2]),
        (["hardware.mesh=[2,2]"], [2, 2]),
    ],
)
def test_a_gpu_mesh_takes_every_gpu_unless_told(overrides, mesh):
    (planned,) = plan_points(["workload=sequence_packing", "hardware=gpu_mesh", *overrides], False)
    found = SimpleNamespace(device=SimpleNamespace(kind="gpu"), gpus=8, dtype="bf16")
    assert on_device(planned.point, found).hardware.mesh == mesh


def test_compilations_that_nest_or_overlap_count_once():
    clock = CompileClock()
    for span in [(2, 3), (1, 4), (10, 12), (11, 15), (20, 21)]:
        clock.record("/jax/core/compile/any", *span)
    clock.record("/jax/other", 30, 40)
    assert clock.total_ms() == 9000


@pytest.mark.parametrize(
    ("platform", "in_use", "reserved", "expected", "flags"),
    [
        ("gpu", 900, 4000, 900, []),
        ("gpu", 500, 4000, 500, ["peak_is_bound"]),
        ("tpu", 900, 4000, 4900, []),
        ("tpu", 900, 50, 950, ["peak_is_bound"]),
        ("tpu", 500, 4000, 4500, ["peak_is_bound"]),
    ],
)
def test_an_accelerators_peak_is_flagged_unless_the_implementation_raised_it(
    platform, in_use, reserved, expected, flags
):
    stats = [
        {"bytes_in_use": 100, "peak_bytes_in_use": 500, "peak_bytes_reserved": 50} for _ in range(2)
    ]
    devices = [SimpleNamespace(platform=platform, memory_stats=own.copy) for own in stats]
    meter = memory.AllocatorMeter(devices)
    stats[1] |= {"peak_bytes_in_use": in_use, "peak_bytes_reserved": reserved}
    meter.finish()
    outcome = Outcome("one", {}, "", {})
    outcome.record_memory(meter, 100, 0)
    assert (outcome.peak_memory_bytes, outcome.flags) == (expected, flags)


@pytest.mark.parametrize("shape", [[8, 2], [2, 8], [4, 4], [16, 1]])
def test_any_mesh_of_sixteen_fits_a_v5e_16(shape, monkeypatch):
    chips = [
        SimpleNamespace(
            platform="tpu", device_kind="TPU v5 lite", coords=(x, y, 0), core_on_chip=0,
            process_index=x // 2 + y // 2 * 2,
        )
        for x in range(4)
        for y in range(4)
    ]  # fmt: skip
    monkeypatch.setattr(meshes, "_start", lambda hardware: chips)
    monkeypatch.setattr(meshes, "Mesh", lambda devices, axes: devices)
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: True)
    laid_out = meshes.make_mesh(HardwareConfig("tpu_mesh", "tpu", mesh=shape, nnodes=4))
    assert (list(laid_out.shape), len({chip.coords for chip in laid_out.flat})) == (shape, 16)


@pytest.mark.parametrize(
    ("sizes_gib", "settings", "share"),
    [
        ([24, 24], {}, "0.95"),
        ([24], {"mesh": [-1, 1]}, "0.95"),
        ([24, 24], {"mesh": [-1, 1]}, "0.83"),
        ([24], {"mesh": [2, 1], "nnodes": 2}, "0.83"),
        ([80] * 8, {"mesh": [8, 1]}, "0.95"),
        ([8, 8], {"mesh": [2, 1]}, "0.75"),
    ],
)
def test_several_gpus_leave_room_for_nccl(sizes_gib, settings, share, monkeypatch):
    def answer(pointer, value):
        pointer._obj.value = value

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: answer(count, len(sizes_gib)),
        cuDeviceGet=answer,
        cuDeviceTotalMem_v2=lambda size, device: answer(size, sizes_gib[device.value] * 2**30),
    )
    monkeypatch.setattr(nvidia, "cuda_driver", lambda: driver)
    monkeypatch.setattr(meshes, "jax", MagicMock())
    for given, expected in [({}, share), ({"XLA_CLIENT_MEM_FRACTION": ".5"}, ".5")]:
        with patch.dict(os.environ, given, clear=True):
            meshes._start(HardwareConfig("any", "gpu", **settings))
            assert os.environ["XLA_CLIENT_MEM_FRACTION"] == expected
