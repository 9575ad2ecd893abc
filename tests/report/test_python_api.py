import gc
import os

from bench.report import bulk
from bench.report.load import load_report
from tests.results import write_sweep


def test_a_frame_has_real_types(tmp_path):
    write_sweep(tmp_path)
    frame = load_report([tmp_path], print).frame()
    assert frame.nsmallest(1, "median_ms")["implementation"].tolist() == ["eager"]
    types = frame.dtypes[["median_ms", "tokens_per_s", "seq_len", "samples", "winner"]]
    assert list(map(str, types)) == ["float64", "float64", "Int64", "Int64", "bool"]
    assert frame["samples"].isna().sum() == frame["median_ms"].isna().sum() == 5
    assert len(frame.query("winner and seq_len > 1024")) == 3


def test_loading_leaves_the_callers_process_alone(tmp_path, monkeypatch):
    write_sweep(tmp_path)
    monkeypatch.setattr(bulk, "BULK_FROM", 1)
    monkeypatch.delattr(os, "fork")
    frozen = gc.get_freeze_count()
    assert len(load_report([tmp_path], print).rows) == 16
    assert gc.get_freeze_count() <= frozen
