import json
from functools import partial

import pytest

from bench import aggregate, compare
from bench.core.command import run_command


def run(module, capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        run_command(lambda: module.main([str(argument) for argument in arguments]))
    return stop.value.code, *capsys.readouterr()


@pytest.fixture
def command(capsys):
    return partial(run, aggregate, capsys)


@pytest.fixture
def gate(capsys, tmp_path):
    """Compares the folders `old` and `new`."""
    return partial(run, compare, capsys, tmp_path / "old", tmp_path / "new")


@pytest.fixture
def rows(command, tmp_path):
    return lambda *flags: json.loads(command(tmp_path, "--format", "json", *flags)[1])
