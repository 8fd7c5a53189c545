"""From a description of work to its cost, and to the clock that the power limit leaves it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from warpglass.hardware.operators import library_figures
from warpglass.hardware.spec import GpuSpec
from warpglass.operators import attention, collectives, convolutions, products, reductions, streaming, work
from warpglass.operators.chip import Chip
from warpglass.operators.kernels import Kernel, Streaming, figures_of, times
from warpglass.operators.work import Attention, Collective, Copy, Product, Roofline, Work


class Cost(NamedTuple):
    time_us: float
    """Alone on the GPU, at the clock of a short burst: the sum of its kernels, without the gaps between them."""
    fixed_us: float = 0
    """The part of that which its kernels take to start and to end."""
    bound: Literal["math", "memory", "latency", "link"] = "latency"
    kernels: int = 1
    flops: float = 0
    dram_bytes: float = 0
    sm_share: float = 0
    workspace_bytes: int = 0
    """Temporaries, which are taken from the caller's allocator during the call."""
    is_roofline: bool = False
    power_share: float = 0.25
    """What it would draw at that clock, as a share of the power limit. See `PowerLimit`."""
    wave_us: float = 0
    """Of one wave of a product's tiles. The library has dealt them out for a whole GPU."""


def _roofline(work: Roofline, chip: Chip) -> list[Kernel]:
    return [Streaming("roofline", work.read, work.written, work.flops / chip.rate(work.dtype), flops=work.flops)]


MODELS: dict[type, Callable[[Any, Chip], list[Kernel]]] = {
    work.Product: products.product,
    work.Recurrence: products.recurrence,
    work.Convolution: convolutions.convolution,
    work.Attention: attention.attention,
    work.Reduction: reductions.reduction,
    work.Scan: reductions.scan,
    work.Softmax: reductions.softmax,
    work.Norm: reductions.norm,
    work.Pointwise: streaming.pointwise,
    work.Pooling: streaming.pooling,
    work.Indexing: streaming.indexing,
    work.Sort: streaming.sort,
    work.Optimiser: streaming.optimiser,
    Roofline: _roofline,
    work.Memset: lambda work, chip: [Streaming("fill", 0, work.size)],
    Copy: lambda work, chip: [Streaming("memcpy", work.size, work.size)],
}
_CHIPS: dict[int, tuple[GpuSpec, Chip]] = {}
_CHIPS_KEPT = 64
_TILE = 128 * 256


def cost(work: Work, spec: GpuSpec, cached_bytes: float = 0) -> Cost:
    """`cached_bytes` is how much of the inputs the L2 still holds. Below 0, it is others' data to be written back."""
    if (known := _CHIPS.get(id(spec))) is None:  # hashing a whole spec would take longer than the model
        if len(_CHIPS) >= _CHIPS_KEPT:
            _CHIPS.clear()
        known = _CHIPS[id(spec)] = spec, Chip(spec)
    return _cost(work, known[1], cached_bytes)


@functools.lru_cache(1 << 15)
def _cost(work: Work, chip: Chip, cached_bytes: float) -> Cost:
    figures = library_figures()
    if isinstance(work, Collective):
        us, sms = collectives.collective_us(work, chip, figures["nccl"]), figures["assumed"]["collective_sms"]
        return Cost(us, bound="link", dram_bytes=2 * work.size, sm_share=min(0.5, sms / chip.sms))
    if isinstance(work, Copy) and work.route != "device":
        return _transfer(work, chip.spec)
    kernels = MODELS[type(work)](work, chip)
    if not kernels:
        return Cost(0, kernels=0)
    cached = cached_share(kernels, min(cached_bytes, chip.l2_bytes))
    each = [times(kernel, chip, figures_of(type(kernel).__name__, kernel.kind), cached) for kernel in kernels]
    us, fixed, memory, busy, dram_bytes = (float(sum(column)) for column in zip(*each, strict=True))
    flops = sum(kernel.flops * kernel.repeats for kernel in kernels)
    dtype = getattr(work, "dtype", "fp32")
    loads = {"fp32" if dtype in ("fp32", "fp64") else "tensor": 1e6 * flops / us / chip.peaks[dtype]}
    if isinstance(work, Attention):
        loads["exponential"] = attention.scores(work) / (us * chip.sms * chip.clock * chip.spec.exponential_lanes)
        if work.library != "cudnn" and chip.spec.wgmma and "tensor" in loads:
            loads["tensor"] *= figures["power"]["synchronous"]
    filled = sum(min(1, k.blocks / chip.sms or 1) * part.total for k, part in zip(kernels, each, strict=True))
    return Cost(
        us,
        fixed,
        "latency" if fixed > max(memory, busy) else "math" if busy > memory else "memory",
        round(sum(kernel.launches * kernel.repeats for kernel in kernels)),
        flops,
        dram_bytes,
        filled / us,
        int(sum(kernel.workspace for kernel in kernels)),
        isinstance(work, Roofline),
        chip.power_share(dram=dram_bytes / us / chip.dram_rate, **loads),
        (us - fixed) / max(1, work.batch * work.m * work.n / _TILE / chip.sms) if isinstance(work, Product) else 0,
    )


