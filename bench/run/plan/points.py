"""Every point of a launch, validated before the first one runs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import attrgetter
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from bench.core.command import warn
from bench.core.errors import InputError, require_choice
from bench.core.point import Point, as_asked, as_typed, distinguishing_keys, override_key
from bench.run.entries import Entry, select_entries
from bench.run.plan.compose import compose_config, composing
from bench.run.plan.template import Templates, without_sizes
from bench.sweep.block import MAX_POINTS, Block, Column
from bench.sweep.file import find_sweep, read_sweep
from bench.sweep.overrides import parse_override
from bench.sweep.setting import Setting, error_at, is_for_hydra, locating

_OWN_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
_LAUNCH_KEYS = (
    "output_dir", "dry_run", "resume", "debug", "hardware.devices", "hardware.node_rank",
    "hardware.rdzv_endpoint",
)  # fmt: skip
_PLUGINS = ("launcher", "sweeper")


@dataclass(frozen=True, slots=True)
class Planned:
    point: Point
    entries: list[Entry]
    overrides: list[str]


def plan_points(
    overrides: Sequence[str], multirun: bool, config_dir: Path | None = None
) -> list[Planned]:
    """Returns each point once, in the order in which they will run."""
    with composing(config_dir):
        columns = [parse_override(text) for text in overrides]
        typed = _layered([column for column in columns if column[0].key != "sweep"])
        path = _sweep_file([column for column in columns if column[0].key == "sweep"])
        blocks = read_sweep(path) if path else [Block()]
        _require_bounded([block.overridden_by(typed) for block in blocks], path)
        for line in _idle_exclusions(blocks):
            warn(line)
        blocks = [_with_ready_slurm(block.overridden_by(typed)) for block in blocks]

        hydra = _hydra_config(blocks[0])
        if multirun or path or hydra.mode == RunMode.MULTIRUN:
            params = (hydra.sweeper.params or {}).items()
            below = _layered([parse_override(f"{key!s}={value}") for key, value in params])
            blocks = [below.overridden_by(block) for block in blocks]
            _require_bounded(blocks, path)
        elif swept := [t for t, column in zip(overrides, columns, strict=True) if column[1:]]:
            advice = "add -m to sweep, list as [a,b], or quote a text as \"key='a, b'\""
            raise InputError(f"{swept[0]}: has several values; {advice}")
        plan = list(_plan_blocks(blocks))
    if not plan:
        raise InputError(f"{path}: exclude leaves no point to run")
    _require_one_launch(plan, path)
    if plan[0].point.debug and not hydra.launcher._target_.endswith(".BasicLauncher"):
        raise InputError("debug=true: runs in this process, so it cannot use hydra/launcher=slurm")
    return plan


def label_points(points: Sequence[Point]) -> list[str]:
    """Names each point by its workload, its model, and the keys that tell it from the others."""
    keys = {
        name: distinguishing_keys(as_asked(p.identity()) for p in points if p.workload.name == name)
        for name in {point.workload.name for point in points}
    }
    return [
        " ".join(
            [name for name in (identity["workload"], identity["model"]) if name]
            + [f"{k}={as_typed(identity[k])}" for k in keys[identity["workload"]] if k in identity]
        )
        for identity in (as_asked(point.identity()) for point in points)
    ]


def _layered(columns: Sequence[Column]) -> Block:
    return reduce(Block.overridden_by, (Block([[column]]) for column in columns), Block())


def _sweep_file(columns: Sequence[Column]) -> Path | None:
    if not columns:
        return None
    if columns[1:] or columns[0][1:] or isinstance(columns[0][0].value, list):
        raise InputError("sweep: give one file; a file can hold several blocks under parts")
    return None if columns[0][0].value is None else find_sweep(columns[0][0].value_as_text)


def _idle_exclusions(blocks: Sequence[Block]) -> list[str]:
    """An exclusion that the parts share need apply to only one of them."""
    axes = [axis for block in blocks for axis in block.axes]
    exclusions = {id(found): found for block in blocks for found in block.exclusions}
    return list(Block(axes, list(exclusions.values())).idle_exclusions())


def _require_bounded(blocks: Sequence[Block], path: Path | None) -> None:
    for column in (column for block in blocks for axis in block.axes for column in axis):
        key, origin = column[0].key, column[0].origin
        if key in _OWN_FOLDERS:
            raise error_at(origin, f"{key}: rlsweep names its own folders; use output_dir")
        if len(column) > 1 and (key in _LAUNCH_KEYS or is_for_hydra(key)):
            raise error_at(origin, f"{key}: cannot be swept; give it one value")
    if sum(block.size for block in blocks) > MAX_POINTS:
        swept = [axis[0][0].key for block in blocks for axis in block.axes if len(axis[0]) > 1]
        raise error_at(
            str(path or ""), f"{' x '.join(dict.fromkeys(swept))}: more than {MAX_POINTS} points"
        )


def _with_ready_slurm(block: Block) -> Block:
    """The plugin's own config would ask for no GPU, whatever the hardware."""
    for setting in (column[0] for axis in block.axes for column in axis):
        if setting.text == "hydra/launcher=submitit_slurm":
            return block.overridden_by(Block([[[replace(setting, value="slurm")]]]))
    return block


