"""torch.profiler, with the GPU's work from the timeline in place of CUPTI's.

Kineto records the host alone, and we leave a marker in that record at each launch and wait. A marker ties its work to
the operator around it, and the real time to the predicted one, to which all of the host's events are then moved.
"""

from __future__ import annotations

import contextlib
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.autograd import DeviceType, ProfilerActivity

from warpglass.engine.device import Device
from warpglass.frameworks.torch import private
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.host import host
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.observers import Observer
from warpglass.runtime.tasks import Task
from warpglass.runtime.timeline import Span
from warpglass.runtime.work import NodeType
from warpglass.toolchain.names import demangle

_MARK = "warpglass#"
_OURS = re.compile(r"(^|/)warpglass/\w+/[\w/]+\.py\(")
_ROUNDING_NS = 4
_FIRST_ID = 1 << 40  # beyond those of Kineto's events
_KINDS = {NodeType.MEMCPY: ("cudaMemcpyAsync", "gpu_memcpy"), NodeType.MEMSET: ("cudaMemsetAsync", "gpu_memset")}


class _Marker(NamedTuple):
    """`span` is of the work that `call` has launched, and the rest describe that."""

    call: str
    time_us: float
    span: Span | None = None
    name: str = ""
    category: str = ""
    device: int = 0


class Recording(Observer):
    def __init__(self, activities: set[Any]) -> None:
        self.shows_host, self.shows_gpu = ProfilerActivity.CPU in activities, True
        self.markers: list[_Marker] = []
        self._launched: dict[Task, _Marker] = {}
        self._start_us, self._exits = host.clock.now_us, contextlib.ExitStack()
        with host.lock:
            self._exits.enter_context(host.timing())
            self._exits.enter_context(host.observing(self))

    def _mark(self, marker: _Marker) -> None:
        with private.RecordFunction(f"{_MARK}{len(self.markers)}"):
            self.markers.append(marker._replace(time_us=host.clock.now_us - self._start_us))

    def scheduled(self, task: Task, device: Device, spec: GpuSpec) -> None:
        if (work := task.work) and task.span and task.span.costs and task.trial is None and self.shows_gpu:
            call, category = _KINDS.get(work.kind, ("cudaLaunchKernel", "kernel"))
            if isinstance(work, KernelLaunch):
                name = demangle(work.name)
            elif work.name.startswith("aten::"):
                name = f"{work.name.removeprefix('aten::').partition('.')[0]}_kernel"
            else:
                name = re.sub("^mem", "Mem", work.name)
            call = "cudaGraphLaunch" if task.node else call
            self._launched[task] = _Marker(call, 0, task.span, name, category, device.number)

    def executed(self, task: Task) -> None:
        if marker := self._launched.pop(task, None):
            self._mark(marker)

    def waited(self, task: Task) -> None:
        self._mark(_Marker("cudaStreamSynchronize", 0))

    def stop(self, disable: Callable[[], Any]) -> Any:
        with host.lock:
            self._exits.close()
        return _Results(disable(), self, self._start_us)


class _Altered:
    """An object of Kineto's, some of whose methods give other values."""

    def __init__(self, original: Any, **values: Any) -> None:
        self._original, self._values = original, values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (lambda: self._values[name]) if name in self._values else getattr(self._original, name)


