"""The commands as separate processes."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.planted import only

pytestmark = pytest.mark.slow
TINY = [sys.executable, "launch.py", "model=tiny", "hardware=cpu", "measure.samples=3"]


def test_help_lists_groups_and_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "launch.py", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    groups = ("generation, grpo_loss, grpo_step", "measure: quick, standard, thorough")
    for line in (*groups, "-m seq_len=4096"):
        assert line in done.stdout
    lines = done.stdout.splitlines()
    assert max(map(len, lines)) <= 100
    for workload in Path("conf/workload").glob("*.yaml"):
        assert any(re.fullmatch(rf"{workload.stem} +[A-Z].+\.", line) for line in lines)
    assert "python -m bench.doctor" in lines
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "pandas", "scipy"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [("sw", "sweep="), ("sweep=hea", "sweep=headline"), ("sweep=headline res", "resume=")],
)
def test_tab_completion_knows_the_sweeps(line, offered):
    environment = os.environ | {"COMP_LINE": f"rlsweep {line}"}
    command = [sys.executable, "launch.py", "-sc", "query=bash"]
    assert subprocess.check_output(command, env=environment, text=True).split() == [offered]


def test_a_terminal_gets_live_progress_and_the_table(tmp_path):
    ours, theirs = pty.openpty()
    command = [*TINY, f"output_dir={tmp_path}", only("eager")]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as launcher:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert launcher.returncode == 0
    assert b"\x1b[2K" in screen
    assert b"1/1  " in screen
    assert b"speedup" in screen
    assert b"Warning" not in screen


def test_doctor_tells_ready_from_unavailable():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CXX": "no-such-compiler"}
    done = subprocess.run(
        [sys.executable, "-m", "bench.doctor"], capture_output=True, text=True, env=environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    lines = {line.split()[0]: line for line in done.stdout.splitlines()}
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert lines["trl_chunked"].split()[1:3] == ["ready", "trl"]
    assert "unavailable  needs a GPU" in lines["cce"]
    assert "apt-get install g++" in lines["chunked_compiled"]
