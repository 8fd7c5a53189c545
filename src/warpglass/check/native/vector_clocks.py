"""Vector clocks with a row for each agent of a cluster, and unchanging trees of them for other clusters.

Trees share their branches, so a grid's worth of knowledge passes through a counter at a logarithmic cost a block.
A warp's lanes share one view, which is a set of clocks, until some of them learn what the others do not.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof

from warpglass.check.native.state import ROWS_AT_ONCE, AgentKind, LaunchState, Layer, VectorClock, WarpContext
from warpglass.check.native.support import FALSE, NULL, TRUE, allocate, leave_if, routine
from warpglass.codegen.flow import Variable, forever, leave, loop, otherwise, when
from warpglass.codegen.ops import any_lane, copy_bytes, maximum, minimum, select, to_mask, trailing_zeros, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.types import BOOL, PTR, U32, U64
from warpglass.codegen.value import Value, as_value, constant
from warpglass.isa.machine import ALL_LANES

_ROWS = U32.times(ROWS_AT_ONCE)


def layer(launch: Record, view: Value, index: Value | int) -> Value:
    return view + launch.clock_bytes * (index if isinstance(index, Value) else int(index))


def _row(launch: Record, clock: Value, agent: Value) -> list[Value]:
    first, column = clock + sizeof(VectorClock) + agent * U32.size, launch.agents * U32.size
    return [first, first + column, first + 2 * column]


def time_of(clock: Value, agent: Value) -> Value:
    """Up to when all of an agent's lanes are known."""
    return (clock + sizeof(VectorClock)).load(U32, agent)


def known_lanes(launch: Record, clock: Value, agent: Value, time: Value) -> Value:
    whole, partial, lanes = (at.load(U32) for at in _row(launch, clock, agent))
    return select(time <= whole, ALL_LANES, select(time <= partial, lanes, 0))


def new_view(here: WarpContext) -> Value:
    return allocate(here.launch, here.cluster.at("arena"), here.launch.clock_bytes.to(U64) * len(Layer))


def ensure_view(here: WarpContext, slot: Value) -> Value:
    """The view whose address is kept at `slot`, made on first use."""
    with when(slot.load(PTR) == 0, likely=False):
        slot.store(new_view(here))
    return slot.load(PTR)


def _combine(row: list[Value], whole: Value, partial: Value, lanes: Value) -> None:
    """Two sets of lanes get the later of their times, which can hide a race but never invent one."""
    own_whole, own_partial, own_lanes = (at.load(whole.type) for at in row)
    both = maximum(own_whole, whole)
    lanes = select(own_partial > both, own_lanes, 0) | select(partial > both, lanes, 0)
    partial = maximum(own_partial, partial)
    for at, value in zip(row, [select(lanes == ALL_LANES, partial, both), partial, lanes], strict=True):
        at.store(value)


@routine(LaunchState, PTR, U32, U32, U32)
def advance(launch: Record, clock: Value, agent: Value, lanes: Value, time: Value) -> None:
    _combine(_row(launch, clock, agent), constant(0, U32), time, lanes)
    Record(VectorClock, clock).used, Record(VectorClock, clock).published = 1, 0


@routine(LaunchState, PTR, PTR)
def join(launch: Record, clock: Value, source: Value) -> None:
    to, added = Record(VectorClock, clock), Record(VectorClock, source)
    with when(added.used != 0):
        with loop(launch.agents, step=ROWS_AT_ONCE) as agent:
            _combine(_row(launch, clock, agent), *(at.load(_ROWS) for at in _row(launch, source, agent)))
        to.used, to.published = 1, 0
        with when(added.foreign != 0, likely=False):
            join_tree(launch, clock, added.foreign)


@routine(LaunchState, PTR, PTR, U32)
def join_from(launch: Record, clock: Value, source: Value, first_agent: Value) -> None:
    to = Record(VectorClock, clock)
    with when(Record(VectorClock, source).used != 0):
        with loop(launch.agents, first_agent) as agent:
            _combine(_row(launch, clock, agent), *(at.load(U32) for at in _row(launch, source, agent)))
        to.used, to.published = 1, 0


@routine(LaunchState, PTR, PTR)
def meet(launch: Record, clock: Value, source: Value) -> None:
    """Keep only what both know of the cluster's agents; where both know some lanes, those of either."""
    with loop(launch.agents, step=ROWS_AT_ONCE) as agent:
        row = _row(launch, clock, agent)
        rows = [[at.load(_ROWS) for at in each] for each in (row, _row(launch, source, agent))]
        newest = minimum(*(maximum(whole, partial) for whole, partial, _ in rows))
        first, second = (select(whole < newest, lanes, 0) for whole, _, lanes in rows)
        for at, value in zip(row, [minimum(rows[0][0], rows[1][0]), newest, first | second], strict=True):
            at.store(value)


