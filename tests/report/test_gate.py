import json
import re

import pytest

from tests.results import measured, outcome, write_result

QUIET = [1.0, 1.004, 0.997, 1.002, 0.996]


def steady(name, ms, gib=1, **fields):
    return measured(name, ms, gib, samples_ms=[ms * f for f in (0.999, 1, 1.001) * 5], **fields)


@pytest.fixture
def write(tmp_path):
    def run(side, *outcomes, **point):
        write_result(tmp_path / side, *outcomes, **point)

    return run


@pytest.fixture
def findings(gate):
    def run(*flags):
        code, out, _ = gate("--format", "json", *flags)
        return code, json.loads(out)

    return run


def in_turns(write, factor, noise=QUIET, **point):
    for old, new in zip(noise, reversed(noise), strict=True):
        write("old", steady("eager", 10 * old), **point)
        write("new", steady("eager", 10 * new * factor), **point)


@pytest.mark.parametrize(
    ("factor", "verdict", "code"),
    [(1.05, "slower", 1), (0.9, "faster", 0), (1.01, "same", 0), (1.028, "undecided", 0)],
)
def test_the_four_verdicts(write, findings, factor, verdict, code):
    in_turns(write, factor)
    found_code, (row,) = findings()
    assert (found_code, row["verdict"], row["regression"]) == (code, verdict, bool(code))
    assert row["ratio_low"] < row["ratio"] == pytest.approx(factor)
    assert row["ratio"] < row["ratio_high"] < 1.01 * factor
    assert (row["memory_verdict"], row["old_runs"]) == ("same", 5)


@pytest.mark.parametrize(("threshold", "code"), [("0.1", 0), ("10%", 0), ("0,04", 1), ("0", 1)])
def test_the_threshold(write, gate, threshold, code):
    in_turns(write, 1.05)
    assert gate("--threshold", threshold)[0] == code


@pytest.mark.parametrize("flags", [[], ["other_processes"]])
def test_a_change_beside_other_processes_is_doubted(write, gate, flags):
    write("old", steady("eager", 10))
    write("new", steady("eager", 50, flags=flags))
    code, out, _ = gate()
    assert (code, "used the device in the new runs of 1 row" in out) == (1, bool(flags))


def test_undecided_says_how_many_replicates_settle_it(write, findings, gate):
    noisy = [0.95, 1.0, 1.05]
    in_turns(write, 1.08, noisy)
    code, (row,) = findings()
    assert (code, row["verdict"]) == (0, "undecided")
    assert f"measure.replicates={row['replicates_needed']} " in gate()[1]
    in_turns(write, 1.08, (noisy * 9)[: row["replicates_needed"] - 3])
    assert findings()[1][0]["verdict"] == "slower"


@pytest.mark.parametrize(
    ("kind", "flags", "options", "verdict"),
    [
        ("gpu", [], [], "slower"),
        ("gpu", ["throttled"], [], "undecided"),
        ("cpu", [], [], "undecided"),
        ("cpu", [], ["--noise-floor", "1%"], "slower"),
    ],
)
def test_a_single_run_is_judged_by_the_noise_floor(write, findings, kind, flags, options, verdict):
    write("old", steady("eager", 10), kind=kind)
    write("new", steady("eager", 10.6, flags=flags), kind=kind)
    assert findings(*options)[1][0]["verdict"] == verdict


def test_more_rows_widen_each_interval(write, findings):
    for side, ms in (("old", 10), ("new", 10.42)):
        write(side, steady("eager", ms), *(steady(f"peer{n}", 20) for n in range(30)))
    assert findings()[0] == 0
    assert findings("--where", "implementation=eager")[0] == 1


@pytest.mark.parametrize(("pulse_ms", "verdict"), [(1.0, "slower"), (1.3, "undecided")])
def test_a_machine_that_slowed_in_between_is_no_regression(write, findings, pulse_ms, verdict):
    for side, ms, pulse in (("old", 10, 1.0), ("new", 12, pulse_ms)):
        for factor in QUIET:
            write(side, steady("eager", ms * factor, pulse_ms=pulse), kind="cpu")
    assert findings()[1][0]["verdict"] == verdict


def test_memory_is_judged_and_fails_only_when_asked(write, findings):
    write("old", steady("eager", 10, gib=2), steady("fast", 10, gib=2))
    write("new", steady("eager", 10, gib=3), steady("fast", 10, gib=1))
    code, rows = findings()
    verdicts = [(row["memory_verdict"], row["memory_ratio"]) for row in rows]
    assert (code, verdicts) == (0, [("larger", pytest.approx(1.5)), ("leaner", pytest.approx(0.5))])
    assert [findings("--memory-threshold", limit)[0] for limit in ("0.1", "0.6")] == [1, 0]


