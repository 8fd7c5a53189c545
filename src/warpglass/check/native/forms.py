"""The kinds of instruction that the checker tells apart."""

from __future__ import annotations

from warpglass.isa.machine import Access
from warpglass.isa.registry import Form, Unit

STATEFUL = (Unit.MEMORY, Unit.TMA, Unit.TENSOR, Unit.CONTROL)
_COLLECTIVES = ("shfl", "vote", "match", "redux", "elect", "bar")


def is_transfer(form: Form) -> bool:
    """Whether it is an ordinary load or store."""
    is_simple = form.definition.mnemonic in ("ld", "ldu", "st") and form.definition.family == "memory"
    return is_simple and bool(form.get("type")) and not form.space.startswith("param")


def is_collective(form: Form) -> bool:
    return form.definition.mnemonic in _COLLECTIVES and any(each.name == "members" for each in form.parameters)


def is_observed(form: Form) -> bool:
    """Whether an instruction matters to the checker even where all its registers hold values."""
    mnemonic = form.definition.mnemonic
    if mnemonic in ("bra", "mma") or (mnemonic == "ld" and form.space.startswith("param")):
        return False
    return form.unit in STATEFUL or is_collective(form)


def access_of(form: Form) -> Access:
    return Access.of(form.space, form.get("order"), form.get("scope"))
