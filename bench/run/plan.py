"""Every point of a launch, validated before the first one runs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from bench.core.errors import InputError, first_line, require_choice
from bench.core.point import Point, as_typed, distinguishing_keys
from bench.run.compose import compose_config, composing, to_point
from bench.run.entries import Entry, select_entries

MAX_POINTS = 100_000
MAX_OVERRIDE_LENGTH = 100_000
MAX_NESTING = 20
_OWN_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")


@dataclass(frozen=True)
class Planned:
    point: Point
    entries: list[Entry]
    overrides: list[str]


def plan_points(overrides: Sequence[str], multirun: bool) -> list[Planned]:
    """In the order in which Hydra's sweeper will run them."""
    with composing():
        parsed = [_parse(text) for text in overrides]
        fixed = [str(found.input_line) for found in parsed if not found.is_sweep_override()]
        hydra = compose_config(fixed, with_hydra=True).hydra
        _require_basic_plugins(hydra)
        if multirun or hydra.mode == RunMode.MULTIRUN:
            params = hydra.sweeper.params or {}
            parsed = [_parse(f"{key!s}={value}") for key, value in params.items()] + parsed
        elif swept := [found.input_line for found in parsed if found.is_sweep_override()]:
            raise InputError(f"{swept[0]}: has several values; add -m to sweep, or list as [a,b]")
        _require_bounded(parsed)
        return [_plan_one(job) for job in BasicSweeper.split_arguments(parsed, None)[0]]


def label_points(points: Sequence[Point]) -> list[str]:
    """The workload and the model, then the keys that tell these points apart."""
    identities = [point.identity() for point in points]
    keys = distinguishing_keys(identities)
    return [
        " ".join(
            [identity["workload"], identity["model"]]
            + [f"{key}={as_typed(identity[key])}" for key in keys if key in identity]
        )
        for identity in identities
    ]


def _plan_one(overrides: list[str]) -> Planned:
    point = to_point(compose_config(overrides))
    workload = point.workload
    entries = select_entries(workload.implementations, point.only)
    if any(text.startswith("workload.baseline=") for text in overrides):
        names = {*workload.implementations, *(entry.name for entry in entries)}
        require_choice("workload.baseline", workload.baseline, names)
    return Planned(point, entries, overrides)


def _parse(text: str) -> Override:
    depths = itertools.accumulate((char in "[{(") - (char in ")}]") for char in text)
    if len(text) > MAX_OVERRIDE_LENGTH or max(depths, default=0) > MAX_NESTING:
        raise InputError(
            f"{text[:40]}...: is longer than {MAX_OVERRIDE_LENGTH} characters "
            f"or nested deeper than {MAX_NESTING}"
        )
    key, equals, value = text.partition("=")
    if not value.strip() and (equals or not key.startswith("~")):
        raise InputError(f"{text}: has no value; write KEY=VALUE with no spaces")
    try:
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        override = parser.parse_overrides([text])[0]
    except HydraException as error:
        raise InputError(f"{text}: cannot be parsed: {first_line(error)}") from None

    key = override.key_or_group
    if key in _OWN_FOLDERS:
        raise InputError(f"{key}: rlsweep names its own folders; use output_dir")
    if override.is_sweep_override():
        if key in ("output_dir", "dry_run") or override.is_hydra_override():
            raise InputError(f"{text}: {key} cannot be swept; give it one value")
        if not override.is_discrete_sweep():
            raise InputError(f"{text}: is not a finite set; use a list of values or range()")
    return override


def _require_bounded(overrides: Sequence[Override]) -> None:
    sizes = []
    for override in (found for found in overrides if found.is_sweep_override()):
        sizes.append(sum(1 for _ in itertools.islice(override.sweep_iterator(), MAX_POINTS + 1)))
        if not sizes[-1]:
            raise InputError(f"{override.input_line}: has no values")
        if math.prod(sizes) > MAX_POINTS:
            raise InputError(f"{override.input_line}: makes more than {MAX_POINTS} points")


def _require_basic_plugins(hydra: DictConfig) -> None:
    for plugin in ("launcher", "sweeper"):
        if not OmegaConf.select(hydra, f"{plugin}._target_", default="").startswith("hydra."):
            raise InputError(f"hydra/{plugin}: only hydra/{plugin}=basic is supported")
