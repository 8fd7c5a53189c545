"""The rates and latencies that the timing model reads.

A latency counts SM cycles at `clock_mhz`, from issuing an instruction to issuing one that depends on it. A figure per
cycle is one SM's; a figure per second is the whole GPU's.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from warpglass.hardware.figure import optional, timing

_cycles = partial(timing, low=0.01, high=1e6, unit="cycles")
_bandwidth = partial(timing, low=0.01, high=1e7, unit="GB/s")
_fraction = partial(timing, low=0.01, high=1)
_microseconds = partial(timing, low=0, high=1e4, unit="us")


def _per_cycle(label: str, unit: str) -> Any:
    return timing(label, 0.01, 1e6, f"{unit}/cycle")


@dataclass(frozen=True, kw_only=True)
class PipeSpec:
    """One kind of execution unit. `lanes` adds up the SM's schedulers: 128 is a warp a cycle on each of four."""

    lanes: float = _per_cycle("rate", "lanes")
    latency: float = _cycles("latency")


@dataclass(frozen=True, kw_only=True)
class MatrixSpec:
    """Dense multiply-adds of one family of Tensor Core instructions. BF16 runs at the FP16 rate."""

    fp16_rate: float = _per_cycle("FP16 rate", "FMA")
    tf32_rate: float = _per_cycle("TF32 rate", "FMA")
    fp8_rate: float = _per_cycle("FP8 rate", "FMA")
    int8_rate: float = _per_cycle("INT8 rate", "FMA")
    latency: float = _cycles("latency")
    """Of mma.m16n8k16; for the asynchronous families, of the smallest FP16 instruction with its commit and wait."""


@dataclass(frozen=True, kw_only=True)
class MmaSpec(MatrixSpec):
    fp64_rate: float = _per_cycle("FP64 rate", "FMA")


@dataclass(frozen=True, kw_only=True)
class ScaledMmaSpec:
    """mma with block scaling, which FP32 accumulation does not slow."""

    fp8_rate: float = _per_cycle("FP8 and FP6 rate", "FMA")
    fp4_rate: float = _per_cycle("FP4 rate", "FMA")


@dataclass(frozen=True, kw_only=True)
class Tcgen05Spec(MatrixSpec):
    """One thread issues for the whole SM, or for a pair, and the accumulators lie in Tensor Memory."""

    fp4_rate: float = _per_cycle("FP4 rate", "FMA")
    least_cycles: float = _cycles("shortest product, A in Tensor Memory")
    least_shared_cycles: float = _cycles("shortest product, A in shared memory")
    copy_cycles: float = _cycles("copy into Tensor Memory")
    memory_latency: float = _cycles("Tensor Memory latency")
    memory_bytes_per_cycle: float = _per_cycle("Tensor Memory bandwidth, each warp", "bytes")


@dataclass(frozen=True, kw_only=True)
class PortSpec:
    """A path for data into an SM."""

    latency: float = _cycles("latency")
    bytes_per_cycle: float = _per_cycle("bandwidth", "bytes")


@dataclass(frozen=True, kw_only=True)
class L1Spec(PortSpec):
    lines_per_cycle: float = _per_cycle("rate of scattered hits", "lines")
    sectors_in_flight: float = timing("missed sectors in flight", 1, 1e6)
    """What one SM sustains from DRAM, by Little's law, with the largest L1."""


@dataclass(frozen=True, kw_only=True)
class L2Spec:
    """Partitions are halves of a die, or dies. A far hit lies in another partition than the SM's own."""

    partitions: int = timing("partitions", 1, 64, kind=int)
    near_latency: float = _cycles("latency, near")
    far_latency: float = _cycles("latency, far")
    bandwidth: float = _bandwidth("read bandwidth")
    write_bandwidth: float = _bandwidth("write bandwidth")
    sm_read_bytes_per_cycle: float = _per_cycle("read bandwidth of one SM", "bytes")
    sm_write_bytes_per_cycle: float = _per_cycle("write bandwidth of one SM", "bytes")


