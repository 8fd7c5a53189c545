"""D += A B on panels, by the arithmetic that docs/numerics.md states.

Exact arithmetic cuts every term toward zero at a last bit that differs from sum to sum. One fused multiply-add does
that for a term. The sum starts from a large number whose own last bit is the one to keep, and the host rounds toward
zero, so each addition takes the floor of its term. Every term is also nudged away from zero, by far less than its last
bit. That leaves the floor of a positive term as it was, and makes that of a negative one exactly one less than the term
cut toward zero. The sum therefore starts higher by the number of negative terms, which the signs alone give.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from warpglass.codegen import ops
from warpglass.codegen.floats import FORMATS, canonical, format_of, narrow_by_bits, power_of_two, widen
from warpglass.codegen.flow import Variable, loop, otherwise, when
from warpglass.codegen.host import host
from warpglass.codegen.ops import absolute, is_nan, maximum, popcount, select
from warpglass.codegen.rounded import in_mode, rounded
from warpglass.codegen.types import F32, F64, S32, U16, U32, U64, Type
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import LANES
from warpglass.isa.matrix.layouts import QUAD, ROWS
from warpglass.isa.matrix.panels import EXPONENT_BIAS, SIGNS_A_LINE, Panel, Section, exponent_of, nudge, sign_bit
from warpglass.isa.matrix.product import FP4_GROUP, SHORT_FRACTION_BITS, Product, Rule

SUMS = {"f16": F32, "f32": F32, "f64": F64, "s32": S32}
_SINGLE = FORMATS["f32"]
_LEAST_EXPONENT = -400  # any sum of smaller terms comes to zero
_MOST_SHORT_EXPONENT = 110  # F32 cannot align beyond this, where every FP8 product is cut to nothing anyway


class Accumulators(Protocol):
    """D, in groups of four columns that are two apart, as a quad of lanes holds them. Values are of type `SUMS`."""

    def load(self, row: Value, lanes: int, column: Value) -> list[Value]: ...

    def store(self, row: Value, column: Value, values: Sequence[Value]) -> None: ...


@dataclass(frozen=True)
class Columns:
    """Accumulators that lie a column to a line."""

    pointer: Value
    pitch: Value | int
    type: Type

    def cells(self, row: Value, column: Value) -> list[Value]:
        first = self.pointer + row * self.type.size + column.to(U64) * self.pitch
        return [first + self.pitch * (2 * index) for index in range(QUAD)]

    def load(self, row: Value, lanes: int, column: Value) -> list[Value]:
        return [cell.load(self.type.times(lanes)) for cell in self.cells(row, column)]

    def store(self, row: Value, column: Value, values: Sequence[Value]) -> None:
        for cell, value in zip(self.cells(row, column), values, strict=True):
            cell.store(value)


def _pick(choices: Sequence[Value], index: Value) -> Value:
    """Among two or four choices, by the index's low bits."""
    if len(choices) > 2:
        return _pick([_pick(choices[:2], index), _pick(choices[2:], index)], index >> 1)
    return select((index << 31).signed < 0, choices[1], choices[0])


@dataclass(frozen=True)
class _Tile:
    """The sums that are made together: a vector of rows for each of some columns."""

    a: Panel
    b: Panel
    lanes: int
    columns: Sequence[int]

    def factors(self, section: Section, k: Value | int) -> list[tuple[Value, Value]]:
        """For each column, what A and B have in one line."""
        product = self.a.product
        type = U32 if section else product.number
        a = self.a.line(section, k).load(type.times(self.lanes))
        if not product.is_sparse:
            line = self.b.line(section, k)
            return [(a, line.load(type, column)) for column in self.columns]
        lines = [self.b.line(section, dense) for dense in product.sparsity.columns(k)]  # type: ignore[type-var]
        index = self.a.line(Section.INDICES, k).load(U32.times(self.lanes))
        return [(a, _pick([line.load(type, column) for line in lines], index)) for column in self.columns]

    def variables(self, initial: float, type: Type) -> list[Variable]:
        return [Variable(constant(initial, type.times(self.lanes))) for _ in self.columns]


def _step(product: Product, a: Value, b: Value, total: Value) -> Value:
    if product.bits == 1:
        return total + popcount(a & b if product.mode == "and" else a ^ b)
    if product.d == "s32":
        return total + ops.dot_of_halves(a, b)
    if product.d == "f64":
        return rounded("fma", product.mode or "rn", a, b, total)
    return ops.intrinsic("fmuladd", a, b, total)  # fused or not, as the host prefers: the product is exact


def _add_products(tile: _Tile, initial: Sequence[Value], first: int, stop: int) -> list[Value]:
    """With ordinary arithmetic, in the order of K."""
    product, totals = tile.a.product, [Variable(value) for value in initial]
    unrolled = 1 if product.is_sparse or product.number == F64 else min(stop - first, 4)
    with loop(stop, first, unrolled) as start:
        for k in range(unrolled):
            for total, (a, b) in zip(totals, tile.factors(Section.NUMBERS, start + k), strict=True):
                total.set(_step(product, a, b, total.get()))
    return [total.get() for total in totals]


