"""Sweep files: where they are found, and what `set`, `grid`, `zip` and `exclude` mean."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.core.errors import InputError, suggest
from bench.core.files import shipped_folder
from bench.sweep.block import MAX_POINTS, Axis, Block, Column, Exclusion, require_axes
from bench.sweep.document import Node, read_document
from bench.sweep.overrides import parse_override
from bench.sweep.setting import Setting, error_at

SUFFIXES = (".yaml", ".yml")
SECTIONS = ("description", "set", "grid", "zip", "exclude")
MAX_PARTS = 5000
MAX_KEYS = 100  # of one section
_KEY = re.compile(r"(\+{0,2}|~)([\w$][\w$./@-]*)", re.ASCII)
_GROUPED_DIGITS = re.compile(r"\d{1,3}(,\d{3})*,0\d\d(,\d{3})*")


def named_sweeps() -> dict[str, Path]:
    """The current folder's hide the shipped ones."""
    folders = (shipped_folder("sweeps"), Path("sweeps"))
    files = (path for folder in folders for path in sorted(folder.glob("*"), reverse=True))
    return {path.stem: path for path in files if path.suffix.lower() in SUFFIXES}


def find_sweep(name: str) -> Path:
    path, known = Path(name), named_sweeps()
    if name in known:
        return known[name]
    try:
        path = path.expanduser()
        if "/" in name or path.exists():
            return path
    except (OSError, RuntimeError) as error:
        raise InputError(f"sweep={name}: {error.args[-1]}") from None
    if path.suffix in SUFFIXES and path.stem in known:
        return known[path.stem]
    raise InputError(f"sweep={name}: no such sweep or file; {suggest(path.stem, known)}")


def read_sweep(path: Path) -> list[Block]:
    """What stands beside `parts` holds for all of them."""
    root = read_document(path)
    sections = _sections(root, (*SECTIONS, "parts"))
    parts = sections.pop("parts", None)
    if parts and not (isinstance(parts.content, list) and parts.content):
        raise error_at(parts.origin, "parts: must be a list of blocks, each begun with '- '")
    if parts and len(parts.content) > MAX_PARTS:
        raise error_at(parts.origin, f"parts: has more than {MAX_PARTS} blocks")
    reader = _BlockReader(path)
    shared, shared_axes = reader.read(sections)
    blocks = []
    for part in [_sections(node, SECTIONS) for node in parts.content] if parts else [{}]:
        own, own_axes = reader.read(part)
        blocks.append(shared.overridden_by(own))
        require_axes(blocks[-1].exclusions, [*shared_axes, *own_axes])
    if not any(block.axes for block in blocks):
        raise InputError(f"{path}: sets nothing; give it set, grid or zip")
    return blocks


def _sections(node: Node, allowed: Sequence[str]) -> dict[str, Node]:
    if not isinstance(node.content, dict):
        raise error_at(node.origin, f"must be a mapping with the keys {', '.join(allowed)}")
    sections: dict[str, Node] = {}
    for name, section in node.content.items():
        if name.lower() not in allowed:
            raise error_at(section.origin, f"{name}: unknown key; {suggest(name, allowed)}")
        if sections.setdefault(name.lower(), section) is not section:
            raise error_at(section.origin, f"{name}: duplicate key")
    return {name: section for name, section in sections.items() if section.content is not None}


class _BlockReader:
    def __init__(self, path: Path) -> None:
        self._path, self._swept_values = path, 0

    def read(self, sections: dict[str, Node]) -> tuple[Block, list[str]]:
        """The block, and the keys of its grid and zip."""
        fixed = [[_setting(name, node)] for name, node in _entries(sections, "set")]
        grid = [self._column(name, node) for name, node in _entries(sections, "grid")]
        zipped = [self._column(name, node) for name, node in _entries(sections, "zip")]
        _require_distinct([column[0] for column in (*fixed, *grid, *zipped)])
        _require_equal_lengths(zipped)
        axes: list[Axis] = [[column] for column in (*fixed, *grid)]
        block = Block(axes + [zipped] * bool(zipped), _exclusions(sections.get("exclude")))
        return block, [column[0].key for column in (*grid, *zipped)]

    def _column(self, name: str, node: Node) -> Column:
        blank = _blank(name, node)
        if isinstance(node.content, dict):
            inner = next(iter(node.content), "key")
            raise error_at(node.origin, f"{name}: an axis is a list; write {name}.{inner}: [...]")
        if not (node.content or node.text):
            raise error_at(node.origin, f"{name}: has no values")
        if isinstance(node.content, list):
            return [_filled(replace(blank, origin=item.origin), item) for item in node.content]
        if _GROUPED_DIGITS.fullmatch(node.text):
            raise error_at(node.origin, f"{name}: {node.text}: commas part values, not thousands")
        if node.text.count("(") > node.text.count(")"):
            raise error_at(node.origin, f"{name}: {node.text} is cut short; inside {{}}, quote it")
        column = parse_override(f"{name}={node.text}", node.origin)
        self._swept_values += len(column)
        if self._swept_values > 10 * MAX_POINTS:  # zipped keys each have a value for each point
            raise InputError(f"{self._path}: makes more than {MAX_POINTS} points")
        return column


def _entries(sections: dict[str, Node], section: str) -> list[tuple[str, Node]]:
    node = sections.get(section, Node({}, ""))
    if not isinstance(node.content, dict):
        raise error_at(node.origin, f"{section}: must be a mapping, written as 'key: value'")
    if len(node.content) > MAX_KEYS:
        raise error_at(node.origin, f"{section}: has more than {MAX_KEYS} keys")
    return list(node.content.items())


def _blank(name: str, node: Node) -> Setting:
    if not (match := _KEY.fullmatch(name)):
        raise error_at(node.origin, f"{name}: is not a key; write 'key: value', with the space")
    return Setting(match[2], None, match[1], node.origin)


def _setting(name: str, node: Node) -> Setting:
    blank = _blank(name, node)
    if node.content is None and not node.text and blank.prefix != "~":
        raise error_at(node.origin, f"{name}: has no value")
    return _filled(blank, node)


def _filled(blank: Setting, node: Node) -> Setting:
    return replace(blank, value=node.plain(), typed=node.text)


def _require_distinct(settings: Sequence[Setting]) -> None:
    first: dict[str, Setting] = {}
    for setting in settings:
        if (other := first.setdefault(setting.key, setting)) is not setting:
            line = other.origin.rpartition(":")[2]
            raise error_at(setting.origin, f"{setting.key}: duplicate key; see line {line}")


def _require_equal_lengths(columns: Sequence[Column]) -> None:
    for column in columns:
        if len(column) != len(columns[0]):
            raise error_at(
                column[0].origin,
                f"zip: unequal lengths: {column[0].key} has {len(column)} values "
                f"and {columns[0][0].key} has {len(columns[0])}",
            )


def _exclusions(node: Node | None) -> list[Exclusion]:
    exclusions = []
    for item in [] if node is None else node.content if isinstance(node.content, list) else [node]:
        if not (isinstance(item.content, dict) and item.content):
            raise error_at(item.origin, "exclude: must be a list of mappings such as {seq_len: 8k}")
        values = {
            name.lstrip("+"): value if isinstance(value, list) else [value]
            for name, value in item.plain().items()
        }
        exclusions.append(Exclusion(values, item.origin))
    if sum(math.prod(map(len, found.values.values())) for found in exclusions) > MAX_POINTS:
        raise error_at(exclusions[0].origin, f"exclude: lists more than {MAX_POINTS} points")
    return exclusions
