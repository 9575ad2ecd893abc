"""Result files with chosen contents."""

import itertools

from bench.core.backend import Ceilings
from bench.core.result import Outcome, Result, Status
from bench.core.workload import Work
from bench.run.store import save_result

_serial = itertools.count()


def outcome(name, ms=None, status="ok", **fields):
    samples = [ms * (1 + step / 100) for step in range(-4, 5)] if ms else []
    fields = {"entry": {}, "code": "abc", "versions": {}, "samples_ms": samples} | fields
    return Outcome(name, status=Status(status), **fields)


def write_result(folder, *outcomes, device="H100", torch="2.13", shown=None, phases=None, **point):
    serial = next(_serial)
    usual = {"workload": "w", "model": "m", "hardware": "single_gpu", "seq_len": 8}
    about = {"kind": "gpu", "name": device, "memory_bytes": 1, "versions": {"torch": torch}}
    result = Result(
        id=str(serial),
        point=usual | {"batch_size": 1, "dtype": "bf16", "seed": 0} | point,
        config={"workload": {"baseline": "eager", **(shown or {})}, "measure": {"cold_l2": False}},
        provenance={"started": f"{serial:09}", "device": about, "overrides": []},
        work=Work(1, 1, 1, {"tokens": 4}, phases or {}),
        ceilings=Ceilings(1, 1, 1),
        floor_ms=2.0,
        implementations={found.name: found for found in outcomes},
    )
    place = folder / str(serial)
    place.mkdir(parents=True)
    save_result(place, result)
    return place / "result.json"
