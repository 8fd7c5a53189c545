"""Rubin's spcompress and spdecompress: between a thread's dense vector and its chosen elements with their indices.

Elements and indices fill each register from its low bits up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from warpglass.codegen.floats import FORMATS
from warpglass.codegen.flow import loop, scratch
from warpglass.codegen.ops import select, zero_bytes
from warpglass.codegen.types import S32, U32
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import LANES, Machine
from warpglass.isa.registry import Form, Unit, instruction

_SYNTAX = "<element>.<index>.<factor>.<num>"
_COMMON: dict[str, Any] = {"element": "b8 b16", "index": "b2 b4", "num": "x1 x2 x4 x8 x16 x32 x64"}
_REGISTER = U32.times(LANES)
_MOST_REGISTERS, _MOST_DENSE_REGISTERS = 253, 128
_TYPES = {8: ("u8", "s8", "e5m2", "e4m3", "e3m2", "e2m3"), 16: ("f16", "bf16")}  # by the descriptor's code
_NAN_RANK = 1 << 30


class _Fields:
    """Registers as a row of bit fields. They lie in memory so that a long vector takes a loop, not long code."""

    def __init__(self, bits: int, count: int, registers: Sequence[Value] = ()) -> None:
        self.bits, self._count = bits, _registers(bits, count)
        self._words = scratch(self._count * _REGISTER.size)
        zero_bytes(self._words, self._count * _REGISTER.size)
        for index, register in enumerate(registers):
            self._words.store(register.spread(LANES), index)

    def __getitem__(self, at: Value) -> Value:
        start = (at * self.bits).to(U32)
        return self._words.load(_REGISTER, start >> 5) >> (start & 31) & (1 << self.bits) - 1

    def fill(self, at: Value, field: Value) -> None:
        start = (at * self.bits).to(U32)
        self._words.store(self._words.load(_REGISTER, start >> 5) | field << (start & 31), start >> 5)

    def registers(self) -> list[Value]:
        return [self._words.load(_REGISTER, index) for index in range(self._count)]


class _Shape:
    """`groups` times, `kept` elements of `dense`."""

    def __init__(self, f: Form) -> None:
        self.element_bits, self.index_bits, self.groups = (int(text[1:]) for text in (f.element, f.index, f.num))
        self.kept, self.dense = map(int, f.factor.removeprefix("sp::").split(":"))
        if f.mnemonic == "spcompress":  # its .num counts registers of kept elements
            self.groups *= 32 // (self.kept * self.element_bits)
        self._fields = {
            "data": (self.element_bits, self.groups * self.dense),
            "mdata": (self.index_bits, self.groups * self.kept),
            "cdata": (self.element_bits, self.groups * self.kept),
        }

    def operands(self, text: str) -> str:
        return text.format(**{name: _registers(*fields) for name, fields in self._fields.items()})

    def read(self, m: Machine, name: str) -> _Fields:
        return _Fields(*self._fields[name], m.get_all(name))

    def blank(self, name: str) -> _Fields:
        return _Fields(*self._fields[name])

    @property
    def is_valid(self) -> bool:
        return (
            self.kept * self.element_bits <= 32
            and self.dense <= 1 << self.index_bits
            and 32 <= self.groups * self.dense * self.element_bits <= 32 * _MOST_DENSE_REGISTERS
            and sum(_registers(*fields) for fields in self._fields.values()) <= _MOST_REGISTERS
        )


def _registers(bits: int, count: int) -> int:
    return -(-bits * count // 32)


def _order(code: Value, type: str) -> tuple[Value, Value, Value]:
    """Integers that sort as an element's value and magnitude do, and whether it is a NaN."""
    if type not in FORMATS:
        value = (code ^ 0x80) - 0x80 if type == "s8" else code
        return value, select(value < 0, -value, value), code < 0
    format = FORMATS[type]
    magnitude = code & format.nan
    is_nan = magnitude > format.overflow - (format.specials == "nan")
    return select(code & format.sign != 0, ~magnitude, magnitude), magnitude, is_nan


def _rank(code: Value, types: Sequence[str], descriptor: Value) -> Value:
    """The higher, the sooner an element is kept."""
    by_magnitude, keeps_least = descriptor & 1 != 0, descriptor & 2 != 0
    rank = constant(0, S32).spread(LANES)
    for number, type in enumerate(types):
        value, magnitude, is_nan = _order(code.signed, type)
        key = select(by_magnitude, magnitude, value)
        rank = select(descriptor >> 2 == number, select(is_nan, _NAN_RANK, select(keeps_least, -key, key)), rank)
    return rank


def best_two(ranks: Sequence[Value]) -> list[Value]:
    """Their indices, the lower first. Of equals, the lower index wins."""
    first = second = constant(0, U32).spread(LANES)
    is_kept = []
    for at, rank in enumerate(ranks):
        beaten = [other >= rank for other in ranks[:at]] + [other > rank for other in ranks[at + 1 :]]
        is_kept.append(sum((flag.to(U32) for flag in beaten[1:]), beaten[0].to(U32)) < 2)
    for at in range(len(ranks)):
        first, second = select(is_kept[-1 - at], len(ranks) - 1 - at, first), select(is_kept[at], at, second)
    return [first, second]


@instruction(
    f"spcompress.{_SYNTAX}",
    lambda f: _Shape(f).operands("mdata=b32*{mdata}, cdata=b32*{cdata}, data:b32*{data}, descriptor:b32"),
    Unit.INTEGER,
    since="sm_107a",
    valid=lambda f: _Shape(f).is_valid,
    factor="sp::2:4",
    **_COMMON,
)
def compress(m: Machine, f: Form) -> None:
    shape, descriptor = _Shape(f), m.get("descriptor")
    types = _TYPES[shape.element_bits]
    problem = f"the sparsity descriptor {{:#x}} names no .{f.element} type, or has reserved bits set"
    m.require(descriptor >> 2 < len(types), "trap", problem, descriptor)
    data, indices, kept = shape.read(m, "data"), shape.blank("mdata"), shape.blank("cdata")
    with loop(shape.groups) as group:
        codes = [data[group * shape.dense + at] for at in range(shape.dense)]
        for place, index in enumerate(best_two([_rank(code, types, descriptor) for code in codes])):
            low, high = (select(index & 1 != 0, codes[at + 1], codes[at]) for at in (0, 2))
            indices.fill(group * shape.kept + place, index)
            kept.fill(group * shape.kept + place, select(index > 1, high, low))
    m.set_all("mdata", indices.registers())
    m.set_all("cdata", kept.registers())


@instruction(
    f"spdecompress.{_SYNTAX}",
    lambda f: _Shape(f).operands("data=b32*{data}, mdata:b32*{mdata}, cdata:b32*{cdata}"),
    Unit.INTEGER,
    since="sm_107a",
    valid=lambda f: _Shape(f).is_valid,
    factor="sp::1:2 sp::1:4 sp::1:8 sp::1:16 sp::2:4 sp::2:8 sp::2:16 sp::4:8 sp::4:16",
    **_COMMON,
)
def decompress(m: Machine, f: Form) -> None:
    """An element whose index lies beyond its group is dropped; the manual leaves that to the implementation."""
    shape = _Shape(f)
    data, indices, kept = shape.blank("data"), shape.read(m, "mdata"), shape.read(m, "cdata")
    with loop(shape.groups) as group, loop(shape.dense) as position:
        element = constant(0, U32).spread(LANES)
        for at in (group * shape.kept + place for place in range(shape.kept)):
            element = select(indices[at] == position.to(U32), kept[at], element)
        data.fill(group * shape.dense + position, element)
    m.set_all("data", data.registers())
