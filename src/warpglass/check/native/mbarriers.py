"""What arrivals at an mbarrier release, and what a wait for one of its phases acquires."""

from __future__ import annotations

from ctypes import sizeof

from warpglass.check.native.barriers import release_into
from warpglass.check.native.problems import Problem
from warpglass.check.native.shadow_memory import sync_object_at
from warpglass.check.native.state import (
    MBARRIER_AGENTS,
    PHASES,
    AgentKind,
    Layer,
    MbarrierState,
    SyncObject,
    WarpContext,
)
from warpglass.check.native.support import TRUE, allocate, copy_epoch, leave_if, report_current, report_pair, routine
from warpglass.check.native.vector_clocks import (
    advance,
    clear_view,
    each_carried_layer,
    each_own_view,
    ensure_view,
    join,
    join_view,
    known_lanes,
    layer,
    snapshot,
    widened,
)
from warpglass.codegen.flow import Variable, loop, region, when
from warpglass.codegen.ops import select, trailing_zeros, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.types import S32, U32, U64
from warpglass.codegen.value import Value
from warpglass.engine.native.state import SHARED_WINDOW
from warpglass.isa.machine import ALL_LANES


def _mbarrier(here: WarpContext, address: Value) -> Record:
    sync = Record(SyncObject, sync_object_at(here, address.to(U64) + SHARED_WINDOW, TRUE))
    leave_if(sync.pointer == 0, likely=False)  # the engine is about to fault
    with when(sync.mbarrier == 0, likely=False):
        sync.mbarrier = allocate(here.launch, here.cluster.at("arena"), sizeof(MbarrierState))
    return Record(MbarrierState, sync.mbarrier)


@routine(WarpContext, U32)
def reset(here: WarpContext, address: Value, *, invalidates: bool) -> None:
    mbarrier = _mbarrier(here, address)
    zero_bytes(mbarrier.at("completed"), sizeof(MbarrierState) - MbarrierState.completed.offset)
    mbarrier.is_initialised = 1
    if not invalidates:
        copy_epoch(mbarrier.part("initialisation"), here.launch.part("epoch"))
    with loop(PHASES) as index, when(mbarrier.part("phases", index).view != 0):
        clear_view(here.launch, mbarrier.part("phases", index).view)
    with when(mbarrier.arrivals_view != 0):
        clear_view(here.launch, mbarrier.arrivals_view)


@routine(WarpContext, U32)
def complete_on(here: WarpContext, address: Value) -> None:
    """The current epoch is of an operation that completes on this mbarrier."""
    launch, mbarrier = here.launch, _mbarrier(here, address)
    with when(mbarrier.agent == 0):
        mbarrier.agent = launch.first_mbarrier_agent + here.cluster.mbarriers % (launch.blocks * MBARRIER_AGENTS)
        here.cluster.mbarriers += 1
        launch.shares_mbarrier_agents |= (here.cluster.mbarriers > launch.blocks * MBARRIER_AGENTS).to(U32)
    launch.part("epoch").agent = mbarrier.agent


def _follows(here: WarpContext, view: Value, earlier: Record) -> Value:
    return known_lanes(here.launch, view, earlier.agent, earlier.time) & earlier.lanes == earlier.lanes


def _report_overtaking(here: WarpContext, mbarrier: Record) -> None:
    with when((mbarrier.is_awaited != 0) & (mbarrier.part("overtaking").time != 0), likely=False):
        report_pair(here, Problem.ARRIVAL_OF_EITHER_PHASE, mbarrier.part("overtaking"), mbarrier.part("overtaken"))
        mbarrier.part("overtaking").time = 0


def _note_arrival(here: WarpContext, mbarrier: Record, view: Value) -> None:
    """One that may overtake an arrival of the phase before would end that phase in its place."""
    epoch = here.launch.part("epoch")
    with when(here.launch.has_relaxed_mbarriers == 0), region() as done:
        for earlier in (mbarrier.part("previous_last"), mbarrier.part("previous_first")):
            with when(~_follows(here, view, earlier), likely=False):
                copy_epoch(mbarrier.part("overtaking"), epoch)
                copy_epoch(mbarrier.part("overtaken"), earlier)
                _report_overtaking(here, mbarrier)
                done.leave()
    with when(mbarrier.part("first").time == 0):
        copy_epoch(mbarrier.part("first"), epoch)
    copy_epoch(mbarrier.part("last"), epoch)
    with when(_follows(here, view, mbarrier.part("expectation"))):
        mbarrier.part("expectation").time = 0


