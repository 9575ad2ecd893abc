"""A YAML file as values that remember their lines, within limits of size and depth."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from bench.core.errors import InputError
from bench.sweep.overrides import MAX_NESTING
from bench.sweep.setting import error_at

MAX_FILE_BYTES = 256 * 2**10
MAX_VALUES = 200_000  # with aliases written out
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Node:
    content: Any  # a scalar, a list of nodes, or a dict of nodes by name
    origin: str  # "file:line"; for a mapping's value, the line of its key
    text: str = ""  # a scalar as it was typed

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return {name: node.plain() for name, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.plain() for node in self.content]
        return self.content


def read_document(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path}: is larger than {MAX_FILE_BYTES // 2**10} KiB")
        _require_plain_spaces(path, yaml.reader.Reader(data).buffer)
        root = yaml.compose(data, yaml.SafeLoader)
        return _Reader(path).read(root, root, 0) if root else Node(None, str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    except RecursionError:
        raise InputError(f"{path}: is nested deeper than {MAX_NESTING}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{path}: is not UTF-8 text at position {error.position}; save it as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _explain(path, error) from None


def _require_plain_spaces(path: Path, text: str) -> None:
    """YAML takes the no-break space of a web page for a letter."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(r"\ufeff? *(-|[\w.+/]+:)?\xa0", line):
            raise error_at(f"{path}:{number}", "has a no-break space; type a plain one there")


def _explain(path: Path, error: yaml.MarkedYAMLError) -> InputError:
    origin = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else str(path)
    if "'\\t'" in str(error.problem):
        return error_at(origin, "has a tab; YAML takes only spaces")
    context = error.context or ""
    if context and error.context_mark:
        context += f" from line {error.context_mark.line + 1}"
    return error_at(origin, f"is not valid YAML: {error.problem} {context}")


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._left = path, MAX_VALUES

    def read(self, node: yaml.Node, place: yaml.Node, depth: int) -> Node:
        origin = self._origin(place)
        self._left -= 1
        if depth > MAX_NESTING:
            raise error_at(origin, f"is nested deeper than {MAX_NESTING}")
        if self._left < 0:
            raise InputError(f"{self._path}: has more than {MAX_VALUES} values")
        if isinstance(node, yaml.ScalarNode):
            return Node(_scalar(node), origin, node.value)
        if isinstance(node, yaml.SequenceNode):
            return Node([self.read(item, item, depth + 1) for item in node.value], origin)
        return Node(self._mapping(node, depth), origin)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise error_at(self._origin(key), "a key must be a name")
            if key.value in own:
                line = own[key.value].origin.rpartition(":")[2]
                raise error_at(self._origin(key), f"{key.value}: duplicate key; see line {line}")
            own[key.value] = self.read(value, key, depth + 1)

        merged = own.pop("<<", Node([], ""))
        for source in merged.content if isinstance(merged.content, list) else [merged]:
            if not isinstance(source.content, dict):
                raise error_at(merged.origin, "<<: can merge only mappings")
            own = source.content | own
        return own

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"


def _scalar(node: yaml.ScalarNode) -> object:
    """Numbers as on the command line: to YAML 1.1, `1e-3` is text and `010` is eight."""
    if node.tag == f"{_TAG}null":
        return None
    if node.tag == f"{_TAG}bool":
        return SafeConstructor.bool_values.get(node.value.lower(), node.value)
    if not node.style:
        for number in (int, float):
            with suppress(ValueError):
                return number(node.value)
    return node.value