@dataclass(frozen=True, kw_only=True)
class DramSpec:
    """`bandwidth` is the peak at the pins; an efficiency is the share of it that a long stream achieves."""

    bandwidth: float | None = optional("bandwidth", 1e6, "GB/s")
    bus_bits: int | None = optional("bus width", 1 << 20, "bits", int)
    latency: float = _cycles("latency")
    """Of a load that misses every cache on an idle GPU, the mean over partitions."""
    read_efficiency: float = _fraction("efficiency, reading")
    write_efficiency: float = _fraction("efficiency, writing")
    mixed_efficiency: float = _fraction("efficiency, copying")


@dataclass(frozen=True, kw_only=True)
class AtomicSpec:
    """32-bit additions."""

    shared_lanes: float = _per_cycle("shared atomics, no conflicts", "lanes")
    shared_same_address: float = _cycles("shared atomics, each lane on one address")
    l2_latency: float = _cycles("global atomic latency")
    l2_sectors_per_ns: float = timing("global atomics, coalesced", 0.001, 1e5, "sectors/ns")
    l2_scattered_per_ns: float = timing("global atomics, a sector a lane", 0.001, 1e5, "lanes/ns")
    l2_same_address: float = _cycles("global atomics, each lane on one address")


@dataclass(frozen=True, kw_only=True)
class SyncSpec:
    barrier_latency: float = _cycles("block barrier latency")
    """With one warp a scheduler."""
    barrier_cycles_per_warp: float = _cycles("block barrier, each further warp")
    mbarrier_latency: float = _cycles("mbarrier arrive and wait")
    fence_latency: float = _cycles("GPU-wide fence after a store")


@dataclass(frozen=True, kw_only=True)
class ClusterSpec(PortSpec):
    """Distributed shared memory, and the cluster's barrier."""

    barrier_latency: float = _cycles("barrier latency")
    """With a relaxed arrival. One that releases also pays for a fence."""


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    overhead_us: float = _microseconds("time of an empty kernel")
    """One after another in a stream, with warm caches. Nsight Compute flushes them, and shows about 0.5 us more."""
    call_us: float = _microseconds("host time of a launch")
    round_trip_us: float = _microseconds("host time to launch an empty kernel and wait for it")
    graph_node_us: float = _microseconds("time of an empty kernel in a graph")
    graph_call_us: float = _microseconds("host time of a graph's launch")
    event_us: float = _microseconds("time of an event that has a time")
    event_call_us: float = _microseconds("host time of recording it")
    blocks_per_us: float = timing("block dispatch rate", 0.01, 1e6, "blocks/us")
    block_latency: float = _cycles("from a block's exit to the next one's start")
    gpc_sms: tuple[int, ...] = timing("SMs in each GPC", 1, 1024, kind=int, length=0)
    """As clusters see them: a TPC that takes no cluster of more than two blocks counts as a GPC of its own."""


@dataclass(frozen=True, kw_only=True)
class HostSpec:
    """What copies from and to host memory achieve. It is pinned, unless a name says otherwise."""

    to_device_bandwidth: float = _bandwidth("copies to the GPU")
    to_host_bandwidth: float = _bandwidth("copies to the host")
    duplex_bandwidth: float = _bandwidth("copies both ways at once, each")
    pageable_to_device_bandwidth: float = _bandwidth("copies from pageable memory")
    pageable_to_host_bandwidth: float = _bandwidth("copies to pageable memory")
    latency_us: float = _microseconds("latency of a copy")
    copy_us: float = _microseconds("time of a small copy in a stream")
    copy_call_us: float = _microseconds("host time of a copy")


