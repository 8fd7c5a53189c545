"""The modules of a program or a library, taken as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import DTypeLike

from warpglass.api.kernel import Kernel
from warpglass.api.module import Module, choose_symbol
from warpglass.errors import LoadError, located
from warpglass.runtime.context import Context
from warpglass.toolchain import fatbin, fatbin_linking
from warpglass.toolchain.fatbin import Unit, entries
from warpglass.toolchain.names import demangle, match_kernels


class Library:
    """Used like a `Module`. A translation unit is parsed when one of its kernels is first asked for."""

    def __init__(self, gpu: Context, units: Sequence[Unit], name: str) -> None:
        self.gpu, self.name = gpu, name
        linked = [unit for unit in units if unit.relocatable]
        linked_kernels = {kernel for unit in linked for kernel in unit.kernels}
        self._parts = [_Part(gpu, name, linked)] if linked else []
        self._parts += [
            _Part(gpu, unit.name, [unit])
            for unit in units
            if not unit.relocatable and (_has_ptx(gpu, unit) or set(unit.kernels) - linked_kernels)
        ]
        if not any(part.is_runnable for part in self._parts):
            lacking = [unit for unit in units if not _has_ptx(gpu, unit)]
            largest = max(lacking, key=lambda unit: len(unit.kernels))
            raise LoadError(f"{largest.name}: {fatbin.why_no_ptx(largest.images, gpu.spec)}")

    def __repr__(self) -> str:
        return f"<Library {self.name} with {len(self)} kernels>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def __contains__(self, name: str) -> bool:
        return len(match_kernels(name, self._homes)) == 1

    def __getitem__(self, name: str) -> Kernel:
        symbol = choose_symbol(name, partial(match_kernels, mangled_names=self._homes), list(self), "kernel", self.name)
        homes = self._homes[symbol]
        # Every unit that uses a template has its own copy of it, but static kernels may share a name and no more.
        if len(homes) > 1 and "<" not in demangle(symbol).partition("(")[0]:
            raise LoadError(
                f"{' and '.join(part.name for part in homes[:2])} each have their own kernel {name!r}; "
                "take it from one of this library's .modules"
            )
        return max(homes, key=lambda part: part.is_runnable).module[symbol]

    @property
    def modules(self) -> list[Module]:
        """Every translation unit that has PTX for the GPU, parsed."""
        return [part.module for part in self._parts if part.is_runnable]

    def variable(self, name: str, dtype: DTypeLike = np.uint8) -> np.ndarray:
        """The memory of a `__device__` or `__constant__` variable, to read or write in place."""
        word = str(name).rpartition("::")[2]
        modules = [part.module for part in self._parts if part.is_runnable and word in part.ptx]
        homes = [module for module in modules if match_kernels(name, module.variable_symbols)]
        if len(homes) != 1:
            mend = "take it from one of this library's .modules" if homes else "check the name"
            raise LoadError(f"{self.name} has {len(homes) or 'no'} variables named {name!r}; {mend}")
        return homes[0].variable(name, dtype)

    @cached_property
    def _homes(self) -> dict[str, list[_Part]]:
        homes: dict[str, list[_Part]] = {}
        for part in self._parts:
            for symbol in part.kernels:
                homes.setdefault(symbol, []).append(part)
        return homes


class _Part:
    """What becomes one module: a unit, or all the relocatable units together."""

    def __init__(self, gpu: Context, name: str, units: Sequence[Unit]) -> None:
        self.gpu, self.name, self.units = gpu, name, units
        self.is_runnable = all(_has_ptx(gpu, unit) for unit in units)

    @property
    def kernels(self) -> list[str]:
        """Those that have no PTX count too, so that asking for one says how to rebuild it."""
        if self.is_runnable:
            return entries(self.ptx)
        return list(dict.fromkeys(kernel for unit in self.units for kernel in unit.kernels))

    @property
    def ptx(self) -> str:
        modules = [_ptx_of(self.gpu, unit) for unit in self.units]
        with located(self.name):
            return fatbin_linking.link(modules)

    @cached_property
    def module(self) -> Module:
        return Module(self.gpu, self.ptx, self.name)


def load_unit(gpu: Context, unit: Unit) -> Module:
    return Module(gpu, _ptx_of(gpu, unit), unit.name)


def load_linked(gpu: Context, units: Sequence[Unit], name: str) -> Module:
    return _Part(gpu, name, units).module


def _has_ptx(gpu: Context, unit: Unit) -> bool:
    return fatbin.best_image(unit.images, gpu.spec, "ptx") is not None


def _ptx_of(gpu: Context, unit: Unit) -> str:
    with located(unit.name):
        image = fatbin.require_ptx(unit.images, gpu.spec)
        return image.ptx(str(image))