class _Results(_Altered):
    def __init__(self, original: Any, recording: Recording, start_us: float) -> None:
        super().__init__(original)
        self._recording, self._zero_ns, self._start_us = recording, int(original.trace_start_ns()), start_us
        self._ours: list[tuple[int, int]] = []  # the stretches in which the Python that runs is Warpglass's
        events = self._events = list[Any]()
        for each in sorted(original.events(), key=lambda each: (each.start_ns(), -each.end_ns())):
            if not each.is_python_function():
                events.append(each)
            elif not self._is_ours(each.start_ns(), each.end_ns()):
                if _OURS.search(each.name()):
                    self._ours.append((each.start_ns(), each.end_ns()))
                else:
                    events.append(each)
        self._own = {each.name(): each for each in events if each.name().startswith(_MARK)}
        points = [(self._zero_ns, 0.0)]
        for each in self._own.values():
            marker = self._marker(each.name())
            start_us = marker.time_us if marker.span else points[-1][1]
            points += [(each.start_ns(), start_us), (each.end_ns(), marker.time_us)]
        real, predicted = [ns - self._zero_ns for ns, _ in points], [1e3 * us for _, us in points]
        # Between two points, the real time is scaled to the predicted. A nanosecond more keeps the events' order.
        times = np.unique([ns - self._zero_ns for each in events for ns in (each.start_ns(), each.end_ns())])
        moved = np.interp(times, real, predicted).astype(np.int64)
        ranks = np.arange(len(times))
        self._times, self._moved = times.astype(float), (np.maximum.accumulate(moved - ranks) + ranks).astype(float)

    def _is_ours(self, start_ns: int, end_ns: int) -> bool:
        index = bisect_right(self._ours, (start_ns + _ROUNDING_NS, 0))
        return bool(index) and end_ns <= self._ours[index - 1][1] + _ROUNDING_NS

    def _marker(self, name: str) -> _Marker:
        return self._recording.markers[int(name.removeprefix(_MARK))]

    def _move(self, ns: int) -> int:
        moved = np.interp(ns - self._zero_ns, self._times, self._moved) if self._own else ns - self._zero_ns
        return self._zero_ns + round(float(moved))

    def _on_gpu(self, span: Span) -> tuple[int, int]:
        start_us, end_us = span.start_us - self._start_us, (span.end_us or span.start_us) - self._start_us
        return self._zero_ns + round(1e3 * start_us), self._zero_ns + round(1e3 * end_us)

    def _launches(self) -> Iterator[tuple[Any, _Marker, int]]:
        """Each marker with the id of the innermost operator around it."""
        stacks: dict[int, list[Any]] = {}
        for event in self._events:
            stack = stacks.setdefault(event.start_thread_id(), [])
            while stack and stack[-1].end_ns() <= event.start_ns():
                stack.pop()
            if event.name() in self._own:
                yield event, self._marker(event.name()), stack[-1].correlation_id() if stack else event.correlation_id()
            elif event.correlation_id() and not event.is_python_function():
                stack.append(event)

    def events(self) -> list[Any]:
        def timed(event: Any, start: int, end: int, /, **values: Any) -> _Altered:
            return _Altered(event, start_ns=start, end_ns=end, duration_ns=end - start, **values)

        found = []
        for event in self._events:
            is_own = event.name() in self._own
            if is_own or self._recording.shows_host:
                name = self._marker(event.name()).call if is_own else event.name()
                found.append(timed(event, self._move(event.start_ns()), self._move(event.end_ns()), name=name))
        for index, (event, marker, operator) in enumerate(self._launches()):
            if span := marker.span:
                kind = {"name": marker.name, "activity_type": marker.category, "device_type": DeviceType.CUDA}
                place = {"device_index": marker.device, "device_resource_id": span.stream}
                ids = {"correlation_id": _FIRST_ID + index, "linked_correlation_id": operator, "external_id": operator}
                found.append(timed(event, *self._on_gpu(span), **kind, **place, **ids))
        return found

    def save(self, path: str) -> None:
        self._original.save(path)
        trace = json.loads(Path(path).read_text(errors="replace"), strict=False)
        base, kept = trace.get("baseTimeNanoseconds", 0), list[Any]()
        for event in trace["traceEvents"]:
            start = base + round(1e3 * float(event.get("ts", 0)))
            if event.get("cat") == "python_function" and self._is_ours(start, start + round(1e3 * event["dur"])):
                continue
            event["ts"] = (self._move(start) - base) / 1e3
            if "dur" in event:
                event["dur"] = (self._move(start + round(1e3 * event["dur"])) - self._move(start)) / 1e3
            if event.get("name") in self._own:
                kept += self._traced(event, base)
            elif self._recording.shows_host or event.get("cat") not in ("cpu_op", "user_annotation"):
                kept.append(event)
        for device, stream in {(each.device, each.span.stream) for each in self._recording.markers if each.span}:
            for name, title in (("process_name", f"GPU {device}"), ("thread_name", f"stream {stream}")):
                kept.append({"ph": "M", "name": name, "pid": device, "tid": stream, "args": {"name": title}})
        Path(path).write_text(json.dumps(trace | {"traceEvents": kept}))

    def _traced(self, event: dict[str, Any], base: int) -> Iterator[dict[str, Any]]:
        """The call, its work, and the arrow between them."""
        marker, number = self._marker(event["name"]), int(event["name"].removeprefix(_MARK)) + 1
        yield event | {"name": marker.call, "cat": "cuda_runtime", "args": {"correlation": number}}
        if span := marker.span:
            start, end = self._on_gpu(span)
            place = {"pid": marker.device, "tid": span.stream, "ts": (start - base) / 1e3}
            details = {"correlation": number, "device": marker.device, "stream": span.stream}
            work = {"ph": "X", "cat": marker.category, "name": marker.name, "dur": (end - start) / 1e3}
            yield work | {"args": details} | place
            arrow = {"id": number, "cat": "ac2g", "name": "ac2g"}
            yield arrow | {"ph": "s"} | {key: event[key] for key in place}
            yield arrow | {"ph": "f", "bp": "e"} | place
