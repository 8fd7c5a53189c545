"""The microbenchmarks, from the SM's pipes outwards to the host. Each gives figures under their keys in a TOML file."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpglass.calibrate.bench import LINE_BYTES, STEPS, TILE_BYTES_PER_THREAD, Address, Bench, width
from warpglass.calibrate.driver import Grid, Work, peak_dram_bandwidth
from warpglass.errors import Error, LoadError
from warpglass.hardware.description import read_figures
from warpglass.hardware.figure import EVERY_CAPABILITY, Figures
from warpglass.hardware.spec import WARP_SIZE

_PIPES = ("fp32", "alu", "imad", "fp16", "fp64", "sfu", "convert", "shuffle")
_PIPE_STEPS, _MMA_STEPS, _WGMMA_STEPS = 256, 64, 16
_DEPTHS = {"fp16": 16, "tf32": 8, "fp8": 32, "int8": 32}
_WARPGROUP = 128
_REST_SECONDS = 0.02

_VECTOR_BYTES = 16
_SECTOR_BYTES, _SECTOR_WORDS = 32, 8
_TMA_STAGES, _TMA_STAGE_BYTES = 4, 16384
_FULL_BLOCK = Grid(threads=1024)
_FULL_BLOCK_TILE_BYTES = _FULL_BLOCK.threads * TILE_BYTES_PER_THREAD
_STREAM_THREADS = 256
_STREAM_TILE_BYTES = _STREAM_THREADS * TILE_BYTES_PER_THREAD
# Latencies fall in two groups when the upper one is this much slower, and holds this share of them.
_FAR_RATIO, _FAR_SHARE = 1.35, 0.1

_LINGER_CYCLES_PER_ROUND = 256
_WAVES = 16

SOURCE = "measured on this GPU by `warpglass calibrate`"

_SINCE_AMPERE, _SINCE_HOPPER, _HOPPER = range(80, 1000), range(90, 1000), range(90, 91)


def instruction_chains(bench: Bench) -> dict[str, float]:
    figures = {}
    for pipe in _PIPES:
        together = bench.cycles_per_round(f"pipes.{pipe}_rate", _FULL_BLOCK)
        alone = bench.cycles_per_round(f"pipes.{pipe}_latency", Grid(1, WARP_SIZE))
        figures[f"{pipe}.lanes"] = width(_PIPE_STEPS * _FULL_BLOCK.threads / together)
        figures[f"{pipe}.latency"] = round(alone / _PIPE_STEPS)
    return figures


def mma_chains(bench: Bench) -> dict[str, float]:
    volumes = {kind: 16 * 8 * depth for kind, depth in _DEPTHS.items() if kind != "fp8" or bench.capability >= 89}
    volumes["fp64"] = 16 * 8 * 8 if bench.capability >= 90 else 8 * 8 * 4
    figures, warps = {}, 8
    for kind, volume in volumes.items():
        cycles = bench.cycles_per_round(f"mma.{kind}_rate", Grid(1, warps * WARP_SIZE))
        figures[f"mma.{kind}_rate"] = width(volume * _MMA_STEPS * warps / cycles)
    return figures | {"mma.latency": bench.cycles_per_round("mma.fp16_latency", Grid(1, WARP_SIZE)) / _MMA_STEPS}


def wgmma_chains(bench: Bench) -> dict[str, float]:
    figures, warpgroups = {}, 2
    for kind, depth in _DEPTHS.items():
        cycles = bench.cycles_per_round(f"wgmma.{kind}_rate", Grid(1, warpgroups * _WARPGROUP))
        figures[f"wgmma.{kind}_rate"] = width(64 * 128 * depth * _WGMMA_STEPS * warpgroups / cycles)
    return figures | {"wgmma.latency": bench.cycles_per_round("wgmma.fp16_latency", Grid(1, _WARPGROUP)) / _WGMMA_STEPS}


def tensor_core_clock(bench: Bench) -> dict[str, float]:
    """Cycles over nanoseconds while every SM multiplies for some hundred microseconds, from rest."""
    kernel = "wgmma.fp16_rate" if bench.capability == 90 else "mma.fp16_rate"
    clocks_mhz = []
    for _ in range(bench.repeats):
        time.sleep(_REST_SECONDS)
        results = bench.results(kernel, Grid(bench.sms, 2 * _WARPGROUP), rounds=8 * bench.rounds)
        clocks_mhz.append(1000 * (results["end"] - results["start"]).sum() / results["nanoseconds"].sum())
    return {"tensor_cores.clock_ratio": min(1, statistics.median(clocks_mhz) / bench.clock_mhz)}


def shared_loads(bench: Bench) -> dict[str, float]:
    moved = STEPS * _FULL_BLOCK.threads * _VECTOR_BYTES
    return {
        "shared.latency": bench.cycles_per_step("memory.shared_latency", Grid()),
        "shared.bytes_per_cycle": width(moved / bench.cycles_per_round("memory.shared_bandwidth", _FULL_BLOCK)),
    }


def l1_loads(bench: Bench) -> dict[str, float]:
    loads = STEPS * _FULL_BLOCK.threads
    vectors = loads / bench.cycles_per_round("memory.l1_bandwidth", _FULL_BLOCK, bench.arena)
    return {
        "l1.latency": bench.cycles_per_step("memory.chase_through_l1", Grid(), bench.ring(16, LINE_BYTES)),
        "l1.bytes_per_cycle": width(vectors * _VECTOR_BYTES),
        "l1.lines_per_cycle": width(loads / bench.cycles_per_round("memory.l1_scattered", _FULL_BLOCK, bench.arena)),
    }


def l2_first_touch(bench: Bench) -> dict[str, float]:
    """A line that an SM has read stays in its own partition, so only its first read of a line can be a far hit."""
    ring = bench.ring(STEPS * bench.rounds, LINE_BYTES)
    near = bench.cycles_per_step("memory.chase_past_l1", Grid(), ring)
    gap = far_gap(_first_touch_cycles(bench))
    return {"l2.partitions": 2 if gap else 1, "l2.near_latency": near, "l2.far_latency": near + gap}


def _first_touch_cycles(bench: Bench) -> NDArray[np.uint32]:
    """One SM brings lines into L2, then every SM times its first load of some of them."""
    lines = 4 * bench.rounds
    cycles = np.empty((bench.sms, lines), np.uint32)
    tiles = -(-cycles.size * LINE_BYTES // _FULL_BLOCK_TILE_BYTES)
    output = Address(bench.arena + tiles * _FULL_BLOCK_TILE_BYTES)
    bench.flush_l2()
    bench.work("memory.stream_read", _FULL_BLOCK, bench.arena, tiles)()
    bench.work("memory.time_each_line", Grid(bench.sms, 1, bench.whole_sm_bytes), bench.arena, output, rounds=lines)()
    bench.device.read(output, cycles)
    return cycles[:, 1:]  # The first load also misses the TLB and the instruction cache.


def far_gap(cycles: NDArray[Any]) -> float:
    """How much slower the slower of two groups of latencies is, or 0 if they form one group."""
    values = np.sort(cycles, axis=None).astype(float)
    values = values[values <= np.quantile(values, 0.99)]
    split = (values[0] + values[-1]) / 2
    for _ in range(20):
        near, far = values[values <= split], values[values > split]
        if not far.size:
            return 0
        split = (near.mean() + far.mean()) / 2
    distinct = far.mean() >= _FAR_RATIO * near.mean() and far.size >= _FAR_SHARE * values.size
    return float(far.mean() - near.mean()) if distinct else 0


def l2_streams(bench: Bench) -> dict[str, float]:
    """Passes over about a quarter of the L2, which fits even where each partition keeps its own copy."""
    figures = {}
    blocks = 4 * bench.sms
    tiles = max(1, round(bench.l2_bytes / 4 / _STREAM_TILE_BYTES / blocks)) * blocks
    own_tiles = max(1, bench.l2_bytes // 16 // _FULL_BLOCK_TILE_BYTES)
    for access, key in (("read", "l2.bandwidth"), ("write", "l2.write_bandwidth")):
        grid = Grid(blocks, _STREAM_THREADS)
        microseconds = bench.microseconds_per_round(f"memory.stream_{access}", grid, bench.arena, tiles)
        figures[key] = tiles * _STREAM_TILE_BYTES / microseconds / 1000
        cycles = bench.cycles_per_round(f"memory.timed_{access}", _FULL_BLOCK, bench.arena, own_tiles)
        figures[f"l2.sm_{access}_bytes_per_cycle"] = own_tiles * _FULL_BLOCK_TILE_BYTES / cycles
    return figures


def dram_chase(bench: Bench) -> dict[str, float]:
    """After a flush: one thread's dependent loads, and then one SM's stream, of which Little's law gives the depth."""

    def from_cold(kernel: str, grid: Grid, *arguments: int, rounds: int) -> float:
        times = []
        for _ in range(bench.repeats):
            bench.flush_l2()
            times.append(bench.cycles(kernel, grid, *arguments, rounds=rounds))
        return statistics.median(times)

    rounds = 2 * bench.rounds
    ring = bench.ring(STEPS * rounds, 16 * LINE_BYTES)
    latency = from_cold("memory.chase_past_l1", Grid(), ring, rounds=rounds) / (STEPS * rounds)
    tiles = max(1, bench.l2_bytes // 4 // _FULL_BLOCK_TILE_BYTES)
    cycles = from_cold("memory.timed_read", _FULL_BLOCK, bench.arena, tiles, rounds=1)
    sectors = tiles * _FULL_BLOCK_TILE_BYTES / _SECTOR_BYTES
    return {"dram.latency": latency, "l1.sectors_in_flight": sectors / cycles * latency}


def dram_streams(bench: Bench) -> dict[str, float]:
    """One pass over the whole arena, a tile a block. Half a pass is taken off, and with it the ramp and the tail."""
    if not (peak := peak_dram_bandwidth(bench.device)):
        raise Error("the driver states no memory clock and bus width to measure efficiency against")
    figures, tiles = {}, bench.arena_bytes // _STREAM_TILE_BYTES // 4 * 4
    for access, kind, tiles_a_block in (("read", "read", 1), ("write", "write", 1), ("copy", "mixed", 2)):
        half, whole = (
            bench.microseconds(
                bench.work(f"memory.stream_{access}", Grid(count // tiles_a_block, _STREAM_THREADS), bench.arena, count)
            )
            for count in (tiles // 2, tiles)
        )
        figures[f"dram.{kind}_efficiency"] = tiles // 2 * _STREAM_TILE_BYTES / (whole - half) / 1000 / peak
    return figures


def bulk_copies(bench: Bench) -> dict[str, float]:
    """From L2 into one SM: 16 bytes at a time with the mbarrier's wait, then several large copies in flight."""
    grid = Grid(shared_bytes=_TMA_STAGES * _TMA_STAGE_BYTES)
    latency, stage = (
        bench.cycles_per_step(f"cluster.tma_{what}", grid, bench.arena) for what in ("latency", "bandwidth")
    )
    return {"tma.latency": latency, "tma.bytes_per_cycle": _TMA_STAGE_BYTES / stage}


def shared_atomics(bench: Bench) -> dict[str, float]:
    apart, together = (bench.cycles_per_round("sync.shared_atomics", _FULL_BLOCK, stride) for stride in (1, 0))
    lanes = STEPS * _FULL_BLOCK.threads
    return {"atomics.shared_lanes": width(lanes / apart), "atomics.shared_same_address": together / lanes}


def global_atomics(bench: Bench) -> dict[str, float]:
    words = 1 << (bench.l2_bytes // 4 // 4).bit_length() - 1

    def lanes_per_ns(grid: Grid, stride: int) -> float:
        microseconds = bench.microseconds_per_round("sync.global_atomics", grid, bench.arena, stride, words)
        return STEPS * grid.blocks * grid.threads / microseconds / 1000

    full = Grid(2 * bench.sms, 256)
    ring = bench.ring(STEPS * bench.rounds, LINE_BYTES)
    return {
        "atomics.l2_latency": bench.cycles_per_step("sync.chase_by_atomics", Grid(), ring),
        "atomics.l2_sectors_per_ns": lanes_per_ns(full, 1) / _SECTOR_WORDS,
        "atomics.l2_scattered_per_ns": lanes_per_ns(full, LINE_BYTES // 4 + _SECTOR_WORDS),
        "atomics.l2_same_address": bench.clock_mhz / 1000 / lanes_per_ns(Grid(4 * bench.sms, 1), 0),
    }


def barriers(bench: Bench) -> dict[str, float]:
    few, many = 4, 32
    small, large = (bench.cycles_per_step("sync.block_barrier", Grid(1, warps * WARP_SIZE)) for warps in (few, many))
    return {
        "sync.barrier_latency": small,
        "sync.barrier_cycles_per_warp": (large - small) / (many - few),
        "sync.fence_latency": bench.cycles_per_step("sync.store_and_fence", Grid(), bench.arena),
    }


def mbarrier_phases(bench: Bench) -> dict[str, float]:
    return {"sync.mbarrier_latency": bench.cycles_per_step("sync.mbarrier_phase", Grid())}


def cluster_pair(bench: Bench) -> dict[str, float]:
    """Two blocks on two SMs, each reading the other's shared memory."""

    def cycles(kernel: str, threads: int) -> float:
        return bench.cycles_per_step(f"cluster.{kernel}", Grid(2, threads, bench.whole_sm_bytes, cluster=2))

    return {
        "cluster.latency": cycles("remote_latency", 1),
        "cluster.bytes_per_cycle": 1024 * _VECTOR_BYTES / cycles("remote_bandwidth", 1024),
        "cluster.barrier_latency": cycles("cluster_barrier", 128),
    }


def empty_kernels(bench: Bench) -> dict[str, float]:
    launches = 4 * bench.rounds
    queue_many = _in_turn(bench.work("launch.empty", Grid(1, WARP_SIZE)), times=launches)
    blocks = 32 * bench.rounds * bench.sms
    short, long = (bench.microseconds(bench.work("launch.empty", Grid(n, WARP_SIZE))) for n in (blocks, 2 * blocks))
    return {
        "launch.overhead_us": bench.microseconds(queue_many) / launches,
        "launch.call_us": _host_microseconds(bench, queue_many) / launches,
        "launch.blocks_per_us": blocks / (long - short),
    }


def graphs_and_events(bench: Bench) -> dict[str, float]:
    """Each figure is what one more of its kind adds to a row of empty kernels."""
    device, one, count = bench.device, bench.work("launch.empty", Grid(1, WARP_SIZE)), 4 * bench.rounds
    short, long = (device.graph(_in_turn(one, times=n)) for n in (count, 2 * count))
    plain, marked = _in_turn(one, times=count), _in_turn(one, device.mark, times=count)
    return {
        "launch.graph_node_us": (bench.microseconds(long) - bench.microseconds(short)) / count,
        "launch.graph_call_us": _host_microseconds(bench, short),
        "launch.event_us": (bench.microseconds(marked) - bench.microseconds(plain)) / count,
        "launch.event_call_us": _host_microseconds(bench, _in_turn(device.mark, times=count)) / count,
        "launch.round_trip_us": _host_microseconds(bench, _in_turn(one, device.synchronize, times=count)) / count,
    }


def block_turnover(bench: Bench) -> dict[str, float]:
    """The gap on an SM's own clock between blocks that each take the whole SM."""
    grid = Grid(_WAVES * bench.sms, 4 * WARP_SIZE, bench.whole_sm_bytes)
    results = bench.results("launch.linger", grid, rounds=_LINGER_CYCLES_PER_ROUND * bench.rounds)
    results = np.sort(results, order=["sm", "start"])
    gaps = (results["start"][1:] - results["end"][:-1])[results["sm"][1:] == results["sm"][:-1]]
    return {"launch.block_latency": float(np.median(gaps))}


def cluster_placement(bench: Bench) -> dict[str, list[int]]:
    """A cluster never spans GPCs, so SMs that have shared one lie in the same GPC."""
    clusters = []
    for size in (2, 3, 4, 5, 8):
        for shared_bytes in (0, bench.whole_sm_bytes):
            grid = Grid(_WAVES * bench.sms // size * size, WARP_SIZE, shared_bytes, cluster=size)
            results = bench.results("launch.linger", grid, rounds=_LINGER_CYCLES_PER_ROUND * bench.rounds)
            clusters += results["sm"].reshape(-1, size).tolist()
    sizes = group_sizes(clusters)
    if sum(sizes) != bench.sms:
        raise Error(f"clusters reached {sum(sizes)} of {bench.sms} SMs")
    return {"launch.gpc_sms": sizes}


def group_sizes(clusters: Iterable[Iterable[int]]) -> list[int]:
    """The sizes, largest first, of the groups that form when clusters with an SM in common are joined."""
    groups: list[set[int]] = []
    for cluster in map(set, clusters):
        joined = cluster.union(*(group for group in groups if group & cluster))
        groups = [group for group in groups if not group & cluster] + [joined]
    return sorted(map(len, groups), reverse=True)


def pinned_copies(bench: Bench) -> dict[str, float]:
    device, size, count = bench.device, min(bench.arena_bytes // 2, bench.rounds << 22), 4 * bench.rounds
    up, down = (device.host_copy(bench.arena + i * size, size, to_device=not i) for i in range(2))
    both = _in_turn(device.on_stream(0, up), device.on_stream(1, down))
    word = device.host_copy(bench.arena, 4, to_device=False)
    words = _in_turn(word, times=count)
    return {
        "host.to_device_bandwidth": size / bench.microseconds(up) / 1000,
        "host.to_host_bandwidth": size / bench.microseconds(down) / 1000,
        "host.duplex_bandwidth": size / bench.microseconds(both) / 1000,
        "host.latency_us": _host_microseconds(bench, _in_turn(word, device.synchronize)),
        "host.copy_us": bench.microseconds(words) / count,
        "host.copy_call_us": _host_microseconds(bench, words) / count,
    }


def pageable_copies(bench: Bench) -> dict[str, float]:
    """The driver stages these through a pinned buffer, so the host's own copying sets the rate."""
    device, size, figures = bench.device, min(bench.arena_bytes, bench.rounds << 21), {}
    for direction, to_device in (("device", True), ("host", False)):
        copy = _in_turn(device.host_copy(bench.arena, size, to_device=to_device, pinned=False), device.synchronize)
        figures[f"host.pageable_to_{direction}_bandwidth"] = size / _host_microseconds(bench, copy) / 1000
    return figures


def _in_turn(*works: Work, times: int = 1) -> Work:
    def queue() -> None:
        for work in works * times:
            work()

    return queue


def _host_microseconds(bench: Bench, work: Work) -> float:
    times = []
    for _ in range(3 * bench.repeats):
        bench.device.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


class Microbenchmark(NamedTuple):
    measure: Callable[[Bench], Mapping[str, float | list[int]]]
    capabilities: range = EVERY_CAPABILITY

    @property
    def name(self) -> str:
        return self.measure.__name__


class Outcome(NamedTuple):
    """What one microbenchmark gave. One that the GPU has no instructions for has neither figures nor a problem."""

    name: str
    figures: Figures
    problem: str | None = None


SUITE = (
    Microbenchmark(instruction_chains),
    Microbenchmark(mma_chains, _SINCE_AMPERE),
    Microbenchmark(wgmma_chains, _HOPPER),
    Microbenchmark(tensor_core_clock, _SINCE_AMPERE),
    Microbenchmark(shared_loads),
    Microbenchmark(l1_loads),
    Microbenchmark(l2_first_touch),
    Microbenchmark(l2_streams),
    Microbenchmark(dram_chase),
    Microbenchmark(dram_streams),
    Microbenchmark(bulk_copies, _SINCE_HOPPER),
    Microbenchmark(shared_atomics),
    Microbenchmark(global_atomics),
    Microbenchmark(barriers),
    Microbenchmark(mbarrier_phases, _SINCE_AMPERE),
    Microbenchmark(cluster_pair, _SINCE_HOPPER),
    Microbenchmark(empty_kernels),
    Microbenchmark(graphs_and_events),
    Microbenchmark(block_turnover),
    Microbenchmark(cluster_placement, _SINCE_HOPPER),
    Microbenchmark(pinned_copies),
    Microbenchmark(pageable_copies),
)


def run_suite(bench: Bench) -> Iterator[Outcome]:
    """A microbenchmark that fails, or gives a figure that no GPU could have, does not stop the others."""
    bench.warm_up()
    for each in SUITE:
        try:
            yield Outcome(each.name, _measure(each, bench) if bench.capability in each.capabilities else {})
        except LoadError:  # The toolchain's trouble would be every microbenchmark's.
            raise
        except (Error, ZeroDivisionError) as error:
            yield Outcome(each.name, {}, str(error))


def _measure(microbenchmark: Microbenchmark, bench: Bench) -> Figures:
    entries = {
        key: {"value": _rounded(value), "note": f"microbenchmark {microbenchmark.name}"}
        for key, value in microbenchmark.measure(bench).items()
    }
    return read_figures(entries, {}, SOURCE)


def _rounded(value: float | list[int]) -> float | list[int]:
    """Three digits, which is about as far as runs agree."""
    if isinstance(value, list | int):
        return value
    number = float(f"{value:.3g}")
    return int(number) if number.is_integer() else number