@dataclass(frozen=True, kw_only=True)
class ProbedSpec:
    """What the corpus's microbenchmarks isolate, and `warpglass calibrate` does not measure."""

    wgmma_queue: int = timing("wgmma instructions that a scheduler holds, the running one included", 1, 15, kind=int)
    wgmma_pipe_cycles: float = timing("further time of a slow pipe's instruction while wgmma runs", 0, 64, "cycles")
    code_cache_bytes: int = timing("instruction cache of an SM", 1024, 1 << 24, "bytes", int)
    code_refetch_latency: float = _cycles("latency of a line of code that the instruction cache has lost")
    code_refetch_cycles: float = _cycles("time that such a line takes on its way")
    divergence_latency: float = _cycles("further time of a branch at which a warp's lanes part")
    reconvergence_latency: float = _cycles("where the ways of a branch meet again, beyond the stall count")
    l1_lookup_cycles: float = timing("L1, what a request's tags cost beside their lines", 0, 64, "cycles")
    flag_latency: float = _cycles("from a store of a flag to the end of a poll in another block")
    wavefront_gap: float = _cycles("shared memory, from one wavefront of a warp to its next")
    lone_read_bytes_per_cycle: float = _per_cycle("L2, read bandwidth of an SM that is alone in its GPC", "bytes")