def _ordinary_sums(tile: _Tile, accumulators: Sequence[Value]) -> list[Value]:
    depth = tile.a.product.depth(is_b=False)
    if tile.a.product.mode != "satfinite":
        return _add_products(tile, accumulators, 0, depth)
    sums = _add_products(tile, [c & 0 for c in accumulators], 0, depth)
    return [ops.intrinsic("sadd.sat", c, total) for c, total in zip(accumulators, sums, strict=True)]


def _grouped_sums(tile: _Tile, rule: Rule, accumulators: Sequence[Value]) -> list[Value]:
    """FP4's own rule: exact sums of 16 products are the terms."""
    terms = [[(c.to(F64), exponent_of(c, 1 - _SINGLE.bias))] for c in accumulators]
    for first in range(0, rule.block, FP4_GROUP):
        sums = _add_products(tile, [constant(0, F64.times(tile.lanes))] * len(terms), first, first + FP4_GROUP)
        for own, total, (a, b) in zip(terms, sums, tile.factors(Section.EXPONENTS, first), strict=True):
            own.append((total, (a + b).signed))
    results = []
    for own in terms:
        largest = reduce(maximum, [select(term == 0, _LEAST_EXPONENT, exponent) for term, exponent in own])
        scale, unit = (power_of_two(sign * (rule.fraction_bits - largest), F64) for sign in (1, -1))
        exact = reduce(Value.__add__, [ops.intrinsic("trunc", term * scale) for term, _ in own]) * unit
        results.append(_with_specials(exact.to(F32), exact))
    return results


def _with_specials(result: Value, exact: Value) -> Value:
    """Rounding toward zero stops at the largest number, where a Tensor Core goes on to infinity."""
    overflows = absolute(exact) >= 2.0 ** (_SINGLE.bias + 1)
    return canonical(select(overflows, result * math.inf, result) + 0.0)


def _shortened(number: Value) -> Value:
    return (number.signed & -(1 << _SINGLE.fraction_bits - SHORT_FRACTION_BITS)).view(F32)


