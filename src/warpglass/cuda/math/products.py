"""Matrix products at the precision that their compute type asks for, with a Tensor Core's bits where one is used."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpglass import operators
from warpglass.cuda.math.cublas import Blas, demand
from warpglass.cuda.math.operands import BF16, C64, C128, E2M1, E4M3, E5M2, F16, F32, F64, I8, I32, Operand
from warpglass.engine.products import multiply
from warpglass.runtime.context import Context

COMPUTE_16F, COMPUTE_32F, COMPUTE_64F, COMPUTE_32I, FAST_TF32 = 64, 68, 70, 72, 77
OWN_COMPUTE_TYPES = {F16: COMPUTE_16F, F64: COMPUTE_64F, C128: COMPUTE_64F, I32: COMPUTE_32I}
FP8 = (E4M3, E5M2)

_ROUNDING = (74, 75, FAST_TF32)  # those that allow 16 bits get TF32 from the real library too
# For each cublasComputeType_t, the type of alpha and beta.
_COMPUTE_TYPES: dict[int, np.dtype[Any]] = {
    **dict.fromkeys((COMPUTE_16F, 65), F16),
    **dict.fromkeys((COMPUTE_32F, 69, 78, *_ROUNDING), F32),
    **dict.fromkeys((COMPUTE_64F, 71, 79), F64),
    **dict.fromkeys((COMPUTE_32I, 73), I32),
}
# For each type of alpha: the types of the inputs, and of the results that each may give.
_RESULTS: dict[Any, dict[Any, tuple[Any, ...]]] = {
    F16: {F16: (F16,)},
    F32: {F16: (F16, F32), BF16: (BF16, F32), I8: (F32,), F32: (F32,), C64: (C64,)}
    | dict.fromkeys((*FP8, E2M1), (F16, BF16, F32, *FP8)),
    F64: {F64: (F64,), C128: (C128,)},
    I32: {I8: (I32, I8)},
}
_ELEMENTS = {F16: "f16", BF16: "bf16", E4M3: "e4m3", E5M2: "e5m2"}
_TIMED_AS = {F16: "fp16", BF16: "bf16", I8: "int8", E4M3: "fp8", E5M2: "fp8", E2M1: "fp4", F64: "fp64", C128: "fp64"}
_LEAST_CAPABILITY = {"tf32": 80, "bf16": 80, "fp8": 89, "fp4": 100}
_TF32_DROPPED_BITS = 13


def transposed(matrices: np.ndarray, operation: int) -> np.ndarray:
    """By a cublasOperation_t."""
    return matrices if not operation else matrices.swapaxes(1, 2) if operation == 1 else matrices.swapaxes(1, 2).conj()


def _as_tf32(values: np.ndarray) -> np.ndarray:
    """To nearest, with ties to even."""
    bits = values.view(np.int32)
    bits = (bits + (1 << _TF32_DROPPED_BITS - 1) - 1 + (bits >> _TF32_DROPPED_BITS & 1)) & (-1 << _TF32_DROPPED_BITS)
    return np.where(np.isfinite(values), bits.view(F32), values)


@dataclass(frozen=True)
class Multiplier:
    """`element` is the type that Tensor Cores multiply, if they are used."""

    gpu: Context
    scalar: np.dtype[Any]
    element: str
    timed_as: str
    is_complex: bool

    @staticmethod
    def of(gpu: Context, compute: int, a: np.dtype[Any], b: np.dtype[Any], result: np.dtype[Any]) -> Multiplier:
        demand(compute in _COMPUTE_TYPES, f"{compute} is not a cublasComputeType_t")
        scalar = _COMPUTE_TYPES[compute]
        is_pair = a == b != E5M2 or (a in FP8 and b in FP8 and a != b)
        demand(
            is_pair and result in _RESULTS[scalar].get(a, ()),
            f"{a} times {b} cannot give {result} when it is computed in {scalar}",
            status=Blas.NOT_SUPPORTED,
        )
        rounded = "tf32" * (a == F32 and compute in _ROUNDING and gpu.spec.capability >= _LEAST_CAPABILITY["tf32"])
        timed_as = _TIMED_AS.get(a) or rounded or "fp32"
        is_there = gpu.spec.capability >= _LEAST_CAPABILITY.get(timed_as, 0)
        demand(is_there or a == BF16, f"{gpu.spec.name} cannot multiply {a}", status=Blas.NOT_SUPPORTED)
        element = (_ELEMENTS.get(E5M2 if b == E5M2 else a) or rounded) * is_there
        return Multiplier(gpu, a if a.kind == "c" else scalar, element, timed_as if is_there else "fp32", a.kind == "c")

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not (self.element and a.size and b.size):
            return np.asarray(a @ b)
        gpu, (a, b) = self.gpu, map(_as_tf32, (a, b)) if self.element == "tf32" else (a, b)
        return multiply(a, b, self.element, gpu.spec.capability, gpu.numerics == "exact", gpu.threads)

    def work(
        self, a: Operand, b: Operand, d: Operand, k: int, layout: tuple[int, int], adds: bool
    ) -> operators.Product:
        """To the model, whose matrices are row-major, this is the product of B and A."""
        batch, m, n = d.shape
        alignment = math.gcd(16, *(max(each.steps[1:]) * each.dtype.itemsize for each in (a, b, d)))
        return operators.Product(
            *(n, m, max(k, 1) * (4 if self.is_complex else 1), self.timed_as, batch),
            out_bytes=d.dtype.itemsize,
            accumulates=adds,
            layout="".join("nt"[bool(each)] for each in reversed(layout)),
            alignment=alignment,
        )
