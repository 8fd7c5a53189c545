"""tcgen05.mma, where one thread starts a product for its block or a pair of blocks, and what awaits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product as combinations
from typing import Any

from warpglass.codegen.floats import narrow, widen
from warpglass.codegen.flow import loop, spill, when
from warpglass.codegen.ops import concatenate, select
from warpglass.codegen.routine import routine
from warpglass.codegen.types import BOOL, F32, PTR, U32
from warpglass.codegen.value import Value, constant, vector
from warpglass.errors import LoadError
from warpglass.isa import mbarrier
from warpglass.isa.events import Event
from warpglass.isa.machine import ALL_LANES, LANES, Access, Machine
from warpglass.isa.matrix.arithmetic import SUMS, Columns, multiply
from warpglass.isa.matrix.layouts import COLUMN_BYTES
from warpglass.isa.matrix.panels import Panel
from warpglass.isa.matrix.product import FP4_FRACTION_BITS, Product, Rule
from warpglass.isa.mbarrier import WIDE_MULTICAST, each_destination
from warpglass.isa.memory import each_issuer
from warpglass.isa.registry import Form
from warpglass.isa.tcgen05.operands import LOOKS_UP, PANEL_WIDTH, InstructionDescriptor, Kind, Operands
from warpglass.isa.tcgen05.tensor_memory import (
    QUADRANT_BYTES,
    QUADRANTS,
    RUBIN,
    TensorMemory,
    blocks_of,
    each_tensor_memory,
    own_rank,
    tcgen05,
)
from warpglass.isa.tma.bulk import MULTICASTS, cta_mask

_MAX_HALVINGS = 15
_USES = ("fill", "use", "lastuse", "discard")
_SCALE_SIZES = {
    "kind::mxf8f6f4": ("", "scale_vec::1X", "block32"),
    "kind::mxf4": ("", "scale_vec::2X", "block32"),
    "kind::mxf4nvf4": ("scale_vec::2X", "scale_vec::4X", "block16", "block32"),
}


def _product(m: Machine, kind: Kind, is_sparse: bool) -> Product:
    """With 32-bit results, which serves to unpack for any."""
    d = "s32" if "s32" in kind.results.values() else "f32"
    rule = Rule(kind.k, FP4_FRACTION_BITS if kind.bits == 4 else 25) if m.exact and d == "f32" else None
    is_unpaired = is_sparse and kind.bits == 4 and m.capability == RUBIN
    return Product(kind.bits, kind.k, d, is_sparse, rule=rule, width=PANEL_WIDTH, is_unpaired=is_unpaired)


def _variants(idesc: InstructionDescriptor, product: Product) -> list[tuple[Value, Product]]:
    """The arithmetics that a descriptor can choose among."""
    if product.d != "s32":
        return [(idesc.result == code, product._replace(d=d)) for code, d in idesc.kind.results.items()]
    if product.bits == 16:
        return [(constant(1, BOOL), product)]
    return [(idesc.saturates, product._replace(mode="satfinite")), (~idesc.saturates, product)]


@dataclass(frozen=True)
class _Cells(Columns):
    """Accumulators in the `enabled` lanes of a quadrant. An FP16 result is the low half of its cell."""

    kind: str
    enabled: Value
    accumulates: Value
    halvings: int

    def load(self, row: Value, lanes: int, column: Value) -> list[Value]:
        cells = [select(self.accumulates, cell, 0) for cell in super().load(row, lanes, column)]
        numbers = [widen(cell.unsigned, "f16") for cell in cells] if self.kind == "f16" else cells
        return [number * 2.0**-self.halvings for number in numbers] if self.halvings else numbers

    def store(self, row: Value, column: Value, values: Sequence[Value]) -> None:
        chosen = self.enabled >> row & vector([1 << lane for lane in range(values[0].type.lanes)], U32) != 0
        for cell, value in zip(self.cells(row, column), values, strict=True):
            cell.store_blend(chosen, narrow(value, "f16").to(U32) if self.kind == "f16" else value)


@routine(PTR, U32, PTR, U32, PTR, U32, U32, BOOL)
def _multiply(
    a: Value, row: Value, b: Value, column: Value, d: Value, columns: Value, enabled: Value, accumulates: Value,
    *, product: Product, halvings: int,
) -> None:  # fmt: skip
    cells = _Cells(d, COLUMN_BYTES, SUMS[product.d], product.d, enabled, accumulates, halvings)
    multiply(Panel(product, a, row), Panel(product, b, column), cells, LANES, columns)


def _halvings(m: Machine, f: Form) -> int:
    count = m.constant("halvings") if m.has("halvings") else 0
    if not 0 <= count <= _MAX_HALVINGS:
        raise LoadError(f"scale-input-d of {f.opcode} is {count}; use 0 to {_MAX_HALVINGS}")
    return count


def _enabled_lanes(f: Form, tmem: TensorMemory, lane: Value, quadrant: Value, used: Value) -> Value:
    if not tmem.m.has("disabled"):
        return used
    disabled = spill(concatenate(tmem.m.scalars("disabled", lane)))
    return used & ~disabled.load(used.type, tmem.rank % blocks_of(f) * QUADRANTS + quadrant)


def _announce(m: Machine, f: Form, lane: Value, idesc: InstructionDescriptor) -> None:
    if m.observed:
        shared_rows = idesc.n // blocks_of(f) * (1 + idesc.is_sparse) + idesc.rows * int(m.has("a_desc"))
        multiply_adds = idesc.rows * idesc.n * idesc.words * (32 // idesc.kind.bits)
        shared_bytes = shared_rows * idesc.words * F32.size
        m.announce(Event.PRODUCT, 1 << lane, Access("shared"), multiply_adds, idesc.is_halved, shared_bytes)


def mma(m: Machine, f: Form) -> None:
    """The collector modifiers only permit a reuse of operands, so they change no result."""
    with each_issuer(m, "tcgen05") as lane:
        idesc = InstructionDescriptor(m, f, lane)
        _announce(m, f, lane, idesc)
        if not m.multiplies:
            return
        product = _product(m, idesc.kind, idesc.is_sparse)
        with each_tensor_memory(m, f, lane) as tmem, loop(idesc.steps) as step:
            operands = Operands(tmem, lane, idesc, product, blocks_of(f))
            operands.read_a(step)
            b, accumulates = operands.read_b(step), m.scalar("accumulates", lane) | (step != 0)
            used = select(idesc.is_halved, 0xFFFF << operands.first_lane, ALL_LANES)
            with loop(QUADRANTS) as quadrant:
                share = b.from_row(idesc.part_of(quadrant) * idesc.columns)
                d = operands.d + quadrant * QUADRANT_BYTES
                arguments = operands.a.pointer, quadrant * LANES, share.pointer, share.first, d, idesc.columns
                enabled = _enabled_lanes(f, tmem, lane, quadrant, used)
                for is_chosen, variant in _variants(idesc, product):
                    with when(is_chosen & (enabled != 0)):
                        _multiply(*arguments, enabled, accumulates, product=variant, halvings=_halvings(m, f))
            if "ashift" in f:
                with when(step == idesc.steps - 1):
                    operands.shift_a()


def _operands(f: Form, a: str, disables: bool) -> str:
    sources = f"[d], {a}, b_desc:b64, [sp_meta] if sp, [lut] if {LOOKS_UP}, idesc:b32"
    scales = "[scale_A] if block_scale, [scale_B] if block_scale"
    disabled = f"disabled:b32*{QUADRANTS * blocks_of(f)}" if disables else ""
    last = "zeros:b64?" if "ws" in f else "#halvings?" if f.kind in ("kind::f16", "kind::tf32") else ""
    return f"{sources}, {scales}, {disabled}, accumulates:pred, {last}"


def _is_valid(f: Form, a: str) -> bool:
    if "ashift" in f and (a != "[a]" or f.collector in ("collector::a::fill", "collector::a::use")):
        return False
    if LOOKS_UP in f and (f.sp or not f.kind.endswith("f8f6f4")):
        return False
    return f.get("size") in _SCALE_SIZES.get(f.kind, ("",))


def _collectors(*buffers: str) -> list[str]:
    return [f"collector::{buffer}::{use}" for buffer in buffers for use in _USES]


def _define(syntax: str, buffers: str, masks: tuple[bool, ...] = (False,), **choices: Any) -> None:
    needs = {"kind::i8": "sm_100a sm_110a"} | dict.fromkeys(["kind::ti16", LOOKS_UP, *_collectors("b")], "sm_107f")
    choices |= {"collector": " ".join(_collectors(*buffers.split())), "second": " ".join(_collectors("b"))}
    for a, disables in combinations(("a_desc:b64", "[a]"), masks):
        operands = partial(_operands, a=a, disables=disables)
        tcgen05(syntax, operands, needs=needs, valid=partial(_is_valid, a=a), **choices)(mma)


_PLAIN_KINDS = "kind::f16 kind::tf32 kind::f8f6f4 kind::i8 kind::ti16"
_TAIL = f"{LOOKS_UP}?.<collector>?.<second>?"
_define(f"tcgen05.mma.sp?.<group>.<kind>.ashift?.{_TAIL}", "a", masks=(False, True), kind=_PLAIN_KINDS)
_define("tcgen05.mma.ws.sp?.<group>.<kind>.<collector>?", "b0 b1 b2 b3", group="cta_group::1", kind=_PLAIN_KINDS)
_define(
    f"tcgen05.mma.sp?.<group>.<kind>.block_scale.<size>?.{_TAIL}",
    "a",
    kind=" ".join(_SCALE_SIZES),
    size="scale_vec::1X scale_vec::2X scale_vec::4X block16 block32",
)


_READS_OF_A = "sync_restrict::shared::read::mma::a"


@tcgen05(
    f"tcgen05.commit.<group>.mbarrier::arrive::one.{_READS_OF_A}?.shared::cluster?.<multicast>?.b64",
    lambda f: f"[to]{cta_mask(f)}",
    needs={WIDE_MULTICAST: "sm_107f", _READS_OF_A: "sm_107f"},
    multicast=MULTICASTS,
)
def commit(m: Machine, f: Form) -> None:
    """The hardware reads the low 32 bits of a generic address too, and Triton passes no more than those."""
    own_rank(m, f)
    with each_issuer(m, "tcgen05") as lane, each_destination(m, lane) as to:
        mbarrier.update(m, mbarrier.IN_CLUSTER, to, lane, arrivals=1)


@tcgen05("tcgen05.<side>", "", side="fence::before_thread_sync fence::after_thread_sync")
def fence(m: Machine, f: Form) -> None:
    """Operations are complete as they are issued, so there is nothing to order."""
