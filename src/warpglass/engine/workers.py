"""Spreads the clusters of launches in flight over host threads.

A cluster stays on the thread that admitted it. Native code runs in slices of a few milliseconds without the GIL, and
between slices a thread serves host calls, admits more clusters when its own are all waiting, and notices Ctrl-C.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import NamedTuple

from warpglass.engine import faults, services
from warpglass.engine.deadlock import Watch, explain_deadlock
from warpglass.engine.launch import Launch, Resident
from warpglass.engine.native.state import Status
from warpglass.engine.threads import Pool
from warpglass.errors import KernelFault

_FIRST_SLICE = 1 << 19  # a launch that ends within it wakes no other thread
_SLICE = 1 << 24
MAX_THREADS = 1024
_IDLE_SECONDS = 0.001


@cache
def _pool() -> Pool:
    return Pool(MAX_THREADS, thread_name_prefix="warpglass")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run(launches: Sequence[Launch], threads: int) -> None:
    """Run launches together to their end. One may poll for what another writes."""
    if len(launches) == 1 and launches[0].beside:
        launches = [*launches, *launches[0].beside]
    begun = _begin_alone(launches)
    if begun and begun.status is Status.DONE:
        begun.resident.launch.retire(begun.resident)
        return
    flight = _Flight(launches, 1 if any(launch.pump for launch in launches) else threads)
    try:
        flight.lead(begun)
    finally:
        for launch in launches:
            launch.flush_output()


class _Begun(NamedTuple):
    resident: Resident
    status: Status


def _begin_alone(launches: Sequence[Launch]) -> _Begun | None:
    """A small launch ends within its first slice, which costs less than setting up a flight."""
    if len(launches) != 1 or launches[0].abreast or (resident := launches[0].admit()) is None:
        return None
    return _Begun(resident, resident.run(_FIRST_SLICE))


class _Flight:
    def __init__(self, launches: Sequence[Launch], threads: int) -> None:
        self.launches, self.threads = launches, threads
        self.watch = Watch(any(launch.program.polls_memory for launch in launches))
        self.stopped = False
        self.errors: list[BaseException] = []
        self._helpers: list[Future[None]] = []

    def lead(self, begun: _Begun | None) -> None:
        leader = _Worker(self)
        try:
            if abreast := max(launch.abreast for launch in self.launches):
                leader.keep_abreast(abreast)
            elif leader.adopt(begun) if begun else leader.take_turn(_FIRST_SLICE):
                others = min(self.threads - 1, sum(launch.unstarted for launch in self.launches))
                for _ in range(others):
                    self._helpers.append(_pool().submit(_Worker(self).work))
            leader.work()
            wait(self._helpers)
        finally:
            self.stopped = True
            _wait_through_interrupts(self._helpers)
        if self.errors:
            raise min(self.errors, key=_precedence)
        if self.watch.deadlocked:
            raise explain_deadlock(self.watch.deadlocked)


def _precedence(error: BaseException) -> tuple[int, ...]:
    """Where several threads fault at once, the first block speaks."""
    return error.block[::-1] if isinstance(error, KernelFault) and error.block else ()


def _wait_through_interrupts(helpers: Sequence[Future[None]]) -> None:
    """Until they stop, they may be writing to the caller's arrays."""
    while not all(helper.done() for helper in helpers):
        try:
            wait(helpers)
        except KeyboardInterrupt:
            continue


class _Worker:
    def __init__(self, flight: _Flight) -> None:
        self._flight = flight
        self._residents: list[Resident] = []
        flight.watch.join(self)

    def work(self) -> None:
        try:
            while self.take_turn(_SLICE):
                pass
        except Exception as error:
            self._fail(error)
        finally:
            self._flight.watch.leave(self)

    def keep_abreast(self, clusters: int) -> None:
        """Runs so many clusters in turns that start short, so that they share out a queue of work as a GPU's do."""
        self._admit(clusters)
        turn = 1
        while turn * turn < _SLICE and self.take_turn(turn * turn):
            turn += 1

    def adopt(self, begun: _Begun) -> bool:
        """Gives whether there is more to do."""
        self._residents.append(begun.resident)
        self._serve(*begun)
        return not self._flight.stopped

    def _fail(self, error: BaseException) -> None:
        self._flight.errors.append(error)
        self._flight.stopped = True

    def take_turn(self, work: int) -> bool:
        """Give each resident a slice. Gives whether there is more to do."""
        flight = self._flight
        if flight.stopped or flight.watch.deadlocked or not (self._residents or self._admit(1)):
            return False
        epoch, all_waiting, changed = flight.watch.epoch, True, False
        for resident in list(self._residents):
            cluster, status = resident.state.index, resident.run(work)
            self._serve(resident, status)
            if flight.stopped:
                return False
            changed |= bool(resident.state.changed) or status is not Status.WAITING
            resident.state.changed = 0
            # A long polling loop with a barrier in it uses up a slice before it counts as waiting.
            has_polled = status is Status.BUSY and resident.state.polls != 0 and resident.state.index == cluster
            all_waiting &= status is Status.WAITING or has_polled
        if all_waiting and flight.watch.polls_memory and self._admit(len(self._residents)):
            changed = True
        if changed:
            flight.watch.note_change()
        elif flight.watch.is_stuck(self, self._residents, epoch):
            time.sleep(_IDLE_SECONDS)
        return bool(self._residents) or any(launch.unstarted for launch in flight.launches)

    def _serve(self, resident: Resident, status: Status) -> None:
        if status is Status.DONE:
            self._residents.remove(resident)
            resident.launch.retire(resident)
            if resident.launch.beside and resident.launch.is_over:
                self._flight.stopped = True
        elif status is Status.FAULT:
            self._fail(faults.native_fault(resident))
        elif status is Status.HOST_CALL:
            services.serve(resident)
        elif status is Status.HOT and (fuser := resident.launch.executable.fuser):
            fuser.sample(resident.state.note)

    def _admit(self, count: int) -> bool:
        """Up to `count` clusters of the first launch that has any; of every launch, when those here are waiting."""
        before = len(self._residents)
        for launch in self._flight.launches:
            for _ in range(count):
                if (resident := launch.admit()) is None:
                    break
                self._residents.append(resident)
            if self._residents and not before:
                break
        return len(self._residents) > before
