"""What a launch says of its length, against a clock that the test moves."""

import re
from functools import cache
from types import SimpleNamespace

import pytest

from bench.core.backend import Ceilings, Device
from bench.run.messages import Cause, DeviceInfo, Finished
from bench.run.output import progress
from bench.run.output.forecast import Forecast
from bench.run.plan import plan_points
from bench.run.plan.backlog import make_backlog
from bench.run.plan.resume import History
from tests.results import outcome

GPU = DeviceInfo(Device("gpu", "H100", 80 * 2**30, {}), "bf16", True, Ceilings(8e14, 3e12, 8e14))


@cache
def backlog_of(*overrides):
    return make_backlog(plan_points([*overrides], multirun=True), lambda point: GPU, History())


@pytest.fixture
def forecasts(monkeypatch, capsys):
    """Runs a launch. Returns the span that it gave as each run began, and the time truly left."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)

    def run(backlog, start_up_s, floors):
        whole, began = progress.Progress(Forecast(backlog.tasks), backlog.runs, 1), []
        for task in backlog.tasks:
            began.append(clock.now)
            shown = whole.begin(task)
            clock.now += start_up_s(task.number)
            for entry in task.entries:
                row = outcome(entry.name, floors * task.floor_ms)
                clock.now += sum(row.samples_ms) / 1e3
                shown.observe(Finished(row, Cause.IMPLEMENTATION))
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[")]
        lines = [line.replace("up to", "0 s to") for line in lines]
        spans = [re.findall(r"([\d.]+) (s|min|h)\b", line) for line in lines]
        seconds = [[float(n) * {"s": 1, "min": 60, "h": 3600}[u] for n, u in s] for s in spans]
        return [(span, clock.now - start) for span, start in zip(seconds, began, strict=True)]

    return run


@pytest.mark.parametrize("floors", [1, 30, 1000])
@pytest.mark.parametrize("start_up_s", [lambda n: 75, lambda n: 2 if n else 200])
@pytest.mark.parametrize("sweep", ["seed=0,1,2,3", "seq_len=1k,2k,8k,32k", "seq_len=32k,8k,2k,1k"])
def test_the_time_left_is_within_a_factor_of_two(forecasts, sweep, start_up_s, floors):
    (first, _), *later = forecasts(backlog_of("only=[eager,compiled]", sweep), start_up_s, floors)
    assert first == []
    for span, truth_s in later:
        assert span[0] / 2 <= truth_s <= span[-1] * 2


def test_like_runs_get_one_figure(forecasts):
    found = forecasts(backlog_of("only=eager", "seed=0,1,2,3"), lambda n: 20, 1)
    assert [span for span, _ in found[2:]] == [[40], [20]]


def test_no_time_is_given_while_an_unlike_run_is_left(forecasts):
    found = forecasts(backlog_of("seed=0,1", "only=eager,compiled"), lambda n: 20, 1)
    assert [bool(span) for span, _ in found] == [False, False, True, True]


def test_a_launch_announces_only_what_it_can_know(capsys):
    progress.announce(backlog_of("only=eager"), 1, ["rlsweep"])
    assert capsys.readouterr().out == "1 point on H100. The time cannot be known in advance.\n"
    long = backlog_of("only=eager", "measure.samples=100000")
    progress.announce(long, 1, ["rlsweep"])
    minutes = 100_000 * long.tasks[0].floor_ms / 60e3
    assert f"the calls alone take {minutes:.0f} min.\nQuicker: " in capsys.readouterr().out
