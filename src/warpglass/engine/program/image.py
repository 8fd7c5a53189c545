"""A module's memory: its global variables and its constant bank, and the addresses of its functions."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from warpglass.engine.memory import Allocation, aligned_zeros
from warpglass.engine.native.state import round_up
from warpglass.errors import LoadError, located
from warpglass.hardware.spec import GpuSpec
from warpglass.ptx.syntax import OPAQUE_TYPES, Function, Module, Relocation, Variable

# A function's address only names it. These are small, as on the hardware, so that they survive 32 bits.
FIRST_FUNCTION = 0x1000
FUNCTION_SPACING = 16


def pack(variables: Iterable[Variable], start: int = 0, align: int = 1) -> tuple[dict[Variable, int], int]:
    """The offset of each, and where the last one ends."""
    offsets, end = {}, start
    for variable in variables:
        offsets[variable] = round_up(end, max(variable.align, align))
        end = offsets[variable] + variable.size
    return offsets, end


class Image:
    def __init__(self, module: Module, spec: GpuSpec) -> None:
        self.module = module
        self.functions = list(dict.fromkeys(module.functions.values()))
        self._function_indices = {function: index for index, function in enumerate(self.functions)}
        declared = [*module.variables.values(), *(v for function in self.functions for v in function.variables)]
        self.variables = [v for v in declared if v.space in ("global", "const") and not v.is_extern]
        self.storage: dict[Variable, np.ndarray] = {}
        self.constants = self._allocate_constants(spec)
        self.allocations = [Allocation.of(self.constants, "constant memory", False)] if self.constants.size else []
        self._allocate_globals(spec)
        self._write_initial_values()

    def initialize(self) -> None:
        for storage in self.storage.values():
            storage.fill(0)
        self._write_initial_values()

    def _write_initial_values(self) -> None:
        for variable, storage in self.storage.items():
            storage[: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
            for relocation in variable.relocations:
                self._relocate(variable, relocation)

    def _allocate_constants(self, spec: GpuSpec) -> np.ndarray:
        self._constant_offsets, size = pack(variable for variable in self.variables if variable.space == "const")
        if size > spec.constant_bytes:
            problem = f"constant variables take {size} bytes, and {spec.name} has {spec.constant_bytes}"
            raise LoadError(f"{self.module.name}: {problem}; move some to global memory")
        bank = aligned_zeros(size, max((variable.align for variable in self._constant_offsets), default=1))
        self.storage |= {variable: bank[at : at + variable.size] for variable, at in self._constant_offsets.items()}
        return bank

    def _allocate_globals(self, spec: GpuSpec) -> None:
        variables = [variable for variable in self.variables if variable.space == "global"]
        size = sum(variable.size for variable in variables)
        try:
            if size > spec.allocatable_bytes:
                raise MemoryError
            for variable in variables:
                self.storage[variable] = aligned_zeros(variable.size, variable.align)
                self.allocations.append(Allocation.of(self.storage[variable], f"variable {variable.name}"))
        except MemoryError:
            problem = f"global variables take {size} bytes, more than this host or {spec.name} has; make them smaller"
            raise LoadError(f"{self.module.name}: {problem}") from None

    def _relocate(self, variable: Variable, relocation: Relocation) -> None:
        with located(f"{self.module.name}:{variable.line}"):
            address = self.address_of(relocation.target, relocation.generic) + relocation.addend
        content = (address % (1 << 64)).to_bytes(8, "little")[relocation.shift :].ljust(8, b"\0")[: relocation.size]
        self.storage[variable][relocation.offset : relocation.offset + len(content)] = list(content)

    def address_of(self, target: Variable | Function, generic: bool = False) -> int:
        """In the target's own state space, unless `generic`."""
        if isinstance(target, Function):
            if target not in self._function_indices:
                raise LoadError(f"{target.name} is a prototype, which has no address")
            return FIRST_FUNCTION + FUNCTION_SPACING * self._function_indices[target]
        if target.type in OPAQUE_TYPES:
            mend = "CUDA 12 has removed these, so use a texture or surface object"
            raise LoadError(f"{target.name} is a .{target.type}; {mend}")
        if target not in self.storage:
            raise LoadError(f"{target.name} is not defined in this module; put its definition in the same file")
        if target.space == "const" and not generic:
            return self._constant_offsets[target]
        return int(self.storage[target].ctypes.data)
