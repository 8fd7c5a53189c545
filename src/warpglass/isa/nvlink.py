"""Instructions that reach other GPUs by name. An endpoint names one array, or one array on each of several GPUs.

fabric.* copies in bulk between shared memory and an endpoint. None fails and reports; a bad one faults. multimem.* is
one access to the same place in the arrays of several GPUs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from warpglass.codegen.floats import narrow, widen
from warpglass.codegen.flow import Variable, loop, when
from warpglass.codegen.ops import copy_bytes, maximum, minimum, trailing_zeros
from warpglass.codegen.types import S64, U8, U16, U32, U64
from warpglass.codegen.value import Operand, Value, constant
from warpglass.errors import LoadError
from warpglass.isa import atomics, mbarrier
from warpglass.isa.atomics import combine
from warpglass.isa.machine import ALL_LANES, ENDPOINT_SHIFT, MULTICAST_WINDOW, Access, Address, Machine
from warpglass.isa.memory import POLICY, SCOPES, each_issuer, vector_length
from warpglass.isa.registry import BLACKWELL, Form, Unit, instruction, refuse
from warpglass.isa.signature import value_type
from warpglass.isa.tma import bulk
from warpglass.isa.tma.bulk import COMPLETE_TX, SHARED
from warpglass.isa.tma.layout import CHUNK

_CODES = {"f16": U16, "bf16": U16, "e4m3": U8, "e5m2": U8}


class Endpoint:
    """Making one checks that it exists. Faults blame `lane`."""

    def __init__(self, m: Machine, number: Value, lane: Value, *, is_multicast: bool) -> None:
        self._m, self._number, self._lane, self._record = m, number, lane, m.endpoint(number)
        problem = "there is no logical endpoint {}; make one with Node.endpoint or Node.multicast"
        m.require(self._record.members != 0, "out-of-bounds", problem, number, lane=lane)
        kind, mend = ("unicast", "leave out") if is_multicast else ("multicast", "add")
        problem = f"the logical endpoint {{}} is {kind}; {mend} .multimem"
        m.require(self._record.is_multicast == int(is_multicast), "trap", problem, number, lane=lane)

    @staticmethod
    def at(m: Machine, address: Value, lane: Value) -> tuple[Endpoint, Value]:
        """Of a multicast address, with the address of its first byte."""
        problem = "{:#x} is not a multicast address; get one from Node.multicast"
        number = (address - MULTICAST_WINDOW) >> ENDPOINT_SHIFT
        is_known = (number >> 32 == 0) & (m.endpoint(number.to(U32)).is_multicast != 0)
        m.require(is_known, "out-of-bounds", problem, address, lane=lane)
        return Endpoint(m, number.to(U32), lane, is_multicast=True), address >> ENDPOINT_SHIFT << ENDPOINT_SHIFT

    def require_holds(self, what: str, offset: Value, size: Operand, align: int) -> None:
        """`offset` may have 32 lanes."""
        m, extent, lane = self._m, self._record.size, self._lane if offset.type.lanes == 1 else -1
        problem = f"{what} at offset {{}} does not fit the {{}} bytes of logical endpoint {{}}"
        fits = (offset <= extent) & (extent - offset >= size)
        m.require(fits, "out-of-bounds", problem, offset, extent, self._number, lane=lane)
        problem = f"{what} is at offset {{}} of its logical endpoint, which is not a multiple of {align}"
        m.require(offset % align == 0, "misaligned", problem, offset, lane=lane)

    def start(self, member: Value | int = 0) -> Value:
        return self._record.starts.load(U64, member)

    @contextmanager
    def each_start(self) -> Iterator[Value]:
        with loop(self._record.members) as member:
            yield self.start(member)

    def reduced(self, f: Form, read: Callable[[Value], Sequence[Value]]) -> list[Value]:
        """What `read` gives from each member's start, reduced in the order of the members."""
        name = f.type.partition("x")[0]
        first = read(self.start(constant(0, U32)))
        totals = [Variable(_decoded(bits, name)) for bits in first]
        with loop(self._record.members, 1) as member:
            for total, bits in zip(totals, read(self.start(member)), strict=True):
                total.set(_step(f, name, total.get(), _decoded(bits, name)))
        results = [narrow(total.get(), name) if name in _CODES else total.get() for total in totals]
        return [result.view(bits.type.element) for result, bits in zip(results, first, strict=True)]


