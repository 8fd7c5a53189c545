"""A launch's variables, arrays, source lines and threads: where each address must stay, and what to call them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from warpglass.check.dataflow import LocalArray, Root
from warpglass.check.findings import Side
from warpglass.check.kernel_info import TENSOR, KernelInfo
from warpglass.check.native.state import WINDOWS
from warpglass.engine.geometry import Dim3
from warpglass.engine.launch import Launch
from warpglass.engine.memory import Range, whole_space
from warpglass.engine.program.program import Program
from warpglass.isa.machine import LANES, OFFSET_MASK
from warpglass.isa.registry import Unit
from warpglass.isa.tma.layout import MAP_BYTES
from warpglass.ptx.steering import THROUGH_OBJECTS
from warpglass.ptx.syntax import SourceLine, Variable
from warpglass.toolchain.names import demangle, readable_names

_POINTER_BYTES = 8
EVERYWHERE = 0, 1 << 64
_ACCESSING = (Unit.MEMORY, Unit.TMA, Unit.TENSOR)
_LEAST_WRAPPED_ACCESSES = 16  # a kernel of one short call, such as an atomic, keeps its own line

_found_wrappers: WeakKeyDictionary[Program, list[tuple[str, int]]] = WeakKeyDictionary()


class Symbol(NamedTuple):
    """Its addresses are generic, and in the block of rank 0."""

    name: str
    start: int
    end: int


class Bounds(NamedTuple):
    """A launch's table of OpInfo, and the global memory that it may read and write. Atomics count as writes."""

    table: np.ndarray
    read: list[Range]
    written: list[Range]


def overlaps(ranges: list[Range], start: int, end: int) -> bool:
    return any(low < end and start < high for low, high in ranges)


def space_of(address: int) -> str:
    return next((space for space, window in WINDOWS.items() if address >> 32 == window >> 32), "global")


def without_rank(address: int) -> int:
    return WINDOWS["shared"] + (address & OFFSET_MASK) if space_of(address) == "shared" else address


class SymbolTable:
    def __init__(self, launch: Launch, kernel_info: KernelInfo) -> None:
        self._launch, self._kernel_info = launch, kernel_info
        self._variables = self._place_variables()
        params = ctypes.string_at(launch.plan.params, launch.plan.param_bytes)
        values = {at: int.from_bytes(params[at : at + _POINTER_BYTES], "little") for at in kernel_info.pointer_offsets}
        self._pointers = {at: found for at, value in values.items() if (found := self._around(value))}
        self._values = values

    def _place_variables(self) -> dict[Variable, Symbol]:
        program, found = self._launch.program, {}
        for variable, at in program.places.shared.items():
            is_dynamic = variable.is_extern or not variable.size
            end = self._launch.plan.shared_end if is_dynamic else at + variable.size
            found[variable] = Symbol(variable.name, WINDOWS["shared"] + at, WINDOWS["shared"] + end)
        for local, at in program.places.frames[program.entry].offsets.items():
            if isinstance(local, Variable) and local.space == "local":
                found[local] = Symbol(local.name, WINDOWS["local"] + at, WINDOWS["local"] + at + local.size)
        for variable, storage in program.image.storage.items():
            found[variable] = Symbol(variable.name, storage.ctypes.data, storage.ctypes.data + storage.nbytes)
        return found

    def _around(self, pointer: int) -> Range | None:
        """The arrays that begin at a pointer, an argument before its storage; or else all that hold it or end at it."""
        found = [each for each in self._launch.memory.allocations if each.start <= pointer <= each.end]
        found = [each for each in found if each.own_range[0] <= pointer <= each.own_range[1]]
        if mappings := whole_space(found, self._launch.memory.allocations):
            return min(each.start for each in mappings), max(each.end for each in mappings)
        near, starting = [each.own_range for each in found], [each for each in found if each.own_range[0] == pointer]
        if len(starting) > 1:
            registered = set(map(id, list(self._launch.device.allocations.values())))
            starting = [each for each in starting if id(each) not in registered] or starting
        chosen = [each.own_range for each in starting if pointer < each.own_range[1]] or near
        return (min(start for start, _ in chosen), max(end for _, end in chosen)) if chosen else None

    def _range(self, root: Root) -> Range | None:
        if isinstance(root, int):
            return self._pointers[root]
        symbol = self._variables.get(root.depot if isinstance(root, LocalArray) else root)
        if symbol and isinstance(root, LocalArray):
            return symbol.start + root.start, symbol.start + root.end
        return symbol and (symbol.start, symbol.end)

    def _hull(self, roots: frozenset[Root]) -> Range | None:
        ranges = [found for root in roots if (found := self._range(root))]
        if len(ranges) < len(roots) or len({space_of(start) for start, _ in ranges}) != 1:
            return None
        return min(start for start, _ in ranges), max(end for _, end in ranges)

    def _targets(self, roots: frozenset[Root], operand: int, space: str) -> list[Range]:
        """Where an access may go; empty if anywhere. A tensor map that is a parameter begins with its address."""
        if operand != TENSOR:
            hull = self._hull(roots)
            return [hull] if hull and space in ("", space_of(hull[0])) else []
        params = self._launch.program.places.params
        maps = [params.get(root) if isinstance(root, Variable) and root.size == MAP_BYTES else None for root in roots]
        tensors = [self._pointers[at] for at in maps if at is not None and at in self._pointers]
        return tensors if len(tensors) == len(roots) else []

    def assign(self) -> Bounds:
        table, read, written, placed = self._kernel_info.table.copy(), list[Range](), list[Range](), []
        for roots, references in self._kernel_info.references(self._launch.program, frozenset(self._pointers)).items():
            hull = self._hull(roots)
            spaces = ("", space_of(hull[0])) if hull else ()
            for operand, space, writes in {each[1:] for each in references}:
                if space in ("", "global"):
                    (written if writes else read).extend(self._targets(roots, operand, space) or [EVERYWHERE])
            if hull and (own := [each[:2] for each in references if each.operand != TENSOR and each.space in spaces]):
                numbers, slots = np.array(own).T
                table["bound_start"][numbers, slots], table["bound_size"][numbers, slots] = hull[0], hull[1] - hull[0]
                placed.append((hull, numbers, slots, len(roots)))
        for hull, numbers, slots, count in placed:
            if count == 1 and not overlaps(written, *hull):
                np.bitwise_or.at(table["unwritten"], numbers, (1 << slots).astype(np.uint32))
        for load, store, pointers in self._kernel_info.updates:
            if all(self._values[read] == self._values[written] for read, written in pointers):
                table["unwritten"][load] = table["updates"][store] = 1
        return Bounds(table, read + [EVERYWHERE] * self._kernel_info.uses(*THROUGH_OBJECTS), written)

    def shared_ends(self) -> list[int]:
        return sorted(end & OFFSET_MASK for _, start, end in self._variables.values() if space_of(start) == "shared")

    def at(self, address: int) -> Symbol | None:
        """What holds a generic address, or is nearest to it."""
        address, space = without_rank(address), space_of(address)
        symbols = [symbol for symbol in self._variables.values() if space_of(symbol.start) == space]
        if space == "global":
            symbols += [Symbol(each.name, *each.own_range) for each in self._launch.memory.allocations]
        nearest = min(symbols, key=lambda each: max(each.start - address, address - each.end + 1, 0), default=None)
        return nearest and nearest._replace(name=readable(nearest.name))


