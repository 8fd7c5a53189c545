"""Integer arithmetic, with and without a carry."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from warpglass.codegen.flow import Variable, loop, otherwise, spill, when
from warpglass.codegen.ops import absolute, from_mask, intrinsic, maximum, minimum, reduce, select, to_mask
from warpglass.codegen.types import F32, F64, S32, U32, U64, Type
from warpglass.codegen.value import Value
from warpglass.isa.machine import Machine
from warpglass.isa.registry import Body, Form, Unit, instruction, lanewise

INTEGERS = "u16 u32 u64 s16 s32 s64"
WORDS = "u32 s32"
_PACKED = "u16x2 s16x2 u8x4 s8x4"
_PACKED_TARGETS = {"u16x2": "sm_90", "s16x2": "sm_90", "u8x4": "sm_107f sm_120f", "s8x4": "sm_107f sm_120f"}

# From 2**52 to 2**53 the low bits of an f64 are an integer. AVX2 has no other quick way to and from 64-bit ones.
_F64_INTEGER_BITS = 52
_F64_OF_2_TO_52 = 0x433 << _F64_INTEGER_BITS


def _is_packed(f: Form) -> bool:
    return "x" in f.type


def operation(syntax: str, sources: int, **details: Any) -> Callable[[Body], Body]:
    """A `lanewise` instruction whose operands all have the slot `type`."""

    def operands(f: Form) -> str:
        type = "b32%" if _is_packed(f) else "type"
        return ", ".join([f"d={type}", *(f"{name}:{type}" for name in "abc"[:sources])])

    return lanewise(syntax, operands, Unit.INTEGER, **details)


def _elementwise(f: Form, compute: Callable[..., Value], *sources: Value) -> Value:
    """A packed type, such as s16x2, is computed as that many more lanes."""
    if not _is_packed(f):
        return compute(*sources)
    element = Type("s" if f.type[0] == "s" else "u", int(f.type[1:].partition("x")[0]))
    return compute(*(source.view(element) for source in sources)).view(U32)


def limits(bits: int, signed: bool) -> tuple[int, int]:
    """The least and the greatest integer."""
    low = -(1 << bits - 1) if signed else 0
    return low, low + (1 << bits) - 1


def field(word: Value, index: int, bits: int, signed: bool) -> Value:
    """The `index`th byte or half of a 32-bit word, extended to S32."""
    at_top = word << 32 - (index + 1) * bits
    return ((at_top.signed if signed else at_top.unsigned) >> 32 - bits).signed


@operation("add.<type>", 2, type=f"{INTEGERS} {_PACKED}", needs=_PACKED_TARGETS)
def add(f: Form, a: Value, b: Value) -> Value:
    return _elementwise(f, Value.__add__, a, b)


@operation("sub.<type>", 2, type=f"{INTEGERS} u8x4 s8x4", needs=_PACKED_TARGETS)
def sub(f: Form, a: Value, b: Value) -> Value:
    return _elementwise(f, Value.__sub__, a, b)


def _saturating_targets(f: Form) -> str:
    return "" if f.type == "s32" else "sm_107f sm_120f"


@operation("add.sat.<type>", 2, type=f"{WORDS} {_PACKED}", since=_saturating_targets)
@operation("sub.sat.<type>", 2, type="s32 u8x4 s8x4", since=_saturating_targets)
def saturating(f: Form, a: Value, b: Value) -> Value:
    return _elementwise(f, lambda x, y: intrinsic(f"{x.type.kind}{f.mnemonic}.sat", x, y), a, b)


@operation("abs.<type>", 1, type="s16 s32 s64")
def abs_(f: Form, a: Value) -> Value:
    return absolute(a)


@operation("neg.<type>", 1, type="s16 s32 s64 s8x4", needs=_PACKED_TARGETS)
def neg(f: Form, a: Value) -> Value:
    return _elementwise(f, Value.__neg__, a)


@operation("min|max.<type>", 2, type=f"{INTEGERS} {_PACKED}", needs=_PACKED_TARGETS)
@operation("min|max.relu.<type>", 2, type="s32 s16x2 s8x4", since="sm_90", needs=_PACKED_TARGETS)
def extremum(f: Form, a: Value, b: Value) -> Value:
    pick = minimum if f.mnemonic == "min" else maximum
    return _elementwise(f, lambda x, y: maximum(pick(x, y), 0) if "relu" in f else pick(x, y), a, b)


def _wide_product(a: Value, b: Value) -> Value:
    wide = a.type.with_bits(2 * a.type.bits)
    return a.to(wide) * b.to(wide)


def _high_product_64(a: Value, b: Value) -> Value:
    """From four 32-bit products, which unlike a 128-bit one stay in vector registers."""
    (a0, a1), (b0, b1) = ((x.unsigned & 0xFFFF_FFFF, x.unsigned >> 32) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFF_FFFF) >> 32)
    return (high - select(a < 0, b, 0) - select(b < 0, a, 0)).signed if a.type.is_signed else high


def product(mode: str, a: Value, b: Value) -> Value:
    """The `lo` or `hi` half of a product, or all of it under `wide`."""
    if mode == "lo":
        return a * b
    if mode == "wide":
        return _wide_product(a, b)
    return _high_product_64(a, b) if a.type.bits == 64 else (_wide_product(a, b) >> a.type.bits).to(a.type)


def _product_24(mode: str, a: Value, b: Value) -> Value:
    a, b = (x << 8 >> 8 for x in (a, b))
    return a * b if mode == "lo" else (_wide_product(a, b).unsigned >> 16).to(a.type)


def _wide_operands(f: Form) -> str:
    wide = f"{f.type[0]}{2 * int(f.type[1:])}"
    return f"d={wide}, a:type, b:type" + (f", c:{wide}" if f.mnemonic == "mad" else "")


@operation("mul.<mode>.<type>", 2, mode="lo hi", type=INTEGERS)
@operation("mad.<mode>.<type>", 3, mode="lo hi", type=INTEGERS)
@operation("mad|mad24.<mode>.sat.<type>", 3, mode="hi", type="s32")
@lanewise("mul|mad.<mode>.<type>", _wide_operands, Unit.INTEGER, mode="wide", type="u16 u32 s16 s32")
@operation("mul24.<mode>.<type>", 2, mode="lo hi", type=WORDS)
@operation("mad24.<mode>.<type>", 3, mode="lo hi", type=WORDS)
def multiply_add(f: Form, a: Value, b: Value, c: Value | None = None) -> Value:
    result = (_product_24 if f.mnemonic.endswith("24") else product)(f.mode, a, b)
    if c is None:
        return result
    return intrinsic("sadd.sat", result, c) if "sat" in f else result + c


@operation("sad.<type>", 3, type=INTEGERS)
def sad(f: Form, a: Value, b: Value, c: Value) -> Value:
    return c + maximum(a, b) - minimum(a, b)


_dot = partial(lanewise, operands="d=b32, a:atype, b:btype, c:b32", unit=Unit.INTEGER, since="sm_61")


@_dot("dp4a.<atype>.<btype>", atype=WORDS, btype=WORDS)
@_dot("dp2a.<mode>.<atype>.<btype>", mode="lo hi", atype=WORDS, btype=WORDS)
def dot_product(f: Form, a: Value, b: Value, c: Value) -> Value:
    count, first = (2 if f.get("mode") else 4), (2 if "hi" in f else 0)
    for n in range(count):
        c += field(a, n, 32 // count, a.type.is_signed) * field(b, first + n, 8, b.type.is_signed)
    return c


def _as_f64(small: Value) -> Value:
    return (small.to(U64) | _F64_OF_2_TO_52).view(F64) - 2.0**_F64_INTEGER_BITS


def _small_quotient(a: Value, b: Value) -> Value:
    """Of integers that a float holds exactly: their rounded quotient never reaches the next integer."""
    if a.type.bits == 16:
        return (a.to(F32) / select(b == 0, 1, b).to(F32)).to(S32).to(a.type)
    if a.type.element == S32:
        return (intrinsic("trunc", a.to(F64) / b.to(F64)) + 1.5 * 2.0**_F64_INTEGER_BITS).view(U64).to(S32)
    whole = intrinsic("trunc", _as_f64(a) / _as_f64(b))
    return ((whole + 2.0**_F64_INTEGER_BITS).view(U64) ^ _F64_OF_2_TO_52).to(a.type)


def _quotient_by_lanes(a: Value, b: Value) -> Value:
    """The host traps on a division by zero, and on that of the most negative number by -1."""
    negates = b == -1
    quotients, divisors = spill(a), spill(select((b == 0) | negates if a.type.is_signed else b == 0, 1, b))
    with loop(a.type.lanes) as lane:
        quotients.store(quotients.load(a.type.element, lane) // divisors.load(a.type.element, lane), lane)
    return select(negates, -a, quotients.load(a.type)) if a.type.is_signed else quotients.load(a.type)


def _quotient(a: Value, b: Value) -> Value:
    if a.type.bits < 64:
        return _small_quotient(a, b)
    result = Variable(a.type)
    with when(reduce("or", a | b).unsigned >> _F64_INTEGER_BITS == 0, likely=True):
        result.set(_small_quotient(a, b))
    with otherwise():
        result.set(_quotient_by_lanes(a, b))
    return result.get()


@operation("div|rem.<type>", 2, type=INTEGERS)
def divide(f: Form, a: Value, b: Value) -> Value:
    """The manual leaves a division by zero open. The hardware gives all ones, as quotient and as remainder."""
    quotient = _quotient(a, b)
    return select(b == 0, -1, quotient if f.mnemonic == "div" else a - quotient * b)


def _addends(m: Machine, f: Form) -> tuple[Value, Value]:
    """As on the hardware, a subtraction adds the complement, so its flag is set when it did not borrow.

    That shows only where a chain mixes additions and subtractions.
    """
    a, b = m.get("a"), m.get("b")
    if f.get("mode"):
        return product(f.mode, a, b).unsigned, m.get("c").unsigned
    return a.unsigned, (~b if f.mnemonic.startswith("sub") else b).unsigned


_chained = partial(
    instruction, operands="d=type, a:type, b:type, c:type if mode", unit=Unit.INTEGER, type="u32 s32 u64 s64"
)


@_chained("add|sub.cc.<type>")
@_chained("mad.<mode>.cc.<type>", mode="lo hi")
def start_chain(m: Machine, f: Form) -> None:
    a, b = _addends(m, f)
    total = a + b + 1 if f.mnemonic == "sub" else a + b
    m.set_carry(to_mask(total <= a if f.mnemonic == "sub" else total < a))
    m.set("d", total)


@_chained("addc|subc.cc?.<type>")
@_chained("madc.<mode>.cc?.<type>", mode="lo hi")
def continue_chain(m: Machine, f: Form) -> None:
    (a, b), carry = _addends(m, f), m.carry()
    total = a + b + from_mask(carry).to(a.type)
    if f.cc:
        m.set_carry(to_mask(total < a) | to_mask(total == a) & carry)
    m.set("d", total)
