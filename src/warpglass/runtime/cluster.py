"""A process's place among a job's GPUs and ranks, as its launcher's environment tells it."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from warpglass.check.findings import Finding
from warpglass.errors import Error
from warpglass.hardware.spec import GpuSpec
from warpglass.operators import link_domain
from warpglass.runtime.collectives import Member
from warpglass.runtime.host import host
from warpglass.runtime.rendezvous import Store
from warpglass.runtime.work import Site

_GPUS_IN_A_HOST = 8


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def machine_gpus(asked: int | None) -> int:
    """Unless the command says, torchrun's ranks get one each."""
    return asked or max(_number("LOCAL_WORLD_SIZE", 1), 1)


def visible_gpus(count: int) -> list[int]:
    """A lone GPU is always visible, since the variable was then set for some real machine."""
    if count == 1 or (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(range(count))
    found: list[int] = []
    for word in map(str.strip, listed.split(",")):
        if not word.isdecimal() or int(word) >= count or int(word) in found:
            break
        found.append(int(word))
    if not found:
        raise Error(f"CUDA_VISIBLE_DEVICES={listed} names none of the {count} GPUs; list some by number, or unset it")
    return found


def is_failing() -> bool:
    """Whether an exception is ending the process."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return bool(error.code if isinstance(error, SystemExit) else error is not None)


@dataclass
class Cluster:
    """The machine has `gpus`. A job of so many `ranks` has only a few that run: one for each `stride` of them."""

    spec: GpuSpec
    gpus: int
    folder: Path
    site: Callable[[], Site | None]
    stop: Callable[[Finding | str | None], NoReturn]
    ranks: int | None = None
    stride: int = 1

    @functools.cached_property
    def store(self) -> Store:
        made = Store(host, self.folder / "ranks", self.stop)
        host.exit_handlers.append(lambda: made.leave(is_failing()))
        if multiprocessing.parent_process():  # a worker's exception never reaches the top, and a fork skips atexit
            multiprocessing.util.Finalize(None, host.end, exitpriority=0)
        return made

    def number_of(self, slot: int) -> int:
        """Among the whole job's GPUs."""
        if self.ranks:
            return _number("RANK", 0)
        return slot + _number("GROUP_RANK", 0) * max(self.gpus, min(link_domain(self.spec), _GPUS_IN_A_HOST))

    def member(self, gpu: int, is_alone: bool) -> Member:
        """`is_alone` says that the process has no rank on another GPU."""
        registration = self.store.registrations.get(os.getpid())
        rank = registration.rank if registration else os.environ.get("RANK")
        name = f"rank {rank}" if is_alone and rank is not None else None
        return Member(os.getpid(), self.number_of(gpu), name)

    def layout(self, rank: int, size: int, listed: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """The GPUs of a new group's ranks, unless its members are to say, and those of its ranks that really run."""
        if not self.ranks:
            return (), range(size)
        gpus = listed or range(size)
        if len(gpus) != size:
            raise Error(f"--ranks cannot tell which ranks of the job form this communicator of {size}")
        return gpus, [at for at, gpu in enumerate(gpus) if at == rank or gpu % self.stride == 0]
