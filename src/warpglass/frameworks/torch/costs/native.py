"""ATen's own kernels: TensorIterator's loops, copies, the optimisers' lists of tensors, and operators along axes, over
windows and at indices. Indices are taken to be spread evenly over their table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from warpglass.frameworks.torch.costs.call import (
    Call,
    Description,
    Tensor,
    around,
    describes,
    is_channels_last,
    size_of,
    tensors,
)
from warpglass.operators import (
    Copy,
    Indexing,
    Norm,
    Optimiser,
    Pointwise,
    Pooling,
    Reduction,
    Scan,
    Softmax,
    Sort,
    Work,
)

_UNTAGGED = re.compile(
    r"(elu|glu|hard\w+|leaky_relu|log_sigmoid|mish|soft(plus|shrink)|_prelu_kernel|native_dropout|huber_loss|mse_loss"
    r"|smooth_l1_loss|binary_cross_entropy|floor_divide|complex|polar|_masked_scale|masked_fill)(_forward|_backward)?"
)
_POOLINGS = {"adaptive": "adaptive", "max": "max", "avg": "average", "nearest": "nearest"}
_MASKING = re.compile(r"where|masked|dropout")
_MEDIUM = re.compile(r"silu|sigmoid$|tanh$|exp|sqrt|div|reciprocal|elu(?<![rg]elu)(?<!_relu)|glu|dropout$|swish")
_HEAVY = re.compile(r"gelu|mish|softplus|log|^a?(sin|cos|tan)$|erf|gamma|special|remainder|fmod|entropy|polar")


def description_of(call: Call) -> Description | None:
    if call.name.startswith("_foreach_"):
        return _foreach
    overloads = getattr(torch.ops.aten, call.name, call.op.overloadpacket)
    tagged = any(torch.Tag.pointwise in getattr(overloads, name).tags for name in overloads.overloads())
    return _pointwise if tagged or _UNTAGGED.fullmatch(call.name) else None


def loop(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], arithmetic: Any = "light", promotes: bool = True
) -> Pointwise:
    """The kernel that walks through the first output in its memory's order. Unless it `promotes`, masks stay."""
    out, operands = outputs[0], [*outputs, *inputs]
    order = sorted((axis for axis in range(-out.dim(), 0) if out.shape[axis] > 1), key=out.stride)
    steps = [[t.stride(a) if t.dim() >= -a and t.shape[a] > 1 else 0 for a in order] for t in operands]
    sizes = [out.shape[axis] for axis in order]
    axes = 1 + sum(any(step[i] * sizes[i] != step[i + 1] for step in steps) for i in range(len(order) - 1))
    types = {tensor.dtype for tensor in operands if tensor.dtype != torch.bool or (promotes and tensor is not out)}
    narrows = len(inputs) == 1 and inputs[0].dtype == torch.float32 and out.dtype in (torch.bfloat16, torch.float16)
    pattern: Any = "casting" if len(types) > 1 and not narrows else "vectorised"
    if order and (axes > 1 or any(step[0] != 1 for step in steps)):
        pattern = "strided casting" if len(types) > 1 else "strided"
    transposed = max((prod(sizes[: step.index(1)]) for step in steps if 1 in step and step[0] > 4), default=0)
    # A sector is fetched whole, though only some of its elements are wanted.
    read = sum(
        size_of(t) * min(min(filter(None, s), default=1), 32 // t.element_size())
        for t, s in zip(inputs, steps[len(outputs) :], strict=True)
    )
    return Pointwise(out.numel(), read, size_of(*outputs), pattern, arithmetic, axes, transposed)


def contiguous(*given: Tensor, channels_last: bool = False) -> Iterator[Pointwise]:
    """The copies that an operator makes of inputs whose layout its kernel cannot take."""
    for tensor in given:
        wanted = tensor.movedim(1, -1) if channels_last and tensor.dim() > 2 else tensor
        if not wanted.is_contiguous():
            copy = torch.empty(wanted.shape, dtype=wanted.dtype, device="meta")
            yield replace(loop([wanted], [copy]), temporary=True)


def filling(tensor: Tensor) -> Pointwise:
    return loop([], [tensor])


def _pointwise(call: Call) -> Iterator[Work]:
    name, out = call.name, call.outputs[0]
    is_low_power = isinstance(call["exponent"], int | float) and call["exponent"] in (2, 3)
    heavy = (name == "pow" and not is_low_power) or _HEAVY.search(name.replace("logical", ""))
    arithmetic = "heavy" if heavy else "medium" if _MEDIUM.search(name) else "light"
    if name == "div" and len(call.inputs) == 1:  # it multiplies by the reciprocal
        arithmetic = "light"
    if name == "masked_fill" and not call.in_place:
        yield Copy(size_of(out))
    if call["reduction"] and not call.backward:
        each = max(call.inputs, key=torch.numel)
        yield replace(loop(call.inputs, [each], arithmetic), temporary=True)
        yield Reduction(1, each.numel(), 1, each.element_size())
    else:
        outputs = [tensor for tensor in call.outputs if tensor.numel()]
        work = loop(call.inputs, outputs, arithmetic, not _MASKING.search(name))
        yield replace(work, pattern="random") if name == "native_dropout" else work


@describes("copy")
def _copy(call: Call) -> Iterator[Work]:
    work = loop(list(tensors(call["src"])), call.outputs)
    is_memcpy = work.read and work.pattern == "vectorised" and call["src"].dtype == call["self"].dtype
    yield Copy(int(work.written)) if is_memcpy else work


@describes("fill zero arange linspace logspace range eye")
def _fill(call: Call) -> Iterator[Work]:
    yield filling(call.outputs[0])


@describes("normal uniform bernoulli random exponential geometric cauchy log_normal")
def _random(call: Call) -> Iterator[Work]:
    simple = call.name in ("uniform", "bernoulli", "random")
    yield replace(filling(call.outputs[0]), pattern="random", arithmetic="light" if simple else "heavy")


@describes("cat _chunk_cat split_with_sizes_copy")
def _cat(call: Call) -> Iterator[Work]:
    out = call.outputs[0]
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    dense = all(t.dim() != out.dim() or t.permute(order).is_contiguous() for t in call.inputs)
    joined = (call["dim"] or 0) % out.dim()
    runs = [t.shape[joined] * out.stride(joined) * t.element_size() for t in call.inputs if t.dim() == out.dim()]
    pattern: Any = "cat" if dense else "cat strided"
    arithmetic: Any = "heavy" if min(runs, default=32) < 32 else "medium" if any(run % 16 for run in runs) else "light"
    count = sum(map(torch.numel, call.outputs))
    yield Pointwise(count, size_of(*call.inputs), size_of(*call.outputs), pattern, arithmetic, out.dim())


def _at_each_rank(names: str) -> str:
    """In one, two and three dimensions, with the backward passes."""
    return " ".join(name.format(rank) + end for name in names.split() for rank in "123" for end in ("", "_backward"))


@describes("tril triu flip roll im2col col2im channel_shuffle repeat_interleave unfold_backward")
@describes(_at_each_rank("reflection_pad{}d replication_pad{}d"))
def _rearrangement(call: Call) -> Iterator[Work]:
    out = call.outputs[0]
    arithmetic: Any = "heavy" if call.backward else "light" if call.name in ("tril", "triu") else "medium"
    moving = Pointwise(out.numel(), size_of(call.inputs[0]), size_of(out), "moving", arithmetic)
    yield from [moving] * (len(call["shifts"]) if call.name == "roll" else 1)


def _foreach(call: Call) -> Iterator[Work]:
    lists = [value for value in call.arguments.values() if isinstance(value, list | tuple) and list(tensors(value))]
    if not lists:
        return
    sizes, reduces = [each[0].element_size() for each in lists], call.name.endswith(("norm", "max"))
    arithmetic: Any = "medium" if _MEDIUM.search(call.name) or _HEAVY.search(call.name) else "light"
    # Optimisers give addcmul the same gradients twice.
    read = sum(sizes[call.name.endswith(("copy", "zero", "addcmul")) :])
    lengths, count = tuple(map(torch.numel, lists[0])), len(lists) + (not call.in_place and not reduces)
    yield Optimiser(lengths, sizes[0], read, 0 if reduces else sizes[0], count, arithmetic)
    if reduces:
        yield from [Pointwise(len(lengths), 4 * len(lengths), 4 * len(lengths))] * 2


@describes("_fused_adam _fused_adamw _fused_adagrad _fused_sgd _amp_foreach_non_finite_check_and_unscale")
def _fused_optimiser(call: Call) -> Iterator[Work]:
    names = "self grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_sums momentum_buffer_list"
    sizes = {name: call[name][0].element_size() for name in names.split() if call[name]}
    read, lengths = sum(sizes.values()), tuple(map(torch.numel, call["self"]))
    arithmetic: Any = "adam" if "ada" in call.name else "light"
    yield Optimiser(lengths, sizes["self"], read, read - sizes.get("grads", 0), len(sizes), arithmetic)


def reduction(x: Tensor, dims: Any, state: Any = "value") -> Reduction:
    """What counts is which axes lie inside the fastest reduced one in memory."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    reduced = [axis % x.dim() for axis in dims if x.dim() and x.shape[axis] > 1]
    length, fastest = prod(x.shape[axis] for axis in reduced), min(map(x.stride, reduced), default=0)
    inner = prod(x.shape[axis] for axis in range(x.dim()) if axis not in reduced and x.stride(axis) < fastest)
    spanned = sum(x.stride(axis) * (x.shape[axis] - 1) for axis in reduced)
    return Reduction(x.numel() // (length * inner), length, inner, x.element_size(), state, spanned >= length * inner)


@describes("sum nansum mean prod amax amin aminmax all _is_all_true any norm linalg_vector_norm count_nonzero")
@describes("max min argmax argmin var std var_mean std_mean")
def _reduction(call: Call) -> Iterator[Work]:
    if call["other"] is not None:
        yield loop(call.inputs, call.outputs)
    elif call["self"].numel():
        indexed = call.name.startswith("arg") or (call.name in ("max", "min") and len(call.outputs) > 1)
        state = "index" if indexed else "moments" if call.name.startswith(("var", "std")) else "value"
        yield reduction(call["self"], call["dim"], state)


@describes("cumsum cumprod _logcumsumexp _cummax_helper _cummin_helper")
def _scan(call: Call) -> Iterator[Work]:
    x = call["self"]
    yield from contiguous(x)
    yield Scan(*around(call.outputs[0], call["dim"]), call["dim"] in (-1, x.dim() - 1))


@describes("sort topk kthvalue median nanmedian mode")
def _sort(call: Call) -> Iterator[Work]:
    x, selects = call["self"], call.name not in ("sort", "mode")
    outer, length, inner, size = (1, x.numel(), 1, x.element_size()) if call["dim"] is None else around(x, call["dim"])
    yield Sort(outer, length, inner, size, top=(call["k"] if call.name == "topk" else 1) if selects else None)


@describes("_unique _unique2 unique_dim randperm")
def _unique(call: Call) -> Iterator[Work]:
    x = (call.inputs or call.outputs)[0]
    yield from (Sort(1, x.numel(), 1, x.element_size()), Scan(1, x.numel(), 1, x.element_size()))


@describes("_softmax _log_softmax _masked_softmax")
@describes("_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward")
def _softmax(call: Call) -> Iterator[Work]:
    x = call.inputs[0]
    if call.name == "_softmax_backward_data":
        yield replace(loop(call.inputs, call.inputs[1:]), temporary=True)
    else:
        yield from contiguous(x)
    yield Softmax(*around(x, -1 if call["dim"] is None else call["dim"]), call.outputs[0].element_size(), call.backward)


@describes("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _row_norm(call: Call) -> Iterator[Work]:
    x, length = call["input"], prod(call["normalized_shape"])
    yield from contiguous(*call.inputs[: 1 + call.backward])
    weighted = call.backward and call["output_mask"][1]
    kind: Any = "rms" if "rms" in call.name else "layer"
    yield Norm(x.numel() // length, length, 1, x.element_size(), kind, call.backward, training=weighted)


@describes("native_group_norm native_group_norm_backward")
def _group_norm(call: Call) -> Iterator[Work]:
    yield Norm(call["N"], call["C"], call["HxW"], call["input"].element_size(), "group", call.backward, call["group"])


@describes("native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward")
@describes("_native_batch_norm_legit _batch_norm_with_update batch_norm_backward")
@describes("batch_norm_elemt batch_norm_backward_elemt")
def _batch_norm(call: Call) -> Iterator[Work]:
    x = call["input"]
    outer, channels, inner, size = around(x, 1)
    if is_channels_last(x):
        outer, inner = outer * inner, 1
    training = call["training train update"] is not False and "elemt" not in call.name
    kind: Any = "cudnn batch" if "cudnn" in call.name else "batch"
    yield Norm(outer, channels, inner, size, kind, call.backward, training=training)


@describes("batch_norm_stats batch_norm_backward_reduce")
def _batch_moments(call: Call) -> Iterator[Work]:
    x = call["input"]
    yield from [reduction(x, [0, *range(2, x.dim())], "moments")] * (1 + call.backward)


@describes(_at_each_rank("max_pool{}d_with_indices avg_pool{}d grid_sampler_{}d"))
@describes(_at_each_rank("_adaptive_avg_pool{}d adaptive_avg_pool{}d adaptive_max_pool{}d"))
@describes(_at_each_rank("upsample_nearest{}d _upsample_nearest_exact{}d upsample_linear{}d upsample_trilinear{}d"))
@describes(_at_each_rank("upsample_bilinear{}d upsample_bicubic{}d _upsample_bilinear{}d_aa _upsample_bicubic{}d_aa"))
def _pooling(call: Call) -> Iterator[Work]:
    name, (before, after) = call.name, (call.inputs[0], call.outputs[0])[:: -1 if call.backward else 1]
    rank = int(next(letter for letter in name if letter.isdigit()))
    kind: Any = next((kind for word, kind in _POOLINGS.items() if word in name), "linear")
    window = {"nearest": 1, "linear": (4 if "cubic" in name else 2) ** rank}.get(kind, before.numel() / after.numel())
    if taps := call["kernel_size"]:
        window = prod(taps) if len(taps) == rank else taps[0] ** rank
    last = is_channels_last(before)
    if last and rank == 3 and kind != "max":
        yield from contiguous(call.inputs[0])
    planes, shape = prod(after.shape[:-rank]), tuple(after.shape[-rank:])
    yield Pooling(kind, planes, before.numel(), shape, max(1, window), after.element_size(), call.backward, last)


def _between(kind: Any, count: int, table: Tensor, width: int) -> Indexing:
    """`count` elements move, in runs of `width`."""
    width, size = max(width, 1), table.element_size()
    if kind == "gather" and width * size % 16 == 0 and table.is_contiguous():
        kind = "rows"
    return Indexing(kind, count // width, width, table.numel() // width, size)


def _run(call: Call) -> int:
    """How many neighbouring elements one index stands for."""
    table = call["self"]
    if call["indices"] is not None:
        return prod(table.shape[sum(each.dim() if _is_mask(each) else 1 for each in call["indices"]) :])
    index, dim = call["index"], (call["dim"] or 0) % max(table.dim(), 1)
    if call.name.startswith("index"):
        return prod(table.shape[dim + 1 :])
    return int(index.shape[-1]) if index.dim() > dim + 1 and index.stride(-1) == 0 else 1


def _is_mask(index: Tensor) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _nonzero(mask: Tensor) -> list[Work]:
    count = mask.numel()
    return [Scan(1, count, 1, mask.element_size())] * 2 + [Pointwise(count // 2, 4 * count, 4 * count * mask.dim())]


@describes("nonzero masked_select masked_scatter")
def _masked(call: Call) -> Iterator[Work]:
    yield from _nonzero(call["mask self"])


@describes("index index_select gather take")
def _gather(call: Call) -> Iterator[Work]:
    for mask in filter(_is_mask, call["indices"] or ()):
        yield from _nonzero(mask)
    yield _between("gather", call.outputs[0].numel(), call["self"], _run(call))


@describes("scatter scatter_add scatter_reduce index_add index_reduce index_copy index_fill put")
def _scatter(call: Call) -> Iterator[Work]:
    table, index = call["self"], call["index"]
    if not call.in_place:
        yield Copy(size_of(call.outputs[0]))
    by_slices = call.name.startswith("index")
    count = index.numel() * (table.numel() // table.shape[call["dim"]] if by_slices and table.dim() else 1)
    adds = call.name.endswith(("add", "reduce")) or call["reduce"] or call["accumulate"]
    if count:
        yield _between(("index add" if by_slices else "add") if adds else "scatter", count, table, _run(call))


@describes("_index_put_impl")
def _index_put(call: Call) -> Iterator[Work]:
    table, indices, width = call["self"], call["indices"], _run(call)
    given = [each for each in indices if each is not None]
    if masks := list(filter(_is_mask, given)):
        yield from _nonzero(masks[0])
    chosen = masks[0].numel() // 2 if masks else prod(torch.broadcast_shapes(*(each.shape for each in given)))
    count = chosen * width * prod(n for n, each in zip(table.shape, indices, strict=False) if each is None)
    if count:
        yield _between("sorted add" if call["accumulate"] else "scatter", count, table, width)


@describes("bincount histc")
def _histogram(call: Call) -> Iterator[Work]:
    yield from (filling(call.outputs[0]), _between("add", call["self"].numel(), call.outputs[0], 1))


@describes("embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward")
def _embedding_backward(call: Call) -> Iterator[Work]:
    gradient, table, bagged = call.inputs[0], call.outputs[0], "bag" in call.name
    yield from contiguous(gradient)
    yield filling(table)
    if count := call["indices"].numel():
        shape = count, table.shape[1], len(table), table.element_size(), len(gradient) * bagged
        yield Indexing("bag add" if bagged else "embedding add", *shape)


@describes("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(call: Call) -> Iterator[Work]:
    table, count = call["weight"], call["indices"].numel()
    yield Indexing("bag", count, table.shape[1], len(table), table.element_size(), len(call.outputs[0]))


@describes("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def _loss(call: Call) -> Iterator[Work]:
    if call.backward:
        yield filling(call.outputs[0])
    serial = call["reduction"] and "2d" not in call.name
    yield _between("loss" if serial else "gather", call["target"].numel(), call["self"], 1)
