"""Runs clusters of a launch for their events, and leaves no mark of it."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from warpglass.engine import workers
from warpglass.engine.launch import Launch, Observer, Resident
from warpglass.engine.memory import Allocation, Range
from warpglass.engine.program.ops import Known, Op
from warpglass.engine.threads import Pool
from warpglass.ptx.steering import address_origins
from warpglass.timing.jit import Array, compiled, concatenated
from warpglass.timing.native.dependence import needed, predicated
from warpglass.timing.native.roles import ACCESSES, Role, role_of, writes
from warpglass.timing.native.tracing import Mode, MultiplyingHandler, SkimmingHandler, TracingHandler
from warpglass.timing.trace import digest
from warpglass.timing.trace.records import EFFORT, LINE_BYTES, RECORD, REQUEST, SECTOR_BYTES, SPAN, TALLY
from warpglass.timing.trace.sites import Sites
from warpglass.timing.trace.undo import UndoLog

Prepare: TypeAlias = Callable[..., Launch]  # takes `observer=`
_Result = TypeVar("_Result")

BATCHES = 8  # that may run side by side. A fixed number keeps results the same on every host.
REQUESTS = 1 << 20
SPARSEST_SAMPLING = 1024
_RECORDS = 1 << 22
_FLAGS = 1 << 18
_ALLOCATION_BITS = 38
_RESIDENTS_OWN = ("resident", "warps", "trips", "mbarriers")
_HOST_ALIGN = 16  # what any allocator gives, so that an address's bits below it are the user's doing


@dataclass(frozen=True)
class Detail:
    """Chosen clusters. Their records are in the order of their warps, and a long warp has only its first ones."""

    efforts: Array
    records: Array
    items: Array
    phases: int  # of mbarriers, which are numbered from 1
    instructions: Array  # by warp and loop, those without records too


def _joined(parts: Sequence[Detail]) -> Detail:
    """Renumbers their warps, items and phases in place."""
    warps = items = phases = 0
    for part in parts:
        part.records["warp"] += warps
        part.records["first"] += items
        part.items[part.items < 0] -= phases
        warps, items, phases = warps + len(part.instructions), items + len(part.items), phases + part.phases
    return Detail(
        concatenated([part.efforts for part in parts]),
        concatenated([part.records for part in parts]),
        np.concatenate([part.items for part in parts]),
        phases,
        np.concatenate([part.instructions for part in parts]),
    )


class Tracer(Observer):
    """Runs some clusters, or all. It details those that are `kept`, or else surveys them.

    It starts no more once `enough` says so, which is given the clusters that have started and the work so far.
    """

    def __init__(
        self,
        tracing: Tracing,
        undo: UndoLog,
        clusters: Array | None,
        enough: Callable[[int, int], bool] = lambda started, work: False,
        kept: Array | None = None,
    ) -> None:
        self.machine, self._tracing, self._undo = tracing.machine, tracing, undo
        self._clusters, self._enough = clusters, enough
        self.workspace = undo.workspace(tracing.survey_modes if kept is None else tracing.modes)
        self._residents: dict[Resident, dict[str, Array]] = {}
        self._digests: dict[Resident, Callable[..., int]] = {}  # each is bound to the arrays as they are now
        plan, sites, count = tracing.launch.plan, tracing.sites, 0 if kept is None else len(kept)
        cursor, warps = np.zeros(1, digest.CURSOR), plan.blocks * plan.warps
        self.cursor = cursor[0]
        cursor["warps"], cursor["blocks"], cursor["shared_words"] = plan.warps, plan.blocks, plan.shared_end // 8 + 1
        cursor["op"], cursor["sampling"], cursor["warp_records"] = -1, -bool(count), 1 << 62
        self.buffers = digest.Buffers(
            cursor=cursor,
            sites=sites.table,
            at_place=sites.at_place,
            spans=np.zeros(1, SPAN),
            kept=np.zeros(0, np.int64) if kept is None else kept,
            tallies=np.zeros(len(sites.table), TALLY),
            efforts=np.zeros(count + 1 if count else 1 << 12, EFFORT),  # Clusters that are not kept share the last.
            requests=np.empty(0 if count else REQUESTS, REQUEST),
            records=np.zeros(1 << 12 if count else 2, RECORD),
            items=np.empty(4 * digest.ROOM, np.int64),
            flags=np.zeros(_FLAGS if tracing.launch.program.polls_memory else 1, digest.FLAG),
            atomics=np.zeros((2, digest.ATOMIC_LINES, LINE_BYTES // SECTOR_BYTES), np.int64),
            loops=sites.loops.copy(),
            instructions=np.zeros((count * warps, len(sites.loops)), np.int64),
            events=np.zeros(0, np.int64),
            resident=np.zeros(1, digest.RESIDENT),
            warps=np.zeros(warps, digest.WARP),
            trips=np.zeros((warps, len(sites.loops)), np.int64),
            mbarriers=np.zeros(plan.blocks * int(self.cursor["shared_words"]) if count else 1, digest.MBARRIER),
        )

    def begin(self, launch: Launch) -> np.ndarray | None:
        self._launch, launch.plan.claim = launch, 1
        self.buffers = self.buffers._replace(spans=canonical_spans(launch.memory.allocations))
        return self._clusters

    def observe(self, resident: Resident, events: np.ndarray) -> None:
        if self._undo.interruption:
            raise self._undo.interruption
        at = 0
        while (at := self._digest(resident, events)(at, len(events))) < len(events):
            self._make_room()
        if self._enough(int(self.cursor["started"]), int(self.cursor["work"])):
            self._launch.start_no_more()

    def _digest(self, resident: Resident, events: np.ndarray) -> Callable[..., int]:
        """A launch's events always come in one buffer."""
        if resident not in self._residents:
            self._residents[resident] = {name: getattr(self.buffers, name).copy() for name in _RESIDENTS_OWN}
        if resident not in self._digests:
            own = self.buffers._replace(events=events.view(np.int64), **self._residents[resident])
            self._digests[resident] = compiled(digest.digest, own)
        return self._digests[resident]

    def _make_room(self) -> None:
        buffers, cursor = self.buffers, self.cursor
        open_items = int(buffers.records[cursor["records"]]["items"])
        if cursor["records"] + 2 > len(buffers.records):
            name = "records"
        elif cursor["items"] + open_items + digest.ROOM > len(buffers.items):
            name = "items"
        elif cursor["started"] == len(buffers.efforts):
            name = "efforts"
        elif cursor["sampling"] + 1 < SPARSEST_SAMPLING:
            cursor["sampling"] = cursor["sampling"] << 1 | 1
            cursor["requests"] = len(thinned(buffers.requests[: cursor["requests"]], int(cursor["sampling"]) + 1))
            return
        else:
            name = "requests"
        self.buffers = buffers._replace(**{name: _grown(getattr(buffers, name))})
        self._digests.clear()

    def run(self) -> digest.Buffers:
        launch = self._tracing.prepare(observer=self)
        launch.device, launch.is_quiet, launch.abreast = launch.device.stand_in(), True, self._tracing.abreast
        workers.run([launch], 1)
        del self._launch, self._residents, self._digests  # A cycle would keep the buffers alive.
        return self.buffers


