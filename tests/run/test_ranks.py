"""Real gloo ranks, started by the real torchrun."""

import json
import re
import signal

import psutil
import pytest

from tests.launching import wait_until
from tests.planted_norms import QUICK, RANKS, faulty


@pytest.fixture
def launch(launch, desk, monkeypatch):
    monkeypatch.chdir(desk.folder)
    return launch


def test_a_sweep_has_the_slowest_ranks_times_and_starts_its_ranks_once(desk, launch):
    """No count is fixed, and by their own clocks the ranks would stop at different ones."""
    sweep = ["-m", "hardware.world_size=2,3", "batch_size=1,5", "measure.budget_s=0.3"]
    chosen = [*faulty("dawdles"), "only=[three_step,dawdles]", "profile=true"]
    done = launch(*RANKS, *chosen, *sweep)
    assert (done.code, done.err) == (0, "")
    first, second, *indivisible = desk.results()
    topology = first["provenance"]["topology"]
    assert topology["collectives"].startswith("gloo")
    assert [(seat["rank"], seat["node"]) for seat in topology["ranks"]] == [(0, 0), (1, 0)]
    assert second["provenance"]["topology"] == topology  # which has their process ids

    slow = first["implementations"]["dawdles"]
    assert slow["samples_ms"] == [max(times) for times in slow["rank_samples_ms"]]
    assert all(late >= 50 / 8 for _, late in slow["rank_samples_ms"])
    lean, hoarding = slow["rank_peak_memory_bytes"]
    assert lean + 2**22 <= hoarding == slow["peak_memory_bytes"]
    row = next(row for row in desk.rows() if row["implementation"] == "dawdles")
    assert row["rank_spread_ms"] > 0 and row["rank0_peak_gib"] < row["rank1_peak_gib"]
    assert (row["hardware"], row["hardware.world_size"]) == ("multi_cpu", 2)
    assert "µs" in done.out and "GB/s" in done.out and "spread" in done.out
    assert len(list(desk.folder.rglob("trace-dawdles.json"))) == 2
    calls = {kernel["name"]: kernel["calls"] for kernel in slow["top_kernels"]}
    assert calls["c10d::allreduce_"] == 1  # not the one that lines the ranks up

    assert indivisible[0]["provenance"]["topology"] == indivisible[1]["provenance"]["topology"]
    for outcome in indivisible[1]["implementations"].values():
        assert outcome["status"] == "unavailable"
        assert outcome["reason"].startswith("q's width of 64 does not divide among 3 ranks")
    desk.await_no_process()


def test_a_failing_rank_is_named_and_costs_only_its_row(desk, launch):
    faults = [
        *faulty("raises", "exhausts", "stays_local"),
        *faulty("segfaults", rank=0, after=26),  # while all are being timed
        *faulty("declines", rank="all"),
        "only=[three_step,raises,exhausts,stays_local,segfaults,declines]",
    ]
    done = launch(*QUICK, *faults, "measure.samples=4")
    found = desk.verdicts()
    assert done.code == 1
    assert found["three_step"] == ("ok", None)
    assert found["raises"][0] == "error"
    assert re.fullmatch(r"rank 1: ValueError: planted \(planted_norms.py:\d+\)", found["raises"][1])
    assert found["declines"] == ("unavailable", "planted")
    assert found["segfaults"] == ("crashed", "rank 0: the worker was killed by SIGSEGV (timing)")
    assert found["exhausts"][0] == "oom" and found["exhausts"][1].startswith("rank 1: ran out")
    assert found["stays_local"][0] == "wrong" and found["stays_local"][1].startswith("rank 1: q ")
    assert next(row for row in desk.rows() if row["status"] == "wrong")["q_error"] > 0.01
    (log,) = desk.folder.rglob("worker.log")
    assert 'raise ValueError("planted")' in log.read_text()
    desk.await_no_process()


def test_of_the_ranks_that_hang_the_one_they_wait_for_is_named(desk, launch):
    faults = [*faulty("sleeps", "seizes"), *faulty("reduces_alone", rank=0)]
    done = launch(*QUICK, *faults, "only=[three_step,sleeps,seizes,reduces_alone]", "timeout_s=3")
    found = {
        name: (status, (reason or "")[:20]) for name, (status, reason) in desk.verdicts().items()
    }
    assert (done.code, found) == (1, {
        "three_step": ("ok", ""),
        "sleeps": ("timeout", "rank 1: ran past 3 s"),
        "seizes": ("timeout", "rank 1: ran past 3 s"),
        "reduces_alone": ("timeout", "rank 0: ran past 3 s"),
    })  # fmt: skip
    (log,) = desk.folder.rglob("worker.log")
    assert "in sleeps" in log.read_text()
    desk.await_no_process()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_ranks_keep_to_loopback_and_none_outlives_the_launcher(desk, number, code):
    with desk.start(*faulty("sleeps"), "only=sleeps", usual=QUICK) as launcher:
        wait_until((desk.folder / "asleep").exists)
        family = [leader := psutil.Process(launcher.pid), *leader.children(recursive=True)]
        assert any("TORCHELASTIC_RUN_ID" in member.environ() for member in family)
        links = [link for member in family for link in member.net_connections("tcp")]
        assert {link.laddr.ip for link in links if link.status == "LISTEN"} == {"127.0.0.1"}
        launcher.send_signal(number)
        assert desk.finish(launcher).returncode == code
    desk.await_no_process()
    assert desk.results() == []


def test_replicates_are_fresh_ranks_and_resume_skips_them(desk, launch):
    arguments = ["only=three_step", "measure.replicates=2", "resume=true"]
    assert launch(*QUICK, *arguments).code == 0
    first, second = (json.dumps(result["provenance"]["topology"]) for result in desk.results())
    assert first != second
    assert "1 point already done" in launch(*QUICK, *arguments).out
