"""`--shapes-only` for torch: small and integer tensors are computed, and the rest are left out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpglass.frameworks.hooks import around
from warpglass.frameworks.torch import aliases, private
from warpglass.frameworks.torch.calls import Call, Operands
from warpglass.runtime.skipping import MOST_ELEMENTS, SMALL_ELEMENTS, Contents, Skipping, noise
from warpglass.runtime.work import Access

_ALL = ("all", "_is_all_true")
_CHOOSING = ("topk", "sort", "max", "min", "kthvalue", "median", "bernoulli")  # they give indices or masks too
_LARGE_ON_HOST = 1 << 18


def is_float(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def noise_like(tensor: Tensor) -> Tensor:
    """Do not write to it."""
    return (_small_noise if tensor.numel() <= SMALL_ELEMENTS else _noise)(tensor.shape, tensor.dtype)


def _noise(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    pool, count = torch.from_numpy(noise()), shape.numel()
    return (pool if count <= len(pool) else pool.repeat(-(-count // len(pool))))[:count].view(shape).to(dtype)


_small_noise = functools.lru_cache(256)(_noise)


class _Plan(NamedTuple):
    """`worst` is the worst that the inputs may hold if the call is to be computed."""

    worst: Contents | None
    large: list[Access]
    small: list[tuple[Tensor, Access, bool]]  # with whether the call has allocated it
    is_source: bool = False


class SkippableCall(Call):
    def stand_in(self, skipping: Skipping) -> bool:
        operands = self.operands
        plan = operands.plan = operands.plan or self._plan(operands)
        if plan.worst is Contents.SKIPPED:
            skipping.catch_up(operands.reads)
        contents = None if plan.worst is None and self.values is None else skipping.worst_of(operands.reads)
        if self.values is not None:
            self.run()
        elif contents is None or not (self._is_wanted(skipping, plan, contents) and self._computed(skipping, contents)):
            self._leave_out(skipping, plan)
            return True
        skipping.mark(operands.writes, Contents.STAND_IN if contents else Contents.REAL)
        return True

    def _plan(self, operands: Operands) -> _Plan:
        inputs, outputs, fresh = operands.inputs, operands.outputs, set(map(id, aliases.tensors_in(self.results)))
        plan = _Plan(None, [], [])
        for tensor, access in zip(outputs, operands.writes, strict=True):
            is_small = tensor.numel() <= SMALL_ELEMENTS
            plan.small.append((tensor, access, id(tensor) in fresh)) if is_small else plan.large.append(access)
        largest = max((each.numel() for each in (*inputs, *outputs)), default=0)
        if largest > MOST_ELEMENTS:
            return plan
        is_wanted = largest <= SMALL_ELEMENTS or not any(map(is_float, outputs))
        if is_wanted or (inputs and self.signature.family in _CHOOSING):
            return plan._replace(worst=Contents.SKIPPED)
        if not inputs:
            return plan._replace(is_source=len(outputs) == 1)
        is_cheap = not plan.large or not any(map(is_float, inputs))
        return plan._replace(worst=Contents.STAND_IN) if is_cheap else plan

    def _is_wanted(self, skipping: Skipping, plan: _Plan, contents: Contents) -> bool:
        if plan.worst is None or contents > plan.worst:
            return False
        return contents is not Contents.SKIPPED or skipping.worst_of(self.writes) is not Contents.SKIPPED

    def for_deciding(self, skipping: Skipping) -> Call:
        """Its values decide a shape, or go to the host."""
        skipping.catch_up(self.reads)
        if skipping.worst_of(self.reads):
            skipping.name_the_line(f"has {self.signature.family} decide by")
        return self._with_stand_ins(skipping)

    def _with_stand_ins(self, skipping: Skipping) -> Call:
        """With noise in place of each float input that was left out."""

        def usable(tensor: Tensor) -> Tensor:
            is_skipped = is_float(tensor) and skipping.contents_at(tensor.data_ptr()) is Contents.SKIPPED
            return noise_like(tensor) if is_skipped and id(tensor) not in outputs else tensor

        outputs = set(map(id, self.operands.outputs))
        args, kwargs = aliases.each(usable, [self.args, self.kwargs])
        twin = Call(self.gpu, self.signature, args, kwargs, self.results)
        twin.seed = self.seed
        return twin

    def _computed(self, skipping: Skipping, contents: Contents) -> bool:
        try:
            with private.no_torch_function(), private.with_keys(*private.PLAIN_KEYS), private.NumbersAsTensors():
                (self._with_stand_ins(skipping) if contents is Contents.SKIPPED else self).compute()
                if contents:
                    self._pass_checks()
        except (RuntimeError, IndexError):
            if contents is Contents.REAL:
                raise
            return False
        return True

    def _pass_checks(self) -> None:
        """Stand-ins are seldom a simplex or positive definite, which is no fault of the program's."""
        if self.signature.family == "_is_all_true":
            self.results.fill_(True)
        elif self.signature.family.endswith("_ex"):
            self.operands.outputs[-1].zero_()

    def _leave_out(self, skipping: Skipping, plan: _Plan) -> None:
        """A small tensor that is changed in place keeps what it held, such as a flag that no overflow has set."""
        skipping.mark(plan.large, Contents.SKIPPED, self if plan.is_source else None)
        for tensor, access, is_fresh in plan.small:
            if is_fresh:
                with private.no_torch_function(), private.with_keys(*private.PLAIN_KEYS):
                    if is_float(tensor):
                        tensor.copy_(noise_like(tensor))
                    else:
                        tensor.fill_(self.signature.family in _ALL)
            kept = is_fresh or skipping.contents_at(access.address) is not Contents.SKIPPED
            skipping.mark([access], Contents.STAND_IN if kept else Contents.SKIPPED)


def skip_initialisers(library: Any) -> None:
    """Leaves out the random values with which a large model's weights begin."""
    for name in ("aten::normal_", "aten::uniform_"):
        library.impl(name, "CPU", functools.partial(_on_host, private.kernel_of(name, private.DispatchKey.CPU)), True)
    private.hide_from_dynamo(_on_host.__code__)
    around(torch.nn.init, private.TRUNCATED_NORMAL)(_truncated)


def _on_host(original: Any, keys: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A large model is often initialised on the host first. Memory that is never written costs nothing."""
    with private.no_torch_function():
        is_left_out = tensor.numel() > _LARGE_ON_HOST and not aliases.is_alias(tensor)
        return tensor if is_left_out else original.call_boxed(keys, tensor, *args, **kwargs)


def _truncated(original: Callable[..., Any], tensor: Any, mean: float, std: float, *args: Any, **kwargs: Any) -> Any:
    """torch draws until all values are within the bounds, which those that are left out may never be."""
    if tensor.numel() <= (SMALL_ELEMENTS if tensor.is_cuda else _LARGE_ON_HOST):
        return original(tensor, mean, std, *args, **kwargs)
    with torch.no_grad():
        return tensor.normal_(mean, std)
