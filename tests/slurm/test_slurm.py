import re
import signal

import psutil
import pytest

from tests.launching import FRAGILE, JOB_ENDS, is_gone, wait_until
from tests.planted_norms import faulty

pytestmark = pytest.mark.slurm
SLURM = "hydra/launcher=slurm"


def requests(slurm, result):
    text = slurm("scontrol", "show", "job", result["provenance"]["slurm_job"])
    fields = dict(re.findall(r"(\S+?)=(\S*)", text))
    return fields["CPUs/Task"], fields["MinMemoryNode"], fields.get("TresPerNode", "")[-5:]


def hung_processes(note):
    wait_until(note.read_text)
    return [psutil.Process(int(pid)) for pid in note.read_text().split()]


def test_the_real_workload_runs_in_a_job(desk):
    sweep = ["model=tiny", "hardware=cpu", "only=[eager,fused]", "measure.samples=2"]
    done = desk.run(SLURM, *sweep, usual=())
    assert (done.returncode, done.stderr) == (0, "")
    assert desk.ran() == [(0, "eager", "ok"), (0, "fused", "ok")]
    assert "speedup" in done.stdout


def test_the_hardware_group_sets_the_resources(desk, slurm):
    sweep = ["hardware=cpu,single_gpu", "hardware.slurm.cpus=3", "-m"]
    assert desk.run("hydra/launcher=submitit_slurm", *sweep).returncode == 0
    found = {result["point"]["hardware"]: requests(slurm, result) for result in desk.results()}
    assert found == {"cpu": ("3", "64G", ""), "single_gpu": ("3", "64G", "gpu:1")}


def test_the_launchers_own_settings_win_and_may_follow_the_point(desk, slurm):
    own = ["hydra.launcher.mem_per_cpu=2G", "hydra.launcher.timeout_min=${seed}"]
    assert desk.run(SLURM, "hardware=cpu", *own, "-m", "seed=7,9").returncode == 0
    for result in desk.results():
        job = slurm("scontrol", "show", "job", result["provenance"]["slurm_job"])
        assert f"TimeLimit=00:0{result['point']['seed']}:00" in job and "MinMemoryCPU=2G" in job


def test_a_crash_and_a_cancelled_job_cost_only_their_points(desk, slurm):
    crash, hang = desk.plant("segfaults-0"), desk.plant("hangs-1")
    (desk.folder / "own.py").write_text(JOB_ENDS)
    sweep = [FRAGILE, "only=fragile", "+hydra.callbacks.own._target_=own.Ends", "seed=range(3)"]
    with desk.start(SLURM, "-m", *sweep) as launcher:
        processes = hung_processes(hang)
        (job,) = re.findall(r"\d+_1\b", slurm("squeue", "--array", "--format=%i"))
        slurm("scancel", job)
        stopped = desk.finish(launcher)
    wait_until(lambda: all(map(is_gone, processes)))
    assert stopped.returncode == 1
    assert sorted(desk.ran()) == [(0, "fragile", "crashed"), (2, "fragile", "ok")]
    assert "Failed: fragile (crashed). Log: " in stopped.stdout
    log = re.search(r"Unfinished: toy tiny seed=1: its job is CANCELLED. Log: (.*)", stopped.stdout)
    assert "CANCELLED" in (desk.folder / log[1]).read_text()
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert sorted((desk.folder / "ends").read_text().splitlines()) == ["0 FAILED", "2 COMPLETED"]

    crash.unlink()
    hang.unlink()
    assert desk.resume(stopped).returncode == 0
    assert sorted(desk.ran()[2:]) == [(0, "fragile", "ok"), (1, "fragile", "ok")]


def test_ctrl_c_cancels_running_and_waiting_jobs(desk, slurm):
    notes = [desk.plant(f"hangs-{seed}") for seed in range(3)]
    with desk.start(SLURM, FRAGILE, "-m", "seed=range(3)") as launcher:
        processes = hung_processes(notes[0])
        launcher.send_signal(signal.SIGINT)
        stopped = desk.finish(launcher)
    assert (stopped.returncode, "To resume: " in stopped.stderr) == (130, True)
    wait_until(lambda: all(map(is_gone, processes)) and not slurm("squeue", "--noheader"))
    assert not notes[2].read_text()


def test_a_job_out_of_time_is_reported(desk, slurm):
    hang = desk.plant("hangs-0")
    own = ["hydra.launcher.timeout_min=10", "hydra.launcher.setup=['export OWN=kept']"]
    with desk.start(SLURM, FRAGILE, "hardware.slurm.cpus=3", *own) as launcher:
        processes = hung_processes(hang)
        step = processes[1].environ()
        assert (step["SRUN_CPUS_PER_TASK"], step["OWN"]) == ("3", "kept")
        slurm("scancel", "--signal=USR2", slurm("squeue", "--noheader", "--format=%i").strip())
        stopped = desk.finish(launcher)
    wait_until(lambda: all(map(is_gone, processes)))
    assert stopped.returncode == 1
    assert "Unfinished: toy tiny: it reached hydra.launcher.timeout_min" in stopped.stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.launcher.partition=nowhere", "invalid partition"),
        ("hardware.slurm.gpus=9", "node configuration is not available"),
        ("workload=tp_qknorm hardware=multi_gpu", "hardware.world_size: give one"),
        ("hardware.devices=[0]", "Slurm gives each job its GPU"),
    ],
)
def test_a_refusal_is_one_line(desk, override, message):
    done = desk.run(SLURM, *override.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True)


def test_ranks_span_the_nodes_of_a_job_and_survive_a_failure(desk, slurm):
    ranks = ["workload=tp_qknorm", "model=tiny", "hardware=multi_cpu", "hardware.nnodes=2"]
    chosen = [*faulty("segfaults"), "only=[three_step,segfaults]", "measure.samples=2"]
    done = desk.run(SLURM, *ranks, *chosen, usual=())
    assert (done.returncode, done.stderr) == (1, "")
    (result,) = desk.results()
    assert result["implementations"]["three_step"]["status"] == "ok"
    assert result["implementations"]["segfaults"]["reason"].startswith("rank 1: the worker was")
    assert [seat["node"] for seat in result["provenance"]["topology"]["ranks"]] == [0, 1]
    job = slurm("scontrol", "show", "job", result["provenance"]["slurm_job"])
    assert "NumNodes=2" in job and requests(slurm, result) == ("4", "16G", "")
    (invitation,) = desk.folder.rglob("*.invitation")
    assert invitation.stat().st_mode & 0o077 == 0
    wait_until(lambda: not slurm("squeue", "--noheader"))
