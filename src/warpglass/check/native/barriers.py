"""What the barriers of a warp, a block and a cluster order, how they are misused, and how threads begin and end.

Shared memory exists only while its block runs, so accesses from outside must fall between its start and its exit.
"""

from __future__ import annotations

from ctypes import sizeof

from warpglass.check.native import deferred_reads, shadow_memory
from warpglass.check.native.definedness import UNWRITTEN
from warpglass.check.native.problems import Problem
from warpglass.check.native.state import (
    LINE,
    BarrierState,
    BlockState,
    ClusterState,
    Epoch,
    Exemption,
    LaunchState,
    Layer,
    ShadowCell,
    Trait,
    WarpContext,
    WarpState,
)
from warpglass.check.native.support import (
    FALSE,
    GOLDEN_RATIO,
    add_violation,
    copy_epoch,
    element,
    fill_epoch,
    info_of,
    leave_if,
    new_epoch,
    report_current,
    report_pair,
    rewind,
    routine,
)
from warpglass.check.native.vector_clocks import (
    clear_view,
    each_own_view,
    ensure_view,
    join,
    join_view,
    known_lanes,
    layer,
    merge_groups,
    new_view,
    snapshot,
    synchronise,
)
from warpglass.codegen.flow import Variable, each_bit, forever, leave, loop, when
from warpglass.codegen.ops import copy_bytes, maximum, perform, popcount, select, to_mask, trailing_zeros, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.types import PTR, U8, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.engine.native.state import SHARED_WINDOW, Block, Cluster, Warp
from warpglass.engine.native.waiting import block_at, warp_at
from warpglass.engine.program.places import RESERVED_SHARED_BYTES
from warpglass.isa.machine import ALL_LANES, LANES


def block_of(here: WarpContext, rank: Value) -> Record:
    return element(BlockState, here.cluster.blocks, rank)


def _last_remote_access(here: WarpContext, rank: Value, agent: Value) -> Record:
    return element(Epoch, here.cluster.remote_accesses, rank * here.launch.agents + agent)


@routine(WarpContext, U32, U64, U32)
def note_remote_access(here: WarpContext, rank: Value, address: Value, lane: Value) -> None:
    """For the current epoch and view."""
    launch, block, epoch = here.launch, block_of(here, rank), here.launch.part("epoch")
    with when(block.live_warps == 0):
        add_violation(launch, Problem.PEER_EXITED, epoch, lane, block.at("exit"), 0, address + SHARED_WINDOW)
        leave()
    access = _last_remote_access(here, rank, epoch.agent)
    copy_epoch(access, epoch)
    access.lanes, access.traits, block.has_remote_accesses = 1 << lane, epoch.traits & ~int(Trait.STRIDED), 1
    with when((block.pointer != here.warp.block) & (here.warp.has_met_cluster == 0)):
        with loop((rank + 1) * launch.block_warps, rank * launch.block_warps) as number:
            leave_if(known_lanes(launch, launch.view, number, constant(1, U32)) != 0)
        report_current(here, Problem.PEER_NOT_STARTED, lane, address + SHARED_WINDOW)