class _Idle(Observer):
    def __init__(self, machine: type[TracingHandler]) -> None:
        self.machine = machine

    def observe(self, resident: Resident, events: np.ndarray) -> None:
        """Its launch is only looked at."""


def _is_on_chip(op: Op) -> bool:
    return ".global" not in op.form.opcode and bool(re.search(r"\.shared|\.local|^(ld|st)matrix", op.form.opcode))


def _may_steer_itself(launch: Launch, steers: Container[object]) -> bool:
    """Whether it may be steered by what it has stored in global memory."""
    program, allocations = launch.program, launch.memory.allocations
    ops, params = program.assembly.ops.values(), list(program.places.params.items())
    called = {item.value for op in ops if op.mnemonic == "call" for item in op.items if isinstance(item, Known)}
    calls_host = any(program.image.functions[index].name not in ("vprintf", "__assertfail") for index in called)
    if program.polls_memory or calls_host or any(op.mnemonic == "tensormap" for op in ops):
        return True
    accesses = [op for op in ops if role_of(op.form) in ACCESSES and not _is_on_chip(op)]
    if not (loads := [op for op in accesses if op in steers]):
        return False
    origins = address_origins(program.entry)

    def arrays(ops: list[Op]) -> set[Range]:
        found = [origins.get(op.instruction, ()) for op in ops]
        own = [params[index] for index in set().union(*found)]
        words = [launch.params[at + word :][:8] for each, at in own for word in range(0, each.size - 7, 8)]
        pointers = [int.from_bytes(word, "little") for word in words]
        held = {(each.start, each.end) for each in allocations for at in pointers if each.start <= at < each.end}
        return held if all(found) else {(0, 1 << 64)}

    return any(a < d and c < b for a, b in arrays(loads) for c, d in arrays([op for op in accesses if writes(op.form)]))


