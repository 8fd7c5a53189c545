"""What an ATen operator's schema says about it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from warpglass.frameworks.torch import private

aten = torch.ops.aten

# A number that torch has wrapped in a tensor reaches Python as the number again.
NUMBERS = frozenset((bool, int, float, complex))
_STRUCTURED = "CompositeExplicitAutogradNonFunctional"  # the key that structured kernels have
_OVERWRITING = ("copy", "fill", "zero", "normal", "uniform", "random", "bernoulli", "exponential", "_foreach_zero")


def _overload(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, form = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), form or "default")


def _inputs(operator: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in private.schema(operator).arguments if not each.is_out]


def _outs(operator: Any) -> list[str]:
    return [each.name for each in private.schema(operator).arguments if each.is_out]


class Signature:
    """`family` is the name that the functional, in-place and `out` forms share."""

    def __init__(self, name: str) -> None:
        self.name, self.op = name, _overload(name)
        schema, packet = private.schema(self.op), self.op.overloadpacket.__name__
        self.arguments = [each.name for each in schema.arguments]
        self.written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.outs = _outs(self.op)
        self.is_in_place = packet.endswith("_") and not packet.endswith("__")
        self.family = packet.removesuffix("_") if self.is_in_place else packet
        self.returns_new = any(each.alias_info is None for each in schema.returns)
        self.short_name, self.return_count = self.op.__name__, len(schema.returns)
        self.gives_number = bool(schema.returns) and "Tensor" not in str(schema.returns[0].type)
        self.overwritten = ["self"] if self.is_in_place and self.family in _OVERWRITING else self.outs
        self.tensor_places = [
            at for at, each in enumerate(schema.arguments) if str(each.type) == "Tensor" and not each.kwarg_only
        ]
        self.has_cpu_kernel = private.has_computed_kernel(name, "CPU")
        self.has_meta_kernel = private.has_computed_kernel(name, "Meta")
        self.is_random = torch.Tag.nondeterministic_seeded in self.op.tags or "generator" in self.arguments
        # torchvision does not tag its operators.
        self.has_dynamic_shapes = torch.Tag.dynamic_output_shape in self.op.tags or name == "torchvision::nms"
        self.takes_lazy_views = private.has_kernel(name, "Conjugate") or private.has_kernel(name, "Negative")

    @property
    def is_simple(self) -> bool:
        """It gives one tensor, draws nothing, and takes no tensor or device by keyword."""
        schema = private.schema(self.op)
        keywords = " ".join(str(each.type) for each in schema.arguments if each.kwarg_only)
        is_single = [str(each.type) for each in schema.returns] == ["Tensor"] and bool(self.tensor_places)
        return is_single and not (self.is_random or "Tensor" in keywords or "Device" in keywords)

    def _out_form(self) -> Any:
        packet = getattr(aten, self.family, None)
        forms = [getattr(packet, form) for form in packet.overloads()] if packet else []
        return next((op for op in forms if _outs(op) and _inputs(op) == _inputs(self.op)), None)

    @functools.cached_property
    def on_cpu(self) -> Callable[..., Any]:
        return private.cpu_kernel(self.name)

    @functools.cached_property
    def writing(self) -> Signature | None:
        """The `out` form, where it is sure to fill what it is given and to leave its layout alone."""
        is_structured = private.has_kernel(self.name, _STRUCTURED) and "linalg" not in self.name
        # A loss's `out` form first grows its result to the shape of its input.
        if self.written or "reduction" in self.arguments or not (is_structured or torch.Tag.pointwise in self.op.tags):
            return None
        found = self._out_form()
        return Signature(found.name()) if found and private.has_kernel(found.name(), "CPU") else None

    def named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs

    def replaced(self, args: Any, kwargs: dict[str, Any], /, **changes: Any) -> tuple[list[Any], dict[str, Any]]:
        """With those of `changes` that the operator takes."""
        positional = self.arguments[: len(args)]
        given = {name: value for name, value in changes.items() if name in self.arguments[len(args) :]}
        return [changes.get(name, value) for name, value in zip(positional, args, strict=True)], kwargs | given
