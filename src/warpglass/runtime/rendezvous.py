"""Where ranks meet: a log to which each process appends, and files of data, in a folder that only the user can open.

Every process reads the whole log in the same order, so all agree on who has arrived where, and on who waits for whom.
"""

from __future__ import annotations

import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from warpglass.check.findings import Finding, Side, finding_at
from warpglass.runtime.host import Host
from warpglass.runtime.pointers import thread_name
from warpglass.runtime.work import Site

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.0002, 0.02
_GRACE_SECONDS = 1.0  # in which another thread of a waiting process may yet arrive
_RESTING_SECONDS = 10.0
_MOST_SIDES = 8


class Arrival(NamedTuple):
    """At the rendezvous `key`, which has so many `slots`. All must agree on the `signature`."""

    key: str
    slot: int
    slots: int
    process: int
    rank: str
    action: str
    signature: str
    site: Site | None
    time_us: float = 0.0
    detail: Any = None

    @property
    def side(self) -> Side:
        return Side(f"is where {self.rank} {self.action}", *(self.site or ("<unknown>", 0)))


class Peer(NamedTuple):
    """`process` is None until the ranks have first met. Meanwhile its rank `in_job` may tell which it is."""

    process: int | None
    rank: str
    in_job: int | None = None


class Registration(NamedTuple):
    """The process is a rank of a job of `size` ranks."""

    process: int
    job: str
    rank: int
    size: int


class _Waiting(NamedTuple):
    """The process does nothing until one of these rendezvous is full. If it `has_timeout`, it may also give up."""

    process: int
    peers: dict[str, dict[int, Peer]]
    has_timeout: bool = False


class _Exit(NamedTuple):
    process: int
    has_failed: bool


class _Stop(NamedTuple):
    process: int
    stopped: frozenset[int]


@dataclass(eq=False)
class Rendezvous:
    key: str
    peers: dict[int, Peer] = field(default_factory=dict)  # known only to those that attend
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    is_full: bool = False


