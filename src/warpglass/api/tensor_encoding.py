"""Tensor maps from plain numbers, by the rules of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from warpglass.errors import LaunchError
from warpglass.isa.tma import layout
from warpglass.isa.tma.layout import CHUNK, ELEMENT_TYPES, Field

# Element types in the order of CUtensorMapDataType.
DRIVER_TYPES = (
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bfloat16", "float32_ftz", "tf32", "tf32_ftz"),
    *("uint4", "uint4_padded", "uint6_padded"),
)
# Each CUtensorMapSwizzle as a swizzle and its atom.
DRIVER_SWIZZLES = (*((span, CHUNK) for span in layout.SWIZZLES), *((128, atom) for atom in layout.SWIZZLE_ATOMS[1:]))
FILLS = ("zero", "nan")
_LARGEST_BOX = 228 * 1024


@dataclass(frozen=True)
class Column:
    """What an im2col copy moves: `channels` of each of `pixels`, walked between the corners of every image."""

    lower_corner: Sequence[int]
    upper_corner: Sequence[int]
    channels: int
    pixels: int
    is_wide: bool = False  # the walk keeps to W, and only W has corners


@dataclass(frozen=True)
class TensorDescription:
    """The driver's arguments. Sequences are outermost first; `strides` are in bytes and lack the innermost."""

    address: int
    element_type: str
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int] | Column
    element_strides: Sequence[int]
    interleave: int = 0
    swizzle: int = 0
    l2_promotion: int = 0
    fill: str = "zero"
    swizzle_atom: int | None = CHUNK

    def encode(self) -> bytes:
        """The map's 128 bytes, or a LaunchError where the driver would refuse."""
        _check_choices(self)
        _check_tensor(self)
        _check_box(self)
        if ELEMENT_TYPES[self.element_type].is_packed:
            _check_packed(self)
        bits = self.address
        for field, value in _fields(self):
            bits |= (value & field.mask) << field.start
        return bits.to_bytes(layout.MAP_BYTES, "little")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def row_elements(self) -> int:
        return self.box.channels if isinstance(self.box, Column) else self.box[-1]

    @property
    def box_bytes(self) -> int:
        """As the driver counts them; a copy rounds each dimension up instead."""
        if isinstance(self.box, Column):
            count = self.box.channels * self.box.pixels
        else:
            count = math.prod(extent // step for extent, step in zip(self.box, self.element_strides, strict=True))
        return count * ELEMENT_TYPES[self.element_type].shared_bits // 8


def refusal(complaint: str) -> LaunchError:
    return LaunchError(f"tensor map: {complaint}")


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise refusal(complaint)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in tuple(choices), f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}")


def _require_each(name: str, values: Sequence[int], count: int, low: int, high: int) -> None:
    require(len(values) == count, f"{name} has {len(values)} entries; give {count}, outermost first")
    for index, value in enumerate(values):
        require(low <= value <= high, f"{name}[{index}] is {value}; keep it from {low} to {high}")


def _check_choices(tensor: TensorDescription) -> None:
    require_choice("element_type", tensor.element_type, ELEMENT_TYPES)
    require_choice("interleave", tensor.interleave, layout.INTERLEAVES)
    require_choice("swizzle", tensor.swizzle, layout.SWIZZLES)
    if (atom := tensor.swizzle_atom) is None:
        raise refusal("the swizzle with an 8-byte flip is not supported; use plain 32-byte atoms")
    require_choice("swizzle_atom", atom, list(filter(None, layout.SWIZZLE_ATOMS)))
    require(atom == CHUNK or tensor.swizzle == 128, f"swizzle_atom={atom} needs swizzle=128")
    require_choice("l2_promotion", tensor.l2_promotion, layout.L2_PROMOTIONS)
    require_choice("fill", tensor.fill, FILLS)
    if tensor.fill == "nan" and not ELEMENT_TYPES[name := tensor.element_type].is_float:
        raise refusal(f"fill='nan' needs a floating-point element type of 16 bits or more, not {name}; use 'zero'")


def _check_tensor(tensor: TensorDescription) -> None:
    is_image = tensor.interleave or isinstance(tensor.box, Column)
    lowest, reason = (3, " with interleave or im2col") if is_image else (1, "")
    if not lowest <= tensor.rank <= layout.MAX_RANK:
        mend = f"reshape the tensor to between {lowest} and {layout.MAX_RANK} dimensions{reason}"
        raise refusal(f"the rank is {tensor.rank}; {mend}")
    address, is_padded = tensor.address, ELEMENT_TYPES[tensor.element_type].is_padded
    alignment = max(layout.PADDED_ALIGNMENT if is_padded else CHUNK, tensor.interleave)
    require(0 <= address < 1 << 57, f"the address {address:#x} is no global address")
    if address % alignment:
        raise refusal(f"the address {address:#x} is misaligned; start the tensor on a multiple of {alignment} bytes")
    _require_each("shape", tensor.shape, tensor.rank, 1, 1 << 32)
    _require_each("strides", tensor.strides, tensor.rank - 1, 0, (1 << 40) - 1)
    mend = f"pad the rows to a multiple of {alignment} bytes and slice them"
    for index, stride in enumerate(tensor.strides):
        require(stride % alignment == 0, f"strides[{index}] is {stride} bytes; {mend}")
    _require_each("element_strides", tensor.element_strides, tensor.rank, 1, 8)


