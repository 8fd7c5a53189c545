"""Tensor maps in a kernel: as a copy reads and checks them, and as tensormap.replace writes them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from warpglass.codegen.flow import each_bit, spill, when
from warpglass.codegen.ops import copy_bytes, maximum, minimum, select, trailing_zeros
from warpglass.codegen.types import BOOL, S64, U8, U32
from warpglass.codegen.value import Value, constant, data
from warpglass.errors import LoadError
from warpglass.isa.machine import Access, FaultKind, Machine
from warpglass.isa.memory import SCOPES
from warpglass.isa.registry import BLACKWELL, Body, Form, Unit, instruction
from warpglass.isa.tma import layout
from warpglass.isa.tma.layout import CHUNK, ELEMENT_TYPES, MAP_ALIGNMENT, MAP_BYTES, MAX_RANK, Field

_USED_WORDS = 16
_MAP_ACCESS = Access("generic", proxy="tensormap")
_FORMATS = {element.format: element for element in ELEMENT_TYPES.values()}
_PACKED = [name for name, element in ELEMENT_TYPES.items() if element.is_packed]

_EXTENTS = {
    "box_dim": layout.BOX_LESS_ONE,
    "global_dim": layout.SIZE_LESS_ONE,
    "element_stride": layout.ELEMENT_STRIDE_LESS_ONE,
}
# Each field, and how many of its codes a copy supports.
_MODES = {
    "interleave_layout": (layout.INTERLEAVE, len(layout.INTERLEAVES)),
    "swizzle_mode": (layout.SWIZZLE, len(layout.SWIZZLES)),
    "swizzle_atomicity": (layout.SWIZZLE_ATOMICITY, len(layout.SWIZZLE_ATOMS)),
    "fill_mode": (layout.FILLS_NAN, 2),
}


def is_one_of(format: Value, types: Iterable[str]) -> Value:
    formats = sum({1 << ELEMENT_TYPES[name].format for name in types})
    return (formats >> format).to(BOOL)


def _stride(low: Value, high: Value) -> Value:
    return (high << layout.STRIDE_LOW.width | low) * CHUNK


def _looked_up(table: Iterable[int], code: Value) -> Value:
    return data(bytes(table)).load(U8, code).to(S64)


class TensorMap:
    """The fields of the map that the operand `map` points to in one lane, after any overrides.

    Numbers are scalar S64. `strides` are in bytes, and start at dimension 1.
    """

    def __init__(self, m: Machine, lane: Value, rank: int, *, im2col: bool, wide: bool = False) -> None:
        self._machine, self._lane, self.rank = m, lane, rank
        address = m.lane_address("map", lane)
        found = m.locate(_MAP_ACCESS, address, layout.MAP_BYTES, lane, align=layout.MAP_ALIGNMENT, what="a tensor map")
        self._words = spill(found.load(U32.times(_USED_WORDS)))  # another host thread may be changing the original
        dimensions = range(rank)

        self.address = self._words.load(S64)
        self.format = self[layout.FORMAT]
        self.has_packed_types = m.capability >= 100
        self._check_kind(im2col)
        problem = f"the instruction needs a tensor map that is {'' if wide else 'not '}encoded as wide im2col"
        self.require(self[layout.IS_WIDE] == wide, problem)
        self._corner_rank = 3 if wide else rank
        self.element_bits = _looked_up((element.bits for element in _FORMATS.values()), self.format)
        self.shared_bits = _looked_up((element.shared_bits for element in _FORMATS.values()), self.format)
        self.is_packed, self.is_padded = self.element_bits < 8, self.element_bits != self.shared_bits
        self.swizzle_atom = _looked_up((atom or 0 for atom in layout.SWIZZLE_ATOMS), self[layout.SWIZZLE_ATOMICITY])
        self.interleave = self[layout.INTERLEAVE] * CHUNK
        self.swizzle_span = CHUNK << self[layout.SWIZZLE]  # a lone chunk, where there is no swizzle
        self.sizes = [self[layout.SIZE_LESS_ONE.of(d)] + 1 for d in dimensions]
        self.steps = [self[layout.ELEMENT_STRIDE_LESS_ONE.of(d)] + 1 for d in dimensions]
        self.box = [self[layout.BOX_LESS_ONE.of(d)] + 1 for d in dimensions]
        self.is_interleaved = self.interleave != 0
        self.strides = [_stride(self[layout.STRIDE_LOW.of(d)], self[layout.STRIDE_HIGH.of(d)]) for d in dimensions[:-1]]
        self._override()
        self._check_layout()
        self._check_atom()
        if self.has_packed_types:
            with when(self.is_packed, likely=False):
                self._check_packed()

    def __getitem__(self, field: Field) -> Value:
        word, shift = divmod(field.start, 32)
        return (self._words.load(U32, word) >> shift & field.mask).to(S64)

    def corner(self, corner: Field, spatial: int) -> Value:
        field = layout.corner_field(corner, self._corner_rank, spatial)
        sign = 1 << field.width - 1
        return (self[field] ^ sign) - sign

    def require(self, condition: Value, message: str, *details: Value, kind: FaultKind = "trap") -> None:
        self._machine.require(condition, kind, message, *details, lane=self._lane)

    @property
    def granule(self) -> Value:
        """Of a packed type: what divides the size of dimension 0, and a coordinate in it."""
        return select(self.is_padded, constant(layout.PADDED_ROW, S64), 2)

    def span(self, count: Value) -> Value:
        """The bytes that so many steps along dimension 0 cover in global memory."""
        return select(self.is_interleaved, count * self.interleave, count * self.element_bits >> 3)

    def _override(self) -> None:
        m, lane = self._machine, self._lane
        if m.has("base"):
            self.address = m.scalar("base", lane).signed
        if m.has("sizes"):
            self.sizes = [size.to(S64) for size in m.scalars("sizes", lane)]
            problem = "an overriding dimension is 0; each must be from 1 to 255"
            self.require(functools.reduce(minimum, self.sizes) > 0, problem)
        if m.has("low_strides"):
            highs, field = m.scalar("high_strides", lane).to(S64), layout.STRIDE_HIGH
            lows = enumerate(m.scalars("low_strides", lane))
            self.strides = [_stride(low.to(S64), highs >> d * field.width & field.mask) for d, low in lows]

    def _check_kind(self, im2col: bool) -> None:
        rank = self[layout.RANK_LESS_ONE] + 1
        self.require(rank == self.rank, f"the tensor map's rank is {{}}, but the instruction is .{self.rank}d", rank)
        wanted, other = ("im2col", "tiled") if im2col else ("tiled", "im2col")
        problem = f"the tensor map's mode is {other}, but the instruction needs one encoded as {wanted}"
        self.require(self[layout.IS_IM2COL] == im2col, problem)
        known = len(_FORMATS) - (0 if self.has_packed_types else len(_PACKED))
        problem = "the tensor map's element type has the code {}, which this GPU lacks; packed types need Blackwell"
        self.require(self.format < known, problem, self.format)

    def _check_layout(self) -> None:
        widest = max(layout.INTERLEAVES) if self.rank >= 3 else 0
        problem = "the tensor map's interleave is {} bytes; it may be 16 or 32, from rank 3 on"
        self.require(self.interleave <= widest, problem, self.interleave)
        problem = "the tensor map's global address {:#x} is not a multiple of 16"
        self.require(self.address & CHUNK - 1 == 0, problem, self.address, kind="misaligned")
        is_float = is_one_of(self.format, (name for name, element in ELEMENT_TYPES.items() if element.is_float))
        problem = "the tensor map's fill mode is NaN, but its element type is an integer"
        self.require(is_float | (self[layout.FILLS_NAN] == 0), problem)
        largest = functools.reduce(maximum, self.sizes)
        problem = "the tensor map has a global dimension of {}; it must be from 1 to 2^31"
        self.require(largest <= 1 << 31, problem, largest.to(U32))

    def _check_atom(self) -> None:
        if not self.has_packed_types:
            problem = "the tensor map's swizzle atomicity is not 16 bytes; wider atoms need Blackwell"
            self.require(self.swizzle_atom == CHUNK, problem)
            return
        problem = "the tensor map's swizzle atomicity has the 8-byte flip, which is not supported"
        self.require(self.swizzle_atom != 0, problem)
        problem = "the tensor map's swizzle atomicity is {} bytes, which needs the 128-byte swizzle"
        is_widest = self.swizzle_span == max(layout.SWIZZLES)
        self.require((self.swizzle_atom == CHUNK) | is_widest, problem, self.swizzle_atom)

    def _check_packed(self) -> None:
        self.require(~self.is_interleaved, "an interleaved tensor map of a packed type is not supported")
        problem = "the tensor map's innermost dimension is {}; its packed type needs a multiple of {}"
        self.require(self.sizes[0] & self.granule - 1 == 0, problem, self.sizes[0], self.granule)
        with when(self.is_padded):
            problem = f"the tensor map's innermost box dimension is {{}}; a padded type needs {layout.PADDED_ROW}"
            self.require(self.box[0] == layout.PADDED_ROW, problem, self.box[0])
            is_aligned = functools.reduce(operator.or_, self.strides, self.address) & layout.PADDED_ALIGNMENT - 1 == 0
            problem = f"a padded type needs a global address and strides in multiples of {layout.PADDED_ALIGNMENT}"
            self.require(is_aligned, problem, kind="misaligned")


def _replace(name: str, type: str, operands: str, **details: Any) -> Callable[[Body], Body]:
    syntax, since = f"tensormap.replace.tile.{name}.<space>?.b1024.{type}", f"sm_90a {BLACKWELL}"
    return instruction(syntax, f"[map], {operands}", Unit.MEMORY, since=since, space="global shared::cta", **details)


@contextmanager
def _each_map(m: Machine, f: Form) -> Iterator[tuple[Value, Value]]:
    with each_bit(m.mask) as lane:
        address = m.lane_address("map", lane)
        yield lane, m.locate(Access.of(f.space), address, MAP_BYTES, lane, align=8, write=True, what="a tensor map")


def _write(map: Value, field: Field, value: Value | int) -> None:
    """As on the hardware, a value too large for its field loses its high bits."""
    word, shift = divmod(field.start, 32)
    map.store(map.load(U32, word) & ~(field.mask << shift) | (value & field.mask) << shift, word)


def _below(m: Machine, f: Form, name: str, count: int) -> int:
    value = m.constant(name)
    if not 0 <= value < count:
        raise LoadError(f"{f.opcode} supports a {name} from 0 to {count - 1}, not {value}")
    return value


@_replace("global_address", "b64", "value:b64")
def replace_address(m: Machine, f: Form) -> None:
    with _each_map(m, f) as (lane, map):
        map.store(m.scalar("value", lane))


@_replace("rank", "b32", "value:b32")
def replace_rank(m: Machine, f: Form) -> None:
    with _each_map(m, f) as (lane, map):
        _write(map, layout.RANK_LESS_ONE, m.scalar("value", lane))


@_replace("<field>", "b32", "#dimension, value:b32", field=" ".join(_EXTENTS))
def replace_extent(m: Machine, f: Form) -> None:
    with _each_map(m, f) as (lane, map):
        _write(map, _EXTENTS[f.field].of(_below(m, f, "dimension", MAX_RANK)), m.scalar("value", lane) - 1)


@_replace("global_stride", "b64", "#dimension, value:b64")
def replace_stride(m: Machine, f: Form) -> None:
    """The map has no room for a stride's low four bits, so the hardware drops them."""
    dimension = _below(m, f, "dimension", MAX_RANK - 1)
    with _each_map(m, f) as (lane, map):
        chunks = m.scalar("value", lane) // CHUNK
        _write(map, layout.STRIDE_LOW.of(dimension), chunks.to(U32))
        _write(map, layout.STRIDE_HIGH.of(dimension), (chunks >> layout.STRIDE_LOW.width).to(U32))


