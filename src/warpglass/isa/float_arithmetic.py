"""Floating-point arithmetic in every precision: what is correctly rounded, and what never rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from warpglass.codegen.floats import flush_rounded, format_of, with_any_nan
from warpglass.codegen.ops import absolute, intrinsic, is_nan, maximum, minimum, select
from warpglass.codegen.rounded import fma_to_odd, rounded
from warpglass.codegen.types import F32, U16, U64
from warpglass.codegen.value import Value, constant
from warpglass.isa.float_operands import (
    BF16,
    FP16,
    HALVES,
    ROUNDINGS,
    flushed,
    format_for,
    is_half,
    limited,
    operation,
    pack,
    pipe,
    quieted,
    unpack,
    with_payload,
)
from warpglass.isa.registry import Form, Unit, lanewise

_DIRECTED = "rz rm rp"
_CLASSES = "finite infinite number notanumber normal subnormal"
_OUT_OF_BOUNDS_NAN = 0x7FF7  # what TMA fills in beyond a tensor's edge


def _scaling(f: Form, name: str, numbers: Sequence[Value]) -> Value:
    """A product or a quotient. Unlike a sum it can be inexact and subnormal, which matters under `.ftz`."""
    if is_half(f.type):
        result = fma_to_odd(*numbers) if name == "fma" else rounded(name, "rn", *numbers)
        return flushed(result, f.type, "ftz" in f)
    result = rounded(name, f.rnd or "rn", *numbers)
    if "ftz" not in f:
        return result
    a, b, *c = numbers
    return flush_rounded(result, rounded(name, f.rnd or "rn", a + a, b, *(addend + addend for addend in c)))


def _numbers(f: Form, *operands: Value) -> list[Value]:
    return [unpack(with_any_nan(operand), f.type, "ftz" in f) for operand in operands]


@operation("add|sub|mul.<rnd>?.ftz?.sat?.<type>", 2, rnd=ROUNDINGS, type="f32")
@operation("add|sub|mul.<rnd>?.<type>", 2, rnd=ROUNDINGS, type="f64")
@operation("add|sub|mul.<rnd>?.ftz?.sat?.<type>", 2, rnd="rn", type=FP16, since="sm_53")
@operation("add|sub|mul.<rnd>?.<type>", 2, rnd="rn", type=BF16, since="sm_90")
def add_or_multiply(f: Form, *operands: Value) -> Value:
    """F32 has more than twice a half's precision, so rounding twice does no harm."""
    name, (a, b) = f.mnemonic, _numbers(f, *operands)
    if name == "mul":
        result = _scaling(f, name, (a, b))
    else:
        result = flushed(rounded(name, f.rnd or "rn", a, b), f.type, "ftz" in f)
    return pack(limited(f, with_payload(result, b, a)), f.type)


@operation("fma|mad.<rnd>.ftz?.sat?.<type>", 3, rnd=ROUNDINGS, type="f32")
@operation("fma|mad.<rnd>.<type>", 3, rnd=ROUNDINGS, type="f64")
@operation("fma.rn.ftz?.<limit>?.<type>", 3, limit="sat relu", type=FP16, since="sm_53", needs={"relu": "sm_80"})
@operation("fma.rn.relu?.<type>", 3, type=BF16, since="sm_80")
@operation("fma.<rnd>.<type>", 3, rnd=_DIRECTED, type="bf16x2", since="sm_80")  # ptxas ignores the rounding
def fma(f: Form, *operands: Value) -> Value:
    a, b, c = _numbers(f, *operands)
    result = _scaling(f, "fma", (a, b, c))
    return pack(limited(f, with_payload(result, b, c, a)), f.type)


def _in_single(f: Form, *numbers: Value) -> Value:
    return (fma if f.mnemonic == "fma" else add_or_multiply)(f.with_slots(type="f32"), *numbers)


_blackwell = partial(lanewise, unit=Unit.FP32, since="sm_100", rnd=ROUNDINGS, half="f16 bf16")


@_blackwell("add|sub|mul.<rnd>?.ftz?.f32x2", "d=b64, a:b64, b:b64")
@_blackwell("fma.<rnd>.ftz?.f32x2", "d=b64, a:b64, b:b64, c:b64")
def on_pairs_of_f32(f: Form, *operands: Value) -> Value:
    return _in_single(f, *(operand.view(F32) for operand in operands)).view(U64)


@_blackwell("add|sub.<rnd>?.sat?.f32.<half>", "d=f32, a:half, c:f32")
@_blackwell("fma.<rnd>.sat?.f32.<half>", "d=f32, a:half, b:half, c:f32")
def with_half_factors(f: Form, *operands: Value) -> Value:
    *halves, addend = operands
    return _in_single(f, *(unpack(half, f.half) for half in halves), addend)


@operation("fma.<rnd>.<type>", 3, rnd=_DIRECTED, type="bf16", since="sm_80")
def fma_mistaken_for_f16(f: Form, *operands: Value) -> Value:
    """The manual has no such form, but ptxas takes it, and the code that it makes treats every operand as f16."""
    return pack(rounded("fma", f.rnd, *(unpack(operand, "f16") for operand in operands)), "f16")


