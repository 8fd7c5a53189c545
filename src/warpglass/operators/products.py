"""Matrix products and recurrent layers, as cuBLAS and cuDNN run them."""

from __future__ import annotations

from warpglass.operators.chip import Chip
from warpglass.operators.kernels import Kernel, Streaming, Tiled
from warpglass.operators.work import BYTES, Product, Recurrence

FAMILIES = {"fp16": "half", "bf16": "half"}
_PERSISTENT_HIDDEN = 192  # up to here, cuDNN keeps the recurrent weights in one block's registers
_RECURRENT_WORKSPACE = 16 << 20
_WORKSPACE_STATES = {1: 4, 3: 6, 4: 6}  # for each step, by the gates, as measured on an H100


def product(work: Product, chip: Chip) -> list[Kernel]:
    m, n, k, batch, size = work.m, work.n, work.k, work.batch, BYTES[work.dtype]
    family, b_bytes = FAMILIES.get(work.dtype, work.dtype), work.b_bytes or size
    written = batch * m * n * (work.out_bytes or max(2, size))
    read, flops = batch * k * (m * size + n * b_bytes) + written * work.accumulates, 2 * batch * m * n * k
    if min(m, n) <= 1 and not work.grouped and (size > 2 or work.alignment < 16):
        along = work.layout[n > 1] == "nt"[n > 1]  # whether k runs along the matrix's rows in memory
        kind = "vector product along" if along else "vector product across"
        outputs = batch * m * n
        return [Streaming(kind, read, written, outputs * k, outputs, k / max(1, 64 - outputs / 64), flops=flops)]
    tiles, older = "fine" if size <= 2 else "coarse", work.alignment < 16 and family in ("half", "tf32")
    if older:  # TMA cannot load these
        family += (" odd" if work.alignment < 4 else " unaligned") + " nt" * (work.layout == "nt")
        tiles = "coarse"
    elif family in ("tf32", "fp32"):  # wgmma cannot transpose 32-bit operands
        family += f" {work.layout if chip.spec.wgmma or family == 'fp32' else 'nt'}" + " batched" * (batch > 1)
    elif work.block_scaled and family == "fp8":
        family += " scaled" + chip.generation
    else:
        family += chip.generation + " grouped" * work.grouped
    # Persistent kernels take their tiles from a counter, which a memset clears.
    launches = 1 + (tiles == "fine" and batch * m * n > 2 * chip.sms * 128 * 128)
    shape = m, n, k, batch, chip.rate(work.dtype, older or family == "int8"), size, b_bytes, work.grouped, launches
    return [Tiled(f"product {family}", tiles, read, written, *shape, flops=flops)]


def recurrence(work: Recurrence, chip: Chip) -> list[Kernel]:
    """The inputs of all steps are multiplied at once, and then each step waits for the one before."""
    size, rows, gated = BYTES[work.dtype], work.steps * work.batch, work.gates * work.hidden
    whole = [Product(rows, gated, work.inputs, work.dtype)]
    if work.backward:
        whole += [Product(gated, width, rows, work.dtype, layout="tn") for width in (work.inputs, work.hidden)]
    kernels = [kernel for each in whole for kernel in product(each, chip)]
    gates, weights = work.batch * gated * size, gated * work.hidden
    states = _WORKSPACE_STATES[work.gates] * rows * work.hidden * size
    workspace = work.directions * (_RECURRENT_WORKSPACE + states + weights * size)
    if work.hidden <= _PERSISTENT_HIDDEN and work.dtype != "bf16":
        steps = work.steps * -(-work.batch // chip.sms)
        counts = steps * chip.sms * weights, steps * chip.sms, steps, work.batch
        kind = "recurrence persistent" + " backward" * work.backward + " spilled" * (weights > 1 << 16)
        persistent = Streaming(kind, work.steps * gates, 0, *counts, flops=2 * rows * weights, workspace=workspace)
        return [*kernels, persistent]
    shape = work.batch, gated, work.hidden, 1, chip.rate(work.dtype), size, size
    kind = f"recurrence {FAMILIES.get(work.dtype, work.dtype)}" + " backward" * work.backward
    read = weights * size * chip.missed(weights * size)
    step = Tiled(kind, "coarse", read, gates, *shape, launches=2, repeats=work.steps)
    return [*kernels, step._replace(flops=2 * work.batch * weights, workspace=workspace)]
