"""An operand, unpacked for multiplying. Like a BLAS's packed panel, it has a line for each K with a lane for each row.

A row of B is one of its N. Beside the numbers, a panel has what exact arithmetic asks of them again and again, and the
indices of a sparse A.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from itertools import islice

from warpglass.codegen.floats import FORMATS, widen, widen_scale, widen_ue5m3
from warpglass.codegen.flow import loop, scratch
from warpglass.codegen.host import host
from warpglass.codegen.ops import deinterleave, maximum, select
from warpglass.codegen.routine import routine
from warpglass.codegen.types import BOOL, F32, PTR, S16, S32, U16, U32, U64, Type
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import LANES
from warpglass.isa.matrix.layouts import COLUMN_BYTES, ELEMENT_BITS
from warpglass.isa.matrix.product import Product

EXPONENT_BIAS = 1000  # a zero's exponent is stored as 0, which makes its products lose against any other
SIGNS_A_LINE = 16
_LOWEST_SCALE_EXPONENTS = {"ue8m0": -127, "ue4m3": -6, "ue5m3": -14}
_SINGLE = FORMATS["f32"]


class Section(IntEnum):
    """With a dense A, a line of exponents has two K, one in each half of a lane. Else both halves have the same."""

    NUMBERS = 0
    EXPONENTS = 1
    SIGNS = 2  # of a dense product: see `sign_bit`
    INDICES = 3  # of a sparse A, in the low bits


def sign_bit(k: int) -> int:
    """Set where A is positive or B negative. The bit eight places up is set where A is negative or B positive."""
    return 1 << k % SIGNS_A_LINE // 2 + 16 * (k % 2)


def nudge(real: Type) -> float:
    """What exact arithmetic multiplies B by, as `arithmetic` explains. A product's last bit is far above it."""
    return 1 + 2.0 ** (-30 if real.bits == 64 else -17)


@dataclass(frozen=True)
class Panel:
    product: Product
    pointer: Value
    first: Value | int = 0  # the row that this view starts at

    @staticmethod
    def new(product: Product) -> Panel:
        return Panel(product, scratch(product.depth(is_b=True) * product.width * (product.number.size + 2 * U32.size)))

    def from_row(self, row: Value | int) -> Panel:
        return Panel(self.product, self.pointer, self.first + row)

    def line(self, section: Section, index: Value | int) -> Value:
        product, earlier = self.product, min(section, Section.SIGNS)
        size = U32.size if section else product.number.size
        start = (product.number.size + (earlier - 1) * U32.size) * product.depth(is_b=True) if section else 0
        return self.pointer + start * product.width + self.first * size + index * (product.width * size)

    def unpack(
        self, words: Value, kind: str, rows: int, *, is_b: bool, negates: Value | bool = False,
        scales: Value | None = None, block: int = 0, is_widened: bool = False,
    ) -> None:  # fmt: skip
        """From lines of words, `COLUMN_BYTES` apart. `scales` has two lines for each `block` of A's K."""
        arguments = self.pointer, self.first, words, 0 if scales is None else scales, negates
        _unpack(*arguments, product=self.product, kind=kind, rows=rows, is_b=is_b, block=block, is_widened=is_widened)


def exponent_of(number: Value, lowest: int) -> Value:
    return maximum((number.unsigned << 1 >> 24).signed - _SINGLE.bias, lowest)


@routine(PTR, PTR, U32)
def unpack_scales(lines: Value, words: Value, byte: Value, *, kind: str, width: int, rows: int = LANES) -> None:
    """One byte of each row's word, as a line of factors and a line of their exponents."""
    codes = words.load(U32.times(rows)) >> byte * 8
    if kind == "ue4m3":
        factors = widen(codes & 0x7F, "e4m3")
    else:
        factors = widen_scale(codes) if kind == "ue8m0" else widen_ue5m3(codes)
    lines.store(factors)
    (lines + width * F32.size).store(exponent_of(factors, _LOWEST_SCALE_EXPONENTS[kind]))


def _integers(words: Value, kind: str, product: Product) -> list[Value]:
    """A 12-bit integer is a sign and a magnitude."""
    bits = product.bits
    if kind == "s1z4m11":
        elements = [select(half >> 15 & 1 != 0, -(half & 0x7FF), half & 0x7FF) for half in (words, words >> 16)]
    else:
        words = words.signed if kind[0] == "s" else words
        elements = [words << shift >> 32 - bits for shift in range(32 - bits, -1, -bits)]
    if product.packed == 1:
        return [element & 0xFFFF for element in elements]
    return [low & 0xFFFF | high << 16 for low, high in zip(elements[::2], elements[1::2], strict=True)]


