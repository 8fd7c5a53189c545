"""The quantities that a profile's sentences are made from, and what sets the kernel's time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from warpglass.report.profile import words
from warpglass.report.profile.sources import parameter_names, source_lines
from warpglass.timing.result import LINE_COUNTS, STALL_REASONS, LineCounts, Profile, PtxLine

SATURATED = 0.6  # of a peak: from here on, the queue before a unit sets the pace
_CHIP_RESOURCES = ("l2", "dram")
NEAR_THE_ROOF = 0.7  # of a peak: below this, there is a next step to name
RESOURCES = {
    "issue": "instruction issue",
    "fp32": "FP32 arithmetic",
    "integer": "integer arithmetic",
    "fp64": "FP64 arithmetic",
    "special": "special functions",
    "tensor": "the Tensor Cores",
    "shared": "shared memory bandwidth",
    "l1": "L1 bandwidth",
    "l2": "L2 bandwidth",
    "dram": "DRAM bandwidth",
}
_NOT_WAITING = ("selected", "not_selected")


class Place(NamedTuple):
    """A line of the user's source, or of the PTX where that names no source."""

    file: str
    line: int
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{words.file_name(self.file)}:{self.line}"


class Analysis:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.blocks = math.prod(profile.grid)
        self.busy_sms = min(self.blocks, profile.spec.sms)
        self.running_share = max(1 - profile.launch_overhead_us / profile.time_us, 1 / max(profile.cycles, 1))
        self._running_cycles = max(profile.cycles * self.running_share, 1)
        self.total = summed(profile.ptx_lines)
        self.warp_cycles = sum(profile.stalls.values()) or 1
        self._texts: dict[str, list[str]] = {}

    @cached_property
    def pressure(self) -> dict[str, float]:
        """How busy each resource is while the kernel runs; those of an SM, on the SMs with the most blocks."""
        sms = self.profile.spec.sms
        spread = math.ceil(self.blocks / sms) * sms / self.blocks
        return {
            key: min(throughput.fraction / self.running_share * (1 if key in _CHIP_RESOURCES else spread), 1)
            for key, throughput in self.profile.throughput.items()
        }

    @cached_property
    def busiest(self) -> str:
        return max(self.pressure, key=self.pressure.__getitem__)

    @property
    def is_launch_bound(self) -> bool:
        return self.running_share < 0.5

    @property
    def has_few_blocks(self) -> bool:
        return self.blocks <= 0.75 * self.profile.spec.sms

    @property
    def is_saturated(self) -> bool:
        return self.pressure[self.busiest] >= SATURATED

    @cached_property
    def is_uncoalesced(self) -> bool:
        return self.total.sectors >= 1.5 * self.total.ideal_sectors > 0

    @property
    def dram_share(self) -> float:
        """Of DRAM's peak. Stores that are still in the L2 at the end count half, since they cost DRAM only later."""
        memory, dram = self.profile.memory, self.profile.throughput["dram"]
        unwritten = min(
            memory["l2"].written_bytes - memory["dram"].written_bytes, (self.profile.spec.l2_bytes or 0) / 2
        )
        later = max(unwritten, 0) / (dram.peak * 1e3 * self.profile.time_us * self.running_share)
        return self.pressure["dram"] + later / 2 * (not self.is_uncoalesced)

    @property
    def flops_per_byte(self) -> float:
        return sum(self.profile.flops.values()) / max(self.profile.distinct_read_bytes, 1)

    @property
    def ridge(self) -> float:
        """The FLOPs a byte at which FP32 arithmetic and DRAM take as long."""
        return 2 * self.profile.throughput["fp32"].peak / self.profile.throughput["dram"].peak

    @property
    def bytes_to_keep_in_flight(self) -> int:
        """By Little's law, for each SM, in whole KiB."""
        spec = self.profile.spec
        latency_ns = spec.dram.latency / self.profile.clock_mhz * 1e3
        return math.ceil(self.profile.throughput["dram"].peak * latency_ns / spec.sms / 1024) * 1024

    def stores(self, line: PtxLine) -> bool:
        return bool(re.search(r"(^| )(st|wmma\.store)\.", self.ptx_text(line.line)))

    def arrays(self, lines: Iterable[PtxLine]) -> str:
        """Words that name the arguments which these lines access, if any are known."""
        numbers = sorted({line.argument for line in lines if line.argument is not None})
        names = self._parameter_names
        named = [f"{names[number]} (argument {number})" if names else f"argument {number}" for number in numbers]
        return f" to {' and '.join(named)}" if named else ""

    @cached_property
    def _parameter_names(self) -> list[str]:
        files = dict.fromkeys(line.file for line in self.profile.source_lines)
        found = (parameter_names(self.file_text(file), self.profile.kernel, self.profile.parameters) for file in files)
        return next(filter(None, found), [])

    def share_of_run(self, sm_cycles: float) -> float:
        return min(sm_cycles / (self.busy_sms * self._running_cycles), 1)

    def stall_share(self, *reasons: str) -> float:
        return sum(self.profile.stalls.get(reason, 0) for reason in reasons) / self.warp_cycles

    def place(self, line: PtxLine) -> Place:
        return Place(*line.source) if line.source else Place(self.profile.ptx_name, line.line, True)

    def by_place(self, lines: Iterable[PtxLine] | None = None) -> dict[Place, list[PtxLine]]:
        places: dict[Place, list[PtxLine]] = {}
        for line in self.profile.ptx_lines if lines is None else lines:
            places.setdefault(self.place(line), []).append(line)
        return places

    def worst(self, measure: Callable[[LineCounts], float], lines: Iterable[PtxLine] | None = None) -> Place:
        places = self.by_place(lines)
        return max(places, key=lambda place: sum(measure(line.counts) for line in places[place]))

    @cached_property
    def ptx(self) -> list[str]:
        return self.profile.ptx.split("\n")

    def ptx_text(self, number: int) -> str:
        return words.printable(" ".join(self.ptx[number - 1].split())) if 0 < number <= len(self.ptx) else ""

    def file_text(self, file: str) -> list[str]:
        if file not in self._texts:
            self._texts[file] = source_lines(file, self.profile.ptx_name)
        return self._texts[file]

    def text(self, place: Place) -> str:
        if place.is_ptx:
            text = self.ptx_text(place.line)
            return "the start of the kernel" if text == "{" or ".entry" in text else text
        lines = self.file_text(place.file)
        return lines[place.line - 1].strip() if 0 < place.line <= len(lines) else ""


