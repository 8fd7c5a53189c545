"""Fences, release and acquire through memory, and the completion of groups of asynchronous work."""

from __future__ import annotations

from warpglass.check.native.shadow_memory import sync_object_at
from warpglass.check.native.state import GROUPS, AgentKind, Exemption, Layer, SyncObject, VectorClock, WarpContext
from warpglass.check.native.support import FALSE, NULL, leave_if, routine
from warpglass.check.native.vector_clocks import (
    advance,
    advance_own,
    each_carried_layer,
    each_own_view,
    join,
    join_tree,
    layer,
    leaf_of,
    merge,
    publish,
    snapshot,
    widened,
)
from warpglass.codegen.flow import Variable, each_bit, loop, when
from warpglass.codegen.ops import from_mask, maximum, minimum, select
from warpglass.codegen.record import Record
from warpglass.codegen.types import PTR, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.engine.native.journal import QUEUES
from warpglass.isa.machine import LANES, WARPGROUP_WARPS


def _capture(here: WarpContext, lanes: Value, layers: list[Layer]) -> None:
    """Add what these lanes know and have done to some layers of their views."""
    launch, now = here.launch, here.tick()
    with each_own_view(here, lanes) as view:
        for index in layers:
            join(launch, layer(launch, view, index), view)
            advance_own(here, layer(launch, view, index), widened(here, lanes), now)


@routine(WarpContext, U32)
def fence(here: WarpContext, lanes: Value, *, acquires: bool, releases: bool, far: bool) -> None:
    if acquires:
        with each_own_view(here, lanes) as view:
            for index in [Layer.OBSERVED_CLUSTER, Layer.OBSERVED_GPU][: 1 + far]:
                join(here.launch, view, layer(here.launch, view, index))
    if releases:
        _capture(here, lanes, [Layer.RELEASED_GPU if far else Layer.RELEASED_CLUSTER])


@routine(WarpContext, U32)
def fence_proxy(here: WarpContext, lanes: Value, *, space: str) -> None:
    layers = {"shared": [Layer.PROXIED_SHARED], "global": [Layer.PROXIED_GLOBAL]}
    _capture(here, lanes, layers.get(space, [Layer.PROXIED_SHARED, Layer.PROXIED_GLOBAL]))


def _block(here: WarpContext) -> Value:
    return here.warp.number // here.launch.block_warps + 1


def _released(here: WarpContext, lanes: Value, releases: bool) -> list[Value]:
    """The trees that a strong write publishes to the cluster only, and as far as its scope goes."""
    launch, cluster = here.launch.pointer, here.cluster.index
    if releases:
        view = snapshot(here, lanes)
        return [NULL, publish(launch, view, view, cluster)]
    trees = [Variable(NULL) for _ in range(2)]
    with loop(here.warp.lane_groups) as index, when(here.warp.at("group_lanes").load(U32, index) & lanes != 0):
        view = here.warp.at("group_views").load(PTR, index)
        for tree, part in zip(trees, (Layer.RELEASED_CLUSTER, Layer.RELEASED_GPU), strict=True):
            with when(Record(VectorClock, layer(here.launch, view, part)).used != 0):
                tree.set(merge(launch, tree.get(), publish(launch, layer(here.launch, view, part), view, cluster)))
    return [tree.get() for tree in trees]


@routine(WarpContext, U32, U64)
def write_strongly(here: WarpContext, lanes: Value, window: Value, *, releases: bool, far: bool, updates: bool) -> None:
    """At the current addresses. Only a write that `updates` the old value carries on what was released before it."""
    launch = here.launch
    near, wide = _released(here, lanes, releases)
    has_news = (near != 0) | (wide != 0)
    if updates:
        leave_if(~has_news)
    with each_bit(lanes) as lane:
        sync = Record(SyncObject, sync_object_at(here, launch.at("addresses").load(U64, lane) + window, has_news))
        with when(sync.pointer != 0):
            if not updates:
                sync.near, sync.far = 0, 0
            if far:
                sync.far = merge(launch, sync.far, wide)
            narrow = near if far else merge(launch, near, wide)
            with when(narrow != 0):
                kept = select(sync.near_cluster == here.cluster.index, sync.near, 0)
                is_own = (wide == 0) & (launch.has_cluster_fences == 0)
                sync.near_block = select(is_own & ((kept == 0) | (sync.near_block == _block(here))), _block(here), 0)
                sync.near, sync.near_cluster = merge(launch, kept, narrow), here.cluster.index


