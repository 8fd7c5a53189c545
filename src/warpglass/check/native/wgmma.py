"""The shared memory and the registers that a wgmma takes."""

from __future__ import annotations

from warpglass.check.native import memory, shadow_memory
from warpglass.check.native.accesses import AccessChecks
from warpglass.check.native.definedness import TIME_BITS, undefined_words
from warpglass.check.native.histories import FastPath
from warpglass.check.native.problems import Problem
from warpglass.check.native.registers import Operands, poison_from_memory, result_lanes
from warpglass.check.native.releases import place_in_warpgroup, warpgroup_agent
from warpglass.check.native.shadow_memory import shared_line, shared_words
from warpglass.check.native.state import Exemption, Layer, Trait, WarpContext, WarpState
from warpglass.check.native.support import element, fill_epoch, report_current, routine
from warpglass.check.native.vector_clocks import layer, meet, synchronise
from warpglass.codegen.flow import Variable, forever, loop, otherwise, region, spill, when
from warpglass.codegen.ops import any_lane, copy_bytes, select, to_mask, trailing_zeros, zero_bytes
from warpglass.codegen.types import BOOL, U8, U32, U64
from warpglass.codegen.value import Value, constant, vector
from warpglass.engine.native.state import SHARED_WINDOW
from warpglass.isa.machine import ALL_LANES, RANK_SHIFT, WARPGROUP_WARPS
from warpglass.isa.matrix.descriptor import Descriptor
from warpglass.isa.matrix.layouts import QUAD, ROW_BYTES, ROWS, Shape

_A_BLOCKS = 2  # of eight rows, for each warp


