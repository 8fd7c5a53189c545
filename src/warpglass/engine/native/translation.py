"""From device addresses to host pointers. Nothing reaches memory without passing a check of this kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import sizeof
from functools import reduce

from warpglass.codegen.flow import Variable, each_bit, forever, leave, loop, otherwise, scratch, when
from warpglass.codegen.host import host
from warpglass.codegen.ops import (
    absolute,
    concatenate,
    folded,
    from_mask,
    is_zero,
    maximum,
    minimum,
    prefetch,
    select,
    shuffle,
    trailing_zeros,
)
from warpglass.codegen.record import Record
from warpglass.codegen.routine import routine
from warpglass.codegen.types import BOOL, PTR, S64, U32, U64, Type
from warpglass.codegen.value import Index, Value, constant, vector
from warpglass.engine.native.control import end_with_fault
from warpglass.engine.native.state import (
    FAULT_KINDS,
    LOCAL_WINDOW,
    SHARED_WINDOW,
    SPACES,
    SPAN_CACHE_SCALE,
    STREAMS,
    Block,
    Cluster,
    Span,
    Warp,
)
from warpglass.isa.machine import ALL_LANES, LANES, OFFSET_MASK, RANK_SHIFT, lane_ids

FLAT_SPACES = ("global", "generic")
HOST_LINE, HOST_PAGE = 64, 4096
PREFETCH_AHEAD = 2304  # a whole page would evict, from the same set of the cache, what is about to be used
_TILE_BYTES = 1024  # lanes that are further apart are in different rows
_ATTEMPTS, _RETRY_PERIOD = 4, 64
_GROUP = 8  # lanes that are often consecutive, or at one address, where the whole warp is not
_NULL = constant(0, PTR)


def address_type(space: str) -> Type:
    """As on the hardware, a window's address is the low 32 bits of its register."""
    return U64 if space in FLAT_SPACES else U32


def fits(distance: Value, size: Value | int, extent: Value) -> Value:
    """Whether `size` bytes at `distance` lie within `extent`, with no overflow."""
    return (distance < extent) & (extent - distance >= size)


def recent_span(cluster: Record, op: Value, write: bool) -> Record:
    return Record(Span, (cluster.recent_spans + op.to(U64) * SPAN_CACHE_SCALE + write * sizeof(Span)).to(PTR))


@contextmanager
def shortcut(cluster: Record, op: Value, number: int) -> Iterator[Callable[[], None]]:
    """Around one of a load's or a store's quick ways, which is mostly left out once it keeps failing.

    Call what it gives where the way succeeds. The count lies behind the op's two spans.
    """
    counter = recent_span(cluster, op, write=True).pointer + sizeof(Span) + number * U32.size
    failures = counter.load(U32)
    counter.store(failures + 1)
    with when(failures % _RETRY_PERIOD < _ATTEMPTS, likely=True):
        yield lambda: counter.store(constant(0, U32))


def stream_of(op: Index) -> Index:
    return op >> 5 & STREAMS - 1


