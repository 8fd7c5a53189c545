"""Triton kernels of the kinds that serving and training codes run."""

import triton
import triton.language as tl


@triton.jit
def _tile(index, rows, columns, GROUP: tl.constexpr):
    """Tiles go down a group of rows before they go across."""
    first = index // (GROUP * columns) * GROUP
    height = tl.minimum(rows - first, GROUP)
    return first + index % (GROUP * columns) % height, index % (GROUP * columns) // height


@triton.jit
def product(a, b, c, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    down, across = _tile(tl.program_id(0), tl.cdiv(M, BM), tl.cdiv(N, BN), 8)
    batch = tl.program_id(1)
    rows, columns, depth = down * BM + tl.arange(0, BM), across * BN + tl.arange(0, BN), tl.arange(0, BK)
    a += batch * M * K + rows[:, None] * a_m + depth[None, :] * a_k
    b += batch * N * K + depth[:, None] * b_k + columns[None, :] * b_n
    acc = tl.zeros([BM, BN], tl.float32)
    for _ in range(0, K, BK):
        acc = tl.dot(tl.load(a, rows[:, None] < M, 0.0), tl.load(b), acc)
        a += BK * a_k
        b += BK * b_k
    tl.store(c + batch * M * N + rows[:, None] * N + columns[None, :], acc, rows[:, None] < M)


@triton.jit
def persistent_product(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FLATTEN: tl.constexpr):
    for index in tl.range(tl.program_id(0), M // BM * (N // BN), tl.num_programs(0), flatten=FLATTEN):
        down, across = _tile(index, M // BM, N // BN, 8)
        acc = tl.zeros([BM, BN], tl.float32)
        for k in range(0, K, BK):
            acc = tl.dot(a.load([down * BM, k]), b.load([across * BN, k]).T, acc)
        c.store([down * BM, across * BN], acc.to(tl.bfloat16))


@triton.jit
def block_scaled_product(a, b, a_scales, b_scales, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    down, across = _tile(tl.program_id(0), tl.cdiv(M, BM), N // BN, 8)
    rows, columns, depth = (down * BM + tl.arange(0, BM)) % M, across * BN + tl.arange(0, BN), tl.arange(0, 128)
    acc = tl.zeros([BM, BN], tl.float32)
    for k in range(K // 128):
        left = tl.load(a + rows[:, None] * K + k * 128 + depth[None, :])
        right = tl.load(b + columns[None, :] * K + k * 128 + depth[:, None])
        by_row = tl.load(a_scales + rows * (K // 128) + k)
        by_column = tl.load(b_scales + columns // 128 * (K // 128) + k)
        acc += tl.dot(left, right) * by_row[:, None] * by_column[None, :]
    tl.store(c + rows[:, None] * N + columns[None, :], acc)


@triton.jit
def int4_product(a, packed, scales, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    acc = tl.zeros([BM, BN], tl.float32)
    for k in range(0, K, BK):
        depth = k + tl.arange(0, BK)
        words = tl.load(packed + depth[:, None] // 8 * N + columns[None, :])
        weights = ((words >> depth[:, None] % 8 * 4 & 15) - 8).to(tl.float16)
        weights *= tl.load(scales + k // 128 * N + columns)[None, :]
        acc = tl.dot(tl.load(a + rows[:, None] * K + depth[None, :], rows[:, None] < M, 0.0), weights, acc)
    tl.store(c + rows[:, None] * N + columns[None, :], acc, rows[:, None] < M)


@triton.jit
def weight_gradient(x, dy, dw, M, N, share, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The tokens are split among programs, which add their parts atomically."""
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros([BM, BN], tl.float32)
    for k in range(0, share, BK):
        tokens = tl.program_id(2) * share + k + tl.arange(0, BK)
        left = tl.load(x + tokens[None, :] * M + rows[:, None])
        acc = tl.dot(left, tl.load(dy + tokens[:, None] * N + columns[None, :]), acc)
    tl.atomic_add(dw + rows[:, None] * N + columns[None, :], acc, sem="relaxed")


@triton.jit
def ragged_product(x, w, out, starts, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Each group has its own weight and its own number of rows."""
    group = tl.program_id(2)
    first, last = tl.load(starts + group) + tl.program_id(1) * BM, tl.load(starts + group + 1)
    if first >= last:
        return
    rows, columns, depth = first + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, BK)
    acc = tl.zeros([BM, BN], tl.float32)
    for k in range(0, K, BK):
        left = tl.load(x + rows[:, None] * K + k + depth[None, :], rows[:, None] < last, 0.0)
        acc = tl.dot(left, tl.load(w + (group * K + k + depth[:, None]) * N + columns[None, :]), acc)
    tl.store(out + rows[:, None] * N + columns[None, :], acc * tl.sigmoid(acc), rows[:, None] < last)


@triton.jit
def _softmax_step(acc, peak, mass, score, values):
    higher = tl.maximum(peak, tl.max(score, 1))
    weight, shrink = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
    return tl.dot(weight.to(values.dtype), values, acc * shrink[:, None]), higher, mass * shrink + tl.sum(weight, 1)


@triton.jit
def window_attention(q, k, v, out, length, window, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    top, base = tl.program_id(0) * BM, tl.program_id(1) * length * D
    rows, across = top + tl.arange(0, BM), base + tl.arange(0, D)[None, :]
    queries = tl.load(q + rows[:, None] * D + across)
    acc, peak, mass = tl.zeros([BM, D], tl.float32), tl.full([BM], -1e9, tl.float32), tl.zeros([BM], tl.float32)
    for start in range(tl.maximum(top - window, 0) // BN * BN, top + BM, BN):
        keys = start + tl.arange(0, BN)
        score = tl.dot(queries, tl.load(k + keys[:, None] * D + across).T) * 0.13
        gap = rows[:, None] - keys[None, :]
        score = tl.where((gap >= 0) & (gap < window), score, -1e6)
        acc, peak, mass = _softmax_step(acc, peak, mass, score, tl.load(v + keys[:, None] * D + across))
    tl.store(out + rows[:, None] * D + across, acc / mass[:, None])


@triton.jit
def full_attention(q, k, v, out, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    base = tl.program_id(1) * length
    queries = q.load([base + tl.program_id(0) * BM, 0])
    acc, peak, mass = tl.zeros([BM, D], tl.float32), tl.full([BM], -1e9, tl.float32), tl.zeros([BM], tl.float32)
    for start in range(base, base + length, BN):
        score = tl.dot(queries, k.load([start, 0]).T) * 0.13
        acc, peak, mass = _softmax_step(acc, peak, mass, score, v.load([start, 0]))
    out.store([base + tl.program_id(0) * BM, 0], (acc / mass[:, None]).to(tl.bfloat16))


@triton.jit
def attention_key_gradient(q, k, v, do, log_mass, delta, dk, dv, length, D: tl.constexpr, BM: tl.constexpr,
                           BN: tl.constexpr):
    keys, base = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * length
    own = (base + keys[:, None]) * D + tl.arange(0, D)[None, :]
    k_tile, v_tile = tl.load(k + own), tl.load(v + own)
    k_sum, v_sum = tl.zeros([BN, D], tl.float32), tl.zeros([BN, D], tl.float32)
    for start in range(tl.program_id(0) * BN // BM * BM, length, BM):
        rows = start + tl.arange(0, BM)
        at = (base + rows[:, None]) * D + tl.arange(0, D)[None, :]
        queries, gradient = tl.load(q + at), tl.load(do + at)
        p = tl.exp2(tl.dot(k_tile, queries.T) * 0.13 - tl.load(log_mass + base + rows)[None, :])
        p = tl.where(rows[None, :] >= keys[:, None], p, 0.0)
        v_sum = tl.dot(p.to(tl.bfloat16), gradient, v_sum)
        ds = p * (tl.dot(v_tile, gradient.T) - tl.load(delta + base + rows)[None, :])
        k_sum = tl.dot(ds.to(tl.bfloat16), queries, k_sum)
    tl.store(dk + own, k_sum)
    tl.store(dv + own, v_sum)


@triton.jit
def attention_query_gradient(q, k, v, do, log_mass, delta, dq, length, D: tl.constexpr, BM: tl.constexpr,
                             BN: tl.constexpr):
    rows = tl.program_id(1) * length + tl.program_id(0) * BM + tl.arange(0, BM)
    own = rows[:, None] * D + tl.arange(0, D)[None, :]
    queries, gradient, acc = tl.load(q + own), tl.load(do + own), tl.zeros([BM, D], tl.float32)
    offset, shift = tl.load(log_mass + rows)[:, None], tl.load(delta + rows)[:, None]
    for start in range(0, length, BN):
        at = (tl.program_id(1) * length + start + tl.arange(0, BN))[:, None] * D + tl.arange(0, D)[None, :]
        k_tile = tl.load(k + at)
        p = tl.exp2(tl.dot(queries, k_tile.T) * 0.13 - offset)
        acc = tl.dot((p * (tl.dot(gradient, tl.load(v + at).T) - shift)).to(tl.bfloat16), k_tile, acc)
    tl.store(dq + own, acc)


@triton.jit
def paged_decode(q, k, v, pages, lengths, out, pitch, HEADS: tl.constexpr, BN: tl.constexpr, SPLITS: tl.constexpr):
    """Sixteen query heads share each key head. Pages hold 16 tokens."""
    request, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    own = ((request * HEADS + head) * 16 + tl.arange(0, 16))[:, None] * 128 + tl.arange(0, 128)[None, :]
    queries, length = tl.load(q + own), tl.load(lengths + request)
    share = tl.cdiv(length, SPLITS * BN) * BN
    last = tl.minimum(split * share + share, length)
    acc, peak, mass = tl.zeros([16, 128], tl.float32), tl.full([16], -1e9, tl.float32), tl.full([16], 1e-9, tl.float32)
    for start in range(split * share, last, BN):
        tokens = start + tl.arange(0, BN)
        slots = tl.load(pages + request * pitch + tokens // 16, tokens < last, 0) * 16 + tokens % 16
        at = (slots[:, None] * HEADS + head) * 128 + tl.arange(0, 128)[None, :]
        score = tl.dot(queries, tl.load(k + at, tokens[:, None] < last, 0.0).T) * 0.13
        score = tl.where(tokens[None, :] < last, score, -1e9)
        acc, peak, mass = _softmax_step(acc, peak, mass, score, tl.load(v + at, tokens[:, None] < last, 0.0))
    tl.store(out + split * tl.num_programs(0) * HEADS * 2048 + own, acc / mass[:, None])


@triton.jit
def merge_splits(parts, log_mass, out, splits, D: tl.constexpr):
    row, across = tl.program_id(0), tl.arange(0, D)
    acc, peak, mass = tl.zeros([D], tl.float32), -1e9, 0.0
    for split in range(splits):
        own = tl.load(log_mass + row * splits + split)
        higher = tl.maximum(peak, own)
        shrink, weight = tl.exp(peak - higher), tl.exp(own - higher)
        acc = acc * shrink + weight * tl.load(parts + (row * splits + split) * D + across)
        peak, mass = higher, mass * shrink + weight
    tl.store(out + row * D + across, acc / mass)


@triton.jit
def chunk_states(k, v, decays, states, length, BK: tl.constexpr, BV: tl.constexpr):
    """Linear attention's state before each chunk of 64 tokens."""
    head, rows = tl.program_id(2), tl.program_id(0) * BK + tl.arange(0, BK)
    columns, state = tl.program_id(1) * BV + tl.arange(0, BV), tl.zeros([BK, BV], tl.float32)
    for chunk in range(head * (length // 64), (head + 1) * (length // 64)):
        tl.store(states + (chunk * 128 + rows[:, None]) * 128 + columns[None, :], state)
        tokens = chunk * 64 + tl.arange(0, 64)
        last = tl.load(decays + chunk * 64 + 63)
        values = tl.load(v + tokens[:, None] * 128 + columns[None, :])
        values = values * tl.exp(last - tl.load(decays + tokens))[:, None]
        keys = tl.load(k + tokens[None, :] * 128 + rows[:, None])
        state = tl.dot(keys, values.to(tl.bfloat16), state * tl.exp(last))


@triton.jit
def delta_rule(q, k, v, state, out, tokens, BV: tl.constexpr):
    head, rows, columns = tl.program_id(1), tl.arange(0, 128), tl.program_id(0) * BV + tl.arange(0, BV)
    at = state + (head * 128 + rows[:, None]) * 128 + columns[None, :]
    held = tl.load(at)
    for token in range(head * tokens, head * tokens + tokens):
        key = tl.load(k + token * 128 + rows).to(tl.float32)[:, None] * 0.1
        held = held * 0.9 + key * (tl.load(v + token * 128 + columns) - tl.sum(held * key, 0))[None, :]
        tl.store(out + token * 128 + columns, tl.sum(held * tl.load(q + token * 128 + rows)[:, None], 0))
    tl.store(at, held)


@triton.jit
def adapter_shrink(x, weights, choices, out, K, BK: tl.constexpr):
    """Each token is multiplied by the low-rank adapter that it chose."""
    token, ranks = tl.program_id(0), tl.arange(0, 16)
    weights += (tl.load(choices + token) * 16 + ranks[:, None]) * K
    acc = tl.zeros([16], tl.float32)
    for start in range(tl.program_id(1) * BK, K, BK * tl.num_programs(1)):
        depth = start + tl.arange(0, BK)
        acc += tl.sum(tl.load(weights + depth[None, :]).to(tl.float32) * tl.load(x + token * K + depth)[None, :], 1)
    tl.atomic_add(out + token * 16 + ranks, acc)


@triton.jit
def rms_norm_backward(x, dy, gain, dx, d_gain, rows, width, BLOCK: tl.constexpr):
    across = tl.arange(0, BLOCK)
    inside, total = across < width, tl.zeros([BLOCK], tl.float32)
    weight = tl.load(gain + across, inside, 0.0).to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        value = tl.load(x + row * width + across, inside, 0.0).to(tl.float32)
        gradient = tl.load(dy + row * width + across, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(value * value) / width + 1e-6)
        along = tl.sum(gradient * weight * value) * scale * scale / width
        tl.store(dx + row * width + across, (gradient * weight - value * along) * scale, inside)
        total += gradient * value * scale
    tl.atomic_add(d_gain + across, total, inside, sem="relaxed")


@triton.jit
def long_softmax(x, out, width, BLOCK: tl.constexpr):
    base, peak, mass = tl.program_id(0) * width, -1e9, 0.0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = tl.load(x + base + at, at < width, -1e9).to(tl.float32)
        higher = tl.maximum(peak, tl.max(value))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.exp(value - higher))
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(out + base + at, tl.exp(tl.load(x + base + at, at < width) - peak) / mass, at < width)


@triton.jit
def group_norm(x, out, width, BLOCK: tl.constexpr):
    base, sums, squares = tl.program_id(0) * width, tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = tl.load(x + base + at, at < width, 0.0, eviction_policy="evict_last").to(tl.float32)
        sums, squares = sums + value, squares + value * value
    mean = tl.sum(sums) / width
    scale = tl.rsqrt(tl.sum(squares) / width - mean * mean + 1e-5)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = (tl.load(x + base + at, at < width, eviction_policy="evict_first") - mean) * scale
        tl.store(out + base + at, value * tl.sigmoid(value), at < width)


@triton.jit
def gumbel_sample(logits, best, chosen, width, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(logits + tl.program_id(0) * width + at, at < width, -1e9)
    value -= tl.log(-tl.log(tl.rand(tl.program_id(0), at) + 1e-20))
    peak, place = tl.max(value, 0, return_indices=True)
    tl.store(best + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), peak)
    tl.store(chosen + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), place)


@triton.jit
def route_tokens(scores, weights, experts, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    rows, across = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, EXPERTS)[None, :]
    left = tl.sigmoid(tl.load(scores + rows[:, None] * EXPERTS + across))
    for rank in range(8):
        peak, place = tl.max(left, 1, return_indices=True)
        tl.store(weights + rows * 8 + rank, peak)
        tl.store(experts + rows * 8 + rank, place)
        left = tl.where(across == place[:, None], -1.0, left)


@triton.jit
def sort_rows(x, out, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(out + at, tl.cumsum(tl.sort(tl.load(x + at), descending=True), 1))


@triton.jit
def gated_backward(gate, up, dy, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b, gradient = tl.load(gate + at, at < n).to(tl.float32), tl.load(up + at, at < n), tl.load(dy + at, at < n)
    curve = tl.sigmoid(a)
    tl.store(gate + at, gradient * b * curve * (1 + a * (1 - curve)), at < n)
    tl.store(up + at, gradient * a * curve, at < n)


@triton.jit
def adam(weights, gradients, first, second, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gradient = tl.load(gradients + at, at < n).to(tl.float32)
    mean = 0.9 * tl.load(first + at, at < n) + 0.1 * gradient
    square = 0.99 * tl.load(second + at, at < n) + 0.01 * gradient * gradient
    tl.store(weights + at, 0.999 * tl.load(weights + at, at < n) - 1e-3 * mean / (tl.sqrt(square) + 1e-8), at < n)
    tl.store(first + at, mean, at < n)
    tl.store(second + at, square, at < n)


@triton.jit
def quantise_groups(x, out, scales, GROUPS: tl.constexpr):
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    at = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
    value = tl.load(x + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value), 1), 1e-9) / 448
    tl.store(out + at, tl.clamp(value / scale[:, None], -448.0, 448.0).to(tl.float8e4nv))
    tl.store(scales + groups, scale)


@triton.jit
def embedding_backward(dy, ids, table, width, BLOCK: tl.constexpr):
    token, across = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gradient = tl.load(dy + token * width + across).to(table.dtype.element_ty)
    tl.atomic_add(table + tl.load(ids + token) * width + across, gradient, sem="relaxed")


@triton.jit
def combine_experts(parts, places, gates, out, width, BLOCK: tl.constexpr):
    token, across = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for choice in range(token * 4, token * 4 + 4):
        acc += tl.load(gates + choice) * tl.load(parts + tl.load(places + choice) * width + across)
    tl.store(out + token * width + across, acc)


@triton.jit
def causal_convolution(x, taps, out, width, BT: tl.constexpr, BC: tl.constexpr):
    times = tl.program_id(1) * BT + tl.arange(0, BT)[:, None]
    channels = tl.program_id(0) * BC + tl.arange(0, BC)[None, :]
    acc = tl.zeros([BT, BC], tl.float32)
    for tap in tl.static_range(4):
        acc += tl.load(taps + channels * 4 + tap) * tl.load(x + (times - tap) * width + channels, times >= tap, 0.0)
    tl.store(out + times * width + channels, acc * tl.sigmoid(acc))


@triton.jit
def max_pool(x, out, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column, row, plane = at % (SIDE // 2) * 2, at // (SIDE // 2) % (SIDE // 2) * 2, at // (SIDE * SIDE // 4)
    best = tl.full([BLOCK], -1e9, tl.float32)
    for tap in tl.static_range(9):
        y, z = row + tap // 3 - 1, column + tap % 3 - 1
        best = tl.maximum(best, tl.load(x + (plane * SIDE + y) * SIDE + z, (y >= 0) & (z >= 0), -1e4))
    tl.store(out + at, best)


@triton.jit
def bias_gradient(dy, out, rows, width, BR: tl.constexpr, BC: tl.constexpr):
    columns, acc = tl.program_id(0) * BC + tl.arange(0, BC), tl.zeros([BR, BC], tl.float32)
    for start in range(tl.program_id(1) * BR, rows, BR * tl.num_programs(1)):
        acc += tl.load(dy + (start + tl.arange(0, BR))[:, None] * width + columns[None, :])
    tl.store(out + tl.program_id(1) * width + columns, tl.sum(acc, 0))


@triton.jit
def cast_transpose(x, plain, turned, rows, width, BR: tl.constexpr, BC: tl.constexpr):
    down, across = tl.program_id(1) * BR + tl.arange(0, BR), tl.program_id(0) * BC + tl.arange(0, BC)
    value = tl.load(x + down[:, None] * width + across[None, :]).to(tl.float32).to(tl.float8e4nv)
    tl.store(plain + down[:, None] * width + across[None, :], value)
    tl.store(turned + across[None, :] * rows + down[:, None], value)


@triton.jit
def split_product(a, b, c, N, K, PARTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(2) * BK, K, PARTS * BK):
        depth = start + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + depth[None, :])
        right = tl.load(b + depth[:, None] * N + columns[None, :])
        sums = tl.dot(left, right, sums)
    tl.atomic_add(c + rows[:, None] * N + columns[None, :], sums, sem="relaxed")


@triton.jit
def twin_product(x, gates, ups, out, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        depth = start + tl.arange(0, BK)
        left, at = tl.load(x + rows[:, None] * K + depth[None, :]), columns[None, :] * K + depth[:, None]
        gate, up = tl.dot(left, tl.load(gates + at), gate), tl.dot(left, tl.load(ups + at), up)
    tl.store(out + rows[:, None] * N + columns[None, :], (gate * tl.sigmoid(gate) * up).to(tl.bfloat16))


@triton.jit
def biased_attention(q, k, v, bias, out, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    first, rows, across = tl.program_id(1) * length, tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    query = tl.load(q + (first + rows[:, None]) * D + across[None, :])
    peak, mass, sums = tl.full((BM,), -1e9, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for start in range(0, length, BN):
        keys = start + tl.arange(0, BN)
        scores = tl.dot(query, tl.load(k + (first + keys[None, :]) * D + across[:, None])) * 0.1
        scores += tl.load(bias + rows[:, None] * length + keys[None, :])
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + (first + keys[:, None]) * D + across[None, :])
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
        peak, mass = higher, mass * shrink + tl.sum(weights, 1)
    tl.store(out + (first + rows[:, None]) * D + across[None, :], (sums / mass[:, None]).to(tl.bfloat16))


@triton.jit
def residual_norm(x, residual, scale, out, width, BLOCK: tl.constexpr):
    across = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + across, across < width
    kept = tl.rand(7, at) > 0.1
    value = tl.load(x + at, inside, 0.0).to(tl.float32) * kept * 0.1 + tl.load(residual + at, inside, 0.0) * 0.5
    tl.store(residual + at, value, inside)
    centred = tl.where(inside, value - tl.sum(value) / width, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    tl.store(out + at, normal * tl.load(scale + across, inside), inside)


@triton.jit
def running_sums(x, out, width, BLOCK: tl.constexpr):
    before = 0.0
    for start in range(0, width, BLOCK):
        at = tl.program_id(0) * width + start + tl.arange(0, BLOCK)
        value = tl.load(x + at)
        tl.store(out + at, tl.cumsum(value) + before)
        before += tl.sum(value)


@triton.jit
def lion(weights, gradients, momenta, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gradient, momentum = tl.load(gradients + at, at < n), tl.load(momenta + at, at < n)
    step = tl.where(0.9 * momentum + 0.1 * gradient > 0, 1e-4, -1e-4)
    tl.store(weights + at, tl.load(weights + at, at < n) * 0.999 - step, at < n)
    tl.store(momenta + at, 0.99 * momentum + 0.01 * gradient, at < n)


@triton.jit
def gather_pages(cache, pages, scales, out, D: tl.constexpr, TOKENS: tl.constexpr):
    tokens, across = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, D)
    slots = tl.load(pages + tokens // 16) * 16 + tokens % 16
    value = tl.load(cache + slots[:, None] * D + across[None, :]).to(tl.float32) * tl.load(scales + slots)[:, None]
    tl.store(out + tokens[:, None] * D + across[None, :], value.to(tl.bfloat16))


@triton.jit
def column_moments(x, out, rows, width, BM: tl.constexpr, BN: tl.constexpr):
    across = tl.program_id(0) * BN + tl.arange(0, BN)
    sums, squares = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for start in range(0, rows, BM):
        value = tl.load(x + (start + tl.arange(0, BM))[:, None] * width + across[None, :]).to(tl.float32)
        sums, squares = sums + value, squares + value * value
    tl.store(out + across, tl.sum(sums, 0))
    tl.store(out + width + across, tl.sum(squares, 0))


@triton.jit
def distil(student, teacher, gradients, losses, n, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, n, BLOCK):
        at = tl.program_id(0) * n + first + tl.arange(0, BLOCK)
        p, q = tl.load(student + at).to(tl.float32), tl.load(teacher + at).to(tl.float32)
        mean = tl.log(0.5 * tl.exp(p) + 0.5 * tl.exp(q))
        total += tl.exp(p) * (p - mean) + tl.exp(q) * (q - mean)
        tl.store(gradients + at, 0.5 * tl.exp(p) * (p - mean))
    tl.store(losses + tl.program_id(0), tl.sum(total))


@triton.jit
def city_distances(x, y, out, n, depth, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE], tl.float32)
    for k in range(depth):
        total += tl.abs(tl.load(x + k * n + rows)[:, None] - tl.load(y + k * n + columns)[None, :])
    tl.store(out + rows[:, None] * n + columns[None, :], total)


@triton.jit
def sampled_product(q, k, places, out, DEPTH: tl.constexpr, TILE: tl.constexpr):
    tile, own, inner = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, 64)
    rows, columns = tl.load(places + 2 * tile) * TILE + own, tl.load(places + 2 * tile + 1) * TILE + own
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, DEPTH, 64):
        a = tl.load(q + rows[:, None] * DEPTH + first + inner[None, :])
        total = tl.dot(a, tl.load(k + columns[None, :] * DEPTH + first + inner[:, None]), total)
    tl.store(out + (tile * TILE + own[:, None]) * TILE + own[None, :], total)
