"""Which earlier accesses to a cell's bytes are examined and kept.

As in FastTrack, most accesses plainly race with nothing, and a `FastPath` records them after a few comparisons. What it
declines goes to `slow_path`, which defines the result for both.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import sizeof

from warpglass.check.native.problems import Problem
from warpglass.check.native.races import (
    PATTERN,
    CurrentAccess,
    check_pair,
    check_shared_proxies,
    happens_before_by_lane,
    has,
    is_same_execution,
    lanes_at,
    scope_of,
    warp_bit,
)
from warpglass.check.native.state import (
    ISSUER_AT,
    SCOPE_AT,
    AccessHistory,
    Arena,
    CellForm,
    Epoch,
    LaunchState,
    MbarrierState,
    Scope,
    ShadowCell,
    SyncObject,
    Trait,
)
from warpglass.check.native.support import TRUE, add_violation, allocate, copy_epoch, routine
from warpglass.codegen.flow import Exit, Variable, each_bit, leave, otherwise, when
from warpglass.codegen.ops import copy_bytes, select, trailing_zeros, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.types import BOOL, PTR, U32, U64
from warpglass.codegen.value import Value, constant

_FORM_MASK = 7
_SCOPE = Scope.GPU << SCOPE_AT
_SPECIAL = _SCOPE | int(Trait.ATOMIC | Trait.MBARRIER | Trait.TENSOR_MAP | Trait.OBSERVES | Trait.VOLATILE_DATA)
_KIND = _SPECIAL | int(Trait.WRITES | Trait.ASYNC_PROXY)
_WIDE_ATOMIC = _SCOPE | int(Trait.ATOMIC | Trait.WRITES)


@routine(LaunchState, PTR, U64)
def _check_invalidated(launch: Record, sync: Value, start: Value) -> None:
    """The memory of an mbarrier is for no other use until mbarrier.inval."""
    mbarrier = Record(SyncObject, sync).mbarrier
    mine, first = launch.part("epoch"), Record(MbarrierState, mbarrier).part("initialisation")
    with when((mbarrier != 0) & ~has(mine, Trait.MBARRIER)), when(first.time != 0):
        lanes = trailing_zeros(lanes_at(mine, start)), trailing_zeros(first.lanes)
        address = start + launch.window
        add_violation(launch, Problem.NOT_INVALIDATED, mine, lanes[0], first, lanes[1], address)
        first.time = 0


def read_of(launch: Record, cell: Record, warp: Value) -> Record:
    """The read that a warp of the block keeps beside a cell of shared memory."""
    return Record(Epoch, cell.pointer + (warp + 1).to(U64) * launch.read_stride)


def _write_weakly(launch: Record, cell: Record, history: Record, start: Value, size: Value) -> None:
    mine, last = launch.part("epoch"), history.part("write")
    others = [history.part("others", slot) for slot in range(2)]
    _, repeats = check_pair(launch, history, last, start, size, TRUE)
    history.repeaters = select(repeats, history.repeaters | warp_bit(last) | warp_bit(mine), 0)
    with when(repeats, likely=False):
        last.traits |= int(Trait.REPEATED)
        with when(is_same_execution(last, mine) & ((last.traits | mine.traits) & int(Trait.STRIDED) == 0)):
            last.lanes |= mine.lanes
            leave()
        copy_epoch(others[1], last)
        with when(others[0].time == 0):
            copy_epoch(others[0], last)
        copy_epoch(last, mine)
        last.traits |= int(Trait.REPEATED)
        leave()
    for other in others:
        with when(other.time != 0):
            check_pair(launch, history, other, start, size, TRUE)
            other.time = 0
    with each_bit(history.readers.to(U32)) as warp:
        check_pair(launch, history, read_of(launch, cell, warp), start, size, TRUE)
    copy_epoch(last, mine)
    history.readers = 0
    with when((launch.window != 0) & (history.sync == 0)):  # one epoch is enough again
        arena = Record(Arena, launch.cell_arena)
        copy_epoch(cell.part("last"), mine)
        history.pointer.store(arena.free_history)
        cell.link, arena.free_history = 0, history.pointer


def _read_or_write_strongly(
    launch: Record, cell: Record, history: Record, start: Value, size: Value, writes: bool, checks: bool
) -> None:
    """A strong read is ordered after the strong writes that it observes, so it stands in for them from now on."""
    mine, (oldest, newest) = launch.part("epoch"), (history.part("others", slot) for slot in range(2))
    if checks:
        check_pair(launch, history, history.part("write"), start, size, TRUE)
    if writes:
        with each_bit(history.readers.to(U32)) as warp:
            ordered, _ = check_pair(launch, history, read_of(launch, cell, warp), start, size, TRUE)
            history.readers &= ~(ordered.to(U64) << warp.to(U64))
    for other in (oldest, newest):
        with when(other.time != 0):
            wrote = has(other, Trait.WRITES)
            are_atomic = other.traits & mine.traits & (_SCOPE | int(Trait.VOLATILE_DATA)) == _SCOPE
            conflicts = (wrote | int(writes)) & ~(are_atomic & ~has(mine, Trait.ASYNC_PROXY)) & int(checks)
            ordered, _ = check_pair(launch, history, other, start, size, conflicts)
            is_observed = wrote & has(mine, Trait.OBSERVES) & (scope_of(other) != Scope.WEAK)
            with when((ordered & (~wrote | int(writes))) | is_observed):
                other.time = 0
    with when(oldest.time == 0):
        copy_epoch(oldest, mine)
        leave()
    with when(is_same_execution(newest, mine) & ((newest.traits | mine.traits) & int(Trait.STRIDED) == 0)):
        newest.lanes |= mine.lanes
        leave()
    # An asynchronous read or a write stays unordered for longer than an ordinary read, so it is the one to keep.
    is_long_lived = (newest.time != 0) & ((newest.agent >= launch.warps) | has(newest, Trait.WRITES))
    evicts_oldest = is_long_lived & (oldest.agent < launch.warps) & ~has(oldest, Trait.WRITES)
    dropped = Record(Epoch, select(evicts_oldest, oldest.pointer, newest.pointer))
    is_read = (dropped.time != 0) & ~has(dropped, Trait.WRITES | Trait.MBARRIER)
    with when((launch.window != 0) & is_read & (dropped.agent != mine.agent)):
        warp = (dropped.traits >> ISSUER_AT) % launch.block_warps
        copy_epoch(read_of(launch, cell, warp), dropped)
        history.readers |= 1 << warp.to(U64)
    with when(evicts_oldest):
        copy_epoch(oldest, newest)
    copy_epoch(newest, mine)


def _new_history(launch: Record) -> Record:
    arena = Record(Arena, launch.cell_arena)
    history = Variable(arena.free_history)
    with when(history.get() == 0):
        history.set(allocate(launch, arena, sizeof(AccessHistory), zeroed=False))
    with otherwise():
        arena.free_history = history.get().load(PTR)
    return Record(AccessHistory, history.get())


def form_of(cell: Record) -> Value:
    return cell.link & _FORM_MASK


def history_of(launch: Record, cell: Record) -> Record:
    """Of a cell that is not split."""
    with when(form_of(cell) == CellForm.SIMPLE, likely=False):
        _open_history(launch, cell)
    return Record(AccessHistory, (cell.link - CellForm.HISTORY).to(PTR))


@routine(LaunchState, ShadowCell)
def _open_history(launch: Record, cell: Record) -> None:
    history = _new_history(launch)
    last = cell.part("last")
    zero_bytes(history.pointer, sizeof(AccessHistory))
    is_weak_write = last.traits & (int(Trait.WRITES) | Scope.GPU << SCOPE_AT) == int(Trait.WRITES)
    copy_epoch(Record(Epoch, select(is_weak_write, history.at("write"), history.at("others"))), last)
    history.readers, cell.link = cell.link >> 32, history.pointer.to(U64) + CellForm.HISTORY


def copy_cell(launch: Record, to: Record, cell: Record) -> None:
    """With all that it remembers."""
    copy_bytes(to.pointer, cell.pointer, sizeof(ShadowCell))
    with when(cell.link != 0):
        readers = Variable(cell.link >> 32)
        with when(form_of(cell) == CellForm.HISTORY):
            history = _new_history(launch)
            copy_bytes(history.pointer, (cell.link - CellForm.HISTORY).to(PTR), sizeof(AccessHistory))
            to.link = history.pointer.to(U64) + CellForm.HISTORY
            readers.set(history.readers)
        with each_bit(readers.get().to(U32)) as warp:
            copy_epoch(read_of(launch, to, warp), read_of(launch, cell, warp))


@routine(LaunchState, ShadowCell, U64, U64)
def slow_path(launch: Record, cell: Record, start: Value, size: Value, *, mode: str) -> None:
    """The full check of the current access, against a cell that it covers."""
    history = history_of(launch, cell)
    if "write" in mode:
        with when(history.sync != 0, likely=False):
            _check_invalidated(launch, history.sync, start)
    if mode == "write":
        _write_weakly(launch, cell, history, start, size)
    else:
        _read_or_write_strongly(launch, cell, history, start, size, mode == "strong write", mode != "late read")


class FastPath(CurrentAccess):
    """The mode is read, write, strong write, or late read: one that is known to follow every write.

    Where lanes come one by one, `peers` gives all those that have the present one's address.
    """

    peers: Callable[[], Value] | None = None

    def __init__(self, launch: Record, space: str, mode: str, is_async: bool | None = None) -> None:
        super().__init__(launch)
        self.space, self.mode = space, mode
        self._is_async = has(self, Trait.ASYNC_PROXY) if is_async is None else constant(is_async, BOOL)
        self._may_be_async = is_async is not False
        self._known = Variable(constant(0, U64)), Variable(constant(0, U32))  # the write that a read has last followed
        self._is_special = (self.traits & _SPECIAL).to(U64)
        if space == "shared":
            warp = (self.traits >> ISSUER_AT) % launch.block_warps
            self._reader, self._to_read = 1 << warp.to(U64) + 32, (warp + 1).to(U64) * launch.read_stride

    def take(self, cell: Record, start: Value, size: Value | int, declined: Exit) -> None:
        if self.space == "shared" and self.mode != "strong write":
            self._take_shared(cell, start, size, declined)
            return
        if self.space == "global":
            with when(cell.link == 0, likely=self.mode == "write" or None):
                self._replace_only_access(cell.part("last"), declined)
            with otherwise():
                self._join_history(cell, declined)
        else:
            self._join_history(cell, declined)

    def _replace_only_access(self, last: Record, declined: Exit) -> None:
        """One takes the place of another if it follows it, and whatever races with that races with it."""
        with when(last.time != 0):
            is_as_strong = ~has(self, Trait.ASYNC_PROXY) | has(last, Trait.ASYNC_PROXY)
            is_as_strong &= ~has(last, Trait.WRITES) if self.mode == "read" else int(self.mode == "write")
            declined.leave_if(~(is_as_strong & self.happens_after(last)))
        self.put(last)

    def _join_history(self, cell: Record, declined: Exit) -> None:
        """A plain read among such reads, or an atomic among atomics of the whole GPU, after a write that it follows."""
        if self.mode == "write":
            declined.leave()
            return
        kind, warps = _WIDE_ATOMIC * (self.mode == "strong write"), self.launch.warps
        declined.leave_if((form_of(cell) != CellForm.HISTORY) | (self.traits & _KIND != kind) | (self.agent >= warps))
        history = Record(AccessHistory, (cell.link - CellForm.HISTORY).to(PTR))
        write, oldest, newest = history.part("write"), history.part("others", 0), history.part("others", 1)
        with when(write.time != 0):
            declined.leave_if(~self.happens_after(write) | has(self, Trait.READ_ONLY))

        def is_peer(epoch: Record) -> Value:
            return is_same_execution(epoch, self) & ((epoch.traits | self.traits) & int(Trait.STRIDED) == 0)

        with when(is_peer(newest)):  # as in a loop round one atomic
            newest.lanes |= self.lanes
        with otherwise():
            for other in (oldest, newest):
                declined.leave_if((other.time != 0) & ((other.traits & _KIND != kind) | (other.agent >= warps)))
            if self.space == "shared":
                declined.leave_if(history.readers | history.sync.to(U64) != 0)
            kept = Record(Epoch, select(self.happens_after(oldest) | is_peer(oldest), oldest.pointer, newest.pointer))
            self.put(kept, self.lanes | select(is_peer(kept), kept.lanes, 0))

    def _require_after(self, epoch: Record, start: Value, size: Value | int, declined: Exit) -> None:
        with when(~self.knows(epoch), likely=False), when(~self.is_own(epoch)):
            self.launch.part("epoch").lanes = self.lanes
            declined.leave_if(~happens_before_by_lane(self.launch, epoch, start, size))
        if self._may_be_async:
            with when(self._is_async), when(~has(epoch, Trait.ASYNC_PROXY | Trait.MBARRIER) & (epoch.time != 0)):
                check_shared_proxies(self, epoch, start, size)

    def _require_after_write(self, write: Record, start: Value, size: Value | int, declined: Exit) -> None:
        """Neighbouring cells were mostly written by one instruction."""
        when_and_who, op = write.pointer.load(U64), write.op
        with when((when_and_who != self._known[0].get()) | (op != self._known[1].get())):
            self._require_after(write, start, size, declined)
            self._known[0].set(select(self.knows(write), when_and_who, 0))
            self._known[1].set(op)

    def _take_shared(self, cell: Record, start: Value, size: Value | int, declined: Exit) -> None:
        link = cell.link
        declined.leave_if(form_of(cell) | self._is_special != 0, likely=False)
        if self.mode == "read":
            self._require_after_write(cell.part("last"), start, size, declined)
        if self.mode == "write":
            self._require_after(cell.part("last"), start, size, declined)
            with each_bit(link >> 32) as warp:
                self._require_after(read_of(self.launch, cell, warp), start, size, declined)
            self.put(cell.part("last"))
            cell.link = 0
            return
        read, lanes = Record(Epoch, cell.pointer + self._to_read), Variable(self.lanes)
        with when(link & self._reader != 0), when(~self.knows(read) | (read.time > self.time)):
            # The warp's earlier read gives way only to one by the same threads, and perhaps more.
            if self.peers:
                declined.leave_if(~self.knows(cell.part("last")))
                lanes.set(self.peers())
            lost = select(has(self, Trait.STRIDED), read.lanes ^ lanes.get(), read.lanes & ~lanes.get())
            lost |= (read.agent ^ self.agent) | (read.traits ^ self.traits) & PATTERN
            declined.leave_if((lost != 0) | (read.time > self.time), likely=False)
        self.put(read, lanes.get())
        cell.link = link | self._reader
