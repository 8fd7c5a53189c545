"""The special function unit (MUFU), bit for bit. Its functions take F32, and all but tanh take subnormals as zero.

It interpolates as Oberman and Siu describe in "A High-Performance Area-Efficient Multifunction Interpolator" (2005).
The top bits of a fraction choose a parabola from a table, the next 17 are the offset along it, and the sum is cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from itertools import accumulate

from warpglass.codegen.floats import FORMATS, flush
from warpglass.codegen.flow import Variable, otherwise, when
from warpglass.codegen.ops import absolute, concatenate, fma, intrinsic, is_nan, is_zero, lookup, minimum, select, split
from warpglass.codegen.routine import outlined
from warpglass.codegen.types import F32, F64, S32, U16, U32
from warpglass.codegen.value import Value, constant
from warpglass.isa import mufu_tables as tables
from warpglass.isa.mufu_tables import CONSTANT_SHIFT, TANH_INDEX_BITS, Table

_SINGLE = FORMATS["f32"]
_POINT = _SINGLE.fraction_bits
_FRACTION = (1 << _POINT) - 1
_OFFSET_BITS = 17
_OFFSET = (1 << _OFFSET_BITS) - 1
_C2_BITS = 14
_LG2_BITS = 36  # that a logarithm keeps below its point
_TANH_FROM = 2.0**-8
_TURNS_A_RADIAN = 0.15915493667125701904  # 1 / 2 pi in f32


def _often_uniform(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """A row's sum or variance is the same in every lane, and two lanes are then enough."""

    @wraps(function)
    def either(x: Value) -> Value:
        result = Variable(x.type)
        with when(is_zero(x.signed ^ x.signed.lane(0))):
            result.set(function(x.lane(0).spread(2)).lane(0))
        with otherwise():
            result.set(function(x))
        return result.get()

    return either


