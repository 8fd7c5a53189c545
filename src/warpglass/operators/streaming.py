"""Pointwise operators, pooling, indexing, sorting and optimisers, with the grids that ATen gives them."""

from __future__ import annotations

from math import ceil, log2, prod

from warpglass.hardware.spec import WARP_SIZE
from warpglass.operators.chip import Chip
from warpglass.operators.kernels import Kernel, Streaming, blocked
from warpglass.operators.work import Indexing, Optimiser, Pointwise, Pooling, Sort

_SECTOR = 32
_INDEX_BYTES = 8
_SORTED_IN_A_BLOCK = 4096
# What one launch of an optimiser takes: chunks of elements, and tensors by the number of lists.
_CHUNK, _MOST_CHUNKS, _MOST_TENSORS = 1 << 16, 320, (110, 64, 48, 36, 30)


def pointwise(work: Pointwise, chip: Chip) -> list[Kernel]:
    count, read, size = work.elements, work.read, work.written / max(work.elements, 1)
    kind = f"{work.pattern} {work.arithmetic}" if read or work.pattern == "random" else "fill"
    kind += " half" * (size <= 2 and kind != "fill")
    if work.transposed > 2 * WARP_SIZE:  # each load takes a sector, whose rest is needed only much later
        kind = ("transposed far" if work.transposed > 1024 else "transposed near") + " half" * (size <= 2)
        read += count * _SECTOR * chip.missed(4 * _SECTOR * work.transposed)
    per_block = {"vectorised": 1024, "casting": 512}.get(work.pattern, 512 if size < 4 else 256)
    blocks = 0 if work.pattern.startswith(("random", "cat", "moving")) else ceil(count / per_block)
    waves = max(1, blocks * 128 / chip.sms / chip.threads)
    workspace = work.written * work.temporary
    return [Streaming(kind, read, work.written, count, count * (work.axes - 1), waves, blocks, workspace=workspace)]


def pooling(work: Pooling, chip: Chip) -> list[Kernel]:
    """A thread for each element that is written, but for two kernels that lay their blocks over a plane."""
    pixels, volume = prod(work.shape), len(work.shape) == 3
    threads = outputs = work.planes * pixels
    before, after = work.inputs * work.size, outputs * (work.size + _INDEX_BYTES * (work.kind == "max"))
    kind = f"pooling {work.kind} {'backward' if work.backward else 'forward'}"
    kind += " 3d" if volume else " nhwc" if work.channels_last else " nchw"
    steps = work.window
    if volume or (work.kind == "adaptive" and not work.channels_last):
        height, width = (1, *work.shape)[-2:]
        threads = outputs // (height * width) * ceil(height / 8) * 8 * ceil(width / WARP_SIZE) * WARP_SIZE
    elif kind == "pooling linear forward nchw":
        threads, steps = pixels, work.planes
    waves = max(1, threads / chip.sms / chip.threads)
    items, serial = outputs * work.window, waves * steps
    if work.backward:  # its result is zeroed first
        return [Streaming(kind, after, 2 * before, items, work.inputs, serial, launches=2, waves=waves)]
    return [Streaming(kind, before, after, items, outputs, serial, waves=waves)]