def _note_undefined(here: WarpContext, block: Value, row: Value, words: Value, transposed: bool, is_b: bool) -> None:
    """A core's row is one of the block's eight rows or columns; transposed, it has two of them in each word."""
    bits = to_mask(words >> vector(range(ROWS), U32) // 2 & 1 != 0) if transposed else (1 << row).to(U8)
    slot = here.warp.at("undefined_columns" if is_b else "undefined_rows") + block
    slot.store(slot.load(U8) | bits)
    here.warp.has_undefined_columns |= int(is_b)


@routine(WarpContext, U32, U64, U32, U32, U32)
def _read_cores(
    here: WarpContext, place: Value, desc: Value, first: Value, blocks: Value, chunks: Value, *, trans: bool, is_b: bool
) -> None:
    """For the current view."""
    matrix = Descriptor(desc, trans)
    launch, origin = here.launch, here.warp.number // here.launch.block_warps << RANK_SHIFT
    fill_epoch(launch.part("epoch"), here, place, 1, int(Trait.ASYNC_PROXY)).agent = warpgroup_agent(here)
    bound = Variable(launch.shared_ends)
    with forever() as found:
        found.leave_if(bound.get().load(U32) > matrix.start)
        bound.set(bound.get() + U32.size)
    lines, words = shadow_memory.enter_shared(here, here.block, origin.to(U64)), shared_words(here, origin.to(U64))
    fast_path, end = FastPath(launch, "shared", "read", is_async=True), bound.get().load(U32)
    launch.copies_done = here.warp.at("copies_done")
    with loop(first + blocks, first) as block, loop(chunks) as chunk:
        offsets, flags = matrix.rows(block, chunk), Variable(constant(0, U32.times(QUAD)))
        with when(any_lane(offsets >= end), likely=False):
            report_current(here, Problem.OUTSIDE_MATRIX, 0, (end - 1).to(U64) + SHARED_WINDOW)
        rows = spill(offsets)
        with loop(ROWS) as row, region() as done:
            offset = rows.load(U32, row).to(U64)
            flags.set(flags.get() | (words + offset).load(flags.type))
            with region() as declined:
                cell = shadow_memory.cell_of(launch, shared_line(lines, offset), offset, ROW_BYTES)
                fast_path.take(cell, offset | origin.to(U64), ROW_BYTES, declined)
                done.leave()
            memory.touch_run(here, offset | origin.to(U64), ROW_BYTES, space="shared", mode="read")
        with when(any_lane(flags.get() > TIME_BITS), likely=False), loop(ROWS) as row:
            address = (rows.load(U32, row) | origin).to(U64)
            with when((undefined := undefined_words(here, address)) != 0):
                _note_undefined(here, block - first, row, undefined, trans, is_b)
                here.warp.undefined_address = address + (trailing_zeros(undefined) * U32.size).to(U64) + SHARED_WINDOW


def read_operands(m: AccessChecks) -> None:
    """Each of the four warps reads its own rows of A, and all of them read B, so all must follow what wrote that."""
    form, here = m.variant.form, m.here
    launch, first = here.launch, here.warp.number - m.warp.index % WARPGROUP_WARPS

    def read(name: str, number: Value, *cores: Value | int) -> None:
        transposed = m.has(f"trans_{name}") and bool(m.constant(f"trans_{name}"))
        warp, descriptor = element(WarpState, here.cluster.warps, number), m.registers(f"{name}_desc").at(0).load(U64)
        _read_cores(warp, m.place, descriptor, *cores, trans=transposed, is_b=name == "b")

    with loop(WARPGROUP_WARPS) as index:
        warp = element(WarpState, here.cluster.warps, first + index)
        launch.view, warp.undefined_rows, warp.has_undefined_columns = synchronise(warp, ALL_LANES), 0, 0
        zero_bytes(warp.at("undefined_columns"), WarpState.undefined_columns.size)
        if m.has("a_desc"):
            read("a", first + index, index * _A_BLOCKS, _A_BLOCKS, 2)
        with when(index == 0):
            copy_bytes(launch.scratch_view, launch.view, launch.clock_bytes * len(Layer))
        for part in (Layer.KNOWN, Layer.PROXIED_SHARED):
            meet(launch, layer(launch, launch.scratch_view, part), layer(launch, launch.view, part))
    launch.view = launch.scratch_view
    with loop(select(here.grants(Exemption.WARPGROUP_WAITS_AS_ONE), constant(1, U32), WARPGROUP_WARPS)) as index:
        read("b", first + index, 0, Shape.parse(form.shape).n // ROWS, 4 if form.get("sp") else 2)


def _poison_results(operands: Operands, is_packed: Value) -> None:
    """By the undefined rows and columns that the wgmma has read."""
    here, rows = operands.here, operands.here.warp.undefined_rows
    first = element(WarpState, here.cluster.warps, here.warp.number - place_in_warpgroup(here))
    address = select(rows != 0, here.warp.undefined_address, first.undefined_address)
    with when((rows | first.has_undefined_columns) != 0, likely=False), loop(operands.info.results) as index:
        columns = first.at("undefined_columns").load(U8, index >> select(is_packed, constant(1, U32), 2)).to(U32)
        lanes = result_lanes(index, rows, columns, is_packed)
        with when(lanes != 0):
            word = shared_words(here, address - SHARED_WINDOW).load(U32)
            poison_from_memory(here, operands.place, index, lanes, address, word)


@routine(WarpContext, U32, U32)
def issue_wgmma(here: WarpContext, place: Value, accumulates: Value, *, result: str) -> None:
    """Its sources are the registers of A, and its results the accumulators."""
    operands, warp, lanes = Operands(here, place), here.warp, constant(1, U32)
    with when(warp.wgmma_fenced == 0):
        operands.report(Problem.NO_WGMMA_FENCE, lanes, constant(0, U32))
    for name in ("sources", "results"):
        with operands.each(name) as shadow:
            if name == "sources":
                operands.check_flight(Problem.READ_IN_FLIGHT, shadow, lanes)
            else:
                shadow.undefined &= accumulates
            # A compiler may move arithmetic below the fence, and ptxas then mends the order.
            with when((shadow.written_at > warp.wgmma_fenced) & (warp.wgmma_fenced != 0), likely=False):
                with when(warp.wgmma_fenced < warp.wgmma_committed):
                    operands.report(Problem.NO_WGMMA_FENCE, lanes, shadow.writer)
                with otherwise():
                    operands.report(Problem.EARLY_WGMMA_FENCE, lanes, shadow.writer, warp.wgmma_fence_op.to(U64))
            shadow.in_flight, shadow.issuer, shadow.written_at = here.cluster.now, place + 1, 0
            shadow.accumulates = int(name == "results")
    if result != "s32":  # zero times any integer is zero, but a stray float may be NaN
        _poison_results(operands, constant(result == "f16", BOOL))
