"""Result files with chosen contents."""

import itertools

from bench.core.backend import Ceilings
from bench.core.result import Outcome, Result, Status
from bench.core.workload import Work
from bench.run.output.store import save_result

_serial = itertools.count()


def outcome(name, ms=None, status="ok", **fields):
    samples = [ms * (1 + step / 100) for step in range(-4, 5)] if ms else []
    fields = {"entry": {}, "code": "abc", "versions": {}, "samples_ms": samples} | fields
    return Outcome(name, status=Status(status), **fields)


def measured(name, ms, gib, **fields):
    return outcome(name, ms, peak_memory_bytes=int(gib * 2**30), extra_memory_bytes=0, **fields)


def write_sweep(folder):
    """`fast` overtakes `eager` after the first size, and `eager` then runs out of memory."""
    for seq_len, eager_ms in ((1024, 4), (2048, 20), (4096, 60), (8192, None)):
        scale = seq_len / 1024
        eager = measured("eager", eager_ms, 4 * scale)
        write_result(
            folder,
            eager if eager_ms else outcome("eager", status="oom", reason="needs 32 GiB"),
            measured("fast", 5 * scale, 2 * scale),
            measured("lean", 25 * scale, scale),
            outcome("bad", status="wrong", reason="loss errs by 0.4"),
            seq_len=seq_len,
        )


def write_result(
    folder, *outcomes, device="H100", kind="gpu", torch="2.13", shown=None, phases=None,
    launched=None, **point,
):  # fmt: skip
    serial = next(_serial)
    usual = {"workload": "w", "model": "m", "hardware": "single_gpu", "seq_len": 8}
    about = {"kind": kind, "name": device, "memory_bytes": 1, "versions": {"torch": torch}}
    result = Result(
        id=str(serial),
        point=usual | {"batch_size": 1, "dtype": "bf16", "seed": 0} | point,
        config={"workload": {"baseline": "eager", **(shown or {})}, "measure": {"cold_l2": False}},
        provenance={"started": f"{serial:09}", "device": about, "overrides": []} | (launched or {}),
        work=Work(1, 1, 1, {"tokens": 4}, phases or {}),
        ceilings=Ceilings(1, 1, 1),
        floor_ms=2.0,
        implementations={found.name: found for found in outcomes},
    )
    place = folder / str(serial)
    place.mkdir(parents=True)
    save_result(place, result)
    return place / "result.json"
