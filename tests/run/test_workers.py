"""What workers are forked from, and that none sees another's leavings."""

import psutil
import pytest

from tests.launching import FRAGILE, JOB_ENDS, wait_until

MODULE = """
import os, threading, time
with open("imports", "a") as note:
    note.write("i")
calls = 0

def double(value, point):
    global calls
    calls += 1
    assert calls <= 5 and {condition}
    return 2 * value
"""
OWN = ["+workload.implementations.own={_target_:own.double,_partial_:true}", "-m", "seed=range(3)"]


def test_a_module_is_imported_once_and_each_point_gets_a_fresh_copy(desk):
    (desk.folder / "own.py").write_text(MODULE.format(condition="os.environ['N'] == 'set'"))
    assert desk.run(*OWN, "+hydra.job.env_set.N=set").returncode == 0
    assert (desk.folder / "imports").read_text() == "i"


def test_hydras_environment_is_there_when_the_framework_is_imported(desk):
    desk.environment["OMP_NUM_THREADS"] = "2"
    tiny = ["model=tiny", "hardware=cpu", "only=eager", "measure.samples=1"]
    settings = ["+hydra.job.env_set.OMP_NUM_THREADS=1", "+hydra.job.env_set.JOB=${hydra.job.num}"]
    assert desk.run(*tiny, *settings, "-m", usual=()).returncode == 0
    assert desk.rows()[0]["device"].endswith("(1 threads)")


def test_a_module_that_starts_a_thread_is_imported_by_each_worker(desk):
    thread = "thread = threading.Thread(target=time.sleep, args=[600]); thread.start()"
    (desk.folder / "own.py").write_text(MODULE.format(condition="thread.is_alive()") + thread)
    assert desk.run(*OWN).returncode == 0
    assert (desk.folder / "imports").read_text() == "iiii"


@pytest.mark.parametrize(("line", "status"), [("1 / 0", "error"), ("os.abort()", "crashed")])
def test_a_module_that_fails_to_import_costs_only_its_rows(desk, line, status):
    (desk.folder / "own.py").write_text(f"import os; {line}")
    desk.run(*OWN)
    expected = [(seed, *row) for seed in range(3) for row in (("own", status), ("plain", "ok"))]
    assert sorted(desk.ran()) == expected


@pytest.mark.parametrize("victim", ["standby", "parent"])
def test_the_sweep_outlives_its_idle_processes(desk, victim):
    note = desk.plant("hangs-0")
    with desk.start(FRAGILE, "only=fragile", "-m", "seed=0,1") as launcher:
        wait_until(note.read_text)
        worker = psutil.Process(int(note.read_text().split()[0]))
        parent = worker.parent()
        wait_until(lambda: len(parent.children()) == 2)
        (standby,) = set(parent.children()) - {worker}
        (standby if victim == "standby" else parent).kill()
        worker.kill()
        desk.finish(launcher)
    assert desk.ran() == [(0, "fragile", "crashed"), (1, "fragile", "ok")]


def test_workers_keep_the_variables_that_their_frameworks_import_sets(desk):
    """As `import jax` adds to LIBTPU_INIT_ARGS, and sets TPU_SKIP_MDS_QUERY."""
    (desk.folder / "framework.py").write_text(
        "import os\n"
        "os.environ.update(FLAGS=os.environ['FLAGS'] + ' added', SKIP='1', BY_JOB='imported')\n"
        "def double(value, point):\n"
        "    print('seen', *map(os.environ.get, ['FLAGS', 'SKIP', 'BY_JOB']))\n"
        "    return 2 * value\n"
    )
    with (desk.folder / "toy/toy_backend.py").open("a") as backend:
        backend.write("PRELOAD = ['framework']\n")
    entry = "+workload.implementations.own={_target_:framework.double,_partial_:true}"
    desk.run(entry, "only=own", "+hydra.job.env_set.BY_JOB=${hydra.job.num}", FLAGS="given")
    (log,) = desk.folder.rglob("worker.log")
    assert set(log.read_text().splitlines()) == {"seen given added 1 0"}


def test_hydra_callbacks_hear_of_every_point(desk):
    (desk.folder / "own.py").write_text(
        "class Notes:\n"
        "    def __getattr__(self, name):\n"
        "        return lambda **given: print('heard', name)\n"
    )
    out = desk.run("+hydra.callbacks.own._target_=own.Notes", "-m", "seed=0,1").stdout
    heard = [line.split()[1] for line in out.splitlines() if line.startswith("heard")]
    assert heard == ["on_multirun_start", *["on_job_start", "on_job_end"] * 2, "on_multirun_end"]


def test_a_hydra_job_ends_with_its_own_point_and_says_whether_that_failed(desk):
    """The first point hangs on one GPU, while the others take the second."""
    (desk.folder / "own.py").write_text(JOB_ENDS)
    notes = [desk.plant(name) for name in ("hangs-0", "raises-1", "hangs-3")]
    sweep = [FRAGILE, "only=fragile", "hardware.devices=[0,1]", "-m", "seed=range(4)"]
    with desk.start("+hydra.callbacks.own._target_=own.Ends", *sweep) as launcher:
        wait_until(lambda: notes[0].read_text() and notes[2].read_text())
        launcher.terminate()
        desk.finish(launcher)
    ends = (desk.folder / "ends").read_text().splitlines()
    assert ends == ["1 FAILED", "2 COMPLETED", "0 FAILED", "3 FAILED"]
