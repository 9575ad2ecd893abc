import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.run.find_max import Bracket, on_grid
from tests.launching import doubling
from tests.planted import only

MIB = 2**20


@settings(max_examples=300)
@given(
    start=st.sampled_from([1, 8, 4096, 2**20]),
    limit=st.integers(1, 2**24),
    fixed=st.floats(0, 0.9),
    power=st.sampled_from([1, 2]),
    visible=st.sampled_from([1, 0.9, 0.3, 0]),  # of the memory; the rest is fragmentation
)
def test_the_bracket_ends_at_the_largest_size_in_few_tries(start, limit, fixed, power, visible):
    budget = 2**40
    bracket, size, tried = Bracket(budget, 2**30), start, []
    while size:
        tried.append(size)
        peak = int(visible * budget * (fixed + (1 - fixed) * (size / limit) ** power))
        bracket.record(size, size <= limit, peak if size <= limit else 0)
        size = bracket.next_size()
    assert bracket.largest == on_grid(limit)
    assert len(set(tried)) == len(tried) <= 45


@pytest.mark.parametrize(("start", "limit", "found"), [(8, 100, 96), (96, 20, 16), (1, 1000, 192)])
def test_the_bracket_steps_over_sizes_that_are_not_allowed(start, limit, found):
    bracket, size = Bracket(limit, 2**30, allows=lambda size: 192 % size == 0), start
    while size:
        assert 192 % size == 0
        bracket.record(size, size <= limit, size if size <= limit else 0)
        size = bracket.next_size()
    assert bracket.largest == found


@pytest.mark.parametrize(
    ("key", "reason"),
    [("workload.tiles", "workload.tiles=24 is oom"), ("model.hidden_size", "size=102 is oom")],
)
def test_any_integer_setting_can_be_searched(desk, key, reason):
    (desk.folder / "own.py").write_text(
        "from dataclasses import dataclass\n"
        "from bench.core.errors import require_choice\n"
        "from toy_workload import Toy\n"
        "@dataclass\n"
        "class Tiled(Toy):\n"
        "    tiles: int = 2\n"
        "    def validate(self, point): require_choice('tiles', str(48 % self.tiles), ['0'])\n"
        "def double(value, point):\n"
        "    if point.workload.tiles > 20 or point.model.hidden_size > 100: raise MemoryError\n"
        "    return 2 * value\n"
    )
    own = ["workload._target_=own.Tiled", "workload.implementations.plain._target_=own.double"]
    done = desk.run(*own, f"find_max={key}")
    (row,) = desk.rows()
    assert row[key] == (16 if "tiles" in key else 100) and row["reason"].endswith(reason)
    assert key in done.stdout
    assert desk.run(*own, f"find_max={key}", "resume=true").stdout.startswith("Resuming: 1 point")


def test_each_implementation_gets_its_own_largest_size(desk):
    entries = [
        doubling("lean", token_bytes=MIB // 4),
        doubling("heavy", token_bytes=10 * MIB),
        doubling("smaller", token_bytes=300 * MIB),
        doubling("never", token_bytes=2000 * MIB),
        doubling("capped", token_bytes=MIB, longest=40),
        doubling("bad", token_bytes=MIB, wrong_from=100),
    ]
    sweep = [*entries, "~workload.implementations.plain", "find_max=seq_len"]
    done = desk.run(*sweep)
    rows = {row["implementation"]: row for row in desk.rows()}
    assert {name: (row["status"], row["seq_len"]) for name, row in rows.items()} == {
        "lean": ("ok", 4096),
        "heavy": ("ok", 102),
        "smaller": ("ok", 3),
        "never": ("oom", 1),
        "capped": ("ok", 40),
        "bad": ("wrong", 1024),
    }
    assert (rows["lean"]["winner"], rows["lean"]["samples"], done.returncode) == (True, 2, 1)
    assert rows["heavy"]["reason"] == "seq_len=104 is oom"
    assert "seq_len=41 is error: ValueError: too long" in rows["capped"]["reason"]
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("* lean")]
    assert "4096" in line.split()
    assert "* marks the largest" in done.stdout and "* the fastest" not in done.stdout
    assert desk.run(*sweep, "resume=true").stdout.startswith("Resuming: 1 point already done.\n\n")


def test_batch_size_under_each_limit(desk):
    limits = "hardware.memory_limit_gib=0.25,0.5"
    desk.run(doubling("own", token_bytes=MIB), "only=own", "find_max=batch_size", "-m", limits)
    found = {row["hardware.memory_limit_gib"]: row["batch_size"] for row in desk.rows()}
    assert found == {0.25: 32, 0.5: 64}


@pytest.mark.parametrize("hardware", ["cpu", pytest.param("single_gpu", marks=pytest.mark.gpu)])
def test_real_tensors_stay_within_the_limit(launch, hardware):
    limit, seq_len = (0.02, 128) if hardware == "cpu" else (0.5, 4096)
    usual = [only("eager"), "measure.samples=2", f"hardware.memory_limit_gib={limit}"]
    found = launch(*usual, f"seq_len={seq_len}", "find_max=seq_len", hardware=hardware)["eager"]
    assert found["status"] == "ok"
    assert 0.7 * limit < found["peak_memory_gib"] <= limit
    beyond = launch(*usual, f"seq_len={found['seq_len'] * 5 // 4}", hardware=hardware)
    assert sorted(row["status"] for row in beyond.rows) == ["ok", "oom"]


def test_a_kill_at_the_first_size_is_taken_for_a_lack_of_memory(desk):
    (desk.folder / "own.py").write_text(
        "import os\n"
        "def double(value, point):\n"
        "    if point.seq_len > 2: os.kill(os.getpid(), 9)\n"
        "    return 2 * value\n"
        "def complains(value, point): raise ValueError('the out-of-memory killer')\n"
    )
    names = ["double", "complains"]
    entries = [f"+workload.implementations.{n}={{_target_:own.{n},_partial_:true}}" for n in names]
    desk.run(*entries, only(*names), "find_max=seq_len")
    found = {row["implementation"]: (row["status"], row["seq_len"]) for row in desk.rows()}
    assert found == {"double": ("ok", 2), "complains": ("error", 8)}