def indexing(work: Indexing, chip: Chip) -> list[Kernel]:
    count, row = work.indices * work.width, work.width * work.size
    dense, ids, touched = count * work.size, _INDEX_BYTES * work.indices, work.indices * max(row, _SECTOR)
    table = min(touched, work.rows * row)
    table += (touched - table) * chip.missed(2 * table) * (work.width > 1)  # single elements are mostly neighbours
    kind = f"indexing {work.kind}"
    if work.kind == "rows":
        threads = min(max(row // 16, WARP_SIZE), 256)
        return [blocked(chip, kind, table + ids, dense, work.indices * ceil(row / 16 / threads), threads, threads)]
    if work.kind == "loss":  # one block adds it all up
        threads = min(max(work.indices // 16, WARP_SIZE), 1024)
        return [Streaming(kind, touched, 0, chip.sms * work.indices, 0, work.indices / threads, 1)]
    if work.kind in ("gather", "bag"):
        written, serial = (work.bags * row, work.indices / work.bags) if work.bags else (dense, 0)
        return [Streaming(kind, table + ids, written, count, written / work.size, serial)]
    repeats = work.indices / max(work.rows, 1)
    if work.kind in ("scatter", "add", "index add"):
        kind += " half" * (work.size == 2)
        return [Streaming(kind, dense + ids + table * (work.kind != "scatter"), table, count, work.indices, repeats)]
    if work.kind == "embedding add" and work.indices <= 3072:  # few enough to find the duplicates without a sort
        return [Streaming(f"{kind} few", dense, table, count, 0, work.indices / WARP_SIZE)]
    bits = log2(max(work.rows, 2)) if work.kind == "sorted add" else 64
    partial = 0 if work.kind == "sorted add" else 4 * work.width * (work.indices / 10 + min(work.indices, work.rows))
    read = partial + (work.bags * row + dense * chip.missed(2 * work.bags * row) if work.bags else dense)
    kind += " thin" * (work.width < WARP_SIZE)
    lanes = work.indices * max(work.width, WARP_SIZE)
    sums = Streaming(kind, read, partial + table, lanes, work.indices, repeats, 0, 10, workspace=partial + 3 * ids)
    sums = sums._replace(waves=partial / 4 / chip.sms / chip.threads)
    return [_radix_sort(work.indices, _INDEX_BYTES, ceil(bits / 8)), sums]


def sort(work: Sort, chip: Chip) -> list[Kernel]:
    rows, size, pairs = work.outer * work.inner, work.elements * work.size, work.elements * (work.size + _INDEX_BYTES)
    if work.top is not None:  # a radix select finds the last to be kept, and those are then sorted
        if work.length >= (20_000 if rows <= 20 else 5000 if rows <= 800 else 1000):
            passes = size * work.size * chip.missed(size)
            found = Streaming("select long", 2 * size + passes, 0, size, work.elements, launches=3 * work.size + 8)
        else:
            threads = min(ceil(work.length / WARP_SIZE) * WARP_SIZE, 1024)
            found = blocked(chip, "select", size, 0, rows, threads, work.length * work.size)
        return [found, *(sort(Sort(rows, work.top, 1, work.size), chip) if work.top > 1 else [])]
    if work.length <= _SORTED_IN_A_BLOCK:
        padded = next(n for n in (32, 128, 1024, 2048, 4096) if n >= work.length)
        kind, serial = "sort short" if padded == 32 else "sort", work.size * log2(padded)
        return [Streaming(kind, size + pairs, 2 * pairs, rows * padded * work.size, rows * padded, serial, launches=2)]
    if rows < 128:
        whole = _radix_sort(work.elements, work.size, work.size + (rows > 1))
        return [whole._replace(workspace=(1 + 2 * (rows > 1)) * pairs + _INDEX_BYTES * work.elements)]
    passes = ceil(work.size * 8 / 6)
    segments = blocked(chip, "sort segments", passes * pairs, passes * pairs, rows, 384, passes * work.length)
    return [segments._replace(launches=passes + 2, workspace=pairs + _INDEX_BYTES * work.elements)]


def _radix_sort(count: int, size: int, passes: int) -> Streaming:
    """Of keys with their indices, a byte in each pass."""
    if count <= _SORTED_IN_A_BLOCK:
        return Streaming("sort tile", count * size, serial=passes, blocks=1)
    moved = passes * count * (size + _INDEX_BYTES)
    return Streaming("sort radix", moved, moved, passes * count, serial=passes, launches=2 * passes + 4)


def optimiser(work: Optimiser, chip: Chip) -> list[Kernel]:
    """A block for each chunk, in as many launches as the limits of a kernel's arguments make it."""
    launches: dict[int, list[float]] = {}  # by their chunks: how many there are, their elements and longest chunks
    chunks = tensors = elements = longest = 0
    for number, left in enumerate(work.lengths, 1):
        tensors += 1
        while left or (chunks and number == len(work.lengths)):
            taken = min(left, (_MOST_CHUNKS - chunks) * _CHUNK)
            chunks, elements, left = chunks + ceil(taken / _CHUNK), elements + taken, left - taken
            longest = max(longest, min(taken, _CHUNK))
            if chunks == _MOST_CHUNKS or tensors >= _MOST_TENSORS[min(work.lists, 5) - 1] or not taken:
                sums = launches.get(chunks, [0, 0, 0])
                launches[chunks] = [sums[0] + 1, sums[1] + elements, sums[2] + longest]
                chunks, tensors, elements, longest = 0, int(left > 0), 0, 0
    kind, kernels = f"optimiser {work.arithmetic}" + " half" * (work.size == 2), []
    for blocks, (count, total, length) in launches.items():
        each, whole = total / count, length / count
        busiest = ceil(each / whole / chip.sms) * chip.sms * whole
        counts = busiest, busiest * work.lists, whole / 2048 * work.lists, blocks
        kernels.append(Streaming(kind, each * work.read, each * work.written, *counts, repeats=count))
    return [*kernels]
