"""What profiling a launch gives. Counts are for the whole grid, scaled up where only a sample was simulated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from warpglass.hardware.occupancy import Occupancy
from warpglass.hardware.spec import GpuSpec

Dim3: TypeAlias = tuple[int, int, int]
Progress: TypeAlias = Callable[[str, float], None]  # the stage, and the share of it that is done

STALL_REASONS = {
    "selected": "issuing an instruction",
    "not_selected": "ready, while its scheduler issues for another warp",
    "wait": "waiting out the fixed latency of its last instruction",
    "math_pipe_throttle": "waiting for a busy arithmetic pipe",
    "short_scoreboard": "waiting for shared memory, a shuffle or a special function",
    "long_scoreboard": "waiting for global or local memory",
    "mio_throttle": "waiting for room in the queue to shared memory",
    "lg_throttle": "waiting for room in the queue to global and local memory",
    "barrier": "waiting for other warps at a barrier",
    "mbarrier": "waiting for an mbarrier's phase",
    "gmma": "waiting for asynchronous Tensor Core work",
    "membar": "waiting at a fence, or for asynchronous copies",
    "branch_resolving": "waiting for a branch's target",
    "no_instruction": "waiting for code that is not in the instruction cache yet",
    "drain": "waiting for its stores before it exits",
}


@dataclass(frozen=True)
class Basis:
    """What the prediction rests on. `assumed` has the figures that this GPU lacks, by key, with their origins."""

    figures: str  # a key of `hardware.spec.BASES`
    code: Literal["sass", "ptx"]
    assumed: Mapping[str, str]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """Traced blocks ran, and gave their addresses to the L2; simulated ones also went through an SM, cycle by cycle."""

    blocks: int
    traced_blocks: int
    simulated_blocks: int
    simulated_sms: int

    @property
    def complete(self) -> bool:
        return self.simulated_blocks == self.blocks


@dataclass(frozen=True)
class Throughput:
    """One resource's rate over the kernel's whole duration, beside its peak."""

    label: str
    achieved: float
    peak: float
    unit: str

    @property
    def fraction(self) -> float:
        return self.achieved / self.peak if self.peak else 0.0


@dataclass(frozen=True)
class Traffic:
    """What one level of memory was asked for. `hit_rate` is from 0 to 1, and None for a level that is no cache."""

    read_bytes: float
    written_bytes: float
    hit_rate: float | None = None


@dataclass(frozen=True)
class LineCounts:
    """What one line cost. The ideal figures are the fewest that could carry the same bytes."""

    instructions: float  # machine instructions, one for each warp that issued it
    thread_instructions: float  # the same, times the active lanes
    stall_cycles: Mapping[str, float]  # warp cycles by the keys of STALL_REASONS; zeros are left out
    sectors: float = 0.0
    ideal_sectors: float = 0.0
    wavefronts: float = 0.0
    ideal_wavefronts: float = 0.0
    branches: float = 0.0
    divergent_branches: float = 0.0
    spill_instructions: float = 0.0
    local_instructions: float = 0.0  # accesses of local memory other than spills
    global_accesses: float = 0.0  # loads and stores, one for each lane
    global_bytes: float = 0.0
    shared_loads: float = 0.0  # one for each lane
    shared_load_bytes: float = 0.0
    float_instructions: float = 0.0  # arithmetic, special functions and products
    atomics: float = 0.0  # one for each lane
    contention_cycles: float = 0.0  # SM cycles that its atomics spend queueing on the same addresses

    @property
    def cycles(self) -> float:
        return sum(self.stall_cycles.values())


LINE_COUNTS = [field.name for field in fields(LineCounts) if field.name != "stall_cycles"]  # the plain numbers


@dataclass(frozen=True)
class PtxLine:
    """`line` counts from 1 in `Profile.ptx`. `source` is the file and line that it was compiled from.

    `argument` is the kernel's pointer, from 0, to the array that it accesses.
    """

    line: int
    source: tuple[str, int] | None
    counts: LineCounts
    sass: tuple[str, ...] = ()
    argument: int | None = None


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    counts: LineCounts


class Interval(NamedTuple):
    """Cycles from `start` up to `end`. A warp's `state` is a key of STALL_REASONS; a unit's says what it works on."""

    start: int
    end: int
    state: str
    ptx_line: int


@dataclass(frozen=True)
class WarpTrack:
    block: int  # its linear index in the grid
    warp: int
    scheduler: int
    columns: tuple[list[Any], ...]  # one for each field of Interval, since most profiles' timelines are never read

    @cached_property
    def intervals(self) -> tuple[Interval, ...]:
        return tuple(map(Interval, *self.columns))


@dataclass(frozen=True)
class Timeline:
    """One SM, from its first cycle up to `cycles`. `units` has the keys `tensor`, `tma` and `copy`, where used."""

    cycles: int
    truncated: bool
    warps: tuple[WarpTrack, ...]
    units: Mapping[str, tuple[Interval, ...]]


@dataclass(frozen=True, repr=False)
class Profile:
    """One launch on one GPU.

    `throughput` has the keys issue, fp32, integer, fp64, special, tensor, shared, l1, l2 and dram.
    `flops` has fp16, fp32, fp64, and tensor_ with tf32, fp16, fp8, fp4, int8 or fp64; zeros are left out.
    `memory` has shared, l1, l2 and dram.
    """

    kernel: str
    grid: Dim3
    block: Dim3
    cluster: Dim3 | None
    shared_bytes: int  # static and dynamic
    spec: GpuSpec
    time_us: float
    warm_time_us: float | None  # straight after the same launch, if that was asked for
    remedied_us: Mapping[str, float]  # by kind of advice: the time without that fault, where the model tried it
    cycles: int
    launch_overhead_us: float  # part of time_us
    metrics: Mapping[str, float]  # under Nsight Compute's names
    occupancy: Occupancy
    achieved_occupancy: float  # from 0 to 1
    spill_bytes: int  # a thread's spill stores and loads, as ptxas counts them
    basis: Basis
    sampling: Sampling
    throughput: Mapping[str, Throughput]
    flops: Mapping[str, float]
    stalls: Mapping[str, float]  # warp cycles by the keys of STALL_REASONS
    memory: Mapping[str, Traffic]
    distinct_read_bytes: float  # of global memory, at most
    parameters: int
    ptx: str
    ptx_name: str
    ptx_lines: tuple[PtxLine, ...]
    source_lines: tuple[SourceLine, ...]
    timeline: Timeline

    @property
    def clock_mhz(self) -> float:
        return self.cycles / self.time_us

    @property
    def kind(self) -> str:
        """A key of the GPU's `accuracy`. A unit is busy if it works for half of the time after the launch."""
        half = (1 - self.launch_overhead_us / self.time_us) / 2
        busiest = max(self.throughput, key=lambda unit: self.throughput[unit].fraction)
        if self.throughput["tensor"].fraction:
            return "tensor"
        if self.throughput[busiest].fraction < half:
            return "latency"
        return "memory" if busiest in ("l2", "dram") else "compute"

    @property
    def time_range_us(self) -> tuple[float, float]:
        """Where the measured time fell for nine of ten held-out kernels of its kind."""
        low, high = getattr(self.spec.accuracy, self.kind)
        return low * self.time_us, high * self.time_us

    def __repr__(self) -> str:
        return f"<Profile of {self.kernel} on {self.spec.name}: {self.time_us:.1f} us>"