@routine(WarpContext)
def close_block(here: WarpContext) -> None:
    """The last thread of this warp's block has exited."""
    launch, block = here.launch, here.block
    views = [ensure_view(here, block.at(name)) for name in ("exited", "cluster_arrivals")]
    with loop(launch.agents) as agent:
        access = _last_remote_access(here, here.warp.number // launch.block_warps, agent)
        with when(access.time != 0):
            known = [known_lanes(launch, view, agent, access.time) for view in views]
            with when(access.lanes & ~(known[0] | known[1]) != 0):
                add_violation(launch, Problem.PEER_EXITED, access, trailing_zeros(access.lanes), block.at("exit"), 0, 0)
            access.time = 0


def _mark_unwritten(words: Value, size: Value) -> None:
    perform("llvm.memset.p0.i64", words, constant(UNWRITTEN, U8), size.to(U64), FALSE)


@routine(PTR)
def start_cluster(cluster_pointer: Value) -> None:
    engine = Record(Cluster, cluster_pointer)
    cluster = Record(ClusterState, engine.watch)
    launch = Record(LaunchState, cluster.launch)
    rewind(cluster.part("arena"))
    zero_bytes(cluster.at("arrivals_view"), sizeof(ClusterState) - ClusterState.arrivals_view.offset)
    cluster.index, cluster.now = engine.index.to(U32), 1
    shared_bytes = (launch.blocks * launch.shared_stride).to(U64)
    launch.sequence = maximum(launch.sequence, engine.next_index << 32)
    cluster.random = (launch.seed + engine.index) * GOLDEN_RATIO | 1
    cluster.cells = shadow_memory.new_slab(launch, cluster.at("arena"))
    zero_bytes(cluster.cells, shared_bytes // LINE * sizeof(ShadowCell))
    _mark_unwritten(cluster.words, shared_bytes)
    _mark_unwritten(cluster.local_words, (launch.warps * LANES).to(U64) * launch.local_bytes.to(U64))
    with loop(launch.blocks) as rank:
        block, running = element(BlockState, cluster.blocks, rank), block_at(engine, rank)
        zero_bytes(block.pointer, BlockState.barriers.offset + block.barriers_used * sizeof(BarrierState))
        zero_bytes(cluster.words + rank * launch.shared_stride, RESERVED_SHARED_BYTES)  # the system fills its share
        block.shared, block.live_warps = running.shared, launch.block_warps
        with loop(launch.block_warps) as index:
            _start_warp(cluster, block, warp_at(engine, running, index), rank * launch.block_warps + index)


def _start_warp(cluster: Record, block: Record, running: Record, number: Value) -> None:
    launch, warp = Record(LaunchState, cluster.launch), element(WarpState, cluster.warps, number)
    shadows = cluster.shadows + number.to(U64) * launch.shadow_bytes.to(U64)
    with when(warp.dirty_bytes != 0):
        zero_bytes(shadows, warp.dirty_bytes)
    with when(launch.initial_shadow_bytes != 0):
        copy_bytes(shadows, launch.initial_shadows, launch.initial_shadow_bytes)
    zero_bytes(warp.pointer, WarpState.commits.offset)
    with when(launch.first_mbarrier_agent > launch.warps):
        zero_bytes(warp.at("commits"), WarpState.undefined_address.offset - WarpState.commits.offset)
    running.watch, warp.shadows = warp.pointer, shadows
    warp.launch, warp.cluster, warp.block = launch.pointer, cluster.pointer, block.pointer
    warp.local_words = cluster.local_words + (number * LANES).to(U64) * launch.local_bytes.to(U64)
    warp.number, warp.launched, warp.lane_groups = number, running.launched, 1
    warp.at("group_lanes").store(constant(ALL_LANES, U32))
    warp.at("group_views").store(new_view(WarpContext(warp.pointer)))


@routine(WarpContext, U32)
def exit_warp(here: WarpContext, place: Value) -> None:
    """An exit counts as an arrival at every later barrier that waits for all threads."""
    block = here.block
    with when(here.launch.tracks_exits != 0):
        join_view(here.launch, ensure_view(here, block.at("exited")), synchronise(here, ALL_LANES))
    block.live_warps -= 1
    with when(block.live_warps == 0):
        fill_epoch(block.part("exit"), here, place, 1)
        with when(block.has_remote_accesses != 0):
            close_block(here)


def _site(here: WarpContext, place: Value) -> Value:
    return info_of(here.launch, place).site


@routine(WarpContext, U32, U32, U32)
def gather_lanes(here: WarpContext, place: Value, fresh: Value, gathered: Value, *, aligned: bool) -> None:
    """Only part of a warp comes to a block's barrier."""
    with when(gathered == 0):
        here.warp.barrier_op, here.warp.is_split_at_barrier = place, int(aligned)
        leave()
    earlier = here.warp.barrier_op
    with when(_site(here, earlier) != _site(here, place)):
        pair = new_epoch(here, earlier, gathered), new_epoch(here, place, fresh)
        if aligned:
            report_pair(here, Problem.DIVERGENT_BARRIER, *pair)
        else:
            _note_mismatch(here, *pair)


@routine(WarpContext, U32, U32)
def exit_after_bypass(here: WarpContext, lanes: Value, gathered: Value) -> None:
    """Some of these lanes have read shared memory while the rest of their warp waited at a barrier."""
    warp = here.warp
    reads = new_epoch(here, warp.bypass_op, warp.bypass_lanes & lanes)
    with when(gathered != 0):
        report_pair(here, Problem.BYPASSED_BARRIER, new_epoch(here, warp.barrier_op, gathered), reads)


def _note_mismatch(here: WarpContext, first: Record, second: Record) -> None:
    block, is_behind = here.block, first.op < second.op
    with when(block.part("mismatch", 0).time == 0):
        copy_epoch(block.part("mismatch", 0), Record(Epoch, select(is_behind, first.pointer, second.pointer)))
        copy_epoch(block.part("mismatch", 1), Record(Epoch, select(is_behind, second.pointer, first.pointer)))
    block.mismatch_op, block.other_mismatch_op = first.op, second.op


@routine(WarpContext, PTR, U32, U32, U32, U32)
def arrive(
    here: WarpContext, engine_warp: Value, name: Value, place: Value, threads: Value, waits: Value, *, aligned: bool
) -> None:
    """A whole warp, just before the engine counts it."""
    launch, block, own = here.launch, here.block, 1 << here.warp.number % here.launch.block_warps
    barrier = block.part("barriers", name)
    with when(name >= block.barriers_used, likely=False):
        block.barriers_used = name + 1
    complete(here, Record(Warp, engine_warp).block, name)
    epoch = fill_epoch(barrier.part("last"), here, place, 1)
    view = synchronise(here, ALL_LANES)
    with when(barrier.arrived == 0):
        copy_epoch(barrier.part("first"), epoch)
        barrier.threads = threads
    first = barrier.part("first")
    counts = [select(count == 0, launch.block_warps * LANES, count) for count in (threads, barrier.threads)]
    with when(counts[0] != counts[1], likely=False):
        report_pair(here, Problem.BARRIER_COUNTS, epoch, first, name | counts[0] << 8 | counts[1] << 20)
    with when(barrier.arrived & own != 0, likely=False):
        report_pair(here, Problem.BARRIER_SHARED, epoch, first, name)
    with when(threads | barrier.previous_threads != 0):
        for previous in (barrier.part("previous_first"), barrier.part("previous_last")):
            with when(known_lanes(launch, view, previous.agent, previous.time) == 0, likely=False):
                report_pair(here, Problem.BARRIER_SHARED, epoch, previous, name)
    with when((threads | barrier.threads == 0) & (_site(here, place) != _site(here, first.op)), likely=False):
        _note_mismatch(here, first, epoch)
        if aligned:
            report_pair(here, Problem.DIFFERENT_BARRIERS, first, epoch)
    here.warp.barrier_op, here.warp.bypass_lanes, here.warp.is_split_at_barrier = place, 0, 0
    barrier.arrived |= own
    barrier.present += popcount(Record(Warp, engine_warp).alive)
    barrier.waiters |= select(waits != 0, own, 0)
    join_view(launch, ensure_view(here, barrier.at("arrivals_view")), view)


def _check_skipping(here: WarpContext, barrier: Record) -> None:
    """Threads that met others at a different barrier are one behind, if they later come to the others' on their own."""
    block, op = here.block, barrier.part("last").op
    with when((block.part("mismatch", 0).time != 0) & (barrier.threads == 0), likely=False):
        with when(block.mismatch_threads == 0):
            block.mismatch_threads = barrier.present
        is_at_either = (op == block.mismatch_op) | (op == block.other_mismatch_op)
        with when(is_at_either & (barrier.present < block.mismatch_threads)):
            report_pair(here, Problem.SKIPPED_BARRIER, block.part("mismatch", 0), block.part("mismatch", 1))


@routine(WarpContext, PTR, U32)
def complete(here: WarpContext, engine_block: Value, name: Value) -> None:
    """If the engine has released the barrier's warps since it was last looked at, they learn what all of them knew."""
    launch, cluster, block = here.launch, here.cluster, here.block
    barrier = block.part("barriers", name)
    leave_if((barrier.arrived == 0) | (Record(Block, engine_block).part("barriers", name).arrived != 0))
    arrivals_view = barrier.arrivals_view
    has_exits = (barrier.threads == 0) & (block.exited != 0) & here.grants(Exemption.EXIT_ARRIVES)
    with when(~here.grants(Exemption.FENCE_SERVES_OTHERS), likely=False):
        fences = layer(launch, arrivals_view, Layer.RELEASED_CLUSTER)
        zero_bytes(fences, (len(Layer) - Layer.RELEASED_CLUSTER) * launch.clock_bytes)
    with when(has_exits):
        join_view(launch, arrivals_view, block.exited)
    first_warp = here.warp.number - here.warp.number % launch.block_warps
    with each_bit(barrier.waiters) as index:
        waiter = element(WarpState, cluster.warps, first_warp + index)
        join_view(launch, merge_groups(waiter, ALL_LANES), arrivals_view)
    with when(popcount(barrier.waiters) == select(has_exits, block.live_warps, launch.block_warps)):
        deferred_reads.settle(here, arrivals_view)
    _check_skipping(here, barrier)
    clear_view(launch, arrivals_view)
    copy_epoch(barrier.part("previous_first"), barrier.part("first"))
    copy_epoch(barrier.part("previous_last"), barrier.part("last"))
    barrier.arrived, barrier.waiters, barrier.present, barrier.previous_threads = 0, 0, 0, barrier.threads


@routine(WarpContext, U32, U32)
def arrive_at_cluster(here: WarpContext, place: Value, lanes: Value, *, relaxed: bool) -> None:
    launch, cluster, repeaters = here.launch, here.cluster, lanes & here.warp.cluster_arrived
    with when(repeaters != 0, likely=False):
        own, earlier = (new_epoch(here, op, repeaters) for op in (place, here.warp.cluster_op))
        report_pair(here, Problem.CLUSTER_ARRIVES_TWICE, own, earlier)
    here.warp.cluster_arrived, here.warp.cluster_op = here.warp.cluster_arrived | lanes, place
    view, arrivals_view = snapshot(here, lanes), ensure_view(here, cluster.at("arrivals_view"))
    join(launch, ensure_view(here, cluster.at("met")), view)
    release_into(here, arrivals_view, view, relaxed)
    here.warp.cluster_awaited |= lanes


def release_into(here: WarpContext, arrivals_view: Value, view: Value, relaxed: bool) -> None:
    """A relaxed arrival passes on only what a fence has released."""
    launch = here.launch
    if relaxed:
        for index in (Layer.RELEASED_CLUSTER, Layer.RELEASED_GPU):
            join(launch, arrivals_view, layer(launch, view, index))
        for index in (Layer.PROXIED_SHARED, Layer.PROXIED_GLOBAL):
            join(launch, layer(launch, arrivals_view, index), layer(launch, view, index))
    else:
        join_view(launch, arrivals_view, view)


@routine(WarpContext, U32)
def pass_cluster(here: WarpContext, lanes: Value) -> None:
    launch, cluster = here.launch, here.cluster
    completed = ensure_view(here, cluster.at("completed"))
    with when(here.warp.cluster_awaited & lanes != 0):
        join_view(launch, completed, cluster.arrivals_view)
        with loop(launch.blocks) as rank:
            exited = block_of(here, rank).exited
            with when((exited != 0) & here.grants(Exemption.EXIT_ARRIVES)):
                join_view(launch, completed, exited)
        with loop(launch.warps) as number:
            element(WarpState, cluster.warps, number).cluster_awaited = 0
    with each_own_view(here, lanes) as view:
        join_view(launch, view, completed)
    join(launch, ensure_view(here, here.block.at("cluster_arrivals")), ensure_view(here, cluster.at("met")))
    here.warp.has_met_cluster, here.warp.cluster_arrived = 1, here.warp.cluster_arrived & ~lanes


@routine(WarpContext, U32, U32, PTR)
def compare_masks(here: WarpContext, place: Value, lanes: Value, members: Value) -> None:
    """Lanes that name each other must give the same mask."""
    with each_bit(lanes) as lane:
        mask = members.load(U32, lane)
        others = to_mask(members.load(U32.times(LANES)) != mask) & mask & lanes
        with when(others != 0):
            own, theirs = new_epoch(here, place, 1 << lane), new_epoch(here, place, others)
            report_pair(here, Problem.UNLIKE_MASKS, own, theirs, mask)
            leave()


@routine(WarpContext, U32, U32, U32, PTR, U32)
def offer_collective(
    here: WarpContext, place: Value, kind: Value, lanes: Value, members: Value, waiting: Value
) -> None:
    """Some lanes come to a collective. `waiting` are those that wait at one with the same member mask."""
    warp = here.warp
    mismatched = waiting & to_mask(warp.collective_kinds != kind)
    with when(mismatched != 0):
        theirs = new_epoch(here, warp.at("collective_ops").load(U32, trailing_zeros(mismatched)), mismatched)
        mask = members.load(U32, trailing_zeros(lanes))
        report_pair(here, Problem.MIXED_COLLECTIVES, theirs, new_epoch(here, place, lanes), mask)
    with each_bit(lanes) as lane:
        warp.at("collective_ops").store(place, lane)
        warp.at("collective_kinds").store(kind, lane)


@routine(WarpContext, U32, U32, PTR)
def pass_collective(here: WarpContext, lanes: Value, alive: Value, groups: Value) -> None:
    """Lanes that met may go on at different times; the first to do so speak for the rest."""
    warp = here.warp
    remaining = Variable(lanes & ~warp.synced)
    warp.synced &= ~lanes
    with forever() as end:
        end.leave_if(remaining.get() == 0)
        group = groups.load(U32, trailing_zeros(remaining.get())) | remaining.get() & -remaining.get()
        synchronise(here, select(group == alive, ALL_LANES, group))
        warp.synced |= group & ~lanes
        remaining.set(remaining.get() & ~group)
