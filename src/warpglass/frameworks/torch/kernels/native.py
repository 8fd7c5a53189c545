"""ATen's own kernels: casts, scalars, integer division, dropout, accumulation, indexing, sorting and LU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warpglass.frameworks.torch import aliases, private
from warpglass.frameworks.torch.calls import Call, implements

HALVES = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def quickest(tensor: Tensor) -> Tensor:
    """In the type that this CPU multiplies fastest."""
    return tensor if tensor.dtype == torch.bfloat16 and private.HAS_BFLOAT16 else widened(tensor)


def widened(tensor: Any) -> Any:
    """In float32, if it is of half precision."""
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


@implements("copy", dtypes=_INTEGERS)
def _cast(call: Call, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """cvt saturates at 32 or 64 bits, and a narrower integer is cut from that."""
    if target.dtype not in _INTEGERS or not (source.is_floating_point() or source.is_complex()):
        return NotImplemented
    wide = torch.int64 if target.dtype in (torch.int64, torch.uint8, torch.uint32, torch.uint64) else torch.int32
    values, limits = source.real.double().expand_as(target), torch.iinfo(wide)
    if target.dtype == torch.uint64:
        return values.nan_to_num(2.0**63).clamp(min=0).to(torch.uint64)
    for_nan = limits.min if wide == torch.int64 or source.dtype == torch.float64 else 0
    low, high = (0, torch.iinfo(torch.uint32).max) if target.dtype == torch.uint32 else (limits.min, limits.max)
    return values.nan_to_num(for_nan).clamp(min=low).to(wide).masked_fill(values >= high, high)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.dim() == 0 and not aliases.is_alias(value))


@implements("add", "sub", "_foreach_add", "_foreach_sub", dtypes=HALVES)
def _add(call: Call, *args: Any, **kwargs: Any) -> Any:
    """A GPU keeps a scalar in float32, where the CPU first rounds it to half precision."""
    first = next(aliases.tensors_in(args))
    other = args[1][0] if isinstance(args[1], list) else args[1]
    if first.dtype not in HALVES or not (_is_scalar(args[0]) or _is_scalar(other) or kwargs.get("alpha", 1) != 1):
        return NotImplemented
    return call.in_float32()


@implements("div", "floor_divide", "remainder", "fmod", dtypes=_INTEGERS)
def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    """The CPU traps on a divisor of 0, and on the lowest integer over -1. A GPU gives all ones, and wraps."""
    family, dtype = call.signature.family, torch.result_type(a, b)
    if dtype not in _INTEGERS or (family == "div" and not rounding_mode):
        return NotImplemented
    a, b = torch.as_tensor(a).to(dtype), torch.as_tensor(b).to(dtype)
    is_zero, is_minus_one = b == 0, (b == -1) & dtype.is_signed
    if not (is_zero | is_minus_one).any():
        return NotImplemented
    safe, ones = b.masked_fill(is_zero | is_minus_one, 1), torch.full_like(a, -1, dtype=torch.int64)
    # Operands that fit 32 bits take a 32-bit division.
    ones = ones.masked_fill(a.long() >> 32 == 0, (1 << 32) - 1).to(dtype)
    if family in ("remainder", "fmod"):
        return ones.where(is_zero, getattr(torch, family)(a, safe))
    mode = rounding_mode or "floor"
    quotient = torch.div(a, safe, rounding_mode=mode)
    return (ones - ((a < 0) & (mode == "floor")).to(dtype)).where(is_zero, (-quotient).where(is_minus_one, quotient))


@implements("histc")
def _histogram(call: Call, values: Tensor, *bins: Any) -> Any:
    return NotImplemented if values.is_floating_point() else torch.histc(values.double(), *bins).to(values.dtype)


@implements("native_dropout")
def _dropout(call: Call, values: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return values, torch.ones_like(values, dtype=torch.bool)
    return _fused_dropout(call, values, 1 - p)


@implements("_fused_dropout")
def _fused_dropout(call: Call, values: Tensor, kept_share: float, generator: Any = None) -> Any:
    mask = torch.empty(values.shape, dtype=torch.bool).bernoulli_(kept_share, generator=call.generator)
    return _masked_scale(call, values, mask, 1 / kept_share if kept_share else 0), mask


@implements("_masked_scale")
def _masked_scale(call: Call, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (values * mask).mul_(scale)


@implements("log_sigmoid_forward")
def _log_sigmoid(call: Call, x: Tensor) -> Any:
    """A GPU keeps no buffer for the backward pass."""
    return [torch.nn.functional.logsigmoid(x)]


@implements("log_sigmoid_backward")
def _log_sigmoid_backward(call: Call, grad: Tensor, x: Tensor, buffer: Tensor) -> Any:
    return grad * widened(x).neg().sigmoid()


@implements(
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
    *("batch_norm_backward", "_weight_norm_interface", "_weight_norm_interface_backward"),
    *("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward"),
    *("avg_pool3d", "avg_pool2d_backward", "avg_pool3d_backward", "_adaptive_avg_pool3d", "adaptive_avg_pool3d"),
    *("max_pool2d_with_indices_backward", "col2im", "prod", "nll_loss_forward", "nll_loss2d_forward"),
    dtypes=HALVES,
)
def _in_float32(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A GPU accumulates these in float32, and the CPU in half precision. In bfloat16, ones add up to 256."""
    return call.in_float32() if x.dtype in HALVES else NotImplemented


