"""One GPU as a process has it: its memory, its streams, its timeline and its sticky error."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Container, Sequence

from warpglass.engine.device import Device
from warpglass.errors import Error, KernelFault, print_error
from warpglass.hardware.catalogue import for_timing, override
from warpglass.hardware.operators import library_figures
from warpglass.operators import Cost
from warpglass.runtime import pointers
from warpglass.runtime.host import Effort, Host, main_frame
from warpglass.runtime.launches import KernelLaunch, run_together
from warpglass.runtime.memory import Kind, Memory, Region
from warpglass.runtime.options import MAX_OVERRUN_BYTES, is_chosen
from warpglass.runtime.prediction import Predictor
from warpglass.runtime.skipping import Skipping
from warpglass.runtime.status import CudaError, Status, require, status_of
from warpglass.runtime.streams import Scheduler
from warpglass.runtime.tasks import DISABLE_TIMING, Event, Stream, Task
from warpglass.runtime.timeline import Span, Timeline
from warpglass.runtime.transfers import Copy, Fill
from warpglass.runtime.work import HostFunction, Work

_PATIENT_QUERIES, _WATCHDOG_QUERIES = 16, 100
_MENDS = {
    "memory that is not an argument must be given to gpu.register": "was it freed, or is it a pointer of the host?",
    "no memory was passed to this kernel": "no argument points into an allocation; was it freed, or is it the host's?",
    "is shared_bytes large enough?": "does the launch ask for enough dynamic shared memory?",
    "GPU(stack_bytes=)": "cudaLimitStackSize",
}


def _in_cudas_terms(message: str) -> str:
    return functools.reduce(lambda text, mend: text.replace(*mend), _MENDS.items(), message)


class UnknownTime(Error):
    """A timer has a launch in it that the model cannot time."""


class Context:
    """Hold the host's lock through each call. After a fault, `require_alive` raises it for good, as CUDA does."""

    def __init__(self, host: Host, device: Device, numerics: str) -> None:
        self.host, self.device, self.spec, self.threads = host, device, device.spec, device.threads
        self.numerics, self.effort = numerics, Effort(host)
        self.memory = Memory(device, self._tell_of_memory)
        self.scheduler = Scheduler(host, self.spec, device.number, self._execute)
        self.sticky, self.is_fault_known = Status.SUCCESS, False
        self._tried: object = None  # the last kernel and parameters that an autotuner tried
        self._raising: Sequence[Work] = ()
        self.machine: list[Context] = [self]  # the process's GPUs, by their numbers

    def take_place(self, number: int, slot: int, others: Sequence[Context]) -> None:
        """Before its first use, behind `others`."""
        self.device.number, self.device.slot = number, slot
        self.scheduler = Scheduler(self.host, self.spec, number, self._execute)
        machine = [*others, self]
        for each in machine:
            each.machine, each.scheduler.machine = machine, [gpu.scheduler for gpu in machine]
            each.memory.peers = [gpu.memory for gpu in machine if gpu is not each]

    def ready_us(self, task: Task, after: Sequence[Task]) -> float:
        """When it has been issued and those tasks will have ended, on whichever GPUs they are."""
        owners = [(self.machine[each.stream.device % len(self.machine)], each.span) for each in after if each.span]
        ends = (gpu.timeline.foresee(span for at, span in owners if at is gpu) for gpu in dict(owners))
        return max([task.issued_us, *ends])

    @functools.cached_property
    def timeline(self) -> Timeline:
        return Timeline(for_timing(override(self.spec, self.host.options.what_if)), self.host.clock, self._place)

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.timeline, self.host.options, self.host.progress, self.skipping)

    @functools.cached_property
    def skipping(self) -> Skipping:
        return Skipping(self.memory, self.host.notice, lambda: self.host.site() or self.host.site(main_frame()))

    @property
    def is_direct(self) -> bool:
        """Whether nothing waits, watches or keeps time, so that work may simply be run, with no task and no lock."""
        host, scheduler = self.host, self.scheduler
        return not (
            host.observers
            or host.timers
            or host.options.keeps_time
            or scheduler.pending
            or scheduler.captures.streams
            or self.sticky
        )

    def require_alive(self) -> None:
        self.is_fault_known = bool(self.sticky)
        require(not self.sticky, self.sticky)

    def issue(self, work: Work, stream: Stream, waits: bool = False) -> None:
        """For Python code, which gets the work's error if it runs within this call. This takes the lock itself."""
        with self.host.lock:
            self._raising = [work]
            try:
                task = self.scheduler.submit(stream, work)
                if task and waits:
                    self.scheduler.finish(task)
                    self._learn(task, on_clock=bool(self.host.timers or self.host.readers))
            finally:
                self._raising = ()

    def issue_together(self, launches: list[KernelLaunch]) -> None:
        """At once, as on streams of their own, and to their end."""
        with self.host.lock:
            self._raising = launches
            try:
                for task in self.scheduler.run_together(launches):
                    self._learn(task, on_clock=bool(self.host.timers or self.host.readers))
            finally:
                self._raising = ()

    def copy(self, copy: Copy, stream: Stream, is_async: bool = False) -> None:
        """A copy that touches pageable memory has ended when the call returns, whatever was asked."""
        is_pageable = Kind.PAGEABLE in copy.check()
        if stream.capture or (is_async and not is_pageable):
            self.scheduler.submit(stream, copy)
        else:
            self.scheduler.finish(self.scheduler.mark(stream))
            self.require_alive()
            self.issue(copy, stream)
            if is_async and copy.route == "to_device" and stream.last:  # the program knows only that it is staged
                if stream.last.span and copy.size > library_figures()["measured"]["inline_bytes"]:
                    self.timeline.wait(stream.last.span)
            elif stream.last and copy.route != "device":
                self._learn(stream.last)

    def fill(self, fill: Fill, stream: Stream) -> None:
        fill.check()
        self.scheduler.submit(stream, fill)

    def free(self, address: int, *kinds: Kind) -> None:
        """Waits for the device first."""
        self._wait_for_all()
        self.require_alive()
        self.memory.free(address, *kinds)
        self.host.clock.now_us += library_figures()["measured"]["allocation_us"]

    def synchronize(self, stream: Stream | None = None) -> None:
        """With no stream, the whole device."""
        self.host.clock.now_us += library_figures()["measured"]["bookkeeping_us"]
        if stream:
            self.wait(self.scheduler.mark(stream))
        else:
            self.scheduler.captures.refuse(self.scheduler.captures.streams, Status.CAPTURE_UNSUPPORTED)
            self._wait_for_all()
            self.require_alive()

    def _wait_for_all(self) -> None:
        for task in self.scheduler.finish_all():
            self._learn(task)

    def wait(self, task: Task | None) -> None:
        if task:
            self.scheduler.finish(task)
            self._learn(task)
        self.require_alive()

    def _learn(self, task: Task, on_clock: bool = True) -> None:
        if task.span and on_clock:
            self.timeline.wait(task.span)
            self.predictor.dependents.interrupt(task.stream)
        for observer in self.host.observers:
            observer.waited(task)

    def is_busy(self, task: Task | None) -> bool:
        """A program that keeps asking, and issues nothing meanwhile, is waiting: then it is time to finish the task.

        A timer is always waited for. The host's own code takes no time here, so one that a program can count on having
        ended may seem not to have.
        """
        if task is None:
            return False
        has_ended = task.is_done and (not task.span or task.is_timestamp or self.timeline.has_ended(task.span))
        if has_ended and not any(each.delays(task) for each in self.host.observers):
            return False
        is_repeated = task.asked_us == self.host.clock.now_us
        task.queries, task.asked_us = task.queries * is_repeated + 1, self.host.clock.now_us
        return task.queries <= _PATIENT_QUERIES

    def has_run(self, task: Task | None) -> bool:
        """For a library's own thread, which must neither wait nor move the host's clock."""
        if task and task.is_done and any(each.delays(task) for each in self.host.observers):
            task.queries += 1
            if task.queries < _WATCHDOG_QUERIES:
                return False
            self._learn(task, on_clock=False)
        return task is None or task.is_done

    def wait_for_event(self, event: Event) -> None:
        require(event.capture is None, Status.CAPTURED_EVENT)
        self.wait(event.task)

    def elapsed_ms(self, start: Event, end: Event) -> float:
        spans = []
        for event in (start, end):
            self.wait_for_event(event)
            if event.task is None or event.flags & DISABLE_TIMING:
                raise CudaError(Status.INVALID_HANDLE, "an event was never recorded, or has timing disabled")
            if event.task.span is None:
                raise Error("an event's time is read by code that was loaded after the event was made; load it first")
            spans.append(event.task.span)
        if unknown := spans[1].unknown[len(spans[0].unknown) :]:
            raise UnknownTime(unknown[0])
        return (self.timeline.wait(spans[1]) - self.timeline.wait(spans[0])) / 1000

    def reset(self, kept: Container[int] = ()) -> None:
        """The allocations at `kept` outlive it."""
        self._wait_for_all()
        self.scheduler.captures.abandon()
        self.memory.release_all(kept)
        self.device.reset()
        self.sticky, self.is_fault_known = Status.SUCCESS, False

    def _execute(self, tasks: Sequence[Task]) -> None:
        for task in tasks if self.host.options.shapes_only else ():
            if isinstance(task.work, KernelLaunch):
                self.skipping.name_the_steering(task.work)
        if self.host.keeps_time:
            if len(tasks) > 1:
                self.predictor.expect([task.work for task in tasks if isinstance(task.work, KernelLaunch)])
            for task in tasks:
                self._time(task)
        works = [task.work for task in tasks if task.work]
        if not works or self.sticky:
            return
        try:
            self._run(tasks, works)
        except Exception as error:
            if works == self._raising:
                raise
            self._fail(works[0], error)
        finally:
            for task in tasks:
                for observer in self.host.observers:
                    observer.executed(task)

    def _run(self, tasks: Sequence[Task], works: list[Work]) -> None:
        launches = [work for work in works if isinstance(work, KernelLaunch)]
        if launches:
            pointers.flush_output()
        if isinstance(works[0], HostFunction) or any(each.execute(tasks) for each in self.host.observers):
            return
        if launches and tasks[0].trial is not None and not self.host.options.runs_trials:
            # Only a trial that updates its argument leaves a trace on a GPU, and one such trial shows that.
            last, self._tried = self._tried, (launches[0].name, launches[0].params)
            if self.host.options.shapes_only or last == self._tried or not launches[0].updates_argument:
                return
        if self.host.options.shapes_only and sum(map(self.skipping.stands_in_for, works)):
            return
        if len(works) > 1:
            run_together(launches)
        elif launches and self.host.options.shapes_only:
            self.skipping.with_indices_in_range(launches[0], launches[0].run)
        else:
            works[0].run()

    def advise(self, fault: KernelFault, work: Work) -> None:
        """Adds the command's option for overruns to a fault that lies just behind a caching allocator's tensor."""
        option, is_overrun = self.host.options.overrun_option, re.search("past (the|its) end", str(fault))
        if not (option and is_overrun and fault.kind == "out-of-bounds" and isinstance(work, KernelLaunch)):
            return
        tensors = (each for each in work.allocations if getattr(each.owner, "blocks", None) is not None)
        if any(each.start <= (fault.address or 0) < each.end + MAX_OVERRUN_BYTES for each in tensors):
            mend = f"to get past it in a kernel that you cannot mend, pass {option} BYTES"
            fault.args = (f"{fault}\n  a GPU may let this pass; {mend}",)

    def _fail(self, work: Work, error: Exception) -> None:
        pointers.flush_output()
        if isinstance(error, KernelFault):
            self.sticky = status_of(error)
            self.advise(error, work)
            print_error(_in_cudas_terms(str(error)))
            if isinstance(work, KernelLaunch) and error.kind == "trap" and work.lacks_grid_barrier:
                self.host.notice("grid.sync() traps unless the kernel was launched by cudaLaunchCooperativeKernel")
        else:
            self.sticky = Status.ILLEGAL_ADDRESS if isinstance(error, CudaError) else Status.LAUNCH_FAILED
            print_error(f"{work.name} failed in its stream: {error}")

    def _time(self, task: Task) -> None:
        work, stream, timeline = task.work, task.stream, self.timeline
        span = task.span = Span(work, stream.number, (), task.issued_us, stream.priority, task.trial)
        span.is_replayed = task.node is not None
        if task.is_timestamp:
            span.costs = [Cost(timeline.spec.launch.event_us, kernels=0)]
        elif not (work or task.node) and any(each.node for each in task.after):  # the end of a graph
            span.costs = [Cost(library_figures()["measured"]["graph_us"], kernels=0)]
        after = [each.span for each in task.after if each.span and each.stream.device == stream.device]
        if elsewhere := [each for each in task.after if each.stream.device != stream.device]:
            span.issued_us = self.ready_us(task, elsewhere)
        if isinstance(work, KernelLaunch):
            if not self.sticky and (self.host.timers or is_chosen(work.name, self.host.options.kernels)):
                span.costs = self._predict(task, work, span, after)
        else:
            self.predictor.dependents.interrupt(stream)
            if work:
                reads = work.reads
                span.costs = work.costs(timeline.spec, timeline.l2.bytes_of(reads))
                timeline.l2.touch([*reads, *work.writes])
        if self.host.options.keeps_time and timeline.wait not in self.host.finishers:
            self.host.finishers += [self.scheduler.finish_all, timeline.wait]
        for observer in self.host.observers:
            observer.scheduled(task, self.device, timeline.spec)
        timeline.add(span, after)

    def _predict(self, task: Task, launch: KernelLaunch, span: Span, after: list[Span]) -> list[Cost]:
        prediction = self.predictor.predict(launch, task.stream)
        for observer in self.host.observers:
            observer.predicted(task, prediction)
        if prediction.cost:
            span.overlap_us = prediction.overlap_us
            return [prediction.cost]
        if isinstance(prediction.error, KernelFault) and task.trial is not None and not self.host.options.runs_trials:
            raise prediction.error
        earlier = max((each.unknown for each in after), key=len, default=())
        span.unknown = (*earlier, f"the time of {launch.name} cannot be predicted: {prediction.error}")
        return []

    def _place(self, span: Span) -> None:
        self.host.issues[threading.get_ident()] += 1
        for observer in self.host.observers:
            observer.placed(span)

    def _tell_of_memory(self, region: Region, start: int, size: int, is_new: bool) -> None:
        if is_new and start == region.start:
            self.effort.hold(self.memory.used_bytes + size * (region.blocks is None))
        for observer in self.host.observers:
            (observer.allocated if is_new else observer.freed)(region, start, size)