def _check_box(tensor: TensorDescription) -> None:
    if isinstance(tensor.box, Column):
        _check_column(tensor, tensor.box)
    else:
        _require_each("box", tensor.box, tensor.rank, 1, 256)
    name = "channels" if isinstance(tensor.box, Column) else f"box[{tensor.rank - 1}]"
    bits = ELEMENT_TYPES[tensor.element_type].shared_bits
    row_bytes = tensor.row_elements * bits / 8
    row = f"{name} is {tensor.row_elements} elements, or {row_bytes:g} bytes"
    require(row_bytes % CHUNK == 0, f"{row}; make it a multiple of {CHUNK} bytes ({8 * CHUNK // bits} elements)")
    if (swizzle := tensor.swizzle) and not tensor.interleave and row_bytes > swizzle:
        raise refusal(f"{row}, more than swizzle={swizzle} spans; use at most {8 * swizzle // bits} elements")
    if (size := tensor.box_bytes) > _LARGEST_BOX:
        raise refusal(f"the box holds {size} bytes, more than an SM's shared memory; keep it within {_LARGEST_BOX}")


def _check_packed(tensor: TensorDescription) -> None:
    name, is_padded = tensor.element_type, ELEMENT_TYPES[tensor.element_type].is_padded
    require(not tensor.interleave, f"interleave is not supported with {name}")
    granule = layout.PADDED_ROW if is_padded else 2
    if tensor.shape[-1] % granule:
        raise refusal(f"a row has {tensor.shape[-1]} elements; {name} needs a multiple of {granule}")
    if is_padded and tensor.row_elements != granule:
        raise refusal(f"the box is {tensor.row_elements} elements wide; {name} needs {granule}")
    require(name != "uint4_padded" or tensor.swizzle_atom != 64, f"{name} takes a swizzle_atom of 16 or 32")


def _check_column(tensor: TensorDescription, column: Column) -> None:
    require(1 <= column.channels <= 256, f"channels is {column.channels}; keep it from 1 to 256")
    require(1 <= column.pixels <= 1024, f"pixels is {column.pixels}; keep it from 1 to 1024")
    if column.is_wide and (tensor.swizzle < 64 or tensor.interleave):
        raise refusal("wide im2col needs swizzle=64 or 128, and no interleave")
    rank = 3 if column.is_wide else tensor.rank
    reach = 1 << layout.corner_field(layout.LOWER_CORNER, rank, 0).width - 1
    _require_each("lower_corner", column.lower_corner, rank - 2, -reach, reach - 1)
    _require_each("upper_corner", column.upper_corner, rank - 2, -reach, reach - 1)
    for index, (lower, upper) in enumerate(zip(column.lower_corner, column.upper_corner, strict=True)):
        size = tensor.shape[-2 if column.is_wide else index + (2 if tensor.interleave else 1)]
        end = (size + upper + 2**31) % 2**32 - 2**31  # coordinates are signed 32-bit
        corners = f"lower_corner[{index}] = {lower} and upper_corner[{index}] = {upper}"
        require(lower < end, f"{corners} leave none of {size} pixels between them; move them apart")


def _fields(tensor: TensorDescription) -> Iterator[tuple[Field, int]]:
    element = ELEMENT_TYPES[tensor.element_type]
    yield layout.RANK_LESS_ONE, tensor.rank - 1
    yield layout.FORMAT, element.format
    yield layout.ROUNDS_TO_TF32, element.rounds_to_tf32
    yield layout.INTERLEAVE, layout.INTERLEAVES.index(tensor.interleave)
    yield layout.SWIZZLE, layout.SWIZZLES.index(tensor.swizzle)
    yield layout.SWIZZLE_ATOMICITY, layout.SWIZZLE_ATOMS.index(tensor.swizzle_atom)
    yield layout.L2_PROMOTION, layout.L2_PROMOTIONS.index(tensor.l2_promotion)
    yield layout.FILLS_NAN, FILLS.index(tensor.fill)
    yield layout.BOX_BYTES, tensor.box_bytes
    yield layout.SWIZZLE_PERIOD, 8 * tensor.swizzle or CHUNK
    yield from _less_one(layout.SIZE_LESS_ONE, tensor.shape)
    yield from _less_one(layout.ELEMENT_STRIDE_LESS_ONE, tensor.element_strides)
    for index, stride in enumerate(reversed(tensor.strides)):
        yield layout.STRIDE_LOW.of(index), stride // CHUNK
        yield layout.STRIDE_HIGH.of(index), stride // CHUNK >> layout.STRIDE_LOW.width
    if isinstance(tensor.box, Column):
        yield from _column_fields(tensor.box, tensor.rank)
    else:
        yield from _less_one(layout.BOX_LESS_ONE, tensor.box)


def _less_one(field: Field, values: Sequence[int]) -> Iterator[tuple[Field, int]]:
    return ((field.of(dimension), value - 1) for dimension, value in enumerate(reversed(values)))


def _column_fields(column: Column, rank: int) -> Iterator[tuple[Field, int]]:
    yield layout.IS_IM2COL, 1
    yield layout.IS_WIDE, column.is_wide
    yield layout.BOX_LESS_ONE, column.channels - 1
    yield layout.PIXELS_LESS_ONE, column.pixels - 1
    for field, corner in ((layout.LOWER_CORNER, column.lower_corner), (layout.UPPER_CORNER, column.upper_corner)):
        for spatial, value in enumerate(reversed(corner)):
            yield layout.corner_field(field, 3 if column.is_wide else rank, spatial), value
