"""A simulation's totals, against the GPU's peaks and under Nsight Compute's names."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from warpglass.hardware.peaks import flops_per_second
from warpglass.isa.machine import LANES
from warpglass.timing.chip import tcgen05
from warpglass.timing.chip.figures import pipe_lanes, product_rate
from warpglass.timing.code.opcodes import Kind, Pipe, flops_of, opcode_of, product_of
from warpglass.timing.native.roles import Role
from warpglass.timing.outcome import Outcome
from warpglass.timing.result import STALL_REASONS, Throughput, Traffic
from warpglass.timing.trace.records import LINE_BYTES, SECTOR_BYTES

_OPERATIONS = {"ld": (Role.LOAD, Role.COPY), "st": (Role.STORE,), "atom": (Role.ATOMIC,)}
_FEWEST_REGISTERS = 16  # that the driver gives a thread
_PRECISIONS = {Pipe.FP16: "fp16", Pipe.FP32: "fp32", Pipe.FP64: "fp64"}


def _share(part: float, whole: float) -> float:
    return min(part / whole, 1.0) if whole else 0.0


class Counters:
    def __init__(self, outcome: Outcome, overhead_us: float) -> None:
        self._outcome, self._spec = outcome, outcome.chip.occupancy.spec
        self._clock = outcome.slowest.clock_mhz
        self.time_us = outcome.slowest.time_us + overhead_us
        self.cycles = round(self.time_us * self._clock)
        self._issued, self._table = outcome.usage["issued"], outcome.chip.instructions
        self._active_cycles = outcome.scale * sum(
            each.machine.groups["end"].sum() / each.sample.streams.kept_share for each in outcome.timings
        )
        self._active_cycles *= outcome.chip.dispatch.cluster_blocks

    @cached_property
    def achieved_occupancy(self) -> float:
        return _share(self._outcome.total("warp_cycles"), self._active_cycles * self._spec.sm.max_warps)

    @cached_property
    def flops(self) -> dict[str, float]:
        found: Counter[str] = Counter()
        code, lanes = self._outcome.matching.listing.instructions, self._outcome.usage["lanes"]
        for index in np.flatnonzero(self._issued).tolist():
            sass, opcode = code[index], opcode_of(code[index])
            if self._table["is_product"][index]:
                product = product_of(sass)
                found[f"tensor_{product.type}"] += 2 * product.multiply_adds * self._issued[index]
            elif opcode.pipe in _PRECISIONS:
                found[_PRECISIONS[opcode.pipe]] += flops_of(sass) * lanes[index]
        for index, form in tcgen05.products(self._outcome.matching):
            found[f"tensor_{tcgen05.type_of(form)}"] += 2 * self._outcome.usage["multiply_adds"][index]
        return {kind: float(count) for kind, count in found.items() if count}

    @cached_property
    def memory(self) -> dict[str, Traffic]:
        total, chip = self._outcome.total, self._outcome.chip
        read, written = total("l2_read") - total("l2_merged"), total("l2_written")
        dram_written = chip.l2.written_bytes + total("local_written") * chip.local_miss_share
        l2_hit_rate = 1 - _share(chip.l2.missed_sectors * SECTOR_BYTES, read + written) if read + written else 0.0
        operand_cycles = float(self._issued @ (self._table["bank_cycles"] * (self._table["kind"] == Kind.GMMA)))
        shared_read = total("shared_read") + operand_cycles * self._spec.shared.bytes_per_cycle
        return {
            "shared": Traffic(shared_read, total("shared_written")),
            "l1": Traffic(total("l1_read"), total("l1_written"), _share(total("l1_hits"), total("l1_sectors"))),
            "l2": Traffic(read, written, l2_hit_rate),
            "dram": Traffic(chip.l2.read_bytes, dram_written),
        }

    def _busy(self, *pipes: Pipe) -> float:
        """The share of all cycles in which the busiest of these pipes works."""
        table = self._table
        own = [table["is_product"] if pipe is Pipe.TENSOR else table["pipe"] == pipe for pipe in pipes]
        cycles = max(float(self._issued @ (table["busy"] * chosen)) for chosen in own)
        cycles += float(self._outcome.usage["tensor_cycles"].sum()) * (Pipe.TENSOR in pipes)
        return _share(cycles, self.cycles * self._spec.sms * self._spec.sm.schedulers)

    def _tensor(self) -> Throughput:
        code, spec = self._outcome.matching.listing.instructions, self._spec
        work = self._issued * self._table["busy"] * self._table["is_product"]
        rate = product_rate(spec, code[work.argmax()]) if work.any() else (spec.wgmma or spec.mma).fp16_rate
        if (cycles := self._outcome.usage["tensor_cycles"]).max() > work.max():
            rate = self._table["rate"][cycles.argmax()]
        peak = flops_per_second(rate, spec.sms, self._clock) / 1e12
        return Throughput("Tensor Cores", peak * self._busy(Pipe.TENSOR), peak, "TFLOP/s")

    def _bank_cycles(self) -> tuple[float, float]:
        """Shared memory's and the L1's. They are one array, so the one that uses it more is charged for both."""
        both, traffic = self._outcome.total("bank_cycles"), self.memory["shared"]
        moved = (traffic.read_bytes + traffic.written_bytes) / self._spec.shared.bytes_per_cycle
        shared = max(float(self._outcome.usage["wavefronts"].sum()), moved)
        return (shared, both) if shared < both / 2 else (both, both - shared)

    @cached_property
    def throughput(self) -> dict[str, Throughput]:
        spec, total, memory = self._spec, self._outcome.total, self.memory
        giga, sm_cycles = spec.sms * self._clock / 1e3, self.cycles * spec.sms
        shared_cycles, l1_bank_cycles = self._bank_cycles()

        def pipe(label: str, *pipes: Pipe) -> Throughput:
            peak = pipe_lanes(spec)[pipes[0]] * giga
            return Throughput(label, peak * self._busy(*pipes), peak, "Gop/s")

        def port(label: str, cycles: float, bytes_per_cycle: float) -> Throughput:
            return Throughput(label, _share(cycles, sm_cycles) * bytes_per_cycle * giga, bytes_per_cycle * giga, "GB/s")

        def level(label: str, traffic: Traffic, peak: float) -> Throughput:
            return Throughput(label, (traffic.read_bytes + traffic.written_bytes) / self.time_us / 1e3, peak, "GB/s")

        return {
            "issue": Throughput(
                "Instruction issue", self._issued.sum() / sm_cycles, spec.sm.schedulers, "per SM cycle"
            ),
            "fp32": pipe("FP32", Pipe.FP32),
            "integer": pipe("Integer", Pipe.ALU, Pipe.IMAD),
            "fp64": pipe("FP64", Pipe.FP64),
            "special": pipe("Special functions", Pipe.SFU),
            "tensor": self._tensor(),
            "shared": port("Shared memory", shared_cycles, spec.shared.bytes_per_cycle),
            "l1": port("L1", max(total("l1_cycles"), l1_bank_cycles), LINE_BYTES),
            "l2": level("L2", memory["l2"], spec.l2.bandwidth),
            "dram": level("DRAM", memory["dram"], spec.dram.bandwidth or 0),
        }

    def _access_metrics(self) -> dict[str, float]:
        usage, tallies = self._outcome.usage, self._outcome.tallies
        metrics: dict[str, Any] = {}
        # Ordinary loads also queue at the banks, but recordings show them to repeat next to nothing.
        roles, kinds = self._table["role"], self._table["kind"]
        is_asynchronous = np.isin(roles, (Role.COPY, Role.BULK, Role.PRODUCT)).any() or Kind.GMMA in kinds
        replay_share = self._spec.fitted.replay_share * is_asynchronous
        for name, own in _OPERATIONS.items():
            sites = np.isin(self._outcome.chip.sites["role"], own)
            code = (roles == own[0]) & (kinds == Kind.MEMORY)
            wavefronts, ideal = usage["wavefronts"] @ code, usage["ideal_wavefronts"] @ code
            wavefronts += usage["contested_wavefronts"] @ code * replay_share
            metrics |= {
                f"l1tex__t_requests_pipe_lsu_mem_global_op_{name}.sum": tallies["requests"] @ sites,
                f"l1tex__t_sectors_pipe_lsu_mem_global_op_{name}.sum": tallies["sectors"] @ sites,
                f"l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{name}.sum": wavefronts,
                f"l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{name}.sum": wavefronts - ideal,
            }
        return metrics

    def _launch_metrics(self) -> dict[str, float]:
        geometry, occupancy = self._outcome.launch.geometry, self._outcome.chip.occupancy
        return {
            "launch__grid_size": math.prod(geometry.grid),
            "launch__block_size": geometry.threads,
            "launch__registers_per_thread": max(occupancy.demand.registers, _FEWEST_REGISTERS),
            "launch__shared_mem_per_block_dynamic": geometry.dynamic_shared_bytes,
            "launch__shared_mem_per_block_static": geometry.shared_bytes - geometry.dynamic_shared_bytes,
            "launch__waves_per_multiprocessor": occupancy.waves or 0,
            "sm__maximum_warps_per_active_cycle_pct": 100 * occupancy.fraction,
        }

    def metrics(self) -> dict[str, float]:
        usage, memory, issued = self._outcome.usage, self.memory, self._issued.sum()
        percent = {name: 100 * each.fraction for name, each in self.throughput.items()}
        l2_sectors = (memory["l2"].read_bytes + memory["l2"].written_bytes) / SECTOR_BYTES
        issue_slots = self._active_cycles * self._spec.sm.schedulers
        metrics = {
            "gpu__time_duration.sum": self.time_us * 1e3,
            "sm__cycles_elapsed.max": self.cycles,
            "smsp__inst_executed.sum": issued,
            "smsp__thread_inst_executed_per_inst_executed.ratio": LANES * _share(usage["lanes"].sum(), LANES * issued),
            "smsp__issue_active.avg.pct_of_peak_sustained_active": 100 * _share(issued, issue_slots),
            "sm__warps_active.avg.pct_of_peak_sustained_active": 100 * self.achieved_occupancy,
            "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": percent["tensor"],
            "sm__pipe_fp64_cycles_active.avg.pct_of_peak_sustained_elapsed": percent["fp64"],
            "l1tex__t_sector_hit_rate.pct": 100 * (memory["l1"].hit_rate or 0),
            "lts__t_sector_hit_rate.pct": 100 * (memory["l2"].hit_rate or 0),
            "lts__t_sectors_srcunit_tex.sum": l2_sectors,
            "dram__bytes_read.sum": memory["dram"].read_bytes,
            "dram__bytes_write.sum": memory["dram"].written_bytes,
            "dram__throughput.avg.pct_of_peak_sustained_elapsed": percent["dram"],
            **self._access_metrics(),
            **self._launch_metrics(),
        }
        for reason, cycles in zip(STALL_REASONS, usage["stalls"].sum(0), strict=True):
            metrics[f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"] = cycles / issued
        return {name: float(round(value) if name.endswith(".sum") else value) for name, value in metrics.items()}
