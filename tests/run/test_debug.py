"""`debug=true`."""

import subprocess
import sys

import pytest

from bench.core.errors import InputError
from bench.run.plan import plan_points
from tests.launching import ROOT, TOY

OWN = "+workload.implementations.own={_target_:own.double,_partial_:true}"


def test_a_breakpoint_stops_in_the_launcher_and_nothing_is_stored(desk):
    (desk.folder / "own.py").write_text(
        "def double(value, point):\n    breakpoint()\n    return 3 * value\n"
    )
    with subprocess.Popen(
        [sys.executable, ROOT / "launch.py", *TOY, OWN, "debug=true"],
        cwd=desk.folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        out, _ = launcher.communicate("p 'in', __import__('os').getpid()\n" + "c\n" * 9)
    assert f"('in', {launcher.pid})" in out
    assert (launcher.returncode, "plain: ok" in out, "Failed: own (wrong).\n" in out) == (1, 1, 1)
    assert not (desk.folder / "outputs").exists() and "Results:" not in out


def test_an_exception_shows_its_traceback(desk):
    (desk.folder / "own.py").write_text("def double(value, point): 1 / 0")
    with desk.start(OWN, "debug=true") as launcher:
        assert "line 1, in double" in launcher.communicate()[1]


@pytest.mark.parametrize(
    "overrides",
    ["hardware.devices=[0,1]", "hydra/launcher=slurm", "workload=tp_qknorm hardware=multi_cpu"],
)
def test_what_needs_other_processes_is_refused(overrides):
    with pytest.raises(InputError, match="debug=true: runs in this process"):
        plan_points(["debug=true", *overrides.split()], multirun=False)
