"""Puts a violation, a fault or a deadlock into words: the kind, the sides, and the likely mend."""

from __future__ import annotations

import re
from dataclasses import replace

from warpglass.check.checker import Checker
from warpglass.check.findings import Finding, Side, finding_at
from warpglass.check.native.problems import INCOMPLETE, TCGEN05_WAIT, Problem
from warpglass.check.native.state import (
    BAND_LANES,
    CELLS,
    ISSUER_AT,
    SCOPE_AT,
    TENSOR_WINDOW,
    WINDOWS,
    AgentKind,
    BlockState,
    Epoch,
    Scope,
    Trait,
    Violation,
    WarpState,
)
from warpglass.check.symbols import Symbol, readable, side_at, space_of, thread_of, without_rank
from warpglass.engine.deadlock import waits_of
from warpglass.engine.faults import note_text
from warpglass.engine.launch import Launch, block_index, lanes_in, thread_index
from warpglass.engine.native.control import SPINNING
from warpglass.engine.native.state import SPACES, Note, Status, Warp
from warpglass.errors import KernelFault
from warpglass.isa.machine import TENSOR_COLUMNS

_MENDS = {
    "leak": "Have one warp call tcgen05.dealloc on every path, after the block's last use of Tensor Memory.",
    "out-of-bounds": "Check the index against the size, and the guard before it.",
    "misaligned": "Align the address, the pitch and the offset to the access, or use a narrower one.",
}
# What a programmer calls an asynchronous operation, by the start of its opcode. The first that fits counts.
_OPERATIONS = {
    "cp.async.bulk.tensor": "TMA copy",
    "cp.async.bulk": "bulk copy",
    "cp.reduce": "bulk reduction",
    "cp.async.mbarrier": "",
    **{name: name for name in ("cp.async", "wgmma", "st.async", "red.async")},
    **{f"tcgen05.{name}": f"tcgen05.{name}" for name in ("mma", "cp", "shift", "ld", "st")},
}
_MAX_SIDES = 8
_PROBLEMS = {int(problem): problem for problem in Problem}
_USES = (Problem.UNDEFINED_BRANCH, Problem.UNDEFINED_ADDRESS, Problem.UNDEFINED_OUTPUT, Problem.PADDING_OUTPUT)
_BETWEEN_PROGRAMS = "Give each program elements of its own, or use atomics, or a lock that acquires and releases."
_WITHIN_A_PROGRAM = "Put a barrier between them, as tl.debug_barrier() does."
_WAITS = {
    AgentKind.COPIES: "Commit the copy, wait with a cp.async.wait_group count that covers it, then put a barrier "
    "before other threads use the data.",
    AgentKind.BULK_READS: "Commit the copy, and have its thread wait with cp.async.bulk.wait_group.read before the "
    "barrier that lets the source be reused.",
    AgentKind.BULK_WRITES: "Commit the copy, and have its thread wait with cp.async.bulk.wait_group, without .read.",
    AgentKind.WGMMA: "Wait with wgmma.wait_group before the stage is released or overwritten.",
    AgentKind.MBARRIERS: "Wait on the copy's mbarrier first; check the parity, and that expect_tx counts every byte.",
}


def _who(side: Side) -> str:
    return f"thread {side.thread} of block {side.block}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _relative(address: int, symbol: Symbol) -> str:
    if address < symbol.start:
        return f"{symbol.start - address} bytes before the start of {symbol.name}"
    if address >= symbol.end:
        return f"offset {address - symbol.start} of {symbol.name}, which has {symbol.end - symbol.start} bytes"
    return f"offset {address - symbol.start} of {symbol.name}"


def _tensor_cell(address: int) -> str | None:
    if address >> 32 != TENSOR_WINDOW >> 32:
        return None
    band, column = divmod((address - TENSOR_WINDOW) % CELLS, TENSOR_COLUMNS)
    return f"column {column}, lanes {band * BAND_LANES} to {(band + 1) * BAND_LANES - 1}, of Tensor Memory"


