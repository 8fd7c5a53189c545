"""The order in which the work of streams and graphs runs.

Work runs as soon as what it depends on has ended, which is one order that a GPU could take. A kernel that polls memory
is held back until something waits for it, and then runs together with all others that are held: so it sees what the
host or another stream did in the meantime. Host functions run on threads of their own. A collective ends only when
all its ranks have come to it.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from warpglass.engine.children import TAIL_LAUNCH
from warpglass.hardware.operators import library_figures
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.graphs import Conditional, Form, Graph, Node
from warpglass.runtime.host import Host
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.rendezvous import Store
from warpglass.runtime.status import Status, require
from warpglass.runtime.tasks import INTERPROCESS, NON_BLOCKING, Captures, Event, Stream, Task
from warpglass.runtime.work import HostFunction, NodeType, Work

_HELD_TASKS = 256  # beyond it the host waits, as it does for a GPU
_IDLE_SECONDS, _POLL_SECONDS = 1.0, 0.01


class CollectiveWork(Work):
    """Work that other ranks take part in."""

    is_repeatable = False
    store: Store

    def enqueue(self, task: Task) -> list[Task]:
        """In the host's order. Gives what else it must follow."""
        raise NotImplementedError

    def meet(self, task: Task) -> bool:
        """Once all that it follows has ended, until this gives True, which says that it can be run."""
        raise NotImplementedError


