"""Where a matrix's elements lie among a warp's registers.

A register holds eight rows, one in each quad of lanes. Lane `t` of a quad holds `per_word` adjacent elements, from
column `t * per_word` on. For A a row is an M; for B it is an N; the columns of both are K. An accumulator's register
holds one element a lane: the four of a 16 x 8 tile are the even and the odd columns of its upper, then its lower, rows.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from warpglass.codegen.ops import concatenate, deinterleave, transposed
from warpglass.codegen.types import U32
from warpglass.codegen.value import Index, Value
from warpglass.isa.machine import LANES

QUAD, ROWS = 4, 8
ROW_BYTES = 16
TILE_ROWS = 16
COLUMN_BYTES = LANES * U32.size  # a word of each of 32 rows, as Tensor Memory holds them

ELEMENT_BITS = {
    "b1": 1, "s4": 4, "u4": 4, "e2m1": 4, "e2m3": 8, "e3m2": 8, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8,
    "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "s32": 32, "f64": 64,
}  # fmt: skip


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    @staticmethod
    def parse(modifier: str) -> Shape:
        return Shape(*map(int, re.findall(r"\d+", modifier)))


def per_word(kind: str) -> int:
    return max(1, 32 // ELEMENT_BITS[kind])


def register_count(kind: str, elements: int) -> int:
    """How many registers a warp needs for this many elements."""
    return elements // (LANES * per_word(kind))


def register_type(kind: str) -> str:
    return kind if kind in ("f32", "s32", "f64") else "b32"


def to_columns(pieces: Sequence[Value]) -> list[Value]:
    """From registers, or parts of them, one above the other: for each lane of a quad, a vector of all their rows."""
    return deinterleave(concatenate(pieces), QUAD)


def transpose_halves(rows: Sequence[Value]) -> Value:
    """The register that holds the transpose of eight rows of 16-bit elements."""
    return concatenate(transposed(rows, 16))


class Sparsity(NamedTuple):
    """How A's kept elements are placed: each 2-bit index in the metadata places `unit` of a chunk's `kept`."""

    bits: int

    @property
    def kept(self) -> int:
        return {32: 1, 4: 4}.get(self.bits, 2)

    @property
    def unit(self) -> int:
        return 2 if self.bits == 4 else 1

    def columns(self, stored: Index) -> list[Index]:
        """The K that a stored column may stand for, by its index."""
        first = stored // self.kept * (2 * self.kept) + stored % self.unit
        return [first + index for index in range(0, 2 * self.kept, self.unit)]

    def lanes(self, stored_columns: int) -> int:
        """How many lanes of each quad give the metadata. The selector says which of them."""
        return self.index_at(stored_columns - 1, half=1)[0] + 1

    def index_at(self, stored: int, half: int) -> tuple[int, int]:
        """The lane, counted from the selected one, and the bit where a stored column's index starts."""
        if self.bits < 16:
            lane, field = divmod(stored // self.unit, 16)
            return 2 * lane + half, 2 * field
        lane, field = divmod(stored * self.bits // 16, 8)
        return lane, 16 * half + 2 * field + (self.bits == 32)  # tf32 is placed as two halves, so one bit decides
