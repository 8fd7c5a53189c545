"""The two forms of kernel that every operator is made of, and their times.

A kernel's `kind` names its row in `hardware/operators.toml`. The formulas have no branches, so that a fit can pass
whole arrays through them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import takewhile
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from warpglass.hardware.operators import library_figures
from warpglass.hardware.spec import WARP_SIZE
from warpglass.operators.chip import Chip

_K_STEP = 32


def _tiles(shapes: Iterable[tuple[int, int]], splits: Iterable[int]) -> Any:
    turned = {each for shape in shapes for each in (shape, shape[::-1])}
    return np.array([(*shape, split) for split in splits for shape in sorted(turned)], float).T


# Rows and columns of the output that one block computes, either way round, and the parts that k is split into.
_CUTLASS = [(128, 256), (128, 128), (64, 256), (64, 128), (64, 64), (32, 256), (32, 128)]
_FINE = [(192, 192), (128, 320), (128, 192), (128, 160), (64, 192), (64, 96), (32, 64), (16, 128), (16, 64), (8, 64)]
TILES = {
    "fine": _tiles(_CUTLASS + _FINE, (1, 2, 4, 8, 32)),
    "coarse": _tiles([*_CUTLASS, (32, 64), (32, 32), (16, 32)], (1, 2, 4, 8, 32, 128)),
    "whole": _tiles(_CUTLASS, (1,)),
    "split": _tiles(_CUTLASS[:5], (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)),
}


class Streaming(NamedTuple):
    """Bound by its bytes, by instructions for each item and each row, or by its longest chain of dependent loads."""

    kind: str
    read: Any
    written: Any = 0
    items: Any = 0
    rows: Any = 0
    serial: Any = 0
    blocks: Any = 0
    """0 where the grid is made to fill the GPU."""
    launches: Any = 1
    repeats: Any = 1
    flops: float = 0
    workspace: float = 0
    waves: Any = 0
    """Of blocks, each of which waits at its barriers and for its first loads."""

    def busy_us(self, chip: Chip, figures: Sequence[Any], latency: Any, overlap: Any) -> Any:
        item, row, step, wave = figures
        issuing = (self.items * item + self.rows * row) / (chip.sms * chip.clock)
        dispatching = self.blocks / chip.spec.launch.blocks_per_us
        paced = (issuing + dispatching + abs(issuing - dispatching)) / 2
        return _together(paced, (self.serial * step + self.waves * wave) * latency, overlap)


def blocked(chip: Chip, kind: str, read: float, written: float, blocks: float, threads: int, items: float) -> Streaming:
    """A grid in which each block loops over `items`. The busiest SM sets the pace."""
    each = ceil(blocks / chip.sms)
    waves = max(1, each / min(chip.threads // threads, chip.spec.sm.max_blocks))
    padded = each * chip.sms
    warps = padded * ceil(threads / WARP_SIZE)
    return Streaming(kind, read, written, padded * items, warps, waves * ceil(items / threads), blocks, waves=waves)


class Tiled(NamedTuple):
    """A matrix product. The library takes the best of its `tiles`, and each SM works through whole ones."""

    kind: str
    tiles: str
    read: Any
    written: Any
    m: Any
    n: Any
    k: Any
    batch: Any
    rate: Any
    a_bytes: Any
    b_bytes: Any
    ragged: Any = 0
    """1 where the batch's members differ in their rows, so that each leaves half a tile empty on average."""
    launches: Any = 1
    repeats: Any = 1
    flops: float = 0
    workspace: float = 0

    @property
    def blocks(self) -> float:
        return float(self.batch * -(-self.m // 64) * -(-self.n // 64) * max(1, self.k // 1024))

    def busy_us(self, chip: Chip, figures: Sequence[Any], latency: Any, overlap: Any) -> Any:
        (*own, merge), (height, width, split) = figures, TILES[self.tiles]
        is_stack = isinstance(self.m, np.ndarray)
        cycles = _tile_cycles.__wrapped__ if is_stack else _tile_cycles
        step, ends = cycles(self.tiles, chip, self.rate, self.a_bytes, self.b_bytes, *own)
        down = np.ceil(self.m / height)
        if is_stack or self.ragged:
            down = down + self.ragged * (np.maximum(1, self.m / height + 0.5) - down)
        waves = np.ceil(down * np.ceil(self.n / width) * split * self.batch / chip.sms)
        tile = np.ceil(self.k / _K_STEP / split) * _K_STEP * step + ends
        merging = (split > 1) * (merge + split * (8 * self.batch * self.m * self.n / chip.l2_rate))
        each = waves * tile / chip.clock + merging
        return each.min(-1, keepdims=True) if is_stack else each.item(each.argmin())


@functools.lru_cache(1 << 10)
def _tile_cycles(tiles: str, chip: Chip, rate: Any, a_bytes: Any, b_bytes: Any, *figures: Any) -> tuple[Any, Any]:
    """For each tile: of one step along k, and of starting and storing."""
    (slowdown, feed, store, start), (height, width, _) = figures, TILES[tiles]
    math = height * width * (2 * slowdown / rate)
    fed = (height * a_bytes + width * b_bytes) * (feed / chip.feed)
    return np.sqrt(np.hypot(math * math, fed * fed)), height * width * store + start


Kernel = Streaming | Tiled


class Times(NamedTuple):
    total: Any
    fixed: Any
    memory: Any
    busy: Any
    dram_bytes: Any


def times(kernel: Kernel, chip: Chip, figures: Sequence[Any], cached: Any) -> Times:
    """`cached` is the share of its inputs that the L2 holds. Its outputs then stay there too, if there is room."""
    launch, trips, waste, overlap, *own = figures
    read, written, repeats = kernel.read, kernel.written, kernel.repeats
    hits = (cached + abs(cached)) / 2
    fetched, stored = read * (1 - cached), written * (1 - hits * (1 - chip.missed(read + written)))
    dram_bytes = fetched + stored
    turning = 4 * fetched * stored / (dram_bytes + 1) * (1 / chip.dram_rate - 1 / chip.dram_one_way_rate)
    latency = chip.dram_latency + hits * (chip.l2_latency - chip.dram_latency)
    through_l2 = read / chip.l2_rate + written / chip.l2_write_rate
    memory = waste * _together(dram_bytes / chip.dram_one_way_rate + turning, through_l2, 8)
    fixed, busy = kernel.launches * (launch + trips * latency), kernel.busy_us(chip, own, latency, overlap)
    total = fixed + _together(memory, busy, overlap)
    return Times(repeats * total, repeats * fixed, repeats * memory, repeats * busy, repeats * dram_bytes)


def _together(a: Any, b: Any, overlap: Any) -> Any:
    """The sum at an overlap of 1, and nearer the maximum the larger that is."""
    return (a**overlap + b**overlap) ** (1 / overlap)


@functools.cache
def figures_of(form: str, kind: str) -> Sequence[float]:
    """A kind that has no row of its own takes that of the nearest name."""
    table: dict[str, Sequence[float]] = library_figures()[form.lower()]
    return table[nearest(kind, table)]


def nearest(kind: str, names: Iterable[str]) -> str:
    """Of those that begin with most of the same words, the one that differs in fewest others."""
    words = kind.split()

    def distance(name: str) -> tuple[int, int, str]:
        return -sum(takewhile(bool, map(str.__eq__, name.split(), words))), len(set(name.split()) ^ set(words)), name

    return min(names, key=distance)