@implements("_index_put_impl", dtypes=HALVES)
def _put(call: Call, target: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> Any:
    return call.in_float32() if accumulate and target.dtype in HALVES else NotImplemented


@implements("sort")
def _sort(call: Call, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """A GPU's sort is stable on all but the shortest rows, and programs count on that without asking."""
    return NotImplemented if stable else torch.sort(x, stable=True, dim=dim, descending=descending)


@implements("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(call: Call, table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
    """The CPU leaves out what its own backward pass can do without."""
    out, _, _, largest = torch.ops.aten._embedding_bag(table, indices, offsets, *rest)
    bags = torch.searchsorted(offsets[: len(out)].contiguous(), torch.arange(len(indices)), right=True) - 1
    if not len(out):
        return out, bags, None, largest
    is_counted = indices != call.arguments.get("padding_idx", -1)
    sizes = torch.zeros(len(call.results[2]), dtype=torch.int64).index_add_(0, bags.clamp(min=0), is_counted.long())
    return out, bags, sizes, largest


def _eliminated(matrix: Tensor) -> Tensor:
    """The LU factors without pivoting, which only a GPU has."""
    factors = matrix.clone()
    for k in range(min(matrix.shape[-2:])):
        column, row = factors[..., k + 1 :, k : k + 1], factors[..., k : k + 1, k + 1 :]
        column /= factors[..., k : k + 1, k : k + 1]
        factors[..., k + 1 :, k + 1 :] -= column * row
    return factors


@implements("linalg_lu_factor_ex")
def _packed(call: Call, matrix: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if pivot:
        return NotImplemented
    diagonal = (factors := _eliminated(matrix)).diagonal(dim1=-2, dim2=-1)
    rows = torch.arange(1, diagonal.shape[-1] + 1, dtype=torch.int32).expand(diagonal.shape)
    is_zero = diagonal == 0
    first_zero = (rows * (is_zero & (is_zero.cumsum(-1) == 1))).sum(-1, dtype=torch.int32)
    if check_errors and first_zero.any():
        raise torch.linalg.LinAlgError("torch.linalg.lu_factor_ex: a diagonal element of U is zero")
    return factors, rows, first_zero


@implements("linalg_lu")
def _unpacked(call: Call, matrix: Tensor, *, pivot: bool = True) -> Any:
    if pivot:
        return NotImplemented
    return torch.lu_unpack(_eliminated(matrix), torch.empty(0, dtype=torch.int32), unpack_pivots=False)
