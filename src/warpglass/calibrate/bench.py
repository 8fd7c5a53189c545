"""Compiling, launching and timing the kernels of the microbenchmarks."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpglass.calibrate.driver import Attribute, Driver, Grid, Work, capability_of
from warpglass.errors import Error
from warpglass.hardware.targets import Target
from warpglass.toolchain.nvrtc import compile_cuda

KERNELS = Path(__file__).with_name("kernels")
RESULT = np.dtype([("start", "i8"), ("end", "i8"), ("nanoseconds", "i8"), ("sm", "u4"), ("sink", "u4")])
STEPS = 32
"""Of a round, in the kernels that time memory and synchronisation."""
LINE_BYTES = 128
TILE_BYTES_PER_THREAD = 64

_RESULTS_PER_SM = 64
_LOOP_OVERHEAD = 0.1
_ARENA_IN_L2S = 16
_HEAD_START_CYCLES_PER_ROUND = 100_000
_WARM_UP_CYCLES_PER_ROUND = 4_000_000


class Address(int):
    """A device pointer among a kernel's arguments, where a plain integer has 32 bits."""


class Bench:
    """A device and its scratch memory. `rounds` sets how long each kernel runs, and `repeats` how often.

    A kernel is named `file.kernel`, and its arguments follow the two that `common.cuh` gives it.
    """

    def __init__(self, device: Driver, rounds: int = 32, repeats: int = 5) -> None:
        self.device, self.rounds, self.repeats = device, rounds, repeats
        self.capability = capability_of(device)
        self.sms = device.attribute(Attribute.MULTIPROCESSOR_COUNT)
        self.l2_bytes = device.attribute(Attribute.L2_CACHE_SIZE)
        self.clock_mhz = device.attribute(Attribute.CLOCK_RATE) / 1000
        self.whole_sm_bytes = device.attribute(Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - 1024
        """Shared memory that keeps any other block off an SM."""
        self.arena_bytes = min(_ARENA_IN_L2S * self.l2_bytes, device.memory_bytes // 4)
        self.arena = Address(device.allocate(self.arena_bytes))
        self._results = device.allocate(_RESULTS_PER_SM * self.sms * RESULT.itemsize)
        self._module = functools.cache(self._compile)

    def work(self, kernel: str, grid: Grid, *arguments: int, rounds: int = 1) -> Work:
        file, _, name = kernel.partition(".")
        values = [np.uint64(value) if isinstance(value, Address) else np.uint32(value) for value in arguments]
        return self.device.bind(self._module(file), name, grid, [np.uint64(self._results), np.int32(rounds), *values])

    def results(self, kernel: str, grid: Grid, *arguments: int, rounds: int) -> NDArray[Any]:
        """Run once, and fetch each block's `Result`."""
        self.work(kernel, grid, *arguments, rounds=rounds)()
        results = np.empty(grid.blocks, RESULT)
        self.device.read(self._results, results)
        return results

    def cycles(self, kernel: str, grid: Grid, *arguments: int, rounds: int) -> float:
        """What the kernel's stopwatch shows in one run, the mean over blocks."""
        results = self.results(kernel, grid, *arguments, rounds=rounds)
        return float(np.mean(results["end"] - results["start"]))

    def cycles_per_round(self, kernel: str, grid: Grid, *arguments: int) -> float:
        """The difference between a long and a short run, in which fixed costs and cold caches cancel."""
        short, long = (
            min(self.cycles(kernel, grid, *arguments, rounds=rounds) for _ in range(self.repeats))
            for rounds in (self.rounds, 2 * self.rounds)
        )
        return _positive(long - short, kernel) / self.rounds

    def cycles_per_step(self, kernel: str, grid: Grid, *arguments: int) -> float:
        return self.cycles_per_round(kernel, grid, *arguments) / STEPS

    def microseconds(self, work: Work) -> float:
        """The GPU's best time. A kernel ahead of `work` keeps it busy, so that the host's time is left out."""
        head_start = self.work("launch.linger", Grid(), rounds=_HEAD_START_CYCLES_PER_ROUND * self.rounds)
        times = []
        for _ in range(self.repeats):
            head_start()
            times.append(self.device.elapsed_us(work))
        return min(times)

    def microseconds_per_round(self, kernel: str, grid: Grid, *arguments: int) -> float:
        short, long = (
            self.microseconds(self.work(kernel, grid, *arguments, rounds=rounds))
            for rounds in (self.rounds, 2 * self.rounds)
        )
        return _positive(long - short, kernel) / self.rounds

    def warm_up(self) -> None:
        """Bring the clocks up from idle."""
        self.work("launch.linger", Grid(self.sms), rounds=_WARM_UP_CYCLES_PER_ROUND * self.rounds)()

    def ring(self, count: int, spacing: int) -> Address:
        """Link `count` places at the arena's start, `spacing` bytes apart, into one cycle in random order."""
        order = np.random.default_rng(0).permutation(count)
        places = np.zeros((count, spacing // 8), np.uint64)
        places[order, 0] = self.arena + np.roll(order, -1) * spacing
        self.device.write(self.arena, places)
        return self.arena

    def flush_l2(self) -> None:
        """Evict the first half of the arena, by reading the second."""
        half, threads = self.arena_bytes // 2, 256
        tiles = half // (threads * TILE_BYTES_PER_THREAD)
        self.work("memory.stream_read", Grid(tiles, threads), Address(self.arena + half), tiles)()

    def _compile(self, file: str) -> Any:
        target = Target(self.capability, "a" if file == "wgmma" else "")
        return self.device.load(compile_cuda(KERNELS / f"{file}.cu", target).ptx, target)


def width(rate: float) -> float:
    """A datapath is a power of two wide, and a loop's own instructions keep its rate a little under that."""
    nearest: float = 2 ** round(math.log2(rate))
    return nearest if abs(rate / nearest - 1) <= _LOOP_OVERHEAD else rate


def _positive(difference: float, kernel: str) -> float:
    if difference <= 0:
        raise Error(f"{kernel} took no longer over twice the work; is another program using the GPU?")
    return difference
