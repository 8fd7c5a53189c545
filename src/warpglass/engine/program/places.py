"""The functions and variables that a kernel reaches, and their places in the parameter, shared and local spaces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from warpglass.engine.native.state import round_up
from warpglass.engine.program.image import Image, pack
from warpglass.engine.program.ops import load_error
from warpglass.errors import LoadError
from warpglass.ptx import flow, syntax
from warpglass.ptx.syntax import Function, Group, Instruction, Operand, Register, Symbol, Variable

DEVICE_RUNTIME = "__cudaCDP2"  # the prefix of the runtime's functions in a kernel
_RUNTIME_CALLS = """
    GetParameterBufferV2 LaunchDeviceV2 LaunchDeviceV2_ptsz GetLastError PeekAtLastError GetErrorString Malloc Free
    StreamCreateWithFlags StreamDestroy EventCreateWithFlags EventDestroy EventRecord StreamWaitEvent GetDevice
    MemcpyAsync MemsetAsync
"""
_HOST_FUNCTIONS = (
    *("vprintf", "__assertfail", "malloc", "free", "cudaGraphSetConditional"),
    *(DEVICE_RUNTIME + name for name in _RUNTIME_CALLS.split()),
)

RESERVED_SHARED_BYTES = 1024  # variables follow the system's share, as on the hardware, so a null address faults
MAX_LOCAL_BYTES = 512 << 10
SLOT_ALIGN = 16

_MAX_PARAM_BYTES = 32764
_MAX_STATIC_SHARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Call:
    results: tuple[Operand, ...]
    callee: Function | Register
    arguments: tuple[Operand, ...]
    signature: Function  # the callee, or what an indirect callee is declared to look like
    candidates: tuple[Function, ...]


def size_of(parameter: Variable | Register) -> int:
    return parameter.size if isinstance(parameter, Variable) else max(syntax.TYPE_BITS[parameter.type] // 8, 1)


def _shape(function: Function) -> tuple[list[int], list[int]]:
    return [*map(size_of, function.returns)], [*map(size_of, function.params)]


def _named(operands: tuple[Operand, ...]) -> Iterator[Variable | Function]:
    for operand in operands:
        if type(operand) is Symbol:
            yield operand.target
        elif type(operand) is syntax.Address and type(operand.base) is Variable:
            yield operand.base
        elif type(operand) is syntax.Vector or type(operand) is Group:
            yield from _named(operand.items)


class CallGraph:
    def __init__(self, image: Image, entry: Function) -> None:
        self._image = image
        self.calls: dict[Instruction, Call] = {}
        self.variables: set[Variable] = set()
        self.callees: dict[Function, list[Function]] = {}
        pending = [entry]
        while pending:
            function = pending.pop()
            if function not in self.callees:
                self.callees[function] = self._scan(function)
                pending += self.callees[function]
        found = list(self.callees)
        indices = {function: index for index, function in enumerate(found)}
        order = flow.nest([[indices[callee] for callee in self.callees[function]] for function in found])
        cycles = [[found[node] for node in member.nodes] for member in order if isinstance(member, flow.Loop)]
        self.cycle_of = {function: index for index, cycle in enumerate(cycles) for function in cycle}
        # Callees come first, so that lanes inside a call run before those that have passed it.
        self.functions = [found[node] for node in flow.Loop(order).nodes][::-1]

    def _scan(self, function: Function) -> list[Function]:
        callees: list[Function] = []
        for instruction in function.body or ():
            self.variables.update(target for target in _named(instruction.operands) if isinstance(target, Variable))
            if instruction.mnemonic == "call":
                try:
                    self.calls[instruction] = self._read_call(instruction.operands)
                except LoadError as error:
                    raise load_error(self._image.module, instruction, error) from None
                callees += self.calls[instruction].candidates
        return list(dict.fromkeys(callees))

    def _read_call(self, operands: tuple[Operand, ...]) -> Call:
        rest = list(operands)
        results = _take_group(rest)
        callee = rest.pop(0) if rest else None
        arguments = _take_group(rest) if len(rest) > isinstance(callee, Register) else ()
        if isinstance(callee, Symbol) and isinstance(callee.target, Function) and not rest:
            call = Call(results, callee.target, arguments, callee.target, _direct_candidates(callee.target))
        elif isinstance(callee, Register) and len(rest) == 1:
            call = Call(results, callee, arguments, *self._indirect_candidates(rest[0]))
        else:
            mend = "write `call (results), function, (arguments)`, and a prototype if indirect"
            raise LoadError(f"malformed call; {mend}")
        if (len(results), len(arguments)) != (len(call.signature.returns), len(call.signature.params)):
            raise LoadError(
                f"{call.signature.name} takes {len(call.signature.params)} arguments and gives "
                f"{len(call.signature.returns)} results, but this call has {len(arguments)} and {len(results)}"
            )
        return call

    def _indirect_candidates(self, declared: Operand) -> tuple[Function, tuple[Function, ...]]:
        listed = list(_named((declared,)))
        if len(listed) == 1 and isinstance(listed[0], Variable):
            listed = [relocation.target for relocation in listed[0].relocations]
        functions = [target for target in listed if isinstance(target, Function)]
        if not functions:
            raise LoadError("an indirect call ends with a .callprototype, a .calltargets or a table of functions")
        pool = dict.fromkeys([*functions, *self._pointed_to])
        return functions[0], tuple(f for f in pool if _is_callable(f) and _shape(f) == _shape(functions[0]))

    @cached_property
    def _pointed_to(self) -> list[Function]:
        targets = [relocation.target for variable in self._image.variables for relocation in variable.relocations]
        for function in self._image.functions:
            targets += (t for each in function.body or () if each.mnemonic != "call" for t in _named(each.operands))
        return [target for target in targets if isinstance(target, Function)]

    def may_reenter(self, caller: Function, call: Call) -> bool:
        cycle = self.cycle_of.get(caller)
        return cycle is not None and any(self.cycle_of.get(callee) == cycle for callee in call.candidates)


def _take_group(operands: list[Operand]) -> tuple[Operand, ...]:
    first = operands[0] if operands else None
    if not isinstance(first, Group):
        return ()
    del operands[0]
    return first.items


def _is_callable(function: Function) -> bool:
    return function.body is not None and not function.is_entry


def _direct_candidates(callee: Function) -> tuple[Function, ...]:
    if _is_callable(callee):
        return (callee,)
    if callee.is_entry:
        raise LoadError(f"{callee.name} is a kernel, which cannot be called; make it a .func")
    if callee.name in _HOST_FUNCTIONS:
        return ()
    if callee.name.lstrip("_").startswith("cuda"):
        name = callee.name.replace(DEVICE_RUNTIME, "cuda")
        raise LoadError(f"{name} is not supported in a kernel; call it on the host")
    raise LoadError(f"function {callee.name} is declared but not defined; put its definition in the same file")


def passing_offsets(signature: Function) -> tuple[dict[Variable | Register, int], int]:
    """A frame begins with the return site, the results and the parameters, so a caller needs only the signature."""
    offsets, end = {}, SLOT_ALIGN
    for parameter in [*signature.returns, *signature.params]:
        offsets[parameter] = end
        end += round_up(size_of(parameter), SLOT_ALIGN)
    return offsets, end


@dataclass(frozen=True)
class Frame:
    offsets: dict[Variable | Register, int]
    size: int
    pointer: Register | None  # a kernel's own frame is at 0


class Places:
    def __init__(self, image: Image, entry: Function, graph: CallGraph) -> None:
        self._where = f"{image.module.name}:{entry.line}: kernel {entry.name}"
        parameters = [parameter for parameter in entry.params if isinstance(parameter, Variable)]
        if len(parameters) != len(entry.params):
            raise LoadError(f"{self._where} has a .reg parameter; a kernel's parameters are .param")
        self.params, self.param_bytes = pack(parameters)
        self._limit("parameters", self.param_bytes, _MAX_PARAM_BYTES, "pass a pointer instead")
        declared = [*image.module.variables.values(), *(v for f in graph.functions[::-1] for v in f.variables)]
        used = [variable for variable in declared if variable in graph.variables]
        self._place_shared([variable for variable in used if variable.space == "shared"])
        self.frame_align = max([SLOT_ALIGN, *(v.align for v in used if v.space in ("local", "param"))])
        self.frames = {function: self._frame(function, graph) for function in graph.functions}
        depths: dict[Function, int] = {}
        for function in graph.functions:
            callees = [depths.get(callee, 0) for callee in graph.callees[function]]
            passed = [passing_offsets(graph.calls[i].signature)[1] for i in function.body or () if i in graph.calls]
            depths[function] = self.frames[function].size + max([*callees, *passed], default=0)
        self.stack_bytes = round_up(depths[entry], self.frame_align)
        self._limit("local memory a thread", self.stack_bytes, MAX_LOCAL_BYTES, "move large arrays to global memory")

    def _place_shared(self, variables: list[Variable]) -> None:
        dynamic = [variable for variable in variables if variable.is_extern or not variable.size]
        self.shared, end = pack((v for v in variables if v not in dynamic), RESERVED_SHARED_BYTES)
        self.static_shared_bytes = end - RESERVED_SHARED_BYTES
        self._limit("static shared memory", self.static_shared_bytes, _MAX_STATIC_SHARED_BYTES, "make it dynamic")
        self.dynamic_shared_at = round_up(end, max([16, *(v.align for v in dynamic)])) if dynamic else end
        self.shared |= dict.fromkeys(dynamic, self.dynamic_shared_at)

    def _frame(self, function: Function, graph: CallGraph) -> Frame:
        passed, start = ({}, 0) if function.is_entry else passing_offsets(function)
        own = [v for v in function.variables if v.space in ("local", "param") and v in graph.variables]
        offsets, end = pack(own, start, SLOT_ALIGN)
        pointer = None if function.is_entry else Register("frame", "u32")
        return Frame(dict([*passed.items(), *offsets.items()]), round_up(end, self.frame_align), pointer)

    def _limit(self, what: str, size: int, limit: int, mend: str) -> None:
        if size > limit:
            raise LoadError(f"{self._where} has {size} bytes of {what}, over the limit of {limit}; {mend}")
