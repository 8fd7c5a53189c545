"""Matrices in shared memory, read eight rows at a time into Tensor Memory's columns; tcgen05.cp and tcgen05.shift."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from warpglass.codegen.flow import Variable, loop, otherwise, scratch, spill, when
from warpglass.codegen.ops import concatenate, maximum, minimum, select
from warpglass.codegen.routine import routine
from warpglass.codegen.types import PTR, U8, U32, U64
from warpglass.codegen.value import Value, as_value, constant, vector
from warpglass.isa.machine import LANES, RANK_SHIFT, Access, Machine
from warpglass.isa.matrix.descriptor import Descriptor, core_words
from warpglass.isa.matrix.layouts import COLUMN_BYTES, ROW_BYTES, ROWS
from warpglass.isa.memory import each_issuer
from warpglass.isa.registry import Form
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
    each_tensor_memory,
    shift_down,
    tcgen05,
)

_READ = Access("shared::cluster", proxy="async")
_WIDE_ATOMS_AT, _ABSOLUTE_AT = 61, 52
_WIDEST_SWIZZLE = 2
_RUBIN_ADDRESS_BITS = 1 << 14 | 1 << 30
_WIDE_ROWS, _WIDE_PITCH = 4, 128
_CORE_WORDS = ROW_BYTES // U32.size
WHOLE = 8  # the packing of elements that need no decompression

_MULTICASTS = {"64x128b": ("warpx2::02_13", "warpx2::01_23"), "32x128b": ("warpx4",)}
_PACKINGS = {"b6x16_p32": 6, "b4x16_p64": 4}
_SHIFTED_COLUMNS = 8


class _Descriptor(Descriptor):
    """wgmma's, with one more bit of address. A transposed 32-bit matrix has a swizzle of its own, of 32-byte atoms."""

    reader, address_mask = "tcgen05", 0x7FFF

    def __init__(self, bits: Value, transposed_bits: int) -> None:
        self._is_wide = transposed_bits == 32
        super().__init__(bits & (1 << 62) - 1 | 1 << 62 if self._is_wide else bits, bool(transposed_bits))
        if self._is_wide:
            rows = vector(range(ROWS), U32)
            self.row_steps = rows % _WIDE_ROWS * _WIDE_PITCH + rows // _WIDE_ROWS * self.stride
            self.stride *= ROWS // _WIDE_ROWS

    def swizzled(self, plain: Value) -> Value:
        return plain ^ ((plain >> 7) - self.base_offset << 5 & 0x60) if self._is_wide else super().swizzled(plain)


@routine(PTR, PTR, U32)
def _decompress(containers: Value, packed: Value, bits: Value) -> None:
    """Sixteen elements of 4 or 6 bits, each to a byte. The sign goes to bit 5."""
    for half in range(2):
        word = (packed + bits * half).load(U64)
        codes = (word >> (vector(range(8), U32) * bits).to(U64)).to(U32) & (1 << bits) - 1
        containers.store((codes << 6 - bits).to(U8), half)


def _row_of(shared: Value, offset: Value, packing: Value) -> Value:
    row, containers = Variable(shared + offset), scratch(ROW_BYTES)
    with when(packing != WHOLE, likely=False):
        _decompress(containers, row.get(), packing)
        row.set(containers)
    return row.get()


def _core(matrix: _Descriptor, shared: Value, block: Value, chunk: Value, packing: Value | None) -> list[Value]:
    offsets = spill(matrix.rows(block, chunk))
    found = [offsets.load(U32, row) for row in range(ROWS)]
    return [shared + offset if packing is None else _row_of(shared, offset, packing) for offset in found]


def _words_per_core(transposed_bits: int) -> int:
    return transposed_bits * ROWS // 32 if transposed_bits else _CORE_WORDS


