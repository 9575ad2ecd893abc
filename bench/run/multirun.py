"""Hands planned points to Hydra's launcher plugin, in place of its sweeper.

The stock sweeper knows no zip or exclusion, composes every point before the first runs, and keeps
every job's config to the end. Everything here needs `composing()`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from bench.run.compose import CONFIG_NAME, compose_config
from bench.sweep.setting import is_for_hydra

JobFunction = Callable[[DictConfig], None]


def uses_slurm(config: DictConfig) -> bool:
    target: str = config.hydra.launcher._target_
    return target.endswith(".SlurmLauncher")


def master_config(overrides: Sequence[str], folder: Path, multirun: bool = True) -> DictConfig:
    """A point's config, whose `hydra` node stands for the whole launch."""
    name_launch_folder(folder)
    config = compose_config(overrides, with_hydra=True)
    config.hydra.mode = RunMode.MULTIRUN if multirun else RunMode.RUN
    config.hydra.overrides.hydra.append(f"hydra.mode={config.hydra.mode.name}")
    return config


def job_environment(config: DictConfig) -> AbstractContextManager[None]:
    """Hydra's `job.env_set`, for what starts before the first job: imports read it too."""
    settings = config.hydra.job.env_set
    known = {}
    for name in settings:
        with suppress(InterpolationResolutionError):  # such as the job's number
            known[name] = settings[name]
    setting: AbstractContextManager[None] = env_override(known)
    return setting


def name_launch_folder(folder: Path) -> None:
    OmegaConf.register_new_resolver("launch_dir", lambda: str(folder), replace=True)


def make_launcher(config: DictConfig, callbacks: Callbacks, job: JobFunction) -> Launcher:
    context = HydraContext(GlobalHydra.instance().config_loader(), callbacks)
    return Plugins.instance().instantiate_launcher(context, job, config)


def job_overrides(overrides: Sequence[str]) -> list[str]:
    """The launcher adds Hydra's own, from the master config."""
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


class LocalJobs:
    """Runs functions as Hydra jobs, under its callbacks and `job.env_set`."""

    def __init__(self, config: DictConfig, callbacks: Callbacks) -> None:
        self._launcher = make_launcher(config, callbacks, self._job)

    def run(self, number: int, overrides: Sequence[str], work: Callable[[], None]) -> None:
        self._work, self._errors = work, list[Exception]()
        self._launcher.launch([job_overrides(overrides)], number)
        if self._errors:  # Hydra has swallowed it
            raise self._errors[0]

    def _job(self, config: DictConfig) -> None:
        try:
            self._work()
        except Exception as error:
            self._errors.append(error)
            raise
