from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from bench.backends.torch.trace import device_times, tracing


def test_an_operators_time_leaves_out_those_inside_it(tmp_path):
    matrix = torch.randn(256, 256)
    with (
        tracing(tmp_path / "trace.json", torch.device("cpu")) as kernels,
        torch.profiler.record_function("annotation"),
    ):
        for _ in range(3):
            torch.nn.functional.linear(matrix, matrix)
    found = {kernel.name: kernel for kernel in kernels}
    assert (kernels[0].name, kernels[0].calls, found["aten::linear"].calls) == ("aten::mm", 3, 3)
    assert "annotation" not in found


def test_only_the_devices_own_work_counts():
    def event(name, device, is_annotation=False):
        return SimpleNamespace(
            name=lambda: name,
            device_type=lambda: device,
            duration_ns=lambda: 5,
            is_user_annotation=lambda: is_annotation,
            is_hidden_event=lambda: False,
        )

    events = [("aten::mm", DeviceType.CPU), ("gemm", DeviceType.CUDA), ("step", DeviceType.CUDA, 1)]
    events.append(("Context Sync", DeviceType.CUDA))
    assert list(device_times(event(*fields) for fields in events)) == [("gemm", 5)]


@pytest.mark.gpu
def test_cupti_sees_each_kernel_of_a_graph(tmp_path):
    values, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5):
            values += 1
    with tracing(tmp_path / "trace.json", values.device) as kernels:
        graph.replay()
        torch.cuda.synchronize()
    assert [kernel.calls for kernel in kernels] == [5]