def summed(lines: Collection[PtxLine]) -> LineCounts:
    """The reason with the most stall cycles comes first."""
    stalls = Counter[str]()
    for line in lines:
        stalls.update(line.counts.stall_cycles)
    numbers = {name: sum(getattr(line.counts, name) for line in lines) for name in LINE_COUNTS}
    return LineCounts(stall_cycles=dict(stalls.most_common()), **numbers)


class Bottleneck(NamedTuple):
    """`kind` is `launch`, `atomics`, `latency` or a key of `Profile.throughput`."""

    kind: str
    label: str
    sentence: str


def bottleneck(analysis: Analysis) -> Bottleneck:
    profile = analysis.profile
    if analysis.is_launch_bound:
        overhead = words.duration(profile.launch_overhead_us)
        sentence = f"Bound by the launch: an empty kernel takes {overhead}, and this one has little more to do."
        return Bottleneck("launch", "launch overhead", sentence)
    queueing = analysis.share_of_run(analysis.total.contention_cycles)
    if queueing >= max(0.5, analysis.pressure[analysis.busiest] - 0.2):
        sentence = f"Bound by atomics, which queue on the same addresses for {words.percent(queueing)} of the time."
        return Bottleneck("atomics", "contended atomics", sentence)
    return _throughput(analysis) if analysis.is_saturated else _latency(analysis)


def _throughput(analysis: Analysis) -> Bottleneck:
    profile, key = analysis.profile, analysis.busiest
    label, overall = RESOURCES.get(key, profile.throughput[key].label), profile.throughput[key].fraction
    level = f"{words.percent(overall)} of the peak"
    if analysis.pressure[key] - overall > 0.1 or overall < SATURATED:
        busy = words.percent(analysis.pressure[key])
        level = f"{busy} of the peak {_where(analysis)} ({words.percent(overall)} overall)"
    return Bottleneck(key, label.removeprefix("the "), f"Bound by {label}, at {level}.")


def _where(analysis: Analysis) -> str:
    """Why a resource is busier than it is on average."""
    while_running = analysis.profile.throughput[analysis.busiest].fraction / analysis.running_share
    if analysis.pressure[analysis.busiest] - while_running < 0.05:
        return "once the kernel runs"
    return _on_few_sms(analysis) if analysis.busy_sms < analysis.profile.spec.sms else "on the SMs with the most blocks"


def _on_few_sms(analysis: Analysis) -> str:
    return f"with {analysis.busy_sms} of {analysis.profile.spec.sms} SMs at work"


def _latency(analysis: Analysis) -> Bottleneck:
    profile = analysis.profile
    waits = [reason for reason in STALL_REASONS if reason not in _NOT_WAITING]
    reason = max(waits, key=analysis.stall_share)
    most = max(math.ceil(100 * throughput.fraction) for throughput in profile.throughput.values())
    few = f", {_on_few_sms(analysis)}" if analysis.has_few_blocks else ""
    waiting = f"a warp spends {words.percent(analysis.stall_share(reason))} of its time {STALL_REASONS[reason]}"
    sentence = f"Bound by latency{few}: {waiting}, and no unit passes {most}% of its peak."
    return Bottleneck("latency", "latency", sentence)