def _hydra_config(block: Block) -> DictConfig:
    settings = [column[0] for axis in block.axes for column in axis]
    with locating(settings):
        config = compose_config(without_sizes(settings), with_hydra=True)
        HydraConfig.instance().set_config(config)  # for `${hydra:...}`
        hydra: DictConfig = config.hydra
        launcher, sweeper = (OmegaConf.select(hydra, f"{p}._target_") or "" for p in _PLUGINS)
        if not launcher.endswith((".BasicLauncher", ".SlurmLauncher")):
            raise InputError(
                "hydra/launcher: only basic and slurm time one point at a time on a device; "
                "for several GPUs of this machine, use hardware.devices"
            )
        if not sweeper.endswith(".BasicSweeper"):
            raise InputError("hydra/sweeper: only hydra/sweeper=basic is supported")
    return hydra


def _plan_blocks(blocks: Sequence[Block]) -> Iterator[Planned]:
    templates, seen = Templates(), set()
    last: Planned | None = None
    for settings in (settings for block in blocks for settings in block.points()):
        with locating(settings):
            point, overrides = templates.point(settings)
            last = Planned(point, _entries(point, last), overrides)
            _require_baseline(last, settings)
        if (fingerprint := _fingerprint(last)) not in seen:
            seen.add(fingerprint)
            yield last


def _entries(point: Point, last: Planned | None) -> list[Entry]:
    implementations = point.workload.implementations
    shared = last is not None and last.point.workload.implementations is implementations
    if last and shared and last.point.only == point.only:
        return last.entries
    return select_entries(implementations, point.only)


def _require_baseline(planned: Planned, settings: Sequence[Setting]) -> None:
    if any(setting.key == "workload.baseline" for setting in settings):
        workload = planned.point.workload
        names = {*workload.implementations, *(entry.name for entry in planned.entries)}
        require_choice("workload.baseline", workload.baseline, names)


def _fingerprint(planned: Planned) -> bytes:
    point = planned.point
    how = (point.measure, point.hardware, point.timeout_s, point.profile, planned.entries)
    return hashlib.sha256(repr((as_asked(point.identity()), how)).encode()).digest()


def _require_one_launch(plan: Sequence[Planned], path: Path | None) -> None:
    def launch_wide(planned: Planned) -> dict[str, object]:
        values = attrgetter(*_LAUNCH_KEYS)(planned.point)
        for_hydra = {override_key(text): text for text in planned.overrides if is_for_hydra(text)}
        return {**dict(zip(_LAUNCH_KEYS, values, strict=True)), **for_hydra}

    nnodes = max(planned.point.hardware.nnodes for planned in plan)
    if (node := plan[0].point.hardware.node_rank) >= nnodes:
        raise InputError(f"hardware.node_rank={node}: must be below hardware.nnodes={nnodes}")
    first = launch_wide(plan[0])
    for other in map(launch_wide, plan):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise error_at(str(path or ""), f"{key}: must be the same for all points")
