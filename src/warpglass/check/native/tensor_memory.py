"""Tensor Memory: its allocations, the order of its accesses, and which of its cells hold a value.

A cell is 16 lanes of a column. Its *origin* is 0 if it holds a value. Otherwise the high half is the number of a cell
that nothing wrote, and the low half the place, plus one, of the product that read that cell; or UNREAD.
"""

from __future__ import annotations

from ctypes import sizeof
from enum import IntEnum

from warpglass.check.native import barriers, registers
from warpglass.check.native.problems import Problem
from warpglass.check.native.state import (
    BANDS,
    ISSUER_AT,
    TENSOR_WINDOW,
    AgentKind,
    Epoch,
    Layer,
    TensorCell,
    Trait,
    WarpContext,
)
from warpglass.check.native.support import (
    FALSE,
    TRUE,
    add_violation,
    copy_epoch,
    element,
    fill_epoch,
    new_epoch,
    report_pair,
    routine,
)
from warpglass.check.native.vector_clocks import (
    advance,
    each_lane_group,
    each_own_view,
    ensure_view,
    join,
    join_from,
    known_lanes,
    layer,
    synchronise,
    widened,
)
from warpglass.codegen.flow import each_bit, leave, loop, otherwise, scratch, when
from warpglass.codegen.ops import any_lane, copy_bytes, popcount, select, trailing_zeros, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.types import BOOL, PTR, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import ALL_LANES, TENSOR_COLUMNS, TENSOR_UNIT_COLUMNS
from warpglass.isa.tcgen05.tensor_memory import ALL_BANDS, units

_USE_MASK = 7
_PART = U64.times(4)
_UNREAD = 0xFFFF_FFFF
_HALF_WARP = 0xFFFF


class Use(IntEnum):
    """In the low bits of an epoch's traits. From PRODUCT on, one thread issues them and a commit completes them."""

    FREE = 0
    LOAD = 1
    STORE = 2
    PRODUCT = 3
    COPY = 4
    SHIFT = 5


_AGENT_KINDS = {Use.FREE: AgentKind.THREADS, Use.LOAD: AgentKind.TENSOR_LOADS, Use.STORE: AgentKind.TENSOR_STORES}


def cell_number(rank: Value, band: Value, column: Value) -> Value:
    return (rank * BANDS + band) * TENSOR_COLUMNS + column


def _use(epoch: Record) -> Value:
    return epoch.traits & _USE_MASK


def _issuer(epoch: Record) -> Value:
    return epoch.traits >> ISSUER_AT


def _knows(launch: Record, clock: Value, epoch: Record, agent_kind: AgentKind | None = None) -> Value:
    """That an operation is complete; or with an `agent_kind`, that its thread has gone past it as that agent."""
    agent = epoch.agent if agent_kind is None else launch.warps * int(agent_kind) + _issuer(epoch)
    return known_lanes(launch, clock, agent, epoch.time) & epoch.lanes == epoch.lanes


def _is_pipelined(earlier: Record, mine: Record) -> Value:
    """The pairs that the manual lists. Two products that both write are taken to have one accumulator."""
    first, second, both_write = _use(earlier), _use(mine), earlier.traits & mine.traits & int(Trait.WRITES) != 0
    after_product = ((second == Use.PRODUCT) & both_write) | (second == Use.SHIFT)
    after_move = (second == Use.PRODUCT) | ((first == Use.SHIFT) & (second == Use.COPY))
    return select(first == Use.PRODUCT, after_product, after_move)


