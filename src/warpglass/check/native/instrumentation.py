"""Puts the checker into threaded code. What generates native code is imported only when the cache lacks some of it.

Most ops get a *stub*, which checks them and then jumps to their plain handler. It finds its operands through a table,
so one stub serves every type and width, and a new kernel seldom has to compile any. The rest get a whole handler.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from importlib import import_module

import numpy as np

from warpglass.check.native.forms import access_of, is_collective, is_observed, is_transfer
from warpglass.check.native.state import StubInfo
from warpglass.codegen import jit
from warpglass.codegen.routine import Native
from warpglass.codegen.types import Type
from warpglass.codegen.value import Value
from warpglass.engine.native.divergence import handler
from warpglass.engine.native.fields import GUARD, Field, Kind, Variant
from warpglass.engine.native.handler import Handler
from warpglass.engine.program.program import Program
from warpglass.isa.machine import ALL_LANES
from warpglass.isa.registry import Form
from warpglass.isa.signature import value_type

_STUB_INFO = np.dtype(StubInfo)


class CheckingMachine(Handler):
    """Stands for `handler.CheckingHandler`."""

    runs_plain_code = True

    @classmethod
    def machine_for(cls, form: Form) -> type[Handler]:
        return cls if is_observed(form) and not (is_transfer(form) or is_collective(form)) else Handler

    def build(self) -> None:
        from warpglass.check.native.handler import CheckingHandler

        CheckingHandler(self.variant, self.op, self.warp.pointer, self.block.pointer, self.entered).build()


def _stub_needs(form: Form) -> tuple[object, tuple[str, ...]]:
    """All that a stub's code takes from a form, and the operands that it reads."""
    mnemonic = form.definition.mnemonic
    if is_transfer(form):
        return (mnemonic, access_of(form), bool(form.polls)), ("a",)
    if mnemonic == "shfl":
        return form.opcode, ("b", "c", "members")
    if is_collective(form):
        return ("collective", mnemonic == "bar"), ("members",)
    if mnemonic == "and" or form.opcode == "or.pred":
        return form.opcode, ("a", "b")
    return ("selp", ("c",)) if mnemonic == "selp" else ("arithmetic", ())


def _build_stub(variant: Variant, *arguments: Value) -> None:
    from warpglass.check.native.stubs import Stub

    Stub(variant, *arguments).build()


def _stub_for(variant: Variant) -> Native:
    key, names = _stub_needs(variant.form)
    read = [field for field in variant.fields if field.name in names]
    fields = tuple(Field(field.name, Kind.NUMBER) if field.kind is Kind.KNOWN else field for field in read)
    return handler(f"stub {key} {fields}", partial(_build_stub, Variant(variant.form, fields)), __name__)


class Instrumentation:
    """Of one program, to which it keeps no reference. Other threads may be running the code while it is patched."""

    def __init__(self, program: Program) -> None:
        self._assembly, self._module, self._code = program.assembly, program.image.module, program.executable.code
        variants = self._assembly.variants.items()
        plain = [places for variant, places in variants if CheckingMachine.machine_for(variant.form) is Handler]
        self._unpatched, self._places = set[int]().union(*plain), np.array(list(self._assembly.ops))
        self.table = np.zeros(len(self._places), _STUB_INFO)
        self.observed = [place for variant, places in variants if is_observed(variant.form) for place in places]
        self.attach_stubs(self.observed)

    def attach_stubs(self, places: Iterable[int]) -> None:
        """To those of these ops that still have their plain handlers."""
        wanted = defaultdict[Variant, list[int]](list)
        for place in self._unpatched.intersection(places):
            wanted[self._assembly.variant_at[place]].append(place)
        for (variant, own), stub in zip(wanted.items(), jit.link(list(map(_stub_for, wanted))), strict=True):
            self._describe(variant, np.array(own))
            self._code.view(np.uint64)[np.array(own) >> 3] = stub
            self._unpatched.difference_update(own)

    def attach_handler(self, place: int) -> None:
        """A stub has met a case that it does not cover. The op's like are apt to meet it too."""
        variant = self._assembly.variant_at[place]
        (address,) = jit.link([self._assembly.handler(self._module, CheckingMachine, variant)])
        self._code.view(np.uint64)[np.array(self._assembly.variants[variant]) >> 3] = address

    def _describe(self, variant: Variant, places: np.ndarray) -> None:
        form, words, rows = variant.form, self._code.view(np.uint32), np.zeros(len(places), _STUB_INFO)
        rows["plain"] = self._code.view(np.uint64)[places >> 3]
        at, operands, elements, (_, names) = places // 4 + 2, 0, 0, _stub_needs(form)
        for field in variant.fields:
            numbers = words[at] if field.is_stored else field.size & ALL_LANES
            at = at + field.is_stored
            if field.name == GUARD:
                rows["guard"], rows["negated"] = numbers, ALL_LANES * (field.prefix == "!")
            elif field.name in names:
                rows["operands"][:, operands] = numbers
                operands += 1
            elif field.name in ("b", "d") and is_transfer(form):
                stride = field.size // 8 if field.kind is Kind.REGISTER else 0
                rows["value_places"][:, elements], rows["value_strides"][:, elements] = numbers, stride
                elements += 1
        if elements:
            rows["count"], rows["element_bytes"] = elements, value_type(form.type).size
        self.table[np.searchsorted(self._places, places)] = rows


def address_of_routine(name: str, *parameters: Type, returns: Type | None = None) -> int:
    """`name` is "module.routine", within this package."""

    def body(*arguments: Value) -> Value | None:
        module, routine = name.split(".")
        result: Value = getattr(import_module(f"{__package__}.{module}"), routine)(*arguments)
        return result if returns else None

    return jit.link([Native(f"enter {name}", body, parameters, returns, __name__)])[0]
