"""Whether an earlier access to some bytes happens before the current one, and what it means if not."""

from __future__ import annotations

from ctypes import sizeof

from warpglass.check.native.problems import Problem
from warpglass.check.native.state import (
    ISSUER_AT,
    PROXY_MISSES,
    SCOPE_AT,
    SHIFT_MASK,
    AccessHistory,
    AgentKind,
    BlockState,
    Epoch,
    Exemption,
    LaunchState,
    Layer,
    ProxyMiss,
    Scope,
    Trait,
    VectorClock,
    Violation,
    WriteConflict,
)
from warpglass.check.native.support import (
    FALSE,
    GOLDEN_RATIO,
    TRUE,
    add_violation,
    copy_epoch,
    element,
    info_of,
    routine,
)
from warpglass.check.native.vector_clocks import known_lanes, layer, leaf_of, time_of
from warpglass.codegen.flow import Variable, each_bit, leave, loop, otherwise, when
from warpglass.codegen.ops import (
    concatenate,
    copy_bytes,
    external,
    leading_zeros,
    minimum,
    select,
    to_mask,
    trailing_zeros,
)
from warpglass.codegen.record import Record
from warpglass.codegen.types import BOOL, PTR, S32, U8, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import LANES

PATTERN = SHIFT_MASK | int(Trait.STRIDED)
_FIRST_CONFLICTS = 64
_ELEMENT = U8.times(16)  # the widest


def has(epoch: Record | CurrentAccess, trait: Trait) -> Value:
    return epoch.traits & int(trait) != 0


def scope_of(epoch: Record) -> Value:
    return epoch.traits >> SCOPE_AT & 3


def lanes_at(epoch: Record, address: Value) -> Value:
    lane = (address.to(U32) >> (epoch.traits & SHIFT_MASK)) + epoch.lanes & LANES - 1
    return select(has(epoch, Trait.STRIDED), 1 << lane, epoch.lanes)


def _piece(epoch: Record, size: Value) -> Value:
    """The most bytes that have the same lanes."""
    return select(has(epoch, Trait.STRIDED), minimum((1 << (epoch.traits & SHIFT_MASK)).to(U64), size), size)


def known_of(launch: Record, clock: Value, epoch: Record, index: Value | int) -> Value:
    """`index` is the layer to consult in the tree of other clusters."""
    lanes = Variable(constant(0, U32))
    with when(epoch.cluster == launch.part("epoch").cluster, likely=True):
        lanes.set(known_lanes(launch, clock, epoch.agent, epoch.time))
    with otherwise():
        leaf = leaf_of(launch, Record(VectorClock, clock).foreign, epoch.cluster)
        with when(leaf != 0):
            lanes.set(known_lanes(launch, layer(launch, leaf, index), epoch.agent, epoch.time))
    return lanes.get()


@routine(LaunchState, Epoch, U32, U64, U64, returns=BOOL)
def is_covered(launch: Record, epoch: Record, known: Value, start: Value, size: Value, *, own: bool) -> Value:
    """Whether the earlier access's lanes are all `known`, or with `own` are the accessing thread. Notes a clash."""
    mine = launch.part("epoch")
    distance, is_local = epoch.agent - (mine.traits >> ISSUER_AT), (epoch.cluster == mine.cluster) & int(own)
    is_own_warp, is_own_copy = is_local & (distance == 0), is_local & (distance == launch.warps * int(AgentKind.COPIES))
    with loop(start + size, start, minimum(_piece(epoch, size), _piece(mine, size))) as address:
        theirs, ours = lanes_at(epoch, address) & ~known, lanes_at(mine, address)
        has_waited = is_own_copy & (epoch.time <= launch.copies_done.load(U32, trailing_zeros(ours)))
        unknown = select((is_own_warp | has_waited) & (ours & ours - 1 == 0), theirs & ~ours, theirs)
        with when(unknown != 0):
            others = ours & ~(unknown & -unknown)
            launch.race_lane = trailing_zeros(select(others == 0, ours, others))
            launch.race_other_lane, launch.race_address = trailing_zeros(unknown), address
            leave(FALSE)
    return TRUE


@routine(LaunchState, Epoch, U64, U64, returns=BOOL)
def happens_before_by_lane(launch: Record, epoch: Record, start: Value, size: Value) -> Value:
    known = known_of(launch, launch.view, epoch, Layer.KNOWN)
    return is_covered(launch, epoch, known, start, size, own=True)


