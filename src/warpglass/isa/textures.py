"""Textures and surfaces, with the addressing and the arithmetic that were recorded on Hopper.

A coordinate becomes a fixed-point number with 8 bits of fraction. The weights of a filter are integers that add up to
256. Each slice's four floats are aligned to the largest, with four more bits than their format, and then added exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure, c_int64, c_uint32, c_uint64, sizeof
from enum import IntEnum
from functools import partial

from warpglass.codegen.floats import flush, power_of_two, widen
from warpglass.codegen.flow import Variable, each_bit, loop, otherwise, scratch, when
from warpglass.codegen.ops import absolute, clamp, intrinsic, is_nan, maximum, minimum, select, to_mask, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.routine import routine
from warpglass.codegen.types import BOOL, F32, F64, PTR, S32, S64, U8, U16, U32, U64, Type
from warpglass.codegen.value import Value, constant, vector
from warpglass.isa.machine import LANES, Access, Address, Machine
from warpglass.isa.registry import Form, Unit, instruction, refuse

_GLOBAL = Access("global")
TEXTURE, SURFACE = 0x54455854, 0x53555246
CUBE_FACES = 6

_MOST_TAPS, _CHANNELS = 8, 4

_FRACTION_BITS, _ONE = 8, 256
_GUARD_BITS = 4
_UNIT_BITS, _WIDE = 21, 8192  # of a normalized coordinate's fraction, which has one more in a wider texture
_FAR = float(1 << 24)  # no fraction is left from here on
_GATHER_ORDER = (2, 3, 1, 0)

_COORDINATES = {"1d": 1, "2d": 2, "3d": 4, "a1d": 2, "a2d": 4, "cube": 4, "acube": 4}
_GRADIENTS = {"1d": 1, "2d": 2, "3d": 4, "a1d": 1, "a2d": 2, "cube": 4, "acube": 4}
_TEXEL_BYTES = (1, 2, 4, 8, 16)
_QUERIES = {"width": "size0", "height": "size1", "depth": "size2", "array_size": "layers"}


class Channel(IntEnum):
    """Numbered as cudaChannelFormatKind."""

    SIGNED = 0
    UNSIGNED = 1
    FLOAT = 2


class Addressing(IntEnum):
    """Numbered as cudaTextureAddressMode."""

    WRAP = 0
    CLAMP = 1
    MIRROR = 2
    BORDER = 3


class Header(Structure):
    """What the driver keeps of an object, in a layout of our own. The object's handle is its address.

    Texels lie in rows, slices and layers. A cubemap has six layers for each of its own. `border` is one texel.
    """

    _fields_ = (
        *(("magic", c_uint64), ("address", c_uint64), ("bytes", c_uint64)),
        *((name, c_int64) for name in ("size0", "size1", "size2", "stride0", "stride1", "stride2", "layers")),
        *((name, c_uint32) for name in ("mode0", "mode1", "mode2", "kind", "channels", "channel_bytes")),
        *((name, c_uint32) for name in ("is_linear", "has_unit_coordinates", "has_unit_values", "unused")),
        ("border", c_uint32 * 4),
    )


def _header_of(m: Machine, lane: Value, magic: int) -> Record:
    handle, what = m.lane_address("object", lane), "texture" if magic == TEXTURE else "surface"
    header = Record(Header, m.locate(_GLOBAL, handle, sizeof(Header), lane, what=f"the {what} object", quiet=True))
    m.require(header.magic == magic, "trap", f"{{:#x}} is not a live {what} object", handle, lane=lane)
    return header


def _exponent(value: Value) -> Value:
    return maximum(((value.view(S64) >> 52) & 0x7FF) - 1023, -200)


def _fixed(header: Record, axis: int, coordinate: Value, is_filtered: Value) -> Value:
    """In 256ths of a texel. A filter counts from the first texel's centre."""
    size, mode = getattr(header, f"size{axis}"), getattr(header, f"mode{axis}")
    x = select(is_nan(coordinate), 0.0, flush(coordinate)).to(F64)
    repeats = (mode == Addressing.WRAP) | (mode == Addressing.MIRROR)
    x = select(repeats & (absolute(x) >= _FAR), 0.0, clamp(x, -_FAR, _FAR))
    unit = power_of_two((size > _WIDE).to(S64) + _UNIT_BITS, F64)
    x = select(header.has_unit_coordinates != 0, intrinsic("floor", x * unit) / unit * size.to(F64), x)
    return intrinsic("floor", x * float(_ONE) + select(is_filtered, constant(0.5 - _ONE / 2, F64), 0.0)).to(S64)


