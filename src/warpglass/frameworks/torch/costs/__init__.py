"""What a call of one of ATen's CUDA kernels asks of the GPU and of the host. No values are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpglass.frameworks.torch.costs import native, products  # noqa: F401  (they fill the table)
from warpglass.frameworks.torch.costs.call import DESCRIPTIONS, Call, name_of, size_of
from warpglass.hardware.operators import library_figures
from warpglass.hardware.spec import GpuSpec
from warpglass.operators import Pointwise, Roofline, Work, cost

_FACTORISATIONS = {
    "svd": 21,
    "eig": 9,
    "_inv": 2,
    "qr": 4 / 3,
    "solve": 1,
    "linalg_lu": 2 / 3,
    "det": 2 / 3,
    "cholesky": 1 / 3,
}


def describe(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Any) -> tuple[Work, ...]:
    """The work in the order in which it runs."""
    call = Call(op, args, kwargs, outputs)
    if not any(tensor.numel() for tensor in call.outputs):
        return ()
    if any(not tensor.numel() for tensor in args[:3] if isinstance(tensor, torch.Tensor)):
        return (native.filling(max(call.outputs, key=torch.numel)),)
    if description := DESCRIPTIONS.get(call.name) or native.description_of(call):
        return tuple(description(call))
    return (Roofline(size_of(*call.inputs), size_of(*call.outputs), *_arithmetic(call)),)


def _arithmetic(call: Call) -> tuple[float, str]:
    """The textbook's count of operations for a factorisation, and its type."""
    factor = next((count for word, count in _FACTORISATIONS.items() if word in call.name), 0)
    matrix = max(call.inputs or call.outputs, key=torch.numel)
    flops = factor * matrix.numel() * min(matrix.shape[-2:], default=0)
    return flops, "fp64" if matrix.dtype in (torch.float64, torch.complex128) else "fp32"


def host_us(op: Any, args: Sequence[Any] = ()) -> tuple[float, float]:
    """The host's time for a call, outside and inside the backward pass, with the modules, views and autograd nodes that
    come with one in a real model."""
    figures, name = library_figures()["torch_host_us"], name_of(op)
    own = next((us for word, us in figures["calls"].items() if word in name), figures["call"])
    listed = len(args[0]) if args and isinstance(args[0], list | tuple) else 0
    each = figures["fused_tensor" if name.startswith("_fused") else "listed_tensor"]
    return own + listed * each, own + listed * each + figures["backward"]


def workspace_bytes(parts: Sequence[Work], spec: GpuSpec) -> int:
    """What a call holds at most beside its results. Copies of its inputs outlast each kernel's own workspace."""
    sizes = [(isinstance(part, Pointwise), cost(part, spec).workspace_bytes) for part in parts]
    return sum(size for kept, size in sizes if kept) + max((size for kept, size in sizes if not kept), default=0)
