"""The box of a tensor copy: its rows in global memory, and their swizzled places one after another in shared memory.

A row is the box's innermost dimension, or a pixel's channels. With an interleaved layout it is one group of channels,
and the dimensions, innermost first, are W, H, D, the groups and N rather than C, W, H, D and N.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from warpglass.codegen.floats import narrow
from warpglass.codegen.flow import Variable, leave, loop, otherwise, region, scratch, spill, when
from warpglass.codegen.ops import clamp, concatenate, copy_bytes, maximum, select
from warpglass.codegen.routine import routine
from warpglass.codegen.types import F32, PTR, S64, U16, U32, U64, U128, Type
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import Access, Machine
from warpglass.isa.tma import layout
from warpglass.isa.tma.bulk import GLOBAL, TO_GLOBAL, fold
from warpglass.isa.tma.layout import CHUNK, ELEMENT_TYPES
from warpglass.isa.tma.tensor_map import TensorMap

_ZERO, _ONE, _ENDLESS = (constant(number, S64) for number in (0, 1, 1 << 62))
_RUNS, _RUN_PIXELS = 4, 32
_LONGEST_ROW = 256 * 8
_LINE = 128
_NAN_FILL = 0x7FF7  # repeated, whatever the element's size

_PTX_TYPES = {
    "uint32": "u32",
    "int32": "s32",
    "uint64": "u64",
    "int64": "s64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float32_ftz": "f32",
    "float64": "f64",
}
# The element types that the hardware takes for each operation. It has f64 addition, which the manual leaves out.
TENSOR_TYPES: dict[str, Iterable[str]] = {
    "add": [name for name in _PTX_TYPES if name != "int64"],
    **dict.fromkeys(["min", "max"], ("uint32", "int32", "uint64", "int64", "float16", "bfloat16")),
    **dict.fromkeys(["inc", "dec"], ("uint32",)),
    **dict.fromkeys(["and", "or", "xor"], ("uint32", "int32", "uint64")),
}


class Axis(NamedTuple):
    """One digit of an odometer: it goes from `start` by `step`, and on reaching `limit` carries and `restart`s."""

    start: Value
    restart: Value
    limit: Value
    step: Value = _ONE
    offset: Value = _ZERO  # added to the position, to give the coordinate

    @staticmethod
    def fixed(at: Value) -> Axis:
        return Axis(at, at, at)

    def unless(self, condition: Value, other: Axis) -> Axis:
        return Axis(*(select(condition, *pair) for pair in zip(other, self, strict=True)))


class Walk:
    """Within the tensor, a row has its bytes from `lead` to `end`; the others lie beyond the innermost dimension."""

    def __init__(self, map: TensorMap, axes: Sequence[Axis], rows: Value) -> None:
        self.map, self.axes, self.rows = map, axes, rows
        plain, first = ~map.is_interleaved, map.span(axes[0].start)
        self.row_bytes = select(plain, map.span(map.box[0]), map.interleave)
        self.pitch = select(plain, maximum(map.box[0] * map.shared_bits >> 3, map.swizzle_span), self.row_bytes)
        self.lead = select(plain, clamp(-first, 0, self.row_bytes), 0)
        remaining = map.span(map.sizes[0]) - first
        self.end = select(plain, clamp(remaining, self.lead, self.row_bytes), self.row_bytes)
        self._check_row(select(plain, first, 0))

    def _check_row(self, first: Value) -> None:
        map, span = self.map, self.map.swizzle_span
        problem = "the tensor map's innermost box dimension is {} bytes, which is not a multiple of 16"
        map.require(self.row_bytes & CHUNK - 1 == 0, problem, self.row_bytes)
        problem = "the tensor map's innermost box dimension is {} bytes, more than its swizzle of {} bytes spans"
        map.require(map.is_interleaved | (span == CHUNK) | (self.row_bytes <= span), problem, self.row_bytes, span)
        problem = "the innermost coordinate {} is {} bytes into the tensor's row, which is not a multiple of 16"
        map.require(first & CHUNK - 1 == 0, problem, self.axes[0].start, first, kind="misaligned")
        if map.has_packed_types:
            problem = "the innermost coordinate is {}; the tensor map's packed type needs a multiple of {}"
            is_aligned = ~map.is_packed | (self.axes[0].start & map.granule - 1 == 0)
            map.require(is_aligned, problem, self.axes[0].start, map.granule, kind="misaligned")

    @property
    def bytes_moved(self) -> Value:
        """As an mbarrier counts them: without a padded type's gaps."""
        return self.rows * self.row_bytes

    @property
    def shared_bytes(self) -> Value:
        span = self.map.swizzle_span
        return (self.rows * self.pitch + span - 1) & -span

    @property
    def tensor_bytes(self) -> Value:
        """From the tensor's first byte to its last, or more than any allocation has."""
        map = self.map
        outer = zip(map.sizes[1:], map.strides, strict=True)
        total = sum(((size - 1).to(U128) * stride.to(U128) for size, stride in outer), map.span(map.sizes[0]).to(U128))
        return select(total >> 62 == 0, total.to(U64), _ENDLESS.unsigned)

    @contextmanager
    def each_row(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each row's number, its global address (modulo 2^64, as on the hardware) and whether it touches the tensor."""
        positions = [Variable(axis.start) for axis in self.axes]
        with loop(self.rows) as row:
            coordinates = [position.get() + axis.offset for position, axis in zip(positions, self.axes, strict=True)]
            yield row, *self._place(coordinates)
            with region() as carrying:
                for position, axis in zip(positions, self.axes, strict=True):
                    position.set(position.get() + axis.step)
                    carrying.leave_if(position.get() < axis.limit)
                    position.set(axis.restart)

    def _place(self, coordinates: Sequence[Value]) -> tuple[Value, Value]:
        map = self.map
        inside = [at.unsigned < size for at, size in zip(coordinates, map.sizes, strict=True)]
        inside[0] = select(map.is_interleaved, inside[0], self.lead < self.end)
        outer = zip(coordinates[1:], map.strides, strict=True)
        address = sum((at * stride for at, stride in outer), map.address + map.span(coordinates[0]))
        return address.unsigned, functools.reduce(operator.and_, inside)


class FourRows(Walk):
    """`.tile::gather4` and `.tile::scatter4`: the coordinates are a column and then four rows."""

    def __init__(self, map: TensorMap, coordinates: Sequence[Value]) -> None:
        problem = "gather4 and scatter4 need a tensor map whose box is one row high, not {}"
        map.require(map.box[1] == 1, problem, map.box[1])
        self._chosen = spill(concatenate(coordinates[1:]))
        super().__init__(map, [Axis.fixed(coordinates[0])], constant(4, S64))

    @contextmanager
    def each_row(self) -> Iterator[tuple[Value, Value, Value]]:
        with loop(self.rows) as row:
            yield row, *self._place([self.axes[0].start, self._chosen.load(S64, row)])


class WideColumn(Walk):
    """`.im2col::w`: along W alone, and on to the same row of the next image. `halo` more pixels follow the column.

    A column that `is_fixed` has four runs of 32 pixels. The first halo pixel of each run follows, then each second one.
    """

    def __init__(
        self, map: TensorMap, coordinates: Sequence[Value], halo: Value, offset: Value, is_fixed: bool
    ) -> None:
        most = _RUN_PIXELS if is_fixed else 512
        problem = f"wHalo is {{}} and wOffset {{}}; keep them below {most} and 32"
        map.require((halo < most) & (offset < 32), problem, halo, offset)
        map.require((map.swizzle_span > CHUNK) & ~map.is_interleaved, "wide im2col needs a swizzle, and no interleave")
        self._lower, self._limit = map.corner(layout.LOWER_CORNER, 0), map.sizes[1] + map.corner(layout.UPPER_CORNER, 0)
        problem = "the W coordinate {} is beyond the tensor map's corners, which allow {} to {}"
        is_within = maximum(coordinates[1], self._lower) < self._limit
        map.require(is_within, problem, coordinates[1], self._lower, self._limit - 1)
        self._coordinates, self._offset, self._is_fixed = coordinates, offset, is_fixed
        rows = _RUNS * (_RUN_PIXELS + halo) if is_fixed else map[layout.PIXELS_LESS_ONE] + 1 + halo
        super().__init__(map, [Axis.fixed(coordinates[0])], rows)

    @contextmanager
    def each_row(self) -> Iterator[tuple[Value, Value, Value]]:
        (channel, start, *fixed, image), step = self._coordinates, self.map.steps[1]
        first_pixels, pixels = ((self._limit - at + step - 1) // step for at in (start, self._lower))
        with loop(self.rows) as row:
            index, beyond = row, row - _RUNS * _RUN_PIXELS
            if self._is_fixed:
                index = select(beyond < 0, row, (beyond % _RUNS + 1) * _RUN_PIXELS + beyond // _RUNS)
            later = index - first_pixels
            w = select(later < 0, start + index * step, self._lower + later % pixels * step)
            n = image + select(later < 0, 0, (later // pixels + 1) * self.map.steps[-1])
            yield row, *self._place([channel, w + self._offset, *fixed, n])


def tile_walk(map: TensorMap, coordinates: Sequence[Value]) -> Walk:
    extents = [select(map.is_interleaved, map.box[0], 1), *map.box[1:]]
    if map.rank >= 3:  # an interleaved copy takes one group of channels, whatever its box says
        extents[-2] = select(map.is_interleaved, 1, extents[-2])
    axes = [Axis(at, at, at + extent, step) for at, extent, step in zip(coordinates, extents, map.steps, strict=True)]
    counts = [((n + step - 1).to(U32) // step.to(U32)).to(S64) for n, step in zip(extents, map.steps, strict=True)]
    return Walk(map, axes, functools.reduce(operator.mul, counts))


def im2col_walk(map: TensorMap, coordinates: Sequence[Value], offsets: Sequence[Value] | None) -> Walk:
    """A store has no `offsets`."""
    spatial = [_spatial_axis(map, index, coordinates, offsets) for index in range(map.rank - 2)]
    channels = Axis.fixed(select(map.is_interleaved, coordinates[-2], coordinates[0]))
    orders = zip([channels, *spatial], [*spatial, channels], strict=True)
    axes = [plain.unless(map.is_interleaved, interleaved) for plain, interleaved in orders]
    images = Axis(coordinates[-1], _ZERO, _ENDLESS, map.steps[-1])
    return Walk(map, [*axes, images], map[layout.PIXELS_LESS_ONE] + 1)


def _spatial_axis(map: TensorMap, index: int, coordinates: Sequence[Value], offsets: Sequence[Value] | None) -> Axis:
    start, size, step = (
        select(map.is_interleaved, of[index], of[index + 1]) for of in (coordinates, map.sizes, map.steps)
    )
    lower, upper, name = map.corner(layout.LOWER_CORNER, index), map.corner(layout.UPPER_CORNER, index), "WHD"[index]
    problem = f"the {name} coordinate {{}} is outside the tensor map's corners, which allow {{}} to {{}}"
    map.require((start >= lower) & (start < size + upper), problem, start, lower, size + upper - 1)
    axis = Axis(start, lower, size + upper, step)
    if offsets is None:
        problem = f"an im2col store must stay within the tensor, but the map's {name} corners are {{}} and {{}}"
        map.require((lower >= 0) & (upper <= 0), problem, lower, upper)
        return axis
    most = layout.corner_field(layout.LOWER_CORNER, map.rank, index).mask
    map.require(offsets[index] <= most, f"the im2col offset in {name} is {{}}; it may be 0 to {most}", offsets[index])
    return axis._replace(offset=offsets[index])


@routine(S64, U128, U128, returns=U128)
def _fold_as(format: Value, old: Value, operand: Value, *, operation: str) -> Value:
    for name in TENSOR_TYPES[operation]:
        with when(format == ELEMENT_TYPES[name].format):
            leave(fold(operation, _PTX_TYPES[name], old, operand, flushes=name.endswith("ftz")))
    return old


class TensorReduction:
    """Reduces into global memory by a tensor map's element type, which is known only at run time."""

    def __init__(self, m: Machine, operation: str, format: Value, element_size: Value) -> None:
        self._machine, self._operation, self._format, self._element_size = m, operation, format, element_size

    def put(self, to: Value, source: Value, piece: Type = U128) -> None:
        operand = source.load(piece).to(U128)

        def update(old: Value) -> Value:
            return _fold_as(self._format, old.to(U128), operand, operation=self._operation).to(piece)

        self._machine.atomic(TO_GLOBAL, to, piece, update)

    def put_part(self, to: Value, source: Value, size: Value) -> None:
        for element in (U16, U32, U64):
            with when(self._element_size == element.size), loop(size, step=element.size) as offset:
                self.put(to + offset, source + offset, element)


class Box:
    """A walk, and the shared memory that holds its rows."""

    def __init__(self, m: Machine, lane: Value, walk: Walk, access: Access, address: Value, *, loads: bool) -> None:
        self._machine, self._lane, self._walk, self._loads = m, lane, walk, loads
        what = "the box's shared destination" if loads else "the box's shared source"
        self._shared = m.locate(access, address, walk.shared_bytes, lane, align=_LINE, write=loads, what=what)
        self._first_line = address.signed // _LINE
        self._is_checked = m.reaches(walk.map.address.unsigned, walk.tensor_bytes, write=not loads)

    def _chunks(self, row: Value) -> Callable[[Value | int], Value]:
        """Where a row has each chunk. The swizzle goes by the shared address, not by the place in the box."""
        start = row * self._walk.pitch
        twist = (self._first_line + (start >> 7)) * self._walk.map.swizzle_atom & self._walk.map.swizzle_span - 1
        return lambda offset: self._shared + ((start + offset) ^ twist)

    def _check(self, address: Value) -> None:
        """A map may describe more than its allocation holds, so long as no copy touches the excess."""
        walk = self._walk
        with when(~self._is_checked, likely=False):
            what = "a row of the tensor (see its map's global address, dimensions and strides)"
            start, size = address + walk.lead, walk.end - walk.lead
            self._machine.locate(GLOBAL, start, size, self._lane, write=not self._loads, what=what, quiet=True)
        self._machine.touch(GLOBAL, address + walk.lead, walk.end - walk.lead, self._lane, write=not self._loads)

    def load(self) -> None:
        walk, staged = self._walk, scratch(_LONGEST_ROW)
        fill, rounds = walk.map[layout.FILLS_NAN] * _NAN_FILL, walk.map[layout.ROUNDS_TO_TF32]
        is_verbatim = (walk.end - walk.lead == walk.row_bytes) & (rounds == 0)
        with walk.each_row() as (row, address, inside):
            source = Variable(address.to(PTR))
            with when(inside):
                self._check(address)
            with when(~(inside & is_verbatim), likely=False):
                end = select(inside, walk.end, walk.lead)
                _stage_row(staged, source.get(), walk.lead, end, walk.row_bytes, fill, rounds)
                source.set(staged)
            self._copy(row, source.get(), walk.row_bytes)

    def store(self) -> None:
        with self._each_stored_row(copy_bytes) as (row, to, size):
            self._copy(row, to, size)

    def reduce(self, reduction: TensorReduction) -> None:
        with self._each_stored_row(reduction.put_part) as (row, to, size):
            chunk = self._chunks(row)
            with loop(size, step=CHUNK) as offset:
                reduction.put(to + offset, chunk(offset))

    @contextmanager
    def _each_stored_row(self, put_part: Callable[[Value, Value, Value], None]) -> Iterator[tuple[Value, Value, Value]]:
        """Each row's number, its destination and how many bytes of whole chunks go there.

        The hardware clips to whole chunks, so it writes past a ragged edge. Where the allocation ends within that
        last chunk, `put_part` gets the tensor's share of it instead.
        """
        walk = self._walk
        whole = walk.end & -CHUNK
        with walk.each_row() as (row, address, inside), when(inside):
            self._check(address)
            size = Variable(whole)
            with when(whole != walk.end, likely=False):
                with when(self._machine.reaches(address + whole, constant(CHUNK, S64), write=True)):
                    size.set(whole + CHUNK)
                with otherwise():
                    put_part(address.to(PTR) + whole, self._chunks(row)(whole), walk.end - whole)
            yield row, address.to(PTR), size.get()

    def _copy(self, row: Value, unswizzled: Value, size: Value) -> None:
        """Between a row in shared memory and consecutive bytes, in the copy's direction."""
        chunk = self._chunks(row)

        def move(offset: Value | int, size: Value | int = CHUNK) -> None:
            ends = chunk(offset), unswizzled + offset
            to, source = ends if self._loads else ends[::-1]
            self._machine.copy(to, source, size)

        with region() as copied:
            if self._walk.map.has_packed_types:
                with when(self._walk.map.is_padded, likely=False):
                    self._copy_padded(chunk, unswizzled)
                    copied.leave()
            with when(size == _LINE, likely=True):
                for offset in range(0, _LINE, CHUNK):
                    move(offset)
                copied.leave()
            with when(size > _LINE):  # too long to be swizzled
                move(0, size)
                copied.leave()
            with loop(size, step=CHUNK) as at:
                move(at)

    def _copy_padded(self, chunk: Callable[[Value], Value], packed: Value) -> None:
        """A load leaves each chunk's gap as it was. A store finds a 6-bit element in each byte."""
        size = self._walk.map.span(constant(CHUNK, S64))
        with loop(constant(layout.PADDED_ROW // CHUNK, S64)) as group:
            if self._loads:
                copy_bytes(chunk(group * CHUNK), packed + group * size, size)
            else:
                spread = chunk(group * CHUNK).load(U128)
                elements = [(spread >> 8 * n & 0x3F) << 6 * n for n in range(CHUNK)]
                copy_bytes(packed + group * size, spill(functools.reduce(operator.or_, elements)), size)


@routine(PTR, PTR, S64, S64, S64, S64, S64)
def _stage_row(staged: Value, source: Value, lead: Value, end: Value, size: Value, fill: Value, rounds: Value) -> None:
    """A row as shared memory gets it: the source's bytes from `lead` to `end`, and the fill around them."""
    with loop(size, step=CHUNK) as offset:
        (staged + offset).store(fill.to(U16).spread(CHUNK // U16.size))
    copy_bytes(staged + lead, source + lead, end - lead)
    with when(rounds != 0), loop(end, lead, F32.size) as offset:
        (staged + offset).store(narrow((staged + offset).load(F32), "tf32"))