class _Wording:
    def __init__(self, checker: Checker, violation: Violation) -> None:
        self._checker, self._launch, self._violation = checker, checker.launch, violation
        self._problem = _PROBLEMS[violation.problem]
        self._epochs = [violation.own, violation.other][: 1 + bool(violation.other.time)]
        actions = self._problem.actions or [self._access(epoch) for epoch in self._epochs]
        self._sides = [self._side(epoch, action) for epoch, action in zip(self._epochs, actions, strict=False)]
        self._address, self._cells = without_rank(violation.address), _tensor_cell(violation.address)
        is_in_memory = violation.address and not self._problem.actions and not self._cells
        self._symbol = self._find_symbol() if is_in_memory else None

    def _find_symbol(self) -> Symbol | None:
        own, checker = self._violation.own, self._checker
        if self._problem is not Problem.OUT_OF_BOUNDS:
            return checker.symbols.at(self._address)
        start, size = checker.bounds_at(own.op, int(bool(own.traits & Trait.SECOND)))
        if space_of(start) == "local":
            return Symbol("a local array", start, start + size)
        return checker.symbols.at(start if self._address < start else start + size - 1)

    def _operation(self, epoch: Epoch) -> str:
        opcode = self._launch.program.assembly.ops[epoch.op].form.opcode
        return next((name for start, name in _OPERATIONS.items() if opcode.startswith(start)), "")

    def _access(self, epoch: Epoch) -> str:
        if self._launch.program.assembly.ops[epoch.op].form.opcode.startswith(("call", "tcgen05.dealloc")):
            return "frees"
        writes = epoch.traits & Trait.WRITES
        if epoch.traits & Trait.MBARRIER:
            changes = "invalidates" if epoch.traits & Trait.REPLACES else "initialises"
            return f"{changes if writes else 'uses'} an mbarrier at"
        verb = "atomically updates" if epoch.traits & Trait.ATOMIC else "writes" if writes else "reads"
        return f"issues a {name} that {verb}" if (name := self._operation(epoch)) else verb

    def _side(self, epoch: Epoch, action: str) -> Side:
        block, thread = thread_of(self._launch, epoch.cluster, epoch.traits >> ISSUER_AT, epoch.lanes)
        return side_at(self._launch, epoch.op, action, block, thread)

    def _agent_kind(self, epoch: Epoch) -> AgentKind:
        if epoch.agent >= self._checker.first_mbarrier_agent:
            return AgentKind.MBARRIERS
        return AgentKind(epoch.agent // (self._launch.plan.blocks * self._launch.plan.warps))

    def _finding(self, kind: str, message: str, mend: str, sides: list[Side]) -> Finding:
        own, other, detail, symbol = self._sides[0], self._sides[-1], self._violation.address, self._symbol
        line = f"line {other.line}" if other.file == own.file else f"{other.file}:{other.line}"
        it = "" if self._problem.actions else " it"
        unnamed = f"{space_of(self._address)} address {detail & 0xFFFF_FFFF:#x}"
        text = message.format(
            own=f"{_who(own)} {own.action}",
            other=f"{_who(other)} {other.action.replace(' an mbarrier at', '')}{it} at {line}",
            where=_relative(self._address, symbol) if symbol else self._cells or unnamed,
            other_line=line,
            other_block=other.block,
            other_operation=self._operation(self._epochs[-1]),
            detail=detail,
            barrier=detail & 0xFF,
            count=detail >> 8 & 0xFFF,
            other_count=detail >> 20,
        )
        sides = [replace(side, action=side.action.removesuffix(" at").removesuffix(" on")) for side in sides]
        variable, offset = (symbol.name, self._address - symbol.start) if symbol else (None, None)
        first, count, made = sides[0], self._violation.count, self._checker.allocation_of(symbol)
        return Finding(kind, first.file, first.line, _sentence(text), mend, count, variable, offset, tuple(sides), made)

    def finding(self) -> Finding:
        if self._problem is Problem.RACE:
            return self._race()
        if self._problem in _USES:
            return self._undefined()
        if self._problem is Problem.UNDEFINED_COPY:
            self._sides[0] = replace(self._sides[0], action=self._sides[0].action.replace("writes", "reads"))
        if self._problem is Problem.PEER_EXITED:
            self._sides[1] = replace(self._sides[1], action="exits")
            if self._epochs[0].traits & Trait.MUST_PRECEDE_EXIT and self._is_in_own_block:
                message = "{own} shared memory, and the block may exit before it has done so."
                is_load = self._agent_kind(self._epochs[0]) is AgentKind.MBARRIERS
                wait = "on the copy's mbarrier" if is_load else "with cp.async.bulk.wait_group.read"
                mend = self._wait(self._epochs[0], f"Wait {wait} before exiting.")
                return self._finding("missing-wait", message, mend, self._sides)
        return self._finding(self._problem.kind, self._problem.message, self._problem.mend, self._sides)

    @property
    def _is_in_own_block(self) -> bool:
        return self._sides[0].block == self._sides[1].block or not self._epochs[0].traits & Trait.WRITES

    def _race(self) -> Finding:
        own, other = self._epochs
        # No wait would help between clusters that never signal to each other.
        may_synchronise = own.cluster == other.cluster or self._checker.kernel_info.publishes
        if (kind := self._agent_kind(other)) is not AgentKind.THREADS and may_synchronise:
            return self._finding("missing-wait", INCOMPLETE, self._wait(other, _WAITS[kind]), self._sides)
        return self._finding("race", Problem.RACE.message, self._ordering(), self._sides)

    def _wait(self, epoch: Epoch, usual: str) -> str:
        return TCGEN05_WAIT if self._operation(epoch).startswith("tcgen05") else usual

    def _ordering(self) -> str:
        own, other = self._epochs
        if (own.traits | other.traits) & Trait.MBARRIER:
            return "Put a barrier of the block, or of the cluster, between an mbarrier's initialisation and its uses."
        if all(epoch.traits >> SCOPE_AT & 3 != Scope.WEAK for epoch in self._epochs):
            return "Give both a scope that includes both threads: .gpu, or atomicAdd for atomicAdd_block."
        if self._sides[0].file.endswith(".py") and self._agent_kind(own) is AgentKind.THREADS:
            return _BETWEEN_PROGRAMS if own.cluster != other.cluster else _WITHIN_A_PROGRAM
        if own.cluster != other.cluster:
            return (
                "Only a release and an acquire order blocks: put __threadfence() before the flag or counter is "
                "written and after it is read. Or use atomics, or separate arrays."
            )
        if self._sides[0].block != self._sides[1].block:
            return "Put a cluster barrier or an mbarrier between them."
        if self._agent_kind(own) is AgentKind.MBARRIERS:
            return "Release the stage only after its last use, and wait for every consumer before refilling it."
        is_one_warp = own.traits >> ISSUER_AT == other.traits >> ISSUER_AT
        return f"Put {'__syncwarp() or ' * is_one_warp}__syncthreads() between them, or use atomics."

    def _undefined(self) -> Finding:
        """It is placed where the value came from, which is the cause of all its uses."""
        effect = self._problem.message
        use = replace(self._sides[0], action=f"has a value that {effect}")
        if len(self._sides) == 1:
            message = f"A register that was never written {effect}, in {_who(use)}."
            return self._finding("uninitialized", message, "Give the variable a value on every path.", [use])
        origin, buffers = self._sides[1], self._checker.buffers
        if buffers and (buffer := buffers.at(self._violation.address)) and buffer.has_shadow:
            from warpglass.check.undefined import undefined_finding  # a check of one launch is quicker without

            found = buffer.origin_at(self._violation.address)
            return replace(undefined_finding(found, effect, [origin, use]), count=self._violation.count)
        self._sides = [origin, use]
        if origin.opcode.startswith("shfl"):
            message = f"A shuffle reads a lane that takes no part in it, and the value {effect} at {{other_line}}."
            mend = "Bring that lane into the shuffle, or ignore the value that comes from it."
            return self._finding("barrier", message, mend, [replace(origin, action="shuffles"), use])
        message = f"{{where}} is read before anything has written it, and the value {effect} at {{other_line}}."
        mend = "Write it first, or leave it out of the result."
        if origin.opcode.startswith("tcgen05.mma"):
            mend = "Turn enable-input-d off for a tile's first product, and fill A and the scale factors before it."
        return self._finding("uninitialized", message, mend, self._sides)


def finding_of(checker: Checker, violation: Violation) -> Finding:
    return _Wording(checker, violation).finding()


def _side_of_note(launch: Launch, note: Note, action: str) -> Side:
    warp = Warp.from_address(note.warp)
    thread = thread_index(warp, lanes_in(note.lanes)[0])
    return side_at(launch, note.op - launch.plan.code, action, block_index(warp), thread)


def _last_dealloc(launch: Launch, note: Note) -> Side | None:
    epoch = BlockState.from_address(WarpState.from_address(Warp.from_address(note.warp).watch).block).freeing
    if not epoch.time:
        return None
    return side_at(launch, epoch.op, "frees", *thread_of(launch, epoch.cluster, epoch.agent, 0))


def fault_finding(checker: Checker, fault: KernelFault) -> Finding:
    stopped = [each.state.note for each in checker.residents if each.state.status in (Status.FAULT, Status.HOST_CALL)]
    note = next(note for note in stopped if block_index(Warp.from_address(note.warp)) == fault.block)
    side = _side_of_note(checker.launch, note, ("writes" if note.writes else "reads") if note.space else "faults")
    bounds = (checker.bounds_at(note.op - checker.launch.plan.code, operand) for operand in range(2))
    overruns = any(size and space_of(start) == "global" for start, size in bounds)
    if (buffer := checker.buffers and checker.buffers.at(fault.address or 0)) and buffer.freed and not overruns:
        from warpglass.check.conflicts import freed_finding

        return freed_finding("The kernel", [side], buffer, fault.address or 0)
    problem = str(fault).rpartition("\n  in kernel ")[0].removeprefix(f"{fault.file}:{fault.line}: ")
    problem = re.sub(r"\b_Z\w+", lambda name: readable(name[0]), problem)
    message = f"{_sentence(problem)}. Thread {side.thread} of block {side.block} ends the kernel there."
    variable = offset = symbol = None
    if note.space and fault.address is not None and SPACES[note.space] not in ("const", "param"):
        address = without_rank(fault.address + WINDOWS.get(SPACES[note.space].partition(":")[0], 0))
        if symbol := checker.symbols.at(address):
            variable, offset = symbol.name, address - symbol.start
    mend, sides = _MENDS.get(fault.kind, ""), [side]
    if "has not allocated" in problem and (freeing := _last_dealloc(checker.launch, note)):
        message += f" The block has freed Tensor Memory at line {freeing.line}."
        mend, sides = "Put a barrier between every warp's last use and tcgen05.dealloc.", [side, freeing]
    finding = finding_at(fault.kind, message, mend, sides)
    return replace(finding, variable=variable, offset=offset, allocation=checker.allocation_of(symbol))


def _diagnose(note: Note, opcode: str) -> tuple[int, str]:
    """How likely a wait is to be the cause rather than a consequence, and the mend if it is."""
    if opcode.startswith("mbarrier"):
        _, _, pending, expected, owed = note.details[:5]
        if owed < 0:
            return 6, f"The copies bring {-owed} bytes more than expect_tx announces; count every byte of the phase."
        if owed > 0 and not pending:
            return 6, f"expect_tx announces {owed} bytes more than the copies bring; count only those of the phase."
        if pending < expected:
            return 5, (f"mbarrier.init asks for {expected} arrivals, and {expected - pending} come; count who arrives.")
        return 2, (
            "Nothing arrives in this phase. Check the parity, which flips with each use of the mbarrier and carries "
            "over from one tile to the next, and that every use has its arrival."
        )
    if "member mask" in note_text(note):
        return 4, "Name only the lanes that take this branch, or move the instruction out of it."
    if opcode.startswith(("bar", "wgmma")):
        is_named = not opcode.startswith("barrier.cluster") and note.details[0] != 0
        mend = "Every thread that a barrier counts must reach it; check its count and the branches before it."
        return 3 if is_named else 1, mend
    return 1, "Check that what is awaited gets written, by a thread that can run meanwhile."


def _is_at_block_barrier(launch: Launch, note: Note) -> bool:
    op = launch.program.assembly.ops[note.op - launch.plan.code]
    return op.form.opcode == "bar.sync" and len(op.instruction.operands) == 1


def _polls_together(launch: Launch, notes: list[Note]) -> bool:
    """A block's only barrier always opens. Warps that are all seen there go round a loop, as Triton's do to poll."""
    are_at_barrier = all(_is_at_block_barrier(launch, note) for note in notes)
    return launch.program.polls_memory and are_at_barrier and len({note.details[0] for note in notes}) == 1


def deadlock_finding(checker: Checker, fault: KernelFault) -> Finding:
    launch, waits = checker.launch, dict[object, tuple[int, str, Side]]()
    for resident in sorted(checker.residents, key=lambda resident: resident.state.index):
        notes = waits_of(resident) if resident.state.live_warps else []
        polls = _polls_together(launch, notes)
        if any(note_text(note) == SPINNING for note in notes):  # the block's other warps only wait for the poll's end
            notes = [note for note in notes if not _is_at_block_barrier(launch, note)]
        for note in notes:
            side = _side_of_note(launch, note, SPINNING if polls else note_text(note))
            rank, mend = _diagnose(note, "" if polls else side.opcode)
            waits.setdefault((side.file, side.line, side.action), (rank, mend, side))
    ranked = sorted(waits.values(), key=lambda wait: -wait[0])[:_MAX_SIDES]
    if not ranked:
        file = fault.file or launch.program.image.module.name
        return Finding("deadlock", file, fault.line or 0, "No thread can go on.")
    sides = tuple(side for _, _, side in ranked)
    sentences = [f"At line {side.line}, thread {side.thread} of block {side.block} {side.action}." for side in sides]
    if launch.unstarted and launch.program.polls_memory:
        sentences.append(f"{launch.unstarted * launch.plan.blocks} blocks cannot start until others end.")
    return finding_at("deadlock", " ".join(["No thread can go on.", *sentences]), ranked[0][1], sides)
