"""Approximate functions: the special function unit's, with the scaling that ptxas puts around them."""

from __future__ import annotations

import math
from collections.abc import Callable

from warpglass.codegen.floats import FORMATS, flush, flush_rounded, from_bits, with_any_nan
from warpglass.codegen.ops import absolute, fma, is_nan, select
from warpglass.codegen.types import F32, F64
from warpglass.codegen.value import Value, constant
from warpglass.isa import mufu
from warpglass.isa.float_operands import BF16, FP16, element, flushed, operation, pack, quieted, unpack
from warpglass.isa.registry import Form, Unit

_SINGLE, _DOUBLE = FORMATS["f32"], FORMATS["f64"]
_UPPER_WORD = -1 << 32
_HALF_ROUNDING = "rz"  # the hardware computes in f32 and truncates
_LIFT = 24  # a subnormal's exponent is raised by this much


def _times(condition: Value, factor: float, number: Value) -> Value:
    return select(condition, number * factor, number)


def _is_tiny(number: Value) -> Value:
    return absolute(number) < _SINGLE.smallest_normal


def _is_huge(number: Value) -> Value:
    return absolute(number) > 1 / _SINGLE.smallest_normal


def quotient_factors(f: Form, *operands: Value) -> list[Value]:
    """A division multiplies by a reciprocal. Only `.full` keeps that of a huge divisor from being flushed."""
    a, b = (with_any_nan(operand) for operand in operands)
    scale = constant(1, a.type) if "ftz" in f else select(_is_tiny(b), 2.0**_LIFT, constant(1, a.type))
    if f.kind == "full":
        scale = select(_is_huge(b), 0.25, scale)
    return [flushed(a * scale, f.type, "ftz" in f), mufu.rcp(b * scale)]


@operation("div.<kind>.ftz?.<type>", 2, Unit.SPECIAL, kind="approx full", type="f32")
def div(f: Form, *operands: Value) -> Value:
    a, b = quotient_factors(f, *operands)
    return pack(flush_rounded(a * b, a * (b + b)) if "ftz" in f else a * b, f.type)


def reciprocal_factors(a: Value) -> list[Value]:
    scale = select(_is_huge(a), 0.25, select(_is_tiny(a), 2.0**_LIFT, constant(1, a.type)))
    return [mufu.rcp(a * scale), scale]


@operation("rcp.approx.ftz?.<type>", 1, Unit.SPECIAL, type="f32")
def rcp(f: Form, operand: Value) -> Value:
    a = with_any_nan(operand)
    return pack(mufu.rcp(a) if "ftz" in f else Value.__mul__(*reciprocal_factors(a)), f.type)


# Each function, and how it undoes the lifting of a subnormal operand.
_LIFTING: dict[str, tuple[Callable[[Value], Value], Callable[[Value], Value]]] = {
    "sqrt": (mufu.sqrt, lambda root: root * 2.0 ** (-_LIFT / 2)),
    "rsqrt": (mufu.rsq, lambda root: root * 2.0 ** (_LIFT / 2)),
    "lg2": (mufu.lg2, lambda logarithm: logarithm - _LIFT),
}


@operation("sqrt|rsqrt|lg2.approx.ftz?.<type>", 1, Unit.SPECIAL, type="f32")
def root_or_logarithm(f: Form, operand: Value) -> Value:
    a, (function, undo) = with_any_nan(operand), _LIFTING[f.mnemonic]
    if "ftz" in f:
        return pack(function(a), f.type)
    result = function(_times(_is_tiny(a), 2.0**_LIFT, a))
    return pack(select(_is_tiny(a), undo(result), result), f.type)


def _of_upper_word(a: Value, is_root: bool) -> Value:
    """The unit reads and writes 20 bits of fraction. A double's exponent is split off, to keep them in f32's range."""
    number = flush((a.unsigned & _UPPER_WORD).view(F64))
    is_special = (number == 0) | ~(absolute(number) < math.inf)
    exponent = (number.signed & _DOUBLE.overflow) - _DOUBLE.one & -(1 + is_root << _DOUBLE.fraction_bits)
    exponent = select(is_special, 0, exponent)
    result = (mufu.rsq if is_root else mufu.rcp)((number.signed - exponent).view(F64).to(F32)).to(F64)
    scale = (_DOUBLE.one - (exponent >> is_root)).view(F64)  # zero where the result would be subnormal
    scaled = (result.signed & _UPPER_WORD).view(F64) * scale
    return select(is_nan(result), from_bits(_DOUBLE.nan & _UPPER_WORD, F64), flush(scaled))


@operation("rcp|rsqrt.approx.ftz.<type>", 1, Unit.SPECIAL, type="f64")
def reciprocal_of_upper_word(f: Form, a: Value) -> Value:
    return _of_upper_word(a, f.mnemonic == "rsqrt")


@operation("rsqrt.approx.<type>", 1, Unit.FP64, type="f64")
def rsqrt_double(f: Form, a: Value) -> Value:
    """One step of third order from the upper word's root."""
    is_tiny = a < _DOUBLE.smallest_normal
    number = _times(is_tiny, 2.0**54, a)
    guess = _of_upper_word(number, is_root=True)
    error = fma(number, -(guess * guess), 1)
    root = _times(is_tiny, 2.0**27, fma(fma(error, 0.375, 0.5), guess * error, guess))
    root = select((a > 0) & (a < math.inf), root, select(a < 0, from_bits(-1 << 51, F64), guess))
    return select(is_nan(a), quieted(a), root)


@operation("sin|cos.approx.ftz?.<type>", 1, Unit.SPECIAL, type="f32")
def sine(f: Form, a: Value) -> Value:
    return pack(mufu.sin(with_any_nan(a), quarters=int(f.mnemonic == "cos")), f.type)


@operation("ex2.approx.ftz?.<type>", 1, Unit.SPECIAL, type="f32")
@operation("ex2.approx.<type>", 1, Unit.SPECIAL, type=FP16, since="sm_75")
@operation("ex2.approx.ftz.<type>", 1, Unit.SPECIAL, type=BF16, since="sm_90")
def ex2(f: Form, a: Value) -> Value:
    x = unpack(with_any_nan(a), f.type)
    if f.type == "f32" and "ftz" not in f:
        is_subnormal = x < 1 - _SINGLE.bias
        power = mufu.ex2(_times(is_subnormal, 0.5, x))
        return pack(power * select(is_subnormal, power, 1), f.type)
    power = mufu.ex2(x)
    if element(f.type) == "f16":  # truncation alone would stop at the largest number
        power = select(power >= 2 ** (FORMATS["f16"].bias + 1), math.inf, power)
    return pack(power, f.type, _HALF_ROUNDING)


@operation("tanh.approx.<type>", 1, Unit.SPECIAL, type=f"f32 {FP16}", since="sm_75")
@operation("tanh.approx.<type>", 1, Unit.SPECIAL, type=BF16, since="sm_90")
def tanh(f: Form, a: Value) -> Value:
    return pack(mufu.tanh(unpack(with_any_nan(a), f.type)), f.type, _HALF_ROUNDING)
