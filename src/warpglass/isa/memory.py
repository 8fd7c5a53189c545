"""Loads, stores, cp.async, cache hints and fences."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from warpglass.codegen.flow import each_bit, loop, when
from warpglass.codegen.ops import copy_bytes, to_mask, zero_bytes
from warpglass.codegen.types import PTR, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.errors import LoadError
from warpglass.isa.machine import LANES, Access, Machine, Queue
from warpglass.isa.registry import Form, Unit, instruction
from warpglass.isa.signature import value_type

SCOPES = "cta cluster gpu sys"
OWN_SHARED = "shared shared::cta"
SHARED_SPACES = f"{OWN_SHARED} shared::cluster"
_PREFETCH_SIZES = "L2::64B L2::128B L2::256B"
POLICY = "policy:b64 if L2::cache_hint"
NEEDS = {
    **dict.fromkeys(["weak", "relaxed", "acquire", "release", "acq_rel", "mmio", "b128"], "sm_70"),
    **dict.fromkeys(["L2::64B", "L2::128B"], "sm_75"),
    **dict.fromkeys(["L2::256B", "L2::cache_hint"], "sm_80"),
    **dict.fromkeys(["cluster", "shared::cluster"], "sm_90"),
}

_TYPES = "b8 b16 b32 b64 b128 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64"
_UNROLLED = 8
_WRITABLE_SPACES = f"global local param param::func {SHARED_SPACES}"


def vector_length(f: Form) -> int:
    return int(f.get("vec")[1:] or 1)


def vector_bytes(f: Form) -> int:
    return value_type(f.type).size * vector_length(f)


@contextmanager
def each_issuer(m: Machine, queue: Queue) -> Iterator[Value]:
    """Every executing lane starts an asynchronous operation of its own."""
    with each_bit(m.mask) as lane, m.enqueue(queue):
        yield lane


def _is_valid(f: Form) -> bool:
    is_scoped, is_flat = f.order in ("relaxed", "acquire", "release"), f.space in ("", "global")
    hinted = f.l1 or f.l2 or f.get("prefetch") or "L2::cache_hint" in f
    return (
        is_scoped == bool(f.scope)
        and not (is_scoped and f.space.startswith(("local", "const", "param")))
        and not (f.cache and (is_scoped or f.order == "volatile" or f.l1 or f.l2))
        and not (f.order == "volatile" and (f.l1 or f.l2 or "L2::cache_hint" in f or f.space in ("const", "param")))
        and (is_flat or not hinted)
        and (not f.mmio or (is_flat and f.scope == "sys" and not f.vec and not hinted))
        and (not f.get("nc") or (f.space == "global" and not f.order))
        and (vector_bytes(f) <= 16 or (vector_bytes(f) == 32 and is_flat and f.type != "b128"))
        and (not f.l2 or vector_bytes(f) == 32)
    )


def _access(f: Form) -> Access:
    return Access.of(f.space, f.get("order"), f.get("scope"))


_memory = partial(instruction, unit=Unit.MEMORY)
_load_or_store = partial(
    _memory,
    since=lambda f: "sm_100" if vector_bytes(f) == 32 else "",
    needs=NEEDS,
    valid=_is_valid,
    scope=SCOPES,
    l1="L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate",
    l2="L2::evict_normal L2::evict_first L2::evict_last",
    vec="v2 v4 v8",
    type=_TYPES,
)


@_load_or_store(
    "ld.mmio?.<order>?.<scope>?.<space>?.<cache>?.nc?.proxy::readonly?.<l1>?.<l2>?.L2::cache_hint?.<prefetch>?.<vec>?.<type>",
    f"d=type*vec~, [a], {POLICY}",
    polls=lambda f: "memory" if f.order not in ("", "weak") or f.cache in ("cv", "cg") else "",
    order="weak volatile relaxed acquire",
    space=f"const param::entry {_WRITABLE_SPACES}",
    cache="ca cg cs lu cv",
    prefetch=_PREFETCH_SIZES,
)
@_memory(
    "ldu.<space>?.<vec>?.<type>",
    "d=type*vec~, [a]",
    valid=lambda f: vector_bytes(f) <= 16,
    space="global",
    vec="v2 v4",
    type=_TYPES,
)
def load(m: Machine, f: Form) -> None:
    m.set_all("d", m.load(_access(f), m.address("a"), value_type(f.type), vector_length(f)))


@_load_or_store(
    "st.mmio?.<order>?.<scope>?.<space>?.<cache>?.<l1>?.<l2>?.L2::cache_hint?.<vec>?.<type>",
    f"[a], b:type*vec~, {POLICY}",
    order="weak volatile relaxed release",
    space=_WRITABLE_SPACES,
    cache="wb cg cs wt",
)
def store(m: Machine, f: Form) -> None:
    m.store(_access(f), m.address("a"), m.get_all("b"))


@_memory("st.bulk.weak?.shared::cta?", "[a], size:u32~, #initial", since="sm_100")
def zero_shared(m: Machine, f: Form) -> None:
    if m.constant("initial"):
        raise LoadError(f"st.bulk can only write 0, not {m.constant('initial')}")
    access = Access("shared" if "shared::cta" in f else "generic")
    with each_bit(m.mask) as lane:
        size = m.scalar("size", lane)
        m.require(size % 8 == 0, "misaligned", "st.bulk's size is {} bytes, not a multiple of 8", size, lane=lane)
        zero_bytes(m.locate(access, m.lane_address("a", lane), size, lane, align=8, write=True), size)


@_memory("prefetch.<space>?.<level>", "[a]", space="global local", level="L1 L2")
@_memory("prefetch.global?.<level>", "[a]", since="sm_80", level="L2::evict_last L2::evict_normal")
@_memory("prefetch.<space>?.tensormap", "[a]", since="sm_90", space="const param global")
@_memory("prefetch.global?.L1::32B.valid_addr", "[a]", since="sm_90")
@_memory("prefetchu.L1", "[a]")
@_memory("applypriority.global?.L2::evict_normal", "[a], #size", since="sm_80")
@_memory("discard.global?.L2", "[a], #size", since="sm_80")
def hint_to_cache(m: Machine, f: Form) -> None:
    """A hint never faults and changes no value. Discarded bytes may read as anything, so they stay."""
    _require_line(m)


def _require_line(m: Machine) -> None:
    if m.has("size") and m.constant("size") != 128:
        raise LoadError(f"the size must be 128, not {m.constant('size')}")


_policy = partial(
    instruction,
    unit=Unit.INTEGER,
    since="sm_80",
    primary="L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged",
    secondary="L2::evict_first L2::evict_unchanged",
)


@_policy("createpolicy.range.global?.<primary>.<secondary>?.b64", "d=b64, [a], primary_size:u32, total_size:u32")
@_policy("createpolicy.fractional.<primary>.<secondary>?.b64", "d=b64, fraction:f32?")
@_policy("createpolicy.cvt.L2.b64", "d=b64, property:b64")
def create_policy(m: Machine, f: Form) -> None:
    """A policy is opaque, and no access depends on it."""
    m.set("d", constant(0, U64))


def _is_restricted_well(f: Form) -> bool:
    return not f.get("restriction") or (f.order == "acquire") == f.restriction.endswith("::cluster")


_fence = partial(_memory, operands="", since="sm_90", valid=_is_restricted_well, order="acquire release", scope=SCOPES)
_RESTRICTIONS = "sync_restrict::shared::cta sync_restrict::shared::cluster"
_FENCE_NEEDS = dict.fromkeys(["cluster", "acquire", "release"], "sm_90")


@_fence("fence.<order>?.<scope>", since="sm_70", needs=_FENCE_NEEDS, order="sc acq_rel acquire release")
@_fence("fence.<restriction>.<order>.<scope>", restriction=f"mbarrier_init {_RESTRICTIONS}", scope="cluster")
def fence(m: Machine, f: Form) -> None:
    m.fence(f.order or "acq_rel", f.scope)


@_memory("membar.<level>", "", level="cta gl sys")
def membar(m: Machine, f: Form) -> None:
    m.fence("sc", "gpu" if f.level == "gl" else f.level)


@_fence(
    "fence.proxy.<between>?.alias.<order>.sys",
    since=lambda f: "sm_100" if f.between else "sm_90",
    between="generic::fabric fabric::generic fabric::fabric",
)
def alias_fence(m: Machine, f: Form) -> None:
    """Fabric operations count as asynchronous ones."""
    m.fence(f.order, "sys", "async" if f.between else "alias")


@_fence("membar.proxy.<kind>", since="sm_60", kind="alias")
@_fence("fence.proxy.<kind>", since="sm_70", kind="alias")
@_fence("fence.proxy.<kind>.<space>?", kind="async", space=f"global {SHARED_SPACES}")
@_fence("fence.proxy.<kind>.<order>.<scope>", operands="[a] if acquire, #size if acquire", kind="tensormap::generic")
@_fence(
    "fence.proxy.<kind>.<order>.<restriction>.<scope>",
    kind="async::generic",
    restriction=f"{_RESTRICTIONS} sync_restrict::shared::cluster::read",
    scope="cta cluster",
)
def proxy_fence(m: Machine, f: Form) -> None:
    _require_line(m)
    m.fence(f.get("order") or "acq_rel", f.get("scope"), f.kind.removesuffix("::generic"))


_COPY = "cp.async.<cache>.<space>.global.L2::cache_hint?.<prefetch>?"
_copy = partial(_memory, since="sm_80", needs=NEEDS, cache="ca cg", space=OWN_SHARED, prefetch=_PREFETCH_SIZES)


@_copy(_COPY, f"[to], [source], #size, skip:pred, {POLICY}")
@_copy(_COPY, f"[to], [source], #size, read:u32, {POLICY}")
@_copy(_COPY, f"[to], [source], #size, {POLICY}")
def copy_async(m: Machine, f: Form) -> None:
    """Only the bytes that are read must exist; the rest of the destination is zeroed."""
    size = m.constant("size")
    if size != 16 and (f.cache == "cg" or size not in (4, 8)):
        raise LoadError(f"cp.async.{f.cache} copies {'16' if f.cache == 'cg' else '4, 8 or 16'} bytes, not {size}")
    whole = m.mask & ~m.get_mask("skip") if m.has("skip") else m.mask
    if m.has("read"):
        whole &= to_mask(m.get("read") >= size)
    piece = U32.times(size // 4)
    with m.enqueue("cp.async"):
        sources = m.pointers(Access("global"), m.address("source"), size, lanes=whole)
        destinations = m.pointers(Access("shared"), m.address("to"), size, write=True)
        with loop(LANES, step=_UNROLLED) as first:
            some_sources, some_destinations = sources + first * PTR.size, destinations + first * PTR.size
            for lane in range(_UNROLLED):
                some_destinations.load(PTR, lane).store(some_sources.load(PTR, lane).load(piece))
        if m.has("read"):
            with when(whole != m.mask), each_bit(m.mask & ~whole & to_mask(m.get("read") != 0)) as ragged:
                count = m.scalar("read", ragged)
                source = m.locate(Access("global"), m.lane_address("source", ragged), count, ragged, align=size)
                copy_bytes(destinations.load(PTR, ragged), source, count)


@_memory("cp.async.commit_group", "", since="sm_80")
@instruction("cp.async.bulk.commit_group", "", Unit.TMA, since="sm_90")
def commit_group(m: Machine, f: Form) -> None:
    m.commit("bulk" if "bulk" in f else "cp.async")


@_memory("cp.async.wait_group", "#keep", since="sm_80")
@instruction("cp.async.bulk.wait_group.read?", "#keep", Unit.TMA, since="sm_90")
@instruction("cp.async.bulk.wait_group.sync_restrict::proxy::async", "#keep", Unit.TMA, since="sm_90")
def wait_group(m: Machine, f: Form) -> None:
    m.drain("bulk" if "bulk" in f else "cp.async", m.constant("keep"), reads_only="read" in f)


@_memory("cp.async.wait_all", "", since="sm_80")
def wait_all(m: Machine, f: Form) -> None:
    m.commit("cp.async")
    m.drain("cp.async", 0)
