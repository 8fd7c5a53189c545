"""What the floating-point families share: the way from an operand's bits to numbers, and back.

Halves are computed as F32. An `x2` type holds two in a register, so its numbers have twice the lanes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from warpglass.codegen.floats import FORMATS, Format, canonical, flush, from_bits, narrow, widen
from warpglass.codegen.host import host
from warpglass.codegen.ops import clamp, is_nan, select
from warpglass.codegen.types import F64, Type
from warpglass.codegen.value import Value
from warpglass.isa.registry import Body, ByForm, Form, Unit, lanewise

ROUNDINGS = "rn rz rm rp"
FP16 = "f16 f16x2"
BF16 = "bf16 bf16x2"
HALVES = f"{FP16} {BF16}"
FLOATS = f"f32 f64 {HALVES}"

_QUIET = 1 << FORMATS["f64"].fraction_bits - 1
_INVALID = FORMATS["f64"].sign | FORMATS["f64"].overflow | _QUIET


def element(type: str) -> str:
    return type.removesuffix("x2")


def is_pair(type: str) -> bool:
    return type.endswith("x2")


def is_half(type: str) -> bool:
    return element(type) in ("f16", "bf16")


def format_for(type: str) -> Format:
    return FORMATS[element(type)]


def pipe(f: Form) -> Unit:
    return Unit.FP16 if is_half(f.type) else Unit.FP64 if f.type == "f64" else Unit.FP32


def has_ftz(type: str) -> bool:
    return element(type) in ("f16", "f32")


def operation(syntax: str, sources: int, unit: ByForm[Unit] = pipe, **details: Any) -> Callable[[Body], Body]:
    """A `lanewise` instruction whose operands all have the slot `type`."""
    return lanewise(syntax, ", ".join(["d=type", *(f"{name}:type" for name in "abc"[:sources])]), unit, **details)


def flushed(numbers: Value, type: str, ftz: object) -> Value:
    return flush(numbers, format_for(type).smallest_normal) if ftz else numbers


def unpack(operand: Value, type: str, ftz: object = False) -> Value:
    """An operand's numbers, as F32 or F64."""
    numbers = operand if operand.type.is_float else widen(operand.view(format_for(type).storage), element(type))
    return flushed(numbers, type, ftz)


def pack(numbers: Value, type: str, rounding: str = "rn", *, finite: bool = False) -> Value:
    """Numbers as an operand. Every NaN becomes the canonical one, except in f64."""
    if type in ("f32", "f64"):
        return canonical(numbers) if type == "f32" else numbers
    codes = narrow(numbers, element(type), rounding, finite=finite)
    return codes.view(Type("u", 2 * codes.type.bits)) if is_pair(type) else codes


def limited(f: Form, numbers: Value) -> Value:
    """Apply `.sat`, which makes a NaN zero, or `.relu`, which keeps it."""
    if "sat" in f:
        return clamp(numbers, 0, 1)
    return select(numbers <= 0, 0, numbers) if "relu" in f else numbers


def ordered(number: Value) -> Value:
    """A float's bits as an integer that compares as the float does, with -0 below +0. It is its own inverse."""
    bits, top = number.signed, number.type.bits - 1
    return bits ^ (bits >> top & (1 << top) - 1)


def quieted(nan: Value) -> Value:
    return (nan.unsigned | _QUIET).view(nan.type)


def with_payload(result: Value, *sources: Value) -> Value:
    """An f64 NaN carries the payload of the first of `sources` that is one."""
    if result.type.bits != F64.bits:
        return result
    if host().is_x86:  # it agrees with the GPU, except on which of several NaNs to take
        sources = sources[:-1]
    else:
        result = select(is_nan(result), from_bits(_INVALID, F64), result)
    for source in reversed(sources):
        result = select(is_nan(source), quieted(source), result)
    return result