@_replace("elemtype", "b32", "#code")
def replace_element_type(m: Machine, f: Form) -> None:
    """ptxas sets the TF32 bit and never clears it."""
    element = list(ELEMENT_TYPES.values())[_below(m, f, "code", len(ELEMENT_TYPES))]
    with _each_map(m, f) as (_, map):
        _write(map, layout.FORMAT, element.format)
        if element.rounds_to_tf32:
            _write(map, layout.ROUNDS_TO_TF32, 1)


@_replace("<field>", "b32", "#code", needs={"swizzle_atomicity": BLACKWELL}, field=" ".join(_MODES))
def replace_mode(m: Machine, f: Form) -> None:
    field, codes = _MODES[f.field]
    with _each_map(m, f) as (_, map):
        _write(map, field, _below(m, f, "code", codes))


@instruction(
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.<scope>.sync.aligned",
    "[to], [source], #size",
    Unit.MEMORY,
    since="sm_90",
    scope=SCOPES,
)
def publish(m: Machine, f: Form) -> None:
    if m.constant("size") != MAP_BYTES:
        raise LoadError(f"tensormap.cp_fenceproxy copies {MAP_BYTES} bytes, not {m.constant('size')}")
    m.converge()
    lane = trailing_zeros(m.mask)
    source = m.locate(Access("shared"), m.lane_address("source", lane), MAP_BYTES, lane, align=4, what="a tensor map")
    to = m.lane_address("to", lane)
    copy = m.locate(Access("global"), to, MAP_BYTES, lane, align=MAP_ALIGNMENT, write=True, what="a tensor map")
    copy_bytes(copy, source, MAP_BYTES)
    m.fence("release", f.scope, "tensormap")