@dataclass(frozen=True, kw_only=True)
class FittedSpec:
    """What no microbenchmark isolates. These were chosen so that the model meets recorded kernels."""

    cold_start_us: float = _microseconds("further time of a launch with cold caches")
    branch_latency: float = _cycles("taken branch, beyond its stall count")
    fetch_cycles: float = _cycles("first fetch of a line of code")
    line_cycles: float = _cycles("L1, each line of a request")
    tma_line_cycles: float = _cycles("TMA, each line or shorter row")
    tma_write_share: float = timing("TMA, share of shared memory's cycles that its writes take from reads", 0, 1)
    l2_read_request_bytes: float = timing("L2, least cost of a read", 32, 128, "bytes")
    l2_write_request_bytes: float = timing("L2, least cost of a write", 32, 512, "bytes")
    l2_sector_request_bytes: float = timing("L2, least cost of a write that fills its sectors", 32, 512, "bytes")
    l2_load_efficiency: float = timing("L2, share of its bandwidth that kernels get", 0.01, 2)
    l2_dirty_share: float = _fraction("L2, share that may be dirty")
    l2_fill_cost: float = timing("L2, cost of a byte from DRAM", 0, 16, "bytes")
    wgmma_issue_cycles: float = timing("further cost of an issue while wgmma runs", 0, 16, "cycles")
    wgmma_barrier_lead: float = _cycles("how long before its last wgmma is complete a warp can reach a barrier")
    wgmma_drain: float = timing("wgmma, further latency of a wait", 0, 1e4, "cycles")
    merging_sms: int = timing("neighbouring SMs whose reads of a line can merge", 1, 1024, kind=int)
    merging_share: float = timing("share of those reads that do merge, in the first wave", 0, 1)
    burst_cycles: float = _cycles("how far SMs are out of step")
    copy_queue_cycles: float = _cycles("backlog at the L2 at which cp.async stalls")
    dram_spread: float = _cycles("DRAM, scatter of its latency")
    dram_queueing: float = _cycles("DRAM, further latency at half load")
    dram_scattered_efficiency: float = _fraction("DRAM efficiency, 64 bytes at a time")
    atomic_slice_bytes: int = timing("neighbouring bytes whose atomics queue together", 128, 1 << 20, "bytes", int)
    atomic_sector_cycles: float = _cycles("atomics in that queue, each sector")
    tensor_clock_ratio: float = _fraction("share of the SM clock kept by any Tensor Core kernel")
    tensor_droop: float = timing("further share lost when the Tensor Cores never rest", 0, 0.9)
    tensor_droop_us: float = timing("time in which that loss sets in", 0.01, 1e6, "us")
    l2_partial_share: float = _fraction("L2, share that may hold sectors that are written in part")
    float_atomic_cycles: float = _cycles("floating-point atomics on one line, each sector")
    remote_atomic_cost: float = timing("cost of an atomic in another block's shared memory", 1, 64, "stores")
    fence_cycles: float = timing("GPU-wide fence, further latency for each busy SM", 0, 1e3, "cycles")
    constant_cycles: float = _cycles("indexed load of a constant, each address")
    replay_share: float = timing("wavefronts repeated while asynchronous work has the banks", 0, 16)
    operand_slack: float = timing("register reads that may wait for their bank", 0, 1e9, "cycles")
    wgmma_stall_share: float = timing("further share of a stall count while wgmma runs", 0, 16)
    wgmma_shared_cost: float = timing("cost of a wavefront of shared memory while wgmma runs", 1, 16, "wavefronts")
    load_register_cycles: float = timing(
        "issue slots that a load takes for each register that it writes", 0, 16, "cycles"
    )
    sfu_queue_cycles: float = timing("backlog of special functions at which a warp stalls", 0, 1e4, "cycles")
    memory_queue: int = timing("instructions of a scheduler that may wait for shared memory or the L1", 1, 16, kind=int)
    queue_issue_cycles: float = _cycles("least time between two instructions that enter such a queue")
    operand_cycles: float = _cycles("from leaving such a queue until an instruction's registers are free")
    uniform_cycles: float = _cycles("uniform pipe, each instruction")
    special_register_latency: float = _cycles("latency of a special register or a constant")
    l1_request_cycles: float = _cycles("L1, least cost of a request")
    sm_read_request_bytes: float = timing("least cost of a read on an SM's way from the L2", 32, 128, "bytes")
    l2_further_latency: float = timing("L2, further latency on a busy GPU", 0, 1e4, "cycles")
    l2_write_share: float = timing("L2, share of a write's cost that reads also bear", 0, 2)
    atomic_write_share: float = timing("share of a write's cost that an atomic has on its way", 0, 4)
    write_queue_cycles: float = _cycles("backlog at the L2 at which stores stall")
    merging_later_share: float = timing("the same in later waves, with one block an SM", 0, 1)
    merging_partial_share: float = timing("what is left of either share for reads of less than a line", 0, 1)
    l2_crossing_cost: float = timing("L2, cost of asking another partition", 0, 16, "requests")
    l2_waiting_share: float = timing("L2, share of the reads of a line on its way that wait for DRAM", 0, 1)
    dram_turnaround: float = timing("DRAM, further latency of a read among as many writes", 0, 1e4, "cycles")
    head_start: float = timing("how much longer a warp of a younger block waits for its turn", 0, 1e9, "cycles")
    dispatch_burst: float = timing("blocks that an SM can get at once, within the rate of dispatch", 1, 64)
    dram_sparse_efficiency: float = _fraction("DRAM efficiency, 64 bytes of each of neighbouring lines")
    sm_lead: float = timing("share of a block's time by which some SMs are ahead of the rest", 0, 1)
    together_instructions: int = timing("how far apart requests may be, to be in flight together", 1, 1e6, kind=int)
    dram_further_latency: float = timing("DRAM, further latency on a busy GPU", 0, 1e4, "cycles")
    dram_alike_bytes: int = timing("DRAM, neighbouring bytes whose latencies are alike", 128, 1 << 20, "bytes", int)
    copy_landing_cost: float = timing("cp.async, cost of a wavefront while its warp's wgmma runs", 1, 16, "wavefronts")
    exit_store_share: float = timing("share of its last store's latency that a warp waits before it exits", 0, 1)
    dram_row_cost: float = timing("DRAM, further cost of the first lines that a block takes from a region", 0, 16)


def _range(kind: str) -> Any:
    return timing(f"measured over predicted time, {kind}", 0.01, 100, length=2)


@dataclass(frozen=True, kw_only=True)
class AccuracySpec:
    """The ratios between which nine of ten held-out kernels of each kind fell."""

    tensor: tuple[float, float] = _range("kernels that use Tensor Cores")
    memory: tuple[float, float] = _range("kernels that keep the L2 or DRAM busy")
    compute: tuple[float, float] = _range("kernels that keep a unit of the SM busy")
    latency: tuple[float, float] = _range("kernels that keep nothing busy")
