"""mbarriers: barriers in shared memory that count arrivals and the bytes of asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from warpglass.codegen.flow import Variable, each_bit, forever, scratch, when
from warpglass.codegen.ops import select, to_mask, trailing_zeros
from warpglass.codegen.types import S64, U8, U32, U64
from warpglass.codegen.value import Value, as_value, constant
from warpglass.isa.events import Event
from warpglass.isa.machine import LANES, OFFSET_MASK, RANK_SHIFT, Access, Machine
from warpglass.isa.memory import OWN_SHARED, SHARED_SPACES, each_issuer
from warpglass.isa.registry import RUBIN, Body, Form, Unit, instruction

WIDE_MULTICAST = "multicast::cluster::32b"
IN_CLUSTER = Access("shared::cluster", "release", "cluster")  # how asynchronous work signals an mbarrier
MAX_COUNT = (1 << 20) - 1

_PENDING_AT, _BYTES_AT, _PHASE_AT = 20, 40, 63
_BYTES_BITS = 21
_VALID, _HAS_REPORTS = 1 << 62, 1 << 61
_MAX_REPORTING_COUNT = (1 << 9) - 1
_TRY_WAIT_ROUNDS = 4
_NEEDS = {"shared::cluster": "sm_90", "cluster": "sm_90", "cta": "sm_80", "relaxed": "sm_90", "expect_tx": "sm_90"}
_NEEDS |= {WIDE_MULTICAST: RUBIN, "phase_type::primary": "sm_90", "phase_type::conditional": "sm_90"}


@dataclass(frozen=True)
class _State:
    """An mbarrier's 64 bits, as scalars of S64. Their layout is opaque to kernels."""

    expected: Value
    pending: Value
    bytes: Value
    phase: Value

    @staticmethod
    def of(bits: Value) -> _State:
        unused = 64 - _BYTES_BITS
        owed = bits.signed << unused - _BYTES_AT >> unused
        return _State(bits.signed & MAX_COUNT, bits.signed >> _PENDING_AT & MAX_COUNT, owed, (bits >> _PHASE_AT).signed)

    @property
    def bits(self) -> Value:
        owed = self.bytes & (1 << _BYTES_BITS) - 1
        return (self.expected | self.pending << _PENDING_AT | owed << _BYTES_AT | self.phase << _PHASE_AT).unsigned


@contextmanager
def each_destination(m: Machine, lane: Value, name: str = "to") -> Iterator[Value]:
    """A shared address operand, or for a multicast its offset in each block that the mask names."""
    to = m.lane_address(name, lane)
    if not m.has("blocks"):
        yield to
        return
    blocks, size = m.scalar("blocks", lane).to(U32), m.special("%cluster_nctarank")
    problem = "the multicast mask {:#x} names a block that the cluster of {} lacks"
    m.require(blocks >> size == 0, "out-of-bounds", problem, blocks, size, lane=lane)
    with each_bit(blocks) as rank:
        yield rank.to(U64) << RANK_SHIFT | to & OFFSET_MASK


def _locate(m: Machine, access: Access, address: Value, lane: Value, write: bool = True) -> Value:
    return m.locate(access, address, 8, lane, align=8, write=write, what="an mbarrier", quiet=True)


def has_reports(m: Machine, access: Access, address: Value, lane: Value) -> Value:
    """Whether it has `.layout::v1`. Its reports stay zero, since an operation that would fail faults instead."""
    return _locate(m, access, address, lane, write=False).load(U64) & _HAS_REPORTS != 0