class Tracing:
    """The traced runs of one launch. `launch` never runs."""

    def __init__(self, prepare: Prepare) -> None:
        self.prepare = prepare
        self.abreast = 0  # clusters that run side by side
        self.machine: type[TracingHandler] = SkimmingHandler
        self.launch = prepare(observer=_Idle(self.machine))
        steers = needed(self.launch.program.bodies, stores_steer=False)
        if any(op.form.opcode.startswith("tcgen05.ld") for op in self.launch.program.assembly.ops.values()):
            self.machine = MultiplyingHandler
        elif self.launch.beside or _may_steer_itself(self.launch, steers):
            self.machine = TracingHandler
        self.is_independent = self.machine is SkimmingHandler  # whether its clusters may run in any order
        if not self.is_independent:
            self.launch = prepare(observer=_Idle(self.machine))
            steers = needed(self.launch.program.bodies, stores_steer=True)
        self.sites = Sites(self.launch.program)
        self.modes, self.survey_modes = np.zeros((2, len(self.sites.at_place)), np.uint8)
        guards = predicated(self.launch.program.bodies)
        for place, op in self.launch.program.assembly.ops.items():
            if ((role := role_of(op.form)) in ACCESSES or op in guards) and op not in steers:
                self.modes[place // 8] = Mode.DRY
                is_unseen = role is Role.COPY or (role in (Role.LOAD, Role.STORE) and _is_on_chip(op))
                self.survey_modes[place // 8] = Mode.SKIPPED if is_unseen else Mode.DRY

    def in_parallel(self, undo: UndoLog, job: Callable[[Array], _Result], batches: Sequence[Array]) -> list[_Result]:
        with Pool(self.launch.device.threads) as pool:
            try:
                return list(pool.map(job, batches))
            except BaseException as error:
                undo.interruption = error  # which ends the other batches
                raise

    def detail(self, clusters: Array, kept_trips: Array | None, needs_others: bool) -> Detail:
        """The other clusters run too, if what these do depends on them. Without `kept_trips`, nothing is left out."""
        warps = len(clusters) * self.launch.plan.blocks * self.launch.plan.warps

        def trace(batch: Array) -> Detail:
            tracer = Tracer(self, undo, None if needs_others else batch, kept=batch)
            if kept_trips is not None:
                tracer.buffers.loops["kept_trips"] = kept_trips
                tracer.cursor["warp_records"] = max(_RECORDS // warps, 256)
            buffers, cursor = tracer.run(), tracer.cursor
            records = buffers.records.take(np.argsort(buffers.records["warp"][: cursor["records"]], kind="stable"))
            items = buffers.items[: cursor["items"]]
            return Detail(buffers.efforts[:-1], records, items, int(cursor["phases"]), buffers.instructions)

        with UndoLog(self.launch.memory) as undo:
            if needs_others or not self.is_independent or len(clusters) == 1:
                return trace(clusters)
            return _joined(self.in_parallel(undo, trace, np.array_split(clusters, min(BATCHES, len(clusters)))))


def thinned(requests: Array, lines_per_sample: int) -> Array:
    """In place."""
    return requests[: compiled(digest.thin, digest.Thinning(requests))(lines_per_sample - 1)]


def _grown(array: Array) -> Array:
    larger = np.zeros(2 * len(array), array.dtype)
    larger.view(np.uint8)[: array.nbytes] = array.view(np.uint8)
    return larger


def canonical_spans(allocations: Sequence[Allocation]) -> Array:
    """Each array starts on a boundary that depends on its name alone, wherever the host put it."""
    merged: list[tuple[int, int, int]] = []  # start, end, and the first of its allocations
    for start, end, index in sorted((each.start, each.end, index) for index, each in enumerate(allocations)):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1]), min(index, merged[-1][2])
        elif start < end:
            merged.append((start, end, index))
    taken: set[int] = set()
    spans = [(0, 0, 0)]
    for start, end, index in sorted(merged, key=lambda span: span[2]):
        number = zlib.crc32(allocations[index].name.encode(errors="replace")) >> 14 | 1
        while number in taken:
            number += 2
        taken.add(number)
        spans.append((start, end, (number << _ALLOCATION_BITS) - (allocations[index].own_range[0] & -_HOST_ALIGN)))
    return np.array(sorted(spans), SPAN)
