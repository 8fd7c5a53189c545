"""Control flow, the stack and the clocks. The engine rewrites calls and the stack instructions to these operands."""

from __future__ import annotations

from warpglass.codegen.ops import minimum, trailing_zeros
from warpglass.codegen.types import BOOL, U32, U64
from warpglass.codegen.value import constant
from warpglass.errors import LoadError
from warpglass.isa.machine import Machine
from warpglass.isa.registry import Form, Unit, instruction
from warpglass.isa.signature import value_type

_FRAME_ALIGN = 16
_BEYOND_ANY_STACK = 1 << 24


@instruction("bra|call.uni?", "@target", Unit.CONTROL)
def branch(m: Machine, f: Form) -> None:
    m.jump("target")


@instruction("brx.idx.uni?", "index:u32, @targets*", Unit.CONTROL)
def branch_by_index(m: Machine, f: Form) -> None:
    m.jump_by(m.get("index"), "targets", "brx.idx has no target {}")


@instruction("call.uni?", "index:u64, @targets*", Unit.CONTROL)
def call_through_pointer(m: Machine, f: Form) -> None:
    m.jump_by(m.get("index"), "targets", "call through a pointer that is null, or not to a function of this prototype")


@instruction("call.uni?", "frame:u32, #function", Unit.CONTROL)
def call_driver(m: Machine, f: Form) -> None:
    m.call_host(m.get("frame"))


@instruction("ret.uni?", "site:u32, @sites*", Unit.CONTROL)
def return_to_caller(m: Machine, f: Form) -> None:
    m.jump_by(m.get("site"), "sites", "the return address was overwritten, by a write outside a local array")


@instruction("exit", "", Unit.CONTROL)
def end_thread(m: Machine, f: Form) -> None:
    m.exit()


@instruction("trap|brkpt", "", Unit.CONTROL)
def trap(m: Machine, f: Form) -> None:
    m.require(constant(0, BOOL), "trap", f"the kernel executed a {f.opcode} instruction")


@instruction("pmevent.mask?", "#event", Unit.CONTROL)
@instruction("griddepcontrol.<action>", "", Unit.CONTROL, since="sm_90", action="launch_dependents wait")
def inform_hardware(m: Machine, f: Form) -> None:
    """No counter listens for an event. In a run, a grid begins only when the one before it has ended."""


@instruction("stacksave.<type>", "top:u32, d=type", Unit.INTEGER, type="u32 u64")
def save_stack(m: Machine, f: Form) -> None:
    m.set("d", m.get("top").to(value_type(f.type)))


@instruction("stackrestore.<type>", "top=u32, a:type", Unit.INTEGER, type="u32 u64")
def restore_stack(m: Machine, f: Form) -> None:
    m.set("top", m.get("a").to(U32))


@instruction("alloca.<type>", "top+u32, d=type, size:type, #align?", Unit.INTEGER, type="u32 u64")
def allocate_on_stack(m: Machine, f: Form) -> None:
    align = m.constant("align") if m.has("align") else 8
    if not 0 < align <= 1 << 23 or align & (align - 1):
        raise LoadError(f"alloca's alignment must be a power of two up to 2**23, not {align}")
    start = (m.get("top") + (align - 1)) & -align
    size = minimum(m.get("size"), _BEYOND_ANY_STACK).to(U32)
    m.set("d", start.to(value_type(f.type)))
    m.set("top", minimum((start + size + (_FRAME_ALIGN - 1)) & -_FRAME_ALIGN, _BEYOND_ANY_STACK))


# The engine reads each of these special registers by an instruction of its name.
TIMERS = dict.fromkeys(["%clock", "%clock_hi", "%globaltimer_lo", "%globaltimer_hi"], "u32")
TIMERS |= dict.fromkeys(["%clock64", "%globaltimer"], "u64")

_CYCLES_A_READ = 32
_CYCLES_A_NANOSECOND = 2
_LONGEST_SLEEP_NS = 1_000_000


@instruction("|".join(TIMERS), lambda f: f"d={TIMERS[f.opcode]}", Unit.CONTROL)
def read_timer(m: Machine, f: Form) -> None:
    """Time moves with the work that a cluster has done, and predicts nothing."""
    now = m.clock(_CYCLES_A_READ)
    if f.opcode.startswith("%globaltimer"):
        now //= _CYCLES_A_NANOSECOND
    m.set("d", (now >> 32 if f.opcode.endswith("_hi") else now).to(value_type(TIMERS[f.opcode])))


@instruction("nanosleep.u32", "t:u32", Unit.CONTROL, since="sm_70")
def nanosleep(m: Machine, f: Form) -> None:
    m.clock(minimum(m.scalar("t", trailing_zeros(m.mask)), _LONGEST_SLEEP_NS).to(U64) * _CYCLES_A_NANOSECOND)