def _square(offset: Value) -> Value:
    """The squarer leaves out the partial products below 2**19, which leaves none that has two of the low ten bits."""
    first, second = split(offset.unsigned >> 1, offset.type.lanes // 2)
    bits = (first | second << 16).view(U16)
    total, low = (bits >> 9) * (bits >> 9) << 1, (bits & 0x1FE).to(U32)
    for bit in range(9, 16):  # a host gives the high half of a product in one step
        total += ((bits & 1 << bit).to(U32) * low >> 16).to(U16)
    return concatenate([total.view(U32) & 0xFFFF, total.view(U32) >> 16]).signed


def _significand(table: Table, row: Value, offset: Value, point: int) -> Value:
    """A parabola's value, cut to `point` fraction bits. The offset is split so that 32 bits hold every step."""
    slopes = lookup([c1 << _C2_BITS | c2 % (1 << _C2_BITS) for c1, c2 in zip(table.c1, table.c2, strict=True)], row)
    c1, c2 = slopes >> _C2_BITS, slopes << 32 - _C2_BITS >> 32 - _C2_BITS
    low = c1 * (offset & (1 << CONSTANT_SHIFT) - 1) + c2 * _square(offset) + table.bias
    total = lookup(table.c0, row) + c1 * (offset >> CONSTANT_SHIFT) + (low >> CONSTANT_SHIFT)
    return total >> table.scale - CONSTANT_SHIFT - point


def _whole_sum(table: Table, row: Value, offset: Value) -> Value:
    """A parabola's exact value as F64, in the table's units, for a result whose exponent varies."""
    c0, c1, c2 = (lookup(column, row).to(F64) for column in (table.c0, table.c1, table.c2))
    return c0 * (1 << CONSTANT_SHIFT) + table.bias + c1 * offset.to(F64) + c2 * _square(offset).to(F64)


def _truncated(double: Value) -> Value:
    return (double.signed & -1 << FORMATS["f64"].fraction_bits - _POINT).view(F64).to(F32)


def _with_sign(magnitude: Value, source: Value) -> Value:
    return (magnitude.signed | source.signed & _SINGLE.sign).view(F32)


def _scaled(significand: Value, exponent: Value) -> Value:
    """`exponent` is unbiased and in its place. The significand's leading bit adds one to it."""
    return (exponent + significand + (_SINGLE.one - (1 << _POINT))).view(F32)


def _exponent(x: Value) -> Value:
    return (x.signed & _SINGLE.overflow) - _SINGLE.one


@outlined
@_often_uniform
def rcp(x: Value) -> Value:
    bits, size = x.signed, absolute(x)
    significand = _significand(tables.RCP, bits >> _OFFSET_BITS - 1, bits << 1 & _OFFSET, _POINT + 1)
    result = _scaled(significand, -_exponent(x) - (1 << _POINT))
    result = select(size > 1 / _SINGLE.smallest_normal, 0, select(size < _SINGLE.smallest_normal, math.inf, result))
    return select(is_nan(x), x, _with_sign(result, x))


def _root(table: Table, x: Value, point: int) -> tuple[Value, Value]:
    """The significand, and half the exponent. An odd exponent chooses the table's second half."""
    unbiased = x.signed - _SINGLE.one
    significand = _significand(table, unbiased >> _OFFSET_BITS, unbiased & _OFFSET, point)
    return significand, unbiased >> 1 & ~_FRACTION


def _or_special(x: Value, result: Value, at_zero: Value, at_infinity: float) -> Value:
    """For a function of positive numbers."""
    finite = select(absolute(x) < _SINGLE.smallest_normal, at_zero, select(x > 0, result, math.nan))
    return select(x == math.inf, at_infinity, finite)


@outlined
@_often_uniform
def rsq(x: Value) -> Value:
    significand, exponent = _root(tables.RSQ, x, _POINT + 1)
    is_power_of_four = (x.signed - _SINGLE.one & 2 * _FRACTION + 1) == 0
    result = _scaled(select(is_power_of_four, 2 << _POINT, significand), -exponent - (1 << _POINT))
    return _or_special(x, result, _with_sign(constant(math.inf, x.type), x), 0)


@outlined
def sqrt(x: Value) -> Value:
    return _or_special(x, _scaled(*_root(tables.SQRT, x, _POINT)), flush(x), math.inf)


@outlined
def ex2(x: Value) -> Value:
    """The input is cut to fixed point. A negative one with a fraction is then complemented, one short of negated."""
    size = (minimum(absolute(x), _SINGLE.bias + 1) * 2**_POINT).to(S32)
    fixed = select(x < 0, -size - minimum(size & _FRACTION, 1), size)
    result = _scaled(_significand(tables.EX2, fixed >> _OFFSET_BITS, fixed & _OFFSET, _POINT), fixed & ~_FRACTION)
    return select(is_nan(x), x, select(x < 1 - _SINGLE.bias, 0, result))


@outlined
def lg2(x: Value) -> Value:
    fraction = _whole_sum(tables.LG2, x.signed >> _OFFSET_BITS, x.signed & _OFFSET)
    fixed = intrinsic("floor", fraction * 2.0 ** (_LG2_BITS - tables.LG2.scale))
    fixed = fma((_exponent(x) >> _POINT).to(F64), 2.0**_LG2_BITS, fixed)
    result = _truncated(select(fixed < 0, fixed + 1, fixed) * 2.0**-_LG2_BITS)  # by ones' complement
    return _or_special(x, select(x == 1, 0, result), constant(-math.inf, x.type), math.inf)


@outlined
def sin(x: Value, quarters: int = 0) -> Value:
    """Of radians plus quarters of a turn. The angle in turns is truncated to f32, so the error grows with it."""
    turns = _truncated(absolute(x).to(F64) * _TURNS_A_RADIAN)
    is_finite = turns < math.inf
    fixed = (select(is_finite, turns - intrinsic("floor", turns), 0) * (4 << _POINT)).to(S32) + (quarters << _POINT)
    mirrored = select((fixed & 1 << _POINT) != 0, ~fixed, fixed)
    size = _truncated(_whole_sum(tables.SIN, mirrored >> _OFFSET_BITS, mirrored & _OFFSET) * 2.0**-tables.SIN.scale)
    half_turns = fixed << S32.bits - 2 - _POINT
    return select(is_finite, _with_sign(size, half_turns if quarters else half_turns ^ x.signed), math.nan)


@outlined
def tanh(x: Value) -> Value:
    size = absolute(x)
    binade = size.signed - constant(_TANH_FROM, F32).signed >> _POINT
    first_rows = [*accumulate((1 << bits for bits in TANH_INDEX_BITS), initial=0)]
    place = (x.signed & _FRACTION) << lookup(TANH_INDEX_BITS, binade) >> _POINT - _OFFSET_BITS
    total = _whole_sum(tables.TANH, lookup(first_rows, binade) + (place >> _OFFSET_BITS), place & _OFFSET)
    result = select(binade < len(TANH_INDEX_BITS), _truncated(total * 2.0**-tables.TANH.scale), 1)
    return select(size >= _TANH_FROM, _with_sign(result, x), x)
