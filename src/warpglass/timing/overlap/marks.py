"""The places at which a cluster waits for another, signals one, or uses NVLink."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from warpglass.codegen.value import Value
from warpglass.engine.launch import Launch, Observer, Resident, lanes_in
from warpglass.engine.memory import Allocation, Range, union
from warpglass.engine.native.journal import HEADER_WORDS, PROXY_AT, SCOPE_AT, SCOPES, SPACE_AT, WRITES
from warpglass.engine.native.recording import RecordingHandler
from warpglass.engine.native.state import SHARED_WINDOW, SPACES
from warpglass.engine.program.ops import Op
from warpglass.isa.events import Event
from warpglass.isa.registry import Form
from warpglass.timing.native.roles import ACCESSES, Role, role_of
from warpglass.timing.trace.records import LINE_BYTES, SECTOR_BYTES
from warpglass.timing.trace.sites import Sites

_FLAT_SPACES = (SPACES.index("generic"), SPACES.index("global"))

Key: TypeAlias = tuple[int, str]  # names an instruction in any lowering of its kernel


def may_signal(form: Form) -> bool:
    """Whether another block may rely on seeing this access, or on its seeing theirs, while both run."""
    return role_of(form) is Role.ATOMIC or form.polls == "memory" or form.get("order") not in ("", "weak")


class SignalHandler(RecordingHandler):
    """For one GPU, where only signals count."""

    def _is_marked(self, form: Form) -> bool:
        return may_signal(form)

    def record(self, event: Event, lanes: Value | int, detail: Value | int = 0, *payload: Value | int) -> None:
        form = self.variant.form
        role = role_of(form)
        is_local = role is not Role.BULK and role is not Role.COPY and form.get("space").startswith(("shared", "local"))
        is_kept = role is Role.GRID or (role in ACCESSES and not is_local and self._is_marked(form))
        if event is Event.FENCE or (is_kept and event in (Event.EXECUTE, Event.ACCESS, Event.RANGE)):
            super().record(event, lanes, detail, *payload)


class TrafficHandler(SignalHandler):
    """For a node, where any access may cross NVLink."""

    def _is_marked(self, form: Form) -> bool:
        return True


def key_of(op: Op) -> Key:
    return op.instruction.line, op.form.opcode


class Traits(NamedTuple):
    key: Key
    form_name: str  # the opcode's first two parts
    signals: bool
    releases: bool
    has_result: bool  # that anything uses
    is_spinning: bool


class Traffic(NamedTuple):
    """To or from one other GPU."""

    size: int
    wire_sectors: int
    packets: int


@dataclass(eq=False)
class Mark:
    """One execution of an instruction by a warp; `turn` counts the earlier ones."""

    traits: Traits
    launch: int
    warp: int
    turn: int = 0
    releases: bool = False  # whether the block's earlier writes must have arrived first
    polled: list[int] = field(default_factory=list)
    written: list[Range] = field(default_factory=list)
    reads: dict[int, Traffic] = field(default_factory=dict)  # by GPU, as `writes`
    writes: dict[int, Traffic] = field(default_factory=dict)
    order: int = 0  # among all marks of the run


class AddressMap:
    """Which GPU holds an address."""

    def __init__(self, owners: Mapping[Allocation, int]) -> None:
        self._spans = sorted((*allocation.own_range, owner) for allocation, owner in owners.items())
        self._starts = [start for start, _, _ in self._spans]

    def __bool__(self) -> bool:
        return bool(self._spans)

    def of(self, address: int, otherwise: int) -> int:
        index = bisect_right(self._starts, address) - 1
        return self._spans[index][2] if index >= 0 and address < self._spans[index][1] else otherwise


def _traffic(ranges: Iterable[Range]) -> Traffic:
    """Each range counts from a line's start, so that no figure depends on where the host put an array."""
    sizes = [end - start for start, end in ranges]
    return Traffic(sum(sizes), *(sum(-(-size // unit) for size in sizes) for unit in (SECTOR_BYTES, LINE_BYTES)))


@dataclass
class _Cluster:
    marks: list[Mark]
    turns: Counter[tuple[int, Key]] = field(default_factory=Counter)
    latest: dict[int, Mark] = field(default_factory=dict)  # by warp
    accessed: tuple[list[Range], list[Range]] = field(default_factory=lambda: ([], []))  # read and written, so far
    is_fenced: bool = False


class Marker(Observer):
    """Of one launch. Every launch of the run numbers its marks from one `order`, as things happen."""

    def __init__(self, number: int, gpu: int, owners: AddressMap, order: Iterator[int]) -> None:
        self.machine = TrafficHandler if owners else SignalHandler
        self.clusters: dict[int, list[Mark]] = defaultdict(list)
        self._number, self._gpu, self._owners, self._order = number, gpu, owners, order
        self._running: dict[Resident, _Cluster] = {}

    def begin(self, launch: Launch) -> None:
        sites, ops = Sites(launch.program), launch.program.assembly.ops
        spinning = {id(op) for op, spin in zip(sites.ops, sites.table["spin"], strict=True) if spin}
        used = {register for op in ops.values() for register in op.reads()}
        self._traits = {
            place: Traits(
                key_of(op),
                ".".join(op.form.opcode.split(".")[:2]),
                may_signal(op.form),
                op.form.get("order") in ("release", "acq_rel"),
                role_of(op.form) is not Role.ATOMIC or not used.isdisjoint(op.writes()),
                id(op) in spinning,
            )
            for place, op in ops.items()
        }

    def observe(self, resident: Resident, events: np.ndarray) -> None:
        words, at = events.tolist(), 0
        while at < len(words):
            header, lanes, detail = words[at], words[at + 1] & 0xFFFF_FFFF, words[at + 1] >> 32
            event, first = header & 255, at + HEADER_WORDS
            at = first + (header >> 8 & 255)
            if event == Event.CLUSTER_START:
                self._running[resident] = _Cluster(self.clusters[words[first]])
                continue
            cluster = self._running[resident]
            if event == Event.FENCE:
                cluster.is_fenced |= SCOPES[detail >> SCOPE_AT & 15] == "sys" and not detail >> PROXY_AT & 15
            elif event == Event.EXECUTE:
                if lanes:
                    self._close(cluster, self._traits[header >> 32], header >> 16 & 0xFFFF)
            elif detail >> SPACE_AT & 15 in _FLAT_SPACES:
                size = words[first + 1] if event == Event.RANGE else detail & 255
                starts = [words[first]] if event == Event.RANGE else [words[first + lane] for lane in lanes_in(lanes)]
                cluster.accessed[bool(detail & WRITES)].extend((s, s + size) for s in starts if s < SHARED_WINDOW)

    def _close(self, cluster: _Cluster, traits: Traits, warp: int) -> None:
        (read, written), cluster.accessed = cluster.accessed, ([], [])
        if traits.form_name.startswith("atom") and traits.has_result:
            read = written
        mark = Mark(traits, self._number, warp, reads=self._remote(read), writes=self._remote(written))
        if traits.signals:
            mark.polled = sorted({start for start, _ in read})
            mark.releases = bool(written) and (traits.releases or cluster.is_fenced)
            cluster.is_fenced &= not written
        if traits.signals or mark.writes:
            mark.written = union(written)
        latest = cluster.latest.get(warp)
        is_poll = mark.polled and (traits.is_spinning or not written)
        if is_poll and latest and (latest.traits, latest.polled) == (traits, mark.polled):
            latest.order = next(self._order)  # of the trips of a loop that polls, the last counts
            return
        mark.turn = cluster.turns[warp, traits.key]
        cluster.turns[warp, traits.key] += 1
        cluster.latest[warp] = mark
        if mark.polled or mark.written or mark.reads or traits.form_name.startswith("griddepcontrol"):
            cluster.marks.append(mark)
            mark.order = next(self._order)

    def _remote(self, ranges: list[Range]) -> dict[int, Traffic]:
        by_owner: dict[int, list[Range]] = defaultdict(list)
        for each in ranges if self._owners else ():
            by_owner[self._owners.of(each[0], self._gpu)].append(each)
        return {owner: _traffic(union(found)) for owner, found in by_owner.items() if owner != self._gpu}
