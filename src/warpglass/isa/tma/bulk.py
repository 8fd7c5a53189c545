"""Asynchronous copies and reductions of consecutive bytes: cp.async.bulk, and a thread's own st.async and red.async."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from warpglass.codegen.flow import each_bit, loop, when
from warpglass.codegen.ops import copy_bytes
from warpglass.codegen.types import BOOL, PTR, S64, U8, U32, U128
from warpglass.codegen.value import Value, constant
from warpglass.isa import mbarrier
from warpglass.isa.atomics import TYPES_BY_OPERATION, combine
from warpglass.isa.machine import OFFSET_MASK, RANK_SHIFT, Access, Machine
from warpglass.isa.mbarrier import WIDE_MULTICAST, each_destination
from warpglass.isa.memory import POLICY, SCOPES, each_issuer, vector_bytes
from warpglass.isa.move import is_in_space
from warpglass.isa.registry import RUBIN, Form, Unit, instruction, refuse
from warpglass.isa.signature import value_type
from warpglass.isa.tma.layout import CHUNK

OPERATIONS = "add min max inc dec and or xor"
TO_GLOBAL = Access("global", "relaxed", "gpu", "async")
COMPLETE_TX = "mbarrier::complete_tx::bytes"
MULTICASTS = f"multicast::cluster multicast::cluster::16b {WIDE_MULTICAST}"
NO_REPORT = "mbarrier::report::disabled"
GLOBAL, SHARED = (Access(space, proxy="async") for space in ("global", "shared"))
_VALIDITY_PATTERNS = ("element::ff", *(f"16bytes::8{'0' * zeros}" for zeros in (0, 1, 3, 7)))
_OPERANDS = "[to], [source], size:u32"
_PEER = Access("shared::cluster", proxy="async")
_HALVES = ("f16", "bf16")
_ORDER = "<order>?.<scope>?"
REDUCTIONS: dict[str, Any] = {"operation": OPERATIONS, "type": "f16 bf16 b32 u32 s32 b64 u64 s64 f32 f64"}

copy_instruction = partial(instruction, unit=Unit.TMA, since="sm_90", order="weak relaxed", scope=SCOPES)

refuse(
    " ".join(f"cp.mbarrier::report::validity::per_{unit}" for unit in _VALIDITY_PATTERNS),
    "a copy that reports on its data is not implemented; test the data in shared memory",
    since=RUBIN,
)


def fold(operation: str, type: str, old: Value, operand: Value, flushes: bool = False) -> Value:
    """Two chunks, as U128, reduced element by element. Whatever the manual says, f32 keeps its subnormals."""
    element = value_type(type)
    return combine(operation, type, old.view(element), operand.view(element), flushes).view(U128)


def cta_mask(f: Form) -> str:
    return f", blocks:u{32 if WIDE_MULTICAST in f else 16}" if f.get("multicast") else ""


def barrier_of(m: Machine, f: Form, lane: Value | int, destination: Value) -> Value:
    """The mbarrier `bar` of the block that gets the bytes.

    The hardware reads only the offset in the mbarrier's address, and for a CTA pair also which of the two it is in.
    """
    own_bits = OFFSET_MASK | ("cta_group::2" in f) << RANK_SHIFT
    return destination & ~own_bits | m.lane_address("bar", lane) & own_bits


def complete(m: Machine, f: Form, lane: Value, destination: Value, size: Value) -> None:
    mbarrier.update(m, mbarrier.IN_CLUSTER, barrier_of(m, f, lane, destination), lane, bytes=-size.to(S64))


def _require_cluster(m: Machine) -> None:
    is_clustered = (m.special("%is_explicit_cluster") != 0) | (m.special("%cluster_nctarank") > 1)
    m.require(is_clustered, "trap", "a copy between blocks needs a cluster; launch the kernel with a cluster size")


def size_of(m: Machine, lane: Value) -> Value:
    size = m.scalar("size", lane)
    m.require(size % CHUNK == 0, "misaligned", "a bulk copy's size is {} bytes, not a multiple of 16", size, lane=lane)
    return size


def _source(m: Machine, access: Access, size: Value, lane: Value) -> Value:
    return m.locate(access, m.lane_address("source", lane), size, lane, align=CHUNK, what="the bulk copy's source")


def _destination(m: Machine, access: Access, to: Value, size: Value, lane: Value) -> Value:
    return m.locate(access, to, size, lane, align=CHUNK, write=True, what="the bulk copy's destination")


@copy_instruction(
    f"cp.async.bulk.{_ORDER}.<space>.global.{COMPLETE_TX}.{NO_REPORT}?.<multicast>?.L2::cache_hint?.b128?",
    lambda f: f"{_OPERANDS}, [bar]{cta_mask(f)}, {POLICY}",
    needs={WIDE_MULTICAST: RUBIN},
    valid=lambda f: (f.space == "shared::cluster" or not f.multicast) and is_ordered_well(f),
    space="shared::cta shared::cluster",
    multicast=MULTICASTS,
)
def load(m: Machine, f: Form) -> None:
    with each_issuer(m, "bulk") as lane:
        size = size_of(m, lane)
        with when(size != 0), each_destination(m, lane) as to:
            destination = _destination(m, Access.of(f.space, proxy="async"), to, size, lane)
            m.copy(destination, _source(m, global_access(f), size, lane), size)
            complete(m, f, lane, to, size)


@copy_instruction(
    f"cp.async.bulk.shared::cta.global.{COMPLETE_TX}.L2::cache_hint?.ignore_oob",
    f"{_OPERANDS}, left:u32, right:u32, [bar], {POLICY}",
)
def load_ragged(m: Machine, f: Form) -> None:
    """The ignored bytes at both ends need not exist, and their copies are indeterminate: we leave them as they were."""
    with each_issuer(m, "bulk") as lane:
        size, left, right = size_of(m, lane), m.scalar("left", lane), m.scalar("right", lane)
        to, source = m.lane_address("to", lane), m.lane_address("source", lane)
        problem = "ignore_oob skips {} and {} bytes; each may be 0 to 15"
        m.require((left | right) < CHUNK, "trap", problem, left, right, lane=lane)
        problem = "the bulk copy's source {:#x} is not a multiple of 16"
        m.require(source % CHUNK == 0, "misaligned", problem, source, lane=lane)
        with when(size > left + right):
            kept = size - left - right
            found = m.locate(GLOBAL, source + left.to(source.type), kept, lane, what="the bulk copy's source")
            copy_bytes(_destination(m, SHARED, to, size, lane) + left, found, kept)
        complete(m, f, lane, to, size)


def _reduces_in_global(f: Form) -> bool:
    is_typed = f.type in TYPES_BY_OPERATION[f.operation] or (f.operation in ("min", "max") and f.type in _HALVES)
    keeps_subnormals = f.operation == "add" and f.type in _HALVES
    return is_typed and (bool(f.noftz) == keeps_subnormals or f.type == "f32")


def is_ordered_well(f: Form) -> bool:
    """A relaxed copy names its scope, and moves 128 bits at a time."""
    is_relaxed = f.order == "relaxed"
    if f.get("operation"):
        return is_relaxed == bool(f.scope) and f.order != "weak" and _reduces_in_global(f)
    return is_relaxed == bool(f.scope) == ("b128" in f)


def global_access(f: Form) -> Access:
    if f.order == "relaxed":
        return TO_GLOBAL._replace(scope=f.scope or "gpu")
    return TO_GLOBAL if f.get("operation") else GLOBAL


@copy_instruction(
    f"cp.async.bulk.{_ORDER}.global.shared::cta.bulk_group.L2::cache_hint?.cp_mask?.b128?",
    f"{_OPERANDS}, {POLICY}, chosen:u16 if cp_mask",
    needs={"cp_mask": "sm_100"},
    valid=is_ordered_well,
)
@copy_instruction(
    f"cp.reduce.async.bulk.{_ORDER}.global.shared::cta.bulk_group.L2::cache_hint?.<operation>.noftz?.<type>",
    f"{_OPERANDS}, {POLICY}",
    valid=is_ordered_well,
    **REDUCTIONS,
)
def store(m: Machine, f: Form) -> None:
    with each_issuer(m, "bulk") as lane:
        size = size_of(m, lane)
        with when(size != 0):
            put(m, f, global_access(f), m.lane_address("to", lane), size, lane)


def _reduces_in_cluster(f: Form) -> bool:
    """Shared memory has the 32-bit integer reductions, and 64-bit addition."""
    return f.type in TYPES_BY_OPERATION[f.operation] and (f.type != "u64" or f.operation == "add")


_TO_PEER = f"async.bulk.shared::cluster.shared::cta.{COMPLETE_TX}"
_CLUSTER_REDUCTIONS: dict[str, Any] = {"valid": _reduces_in_cluster, "operation": OPERATIONS, "type": "b32 u32 s32 u64"}


@copy_instruction(f"cp.{_TO_PEER}", f"{_OPERANDS}, [bar]")
@copy_instruction(f"cp.reduce.{_TO_PEER}.<operation>.<type>", f"{_OPERANDS}, [bar]", **_CLUSTER_REDUCTIONS)
def store_to_peer(m: Machine, f: Form) -> None:
    _require_cluster(m)
    with each_issuer(m, "bulk") as lane:
        size = size_of(m, lane)
        with when(size != 0):
            access = _PEER._replace(order="relaxed", scope="gpu") if f.get("operation") else _PEER
            put(m, f, access, m.lane_address("to", lane), size, lane)
            complete(m, f, lane, m.lane_address("to", lane), size)


def put(m: Machine, f: Form, access: Access, address: Value, size: Value, lane: Value) -> None:
    """From the operand `source` in shared memory, with the form's reduction or mask."""
    source, to = _source(m, SHARED, size, lane), _destination(m, access, address, size, lane)
    if f.get("operation"):
        with loop(size, step=CHUNK) as offset:
            operand = (source + offset).load(U128)
            m.atomic(access, to + offset, U128, lambda old: fold(f.operation, f.type, old, operand))
    elif f.get("cp_mask"):
        chosen = m.scalar("chosen", lane).to(U32)
        with loop(size) as offset, when((chosen >> offset % CHUNK).to(BOOL)):
            to.store(source.load(U8, offset), offset)
    else:
        m.copy(to, source, size)


