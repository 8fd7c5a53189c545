"""Whole matrix products for libraries, with the bits of a kernel that chains its GPU's MMAs along K."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from itertools import product as combinations

import numpy as np

from warpglass.codegen import jit
from warpglass.codegen.flow import loop
from warpglass.codegen.rounded import ieee_arithmetic
from warpglass.codegen.routine import routine
from warpglass.codegen.types import F32, PTR, U32, U64
from warpglass.codegen.value import Value
from warpglass.engine.threads import Pool
from warpglass.isa.machine import LANES
from warpglass.isa.matrix import arithmetic
from warpglass.isa.matrix.layouts import COLUMN_BYTES, ELEMENT_BITS, ROWS, TILE_ROWS
from warpglass.isa.matrix.panels import Panel
from warpglass.isa.matrix.product import Product, native_rule

_DEPTH = 32  # K is padded to a multiple of this, which every block divides
_SIDE = 256  # of the square of results that one native call makes, so that threads share them and Ctrl-C works
_PADDING = 16  # keeps rows from falling in the same sets of the host's cache
_SHARED_WORK = 1 << 28  # multiply-adds that are worth waking other threads for


@routine(PTR, U32, PTR, PTR, U64, U32)
def _add_strip(b: Value, first: Value, a: Value, d: Value, pitch: Value, rows: Value, *, product: Product) -> None:
    """The host's lanes run along the rows of D, so this is the transposed product."""
    columns = arithmetic.Columns(d + first * F32.size, pitch, F32)
    arithmetic.multiply(Panel(product, b, first), Panel(product, a), columns, LANES, rows)


@routine(PTR, PTR, PTR, U32, U32, U64, U64)
def _multiply(
    a: Value,
    b: Value,
    d: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    pitch: Value,
    *,
    product: Product,
    kind: str,
) -> None:
    left, right = Panel.new(product), Panel.new(product)
    with ieee_arithmetic(), loop(depth, step=product.k) as k:
        for panel, strips, count in [(left, a, rows), (right, b, columns)]:
            with loop(count, step=TILE_ROWS) as row:
                words = strips + ((row // LANES).to(U64) * depth + k) * COLUMN_BYTES + row % LANES * F32.size
                panel.from_row(row).unpack(words, kind, TILE_ROWS, is_b=panel is left, is_widened=True)
        with loop(columns, step=LANES) as first:
            _add_strip(right.pointer, first, left.pointer, d, pitch, rows, product=product)


@cache
def _function(kind: str, product: Product) -> Callable[..., None]:
    native = _multiply.native(product=product, kind=kind)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * len(native.parameters))(*jit.link([native]))


def _strips(matrices: np.ndarray) -> np.ndarray:
    """From [batch, k, n] to [batch, strip, k, lane], padded with zeros."""
    batch, k, n = matrices.shape
    whole = n // LANES
    strips = np.zeros((batch, -(-n // LANES), k + -k % _DEPTH, LANES), np.float32)
    strips[:, :whole, :k] = matrices[..., : whole * LANES].reshape(batch, k, whole, LANES).swapaxes(1, 2)
    strips[:, whole:, :k, : n % LANES] = matrices[:, None, :, whole * LANES :]
    return strips


def multiply(a: np.ndarray, b: np.ndarray, element_type: str, capability: int, exact: bool, threads: int) -> np.ndarray:
    """Of [batch, m, k] and [batch, k, n], whose values `element_type` can hold: f16, bf16, tf32, e4m3 or e5m2."""
    (batch, m, k), n = a.shape, b.shape[2]
    if b.shape[:2] != (batch, k):
        raise ValueError(f"matrices of the shapes {a.shape} and {b.shape} cannot be multiplied")
    rule = native_rule(capability, element_type, _DEPTH) if exact else None
    step = rule.block if rule else _DEPTH
    native = _function(
        element_type, Product(ELEMENT_BITS[element_type], step, "f32", rule=rule, width=_SIDE + _PADDING)
    )
    left, right = _strips(a.swapaxes(1, 2)), _strips(b)
    rows, columns, depth = m + -m % ROWS, n + -n % LANES, left.shape[2]
    d = np.zeros((batch, rows, columns + _PADDING), np.float32)

    def run(job: tuple[int, int, int]) -> None:
        matrix, row, column = job
        starts = left[matrix, row // LANES], right[matrix, column // LANES], d[matrix, row, column:]
        sizes = min(_SIDE, rows - row), min(_SIDE, columns - column), depth, d.strides[1]
        native(*(start.ctypes.data for start in starts), *sizes)

    jobs = combinations(range(batch), range(0, rows, _SIDE), range(0, columns, _SIDE))
    if threads > 1 and d.size * depth > _SHARED_WORK:
        with Pool(threads) as pool:
            list(pool.map(run, jobs))
    else:
        for job in jobs:
            run(job)
    return np.ascontiguousarray(d[:, :m, :n])