def _numbers(words: Value, kind: str, product: Product) -> list[Value]:
    """What a line of words holds, lowest first. With a byte to itself, an FP4 element has its bits 2 to 5."""
    if product.bits in (1, 64):
        return [words]
    if kind not in FORMATS:
        return _integers(words, kind, product)
    if kind == "f16":
        return [widen(half, kind) for half in deinterleave(words.view(U16), 2)]
    return [widen(words >> shift, kind) for shift in range(2 * (ELEMENT_BITS[kind] < product.bits), 32, product.bits)]


def _sign_bits(kind: str, bits: int) -> int:
    sign = 5 if bits == 8 and kind in ("e2m1", "e2m3", "e3m2") else bits - 1
    return sum(1 << at + sign for at in range(0, 32, bits))


def _top_halves(low: Value, high: Value, kind: str) -> Value:
    """Two numbers' signs and exponents in one lane. Only tf32 has subnormals that would pass for zero there."""
    first, second = (n.unsigned | n.unsigned << 3 & 0x7_0000 if kind == "tf32" else n.unsigned for n in (low, high))
    return (first >> 16 | second & 0xFFFF_0000).view(U16)


@routine(PTR, U32, PTR, PTR, BOOL)
def _unpack(
    pointer: Value, first: Value, words: Value, scales: Value, negates: Value,
    *, product: Product, kind: str, rows: int, is_b: bool, block: int, is_widened: bool,
) -> None:  # fmt: skip
    depth, rule, lanes = product.depth(is_b), product.rule, min(rows, host().vector_bytes // U32.size)
    count, per_word = min(depth, SIGNS_A_LINE), 1 if is_widened else depth // product.words(is_b)
    word, is_aligned = (U64 if product.bits == 64 else U32).times(lanes), rule and product.bits != 4
    flips = select(negates, constant(_sign_bits(kind, product.bits), word.element), 0)
    with loop(depth, step=count) as start, loop(rows, step=lanes) as row:
        panel, source = Panel(product, pointer, first + row), words + start // per_word * COLUMN_BYTES
        lines = ((source + row * word.element.size + at * COLUMN_BYTES).load(word) for at in range(count // per_word))
        numbers = (
            n for w in lines for n in ([(w ^ flips).view(F32)] if is_widened else _numbers(w ^ flips, kind, product))
        )
        factor = exponent = None
        if block:
            scale = scales + start // (block * depth // product.k) * (2 * product.width * F32.size) + row * F32.size
            factor, exponent = scale.load(F32.times(lanes)), (scale + product.width * F32.size).load(S32.times(lanes))
        target, step = panel.line(Section.NUMBERS, start), 2 if is_aligned and not product.is_sparse else 1
        signs = constant(0, U16.times(2 * lanes))
        for k in range(0, count, step):
            group = [*islice(numbers, step)]
            for line, number in enumerate(group, k):
                stored = _as_factor(number, product.number, factor, is_nudged=bool(is_aligned and is_b))
                (target + line * product.width * product.number.size).store(stored)
            if rule and is_aligned:
                exponents, is_zero, is_negative = _describe(group, "f16" if rule.as_half else kind, exponent)
                (panel.line(Section.EXPONENTS, start // step) + k // step * product.width * U32.size).store(exponents)
                signs |= ~is_zero & (is_negative & sign_bit(k) * 0x101 ^ sign_bit(k) << 8 * is_b)
        if is_aligned and not product.is_sparse:
            panel.line(Section.SIGNS, start // SIGNS_A_LINE).store(signs)
        elif rule and not is_aligned and exponent is not None:  # a group of FP4 is aligned by its scale factors alone
            with loop(start + count, start) as own:
                panel.line(Section.EXPONENTS, own).store(exponent)


def _as_factor(number: Value, type: Type, scale: Value | None, is_nudged: bool) -> Value:
    if not number.type.is_float:
        return number
    number = number.to(type) if scale is None else number.to(type) * scale.to(type)
    return number * nudge(type) if is_nudged else number


def _describe(numbers: list[Value], kind: str, scaled: Value | None) -> tuple[Value, Value, Value]:
    """Of one or two numbers, in the halves of each lane: their exponents, and masks of the zeros and the negatives."""
    halves = _top_halves(numbers[0], numbers[-1], kind)
    bias = constant(EXPONENT_BIAS - _SINGLE.bias, halves.type)
    bias = bias if scaled is None else bias + (scaled & 0xFFFF | scaled << 16).view(U16)
    is_zero, fields = -(halves << 1 == 0).to(U16), maximum(halves << 1 >> 8, 1 + _SINGLE.bias - FORMATS[kind].bias)
    return ~is_zero & fields + bias, is_zero, (halves.view(S16) >> 15).unsigned
