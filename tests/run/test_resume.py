import shutil
import subprocess
import sys

from tests.launching import FRAGILE, ROOT, doubling


def newly_run(desk, *arguments, **environment):
    before = len(desk.ran())
    done = desk.run(*arguments, **environment)
    assert done.returncode in (0, 1), done.stderr
    return desk.ran()[before:]


def test_failures_are_retried_and_answers_are_not(desk):
    faults = [desk.plant(name) for name in ("raises-0", "segfaults-1", "hangs-2")]
    entries = [FRAGILE, doubling("huge", token_bytes=2**40), doubling("away", requires="[absent]")]
    sweep = [*entries, "timeout_s=2", "resume=true", "-m", "seed=range(4)"]
    assert len(newly_run(desk, *sweep)) == 16
    for fault in faults:
        fault.unlink()
    assert newly_run(desk, *sweep) == [(seed, "fragile", "ok") for seed in range(3)]
    assert {row["status"] for row in desk.rows()} == {"ok", "oom", "unavailable"}

    launches = list((desk.folder / "outputs").iterdir())
    done = desk.run(*sweep)
    assert (done.returncode, "Failed" in done.stdout) == (0, False)
    assert done.stdout.startswith("Resuming: 4 points already done.")
    assert done.stdout.count("\ntoy tiny seq_len=8") == 4
    assert list((desk.folder / "outputs").iterdir()) == launches


def test_only_what_is_new_runs(desk):
    desk.run("-m", "seed=0,1")
    widened = newly_run(desk, doubling("new"), "resume=true", "timeout_s=50", "-m", "seed=1,2")
    assert widened == [(1, "new", "ok"), (2, "plain", "ok"), (2, "new", "ok")]
    assert newly_run(desk, "seed=1") == [(1, "plain", "ok")]
    more = newly_run(desk, "resume=true", "measure.replicates=2", "-m", "seed=0,1")
    assert more == [(0, "plain", "ok")]
    assert [row["runs"] for row in desk.rows() if row["implementation"] == "plain"] == [2, 2, 1]


def test_it_counts_the_points_whose_rows_it_partly_keeps(desk):
    desk.run("-m", "seed=0,1")
    done = desk.run(doubling("new"), "resume=true", "-m", "seed=0,1,2")
    assert done.stdout.startswith("Resuming: 0 points already done, and 2 partly.")


def test_other_config_code_versions_or_device_run_again(desk):
    (about := desk.folder / "toy/peer-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: peer\nVersion: 1\n")
    sweep = [doubling("peer", requires="[peer]"), "resume=true"]
    both = [(0, "plain", "ok"), (0, "peer", "ok")]
    assert newly_run(desk, *sweep) == both
    assert newly_run(desk, *sweep, TOY_DEVICE="Newer") == both
    assert newly_run(desk, *sweep, TOY_VERSION="2") == both
    assert newly_run(desk, *sweep, "+workload.implementations.plain.token_bytes=1") == both[:1]
    (about / "METADATA").write_text("Name: peer\nVersion: 2\n")
    assert newly_run(desk, *sweep) == both[1:]
    with (desk.folder / "toy/toy_kernels.py").open("a") as source:
        source.write("TUNED = True\n")
    assert newly_run(desk, *sweep) == both


def test_a_damaged_result_is_named_and_run_again(desk):
    desk.run("-m", "seed=0,1")
    file = sorted(desk.folder.rglob("result.json"))[1]
    file.write_bytes(file.read_bytes()[:500])
    done = desk.run("resume=true", "-m", "seed=0,1")
    assert (done.returncode, done.stderr.count(f"{file}: skipped")) == (0, 1)
    assert "[1/1] toy tiny seed=1" in done.stdout


MINE = "+workload.implementations.mine={_target_:mine.double,_partial_:true}"
IMPORTS = {
    "at_the_top": "import helper\ndef double(v, p): return helper.times(v)",
    "by_name": "from helper import times\ndef double(v, p): return times(v)",
    "in_the_call": "def double(v, p):\n    import helper\n    return helper.times(v)",
    "dynamically": "from importlib import import_module\n"
    "def double(v, p): return import_module('hel' + 'per').times(v)",
    "through_a_package": "from lib import times\ndef double(v, p): return times(v)",
    "by_path": "import importlib.util as u\n"
    "spec = u.spec_from_file_location('h', 'helper.py'); h = u.module_from_spec(spec)\n"
    "spec.loader.exec_module(h)\ndef double(v, p): return h.times(v)",
}


