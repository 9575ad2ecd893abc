"""The entries of `workload.implementations`: which are chosen, and what keeps one from running."""

import itertools
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from bench.core.backend import Device
from bench.core.errors import InputError, require_choice, suggest
from bench.core.hardware import HARDWARE_OF_DEVICE
from bench.core.point import as_typed

MAX_VARIANTS = 1000
# Keys that are the harness's, with their types; all others are passed to `_target_`.
RESERVED = {
    "requires": (list, "a list such as [trl>=1.20]"),
    "install": (str, "a command"),
    "device": (str, "cpu, gpu or tpu"),
    "enabled": (bool, "true or false"),
    "known_issue": (str, "a text"),
    "cpu_caveat": (str, "a text"),
    "variants": (dict, "a mapping such as {chunk:[1024,4096]}"),
}


@dataclass(frozen=True)
class Entry:
    """One row's implementation."""

    name: str
    config: dict[str, Any]  # for Hydra's `instantiate`
    requires: tuple[str, ...] = ()
    device: str | None = None
    known_issue: str | None = None
    install: str | None = None

    @property
    def top_module(self) -> str:
        return str(self.config["_target_"]).partition(".")[0]

    @property
    def targets(self) -> list[str]:
        """Its own `_target_`, and those of its arguments."""
        return list(_targets_in(self.config))

    def versions(self) -> dict[str, str]:
        """Returns the versions of the required libraries that are installed."""
        names = (_parsed(text).name for text in self.requires)
        return {name: version for name in names if (version := _installed_version(name))}

    def install_line(self) -> str:
        return self.install or shlex.join(["pip", "install", *self.requires])

    def obstacle(self, device: Device, as_ranks: bool = False) -> str | None:
        """Returns what keeps this from running, as far as is known without importing it."""
        obstacles = []
        if self.device not in (None, device.kind):
            hardware = f"multi_{self.device}" if as_ranks else HARDWARE_OF_DEVICE[str(self.device)]
            obstacles.append(f"needs a {str(self.device).upper()} (hardware={hardware})")
        installed = self.versions()
        for requirement in map(_parsed, self.requires):
            version = installed.get(requirement.name)
            if version is None or not requirement.specifier.contains(version, prereleases=True):
                needed = requirement.specifier
                found = f"{version} is installed, not {needed}" if version else "is not installed"
                obstacles.append(f"{requirement.name} {found}: {self.install_line()}")
                break
        return "; ".join(obstacles) or None


def select_entries(implementations: Mapping[str, Any], only: object) -> list[Entry]:
    """Returns the entries or variants that `only` names, in the configuration's order."""
    families = {str(name): _expand(str(name), config) for name, config in implementations.items()}
    if only is None:
        wanted = [str(name) for name, c in implementations.items() if c.get("enabled") is not False]
    else:
        wanted = [str(name) for name in (only if isinstance(only, list) else [only])]
    choices = {*families, *(entry.name for family in families.values() for entry in family)}
    for name in wanted:
        if name not in choices:
            raise InputError(f"only: no implementation is named {name}; {suggest(name, choices)}")
    if not wanted:
        raise InputError(f"only: no implementation is chosen; {suggest('', choices)}")

    chosen = []
    for name, family in families.items():
        for entry in family:
            if name in wanted or entry.name in wanted:
                _require_module(f"workload.implementations.{name}", entry)
                chosen.append(entry)
    return chosen


def _expand(name: str, config: object) -> list[Entry]:
    key = f"workload.implementations.{name}"
    if not isinstance(config, dict) or not isinstance(config.get("_target_"), str):
        raise InputError(f"{key}: needs a _target_, as in {{_target_:my_loss.loss,_partial_:true}}")
    for field, (kind, example) in RESERVED.items():
        if config.get(field) is not None and not isinstance(config[field], kind):
            raise InputError(f"{key}.{field}={config[field]}: must be {example}")
    if config.get("device") is not None:
        require_choice(f"{key}.device", config["device"], HARDWARE_OF_DEVICE)
    try:
        requires = tuple(str(Requirement(str(text))) for text in config.get("requires") or ())
    except InvalidRequirement:
        raise InputError(f"{key}.requires: must be {RESERVED['requires'][1]}") from None

    variants = config.get("variants") or {}
    for parameter, values in variants.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{key}.variants.{parameter}: must be a list of values")
    if math.prod(map(len, variants.values())) > MAX_VARIANTS:
        raise InputError(f"{key}.variants: makes more than {MAX_VARIANTS} rows")

    arguments = {field: value for field, value in config.items() if field not in RESERVED}
    texts = {field: config.get(field) for field in ("device", "known_issue", "install")}
    entries = {}
    for values in itertools.product(*variants.values()):
        chosen = dict(zip(variants, values, strict=True))
        label = ",".join(f"{parameter}={as_typed(value)}" for parameter, value in chosen.items())
        row = f"{name}[{label}]" if label else name
        entries[row] = Entry(row, arguments | chosen, requires, **texts)
    return list(entries.values())


def _targets_in(value: object) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value["_target_"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets_in(item)


def _require_module(key: str, entry: Entry) -> None:
    """With `requires`, a missing module is a library to install; without, it is a slip."""
    target = entry.config["_target_"]
    if not all(part.isidentifier() for part in target.split(".")) or "." not in target:
        raise InputError(f"{key}._target_={target}: must be a dotted name such as my_loss.loss")
    if not entry.requires and find_spec(entry.top_module) is None:
        raise InputError(
            f"{key}._target_={target}: no module {entry.top_module} is installed "
            "or in the current folder"
        )


_parsed = cache(Requirement)


@cache  # each look-up scans the path, and every point asks
def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
