import pytest

from tests.run.test_bad_input import assert_refused

ALIAS_BOMB = "set:\n  a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)
CASES = [
    ("gird:\n  seed: [1]", ":1: gird: unknown key; did you mean grid?"),
    ("grid:\n  seed: [1]\n  seq_lem: [8]", ":3: seq_lem: unknown key; did you mean seq_len?"),
    ("set:\n  workload.bta: 1", ":2: workload.bta: unknown key; did you mean workload.beta?"),
    ("grid:\n  seq_len:\n    - 8\n    - 0", ":4: seq_len=0: must be"),
    ("grid:\n  seq_len: [8, 8x]", ":2: seq_len"),
    ("grid:\n  seq_len: 4,096", ":2: seq_len: 4,096: commas part values"),
    ("grid:\n  seq_len: []", ":2: seq_len: has no values"),
    ("set:\n  seq_len:", ":2: seq_len: has no value"),
    ("set:\n  seq_len: [8, 16]", "to sweep it, use grid"),
    ("grid:\n  workload: {beta: [0, 1]}", "write workload.beta: [...]"),
    ("zip:\n  seq_len: [8, 16]\n  seed: [1]", ":3: zip: unequal lengths: seed has 1 values"),
    ("grid: {seed: [1]}\nexclude:\n  - {seq_len: 8}", ":3: exclude: seq_len is no axis"),
    ("grid: {seed: [1]}\nexclude:\n  - {seed: 1}", ": exclude leaves no point"),
    ("grid:\n\tseed: [1]", ":2: has a tab"),
    ("grid:\n\xa0 seed: [1]", ":2: has a no-break space"),
    ("grid:\n  seed:\xa0[1]", ":2: has a no-break space"),
    ("grid:\n  seed: [1]\n  seed: [2]", ":3: seed: duplicate key; see line 2"),
    ("set: {seed: 1}\ngrid:\n  seed: [2]", ":3: seed: duplicate key; see line 1"),
    ("grid:\n  seed: [1", "is not valid YAML"),
    ("grid:\n  resume: [true, false]", ":2: resume: cannot be swept"),
    ("- seed: 1", ":1: must be a mapping"),
    ("", "must be a mapping"),
    ("description: only", ": sets nothing"),
    (b"description: caf\xe9\nset: {seed: 1}", "save it as UTF-8"),
    ("grid:\n  seed: range(1000)\n  seq_len: range(1,102)", "more than 100000 points"),
    ("grid:\n  seed: range(1000000000000)", "more than 100000 points"),
    ("#" * 2**20, "is larger than 256 KiB"),
    ("set:\n  only: " + "[" * 30 + "]" * 30, ":2: is nested deeper than 20"),
    ("set:\n  only: " + "[" * 100_000, "is nested deeper than 20"),
    ("set: &own {only: *own}", "is nested deeper than 20"),
    (ALIAS_BOMB, "has more than 200000 values"),
]


@pytest.mark.parametrize(("text", "message"), CASES, ids=lambda text: text[:30])
def test_file_line_and_cause(launch, tmp_path, text, message):
    file = tmp_path / "own.yaml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    run = launch(f"sweep={file}")
    assert_refused(run, message)
    assert run.err.startswith(f"error: {file}")