def _decoded(bits: Value, name: str) -> Value:
    return widen(bits.view(_CODES[name]), name) if name in _CODES else bits.view(value_type(name))


def _step(f: Form, name: str, total: Value, number: Value) -> Value:
    if name not in _CODES:
        return combine(f.operation, name, total, number)
    if f.operation != "add":
        return (minimum if f.operation == "min" else maximum)(total, number)
    kept = f.precision.removeprefix("acc::") or name
    return total + number if kept == "f32" else widen(narrow(total + number, kept), kept)


def _is_reduction(f: Form) -> bool:
    """Whether the operation, the type and any precision go together."""
    name, precision = f.type.partition("x")[0], f.get("precision")
    if precision:
        return f.operation == "add" and name in (("f16", "bf16") if precision == "acc::f32" else ("e4m3", "e5m2"))
    if f.operation in ("and", "or", "xor"):
        return name[0] == "b" and name != "bf16"
    return name not in ("b32", "b64", *(("s64",) if f.operation == "add" else ("f32", "f64")))


_COUNTED = "counted::bytes"
_COUNTER_ALIGN = 256
_REMOTE = Access("global", "relaxed", "sys", "async")
_COUNTER = Access("global", "release", "sys")
_BARRIER = Access("shared", "release", "cta")
_HOW = "shared::cta.mbarrier::report::fabric.L2::cache_hint?.relaxed.sys"
_SENDS = f"async.multimem?.mbarrier::complete_tx::16B.{_COUNTED}?.{_HOW}"
_SENT = f"[endpoint;offset:u64;counter:u64 if {_COUNTED}], [source], size:u32, [bar], chosen:u16 if cp_mask, {POLICY}"
_FETCHED = f"[to], [endpoint;offset:u64], size:u32, [bar], #members if sync, {POLICY}"
_OPERATIONS = "add min max and or xor"

_fabric = partial(instruction, unit=Unit.TMA, since="sm_100", operation=_OPERATIONS)

refuse("fabric.tensor", "tensor copies over the fabric are not implemented; copy rows", since="sm_100")
refuse("fabric.try_atom", "fabric atomics are not implemented; use fabric.try_red, or atom on a peer's array", "sm_100")


def _handle(m: Machine, f: Form, lane: Value, size: Value) -> tuple[Endpoint, Value]:
    endpoint = Endpoint(m, m.lane_address("endpoint", lane).to(U32), lane, is_multicast="multimem" in f)
    offset = m.scalar("offset", lane)
    endpoint.require_holds("the data", offset, size.to(U64), CHUNK)
    return endpoint, offset


def _complete(m: Machine, lane: Value, count: Value) -> None:
    barrier = m.lane_address("bar", lane)
    problem = "a fabric operation needs an mbarrier that was initialised with .layout::v1"
    m.require(mbarrier.has_reports(m, _BARRIER, barrier, lane), "barrier", problem, lane=lane)
    mbarrier.update(m, _BARRIER, barrier, lane, bytes=-count.to(S64))


