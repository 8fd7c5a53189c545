"""Turns a GPU's description and a kernel's machine code into the tables that the simulation reads."""

from __future__ import annotations

import math
import re

import numpy as np

from warpglass.hardware.spec import GpuSpec
from warpglass.isa.machine import LANES
from warpglass.timing.chip import state, tcgen05
from warpglass.timing.chip.dispatch import Dispatch
from warpglass.timing.chip.l2 import L2Behaviour
from warpglass.timing.code.flow import retry_loop
from warpglass.timing.code.matching import Matching
from warpglass.timing.code.opcodes import Kind, Pipe, access_bytes, bank_reads, opcode_of, passes_of, product_of
from warpglass.timing.jit import Array, Row, one_row
from warpglass.timing.native.roles import Role
from warpglass.timing.trace.records import LINE_BYTES, SECTOR_BYTES
from warpglass.toolchain.sass import Sass

_SASS_BYTES = 16

_COUNTS = "warps blocks slots schedulers l1_sets longest_warp wgmma_queue memory_queue code_lines alike_lines"
_SPILL_WORD = 1 << 20  # spills lie above the PTX's own local memory


def pipe_lanes(spec: GpuSpec) -> dict[Pipe, float]:
    pipes = {Pipe.FP32: spec.fp32, Pipe.ALU: spec.alu, Pipe.IMAD: spec.imad, Pipe.FP16: spec.fp16, Pipe.FP64: spec.fp64}
    return {pipe: unit.lanes for pipe, unit in (pipes | {Pipe.SFU: spec.sfu}).items()}


def product_rate(spec: GpuSpec, sass: Sass) -> float:
    """Multiply-adds of one SM in a cycle."""
    own = spec.wgmma if "GMMA" in sass.mnemonic else spec.scaled_mma if ".SF" in sass.opcode else None
    return float(getattr(own or spec.mma, f"{product_of(sass).type}_rate", spec.mma.fp8_rate))


def _arithmetic(row: Row, sass: Sass, spec: GpuSpec) -> None:
    pipe, schedulers = Pipe(row["pipe"]), spec.sm.schedulers
    row["latency"] = spec.fitted.special_register_latency
    if row["is_product"]:
        product = product_of(sass)
        row["busy"] = product.multiply_adds * schedulers / product_rate(spec, sass)
        row["latency"] = max(spec.mma.latency, row["busy"])
        row["bank_cycles"], row["flag"] = product.shared_bytes / spec.shared.bytes_per_cycle, "gsb0" in sass.operands
    elif pipe is Pipe.UNIFORM:
        row["busy"] = spec.fitted.uniform_cycles
    elif pipe is not Pipe.NONE:
        lanes = spec.convert.lanes if pipe is Pipe.SFU and sass.mnemonic != "MUFU" else pipe_lanes(spec)[pipe]
        lanes = spec.exponential_lanes if sass.opcode.startswith("MUFU.EX2") else lanes
        busy = passes_of(sass) * schedulers / lanes
        row["busy"] = round(busy) if abs(busy - round(busy)) < 0.05 else busy
        row["latency"] = max({Pipe.SFU: spec.sfu, Pipe.FP64: spec.fp64}.get(pipe, spec.fp16).latency, busy)


