"""A worker's job in `find_max`: whether one call of one implementation runs, with no check."""

import traceback

from bench.run.contender import (
    Contender,
    classify,
    import_target,
    limiting_memory,
    require_within_limit,
)
from bench.run.messages import Finished, Job, Leaving, Step
from bench.run.survey import open_backend_for
from bench.run.team import ALONE, Team
from bench.run.workers import Send


def run_fit(send: Send, job: Job, team: Team = ALONE) -> None:
    point, (entry,) = job.point, job.entries
    backend = open_backend_for(point)
    outcome = job.outcomes[entry.name]
    try:
        send(Step("importing", entry.name))
        import_target(entry)
        send(Step("making the inputs"))
        inputs = point.workload.build_inputs(point, backend.device)
        with backend.meter_memory() as meter, limiting_memory(backend, point.hardware):
            send(Step("setting up", entry.name, limited=True))
            contender = Contender(entry)
            contender.step("setup", *inputs.setup_arguments())
            send(Step("trying its size", entry.name, limited=True))
            contender.step("reset")
            backend.time(inputs.prepare(contender.function))
        outcome.peak_memory_bytes = inputs.input_bytes + meter.peak_bytes
        require_within_limit(outcome.peak_memory_bytes, point.hardware)
        contender.step("close")
    except Exception as error:
        traceback.print_exc()
        outcome.fail(*team.report(*classify(error, entry, backend)))
    send(Finished(outcome))
    send(Leaving(is_sound=not team.is_dissolved))
