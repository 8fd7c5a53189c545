"""Keeps CuPy out of its modules for CUB and Thrust, which have NVIDIA's own runtime in them.

Its reductions and scans fall back on kernels that it compiles. It has no others for sorting, so NumPy sorts.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from warpglass import operators
from warpglass.cuda.math.operands import Operand
from warpglass.cuda.math.routines import Routine
from warpglass.frameworks.hooks import Serve
from warpglass.runtime.options import Settings

_INDEX = np.dtype(np.int64)


class _Keys(Operand):
    def get(self) -> np.ndarray:
        return self.view()


def _rows(name: str, address: int, dtype: Any, shape: Sequence[int]) -> Operand:
    return _Keys(name, address, np.dtype(dtype), (1, math.prod(shape[:-1]), shape[-1]), (0, shape[-1], 1))


def _order(keys: np.ndarray, descending: bool) -> np.ndarray:
    """Stable, and with NaN last either way."""
    return np.argsort(keys if not descending else ~keys if keys.dtype.kind in "biu" else -keys, kind="stable")


def install(serve: Serve, settings: Settings) -> None:
    cupy = sys.modules["cupy"]
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])

    def issue(name: str, keys: Operand, result: Operand, compute: Callable[[np.ndarray], Any]) -> None:
        runtime, work = serve().runtime, operators.Sort(*keys.shape[1:], 1, keys.dtype.itemsize)
        routine = Routine(f"thrust::{name}", runtime.context.memory, [keys], [result], compute, work)
        with runtime.host.lock:
            routine.issue(runtime, runtime.stream(cupy.cuda.get_current_stream().ptr))

    def sort(dtype: Any, data: int, spare: int, shape: Sequence[int], descending: bool = False) -> None:
        keys = _rows("the array", data, dtype, shape)
        issue("sort", keys, keys, lambda values: np.take_along_axis(values, _order(values, descending), -1))

    def argsort(dtype: Any, out: int, data: int, spare: int, shape: Sequence[int], descending: bool = False) -> None:
        indices = _rows("the indices", out, _INDEX, shape)
        issue("argsort", _rows("the array", data, dtype, shape), indices, lambda keys: _order(keys, descending))

    def lexsort(dtype: Any, out: int, data: int, count: int, length: int) -> None:
        indices = _rows("the indices", out, _INDEX, [length])
        issue("lexsort", _rows("the keys", data, dtype, [count, length]), indices, lambda keys: np.lexsort(keys[0]))

    vars(cupy.cuda.thrust).update(sort=sort, argsort=argsort, lexsort=lexsort)