def update(
    m: Machine,
    access: Access,
    address: Value,
    lane: Value,
    *,
    arrivals: Value | int = 0,
    bytes: Value | int = 0,
    drops: bool = False,
    may_complete: bool = True,
) -> Value:
    """One thread's change to the mbarrier at a scalar address. Gives its bits from before.

    `bytes` is added to what the phase still expects, so a copy that completes passes its size negated, as S64.
    """
    pointer = _locate(m, access, address, lane)
    before = pointer.load(U64)
    state, count = _State.of(before), as_value(arrivals, S64).to(S64)
    where = address.to(U32)
    problem = "the mbarrier at {:#x} is not initialised, or was invalidated"
    m.require(before & _VALID != 0, "barrier", problem, where, lane=lane)
    problem = "{1} arrivals at the mbarrier at {0:#x}, whose phase awaits only {2}"
    problem += "; check the count given to mbarrier.init"
    m.require(count <= state.pending, "barrier", problem, where, count, state.pending, lane=lane)
    owed = state.bytes + as_value(bytes, S64).to(S64)
    problem = f"the mbarrier at {{:#x}} would expect {{}} bytes, outside its range of {MAX_COUNT} either way"
    m.require((owed + MAX_COUNT).unsigned <= 2 * MAX_COUNT, "barrier", problem, where, owed, lane=lane)
    expected, pending = (state.expected - count) & MAX_COUNT if drops else state.expected, state.pending - count
    completes = (pending == 0) & (owed == 0)
    if not may_complete:
        problem = "a .noComplete arrival ends the phase of the mbarrier at {:#x}"
        m.require(~completes, "barrier", problem, where, lane=lane)
    after = _State(expected, select(completes, expected, pending), owed, state.phase ^ completes.to(S64))
    pointer.store(after.bits | before & (_VALID | _HAS_REPORTS))
    m.announce(Event.MBARRIER_UPDATE, 1 << lane, access, where, count, bytes, completes)
    m.end_phase(where, completes)
    return before


def _access(f: Form, usual_order: str = "relaxed") -> Access:
    return Access.of(f.space, f.get("order") or usual_order, f.get("scope") or "cta")


def _can_multicast(f: Form) -> bool:
    return WIDE_MULTICAST not in f or (f.space in ("", "shared::cluster") and "noComplete" not in f)


_local = partial(instruction, unit=Unit.MEMORY, since="sm_80", layout="layout::v0 layout::v1", space=OWN_SHARED)
_remote = partial(_local, needs=_NEEDS, valid=_can_multicast, scope="cta cluster", space=SHARED_SPACES)


@_local("mbarrier.init.<layout>?.<space>?.b64", "[a], count:u32", since=lambda f: "sm_90" if f.layout else "sm_80")
def initialise(m: Machine, f: Form) -> None:
    most, flags = (_MAX_REPORTING_COUNT, _VALID | _HAS_REPORTS) if f.layout == "layout::v1" else (MAX_COUNT, _VALID)
    with each_bit(m.mask) as lane:
        count, zero = m.scalar("count", lane).to(S64), constant(0, S64)
        problem = f"an mbarrier's count must be from 1 to {most}, not {{}}"
        m.require((count - 1).unsigned < most, "barrier", problem, count, lane=lane)
        _locate(m, _access(f), m.lane_address("a", lane), lane).store(_State(count, count, zero, zero).bits | flags)
        m.announce(Event.MBARRIER_INIT, 1 << lane, _access(f), m.lane_address("a", lane).to(U32), count)
    m.signal()


@_local("mbarrier.check_layout.<layout>.<space>?.b64", "p=pred, [a]", since="sm_90")
def check_layout(m: Machine, f: Form) -> None:
    reporting = Variable(constant(0, U32))
    with each_bit(m.mask) as lane:
        reporting.set(reporting.get() | has_reports(m, _access(f), m.lane_address("a", lane), lane).to(U32) << lane)
    m.set_mask("p", reporting.get() if f.layout == "layout::v1" else ~reporting.get())


@_local("mbarrier.inval.<space>?.b64", "[a]")
def invalidate(m: Machine, f: Form) -> None:
    with each_bit(m.mask) as lane:
        pointer = _locate(m, _access(f), m.lane_address("a", lane), lane)
        pointer.store(pointer.load(U64) & ~_VALID)
        m.announce(Event.MBARRIER_INIT, 1 << lane, _access(f), m.lane_address("a", lane).to(U32), 0)


@_remote(
    f"mbarrier.<action>.<order>?.<scope>?.<space>?.{WIDE_MULTICAST}?.b64",
    f"[a], bytes:u32, blocks:u32 if {WIDE_MULTICAST}",
    since="sm_90",
    action="expect_tx complete_tx",
    order="relaxed",
)
def count_bytes(m: Machine, f: Form) -> None:
    with each_bit(m.mask) as lane, each_destination(m, lane, "a") as address:
        size = m.scalar("bytes", lane).to(S64)
        update(m, _access(f), address, lane, bytes=size if f.action == "expect_tx" else -size)


_AMOUNTS = {"": "count:u32?", "noComplete": "count:u32", "expect_tx": "bytes:u32"}


