"""Native functions. Each is built only when something calls it and the object cache lacks it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

from warpglass.codegen.builder import PURE, Unit, building, current
from warpglass.codegen.cache import fingerprint
from warpglass.codegen.flow import leave
from warpglass.codegen.host import host
from warpglass.codegen.types import Type
from warpglass.codegen.value import Operand, Value, as_value, compute

Body: TypeAlias = Callable[..., Value | None]


def _threaded_ir() -> str:
    """Threaded code saves no registers for its caller, which it would have to do again at every jump."""
    return "preserve_nonecc void" if host().is_x86 or host().is_arm else "void"


@dataclass(frozen=True)
class Native:
    """`key` must tell apart everything that `body` can build, since the cache goes by it.

    `module` describes the code, if that is not one of the packages that generate all code.
    """

    key: str
    body: Body
    parameters: tuple[Type, ...]
    returns: Type | None = None
    module: str = __name__
    is_threaded: bool = False  # whether it may end by `tail_call`, and be the target of one

    @cached_property
    def symbol(self) -> str:
        readable = re.sub(r"\W+", "_", self.key, flags=re.ASCII)[:48]
        source = fingerprint(self.module)
        return f"wg_{readable}_{hashlib.blake2b(self.key.encode(), digest_size=10).hexdigest()}_{source}"

    @property
    def result_ir(self) -> str:
        return _threaded_ir() if self.is_threaded else self.returns.ir if self.returns else "void"

    def declaration(self) -> str:
        return f"declare {self.result_ir} @{self.symbol}({', '.join(type.ir for type in self.parameters)}) nounwind"

    def define(self, unit: Unit) -> None:
        parameters = [Value(type, f"%a{index}") for index, type in enumerate(self.parameters)]
        with building(unit) as builder:
            result = self.body(*parameters)
            if result is not None or self.returns is None:
                leave(result)
        head = f"define {self.result_ir} @{self.symbol}({', '.join(map(str, parameters))}) nounwind align 32"
        unit.definitions.append(f"{head} {{\n{builder.body()}\n}}")

    def reference(self) -> str:
        current().unit.callees[self.symbol] = self
        return f"@{self.symbol}"


def _listed(arguments: Sequence[Value]) -> str:
    return ", ".join(map(str, arguments))


def call(function: Value, *arguments: Value, is_threaded: bool = False) -> None:
    """Call through a pointer a function that returns nothing."""
    current().do(f"call {_threaded_ir() if is_threaded else 'void'} {function.ref}({_listed(arguments)})")


def tail_call(function: Value | Native, *arguments: Value) -> None:
    """From threaded code, jump to more of it."""
    target = function.ref if isinstance(function, Value) else function.reference()
    current().do(f"musttail call {_threaded_ir()} {target}({_listed(arguments)})")
    leave()


@dataclass(frozen=True)
class Routine:
    """A function shared by its callers. Keyword arguments are build-time: each set of them is a native function."""

    body: Body
    parameters: tuple[Type, ...]
    returns: Type | None
    is_threaded: bool = False

    def native(self, **variant: Any) -> Native:
        key = f"{self.body.__name__} {sorted(variant.items())} {self.body.__module__}"
        body = partial(self.body, **variant)
        return Native(key, body, self.parameters, self.returns, self.body.__module__, self.is_threaded)

    def __call__(self, *arguments: Operand, **variant: Any) -> Value:
        native = self.native(**variant)
        values = [as_value(argument, type) for argument, type in zip(arguments, self.parameters, strict=True)]
        if [value.type.ir for value in values] != [type.ir for type in self.parameters]:
            raise TypeError(f"{native.key} takes {self.parameters}, not {[value.type for value in values]}")
        text = f"call {native.result_ir} {native.reference()}({_listed(values)})"
        if self.returns:
            return compute(self.returns, text)
        current().do(text)
        return Value(self.parameters[0], "poison")


def routine(*parameters: Type, returns: Type | None = None) -> Callable[[Body], Routine]:
    """Make a module-level function a Routine. Pass vectors by pointer; build-time arguments need a stable repr."""
    return lambda body: Routine(body, parameters, returns)


def outlined(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a long, pure function from a vector to one of its type, so that its uses share one copy of its code."""

    def use(value: Value, **options: Any) -> Value:
        key = f"{function.__name__} {value.type} {sorted(options.items())} {function.__module__}"
        native = Native(key, partial(function, **options), (value.type,), value.type, function.__module__)
        return compute(value.type, f"call {native.result_ir} {native.reference()}({value}) {PURE}")

    return use