def _acquire(here: WarpContext, view: Value, tree: Value, index: Layer, foreign: Layer | None) -> None:
    """What a tree tells of this cluster goes to one layer, and what it tells of others may go to another."""
    launch = here.launch
    leaf = leaf_of(launch, tree, here.cluster.index)
    with when(leaf != 0), each_carried_layer(launch, view, leaf) as (to, added):
        join(launch, select(to == view, layer(launch, view, index), to), added)
    if foreign is not None:
        join_tree(launch, layer(launch, view, foreign), tree)


@routine(WarpContext, U32, U64)
def read_strongly(here: WarpContext, lanes: Value, window: Value, *, acquires: bool, far: bool) -> None:
    """At the current addresses. The lanes of one instruction acquire together."""
    near, wide = (Layer.KNOWN, Layer.KNOWN) if acquires else (Layer.OBSERVED_CLUSTER, Layer.OBSERVED_GPU)
    last = Variable(NULL)
    with each_bit(lanes) as lane:
        sync = Record(SyncObject, sync_object_at(here, here.launch.at("addresses").load(U64, lane) + window, FALSE))
        with when((sync.pointer != 0) & (sync.pointer != last.get())), each_own_view(here, lanes) as view:
            is_for_block = (sync.near_block == 0) | (sync.near_block == _block(here))
            with when((sync.near != 0) & (sync.near_cluster == here.cluster.index) & is_for_block):
                _acquire(here, view, sync.near, near, near)
            with when(sync.far != 0):
                _acquire(here, view, sync.far, near, wide if far else None)
        last.set(sync.pointer)


def place_in_warpgroup(here: WarpContext) -> Value:
    return here.warp.number % here.launch.block_warps % WARPGROUP_WARPS


def warpgroup_agent(here: WarpContext) -> Value:
    """The warps that wait as one share an agent for their wgmma."""
    is_shared = here.grants(Exemption.WARPGROUP_WAITS_AS_ONE)
    return here.agent(AgentKind.WGMMA) - select(is_shared, place_in_warpgroup(here), 0)


def _groups(here: WarpContext, queue: str) -> tuple[Value, Value]:
    """A queue's count of commits for each lane, and their times."""
    offset = QUEUES.index(queue) * LANES * U32.size
    return here.warp.at("commits") + offset, here.warp.at("commit_times") + offset * GROUPS


@routine(WarpContext, U32)
def commit(here: WarpContext, lanes: Value, *, queue: str) -> None:
    (counts, times), now = _groups(here, queue), here.tick()
    with each_bit(lanes) as lane:
        count = counts.load(U32, lane)
        times.store(now, count % GROUPS * LANES + lane)
        counts.store(count + 1, lane)
    if queue == "wgmma":
        here.warp.wgmma_committed = now


@routine(WarpContext, U32, U32)
def drain(here: WarpContext, lanes: Value, keep: Value, *, queue: str, reads_only: bool) -> None:
    launch, (counts, times), done = here.launch, _groups(here, queue), Variable(constant(0, U32))
    with each_bit(lanes) as lane, when(counts.load(U32, lane) > keep):
        group = counts.load(U32, lane) - 1 - minimum(keep, GROUPS - 1)
        done.set(maximum(done.get(), times.load(U32, group % GROUPS * LANES + lane)))
    if queue == "cp.async":  # the other lanes learn of it only by synchronising
        warp = here.warp
        warp.copies_done = maximum(warp.copies_done, select(from_mask(widened(here, lanes)), done.get(), 0))
        warp.has_copied |= done.get()
        return
    if queue == "wgmma":
        here.warp.wgmma_done = maximum(here.warp.wgmma_done, done.get())
        agents = [warpgroup_agent(here)]
    else:
        agents = [here.agent(AgentKind.BULK_READS), *([] if reads_only else [here.agent(AgentKind.BULK_WRITES)])]
    with each_own_view(here, lanes) as view:
        for agent in agents:
            for index in (Layer.KNOWN, Layer.RELEASED_CLUSTER):  # finished work needs no fence before a relaxed arrival
                advance(launch, layer(launch, view, index), agent, widened(here, lanes), done.get())