def cached_share(kernels: list[Kernel], cached_bytes: float) -> float:
    return float(min(1, cached_bytes / max(1, *(kernel.read * kernel.repeats for kernel in kernels))))


def _transfer(work: Copy, spec: GpuSpec) -> Cost:
    """A copy engine does it, so that it takes no SMs. The time includes the gap after it."""
    host, measured, up = spec.host, library_figures()["measured"], work.route == "to_device"
    fixed, rate = host.copy_us, 1e3 * (host.to_device_bandwidth if up else host.to_host_bandwidth)
    if work.route == "peer":
        rate = collectives.peer_rate(spec) * library_figures()["nccl"]["large_share"]
    elif work.pinned:
        fixed += up * measured["upload_us"]
    elif up:  # the host copies it into a pinned buffer first, and faster while its own cache holds it
        gain = 1 + measured["host_cache_gain"] / (1 + work.size / measured["host_cache_bytes"])
        fixed, rate = fixed + measured["upload_us"], min(rate, 1e3 * host.pageable_to_device_bandwidth * gain)
    else:  # the host waits for the first buffer before it can copy any
        fixed += min(work.size, measured["staging_bytes"]) / rate * 2
        rate = min(rate, 1e3 * host.pageable_to_host_bandwidth)
    return Cost(fixed + work.size / rate, fixed, "link", kernels=0, dram_bytes=work.size)


class PowerLimit:
    """One GPU's recent draw. Pass it each operator in the order in which they start."""

    def __init__(self) -> None:
        power = library_figures()["power"]
        self._idle, self._averaging_us, self._exponent = power["idle"], power["averaging_us"], power["exponent"]
        self._burst, self._most_credit = power["burst"], (power["burst"] - 1) * power["burst_us"]
        self._draw: float = self._idle
        self._until_us, self._credit = 0.0, self._most_credit  # the energy that it may yet take beyond its limit

    def time_us(self, cost: Cost, start_us: float) -> float:
        """What `cost.time_us` becomes at the clock that the GPU then holds."""
        if cost.bound == "link":  # it runs beside the kernels, and must not count as a rest from them
            return cost.time_us
        idle, us, draw, credit = self._idle, cost.time_us, self._draw, self._credit
        if (rest_us := start_us - self._until_us) > 0:
            draw = idle + (draw - idle) * math.exp(-rest_us / self._averaging_us)
            credit = max(0, credit + (1 - min(draw, self._burst)) * rest_us)
        self._draw = draw = cost.power_share + (draw - cost.power_share) * math.exp(-us / self._averaging_us)
        credit = min(credit, self._most_credit)
        limit = min(self._burst, 1 + credit / us) if us else 1
        if draw > limit and cost.bound == "math":  # the voltage falls with the clock, so power falls much faster
            us *= ((draw - idle) / (limit - idle)) ** self._exponent
        self._credit = max(0, credit + (1 - min(draw, limit)) * us)
        if start_us + us > self._until_us:
            self._until_us = start_us + us
        return us