@copy_instruction("cp.async.bulk.prefetch.L2.global.L2::cache_hint?", f"[source], size:u32, {POLICY}")
@copy_instruction("cp.async.bulk.prefetch.L2.global.L2::evict_last", "[source], size:u32", since=RUBIN)
@copy_instruction("applypriority.async.bulk.global?.bulk_group.L2::evict_normal", "[source], size:u32", since=RUBIN)
def prefetch(m: Machine, f: Form) -> None:
    """A hint: it changes nothing and never faults."""


_SUBWORDS, _WORDS = "b8 u8 s8 b16 u16 s16", "b32 u32 s32 f32 b64 u64 s64 f64"
_async_write = partial(instruction, unit=Unit.MEMORY, since="sm_90", space="shared::cluster")
_releasing_write = partial(
    _async_write, since="sm_100", valid=lambda f: f.scope == "sys" or not f.mmio, scope="gpu sys", space="global"
)


@contextmanager
def _each_write(m: Machine, f: Form, access: Access, size: int) -> Iterator[tuple[Value, Value]]:
    """Each lane, and the host pointer of its destination."""
    _require_cluster(m)
    with each_issuer(m, "bulk") as lane:
        to = m.lane_address("to", lane)
        if not f.space:
            problem = f"the generic address {{:#x}} is not in shared memory, where {f.mnemonic}.async writes"
            m.require(is_in_space(m, to, "shared::cluster"), "out-of-bounds", problem, to, lane=lane)
        yield lane, m.locate(access, to, size, lane, align=size, write=True)
        complete(m, f, lane, to, constant(size, U32))