@_remote(
    f"mbarrier.<action>.<kind>?.<order>?.<scope>?.<space>?.{WIDE_MULTICAST}?.b64",
    lambda f: f"state=b64, [a], {_AMOUNTS[f.kind]}, blocks:u32 if {WIDE_MULTICAST}",
    action="arrive arrive_drop",
    kind="noComplete expect_tx",
    order="release relaxed",
)
def arrive(m: Machine, f: Form) -> None:
    access, states = _access(f, "release"), scratch(LANES * U64.size)
    with each_bit(m.mask) as lane, each_destination(m, lane, "a") as address:
        count = m.scalar("count", lane) if m.has("count") else 1
        size = m.scalar("bytes", lane) if m.has("bytes") else 0
        drops, may_complete = f.action == "arrive_drop", f.kind != "noComplete"
        before = update(m, access, address, lane, arrivals=count, bytes=size, drops=drops, may_complete=may_complete)
        states.store(before, lane)
    m.set("state", states.load(U64.times(LANES)))


@_local("cp.async.mbarrier.arrive.noinc?.<space>?.b64", "[a]")
def arrive_after_copies(m: Machine, f: Form) -> None:
    """Without `noinc` the phase first awaits one arrival more, so the two cancel once the copies are complete."""
    with each_issuer(m, "cp.async") as lane:
        update(m, _access(f), m.lane_address("a", lane), lane, arrivals=int(bool(f.noinc)))


def _define_wait(phase: str, results: str) -> Callable[[Body], Body]:
    return _local(
        f"mbarrier.<action>.parity?.{phase}.<order>?.<scope>?.<space>?.b64",
        lambda f: f"{results}, [a], phase:{'u32' if f.parity else 'b64'}, limit:u32? if try_wait",
        needs=_NEEDS | {"try_wait": "sm_90"},
        polls="mbarrier",
        action="test_wait try_wait",
        phase="phase_type::primary phase_type::conditional",
        order="acquire relaxed",
        scope="cta cluster",
    )


@_define_wait("phase_type::primary", "done=pred|has_report=pred, report=b8~")
@_define_wait("phase_type::primary", "done=pred|has_report=pred")
@_define_wait("<phase>?", "done=pred")
def wait(m: Machine, f: Form) -> None:
    """try_wait gives up only when nothing else can run, and test_wait at once.

    Asynchronous work takes no time here, so a warp that waits for its own could be two phases on before others that
    wait with it had looked. On a GPU, the work's latency gives them that time.
    """
    m.give_way(m.lane_address("a", trailing_zeros(m.mask)).to(U32))
    access = _access(f, "acquire")
    addresses, phases = m.address("a").value, m.get("phase")
    parities = phases & 1 if f.parity else (phases >> _PHASE_AT).to(U32)
    remaining, unfinished = Variable(m.mask), Variable(constant(0, U32))
    blamed_address, blamed_bits = Variable(constant(0, U32)), Variable(constant(0, U64))
    with forever() as end:
        lane = trailing_zeros(remaining.get())
        address = m.lane_address("a", lane)
        bits = _locate(m, access, address, lane, write=False).load(U64)
        lanes = to_mask(addresses == address.to(addresses.type)) & remaining.get()
        waiting = to_mask(parities == (bits >> _PHASE_AT).to(U32)) & lanes
        with when(waiting != lanes):
            m.announce(Event.MBARRIER_PASS, lanes & ~waiting, access, address.to(U32))
        with when(waiting != 0):
            unfinished.set(unfinished.get() | waiting)
            blamed_address.set(address.to(U32))
            blamed_bits.set(bits)
        remaining.set(remaining.get() & ~lanes)
        end.leave_if(remaining.get() == 0, likely=True)
    state = _State.of(blamed_bits.get())
    reason = (
        "waits on the mbarrier at shared address {:#x} for its phase of parity {}, "
        "which lacks {} of {} arrivals and {} bytes"
    )
    details = blamed_address.get(), state.phase, state.pending, state.expected, state.bytes
    m.wait(unfinished.get(), reason, *details, patience=_TRY_WAIT_ROUNDS if f.action == "try_wait" else 0)
    m.set_mask("done", ~unfinished.get())
    if m.has("has_report"):
        m.set_mask("has_report", constant(0, U32))
    if m.has("report"):
        m.set("report", constant(0, U8))


@instruction("mbarrier.pending_count.b64", "count=u32, state:b64", Unit.INTEGER, since="sm_80")
def pending_count(m: Machine, f: Form) -> None:
    m.set("count", (m.get("state") >> _PENDING_AT & MAX_COUNT).to(U32))