@routine(WarpContext, Epoch, U32)
def _classify(here: WarpContext, earlier: Record, number: Value) -> None:
    """An earlier access to a cell and the current one, of which at least one writes."""
    launch, mine, view = here.launch, here.launch.part("epoch"), here.launch.view

    def report_if(condition: Value, problem: Problem) -> None:
        with when(condition):
            report_pair(here, problem, mine, earlier, number.to(U64) + TENSOR_WINDOW)
            leave()

    is_queued, queues = _use(earlier) >= Use.PRODUCT, _use(mine) >= Use.PRODUCT
    is_own = (_issuer(earlier) == _issuer(mine)) & (~is_queued | (earlier.lanes == mine.lanes))
    is_fenced = _knows(launch, view, earlier, AgentKind.TENSOR_FENCES)
    fenced = ensure_view(here, here.warp.at("fenced"))
    with when(_knows(launch, view, earlier)):
        with when(~is_own & (_use(mine) != Use.FREE) & (_use(earlier) != Use.FREE)):
            report_if(~is_queued & ~is_fenced, Problem.NO_FENCE_BEFORE_SYNC)
            report_if(~_knows(launch, fenced, earlier), Problem.NO_FENCE_AFTER_SYNC)
        leave()
    is_issued = is_own | is_fenced | _knows(launch, view, earlier, AgentKind.THREADS)
    report_if(is_queued & ~queues & (is_issued | (_use(mine) != Use.STORE)), Problem.TENSOR_NOT_COMMITTED)
    report_if(~is_issued, Problem.TENSOR_RACE)
    with when(~is_queued):
        is_used = (_use(earlier) == Use.LOAD) & (known_lanes(launch, view, earlier.agent, earlier.time) != 0)
        report_if(is_used, Problem.TENSOR_LOAD_ONLY_USED)
        stores_again = is_own & (_use(earlier) == Use.STORE) & (_use(mine) == Use.STORE)
        report_if(~stores_again, Problem.TENSOR_NOT_AWAITED)
    with when(~is_own):  # the commit of the later then stands for both
        advance(launch, ensure_view(here, here.warp.at("predecessors")), earlier.agent, earlier.lanes, earlier.time)
        report_if(~is_fenced, Problem.NO_FENCE_BEFORE_SYNC)
        report_if(~_knows(launch, fenced, earlier, AgentKind.TENSOR_FENCES), Problem.NO_FENCE_AFTER_SYNC)
    report_if(~is_queued | ~_is_pipelined(earlier, mine), Problem.TENSOR_NOT_PIPELINED)


def _inspect(here: WarpContext, cell: Record, number: Value, use: Use, write: bool) -> None:
    launch, mine = here.launch, here.launch.part("epoch")
    reads = [cell.part("product"), cell.part("loads", 0), cell.part("loads", 1)]
    for earlier in [cell.part("write"), *reads * write]:
        with when(earlier.time != 0):
            _classify(here, earlier, number)
    if write:
        copy_epoch(cell.part("write"), mine)
        for read in reads:
            read.time = 0
    elif use is Use.LOAD:
        is_spent = (reads[1].time == 0) | (reads[1].agent == mine.agent) | _knows(launch, launch.view, reads[1])
        copy_epoch(Record(Epoch, select(is_spent, reads[1].pointer, reads[2].pointer)), mine)
    else:
        copy_epoch(reads[0], mine)