@_async_write(
    f"st.async.<order>?.<space>?.{COMPLETE_TX}.<vec>?.<type>",
    "[to], b:type*vec, [bar]",
    valid=lambda f: vector_bytes(f) <= CHUNK,
    order="weak cluster",
    vec="v2 v4",
    type=f"{_WORDS} b128",
)
def store_async(m: Machine, f: Form) -> None:
    with _each_write(m, f, Access("shared::cluster"), vector_bytes(f)) as (lane, to):
        for index, value in enumerate(m.scalars("b", lane)):
            to.store(value, index)


@_async_write(
    f"red.async.relaxed.cluster.<space>?.{COMPLETE_TX}.<operation>.<type>", "[to], b:type, [bar]", **_CLUSTER_REDUCTIONS
)
def reduce_async(m: Machine, f: Form) -> None:
    access, type = Access("shared::cluster", "relaxed", "cluster"), value_type(f.type)
    with _each_write(m, f, access, type.size) as (lane, to):
        m.atomic(access, to, type, lambda old: combine(f.operation, f.type, old, m.scalar("b", lane)))


@_releasing_write("st.async.mmio?.release.<scope>.<space>?.<type>", "[to], b:type", type=f"{_SUBWORDS} {_WORDS}")
def store_with_release(m: Machine, f: Form) -> None:
    m.store(Access("global", "release", f.scope), m.address("to"), [m.get("b")])


@_releasing_write("red.async.mmio?.release.<scope>.<space>?.add.<type>", "[to], b:type", type="u32 s32 u64 s64")
def add_with_release(m: Machine, f: Form) -> None:
    access, type = Access("global", "release", f.scope), value_type(f.type)
    pointers = m.pointers(access, m.address("to"), type.size, write=True)
    with each_bit(m.mask) as lane:
        m.atomic(access, pointers.load(PTR, lane), type, lambda old: old + m.scalar("b", lane))
