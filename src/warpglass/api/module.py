"""Loaded code: a module with its kernels and variables, and the modules of a program or a library taken as one."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from warpglass.api.kernel import Kernel
from warpglass.engine.program.image import Image
from warpglass.engine.program.program import Program
from warpglass.errors import LoadError, located
from warpglass.hardware.targets import Target
from warpglass.ptx.parser import parse
from warpglass.runtime.context import Context
from warpglass.toolchain import fatbin, fatbin_linking
from warpglass.toolchain.fatbin import Unit, entries
from warpglass.toolchain.names import demangle, match_kernels

_MAX_LISTED = 12


class Module:
    """`module[name]` is a kernel, by its symbol or its C++ name. Only then are that kernel's instructions checked."""

    def __init__(self, gpu: Context, ptx: str, name: str, lowered_names: Mapping[str, str] | None = None) -> None:
        self.gpu, self.ptx, self.name = gpu, ptx, name
        self._lowered_names = lowered_names or {}
        tree = parse(ptx, name)
        with located(name):
            self.target = Target.parse(tree.target)
            self.target.require_version(tree.version)
            self.target.require_runs_on(gpu.spec)
        self._image = Image(tree, gpu.spec)
        self._entries = {symbol: f for symbol, f in tree.functions.items() if f.is_entry and f.body is not None}
        self._kernels: dict[str, Kernel] = {}
        # A pointer to a variable may be handed to another module's kernel.
        if self._image.allocations:
            gpu.device.modules.add(self._image)

    def __repr__(self) -> str:
        return f"<Module {self.name} with {len(self._entries)} kernels>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: str) -> bool:
        return len(_matches(name, self._entries, self._lowered_names)) == 1

    def __getitem__(self, name: str) -> Kernel:
        gpu, symbol = self.gpu, _choose(name, self._entries, "kernel", self.name, self._lowered_names)
        if symbol not in self._kernels:
            program = Program(self._image, self._entries[symbol], gpu.spec.capability, gpu.numerics == "exact")
            self._kernels[symbol] = Kernel(self, program)
        return self._kernels[symbol]

    @property
    def variable_symbols(self) -> list[str]:
        return [variable.name for variable in self._image.storage]

    def variable(self, name: str, dtype: DTypeLike = np.uint8) -> np.ndarray:
        """The memory of a `__device__` or `__constant__` variable, to read or write in place."""
        storage = {variable.name: array for variable, array in self._image.storage.items()}
        array = storage[_choose(name, storage, "variable", self.name, self._lowered_names)]
        if array.nbytes % np.dtype(dtype).itemsize:
            raise LoadError(f"{name} has {array.nbytes} bytes, which is no whole number of {np.dtype(dtype)}")
        return array.view(dtype)


def _matches(name: str, symbols: Collection[str], lowered_names: Mapping[str, str]) -> list[str]:
    symbol = lowered_names.get(name, name)
    return [symbol] if symbol in symbols else match_kernels(name, symbols)


def _choose(name: str, symbols: Collection[str], what: str, owner: str, lowered_names: Mapping[str, str]) -> str:
    """The one symbol that fits a name, or an error that lists the choices."""
    if not isinstance(name, str):
        raise LoadError(f"a {what} is chosen by its name, not by {name!r}")
    matches = _matches(name, symbols, lowered_names)
    if len(matches) == 1:
        return matches[0]
    readable = [demangle(symbol) for symbol in matches or symbols]
    if matches:
        raise LoadError(f"{name!r} fits several {what}s of {owner}; choose one of: {_listed(readable)}")
    readable.sort(key=lambda candidate: -difflib.SequenceMatcher(None, name[:200], candidate[:200]).ratio())
    hint = "; a template needs an instance, so pass name_expressions= to load" if "<" in name else ""
    raise LoadError(f"{owner} has no {what} {name!r}; it has {_listed(readable) or 'none'}{hint}")


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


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
        return iter(self._parts_with)

    def __len__(self) -> int:
        return len(self._parts_with)

    def __contains__(self, name: str) -> bool:
        return len(match_kernels(name, self._parts_with)) == 1

    def __getitem__(self, name: str) -> Kernel:
        symbol = _choose(name, self._parts_with, "kernel", self.name, {})
        owners = self._parts_with[symbol]
        # Every unit that uses a template has its own copy of it, but static kernels may share a name and no more.
        if len(owners) > 1 and "<" not in demangle(symbol).partition("(")[0]:
            raise LoadError(
                f"{' and '.join(part.name for part in owners[:2])} each have their own kernel {name!r}; "
                "take it from one of this library's .modules"
            )
        return max(owners, key=lambda part: part.is_runnable).module[symbol]

    @property
    def modules(self) -> list[Module]:
        """Every translation unit that has PTX for the GPU, parsed."""
        return [part.module for part in self._parts if part.is_runnable]

    def variable(self, name: str, dtype: DTypeLike = np.uint8) -> np.ndarray:
        """The memory of a `__device__` or `__constant__` variable, to read or write in place."""
        word = str(name).rpartition("::")[2]
        modules = [part.module for part in self._parts if part.is_runnable and word in part.ptx]
        owners = [module for module in modules if match_kernels(name, module.variable_symbols)]
        if len(owners) != 1:
            mend = "take it from one of this library's .modules" if owners else "check the name"
            raise LoadError(f"{self.name} has {len(owners) or 'no'} variables named {name!r}; {mend}")
        return owners[0].variable(name, dtype)

    @cached_property
    def _parts_with(self) -> dict[str, list[_Part]]:
        owners: dict[str, list[_Part]] = {}
        for part in self._parts:
            for symbol in part.kernels:
                owners.setdefault(symbol, []).append(part)
        return owners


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