def join_tree(launch: Record, clock: Value, tree: Value) -> None:
    to = Record(VectorClock, clock)
    merged = merge(launch, to.foreign, tree)
    with when(merged != to.foreign):
        to.foreign, to.used, to.published = merged, 1, 0


@routine(LaunchState, PTR, PTR)
def join_view(launch: Record, view: Value, source: Value) -> None:
    with loop(len(Layer)) as index, when(Record(VectorClock, layer(launch, source, index)).used != 0):
        join(launch, layer(launch, view, index), layer(launch, source, index))


@routine(LaunchState, PTR)
def clear_view(launch: Record, view: Value) -> None:
    with loop(len(Layer)) as index, when(Record(VectorClock, layer(launch, view, index)).used != 0):
        zero_bytes(layer(launch, view, index), launch.clock_bytes)


@routine(LaunchState, PTR, U32, returns=PTR)
def leaf_of(launch: Record, tree: Value, cluster: Value) -> Value:
    """The first layers of a view of that cluster's agents, or null."""
    node = Variable(tree)
    with loop(launch.tree_depth) as bit:
        leave_if(node.get() == 0, node.get())
        node.set(node.get().load(PTR, cluster >> bit & 1))
    return node.get()


def _persistent(launch: Record, size: Value | int) -> Value:
    return allocate(launch, launch.at("arena"), as_value(size, U64).to(U64))


@contextmanager
def each_carried_layer(launch: Record, *views: Value) -> Iterator[list[Value]]:
    with loop(launch.carried_layers) as index:
        yield [layer(launch, view, index) for view in views]


@routine(LaunchState, PTR, PTR, U32, returns=PTR)
def publish(launch: Record, clock: Value, view: Value, cluster: Value) -> Value:
    """A tree of all that `clock` knows, with the proxy fences that `view` knows. It is null if there is nothing."""
    source = Record(VectorClock, clock)
    leave_if((source.used == 0) | (source.published != 0), source.published)
    leaf = _persistent(launch, launch.clock_bytes * launch.carried_layers)
    with each_carried_layer(launch, leaf, view) as (to, added):
        copy_bytes(to, select(to == leaf, clock, added), launch.clock_bytes)
        Record(VectorClock, to).foreign = 0
    node = Variable(leaf)
    with loop(launch.tree_depth) as height:
        parent = _persistent(launch, 2 * PTR.size)
        parent.store(node.get(), cluster >> launch.tree_depth - 1 - height & 1)
        node.set(parent)
    source.published = merge(launch, source.foreign, node.get())
    return source.published


@routine(LaunchState, PTR, PTR, returns=BOOL)
def _covers(launch: Record, leaf: Value, other: Value) -> Value:
    with each_carried_layer(launch, leaf, other) as clocks, loop(launch.agents, step=ROWS_AT_ONCE) as agent:
        whole, partial, lanes = (at.load(_ROWS) for at in _row(launch, clocks[0], agent))
        its_whole, its_partial, its_lanes = (at.load(_ROWS) for at in _row(launch, clocks[1], agent))
        has_more_lanes = (its_partial > whole) & ((its_partial > partial) | (its_lanes & ~lanes != 0))
        leave_if(any_lane((its_whole > whole) | has_more_lanes), FALSE)
    return TRUE


@routine(LaunchState, PTR, PTR, U32, returns=PTR)
def _merge_nodes(launch: Record, first: Value, second: Value, height: Value) -> Value:
    leave_if((first == second) | (first == 0) | (second == 0), select(second == 0, first, second))
    with when(height == 0):
        for leaf, other in ((second, first), (first, second)):
            leave_if(_covers(launch, leaf, other), leaf)
        both = _persistent(launch, launch.clock_bytes * launch.carried_layers)
        for leaf in (first, second):
            with each_carried_layer(launch, both, leaf) as (to, added):
                join(launch, to, added)
        leave(both)
    children = [_merge_nodes(launch, first.load(PTR, side), second.load(PTR, side), height - 1) for side in range(2)]
    for node in (second, first):
        leave_if((children[0] == node.load(PTR)) & (children[1] == node.load(PTR, 1)), node)
    parent = _persistent(launch, 2 * PTR.size)
    for side, child in enumerate(children):
        parent.store(child, side)
    return parent


@routine(LaunchState, PTR, PTR, returns=PTR)
def merge(launch: Record, first: Value, second: Value) -> Value:
    """The last answer is kept, since the lanes of a warp and the trips of a polling loop ask the same."""
    with when((second != launch.merged_second) | ((first != launch.merged_first) & (first != launch.merged))):
        launch.merged = _merge_nodes(launch, first, second, launch.tree_depth)
        launch.merged_first, launch.merged_second = first, second
    return launch.merged


