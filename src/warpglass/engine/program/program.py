"""One kernel, lowered for one GPU."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from warpglass.engine.fusion.fuser import Fuser, threshold
from warpglass.engine.fusion.handler import count_executions
from warpglass.engine.native import scheduler
from warpglass.engine.native.handler import Handler
from warpglass.engine.native.state import REGISTERS_AT, UNIFORMS_AT, Warp, round_up
from warpglass.engine.program.allocation import Lives, allocate, register_bytes
from warpglass.engine.program.assembly import Assembler
from warpglass.engine.program.binding import LANE_REGISTERS, Binder, without_aliases
from warpglass.engine.program.blocks import Body, arrange
from warpglass.engine.program.calls import STACK_POINTER, CallRewriter
from warpglass.engine.program.contraction import optimise
from warpglass.engine.program.image import Image
from warpglass.engine.program.ops import Op, load_error
from warpglass.engine.program.places import DEVICE_RUNTIME, CallGraph, Places
from warpglass.engine.program.polling import polling_loops, yield_before_overwrites
from warpglass.engine.program.provenance import Provenance
from warpglass.hardware.targets import Target
from warpglass.ptx.syntax import Function, Label, Register


@dataclass(frozen=True)
class Executable:
    code: np.ndarray
    furnish: int  # the addresses of the scheduler's routines
    run_cluster: int
    fuser: Fuser | None


class Program:
    """Making one checks every instruction that the kernel can reach. Machine code waits for the first launch."""

    def __init__(
        self, image: Image, entry: Function, capability: int, exact: bool, machine: type[Handler] = Handler
    ) -> None:
        self.image, self.entry, self.machine = image, entry, machine
        self._target = Target.parse(image.module.target)
        self._graph = CallGraph(image, entry)
        self.places = Places(image, entry, self._graph)
        self._rewriter = CallRewriter(image, self._graph, self.places)
        self.specials: set[str] = set()
        self.dropped: list[Op] = []  # those that only name an alias
        self.unset: list[Register] = []  # those that some path reads before it writes them
        self.registers = {register: getattr(Warp, name).offset for name, register in LANE_REGISTERS.items()}
        self.registers[STACK_POINTER] = REGISTERS_AT
        self.warp_bytes = REGISTERS_AT + register_bytes(STACK_POINTER)
        self.bodies = [self._lower(function) for function in self._graph.functions]
        called = (call.signature.name for call in self._graph.calls.values())
        self.uses_device_runtime = any(name.startswith(DEVICE_RUNTIME) for name in called)
        self.has_open_stack = bool(self._graph.cycle_of) or self._rewriter.allocates
        self.polling = polling_loops(self.bodies)
        assembler = Assembler(self._target, capability, exact, self.registers, self.places.param_bytes, self.polling)
        self.assembly = assembler.assemble(self.bodies, machine)
        self._check_groups()
        self.entry_place = self.assembly.starts[self.bodies[-1].blocks[0]]

    def _check_groups(self) -> None:
        ops = [op for op in self.assembly.ops.values() if op.mnemonic == "tcgen05" and op.form.get("group")]
        if other := next((op for op in ops if op.form.group != ops[0].form.group), None):
            problem = f"the kernel also has .{ops[0].form.group}, and all its tcgen05 instructions must agree on that"
            raise load_error(self.image.module, other.instruction, problem)

    def _lower(self, function: Function) -> Body:
        body, is_recursive = self._arranged(function, {}), function in self._graph.cycle_of
        if is_recursive:
            lives = Lives(body)
            sites = [site for site in self._rewriter.return_sites.values() if site in body.labels]
            saved = {site: [r for r in lives.entering(body.labels[site]) if r not in self.registers] for site in sites}
            body = self._arranged(function, saved)
        optimise(body, self._target, self.image.module.options, is_recursive)
        if not self.machine.observed:
            yield_before_overwrites(body, self._target)
        lives = Lives(body)
        self.unset += lives.unset
        self.warp_bytes = allocate(lives, self.registers, self.warp_bytes)
        return body

    def _arranged(self, function: Function, saved: dict[Label, list[Register]]) -> Body:
        binder = Binder(self.image, self._target, self.places, self.places.frames[function])
        code = binder.bind_all(self._rewriter.rewrite(function, saved))
        self.specials |= binder.specials
        if not self.machine.observed:
            code, dropped = without_aliases(code, self.places.param_bytes)
            self.dropped += dropped
        return arrange(code)

    def with_handlers(self, machine: type[Handler]) -> Program:
        """The same threaded code, run by another machine."""
        program = copy.copy(self)
        program.machine = machine
        vars(program).pop("executable", None)
        return program

    @cached_property
    def polls_memory(self) -> bool:
        """Whether a block may be waiting for another one."""
        return any("memory" in what for what in self.polling.values())

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.entry, self.places, self.assembly)

    @cached_property
    def has_atomics(self) -> bool:
        """Of any kind that global memory takes."""
        names = ("atom", "red", "cp.reduce", "multimem.red", "fabric")
        return any(variant.form.opcode.startswith(names) for variant in self.assembly.variants)

    @cached_property
    def has_tensor_memory(self) -> bool:
        return any(variant.form.opcode.startswith("tcgen05.") for variant in self.assembly.variants)

    @cached_property
    def uniforms(self) -> np.ndarray:
        """A block's uniforms, with room for the parameters first."""
        table = np.zeros(round_up(self.places.param_bytes, 8) // 8 + len(self.assembly.uniforms), np.uint64)
        for (_, value), place in self.assembly.uniforms.items():
            table[(place - UNIFORMS_AT) // 8] = value
        return table

    @cached_property
    def executable(self) -> Executable:
        routines = [routine.native() for routine in (scheduler.furnish, scheduler.run_cluster, count_executions)]
        code, (furnish, run_cluster, probe) = self.assembly.link(self.image.module, self.machine, *routines)
        executions = threshold() if self.machine is Handler else None
        if executions is None:
            return Executable(code, furnish, run_cluster, None)
        fuser = Fuser(self.assembly, self.bodies, self.registers, code, probe, executions)
        return Executable(code, furnish, run_cluster, fuser)
