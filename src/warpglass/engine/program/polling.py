"""Finds where a warp must let others run: in loops that may wait for them, and where a GPU's latency would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

from warpglass.engine.program.blocks import ENDS_BLOCK, BasicBlock, Body, Loop
from warpglass.engine.program.ops import Op
from warpglass.hardware.targets import Target
from warpglass.isa.registry import Unit, decode
from warpglass.ptx.syntax import Instruction, Register


def polling_loops(bodies: Sequence[Body]) -> dict[Loop, set[str]]:
    """Each with what it polls. The kernel's own body is the last."""
    in_callees = {op.form.polls for body in bodies[:-1] for block in body.blocks for op in block.ops}
    found = {}
    for loop in (loop for body in bodies for loop in body.loops):
        ops = [op for block in loop.blocks for op in block.all_ops]
        calls = any(op.mnemonic == "call" for op in ops)
        polled = ({op.form.polls for op in ops} | (in_callees if calls else set())) - {""}
        if polled and (calls or _is_steered_by_other_threads(ops)):
            found[loop] = polled
    return found


def _is_steered_by_other_threads(ops: Sequence[Op]) -> bool:
    """A poll's result can reach a branch through memory or a barrier's vote too. A plain counter never waits."""
    writers: dict[Register, list[Op]] = defaultdict(list)
    for op in ops:
        for register in op.writes():
            writers[register].append(op)
    pending = [op for op in ops if op.mnemonic in ENDS_BLOCK]
    while pending:
        sources = [writer for register in pending.pop().reads() for writer in writers.pop(register, ())]
        if any(source.form.unit in (Unit.MEMORY, Unit.CONTROL) for source in sources):
            return True
        pending += sources
    return False


class _Since(IntEnum):
    """What a warp has done since its last barrier."""

    NOTHING = 0
    READ_SHARED = 1
    THEN_GLOBAL = 2


def _after(state: _Since, op: Op) -> _Since:
    access = op.mnemonic, op.form.get("space").removesuffix("::cta")
    if op.mnemonic in ("bar", "barrier") and "warp" not in op.form.opcode:
        return _Since.NOTHING
    steps = [("ld", "shared"), ("ld", "global"), ("st", "shared")]  # each leads on from the state of its index
    return _Since((state + 1) % len(_Since)) if access == steps[state] else state


def yield_before_overwrites(body: Body, target: Target) -> None:
    """Many kernels read shared memory, load from global memory, and overwrite what they read, with no barrier between.

    That is a race, but on a GPU every warp has read long before the first load returns. Here a warp ends its turn.
    """
    entering: dict[BasicBlock, set[_Since]] = defaultdict(set)
    pending, overwrites = [(body.blocks[0], _Since.NOTHING)], set[Op]()
    while pending:
        block, state = pending.pop()
        if state not in entering[block]:
            entering[block].add(state)
            for op in (op for op in block.ops if op.form.unit in (Unit.MEMORY, Unit.CONTROL)):
                before, state = state, _after(state, op)
                overwrites.update([op] * (op.mnemonic == "st" and state is not before))
            pending += [(successor, state) for successor in block.successors]
    for block in body.blocks:
        for op in overwrites.intersection(block.ops):
            origin = Instruction("yield.*", (), op.instruction.line, op.instruction.source)
            block.ops.insert(block.ops.index(op), Op(decode(origin.opcode, target)[0], origin, None))
