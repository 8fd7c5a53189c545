"""The launches of the corpus: each kernel at some sizes, over its tuning space.

A case is named `TOPIC-SIZE__TUNING`. Every launch may be repeated on the same buffers, and does the same work.
"""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from triton import cdiv, next_power_of_2
from triton_cases import BF16, E4M3, F16, F32, I32, I64, U8, Buffer, Tiles, integers, uniform, write

GROUP = Path(__file__).resolve().parent.parent
K, M, F64, U32 = 1 << 10, 1 << 20, "float64", "uint32"


@dataclass
class Point:
    """`kernel` is a function of kernels.py, or FILE:ENTRY. `arguments` are in the order of its parameters."""

    name: str
    kernel: str
    grid: tuple
    arguments: list
    block: tuple = ()
    shared_bytes: int = 0
    options: dict | None = None


def _name(topic, size, tuning):
    return f"{topic}-{'x'.join(map(str, np.atleast_1d(size)))}__{'_'.join(map(str, np.atleast_1d(tuning)))}"


def _shape(size):
    return tuple(np.atleast_1d(size).tolist())


def triton(kernel, size, tuning, grid, *arguments, warps=4, stages=3):
    name = _name(kernel, size, [*np.atleast_1d(tuning), f"w{warps}", f"s{stages}"])
    return Point(name, kernel, _shape(grid), list(arguments), options={"num_warps": warps, "num_stages": stages})


def cuda(topic, kernel, size, tuning, grid, block, *arguments, shared=0):
    return Point(_name(topic, size, tuning), kernel, _shape(grid), list(arguments), _shape(block), shared)


def zeros(dtype, *shape):
    return Buffer(dtype, shape, {"value": 0})


def bits(*shape):
    return Buffer(U32, shape, {"fill": "integers", "lo": 0, "hi": 1 << 32})


def saved(name, values):
    write(GROUP / "inputs" / f"{name}.bin", np.asarray(values, I32).tobytes())
    return Buffer(I32, np.shape(values), {"fill": "file", "file": f"{name}.bin"})


each = itertools.product
TILES = [(64, 64, 32, 4, 2), (64, 64, 64, 4, 4), (64, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 256, 64, 8, 3)]