class Scheduler:
    """Of one GPU. `execute` runs one task, or several launches at once. Hold the host's lock through each call."""

    def __init__(self, host: Host, spec: GpuSpec, device: int, execute: Callable[[Sequence[Task]], None]) -> None:
        self._host, self._spec, self._device, self._execute = host, spec, device, execute
        self.legacy, self.captures = Stream(device), Captures()
        self.pending: list[Task] = []
        self.has_side_streams = False
        self.machine = [self]  # of all the process's GPUs, whose streams may wait for one another
        self._numbers = itertools.count(1)
        self._blocking_tasks: dict[Stream, Task] = {}  # since the legacy stream's last
        self._unawaited: dict[Stream, Task] = {}  # since the whole device was last waited for
        self._launches = WeakKeyDictionary[Graph, Task]()  # a graph never runs beside itself
        self._joins: dict[Task, Task] = {}  # for each task that may give rise to others, the point after them all
        self._is_watched = False
        self._last_call = 0.0

    def create_stream(self, flags: int = 0, priority: int = 0) -> Stream:
        self.has_side_streams = True
        return Stream(self._device, next(self._numbers), flags, priority)

    def submit(
        self, stream: Stream, work: Work | Graph | None, parameters: object = None, kind: NodeType | None = None
    ) -> Task | None:
        """A capture makes a node of it, and no task. `parameters` is what the program described that node with."""
        if isinstance(work, Work) and self._host.observers:
            work.site = self._host.site()
        if stream.capture:
            require(stream.capture.is_valid, Status.CAPTURE_INVALIDATED)
            kind = kind or (work.kind if isinstance(work, Work) else NodeType.GRAPH)
            stream.dependencies = [stream.capture.graph.add(kind, work, stream.dependencies, parameters)]
            if isinstance(work, Work):
                for observer in self._host.observers:
                    observer.captured(work)
            return None
        if work and self._host.keeps_time:
            self._host.issues[threading.get_ident()] += 1
            self._host.clock.now_us += work.host_us(self._spec)
        return self._append(stream, work)

    def run_together(self, launches: Sequence[KernelLaunch]) -> list[Task]:
        """After all other work."""
        before, tasks = self.finish_all(), dict[KernelLaunch, Task]()
        for launch in launches:
            launch.site = self._host.site()
            earlier = tasks[launch.after] if launch.after else None
            stream = earlier.stream if earlier else Stream(self._device, next(self._numbers), NON_BLOCKING)
            tasks[launch] = self._queue(launch, stream, [earlier] if earlier else before)
        try:
            self._run(list(tasks.values()))
        finally:
            self._advance()
        return list(tasks.values())

    def _append(
        self, stream: Stream, work: Work | Graph | None, others: Iterable[Task | None] = (), stamps: bool = False
    ) -> Task:
        after = [stream.last, *others, self._launches.get(work) if isinstance(work, Graph) else None]
        is_blocking = not stream.flags & NON_BLOCKING
        if stream is self.legacy:
            self.captures.refuse_legacy()
            after += self._blocking_tasks.values()
            self._blocking_tasks.clear()
        elif is_blocking:
            after.append(self.legacy.last)
        task = self._queue(work, stream, [each for each in after if each])
        stream.last = self._unawaited[stream] = task
        task.is_timestamp = stamps
        if isinstance(work, Graph):
            self._launches[work] = task
        if is_blocking and stream is not self.legacy:
            self._blocking_tasks[stream] = task
        if task.is_ready or isinstance(work, Graph):
            self._advance()
        if len(self.pending) > _HELD_TASKS:
            self._release()
        if self.pending:
            self._watch()
        return task

    def _queue(
        self,
        work: Work | Graph | None,
        stream: Stream,
        after: list[Task],
        node: Node | None = None,
        parent: Task | None = None,
    ) -> Task:
        if isinstance(work, Graph):
            tasks: dict[Node, Task] = {}
            begun = [self._queue(work.prologue, stream, after)] if work.conditions else after
            for each in work.in_order():
                tasks[each] = self._queue_node(each, stream, [tasks[earlier] for earlier in each.after] or begun)
            work, after = None, [*after, *tasks.values()]
        host = self._host
        self.pending.append(task := Task(work, stream, after, host.clock.now_us, node, host.trial.get(), parent=parent))
        if isinstance(work, CollectiveWork):
            task.after = [*after, *work.enqueue(task)]
        for observer in host.observers:
            observer.issued(task)
        is_parent = isinstance(work, KernelLaunch) and work.kernel.program.uses_device_runtime
        if is_parent or (isinstance(work, Conditional) and not parent):
            self._joins[task] = self._queue(None, stream, [task])
        return self._joins.get(task, task)

    def _adopt(self, parent: Task, work: Work | None) -> None:
        """A kernel has ended when those that it launched have, and a conditional node when its body has."""
        join, count, last = self._joins.pop(parent), len(self.pending), dict[object, Task]()
        if isinstance(work, KernelLaunch):
            children = work.take_children()
            for child, stream in children.launched:
                key = None if children.waits_for_events else stream
                after = list(last.values()) if stream == TAIL_LAUNCH else [last[key]] if key in last else []
                last[key] = self._queue(child, parent.stream, after or [parent], parent=parent)
        elif isinstance(work, Conditional) and work.chosen:
            last[None], work.chosen = self._queue(work.chosen, parent.stream, [parent]), None
            if work.form is Form.WHILE:
                last[None] = self._queue(work, parent.stream, [last[None]], parent.node, parent)
                self._joins[last[None]] = join
        join.after = [parent, *last.values()]
        for observer in self._host.observers:
            observer.extended(join)
        at = next(index for index in reversed(range(count)) if self.pending[index] is join)
        self.pending[at:] = [*self.pending[count:], *self.pending[at:count]]

    def _queue_node(self, node: Node, stream: Stream, after: list[Task]) -> Task:
        event = node.parameters
        if not isinstance(event, Event):
            return self._queue(node.work if node.is_enabled else None, stream, after, node)
        if node.type is NodeType.WAIT_EVENT:
            return self._queue(None, stream, [*after, *filter(None, [event.task])], node)
        self._start_timer(event)
        event.task = self._queue(None, stream, after, node)
        return event.task

    def holds(self, work: Work | None) -> bool:
        """With one stream, Python code wants a kernel's fault at its launch."""
        return isinstance(work, KernelLaunch) and work.polls and (self.has_side_streams or not work.raises)

    def _advance(self) -> None:
        """A task comes after all that it depends on, so one pass is enough."""
        try:
            for task in self.pending:
                if task.is_done or task.is_running or not task.is_ready or self.holds(task.work):
                    continue
                if isinstance(task.work, CollectiveWork) and not task.work.meet(task):
                    continue
                if isinstance(task.work, HostFunction):
                    task.is_running = True
                    call = partial(self._call, task, task.work)
                    threading.Thread(target=call, name=task.work.name, daemon=True).start()
                else:
                    self._run([task])
        finally:
            self.pending = [task for task in self.pending if not task.is_done]

    def _call(self, task: Task, function: HostFunction) -> None:
        function.run()
        with self._host.lock:
            self._run([task])
            self._advance()
            self._host.lock.notify()

    def _run(self, tasks: list[Task]) -> None:
        parents = [(task, task.work) for task in tasks if task in self._joins]
        for _, work in parents:
            if isinstance(work, KernelLaunch):
                work.expect_children()
        for task in tasks:
            task.is_running = True
        try:
            self._execute(tasks)
        finally:
            for task in tasks:
                task.is_done, task.work, task.after = True, None, ()
                task.parent = None
            for task, work in parents:
                self._adopt(task, work)

    def _release(self) -> bool:
        """Runs the kernels that are held, and gives whether there were any."""
        if held := [each for each in self.pending if each.is_ready and not each.is_running and self.holds(each.work)]:
            self._run(held)
            self._advance()
        return bool(held)

    def _watch(self) -> None:
        self._last_call = time.monotonic()
        if self.finish_all not in self._host.finishers:
            self._host.finishers.append(self.finish_all)
        if not self._is_watched:
            self._is_watched = True
            threading.Thread(target=self._release_when_idle, daemon=True).start()

    def _release_when_idle(self) -> None:
        """A host that issues nothing may be polling memory that a held kernel will write."""
        with self._host.lock:
            while self.pending:
                self._host.lock.wait(_POLL_SECONDS if self._store() else _IDLE_SECONDS / 4)
                self.progress()
                if time.monotonic() > self._last_call + _IDLE_SECONDS and self._release():
                    self._host.lock.notify()
            self._is_watched = False

    def progress(self) -> None:
        """Runs what has become ready through other GPUs and ranks."""
        before = None
        while before != (before := sum(len(each.pending) for each in self.machine)):
            for each in self.machine:
                each._advance()

    def _store(self) -> Store | None:
        works = (task.work for each in self.machine for task in each.pending)
        return next((work.store for work in works if isinstance(work, CollectiveWork)), None)

    def _is_calling_host(self) -> bool:
        return any(task.is_running for each in self.machine for task in each.pending)

    def wait_for_ranks(self, store: Store, is_over: Callable[[], bool], timeout: float | None = None) -> None:
        def has_ended() -> bool:
            self.progress()
            while timeout is None and not is_over():
                if self._is_calling_host():
                    self._host.lock.wait(_POLL_SECONDS)
                elif not any(each._release() for each in self.machine):
                    break
                self.progress()
            return is_over()

        store.wait(has_ended, timeout)

    def finish(self, task: Task) -> None:
        self._advance()
        while not task.is_done:
            if store := self._store():
                self.wait_for_ranks(store, lambda: task.is_done)
            # A held kernel may be polling for what a host function is about to write.
            elif self._is_calling_host() or not any(each._release() for each in self.machine):
                self.progress()
                if not task.is_done:
                    self._host.lock.wait(_IDLE_SECONDS)
            self.progress()

    def finish_all(self) -> list[Task]:
        """Gives the last task of each stream that has had work since the last call."""
        last = list(self._unawaited.values())
        self._unawaited.clear()
        for task in last:
            self.finish(task)
        return last

    def mark(self, stream: Stream) -> Task:
        """A point after all that the stream has been given."""
        self.captures.refuse([stream], Status.CAPTURE_UNSUPPORTED)
        return self._append(stream, None)

    def record(self, event: Event, stream: Stream) -> None:
        if stream.capture:
            event.capture, event.dependencies, event.task = stream.capture, list(stream.dependencies), None
        else:
            self._start_timer(event)
            untimed_us = library_figures()["measured"]["bookkeeping_us"]
            self._host.clock.now_us += self._spec.launch.event_call_us if event.is_timer else untimed_us
            event.task = self._append(stream, None, stamps=event.is_timer)
            if event.flags & INTERPROCESS:
                self.finish(event.task)

    def _start_timer(self, event: Event) -> None:
        """Time is kept from now until the event is destroyed."""
        event.capture = None
        if event.is_timer:
            self._host.timers.add(event)

    def wait(self, stream: Stream, event: Event) -> None:
        if event.capture:
            require(stream is not self.legacy, Status.CAPTURE_IMPLICIT)
            self.captures.join(stream, event.capture, event.dependencies)
        elif not stream.capture:
            self._append(stream, None, [event.task])
        elif event.task:
            self.captures.refuse([stream], Status.CAPTURE_ISOLATION)
