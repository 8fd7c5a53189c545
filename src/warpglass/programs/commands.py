"""Runs what a user puts after a verb: a Python script, CUDA sources, or any other command.

Signals reach all its processes, and none of them is left behind.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from warpglass.errors import Error, LoadError, print_error
from warpglass.hardware.spec import GpuSpec
from warpglass.programs import toolkit
from warpglass.programs.session import Failure, Session
from warpglass.runtime.options import Settings
from warpglass.toolchain import recipe

if TYPE_CHECKING:
    import psutil

Output: TypeAlias = Literal["shown", "stderr", "hidden"]

NOT_BUILT = 2

_DEVICE_ONLY_SUFFIXES = (".cuh", ".ptx")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
_SAMPLE_BYTES = 4096
_SIGNALLED = 128
_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36  # of prctl
_FROM_TERMINAL = 0x80  # SI_KERNEL: every process in the foreground has had it
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_WATCHED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
_TICK_SECONDS, _GRACE_SECONDS, _TERMINATION_SECONDS = 0.2, 5.0, 2.0


class Outcome(NamedTuple):
    """`failure` says why the status is not 0."""

    status: int
    is_interrupted: bool = False
    failure: str | None = None


class Command:
    """Making one checks that it can be started."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words, self.name = list(words), words[0]
        self._recipe: recipe.Recipe | None = None
        if self.name.endswith(recipe.SOURCE_SUFFIXES):
            self._recipe, self._arguments = recipe.parse(words)
            for path in (*self._recipe.sources, *self._recipe.objects):
                _start_of(path, "a source file")
        else:
            self._arguments = [*_launcher(self.name), *words[1:]]

    def run(self, settings: Settings, take: Callable[[Any], None], output: Output = "shown") -> Outcome:
        """`take` gets each record of its processes."""
        try:
            command = self._built(self._recipe, settings.spec) if self._recipe else self._arguments
        except LoadError as error:
            print_error(str(error))
            return Outcome(NOT_BUILT, failure=str(error))
        with closing(Session(settings)) as session:
            ending = _supervise(command, os.environ | toolkit.environment(session), output)
            failure, cause = f"it exited with status {ending.status}", None
            first: str | None = None
            for record in session.records():
                if isinstance(record, Failure):
                    first = first or record.message
                    failure, cause = (first, first) if record.is_consequence else (record.message, None)
                else:
                    take(record)
        if cause and ending.status and not (ending.is_interrupted or cause.startswith("ChildFailedError")):
            print_error(f"the first rank to fail did so with: {cause}")
        if ending.failure:
            print_error(failure := ending.failure)
        return ending._replace(failure=failure if ending.status else None)

    def _built(self, sources: recipe.Recipe, spec: GpuSpec) -> list[str]:
        from warpglass.toolchain import programs

        built = programs.build(sources, spec)
        if sources.reports_resources:
            print(programs.resource_report(built, spec), file=sys.stderr)
        host = sys.executable, "-P", "-m", "warpglass.programs.sources"
        return [*host, str(built), self.name, *self._arguments]


def _launcher(name: str) -> list[str]:
    """The words that start a program. A text file that is not executable is a Python script."""
    path = Path(name)
    if _ASSIGNMENT.match(name) and not path.exists():
        return ["env", name]
    if path.suffix.lower() in _DEVICE_ONLY_SUFFIXES:
        raise Error(
            f"{name} is not a whole program; launch its kernels from a Python script, "
            f"with warpglass.GPU().load({name!r})"
        )
    if path.suffix == ".ipynb":  # Python would read its JSON as one expression, and succeed
        raise Error(f"{name} is a notebook; put `jupyter execute` in front of it")
    if not (path.suffix == ".py" or path.is_file() or os.sep in name or name in (os.curdir, os.pardir)):
        return [name]
    start = _start_of(name, "a script or a program")
    if path.suffix != ".py" and start.startswith((b"#!", b"\x7fELF")) and os.access(path, os.X_OK):
        return [os.path.join(os.curdir, name) if os.sep not in name else name]
    if path.suffix == ".sh":
        return [shutil.which("bash") or "sh", name]
    if b"\0" in start:
        raise Error(f"{name} is a binary file that cannot be run; pass a program, or a Python script saved as UTF-8")
    return [sys.executable, name]