def _differ(first: Value, second: Value) -> Value:
    bits = constant(0, _PART)
    for part in range(sizeof(TensorCell) // _PART.size):
        bits |= first.load(_PART, part) ^ second.load(_PART, part)
    return any_lane(bits != 0)


@routine(WarpContext, U32, U32, U32, U32, U32, U32)
def touch(
    here: WarpContext, place: Value, lanes: Value, rank: Value, bands: Value, column: Value, count: Value,
    *, use: Use, write: bool,
) -> None:  # fmt: skip
    """A cell that is like the one before it has the same fate, so a run of them is judged once."""
    launch, before = here.launch, scratch(sizeof(TensorCell))
    own_lanes = lanes if use >= Use.PRODUCT else constant(ALL_LANES, U32)
    epoch = fill_epoch(launch.part("epoch"), here, place, own_lanes, int(Trait.WRITES) * write | use)
    epoch.agent = here.agent(_AGENT_KINDS.get(use, AgentKind.WGMMA))
    with each_lane_group(here, lanes & -lanes) as (view, _), each_bit(bands) as band:
        launch.view, first = view, cell_number(rank, band, column)
        with loop(first + count, first) as number:
            cell = element(TensorCell, here.cluster.tensor_cells, number)
            with when((number == first) | _differ(cell.pointer, before), likely=False):
                copy_bytes(before, cell.pointer, sizeof(TensorCell))
                _inspect(here, cell, number, use, write)
            with otherwise():
                copy_bytes(cell.pointer, cell.pointer + -sizeof(TensorCell), sizeof(TensorCell))


def _origins(here: WarpContext, rank: Value, band: Value, column: Value) -> Value:
    return here.cluster.tensor_origins + cell_number(rank, band, column) * U64.size


def _blamed(origin: Value, place: Value) -> Value:
    return select(origin.to(U32) == _UNREAD, origin & ~_UNREAD | (place + 1).to(U64), origin)


@routine(PTR, U32, returns=BOOL)
def _has_no_value(origins: Value, count: Value) -> Value:
    with loop(count) as index, when(origins.load(U64, index) == 0):
        leave(FALSE)
    return TRUE


@routine(WarpContext, U32, U32, U32, U32)
def fill_values(here: WarpContext, rank: Value, bands: Value, column: Value, count: Value, *, defined: bool) -> None:
    with each_bit(bands) as band:
        origins, first = _origins(here, rank, band, column), cell_number(rank, band, column)
        if defined:
            zero_bytes(origins, count * U64.size)
        else:
            with loop(count) as index:
                origins.store((first + index).to(U64) << 32 | _UNREAD, index)


@routine(WarpContext, U32, U32, U32, U32, U32, BOOL)
def write_product(
    here: WarpContext, place: Value, rank: Value, bands: Value, column: Value, count: Value, accumulates: Value
) -> None:
    here.launch.product_column, here.launch.product_columns = column, count
    with when(~accumulates):
        fill_values(here, rank, bands, column, count, defined=True)
        leave()
    with each_bit(bands) as band:
        origins = _origins(here, rank, band, column)
        with loop(count) as index, when(origins.load(U64, index) != 0, likely=False):
            origins.store(_blamed(origins.load(U64, index), place), index)


@routine(WarpContext, U32, U32, U32, U32, U32)
def read_factor(here: WarpContext, place: Value, rank: Value, bands: Value, column: Value, count: Value) -> None:
    """A, scale factors or metadata without any value poison those lanes of the product that was last written."""
    with each_bit(bands) as band:
        origins, results = (_origins(here, rank, band, each) for each in (column, here.launch.product_column))
        with when(_has_no_value(origins, count), likely=False), loop(here.launch.product_columns) as index:
            results.store(_blamed(origins.load(U64), place), index)


@routine(WarpContext, U32, U32, U32, U32, U32, U32, U32)
def load_values(
    here: WarpContext, place: Value, lanes: Value, rank: Value, bands: Value, column: Value, count: Value,
    repeats: Value,
) -> None:  # fmt: skip
    """Each of the `repeats` of a shape gives a share of the registers, from a share of the columns."""
    columns, width = count // repeats, registers.result_count(here, place) // repeats
    with each_bit(bands) as band, loop(repeats) as repeat:
        origins = _origins(here, rank, band, column + repeat * columns)
        with when(origins.load(U64) != 0, likely=False), when(_has_no_value(origins, columns)), loop(width) as index:
            share = select(popcount(bands) == 1, lanes, _HALF_WARP << 16 * (band - trailing_zeros(bands)))
            origin = _blamed(origins.load(U64), place)
            address, cause = (origin >> 32) + TENSOR_WINDOW, origin.to(U32) - 1
            registers.poison(here, place, repeat * width + index, share, address, cause)


def _rank(here: WarpContext) -> Value:
    return here.warp.number // here.launch.block_warps


@routine(WarpContext, U32, U32)
def allocate(here: WarpContext, place: Value, held: Value, *, paired: bool) -> None:
    """`held` has the block's units, with the new ones."""
    block, rank = here.block, _rank(here)
    added = held & ~block.tensor_held
    with each_bit(added & ~block.tensor_cleared) as unit, loop(BANDS) as band:
        first = element(TensorCell, here.cluster.tensor_cells, cell_number(rank, band, unit * TENSOR_UNIT_COLUMNS))
        zero_bytes(first.pointer, TENSOR_UNIT_COLUMNS * sizeof(TensorCell))
    column, count = trailing_zeros(added) * TENSOR_UNIT_COLUMNS, popcount(added) * TENSOR_UNIT_COLUMNS
    fill_values(here, rank, ALL_BANDS, column, count, defined=False)
    block.tensor_held, block.tensor_cleared = held, block.tensor_cleared | added
    block.tensor_starts = block.tensor_starts & ~added | added & -added
    block.tensor_allocations, block.allocated_columns = block.tensor_allocations + 1, count
    fill_epoch(block.part("allocation"), here, place, 1)
    if paired:
        peer = barriers.block_of(here, rank ^ 1)
        with when((peer.tensor_allocations == block.tensor_allocations) & (peer.allocated_columns != count)):
            counts = (count << 8 | peer.allocated_columns << 20).to(U64)
            report_pair(here, Problem.PAIR_COLUMNS, block.part("allocation"), peer.part("allocation"), counts)


@routine(WarpContext, U32, U32, U32)
def free(here: WarpContext, place: Value, column: Value, count: Value, *, paired: bool) -> None:
    """The first of a pair may wait for the second, which therefore must not wait for what the first does next."""
    block, view = here.block, synchronise(here, ALL_LANES)
    block.tensor_held &= ~units(column, count)
    block.tensor_frees += 1
    fill_epoch(block.part("freeing"), here, place, 1)
    if paired:
        peer = barriers.block_of(here, _rank(here) ^ 1)
        first = peer.part("freeing")
        is_after = known_lanes(here.launch, view, first.agent, first.time) != 0
        with when((peer.tensor_frees == block.tensor_frees) & is_after):
            report_pair(here, Problem.PAIR_FREED_IN_TURN, first, block.part("freeing"))


@routine(WarpContext, U32, U32, U32, U32, U32, U32)
def check_allocation(
    here: WarpContext, place: Value, lanes: Value, rank: Value, bands: Value, column: Value, count: Value
) -> None:
    """The engine refuses columns that the block does not hold. These run from one of its allocations into the next."""
    touched = units(column, count)
    crossed = barriers.block_of(here, rank).tensor_starts & touched & touched - 1
    with when(crossed != 0, likely=False):
        number = cell_number(rank, trailing_zeros(bands), trailing_zeros(crossed) * TENSOR_UNIT_COLUMNS)
        epoch, address = new_epoch(here, place, lanes).pointer, number.to(U64) + TENSOR_WINDOW
        add_violation(here.launch, Problem.ACROSS_ALLOCATIONS, epoch, trailing_zeros(lanes), 0, 0, address)


@routine(WarpContext, U32)
def advance_agent(here: WarpContext, lanes: Value, *, agent_kind: AgentKind) -> None:
    """A wait, or a fence before a synchronisation. A relaxed arrival is enough to pass either on."""
    launch, now = here.launch, here.tick()
    with each_own_view(here, lanes) as view:
        released = layer(launch, view, Layer.RELEASED_CLUSTER)
        for clock in (view, released):
            advance(launch, clock, here.agent(agent_kind), widened(here, lanes), now)
        if agent_kind is AgentKind.TENSOR_FENCES:
            join_from(launch, released, view, launch.warps)


@routine(WarpContext, U32)
def fence_after_sync(here: WarpContext, lanes: Value) -> None:
    """It acquires the asynchronous work that a relaxed wait has seen, but no thread's ordinary accesses."""
    launch = here.launch
    with each_own_view(here, lanes) as view:
        join_from(launch, view, layer(launch, view, Layer.OBSERVED_CLUSTER), launch.warps)
        join(launch, ensure_view(here, here.warp.at("fenced")), view)