class CurrentAccess:
    """The epoch and the current view, read once into the host's registers. It serves as a Record of the epoch."""

    def __init__(self, launch: Record) -> None:
        mine = launch.part("epoch")
        self.launch, self.view = launch, launch.view
        self.time, self.agent, self.cluster = mine.time, mine.agent, mine.cluster
        self.lanes, self.op, self.traits = mine.lanes, mine.op, mine.traits

    def put(self, epoch: Record, lanes: Value | None = None) -> None:
        head = concatenate([self.time, self.agent, self.cluster, self.lanes])
        epoch.pointer.store(head if lanes is None else head.with_lane(3, lanes))
        epoch.at("op").store(self.traits.to(U64) << 32 | self.op.to(U64))

    def knows(self, epoch: Record) -> Value:
        """That of an earlier access by this cluster, in all its lanes."""
        return epoch.time <= time_of(self.view, epoch.agent)

    def is_own(self, epoch: Record) -> Value:
        """Whether an earlier access by this cluster had the same thread at every byte."""
        is_alike = (epoch.lanes == self.lanes) & ((epoch.traits ^ self.traits) & PATTERN == 0)
        has_one_lane = has(self, Trait.STRIDED) | (self.lanes & self.lanes - 1 == 0)
        return (epoch.agent == self.traits >> ISSUER_AT) & is_alike & has_one_lane

    def happens_after(self, epoch: Record) -> Value:
        """An empty epoch precedes all."""
        return (epoch.time == 0) | ((epoch.cluster == self.cluster) & (self.knows(epoch) | self.is_own(epoch)))


def happens_before(launch: Record, epoch: Record, start: Value, size: Value, matters: Value) -> Value:
    """Lanes are looked at one by one only if the answer `matters`."""
    answer = Variable(CurrentAccess(launch).happens_after(epoch))
    with when(~answer.get() & matters, likely=False):
        answer.set(happens_before_by_lane(launch, epoch, start, size))
    return answer.get()


def is_same_execution(epoch: Record, mine: Record | CurrentAccess) -> Value:
    is_same_agent = (epoch.agent == mine.agent) & (epoch.cluster == mine.cluster)
    return is_same_agent & (epoch.op == mine.op) & (epoch.time == mine.time)