class Store:
    """`stop` ends the process, with a finding, a message or neither. Hold the host's lock through each call."""

    def __init__(self, host: Host, folder: Path, stop: Callable[[Finding | str | None], NoReturn]) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._host, self._stop, self.process = folder, host, stop, os.getpid()
        self._writer = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._reader = (folder / "log").open("rb")
        self._open: dict[str, Rendezvous] = {}
        self._waiting: dict[int, _Waiting] = {}
        self._latest: dict[int, Arrival] = {}
        self.registrations: dict[int, Registration] = {}
        self._exits: dict[int, bool] = {}
        self._stopper: int | None = None
        self.has_failed = False  # then it waits for no other rank
        self._said = _Waiting(self.process, {})
        self._news_at = time.monotonic()
        self._waiters: dict[int, bool] = {}  # this process's threads, and whether each has a timeout
        self._callers: dict[int, tuple[str, float]] = {}  # those that use NCCL: each one's CPU time, and since when

    def _append(self, message: object) -> None:
        os.write(self._writer, pickle.dumps(message))

    def arrive(self, arrival: Arrival, peers: dict[int, Peer]) -> Rendezvous:
        rendezvous = self._open.setdefault(arrival.key, Rendezvous(arrival.key))
        rendezvous.peers = peers
        self._append(arrival)
        return rendezvous

    def register(self, job: str, rank: int, size: int) -> None:
        self._append(Registration(self.process, job, rank, size))
        self.read()

    def _job_of(self, process: int) -> dict[int | None, int]:
        """The process of each rank, once all have registered."""
        own = self.registrations.get(process)
        ranks: dict[int | None, int] = {
            e.rank: e.process for e in self.registrations.values() if own and e.job == own.job
        }
        return ranks if own and len(ranks) == own.size else {}

    def withdraw(self, rendezvous: Rendezvous) -> None:
        rendezvous.peers = {}

    def leave(self, has_failed: bool) -> None:
        self.has_failed |= has_failed
        if os.getpid() == self.process:
            self._append(_Exit(self.process, self.has_failed))

    def read(self) -> None:
        for message in self._news():
            if isinstance(message, Arrival):
                self._note_arrival(message)
            elif isinstance(message, _Waiting):
                self._waiting[message.process] = message
            elif isinstance(message, Registration):
                self.registrations[message.process] = message
            elif isinstance(message, _Exit):
                self._exits[message.process] = message.has_failed
            elif self.process in message.stopped and self._stopper is None:
                self._stopper = message.process

    def _news(self) -> Iterable[Any]:
        while self._reader.peek(1):
            start = self._reader.tell()
            try:
                yield pickle.load(self._reader)
            except (EOFError, pickle.UnpicklingError):
                self._reader.seek(start)
                return

    def _note_arrival(self, arrival: Arrival) -> None:
        rendezvous = self._open.setdefault(arrival.key, Rendezvous(arrival.key))
        rendezvous.arrivals[arrival.slot] = self._latest[arrival.process] = arrival
        if rendezvous.peers:
            self._news_at = time.monotonic()
        if len(rendezvous.arrivals) == arrival.slots:
            rendezvous.is_full = True
            del self._open[arrival.key]

    def is_met(self, rendezvous: Rendezvous) -> bool:
        """Ends the ranks if they disagree."""
        self.read()
        arrivals = sorted(rendezvous.arrivals.values(), key=lambda each: each.slot)
        if len(kinds := {each.signature: each for each in reversed(arrivals)}) > 1:
            distinct = sorted(kinds.values(), key=lambda each: each.slot)
            message = f"The ranks disagree: {', but '.join(f'{each.rank} {each.action}' for each in distinct)}."
            mend = "Make every rank of a group call the same collectives in the same order, with equal sizes and types."
            sides = [each.side for each in (*distinct, *arrivals[:_MOST_SIDES])]
            self._end([each.process for each in arrivals], finding_at("collective", message, mend, sides))
        return rendezvous.is_full

    def _end(self, processes: Iterable[int], cause: Finding | str) -> NoReturn:
        """The first to notice reports it. The others outlive that one, or a launcher would end it too soon."""
        self._append(_Stop(self.process, frozenset((self.process, *processes))))
        self.read()
        if self._stopper == self.process:
            self._stop(cause)
        while self._stopper and _is_alive(self._stopper):
            time.sleep(_LONGEST_SECONDS)
        self._stop(None)

    def wait(self, is_over: Callable[[], bool], timeout: float | None = None) -> None:
        """With a `timeout`, for at most so many seconds, and only while another rank can still move."""
        start, thread = time.monotonic(), _thread()
        self._waiters[thread] = timeout is not None
        try:
            while not is_over():
                self._say_waiting()
                self.read()
                waited = time.monotonic() - start
                if timeout is not None and (waited > timeout or self._stuck(with_timeouts=True)):
                    return
                if time.monotonic() > max(start, self._news_at) + _GRACE_SECONDS:
                    self._end_if_deadlocked()
                self._host.lock.wait(min(_SHORTEST_SECONDS + waited / 8, _LONGEST_SECONDS))
        finally:
            self._waiters.pop(thread, None)
            self._say_waiting()

    def note_caller(self) -> None:
        self._callers[_thread()] = "", 0.0

    def _rests(self, thread: int) -> bool:
        """Whether it has ended, or has not run for so long that it must be waiting for one that waits here."""
        try:
            used = " ".join(Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[11:13])
        except OSError:
            return True
        if used != self._callers[thread][0]:
            self._callers[thread] = used, time.monotonic()
        return time.monotonic() > self._callers[thread][1] + _RESTING_SECONDS

    def _say_waiting(self) -> None:
        is_idle = self._waiters and all(each in self._waiters or self._rests(each) for each in self._callers)
        peers = {key: each.peers for key, each in self._open.items() if each.peers} if is_idle else {}
        if (state := _Waiting(self.process, peers, bool(peers) and any(self._waiters.values()))) != self._said:
            self._append(state)
            self._said = state

    def _missing(self, process: int) -> dict[str, list[Peer]]:
        """Nothing if one of the rendezvous that it waits for has filled."""
        wanted = self._waiting[process].peers if process in self._waiting else {}
        if not all(key in self._open for key in wanted):
            return {}
        job = self._job_of(process)
        return {
            key: [
                peer._replace(process=peer.process or job.get(peer.in_job))
                for slot, peer in peers.items()
                if slot not in self._open[key].arrivals
            ]
            for key, peers in wanted.items()
        }

    def _stuck(self, with_timeouts: bool) -> set[int]:
        """This process and those that it waits for, if none of them can ever move."""
        missing = {
            process: found
            for process, each in self._waiting.items()
            if (with_timeouts or not each.has_timeout) and (found := self._missing(process))
        }

        def never_comes(peer: Peer) -> bool:
            candidates = [peer.process] if peer.process else list(self._job_of(self.process).values())
            return bool(candidates) and all(each in missing or not _is_alive(each) for each in candidates)

        while free := [each for each in missing if not all(any(map(never_comes, at)) for at in missing[each].values())]:
            missing = {process: found for process, found in missing.items() if process not in free}
        found_so_far = [self.process] * (self.process in missing)
        for process in found_so_far:
            awaited = [peer.process for peers in missing[process].values() for peer in peers]
            found_so_far += {*(missing if None in awaited else awaited)}.intersection(missing).difference(found_so_far)
        return set(found_so_far)

    def _end_if_deadlocked(self) -> None:
        stuck = self._stuck(with_timeouts=False)
        self.read()  # a process that has just been found gone may have arrived first
        if not stuck or stuck != self._stuck(with_timeouts=False):
            return
        sentences, sides = list[str](), list[Side]()
        for key, peers in {key: at for each in sorted(stuck) for key, at in self._missing(each).items()}.items():
            gone = [each for each in peers if each.process and not _is_alive(each.process)]
            arrivals = sorted(self._open[key].arrivals.values(), key=lambda each: each.slot)
            if dead := [each.rank for each in gone if self._exits.get(each.process or 0, True)]:
                self._end(stuck, f"{dead[0]} has died, so the ranks that wait for it end too")
            absent = " and ".join(each.rank for each in (gone or peers)[:_MOST_SIDES])
            fate = "exited without arriving" if gone else "will never arrive"
            sentences.append(f"{arrivals[0].rank} {arrivals[0].action}, where {absent} {fate}")
            last = [self._latest[each.process] for each in gone if each.process in self._latest]
            sides += [each.side for each in arrivals[:_MOST_SIDES]]
            sides += [each._replace(action=f"last {each.action}").side for each in last[:_MOST_SIDES]]
        message = f"The ranks hang: {'; '.join(sentences[:_MOST_SIDES])}."
        mend = "Make every rank of a group reach each collective in the same order, and give each send its receive."
        self._end(stuck, finding_at("deadlock", message, mend, sides))


def _thread() -> int:
    """Those of torch's backward pass work for the main thread."""
    return os.getpid() if thread_name().startswith(b"pt_autograd") else threading.get_native_id()


def _is_alive(process: int) -> bool:
    import psutil

    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    return False
