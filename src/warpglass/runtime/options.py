"""How a command wants a program's work to be run and timed."""

from __future__ import annotations

import fnmatch
import os
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from warpglass.errors import Error

if TYPE_CHECKING:
    from warpglass.hardware.spec import GpuSpec
    from warpglass.runtime.observers import Observer

NUMERICS = ("fast", "exact")
MAX_THREADS = 1024
MAX_OVERRUN_BYTES = 1 << 20
_MOST_GPUS, _MOST_RANKS = 256, 1 << 20


@dataclass(frozen=True)
class Options:
    """`what_if` changes the figures that time is predicted from, and not those that the program sees. `kernels` has
    parts of the names to profile, or patterns. Autotuning throws away what its trials compute, so they run only with
    `runs_trials`."""

    keeps_time: bool = False
    shapes_only: bool = False
    what_if: tuple[str, ...] = ()
    sample: bool = True
    kernels: Sequence[str] = ()
    runs_trials: bool = False
    overrun_option: str = ""  # what the command calls its option for allowing overruns, if it has one


@dataclass(frozen=True)
class Settings:
    """With `is_forced`, a script that names its own GPU gets `spec` all the same.

    Autotuning keeps the `fastest` configuration, or the `first` that fits. `untimed` also launches the others. Kernels
    may touch `overrun_bytes` behind each tensor. Each process that uses a GPU makes its own `observers`.

    The machine has `gpus`, or with None one for each of torchrun's ranks. The processes stand for a job of `ranks`.
    """

    spec: GpuSpec
    numerics: str = "exact"
    threads: int | None = None
    is_forced: bool = False
    autotune: str = "fastest"
    overrun_bytes: int = 0
    is_profiled: bool = False
    options: Options = field(default_factory=Options)
    observers: Sequence[Callable[[], Observer]] = ()
    gpus: int | None = None
    ranks: int | None = None

    def __post_init__(self) -> None:
        for name, count, most in (("GPUs", self.gpus, _MOST_GPUS), ("ranks", self.ranks, _MOST_RANKS)):
            if count is not None:
                checked_count(f"the number of {name}", count, most)
        if self.ranks and not self.options.shapes_only:
            raise Error("--ranks leaves out the other ranks' values; add --shapes-only")
        if not 0 <= (size := self.overrun_bytes) <= MAX_OVERRUN_BYTES:
            raise Error(f"the overrun to allow must be from 0 to {MAX_OVERRUN_BYTES} bytes, not {size}")


def is_chosen(symbol: str, kernels: Sequence[str]) -> bool:
    """With no `kernels`, every one is."""
    if not kernels:
        return True
    from warpglass.toolchain.names import readable_names

    names = (symbol, *readable_names(symbol))
    # A mangled name and a signature hold the parameters' types, which a part of a name should not match.
    plain = [name for name in names[1:] if not name.endswith(")")]
    return any(
        any(wanted in name for name in plain) or wanted in names or fnmatch.filter(plain, wanted) for wanted in kernels
    )


def host_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def checked_count(name: str, value: object, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= high:
        raise Error(f"{name} must be an integer from 1 to {high}, not {reprlib.repr(value)}")
    return value


def checked_threads(threads: int | None) -> int:
    return host_cores() if threads is None else checked_count("threads", threads, MAX_THREADS)