@pytest.mark.parametrize("status", ["wrong", "oom", "unavailable", "error", "crashed", "timeout"])
def test_a_row_that_stopped_being_ok(write, findings, status):
    failed = {"status": status, "reason": "why"}
    write("old", steady("a", 1), outcome("b", **failed), outcome("c", **failed))
    write("new", outcome("a", **failed), steady("b", 1), outcome("c", **failed))
    code, rows = findings()
    verdicts = {row["implementation"]: row["verdict"] for row in rows if not row["regression"]}
    (broken,) = [row for row in rows if row["regression"]]
    assert (code, verdicts) == (1, {"b": "mended", "c": "not_compared"})
    assert (broken["verdict"], broken["reason"]) == ("broke", f"was ok, is {status}: why")


def test_rows_match_across_versions_commits_and_new_settings(write, findings, gate):
    write("old", steady("eager", 10, versions={"trl": "1.20"}), steady("gone", 1))
    changed = {"versions": {"trl": "1.21"}, "code": "def", "entry": {"chunk": 2}}
    write("new", steady("eager", 20, **changed), torch="2.14", **{"workload.added": False})
    write("new", steady("eager", 1), torch="2.14", seq_len=16, **{"workload.added": False})
    code, rows = findings()
    assert (code, [row["verdict"] for row in rows]) == (1, ["slower", "only_new", "only_old"])
    assert rows[0]["changes"]["versions.trl"] == ["1.20", "1.21"]
    out = " ".join(gate()[1].split())
    for text in ("torch 2.13 to 2.14", "code abc to def", "gone only old", "1 regression."):
        assert text in out


def test_parameters_pair_off_and_the_newest_version_stands(write, gate):
    for side, chunks in (("old", (1, 2)), ("new", (2, 1))):
        write(side, steady("eager", 500, entry={"chunk": 1}, code="stale"))
        for chunk in chunks:
            write(side, steady("eager", 10 * chunk, entry={"chunk": chunk}))
    code, out, err = gate("--format", "json")
    assert (code, [row["ratio"] for row in json.loads(out)]) == (0, [1, 1])
    assert "OLD has 1 of its rows more than once, with another code" in err


def test_times_of_shared_devices_and_of_other_sizes_are_not_compared(write, findings):
    for side, ms, size in (("old", 1, 4096), ("new", 9, 2048)):
        write(side, steady("eager", ms, flags=["shared_device"]))
        write(side, steady("eager", ms), find_max="seq_len", seq_len=size)
    code, rows = findings()
    assert (code, {row["verdict"] for row in rows}) == (0, {"not_compared"})
    (resized,) = [row for row in rows if row["find_max"]]
    assert "from 4096 to 2048" in resized["reason"]
    assert resized["memory_ratio"] == pytest.approx(2)


def test_other_devices_are_refused_unless_allowed(write, gate):
    write("old", steady("eager", 10), device="H100")
    write("new", steady("eager", 20), device="Xeon", hardware="cpu")
    code, out, err = gate()
    assert (code, out) == (2, "")
    assert "OLD ran on H100 and NEW on Xeon" in err
    assert gate("--allow-different-devices")[0] == 1
    write("new", steady("eager", 10), device="H100")
    assert gate()[0] == 0
    write("old", steady("eager", 10), device="A100")
    assert "OLD ran on A100 and NEW on Xeon" in gate()[2]


@pytest.mark.parametrize(
    ("status", "point", "message"),
    [
        ("ok", {"seq_len": 16}, "seq_len is 8 in OLD and 16 in NEW"),
        ("unavailable", {}, "no row that they share is ok"),
    ],
)
def test_a_gate_that_would_check_nothing_is_refused(write, gate, status, point, message):
    write("old", outcome("eager", 1, status))
    write("new", outcome("eager", 1, status), **point)
    code, out, err = gate()
    assert (code, out, message in err) == (2, "", True)
    assert gate("--allow-no-match")[0] == 0


@pytest.mark.parametrize(
    "flags", ["--threshold 3", "--threshold -1", "--threshold nan", "--format csv", "--where x=1"]
)
def test_bad_options(write, gate, flags):
    in_turns(write, 1)
    code, out, err = gate(*flags.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert flags.split()[0] in err


def test_text_stays_text(write, gate):
    name = "<b>|x\x1b[2J" + "long" * 30
    write("old", steady(name, 1), steady("eager", 1))
    write("new", outcome(name, status="error", reason="a|b\n# c"), steady("eager", 2))
    table, markdown = gate()[1], gate("--format", "markdown")[1]
    assert max(map(len, table.splitlines())) <= 100
    assert "\x1b" not in table + markdown
    assert markdown.startswith("**2 regressions.")
    assert not re.search(r"(?<!\\)<b", markdown)
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    assert {line.replace("\\|", "").count("|") for line in lines} == {9}


@pytest.mark.parametrize(
    ("noise", "factor", "headline", "code"),
    [([1], 1.5, "Could not tell whether 1 row got worse.", 1), ([1] * 5, 1, "No regression.", 0)],
)
def test_what_could_not_be_told_is_never_called_no_regression(
    write, gate, noise, factor, headline, code
):
    in_turns(write, factor, noise, kind="cpu")
    assert (gate()[0], gate("--fail-undecided")[0]) == (0, code)
    assert gate("--format", "markdown")[1].startswith(f"**{headline}")
