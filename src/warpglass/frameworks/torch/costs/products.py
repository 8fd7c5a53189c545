"""Operators that run on cuBLAS, cuDNN and the fused attention kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod
from typing import Any

import torch

from warpglass.frameworks.torch.costs.call import Call, Tensor, describes, is_channels_last, size_of
from warpglass.frameworks.torch.costs.native import contiguous, loop, reduction
from warpglass.operators import Attention, Convolution, Norm, Pointwise, Product, Recurrence, Work

_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8", torch.float4_e2m1fn_x2: "fp4"}


def _dtype(tensor: Tensor, flags: Any = torch.backends.cuda.matmul) -> str:
    """What is multiplied. `flags` are torch's for that kind of operator."""
    by_size = {1: "fp8", 8: "fp64"}.get(tensor.element_size() // (2 if tensor.is_complex() else 1))
    return _TYPES.get(tensor.dtype) or by_size or ("tf32" if flags.fp32_precision == "tf32" else "fp32")


def _matrix(tensor: Tensor) -> tuple[str, int] | None:
    """Its layout and pitch in bytes, if cuBLAS can take it as it is."""
    (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return "n", (down if rows > 1 else columns) * tensor.element_size()
    return ("t", across * tensor.element_size()) if (down == 1 or rows == 1) and across >= rows else None


@describes("mm addmm bmm baddbmm addbmm _addmm_activation addmv dot vdot _int_mm _scaled_mm _scaled_mm_v2")
def _product(call: Call) -> Iterator[Work]:
    a, b, out = call["mat1 batch1 mat self"], call["mat2 batch2 vec tensor other"], call.outputs[0]
    added = call["self"] if call["beta"] else None
    a, b = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    yield from contiguous(*(each for each in (a, b) if not _matrix(each)))
    (left, a_pitch), (right, b_pitch) = (_matrix(t) or ("n", t.shape[-1] * t.element_size()) for t in (a, b))
    (m, k), n, dtype = a.shape[-2:], b.shape[-1], _dtype(a)
    # A bias is added in the epilogue. Anything else is copied into the result first.
    accumulates = added is not None and not (added.dim() == 1 and out.dim() == 2 and min(n, k) > 1)
    if accumulates and not call.in_place:
        yield loop([added], [out])
    alignment = gcd(16, a_pitch, b_pitch, n * out.element_size() * (min(m, n) > 1))
    depth = max(k, 1) * (2 if dtype == "fp4" else 4 if a.is_complex() else 1)
    scaled = any(scale.numel() > max(m, n) for scale in call.inputs[2:] if "scaled" in call.name)
    work = Product(m, n, depth, dtype, prod(a.shape[:-2]), out_bytes=out.element_size(), block_scaled=scaled)
    yield replace(work, accumulates=accumulates, layout=left + right, alignment=alignment)


@describes("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _grouped_product(call: Call) -> Iterator[Work]:
    """The offsets divide the one axis that has no batch of its own."""
    a, b = call["self"], call["mat2"]
    groups = len(a if call["offs"] is None else call["offs"])
    (m, k), n = a.shape[-2:], b.shape[-1]
    divided = {(2, 3): (m / groups, n, k), (3, 2): (m, n / groups, k), (2, 2): (m, n, k / groups)}
    m, n, k = divided.get((a.dim(), b.dim()), (m, n, k))
    yield Product(m, max(1, round(n)), max(1, round(k)), _dtype(a), groups, grouped=True)


@describes("_weight_int4pack_mm _weight_int8pack_mm")
def _widened_product(call: Call) -> Iterator[Work]:
    (m, k), n = call["self"].shape, call.outputs[0].shape[1]
    yield Product(m, n, k, _dtype(call["self"]), b_bytes=size_of(*call.inputs[1:]) / (n * k))


@describes("convolution _convolution convolution_backward cudnn_convolution cudnn_convolution_transpose")
@describes("cudnn_convolution_relu cudnn_convolution_add_relu")
def _convolution(call: Call) -> Iterator[Work]:
    x, weight, y = call["input self"], call["weight"], call["grad_output"] if call.backward else call.outputs[0]
    rank, last = weight.dim() - 2, is_channels_last(x) or is_channels_last(weight)
    yield from contiguous(x, *[y] * call.backward, channels_last=last)
    wanted = [call["output_mask"][0], call["output_mask"][1]] if call.backward else [True]
    first, (big, small) = "data" if call.backward else "forward", (x, y)
    if call["transposed"] or call.name.endswith("transpose"):
        first, big, small = "forward" if call.backward else "data", y, x
    stride = prod(call["stride"]) if len(call["stride"]) == rank else call["stride"][0] ** rank
    shape = len(x), big.shape[1], small.shape[1], prod(big.shape[2:]), prod(small.shape[2:]), prod(weight.shape[2:])
    passes: Any = [direction for direction, on in zip((first, "weight"), wanted, strict=False) if on and x.numel()]
    for direction in passes:
        yield Convolution(direction, *shape, stride, call["groups"], _dtype(x, torch.backends.cudnn.conv), last, rank)
    own_kernel = call["groups"] == x.shape[1] > 1 and not last and big is x  # ATen's depthwise kernel adds the bias
    if call["bias"] is not None and not own_kernel and call.name.endswith("convolution"):
        yield loop([y, call["bias"].view(-1, *[1] * rank)], [y])
    if call.backward and call["output_mask"][2]:
        yield reduction(y, [0, *range(2, y.dim())])


@describes("_cudnn_rnn _cudnn_rnn_backward")
def _recurrence(call: Call) -> Iterator[Work]:
    x, hidden, directions = call["input"], call["hidden_size"], 1 + call["bidirectional"]
    batch, gates = call["hx"].shape[1], (1, 1, 4, 3)[call["mode"]]
    steps, dtype = len(call["batch_sizes"]) or x.numel() // x.shape[-1] // batch, _dtype(x, torch.backends.cudnn.rnn)
    for layer in range(call["num_layers"]):
        inputs = hidden * directions if layer else x.shape[-1]
        yield from [Recurrence(steps, batch, inputs, hidden, gates, dtype, call.backward, directions)] * directions


_ATTENTIONS = "_scaled_dot_product_{0}_attention _scaled_dot_product_{0}_attention_backward"
_ATTENTIONS += " _{0}_attention_forward _{0}_attention_backward"


@describes(" ".join(_ATTENTIONS.format(library) for library in ("cudnn", "flash", "efficient")))
def _attention(call: Call) -> Iterator[Work]:
    library: Any = call.name.partition("_attention")[0].rpartition("_")[2]
    q, k, v = call["query"], call["key"], call["value"]
    if q.dim() == 3:  # sequences end to end, taken to be of one length
        batch = len(call["cum_seq_q"]) - 1
        (heads, kv_heads), (queries, keys) = (q.shape[1], k.shape[1]), (len(q) / batch, len(k) / batch)
    else:
        axis = 1 if call.name.startswith(("_scaled", "_cudnn")) else 2
        batch, heads, kv_heads = len(q), q.shape[axis], k.shape[axis]
        queries, keys = q.shape[3 - axis], k.shape[3 - axis]
    causal = bool(call["is_causal custom_mask_type"])
    if causal and call.name.startswith("_scaled"):
        keys = min(keys, queries)
    window, bias = call["window_size_left window_size"], call["attn_bias bias"]
    yield replace(
        Attention(batch, heads, kv_heads, queries, keys, q.shape[-1], v.shape[-1], _dtype(q)),
        causal=causal,
        window=window + 1 if window and window > 0 else None,
        mask=None if bias is None else "scores" if bias.shape[-2] > 1 and bias.stride(-2) else "keys",
        dropout=bool(call["dropout_p"]),
        backward=call.backward,
        library=library,
    )


@describes("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _encoder(call: Call) -> Iterator[Work]:
    x, width, heads = call.inputs[0], call["embed_dim"], call["num_head num_heads"]
    rows, size, dtype = x.numel() // width, x.element_size(), _dtype(x)
    length, library = rows // len(x), "cudnn" if size == 2 else "efficient"
    yield from (Product(rows, 3 * width, width, dtype), Product(rows, width, width, dtype))
    yield Attention(len(x), heads, heads, length, length, width // heads, dtype=dtype, library=library)  # type: ignore[arg-type]
    if call["ffn_weight_1"] is not None:
        hidden = len(call["ffn_weight_1"])
        yield from (Product(rows, hidden, width, dtype), Product(rows, width, hidden, dtype))
        yield from [Pointwise(x.numel(), 2 * size_of(x), size_of(x)), Norm(rows, width, 1, size)] * 2
