"""Where a worker begins: it opens the device, and runs its stage of a point."""

import traceback

from bench.core.backend import Backend, load_backend
from bench.run.messages import Finished, Job, Leaving, Send, Stage, Step
from bench.run.worker.group import ALONE, RankGroup
from bench.run.worker.implementation import (
    Implementation,
    classify,
    import_target,
    limiting_memory,
    require_within_limit,
)
from bench.run.worker.imports import imported_files, noting_imports
from bench.run.worker.trial import Trial


def run_job(send: Send, job: Job, group: RankGroup = ALONE) -> None:
    package = load_backend(job.point.workload.backend)
    if job.point.workload.distributed:
        package.join_ranks(job.point.hardware)  # On one device, this makes a group of one rank.
    if job.scratch:
        package.share_compilations(job.scratch)
    backend = package.open_backend(job.point.hardware)
    if job.stage == Stage.FIT:
        with noting_imports():
            _try_size(send, job, group, backend)
        send(Leaving(is_sound=not group.is_dissolved))
    else:
        send(Leaving(is_sound=Trial(send, job, group, backend).run()))


def _try_size(send: Send, job: Job, group: RankGroup, backend: Backend) -> None:
    """Finds whether one call of one implementation runs, and does not check it."""
    point, (entry,) = job.point, job.entries
    outcome = job.outcomes[entry.name]
    try:
        send(Step("importing", entry.name))
        import_target(entry)
        send(Step("making the inputs"))
        inputs = point.workload.build_inputs(point, backend.device)
        with backend.meter_memory() as meter, limiting_memory(backend, point.hardware):
            send(Step("setting up", entry.name, limited=True))
            implementation = Implementation(entry)
            implementation.step("setup", *inputs.setup_arguments())
            send(Step("trying its size", entry.name, limited=True))
            implementation.step("reset")
            backend.time(inputs.prepare(implementation.function))
        implementation.add_process_memory(meter)
        outcome.peak_memory_bytes = inputs.input_bytes + meter.peak_bytes
        require_within_limit(outcome.peak_memory_bytes, point.hardware)
        implementation.step("close")
    except Exception as error:
        traceback.print_exc()
        outcome.fail(*group.report(*classify(error, entry, backend)))
    outcome.sources = imported_files([*entry.targets, point.workload._target_])
    send(Finished(outcome))
