"""What `--help` and tab completion say of what is installed. The text is in conf/config.yaml."""

import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from bench.core.command import TEXT_WIDTH, command_line
from bench.core.errors import InputError
from bench.run.plan.compose import compose_config, group_options
from bench.sweep.file import named_sweeps

INDENT = 20


def register_help_resolvers() -> None:
    OmegaConf.register_new_resolver("command_line", command_line, replace=True)
    OmegaConf.register_new_resolver("workload_help", lambda: _table(_workloads()), replace=True)
    OmegaConf.register_new_resolver("option_help", lambda: "\n".join(_options()), replace=True)


def offer_sweeps() -> None:
    """Lets Hydra complete `sweep=` as if it were a group."""
    for name in named_sweeps():
        ConfigStore.instance().store(f"{name}.yaml", {}, group="sweep")
    if line := os.environ.get("COMP_LINE"):  # Hydra composes the finished words, and would fail.
        os.environ["COMP_LINE"] = re.sub(r"(?<= )sweep=\S* ", "", line)


def _workloads() -> Iterator[tuple[str, str]]:
    for name in group_options("workload"):
        description = ""
        with suppress(InputError):  # a broken workload says why when it is launched
            description = compose_config([f"workload={name}"]).workload.get("description", "")
        yield name, description


def _options() -> Iterator[str]:
    groups = {name: group_options(name) for name in ("hardware", "measure", "model", "workload")}
    for name, options in (groups | {"sweep": sorted(named_sweeps())}).items():
        yield textwrap.fill(f"{name}: {', '.join(options)}", TEXT_WIDTH, subsequent_indent="  ")


def _table(rows: Iterable[tuple[str, str]]) -> str:
    lines = (f"{name:{INDENT - 1}} {text}" for name, text in rows)
    return "\n".join(
        textwrap.fill(line, TEXT_WIDTH, subsequent_indent=" " * INDENT) for line in lines
    )
