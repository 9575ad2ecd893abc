"""Whatever stops a launch, its finished results stay whole and its processes end."""

import os
import pty
import resource
import signal
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from bench.run.pool.neighbours import announcing_use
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
    "sighup": (lambda launcher: os.killpg(launcher.pid, signal.SIGHUP), 129),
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


def test_a_closed_terminal_ends_a_launch_in_good_order(desk):
    (ours, theirs), note = pty.openpty(), desk.plant("hangs-1")
    options = {"prepare": lambda: os.dup2(theirs, 1), "TERM": "xterm"}
    with desk.start(FRAGILE, "only=fragile", "-m", "seed=0,1", **options) as launcher:
        wait_until(note.read_text)
        launcher.send_signal(signal.SIGSTOP)  # so that it writes nothing before the signal comes
        for descriptor in (theirs, ours):
            os.close(descriptor)
        for number in (signal.SIGHUP, signal.SIGCONT):
            launcher.send_signal(number)
        stopped = desk.finish(launcher)
    assert (stopped.returncode, desk.ran()) == (129, [(0, "fragile", "ok")])
    assert stopped.stderr.startswith("Interrupted; the finished rows are saved. To resume: ")


def test_neither_a_hang_up_under_nohup_nor_a_long_suspension_harms_a_launch(desk):
    nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    gate = desk.plant("waits-0")
    with desk.start(FRAGILE, "only=fragile", "timeout_s=3", prepare=nohup) as launcher:
        wait_until(gate.read_text)
        os.killpg(launcher.pid, signal.SIGHUP)
        processes = [own := psutil.Process(launcher.pid), *own.children(recursive=True)]
        for process in processes:
            process.suspend()
        time.sleep(3.2)
        own.resume()
        time.sleep(0.3)  # A scheduler may wake the worker last.
        gate.unlink()
        for process in processes:
            process.resume()
        done = desk.finish(launcher)
    assert (done.returncode, desk.ran()) == (0, [(0, "fragile", "ok")])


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
        ended = [desk.finish(launcher) for launcher in (first, second)]
    assert [(done.returncode, done.stderr) for done in ended] == [(0, "")] * 2  # on two devices
    assert [(row["seed"], row["runs"]) for row in desk.rows()] == [(0, 2), (1, 2)]


def test_two_launches_on_one_device_are_told_of_each_other_and_both_finish(desk):
    gates = [desk.plant(f"waits-{seed}") for seed in range(2)]
    with desk.start(FRAGILE, "only=fragile", "seed=0") as first:
        wait_until(gates[0].read_text)
        with desk.start(FRAGILE, "only=fragile", "seed=1") as second:
            for launcher, other in [(second, first), (first, second)]:
                warning = f"warning: another launch (process {other.pid}) is using GPU-0; "
                assert launcher.stderr.readline().startswith(warning)
            for gate in gates:
                wait_until(gate.read_text)
            for gate in gates:
                gate.unlink()
            ended = [desk.finish(launcher) for launcher in (first, second)]
    assert [(done.returncode, done.stderr) for done in ended] == [(0, "")] * 2


def test_a_lock_that_cannot_be_taken_stops_no_launch(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RLSWEEP_LOCK_DIR", str(tmp_path / "absent"))
    with announcing_use(["GPU-0"]):
        assert capsys.readouterr() == ("", "")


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


def test_a_launch_stopped_before_its_first_time_does_not_say_that_nothing_can_run(desk):
    note, lacking = desk.plant("hangs-1"), doubling("lacking", requires="[no-such-one]")
    with desk.start(FRAGILE, lacking, "only=[lacking,fragile]", "seed=1") as launcher:
        wait_until(note.read_text)
        launcher.terminate()
        stopped = desk.finish(launcher)
    assert "unavailable" in stopped.stdout and "Nothing could run" not in stopped.stdout
