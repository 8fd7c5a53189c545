"""Normalisations and softmax. A GPU keeps their statistics, and adds their gradients, in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warpglass.frameworks.torch import private
from warpglass.frameworks.torch.calls import Call, implements, lays_out
from warpglass.frameworks.torch.kernels.native import HALVES, widened

aten = torch.ops.aten


@implements("_softmax", "_log_softmax", dtypes=HALVES)
def _softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return getattr(aten, call.signature.family)(x.float(), dim, False) if half_to_float else NotImplemented


@implements("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(call: Call, grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if dtype == grad.dtype == out.dtype:
        return NotImplemented
    return getattr(aten, call.signature.family)(grad, out.to(grad.dtype), dim, grad.dtype)


@implements("native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit.default")
def _batch_norm(
    call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None,
    is_training: bool, momentum: float, eps: float,
) -> Any:  # fmt: skip
    """Outside training, a GPU gives the running statistics where the CPU gives none."""
    running = [widened(mean), widened(variance)]
    out, *saved = aten.native_batch_norm(x, widened(weight), widened(bias), *running, is_training, momentum, eps)
    for kept, updated in zip((mean, variance), running, strict=True):
        if kept is not None and updated is not kept and is_training:
            kept.copy_(updated)
    if not is_training and running[1] is not None:
        saved = [running[0], (running[1] + eps).rsqrt()]
    return [out, *saved]


@implements("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    return _batch_norm(call, x, weight, bias, None, None, *rest)


@implements("_batch_norm_with_update")
def _batch_norm_with_update(call: Call, *args: Any) -> Any:
    return _batch_norm(call, *args[:5], True, *args[5:])


@lays_out("cudnn_batch_norm")
def _cudnn_layouts(x: Tensor, weight: Tensor, bias: Any, mean: Any, variance: Any, is_training: bool, *_: Any) -> Any:
    saved = weight.new_empty(x.shape[1] * is_training)
    return _like(x), saved, saved, x.new_empty(0, dtype=torch.uint8)


@lays_out("cudnn_batch_norm_backward")
def _cudnn_backward_layouts(x: Tensor, grad: Tensor, weight: Tensor, *_: Any) -> Any:
    return _like(x), weight.contiguous(), weight.contiguous()


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=private.memory_format_of(x))


@implements("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(call: Call, x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> Any:
    *statistics, eps, _ = rest
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


@implements("_fused_rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    x = widened(x)
    mean = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    inverse = (mean + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x * inverse if weight is None else (x * inverse).mul_(weight), inverse


@implements("_fused_rms_norm_backward")
def _rms_norm_backward(
    call: Call, grad: Tensor, x: Tensor, shape: list[int], inverse: Tensor, weight: Tensor | None, wanted: list[bool]
) -> Any:
    inverse = inverse.reshape(*x.shape[: x.dim() - len(shape)], *[1] * len(shape))
    normed, grad = x * inverse, grad.to(inverse.dtype)
    scaled = grad if weight is None else grad * weight
    dx = (scaled - normed * (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)) * inverse
    return dx, (grad * normed).reshape(-1, *shape).sum(0)


def _per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [each.reshape(-1, *[1] * (x.dim() - 2)) for each in vectors]


def _beside_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


@implements("batch_norm_stats")
def _statistics(call: Call, x: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(widened(x), _beside_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@implements("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def _gathered_statistics(
    call: Call, x: Tensor, means: Tensor, inverses: Tensor, running_mean: Tensor | None,
    running_variance: Tensor | None, momentum: float, eps: float, counts: Any,
) -> Any:  # fmt: skip
    counts = torch.as_tensor(counts, dtype=means.dtype).expand(len(means))[:, None]
    total, mean = counts.sum(), (means * counts).sum(0) / counts.sum()
    variance = ((inverses.pow(-2) - eps + (means - mean).square()) * counts).where(counts > 0, 0).sum(0) / total
    for running, value in (running_mean, mean), (running_variance, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@implements("batch_norm_elemt")
def _normalised(
    call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor, eps: float
) -> Any:
    mean, scale = _per_channel(x, mean, inverse if weight is None else inverse * weight)
    return (x - mean) * scale + (0 if bias is None else _per_channel(x, bias)[0])


@implements("batch_norm_backward_reduce")
def _gradient_sums(call: Call, grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *_: Any) -> Any:
    axes = _beside_channels(x)
    plain, weighted = grad.sum(axes, dtype=mean.dtype), (grad * (x - _per_channel(x, mean)[0])).sum(axes)
    return plain, weighted, weighted * inverse, plain


@implements("batch_norm_backward_elemt")
def _input_gradient(
    call: Call, grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, plain: Tensor,
    weighted: Tensor, counts: Tensor,
) -> Any:  # fmt: skip
    scale, total = inverse if weight is None else inverse * weight, counts.sum()
    mean, scale, shift, slope = _per_channel(x, mean, scale, plain / total, inverse.square() * weighted / total)
    return (grad - shift - (x - mean) * slope) * scale
