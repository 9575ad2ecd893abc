"""Whatever stops a launch, its finished results stay whole and its processes end."""

import os
import resource
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.launching import FRAGILE, doubling, is_gone, wait_until


def terminate_from_the_leaves(launcher):
    """As a scheduler may."""
    for process in reversed(psutil.Process(launcher.pid).children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    time.sleep(0.3)
    launcher.terminate()


STOPS = {
    "ctrl_c": (lambda launcher: os.killpg(launcher.pid, signal.SIGINT), 130),
    "sigterm": (lambda launcher: launcher.terminate(), 143),
    "scheduler": (terminate_from_the_leaves, 143),
    "sigkill": (lambda launcher: launcher.kill(), -signal.SIGKILL),
}


@pytest.mark.parametrize("how", STOPS)
def test_a_launch_stopped_in_mid_point_resumes(desk, how):
    (stop, code), note = STOPS[how], desk.plant("hangs-1")
    sweep = [doubling("bad", wrong_from=1), FRAGILE, "only=[bad,fragile]", "-m", "seed=range(3)"]
    with desk.start(*sweep) as launcher:
        wait_until(lambda: note.read_text() and len(desk.ran()) == 3)
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        stop(launcher)
        stopped = desk.finish(launcher)
    assert stopped.returncode == code
    assert set(map(int, note.read_text().split())) <= {process.pid for process in descendants}
    wait_until(lambda: all(map(is_gone, descendants)))
    saved = [(0, "bad", "wrong"), (0, "fragile", "ok"), (1, "bad", "wrong")]
    assert desk.ran() == saved

    note.unlink()
    if how == "sigkill":
        resumed = desk.run(*sweep, "resume=true")
    else:
        assert stopped.stdout.count("Failed: bad (wrong). Log: outputs/") == 2
        resumed = desk.resume(stopped)
    assert desk.ran() == [*saved, (1, "fragile", "ok"), (2, "bad", "wrong"), (2, "fragile", "ok")]
    assert (resumed.returncode, resumed.stdout.count("Failed: bad")) == (1, 3)


def test_a_failing_write_keeps_the_last_whole_result(desk):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    variants = doubling("many", variants="{token_bytes:[1,2,3,4,5,6,7,8]}")
    stopped = desk.run(variants, "only=many", "-m", "seed=0,1", prepare=limit_files)
    (line,) = stopped.stderr.splitlines()
    assert (stopped.returncode, "File too large" in line) == (1, True)
    assert 0 < len(desk.ran()) < 8
    assert not list(desk.folder.rglob("*.tmp"))
    assert desk.resume(stopped).returncode == 0
    assert [(row["status"], row["runs"]) for row in desk.rows()] == [("ok", 1)] * 16


def test_two_launches_at_once_share_a_folder(desk):
    occupies = "+workload.implementations.own={_target_:toy_kernels.Occupies,company:2}"
    sweep = [occupies, "only=own", "-m", "seed=0,1"]
    with (
        desk.start(*sweep, CUDA_VISIBLE_DEVICES="0") as first,
        desk.start(*sweep, CUDA_VISIBLE_DEVICES="1") as second,
    ):
        assert [desk.finish(launcher).returncode for launcher in (first, second)] == [0, 0]
    assert [(row["seed"], row["runs"]) for row in desk.rows()] == [(0, 2), (1, 2)]


def test_the_summary_lists_every_failure_with_its_log(desk):
    signs = {"raises": "ValueError: planted", "segfaults": "Segmentation", "hangs": "in fragile"}
    for seed, how in enumerate(signs):
        desk.plant(f"{how}-{seed}")
    done = desk.run(FRAGILE, "timeout_s=2", "-m", "seed=range(4)")
    failures = [line for line in done.stdout.splitlines() if line.startswith("Failed: ")]
    assert [line.split()[2] for line in failures] == ["(error).", "(crashed).", "(timeout)."]
    for line, sign in zip(failures, signs.values(), strict=True):
        assert sign in (desk.folder / line.partition("Log: ")[2]).read_text()
    assert (done.returncode, [status for *_, status in desk.ran()].count("ok")) == (1, 5)
