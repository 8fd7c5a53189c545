"""cp.async.bulk.tensor and cp.reduce.async.bulk.tensor: copies of a box that a tensor map describes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from warpglass.codegen.flow import when
from warpglass.codegen.ops import minimum, trailing_zeros
from warpglass.codegen.types import S64
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import Access, Machine
from warpglass.isa.mbarrier import WIDE_MULTICAST, each_destination
from warpglass.isa.memory import POLICY, each_issuer
from warpglass.isa.registry import DATACENTER_BLACKWELL, RUBIN, Form, Unit, instruction
from warpglass.isa.tma.box import TENSOR_TYPES, Box, FourRows, TensorReduction, Walk, WideColumn, im2col_walk, tile_walk
from warpglass.isa.tma.bulk import COMPLETE_TX, MULTICASTS, NO_REPORT, OPERATIONS, SHARED, complete, cta_mask
from warpglass.isa.tma.layout import CHUNK
from warpglass.isa.tma.tensor_map import TensorMap, is_one_of

_WIDE_LOADS, _WIDE_STORE = ("im2col::w", "im2col::w::128"), "im2col_no_offs::w"
_FOUR_ROWS = ("tile::gather4", "tile::scatter4")
_DIM_STRIDE = "override::global_dim_stride"
_TAIL = "L2::cache_hint?.<base>?.<extents>?"


def _rank(f: Form) -> int:
    return int(f.dim[0])


def _tensor(f: Form) -> str:
    overrides = "base:u64;" * bool(f.base) + f"sizes:b8*{_rank(f)}~;" * bool(f.extents)
    if f.extents == _DIM_STRIDE:
        overrides += f"low_strides:b32*{_rank(f) - 1};high_strides:b16;"
    return f"[map;{overrides}at:s32*{5 if f.mode in _FOUR_ROWS else _rank(f)}]"


def _offsets(f: Form) -> str:
    return ", offsets:u16*2" if f.mode in _WIDE_LOADS else f", offsets:u16*{_rank(f) - 2}" * (f.mode == "im2col")


def _can_override_extents(f: Form) -> bool:
    fits_rank = (f.extents == _DIM_STRIDE) == (_rank(f) > 1)
    return bool(f.base) and fits_rank and f.mode in ("", "tile") and f.get("multicast") in ("", WIDE_MULTICAST)


def _is_valid(f: Form) -> bool:
    if (f.get("multicast") and f.space != "shared::cluster") or (f.extents and not _can_override_extents(f)):
        return False
    return _rank(f) == 2 if f.mode in _FOUR_ROWS else _rank(f) >= 3 or not f.mode.startswith("im2col")


def _since(f: Form) -> str:
    if f.base or WIDE_MULTICAST in f or "L2::evict_last" in f or f.mode == _WIDE_STORE:
        return RUBIN
    if f.mode in ("tile::gather4", "im2col::w") and f.get("space") == "shared::cta" and not f.group:
        return "sm_100"
    return DATACENTER_BLACKWELL if f.mode in _FOUR_ROWS + _WIDE_LOADS or f.get("group") else "sm_90"


_tensor_copy = functools.partial(
    instruction,
    unit=Unit.TMA,
    since=_since,
    valid=_is_valid,
    dim="1d 2d 3d 4d 5d",
    mode="tile tile::gather4 im2col im2col::w im2col::w::128",
    base="override::global_address",
    extents=f"override::global_dim {_DIM_STRIDE}",
)


def _check_store(m: Machine, f: Form, map: TensorMap, coordinates: Sequence[Value]) -> None:
    rows_may_be_negative = m.capability == 107 and f.mode == "tile::scatter4"
    least = functools.reduce(minimum, coordinates[:1] if rows_may_be_negative else coordinates)
    map.require(least >= 0, "a tensor store starts at the coordinate {}; only loads may start below 0", least)
    map.require(~is_one_of(map.format, ["uint4_padded"]), "a tensor map of the padded 4-bit type is for loads only")


def _walk(m: Machine, f: Form, lane: Value, *, stores: bool) -> Walk:
    is_im2col = f.mode.startswith("im2col")
    map = TensorMap(m, lane, _rank(f), im2col=is_im2col, wide="::w" in f.mode)
    coordinates = [at.to(S64) for at in m.scalars("at", lane)]
    if f.extents:
        problem = "a copy that overrides the tensor's dimensions must start at coordinates of 0"
        map.require(functools.reduce(operator.or_, coordinates) == 0, problem)
    if stores:
        _check_store(m, f, map, coordinates)
    elif m.capability == 120 and f.space == "shared::cluster":
        problem = "on sm_120a, packed types and wide swizzle atoms need a .shared::cta destination"
        map.require(~map.is_packed & (map.swizzle_atom == CHUNK), problem)
    if f.mode in _FOUR_ROWS:
        return FourRows(map, coordinates)
    if "::w" in f.mode:
        halo, offset = [constant(0, S64)] * 2 if stores else (n.to(S64) for n in m.scalars("offsets", lane))
        return WideColumn(map, coordinates, halo, offset, is_fixed=f.mode.endswith("128"))
    if is_im2col:
        return im2col_walk(map, coordinates, None if stores else [n.to(S64) for n in m.scalars("offsets", lane)])
    return tile_walk(map, coordinates)


@_tensor_copy(
    f"cp.async.bulk.tensor.<dim>.<space>.global.<mode>?.{COMPLETE_TX}.{NO_REPORT}?.<multicast>?.<group>?.{_TAIL}",
    lambda f: f"[to], {_tensor(f)}, [bar]{_offsets(f)}{cta_mask(f)}, {POLICY}",
    space="shared::cta shared::cluster",
    multicast=MULTICASTS,
    group="cta_group::1 cta_group::2",
)
def load(m: Machine, f: Form) -> None:
    with each_issuer(m, "bulk") as lane:
        walk = _walk(m, f, lane, stores=False)
        with each_destination(m, lane) as to:
            Box(m, lane, walk, Access.of(f.space, proxy="async"), to, loads=True).load()
            complete(m, f, lane, to, walk.bytes_moved)


def _is_distinct(m: Machine, f: Form, lane: Value) -> Value:
    """CUTLASS has a whole warp issue one store. A lane that repeats the first one's changes nothing."""
    first = trailing_zeros(m.mask)
    own, firsts = (
        [m.lane_address("map", each), m.lane_address("source", each), *m.scalars("at", each)] for each in (lane, first)
    )
    return functools.reduce(operator.or_, map(operator.ne, own, firsts), (lane == first) | int(bool(f.base)))


