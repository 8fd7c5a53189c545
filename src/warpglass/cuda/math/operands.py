"""The vectors and matrices that a library's call is given, as NumPy arrays of a batch, rows and columns."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from warpglass.cuda.abi import UnsupportedCall
from warpglass.runtime import pointers
from warpglass.runtime.work import Access

F16: np.dtype[Any] = np.dtype(np.float16)
BF16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
F32: np.dtype[Any] = np.dtype(np.float32)
F64: np.dtype[Any] = np.dtype(np.float64)
C64: np.dtype[Any] = np.dtype(np.complex64)
C128: np.dtype[Any] = np.dtype(np.complex128)
I8: np.dtype[Any] = np.dtype(np.int8)
U8: np.dtype[Any] = np.dtype(np.uint8)
I32: np.dtype[Any] = np.dtype(np.int32)
E4M3: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: np.dtype[Any] = np.dtype(ml_dtypes.float8_e5m2)
E8M0: np.dtype[Any] = np.dtype(ml_dtypes.float8_e8m0fnu)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
_DATA_TYPES: dict[int, np.dtype[Any]] = {
    0: F32,
    1: F64,
    2: F16,
    3: I8,
    4: C64,
    5: C128,
    8: U8,
    10: I32,
    14: BF16,
    28: E4M3,
    29: E5M2,
    33: E2M1,
}
_LARGEST = {E4M3: 448, E5M2: 57344}


def data_type(number: int) -> np.dtype[Any]:
    if number not in _DATA_TYPES:
        raise UnsupportedCall(f"cudaDataType {number}", "use a real type, or a complex one of 32 or 64 bits a part")
    return _DATA_TYPES[number]


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to compute in."""
    return dtype if dtype in (F64, C64, C128) else F64 if dtype.kind in "iu" else F32


