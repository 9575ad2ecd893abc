import json

import pytest

from bench import aggregate
from bench.core.command import run_command


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            run_command(lambda: aggregate.main([str(argument) for argument in arguments]))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def rows(command, tmp_path):
    return lambda: json.loads(command(tmp_path, "--format", "json")[1])