def write_helper(desk, factor):
    (desk.folder / "helper.py").write_text(f"def times(v): return {factor} * v")


def test_a_row_follows_the_helpers_that_it_imports_in_any_way(desk):
    (desk.folder / "lib").mkdir()
    (desk.folder / "lib/__init__.py").write_text("from .inner import times")
    (desk.folder / "lib/inner.py").write_text("from helper import times")
    for name, source in IMPORTS.items():
        (desk.folder / f"{name}.py").write_text(source)
    sweep = [MINE.replace("mine", name) for name in IMPORTS] + ["resume=true"]
    write_helper(desk, 2)
    assert {status for *_, status in newly_run(desk, *sweep)} == {"ok"}
    assert newly_run(desk, *sweep) == []

    write_helper(desk, 3)
    done = desk.run(*sweep)
    assert desk.ran()[7:] == [(0, name, "wrong") for name in IMPORTS]
    assert f"Running 6 rows ({', '.join(IMPORTS)}) again: helper.py has changed." in done.stdout

    write_helper(desk, 2)
    assert (desk.run(*sweep).returncode, len(desk.ran())) == (0, 13)


def test_runs_of_a_changed_helper_are_not_pooled_and_other_peers_split_nothing(desk):
    (desk.folder / "mine.py").write_text(IMPORTS["in_the_call"])
    write_helper(desk, 2)
    desk.run(MINE)
    desk.run(MINE, "only=mine")
    (desk.folder / "helper.py").write_text("def times(v): return v + v")
    desk.run(MINE)
    runs = sorted((row["implementation"], row["runs"]) for row in desk.rows())
    assert runs == [("mine", 1), ("mine", 2), ("plain", 2)]


def test_a_file_that_is_edited_in_mid_sweep_is_recorded_as_it_ran(desk):
    (desk.folder / "mine.py").write_text(
        "import helper\n"
        "def double(v, p):\n"
        "    open('helper.py', 'w').write('def times(v): return 3 * v')\n"
        "    return helper.times(v)\n"
    )
    write_helper(desk, 2)
    sweep = [MINE, "only=mine", "resume=true", "-m", "seed=0,1"]
    assert newly_run(desk, *sweep) == [(0, "mine", "ok"), (1, "mine", "ok")]
    assert newly_run(desk, *sweep) == [(0, "mine", "wrong"), (1, "mine", "wrong")]


def test_resume_says_why_it_repeats_or_keeps_a_row(desk):
    desk.run()
    out = desk.run("resume=true", "profile=true").stdout
    assert "Keeping 1 row (plain), measured with profile=false: " in out
    assert "with measure=standard: " in desk.run("resume=true", "measure=thorough").stdout
    out = desk.run("resume=true", TOY_VERSION="2").stdout
    assert "Running 1 row (plain) again: versions.toy was 1 and is 2." in out
    assert "Keeping" not in desk.run("resume=true").stdout


def test_a_second_clone_runs_its_own_code_and_only_measuring_code_counts(desk):
    clone = desk.folder / "clone"
    for name in ("bench", "rlsweep", "conf", "sweeps"):
        shutil.copytree(ROOT / name, clone / name)
    shutil.copy(ROOT / "launch.py", clone)
    point = ["model=tiny", "hardware=cpu", "only=[eager,fused]", "measure.samples=1", "resume=true"]

    def launch_clone():
        command = [sys.executable, clone / "launch.py", *point]
        return subprocess.run(command, cwd=desk.folder, capture_output=True, text=True).stdout

    def add(file, line):
        with (clone / file).open("a") as source:
            print(line, file=source)

    desk.run(*point, usual=())
    add("bench/report/table.py", "# A comment.")
    add("bench/run/output/progress.py", "# A comment.")
    assert launch_clone().startswith("Resuming: 1 point already done.\n\n")

    add("rlsweep/kernels/grpo/head.py", "raise ValueError('the clone')")
    assert "(fused) again: rlsweep/kernels/grpo/head.py has changed." in launch_clone()
    assert desk.ran()[2:] == [(0, "fused", "error")]

    # The backend is imported before any worker has the launcher's sys.path.
    add("bench/backends/torch/cpu.py", "CpuBackend.timer = 'the clone'")
    launch_clone()
    assert desk.results()[-1]["implementations"]["eager"]["timer"] == "the clone"
