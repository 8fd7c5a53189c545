"""Lets a script read predicted time from Python's clocks. Libraries keep the real ones, for their time-outs.

From one reading to a thread's next, a clock goes on by the host's predicted time if work was issued or waited for
meanwhile. Else it goes on by the real time, so that a loop which waits for a deadline ends, and the host's own work can
be timed.
"""

from __future__ import annotations

import functools
import os
import site
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from warpglass.frameworks.hooks import after_import

if TYPE_CHECKING:
    from warpglass.runtime.host import Host

VARIABLE = "WARPGLASS_CLOCKS"

_BENCHMARKS = ("timeit", "torch.utils.benchmark.")
_real_ns, _real_sleep = time.perf_counter_ns, time.sleep
_hosts: list[Host] = []
_latest_lag_ns = 0


class _Lag(threading.local):
    """How far a thread's clocks are behind the real ones."""

    def __init__(self) -> None:
        self._lag_ns, self._last, self.slept_ns = _latest_lag_ns, self._now(), 0

    def _now(self) -> tuple[int, int, int]:
        if not _hosts:
            return _real_ns(), 0, 0
        return _real_ns(), round(_hosts[0].clock.now_us * 1e3), sum([*_hosts[0].issues.values()])

    def read_ns(self) -> int:
        """On the scale of `perf_counter_ns`."""
        global _latest_lag_ns
        now = self._now()
        real, predicted, issued = (new - old for new, old in zip(now, self._last, strict=True))
        is_watching = threading.current_thread() is not threading.main_thread() and not _has_issued()
        if not is_watching:
            self._lag_ns += real - max(predicted, self.slept_ns if issued else real)
            _latest_lag_ns = self._lag_ns
        self._last, self.slept_ns = now, 0
        return now[0] - self._lag_ns


_lag = _Lag()


def _has_issued() -> bool:
    return bool(_hosts) and threading.get_ident() in _hosts[0].issues


@functools.cache
def _is_script(code_file: str, module_file: str, module: str) -> bool:
    """It is the user's own code, the package that `python -m` runs, or a benchmark's."""
    package, main = module.partition(".")[0], getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    if package in ("__main__", main.partition(".")[0]) or module.startswith(_BENCHMARKS) or code_file == "<timeit-src>":
        return package != "warpglass"
    folders = os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()
    return package != "warpglass" and not module_file.startswith(tuple(each + os.sep for each in folders))


class _Function:
    """Like the built-in that it replaces, it does not become a method of a class that holds it."""

    def __init__(self, name: str, for_scripts: Callable[..., object]) -> None:
        self._real, self._for_scripts = getattr(time, name), for_scripts
        functools.update_wrapper(self, self._real)
        setattr(time, name, self)

    def __call__(self, *args: object) -> object:
        caller = sys._getframe().f_back
        names = caller.f_globals if caller else {}
        if caller and _is_script(caller.f_code.co_filename, str(names.get("__file__")), str(names.get("__name__"))):
            return self._for_scripts(*args)
        return self._real(*args)

    vars(__call__)["_torchdynamo_disable"] = True  # a graph breaks at a clock, as it does at the real one

    def __reduce__(self) -> str:
        return str(self._real.__name__)


def _sleep(seconds: float) -> None:
    """It is on the timeline if this thread drives a GPU."""
    _real_sleep(seconds)
    _lag.slept_ns += round(seconds * 1e9)
    if _has_issued():
        _hosts[0].sleep(seconds * 1e6)


def install() -> None:
    def connect() -> None:
        _hosts.append(sys.modules["warpglass.runtime.host"].host)
        _hosts[0].readers = readers

    def read(base_ns: int, is_float: bool) -> float:
        readers.add(threading.get_ident())
        ns = base_ns + _lag.read_ns()
        return ns / 1e9 if is_float else ns

    readers = set[int]()
    after_import("warpglass.runtime.host", connect)
    for name in ("perf_counter", "monotonic", "time"):
        base_ns = getattr(time, f"{name}_ns")() - _real_ns()
        _Function(name, functools.partial(read, base_ns, True))
        _Function(f"{name}_ns", functools.partial(read, base_ns, False))
    _Function("sleep", _sleep)