def narrowed(values: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Integers and 8-bit floats saturate."""
    values = np.asarray(values)
    if dtype.kind in "iu" and values.dtype.kind == "f":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    elif dtype in _LARGEST:
        values = np.clip(values, -(most := _LARGEST[dtype]), most)
    return np.asarray(values.astype(dtype, copy=False))


@dataclass(frozen=True, eq=False)
class Operand:
    """`steps` count elements. With `is_indirect`, `address` is that of an array with a pointer for each of the batch.

    A scalar of the host's is `kept` as it was at the call, and as a result is written back to its `host_address`.
    """

    name: str
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, int, int]
    steps: tuple[int, int, int]
    is_indirect: bool = False
    kept: np.ndarray | None = None
    host_address: int = 0

    def __post_init__(self) -> None:
        if self.kept is not None:
            object.__setattr__(self, "address", self.kept.ctypes.data)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2] * self.dtype.itemsize

    @property
    def pointer_array(self) -> Access:
        return Access(self.address, 8 * self.shape[0], name=f"the pointers of {self.name}")

    def members(self) -> list[Operand]:
        """Each has its own address."""
        if not self.is_indirect:
            return [self]
        starts = (ctypes.c_uint64 * self.shape[0]).from_address(self.address)
        return [replace(self, address=at, shape=(1, *self.shape[1:]), is_indirect=False) for at in starts]

    def accesses(self) -> Iterator[Access]:
        for each in () if self.kept is not None or not self.size else self.members():
            start, size = each.address, each.dtype.itemsize
            axes: list[tuple[int, int]] = []
            for step, count in sorted(zip(each.steps, each.shape, strict=True), key=lambda axis: abs(axis[0])):
                stride = abs(step) * each.dtype.itemsize
                start -= stride * (count - 1) * (step < 0)
                if stride == size and not axes:
                    size *= count
                elif stride and count > 1:
                    axes.append((count, stride))
            shape, strides = zip(*reversed(axes), strict=True) if axes else ((), ())
            yield Access(start, size, shape, strides, self.name)

    def view(self) -> np.ndarray:
        size = self.dtype.itemsize
        first = np.frombuffer((ctypes.c_char * size).from_address(self.address), f"V{size}")  # type: ignore[call-overload]
        return np.lib.stride_tricks.as_strided(first, self.shape, [step * size for step in self.steps]).view(self.dtype)

    def get(self) -> np.ndarray:
        if not self.size:
            return np.zeros(self.shape, widened(self.dtype))
        views = [each.view() for each in self.members()]
        return (np.concatenate(views) if self.is_indirect else views[0]).astype(widened(self.dtype))

    def put(self, values: Any) -> None:
        values = np.broadcast_to(narrowed(values, self.dtype), self.shape)
        for index, each in enumerate(self.members() if self.size else ()):
            each.view()[...] = values[index] if self.is_indirect else values


def kept_scalar(name: str, dtype: np.dtype[Any], address: int = 0, count: int = 1) -> Operand:
    """With no address, zero."""
    content = pointers.read_bytes(address, count * dtype.itemsize) if address else bytes(count * dtype.itemsize)
    return Operand(
        name, 0, dtype, (1, count, 1), (0, 1, 0), kept=np.frombuffer(content, dtype).copy(), host_address=address
    )


def vector(name: str, address: int, dtype: np.dtype[Any], count: int = 1, batch: int = 1, stride: int = 0) -> Operand:
    return Operand(name, address, dtype, (batch, count, 1), (stride, 1, 0))


@dataclass(frozen=True, eq=False)
class Banded(Operand):
    """A column-major matrix of which only `below` and `above` diagonals are stored, as BLAS stores them.

    The other triangle is the mirror image where the matrix is symmetric or Hermitian, and zero otherwise.
    """

    below: int = 0
    above: int = 0
    storage: Literal["full", "band", "packed"] = "full"
    form: Literal["general", "symmetric", "hermitian", "unit"] = "general"

    def _columns(self) -> Iterator[tuple[tuple[slice, slice, slice], Operand]]:
        """Where each stored part of a column belongs, and that part."""
        (batch, rows, columns), pitch, is_unit = self.shape, self.steps[2], self.form == "unit"
        for index, member in enumerate(self.members() if self.size else ()):
            packed, batches = 0, slice(index, index + 1) if self.is_indirect else slice(batch)
            for j in range(columns):
                first, end = max(j - self.above, 0), min(j + self.below + 1, rows)
                offset = {"full": j * pitch, "band": j * pitch + self.above - j, "packed": packed - first}[self.storage]
                packed += end - first
                first, end = first + (is_unit and first == j), end - (is_unit and end == j + 1)
                if first < end:
                    start = member.address + (offset + first) * self.dtype.itemsize
                    column = Operand(self.name, start, self.dtype, (member.shape[0], end - first, 1), self.steps)
                    yield (batches, slice(first, end), slice(j, j + 1)), column

    def accesses(self) -> Iterator[Access]:
        return (access for _, column in self._columns() for access in column.accesses())

    def get(self) -> np.ndarray:
        dense = np.zeros(self.shape, widened(self.dtype))
        for place, column in self._columns():
            dense[place] = column.get()
        if self.form == "general":
            return dense
        diagonal: Any = (slice(None), *np.diag_indices(self.shape[1]))
        kept, mirror = dense[diagonal], dense.swapaxes(1, 2)
        if self.form != "unit":
            dense = dense + (mirror.conj() if self.form == "hermitian" else mirror)
        dense[diagonal] = {"unit": 1, "symmetric": kept, "hermitian": kept.real}[self.form]
        return dense

    def put(self, values: Any) -> None:
        dense = np.array(np.broadcast_to(values, self.shape))
        if self.form == "hermitian":
            diagonal: Any = (slice(None), *np.diag_indices(self.shape[1]))
            dense[diagonal] = dense[diagonal].real
        for place, column in self._columns():
            column.put(dense[place])
