"""Which PTX instructions a trace holds a record of."""

from __future__ import annotations

from enum import IntEnum
from functools import cache

from warpglass.isa.registry import Form


class Role(IntEnum):
    NONE = 0
    CONTROL = 1  # ends a segment
    LOAD = 2
    STORE = 3
    ATOMIC = 4
    COPY = 5  # cp.async
    BULK = 6  # TMA, and stores that complete on an mbarrier
    BARRIER = 7
    ARRIVE = 8  # any change to an mbarrier
    WAIT = 9  # on an mbarrier
    PRODUCT = 10  # tcgen05.mma, and the copies that queue with it
    GRID = 11  # griddepcontrol
    CONSTANT = 12


ACCESSES = (Role.LOAD, Role.STORE, Role.ATOMIC, Role.COPY, Role.BULK)
_BY_PREFIX = {
    Role.NONE: "ld.param st.param bar.warp barrier.cluster cp.async.commit_group cp.async.wait_group "
    "cp.async.wait_all cp.async.bulk.commit_group cp.async.bulk.wait_group cp.async.bulk.prefetch "
    "mbarrier.pending_count",
    Role.CONSTANT: "ld.const",
    Role.WAIT: "mbarrier.try_wait mbarrier.test_wait",
    Role.ARRIVE: "mbarrier cp.async.mbarrier tcgen05.commit",
    Role.PRODUCT: "tcgen05.mma tcgen05.cp tcgen05.shift",
    Role.BULK: "cp.async.bulk cp.reduce st.async red.async multimem.cp fabric.try_put fabric.try_red fabric.try_get",
    Role.COPY: "cp.async",
    Role.LOAD: "ld ldu ldmatrix wmma.load multimem.ld_reduce tex tld4 suld",
    Role.STORE: "st stmatrix wmma.store multimem.st sust",
    Role.ATOMIC: "atom red multimem.red",
    Role.GRID: "griddepcontrol",
    Role.BARRIER: "bar barrier",
    Role.CONTROL: "bra brx exit ret call",
}
_PREFIXES = {role: tuple(f"{name}." for name in names.split()) for role, names in _BY_PREFIX.items()}


@cache
def role_of(form: Form) -> Role:
    opcode = f"{form.opcode}."
    return next((role for role, prefixes in _PREFIXES.items() if opcode.startswith(prefixes)), Role.NONE)


def writes(form: Form) -> bool:
    """To global memory, if it touches that."""
    sends = ".global.shared" in form.opcode or form.opcode.startswith(("fabric.try_put", "fabric.try_red"))
    return role_of(form) in (Role.STORE, Role.ATOMIC) or (role_of(form) is Role.BULK and sends)


def is_matrix_product(form: Form) -> bool:
    return form.opcode.startswith(("mma.", "wmma.mma", "wgmma.mma_async"))
