"""Convolutions, as cuDNN's heuristics and ATen's depthwise kernels run them."""

from __future__ import annotations

from math import ceil

from warpglass.operators.chip import Chip
from warpglass.operators.kernels import Kernel, Streaming, Tiled
from warpglass.operators.products import FAMILIES, product
from warpglass.operators.work import BYTES, Convolution, Product

_MOST_TAPS = 32  # the fast kernels keep one bit for each tap, to mask the padding
_TRANSPOSED_TILE = 32


def convolution(work: Convolution, chip: Chip) -> list[Kernel]:
    size, groups = BYTES[work.dtype], work.groups
    inputs, outputs = work.in_channels // groups, work.out_channels // groups
    x = work.batch * work.in_channels * work.in_pixels * size
    y = work.batch * work.out_channels * work.out_pixels * size
    filters, pixels = work.out_channels * inputs * work.window * size, work.batch * work.out_pixels
    written = {"forward": y, "data": x, "weight": filters}[work.direction]
    read, flops = x + y + filters - written, 2 * pixels * filters / size
    layout = "nhwc" if work.channels_last else "nchw"
    if inputs == 1 < groups:
        threads = max(written, y * (work.direction == "weight")) / size
        taps = threads * work.window if work.direction == "data" else flops / 2
        kind = f"depthwise {work.direction} {layout} " + ("3d" if work.rank == 3 else work.dtype.replace("tf", "fp"))
        serial = pixels / 256 if work.direction == "weight" else work.window
        return [Streaming(kind, read, written, taps, threads, serial, flops=flops)]
    if work.window == work.stride == groups == 1 and work.in_pixels == work.out_pixels and _suits_cublas(work):
        return _pointwise_convolution(work, chip)

    variant = _variant(work, inputs, outputs)
    if groups > 1 and (merged := min(groups, _TRANSPOSED_TILE // max(inputs, outputs))):  # as one block-diagonal group
        inputs, outputs, groups = inputs * merged, outputs * merged, ceil(groups / merged)
    direct = work.dtype in ("fp32", "fp64") or _is_too_narrow(work, inputs, outputs)
    # Channels are padded to a vector, and those that are summed over to a step of the main loop.
    vector = 1 if direct else int(16 // size)
    deep_in, deep_out = (_padded(n, vector * (4 if n > 2 * vector and not direct else 1)) for n in (inputs, outputs))
    m, n, k = {
        "forward": (pixels, outputs, deep_in * work.window),
        "data": (work.batch * work.in_pixels, inputs, deep_out * max(1, work.window / work.stride)),
        "weight": (outputs, _padded(inputs, vector) * work.window, pixels),
    }[work.direction]
    kind = f"convolution {work.direction} {FAMILIES.get(work.dtype, work.dtype)} {'direct' if direct else variant}"
    kind += " nhwc" * (direct and work.channels_last) + " strided" * (work.direction == "data" and work.stride > 1)
    rate = chip.rate("fp32" if direct and work.dtype != "fp64" else work.dtype, variant.startswith("older"))
    tiles = "split" if work.direction == "weight" else "whole"
    main = Tiled(kind, tiles, read, written, m, n, k, groups, rate, size, size, 0, 1 + (not direct), flops=flops)
    if direct:
        return [main]
    kernels: list[Kernel] = [main]
    for moved, channels in (x, work.in_channels), (y, work.out_channels), (filters, inputs):
        padded = moved * _padded(channels, vector) / channels
        if not work.channels_last:  # Tensor Cores need the channels last
            items = moved / size * _padded(channels, _TRANSPOSED_TILE) / channels
            kind = "layout back" if moved is written else "layout"
            kernels.append(Streaming(kind, moved * max(0.3, chip.missed(moved)), padded, items, workspace=padded))
        elif padded > moved:
            kernels.append(Streaming("layout padding", moved, padded, padded / size, workspace=padded))
    return kernels


def _suits_cublas(work: Convolution) -> bool:
    """For a filter of one tap. With the channels first, the backward passes take it only where its kernels are good."""
    if work.channels_last or work.direction == "forward":
        return True
    unaligned = work.in_pixels * BYTES[work.dtype] % 16
    if work.direction == "weight":
        return not unaligned and min(work.in_channels, work.out_channels) > 48
    return not unaligned or work.in_channels * work.out_channels < 1 << 20


def _variant(work: Convolution, inputs: int, outputs: int) -> str:
    """Which family of Tensor Core kernels takes it. The older ones use mma."""
    summed, produced = (outputs, inputs) if work.direction == "data" else (inputs, outputs)
    if work.groups > 1:
        return "grouped" + " odd" * bool(inputs & (inputs - 1)) + " nhwc" * work.channels_last
    if work.window > _MOST_TAPS:
        return "older large"
    if inputs <= 8:
        return "older thin"
    if work.direction == "weight":
        return "older" if outputs <= 64 else "narrow" if inputs <= 64 else "wide"
    return "older" if summed * BYTES[work.dtype] % 128 and summed < 64 else "narrow" if produced <= 64 else "wide"


def _is_too_narrow(work: Convolution, inputs: int, outputs: int) -> bool:
    """Whether Tensor Cores would gain less than the changes of layout cost."""
    depth = inputs * work.window
    if work.direction != "forward" or work.groups > 1 or work.window > _MOST_TAPS:
        return False
    if work.dtype != "tf32":
        return inputs <= 8 and depth < 50
    little = outputs * work.window / work.stride < 28
    return not work.channels_last and (little or (inputs < 12 and outputs < 80 and (depth < 60 or outputs > 28)))


def _pointwise_convolution(work: Convolution, chip: Chip) -> list[Kernel]:
    """A filter of one tap is a matrix product: one in all with the channels last, and otherwise one for each image."""
    size, inputs, outputs = int(BYTES[work.dtype]), work.in_channels, work.out_channels
    batch, pixels = (1, work.batch * work.in_pixels) if work.channels_last else (work.batch, work.in_pixels)
    pitch = 16 | inputs * size | (outputs if work.channels_last else pixels) * size
    m, n, k, layouts = {
        "forward": (pixels, outputs, inputs, ("tt", "nt")),
        "data": (pixels, inputs, outputs, ("tn", "nn")),
        "weight": (outputs, inputs, pixels, ("nt", "tn")),
    }[work.direction]
    same = Product(m, n, k, work.dtype, batch, layout=layouts[work.channels_last], alignment=pitch & -pitch)
    main, matrices = product(same, chip)[0], batch * inputs * outputs * size
    main = main._replace(kind=f"{main.kind} convolution" if "odd" not in main.kind else main.kind)
    if work.direction != "weight":
        return [main._replace(read=main.read - matrices * (1 - 1 / batch))]
    return [main, Streaming("layout sum", matrices, 0, serial=batch, workspace=matrices)][: 1 + (batch > 1)]


def _padded(count: int, unit: int) -> int:
    return ceil(count / unit) * unit