def _start_of(path: str, wanted: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_SAMPLE_BYTES) if os.path.isfile(path) else b""
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; pass the path of {wanted}") from None


def _supervise(command: Sequence[str], environment: Mapping[str, str], output: Output) -> Outcome:
    """`output` is what becomes of the command's standard output. The only failure that it gives is a crash."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_SUBREAPER, 1, 0, 0, 0)
    sys.stdout.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)

    def prepare() -> None:
        prctl(_SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        stdout = {"shown": None, "stderr": 2, "hidden": subprocess.DEVNULL}[output]
        try:
            # Descriptors stay open for make's job server and the shell's process substitution.
            child = subprocess.Popen(command, env=environment, stdout=stdout, preexec_fn=prepare, close_fds=False)
        except OSError as error:
            raise Error(f"cannot run {command[0]}: {error.strerror}") from None
        tree = _ProcessTree(child)
        tree.wait()
        tree.end_the_rest()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        prctl(_SET_SUBREAPER, 0, 0, 0, 0)
    if (status := child.returncode) >= 0:
        return Outcome(status, tree.is_interrupted or status == _SIGNALLED + signal.SIGPIPE)
    if tree.is_interrupted or -status in (*_ENDING, signal.SIGPIPE):
        return Outcome(_SIGNALLED - status, is_interrupted=True)
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return Outcome(_SIGNALLED - status, failure=f"the program's host code ended with {name}")


class _ProcessTree:
    """The command's process with its descendants, of which the orphans become this process's children."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        import psutil

        self._child, self._psutil, self.is_interrupted = child, psutil, False
        start = psutil.Process(child.pid).create_time()
        self._older = [each for each in psutil.Process().children() if each.create_time() < start]

    def _living(self) -> list[psutil.Process]:
        """This also reaps the orphans that have ended."""
        living = []
        for root in self._psutil.Process().children():
            with suppress(self._psutil.Error, ChildProcessError):
                if root not in self._older and (root.pid == self._child.pid or not os.waitpid(root.pid, os.WNOHANG)[0]):
                    living += [root, *root.children(recursive=True)]
        return living

    def _send(self, number: int) -> None:
        for process in self._living():
            with suppress(self._psutil.Error):
                process.send_signal(number)

    def _pass_on_signals(self, seconds: float) -> None:
        if (received := signal.sigtimedwait(_WATCHED, seconds)) is None:
            return
        if received.si_signo in _ENDING:
            self.is_interrupted = True
            if received.si_code != _FROM_TERMINAL:
                self._send(received.si_signo)
        elif received.si_signo != signal.SIGCHLD:
            self._child.send_signal(received.si_signo)
        elif received.si_pid != self._child.pid:
            self._living()

    def wait(self) -> None:
        while self._child.poll() is None:
            self._pass_on_signals(_TICK_SECONDS)

    def _outlasts(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (living := self._living()) and time.monotonic() < deadline:
            self._pass_on_signals(_TICK_SECONDS)
        return bool(living)

    def end_the_rest(self) -> None:
        if not self._outlasts(_TERMINATION_SECONDS if self.is_interrupted else _GRACE_SECONDS):
            return
        with suppress(self._psutil.Error):
            names = sorted({each.name() for each in self._living()})
            print_error(f"ending what the command left running: {', '.join(names)}")
        self._send(signal.SIGTERM)
        if self._outlasts(_TERMINATION_SECONDS):
            self._send(signal.SIGKILL)
            self._outlasts(_TERMINATION_SECONDS)
