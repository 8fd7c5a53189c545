"""Video instructions: arithmetic on selected bytes and halves of 32-bit registers.

No current GPU has the scalar ones. ptxas expands each into ordinary instructions, whose results depart from the
manual's in a few corners. A program sees the expansion, so that is what is computed here; each corner has a comment.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import partial

from warpglass.codegen.ops import absolute, clamp, maximum, minimum, select
from warpglass.codegen.types import S32, S64, U32
from warpglass.codegen.value import Value
from warpglass.errors import LoadError
from warpglass.isa.integer import WORDS, field, limits
from warpglass.isa.machine import Machine
from warpglass.isa.registry import Form, Unit, instruction

_PART_BITS = {"b": 8, "h": 16}
_PART = "b[0-3]|h[01]"
_COMPARISONS = "eq ne lt le gt ge"
_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "absdiff": lambda a, b: absolute(a - b),
    "min": minimum,
    "max": maximum,
    "avrg": lambda a, b: select(a + b < 0, a + b, a + b + 1) >> 1,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_video = partial(instruction, unit=Unit.INTEGER, dtype=WORDS, atype=WORDS, btype=WORDS, comparison=_COMPARISONS)


def _selector(m: Machine, f: Form, name: str, pattern: str) -> str:
    prefix, selector = m.decoration(name)
    if prefix and (prefix != "-" or f.mnemonic != "vmad" or "po" in f):
        raise LoadError(f"{f.opcode} takes no {prefix!r} before operand {name}; remove it")
    if selector and not re.fullmatch(pattern, selector):
        cause = f"{f.opcode} has no selector .{selector} for operand {name}"
        raise LoadError(f"{cause}; see the PTX manual for those it has")
    return selector


def _operation_name(f: Form) -> str:
    return f.mnemonic.strip("v24")


def _primary(f: Form, a: Value, b: Value) -> Value:
    if f.get("comparison"):
        holds: Value = getattr(operator, f.comparison)(a, b)
        return holds.to(a.type)
    return _OPERATIONS[_operation_name(f)](a, b)


def _merged(word: Value, part: Value, index: int, bits: int) -> Value:
    mask = (1 << bits) - 1 << index * bits
    return word & ~mask | part << index * bits & mask


def _source(m: Machine, f: Form, name: str) -> Value:
    """A scalar instruction's operand, or its selected part, as S64."""
    word, selector = m.get(name), _selector(m, f, name, _PART)
    return (field(word, int(selector[1]), _PART_BITS[selector[0]], word.type.is_signed) if selector else word).to(S64)


def _saturated(f: Form, value: Value, bits: int) -> Value:
    signed = f.dtype == "s32"
    if f.get("mode"):  # a shift keeps 34 bits, and is clamped to a word even when a part of it is merged
        return clamp(value << 30 >> 30, *limits(32, signed))
    if bits < 32:  # a negative value becomes the largest
        return minimum(value.unsigned, limits(bits, signed)[1])
    return clamp(value, *limits(32, signed)) if signed else maximum(value, 0)  # an unsigned one may still wrap


def _secondary(f: Form, value: Value, c: Value) -> Value:
    if _operation_name(f) in ("add", "sub") or (f.get("mode") and "sat" in f):
        value = value.to(S32).to(S64)  # these results are cut to a word, which counts as signed
    return _OPERATIONS[f.op2](c.to(c.type.with_bits(64)), value)


def _scalar_operands(f: Form) -> str:
    third = f", c:{f.get('dtype') or f.atype}" + ("" if f.op2 else "?")
    return f"d=b32., a:atype., b:btype.{third}"


_scalar = partial(_video, operands=_scalar_operands, op2="add min max")


@_scalar("vadd|vsub|vabsdiff|vmin|vmax.<dtype>.<atype>.<btype>.sat?.<op2>?")
@_scalar("vshl|vshr.<dtype>.<atype>.<btype>.sat?.<mode>.<op2>?", btype="u32", mode="clamp wrap")
@_scalar("vset.<atype>.<btype>.<comparison>.<op2>?")
def scalar(m: Machine, f: Form) -> None:
    a, b, part = _source(m, f, "a"), _source(m, f, "b"), _selector(m, f, "d", "" if f.op2 else _PART)
    if not f.op2 and bool(part) != m.has("c"):
        raise LoadError(f"{f.opcode} takes a fourth operand exactly when its destination has a selector such as .h0")
    if f.get("mode"):
        b = minimum(b, 32) if f.mode == "clamp" else b & 31
    value, bits = _primary(f, a, b), _PART_BITS[part[0]] if part else 32
    if "sat" in f:
        value = _saturated(f, value, bits)
    word = (_secondary(f, value, m.get("c")) if f.op2 else value).to(U32)
    m.set("d", _merged(m.get("c"), word, int(part[1]), bits) if part else word)


@_video("vmad.<dtype>.<atype>.<btype>.po?.sat?.<scale>?", "d=b32, a:atype., b:btype., c:s32.", scale="shr7 shr15")
def vmad(m: Machine, f: Form) -> None:
    a, b = (_source(m, f, name).to(S32).to(S64) for name in "ab")  # whole words count as signed, and so does c
    _selector(m, f, "c", "")
    minus_a, minus_b, minus_c = (m.decoration(name)[0] == "-" for name in "abc")
    minus_product = minus_a != minus_b
    if minus_product and minus_c:
        raise LoadError(f"{f.opcode} negates both the product and the addend; negate at most one")
    c = m.get("c").to(S64)
    total = (-(a * b) if minus_product else a * b) + (-c if minus_c else c) + int("po" in f)
    signed = "s32" in (f.atype, f.btype) or minus_product or minus_c
    if f.scale:
        total = ((total if signed else total.unsigned) >> int(f.scale.removeprefix("shr"))).signed
    m.set("d", (clamp(total, *limits(32, signed)) if f.sat else total).to(U32))


def _elements(m: Machine, f: Form, name: str, count: int) -> list[Value]:
    """A SIMD instruction's operand, lowest element first. Its selector picks from a and b together."""
    selector = _selector(m, f, name, "h[0-3]{2}" if count == 2 else "b[0-7]{4}")
    first = count * (name == "b")
    indices = [int(digit) for digit in reversed(selector[1:])] or range(first, first + count)
    words, signed = (m.get("a"), m.get("b")), f.get(f"{name}type") == "s32"
    return [field(words[index // count], index % count, 32 // count, signed) for index in indices]


_simd = partial(_video, operands="d=b32., a:b32., b:b32., c:b32", since="sm_30", op2="sat add")


@_simd("vadd2|vsub2|vavrg2|vabsdiff2|vmin2|vmax2.<dtype>.<atype>.<btype>.<op2>?")
@_simd("vadd4|vsub4|vavrg4|vabsdiff4|vmin4|vmax4.<dtype>.<atype>.<btype>.<op2>?")
@_simd("vset2|vset4.<atype>.<btype>.<comparison>.add?")
def simd(m: Machine, f: Form) -> None:
    count = int(f.mnemonic[-1])
    mask = _selector(m, f, "d", "h1?0?" if count == 2 else "b3?2?1?0?")
    a, b, result = _elements(m, f, "a", count), _elements(m, f, "b", count), m.get("c")
    for index in [int(digit) for digit in mask[1:]] or range(count):
        value = _primary(f, a[index], b[index])
        if "sat" in f:
            value = clamp(value, *limits(32 // count, f.dtype == "s32"))
        result = result + value if "add" in f else _merged(result, value, index, 32 // count)
    m.set("d", result)