@operation("fma.rn.oob.relu?.<type>", 3, type=HALVES, since="sm_90")
@operation("fma.rn.oob.sat.<type>", 3, type=FP16, since="sm_90")
def fma_within_bounds(f: Form, a: Value, b: Value, c: Value) -> Value:
    first, second = ((factor.view(U16) & format_for(f.type).nan) == _OUT_OF_BOUNDS_NAN for factor in (a, b))
    return select(first | second, 0, fma(f, a, b, c).view(U16)).view(a.type)


def _divider(f: Form) -> Unit:
    return Unit.FP64 if f.type == "f64" else Unit.SPECIAL


@operation("div.<rnd>.ftz?.<type>", 2, _divider, rnd=ROUNDINGS, type="f32")
@operation("div.<rnd>.<type>", 2, _divider, rnd=ROUNDINGS, type="f64")
def div(f: Form, *operands: Value) -> Value:
    a, b = _numbers(f, *operands)
    return pack(with_payload(_scaling(f, "div", (a, b)), a, b), f.type)


@operation("rcp.<rnd>.ftz?.<type>", 1, _divider, rnd=ROUNDINGS, type="f32 f64")
def rcp(f: Form, a: Value) -> Value:
    if f.type == "f64":  # ptxas takes .ftz here too, to no effect
        return with_payload(rounded("div", f.rnd, 1, a), a)
    return div(f, constant(1, a.type), a)


@operation("sqrt.<rnd>.ftz?.<type>", 1, _divider, rnd=ROUNDINGS, type="f32")
@operation("sqrt.<rnd>.<type>", 1, _divider, rnd=ROUNDINGS, type="f64")
def sqrt(f: Form, a: Value) -> Value:
    return pack(with_payload(rounded("sqrt", f.rnd, *_numbers(f, a)), a), f.type)


@operation("abs|neg.ftz?.<type>", 1, type="f32")
@operation("abs|neg.<type>", 1, type="f64")
@operation("abs|neg.ftz?.<type>", 1, type=FP16, since="sm_53")
@operation("abs|neg.<type>", 1, type=BF16, since="sm_80")
def change_sign(f: Form, a: Value) -> Value:
    """The hardware adds the changed operand to -0, so a NaN comes out as it does from `add`."""
    number = unpack(a, f.type, "ftz" in f)
    changed = absolute(number) if f.mnemonic == "abs" else -number
    return pack(select(is_nan(a), quieted(a), changed) if f.type == "f64" else changed, f.type)


@operation("copysign.<type>", 2, type="f32 f64")
def copysign(f: Form, a: Value, b: Value) -> Value:
    return intrinsic("copysign", b, a)


@lanewise("testp.<test>.<type>", "p=pred, a:type", pipe, test=_CLASSES, type="f32 f64")
def testp(f: Form, a: Value) -> Value:
    size = absolute(a)
    is_finite, is_subnormal = size < math.inf, (size > 0) & (size < format_of(a).smallest_normal)
    return {
        "finite": is_finite,
        "infinite": size == math.inf,
        "number": ~is_nan(a),
        "notanumber": is_nan(a),
        "normal": is_finite & ~is_subnormal,  # zero counts
        "subnormal": is_subnormal,
    }[f.test]


def _extreme(f: Form, a: Value, b: Value) -> Value:
    """-0 is below +0. A lone NaN wins under `.NaN`, and loses otherwise."""
    is_max = f.mnemonic == "max"
    extreme = maximum(a, b) if is_max else minimum(a, b)
    tied = a.unsigned & b.unsigned if is_max else a.unsigned | b.unsigned
    return select(is_nan(a if "NaN" in f else b), a, select(a == b, tied.view(a.type), extreme))


@operation("min|max.ftz?.NaN?.abs?.<type>", 3, type="f32", since="sm_100")
@operation("min|max.NaN?.xorsign.abs.<type>", 2, type=BF16, since="sm_86")
@operation("min|max.ftz?.NaN?.xorsign.abs.<type>", 2, type=f"f32 {FP16}", since="sm_86")
@operation("min|max.NaN?.<type>", 2, type=BF16, since="sm_80", needs={"NaN": "sm_80"})
@operation("min|max.ftz?.NaN?.<type>", 2, type=FP16, since="sm_80", needs={"NaN": "sm_80"})
@operation("min|max.ftz?.NaN?.<type>", 2, type="f32", needs={"NaN": "sm_80"})
@operation("min|max.<type>", 2, type="f64")
def min_or_max(f: Form, *operands: Value) -> Value:
    numbers = [unpack(x if "xorsign" in f else with_any_nan(x), f.type, "ftz" in f) for x in operands]
    result = reduce(partial(_extreme, f), map(absolute, numbers) if "abs" in f else numbers)
    if "xorsign" in f:
        result = intrinsic("copysign", result, (numbers[0].unsigned ^ numbers[1].unsigned).view(result.type))
    if f.type == "f64":
        return select(is_nan(result), quieted(numbers[1]), result)
    return pack(result, f.type)
