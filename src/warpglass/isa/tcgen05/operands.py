"""The operands of one block's tcgen05.mma: its instruction descriptor, and the reading of A and B into panels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from warpglass.codegen.flow import Variable, loop, scratch, when
from warpglass.codegen.ops import any_lane, copy_bytes, minimum, select, shuffle, zero_bytes
from warpglass.codegen.routine import routine
from warpglass.codegen.types import BOOL, F32, PTR, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import LANES, Machine, lane_ids
from warpglass.isa.matrix.layouts import COLUMN_BYTES, ROWS, TILE_ROWS
from warpglass.isa.matrix.panels import Panel, Section, unpack_scales
from warpglass.isa.matrix.product import Product
from warpglass.isa.registry import Form
from warpglass.isa.tcgen05.shared import INDEX_BITS, WHOLE, Layout, SharedMatrix, expand, gather_tables, look_up
from warpglass.isa.tcgen05.tensor_memory import (
    ALL_BANDS,
    ALTERNATE_BANDS,
    BAND_LANES,
    K_96_CAPABILITIES,
    QUADRANT_BYTES,
    QUADRANTS,
    RUBIN,
    TensorMemory,
    TmemAddress,
    bands_at,
    blocks_of,
    shift_down,
)

STEP_WORDS = 8  # of a row of A. A larger K takes two steps, and for K = 96 the second is half empty
MAX_N = 256
_ALL_ROWS = QUADRANTS * LANES

PANEL_WIDTH = 304  # the widest B, shifted; an odd number of cache lines
_LINE_BYTES = PANEL_WIDTH * F32.size
_MAX_SHIFT = 32
_MAX_SCALES = 4  # of a row, in one step
_WORD_SCALES = 4
_MAX_DENSE_WORDS = 12  # of a row of A with no padding
_SEGMENT_AT, _SEGMENT_ELEMENTS = 53, 64  # a row of indices serves two products
_SCALE_ADDRESS_MASK = (1 << 30) - 1  # compilers leave the scale factor data ID in the top two bits


class Kind(NamedTuple):
    """`inputs` and `results` are by their codes in the descriptor."""

    bits: int  # that an element takes in Tensor Memory
    inputs: Mapping[int, str]
    results: Mapping[int, str]
    reserved: int
    doubled_at: int | None = None

    @property
    def k(self) -> int:
        """Of one step of A, as it is stored."""
        return STEP_WORDS * 32 // self.bits


_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_FP4 = Kind(4, {1: "e2m1"}, {1: "f32"}, 0x0201_8043, 3)
_KINDS = {
    "kind::f16": Kind(16, {0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}, 0x2080_0048),
    "kind::tf32": Kind(32, {2: "tf32"}, {1: "f32"}, 0x2080_0048),
    "kind::f8f6f4": Kind(8, _NARROW, {0: "f16", 1: "f32"}, 0x0080_0048, 29),
    "kind::i8": Kind(8, {0: "u8", 1: "s8"}, {2: "s32"}, 0x2080_6040),
    "kind::ti16": Kind(16, {3: "s1z4m11"}, {2: "s32"}, 0x2080_0048),
    "kind::mxf8f6f4": Kind(8, _NARROW, {1: "f32"}, 0x0300_004B, 31),
    "kind::mxf4": _FP4,
    "kind::mxf4nvf4": _FP4,
}
LOOKS_UP = "decompress::lut::b"
SCALE_TYPES = ("ue4m3", "ue8m0", "ue5m3")
_PACKINGS = {"e2m3": 6, "e3m2": 6, "e2m1": 4}


def _is_among(value: Value, choices: Iterable[int]) -> Value:
    return reduce(or_, (value == choice for choice in choices))


class Factor(NamedTuple):
    """What the descriptor says of A or of B."""

    type: Value
    is_negated: Value
    layout: Layout
    scale_byte: Value
    dense_bits: Value | None  # of each element, where they lie with no padding; else 0, or None if they cannot


class InstructionDescriptor:
    """One lane's checked descriptor."""

    def __init__(self, m: Machine, f: Form, lane: Value) -> None:
        self._m, self._lane, self._bits = m, lane, m.scalar("idesc", lane)
        self.kind = kind = _KINDS[f.kind]
        self.is_sparse = bool(f.sp)
        # How many of A's stored elements share a scale factor.
        self.scale_block = 0 if "block_scale" not in f else 16 if f.size in ("block16", "scale_vec::4X") else 32
        reserved = self._bits & kind.reserved
        self._require(reserved == 0, f"sets the bits {{:#x}}, which are reserved for .{f.kind}", reserved)
        sparsity = self._field(2, 1)
        self._require(sparsity == int(self.is_sparse), "has a sparsity of {}, which must be 1 just with .sp", sparsity)
        self.words = self._words()
        self.steps = (self.words + STEP_WORDS - 1) // STEP_WORDS
        self.a, self.b = self._factor(f, "a", 0), self._factor(f, "b", 1)
        self.result = constant(1, U32) if self.scale_block else self._choice("dtype", self._field(4, 2), kind.results)
        self.saturates, self.selector = self._field(3, 1) != 0, self._field(0, 2)
        self._read_shape(f)
        if "ashift" in f:
            self._require(~self.is_halved, "fills half of each warp's lanes, for which .ashift is not defined")
        if LOOKS_UP in f:
            is_fit = (self.steps == 2) & (self.rows == _ALL_ROWS) & (self.b.type == 0) & (self._field(16, 1) == 0)
            self._require(is_fit, f"must have K = 64, 128 rows a block and an untransposed B of e4m3 for .{LOOKS_UP}")
        if self.scale_block:
            self._read_scaling(f)
        if self.is_sparse:
            most = int(kind.bits >= 16)
            self._require(self.selector <= most, f"has a sparsity selector of {{}}; use at most {most}", self.selector)

    def _field(self, first: int, size: int) -> Value:
        return self._bits >> first & (1 << size) - 1

    def _require(self, condition: Value, problem: str, *details: Value) -> None:
        message = f"the instruction descriptor {{:#010x}} {problem}"
        self._m.require(condition, "trap", message, self._bits, *details, lane=self._lane)

    def _choice(self, name: str, code: Value, choices: Mapping[int, str]) -> Value:
        listed = ", ".join(f"{code} ({choice})" for code, choice in choices.items())
        self._require(_is_among(code, choices), f"has {name} {{}}, but this kind takes {listed}", code)
        return code

    def _factor(self, f: Form, name: str, index: int) -> Factor:
        kind = self.kind
        width = 2 if kind.bits == 4 and index else 3
        type, packing = self._choice(f"{name}type", self._field(7 + 3 * index, width), kind.inputs), None
        if kind.inputs is _NARROW:
            packing = constant(WHOLE, U32)
            for code, input in kind.inputs.items():
                packing = select(type == code, _PACKINGS[input], packing) if input in _PACKINGS else packing
        is_transposed = self._field(15 + index, 1) != 0
        if name == "a" and self._m.has("a"):
            self._require(~is_transposed, "transposes A, which cannot be done in Tensor Memory")
        dense_bits = None
        if packing is not None and self._m.capability == RUBIN:
            dense_bits = self._dense_bits(f, name, packing)
            self._require((dense_bits == 0) | ~is_transposed, f"transposes {name.upper()}, which a doubled K rules out")
            packing = select(dense_bits == 0, packing, WHOLE)
        layout = Layout(kind.bits, None if kind.bits == 4 else is_transposed, packing)
        return Factor(type, self._field(13 + index, 1) != 0, layout, self._field(4 if index else 29, 2), dense_bits)

    def _dense_bits(self, f: Form, name: str, packing: Value) -> Value:
        """A doubled K drops the padding, except from FP4 in Tensor Memory."""
        if name == "b" and LOOKS_UP in f:
            return constant(INDEX_BITS, U32)
        is_narrow = packing == _PACKINGS["e2m3"] if name == "a" and self._m.has("a") else packing != WHOLE
        is_dense = (self.steps == 2) & (packing != WHOLE)
        if not self.scale_block:
            self._require(~is_dense, "doubles K, which takes e4m3 or e5m2 unless the product is block-scaled")
        return select(is_dense & is_narrow, packing, 0)

    def _words(self) -> Value:
        """Of a row of A, as one byte an element at most."""
        kind, capability = self.kind, self._m.capability
        if kind.doubled_at is None:
            return constant(STEP_WORDS, U32)
        doubles = self._field(kind.doubled_at, 1)
        if capability != RUBIN:
            self._require(doubles == 0, f"doubles K by its bit {kind.doubled_at}, which only Rubin can")
        if kind.bits != 4:
            return (doubles + 1) * STEP_WORDS
        if self.is_sparse:
            version, own = self._field(12, 1), int(capability == RUBIN)
            self._require(version == own, f"has the sparsity version v{{}}, but this GPU's is v{own}", version)
        is_96 = self._field(31, 1)
        allows_96 = capability in K_96_CAPABILITIES and not self.is_sparse
        problem = "asks for a K that this GPU lacks; 96 needs a B300 or Rubin"
        self._require((is_96 == 0) | (doubles == 0) & allows_96, problem)
        return STEP_WORDS + doubles * STEP_WORDS + is_96 * (STEP_WORDS // 2)

    def words_at(self, step: Value) -> Value:
        return minimum(self.words - step * STEP_WORDS, STEP_WORDS)

    def _read_shape(self, f: Form) -> None:
        blocks, is_stationary = blocks_of(f), "ws" in f
        m = self._field(27, 2) << 7 if self.scale_block else self._field(24, 5) << 4
        heights = [32, 64, 128] if is_stationary else [64 * blocks, 128 * blocks]
        if self.scale_block and (blocks == 1 or self.is_sparse):
            heights = heights[1:]
        self._require(_is_among(m, heights), f"has M = {{}}, but this form takes {', '.join(map(str, heights))}", m)
        self.n = n = self._field(17, 6) << 3
        if is_stationary:
            widths = [64, 128] if self.is_sparse else [64, 128, 256]
            self._require(_is_among(n, widths), f"has N = {{}}, but this form takes {', '.join(map(str, widths))}", n)
        else:
            problem = f"has N = {{}}, but this form takes a multiple of {8 * blocks} up to {MAX_N}"
            self._require((n - 1 < MAX_N) & (n % (8 * blocks) == 0), problem, n)
            is_whole, wider = n % (16 * blocks) == 0, f"has N = {{}}, but it must be a multiple of {16 * blocks}"
            if f.kind == "kind::i8":
                self._require(is_whole | (n <= 32) if blocks == 1 else is_whole, f"{wider} for integers", n)
            if self.kind.bits == 8:
                self._require(is_whole | (self._field(16, 1) == 0), f"{wider} for a transposed B of bytes", n)
        self.rows = m // blocks  # of each block
        # Fewer rows than lanes either leave half of each quadrant unused, or share N out among the quadrants.
        is_spread = is_stationary or (blocks == 2 and not self.is_sparse)
        self.is_halved = constant(0, BOOL) if is_spread else self.rows < _ALL_ROWS
        self.parts = constant(_ALL_ROWS, U32) // self.rows if is_spread else constant(1, U32)
        self.columns = n // self.parts

    def _read_scaling(self, f: Form) -> None:
        self.scale_type = self._field(23, 2)
        types = dict(enumerate(SCALE_TYPES))
        if f.kind != "kind::mxf4nvf4" or self._m.capability != RUBIN:
            del types[2]
            if f.kind != "kind::mxf4nvf4" or self.scale_block == 32:
                del types[0]
        self._choice("a scale matrix type of", self.scale_type, types)
        self.has_own_scales = self._field(26, 1) != 0  # each lane has those of its row of A, and no others
        if self._m.capability != RUBIN:
            self._require(~self.has_own_scales, "lays A's scale factors out in 128 lanes, which needs Rubin")
        count = self.words * (32 // self.kind.bits) // self.scale_block
        unit = count & -count
        for name, factor in ("A", self.a), ("B", self.b):
            problem = f"has a scale factor data ID of {{}} for {name}, but with {{}} factors a row"
            problem += " it must be a multiple of {}"
            self._require(factor.scale_byte % unit == 0, problem, factor.scale_byte, count, unit)

    def row_at(self, lane: Value) -> Value:
        """The row of a block's A and D that a lane of Tensor Memory has."""
        half = LANES // 2
        return select(self.is_halved, lane // LANES * half + lane % half, lane & self.rows - 1)

    def part_of(self, quadrant: Value) -> Value:
        """Which share of N a quadrant has."""
        return quadrant * self.parts // QUADRANTS


@routine(PTR, U32, PTR)
def _unpack_metadata(pointer: Value, first: Value, columns: Value, *, product: Product) -> None:
    """Narrow types have a row's indices in its own lane. The others split them between two lanes, eight apart."""
    panel, type = Panel(product, pointer, first), U32.times(LANES)
    if product.bits < 16:
        with loop(product.k) as k:
            bit = k // product.sparsity.unit * 2
            panel.line(Section.INDICES, k).store(columns.load(type, bit // 32) >> bit % 32)
        return
    partners = (shuffle(columns.load(type), [lane & ~8 | half for lane in range(LANES)]) for half in (0, 8))
    low, high = (words >> 2 * (lane_ids() & 8) & 0xFFFF for words in partners)
    with loop(product.k) as k:  # tf32 is placed as two halves, so one bit decides
        panel.line(Section.INDICES, k).store((low | high << 16) >> k * (product.bits // 8) + int(product.bits == 32))


class Operands:
    """Making one checks every address and descriptor."""

    def __init__(
        self, tmem: TensorMemory, lane: Value, idesc: InstructionDescriptor, product: Product, blocks: int
    ) -> None:
        self._tmem, self._lane, self._idesc, self._product, self._blocks = tmem, lane, idesc, product, blocks
        self._m: Machine = tmem.m
        self.first_lane = self._place("d").lane
        rule = "this shape starts at lane 0, or at 16 if it fills only half of each warp's lanes"
        is_aligned = (self.first_lane == 0) | (idesc.is_halved & (self.first_lane == LANES // 2))
        tmem.require_lane(self._place("d"), is_aligned, rule)
        self.d = tmem.columns(self._place("d"), idesc.columns)
        self._bands = select(idesc.is_halved, ALTERNATE_BANDS << self.first_lane // BAND_LANES, ALL_BANDS)
        tmem.touch(self._place("d").column, idesc.columns, self._bands, write=True)
        self.a, self.b = Panel.new(product), Panel.new(product)
        self._scales = scratch(2 * _MAX_SCALES * _LINE_BYTES)

    def _place(self, name: str) -> TmemAddress:
        address = self._m.lane_address(name, self._lane)
        address = address & _SCALE_ADDRESS_MASK if "scale" in name else address
        return TmemAddress.of(f"{name.replace('_', '-')}-tmem", address)

    def _beside_d(self, name: str, skipped: Value | int, columns: Value | int, *, write: bool = False) -> Value:
        """A pointer to some columns that are read in D's lanes."""
        place = self._place(name)
        self._tmem.require_lane(place, place.lane == self.first_lane, "D starts at lane {}", self.first_lane)
        place = replace(place, column=place.column + skipped)
        cells = self._tmem.columns(place, columns)
        self._tmem.touch(place.column, columns, self._bands, write=write)
        return cells

    def _unpack(self, panel: Panel, columns: Value, first: Value, factor: Factor, is_b: bool) -> None:
        """32 rows, which start at `first` in the panel and in the scale factors."""
        negates, block = factor.is_negated, self._idesc.scale_block
        for code, kind in self._idesc.kind.inputs.items():
            with when(factor.type == code), loop(LANES, step=TILE_ROWS) as row:
                words, scales = columns + row * U32.size, self._scales + (first + row) * F32.size
                own = panel.from_row(first + row)
                own.unpack(words, kind, TILE_ROWS, is_b=is_b, negates=negates, scales=scales, block=block)

    @contextmanager
    def _each_scale(self, name: str, factor: Factor, width: Value, step: Value) -> Iterator[tuple[Value, Value, Value]]:
        """For each block of K: its lines, the first of its columns, and its byte. Four blocks share `width` columns."""
        count = self._idesc.kind.k // self._idesc.scale_block
        stride = select(self._idesc.has_own_scales & (name == "scale_A"), width, (width + QUADRANTS - 1) & -QUADRANTS)
        filled = self._idesc.words_at(step) * count // STEP_WORDS
        with loop(count, filled) as index:
            zero_bytes(self._scales + index * (2 * _LINE_BYTES), 2 * _LINE_BYTES)
        with loop(filled) as index:
            byte = factor.scale_byte + step * count + index
            columns = self._beside_d(name, byte // _WORD_SCALES * stride, width)
            yield self._scales + index * (2 * _LINE_BYTES), columns, byte % _WORD_SCALES

    def _unpack_scales(self, lines: Value, column: Value, byte: Value) -> None:
        for code, kind in enumerate(SCALE_TYPES[: 2 + (self._m.capability == RUBIN)]):
            with when(self._idesc.scale_type == code):
                unpack_scales(lines, column, byte, kind=kind, width=PANEL_WIDTH)

    def _read_a_scales(self, step: Value) -> None:
        idesc = self._idesc
        width = select(idesc.has_own_scales, 1, idesc.rows // LANES)
        with self._each_scale("scale_A", idesc.a, width, step) as found, loop(QUADRANTS) as quadrant:
            lines, columns, byte = found
            own = columns + quadrant * QUADRANT_BYTES
            column = own + idesc.row_at(quadrant * LANES) // LANES % width * COLUMN_BYTES
            self._unpack_scales(lines + quadrant * COLUMN_BYTES, column, byte)

    def _read_b_scales(self, step: Value) -> None:
        """Each quadrant has a copy of those of its own columns. One copy serves all here, so they must agree."""
        idesc, differences = self._idesc, Variable(constant(0, U32.times(LANES)))
        width = (idesc.columns + LANES - 1) // LANES
        with self._each_scale("scale_B", idesc.b, width, step) as found, loop(QUADRANTS) as quadrant:
            lines, columns, byte = found
            part = idesc.part_of(quadrant)
            leader = part * QUADRANTS // idesc.parts
            with loop(idesc.columns, step=LANES) as first:
                own, used = (columns + q * QUADRANT_BYTES + first // LANES * COLUMN_BYTES for q in (quadrant, leader))
                unlike = (own.load(differences.type) ^ used.load(differences.type)) >> byte * 8 & 0xFF
                differences.set(differences.get() | select(lane_ids() + first < idesc.columns, unlike, 0))
                with when(quadrant == leader):
                    self._unpack_scales(lines + (part * idesc.columns + first) * F32.size, own, byte)
        message = "scale-B-tmem must hold the same scale factors in each 32 lanes; copy them with tcgen05.cp.warpx4"
        self._m.require(~any_lane(differences.get() != 0), "trap", message, lane=self._lane)

    def _span(self, factor: Factor, step: Value, widening: int = 1) -> tuple[Value, Value]:
        """The first word of a row that a step needs, and how many. A row with no padding is read whole."""
        first, count = step * (STEP_WORDS * widening), self._idesc.words_at(step) * widening
        if factor.dense_bits is None:
            return first, count
        is_dense, bits = factor.dense_bits != 0, factor.dense_bits
        whole = select(bits == INDEX_BITS, _MAX_DENSE_WORDS, bits * (2 * widening))
        return select(is_dense, 0, first), select(is_dense, whole, count)

    def _as_step(
        self, columns: Value, factor: Factor, step: Value, widening: int = 1, skipped: Value | int = 0
    ) -> Value:
        """What `_span` read of 32 rows, as a whole step of one byte an element at most."""
        words, filled, found = STEP_WORDS * widening, self._idesc.words_at(step) * widening, Variable(columns)
        if self._m.capability in K_96_CAPABILITIES and self._idesc.kind.bits == 4:
            with when(filled < words, likely=False):
                found.set(scratch(words * COLUMN_BYTES))
                zero_bytes(found.get(), words * COLUMN_BYTES)
                copy_bytes(found.get(), columns, filled * COLUMN_BYTES)
        if factor.dense_bits is not None:
            with when(factor.dense_bits != 0, likely=False):
                found.set(scratch(words * COLUMN_BYTES))
                expand(found.get(), columns, step * (4 * words) + skipped, words, factor.dense_bits)
        return found.get()

    def read_a(self, step: Value) -> None:
        m, idesc = self._m, self._idesc
        if idesc.scale_block:
            self._read_a_scales(step)
        first, words = self._span(idesc.a, step)
        if m.has("a"):
            columns, stride = self._beside_d("a", first, words), QUADRANT_BYTES
        else:
            stride = _MAX_DENSE_WORDS * COLUMN_BYTES
            columns, descriptor = scratch(QUADRANTS * stride), m.scalar("a_desc", self._lane)
            matrix = SharedMatrix(self._tmem, "A", descriptor, idesc.rows // ROWS, first + words, idesc.a.layout)
            with loop(QUADRANTS * LANES, step=ROWS) as lane:
                to = columns + lane // LANES * stride + lane % LANES * U32.size
                matrix.read(to, idesc.row_at(lane) // ROWS, first, words)
        with loop(QUADRANTS) as quadrant:
            rows = self._as_step(columns + quadrant * stride, idesc.a, step)
            self._unpack(self.a, rows, quadrant * LANES, idesc.a, is_b=False)
        if idesc.is_sparse:
            width = 1 << (idesc.kind.bits < 16) + self._product.is_unpaired
            metadata = self._beside_d("sp_meta", idesc.selector + step * width, width)
            with loop(QUADRANTS) as quadrant:
                column = metadata + quadrant * QUADRANT_BYTES
                _unpack_metadata(self.a.pointer, quadrant * LANES, column, product=self._product)

    def shift_a(self) -> None:
        columns = self._beside_d("a", 0, self._idesc.words, write=True)
        with loop(QUADRANTS) as quadrant:
            shift_down(columns + quadrant * QUADRANT_BYTES, self._idesc.words)

    def _column_shift(self) -> Value:
        if not self._m.has("zeros"):
            return constant(0, U32)
        shift = (self._m.scalar("zeros", self._lane) >> 56).to(U32) & 0x3F
        most = select(self._idesc.rows == LANES, constant(_MAX_SHIFT // 2, U32), _MAX_SHIFT)
        message = "the column shift in the zero-column mask descriptor is {}, but this M allows {}"
        self._m.require(shift <= most, "trap", message, shift, most, lane=self._lane)
        return shift

    def _is_zeroed(self, columns: Value) -> Value:
        """By the zero-column mask: spans of skipped and of used columns, by turns, in each share of N."""
        bits, idesc = self._m.scalar("zeros", self._lane), self._idesc
        part = columns // idesc.columns % QUADRANTS
        skipped, used = ((bits >> first).to(U32) % 256 + 1 for first in (40, 48))
        at = (columns % idesc.columns + (bits.to(U32) >> part * 8 & 0xFF)) % (skipped + used)
        starts_skipping = (bits >> 32).to(U32) >> part & 1 != 0
        return select(starts_skipping, at < skipped, at >= used) & (bits >> 39 & 1 != 0)

    def read_b(self, step: Value) -> Panel:
        """Gives the panel from its first column on. Each block of a pair has half of B in its shared memory."""
        m, idesc, shift = self._m, self._idesc, self._column_shift()
        if idesc.scale_block:
            self._read_b_scales(step)
        widening, descriptor = 1 + idesc.is_sparse, m.scalar("b_desc", self._lane)
        (start, words), rows = self._span(idesc.b, step, widening), idesc.n // self._blocks
        stride, blocks = _MAX_DENSE_WORDS * widening * COLUMN_BYTES, (rows + shift + ROWS - 1) // ROWS
        columns, tables = scratch((MAX_N + _MAX_SHIFT) // LANES * stride), scratch(2 * LANES * U64.size)
        with loop(self._blocks) as half:
            owner = TensorMemory(m, self._tmem.rank & -self._blocks | half, self._lane)
            matrix = SharedMatrix(owner, "B", descriptor, blocks, start + words, idesc.b.layout)
            with loop(blocks) as block:
                first = (half * blocks + block) * ROWS
                matrix.read(columns + first // LANES * stride + first % LANES * U32.size, block, start, words)
            if m.has("lut"):
                gather_tables(tables + half * (LANES * U64.size), self._tables_of(owner))
        skipped = (descriptor >> _SEGMENT_AT).to(U32) % 2 * _SEGMENT_ELEMENTS if m.has("lut") else 0
        with loop(idesc.n + shift, step=LANES) as first:
            group = self._as_step(columns + first // LANES * stride, idesc.b, step, widening, skipped)
            if m.has("lut"):
                look_up(group, tables, first, rows, STEP_WORDS)
            if m.has("zeros"):
                is_zeroed = self._is_zeroed(lane_ids() + first - shift)
                with loop(STEP_WORDS * widening) as word:
                    (group + word * COLUMN_BYTES).store_blend(is_zeroed, constant(0, U32.times(LANES)))
            self._unpack(self.b, group, first, idesc.b, is_b=True)
        return self.b.from_row(shift)

    def _tables_of(self, owner: TensorMemory) -> Value:
        place = self._place("lut")
        owner.require_lane(place, place.lane == 0, "the look-up tables start at lane 0")
        message = "the look-up tables start at column {}, which is not even"
        self._m.require(place.column % 2 == 0, "misaligned", message, place.column, lane=self._lane)
        cells = owner.columns(place, 2)
        owner.touch(place.column, 2, bands_at(place.lane, LANES))
        return cells
