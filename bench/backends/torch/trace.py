"""A trace of one call for Perfetto, and where the call's time went."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]

from bench.core.backend import Kernel

# Kineto can list these on the device, where they span the kernels that they wait for.
WAITS = frozenset({"Context Sync", "Event Sync", "Stream Sync", "Stream Wait Event"})


@contextmanager
def tracing(path: Path, device: torch.device) -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []
    activities = [torch.profiler.ProfilerActivity.CPU]
    activities += [torch.profiler.ProfilerActivity.CUDA] * (device.type == "cuda")
    with torch.profiler.profile(activities=activities) as profiler:
        yield kernels
    profiler.export_chrome_trace(str(path))
    assert profiler.profiler and profiler.profiler.kineto_results
    # The raw events: `key_averages` needs minutes for the million that a decoder makes.
    events = profiler.profiler.kineto_results.events()
    times = device_times(events) if device.type == "cuda" else own_times(events)
    calls: Counter[str] = Counter()
    total_ns: Counter[str] = Counter()
    for name, ns in times:
        calls[name] += 1
        total_ns[name] += ns
    kernels += [Kernel(name, calls[name], max(0, ns) / 1e6) for name, ns in total_ns.most_common()]


def device_times(events: Iterable[Any]) -> Iterator[tuple[str, int]]:
    """CUPTI's kernels, copies and fills, in ns. An annotation spans them, and is left out."""
    for event in events:
        if event.device_type() == DeviceType.CUDA and _is_work(event):
            yield event.name(), event.duration_ns()


def own_times(events: Iterable[Any]) -> Iterator[tuple[str, int]]:
    """Each operator's time in ns, less that of the operators inside it."""
    spans = sorted(
        (event.start_thread_id(), event.start_ns(), -event.duration_ns(), event.name())
        for event in events
        if _is_work(event) and not event.is_async()
    )
    own_ns = [-negated_ns for _, _, negated_ns, _ in spans]
    enclosing: list[tuple[int, int, int]] = []  # a thread, an end and an index
    for index, (thread, start_ns, negated_ns, _) in enumerate(spans):
        while enclosing and (enclosing[-1][0] != thread or enclosing[-1][1] <= start_ns):
            enclosing.pop()
        if enclosing:
            own_ns[enclosing[-1][2]] += negated_ns
        enclosing.append((thread, start_ns - negated_ns, index))
    return ((span[3], ns) for span, ns in zip(spans, own_ns, strict=True))


def _is_work(event: Any) -> bool:
    is_hidden = getattr(event, "is_hidden_event", bool)()  # as torch's own tables ask it
    return not (is_hidden or event.is_user_annotation() or event.name() in WAITS)
