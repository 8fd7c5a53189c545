"""Tensor maps over arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from warpglass.api.arrays import Buffer, as_buffer
from warpglass.api.tensor_encoding import Column, TensorDescription, refusal, require, require_choice
from warpglass.isa.tma.layout import CHUNK, ELEMENT_TYPES, INTERLEAVES


class TensorMap:
    """Describes `array` to TMA, as cuTensorMapEncodeTiled does. A kernel takes it as a CUtensorMap, by value.

    Sequences are outermost first, like the array's shape. `box` is what one copy spans, in elements, and it takes
    every `element_strides`-th of them. `swizzle`, `interleave` and `l2_promotion` count bytes. `fill` is what a load
    gives outside the array: "zero" or "nan". `element_type` overrides the array's, as "tf32" does for float32.
    An interleaved array is NC/8HWC8 or the like: its last axis is one group of channels, and `box` leaves it out.
    Blackwell adds a `swizzle_atom` of 32 or 64 bytes, and the types "uint4", "uint4_padded" and "uint6_padded", whose
    elements lie packed in an array of bytes.
    """

    def __init__(
        self,
        array: Any,
        box: Sequence[int] | Column,
        swizzle: int = 0,
        element_strides: Sequence[int] | None = None,
        fill: str = "zero",
        *,
        interleave: int = 0,
        element_type: str | None = None,
        l2_promotion: int = 0,
        swizzle_atom: int = CHUNK,
    ) -> None:
        buffer = as_buffer(array)
        shape = _shape_of(buffer, interleave)
        element_type = _element_type_of(buffer, element_type)
        if ELEMENT_TYPES[element_type].is_packed:
            shape = (*shape[:-1], shape[-1] * 8 // ELEMENT_TYPES[element_type].bits)
        steps = (1,) * len(shape) if element_strides is None else element_strides
        self.array = array
        self.description = TensorDescription(
            address=buffer.address,
            element_type=element_type,
            shape=shape,
            strides=tuple(buffer.strides[: len(shape) - 1]),
            box=box if isinstance(box, Column) else _integers("box", box),
            element_strides=_integers("element_strides", steps),
            interleave=interleave,
            swizzle=swizzle or 0,
            l2_promotion=l2_promotion,
            fill=fill,
            swizzle_atom=swizzle_atom,
        )
        self._bytes = self.description.encode()

    @classmethod
    def im2col(
        cls,
        array: Any,
        lower_corner: Sequence[int],
        upper_corner: Sequence[int],
        channels: int,
        pixels: int,
        *,
        wide: bool = False,
        **options: Any,
    ) -> TensorMap:
        """A map over NWC, NHWC or NDHWC images, as cuTensorMapEncodeIm2col makes; `options` are TensorMap's.

        A copy walks `pixels` filter positions and takes `channels` of each. In each image, the positions run from
        `lower_corner` to the last pixel plus `upper_corner`. A `wide` map, for `.im2col::w`, has corners in W alone.
        """
        corners = _integers("lower_corner", lower_corner), _integers("upper_corner", upper_corner)
        channels, pixels = _integers("channels and pixels", (channels, pixels))
        return cls(array, Column(*corners, channels, pixels, bool(wide)), **options)

    def __bytes__(self) -> bytes:
        return self._bytes

    def __repr__(self) -> str:
        return f"TensorMap({self.description})"


def _element_type_of(buffer: Buffer, override: str | None) -> str:
    """A type that TMA lacks moves as unsigned integers of its size."""
    name = override or (buffer.dtype if buffer.dtype in ELEMENT_TYPES else f"uint{8 * buffer.itemsize}")
    require_choice("element_type", name, ELEMENT_TYPES)
    if max(ELEMENT_TYPES[name].bits // 8, 1) != buffer.itemsize:
        mend = "view the array as a type of that size"
        raise refusal(f"element_type {name!r} does not fit the array's {buffer.dtype}; {mend}")
    return name


def _shape_of(buffer: Buffer, interleave: int) -> tuple[int, ...]:
    """The dimensions that the map has. It gives the innermost no stride, so that one must be dense."""
    require_choice("interleave", interleave, INTERLEAVES)
    shape, strides = tuple(buffer.shape), buffer.strides
    require(len(shape) > bool(interleave), f"the rank is {len(shape)}; give the array more dimensions")
    if shape[-1] > 1 and strides[-1] != buffer.itemsize:
        mend = "pass a contiguous or untransposed array"
        raise refusal(f"the innermost stride is {strides[-1]} bytes, not one element; {mend}")
    if interleave and (shape[-1] * buffer.itemsize != interleave or (shape[-2] > 1 and strides[-2] != interleave)):
        channels = interleave // buffer.itemsize
        raise refusal(f"interleave={interleave} needs dense groups of {channels} channels as the last axis")
    return shape[:-1] if interleave else shape


def _integers(name: str, values: Any) -> tuple[int, ...]:
    """A lone integer stands for one dimension."""
    try:
        return tuple(map(operator.index, values if hasattr(values, "__iter__") else [values]))
    except TypeError:
        raise refusal(f"{name} must be integers, not {values!r}") from None
