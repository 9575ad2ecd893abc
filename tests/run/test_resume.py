from tests.launching import FRAGILE, doubling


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