@routine(PTR, PTR, U64, U32, U32, U32, U32)
def _read_rows(
    columns: Value, shared: Value, descriptor: Value, block: Value, first: Value, words: Value, packing: Value,
    *, transposed_bits: int, may_be_packed: bool,
) -> None:  # fmt: skip
    matrix, count = _Descriptor(descriptor, transposed_bits), _words_per_core(transposed_bits)
    with loop(words, step=count) as word:

        def core(along: Value) -> list[Value]:
            return _core(matrix, shared, along, (first + word) // count, packing if may_be_packed else None)

        if transposed_bits == 32:
            halves = zip(core(block * 2), core(block * 2 + 1), strict=True)
            found = [concatenate([row.load(U32.times(_CORE_WORDS)) for row in pair]) for pair in halves]
        elif transposed_bits == 8:
            found = core_words(core(block // 2), transposed_bits, block % 2)
        else:
            found = core_words(core(block), transposed_bits)
        for index, column in enumerate(found):
            (columns + (word + index) * COLUMN_BYTES).store(column)


@dataclass(frozen=True)
class Layout:
    """How a matrix's elements lie. `packing` is the bits of each of the 16 that a padded row of 16 bytes holds."""

    element_bits: int = 8
    is_transposed: Value | None = None
    packing: Value | None = None


class SharedMatrix:
    """`blocks` of eight rows, each row of so many `words`, in the shared memory of a Tensor Memory's block."""

    def __init__(
        self, tmem: TensorMemory, name: str, descriptor: Value, blocks: Value, words: Value, layout: Layout
    ) -> None:
        m = tmem.m
        self._tmem, self._name, self._layout = tmem, name, layout
        self._descriptor = descriptor if m.capability == RUBIN else descriptor & ~_RUBIN_ADDRESS_BITS
        self._shared = m.shared_of(tmem.rank)
        self._rest: tuple[Value, Value] | None = None
        if m.capability in K_96_CAPABILITIES:
            self._rest = split, rest = self._cut_at_line_end(words)
            with when(split < words, likely=False):
                self._check(rest, 0, blocks, words - split)
            words = split
        else:
            problem = f"the leading dimension stride mode of matrix {name} is absolute, which needs a B300 or Rubin"
            m.require(descriptor >> _ABSOLUTE_AT & 1 == 0, "trap", problem, lane=tmem.lane)
        self._in_each_orientation(lambda bits: self._check(self._descriptor, bits, blocks, words))

    def _cut_at_line_end(self, words: Value) -> tuple[Value, Value]:
        """In absolute mode, a row that crosses 128 bytes goes on at the address in the leading dimension's field.

        Gives the words before that, and the descriptor of the others.
        """
        bits, is_transposed = self._descriptor, self._layout.is_transposed
        is_absolute = bits >> _ABSOLUTE_AT & 1 != 0
        is_fit = (bits >> _WIDE_ATOMS_AT == _WIDEST_SWIZZLE) & (bits >> 49 & 7 == 0)
        problem = f"an absolute leading dimension needs matrix {self._name} K-major, in the plain 128-byte swizzle"
        is_fit = is_fit if is_transposed is None else is_fit & ~is_transposed
        self._tmem.m.require(~is_absolute | is_fit, "trap", problem, lane=self._tmem.lane)
        room = (_WIDE_PITCH - (bits.to(U32) << 4) % _WIDE_PITCH) // U32.size
        mask = _Descriptor.address_mask
        return select(is_absolute, minimum(room, words), words), bits & ~mask | bits >> 16 & mask

    def _in_each_orientation(self, act: Callable[[int], object]) -> None:
        if self._layout.is_transposed is None:
            act(0)
            return
        with when(self._layout.is_transposed):
            act(self._layout.element_bits)
        with otherwise():
            act(0)

    def _check(self, descriptor: Value, transposed_bits: int, blocks: Value, words: Value) -> None:
        m, lane, mode = self._tmem.m, self._tmem.lane, descriptor >> _WIDE_ATOMS_AT
        rule = "1, as the matrix is transposed and has 32-bit elements" if transposed_bits == 32 else "0, 2, 4 or 6"
        problem = f"the swizzling mode in the descriptor of matrix {self._name} is {{}}, but it must be {rule}"
        m.require(mode == 1 if transposed_bits == 32 else mode & 1 == 0, "trap", problem, mode, lane=lane)
        matrix, chunks = _Descriptor(descriptor, transposed_bits), words // _words_per_core(transposed_bits)
        cores = (blocks * transposed_bits + 15) // 16 if transposed_bits else blocks
        matrix.check(m, self._name, cores, chunks)
        if m.observed:
            with loop(cores) as core, loop(chunks) as chunk:
                rows = spill(matrix.rows(core, chunk) | self._tmem.rank << RANK_SHIFT)
                with loop(ROWS) as row:
                    m.touch(_READ, rows.load(U32, row), ROW_BYTES, lane)

    def read(self, columns: Value, block: Value, first: Value | int, words: Value | int) -> None:
        """Some words of a block's rows, to eight lanes of consecutive columns."""
        if self._rest:
            (split, rest), first, end = self._rest, as_value(first, U32), as_value(first + words, U32)
            later = maximum(first, split)
            with when(later < end, likely=False):
                self._read(rest, columns + (later - first) * COLUMN_BYTES, block, later - split, end - later)
            words = minimum(end, later) - first
        self._read(self._descriptor, columns, block, first, words)

    def _read(self, descriptor: Value, columns: Value, block: Value, first: Value | int, words: Value | int) -> None:
        packing = self._layout.packing
        arguments = columns, self._shared, descriptor, block, first, words, WHOLE if packing is None else packing
        is_packed = packing is not None
        self._in_each_orientation(lambda bits: _read_rows(*arguments, transposed_bits=bits, may_be_packed=is_packed))


INDEX_BITS = 3  # of an element that is looked up
_COLUMN = U32.times(LANES)


@routine(PTR, PTR, U32, U32, U32)
def expand(to: Value, packed: Value, first: Value, words: Value, bits: Value) -> None:
    """Widens Rubin's unpadded elements from the `first` on, to `words` columns. Each one's top bit goes to bit 5."""
    with loop(words) as word:
        start = (first + 4 * word) * bits
        low, high = (packed.load(_COLUMN, at // 32).to(U64) for at in (start, start + 4 * bits - 1))
        four = ((low | high << 32) >> (start % 32).to(U64)).to(U32)
        codes = [(four >> index * bits & (1 << bits) - 1) << 6 - bits + 8 * index for index in range(4)]
        to.store(codes[0] | codes[1] | codes[2] | codes[3], word)


@routine(PTR, PTR, U32, U32, U32)
def look_up(columns: Value, tables: Value, first_row: Value, rows: Value, words: Value) -> None:
    """Replaces the expanded indices of 32 rows by their values. Each eight rows have eight values, in a lane of
    `tables`, and each block has tables for its own `rows`: those of the second block come 32 lanes after the first's.
    """
    row, values = vector(range(LANES), U32) + first_row, constant(0, U64.times(LANES))
    table = row // rows * LANES + row % rows // ROWS
    for lane in range(0, LANES, ROWS):
        entry = tables.load(U64, table.lane(lane) % (2 * LANES))
        values |= vector([-(lane <= each < lane + ROWS) % (1 << 64) for each in range(LANES)], U64) & entry
    with loop(words) as word:
        indices, found = columns.load(_COLUMN, word) >> 6 - INDEX_BITS, constant(0, _COLUMN)
        for shift in range(0, 32, 8):
            found |= ((values >> ((indices >> shift & 7) * 8).to(U64)).to(U32) & 0xFF) << shift
        columns.store(found, word)


def gather_tables(to: Value, columns: Value) -> None:
    """From two columns of a block's first 32 lanes."""
    to.store(columns.load(_COLUMN).to(U64) | (columns + COLUMN_BYTES).load(_COLUMN).to(U64) << 32)


def _source_quadrant(f: Form, quadrant: Value) -> Value:
    return {"": quadrant, "warpx2::02_13": quadrant % 2, "warpx2::01_23": quadrant // 2, "warpx4": quadrant & 0}[f.cast]


def _copy_to_each_quadrant(matrix: SharedMatrix, cells: Value, words: int) -> None:
    """Four rows, each to one lane of a quadrant."""
    rows = scratch(words * COLUMN_BYTES)
    matrix.read(rows, constant(0, U32), 0, words)
    with loop(QUADRANTS) as quadrant, loop(words) as word:
        column = word * COLUMN_BYTES
        (cells + quadrant * QUADRANT_BYTES + column).store((rows + column).load(U32, quadrant))


@tcgen05(
    "tcgen05.cp.<group>.<shape>.<cast>?.b8x16?.<packing>?",
    "[taddr], descriptor:b64",
    valid=lambda f: f.cast in _MULTICASTS.get(f.shape, ("",)) and bool(f.b8x16) == bool(f.packing),
    shape="128x256b 4x256b 128x128b 64x128b 32x128b",
    cast="warpx2::02_13 warpx2::01_23 warpx4",
    packing=" ".join(_PACKINGS),
)
def copy(m: Machine, f: Form) -> None:
    rows, bits = map(int, f.shape.removesuffix("b").split("x"))
    words, layout = bits // 32, Layout(packing=constant(_PACKINGS[f.packing], U32) if f.packing else None)
    with each_issuer(m, "tcgen05") as lane, each_tensor_memory(m, f, lane) as tmem:
        place, blocks = TmemAddress.of("taddr", m.lane_address("taddr", lane)), constant(-(-rows // ROWS), U32)
        last = LANES - 1 if rows == QUADRANTS else 0
        tmem.require_lane(place, place.lane <= last, f"a copy of .{f.shape} starts at lane {last} at most")
        cells = tmem.columns(place, words) + place.lane * U32.size
        matrix = SharedMatrix(tmem, "s-desc", m.scalar("descriptor", lane), blocks, constant(words, U32), layout)
        bands = (ALTERNATE_BANDS << place.lane // BAND_LANES) if rows == QUADRANTS else ALL_BANDS
        tmem.touch(place.column, words, bands, write=True)
        if rows == QUADRANTS:
            _copy_to_each_quadrant(matrix, cells, words)
        else:
            with loop(QUADRANTS) as quadrant, loop(LANES, step=ROWS) as first:
                block = (_source_quadrant(f, quadrant) * LANES + first) // ROWS
                matrix.read(cells + quadrant * QUADRANT_BYTES + first * U32.size, block, 0, words)


@tcgen05("tcgen05.shift.<group>.down", "[taddr]", since="sm_100a sm_103a sm_107a sm_110a")
def shift(m: Machine, f: Form) -> None:
    with each_issuer(m, "tcgen05") as lane, each_tensor_memory(m, f, lane) as tmem:
        place = TmemAddress.of("taddr", m.lane_address("taddr", lane))
        tmem.require_lane(place, place.lane & ~((QUADRANTS - 1) * LANES) == 0, "a shift starts at 0, 32, 64 or 96")
        cells = tmem.columns(place, _SHIFTED_COLUMNS) + place.lane // LANES * QUADRANT_BYTES
        tmem.touch(place.column, _SHIFTED_COLUMNS, bands_at(place.lane, LANES), write=True)
        shift_down(cells, _SHIFTED_COLUMNS)
