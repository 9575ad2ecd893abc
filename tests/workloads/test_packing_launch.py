import re
from contextlib import ExitStack

import pytest

from tests.launching import free_ports

TINY = ["workload=sequence_packing", "model=tiny", "measure.samples=2", "measure.warmup=0"]
TINY += ["model.num_hidden_layers=1"]


def test_all_run_and_the_check_finds_the_packed_learner_wrong(desk):
    done = desk.run("hardware=cpu_mesh", "measure.time_wrong=true", usual=TINY)
    rows = {row["implementation"]: row for row in desk.rows()}
    assert (done.returncode, {name: row["status"] for name, row in rows.items()}) == (0, {
        "padded": "ok", "bucketed": "ok", "bucketed_same_kernels": "ok", "packed": "ok",
        "tunix_learner": "ok", "tunix_learner_packed": "wrong",
    })  # fmt: skip
    wrong = rows["tunix_learner_packed"]
    assert wrong["reason"].startswith("known issue: ") and wrong["gradient_error"] > 0.5
    assert (wrong["samples"], wrong["speedup"]) == (2, None)
    assert re.search(rf"tunix_learner_packed .* {wrong['trained_tokens']} ", done.stdout)
    shares = [rows[name]["padding_share"] for name in ("packed", "bucketed", "padded")]
    assert shares == sorted(shares) and shares[0] < 0.1
    assert rows["tunix_learner"]["padding_share"] == rows["padded"]["padding_share"]
    for row in rows.values():
        assert row["hardware.mesh"] == "[4,1]" and (
            row is wrong or "recompiled" not in row["flags"]
        )
        assert row["compile_ms"] > 0 and row["mfu"] > 0 and row["peak_memory_gib"] > 0
    desk.await_no_process()


def test_a_launch_checks_a_16_bit_point_in_fp32_too(desk):
    fault = "{_target_:tests.planted.sequence_packing.WrongSettings,beta:-1}"
    entry = f"+workload.implementations.mine={fault}"
    desk.run("hardware=cpu", "dtype=bf16", "batch_size=1", entry, "only=mine", usual=TINY)
    status, reason = desk.verdicts()["mine"]
    assert status == "wrong" and "fp32_gradient errs" in reason


def test_two_hosts_train_one_model_and_write_one_result(desk):
    endpoint = f"hardware.rdzv_endpoint=127.0.0.1:{free_ports(1)[0]}"
    hosts = ["hardware=cpu_mesh", "hardware.nnodes=2", endpoint, "only=packed"]
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(
                desk.start(
                    *hosts, f"hardware.node_rank={node}", usual=TINY, RLSWEEP_SECRET="s" * 16
                )
            )
            for node in (0, 1)
        ]
        assert [desk.finish(launcher).returncode for launcher in launchers] == [0, 0]
    (result,) = desk.results()
    outcome = result["implementations"]["packed"]
    assert outcome["status"] == "ok"
    assert [max(times) for times in outcome["rank_samples_ms"]] == outcome["samples_ms"]
    assert len({seat["pid"] for seat in result["provenance"]["topology"]["ranks"]}) == 2
    assert (result["point"]["hardware.mesh"], result["point"]["hardware.nnodes"]) == ("[4,1]", 2)
    desk.await_no_process()


@pytest.mark.parametrize(("name", "gib"), [("qwen3_30b_a3b", 142), ("qwen3_32b", 153)])
def test_a_dry_run_shows_the_memory_of_each_device(launch, name, gib):
    run = launch(TINY[0], f"model={name}", "dry_run=true", hardware="tpu_mesh")
    assert f"memory per device on mesh [4,1]: {gib} GiB" in run.out


@pytest.mark.gpu
def test_a_gpu_passes_in_each_layout_of_attention(desk):
    """With lengths 7 and 2, a single token, and more spans than the fewest."""
    (desk.folder / "lengths.txt").write_text("7\n2\n1\n300\n" + "3\n5\n129\n" * 4)
    (desk.folder / "older.py").write_text(
        "from bench.workloads.sequence_packing.implementations.packed import Packed\n"
        "class Older(Packed):\n"
        "    def __init__(self, capability):\n"
        "        super().__init__()\n"
        "        self.capability = capability\n"
        "    def setup(self, *arguments):\n"
        "        super().setup(*arguments)\n"
        "        self._step._capability = self.capability\n"
    )
    desk.run(
        "hardware=gpu_mesh", "workload.lengths=lengths.txt", "workload.response_limit=300",
        "workload.pack_tokens=512", "model.head_dim=128",
        "only=[packed,older,bucketed_same_kernels]",
        "+workload.implementations.older={_target_:older.Older,variants:{capability:[0,8]}}",
        usual=TINY,
    )  # fmt: skip
    assert list(desk.verdicts().values()) == [("ok", None)] * 4
