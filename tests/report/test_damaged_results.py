"""Whatever one field of a result is changed to, the file is either skipped or shown."""

import json
import math
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

from bench.core.errors import InputError
from bench.report import formats
from bench.report.gate import formats as gate_formats
from bench.report.gate.match import match_rows
from bench.report.gate.verdicts import Limits, judge
from bench.report.load import read_result
from bench.report.page.canvas import Plot
from bench.report.page.html import as_html
from bench.report.rows import build_report

WHOLE = Path(__file__).with_name("format_1") / "result.json"
VALUES = (None, "x", -1, 0, math.nan, [[]], {"a": None})
READ_SETTINGS = {"baseline", "cold_l2"}


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, child in children:
        is_idle = path[:1] == ("config",) and path[1:] and key not in READ_SETTINGS
        if not (is_idle or key in ("fused", "recheck") or str(key).startswith("workload.")):
            yield (*path, key)
            if isinstance(child, dict | list):
                yield from places(child, (*path, key))


def test_no_field_can_break_a_format(tmp_path, monkeypatch):
    monkeypatch.setattr(Plot, "inline_svg", lambda plot: "")
    record, whole, file = json.loads(WHOLE.read_text()), read_result(WHOLE), tmp_path / "r.json"
    shown = skipped = 0
    for *path, key in places(record):
        for value in VALUES:
            changed = deepcopy(record)
            reduce(getitem, path, changed)[key] = value
            file.write_text(json.dumps(changed))
            try:
                result = read_result(file)
            except InputError:
                skipped += 1
                continue
            shown += 1
            report = build_report([whole, result])
            pairs = match_rows(build_report([whole]), build_report([result]), print)
            comparison = gate_formats.Comparison(judge(pairs, Limits(0.03)), Limits(0.03))
            assert formats.as_parquet(report) and as_html(report)
            assert all(render(report) for render in formats.FORMATS.values())
            assert all(render(comparison) for render in gate_formats.FORMATS.values())
    assert min(shown, skipped) > 100