def _index(header: Record, axis: int, index: Value) -> Value:
    """Negative outside a border."""
    size, mode, found = getattr(header, f"size{axis}"), getattr(header, f"mode{axis}"), Variable(index)
    with when(index.unsigned >= size.unsigned, likely=False):
        turn = (index % (2 * size) + 2 * size) % (2 * size)
        repeated = select(turn < size, turn, select(mode == Addressing.WRAP, turn - size, 2 * size - 1 - turn))
        inside = select(mode == Addressing.CLAMP, clamp(index, 0, size - 1), repeated)
        found.set(select(mode == Addressing.BORDER, -1, inside))
    return found.get()


def _texel(header: Record, base: Value, indices: Sequence[Value]) -> Value:
    """Its address, which is the header's own outside a border."""
    address, least = base, constant(0, S64)
    for axis, index in enumerate(indices):
        address, least = address + (index * getattr(header, f"stride{axis}")).unsigned, minimum(least, index)
    return select(least < 0, header.at("border").to(U64), address)


def _number(header: Record, texel: Value, channel: Value) -> Value:
    """As 32 bits: a float, or an integer with its sign."""
    size, bits = header.channel_bytes, Variable(U32)
    with when(size == 4):
        bits.set(texel.to(PTR).load(U32, channel))
    with otherwise():
        with when(size == 1):
            bits.set(texel.to(PTR).load(U8, channel).to(U32))
        with otherwise():
            bits.set(texel.to(PTR).load(U16, channel).to(U32))
        raw, spare = bits.get(), 32 - 8 * size
        integer = select(header.kind == Channel.SIGNED, ((raw << spare).signed >> spare.signed).unsigned, raw)
        bits.set(select(header.kind == Channel.FLOAT, widen(raw.to(U16), "f16").view(U32), integer))
    return bits.get()


def _unit(header: Record, integer: Value, size: Value) -> Value:
    largest = (1 << 8 * size - (header.kind == Channel.SIGNED).to(U32)) - 1
    return maximum(integer.signed.to(F32) / largest.to(F32), -1.0).view(U32)


def _point(header: Record, texel: Value, channel: Value) -> Value:
    number = _number(header, texel, channel)
    return select(header.has_unit_values != 0, _unit(header, number, header.channel_bytes), number)