@dataclass(frozen=True)
class _Block:
    """The products of a tile that are aligned together."""

    tile: _Tile
    rule: Rule
    index: int

    @property
    def pairs(self) -> range:
        """The first K of each two. As FP16, the first block has the low half of each word, the second the high."""
        if self.rule.as_half:
            return range(2 * self.index, 2 * self.rule.block, 4)
        return range(self.index * self.rule.block, (self.index + 1) * self.rule.block, 2)

    @staticmethod
    def _clear(largest: Sequence[Variable]) -> None:
        for most in largest:
            most.set(2 * EXPONENT_BIAS + _LEAST_EXPONENT)

    def find_exponents(self, largest: Sequence[Variable]) -> None:
        self._clear(largest)
        with loop(len(self.pairs)) as pair:
            self.raise_exponents(largest, pair)

    def raise_exponents(self, largest: Sequence[Variable], pair: Value) -> None:
        k = pair * self.pairs.step + self.pairs.start
        for line in (k, k + 1) if self.tile.a.product.is_sparse else (k >> 1,):
            for most, (a, b) in zip(largest, self.tile.factors(Section.EXPONENTS, line), strict=True):
                most.set(maximum(most.get(), (a + b).view(U16)))

    def _negative_products(self) -> list[Value]:
        """A sparse product counts its own as it goes."""
        counts = [constant(0, U32.times(self.tile.lanes))] * len(self.tile.columns)
        lines = {k // SIGNS_A_LINE for k in self.pairs if not self.tile.a.product.is_sparse}
        for line in sorted(lines):
            members = 0x101 * sum(sign_bit(k) | sign_bit(k + 1) for k in self.pairs if k // SIGNS_A_LINE == line)
            signs = self.tile.factors(Section.SIGNS, line)
            counts = [count + popcount(a & members & b) for count, (a, b) in zip(counts, signs, strict=True)]
        return counts

    def _start(self, c: Value, exponents: Value, negatives: Value) -> Value:
        """The large number, which is one and a half times a power of two, with the accumulator added."""
        product, pair = self.tile.a.product, exponents.view(U32)
        real, lowest = FORMATS[f"f{product.number.bits}"], 1 - FORMATS[product.d].bias
        largest = maximum(pair >> 16, pair & 0xFFFF).signed - (2 * EXPONENT_BIAS - _SINGLE.bias)
        own = maximum((c.unsigned << 1 >> 24).signed, lowest + _SINGLE.bias)
        largest = select(c == 0, largest, maximum(largest, own))
        if product.number == F32:
            largest, c = ops.clamp(largest, 1, _MOST_SHORT_EXPONENT + _SINGLE.bias), _shortened(c)
        point, above = real.fraction_bits % 32, real.fraction_bits - self.rule.fraction_bits + real.bias - _SINGLE.bias
        high, negatives = (largest << point) + (2 * above + 1 << point - 1), select(c < 0, negatives + 1, negatives)
        start = high + negatives if product.number == F32 else ops.interleave([negatives.signed, high])
        return ops.fma(c.to(product.number), nudge(product.number), start.view(product.number))

    def add_to(self, accumulators: Sequence[Value], largest: Sequence[Variable], following: _Block) -> list[Value]:
        """`largest` has this block's exponents, and gets those of the next while the multipliers are the busy units."""
        product, exponents = self.tile.a.product, [most.get() for most in largest]
        totals = [Variable(start) for start in map(self._start, accumulators, exponents, self._negative_products())]
        has_room = product.number == F64 or host().has("avx512f")  # for both in the host's registers
        self._clear(largest)
        with loop(len(self.pairs)) as pair:
            for k in range(self.pairs.start, self.pairs.start + 2):
                factors = self.tile.factors(Section.NUMBERS, pair * self.pairs.step + k)
                for total, (a, b) in zip(totals, factors, strict=True):
                    before = total.get()
                    if product.is_sparse:
                        is_finite = absolute(before) < math.inf
                        before = (before.signed + ((a * b < 0) & is_finite).to(before.type.signed)).view(before.type)
                    total.set(ops.fma(a, b, before))
            if has_room:
                following.raise_exponents(largest, pair)
        results = self._results([total.get() for total in totals], accumulators)
        if not has_room:
            following.find_exponents(largest)
        return results

    def _results(self, totals: Sequence[Value], accumulators: Sequence[Value]) -> list[Value]:
        product, real = self.tile.a.product, format_of(totals[0])
        is_short = product.number == F32

        def sum_of(total: Value) -> Value:
            return total - (total.unsigned & real.overflow | 1 << real.fraction_bits - 1).view(total.type)

        def general(total: Value, c: Value) -> Value:
            exact = select(absolute(total) < math.inf, sum_of(total), total)
            if product.d == "f16":
                return canonical(widen(narrow_by_bits(exact, "f16"), "f16") + 0.0)
            if is_short:
                is_untouched = (absolute(c) >= 2.0**_MOST_SHORT_EXPONENT) & (absolute(exact) < math.inf)
                return canonical(select(is_nan(exact), exact, _shortened(select(is_untouched, c, exact))) + 0.0)
            return _with_specials(exact.to(F32), exact)

        if product.d == "f16":
            return list(map(general, totals, accumulators))
        limit = constant(2.0**_MOST_SHORT_EXPONENT, product.number).unsigned
        # The high words decide, and a host's widest maximum is of words.
        watched = [total.view(U32) for total in totals] + [absolute(c).unsigned for c in accumulators if is_short]
        most = reduce(maximum, [part for words in watched for part in ops.host_vectors(words)]).view(limit.type)
        results = [Variable(c.type) for c in accumulators]
        with when(ops.all_lanes(most < limit), likely=True):
            for result, exact in zip(results, map(sum_of, totals), strict=True):
                result.set((_shortened(exact) if is_short else exact.to(F32)) + 0.0)
        with otherwise():
            for result, total, c in zip(results, totals, accumulators, strict=True):
                result.set(general(total, c))
        return [result.get() for result in results]


def multiply(a: Panel, b: Panel, d: Accumulators, rows: int, columns: Value | int) -> None:
    """`columns` is a multiple of eight. Call it in a routine of its own, since it may change the rounding mode."""
    product, rule = a.product, a.product.rule
    # Half of the host's vector registers hold sums. That hides the latency of a multiply-add, and shares the loads.
    room = host().vector_bytes * (16 if host().has("avx512f") and product.number == F64 else 8) // product.number.size
    lanes = min(rows, LANES, room // QUAD)
    groups = min(2, room // (QUAD * lanes))
    offsets = [group + 2 * index for group in range(groups) for index in range(QUAD)]

    def place(number: Value) -> tuple[Value, Value]:
        group = number // (rows // lanes) * groups
        return number % (rows // lanes) * lanes, (group >> 1) * ROWS + (group & 1)

    def tile(number: Value) -> _Tile:
        row, column = place(number)
        return _Tile(a.from_row(row), b.from_row(column), lanes, offsets)

    count = constant(rows // lanes, U32) * columns // len(offsets)
    is_aligned = rule is not None and product.bits != 4
    with in_mode("rz") if rule else nullcontext():
        if rule and is_aligned:
            largest = [Variable(U16.times(2 * lanes)) for _ in offsets]
            _Block(tile(constant(0, U32)), rule, 0).find_exponents(largest)
        with loop(count) as number:
            (row, column), own = place(number), tile(number)
            sums = [c for group in range(groups) for c in d.load(row, lanes, column + group)]
            if rule and is_aligned:
                blocks = [_Block(own, rule, index) for index in range(product.k // rule.block)]
                blocks.append(_Block(tile(ops.minimum(number + 1, count - 1)), rule, 0))
                for block, following in itertools.pairwise(blocks):
                    sums = block.add_to(sums, largest, following)
            else:
                sums = _grouped_sums(own, rule, sums) if rule else _ordinary_sums(own, sums)
            for group in range(groups):
                d.store(row, column + group, sums[QUAD * group : QUAD * (group + 1)])
