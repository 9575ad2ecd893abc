import pytest

from tests.results import outcome, write_result

VARIANT = "trl[chunk=4]"


@pytest.fixture(autouse=True)
def results(tmp_path):
    flagged = outcome("eager", 10, flags=["recompiled", "throttled"])
    write_result(tmp_path, flagged, outcome("fast", 5), seq_len=1024, **{"workload.beta": 0.0})
    write_result(
        tmp_path,
        outcome(VARIANT, 20),
        outcome("big", status="oom", reason="out of memory"),
        seq_len=8192,
        device="NVIDIA H200",
        torch="2.9.1+cu130",
        **{"workload.beta": 0.04},
    )


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("seq_len >= 4096", f"{VARIANT} big"),
        ("seq_len=8k and status=OK", VARIANT),
        ("SEQ_LEN == 8_192.0 && status != 'ok'", "big"),
        ('(implementation == "fast") | (median_ms > 1.5e1)', f"fast {VARIANT}"),
        ("implementation in ['eager', 'fast']", "fast eager"),
        ("implementation in[eager]", "eager"),
        ("implementation not in (eager, fast)", f"{VARIANT} big"),
        ("implementation=eager,big", "eager big"),
        (f"implementation={VARIANT}", VARIANT),
        ("implementation='trl[*'", VARIANT),
        ("device=*h200 and not winner", "big"),
        ("device == \u201cNVIDIA H200\u201d and winner == True", VARIANT),
        ("`workload.beta` > 0 and dtype=bfloat16", f"{VARIANT} big"),
        ("workload.beta=0", "fast eager"),
        ("versions.torch < 2.10", f"{VARIANT} big"),
        ("flags=throttled", "eager"),
        ("median_ms == None", "big"),
        ("status=oom or seq_len=1k and speedup>1", "fast big"),
    ],
)
def test_which_rows_are_kept(rows, expression, names):
    assert [row["implementation"] for row in rows("--where", expression)] == names.split()


def test_rows_keep_what_they_had_among_all(rows, command, tmp_path):
    (fast,) = rows("--where", "implementation!=eager", "--where", "seq_len<2k")
    (eager,) = rows("--where", "implementation=eager")
    assert (fast["speedup"], fast["winner"], eager["winner"]) == (2, True, False)
    assert "versions.torch" not in fast
    assert "\n  eager " in command(tmp_path, "--where", "implementation=eager")[1]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "needs a column at its end"),
        ("seqlen > 1", "did you mean seq_len?"),
        ("seq_len >", "needs a value at its end"),
        ("seq_len > long", "> needs a number, not long"),
        ("versions.torch > new", "needs a version"),
        ("device = NVIDIA H200", "quote a text that has spaces"),
        ("device = 'NVIDIA", "quote that is not closed"),
        ("(winner", "needs ')'"),
        ("seq_len = 7", "no row matches"),
        ("__import__('os').system('touch made')", "no column is named __import__"),
        ("(" * 500 + "winner" + ")" * 500, "nested more than 20 deep"),
        ("not " * 500 + "winner", "nested more than 20 deep"),
        ("winner or " * 2000 + "winner", "longer than 10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_condition_gets_one_line(command, tmp_path, expression, message):
    code, out, err = command(tmp_path, "--where", expression)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert len(err) < 1000
