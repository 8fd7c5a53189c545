"""Makes this process one of a session's. Nothing is loaded until the program uses a GPU."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from warpglass.errors import Error, install_hint, print_error
from warpglass.frameworks import hooks
from warpglass.programs import clocks, standing_in

if TYPE_CHECKING:
    from warpglass.cuda.server import Server
    from warpglass.programs.session import Session
    from warpglass.runtime.options import Settings

_LAUNCHERS_ERRORS = ("ChildFailedError", "ProcessExitedException")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXTRAS = {"torch": "triton", "triton": "triton"}
_CLOSED_PIPE = 141


@functools.cache
def join() -> None:
    """Python calls this as it starts, so that what it registers for the exit runs last."""
    standing_in.take_share()
    hooks.after_import("warpglass.api.gpu", _observe)
    hooks.install(serve, _settings)
    sys.excepthook = functools.partial(_show_exception, sys.excepthook)
    if os.environ.get(clocks.VARIABLE):
        clocks.install()
    # Once pytest has started, it loads a plugin's package with an importer of its own, which passes by our hooks.
    hooks.after_import("pytest", lambda: importlib.import_module("warpglass.api.gpu"))
    atexit.register(_leave)


def enter(settings: Settings) -> Session:
    """For a process that is already running, such as pytest's. Those that it starts belong to the session too."""
    from warpglass.programs import session, toolkit

    made = session.Session(settings)
    atexit.register(made.close)
    os.environ.update(toolkit.environment(made))
    session.settings.cache_clear()
    toolkit.load()
    join()
    _observe()
    return made


def _settings() -> Settings:
    from warpglass.programs import session

    return session.settings()


def _observe() -> None:
    from warpglass.runtime.host import host

    settings = _settings()
    host.options, host.spec = settings.options, settings.spec if settings.is_forced else None
    host.observers[:] = [make() for make in settings.observers]


def _start() -> Server:
    from warpglass.cuda.runtime.state import Runtime
    from warpglass.cuda.server import Server
    from warpglass.programs import ranks

    if "torch" in sys.modules and not join.cache_info().currsize:  # it is too late to adapt torch, which holds its lock
        _stop("torch has no GPU in a Python that was started with -E, -I or -S; leave the flag out")
        os._exit(1)
    join()
    return Server(Runtime(*ranks.machine(_settings()), _settings().overrun_bytes), _stop)


serve = hooks.Serve(_start)  # the gate calls it with a process's first call of CUDA


def _fail(message: str) -> None:
    from warpglass.programs import session

    if os.path.isdir(os.environ.get(session.VARIABLE, "")):
        session.send(session.Failure(message.partition("\n")[0], message.startswith(_LAUNCHERS_ERRORS)))


def _stop(message: str) -> None:
    print_error(message)
    _fail(message)


def _leave() -> None:
    if runtime := sys.modules.get("warpglass.runtime.host"):
        runtime.host.end()
    if gate := sys.modules.get("warpglass.cuda.gate"):
        gate.close()


def _show_exception(usual: Callable[..., object], kind: type, error: BaseException, _frames: object) -> None:
    """One that nothing has caught. Ours are shown as a message, and any other without our frames."""
    if isinstance(error, BrokenPipeError):
        os._exit(_CLOSED_PIPE)
    if message := explained(error):
        _stop(message)
    elif not isinstance(error, KeyboardInterrupt):
        hide_our_frames(None if sys.flags.dev_mode else error, set())
        usual(kind, error, error.__traceback__)
        if kind.__name__ == "OutOfMemoryError" and hooks.shortages:
            print_error(hooks.shortages[-1])
        _fail(f"{kind.__name__}: {error}")


def explained(error: BaseException) -> str | None:
    """None for an exception that needs its traceback."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if isinstance(error, Error):
        lines = [each.tb_lineno for each in _entries(error) if each.tb_frame.f_code.co_filename == script]
        return f"{error}\n  called from {sys.argv[0]}:{lines[-1]}" if lines else str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f"{sys.argv[0]} imports {error.name}, which is not installed; {install_hint(_EXTRAS[error.name])}"
    return None


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def hide_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept: TracebackType | None = None
    for entry in reversed(_entries(error)):
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    hide_our_frames(error.__cause__, seen)
    hide_our_frames(error.__context__, seen)
