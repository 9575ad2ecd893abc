"""One launch: what is left to do, running it here or through Slurm, and how it ends."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from bench.core.command import EXIT_FAILED, exit_code_of
from bench.core.errors import InputError
from bench.core.hardware import HardwareConfig
from bench.core.point import override_key
from bench.run import store
from bench.run.agenda import Agenda, make_agenda, whole_agenda
from bench.run.lanes import open_lanes, select_gpus
from bench.run.multirun import LocalJobs, calling_back, job_environment, master_config, uses_slurm
from bench.run.plan import Planned
from bench.run.processes import start_shared_server
from bench.run.progress import Progress, say
from bench.run.provenance import launch_provenance, program_words
from bench.run.ranks.nodes import Nodes, follow, gather_nodes, shared_secret
from bench.run.ranks.wire import Address
from bench.run.resume import History
from bench.run.runner import Runner
from bench.run.summary import summarise
from bench.run.survey import Question, Survey, survey
from bench.run.task import require_gpus


class Launch:
    def __init__(
        self, plan: Sequence[Planned], argv: Sequence[str], multirun: bool, config_dir: Path | None
    ) -> None:
        """Raises InputError if the output folder cannot be used. Needs `composing()`."""
        self._plan, self._argv, self._config_dir = plan, argv, config_dir
        self._output_dir = store.require_writable(plan[0].point.output_dir)
        self._folder = store.name_launch_folder(self._output_dir)
        self._config = master_config(plan[0].overrides, self._folder, multirun or len(plan) > 1)
        self._provenance = launch_provenance(argv)
        self._agenda = Agenda()
        self._unfinished: list[str] = []  # of Slurm's jobs

    def run(self) -> int:
        """Returns the exit code. Raises InputError if the hardware cannot be used."""
        try:
            if uses_slurm(self._config):
                self._run_on_slurm()
            else:
                with job_environment(self._config):
                    self._run_here()
        except KeyboardInterrupt as stop:
            return self._stop("Interrupted; the finished rows are saved.", exit_code_of(stop))
        except BrokenPipeError:
            raise
        except OSError as error:
            cause = f"unable to write in {store.short_path(self._folder)}: {error}"
            return self._stop(f"error: stopped, {cause}.", EXIT_FAILED)
        if self._unfinished:
            return self._stop("Some points did not finish.", EXIT_FAILED)
        return summarise(self._folder, self._agenda.earlier, say)

    def _run_here(self) -> None:
        start_shared_server({planned.point.workload.backend for planned in self._plan})
        gpus = select_gpus(self._plan[0].point.hardware.devices)
        gathering = _gathering([planned.point.hardware for planned in self._plan])
        agenda = self._agenda = make_agenda(self._plan, partial(_survey_all, gpus), self._history())
        for point in (assignment.planned.point for assignment in agenda.assignments):
            require_gpus(point, survey(Question.of(point), gpus[0]))
        self._announce(f"{len(gpus)} x " * (len(gpus) > 1) + ", ".join(agenda.devices), len(gpus))
        with gathering as nodes:
            if agenda.assignments:
                self._run_agenda(gpus, nodes)

    def _run_agenda(self, gpus: Sequence[str | None], nodes: Nodes) -> None:
        agenda = self._agenda
        self._folder.mkdir()
        progress = Progress(agenda.estimate_s, agenda.runs, len(gpus))
        runner = Runner(self._folder, self._provenance, progress)
        with (
            calling_back(self._config) as callbacks,
            progress.showing(),
            open_lanes(gpus, nodes) as lanes,
        ):
            jobs = LocalJobs(self._config, callbacks)
            for assignment in agenda.assignments:
                work = partial(lanes.run, partial(runner.run, assignment))
                jobs.run(assignment.number, assignment.planned.overrides, work)

    def _run_on_slurm(self) -> None:
        from bench.run.slurm import Cluster  # submitit is an extra

        cluster = Cluster(self._plan, self._folder, self._provenance, self._config_dir)
        self._folder.mkdir()
        history = self._history()
        if history:
            self._agenda = make_agenda(self._plan, cluster.survey, history)
            self._agenda.estimate_s = None  # the queue decides
        else:
            self._agenda = whole_agenda(self._plan)
        self._announce("Slurm", 1)
        with calling_back(master_config(self._plan[0].overrides, self._folder)):
            cluster.run(self._agenda.assignments, self._unfinished)

    def _history(self) -> History:
        return History([self._output_dir] if self._plan[0].point.resume else [])

    def _announce(self, where: str, lanes: int) -> None:
        for line in self._agenda.announcement(where, lanes, shlex.join(program_words(self._argv))):
            say(line)

    def _stop(self, cause: str, code: int) -> int:
        with suppress(OSError):  # stdout may be a file on the disk that is full
            if self._folder.exists():
                summarise(self._folder, self._agenda.earlier, say)
            for line in self._unfinished:
                say(line)
        words = [word for word in self._argv[1:] if override_key(word) != "resume"]
        command = shlex.join([*program_words(self._argv), *words, "resume=true"])
        with suppress(OSError):
            print(f"{cause} To resume: {command}", file=sys.stderr)
        return code


def follow_node_0(hardware: HardwareConfig) -> int:
    """The whole launch of any other node. Returns the exit code."""
    address, secret = hardware.endpoint, shared_secret()
    say(f"Following node 0 at {hardware.rdzv_endpoint}, which shows and saves the results.")
    if follow(hardware.node_rank, address, secret):
        return 0
    print("error: node 0 stopped before the end of the launch", file=sys.stderr)
    return EXIT_FAILED


def _gathering(hardware: Sequence[HardwareConfig]) -> AbstractContextManager[Nodes]:
    """Of as many nodes as any point needs."""

    def announce(address: Address) -> None:
        say(f"Waiting for the other nodes at {address[0]}:{address[1]}.")

    count = max(found.nnodes for found in hardware)
    if count == 1:
        return nullcontext(Nodes())
    return gather_nodes(count, hardware[0].endpoint, shared_secret(), announce)


def _survey_all(gpus: Sequence[str | None], question: Question) -> Survey:
    first, *others = (survey(question, gpu) for gpu in gpus)
    for gpu, other in zip(gpus[1:], others, strict=True):
        if other.device.name != first.device.name:
            raise InputError(
                f"hardware.devices: GPU {gpus[0]} is {first.device.name} and GPU {gpu} is "
                f"{other.device.name}; their points could not be compared, so launch on each kind"
            )
    return first
