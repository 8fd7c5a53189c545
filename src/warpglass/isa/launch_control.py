"""Cluster launch control: a running cluster takes over the work of one that has not started."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

from warpglass.codegen.flow import loop
from warpglass.codegen.ops import concatenate, deinterleave
from warpglass.codegen.types import U32, U64
from warpglass.isa import mbarrier
from warpglass.isa.machine import OFFSET_MASK, RANK_SHIFT, Access, Machine
from warpglass.isa.memory import each_issuer
from warpglass.isa.registry import BLACKWELL, Form, Unit, instruction

# A response is opaque to kernels. Ours is the first block's x, y and z, and whether there was a cluster to cancel.
_RESPONSE_BYTES = 16
_MULTICAST = "multicast::cluster::all"
_QUERY = "clusterlaunchcontrol.query_cancel"


@instruction(
    f"clusterlaunchcontrol.try_cancel.async.shared::cta?.mbarrier::complete_tx::bytes.{_MULTICAST}?.b128",
    "[to], [bar]",
    Unit.CONTROL,
    since="sm_100",
    needs={_MULTICAST: BLACKWELL},
)
def try_cancel(m: Machine, f: Form) -> None:
    access = Access("shared::cluster", proxy="async")
    with each_issuer(m, "bulk") as lane:
        response, multicasts = concatenate(m.cancel_cluster()), _MULTICAST in f
        with loop(m.special("%cluster_nctarank")) if multicasts else nullcontext(m.special("%cluster_ctarank")) as rank:
            to, bar = (rank.to(U64) << RANK_SHIFT | m.lane_address(name, lane) & OFFSET_MASK for name in ("to", "bar"))
            found = m.locate(access, to, _RESPONSE_BYTES, lane, align=_RESPONSE_BYTES, write=True, what="the response")
            found.store(response)
            mbarrier.update(m, mbarrier.IN_CLUSTER, bar, lane, bytes=-_RESPONSE_BYTES)


_query = partial(instruction, unit=Unit.INTEGER, since="sm_100", axis=" ".join(f"get_first_ctaid::{x}" for x in "xyz"))


@_query(f"{_QUERY}.is_canceled.pred.b128", "d=pred, response:b128")
@_query(f"{_QUERY}.get_first_ctaid.v4.b32.b128", "d=b32*4, response:b128")
@_query(f"{_QUERY}.<axis>.b32.b128", "d=b32, response:b128")
def query_cancel(m: Machine, f: Form) -> None:
    words = deinterleave(m.get("response").view(U32), 4)
    if "is_canceled" in f:
        m.set("d", words[3] != 0)
    else:
        m.set_all("d", [words["xyz".index(f.axis[-1])]] if f.get("axis") else words)
