"""Streams, events, the tasks that put work items in order, and the capture of streams into graphs."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from warpglass.runtime.graphs import Graph, Node
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.timeline import Span
from warpglass.runtime.work import Work

if TYPE_CHECKING:
    from warpglass.check.happens_before import Item

NON_BLOCKING = 1
DISABLE_TIMING, INTERPROCESS = 2, 4
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2

_numbers = itertools.count(1)


@dataclass(eq=False, slots=True)
class Task:
    """One issue of a work item, or with no `work` a mere point in the order, such as an event's.

    `after` holds the tasks that it follows directly. Both are dropped once it is done. `node` is what it replays.
    """

    work: Work | None
    stream: Stream
    after: Sequence[Task]
    issued_us: float
    node: Node | None = None
    trial: str | None = None  # the configuration that an autotuner is trying
    span: Span | None = None  # its place on the timeline, if time was being kept
    item: Item | None = None  # its place in happens-before, if the program is being checked
    parent: Task | None = None  # the kernel that launched it, or a loop's last test
    is_timestamp: bool = False
    is_running: bool = False
    is_done: bool = False
    queries: int = 0  # in a row, at the host's time `asked_us`
    asked_us: float = 0.0
    number: int = field(default_factory=_numbers.__next__)

    @property
    def is_ready(self) -> bool:
        return all(each.is_done for each in self.after)


@dataclass(eq=False)
class Capture:
    origin: Stream
    graph: Graph
    mode: int = GLOBAL_CAPTURE
    is_valid: bool = True
    thread: int = field(default_factory=threading.get_ident)


@dataclass(eq=False)
class Stream:
    """`number` counts a GPU's streams as they are made. The legacy stream's is 0."""

    device: int = 0
    number: int = 0
    flags: int = 0
    priority: int = 0
    last: Task | None = None
    capture: Capture | None = None
    dependencies: list[Node] = field(default_factory=list)  # what the next captured node depends on
    attributes: dict[int, bytes] = field(default_factory=dict)


@dataclass(eq=False)
class Event:
    """Without `may_be_read`, the program has no way to ask for its time."""

    flags: int = 0
    may_be_read: bool = True
    task: Task | None = None
    capture: Capture | None = None
    dependencies: list[Node] = field(default_factory=list)

    @property
    def is_timer(self) -> bool:
        return self.may_be_read and not self.flags & DISABLE_TIMING


class Captures:
    def __init__(self) -> None:
        self.streams: list[Stream] = []

    def begin(self, stream: Stream, mode: int = GLOBAL_CAPTURE, graph: Graph | None = None) -> None:
        require(stream.number, Status.CAPTURE_UNSUPPORTED, "the default stream cannot be captured")
        require(mode <= RELAXED_CAPTURE)
        require(stream.capture is None, Status.ILLEGAL_STATE)
        self._add(stream, Capture(stream, graph or Graph(), mode))

    def _add(self, stream: Stream, capture: Capture) -> None:
        stream.capture, stream.dependencies = capture, []
        self.streams.append(stream)

    def join(self, stream: Stream, capture: Capture, dependencies: list[Node]) -> None:
        """The stream waits for an event that was recorded in a capture."""
        require(capture.origin.capture is capture)
        if stream.capture is None:
            self._add(stream, capture)
        elif stream.capture is not capture:
            self.refuse([stream, capture.origin], Status.CAPTURE_MERGE)
        stream.dependencies = list(dict.fromkeys([*stream.dependencies, *dependencies]))

    def end(self, stream: Stream) -> Graph:
        if (capture := stream.capture) is None:
            raise CudaError(Status.ILLEGAL_STATE)
        require(capture.origin is stream, Status.CAPTURE_UNMATCHED)
        members = [each for each in self.streams if each.capture is capture]
        joined = {*stream.dependencies, *(earlier for earlier, _ in capture.graph.edges())}
        is_joined = all(joined.issuperset(each.dependencies) for each in members)
        for each in members:
            each.capture, each.dependencies = None, []
            self.streams.remove(each)
        require(
            capture.mode == RELAXED_CAPTURE or capture.thread == threading.get_ident(),
            Status.CAPTURE_WRONG_THREAD,
            "a capture that is not relaxed must end in the thread that began it",
        )
        require(capture.is_valid, Status.CAPTURE_INVALIDATED)
        require(is_joined, Status.CAPTURE_UNJOINED, "a stream that was forked in the capture was not joined")
        return capture.graph

    def abandon(self) -> None:
        for stream in self.streams:
            stream.capture, stream.dependencies = None, []
        self.streams.clear()

    @property
    def blocking(self) -> list[Stream]:
        """Those that the legacy stream would have to wait for."""
        return [each for each in self.streams if not each.flags & NON_BLOCKING]

    def refuse_legacy(self) -> None:
        if self.streams:
            self.refuse(self.blocking, Status.CAPTURE_IMPLICIT)

    def refuse_unsafe(self, thread_mode: int) -> None:
        """For a call that a graph cannot hold, such as cudaMalloc, from a thread in that capture mode."""

        def forbids(capture: Capture) -> bool:
            if capture.thread == threading.get_ident():
                return capture.mode != RELAXED_CAPTURE
            return capture.mode == thread_mode == GLOBAL_CAPTURE

        if self.streams and thread_mode != RELAXED_CAPTURE:
            strict = [each for each in self.streams if each.capture and forbids(each.capture)]
            self.refuse(strict, Status.CAPTURE_UNSUPPORTED)

    def refuse(self, streams: Iterable[Stream], status: Status) -> None:
        """If any of these is being captured, which spoils that capture."""
        captures = [stream.capture for stream in streams if stream.capture]
        for capture in captures:
            capture.is_valid = False
        require(not captures, status, "this is not allowed while a stream is being captured")
