"""Operators on sparse, nested and quantized tensors, each of which is made of dense ones.

Most of torch's own code for them only calls other operators, so it runs as it is. Where it turns out to launch a kernel
or to call a closed library, the CPU's code takes over.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from warpglass import operators
from warpglass.cuda.runtime.state import Runtime
from warpglass.frameworks.torch import aliases, private
from warpglass.frameworks.torch.calls import Call, MissingOperatorError, Operands, is_type_missing
from warpglass.frameworks.torch.kernels.native import HALVES
from warpglass.frameworks.torch.signatures import Signature
from warpglass.runtime.context import Context

aten = torch.ops.aten

# These write to a tensor, but only through other operators.
_WITHOUT_KERNELS = (
    *("_coalesced", "copy", "copy_sparse_to_sparse", "resize_as_sparse", "sparse_resize", "sparse_resize_and_clear"),
    "zero",
)


def _taken_apart(tensor: Tensor) -> tuple[list[Tensor], Callable[..., Tensor]]:
    """Its dense parts, and what makes a tensor like it from such parts on any device."""
    if tensor.is_nested:
        return [aten.values(tensor)], lambda values: private.nested_like(tensor, values)
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            affine = tensor.q_scale(), tensor.q_zero_point()
            return [tensor.int_repr()], lambda values: aten._make_per_tensor_quantized_tensor(values, *affine)
        parts = [tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
        return parts, lambda *each: aten._make_per_channel_quantized_tensor(*each, tensor.q_per_channel_axis())
    if tensor.layout == torch.strided:
        return [tensor], lambda same: same
    options = {"size": tensor.shape, "check_invariants": False}
    if tensor.layout == torch.sparse_coo:
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced(), **options)
        return [aten._indices(tensor), aten._values(tensor)], make
    make = functools.partial(torch.sparse_compressed_tensor, layout=tensor.layout, **options)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()], make
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()], make


class _Delivery(Call):
    """The results have been computed. `args` and `results` are the dense parts."""

    def __init__(self, gpu: Context, signature: Signature, read: Any, results: Any, values: Any) -> None:
        super().__init__(gpu, signature, read, {}, results)
        self.values, self._operands = values, Operands([("input", read)], [("result", results)])
        read, written = (sum(each.nbytes for each in side) for side in (self._operands.inputs, self._operands.outputs))
        self._operands.parts = [operators.Roofline(read, written)]


class _CompoundOperator:
    def __init__(self, runtime: Runtime, name: str, original: Callable[..., Any]) -> None:
        self._runtime, self._original, self._signature = runtime, original, Signature(name)
        self._has_launched = False

    def __call__(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread, signature = self._runtime.thread, self._signature
        with private.NumbersAsTensors():
            if thread.native.is_dry:
                return self._original(keys, *args, **kwargs)
            # What it writes may be spoilt by the time that it is stopped, so that is tried on copies first.
            if not self._has_launched and not (signature.written and self._is_stopped(keys, args, kwargs)):
                with thread.expecting_refusals() as refusals:
                    try:
                        result = self._original(keys, *args, **kwargs)
                    except RuntimeError:
                        if not refusals:
                            raise
                if not refusals:
                    return result
            self._has_launched = not signature.written
            with private.no_torch_function(), private.with_keys(*private.PLAIN_KEYS):
                return self._on_the_cpu(args, kwargs)

    def _is_stopped(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        signature = self._signature
        if signature.family in _WITHOUT_KERNELS:
            return False
        given = signature.named(args, kwargs)
        copies = {name: aliases.each(Tensor.clone, given[name]) for name in signature.written}
        args, kwargs = signature.replaced(args, kwargs, **copies)
        with self._runtime.thread.expecting_refusals() as refusals, suppress(RuntimeError):
            self._original(keys, *args, **kwargs)
        return bool(refusals)

    def _on_the_cpu(self, args: Any, kwargs: dict[str, Any]) -> Any:
        signature, read = self._signature, list[Tensor]()
        device = next(each.device for each in aliases.tensors_in((args, kwargs)) if each.is_cuda)
        torch.cuda.current_stream(device).synchronize()

        def on_host(tensor: Tensor) -> Tensor:
            if tensor.is_cpu or tensor.is_quantized:
                return tensor.cpu()
            parts, make = _taken_apart(tensor)
            read.extend(hosted := [aliases.of(part) for part in parts])
            return make(*hosted)

        hosted_args, hosted_kwargs = aliases.each(on_host, [args, kwargs])
        given, hosted = signature.named(args, kwargs), signature.named(hosted_args, hosted_kwargs)
        written = {name: aliases.each(Tensor.clone, hosted[name]) for name in signature.written}
        hosted_args, hosted_kwargs = signature.replaced(hosted_args, hosted_kwargs, device=aliases.CPU, **written)
        values = self._computed(hosted_args, hosted_kwargs)
        result = aliases.each(functools.partial(self._on_device, device, read), values)
        if signature.returns_new or not signature.written:
            return tuple(result) if signature.return_count > 1 else result
        targets = [given[name] for name in signature.written]
        for target, value in zip(targets, result if len(targets) > 1 else [result], strict=True):
            if target.layout not in (torch.strided, torch.sparse_coo):
                target.resize_as_sparse_(value)
            elif target.layout == torch.strided and not target.is_nested:
                target.resize_(value.shape)
            target.copy_(value)
        return tuple(targets) if len(targets) > 1 else targets[0]

    def _computed(self, args: Any, kwargs: dict[str, Any]) -> Any:
        op = self._signature.op
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            half = next((each.dtype for each in aliases.tensors_in((args, kwargs)) if each.dtype in HALVES), None)
            if "Could not run" in str(error):
                raise MissingOperatorError(self._signature.name) from None
            if not (half and is_type_missing(error)):
                raise
        args, kwargs = aliases.each(lambda each: each.float() if each.dtype == half else each, [args, kwargs])
        return aliases.each(lambda each: each.to(half) if each.is_floating_point() else each, op(*args, **kwargs))

    def _on_device(self, device: torch.device, read: list[Tensor], value: Tensor) -> Tensor:
        if value.is_quantized:
            return value.to(device)
        parts, make = _taken_apart(value)
        made = [torch.empty_like(part, device=device) for part in parts]
        gpu = self._runtime.gpus[device.index]
        call = _Delivery(gpu, self._signature, read, aliases.each(aliases.shared, made), parts)
        gpu.issue(call, self._runtime.stream(private.current_stream(device.index)))
        return make(*made)


replacement = _CompoundOperator