def widened(here: WarpContext, lanes: Value) -> Value:
    """Lanes that were never launched count along with a whole warp."""
    return select(lanes == here.warp.launched, ALL_LANES, lanes)


def advance_own(here: WarpContext, clock: Value, lanes: Value, now: Value) -> None:
    """What these lanes have done, and the copies that each has waited for."""
    advance(here.launch, clock, here.warp.number, lanes, now)
    with when(here.warp.has_copied != 0):
        _advance_copies(here, clock, lanes)


@routine(WarpContext, PTR, U32)
def _advance_copies(here: WarpContext, clock: Value, lanes: Value) -> None:
    remaining = Variable(lanes)
    with forever() as end:
        time = here.warp.at("copies_done").load(U32, trailing_zeros(remaining.get()))
        alike = to_mask(here.warp.copies_done == time) & lanes
        advance(here.launch, clock, here.agent(AgentKind.COPIES), alike, time)
        remaining.set(remaining.get() & ~alike)
        end.leave_if(remaining.get() == 0)


@contextmanager
def each_lane_group(here: WarpContext, lanes: Value) -> Iterator[tuple[Value, Value]]:
    """The view of each group among these lanes, and its share of them. The view is only to be read."""
    warp = here.warp
    with loop(warp.lane_groups) as index:
        share = warp.at("group_lanes").load(U32, index) & lanes
        with when(share != 0):
            yield warp.at("group_views").load(PTR, index), share


@contextmanager
def each_own_view(here: WarpContext, lanes: Value) -> Iterator[Value]:
    """The views of these lanes, which no other lane shares."""
    _split_groups(here, widened(here, lanes))
    with each_lane_group(here, lanes) as (view, _):
        yield view


@routine(WarpContext, U32)
def _split_groups(here: WarpContext, lanes: Value) -> None:
    warp, masks, views = here.warp, here.warp.at("group_lanes"), here.warp.at("group_views")
    with loop(warp.lane_groups) as index:
        members, added = masks.load(U32, index), warp.lane_groups
        with when((members & lanes != 0) & (members & ~lanes != 0)):
            view = ensure_view(here, views + added * PTR.size)
            copy_bytes(view, views.load(PTR, index), here.launch.clock_bytes * len(Layer))
            masks.store(members & ~lanes, index)
            masks.store(members & lanes, added)
            warp.lane_groups = added + 1


@routine(WarpContext, U32, returns=PTR)
def merge_groups(here: WarpContext, lanes: Value) -> Value:
    """Make one group of these lanes. Gives its view."""
    warp, masks, views = here.warp, here.warp.at("group_lanes"), here.warp.at("group_views")
    leave_if((warp.lane_groups == 1) & (lanes == ALL_LANES), views.load(PTR), likely=True)
    _split_groups(here, lanes)
    merged, kept = Variable(NULL), Variable(constant(0, U32))
    with loop(warp.lane_groups) as index:
        members, view = masks.load(U32, index), views.load(PTR, index)
        is_inside = members & lanes != 0
        with when(is_inside & (merged.get() != 0)):
            join_view(here.launch, merged.get(), view)
        with otherwise():
            merged.set(select(is_inside, view, merged.get()))
            masks.store(select(is_inside, lanes, members), kept.get())
            views.store(views.load(PTR, kept.get()), index)  # a view that is no longer used waits at the end
            views.store(view, kept.get())
            kept.set(kept.get() + 1)
    warp.lane_groups = kept.get()
    return merged.get()


@routine(WarpContext, U32, returns=PTR)
def synchronise(here: WarpContext, lanes: Value) -> Value:
    """These lanes learn what each of them has done, and knows. Gives their view."""
    with when((here.warp.lane_groups == 1) & (lanes == ALL_LANES) & (here.warp.has_copied == 0), likely=True):
        view, now = here.warp.at("group_views").load(PTR), here.tick()
        for at, value in zip(_row(here.launch, view, here.warp.number), (now, now, lanes), strict=True):
            at.store(value)
        Record(VectorClock, view).used, Record(VectorClock, view).published = 1, 0
        leave(view)
    view = merge_groups(here, lanes)
    advance_own(here, view, lanes, here.tick())
    return view


@routine(WarpContext, U32, returns=PTR)
def snapshot(here: WarpContext, lanes: Value) -> Value:
    """A view of what these lanes know and have done, which lasts until the next one is taken."""
    launch, taken = here.launch.pointer, here.launch.scratch_view
    clear_view(launch, taken)
    with each_lane_group(here, lanes) as (view, _):
        join_view(launch, taken, view)
    advance_own(here, taken, widened(here, lanes), here.tick())
    return taken