def distance_to(launch: Record, epoch: Record) -> Value:
    mine = launch.part("epoch")
    first, second = ((each.traits >> ISSUER_AT) // launch.block_warps for each in (epoch, mine))
    within_cluster = select(first == second, constant(Scope.BLOCK, U32), Scope.CLUSTER)
    return select(epoch.cluster != mine.cluster, Scope.GPU, within_cluster)


def _report(launch: Record, problem: Value | Problem, epoch: Record) -> Value:
    address = launch.race_address + launch.window
    return add_violation(launch, problem, launch.at("epoch"), launch.race_lane, epoch, launch.race_other_lane, address)


def _proxy_miss(launch: Record, op: Value, earlier_op: Value) -> tuple[Record, Value]:
    """The slot of a pair of ops, and their key, which is never 0."""
    ops = (op + 1).to(U64) << 32 | earlier_op.to(U64)
    return element(ProxyMiss, launch.proxy_misses, (ops * GOLDEN_RATIO >> 48) % PROXY_MISSES), ops


@routine(LaunchState, Epoch, U64, U64)
def _check_proxies(launch: Record, epoch: Record, start: Value, size: Value) -> None:
    """An access through the async proxy follows an ordinary one."""
    index = select(launch.window == 0, constant(Layer.PROXIED_GLOBAL, U32), Layer.PROXIED_SHARED)
    known = Variable(known_of(launch, layer(launch, launch.view, index), epoch, Layer.KNOWN))
    with when(epoch.cluster != launch.part("epoch").cluster, likely=False):
        known.set(known.get() | known_of(launch, launch.view, epoch, index))
    with when(known.get() != -1), when(~is_covered(launch, epoch, known.get(), start, size, own=False)):
        is_stale_read = has(epoch, Trait.WRITES) & (epoch.agent < launch.warps)
        is_stale_read &= ~has(launch.part("epoch"), Trait.WRITES) | has(launch.part("epoch"), Trait.ATOMIC)
        problem = select(is_stale_read, constant(Problem.NO_PROXY_FENCE, U32), Problem.USUAL_PROXY_CROSSING)
        violation = _report(launch, problem, epoch)
        miss, ops = _proxy_miss(launch, launch.part("epoch").op, epoch.op)
        with when((violation != 0) & (launch.window != 0)):
            miss.ops, miss.violation = ops, violation


def check_shared_proxies(mine: CurrentAccess, epoch: Record, start: Value, size: Value | int) -> None:
    """As `_check_proxies`. Triton leaves the fence out for every tile, so a known pair of ops is only counted."""
    launch = mine.launch
    known = known_lanes(launch, layer(launch, mine.view, Layer.PROXIED_SHARED), epoch.agent, epoch.time)
    miss, ops = _proxy_miss(launch, mine.op, epoch.op)
    with when((known == 0) & (miss.ops == ops), likely=True):
        Record(Violation, miss.violation).count += 1
    with otherwise(), when(known != -1):
        launch.part("epoch").lanes = mine.lanes
        _check_proxies(launch, epoch, start, size)


@routine(LaunchState, Epoch, U64, U64)
def _check_read_only(launch: Record, epoch: Record, start: Value, size: Value) -> None:
    """The read-only cache is not kept coherent with what other blocks write."""
    is_foreign = (epoch.time != 0) & (distance_to(launch, epoch) != Scope.BLOCK)
    with when(is_foreign), when(~is_covered(launch, epoch, 0, start, size, own=False)):
        _report(launch, Problem.WRITTEN_READ_ONLY, epoch)


@routine(LaunchState, Epoch, U64)
def _check_tensor_map(launch: Record, epoch: Record, start: Value) -> None:
    """A map that the kernel has written needs a release fence after the write, and an acquire fence before its use."""
    block, distance = Record(BlockState, launch.map_user), distance_to(launch, epoch)
    is_stale = select(distance == Scope.GPU, block.maps_acquired_at == 0, block.maps_acquired_at < epoch.time)
    with when(is_stale | ((distance == Scope.BLOCK) & (block.maps_released_at < epoch.time))):
        lanes = [trailing_zeros(lanes_at(each, start)) for each in (launch.part("epoch"), epoch)]
        add_violation(launch, Problem.STALE_TENSOR_MAP, launch.at("epoch"), lanes[0], epoch, lanes[1], start)


def stored_value(launch: Record, lane: Value, index: Value) -> Value:
    """Where one lane has an element of the current store."""
    return launch.at("value_homes").load(PTR, index) + lane * launch.at("value_strides").load(U32, index)


@routine(LaunchState, U32, returns=BOOL)
def store_one_value(launch: Record, lanes: Value) -> Value:
    """Whether these lanes of the current store agree. So do those of a write whose values are not known."""
    differences = Variable(constant(0, U32))
    with loop(launch.value_count) as index:
        first = stored_value(launch, trailing_zeros(lanes), index).load(_ELEMENT)
        with each_bit(lanes & lanes - 1) as lane:
            own = stored_value(launch, lane, index).load(_ELEMENT)
            differences.set(differences.get() | to_mask(own != first).to(U32))
    return differences.get() & (1 << launch.value_bytes) - 1 == 0


def _note_write_conflict(launch: Record, epoch: Record, start: Value, size: Value) -> None:
    """Two writes. Lanes of one store are compared at once; otherwise memory tells, when the instruction is over."""
    mine, lane = launch.part("epoch"), launch.race_lane
    with when(is_same_execution(epoch, mine) & (launch.lanes != 0)):
        peers = to_mask(launch.addresses == launch.at("addresses").load(U64, lane)) & launch.lanes & ~(1 << lane)
        with when(peers != 0):
            lower = peers & (1 << lane) - 1  # lanes that know different things are not taken in their order
            launch.race_other_lane = LANES - 1 - leading_zeros(select(lower != 0, lower, peers))
            agree = store_one_value(launch, 1 << lane | 1 << launch.race_other_lane)
            _report(launch, select(agree, constant(Problem.SAME_VALUE, U32), Problem.RACE), epoch)
            leave(TRUE)
    with when(launch.conflict_count == launch.conflict_room, likely=False):
        room = 2 * launch.conflict_room + _FIRST_CONFLICTS
        grown = external("realloc", PTR, launch.write_conflicts, room.to(U64) * sizeof(WriteConflict))
        with when(grown == 0):
            launch.must_stop = 1
        with otherwise():
            launch.write_conflicts, launch.conflict_room = grown, room
    with when(launch.conflict_count < launch.conflict_room):
        conflict = element(WriteConflict, launch.write_conflicts, launch.conflict_count)
        launch.conflict_count += 1
        conflict.address, conflict.size, conflict.host = start + launch.window, size, (start + launch.to_host).to(PTR)
        conflict.lane, conflict.other_lane = lane, launch.race_other_lane
        copy_epoch(conflict.part("own"), mine)
        copy_epoch(conflict.part("other"), epoch)
        copy_bytes(conflict.at("before"), conflict.host, size)


@routine(LaunchState)
def compare_written_values(launch: Record) -> None:
    with loop(launch.conflict_count) as index:
        conflict = element(WriteConflict, launch.write_conflicts, index)
        changed = external("memcmp", S32, conflict.at("before"), conflict.host, conflict.size) != 0
        problem, own = select(changed, constant(Problem.RACE, U32), Problem.SAME_VALUE), conflict.at("own")
        add_violation(launch, problem, own, conflict.lane, conflict.at("other"), conflict.other_lane, conflict.address)
    launch.conflict_count = 0


def warp_bit(epoch: Record) -> Value:
    return 1 << (epoch.traits >> ISSUER_AT & 63).to(U64)


def _follows_a_repeat(launch: Record, history: Record, start: Value) -> Value:
    """Whether a read is ordered after at least one of several writes of the same value."""
    mine, found, forgotten = launch.part("epoch"), Variable(FALSE), Variable(history.repeaters)
    readers = Variable(lanes_at(mine, start))  # that have not written it themselves
    with loop(3) as index:
        epoch = element(Epoch, history.pointer, index)
        with when((epoch.time != 0) & has(epoch, Trait.REPEATED)):
            theirs = lanes_at(epoch, start)
            is_own = (epoch.agent == mine.traits >> ISSUER_AT) & (epoch.cluster == mine.cluster)
            found.set(found.get() | (known_of(launch, launch.view, epoch, Layer.KNOWN) & theirs != 0))
            readers.set(readers.get() & ~select(is_own, theirs, 0))
            forgotten.set(forgotten.get() & ~warp_bit(epoch))
    return found.get() | (readers.get() == 0) | (forgotten.get() & warp_bit(mine) != 0)


def _classify_volatile(launch: Record, epoch: Record) -> None:
    """Volatile data needs no fence after its flag is read, since it is never cached, but it needs the one before."""
    mine, seen = launch.part("epoch"), constant(0, U32)
    for index in (Layer.OBSERVED_CLUSTER, Layer.OBSERVED_GPU):
        seen |= known_of(launch, layer(launch, launch.view, index), epoch, Layer.KNOWN)
    is_own_warp = (epoch.agent == mine.agent) & (epoch.cluster == mine.cluster)
    is_granted = launch.exemptions & int(Exemption.VOLATILE_NEEDS_NO_ACQUIRE) != 0
    with when((seen >> launch.race_other_lane & 1 == 0) | ~is_granted):
        _report(launch, select(is_own_warp, constant(Problem.LOCKSTEP, U32), Problem.VOLATILE_DATA), epoch)


def _is_unissued(launch: Record, epoch: Record) -> Value:
    """Whether a thread writes what asynchronous work reads, without even knowing that it has been issued."""
    mine, issuer = launch.part("epoch"), epoch.traits >> ISSUER_AT
    is_source = (epoch.agent >= launch.warps) & ~has(epoch, Trait.WRITES) & (mine.agent < launch.warps)
    is_foreign = (epoch.cluster == mine.cluster) & (issuer != mine.agent)
    return is_source & is_foreign & (known_lanes(launch, launch.view, issuer, epoch.time) == 0)


def _both(first: Record, second: Record, trait: Trait) -> Value:
    return first.traits & second.traits & int(trait) != 0


def _are_morally_strong(launch: Record, epoch: Record, mine: Record) -> Value:
    """PTX's term: the scope of each includes the other's thread, so they do not race."""
    return minimum(scope_of(epoch), scope_of(mine)) >= distance_to(launch, epoch)


def _may_store_one_value(launch: Record, epoch: Record, mine: Record) -> Value:
    """Whether two accesses are plain writes of a kind whose race is only a note if their values agree."""
    are_by_threads = (epoch.agent < launch.warps) & (mine.agent < launch.warps)
    are_by_one_copy_op = (epoch.op == mine.op) & (mine.agent < launch.first_mbarrier_agent)
    are_bulk_stores = _both(epoch, mine, Trait.ASYNC_PROXY) & (launch.window == 0)
    is_update = has(epoch, Trait.ATOMIC | Trait.MBARRIER) | has(mine, Trait.ATOMIC | Trait.MBARRIER)
    stands_for_a_load = info_of(launch, epoch.op).updates | info_of(launch, mine.op).updates != 0
    are_alike = are_by_threads | are_by_one_copy_op | are_bulk_stores
    return _both(epoch, mine, Trait.WRITES) & are_alike & ~(is_update | stands_for_a_load)


def _classify_mbarrier(launch: Record, epoch: Record, mine: Record) -> None:
    """Leaves the routine if two uses of one mbarrier make a milder problem than a race."""
    repeats = _both(epoch, mine, Trait.WRITES) & (has(epoch, Trait.REPLACES) == has(mine, Trait.REPLACES))
    invalidates, waits = (has(epoch, trait) | has(mine, trait) for trait in (Trait.REPLACES, Trait.OBSERVES))
    # The initialisation came before a relaxed cluster barrier, but after the fence that should have released it.
    missed_its_fence, arrivals = Variable(FALSE), launch.cluster_arrivals
    with when(has(epoch, Trait.WRITES) & (launch.fences_mbarriers != 0) & (arrivals != 0)):
        missed_its_fence.set(known_lanes(launch, arrivals, epoch.agent, epoch.time) != 0)
    for condition, problem in [
        (repeats, Problem.SAME_VALUE),
        (invalidates & waits, Problem.EARLY_INVALIDATION),
        (missed_its_fence.get(), Problem.UNFENCED_INITIALISATION),
    ]:
        with when(condition):
            _report(launch, problem, epoch)
            leave(FALSE)


@routine(LaunchState, AccessHistory, Epoch, U64, U64, returns=BOOL)
def _classify(launch: Record, history: Record, epoch: Record, start: Value, size: Value) -> Value:
    """Two unordered accesses, of which at least one writes. Gives whether the later may only repeat the earlier."""
    mine = launch.part("epoch")
    with when(_are_morally_strong(launch, epoch, mine)):
        with when(_both(epoch, mine, Trait.VOLATILE_DATA) & ~_both(epoch, mine, Trait.WRITES)):
            _classify_volatile(launch, epoch)
        leave(FALSE)
    with when(_may_store_one_value(launch, epoch, mine)):
        _note_write_conflict(launch, epoch, start, size)
        leave(TRUE)
    with when(_both(epoch, mine, Trait.MBARRIER)):
        _classify_mbarrier(launch, epoch, mine)
    reads_a_repeat = has(epoch, Trait.REPEATED) & ~has(mine, Trait.WRITES)
    with when(reads_a_repeat), when(_follows_a_repeat(launch, history, start)):
        leave(FALSE)
    _report(launch, select(_is_unissued(launch, epoch), constant(Problem.UNORDERED_ISSUE, U32), Problem.RACE), epoch)
    return FALSE


def check_pair(
    launch: Record, history: Record, epoch: Record, start: Value, size: Value, conflicts: Value
) -> list[Value]:
    """Whether an earlier access is ordered before the current one, and whether that one may only repeat it."""
    ordered, repeats = happens_before(launch, epoch, start, size, conflicts), Variable(FALSE)
    with when(conflicts & ~ordered, likely=False):
        repeats.set(_classify(launch, history, epoch, start, size))
    is_async = has(launch.part("epoch"), Trait.ASYNC_PROXY) & conflicts & ordered
    with when(is_async, likely=False), when((epoch.time != 0) & ~has(epoch, Trait.ASYNC_PROXY | Trait.MBARRIER)):
        _check_proxies(launch, epoch, start, size)
    is_cached = has(launch.part("epoch"), Trait.READ_ONLY | Trait.TENSOR_MAP)
    with when(is_cached & ordered & has(epoch, Trait.WRITES) & (epoch.time != 0), likely=False):
        with when(has(launch.part("epoch"), Trait.READ_ONLY)):
            _check_read_only(launch, epoch, start, size)
        with otherwise():
            _check_tensor_map(launch, epoch, start)
    return [ordered, repeats.get()]