@_tensor_copy(
    f"cp.async.bulk.tensor.<dim>.global.shared::cta.<mode>?.bulk_group.{_TAIL}",
    lambda f: f"{_tensor(f)}, [source], {POLICY}",
    mode=f"tile tile::scatter4 im2col_no_offs {_WIDE_STORE}",
)
def store(m: Machine, f: Form) -> None:
    with each_issuer(m, "bulk") as lane, when(_is_distinct(m, f, lane)):
        Box(m, lane, _walk(m, f, lane, stores=True), SHARED, m.lane_address("source", lane), loads=False).store()


@_tensor_copy(
    f"cp.reduce.async.bulk.tensor.<dim>.global.shared::cta.<operation>.<mode>?.bulk_group.{_TAIL}",
    lambda f: f"{_tensor(f)}, [source], {POLICY}",
    operation=OPERATIONS,
    mode=f"tile im2col_no_offs {_WIDE_STORE}",
)
def reduce(m: Machine, f: Form) -> None:
    types = TENSOR_TYPES[f.operation]
    with each_issuer(m, "bulk") as lane:
        walk = _walk(m, f, lane, stores=True)
        problem = f"the tensor map's element type has no .{f.operation} reduction; it must be one of {', '.join(types)}"
        walk.map.require(is_one_of(walk.map.format, types), problem)
        reduction = TensorReduction(m, f.operation, walk.map.format, walk.map.element_bits >> 3)
        Box(m, lane, walk, SHARED, m.lane_address("source", lane), loads=False).reduce(reduction)


@_tensor_copy(
    "applypriority.async.bulk.tensor.<dim>.global?.bulk_group.<mode>?.L2::evict_normal.<base>?.<extents>?",
    lambda f: f"{_tensor(f)}{_offsets(f)}",
    since=RUBIN,
)
@_tensor_copy(
    f"cp.async.bulk.prefetch.tensor.<dim>.L2.global.<mode>?.L2::evict_last?.{_TAIL}",
    lambda f: f"{_tensor(f)}{_offsets(f)}, {POLICY}",
)
def prefetch(m: Machine, f: Form) -> None:
    """A hint: it changes nothing and never faults."""
