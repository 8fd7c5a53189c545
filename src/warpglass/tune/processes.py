"""Worker processes on this machine, which never outlive their parent.

They are loky's. Unlike multiprocessing's, those do not run the parent's main script again.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import cloudpickle

from warpglass.errors import Error

_IDLE_SECONDS = 60
_LONGEST_WAIT_SECONDS = 2_000_000  # what poll(2) can count in milliseconds
_LOG_TAIL_BYTES = 600

_scratch: str | None = None  # in a worker, a folder that its parent removes, since the worker is killed in the end


class Unfinished(Error):
    """A failure that may not come again, such as a crash, and so is not saved."""


class Died(Unfinished):
    """A child ended before it had answered."""


def describe_exit(status: int) -> str:
    return f"its process ended {f'by signal {-status}' if status < 0 else f'with status {status}'}"


def pack(value: Any) -> bytes:
    """Lambdas and a notebook's functions travel too."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise Error(
            f"a function cannot be sent to other processes: {error}; let it make such objects itself, "
            "rather than refer to ones outside it"
        ) from None


def start_worker(lifeline: Any, scratch: str) -> None:
    """A worker's first call. It prints to standard error, and ends when the pipe `lifeline` closes."""

    def watch() -> NoReturn:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        _end(scratch)

    global _scratch
    _scratch = scratch
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    multiprocessing.current_process().daemon = False  # so that a script may start processes
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=watch, daemon=True).start()


def _end(scratch: str) -> NoReturn:
    """Without a script's exit handlers or its threads, and with no process or file left behind."""
    _kill_descendants(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _kill_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                descendant.kill()


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


class Channel:
    """The end of a `Child`'s pipe that lies in the child."""

    def __init__(self, pipe: Any, folder: str) -> None:
        self._pipe, self._folder = pipe, folder

    def receive(self) -> Any:
        """A Dask worker never says that a sweep is over, so a long silence ends the process."""
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll(_IDLE_SECONDS):
                return self._pipe.recv()
        return self.end()

    def send(self, answer: Any) -> None:
        flush_output()
        try:
            self._pipe.send(answer)
        except OSError:
            self.end()

    def end(self) -> NoReturn:
        _end(self._folder)


def _main(serve: bytes, pipe: Any, lifeline: Any, folder: str) -> None:
    channel, tempfile.tempdir = Channel(pipe, folder), folder
    os.dup2(os.open(os.path.join(folder, "log"), os.O_WRONLY | os.O_APPEND), 2)
    start_worker(lifeline, folder)
    pickle.loads(serve)(channel)
    channel.end()


class Child:
    """A process that answers questions from within one call of `serve`, which no task of a pool could.

    Its output and its temporary files go to a folder that whichever side ends it removes.
    """

    def __init__(self, serve: Callable[[Channel], None]) -> None:
        from loky.backend import get_context

        context, packed = get_context("loky"), pack(serve)
        (self._pipe, pipe), (lifeline, self._lifeline) = context.Pipe(), context.Pipe(duplex=False)
        self._folder = tempfile.mkdtemp(prefix="warpglass-", dir=_scratch)
        self._log, self._tail = open(os.path.join(self._folder, "log"), "w+b"), ""  # noqa: SIM115
        self._process = context.Process(target=_main, args=(packed, pipe, lifeline, self._folder), daemon=True)
        multiprocessing.current_process().daemon = False  # A Dask worker is one, and may then have no child.
        with pipe, lifeline:
            self._process.start()

    def log_tail(self) -> str:
        if not self._log.closed:
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            self._tail = self._log.read().decode(errors="replace").strip()
        return f"\nIts last output:\n{self._tail}" if self._tail else ""

    @property
    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def ask(self, question: Any, seconds: float | None = None) -> Any:
        try:
            self._pipe.send(question)
            if self._pipe.poll(seconds and min(seconds, _LONGEST_WAIT_SECONDS)):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise Died(describe_exit(self.close())) from None
        self.close()
        raise Unfinished(f"it did not finish in {seconds:g} s")

    def close(self) -> int:
        if self.is_alive:
            _kill_descendants(self._process.pid)
            os.kill(self._process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._process.join()
        self.log_tail()
        for each in self._pipe, self._lifeline, self._log:
            each.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        return int(self._process.exitcode)
