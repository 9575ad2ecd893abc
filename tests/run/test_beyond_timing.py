"""Energy, top kernels and a cold cache, on a backend that notes what it is asked to do."""

import itertools

import pytest

REPLAYED = "workload._target_=toy_workload.ReplayedToy"
ENTRIES = [
    "+workload.implementations.warm={_target_:toy_kernels.warm,_partial_:true,joules:6}",
    "+workload.implementations.resetting={_target_:toy_kernels.Resetting}",
]


def run(desk, *arguments):
    """The rows, and the events without their repetitions."""
    notes = desk.plant("events")
    done = desk.run(*ENTRIES, "measure.energy_s=0.05", *arguments, TOY_EVENTS=str(notes))
    assert done.returncode == 0
    events = [event for event, _ in itertools.groupby(notes.read_text().split())]
    return {row["implementation"]: row for row in desk.rows()}, events, done.stdout


def test_energy_is_of_one_call_and_no_part_of_the_samples(desk):
    rows, _, out = run(desk, "only=[warm,resetting]")
    assert [rows[name]["energy_j"] for name in ("warm", "resetting")] == [6, 1]
    assert (rows["warm"]["samples"], "energy" in out) == (2, True)


def test_the_memory_of_an_engines_own_processes_counts(desk):
    engine = "+workload.implementations.engine={_target_:toy_kernels.WithProcesses}"
    rows, *_ = run(desk, engine, "only=[engine,resetting]")
    assert [rows[name]["extra_memory_gib"] for name in ("engine", "resetting")] == [1, 0]


def test_replays_run_in_bursts_and_count_for_their_repeats(desk):
    rows, events, _ = run(desk, REPLAYED, "only=[warm,resetting]", "profile=true")
    assert (rows["warm"]["energy_j"], rows["resetting"]["energy_j"]) == (1.5, None)
    assert events == ["replay", "burst"] + ["replay", "trace", "burst"] * 2
    assert rows["warm"]["kernel_ms"] == 2
    top = desk.results()[0]["implementations"]["warm"]["top_kernels"]
    assert top[0] == {"name": "long", "calls": 2, "ms": 1.5}


def test_each_timed_replay_follows_a_flush_that_costs_no_memory(desk):
    rows, events, _ = run(desk, REPLAYED, "only=warm", "measure.cold_l2=true")
    assert events == ["replay", "flush", "replay", "flush", "replay"]
    assert (rows["warm"]["peak_memory_gib"], "energy_j" in rows["warm"]) == (0, False)


@pytest.mark.gpu
def test_a_gpus_energy_is_a_plausible_power(launch):
    run = launch("workload=calibration", "only=chain", "seq_len=75000", hardware="single_gpu")
    assert 10 < run["chain"]["energy_j"] / (run["chain"]["median_ms"] / 1e3) < 2000


@pytest.mark.gpu
def test_a_real_graph_is_timed_cold_in_the_same_memory(launch):
    point = ["workload=tp_qknorm", "model=minimax_m2", "batch_size=1024", "workload.layers=1"]
    run = launch(*point, "only=fused", "-m", "measure.cold_l2=false,true", hardware="single_gpu")
    assert {row["measure.cold_l2"]: row["status"] for row in run.rows} == {False: "ok", True: "ok"}
    assert len({row["peak_memory_gib"] for row in run.rows}) == 1
