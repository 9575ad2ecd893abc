"""Names, numbers and explanations, which every format for people shares."""

import html
import re
from pathlib import Path

import pytest

from bench.core.result import Status
from bench.report.glossary import STATUS_MEANINGS
from bench.report.page.canvas import Plot
from bench.report.text import amount, figure, hundredths, memory_text, time_text
from bench.run.plan import plan_points
from tests.results import measured, outcome, write_result


@pytest.fixture(params=["table", "markdown", "html"])
def shown(request, command, tmp_path, monkeypatch):
    """The text of each format, on one line and without its markup."""
    monkeypatch.setattr(Plot, "inline_svg", lambda plot: "")

    def text():
        out = command(tmp_path, "--format", request.param)[1]
        if request.param == "html":
            out = re.sub(r"<(style|script)>.*?</\1>", "", out, flags=re.S)
            out = html.unescape(re.sub(r"<[^>]*>", "", out.replace("</dt>", ": ")))
        return " ".join(out.replace("\\", "").split())

    return text


@pytest.mark.parametrize(
    ("spell", "value", "expected"),
    [
        (amount, 104405765.3, "104.4 M"),
        (amount, 32648.2, "32,648"),
        (amount, 8, "8"),
        (amount, -0.25, "-0.2500"),
        (amount, 6.01e-5, "6.01e-05"),
        (figure, 9.99996, "10.00"),
        (hundredths, 2143.57, "2,144"),
        (hundredths, 6.01e-5, "<0.01"),
        (memory_text, 6.01e-5, "63.0 KiB"),
        (memory_text, 0.59, "604 MiB"),
        (time_text, 12218, "12.2 s"),
        (time_text, 0.001609, "1.61 µs"),
    ],
)
def test_a_number_reads_as_people_write_it(spell, value, expected):
    assert spell(value).split() == expected.split()


def test_people_get_rounded_figures_and_files_exact_ones(tmp_path, shown, rows):
    row = measured("eager", 4e-5, 6.01e-5, metrics={"idle_share": 0.0197})
    write_result(tmp_path, row, shown={"tables": [["tokens_per_s", "idle_share"]]})
    text = shown()
    assert all(part in text for part in ("0.04000", "µs", "63.0", "KiB", "100.0 M", "2.0%"))
    assert "0.0000601" not in text and "100000000" not in text
    (exact,) = rows()
    assert (exact["median_ms"], exact["idle_share"]) == (4e-5, 0.0197)
    assert exact["tokens_per_s"] == pytest.approx(1e8)


def test_other_devices_and_points_add_nothing_to_a_name(tmp_path, shown, rows):
    write_result(tmp_path, outcome("ours", 1, code="a", versions={"lib": "1"}))
    write_result(tmp_path, outcome("ours", 1, code="b", versions={"lib": "2"}), seq_len=16)
    write_result(tmp_path, outcome("ours", 1, code="c"), device="EPYC", kind="cpu", torch="3")
    text = shown()
    assert "code=" not in text and "versions." not in text
    assert text.index("on GPU H100") < text.index("on CPU EPYC")
    assert {row["code"] for row in rows()} == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("other", "name", "explained"),
    [
        ({}, "ours code=b", "code=: a digest of the source files"),
        ({"versions": {"lib": "2"}}, "ours versions.lib=2", "versions.lib=: the release"),
        ({"entry": {"chunk": 4}}, "ours chunk=4", ""),
    ],
)
def test_twins_get_the_least_that_tells_them_apart(tmp_path, shown, other, name, explained):
    write_result(tmp_path, outcome("ours", 1, code="a", versions={"lib": "1"}))
    write_result(tmp_path, outcome("ours", 2, **{"code": "b", "versions": {"lib": "1"}} | other))
    text = shown()
    assert name in text and explained in text
    assert ("code=" in text) == ("code=" in name)


def test_a_workload_explains_itself_and_the_harness_the_rest(tmp_path, shown):
    details = {
        "phases_ms": {"draft": [1.0]},
        "held_memory_bytes": {"warm": 2**30},
        "yardsticks_ms": {"copy": [1.0]},
        "metrics": {"accept_ratio": 0.5, "mfu": 0.5, "odd": 1},
    }
    texts = {
        "description": "Drafts <tokens>.",
        "glossary": {"accept_ratio": "the accepted share", "seq_len": "the draft's length"},
        "tables": [["draft_ms", "warm_gib", "mfu", "odd", "tokens_per_s"]],
    }
    write_result(tmp_path, measured("eager", 2, 1, flags=["throttled"], **details), shown=texts)
    text = shown()
    for part in (
        "Drafts <tokens>.", "accept ratio: the accepted share.", "seq_len: the draft's length.",
        "draft: the median time of the phase draft", "warm: the memory in use at the moment warm",
        "copy ratio: the median divided by that of the bare copy", "mfu: model FLOPs utilisation",
        "odd: the workload's own odd", "tokens/s: the tokens", "throttled: a power or heat limit",
        "median: the", "95% interval: the", "n: the number", "peak: the", "extra: that",
        "speedup: the", "floor ratio: the", "baseline: eager",
    ):  # fmt: skip
        assert part in text
    assert "energy:" not in text


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_result_without_texts_gets_those_of_its_shipped_workload(tmp_path, shown, is_ours):
    target = "bench.workloads.decoding.Rollout" if is_ours else "mine.Rollout"
    stored = {"_target_": target, "tables": [["prefill_ms"]]}
    row = outcome("hf", 2, phases_ms={"prefill": [1.0]})
    write_result(tmp_path, row, shown=stored, workload="rollout")
    text = shown()
    assert ("Sampling groups" in text, "up to the first new token" in text) == (is_ours, is_ours)


def test_a_cpu_caveat_shows_only_on_a_cpu(tmp_path, shown, rows):
    listed = {"implementations": {"ours": {"cpu_caveat": "it is only for checking"}}}
    write_result(tmp_path, outcome("ours[chunk=1]", 1), shown=listed)
    assert "only for checking" not in shown()
    write_result(tmp_path, outcome("ours[chunk=1]", 1), shown=listed, device="EPYC", kind="cpu")
    assert "it is only for checking" in shown()
    assert [row["reason"] for row in rows()] == [None, None]


@pytest.mark.parametrize("file", sorted(Path("conf/workload").glob("*.yaml")), ids=lambda f: f.stem)
def test_a_shipped_workload_explains_the_columns_that_only_it_knows(file):
    workload = plan_points([f"workload={file.stem}"], multirun=False)[0].point.workload
    generic = re.compile(r"mfu|.*_(ms|gib|per_s|floor_ratio)")
    own = [key for table in workload.tables for key in table if not generic.fullmatch(key)]
    assert workload.description and set(own) <= set(workload.glossary)


def test_every_status_has_a_meaning():
    assert set(STATUS_MEANINGS) == set(Status)