def _queued(row: Row, sass: Sass, spec: GpuSpec) -> None:
    opcode, size = opcode_of(sass), access_bytes(sass)
    row["busy"], row["latency"] = spec.fitted.queue_issue_cycles, spec.shared.latency
    row["bank_cycles"] = max(size, 4) * LANES / spec.l1.bytes_per_cycle if opcode.space == "local" else 1
    if sass.mnemonic in ("S2R", "S2UR"):
        row["bank_cycles"], row["latency"] = 0, spec.fitted.special_register_latency
    elif opcode.kind is Kind.SHUFFLE:
        row["bank_cycles"], row["latency"] = LANES / spec.shuffle.lanes, spec.shuffle.latency - 1
    elif opcode.kind is Kind.BULK:
        row["flag"] = sass.opcode.startswith(("UTMASTG", "UTMAREDG", "UBLKCP.G", "UBLKRED.G"))
    elif opcode.kind is Kind.ARRIVE:
        row["flag"], row["awaits_products"] = "LDGSTSBAR" in sass.opcode, sass.mnemonic == "UTCBAR"
    elif opcode.role is Role.ATOMIC:
        row["flag"] = "POPC" in sass.opcode
    elif opcode.kind is Kind.MEMORY:
        row["flag"] = bool(re.search(r"BYPASS|STRONG\.(GPU|SYS)|MMIO", sass.opcode))
        row["bank_cycles"] = max(size, 4) * LANES / spec.l1.bytes_per_cycle
        if opcode.space == "local" and not row["is_bound"]:
            offset = re.search(r"\+(0x[0-9a-f]+)\]", sass.operands)
            row["operand"], row["words"] = _SPILL_WORD + (int(offset[1], 16) // 4 if offset else 0), -(-size // 4)
    if opcode.role is Role.LOAD:
        row["result_registers"] = -(-size // 4)
    if opcode.pipe is Pipe.LG:
        row["reason"] = state.LONG_SCOREBOARD


def _synchronising(row: Row, sass: Sass, spec: GpuSpec) -> None:
    row["latency"], kind = 1, row["kind"]
    if kind == Kind.DEPBAR and (found := re.match(r"(gsb|SB)(\d), (\w+)", sass.operands)):
        row["scoreboard"] = state.GMMA_SCOREBOARD if found[1] == "gsb" else int(found[2])
        row["operand"] = int(found[3], 16)
    elif kind == Kind.CONSTANT:
        row["latency"] = spec.fitted.special_register_latency
    elif kind in (Kind.COPY_COMMIT, Kind.BULK_COMMIT):
        row["reason"] = state.AT_FENCE
    row["flag"] = ".ARV" in sass.opcode if kind == Kind.BARRIER else not sass.opcode.endswith(".CTA")


def _mark_gathered_atomics(table: Array, matching: Matching) -> None:
    """Where all lanes must name one address, ptxas has them vote, and one lane acts for all."""
    code = matching.listing.instructions
    voting = {sass.line for sass in code if sass.mnemonic in ("VOTEU", "VOTE")}
    for row, sass in zip(table, code, strict=True):
        row["flag"] |= row["role"] == Role.ATOMIC and sass.line in voting


def instruction_table(matching: Matching, spec: GpuSpec) -> Array:
    code = matching.listing.instructions
    table = np.zeros(len(code), state.INSTRUCTION)
    reused: dict[tuple[int, int], int] = {}
    for index, (row, sass) in enumerate(zip(table, code, strict=True)):
        opcode = opcode_of(sass)
        row["kind"], row["pipe"], row["role"], row["reason"] = *opcode[:3], state.SHORT_SCOREBOARD
        row["stall"], row["writes"], row["reads"], row["awaits"] = sass.stall, sass.writes, sass.reads, sass.awaits
        row["is_bound"], row["is_local"] = index in matching.bound, opcode.space == "local"
        row["is_product"] = opcode.pipe is Pipe.TENSOR or opcode.kind is Kind.GMMA
        row["branches"], row["reconverges"] = sass.mnemonic in ("BRA", "BRX"), sass.mnemonic == "BSYNC"
        if opcode.pipe in (Pipe.MIO, Pipe.LG):
            _queued(row, sass, spec)
        elif opcode.kind in (Kind.ARITHMETIC, Kind.GMMA):
            _arithmetic(row, sass, spec)
            if opcode.pipe not in (Pipe.NONE, Pipe.TENSOR):
                row["register_reads"] = bank_reads(sass, {}) + bank_reads(sass, reused)
        else:
            _synchronising(row, sass, spec)
        if loop := retry_loop(matching.listing, index):
            row["kind"], row["operand"], table["retries"][loop] = Kind.RETRY, len(loop), True
    _mark_gathered_atomics(table, matching)
    tcgen05.fill_in(table, matching, spec)
    return table


def _written_share(l2: L2Behaviour) -> float:
    return l2.written_bytes / max(l2.read_bytes + l2.written_bytes, 1)


def _dram_efficiency(spec: GpuSpec, l2: L2Behaviour) -> float:
    efficiencies = spec.dram.read_efficiency, spec.dram.mixed_efficiency, spec.dram.write_efficiency
    return float(np.interp(_written_share(l2), (0, 0.5, 1), efficiencies))


def chip_figures(spec: GpuSpec, l2: L2Behaviour, dispatch: Dispatch, clock_mhz: float, **launch: float) -> Array:
    """One row, with the fitted and probed figures under their own names.

    Latencies are in cycles, and costs in cycles a byte unless named otherwise; the chip's are for all SMs together.
    The L2 and DRAM keep their own clocks, so a slower SM sees them as quicker.
    """
    assert spec.clock_mhz and spec.dram.bandwidth
    fitted, slowed, per_ns = spec.fitted, clock_mhz / spec.clock_mhz, clock_mhz / 1000
    tma, cluster, probed = spec.tma or spec.l1, spec.cluster, spec.probed
    is_lone = dispatch.sms * fitted.merging_sms <= spec.sms
    turning = fitted.dram_turnaround * min(2 * _written_share(l2), 1)
    line_cycles = LINE_BYTES / spec.l2.sm_read_bytes_per_cycle
    products = spec.wgmma or spec.tcgen05
    smallest_product = 8 * 16 * 16 * spec.sm.schedulers / products.fp16_rate if products else 0
    if spec.wgmma:  # It takes longer to read its operands, 64 + 8 rows of a sector.
        smallest_product = (64 + 8) * SECTOR_BYTES / spec.shared.bytes_per_cycle
    values = {
        "schedulers": spec.sm.schedulers,
        "longest_warp": l2.longest_warp,
        "shared_latency": spec.shared.latency,
        "l1_latency": spec.l1.latency,
        "l2_latency": (spec.l2.near_latency + fitted.l2_further_latency) * slowed - line_cycles,
        "far_latency": (spec.l2.far_latency + fitted.l2_further_latency) * slowed - line_cycles,
        "dram_latency": (spec.dram.latency + fitted.dram_further_latency + turning) * slowed,
        "remote_latency": cluster.latency if cluster else 0,
        # Its measured latency includes a hit in the L2 and the wait for an mbarrier, which are timed by themselves.
        "tma_latency": tma.latency - spec.l2.near_latency - fitted.l2_further_latency - spec.sync.mbarrier_latency,
        "atomic_latency": spec.atomics.l2_latency * slowed,
        "barrier_latency": spec.sync.barrier_latency,
        "mbarrier_latency": max(spec.sync.mbarrier_latency - 2 * spec.shared.latency, 1),
        "cluster_latency": cluster.barrier_latency if cluster else 0,
        "fence_latency": spec.sync.fence_latency * slowed,
        "block_latency": spec.launch.block_latency,
        "gmma_latency": max(products.latency - smallest_product, 1) + fitted.wgmma_drain if products else 0,
        "barrier_lead": fitted.wgmma_barrier_lead if spec.wgmma else state.NEVER,
        "wavefront_cycles": LINE_BYTES / spec.shared.bytes_per_cycle,
        "line_cycles": max(fitted.line_cycles, 1 / spec.l1.lines_per_cycle),
        "barrier_warp_cycles": spec.sync.barrier_cycles_per_warp,
        "block_cycles": clock_mhz / spec.launch.blocks_per_us * dispatch.sms,
        "shared_atomic_cycles": LANES / spec.atomics.shared_lanes,
        "same_address_cycles": spec.atomics.shared_same_address,
        "hot_atomic_cycles": l2.hot_atomic_cycles * slowed,
        "hit_cycles": 1 / spec.l1.lines_per_cycle,
        "fence_cycles": fitted.fence_cycles * slowed * dispatch.sms,
        "atomic_cycles": per_ns / spec.atomics.l2_scattered_per_ns,
        "read_port": 1 / max(probed.lone_read_bytes_per_cycle * is_lone, spec.l2.sm_read_bytes_per_cycle),
        "write_port": 1 / spec.l2.sm_write_bytes_per_cycle,
        "remote_port": 1 / cluster.bytes_per_cycle if cluster else 0,
        "tma": 1 / tma.bytes_per_cycle,
        "l2_read": per_ns / (spec.l2.bandwidth * fitted.l2_load_efficiency),
        "l2_write": per_ns / spec.l2.write_bandwidth,
        "dram": per_ns / (spec.dram.bandwidth * _dram_efficiency(spec, l2)),
        "first_merging": fitted.merging_share / dispatch.slots**0.15,
        "later_merging": fitted.merging_later_share / math.sqrt(dispatch.slots),  # An SM's blocks drift apart.
        "gmma_pipe_cycles": probed.wgmma_pipe_cycles * bool(spec.wgmma),
        "gmma_stall_share": fitted.wgmma_stall_share * bool(spec.wgmma),
        "gmma_shared_cost": fitted.wgmma_shared_cost if spec.wgmma else 1,
        "code_lines": probed.code_cache_bytes // (state.CODE_LINE * _SASS_BYTES),
        "alike_lines": fitted.dram_alike_bytes // LINE_BYTES,
        "queueing": fitted.dram_queueing * slowed,
        "dram_spread": fitted.dram_spread * slowed,
        "l2_fill": per_ns / spec.l2.bandwidth * fitted.l2_fill_cost,
    }
    values = vars(fitted) | vars(probed) | values | launch
    return one_row(**{name: (int if name in _COUNTS.split() else float)(value) for name, value in values.items()})


def sectors_in_flight(spec: GpuSpec, l1_bytes: int) -> int:
    """Each needs its place in the L1."""
    return max(round(min(spec.l1.sectors_in_flight, l1_bytes / SECTOR_BYTES)), LINE_BYTES // SECTOR_BYTES)


def clock_under_load(spec: GpuSpec, tensor_share: float, time_us: float) -> float:
    """A kernel that uses Tensor Cores starts at a lower clock, which sinks further the harder and longer they work."""
    assert spec.clock_mhz
    fitted = spec.fitted
    droop = fitted.tensor_droop * tensor_share**2 * -math.expm1(-time_us / fitted.tensor_droop_us)
    return spec.clock_mhz * fitted.tensor_clock_ratio * (1 - droop)
