import psutil
import pytest

from tests.planted import entry, only

FEW = "measure.samples=3"
DEATHS = {
    "raises": ("error", "ValueError: planted [bold]fault"),
    "segfaults": ("crashed", "SIGSEGV"),
    "is_killed": ("crashed", "SIGKILL"),
    "exits": ("crashed", "exited with code 0"),
    "overallocates": ("oom", "ran out of memory"),
    "damages_inputs": ("wrong", "changed its inputs: old_logps"),
    "declines": ("unavailable", "use seq_len=127"),
    "lacks_a_library": ("unavailable", "cannot import a_library_that_is_not_there"),
}


def misbehaving(name, how, **settings):
    return entry(name, target="Misbehaves", how=how, **settings)


@pytest.mark.parametrize("after", [0, 4], ids=["when_checked", "when_timed"])
def test_each_failure_is_a_row_and_the_others_are_measured(launch, after):
    entries = [misbehaving(how, how, after=after) for how in DEATHS]
    run = launch(*entries, entry("honest"), only("eager", *DEATHS, "honest"), FEW)
    assert run.code == 1
    for how, (status, reason) in DEATHS.items():
        assert (run[how]["status"], run[how]["median_ms"]) == (status, None), how
        assert reason in run[how]["reason"]
    assert [run[name]["samples"] for name in ("eager", "honest")] == [3, 3]
    assert "planted [bold]fault" in run.out
    (log,) = run.folder.rglob("worker.log")
    assert str(log) in run.out
    assert "Segmentation fault" in log.read_text()


def test_a_hang_times_out_and_leaves_no_process(launch, tmp_path):
    note = tmp_path / "pids"
    run = launch(
        misbehaving("stuck", "hangs", note=note),
        entry("honest"),
        only("eager", "stuck", "honest"),
        "timeout_s=4",
        FEW,
    )
    assert run.code == 1
    assert [run[name]["status"] for name in ("eager", "stuck", "honest")] == ["ok", "timeout", "ok"]
    assert "in hangs" in next(run.folder.rglob("worker.log")).read_text()
    for pid in map(int, note.read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_wrong_outranks_a_later_crash(launch):
    run = launch(misbehaving("both", "segfaults", after=1, factor=2), only("both"))
    assert run["both"]["status"] == "wrong"


def test_stale_answers_fail_a_timed_call_or_the_last_check(launch):
    caught = {
        "CachesItsAnswer": "in a timed call",
        "KeepsOldWeights": "in a timed call",
        "CachesThePositions": "after timing, on changed inputs",
    }
    entries = [entry(name, target=f"grpo_loss.{name}") for name in caught]
    run = launch(*entries, only("eager", *caught), FEW)
    for name, when in caught.items():
        assert (run[name]["status"], run[name]["median_ms"]) == ("wrong", None)
        assert run[name]["reason"].startswith(when)
    assert (run.code, run["eager"]["winner"]) == (1, True)


def test_wrong_rows_can_be_timed_but_never_win(launch):
    fault = entry("bad", target="wrong", kind="detached")
    run = launch(fault, only("eager", "bad"), "measure.time_wrong=true", FEW)
    assert (run.code, run["bad"]["status"], run["bad"]["samples"]) == (1, "wrong", 3)
    assert (run["bad"]["speedup"], run["bad"]["winner"]) == (None, False)


def test_known_issue_shows_and_exits_zero(launch):
    fault = entry("bad", target="wrong", kind="zero", known_issue="'it is reported'")
    run = launch(fault, only("bad"))
    assert (run.code, run["bad"]["status"]) == (0, "wrong")
    assert "known issue: it is reported" in run.out
    assert "Failed: bad (wrong, a known issue)." in run.out


def test_those_that_fit_only_alone_are_timed_apart(launch):
    entries = [entry(name, target="FitsOnlyAlone") for name in "ab"]
    run = launch(*entries, only("a", "b"), FEW)
    assert (run.code, run["a"]["status"], run["b"]["status"]) == (0, "ok", "ok")
    assert "not_interleaved" in run["b"]["flags"]


def test_an_oom_says_if_it_was_the_checks(desk):
    entries = [
        f"+workload.implementations.{name}={{_target_:toy_kernels.{name},_partial_:true}}"
        for name in ("too_large", "too_large_to_check")
    ]
    assert desk.run(*entries).returncode == 0
    rows = {row["implementation"]: row for row in desk.rows()}
    assert rows["too_large"]["reason"] == "ran out of memory: MemoryError"
    assert rows["too_large_to_check"]["status"] == "oom"
    assert rows["too_large_to_check"]["reason"].startswith("its call fitted, but the check ran out")


def test_oom_by_estimate_exits_zero(launch):
    run = launch("model.vocab_size=1000000000", "model.hidden_size=100000", only("eager"))
    assert (run.code, run["eager"]["status"]) == (0, "oom")
    assert "by estimate" in run["eager"]["reason"]


def test_all_unavailable_exits_one_with_the_install_line(launch):
    run = launch(
        entry("absent", target="honest", requires="['no-such-library>=2']"),
        entry("old", target="honest", requires="['pytest>=999']"),
        entry("built", target="honest", requires="[no-such-library]", install="'make it'"),
        only("cce", "absent", "old", "built"),
    )
    assert run.code == 1
    assert {row["status"] for row in run.rows} == {"unavailable"}
    assert "needs a GPU" in run["cce"]["reason"]
    assert "pip install 'no-such-library>=2'" in run["absent"]["reason"]
    assert run["built"]["reason"] == "no-such-library is not installed: make it"
    assert f"pytest {pytest.__version__} is installed, not " in run["old"]["reason"]


def test_slips_in_an_entry_are_explained(launch):
    run = launch(
        entry("misnamed", target="honets"),
        entry("called", target="honest", _partial_=False),
        only("misnamed", "called"),
    )
    assert [row["status"] for row in run.rows] == ["error", "error"]
    assert "tests.planted.honets does not exist" in run["misnamed"]["reason"]
    assert "needs _partial_: true" in run["called"]["reason"]


@pytest.mark.gpu
def test_gpu_failures_spare_the_others(launch):
    hows = ["asserts_on_device", "overallocates"]
    entries = [misbehaving(how, how) for how in hows]
    run = launch(*entries, entry("honest"), only(*hows, "honest"), FEW, hardware="single_gpu")
    assert [run[name]["status"] for name in (*hows, "honest")] == ["error", "oom", "ok"]