def products():
    shapes = [
        (2048, 2048, 2048, 1, "nt", BF16),
        (1000, 4096, 1024, 1, "nn", F16),
        (1024, 1024, 8192, 1, "tn", BF16),
        (8192, 3072, 256, 1, "nt", BF16),
        (512, 512, 128, 96, "nt", F16),
        (128, 8192, 4096, 1, "nt", BF16),
        (1024, 2048, 1024, 1, "nt", F32),
        (2048, 4096, 4096, 1, "nt", E4M3),
    ]
    for (m, n, k, batch, order, kind), (bm, bn, bk, w, s) in each(
        shapes, [*TILES, (32, 64, 64, 2, 3), (128, 64, 32, 4, 5)]
    ):
        bk = {F32: bk // 2, E4M3: bk * 2}.get(kind, bk)
        strides = *((k, 1) if order[0] == "n" else (1, m)), *((n, 1) if order[1] == "n" else (1, k))
        data = uniform(kind, batch, m, k), uniform(kind, batch, k, n), zeros(BF16, batch, m, n), m, n, k, *strides
        size, grid = (m, n, k, batch, order, kind[:8]), (cdiv(m, bm) * n // bn, batch)
        yield triton("product", size, (bm, bn, bk), grid, *data, bm, bn, bk, warps=w, stages=s)
    shapes = [(1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 512), (512, 8192, 4096), (3072, 2048, 1024)]
    for (m, n, k), (bm, bn, bk, w, s) in each(shapes, [*TILES, (128, 128, 64, 4, 4)]):
        tiles = (
            Tiles(uniform(BF16, m, k), [bm, bk]),
            Tiles(uniform(BF16, n, k), [bn, bk]),
            Tiles(zeros(BF16, m, n), [bm, bn]),
        )
        rest = m, n, k, bm, bn, bk, s > 2
        yield triton(
            "persistent_product", (m, n, k), (bm, bn, bk), 132 * (1 + (bm == 64)), *tiles, *rest, warps=w, stages=s
        )
    shapes = [(64, 7168, 2048), (1024, 4096, 2048), (2048, 1536, 7168)]
    for (m, n, k), (bm, bn, w, s) in each(shapes, [(16, 64, 4, 4), (64, 32, 4, 3), (64, 128, 4, 3), (128, 128, 8, 3)]):
        data = uniform(E4M3, m, k), uniform(E4M3, n, k), uniform(F32, m, k // 128), uniform(F32, n // 128, k // 128)
        if bm > 16 or m < 100:
            rest = zeros(BF16, m, n), m, n, k, bm, bn
            yield triton(
                "block_scaled_product", (m, n, k), (bm, bn), cdiv(m, bm) * n // bn, *data, *rest, warps=w, stages=s
            )
    tunings = [(16, 32, 128, 4, 3), (16, 64, 64, 2, 4), (32, 64, 32, 4, 2), (64, 128, 64, 8, 3)]
    for (m, n, k), (bm, bn, bk, w, s) in each([(8, 8192, 4096), (64, 11008, 2048), (256, 4096, 1024)], tunings):
        data = (
            uniform(F16, m, k),
            Buffer(I32, (k // 8, n), {"value": 77}),
            uniform(F16, k // 128, n),
            zeros(F16, m, n),
            m,
            n,
            k,
        )
        yield triton(
            "int4_product", (m, n, k), (bm, bn, bk), (n // bn, cdiv(m, bm)), *data, bm, bn, bk, warps=w, stages=s
        )
    for (m, n, k), (bm, bn, bk, w, s), parts in each(
        [(768, 768, 16384), (1024, 2048, 4096), (256, 2048, 8192)], TILES[:4], (4, 16)
    ):
        data = uniform(BF16, k, m), uniform(BF16, k, n), zeros(F32, m, n), m, n, k // parts, bm, bn, bk
        yield triton(
            "weight_gradient", (m, n, k), (bm, bn, bk, parts), (m // bm, n // bn, parts), *data, warps=w, stages=s
        )
    for (groups, mean, n, k), (bm, bn, bk, w, s) in each(
        [(16, 200, 1024, 2048), (64, 20, 768, 1024)], [*TILES, (16, 64, 128, 4, 3)]
    ):
        counts = np.random.RandomState(groups).exponential(mean, groups).astype(int)
        rows, starts = int(counts.sum()), saved(f"groups_{groups}", np.cumsum([0, *counts]))
        data = uniform(BF16, rows, k), uniform(BF16, groups, k, n), zeros(BF16, rows, n), starts, n, k, bm, bn, bk
        grid = n // bn, cdiv(int(counts.max()), bm), groups
        yield triton("ragged_product", (groups, mean, n, k), (bm, bn, bk), grid, *data, warps=w, stages=s)


def attention():
    tunings = [(64, 32, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2)]
    for (heads, n, d, window), (bm, bn, w, s) in each(
        [(16, 4096, 64, 512), (32, 1024, 128, 1024), (8, 4096, 128, 1024), (64, 512, 64, 512)], tunings
    ):
        data = *[uniform(BF16, heads, n, d)] * 4, n, window, d, bm, bn
        yield triton("window_attention", (heads, n, d, window), (bm, bn), (n // bm, heads), *data, warps=w, stages=s)
    shapes = [(24, 1024, 64), (16, 2048, 128), (96, 256, 64), (12, 1024, 128)]
    for (heads, n, d), (bm, bn, w, s) in each(shapes, tunings):
        tiles = [Tiles(uniform(BF16, heads * n, d), [rows, d]) for rows in (bm, bn, bn, bm)]
        yield triton(
            "full_attention", (heads, n, d), (bm, bn), (n // bm, heads), *tiles, n, d, bm, bn, warps=w, stages=s
        )
    for (heads, n, d), (inner, outer, w, s) in each(shapes, [(32, 64, 4, 2), (64, 64, 4, 3), (32, 128, 8, 3)]):
        data = *[uniform(BF16, heads, n, d)] * 4, *[uniform(F32, heads, n)] * 2, zeros(BF16, heads, n, d)
        where = (heads, n, d), (inner, outer), (n // outer, heads)
        yield triton("attention_key_gradient", *where, *data, data[-1], n, d, inner, outer, warps=w, stages=s)
        yield triton("attention_query_gradient", *where, *data, n, d, outer, inner, warps=w, stages=s)
    tunings = [(32, 1, 4, 2), (64, 4, 4, 2), (32, 8, 2, 3), (128, 2, 8, 2), (64, 16, 4, 1)]
    for (requests, longest, heads), (bn, splits, w, s) in each(
        [(64, 2000, 4), (8, 16000, 2), (128, 600, 2), (16, 3000, 8)], tunings
    ):
        lengths, pitch = (
            np.random.RandomState(requests).randint(longest // 10, longest, requests),
            cdiv(longest, 256) * 16,
        )
        pool = requests * pitch
        pages = saved(f"pages_{requests}", np.random.RandomState(1).permutation(pool))
        data = uniform(BF16, requests, heads, 2048), *[uniform(BF16, pool, 16, heads, 128)] * 2, pages
        data += (
            saved(f"lengths_{requests}", lengths),
            zeros(F32, splits, requests, heads, 2048),
            pitch,
            heads,
            bn,
            splits,
        )
        yield triton(
            "paged_decode",
            (requests, longest, heads),
            (bn, splits),
            (requests, heads, splits),
            *data,
            warps=w,
            stages=s,
        )
    for (rows, splits, d), w in each([(2048, 8, 128), (512, 32, 512), (8192, 4, 128)], (1, 4)):
        data = uniform(F32, rows, splits, d), uniform(F32, rows, splits), zeros(BF16, rows, d), splits, d
        yield triton("merge_splits", (rows, splits, d), d, rows, *data, warps=w)
    for (heads, n), (bk, bv, w, s) in each(
        [(32, 2048), (8, 8192), (128, 512)], [(32, 32, 2, 2), (64, 64, 4, 3), (128, 64, 8, 2)]
    ):
        data = (
            *[uniform(BF16, heads, n, 128)] * 2,
            uniform(F32, heads, n),
            zeros(BF16, heads, n // 64, 128, 128),
            n,
            bk,
            bv,
        )
        yield triton("chunk_states", (heads, n), (bk, bv), (128 // bk, 128 // bv, heads), *data, warps=w, stages=s)
    for (heads, n), (bv, w) in each([(512, 2), (32, 128), (128, 16)], [(8, 1), (32, 4), (64, 8)]):
        data = *[uniform(BF16, heads, n, 128)] * 3, uniform(F32, heads, 128, 128), zeros(BF16, heads, n, 128), n, bv
        yield triton("delta_rule", (heads, n), bv, (128 // bv, heads), *data, warps=w)


def rows_and_elements():
    for (tokens, k), (bk, splits, w) in each(
        [(32, 4096), (256, 4096), (1024, 2048)], [(256, 1, 4), (128, 8, 2), (512, 4, 8)]
    ):
        data = (
            uniform(F16, tokens, k),
            uniform(F16, 32, 16, k),
            integers(I32, tokens, lo=0, hi=32),
            zeros(F32, tokens, 16),
            k,
            bk,
        )
        yield triton("adapter_shrink", (tokens, k), (bk, splits), (tokens, splits), *data, warps=w)
    for (rows, width), (programs, w) in each(
        [(4096, 4096), (16384, 768), (2048, 5120), (2048, 1024)], [(132, 16), (264, 8), (1024, 4), (2048, 8)]
    ):
        data = *[uniform(BF16, rows, width)] * 2, uniform(BF16, width), zeros(BF16, rows, width), zeros(F32, width)
        yield triton(
            "rms_norm_backward", (rows, width), programs, programs, *data, rows, width, next_power_of_2(width), warps=w
        )
    shapes = [(64, 152064), (512, 50257), (1024, 16384), (256, 131072), (16, 32000)]
    for kernel, (rows, width), (block, w) in each(
        ("long_softmax", "group_norm"), shapes, [(1024, 4), (4096, 16), (16384, 32)]
    ):
        yield triton(
            kernel,
            (rows, width),
            block,
            rows,
            uniform(BF16, rows, width),
            zeros(BF16, rows, width),
            width,
            block,
            warps=w,
        )
    for (rows, width), (block, w) in each([(16, 151936), (128, 32000)], [(512, 2), (1024, 4), (8192, 8)]):
        parts = cdiv(width, block)
        data = uniform(F32, rows, width), zeros(F32, rows, parts), zeros(I32, rows, parts), width, block
        yield triton("gumbel_sample", (rows, width), block, (rows, parts), *data, warps=w)
    for (tokens, count), (rows, w) in each([(8192, 256), (512, 128)], [(1, 1), (4, 4), (16, 4)]):
        data = uniform(F32, tokens, count), zeros(F32, tokens, 8), zeros(I32, tokens, 8), count, rows
        yield triton("route_tokens", (tokens, count), rows, tokens // rows, *data, warps=w)
    for (count, width), (rows, w) in each([(8192, 128), (1024, 512)], [(1, 1), (2, 4)]):
        data = uniform(F32, count, width), zeros(F32, count, width), width, rows
        yield triton("sort_rows", (count, width), rows, count // rows, *data, warps=w)
    for n, (block, w) in each((300_000, 2 * M, 5_000_000, 12 * M), [(128, 4), (512, 4), (1024, 4), (4096, 8)]):
        yield triton("gated_backward", n, block, cdiv(n, block), *[uniform(BF16, n)] * 3, n, block, warps=w)
        data = uniform(F32, n), uniform(BF16, n), uniform(F32, n), uniform(F32, n, lo=0), n, block
        yield triton("adam", n, block, cdiv(n, block), *data, warps=w)
    for count, (groups, w) in each((4 * K, 32 * K, 128 * K), [(1, 1), (8, 4), (32, 4)]):
        data = uniform(BF16, count, 128), zeros(E4M3, count, 128), zeros(F32, count), groups
        yield triton("quantise_groups", count, groups, count // groups, *data, warps=w)
    shapes = [(8192, 1024, 32000, F32), (8192, 1024, 50, F32), (4096, 2048, 4000, F16)]
    for (tokens, width, words, kind), (block, w) in each(shapes, [(128, 4), (512, 4), (1024, 2)]):
        data = (
            uniform(BF16, tokens, width),
            integers(I64, tokens, lo=0, hi=words),
            zeros(kind, words, width),
            width,
            block,
        )
        yield triton("embedding_backward", (tokens, width, words), block, (tokens, width // block), *data, warps=w)
    for (tokens, width), (block, w) in each([(2048, 4096), (128, 7168)], [(256, 2), (512, 4), (1024, 4)]):
        data = (
            uniform(BF16, tokens * 4, width),
            integers(I32, tokens * 4, lo=0, hi=tokens * 4),
            uniform(F32, tokens * 4),
        )
        rest = zeros(BF16, tokens, width), width, block
        yield triton("combine_experts", (tokens, width), block, (tokens, width // block), *data, *rest, warps=w)
    for (rows, width), (br, bc, w) in each(
        [(4096, 4096), (1024, 1536), (16384, 512), (256, 8192)], [(8, 256, 4), (32, 32, 2), (64, 64, 4), (64, 128, 8)]
    ):
        x, where = uniform(BF16, rows, width), ((rows, width), (br, bc), (width // bc, rows // br))
        yield triton("causal_convolution", *where, x, uniform(F32, width, 4), x, width, br, bc, warps=w)
        yield triton("cast_transpose", *where, x, *[zeros(E4M3, rows, width)] * 2, rows, width, br, bc, warps=w)
        parts = 1 if bc == 32 else 16
        yield triton(
            "bias_gradient", *where[:2], (width // bc, parts), x, zeros(F32, parts, width), rows, width, br, bc, warps=w
        )
    for (planes, side), (block, w) in each([(1024, 112), (4096, 32)], [(256, 4), (512, 8), (1024, 4)]):
        data = uniform(F16, planes, side, side), zeros(F16, planes, side, side // 4), side, block
        yield triton("max_pool", (planes, side), block, planes * side * side // 4 // block, *data, warps=w)


def science():
    def one(kernel, *rest, **more):
        return cuda(kernel, f"science:{kernel}", *rest, **more)

    singles = [(64, 64, 8, 8, 1), (64, 64, 16, 4, 4), (128, 64, 16, 8, 4), (128, 128, 8, 8, 8), (32, 32, 32, 2, 2)]
    doubles = [(64, 64, 16, 4, 4), (32, 32, 16, 2, 2), (128, 64, 8, 8, 4)]
    for kind, word, tunings in ((F32, "float", singles), (F64, "double", doubles)):
        for (n, k), tuning in each([(1024, 512), (2048, 256), (512, 1024)], tunings):
            (bm, bn, _, tm, tn), entry = tuning, f"science:tiles_{word}_{'_'.join(map(str, tuning))}"
            data = uniform(kind, n, k), uniform(kind, k, n), zeros(kind, n, n), n, k
            yield cuda(f"tiles_{word}", entry, (n, k), tuning, (n // bn, n // bm), bm * bn // tm // tn, *data)
    for (side, deep), (x, y, depth) in each(
        [(256, 64), (128, 128)], [(32, 8, 64), (32, 4, 16), (64, 4, 4), (16, 16, 32)]
    ):
        data = *[uniform(F32, deep + 8, side + 8, side + 32)] * 3, side, depth
        yield one("wave", (side, deep), (x, y, depth), (side // x, side // y, deep // depth), (x, y), *data)
    for side, block in each((96, 160), [(32, 4, 1), (8, 8, 8), (32, 4, 4)]):
        yield one("smooth27", side, block, [side // n for n in block], block, *[uniform(F64, side**3)] * 2, side)
    for n, (grid, block) in each((M // 4, 2 * M), [(132, 512), (1056, 128), (2048, 128)]):
        yield one("euler_flux", n, (grid, block), grid, block, *[uniform(F64, 3, n, lo=0.5)] * 2, n)
    for (n, count, reach), block in each([(64 * K, 48, 300), (128 * K, 32, 50_000), (16 * K, 96, 1000)], (64, 256)):
        offsets = integers(I32, count, n, lo=-reach, hi=reach)
        yield one(
            "lennard_jones",
            (n, count),
            block,
            n // block,
            block,
            uniform(F32, n, 4),
            offsets,
            zeros(F32, n, 4),
            n,
            count,
        )
        data = uniform(F64, count, n), offsets, uniform(F64, n), zeros(F64, n), n, count
        yield one("ell_product", (n, count), block, n // block, block, *data)
    for n, points in each((M // 2, 4 * M), (128, 512, 2048)):
        yield one(
            "fourier", (n, points), points, n // points, points // 2, *[uniform(F32, n, 2)] * 2, shared=8 * points
        )
    for n, digits, block in each((M, 4 * M), (16, 256), (128, 512)):
        yield one("radix_scatter", (n, digits), block, n // 8 // block, block, bits(n), zeros(U32, n), digits)
    for (rows, width), block in each([(32, 128 * K), (512, 8 * K)], (256, 1024)):
        yield one("radix_select", (rows, width), block, rows, block, bits(rows, width), zeros(U32, rows), width, 50)
    for slots, empty, block in each((M // 4, 4 * M), (200, 600), (128, 1024)):
        data = (
            integers(I32, slots, 2, lo=0, hi=1000),
            integers(I32, M, lo=1000, hi=1 << 30),
            zeros(I32, M),
            slots,
            empty,
        )
        yield one("hash_probe", (slots, empty), block, M // block, block, *data)
    for kernel, (nodes, tail), lanes in each(("push_ranks", "pull_ranks"), [(128 * K, 1.6), (32 * K, 1.1)], (1, 4, 32)):
        starts = np.cumsum([0, *np.minimum(8 * np.random.RandomState(7).pareto(tail, nodes) + 1, 1500).astype(int)])
        data = (
            saved(f"edges_{nodes}", starts),
            integers(I32, int(starts[-1]), lo=0, hi=nodes),
            *[uniform(F32, nodes)] * 2,
        )
        yield one(kernel, nodes, lanes, nodes * lanes // 128, 128, *data, lanes)
    for (side, per_cell, reach), block in each([(256, 16, 1), (512, 2, 8), (64, 128, 32)], (128, 512)):
        n = side * side * per_cell
        data = uniform(F32, n, 2, lo=-reach, hi=reach), zeros(F32, side, side), side, per_cell
        yield one("deposit", (side, per_cell), block, n // block, block, *data)
    for n, is_apart, block in each((8 * K, 64 * K), (0, 1), (64, 256)):
        data = *[uniform(F32, n, 64)] * 3, *((1, 64) if is_apart else (n, 1))
        yield one("tridiagonal", n, (is_apart, block), n // block, block, *data)
    for (n, steps), block in each([(16 * K, 128), (256 * K, 16)], (32, 128, 1024)):
        yield one("asian_option", (n, steps), block, n // block, block, zeros(F32, n), steps)
    for count, deep in each((512, 4096), (1, 2, 8)):
        data = uniform(F64, count, 512), uniform(F64, 64), uniform(F64, count, 3, 512), zeros(F64, count, 512)
        yield one("element_gradient", count, deep, count, (8, 8, deep), *data)
    for n, (grid, block) in each((64 * K, M), [(132, 256), (132, 1024), (528, 256)]):
        yield one("persistent_jacobi", n, (grid, block), grid, block, uniform(F32, 2, n), zeros(U32, 1), n, 8)
    for n, (grid, block) in each((M // 4, 4 * M), [(132, 1024), (1056, 256), (8192, 32)]):
        yield one(
            "one_pass_norm", n, (grid, block), grid, block, uniform(F32, n, 4), zeros(F32, grid), zeros(U32, 1), n
        )
    for (heads, length), block in each([(64, 2048), (1024, 256)], (64, 256, 512)):
        data = uniform(F16, heads, 64), *[uniform(F16, heads, length, 64)] * 2, zeros(F32, heads, block, 8), length
        yield one("scalar_decode", (heads, length), block, heads, block, *data)


def textbook():
    def one(kernel, *rest, **more):
        return cuda(kernel, f"textbook:{kernel}", *rest, **more)

    for n, (way, block) in each(
        (1024, 3072), [("rows", 32), ("rows", 256), ("columns", 128), ("blocks", 64), ("blocks", 256)]
    ):
        data = uniform(F32, n, n), uniform(F32, n), zeros(F32, n), n
        yield cuda(
            "matvec", f"textbook:matvec_{way}", n, (way, block), n if way == "blocks" else n // block, block, *data
        )
    for block in ((16, 16), (32, 8), (32, 32), (4, 32), (128, 1)):

        def square(kernel, side, *arguments, size=(), depth=1, block=block):
            return one(kernel, (side, *size), block, (side // block[0], side // block[1], depth), block, *arguments)

        for side in (256, 512):
            yield square("plain_product", side, *[uniform(F32, side, side)] * 3, side)
        for side in (1024, 2048):
            yield square("turn", side, *[uniform(F32, side, side)] * 2, side)
            yield square("shortest_paths", side, *[integers(I32, side, side, lo=0, hi=99)] * 2, side, 17)
            yield square("life", side, *[integers(U8, side, side, lo=0, hi=2)] * 2, side)
            yield square("rotate_image", side, *[zeros(U8, side, side, 4)] * 2, side, 0.6, 0.8)
        for side, radius in ((1024, 1), (512, 5)):
            yield square(
                "blur", side, uniform(F32, side, side), uniform(F32, 256), zeros(F32, side, side), side, radius
            )
        data = uniform(F32, 16, 130, 130), uniform(F32, 16, 16, 9), zeros(F32, 16, 128, 128), 128, 16
        yield square("convolution_layer", 128, *data, depth=16)
    for block in (64, 256, 1024):
        for rows, width in ((4096, 1000), (256, 16000)):
            yield one("softmax_rows", (rows, width), block, rows, block, *[uniform(F32, rows, width)] * 2, width)
        for n, grid in ((M, M // block), (8 * M, 264)):
            yield one("dot_product", n, block, grid, block, *[uniform(F32, n)] * 2, zeros(F32, 1), n, shared=4 * block)
        for n in (M // 4, 4 * M):
            yield one("grey", n, block, n // block, block, zeros(U8, n, 3), zeros(U8, n))
            yield one("bitonic_step", n, block, n // block, block, *[uniform(F32, n)] * 2, n // 64)
            yield one("doubling_scan", n, block, n // block, block, *[zeros(I32, n)] * 2, shared=4 * block)
        for dimensions, count in ((3, 32), (32, 8)):
            data = (
                uniform(F32, 128 * K, dimensions),
                uniform(F32, count, dimensions),
                zeros(I32, 128 * K),
                dimensions,
                count,
            )
            yield one("assign_points", (dimensions, count), block, 128 * K // block, block, *data)
        for values in (4, 256):
            yield one(
                "count_bytes", values, block, 528, block, integers(U8, 4 * M, lo=0, hi=values), zeros(U32, 256), 4 * M
            )
        for n, length in ((32 * K, 16), (8 * K, 48)):
            data = integers(U8, n, length, lo=0, hi=4), zeros(I32, n), length
            yield one("edit_distance", (n, length), block, n // block, block, *data)
        yield one("count_primes", 64 * K, block, 64 * K // block, block, zeros(I32, 64 * K), 100_001)


def applications():
    def one(kernel, *rest, **more):
        return cuda(kernel, f"applications:{kernel}", *rest, **more)

    def ascending(name, n, most):
        return saved(name, np.sort(np.random.RandomState(len(name)).randint(most, size=n)))

    for block in (64, 256, 512):
        yield one(
            "gravity", 8 * K, block, 8 * K // block, block, *[uniform(F32, 8 * K, 4)] * 2, 8 * K, shared=16 * block
        )
        data = ascending("entries", M, 64 * K), integers(I32, M, lo=0, hi=64 * K), uniform(F32, M), uniform(F32, 64 * K)
        yield one("coordinate_product", M, block, M // block, block, *data, zeros(F32, 64 * K))
        data = uniform(F32, 2 * K, 4000), zeros(F32, 2 * K, 4), 4000
        yield one("best_four", 4000, block, 64 * K // block, block, *data)
        data = uniform(F16, 12 * M), uniform(F16, 3 * K), zeros(F16, 12 * M), 6 * M, 1536
        yield one("bias_gelu", 12 * M, block, 1056, block, *data)
        data = *[uniform(F32, 4 * M, lo=0.5)] * 3, *[zeros(F32, 4 * M)] * 2, 4 * M
        yield one("price_options", 4 * M, block, 2 * K, block, *data)
    for x, y in ((32, 8), (16, 16), (8, 8)):
        data = *[uniform(F64, 2050, 2050)] * 2, 2048
        yield one("heat", 2048, (x, y), (2048 // x, 2048 // y), (x, y), *data, shared=8 * (x + 2) * (y + 2))
        yield one("escape_times", K, (x, y), (K // x, K // y), (x, y), zeros(I32, K, K), K, 200)
        data = uniform(F32, 96, 256, 256), zeros(F32, 512, 512), 256, 0.3
        yield one("march_rays", 512, (x, y), (512 // x, 512 // y), (x, y), *data)
    starts = np.cumsum([0, *np.minimum(6 * np.random.RandomState(3).pareto(1.8, M // 4) + 2, 400).astype(int)])
    for lanes in (1, 4, 16):
        data = saved("frontier", starts), integers(I32, int(starts[-1]), lo=0, hi=M // 4)
        data += integers(I32, M // 4, lo=0, hi=4), zeros(I32, M // 4), lanes
        yield one("expand_frontier", M // 4, lanes, K * lanes, 256, *data)
        data = ascending("left", M // 2, 1 << 30), ascending("right", M // 2, 1 << 30), zeros(I32, M), M // 2, 2 * lanes
        yield one("merge_runs", M, 2 * lanes, 4 * K // lanes, 128, *data)
    for side, channels in ((112, 32), (28, 240), (7, 960)):
        n = 16 * side * side * channels
        data = uniform(F32, n), uniform(F32, 9, channels), zeros(F32, n), side, channels
        yield one("depthwise", (side, channels), 256, n // 256, 256, *data)
    for width, count in ((4, 40), (16, 20), (32, 4)):
        data = uniform(F32, M // 4, width, 4), integers(I32, 16 * K, count, lo=0, hi=M // 4), zeros(F32, 64 * K, width)
        yield one("embedding_bags", (width, count), 256, 64 * width, 256, *data, width, count)
    for is_apart, block in ((0, 64), (0, 256), (1, 128)):
        data = *[uniform(F64, 128 * K, 36)] * 2, *((1, 36) if is_apart else (128 * K, 1))
        yield one("small_cholesky", 128 * K, (is_apart, block), 128 * K // block, block, *data)
    for n, words in ((512, 1024), (1024, 256), (2048, 128)):
        data = *[integers(I32, n, words, lo=0, hi=1 << 30)] * 2, zeros(I32, n, n), n, words
        yield one("byte_product", (n, words), 64, (n // 64, n // 64), (16, 16), *data)
    for dimensions, count in ((4, 1000), (16, 64), (64, 256)):
        data = uniform(F32, 2 * M), integers(I32, 2 * M // dimensions, lo=0, hi=count), zeros(F32, count, dimensions)
        yield one("sum_clusters", (dimensions, count), 256, 8 * K, 256, *data, dimensions)


def layers():
    for parts, bm, bn, bk, w in ((4, 64, 64, 64, 4), (8, 128, 128, 64, 8), (16, 32, 128, 32, 4)):
        data = uniform(BF16, 256, 8 * K), uniform(BF16, 8 * K, 2 * K), zeros(F32, 256, 2 * K), 2 * K, 8 * K
        tuning = parts, bm, bn, bk
        yield triton("split_product", 256, tuning, (256 // bm, 2 * K // bn, parts), *data, *tuning, warps=w)
    for bm, bn, bk, w, s in ((64, 64, 64, 4, 4), (128, 64, 32, 4, 3), (128, 128, 64, 8, 3)):
        data = uniform(BF16, K, 2 * K), *[uniform(BF16, 4 * K, 2 * K)] * 2, zeros(BF16, K, 4 * K), 4 * K, 2 * K
        yield triton("twin_product", K, (bm, bn, bk), (K // bm, 4 * K // bn), *data, bm, bn, bk, warps=w, stages=s)
    for bm, bn, w, s in ((64, 64, 4, 2), (128, 64, 8, 3), (64, 32, 4, 3)):
        data = *[uniform(BF16, 48, K, 64)] * 3, uniform(BF16, K, K), zeros(BF16, 48, K, 64), K, 64, bm, bn
        yield triton("biased_attention", K, (bm, bn), (K // bm, 48), *data, warps=w, stages=s)
    for w in (2, 8, 16):
        data = uniform(BF16, 4 * K, 2560), uniform(F32, 4 * K, 2560), uniform(F32, 2560), zeros(BF16, 4 * K, 2560)
        yield triton("residual_norm", 2560, 4 * K, 4 * K, *data, 2560, 4 * K, warps=w)
        data = uniform(F32, 256, 32 * K), zeros(F32, 256, 32 * K), 32 * K, 256 * w
        yield triton("running_sums", 32 * K, 256 * w, 256, *data, warps=w)
    for block, w in ((256, 2), (1024, 8), (2048, 4)):
        data = uniform(F32, 6_000_000), *[uniform(BF16, 6_000_000)] * 2, 6_000_000, block
        yield triton("lion", 6_000_000, block, cdiv(6_000_000, block), *data, warps=w)
    for tokens, w in ((1, 1), (16, 4), (64, 8)):
        data = uniform(E4M3, M // 2, 128), integers(I32, 8 * K, lo=0, hi=32 * K), uniform(F32, M // 2)
        yield triton(
            "gather_pages", 128, tokens, 128 * K // tokens, *data, zeros(BF16, 128 * K, 128), 128, tokens, warps=w
        )
    for bm, bn, w in ((32, 32, 4), (128, 16, 8), (16, 128, 4)):
        data = uniform(BF16, 4 * K, 4 * K), zeros(F32, 2, 4 * K), 4 * K, 4 * K, bm, bn
        yield triton("column_moments", 4 * K, (bm, bn), 4 * K // bn, *data, warps=w)


def signals():
    def one(kernel, size, tuning, grid, block, *arguments, shared=0):
        return cuda(kernel, f"signals:{kernel}", size, tuning, grid, block, *arguments, shared=shared)

    def image(kernel, size, block, *arguments):
        return one(kernel, size, block, (size // block[0], size // block[1]), block, *arguments)

    for n, chunks in ((256 * K, 1), (16 * K, 16)):
        yield one("hash_messages", (n, chunks), 128, n // 128, 128, bits(n, chunks, 16), bits(64), bits(n, 8), chunks)
    for copies in (1, 32):
        yield one("encrypt", M, copies, 528, 256, bits(M, 4), bits(256), bits(M, 4), M, copies, shared=copies * K)
    for n, words in ((256 * K, 16), (16 * K, 375)):
        yield one("checksum_packets", (n, words), 128, n // 128, 128, bits(n, words), bits(256), bits(n), words)
    for block in ((32, 8), (8, 8)):
        pixels, spins = integers("uint16", 4 * M, lo=0, hi=4096), integers("int8", 4 * M, lo=-1, hi=2)
        yield image("median_filter", 2048, block, pixels, pixels, 2048)
        yield image("flip_spins", 2048, block, spins, spins, spins, 2048)
        yield image("bilateral", 1024, block, uniform(F32, M), zeros(F32, M), 1024, 3)
        yield image("disparity", 512, block, bits(516, 576), bits(516, 576), zeros(U8, 512, 512), 512, 32)
        scan = uniform(F32, 180, 1028), uniform(F32, 180, 2), zeros(F32, 512, 512)
        yield image("back_project", 512, block, *scan, 512, 180)
    for width in (16, 128):
        yield image("cosine_tiles", 2048, (width, 8), uniform(F32, 4 * M), uniform(F32, 64), zeros(F16, 4 * M), 2048)
    for n in (2 * K, 12 * K):
        yield one("overlapping_boxes", n, 64, (n // 64,) * 2, 64, uniform(F32, n, 4, lo=0), zeros(I64, n, n // 64))
    for n, states in ((2048, 32), (256, 128)):
        data = uniform(F32, states, states), uniform(F32, n, 48, states), zeros(U8, n, 48, states)
        yield one("viterbi", (n, states), states, n, states, *data, 48)
    for queries, n in ((8 * K, 2 * K), (512, 32 * K)):
        yield one(
            "match_descriptors", (queries, n), 128, queries // 4, 128, bits(queries, 8), bits(n, 8), bits(queries), n
        )
    for qubit in (0, 17):
        yield one("qubit_gate", (22, qubit), 256, 8 * K, 256, uniform(F64, 4 * M, 2), qubit)
    for n in (16 * K, 512 * K):
        yield one("modular_powers", n, 256, n // 256, 256, bits(n, 2), bits(n, 2), 32)
    for bones in (4, 200):
        data = uniform(F32, M, 3), integers(U8, M, 4, lo=0, hi=bones), uniform(F32, M, 4), uniform(F32, bones, 12)
        yield one("skin_vertices", (M, bones), 256, 4 * K, 256, *data, zeros(F32, M, 3))
    for block, w in ((512, 2), (4096, 8)):
        logs = uniform(BF16, 512, 32 * K, lo=-12, hi=-4)
        yield triton("distil", (512, 32 * K), block, 512, logs, logs, logs, zeros(F32, 512), 32 * K, block, warps=w)
    for tile, w in ((32, 2), (128, 8)):
        data = uniform(F32, 64, 2048), uniform(F32, 64, 2048), zeros(F32, 4 * M), 2048, 64, tile
        yield triton("city_distances", (2048, 64), tile, (2048 // tile,) * 2, *data, warps=w)
    for tile in (32, 128):
        count, rows = 8 * M // tile**2, uniform(BF16, 8 * K, 512)
        data = rows, rows, integers(I32, count, 2, lo=0, hi=8 * K // tile), zeros(BF16, 8 * M), 512, tile
        yield triton("sampled_product", (8 * K, 512, tile), tile, count, *data)


def causes():
    out = zeros(F32, 1)

    def one(kernel, size, tuning, grid, block, *arguments, shared=0):
        return cuda(f"cause_{kernel}", f"causes:{kernel}", size, tuning, grid, block, *arguments, shared=shared)

    loads = [("float", 1, 4), ("float", 8, 4), ("float4", 1, 16), ("float4", 4, 16), ("float4", 16, 16)]
    for (kind, depth, size), (grid, block), room in each(
        loads, [(1, 512), (32, 512), (132, 128), (132, 512), (528, 256)], (M // 4, 64 * M)
    ):
        rounds = min(max(64 * M // (grid * block * depth * size), 1), 64)
        data = zeros(F32, room // 4), out, rounds, room // size - 1
        yield one(f"read_{kind}_{depth}", (room, grid, block), rounds, grid, block, *data)
    for megabytes, shift in each((8, 16, 20, 24, 28, 32, 40, 48, 64), (0, 37)):
        yield one(
            "reread",
            (megabytes, shift),
            4,
            264,
            512,
            zeros(F32, megabytes * M // 4),
            out,
            megabytes * M // 16,
            4,
            shift,
        )
    for kernel, lanes, words in each(
        ("gather_runs", "scatter_runs", "add_runs"), (1, 4, 8, 16, 32), (64 * K, 2 * M, 64 * M)
    ):
        yield one(kernel, (lanes, words), 256, 1056, 256, zeros(F32, words), out, lanes, words)
    for kernel, lanes, words in each(
        ("add_runs", "count_runs", "add_vector_runs", "add_double_runs"), (1, 32), (128, K, 16 * K, M)
    ):
        yield one(kernel, (lanes, words), 128, 264, 128, zeros(F32, words), out, lanes, words)
    for words, n in [(2, M), (3, M), (8, M // 2), (19, M // 2), (32, M // 4), (128, M // 16)]:
        yield one("write_records", words, 128, n // 128, 128, zeros(F32, n, words), words)
        yield one("read_records", words, 128, n // 128, 128, zeros(F32, n, words), out, words)
    for n, shifts in each((M, 4 * M, 16 * M), [(0, 0), (1, 0), (0, 1), (8, 8)]):
        yield one("shifted_copy", (n, *shifts), 256, n // 1024, 256, *[zeros(F32, n + 8)] * 2, *shifts)
    for lanes, pitch in each((2, 4, 8, 32), (512, 520)):
        yield one(
            "read_band", (lanes, pitch), 256, 8 * K * lanes // 128, 128, zeros(F32, 8 * K, pitch, 4), out, pitch, lanes
        )
    for block, shared, work, stores in each((256, 1024), (0, 120 * K), (0, 200), (0, 1)):
        data = *[zeros(F32, 16 * M)] * 2, work, stores
        yield one("phases", (block, shared, work, stores), 8, M // 2 // block, block, *data, shared=shared)
    for stages, (grid, lanes), room in each((1, 2, 4, 8), [(16, 32), (132, 32), (132, 4), (396, 8)], (M // 2, 128 * M)):
        data = zeros(F32, room // 4), out, 32, room // 16 - 1, lanes
        yield one(f"ring_{stages}", (room, grid, lanes), 32, grid, 128, *data, shared=stages * 8 * K)
    for (size, stages), grid, room in each(
        [(2 * K, 1), (16 * K, 1), (16 * K, 2), (4 * K, 4), (16 * K, 8)], (1, 132), (M // 4, 128 * M)
    ):
        data = zeros(U8, room), 32, room - 1, size, stages
        yield one("bulk_ring", (room, grid, size, stages), 32, grid, 32, *data, shared=size * stages)
    patterns = [(1, 32), (32, 1), (8, 4), (1, 8), (2, 16), (1, 16), (16, 2), (1, 4), (4, 8)]
    for entry, pattern in each(("float2_2", "float4_4", "float4_8", "float4_16"), patterns):
        yield one(f"broadcast_{entry}", pattern, 512, 132, 512, out, 64, *pattern)
    for (kind, word, n), block in each(
        [(F32, "float", 4), (F32, "float", 8), (F64, "double", 2), (F64, "double", 6)], (128, 256, 512)
    ):
        yield one(f"outer_{word}_{n}", block, block, 132, block, uniform(kind, K), out, 4096 // n**2)
    for count, block in each((256, 1024, 4096, 12288), (128, 512)):
        yield one(f"code_{count}", block, block, 132, block, out, 36864 // count)
    for words, apart, grid in each((16, 256), (0, 1), (132, 1056)):
        yield one("private_array", (words, apart, grid), 128, grid, 128, out, 64, words, apart)
    for grid, block in ((2, 32), (32, 128), (132, 128), (528, 128), (132, 1024)):
        yield one("grid_barriers", (grid, block), 16, grid, block, zeros(U32, 1), 16)
    for grid, distance in ((64, 1), (1024, 16), (8192, 256)):
        yield one("relay", (grid, distance), 32, grid, 32, zeros(U32, grid * 32), distance)
    for grid, count in ((32, 1), (264, 16), (1024, 128)):
        yield one("locked_sums", (grid, count), 128, grid, 128, zeros(I32, count * 32), zeros(F32, count * 128), count)
    for grid, period in each((132, 528, 2112), (2, 16)):
        yield one("uneven", (grid, period), 256, grid, 256, zeros(F32, grid, 32, K), out, 32, period)
    runs = [(32, 32), (1, 0), (1, 2), (1, 3), (1, 8), (1, 9), (1, 32), (1, 33), (1, 129), (2, 34), (4, 32), (4, 36)]
    runs += [(4, 130), (4, 132), (8, 128), (8, 130), (8, 136), (16, 128), (16, 130), (31, 64)]
    for kind, (lanes, pitch) in each(("float", "float4"), runs):
        yield one(f"hits_{kind}", (lanes, pitch), 1024, 132, 1024, zeros(F32, 32 * K), out, 32, lanes, pitch)
    layouts = [(2, 2, 1), (2, 3, 1), (4, 4, 1), (4, 5, 1), (8, 8, 1), (8, 9, 1), (16, 17, 1), (32, 32, 1), (8, 8, 4)]
    for (size, cache), layout in each([(16, "cg"), (16, "ca"), (8, "ca"), (4, "ca")], layouts):
        yield one(f"copy_rows_{size}_{cache}", layout, 128, 528, 128, zeros(U8, 8 * M), 32, *layout, shared=12 * K)
    for kind, same, pitch, words in each(("float", "int"), (2, 8, 32), (1, 8), (4 * K, M // 4)):
        yield one(f"add_same_{kind}", (same, pitch, words), 256, 528, 256, zeros(F32, words), same, pitch, words)
    for block in (32, 128, 512):
        yield one("dependent_sums", block, block, 1, block, zeros(F32, 512), 20_000)
    for count, block in each((4, 32, 96, 192, 512), (32, 512)):
        yield one(f"loop_{count}", block, block, 1, block, zeros(F32, 512), 20_000 // count)
    for count, lanes, block in each((12, 48, 160), (0, 16, 32), (32, 512)):
        yield one(f"skip_{count}", (lanes, block), block, 1, block, zeros(F32, 512), 200, lanes, 1)
    for count, pitch, shuffled in each((1024, 1536, 1792, 2048, 2560, 4096), (32, 48), (0, 1)):
        data = zeros(F32, 132, count, pitch), out, 64, count, pitch, shuffled
        yield one("revisit", (count, pitch, shuffled), 512, 132, 512, *data)
    for (arrays, depth), block, pitch in each([(1, 1), (1, 4), (2, 1), (2, 4), (4, 4)], (128, 256, 512), (40, 64)):
        data = zeros(F32, arrays, 528 * block, pitch), out, pitch // depth, pitch
        yield one(f"walk_{arrays}_{depth}", (block, pitch), block, 528, block, *data)
    for words in (32, 256, K, 4 * K, 32 * K):
        yield one("random_hits", words, 1024, 132, 1024, zeros(F32, words), out, 64, words)


def points():
    spaces = products, attention, rows_and_elements, layers, science, textbook, applications, signals, causes
    found = [point for space in spaces for point in space()]
    assert len({point.name for point in found}) == len(found)
    assert all(math.prod(point.grid) for point in found)
    return found
