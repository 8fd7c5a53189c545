"""Matrix products and convolutions, at the precision of Tensor Cores and as cuBLAS and cuDNN lay them out.

cuBLAS and a user's own kernel often agree to the bit, and tests count on it. So half-precision products are added as a
plain Tensor Core kernel adds them, except for large ones in bfloat16, where that would be far slower than the CPU's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpglass.engine.products import multiply
from warpglass.frameworks.torch import aliases, private
from warpglass.frameworks.torch.calls import Call, MissingOperatorError, implements, lays_out
from warpglass.frameworks.torch.kernels.native import quickest, widened

aten = torch.ops.aten

_ELEMENT_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_MOST_EXACT_BFLOAT16 = 1 << 27  # multiplications
_TF32_CAPABILITY = 80
_TF32_DROPPED_BITS = 13
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TENSOR_CORE_CHANNELS = 16  # with fewer inputs to a group, cuDNN's kernels are mostly plain FP32 ones


def _matmul_allows_tf32() -> bool:
    return bool(private.precision_of("cuda", "matmul") == "tf32")


def _convolution_allows_tf32() -> bool:
    return bool(torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32")


TF32_SETTINGS: dict[str, Callable[[], bool]] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation"), _matmul_allows_tf32),
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution_allows_tf32),
}


def _uses_tf32(call: Call, tensor: Tensor) -> bool:
    return call.allows_tf32 and tensor.dtype == torch.float32 and call.gpu.spec.capability >= _TF32_CAPABILITY


def _to_tf32(tensor: Tensor) -> Tensor:
    """Rounded to nearest, with ties to even, as cuBLAS does on an H100."""
    bits = tensor.view(torch.int32)
    bits = (bits >> _TF32_DROPPED_BITS).bitwise_and_(1).add_(bits).add_((1 << _TF32_DROPPED_BITS - 1) - 1)
    rounded = bits.bitwise_and_(-1 << _TF32_DROPPED_BITS).view(torch.float32)
    return rounded if tensor.sum().isfinite() else rounded.where(tensor.isfinite(), tensor)


def _product(call: Call, a: Tensor, b: Tensor, needs_float32: bool = False) -> Tensor | None:
    """In float32, or None where the CPU's own kernel is as good."""
    if _uses_tf32(call, a) and min(*a.shape[-2:], b.shape[-1]) > 1:
        return _to_tf32(a.resolve_neg()) @ _to_tf32(b.resolve_neg())
    count = a.numel() * b.shape[-1]
    if a.dtype not in _ELEMENT_TYPES or not count or (a.dtype == torch.bfloat16 and count > _MOST_EXACT_BFLOAT16):
        is_slow = a.dtype == torch.bfloat16 and not private.HAS_BFLOAT16
        return a.float() @ b.float() if needs_float32 or is_slow else None
    gpu, (left, right) = call.gpu, (each.float().reshape(-1, *each.shape[-2:]).numpy() for each in (a, b))
    sums = multiply(left, right, _ELEMENT_TYPES[a.dtype], gpu.spec.capability, gpu.numerics == "exact", gpu.threads)
    return torch.from_numpy(sums).reshape(*a.shape[:-1], b.shape[-1])