@_fabric(f"fabric.try_put.{_SENDS}.cp_mask?.b128", _SENT, valid=lambda f: not (f.cp_mask and _COUNTED in f))
@_fabric(
    f"fabric.try_red.{_SENDS}.<operation>.<type>",
    _SENT,
    valid=_is_reduction,
    type="b32 b64 u32 s32 u64 s64 f16 bf16 f32 f64",
)
def send(m: Machine, f: Form) -> None:
    """A counted write adds its size to a counter beside the data, so the receiver needs no flag from the sender."""
    with each_issuer(m, "bulk") as lane:
        size = bulk.size_of(m, lane)
        endpoint, offset = _handle(m, f, lane, size)
        if _COUNTED in f:
            counter = m.scalar("counter", lane)
            endpoint.require_holds("the counter", counter, U64.size, _COUNTER_ALIGN)
            is_apart = (counter + U64.size <= offset) | (offset + size.to(U64) <= counter)
            m.require(is_apart, "trap", "the counter at offset {} lies within the data", counter, lane=lane)
        with when(size != 0), endpoint.each_start() as start:
            bulk.put(m, f, _REMOTE, start + offset, size, lane)
            if _COUNTED in f:
                pointer = m.locate(_COUNTER, start + counter, U64.size, lane, align=U64.size, write=True)
                m.atomic(_COUNTER, pointer, U64, lambda count: count + size.to(U64))
        _complete(m, lane, size // CHUNK)


def _landing(m: Machine, size: Value, lane: Value) -> Value:
    return m.locate(SHARED, m.lane_address("to", lane), size, lane, align=CHUNK, write=True, what="the destination")


@_fabric(f"fabric.try_get.async.{COMPLETE_TX}.{_HOW}.b128", _FETCHED)
def fetch(m: Machine, f: Form) -> None:
    with each_issuer(m, "bulk") as lane:
        size = bulk.size_of(m, lane)
        endpoint, offset = _handle(m, f, lane, size)
        with when(size != 0):
            copy_bytes(_landing(m, size, lane), m.locate(_REMOTE, endpoint.start() + offset, size, lane), size)
        _complete(m, lane, size)


@_fabric(
    f"fabric.try_pullred.async.multimem.{COMPLETE_TX}.{_HOW}.<operation>.<precision>?.<type>.sync",
    _FETCHED,
    needs=dict.fromkeys(["e4m3", "e5m2", "acc::f32"], BLACKWELL),
    valid=_is_reduction,
    precision="acc::f16 acc::f32",
    type="b32 b64 u32 s32 u64 s64 f16 bf16 f32 e4m3 e5m2",
)
def fetch_reduced(m: Machine, f: Form) -> None:
    if m.constant("members") & ALL_LANES != ALL_LANES:
        raise LoadError(f"the member mask of {f.opcode} must be 0xFFFFFFFF")
    m.converge()
    with m.enqueue("bulk"):
        lane = trailing_zeros(m.mask)
        size = bulk.size_of(m, lane)
        endpoint, offset = _handle(m, f, lane, size)
        with when(size != 0):
            with endpoint.each_start() as start:
                m.locate(_REMOTE, start + offset, size, lane)
            to = _landing(m, size, lane)
            with loop(size.to(U64), step=CHUNK) as at:

                def read(start: Value) -> list[Value]:
                    return [m.locate(_REMOTE, start + offset + at, CHUNK, lane, quiet=True).load(U64.times(2))]

                (to + at).store(*endpoint.reduced(f, read))
        _complete(m, lane, size)


@_fabric("fabric.submit.commit_group?.op_restrict::fetching?", "")
def submit(m: Machine, f: Form) -> None:
    m.commit("bulk")


@_fabric("fabric.wait.sync_restrict::reads", "")
def wait_for_reads(m: Machine, f: Form) -> None:
    m.drain("bulk", 0, reads_only=True)


_WORDS = "b32 b64 u32 u64 s32 s64 f32 f64"
_HALVES = "f16 f16x2 bf16 bf16x2"
_FP8_BITS = {f"{name}{suffix}": 8 * n for name in ("e4m3", "e5m2") for suffix, n in (("", 1), ("x2", 2), ("x4", 4))}


def _container(f: Form) -> str:
    return f"b{_FP8_BITS[f.type]}" if f.type in _FP8_BITS else f.type


def _size(f: Form) -> int:
    return value_type(_container(f)).size * vector_length(f)


def _is_valid(f: Form) -> bool:
    is_sized = 4 <= _size(f) <= CHUNK and not (f.vec and f.type in _WORDS.split() and f.type != "f32")
    if "async" in f and (f.order != "release" or f.vec or f.type not in _WORDS.split()):
        return False
    return is_sized and (f.order in ("", "weak")) != bool(f.scope) and (not f.get("operation") or _is_reduction(f))


_multimem = partial(
    instruction,
    unit=Unit.MEMORY,
    since="sm_90",
    needs=dict.fromkeys(_FP8_BITS, BLACKWELL) | {"async": "sm_100"},
    valid=_is_valid,
    scope=SCOPES,
    operation=_OPERATIONS,
    vec="v2 v4 v8",
    type=f"{_WORDS} {_HALVES} {' '.join(_FP8_BITS)}",
)


def _resolve(m: Machine, f: Form) -> tuple[Endpoint, Value]:
    """The executing lanes share one endpoint. Gives each lane's offset in it."""
    lane = trailing_zeros(m.mask)
    endpoint, base = Endpoint.at(m, m.lane_address("a", lane), lane)
    offsets = m.address("a").value.to(U64) - base
    endpoint.require_holds("the access", offsets, _size(f), _size(f))
    return endpoint, offsets


@_multimem(
    "multimem.ld_reduce.<order>?.<scope>?.global?.<operation>.<precision>?.<vec>?.<type>",
    lambda f: f"d={_container(f)}*vec~, [a]",
    polls=lambda f: "memory" if f.order not in ("", "weak") else "",
    precision="acc::f32 acc::f16",
    order="weak relaxed acquire",
)
def load_reduced(m: Machine, f: Form) -> None:
    (endpoint, offsets), access = _resolve(m, f), Access.of("global", f.order, f.scope)
    shape = value_type(_container(f)), vector_length(f)
    m.set_all("d", endpoint.reduced(f, lambda start: m.load(access, Address(offsets + start), *shape)))


@_multimem(
    "multimem.st.async?.<order>?.<scope>?.global?.<vec>?.<type>",
    lambda f: f"[a], b:{_container(f)}*vec~",
    order="weak relaxed release",
)
def store(m: Machine, f: Form) -> None:
    endpoint, offsets = _resolve(m, f)
    with endpoint.each_start() as start:
        m.store(Access.of("global", f.order, f.scope), Address(offsets + start), m.get_all("b"))


@_multimem(
    "multimem.red.async?.<order>?.<scope>?.global?.<operation>.<vec>?.<type>",
    "[a], b:type*vec",
    order="relaxed release",
    type=f"{_WORDS} {_HALVES}",
)
def reduce(m: Machine, f: Form) -> None:
    endpoint, offsets = _resolve(m, f)
    with endpoint.each_start() as start:
        atomics.update(m, f, Access.of("global", f.order or "relaxed", f.scope or "sys"), Address(offsets + start))


_BULK = "async.bulk.<order>?.<scope>?.global.shared::cta.bulk_group"
_bulk = partial(
    bulk.copy_instruction, operands="[to], [source], size:u32, chosen:u16 if cp_mask", valid=bulk.is_ordered_well
)


@_bulk(f"multimem.cp.{_BULK}.cp_mask?.b128?", needs={"cp_mask": "sm_100"})
@_bulk(f"multimem.cp.reduce.{_BULK}.<operation>.noftz?.<type>", **bulk.REDUCTIONS)
def store_bulk(m: Machine, f: Form) -> None:
    with each_issuer(m, "bulk") as lane:
        size, address = bulk.size_of(m, lane), m.lane_address("to", lane)
        endpoint, base = Endpoint.at(m, address, lane)
        endpoint.require_holds("the copy", address - base, size.to(U64), CHUNK)
        with when(size != 0), endpoint.each_start() as start:
            bulk.put(m, f, bulk.global_access(f), start + address - base, size, lane)
