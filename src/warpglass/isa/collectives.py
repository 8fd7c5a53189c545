"""What threads do together: barriers, a block's pool of registers, and a warp's shuffle, vote, match and reduce."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from warpglass.codegen import ops
from warpglass.codegen.flow import Variable, forever, spill
from warpglass.codegen.ops import from_mask, select, to_mask, trailing_zeros
from warpglass.codegen.types import BOOL, U32
from warpglass.codegen.value import Value, constant, vector
from warpglass.errors import LoadError
from warpglass.isa.float_operands import ordered
from warpglass.isa.machine import LANES, Machine, lane_ids
from warpglass.isa.registry import BLACKWELL, Form, Unit, instruction


def block_barrier(m: Machine, f: Form) -> None:
    leader = trailing_zeros(m.mask)
    threads = m.scalar("threads", leader) if m.has("threads") else None
    votes = m.get_mask("vote") if m.has("vote") else None
    tally = m.barrier(m.scalar("name", leader), threads, waits="arrive" not in f, votes=votes)
    if votes is not None:
        count, present = tally & 0xFFFF, tally >> 16
        m.set("d", count if "popc" in f else count == present if "and" in f else count != 0)


_control = partial(instruction, unit=Unit.CONTROL)
for _bar in ("bar.cta?", "barrier.cta?.aligned?"):
    _control(f"{_bar}.sync", "name:u32^, threads:u32?")(block_barrier)
    _control(f"{_bar}.arrive", "name:u32^, threads:u32")(block_barrier)
    _control(f"{_bar}.red.popc.u32", "d=u32, name:u32^, threads:u32?, vote:pred")(block_barrier)
    _control(f"{_bar}.red.<op>.pred", "d=pred, name:u32^, threads:u32?, vote:pred", op="and or")(block_barrier)


@_control("bar.warp.sync", "members:u32")
def warp_barrier(m: Machine, f: Form) -> None:
    m.exchange("members")


@_control("barrier.cluster.arrive.<order>?.aligned?", "", since="sm_90", order="release relaxed")
def arrive_at_cluster(m: Machine, f: Form) -> None:
    m.cluster_arrive(f.order or "release")


@_control("barrier.cluster.wait.acquire?.aligned?", "", since="sm_90")
def wait_for_cluster(m: Machine, f: Form) -> None:
    m.cluster_wait()


@_control("setmaxnreg.<action>.sync.aligned.u32", "#count", since=f"sm_90a {BLACKWELL}", action="inc dec")
def set_max_registers(m: Machine, f: Form) -> None:
    count = m.constant("count")
    if count not in range(24, 257, 8):
        raise LoadError(f"setmaxnreg takes a multiple of 8 from 24 to 256, not {count}")
    m.resize_registers(count)


def source_lane(mode: str, lane: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """Which lane a shuffle reads, and whether that is in range; for Python integers or signed Values."""
    b, segment = b & 31, c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    if mode == "up":
        return lane - b, lane - b >= bound
    source = lane + b if mode == "down" else lane ^ b if mode == "bfly" else lane & segment | b & ~segment
    return source, source <= bound


@instruction(
    "shfl.sync.<mode>.b32", "d=b32|p=pred?, a:b32, b:s32^, c:s32^, members:u32", Unit.MEMORY, mode="up down bfly idx"
)
def shuffle_lanes(m: Machine, f: Form) -> None:
    values, _ = m.exchange("members", m.get("a"))
    b, c = m.known("b"), m.known("c")
    if b is None or c is None:
        source, in_range = source_lane(f.mode, lane_ids().signed, m.get("b"), m.get("c"))
        m.set("d", ops.permute(values, select(in_range, source, lane_ids())))
    else:
        sources = [source_lane(f.mode, lane, b, c) for lane in range(LANES)]
        m.set("d", ops.shuffle(values, [source if valid else lane for lane, (source, valid) in enumerate(sources)]))
        in_range = vector([valid for _, valid in sources], BOOL)
    m.set("p", in_range)


@instruction("vote.sync.<mode>.pred", "d=pred, a:pred, members:u32", Unit.INTEGER, mode="all any uni")
@instruction("vote.sync.<mode>.b32", "d=b32, a:pred, members:u32", Unit.INTEGER, mode="ballot")
def vote(m: Machine, f: Form) -> None:
    votes, members = m.exchange("members", m.get("a").to(U32))
    ballot = members & to_mask(votes != 0)
    results = {
        "ballot": ballot,
        "all": ballot == members,
        "any": ballot != 0,
        "uni": (ballot == 0) | (ballot == members),
    }
    m.set("d", results[f.mode])


def _by_group(m: Machine, keys: Value, result_of: Callable[[Value], Value]) -> Value:
    """For each distinct key among the executing lanes, one scalar U32 for the lanes that have that key."""
    table, result, remaining = spill(keys), Variable(constant(0, U32.times(LANES))), Variable(m.mask)
    with forever() as end:
        key = table.load(keys.type.element, trailing_zeros(remaining.get()))
        result.set(select(keys == key, result_of(key), result.get()))
        remaining.set(remaining.get() & ~to_mask(keys == key))
        end.leave_if(remaining.get() == 0)
    return result.get()


_match = partial(instruction, "match.<mode>.sync.<type>", unit=Unit.INTEGER, since="sm_70", type="b32 b64")
_redux = partial(instruction, operands="d=type, a:type, members:u32", unit=Unit.INTEGER)


@_match("d=b32, a:type, members:u32", mode="any")
@_match("d=b32|p=pred?, a:type, members:u32", mode="all")
def match(m: Machine, f: Form) -> None:
    values, members = m.exchange("members", m.get("a"))
    peers = _by_group(m, values, lambda value: to_mask(values == value)) & members
    m.set("d", peers if f.mode == "any" else select(peers == members, peers, 0))
    if f.mode == "all":
        m.set("p", peers == members)


@_redux("redux.sync.<op>.<type>", since="sm_80", op="add min max", type="u32 s32")
@_redux("redux.sync.<op>.<type>", since="sm_80", op="and or xor", type="b32")
def reduce_lanes(m: Machine, f: Form) -> None:
    values, members = m.exchange("members", m.get("a"))
    lowest = -(1 << 31) if values.type.is_signed else 0
    neutral = {"and": -1, "min": lowest - 1, "max": lowest}.get(f.op, 0)

    def total(lanes: Value) -> Value:
        return ops.reduce(f.op, select(from_mask(lanes), values, neutral)).unsigned

    m.set("d", total(members) if members.type.lanes == 1 else _by_group(m, members, total))


@_redux("redux.sync.<op>.abs?.NaN?.f32", operands="d=f32, a:f32, members:u32", since="sm_100f", op="min max")
def reduce_floats(m: Machine, f: Form) -> None:
    values, members = m.exchange("members", ops.absolute(m.get("a")) if f.abs else m.get("a"))
    nans = to_mask(ops.is_nan(values))

    def total(lanes: Value) -> Value:
        neutral = -(1 << 31) - (f.op == "min")
        extreme = ordered(ops.reduce(f.op, select(from_mask(lanes & ~nans), ordered(values), neutral)))
        return select(lanes & nans != 0 if f.NaN else lanes & ~nans == 0, 0x7FFF_FFFF, extreme).unsigned

    m.set("d", total(members) if members.type.lanes == 1 else _by_group(m, members, total))


@instruction("elect.sync", "d=u32|p=pred, members:u32", Unit.INTEGER, since="sm_90")
def elect(m: Machine, f: Form) -> None:
    _, members = m.exchange("members")
    leader = trailing_zeros(members)
    m.set("d", leader)
    m.set("p", lane_ids() == leader)


@instruction("activemask.b32", "d=b32", Unit.INTEGER)
def active_mask(m: Machine, f: Form) -> None:
    m.set("d", m.mask)