def prefetch_distance(warp: Record, op: Value, first: Value, last: Value, trips: int = 4) -> tuple[Value, Value]:
    """How far ahead to prefetch for an access, from two lanes' addresses; and whether it moves by a steady step.

    A host foresees neither long steps, nor a tile's rows, nor the next page, where later warps mostly go on.
    """
    stream = warp.part("streams", stream_of(op.to(U64)))
    step = (first - stream.address).signed
    is_steady = step == stream.step
    stream.address, stream.step = first, step
    follows_step = absolute(step) >= select(last - first > _TILE_BYTES, constant(HOST_LINE, S64), HOST_PAGE // trips)
    return select(is_steady & follows_step, step * trips, PREFETCH_AHEAD), is_steady


@routine(PTR, PTR, U64, returns=PTR)
def find_span(cluster_pointer: Value, op: Value, address: Value, *, write: bool) -> Value:
    """The allocation that holds `address`, if any does; else some other one, or an empty span."""
    cluster = Record(Cluster, cluster_pointer)
    recent = recent_span(cluster, op, write)
    with when(address - recent.start >= recent.size, likely=False):
        plan = cluster.part("plan")
        table = plan.part("writable" if write else "readable")
        low, high = Variable(constant(0, U64)), Variable(table.count)
        with forever() as search:
            search.leave_if(low.get() >= high.get())
            middle = (low.get() + high.get()) >> 1
            span = Record(Span, table.spans + middle * sizeof(Span))
            with when(span.start <= address):
                recent.start, recent.size = span.start, span.size
                low.set(middle + 1)
            with otherwise():
                high.set(middle)
        with when(plan.bounds != 0):
            origin = plan.origins.load(U32, (op.to(U64) - plan.code.to(U64)) >> 3)
            own = Record(Span, plan.bounds + origin.to(U64) * sizeof(Span))
            start, end = maximum(recent.start, own.start), minimum(recent.start + recent.size, own.start + own.size)
            with when(start < end):
                recent.start, recent.size = start, end - start
    return recent.pointer


def extent(warp: Record, block: Record, space: str) -> tuple[Value, Value, Value]:
    """A window's first valid address, its size, and the host pointer of that address (in lane 0, for local memory)."""
    if space.startswith("shared"):
        return block.shared_first, block.shared_size, block.shared + (block.shared_first & OFFSET_MASK)
    plan, zero = Record(Cluster, warp.cluster).part("plan"), constant(0, U32)
    if space == "local":
        return zero, plan.local_bytes, warp.local
    return (zero, plan.constant_bytes, plan.constants) if space == "const" else (zero, plan.param_bytes, plan.params)


def recent_extent(warp: Record, op: Value, space: str, write: bool) -> tuple[Value, Value, Value]:
    """As `extent`. For global memory, of the allocation that an op reached last."""
    if space not in FLAT_SPACES:
        return extent(warp, Record(Block, warp.block), space)
    span = recent_span(Record(Cluster, warp.cluster), op, write)
    return span.start, span.size, span.start.to(PTR)


def _extent_at(warp: Record, address: Value, space: str) -> tuple[Value, Value, Value]:
    """As `extent`. In a cluster's shared memory, of the block that the address names, or empty if there is none."""
    plan, block = Record(Cluster, warp.cluster).part("plan"), Record(Block, warp.block)
    first, length, pointer = extent(warp, block, space)
    if space != "shared::cluster":
        return first, length, pointer
    rank, own = address >> RANK_SHIFT, block.shared_origin >> RANK_SHIFT
    pointer += (rank.to(U64) - own.to(U64)) * plan.block_stride
    return first + (rank - own << RANK_SHIFT), select(rank < plan.blocks, length, 0), pointer


def _find(warp: Record, op: Value, address: Value, size: Value, lane: Value, space: str, write: bool) -> Value:
    """A host pointer, or null."""
    if space == "global":
        span = Record(Span, find_span(warp.cluster, op, address, write=write))
        return select(fits(address - span.start, size, span.size), address.to(PTR), _NULL)
    if space == "generic":
        found = Variable(PTR)
        with when(address >> 32 == SHARED_WINDOW >> 32):
            found.set(_find(warp, op, address, size, lane, "shared::cluster", write))
        with otherwise():
            with when(address >> 32 == LOCAL_WINDOW >> 32):
                found.set(_find(warp, op, address, size, lane, "local", write))
            with otherwise():
                found.set(_find(warp, op, address, size, lane, "global", write))
        return found.get()
    if write and space in ("const", "param"):
        return _NULL
    first, length, pointer = _extent_at(warp, address.to(U32), space)
    if space == "local":
        pointer += lane.to(U64) * length.to(U64)
    distance = (address.to(U32) - first).to(U64)
    return select(fits(distance, size, length.to(U64)), pointer + distance, _NULL)


@routine(PTR, PTR, U64, U64, U32, U32, PTR, returns=PTR)
def locate(
    warp_pointer: Value, op: Value, address: Value, size: Value, align: Value, lane: Value, what: Value,
    *, space: str, write: bool,
) -> Value:  # fmt: skip
    """A host pointer, or null after a fault."""
    warp = Record(Warp, warp_pointer)
    pointer = _find(warp, op, address, size, lane, space, write)
    with when((pointer != 0) & (address.to(U32) & (align - 1) == 0), likely=True):
        leave(pointer)
    note = Record(Cluster, warp.cluster).part("note")
    note.space, note.writes = SPACES.index(space), write
    for index, detail in enumerate((address.to(address_type(space)), size, align)):
        note.at("details").store(detail.to(U64), index)
    kind = select(pointer == 0, constant(FAULT_KINDS.index("out-of-bounds"), U32), FAULT_KINDS.index("misaligned"))
    end_with_fault(warp_pointer, op, lane, kind, what)
    return _NULL


def _likely_extent(warp: Record, op: Value, leader: Value, space: str, write: bool) -> list[Value]:
    """As `extent` gives it, of what one lane's address lies in; and how far apart the lanes' own copies of it are."""
    zero = constant(0, U32)
    if space not in FLAT_SPACES:
        first, length, pointer = _extent_at(warp, leader.to(U32), space)
        return [first, length, pointer.to(U64), length if space == "local" else zero]
    span = recent_span(Record(Cluster, warp.cluster), op, write)
    with when((leader - span.start >= span.size) & (leader < SHARED_WINDOW), likely=False):
        find_span(warp.cluster, op, leader, write=write)
    found = [span.start, span.size, span.start, zero]
    for window, start in [("shared::cluster", SHARED_WINDOW), ("local", LOCAL_WINDOW)] * (space == "generic"):
        first, length, pointer, pitch = _likely_extent(warp, op, leader, window, write)
        inside = [first.to(U64) + start, length.to(U64), pointer, pitch]
        found = [select(leader >> 32 == start >> 32, *choices) for choices in zip(inside, found, strict=True)]
    return found


def _prefetch(warp: Record, op: Value, size: int, trips: int) -> None:
    """Unless the lanes are scattered at random."""
    addresses = Record(Cluster, warp.cluster).at("addresses")
    first, second, last = (addresses.load(U64, lane) for lane in (0, 1, LANES - 1))
    distance, is_steady = prefetch_distance(warp, op, first, last, trips)
    with when(is_steady | (second - first <= HOST_LINE)):
        for lane in range(0, LANES, min(max(HOST_LINE // size, 1), _GROUP)):
            prefetch(addresses.load(PTR, lane) + distance)


def _resolve(
    warp: Record, op: Value, mask: Value, out: Value, space: str, size: int, write: bool, diverts_idle: bool
) -> None:
    """Idle lanes get a harmless pointer of their own, if they must or if their addresses stray."""
    cluster, type = Record(Cluster, warp.cluster), address_type(space)
    home = cluster.at("addresses")
    first, length, start, pitch = _likely_extent(warp, op, home.load(type, trailing_zeros(mask)), space, write)
    last = length - size

    def resolved() -> tuple[Value, Value, Value]:
        addresses = home.load(type.times(LANES))
        distances = addresses - first
        pointers = addresses if space == "global" else distances.to(U64) + start
        pointers = pointers + (lane_ids() * pitch).to(U64) if space in ("local", "generic") else pointers
        return pointers, addresses, distances | last - distances

    def faults(addresses: Value, margins: Value) -> Value:
        """A distance is in range when neither it nor what remains after it has the sign bit."""
        return margins & 1 << type.bits - 1 | addresses & size - 1

    pointers, *tested = resolved()
    out.store(pointers)
    with when(~is_zero(faults(*map(folded, tested))) | (last.signed < 0) | (mask != ALL_LANES) & int(diverts_idle)):
        (pointers, *tested), executing = resolved(), from_mask(mask)  # anew, or the quick way would spill them
        out.store(select(executing, pointers, cluster.at("discard" if write else "zeros").to(U64)))
        strays = faults(*tested)
        with when(~is_zero(select(executing, strays, 0)) | (last.signed < 0), likely=False), each_bit(mask) as lane:
            address = home.load(type, lane).to(U64)
            pointer = locate(warp.pointer, op, address, size, size, lane, _NULL, space=space, write=write)
            with when(pointer == 0):
                leave(constant(0, BOOL))
            out.store(pointer, lane)


@routine(PTR, PTR, U32, PTR, returns=BOOL)
def resolve(warp_pointer: Value, op: Value, mask: Value, out: Value, *, space: str, size: int, write: bool) -> Value:
    """Host pointers for the cluster's `addresses`; false after a fault. The mask is not empty."""
    _resolve(Record(Warp, warp_pointer), op, mask, out, space, size, write, diverts_idle=True)
    if space in FLAT_SPACES:
        _prefetch(Record(Warp, warp_pointer), op, size, trips=2)
    return constant(1, BOOL)


def _move_groups(
    warp: Record, op: Value, mask: Value, space: str, piece: Type, write: bool, succeed: Callable[[], None]
) -> None:
    """Ends the routine if, in each group, the executing lanes are consecutive or all read at one address."""
    cluster, type = Record(Cluster, warp.cluster), address_type(space)
    home, row = cluster.at("addresses"), piece.times(piece.lanes * _GROUP)
    first, length, start = recent_extent(warp, op, space, write)
    addresses, heads = home.load(type.times(LANES)), [home.load(type, lane) for lane in range(0, LANES, _GROUP)]
    spread = addresses - shuffle(addresses, [lane - lane % _GROUP for lane in range(LANES)])
    farthest, pointers = (
        reduce(maximum, [head - first for head in heads]),
        [start + (head - first) for head in heads],
    )
    is_possible = reduce(Value.__or__, heads) & piece.size - 1 == 0
    for stride in (piece.size,) if write else (piece.size, 0):
        misfits = select(from_mask(mask), spread ^ vector([lane % _GROUP * stride for lane in range(LANES)], type), 0)
        is_inside = is_possible & fits(farthest, (_GROUP - 1) * stride + piece.size, length)
        with when(is_zero(misfits) & (is_inside & (mask == ALL_LANES) if write else is_inside)):
            if write:
                for group, pointer in enumerate(pointers):
                    pointer.store(cluster.at("data").load(row, group))
            else:
                repeats = [*range(piece.lanes)] * _GROUP
                rows = [pointer.load(row) if stride else shuffle(pointer.load(piece), repeats) for pointer in pointers]
                cluster.at("data").store(concatenate(rows))
            succeed()
            leave(constant(1, BOOL))


@routine(PTR, PTR, U32, returns=BOOL)
def transfer(warp_pointer: Value, op: Value, mask: Value, *, space: str, size: int, write: bool) -> Value:
    """Move `size` bytes a lane between the cluster's `addresses` and its `data`; false after a fault."""
    warp, piece = Record(Warp, warp_pointer), Type("u", 8 * size) if size <= 8 else U64.times(size // 8)
    if space in FLAT_SPACES:
        _prefetch(warp, op, size, trips=4)
    if space != "local":
        with shortcut(Record(Cluster, warp.cluster), op, 1) as succeed:
            _move_groups(warp, op, mask, space, piece, write, succeed)
    staged, pointers = Record(Cluster, warp.cluster).at("data"), scratch(LANES * PTR.size)
    _resolve(warp, op, mask, pointers, space, size, write, diverts_idle=write)
    # A load is made up in whole vectors, since the host stalls where it reads at once what it wrote in pieces.
    together = 1 if write else min(max(host().vector_bytes // size, 1), LANES)
    step = max(together, _GROUP)
    with loop(LANES, step=step) as first, when(mask >> first & (1 << step) - 1 != 0):
        some, own = pointers + first * PTR.size, staged + first * size
        for start in range(0, step, together):
            if write:
                some.load(PTR, start).store(own.load(piece, start))
            else:
                pieces = [some.load(PTR, lane).load(piece) for lane in range(start, start + together)]
                (own + start * size).store(concatenate(pieces))
    return constant(1, BOOL)
