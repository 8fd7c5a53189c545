"""cuBLAS's handle, its statuses, and the calls that compute nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from warpglass.cuda.abi import Int, Pointer
from warpglass.cuda.math import routines
from warpglass.cuda.math.operands import Operand, kept_scalar, vector
from warpglass.cuda.math.routines import Library
from warpglass.cuda.runtime import devices
from warpglass.cuda.runtime.copies import INFERRED, Transfers, export_transfer
from warpglass.runtime import pointers
from warpglass.runtime.transfers import Copy

_VERSION = (13, 1, 0)


class Blas(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    MAPPING_ERROR = 11
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15
    LICENSE_ERROR = 16


@dataclass(eq=False)
class Handle:
    stream: int = 0
    modes: dict[str, int] = field(default_factory=dict)

    bad_handle = Blas.NOT_INITIALIZED

    def scalar(self, name: str, address: int, dtype: np.dtype[Any], count: int = 1) -> Operand:
        """On the host or on the device, as the pointer mode says."""
        if self.modes.get("PointerMode_v2"):
            return vector(name, address, dtype, count)
        return kept_scalar(name, dtype, address, count)


demand = partial(routines.demand, status=Blas.INVALID_VALUE)


class Cublas(Library):
    cuda_failure = Blas.EXECUTION_FAILED

    def cublasCreate_v2(self, out: Pointer) -> None:
        self.give(out, Handle())

    def cublasDestroy_v2(self, handle: Pointer) -> None:
        self.get(handle, Handle)
        self.handles.drop(handle, Handle)

    def cublasLtGetVersion(self) -> int:
        return _VERSION[0] * 10000 + _VERSION[1] * 100

    def cublasGetVersion_v2(self, handle: Pointer, out: Pointer) -> None:
        pointers.write_int(out, self.cublasLtGetVersion())

    def cublasGetProperty(self, part: Int, out: Pointer) -> None:
        demand(0 <= part < len(_VERSION), "there is no such property")
        pointers.write_int(out, _VERSION[part])

    def cublasGetCudartVersion(self) -> int:
        return devices.VERSION

    def cublasGetStatusName(self, status: Int) -> int:
        return self.keep(f"CUBLAS_STATUS_{Blas(status).name if status in list(Blas) else 'UNKNOWN'}".encode())

    def cublasSetStream_v2(self, handle: Handle, stream: Pointer) -> None:
        handle.stream = stream

    def cublasGetStream_v2(self, handle: Handle, out: Pointer) -> None:
        pointers.write_word(out, handle.stream)

    def cublasSetWorkspace_v2(self, handle: Handle, workspace: Pointer) -> None:
        demand(workspace % 256 == 0, "the workspace must be aligned to 256 bytes")

    def set_mode(self, handle: Handle, value: Int, name: str) -> None:
        handle.modes[name] = value

    def get_mode(self, handle: Handle, out: Pointer, name: str) -> None:
        pointers.write_int(out, handle.modes.get(name, 0))

    cublasLtCreate, cublasLtDestroy = cublasCreate_v2, cublasDestroy_v2
    cublasLtGetProperty, cublasLtGetCudartVersion = cublasGetProperty, cublasGetCudartVersion
    cublasGetStatusString = cublasLtGetStatusName = cublasLtGetStatusString = cublasGetStatusName


class Copies(Library):
    cuda_failure = Blas.MAPPING_ERROR

    def matrix(self, m: Int, n: Int, size: Int, a: Pointer, lda: Int, b: Pointer, ldb: Int) -> Copy:
        demand(min(m, n) >= 0 < size and min(lda, ldb) >= max(m, 1), "a size is bad")
        return Transfers.of(self.runtime).cudaMemcpy2D(b, ldb * size, a, lda * size, m * size, n, INFERRED)

    def vector(self, n: Int, size: Int, x: Pointer, incx: Int, y: Pointer, incy: Int) -> Copy:
        if incx == incy == 1:
            return self.matrix(n, 1, size, x, max(n, 1), y, max(n, 1))
        return self.matrix(1, n, size, x, incx, y, incy)


for _name in ("PointerMode_v2", "MathMode", "AtomicsMode", "SmCountTarget", "EmulationStrategy"):
    Cublas.export(f"cublasSet{_name}", partial(Cublas.set_mode, name=_name))
    Cublas.export(f"cublasGet{_name}", partial(Cublas.get_mode, name=_name))
for _name in ("cublasSet", "cublasGet"):
    export_transfer(Copies, f"{_name}Matrix", f"{_name}MatrixAsync", Copies.matrix)
    export_transfer(Copies, f"{_name}Vector", f"{_name}VectorAsync", Copies.vector)
