"""The shared operator costs, as an engine meets them: inside its graphs, and under sustained load."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from warpglass.errors import Error
from warpglass.hardware.catalogue import for_timing
from warpglass.hardware.peaks import peak_flops
from warpglass.hardware.spec import GpuSpec
from warpglass.llm.checks import chosen
from warpglass.llm.engines import Engine
from warpglass.llm.formats import Format
from warpglass.llm.memory import Shard
from warpglass.operators import Attention, Collective, Cost, Pointwise, PowerLimit, Product, cost, link_domain
from warpglass.operators.work import BYTES

WEIGHTS, CACHE, ACTIVATIONS = "reading weights", "reading the KV cache", "moving activations"
MATH, LINKS, LAUNCHES, HOST = "Tensor Cores", "interconnect", "launch gaps", "host"

Exchange = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]

_SUSTAINED_US = 1e7
_KEPT = 1 << 14

RUBIN = 107

# What Rubin's announced features are assumed to bring, and whether by default. None touches another GPU.
ASSUMPTIONS = {
    "larger_k": True,  # FP8 and FP4 products reach their announced rates, not just 2 and 4 times BF16's.
    "faster_exponentials": True,  # The softmax uses 16-bit exponentials, at 4 times Blackwell's rate an SM.
    "attention_compression": False,  # 2:4 sparse scores save 30% of attention's arithmetic, but alter results.
    "inline_descriptors": True,  # Experts share one TMA descriptor, so no kernel has to rewrite them.
    "dependent_launch": True,  # A kernel starts on its producer's first tiles, which hides a quarter of its start.
    "counted_writes": True,  # An NVLink exchange needs no flag after its data, which halves its latency.
}


class Operator(NamedTuple):
    """One call. `busy` seconds are spent on what `bound` names, and `fixed` seconds on starting and ending."""

    name: str
    bound: str
    busy: float
    fixed: float
    flops: float = 0
    bytes: float = 0
    kernels: int = 1

    @property
    def seconds(self) -> float:
        return self.busy + self.fixed


class Device:
    """Rates are in bytes or operations a second, and times in seconds."""

    def __init__(self, spec: GpuSpec, engine: Engine, assumed: frozenset[str] = frozenset()) -> None:
        self.spec, self.engine, self.assumed = _with_assumed_rates(for_timing(spec), assumed), engine, assumed
        assert self.spec.dram.bandwidth and self.spec.clock_mhz
        self.peaks, self.peak_bandwidth = peak_flops(self.spec), self.spec.dram.bandwidth * 1e9
        self._stream = self.peak_bandwidth * spec.dram.read_efficiency
        self._widening = engine.widening_cycles / (spec.sms * self.spec.clock_mhz * 1e6)
        self._start = 1e-6 * engine.fixed_cost * (0.75 if "dependent_launch" in assumed else 1)
        self.product = functools.lru_cache(_KEPT)(self._product)
        self.collective = functools.lru_cache(_KEPT)(self._collective)
        self._stream_of = functools.cache(self._sampled_stream)

    def math_for(self, weights: Format) -> str | None:
        """The Tensor Core type that takes these weights as stored, or None if they are widened first."""
        if weights.bits == 16:
            return "bf16"
        if self.engine.gguf:
            return "int8" if self.peaks["int8"] > self.peaks["bf16"] else None
        native = weights.math in self.peaks and (weights.bits == 8 or "fp4" in self.peaks)
        return weights.math if native else None

    def _product(self, matrix: Shard, rows: float, groups: float | None = None) -> Operator:
        """`rows` activations times a matrix, or spread over `groups` such matrices in one grouped kernel."""
        engine, kind, count = self.engine, self.math_for(matrix.stored), groups or 1
        # Gathering and scattering its rows keeps a grouped product in FP4 close to one in FP8.
        dtype = "fp8" if groups and kind == "fp4" and not engine.is_ideal else kind or "bf16"
        shape = (rows / count, matrix.outputs, matrix.inputs, dtype, count, bool(groups))
        found = cost(Product(*shape, b_bytes=matrix.stored.bytes, block_scaled=matrix.block_scaled), self.spec)
        math_share = engine.math_share * (engine.expert_share if groups else 1) * (1 if kind else engine.widened_share)
        math_share *= engine.fp4_expert_gain if kind == "fp4" != dtype else 1
        bound = WEIGHTS if 2 * count * matrix.bytes > found.dram_bytes else ACTIVATIONS
        made = self._operator(matrix.name, found, dtype, bound, engine.bandwidth_share, math_share)
        further = bool(groups) * engine.grouped_us + bool(matrix.block_scaled and self.spec.tcgen05) * engine.scaled_us
        busy = made.busy if kind else math.hypot(made.busy, count * matrix.outputs * matrix.inputs * self._widening)
        return made._replace(busy=busy, fixed=made.fixed + 1e-6 * further)

    def stream(self, name: str, size: float, kernels: int = 1) -> Operator:
        """Elementwise kernels that read and write `size` bytes in all. What they read has just been written."""
        each_byte, fixed = self._stream_of(int(size / kernels).bit_length())
        return Operator(name, ACTIVATIONS, size * each_byte, kernels * fixed, 0, size, kernels)

    def _sampled_stream(self, octave: int) -> tuple[float, float]:
        """The time of each byte, and the fixed time, change little within an octave of sizes."""
        half = 0.375 * 2**octave
        found = cost(Pointwise(half / BYTES["bf16"], half, half), self.spec, half)
        made = self._operator("", found, "bf16", ACTIVATIONS, 1, 1)
        return made.busy / (2 * half), made.fixed

    def state(self, name: str, size: float) -> Operator:
        """A kernel that reads `size` bytes of the sequences' states, and writes them back."""
        found = cost(Pointwise(size / BYTES["fp32"], size, size), self.spec)
        return self._operator(name, found, "bf16", CACHE, self.engine.cache_share, 1)._replace(bound=CACHE)

    def attention(self, name: str, work: Attention, is_paged: bool = True) -> Operator:
        """Sparse attention and indexers have kernels of their own, which gather their keys in any case."""
        shares = self.engine.cache_share, self.engine.attention_share if is_paged else 1
        made = self._operator(name, cost(work, self.spec), work.dtype, CACHE, *shares)
        is_compressed = made.bound == MATH and "attention_compression" in self.assumed
        return made._replace(busy=0.7 * made.busy) if is_compressed else made

    def _collective(self, name: str, operation: Exchange, size: float, gpus: int, near: int | None = None) -> Operator:
        """`near` is how many of the GPUs share a domain, where that is fewer than would fit."""
        latency, whole = (cost(Collective(operation, n, gpus, near, "custom"), self.spec).time_us for n in (0, size))
        if self.engine.is_ideal:
            whole -= latency
        elif "counted_writes" in self.assumed and gpus <= (near or link_domain(self.spec)):
            whole -= latency / 2
        return Operator(name, LINKS, 1e-6 * (whole + self.engine.skew_us * math.log2(gpus)), 0, 0, size)

    def _operator(self, name: str, found: Cost, kind: str, moved: str, of_bytes: float, of_math: float) -> Operator:
        """The engine's kernel is the library's, with these shares of its bandwidth and of its arithmetic rate."""
        moving, computing = found.dram_bytes / self._stream, found.flops / self.peaks[kind]
        if self.engine.is_ideal:
            busy = max(moving, computing)
        else:
            alone = 1e-6 * (found.time_us - found.fixed_us) * _throttled(found.bound, round(found.power_share, 2))
            weight = computing**2 / (computing**2 + moving**2 or 1)
            busy = alone * (weight / of_math + (1 - weight) / of_bytes)
        bound = MATH if computing > moving else moved
        return Operator(name, bound, busy, self._start * found.fixed_us, found.flops, found.dram_bytes, found.kernels)


