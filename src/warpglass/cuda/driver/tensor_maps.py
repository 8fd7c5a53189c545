"""Encoding tensor maps, as the driver does."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, TypeVar

from warpglass.api.tensor_encoding import DRIVER_SWIZZLES, DRIVER_TYPES, FILLS, Column, TensorDescription
from warpglass.cuda.abi import Int, Interface, Pointer, UInt
from warpglass.errors import LaunchError
from warpglass.isa.tma import layout
from warpglass.runtime import pointers
from warpglass.runtime.status import CudaError, Status, require

_Choice = TypeVar("_Choice")
_ADDRESS_BITS = 57


def _chosen(choices: Sequence[_Choice], index: int) -> _Choice:
    reason = f"a tensor map's option is {index}; the supported ones are below {len(choices)}"
    require(index < len(choices), reason=reason)
    return choices[index]


def _outermost_first(address: int, count: int, kind: Any = ctypes.c_uint64) -> list[int]:
    require(0 <= count <= layout.MAX_RANK, reason="a tensor map's rank is out of range")
    return pointers.read_words(address, count, kind)[::-1]


class TensorMaps(Interface):
    def _encode(self, out: int, tensor: tuple[int, ...], box: Sequence[int] | Column, options: tuple[int, ...]) -> None:
        element_type, rank, address, shape, strides = tensor
        steps, interleave, swizzle, promotion, fill = options
        require(self.gpu.spec.tma, Status.NOT_SUPPORTED, "tensor maps need compute capability 9.0 or later")
        span, atom = _chosen(DRIVER_SWIZZLES, swizzle)
        description = TensorDescription(
            address,
            _chosen(DRIVER_TYPES, element_type),
            _outermost_first(shape, rank),
            _outermost_first(strides, rank - 1),
            box,
            _outermost_first(steps, rank, ctypes.c_uint32),
            _chosen(layout.INTERLEAVES, interleave),
            span,
            _chosen(layout.L2_PROMOTIONS, promotion),
            _chosen(FILLS, fill),
            atom,
        )
        try:
            pointers.write(out, description.encode())
        except LaunchError as error:
            raise CudaError(Status.INVALID_VALUE, str(error)) from None

    def cuTensorMapEncodeTiled(
        self, out: Pointer, element_type: UInt, rank: UInt, address: Pointer, shape: Pointer, strides: Pointer,
        box: Pointer, steps: Pointer, interleave: UInt, swizzle: UInt, promotion: UInt, fill: UInt,
    ) -> None:  # fmt: skip
        tensor, options = (element_type, rank, address, shape, strides), (steps, interleave, swizzle, promotion, fill)
        self._encode(out, tensor, _outermost_first(box, rank, ctypes.c_uint32), options)

    def cuTensorMapEncodeIm2col(
        self, out: Pointer, element_type: UInt, rank: UInt, address: Pointer, shape: Pointer, strides: Pointer,
        lower: Pointer, upper: Pointer, channels: UInt, pixels: UInt,
        steps: Pointer, interleave: UInt, swizzle: UInt, promotion: UInt, fill: UInt,
    ) -> None:  # fmt: skip
        tensor, options = (element_type, rank, address, shape, strides), (steps, interleave, swizzle, promotion, fill)
        low, high = (_outermost_first(corner, rank - 2, ctypes.c_int32) for corner in (lower, upper))
        self._encode(out, tensor, Column(low, high, channels, pixels), options)

    def cuTensorMapEncodeIm2colWide(
        self, out: Pointer, element_type: UInt, rank: UInt, address: Pointer, shape: Pointer, strides: Pointer,
        lower: Int, upper: Int, channels: UInt, pixels: UInt,
        steps: Pointer, interleave: UInt, mode: UInt, swizzle: UInt, promotion: UInt, fill: UInt,
    ) -> None:  # fmt: skip
        tensor, options = (element_type, rank, address, shape, strides), (steps, interleave, swizzle, promotion, fill)
        column = Column([lower], [upper], channels, _chosen((pixels, 128), mode), True)
        self._encode(out, tensor, column, options)

    def cuTensorMapReplaceAddress(self, tensor_map: Pointer, address: Pointer) -> None:
        require(address % layout.CHUNK == 0 and 0 < address < 1 << _ADDRESS_BITS)
        pointers.write_word(tensor_map, address)
