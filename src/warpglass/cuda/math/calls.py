"""Makes cuBLAS's functions, in each precision and batched form, from a routine and the names of its parameters."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from warpglass import operators
from warpglass.cuda.abi import Int, Long, Pointer
from warpglass.cuda.math.cublas import Cublas, Handle, demand
from warpglass.cuda.math.operands import C64, C128, F16, F32, F64, Banded, Operand, data_type
from warpglass.cuda.math.routines import Routine

_PRECISIONS = {"h": F16, "s": F32, "d": F64, "c": C64, "z": C128}
_POINTER = re.compile(r"[A-Cxycs]|alpha|beta|result|param|info|pivots|singular|p[ab]")
_SIZE = re.compile(r"[mnk]|k[lu]|batch|(ld|inc)\w")
_LATER = re.compile(r"Ex|Batched|geam|dgmm|3m|kx|Hgemm")
_CHOICES = {"uplo": 2, "side": 2, "diag": 2, "trans": 3, "transa": 3, "transb": 3}
_STORAGE: dict[str, str] = {"b": "band", "p": "packed"}


class Call:
    """Each argument is an attribute. `family` is the routine's name without its precision, such as `hbmv`."""

    def __init__(self, library: Cublas, name: str, family: str, precision: str, arguments: dict[str, int]) -> None:
        self.runtime, self.name, self.family, self._arguments = library.runtime, name, family, arguments
        self.handle: Handle = library.get(arguments["handle"], Handle)
        self.dtype = _PRECISIONS[precision]
        self.real = np.zeros(0, self.dtype).real.dtype
        for key, value in arguments.items():
            demand(key not in _CHOICES or 0 <= value < _CHOICES[key], f"{key} is {value}, which is none of its choices")
            is_count = key in ("m", "n", "k", "kl", "ku", "batch") and not self.is_level_one
            demand(not is_count or value >= 0, f"{key} is negative")

    def __getattr__(self, name: str) -> int:
        return self._arguments.get(name, 0)

    def has(self, name: str) -> bool:
        return name in self._arguments

    @property
    def is_level_one(self) -> bool:
        return not any(map(self.has, "ABC"))

    def type_of(self, name: str) -> np.dtype[Any]:
        return data_type(self._arguments[f"{name}type"]) if self.has(f"{name}type") else self.dtype

    def _operand(self, name: str, rows: int, columns: int, step: int, pitch: int) -> Operand:
        given, dtype = self._arguments, self.type_of(name)
        start = given[name] - min(step, 0) * max(rows - 1, 0) * dtype.itemsize
        shape, steps = (given.get("batch", 1), rows, columns), (given.get(f"stride{name}", 0), step, pitch)
        return Operand(name, start, dtype, shape, steps, self.has("batch") and not self.has(f"stride{name}"))

    def vector(self, name: str, count: int | None = None) -> Operand:
        step = self._arguments[f"inc{name}"]
        demand(step or self.is_level_one or self.family == "dgmm", f"inc{name} is 0")
        return self._operand(name, max(self.n if count is None else count, 0), 1, step, 0)

    def matrix(self, name: str, rows: int, columns: int, operation: int = 0, least_pitch: int = 0) -> Operand:
        """One that has this shape after `operation`."""
        rows, columns = (columns, rows) if operation else (rows, columns)
        pitch, least = self._arguments.get(f"ld{name}", rows or 1), least_pitch or max(rows, 1)
        demand(pitch >= least, f"ld{name.lower()} is {pitch}, and must be at least {least}")
        return self._operand(name, rows, columns, 1, pitch)

    def triangle(self, name: str, order: int) -> Banded:
        """Stored as the routine's name says: symmetric, Hermitian or triangular, and full, banded or packed."""
        storage: Any = _STORAGE.get(self.family[1], "full")
        width = self.k if storage == "band" else order
        whole = self.matrix(name, order, order, least_pitch=(width + 1) * (storage == "band"))
        form: Any = {"s": "symmetric", "h": "hermitian"}.get(self.family[0], "unit" if self.diag else "general")
        return Banded(**vars(whole), below=width * (not self.uplo), above=width * self.uplo, storage=storage, form=form)

    def scalar(self, name: str, dtype: np.dtype[Any] | None = None, count: int = 1) -> Operand:
        dtype, address = self.type_of(name) if dtype is None else dtype, self._arguments[name]
        demand(address, f"{name} is null")
        return self.handle.scalar(name, address, dtype, count)

    def issue(
        self,
        inputs: list[Operand],
        outputs: list[Operand],
        compute: Callable[..., Any],
        work: operators.Work | None = None,
        scaled: dict[Operand, Operand] | None = None,
    ) -> None:
        routine = Routine(self.name, self.runtime.context.memory, inputs, outputs, compute, work, scaled or {})
        routine.issue(self.runtime, self.runtime.stream(self.handle.stream))

    def update(self, target: Operand, inputs: list[Operand], term: Callable[..., Any], **options: Any) -> None:
        """The target becomes `term` of alpha and the inputs, plus beta times itself."""
        alpha, beta = self.scalar("alpha", options.get("alpha")), self.scalar("beta", options.get("beta"))

        def compute(a: np.ndarray, b: np.ndarray, old: np.ndarray, *values: np.ndarray) -> Any:
            return (term(a, *values) if a.any() else 0) + b * old

        scaled = {target: beta} | dict.fromkeys(inputs, alpha)
        self.issue([alpha, beta, target, *inputs], [target], compute, options.get("work"), scaled)


