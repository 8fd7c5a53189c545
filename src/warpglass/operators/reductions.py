"""Reductions, scans, softmax and norms, with the grids that ATen and cuDNN give them."""

from __future__ import annotations

from math import ceil

from warpglass.hardware.spec import WARP_SIZE
from warpglass.operators.chip import Chip
from warpglass.operators.kernels import Kernel, Streaming, blocked
from warpglass.operators.work import Norm, Reduction, Scan, Softmax

_STATE_BYTES = {"value": 4, "index": 16, "moments": 16}


def _power_below(count: float, most: int) -> int:
    return min(1 << max(int(count), 1).bit_length() - 1, most)


def reduction(work: Reduction, chip: Chip) -> list[Kernel]:
    """Lanes lie along the fastest axis. Warps, and then blocks, share a sum only where it is long."""
    outputs, along = work.outer * work.inner, work.inner == 1
    vector = 1 if along else min(work.inner & -work.inner, 4)
    loaded = 4 if along and work.length >= 128 and not work.scattered else 1
    fast, slow = (work.length / loaded, outputs) if along else (outputs / vector, work.length)
    most = 512 // vector
    height = _power_below(slow, most // _power_below(fast, WARP_SIZE))
    width = _power_below(fast, most // height)
    sharing = width if along else 1
    if split := work.length / sharing >= min(16 * height, 256):
        sharing *= height
    each, blocks = ceil(work.length / sharing), ceil(outputs / vector / (width * height // sharing))
    target, parts = chip.sms * (chip.threads // (width * height)), 1
    if split and each >= 256 and blocks <= target:
        parts = max(min(ceil(target / blocks), ceil(each / 16)), ceil(each / 256))
    if along:
        variant = "inner" if loaded > 1 else "short" if work.length < 128 else "scattered"
    else:
        variant = "outer" if vector > 1 else "odd"
    kind = f"reduction {work.state} {variant}" + " shared" * (parts > 1)
    moved, threads = (work.elements * work.size, outputs * work.size), width * height
    kernel = blocked(chip, kind, *moved, blocks * parts, threads, threads * vector * ceil(each / parts))
    staging = (parts > 1) * _STATE_BYTES[work.state] * outputs * parts * (1 if along else width * vector)
    serial = kernel.serial / vector / loaded + parts / (threads if along else height)
    return [kernel._replace(serial=serial, launches=1 + (parts > 1), workspace=staging)]


def scan(work: Scan, chip: Chip) -> list[Kernel]:
    size = work.elements * work.size
    if work.length == work.elements:
        return [Streaming("scan whole", size, size, work.length, launches=2)]
    if work.last_axis:
        balance = 9 + (work.length - 1).bit_length() - (work.outer - 1).bit_length()
        lanes = 512 if balance < 0 else 1 << min(max(balance // 2, 4), 9)  # ATen's arithmetic is unsigned
        padded = ceil(work.length / (2 * lanes)) * 2 * lanes
        return [blocked(chip, "scan inner", size, size, ceil(work.outer * lanes / 512), 512, padded * 512 / lanes)]
    threads = min(work.inner, 512)
    blocks, lanes = work.outer * ceil(work.inner / threads), max(threads, WARP_SIZE)
    return [blocked(chip, "scan outer" + " thin" * (threads < 8), size, size, blocks, lanes, lanes * work.length)]


def _rows(
    chip: Chip, kind: str, read: float, written: float, rows: int, length: int, threads: int, again: float
) -> Streaming:
    """A block for each row, which reads it `again` more times: from a cache, unless the rows in flight overflow it."""
    in_flight = min(rows, chip.sms * chip.threads // threads) * read / rows
    return blocked(chip, kind, read * (1 + again * chip.missed(1.5 * in_flight)), written, rows, threads, length)


def softmax(work: Softmax, chip: Chip) -> list[Kernel]:
    read, written = work.elements * work.size * (1 + work.backward), work.elements * work.out_size
    name, again = ("softmax backward", 0.5) if work.backward else ("softmax forward", 2)
    if work.inner > 1:
        across = min(work.inner, 1024)
        along = _power_below(min(work.length, 1024 / across), 1024) if across <= 64 <= work.length else 1
        blocks, threads = work.outer * ceil(work.inner / across), max(across * along, WARP_SIZE)
        return [_rows(chip, f"{name} spatial", read, written, blocks, threads * work.length // along, threads, again)]
    if work.length <= (1024 if work.backward else 2048) and work.length * work.size <= 8192:
        padded = 1 << (work.length - 1).bit_length()  # a warp holds the row in registers
        return [Streaming(f"{name} warp", read, written, work.outer * padded, work.outer * min(padded, WARP_SIZE))]
    held = work.length * work.size <= 48 << 10
    kind = f"{name} {'held' if held else 'long'} {min(work.size, 4)}"
    threads = 512 if work.backward else 1024
    return [_rows(chip, kind, read, written, work.outer, work.length, threads, again * (not held))]


def norm(work: Norm, chip: Chip) -> list[Kernel]:
    size, name = work.elements * work.size, f"{work.kind} norm {'backward' if work.backward else 'forward'}"
    read = size * (1 + work.backward)
    second = read * max(chip.missed(read), 0.3)
    if work.kind in ("layer", "rms"):
        kind = name + (" odd" if work.length % 4 else f" {min(work.size, 4)}")
        main = _rows(chip, kind, read, size, work.outer, work.length, 128, 1)
        if not (work.backward and work.training):
            return [main]
        columns = ceil(work.length / WARP_SIZE)  # the gradients of the weights take a block for every 32 columns
        if work.outer > 1 << 16 and columns < chip.sms / 2:
            return [main, Streaming("norm weights tall", second, 0, work.elements, launches=3, workspace=size / 24)]
        return [main, blocked(chip, "norm weights", second, 0, columns, 1024, work.outer * WARP_SIZE)]
    if work.kind == "group":
        rows = work.outer * (work.length if work.backward and work.inner > 1 else work.groups)
        threads = 512 if work.elements >= 512 * rows else WARP_SIZE
        moments = blocked(chip, f"{name} moments", read, 0, rows, threads, work.elements / rows)
        serial, launches = work.outer / 32 * work.backward, 2 + 2 * work.backward
        return [moments, Streaming(name, second, size, work.elements, work.outer * work.length, serial, 0, launches)]
    name += f" {'nhwc' if work.inner == 1 else 'nchw'} {min(work.size, 4)}"
    if not work.training:
        planes = work.outer * work.length * (work.inner > 1)
        return [Streaming(f"{name} fixed", read, size, work.elements, planes, launches=2)]
    if work.inner == 1 and work.kind == "batch":
        down = _power_below(ceil(work.outer / 256), 128)
        down, lanes = (down if down >= 8 else 1), _power_below(work.length, WARP_SIZE)
        blocks = ceil(work.length / lanes) * down
        sums = blocked(chip, f"{name} moments", read, 0, blocks, 512, work.outer * lanes / down)
        return [sums, Streaming(name, second, size, work.elements, launches=3 - work.backward)]
    if work.inner == 1:
        return [Streaming(name, read + second, size, work.elements, work.length, launches=2, workspace=size / 32)]
    lanes = _power_below(2 * work.inner - 1, 512)  # a block for each channel
    items = work.outer * (ceil(work.inner / lanes) * lanes if work.kind == "batch" else work.inner)
    if work.kind == "batch" and not work.backward:
        moments = blocked(chip, f"{name} moments", read, 0, work.length, 512, items)
        return [moments, Streaming(name, second, size, work.elements, work.outer * work.length, launches=2)]
    held = work.kind != "batch" and read / work.length < 100 << 10
    return [_rows(chip, name + " held" * held, read, size, work.length, items, 512, not held)]
