"""Gives planned points what Hydra gives its jobs: callbacks, `job.env_set` and launcher plugins.

Hydra's own sweeper is not used. It knows no zip or exclusion, composes every point before the
first runs, and keeps every job's config to the end. Everything here needs `composing()`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, suppress
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from bench.run.plan.compose import CONFIG_NAME, compose_config
from bench.run.plan.private import Callbacks
from bench.run.plan.tasks import Task
from bench.sweep.setting import is_for_hydra

EndJob = Callable[[BaseException | None], None]  # takes what made the job fail


def uses_slurm(config: DictConfig) -> bool:
    target: str = config.hydra.launcher._target_
    return target.endswith(".SlurmLauncher")


def master_config(overrides: Sequence[str], folder: Path, multirun: bool = True) -> DictConfig:
    """Returns a point's config, whose `hydra` node stands for the whole launch."""
    name_launch_folder(folder)
    config = compose_config(overrides, with_hydra=True)
    config.hydra.mode = RunMode.MULTIRUN if multirun else RunMode.RUN
    config.hydra.overrides.hydra.append(f"hydra.mode={config.hydra.mode.name}")
    return config


def job_environment(config: DictConfig) -> AbstractContextManager[None]:
    """Applies `job.env_set` before the first job, because frameworks read it as they load."""
    settings = config.hydra.job.env_set
    known = {}
    for name in settings:
        with suppress(InterpolationResolutionError):  # such as the job's number
            known[name] = settings[name]
    setting: AbstractContextManager[None] = env_override(known)
    return setting


def name_launch_folder(folder: Path) -> None:
    OmegaConf.register_new_resolver("launch_dir", lambda: str(folder), replace=True)


def make_launcher(config: DictConfig, job: Callable[[DictConfig], None]) -> Launcher:
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    return Plugins.instance().instantiate_launcher(context, job, config)


def job_overrides(overrides: Sequence[str]) -> list[str]:
    """Leaves out Hydra's own overrides, which come from the master config."""
    return [text for text in overrides if not is_for_hydra(text)]


@contextmanager
def calling_back(config: DictConfig) -> Iterator[Callbacks]:
    callbacks = Callbacks(config)
    if config.hydra.mode == RunMode.MULTIRUN:
        callbacks.on_multirun_start(config=config, config_name=CONFIG_NAME)
        yield callbacks
        callbacks.on_multirun_end(config=config, config_name=CONFIG_NAME)
    else:
        callbacks.on_run_start(config=config, config_name=CONFIG_NAME)
        yield callbacks
        callbacks.on_run_end(config=config, config_name=CONFIG_NAME)


@contextmanager
def hydra_job(
    master: DictConfig, callbacks: Callbacks, task: Task, function: Callable[..., object]
) -> Iterator[EndJob]:
    """Starts a local point's job under its settings. On several GPUs, the job ends later."""
    if not (callbacks.callbacks or master.hydra.job.env_set or master.hydra.job.chdir):
        yield lambda error: None  # Composing a config that nobody reads would slow every point.
        return
    overrides, folder = job_overrides(task.planned.overrides), master.hydra.sweep.dir
    config = GlobalHydra.instance().config_loader().load_sweep_config(master, overrides)
    config.hydra.job.id = config.hydra.job.num = task.number
    config.hydra.runtime.output_dir = folder
    HydraConfig.instance().set_config(config)
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    working_dir = folder if config.hydra.job.chdir else str(Path.cwd())
    ended = JobReturn(overrides, own, HydraConfig.instance().cfg, working_dir)  # type: ignore[arg-type]

    def end(error: BaseException | None) -> None:
        ended.status = JobStatus.FAILED if error else JobStatus.COMPLETED
        ended.return_value = error
        callbacks.on_job_end(config=config, job_return=ended)

    Path(folder).mkdir(exist_ok=True)
    with chdir(working_dir), env_override(config.hydra.job.env_set):
        callbacks.on_job_start(config=config, task_function=function)
        yield end