def _forms(parameters: list[str], is_batched: bool) -> Iterator[tuple[str, list[str]]]:
    yield "", parameters
    if is_batched:
        at = parameters.index("compute") if "compute" in parameters else len(parameters)
        listed = [*parameters[:at], "batch", *parameters[at:]]
        yield "Batched", listed
        strides = {each: [each, f"stride{each[-1]}"] for each in listed if each.startswith(("ld", "inc"))}
        yield "StridedBatched", [name for each in listed for name in strides.get(each, [each])]


def _type_of(parameter: str, size: Any) -> Any:
    if parameter == "handle" or _POINTER.fullmatch(parameter):
        return Pointer
    return Long if parameter.startswith("stride") else size if _SIZE.fullmatch(parameter) else Int


def _export(name: str, family: str, precision: str, parameters: list[str], function: Callable[[Call], None]) -> None:
    names = ["handle", *parameters]

    def call(library: Cublas, *values: int, is_wide: bool) -> None:
        arguments = dict(zip(names, values, strict=True), is_wide=is_wide)
        function(Call(library, f"cublas{name}", family, precision, arguments))

    # Under its plain name, a routine of the first cuBLAS takes no handle.
    suffix = "" if _LATER.search(name) else "_v2"
    for width, size in {"": Int, "_64": Long}.items():
        types = [_type_of(each, size) for each in names]
        Cublas.export(f"cublas{name}{suffix}{width}", partial(call, is_wide=size is Long), types)


def routine(names: str, parameters: str, is_batched: bool = False) -> Callable[[Callable[[Call], None]], Any]:
    """Each of `names` is a routine with its precisions, as in `[SD]symv`. One with none takes its types as arguments.

    A precision is the first letter, unless it follows an I or comes in a pair, as in Izamax and Scnrm2.
    """

    def add(function: Callable[[Call], None]) -> Callable[[Call], None]:
        for word in names.split():
            before, letters, family = re.split(r"[\[\]]", word) if "[" in word else ("", "", word)
            for prefix in letters.split(",") if "," in letters else letters or [""]:
                precision = next((each for each in "zcdh" if each in prefix.lower()), "s")
                stem, ex = family.removesuffix("Ex"), "Ex" * family.endswith("Ex")
                for form, listed in _forms(parameters.split(), is_batched):
                    _export(f"{before}{prefix}{stem}{form}{ex}", stem.lower(), precision, listed, function)
        return function

    return add
