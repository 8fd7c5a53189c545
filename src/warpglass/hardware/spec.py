"""A GPU's figures. These dataclasses are also the schema of its TOML file: a new field is a new key."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from warpglass.hardware import performance
from warpglass.hardware.figure import Described, Provenance, figures_of, optional, required, section, timing

WARP_SIZE = 32
BASES = {
    "validated": "measurements of this chip, and were checked against this GPU",
    "calibrated": "measurements of this GPU, but were not checked against it",
    "published": "published figures, with the rest assumed from the H100; never checked against this GPU",
    "announced": "announcements, with the rest assumed from the H100; never checked against this GPU",
    "described": "figures that its user gave; never checked against such a GPU",
}
_USUAL_BUS_BITS = 4096
_SINCE_HOPPER = range(90, 1000)


@dataclass(frozen=True, kw_only=True)
class SmSpec:
    """What one streaming multiprocessor holds."""

    max_warps: int = required("warps per SM", 1, 1024)
    max_blocks: int = required("blocks per SM", 1, 1024)
    registers: int = required("registers per SM", 1024, 1 << 24)
    register_unit: int = required("register allocation unit", 1, 4096)
    schedulers: int = required("warp schedulers per SM", 1, 64)
    shared_bytes: int = required("shared memory per SM", 1024, 1 << 24, "bytes")
    shared_unit_bytes: int = required("shared allocation unit", 1, 4096, "bytes")
    shared_banks: int = required("shared memory banks", 1, 1024)
    l1_and_shared_bytes: int = required("L1 + shared memory per SM", 1024, 1 << 25, "bytes")
    carveouts_kib: tuple[int, ...] = required("shared carve-outs", 0, 1 << 14, "KiB", length=0)
    barriers: int | None = optional("block barriers per SM", 1 << 14, kind=int)
    fp32_to_fp64: int | None = optional("FP32 to FP64 rate", 1024, kind=int)
    exponential_lanes: float | None = optional(
        "rate of ex2, where it beats other special functions", 1e6, "lanes/cycle"
    )


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """The limits of one thread block. Shared memory above `default_shared_bytes` takes an opt-in."""

    max_threads: int = required("threads per block", WARP_SIZE, 1024)
    max_dims: tuple[int, int, int] = required("block dimensions", 1, 1024, length=3)
    max_registers: int = required("registers per block", 1024, 1 << 24)
    max_thread_registers: int = required("registers per thread", 16, 4096)
    default_shared_bytes: int = required("shared memory per block", 0, 1 << 24, "bytes")
    max_shared_bytes: int = required("shared memory per block, opted in", 0, 1 << 24, "bytes")
    reserved_shared_bytes: int = required("shared memory reserved per block", 0, 1 << 16, "bytes")


@dataclass(frozen=True, kw_only=True)
class TensorCoreSpec:
    """Dense rates with FP32 accumulation."""

    tf32_tflops: float | None = optional("TF32 Tensor Cores", 1e7, "TFLOP/s")
    bf16_tflops: float | None = optional("BF16 Tensor Cores", 1e7, "TFLOP/s")
    fp8_tflops: float | None = optional("FP8 Tensor Cores", 1e7, "TFLOP/s")
    fp4_tflops: float | None = optional("FP4 Tensor Cores", 1e7, "TFLOP/s")
    clock_ratio: float = timing("share of the SM clock kept under full Tensor Core load", 0.01, 1)


@dataclass(frozen=True, kw_only=True)
class LinkSpec:
    """Bandwidths in each direction."""

    host_gb_per_s: float | None = optional("host link, each way", 1e6, "GB/s")
    coherent: int | None = optional("host link is coherent", 1, kind=int)
    nvlink_gb_per_s: float | None = optional("NVLink, each way", 1e6, "GB/s")
    nvlink_gpus: int | None = optional("GPUs in one NVLink domain", 1 << 14, kind=int)
    nvlink_latency_us: float = timing("NVLink latency, one way", 0.01, 1e4, "us")
    nvlink_header_bytes: float = timing("NVLink overhead of a packet", 0, 1e4, "bytes")
    network_gb_per_s: float | None = optional("network of one GPU, each way", 1e6, "GB/s")


@dataclass(frozen=True, kw_only=True)
class UnifiedSpec:
    """Where the GPU has no memory of its own: the whole, and what others take of `memory_bytes`."""

    installed_bytes: int | None = optional("memory shared with the CPU", 1 << 46, "bytes", int)
    display_bytes: int | None = optional("display reserve", 1 << 46, "bytes", int)
    system_bytes: int | None = optional("memory of the idle operating system", 1 << 46, "bytes", int)


@dataclass(frozen=True, kw_only=True)
class GpuSpec(Described):
    """One GPU. A figure that nobody has published is None. `capability` is 90 for compute capability 9.0."""

    name: str
    title: str
    capability: int
    aliases: tuple[str, ...] = ()
    note: str | None = None
    basis: str = "described"
    """A key of `BASES`: what predictions for this GPU rest on."""
    sms: int = required("SMs", 1, 1 << 14)
    clock_mhz: float | None = optional("SM clock", 20_000, "MHz")
    memory_bytes: int = required("memory", 1 << 20, 1 << 46, "bytes")
    l2_bytes: int | None = optional("L2 cache", 1 << 36, "bytes", int)
    board_watts: float | None = optional("power limit", 1e5, "W")
    constant_bytes: int = required("constant memory", 1024, 1 << 24, "bytes")
    max_grid: tuple[int, int, int] = required("grid dimensions", 1, (1 << 31) - 1, length=3)
    max_cluster_blocks: int = required("blocks per cluster", 1, 64)
    sm: SmSpec = section(SmSpec)
    block: BlockSpec = section(BlockSpec)
    tensor_cores: TensorCoreSpec = section(TensorCoreSpec)
    links: LinkSpec = section(LinkSpec)
    unified: UnifiedSpec = section(UnifiedSpec)
    fp32: performance.PipeSpec = section(performance.PipeSpec, "FP32")
    alu: performance.PipeSpec = section(performance.PipeSpec, "integer and logic")
    imad: performance.PipeSpec = section(performance.PipeSpec, "integer multiply")
    fp16: performance.PipeSpec = section(performance.PipeSpec, "packed FP16")
    fp64: performance.PipeSpec = section(performance.PipeSpec, "FP64")
    sfu: performance.PipeSpec = section(performance.PipeSpec, "special function")
    convert: performance.PipeSpec = section(performance.PipeSpec, "conversion")
    shuffle: performance.PipeSpec = section(performance.PipeSpec, "shuffle")
    mma: performance.MmaSpec = section(performance.MmaSpec, "mma")
    wgmma: performance.MatrixSpec | None = section(performance.MatrixSpec, "wgmma", range(90, 100))
    scaled_mma: performance.ScaledMmaSpec | None = section(performance.ScaledMmaSpec, "scaled mma", range(120, 1000))
    tcgen05: performance.Tcgen05Spec | None = section(performance.Tcgen05Spec, "tcgen05", range(100, 120))
    shared: performance.PortSpec = section(performance.PortSpec, "shared memory")
    l1: performance.L1Spec = section(performance.L1Spec, "L1")
    l2: performance.L2Spec = section(performance.L2Spec, "L2")
    dram: performance.DramSpec = section(performance.DramSpec, "DRAM")
    tma: performance.PortSpec | None = section(performance.PortSpec, "TMA", _SINCE_HOPPER)
    cluster: performance.ClusterSpec | None = section(performance.ClusterSpec, "cluster", _SINCE_HOPPER)
    atomics: performance.AtomicSpec = section(performance.AtomicSpec)
    sync: performance.SyncSpec = section(performance.SyncSpec)
    launch: performance.LaunchSpec = section(performance.LaunchSpec)
    host: performance.HostSpec = section(performance.HostSpec)
    probed: performance.ProbedSpec = section(performance.ProbedSpec)
    fitted: performance.FittedSpec = section(performance.FittedSpec)
    accuracy: performance.AccuracySpec = section(performance.AccuracySpec)
    provenance: Mapping[str, Provenance] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_unified(self) -> bool:
        """Whether the CPU and the GPU share one memory."""
        return self.unified.installed_bytes is not None

    @property
    def reaches_pageable_memory(self) -> bool:
        """Whether kernels can use all of the host's memory, through the host's page tables."""
        return self.is_unified or bool(self.links.coherent)

    @property
    def allocatable_bytes(self) -> int:
        """What a program can get of `memory_bytes`."""
        return max(self.memory_bytes - (self.unified.display_bytes or 0) - (self.unified.system_bytes or 0), 0)

    @property
    def exponential_lanes(self) -> float:
        """The results of `ex2` that an SM gives in a cycle."""
        return max(self.sm.exponential_lanes or 0, self.sfu.lanes)

    @property
    def memory_bus_bits(self) -> int:
        """As the driver reports it."""
        return self.dram.bus_bits or _USUAL_BUS_BITS

    @property
    def memory_clock_khz(self) -> int:
        """As the driver reports it: the whole MHz at which two transfers a clock give the bandwidth; 0 if unknown."""
        return 1000 * round((self.dram.bandwidth or 0) * 4000 / self.memory_bus_bits)

    @property
    def gpcs(self) -> tuple[int, ...]:
        """The SMs in each GPC."""
        return fit_gpcs(self.launch.gpc_sms, self.sms)


def fit_gpcs(layout: tuple[int, ...], sms: int) -> tuple[int, ...]:
    """`layout` if it holds `sms` SMs, and otherwise GPCs up to the size of its largest, filled evenly."""
    if sum(layout) == sms:
        return layout
    count = -(-sms // max(layout))
    unit = 1 if sms % 2 or sms < 2 * count else 2  # SMs come two to a TPC.
    each, extra = divmod(sms // unit, count)
    return tuple(unit * (each + (index < extra)) for index in range(count))


def dotted_capability(capability: int) -> str:
    """`9.0` for 90."""
    return f"{capability // 10}.{capability % 10}"


FIGURES = figures_of(GpuSpec)
