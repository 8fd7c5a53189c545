"""Streams, events and host functions."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from warpglass.cuda.abi import Int, Interface, Pointer, UInt
from warpglass.cuda.runtime.structures import HostParameters
from warpglass.runtime import pointers
from warpglass.runtime.status import Status, require
from warpglass.runtime.tasks import DISABLE_TIMING, NON_BLOCKING, Event, Stream
from warpglass.runtime.work import HostFunction, NodeType, Work

_LEAST_PRIORITY, _GREATEST_PRIORITY = 0, -5
_ALL_EVENT_FLAGS = 7
_ATTRIBUTE_BYTES = 64
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_uint64)
_StreamCallback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int32, ctypes.c_uint64)


class Streams(Interface):
    def cudaStreamCreateWithPriority(self, out: Pointer, flags: UInt, priority: Int) -> None:
        require(flags <= NON_BLOCKING)
        priority = min(max(priority, _GREATEST_PRIORITY), _LEAST_PRIORITY)
        self.give(out, self.scheduler.create_stream(flags, priority))

    def cudaStreamCreateWithFlags(self, out: Pointer, flags: UInt) -> None:
        self.cudaStreamCreateWithPriority(out, flags, _LEAST_PRIORITY)

    def cudaStreamCreate(self, out: Pointer) -> None:
        self.cudaStreamCreateWithFlags(out, 0)

    def cudaStreamDestroy(self, stream: Pointer) -> None:
        self.handles.drop(stream, Stream)

    def cudaDeviceGetStreamPriorityRange(self, out_least: Pointer, out_greatest: Pointer) -> None:
        for out, priority in ((out_least, _LEAST_PRIORITY), (out_greatest, _GREATEST_PRIORITY)):
            if out:
                pointers.write_int(out, priority)

    def cudaStreamGetFlags(self, stream: Stream, out: Pointer) -> None:
        pointers.write_int(out, stream.flags)

    def cudaStreamGetPriority(self, stream: Stream, out: Pointer) -> None:
        pointers.write_int(out, stream.priority)

    def cudaStreamGetDevice(self, stream: Stream, out: Pointer) -> None:
        pointers.write_int(out, stream.device)

    def cudaStreamGetId(self, stream: Stream, out: Pointer) -> None:
        self.give(out, stream)

    def cudaStreamSetAttribute(self, stream: Pointer, attribute: Int, value: Pointer) -> None:
        """They are all hints, which are only kept."""
        self.stream(stream).attributes[attribute] = pointers.read_bytes(value, _ATTRIBUTE_BYTES)

    def cudaStreamGetAttribute(self, stream: Stream, attribute: Int, out: Pointer) -> None:
        pointers.write(out, stream.attributes.get(attribute, bytes(_ATTRIBUTE_BYTES)))

    def cudaStreamCopyAttributes(self, target: Stream, source: Stream) -> None:
        target.attributes = dict(source.attributes)

    def cudaStreamSynchronize(self, stream: Pointer) -> None:
        self.refuse_in_capture()
        self.gpu.synchronize(self.stream(stream))

    def cudaStreamQuery(self, stream: Pointer) -> int:
        self.refuse_in_capture()
        if not self.stream(stream).capture and self.gpu.is_busy(self.stream(stream).last):
            return Status.NOT_READY
        self.cudaStreamSynchronize(stream)
        return Status.SUCCESS

    def cudaStreamWaitEvent(self, stream: Stream, event: Event, is_external: UInt) -> None:
        if is_external and stream.capture:
            self.scheduler.submit(stream, None, event, NodeType.WAIT_EVENT)
        else:
            self.scheduler.wait(stream, event)

    def _host_function(self, call: Callable[[Status], object]) -> Work:
        """`call` gets the GPU's sticky error."""
        gpu = self.gpu

        def run() -> None:
            self.runtime.thread.is_in_host_function = True
            try:
                call(gpu.sticky)
            finally:
                self.runtime.thread.is_in_host_function = False

        return HostFunction(run)

    def host_call(self, given: HostParameters) -> Work:
        """After a fault it is not called."""
        require(given.function)
        return self._host_function(lambda status: status or _HostFunction(given.function)(given.data))

    def cudaLaunchHostFunc(self, stream: Stream, function: Pointer, data: Pointer) -> None:
        given = HostParameters(function, data)
        self.scheduler.submit(stream, self.host_call(given), bytes(given))

    def cudaStreamAddCallback(self, stream: Pointer, function: Pointer, data: Pointer, flags: UInt) -> None:
        require(function and not flags)
        self.scheduler.captures.refuse([self.stream(stream)], Status.CAPTURE_UNSUPPORTED)
        work = self._host_function(lambda status: _StreamCallback(function)(stream, status, data))
        self.scheduler.submit(self.stream(stream), work)

    def cudaEventCreateWithFlags(self, out: Pointer, flags: UInt) -> None:
        require(flags <= _ALL_EVENT_FLAGS)
        self.give(out, Event(flags, not flags & DISABLE_TIMING and self.runtime.reads_times))

    def cudaEventCreate(self, out: Pointer) -> None:
        self.cudaEventCreateWithFlags(out, 0)

    def cudaEventDestroy(self, event: Pointer) -> None:
        self.runtime.host.timers.discard(self.handles.drop(event, Event))

    def cudaEventRecord(self, event: Event, stream: Stream) -> None:
        self.scheduler.record(event, stream)

    def cudaEventRecordWithFlags(self, event: Event, stream: Stream, is_external: UInt) -> None:
        if is_external and stream.capture:
            self.scheduler.submit(stream, None, event, NodeType.RECORD_EVENT)
        else:
            self.scheduler.record(event, stream)

    def _require_uncaptured(self, event: Event) -> None:
        if event.capture and event.capture.origin.capture is event.capture:
            self.scheduler.captures.refuse([event.capture.origin], Status.CAPTURED_EVENT)
        self.refuse_in_capture()

    def cudaEventSynchronize(self, event: Event) -> None:
        self._require_uncaptured(event)
        self.gpu.wait_for_event(event)

    def cudaEventQuery(self, event: Event) -> int:
        if self.runtime.thread.is_watchdog:
            return Status.SUCCESS if self.gpu.has_run(event.task) else Status.NOT_READY
        self._require_uncaptured(event)
        if self.gpu.is_busy(event.task):
            return Status.NOT_READY
        self.gpu.wait_for_event(event)
        return Status.SUCCESS

    def cudaEventElapsedTime(self, out: Pointer, start: Event, end: Event) -> None:
        pointers.write(out, ctypes.c_float(self.gpu.elapsed_ms(start, end)))

    cudaLaunchHostFunc_v2 = cudaLaunchHostFunc
