"""What takes the place of ATen's CUDA kernels, which exist only as machine code.

torch's own host code runs first, as a dry run: it refuses what a GPU refuses, and takes the results and temporaries
from the real allocator. The CPU then computes the values, as a work item. Where the dry run needs a closed library, the
meta kernel gives the results' layouts. Where it needs a value from the GPU, the stream is waited for.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpglass.cuda import gate
from warpglass.cuda.runtime.state import Runtime
from warpglass.frameworks.torch import aliases, calls, costs, private, skipping
from warpglass.frameworks.torch.calls import DTYPES, KERNELS, LAYOUTS, Call
from warpglass.frameworks.torch.kernels.products import TF32_SETTINGS
from warpglass.frameworks.torch.signatures import NUMBERS, Signature
from warpglass.hardware.catalogue import for_timing
from warpglass.runtime.skipping import MOST_ELEMENTS, SMALL_ELEMENTS, Contents
from warpglass.runtime.status import CudaError
from warpglass.toolchain import fatbin

# torch cannot hand Python a number that an operator has put on the GPU for another.
_WRAPPED_ON_DEVICE = "tensor.device().is_cpu() ||"
_KEPT_PLANS = 4096
_HEAVY = re.compile(r"mm(_v2|_activation)?$|convolution|attention|rnn")
_LARGE_ELEMENTS = 1 << 18
_draws = itertools.count(1)
_META = torch.device("meta")
_ON_META = {"generator": None, "device": _META}


def replacement(runtime: Runtime, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    if name.startswith("torchvision::") and _torchvision_has_ptx(runtime):
        return lambda keys, args, kwargs: original(keys, *args, **kwargs)
    return (_Copy if name == "aten::copy_" else Operator)(runtime, name, original)


def _torchvision_has_ptx(runtime: Runtime) -> bool:
    """Whoever has built its kernels with PTX wants them run and checked."""
    libraries = Path(sys.modules["torchvision"].__path__[0]).glob("_C*.so")
    units = [unit for library in libraries for unit in fatbin.read_units(library)]
    return bool(units) and all(fatbin.best_image(unit.images, runtime.gpus[0].spec, "ptx") for unit in units)


class Operator:
    """`original` is torch's own kernel, which takes the dispatch keys first."""

    def __init__(self, runtime: Runtime, name: str, original: Callable[..., Any]) -> None:
        self._runtime, self._thread, self._original = runtime, runtime.thread, original
        self.signature = signature = Signature(name)
        own = next((name for name in (signature.short_name, signature.family) if name in KERNELS), None)
        self._is_served = signature.has_cpu_kernel or own is not None
        self._gpu, self._own_dtypes = runtime.gpus[0], (DTYPES[own] or ()) if own else ()
        has_one_kernel = signature.has_cpu_kernel and (not own or self._own_dtypes)
        self._is_plain = has_one_kernel and signature.is_simple and len(runtime.gpus) == 1
        self._alias = aliases.of if signature.takes_lazy_views else aliases.shared
        self._allows_tf32 = TF32_SETTINGS.get(signature.family)
        self._is_heavy = bool(_HEAVY.search(signature.family)) and not runtime.host.options.shapes_only
        self._call_type = skipping.SkippableCall if runtime.host.options.shapes_only else Call
        self._plans: dict[Hashable, Any] = {}

    def __call__(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for at in self.signature.tensor_places:
            if type(args[at]) in NUMBERS:
                with private.NumbersAsTensors():
                    return self._call(keys, args, kwargs)
        return self._call(keys, args, kwargs)

    def _call(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._thread.native
        if thread.is_dry:
            return self._original(keys, *args, **kwargs)
        if not self._is_served:
            raise calls.MissingOperatorError(self.signature.name)
        with private.no_torch_function(), private.with_keys(*private.PLAIN_KEYS):
            if self._plans and (key := calls.key_of(args, kwargs)) in self._plans:
                return self._planned(args, kwargs, key)
            thread.is_dry = True
            try:
                result = self._original(keys, *args, **kwargs)
                stopped = thread.stopped & ~gate.STOPPED_AT_CONTEXT
            except RuntimeError as error:
                if not (stopped := thread.stopped or _WRAPPED_ON_DEVICE in str(error)):
                    raise
            finally:
                thread.is_dry = thread.stopped = 0
            if stopped or self.signature.gives_number:
                result = None
                return self._without_dry_run(args, kwargs, stopped)
            if not (self._is_plain and self._computed_at_once(args, kwargs, result)):
                self._issue(self._call_of(args, kwargs, result), args, kwargs)
            return result

    def _computed_at_once(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """Most calls need only the CPU's own kernel, and nothing watches them. A work item would cost half as much
        again. Gives False for any other, and where that kernel fails."""
        first, alias, signature = args[0], self._alias, self.signature
        if not (isinstance(first, Tensor) and self._gpu.is_direct) or first.dtype in self._own_dtypes:
            return False
        if private.is_profiling() or (self._allows_tf32 and self._allows_tf32()):
            return False
        if self._is_heavy and result.numel() > _LARGE_ELEMENTS:
            return False
        hosted = [alias(value) if isinstance(value, Tensor) else aliases.each(alias, value) for value in args]
        try:
            if writing := signature.writing:
                writing.on_cpu(*hosted, **kwargs, **{writing.outs[0]: aliases.shared(result)})
            elif signature.returns_new:
                aliases.shared(result).copy_(signature.on_cpu(*hosted, **kwargs))
            else:
                signature.on_cpu(*hosted, **kwargs)
        except RuntimeError as error:
            if signature.written and not calls.is_type_missing(error):
                raise
            return False
        return True

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Call:
        signature, alias, each, gpus = self.signature, self._alias, aliases.each, self._runtime.gpus
        hosted = [alias(value) if isinstance(value, Tensor) else each(alias, value) for value in args]
        if kwargs:
            kwargs = each(alias, kwargs) | ({"device": aliases.CPU} if "device" in kwargs else {})
        results = each(aliases.result, result) if signature.returns_new else None
        gpu = gpus[self._device(args, result)] if len(gpus) > 1 else gpus[0]
        call = self._call_type(gpu, signature, hosted, kwargs, results)
        if self._allows_tf32:
            call.allows_tf32 = self._allows_tf32()
        return call

    def _device(self, args: Any, result: Any = None) -> int:
        for tensor in aliases.tensors_in((result, args)):
            if tensor.is_cuda:
                return int(tensor.device.index)
        return int(self._thread.native.device)

    def _issue(self, call: Call, args: Any, kwargs: dict[str, Any]) -> None:
        gpu = call.gpu
        if self.signature.is_random and call.seed is None:
            call.seed = self._seed(args, kwargs)
        if self._is_heavy and any(each.numel() > _LARGE_ELEMENTS for each in call.operands.outputs):
            gpu.effort.expect(sum(cost.flops for cost in call.costs(for_timing(gpu.spec), 0)))
        if gpu.is_direct:
            call.compute()
            return
        stream = self._runtime.stream(private.current_stream(gpu.device.number), gpu.device.number)
        if stream.capture or gpu.scheduler.pending:
            call.frees, _ = gpu.memory.frees, call.parts
        try:
            gpu.issue(call, stream)
        except CudaError as error:
            raise torch.AcceleratorError(f"CUDA error: {error.reason or error.status.name}") from None

    def _generator(self, args: Any, kwargs: dict[str, Any]) -> torch.Generator:
        given = self.signature.named(args, kwargs).get("generator")
        return given or torch.cuda.default_generators[self._device(args)]

    def _seed(self, args: Any, kwargs: dict[str, Any]) -> Callable[[], int]:
        """The dry run has moved the generator on as a GPU's kernel would. So does each replay of a graph."""
        generator = self._generator(args, kwargs)
        if torch.cuda.is_current_stream_capturing():
            state, draw = generator.graphsafe_get_state(), next(_draws)
            return lambda: hash((state.initial_seed(), state.get_offset(), draw))
        seed = hash((generator.initial_seed(), generator.get_offset()))
        return lambda: seed

    def _draw(self, args: Any, kwargs: dict[str, Any]) -> None:
        """In place of a dry run that never came to the generator."""
        if not self.signature.is_random:
            return
        given = self.signature.named(args, kwargs)
        if given.get("dropout_p", 0 if "query" in given else given.get("dropout", 1)) and given.get("train", True):
            thread = self._thread.native
            thread.is_dry = True
            try:
                torch.empty(1, device=self._device(args)).uniform_(generator=self._generator(args, kwargs))
            finally:
                thread.is_dry = False

    def _without_dry_run(self, args: Any, kwargs: dict[str, Any], stopped: int) -> Any:
        signature = self.signature
        lay_out = LAYOUTS.get(signature.family) or (signature.op if signature.has_meta_kernel else None)
        waits = stopped & gate.STOPPED_AT_VALUE
        can_skip = self._runtime.host.options.shapes_only
        if (waits and not can_skip) or signature.has_dynamic_shapes or signature.gives_number or not lay_out:
            return self._from_values(args, kwargs)
        try:
            planned = _layouts_on_meta(signature, lay_out, args, kwargs)
        except NotImplementedError:
            return self._from_values(args, kwargs)
        if len(self._plans) > _KEPT_PLANS:
            self._plans.clear()
        self._plans[key := calls.key_of(args, kwargs)] = planned, waits
        return self._planned(args, kwargs, key)

    def _planned(self, args: Any, kwargs: dict[str, Any], key: Hashable) -> Any:
        (planned, waits), device = self._plans[key], self._device(args)
        if waits:
            torch.cuda.current_stream(device).synchronize()
        self._draw(args, kwargs)
        result = _allocate(self.signature, args, kwargs, planned, device)
        call = self._call_of(args, kwargs, result)
        if workspace := costs.workspace_bytes(call.parts, call.gpu.spec):
            torch.empty(workspace, dtype=torch.uint8, device=device)
        self._issue(call, args, kwargs)
        return result

    def _from_values(self, args: Any, kwargs: dict[str, Any]) -> Any:
        signature, device = self.signature, self._device(args)
        self._draw(args, kwargs)
        torch.cuda.current_stream(device).synchronize()
        call = self._call_of(args, kwargs, None)
        if isinstance(call, skipping.SkippableCall):
            call = call.for_deciding(call.gpu.skipping)
        if signature.is_random:
            call.seed = self._seed(args, kwargs)
        call.kwargs |= {name: call.kwargs[name].new_empty(0) for name in signature.outs}
        targets, values = call.evaluate()
        if signature.outs:
            outs = [call.kwargs[name] for name in signature.outs]
            values = values if targets is not None else outs if len(outs) > 1 else outs[0]
        elif not signature.returns_new:
            calls.deliver(targets, values)
            values = None
        result = _allocate(signature, args, kwargs, aliases.each(Layout.of, values), device)
        done = self._call_of(args, kwargs, result)
        done.seed, done.values = call.seed, [] if values is None else values
        if signature.outs:
            done.results = aliases.each(aliases.of, result)
        self._issue(done, args, kwargs)
        return result


class _Copy(Operator):
    """Between the host and the GPU, torch's own code only calls the runtime and other operators."""

    def _call(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target, source = args[:2]
        with private.no_torch_function():
            is_dense = isinstance(source, Tensor) and target.layout == source.layout == torch.strided
            if is_dense and target.is_cuda and source.is_cuda and not source.is_quantized:
                if target.device != source.device and not self._thread.native.is_dry:
                    return self._between_gpus(keys, *args)
                return super()._call(keys, args, kwargs)
            if is_dense and self._runtime.host.options.shapes_only and not self._thread.native.is_dry:
                return self._skipping(keys, *args)
        return self._original(keys, *args, **kwargs)

    def _between_gpus(self, keys: Any, target: Tensor, source: Tensor, *rest: Any) -> Any:
        """torch's own code needs no kernel where both sides are alike and contiguous."""
        staged = source.expand_as(target).to(target.dtype).resolve_conj().resolve_neg().contiguous()
        if target.is_contiguous() and not (target.is_conj() or target.is_neg()):
            return self._original(keys, target, staged, *rest)
        return target.copy_(staged.to(target.device))

    def _skipping(self, keys: Any, target: Tensor, source: Tensor, *rest: Any) -> Any:
        skipped = self._runtime.gpus[self._device((target, source))].skipping
        is_large = skipping.is_float(target) and target.numel() > SMALL_ELEMENTS
        is_real = source.is_cuda and skipped.contents_at(source.data_ptr()) is not Contents.SKIPPED
        if not is_large or is_real:
            return self._original(keys, target, source, *rest)
        if source.is_cpu:  # so that the host converts nothing
            source = torch.empty_like(target, device=aliases.CPU, pin_memory=source.is_pinned())
        skipped.skips_copies = True
        try:
            self._original(keys, target, source, *rest)
        finally:
            skipped.skips_copies = False
        if target.is_cpu and target.numel() <= MOST_ELEMENTS:
            target.copy_(skipping.noise_like(target))
        return target


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _on_meta(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda and tensor.dim() == 0:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _layouts_on_meta(signature: Signature, lay_out: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Of the results of an operator whose dry run could not make them."""
    places = signature.tensor_places
    args = [torch.as_tensor(each) if at in places and type(each) in NUMBERS else each for at, each in enumerate(args)]
    inputs = aliases.each(_on_meta, kwargs) | {name: _ON_META[name] for name in kwargs.keys() & _ON_META}
    return aliases.each(Layout.of, lay_out(*aliases.each(_on_meta, args), **inputs))


def _allocate(signature: Signature, args: Any, kwargs: dict[str, Any], layouts: Any, device: int) -> Any:
    """What the operator returns."""
    if signature.returns_new:

        def make(layout: Layout) -> Tensor:
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)

        made = aliases.each(make, layouts, Layout)
        return tuple(made) if signature.return_count > 1 else made
    outs = [kwargs[name] for name in signature.outs]
    for out, layout in zip(outs, layouts if len(outs) > 1 and layouts else [layouts], strict=False):
        if isinstance(layout, Layout) and out.shape != layout.shape:
            out.resize_(layout.shape).as_strided_(layout.shape, layout.strides)
    if not signature.return_count:
        return None
    return (tuple(outs) if len(outs) > 1 else outs[0]) if outs else args[0]