def readable(name: str) -> str:
    if name.startswith("__local_depot"):
        return "the thread's local arrays"
    return demangle(name).rpartition("::")[2] if name.startswith("_Z") else name


def kernel_name(symbol: str) -> str:
    """Without its template arguments and its parameters."""
    return readable_names(symbol)[-1]


def _calls(source: SourceLine | None) -> list[tuple[str, int]]:
    """Outermost first. A compiler gives line 0 to what it has merged from several lines."""
    found = []
    while source:
        found += [(source.file, source.line)] * bool(source.line)
        source = source.inlined_at
    return found[::-1]


def _wrappers(program: Program) -> list[tuple[str, int]]:
    """The calls that every access of a kernel is within, as when its body is one call of a library's operator."""
    if program not in _found_wrappers:
        accesses = [op for op in program.assembly.ops.values() if op.form.unit in _ACCESSING and "param" not in op.form]
        chains = [calls[:-1] for op in accesses if (calls := _calls(op.instruction.source))]
        common = takewhile(lambda level: len(set(level)) == 1, zip(*chains, strict=False))
        _found_wrappers[program] = [level[0] for level in common] if len(chains) >= _LEAST_WRAPPED_ACCESSES else []
    return _found_wrappers[program]


def _definition(program: Program) -> tuple[str, int] | None:
    """Of a Triton kernel, to which line it also puts down the calls of specialised warps."""
    first = next((calls for each in program.entry.body or () if (calls := _calls(each.source))), [])
    return first[0] if len(first) == 1 and first[0][0].endswith(".py") else None


def side_at(launch: Launch, place: int, action: str, block: Dim3 | None, thread: Dim3 | None) -> Side:
    """An inlined helper counts as the line that called it, unless it is the whole kernel."""
    ops, module = launch.program.assembly.ops, launch.program.image.module.name
    instruction = ops[place].instruction
    calls = _calls(instruction.source)
    if instruction.source and not calls:
        earlier = (_calls(op.instruction.source) for at, op in reversed(ops.items()) if at < place)
        calls = next(filter(None, earlier), [])[:1]
    wrappers = _wrappers(launch.program)
    if calls[: len(wrappers)] == wrappers:
        calls = calls[len(wrappers) :] or calls
    if len(calls) > 1 and calls[0] == _definition(launch.program):
        calls = calls[1:]
    (file, line), *inlined = calls or [(module, instruction.line)]
    return Side(action, file, line, module, instruction.line, instruction.opcode, block, thread, tuple(inlined))


def _split(index: int, sizes: Sequence[int]) -> Dim3:
    return index % sizes[0], index // sizes[0] % sizes[1], index // sizes[0] // sizes[1]


def thread_of(launch: Launch, cluster: int, warp: int, lane: int) -> tuple[Dim3, Dim3]:
    """The block and the thread, of a warp that is numbered within its cluster."""
    geometry = launch.geometry
    rank, index = divmod(warp, geometry.warps)
    axes = zip(_split(cluster, geometry.cluster_grid), geometry.cluster, _split(rank, geometry.cluster), strict=True)
    x, y, z = (outer * size + inner for outer, size, inner in axes)
    return (x, y, z), _split(index * LANES + lane, geometry.block)
