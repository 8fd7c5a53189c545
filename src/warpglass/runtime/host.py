"""The process that drives the GPUs: its lock, its clock, its observers and how it was told to run."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType

from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.observers import Observer
from warpglass.runtime.options import Options
from warpglass.runtime.prediction import ProgressBar
from warpglass.runtime.timeline import Clock, Range
from warpglass.runtime.work import Site

_LIBRARIES = (
    *("warpglass", "triton", "torch", "numpy", "numba", "numba_cuda", "cuda", "cupy"),
    *("threading", "contextlib", "functools", "copy"),
)
_MEMORY_SHARE = 0.8  # of this machine's, that a program may hold without a note
_LONG_FLOPS = 3e12  # about a minute of one core
_MEND = "; if you need only its time and memory, pass --shapes-only"


@functools.cache
def _is_library(module: object) -> bool:
    """Code that a library has generated may belong to no module."""
    return module is None or str(module).partition(".")[0] in _LIBRARIES


def main_frame() -> FrameType | None:
    """A thread with no Python of its own, such as autograd's or OpenMP's, works for the main thread."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


class Lock:
    """Reentrant. The collector is off while it is held: a finalizer that frees GPU memory takes its allocator's
    mutex, whose holder may be waiting for this lock."""

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.RLock())
        self._depth, self._collects = 0, False

    @property
    def is_held(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> None:
        self._condition.acquire()
        if not self._depth:
            self._collects = gc.isenabled()
            gc.disable()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        collects = self._collects and not self._depth
        if collects:
            gc.enable()
        self._condition.release()

    def wait(self, seconds: float | None = None) -> None:
        """Lets other threads in until one calls `notify`."""
        depth, self._depth = self._depth, 0
        if self._collects:
            gc.enable()
        try:
            self._condition.wait(seconds)
        finally:
            self._depth, self._collects = depth, gc.isenabled()
            gc.disable()

    def notify(self) -> None:
        self._condition.notify_all()


class Host:
    """`spec`, if set, is the GPU that a program gets whichever it names. While there are `timers`, the program may yet
    read the time since now; without any, nothing need be predicted."""

    def __init__(self) -> None:
        self.lock, self.clock, self.options = Lock(), Clock(), Options()
        self.observers: list[Observer] = []
        self.spec: GpuSpec | None = None
        self.serves_cuda = False  # whether CUDA's libraries are ours, so that their memory is the host's
        self.is_python = bool(sys.orig_argv)  # or Python only hosts a compiled program
        self.timers: set[object] = set()
        self.issues = Counter[int]()  # how much timed work each thread has issued, or seen to its end
        self.readers = set[int]()  # the threads on which a script has read Python's clocks
        self.ranges: dict[int, Range] = {}  # the open ones, by their handles
        self.trial = ContextVar[str | None]("the configuration that an autotuner is trying", default=None)
        self.progress: ProgressBar | None = None
        self.notices: list[str] = []
        self.finishers: list[Callable[[], object]] = []  # of the GPUs that have work held back or time kept
        self.exit_handlers: list[Callable[[], object]] = []  # which tell other processes that this one exits

    @property
    def keeps_time(self) -> bool:
        return bool(self.timers) or self.options.keeps_time

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self.timers.add(timer := object())
        try:
            yield
        finally:
            self.timers.discard(timer)

    @contextlib.contextmanager
    def observing(self, observer: Observer) -> Iterator[None]:
        self.observers.insert(0, observer)
        try:
            yield
        finally:
            self.observers.remove(observer)

    def site(self, frame: FrameType | None = None) -> Site | None:
        """The innermost line of Python that is the user's, from `frame` or on this thread."""
        frame = frame or sys._getframe(1)
        while frame and _is_library(frame.f_globals.get("__name__")):
            frame = frame.f_back
        return Site(frame.f_code.co_filename, frame.f_lineno) if frame else None

    def sleep(self, time_us: float) -> None:
        with self.lock:
            stretch = Range("time.sleep", self.clock.now_us, is_sleep=True)
            self.clock.now_us += time_us
            for observer in self.observers:
                observer.left(stretch)

    def notice(self, text: str) -> None:
        """Say once where a run differs from one on a GPU."""
        if text not in self.notices:
            self.notices.append(text)
            print(f"warpglass: note: {text}", file=sys.stderr)

    def finish_work(self) -> None:
        """Work that nothing waited for is still run, checked and counted."""
        with self.lock:
            for finish in self.finishers:
                finish()

    def end(self) -> None:
        with self.lock:
            for handler in self.exit_handlers:
                handler()
            self.finish_work()
            for observer in self.observers:
                observer.ended()

    def after_fork(self) -> None:
        """The parent's threads are gone, and its unfinished work is its own."""
        self.lock, self.finishers = Lock(), []


@functools.cache
def _host_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total


class Effort:
    """Says early when a program with real values would outgrow this machine, or take very long on it."""

    def __init__(self, host: Host) -> None:
        self._host, self._flops = host, 0.0

    def hold(self, used_bytes: int) -> None:
        """Memory costs nothing until it is written, so this comes in time."""
        if used_bytes >> 30 and used_bytes > _MEMORY_SHARE * _host_bytes() and not self._host.options.shapes_only:
            self._host.notice(f"the program's GPU memory may not fit this machine's {_host_bytes() >> 30} GiB{_MEND}")

    def expect(self, flops: float) -> None:
        """Before they are computed, with real values."""
        self._flops += flops
        if self._flops > _LONG_FLOPS:
            self._host.notice(f"the program asks for trillions of operations, which take long on a CPU{_MEND}")


host = Host()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=host.after_fork)