@implements("mm", "bmm", dtypes=_ELEMENT_TYPES)
def _matmul(call: Call, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    sums = _product(call, a, b, out_dtype is not None)
    return NotImplemented if sums is None else sums


@implements("addmm", "baddbmm", dtypes=_ELEMENT_TYPES)
@implements("_addmm_activation")
def _added(call: Call, addend: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, **options: Any) -> Any:
    alpha, beta = options.get("alpha", 1), options.get("beta", 1)
    has_activation = call.signature.family == "_addmm_activation"
    if (sums := _product(call, a, b, out_dtype is not None)) is None:
        if not has_activation:
            return NotImplemented
        sums = a @ b
    if alpha != 1:
        sums *= alpha
    if beta:
        sums.add_(addend, alpha=beta)
    if has_activation:
        return torch.nn.functional.gelu(sums, approximate="tanh") if options.get("use_gelu") else sums.relu_()
    return sums


@lays_out("_grouped_mm")
def _grouped_layout(a: Tensor, b: Tensor, offsets: Tensor | None = None, *_: Any) -> Tensor:
    """The meta kernel refuses types that a GPU multiplies group by group. Rows are padded to 16 bytes."""
    groups = [len(a if offsets is None else offsets)] * (a.dim() == b.dim())
    columns = b.shape[-1]
    return a.new_empty(*groups, a.shape[-2], columns + -columns % (16 // a.element_size()))[..., :columns]


@implements("_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def _scaled_groups(call: Call, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    """The offsets divide the one dimension that a matrix has for all groups: M, N, or with two matrices K."""
    given = call.arguments
    row_scales, column_scales = (next(aliases.tensors_in(given[name])) for name in ("scale_a", "scale_b"))
    if row_scales.dtype != torch.float32:
        raise MissingOperatorError(f"{call.name} with block scales")
    a, b, offsets = a.float(), b.float(), given.get("offs")
    if offsets is None:
        return a @ b * row_scales[..., None] * column_scales[:, None]
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
    if a.dim() == b.dim():
        sums = torch.stack([a[:, k] @ b[k] for k in groups])
        return sums * row_scales.view(len(groups), -1, 1) * column_scales.view(len(groups), 1, -1)
    result = torch.zeros(a.shape[-2], b.shape[-1], dtype=torch.float32)
    for index, part in enumerate(groups):
        if a.dim() == 2:
            result[part] = a[part] @ b[index] * row_scales[part, None] * column_scales[index]
        else:
            result[:, part] = a[index] @ b[:, part] * row_scales[index, :, None] * column_scales[part]
    return result


def _formatted(result: Tensor | None, *operands: Tensor) -> Tensor | None:
    """cuDNN keeps channels last if either operand has them so."""
    if result is None:
        return None
    last = _CHANNELS_LAST.get(result.dim())
    is_last = last and any(private.memory_format_of(each) == last for each in operands)
    return torch.empty_like(result, memory_format=last if is_last else torch.contiguous_format)


@lays_out("convolution", "_convolution")
def _convolution_layout(x: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
    return _formatted(aten.convolution(x, weight, *rest[:7]), x, weight)


@lays_out("convolution_backward")
def _convolution_backward_layouts(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    dx, dweight, dbias = aten.convolution_backward(grad, x, weight, *rest)
    results = _formatted(dx, x, weight), _formatted(dweight, x, weight), dbias
    return [result if is_wanted else None for result, is_wanted in zip(results, rest[-1], strict=True)]


def _operands(call: Call, weight: Tensor, *tensors: Tensor | None) -> list[Any]:
    if weight.dtype in _ELEMENT_TYPES:
        return [each if each is None else quickest(each) for each in (weight, *tensors)]
    if _uses_tf32(call, weight) and weight.shape[1] >= _TENSOR_CORE_CHANNELS:
        return [each if each is None or each.dim() == 1 else _to_tf32(each) for each in (weight, *tensors)]
    return [weight, *tensors]


@implements("convolution", "_convolution")
def _convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    weight, x, bias = _operands(call, weight, x, bias)
    return aten.convolution(x, weight, bias, *rest[:6])


@implements("convolution_backward")
def _convolution_backward(call: Call, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    rounded_weight, rounded_x, rounded_grad = _operands(call, weight, x, grad)
    *results, dbias = aten.convolution_backward(rounded_grad, rounded_x, rounded_weight, *rest)
    if dbias is not None and rounded_grad is not grad:
        dbias = grad.sum([0, *range(2, grad.dim())], dtype=torch.float32)
    return [*results, dbias]


@implements(
    *("_conv_depthwise2d", "conv_depthwise3d", "cudnn_convolution", "cudnn_convolution_transpose"),
    *("cudnn_convolution_relu", "cudnn_convolution_add_relu"),
)
def _of_a_back_end(call: Call, x: Tensor, weight: Tensor, *_: Any) -> Any:
    given = call.arguments.get
    shape = given("stride"), given("padding"), given("dilation"), "transpose" in call.name, given("output_padding", [0])
    out = _convolution(call, x, weight, given("bias"), *shape, given("groups", x.shape[1]))
    if (addend := given("z")) is not None:
        out += addend * (1 if given("alpha") is None else given("alpha"))
    return out.relu_() if "relu" in call.name else out


@lays_out("cudnn_grid_sampler")
def _sampled_layout(x: Tensor, grid: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], *grid.shape[1:3])


@implements("cudnn_grid_sampler")
def _sampled(call: Call, x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(widened(x), widened(grid), 0, 0, True)


@lays_out("cudnn_grid_sampler_backward")
def _sampled_gradient_layouts(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return x.contiguous(), grid.contiguous()


@implements("cudnn_grid_sampler_backward")
def _sampled_backward(call: Call, x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(*map(widened, (grad, x, grid)), 0, 0, True, [True, True])
