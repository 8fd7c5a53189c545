"""One call of an ATen operator, as a work item."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpglass import operators
from warpglass.errors import Error
from warpglass.frameworks.torch import aliases, costs, private
from warpglass.frameworks.torch.signatures import Signature
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.context import Context
from warpglass.runtime.status import CudaError, Status
from warpglass.runtime.work import Access, NodeType, Work

_NO_TYPE = re.compile(
    r"not implemented for '|Unsupported dtype|not supported on CPU|doesn't support|Expected (self to be )?a floating"
    r"|to type c10::(Half|BFloat16) without overflow"
)
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    torch.complex32: torch.complex64,
}
_WIDER_INTEGERS = dict.fromkeys(
    (torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint32), torch.int64
)

_KEPT_OPERANDS, _KEPT_PARTS = 1 << 16, 1 << 15
_operands: dict[Hashable, Operands] = {}
_parts: dict[Hashable, Sequence[operators.Work]] = {}

Kernel = Callable[..., Any]
KERNELS: dict[str, Kernel] = {}
DTYPES: dict[str, Container[torch.dtype] | None] = {}
LAYOUTS: dict[str, Callable[..., Any]] = {}


class MissingOperatorError(Error, NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"torch has {what} only as machine code for a GPU, which cannot run; use an operator that its CPU build "
            "has too"
        )


def implements(*names: str, dtypes: Container[torch.dtype] | None = None) -> Callable[[Kernel], Kernel]:
    """Where the CPU has no kernel, or one that differs from a GPU's. A name is a family's or an overload's.

    The function takes the call and then the functional form's arguments. It gives the results, with None for any to
    leave alone, or NotImplemented where the CPU's own kernel will do. It must give that too where the first argument
    is a tensor whose type is not among `dtypes`, so that the call can be left out.
    """

    def add(kernel: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(names, kernel))
        DTYPES.update(dict.fromkeys(names, dtypes))
        return kernel

    return add


def lays_out(*names: str) -> Callable[[Kernel], Kernel]:
    """Where a closed library decides the results' layouts, and the meta kernel is missing or differs from it."""

    def add(function: Kernel) -> Kernel:
        LAYOUTS.update(dict.fromkeys(names, function))
        return function

    return add


def key_of_value(value: Any, of_float: Callable[[float], Any] = float) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (list, tuple)):
        return tuple([key_of_value(item, of_float) for item in value])
    if isinstance(value, float):
        return (of_float(value),)
    return None if isinstance(value, torch.Generator) else (type(value), value)


def key_of(args: Any, kwargs: dict[str, Any], of_float: Callable[[float], Any] = float) -> Hashable:
    """Equal for calls whose results are laid out alike."""
    settings = torch.get_default_dtype(), private.uses_cudnn()
    return key_of_value(args, of_float), key_of_value(list(kwargs.items()), of_float) if kwargs else None, settings


class Operands:
    """What a call reads and writes, and what that costs. A loop's calls come back to the same tensors, and share it.

    `inputs` and `outputs` are the aliases of those on the GPU.
    """

    def __init__(self, inputs: Iterable[tuple[str, Any]], outputs: Iterable[tuple[str, Any]]) -> None:
        (self.inputs, self.reads), (self.outputs, self.writes) = _on_gpu(inputs), _on_gpu(outputs)
        self.parts: Sequence[operators.Work] | None = None
        self.host_us: Sequence[float] = ()  # outside and inside the backward pass
        self.costs: dict[tuple[int, float], Sequence[operators.Cost]] = {}
        self.plan: Any = None  # under `--shapes-only`


def _on_gpu(named: Iterable[tuple[str, Any]]) -> tuple[list[Tensor], list[Any]]:
    found = [(name, each) for name, value in named for each in aliases.tensors_in(value) if aliases.is_alias(each)]
    return [each for _, each in found], [aliases.access_of(each, name) for name, each in found]


def _identity(values: Iterable[Any]) -> Hashable:
    """Of a float, a cost depends only on whether it is zero."""
    return tuple(
        [
            each.__dict__.get("alias_number") or key_of_value(each)
            if (kind := type(each)) is Tensor
            else each
            if kind is int or kind is bool or each is None
            else _identity(each)
            if kind is list
            else key_of_value(each, bool)
            for each in values
        ]
    )


