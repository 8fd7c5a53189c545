"""cuRAND's host interface. Its device functions are in its headers, and run like any kernel's code."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from warpglass import operators
from warpglass.cuda.abi import Double, Float, Int, Pointer, Size, UInt, UnsupportedCall
from warpglass.cuda.math import generators
from warpglass.cuda.math.operands import F32, F64, Operand, vector
from warpglass.cuda.math.routines import Library, Routine, demand
from warpglass.runtime import pointers

_VERSION = (10, 4, 0)
_NOT_INITIALIZED, _TYPE_ERROR, _OUT_OF_RANGE, _NOT_MULTIPLE, _LAUNCH_FAILURE = 101, 103, 104, 105, 201
_XORWOW, _PHILOX, _OTHERS = (100, 101), 161, (121, 141, 142)
_SOBOL = {200: (32, False), 201: (32, False), 202: (32, True), 203: (64, False), 204: (64, True)}  # bits, is scrambled
_PSEUDO_ORDERS, _QUASI_ORDER, _MOST_DIMENSIONS = range(100, 105), 201, 20000
_U32, _U64 = np.dtype(np.uint32), np.dtype(np.uint64)


@dataclass(eq=False)
class Generator:
    """`offset` counts the words that have been drawn, or a quasirandom generator's points."""

    kind: int
    is_on_host: bool
    seed: int = 0
    start: int = 0  # the offset that the program has set
    offset: int = 0
    dimensions: int = 1
    stream: int = 0

    bad_handle = _NOT_INITIALIZED

    def words(self, count: int, draws: int = 1) -> np.ndarray:
        """MRG32k3a and the Mersenne Twisters get Philox's numbers."""
        sequence = generators.xorwow if self.kind in _XORWOW else generators.philox
        return sequence(self.seed, -(-self.offset // draws), count, draws)

    def fractions(self, count: int, dtype: np.dtype[Any], together: int = 1) -> np.ndarray:
        """Above 0 and up to 1. So many in a row come from one subsequence."""
        if self.kind in _SOBOL:
            half = 2.0 ** -(min(_SOBOL[self.kind][0], 53) + 1)
            return np.asarray(self.points(count) + half).astype(dtype)
        if dtype == F32:
            return np.asarray(self.words(count // together, together).astype(F32) * 2.0**-32 + 2.0**-33).ravel()
        low, high = self.words(count // together, 2 * together).reshape(-1, 2).T.astype(_U64)
        return np.asarray((low ^ high << 21) * 2.0**-53 + 2.0**-54)

    def points(self, count: int) -> np.ndarray:
        return generators.sobol(self.offset, count // self.dimensions, self.dimensions, *_SOBOL[self.kind])

    def normals(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        """By Box and Muller's method, which would spoil a quasirandom sequence."""
        if self.kind in _SOBOL:
            from scipy.special import ndtri

            return np.asarray(ndtri(self.fractions(count, F64)))
        u, v = self.fractions(count, dtype, together=2).reshape(-1, 2).T
        radius, angle = np.sqrt(-2 * np.log(u)), 2 * math.pi * v
        return np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=1)


class Curand(Library):
    cuda_failure = _LAUNCH_FAILURE

    def curandCreateGenerator(self, out: Pointer, kind: Int, is_on_host: bool = False) -> None:
        demand(kind in (*_XORWOW, _PHILOX, *_OTHERS, *_SOBOL), f"{kind} is no kind of generator", _TYPE_ERROR)
        if kind in _OTHERS or _SOBOL.get(kind, (0, False))[1]:
            note = "this kind of cuRAND generator gives other numbers than NVIDIA's, of the same distribution"
            self.runtime.host.notice(note)
        self.give(out, Generator(kind, is_on_host))

    def curandCreateGeneratorHost(self, out: Pointer, kind: Int) -> None:
        self.curandCreateGenerator(out, kind, is_on_host=True)

    def curandDestroyGenerator(self, generator: Generator) -> None:
        self.handles.drop(self.handles.of(generator), Generator)

    def curandGetVersion(self, out: Pointer) -> None:
        pointers.write_int(out, _VERSION[0] * 1000 + _VERSION[1] * 100)

    def curandGetProperty(self, part: UInt, out: Pointer) -> None:
        demand(part < len(_VERSION), "there is no such property", _OUT_OF_RANGE)
        pointers.write_int(out, _VERSION[part])

    def curandSetStream(self, generator: Generator, stream: Pointer) -> None:
        generator.stream = stream

    def curandSetPseudoRandomGeneratorSeed(self, generator: Generator, seed: Size) -> None:
        demand(generator.kind not in _SOBOL, "a quasirandom generator has no seed", _TYPE_ERROR)
        generator.seed, generator.offset = seed, generator.start

    def curandSetGeneratorOffset(self, generator: Generator, offset: Size) -> None:
        generator.offset = generator.start = offset

    def curandSetGeneratorOrdering(self, generator: Generator, order: Int) -> None:
        is_known = order == _QUASI_ORDER if generator.kind in _SOBOL else order in _PSEUDO_ORDERS
        demand(is_known, f"this generator has no ordering {order}", _OUT_OF_RANGE)

    def curandSetQuasiRandomGeneratorDimensions(self, generator: Generator, dimensions: UInt) -> None:
        demand(generator.kind in _SOBOL, "a pseudorandom generator has no dimensions", _TYPE_ERROR)
        demand(0 < dimensions <= _MOST_DIMENSIONS, f"there are 1 to {_MOST_DIMENSIONS} dimensions", _OUT_OF_RANGE)
        generator.dimensions, generator.offset = dimensions, generator.start

    def curandGenerateSeeds(self, generator: Generator) -> None:
        """There is no state to prepare."""

    def _generate(
        self, name: str, generator: Generator, out: Operand, make: Callable[[Generator], np.ndarray], group: int = 1
    ) -> None:
        """A pseudorandom generator's results come in groups."""
        count, is_quasi, before = out.shape[1], generator.kind in _SOBOL, replace(generator)
        multiple = generator.dimensions if is_quasi else group
        demand(count % multiple == 0, f"the count must be a multiple of {multiple}", _NOT_MULTIPLE)
        draws = 2 if out.dtype == F64 else 1
        generator.offset += count // multiple if is_quasi else -generator.offset % (draws * group) + count * draws
        if count and generator.is_on_host:
            pointers.write(out.address, make(before).astype(out.dtype).tobytes())
        elif count:
            work = operators.Pointwise(count, 0, out.size, "random")
            routine = Routine(name, self.memory, [], [out], lambda: make(before).reshape(out.shape), work)
            routine.issue(self.runtime, self.stream(generator.stream))

    def _direction_vectors(self, out: Pointer, wanted: Int, bits: int, plain_set: int) -> None:
        if wanted != plain_set:
            raise UnsupportedCall("a set of scrambled direction vectors", "use the plain JOEKUO6 set")
        pointers.write_word(out, self.keep(generators.sobol_directions(_MOST_DIMENSIONS, bits)))

    def _integers(self, generator: Generator, out: Pointer, count: Size, name: str, dtype: np.dtype[Any]) -> None:
        def make(generator: Generator) -> np.ndarray:
            is_quasi = generator.kind in _SOBOL
            return (generator.points(count) * 2.0**bits).astype(dtype) if is_quasi else generator.words(count)

        bits = _SOBOL.get(generator.kind, (32,))[0]
        demand(bits == 8 * dtype.itemsize, f"this generator gives {bits} bits", _TYPE_ERROR)
        self._generate(name, generator, vector("the output", out, dtype, count), make)

    def _uniform(self, generator: Generator, out: Pointer, count: Size, name: str, dtype: np.dtype[Any]) -> None:
        self._generate(name, generator, vector("the output", out, dtype, count), lambda g: g.fractions(count, dtype))

    def _normal(
        self, generator: Generator, out: int, count: int, mean: float, deviation: float, name: str, dtype: np.dtype[Any]
    ) -> None:
        target, then = vector("the output", out, dtype, count), np.exp if "Log" in name else np.asarray
        self._generate(name, generator, target, lambda g: then(mean + deviation * g.normals(count, dtype)), 2)

    def curandGeneratePoisson(self, handle: Pointer, out: Pointer, count: Size, mean: Double) -> None:
        def make(generator: Generator) -> np.ndarray:
            from scipy.stats import poisson

            return np.asarray(poisson.ppf(np.minimum(generator.fractions(count, F32), 1 - 2.0**-24), mean))

        demand(0 < mean <= 400_000, "lambda must be above 0, and at most 400,000", _OUT_OF_RANGE)
        self._generate(
            "curandGeneratePoisson", self.get(handle, Generator), vector("the output", out, _U32, count), make
        )


def _export(suffix: str, method: Callable[..., None], dtype: np.dtype[Any], *last: Any) -> None:
    name = f"curandGenerate{suffix}"
    Curand.export(name, partial(method, name=name, dtype=dtype), [Generator, Pointer, Size, *last])


Curand.export("curandGetDirectionVectors32", partial(Curand._direction_vectors, bits=32, plain_set=101))
Curand.export("curandGetDirectionVectors64", partial(Curand._direction_vectors, bits=64, plain_set=103))
_export("", Curand._integers, _U32)
_export("LongLong", Curand._integers, _U64)
for _suffix, _dtype, _number in (("", F32, Float), ("Double", F64, Double)):
    _export(f"Uniform{_suffix}", Curand._uniform, _dtype)
    _export(f"Normal{_suffix}", Curand._normal, _dtype, _number, _number)
    _export(f"LogNormal{_suffix}", Curand._normal, _dtype, _number, _number)