_DEVICES: dict[tuple[int, Engine, frozenset[str]], tuple[GpuSpec, Device]] = {}


def device_for(spec: GpuSpec, engine: Engine, assumed: frozenset[str]) -> Device:
    """Like deployments share one, and with it the times that it keeps. Hashing a whole spec would take too long."""
    if (known := _DEVICES.get(key := (id(spec), engine, assumed))) is None:
        if len(_DEVICES) >= 32:
            _DEVICES.clear()
        known = _DEVICES[key] = spec, Device(spec, engine, assumed)
    return known[1]


@functools.cache
def _throttled(bound: Literal["math", "memory", "latency", "link"], power_share: float) -> float:
    """How much longer such work takes once the GPU has settled at its power limit."""
    return PowerLimit().time_us(Cost(_SUSTAINED_US, bound=bound, power_share=power_share), 0) / _SUSTAINED_US


def assumptions_for(spec: GpuSpec, switches: Mapping[str, bool] | None) -> frozenset[str]:
    """The assumptions in force on this GPU."""
    if switches is not None and not isinstance(switches, Mapping):
        raise Error("assume maps names to True or False, as in {'larger_k': False}")
    states, names = dict(ASSUMPTIONS), {name: name for name in ASSUMPTIONS}
    for name, state in (switches or {}).items():
        states[chosen("assumption", str(name).replace("-", "_"), names)] = bool(state)
    return frozenset(name for name, state in states.items() if state and spec.capability == RUBIN)


def _with_assumed_rates(spec: GpuSpec, assumed: frozenset[str]) -> GpuSpec:
    """The catalogue has Rubin's announced Tensor Core rates, and its FP32 exponentials, at twice Blackwell's rate."""
    if spec.capability != RUBIN:
        return spec
    rated = spec.tensor_cores
    if "larger_k" not in assumed and rated.bf16_tflops:
        rated = replace(rated, fp8_tflops=2 * rated.bf16_tflops, fp4_tflops=4 * rated.bf16_tflops)
    lanes = round(spec.exponential_lanes * (2 if "faster_exponentials" in assumed else 0.5))
    return replace(spec, tensor_cores=rated, sm=replace(spec.sm, exponential_lanes=lanes))