class Call(Work):
    """`args`, `kwargs` and `results` hold aliases. The last are the tensors that the call has allocated.

    `seed` gives the seed of a random operator. `values` are the results, where they had to be computed beforehand.
    """

    kind = NodeType.KERNEL
    seed: Callable[[], int] | None = None
    allows_tf32 = False
    values: Any = None
    frees: int | None = None  # how many allocations had been freed when it was captured
    _operands: Operands | None = None

    def __init__(self, gpu: Context, signature: Signature, args: Any, kwargs: dict[str, Any], results: Any) -> None:
        self.gpu, self.signature, self.args, self.kwargs, self.results = gpu, signature, args, kwargs, results
        self.name = signature.name

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, without those that were left to their defaults."""
        return self.signature.named(self.args, self.kwargs)

    @property
    def operands(self) -> Operands:
        if self._operands is None:
            signature, values = self.signature, [*self.args, self.results, *self.kwargs, *self.kwargs.values()]
            key = signature, _identity(values), self.allows_tf32, private.uses_cudnn()
            if (found := _operands.get(key)) is None:
                if len(_operands) > _KEPT_OPERANDS:
                    _operands.clear()
                read = [(name, value) for name, value in self.arguments.items() if name not in signature.overwritten]
                written = [(name, value) for name, value in self.arguments.items() if name in signature.written]
                found = _operands[key] = Operands(read, [*written, ("result", self.results)])
            self._operands = found
        return self._operands

    @property
    def reads(self) -> Sequence[Access]:
        return self.operands.reads

    @property
    def writes(self) -> Sequence[Access]:
        return self.operands.writes

    @property
    def parts(self) -> Sequence[operators.Work]:
        """They depend on torch's settings, so a call that runs later asks for them at once."""
        known, signature = self.operands, self.signature
        if known.parts is None:
            key = signature, key_of([*self.args, self.results], self.kwargs, bool), self.allows_tf32
            if key not in _parts:
                if len(_parts) > _KEPT_PARTS:
                    _parts.clear()
                outputs = known.outputs if self.results is None else self.results
                _parts[key] = costs.describe(signature.op, self.args, self.kwargs, outputs)
            known.parts = _parts[key]
        return known.parts

    def costs(self, spec: GpuSpec, cached_bytes: float) -> Sequence[operators.Cost]:
        known, key = self.operands.costs, (id(spec), cached_bytes)
        if key not in known:
            known[key] = [operators.cost(part, spec, cached_bytes) for part in self.parts]
        return known[key]

    def host_us(self, spec: GpuSpec) -> float:
        known = self.operands
        known.host_us = known.host_us or costs.host_us(self.signature.op, self.args)
        return known.host_us[bool(private.graph_task() >= 0)]

    @functools.cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator()

    def run(self) -> None:
        if self.frees is not None and self.frees != self.gpu.memory.frees:
            self._require_memory()
        with private.no_torch_function(), private.with_keys(*private.PLAIN_KEYS), private.NumbersAsTensors():
            self.compute()

    def _require_memory(self) -> None:
        for access in (*self.reads, *self.writes):
            if self.gpu.memory.find(access.address) is None:
                raise CudaError(Status.ILLEGAL_ADDRESS, f"the memory of its {access.name} has been freed")
        self.frees = self.gpu.memory.frees

    def compute(self) -> None:
        """Torch's modes and transforms must be off."""
        is_profiled = private.is_profiling()
        if is_profiled:
            private.record_functions(False)
        try:
            targets, values = self.results, self.values
            if values is None:
                targets, values = self.evaluate()
            if values is not None:
                deliver(targets, values)
        finally:
            if is_profiled:
                private.record_functions(True)

    def evaluate(self) -> tuple[Any, Any]:
        """Tensors, and the values that are yet to be put in them."""
        signature, args, kwargs = self.signature, self.args, self.kwargs
        if self.seed:
            self.generator.manual_seed(self.seed())
            args, kwargs = signature.replaced(args, kwargs, generator=self.generator)
        if signature.outs:  # which a kernel may reshape, while other calls share their aliases
            kwargs = kwargs | {name: aliases.each(aliases.unshared, kwargs[name]) for name in signature.outs}
        outs = [kwargs[name] for name in signature.outs]
        targets = (outs if len(outs) > 1 else outs[0]) if outs else args[0] if signature.is_in_place else self.results
        if kernel := KERNELS.get(signature.short_name) or KERNELS.get(signature.family):
            inputs = {name: value for name, value in kwargs.items() if name not in signature.outs}
            if (values := kernel(self, *args, **inputs)) is not NotImplemented:
                return targets, values
        try:
            if self.results is not None and (writing := signature.writing):
                results = self.results if len(writing.outs) > 1 else [self.results]
                writing.on_cpu(*args, **kwargs, **dict(zip(writing.outs, results, strict=True)))
                return None, None
            values = signature.on_cpu(*args, **kwargs)
        except RuntimeError as error:
            if not is_type_missing(error):
                raise
            is_integer = re.search("Bool|Byte|Char|Short|UInt", str(error))
            values = self._on_types(_WIDER_INTEGERS if is_integer else _WIDER, args, kwargs)
        return self.results, values if signature.returns_new else None

    def in_float32(self) -> Any:
        """The results of the CPU's kernel, on wider types."""
        return self._on_types(_WIDER, self.args, self.kwargs)

    def _on_types(self, types: dict[Any, Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def widen(each: Any) -> Any:
            return each.to(types.get(each.dtype, each.dtype)) if isinstance(each, Tensor) else types.get(each, each)

        wide_args, wide_kwargs = aliases.each(widen, [args, kwargs], (Tensor, torch.dtype))
        values = self.signature.on_cpu(*wide_args, **wide_kwargs)
        narrow, wide = self.signature.named(args, kwargs), self.signature.named(wide_args, wide_kwargs)
        for name in self.signature.written:
            deliver(narrow.get(name), wide.get(name))
        return values


def is_type_missing(error: RuntimeError) -> bool:
    return bool(_NO_TYPE.search(str(error)))


def deliver(targets: Any, values: Any) -> None:
    if isinstance(targets, Tensor):
        if isinstance(values, Tensor) and values is not targets and targets.numel():
            targets.copy_(values if values.shape == targets.shape else values.reshape(targets.shape))
    elif isinstance(targets, list | tuple) and values is not None:
        for target, value in zip(targets, values, strict=False):
            deliver(target, value)
