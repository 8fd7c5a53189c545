"""Moves between registers, and addresses between state spaces."""

from __future__ import annotations

from functools import reduce

from warpglass.codegen.types import U32, U64
from warpglass.codegen.value import Value
from warpglass.isa.machine import OFFSET_MASK, RANK_SHIFT, Access, Machine
from warpglass.isa.registry import Form, Unit, instruction
from warpglass.isa.signature import value_type
from warpglass.ptx.syntax import TYPE_BITS

_TYPES = "b16 b32 b64 b128 u16 u32 u64 s16 s32 s64 f32 f64"
_SPACES = "const global local shared shared::cta shared::cluster param param::entry"
_NEEDS = {"shared::cluster": "sm_90", "param": "sm_70", "param::entry": "sm_70", "b128": "sm_70"}


@instruction("mov.<vec>?.<type>", "d=type*vec, a:type*vec", Unit.INTEGER, vec="v2 v4", type=_TYPES, needs=_NEEDS)
def move(m: Machine, f: Form) -> None:
    m.set_all("d", m.get_all("a"))


@instruction("mov.pred", "d=pred, a:pred", Unit.INTEGER)
def move_predicate(m: Machine, f: Form) -> None:
    m.set_mask("d", m.get_mask("a"))


def pack(m: Machine, f: Form) -> None:
    parts = m.get_all("a")
    shifted = [part.to(value_type(f.type)) << index * part.type.bits for index, part in enumerate(parts)]
    m.set("d", reduce(Value.__or__, shifted))


def unpack(m: Machine, f: Form) -> None:
    whole, destination = m.get("a"), f.parameters[0]
    part = value_type(destination.type)
    m.set_all("d", [(whole >> index * part.bits).to(part) for index in range(destination.count)])


def _define_packing(count: int, types: str) -> None:
    def parts(f: Form) -> str:
        return f"b{TYPE_BITS[f.type] // count}*{count}"

    instruction("mov.<type>", lambda f: f"d=type, a:{parts(f)}", Unit.INTEGER, type=types, needs=_NEEDS)(pack)
    instruction("mov.<type>", lambda f: f"d={parts(f)}, a:type", Unit.INTEGER, type=types, needs=_NEEDS)(unpack)


_define_packing(2, "b16 b32 b64 b128")
_define_packing(4, "b32 b64 b128")


@instruction("cvta.to?.<space>.<type>", "d=type, a:type", Unit.INTEGER, space=_SPACES, type="u32 u64", needs=_NEEDS)
def convert_address(m: Machine, f: Form) -> None:
    space, address = Access.of(f.space).space, m.get("a")
    if space != "global":
        start, _ = m.window(space)
        wide = (address.to(U64) - start).to(U32) if f.to else address.to(U32).to(U64) + start
        address = wide.to(address.type)
    m.set("d", address)


def is_in_space(m: Machine, address: Value, space: str) -> Value:
    """For a generic address. As on the hardware, a kernel's parameters are in the global window too."""
    if space == "global":
        others = [is_in_space(m, address, other) for other in ("shared::cluster", "local", "const")]
        return ~reduce(Value.__or__, others)
    start, size = m.window(space)
    inside = address - start < size
    return inside & (address.to(U32) >> RANK_SHIFT == m.special("%cluster_ctarank")) if space == "shared" else inside


@instruction("isspacep.<space>", "p=pred, a:u64", Unit.INTEGER, space=_SPACES, needs=_NEEDS)
@instruction("isspacep.<space>", "p=pred, a:u32", Unit.INTEGER, space=_SPACES, needs=_NEEDS)
def test_space(m: Machine, f: Form) -> None:
    m.set("p", is_in_space(m, m.get("a").to(U64), Access.of(f.space).space))


@instruction("mapa.shared::cluster?.<type>", "d=type, a:type, rank:u32", Unit.INTEGER, since="sm_90", type="u32 u64")
def map_to_block(m: Machine, f: Form) -> None:
    address = m.get("a")
    m.set("d", address & ~(0xFFFF_FFFF & ~OFFSET_MASK) | (m.get("rank") << RANK_SHIFT).to(address.type))


@instruction("getctarank.shared::cluster?.<type>", "d=u32, a:type", Unit.INTEGER, since="sm_90", type="u32 u64")
def rank_of_address(m: Machine, f: Form) -> None:
    m.set("d", m.get("a").to(U32) >> RANK_SHIFT)