def _share(whole: Value, fraction: Value) -> Value:
    return (whole * fraction + _ONE // 2) >> _FRACTION_BITS


def _weights(fractions: Sequence[Value]) -> list[Value]:
    """They are split along z, x and y in turn, and rounded each time."""
    x, y, z = [*fractions, constant(0, S64), constant(0, S64)][:3]
    weights = []
    for whole in (_ONE - z, z):
        left = whole - (right := _share(whole, x))
        first, last = _share(left, _ONE - y), _share(right, y)
        weights += [first, right - last, left - first, last]
    return weights[: 1 << len(fractions)]


def _filtered_floats(header: Record, values: Sequence[Value], weights: Sequence[Value]) -> Value:
    digits = select(header.channel_bytes == 4, constant(23, S64), 10)
    total = constant(-0.0, F64)
    for first in range(0, len(values), 4):
        largest = constant(-200, S64)
        for value in values[first : first + 4]:
            largest = maximum(largest, minimum(_exponent(value), 200))
        scale = power_of_two(digits + _GUARD_BITS - largest, F64)
        for value, weight in zip(values[first : first + 4], weights[first:], strict=False):
            total = total + intrinsic("trunc", value * scale) / scale * weight.to(F64)
    total = total / float(_ONE)
    least = select(header.channel_bytes == 4, constant(-126, S64), -14)
    scale = power_of_two(digits - clamp(_exponent(total), least, 200), F64)
    result = flush((intrinsic("round", total * scale) / scale).to(F32))
    return select(is_nan(result), constant(0x7FFF_FFFF, U32), result.view(U32))


def _filtered_integers(header: Record, numbers: Sequence[Value], weights: Sequence[Value]) -> Value:
    """The result has 16 bits, whatever the texels have."""
    total = sum((n.signed.to(S64) * w for n, w in zip(numbers, weights, strict=True)), constant(0, S64))
    widened = select(header.kind == Channel.SIGNED, (total << 8) + ((total >> 4) + (total >> 12) << 5), total * 257)
    rounded = _share(select(header.channel_bytes == 1, widened, total), constant(1, S64))
    return _unit(header, rounded.to(S32), constant(2, U32))


def _filter(header: Record, texels: Sequence[Value], fractions: Sequence[Value], out: Value) -> None:
    """A texel whose weight is zero plays no part, even if it is NaN."""
    weights = _weights(fractions)
    with loop(header.channels) as channel:
        numbers = [_number(header, texel, channel) for texel in texels]
        with when(header.kind == Channel.FLOAT):
            values = [select(w == 0, -0.0, flush(n.view(F32))) for w, n in zip(weights, numbers, strict=True)]
            out.store(_filtered_floats(header, [each.to(F64) for each in values], weights), channel)
        with otherwise():
            out.store(_filtered_integers(header, numbers, weights), channel)


def _cube_face(x: Value, y: Value, z: Value) -> tuple[Value, list[Value]]:
    """As the programming guide's table has it. Gives the face, and normalized coordinates on it."""
    on_z = (absolute(z) >= absolute(x)) & (absolute(z) >= absolute(y))
    on_y = ~on_z & (absolute(y) >= absolute(x))
    major = select(on_z, z, select(on_y, y, x))
    is_back = major < 0.0
    s = select(on_z, select(is_back, -x, x), select(on_y, x, select(is_back, z, -z)))
    t = select(on_y, select(is_back, -z, z), -y)
    face = on_z.to(S64) * 4 + on_y.to(S64) * 2 + is_back.to(S64)
    return face, [(each / absolute(major) + 1.0) * 0.5 for each in (s, t)]


@routine(PTR, PTR, PTR, PTR)
def _sample(pointer: Value, at: Value, out: Value, taps: Value, *, geometry: str, is_exact: bool, gathers: int) -> None:
    """`at` has the coordinates, which name a texel if `is_exact`. `taps` gets the address of each texel that is read.

    `gathers` is the channel whose four texels are given, or -1.
    """
    header, is_layered, is_cube = Record(Header, pointer), geometry[0] == "a", geometry.endswith("cube")
    coordinates = [at.load(F32, axis + is_layered) for axis in range(3 if is_cube else int(geometry[-2]))]
    faces = CUBE_FACES if is_cube else 1
    layer = minimum(at.load(U32).to(S64), maximum(header.layers // faces, 1) - 1) if is_layered else constant(0, S64)
    if is_cube:
        face, coordinates = _cube_face(*coordinates)
        layer = minimum(layer * faces + face, header.layers - 1)
    base = header.address + (layer * header.stride2).unsigned

    def read_point(indices: Sequence[Value]) -> None:
        taps.store(texel := _texel(header, base, indices))
        with loop(header.channels) as channel:
            out.store(_point(header, texel, channel), channel)

    if is_exact:
        read_point([_index(header, axis, each.view(S32).to(S64)) for axis, each in enumerate(coordinates)])
        return
    coordinates += [constant(0.0, F32)] * (geometry == "1d")  # so with a border, half of a filter falls outside
    is_filtered = header.is_linear >= int(gathers < 0)
    places = [_fixed(header, axis, each, is_filtered) for axis, each in enumerate(coordinates)]
    with when(~is_filtered):
        read_point([_index(header, axis, place >> _FRACTION_BITS) for axis, place in enumerate(places)])
    with otherwise():
        for axis, place in enumerate(places if gathers < 0 else ()):
            last = (getattr(header, f"size{axis}") - 1) * _ONE
            places[axis] = select(getattr(header, f"mode{axis}") == Addressing.CLAMP, clamp(place, 0, last), place)
        ends = [[_index(header, i, (at >> _FRACTION_BITS) + step) for step in (0, 1)] for i, at in enumerate(places)]
        corners = ([pair[tap >> axis & 1] for axis, pair in enumerate(ends)] for tap in range(1 << len(ends)))
        texels = [_texel(header, base, corner) for corner in corners]
        for tap, texel in enumerate(texels):
            taps.store(texel, tap)
        if gathers >= 0:
            with when(header.channels > gathers):
                for index, tap in enumerate(_GATHER_ORDER):
                    number = _number(header, texels[tap], constant(gathers, U32))
                    unit = _filtered_integers(header, [number], [constant(_ONE, S64)])
                    out.store(select(header.has_unit_values != 0, unit, number), index)
        else:
            _filter(header, texels, [place & _ONE - 1 for place in places], out)


def _place(f: Form) -> str:
    return f"[object;at:b32*{_COORDINATES[f.geom]}]"


def _fetch_operands(f: Form) -> str:
    gradients = ", ".join(f"{name}:f32*{_GRADIENTS[f.geom]}" for name in ("dx", "dy"))
    return f"d=b32*4|resident=pred?, {_place(f)}, " + {"level": "level:b32", "grad": gradients}.get(f.get("mip"), "")


_fetch = partial(instruction, operands=_fetch_operands, unit=Unit.MEMORY, dtype="u32 s32 f32")


@_fetch(
    "tex.<mip>?.<geom>.v4.<dtype>.<ctype>",
    valid=lambda f: f.ctype == "f32" or "cube" not in f.geom,
    mip="base level grad",
    geom=" ".join(_COORDINATES),
    ctype="s32 f32",
)
@_fetch("tld4.<channel>.<geom>.v4.<dtype>.<ctype>", channel="r g b a", geom="2d a2d cube acube", ctype="f32")
def fetch(m: Machine, f: Form) -> None:
    """No texture has mipmaps, so every level of detail gives the same texels."""
    at, values = scratch(16), scratch(LANES * _CHANNELS * 4)
    taps, sizes = scratch(LANES * _MOST_TAPS * 8), scratch(LANES * 4)
    zero_bytes(values, LANES * _CHANNELS * 4)
    if m.observed:
        zero_bytes(taps, LANES * _MOST_TAPS * 8)
    variant = {"geometry": f.geom, "is_exact": f.ctype == "s32", "gathers": "rgba".find(f.get("channel") or "-")}
    with each_bit(m.mask) as lane:
        header = _header_of(m, lane, TEXTURE)
        m.locate(_GLOBAL, header.address, header.bytes, lane, what="the texture's memory", quiet=True)
        for index, coordinate in enumerate(m.scalars("at", lane)):
            at.store(coordinate, index)
        own = taps + lane * (_MOST_TAPS * 8)
        _sample(header.pointer, at, values + lane * (_CHANNELS * 4), own, **variant)
        if m.observed:
            sizes.store(header.stride0.to(U32), lane)
            with loop(_MOST_TAPS) as tap:
                own.store(select(own.load(U64, tap) - header.address < header.bytes, own.load(U64, tap), 0), tap)
    if m.observed:
        _report(m, taps, sizes.load(U32.times(LANES)))
    m.set_all("d", [_column(values, U32, channel, _CHANNELS) for channel in range(_CHANNELS)])
    if m.has("resident"):
        m.set("resident", constant(1, BOOL))


def _column(rows: Value, type: Type, column: Value | int, width: int) -> Value:
    """Of a table that has a row for each lane."""
    found = vector([0] * LANES, type)
    for lane in range(LANES):
        found = found.with_lane(lane, rows.load(type, lane * width + column))
    return found


def _report(m: Machine, taps: Value, sizes: Value) -> None:
    with loop(_MOST_TAPS) as tap:
        addresses = _column(taps, U64, tap, _MOST_TAPS)
        for size in _TEXEL_BYTES:
            with when((lanes := to_mask((addresses != 0) & (sizes == size)) & m.mask) != 0):
                m.touch_lanes(_GLOBAL, Address(addresses), size, lanes=lanes)


def _element(f: Form) -> tuple[Type, int]:
    return Type("u", int(f.type[1:])), int(f.vec[1:] or 1)


def _surface_pointers(m: Machine, f: Form, *, write: bool) -> Value:
    """x counts bytes. A lane that is outside the surface reads zeros or writes nowhere, unless it traps."""
    (type, count), addresses, is_layered = _element(f), scratch(LANES * 8), f.geom[0] == "a"
    size = type.size * count
    zero_bytes(addresses, LANES * 8)
    with each_bit(m.mask) as lane:
        header, given = _header_of(m, lane, SURFACE), [each.signed.to(S64) for each in m.scalars("at", lane)]
        layer = given.pop(0) if is_layered else constant(0, S64)
        x, y, z = [*given[: int(f.geom[-2])], constant(0, S64), constant(0, S64)][:3]
        m.require(x % size == 0, "misaligned", f"a surface's x is {{}}, and must be a multiple of {size}", x, lane=lane)
        lasts = header.size0 * header.stride0 - size, header.size1 - 1, header.size2 * header.layers - 1
        wanted = x, y, z + layer
        a, b, c = (clamp(each, 0, last) for each, last in zip(wanted, lasts, strict=True))
        is_inside = (a == x) & (b == y) & (c == z + layer)
        if f.mode == "trap":
            problem = "byte {} of row {} in slice {} is outside the surface"
            m.require(is_inside, "out-of-bounds", problem, *wanted, lane=lane)
        address = header.address + (a + b * header.stride1 + c * header.stride2).unsigned
        addresses.store(address if f.mode == "clamp" else select(is_inside, address, 0), lane)
    found = addresses.load(U64.times(LANES))
    return m.pointers(_GLOBAL, Address(found), size, write=write, lanes=to_mask(found != 0) & m.mask)


_surface = partial(
    instruction,
    unit=Unit.MEMORY,
    valid=lambda f: (f.vec, f.type) != ("v4", "b64"),
    geom="1d 2d 3d a1d a2d",
    vec="v2 v4",
    type="b8 b16 b32 b64",
    mode="trap clamp zero",
)


@_surface("suld.b.<geom>.<cop>?.<vec>?.<type>.<mode>", lambda f: f"d=type*vec~, {_place(f)}", cop="ca cg cs cv")
def load_surface(m: Machine, f: Form) -> None:
    (type, count), pointers, values = _element(f), _surface_pointers(m, f, write=False), scratch(LANES * 16)
    with each_bit(m.mask) as lane:
        for index in range(count):
            values.store(pointers.load(PTR, lane).load(type, index), lane + index * LANES)
    m.set_all("d", [values.load(type.times(LANES), index) for index in range(count)])


@_surface("sust.b.<geom>.<cop>?.<vec>?.<type>.<mode>", lambda f: f"{_place(f)}, a:type*vec~", cop="wb cg cs wt")
def store_surface(m: Machine, f: Form) -> None:
    pointers = _surface_pointers(m, f, write=True)
    with each_bit(m.mask) as lane:
        for index, value in enumerate(m.scalars("a", lane)):
            pointers.load(PTR, lane).store(value, index)


@instruction("txq|suq.<question>.b32", "d=b32, [object]", Unit.MEMORY, question=" ".join(_QUERIES))
def query(m: Machine, f: Form) -> None:
    answers = scratch(LANES * 4)
    with each_bit(m.mask) as lane:
        header = _header_of(m, lane, TEXTURE if f.opcode.startswith("txq") else SURFACE)
        answers.store(getattr(header, _QUERIES[f.question]).to(U32), lane)
    m.set("d", answers.load(U32.times(LANES)))


refuse("istypep sured", "texture references and reductions on surfaces are not implemented; use objects and atom")