def _end_phase(here: WarpContext, mbarrier: Record, agent: Value) -> None:
    launch, phase, now = here.launch, mbarrier.part("phases", mbarrier.completed % PHASES), here.tick()
    with when(mbarrier.part("expectation").time != 0, likely=False):
        report_pair(here, Problem.LATE_EXPECTATION, mbarrier.part("expectation"), mbarrier.part("last"))
    copy_epoch(phase.part("end"), launch.part("epoch"))
    phase.part("end").agent = agent
    with when(mbarrier.agent != 0):
        advance(launch, mbarrier.arrivals_view, mbarrier.agent, ALL_LANES, now)
    join_view(launch, ensure_view(here, phase.at("view")), mbarrier.arrivals_view)
    for name in ("first", "last"):
        copy_epoch(mbarrier.part(f"previous_{name}"), mbarrier.part(name))
    mbarrier.completed, mbarrier.part("first").time, mbarrier.part("expectation").time = mbarrier.completed + 1, 0, 0


@routine(WarpContext, U32, U32, U32, S32, U32)
def update(
    here: WarpContext, lanes: Value, address: Value, arrivals: Value, bytes: Value, completes: Value,
    *, relaxed: bool, copies: bool, products: bool,
) -> None:  # fmt: skip
    """For the current epoch. With `copies`, the arrival comes when the lanes' cp.async operations so far are complete.

    With `products`, likewise for their tcgen05 operations.
    """
    launch, mbarrier = here.launch, _mbarrier(here, address)
    arrivals_view = ensure_view(here, mbarrier.at("arrivals_view"))
    epoch, agent = launch.part("epoch"), launch.part("epoch").agent
    epoch.lanes = lanes
    only_expects = (arrivals == 0) & (bytes > 0)
    with when(only_expects & (mbarrier.owed <= 0)):  # bytes that are still owed would hold the phase open
        copy_epoch(mbarrier.part("expectation"), epoch)
    with when(~only_expects):
        view = snapshot(here, lanes)
        release_into(here, arrivals_view, view, relaxed)
        with when(arrivals != 0):
            _note_arrival(here, mbarrier, view)
    mbarrier.owed += bytes
    if copies or products:
        agent = here.agent(AgentKind.COPIES if copies else AgentKind.WGMMA)
        advance(launch, arrivals_view, agent, widened(here, lanes), here.tick())
    if products:
        with when(here.warp.predecessors != 0, likely=False):
            join(launch, arrivals_view, here.warp.predecessors)
    with when(completes != 0):
        _end_phase(here, mbarrier, agent)


def _sure_phases(here: WarpContext, mbarrier: Record, view: Value) -> Value:
    """A wait tells phases apart only by parity. Unless the last but one is known to have ended, it may pass earlier."""
    launch, count = here.launch, Variable(mbarrier.completed)
    with when((count.get() >= 2) & (launch.has_relaxed_mbarriers == 0)):
        end = mbarrier.part("phases", (count.get() - 2) % PHASES).part("end")
        is_unknown = known_lanes(launch, view, end.agent, end.time) == 0
        with when(is_unknown & (end.agent != here.warp.number), likely=False):
            report_pair(here, Problem.AMBIGUOUS_PHASE, launch.part("epoch"), end)
            count.set(count.get() - 2)
    return count.get()


@routine(WarpContext, U32, U32)
def pass_phase(here: WarpContext, lanes: Value, address: Value, *, relaxed: bool) -> None:
    """For the current epoch."""
    launch, mbarrier = here.launch, _mbarrier(here, address)
    with when(mbarrier.is_initialised == 0, likely=False):
        report_current(here, Problem.UNINITIALISED_MBARRIER, trailing_zeros(lanes), address.to(U64) + SHARED_WINDOW)
    mbarrier.is_awaited = 1
    _report_overtaking(here, mbarrier)
    with when(mbarrier.completed != 0), each_own_view(here, lanes) as view:
        count = _sure_phases(here, mbarrier, view)
        with when(count != 0):
            completed = mbarrier.part("phases", (count - 1) % PHASES).view
            if relaxed:
                with each_carried_layer(launch, view, completed) as (to, added):
                    join(launch, select(to == view, layer(launch, view, Layer.OBSERVED_CLUSTER), to), added)
            else:
                join_view(launch, view, completed)
