"""tcgen05.ld and tcgen05.st: a warp's registers, to and from its quadrant of Tensor Memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from warpglass.codegen.floats import canonical
from warpglass.codegen.flow import Variable, loop, scratch
from warpglass.codegen.ops import absolute, concatenate, is_nan, maximum, minimum, select, trailing_zeros, zero_bytes
from warpglass.codegen.types import F32, U32
from warpglass.codegen.value import Value
from warpglass.errors import LoadError
from warpglass.isa.float_operands import ordered
from warpglass.isa.machine import LANES, TENSOR_COLUMNS, Machine
from warpglass.isa.matrix.layouts import COLUMN_BYTES
from warpglass.isa.registry import Form
from warpglass.isa.signature import value_type
from warpglass.isa.sparse_vectors import best_two
from warpglass.isa.tcgen05.tensor_memory import (
    QUADRANT_BYTES,
    QUADRANTS,
    TensorMemory,
    TmemAddress,
    bands_at,
    own_rank,
    tcgen05,
)

_MAX_REGISTERS = 128
_REPEATS = "x1 x2 x4 x8 x16 x32 x64 x128"
_SPLIT = "16x32bx2"


class _Shape(NamedTuple):
    """`thread` and `register` each give a lane and a column, and a cell is at the sum of the two."""

    lanes: int
    columns: int  # of one repeat
    registers: int
    thread: Callable[[int], tuple[int, int]]
    register: Callable[[Value], tuple[Value | int, Value]]


_SHAPES = {
    "32x32b": _Shape(32, 1, 1, lambda t: (t, 0), lambda r: (0, r)),
    "16x64b": _Shape(16, 2, 1, lambda t: (t // 4 + t % 2 * 8, t // 2 % 2), lambda r: (0, r * 2)),
    "16x128b": _Shape(16, 4, 2, lambda t: (t // 4, t % 4), lambda r: (r % 2 * 8, r // 2 * 4)),
    "16x256b": _Shape(16, 8, 4, lambda t: (t // 4, t % 4 * 2), lambda r: (r // 2 % 2 * 8, r // 4 * 8 + r % 2)),
    _SPLIT: _Shape(16, 1, 1, lambda t: (t % 16, 0), lambda r: (0, r)),
}


def _count(f: Form) -> int:
    return _SHAPES[f.shape].registers * int(f.num[1:])


class _Fragment:
    """The cells of each register. With packing, a register has the low halves of two adjacent columns."""

    def __init__(self, m: Machine, f: Form) -> None:
        m.converge()
        self._shape = shape = _SHAPES[f.shape]
        self._width = 1 + bool(f.get("pack"))
        split = m.constant("split") if m.has("split") else 0
        if not 0 <= split < TENSOR_COLUMNS:
            raise LoadError(f"immHalfSplitoff of {f.opcode} is {split}; use a number of columns")
        address = m.lane_address("taddr", trailing_zeros(m.mask)).to(U32)
        addresses = m.address("taddr").value.to(U32)
        problem = "taddr must be the same in all lanes of the warp, not {:#x} and {:#x}"
        m.require(addresses == address, "trap", problem, address, addresses)
        tmem, place = TensorMemory(m, own_rank(m, f)), TmemAddress.of("taddr", address)
        warp = m.special("%warpid").lane(0)
        first = warp % QUADRANTS * LANES
        rule = f"warp {{}} reaches only lanes {{}} to {{}}, and .{f.shape} starts at a multiple of {shape.lanes}"
        # The hardware takes the quadrant from the warp, so kernels such as DeepGEMM's leave it out.
        lane = select(place.lane < LANES, place.lane + first.to(place.lane.type), place.lane)
        tmem.require_lane(place, lane & ~(LANES - shape.lanes) == first, rule, warp, first, first + LANES - 1)
        count = shape.columns * int(f.num[1:]) * self._width
        columns = tmem.columns(place, count + split)
        for distance in sorted({0, split}):
            tmem.touch(place.column + distance, count, bands_at(lane, shape.lanes), write="st" in f)
        self._start = columns + warp % QUADRANTS * QUADRANT_BYTES + place.lane % LANES * U32.size
        self._threads = [self._offset(*shape.thread(t)) + t // 16 * split * COLUMN_BYTES for t in range(LANES)]
        self._run = {"32x32b": 32, _SPLIT: 16}.get(f.shape, 1)  # threads whose cells are adjacent

    def _offset(self, lane: Any, column: Any) -> Any:
        return column * (self._width * COLUMN_BYTES) + lane * U32.size

    def _runs(self, register: Value, half: int) -> list[Value]:
        start = self._start + self._offset(*self._shape.register(register)) + half * COLUMN_BYTES
        return [start + offset for offset in self._threads[:: self._run]]

    def read(self, register: Value) -> Value:
        low, *high = (
            concatenate([run.load(U32.times(self._run)) for run in self._runs(register, half)])
            for half in range(self._width)
        )
        return low & 0xFFFF | high[0] << 16 if high else low

    def write(self, register: Value, source: Value) -> None:
        for half in range(self._width):
            for index, run in enumerate(self._runs(register, half)):
                words = source.load(U32.times(self._run), index)
                run.store(words >> 16 * half & 0xFFFF if self._width == 2 else words)


_move = partial(tcgen05, valid=lambda f: _count(f) <= _MAX_REGISTERS, shape=" ".join(_SHAPES), num=_REPEATS)


@_move(
    "tcgen05.ld.sync.aligned.<shape>.<num>.<pack>?.b32",
    lambda f: f"r=b32*{_count(f)}&, [taddr], #split if {_SPLIT}",
    pack="pack::16b",
)
def load(m: Machine, f: Form) -> None:
    fragment = _Fragment(m, f)
    with loop(_count(f)) as register:
        m.registers("r").at(register).store(fragment.read(register))


@_move(
    "tcgen05.st.sync.aligned.<shape>.<num>.<pack>?.b32",
    lambda f: f"[taddr], #split if {_SPLIT}, r:b32*{_count(f)}&",
    pack="unpack::16b",
)
def store(m: Machine, f: Form) -> None:
    fragment = _Fragment(m, f)
    with loop(_count(f)) as register:
        fragment.write(register, m.registers("r").at(register))


def _reduced(f: Form, a: Value, b: Value) -> Value:
    extreme = minimum if f.operation == "min" else maximum
    if f.type != "f32":
        return extreme(a, b)
    result = ordered(extreme(ordered(a), ordered(b))).view(F32)
    return canonical(select(is_nan(a), a if f.NaN else b, select(is_nan(b), b if f.NaN else a, result)))


@_move(
    "tcgen05.ld.red.sync.aligned.<shape>.<num>.<operation>.abs?.NaN?.<type>",
    lambda f: f"r=b32*{_count(f)}&, result=type, [taddr], #split if {_SPLIT}",
    since="sm_103f sm_110f",
    valid=lambda f: f.type == "f32" or not (f.abs or f.NaN),
    shape=f"32x32b {_SPLIT}",
    num=_REPEATS.removeprefix("x1 "),
    operation="min max",
    type="f32 u32 s32",
)
def load_and_reduce(m: Machine, f: Form) -> None:
    load(m, f)

    def loaded(register: Value | int) -> Value:
        value = m.registers("r").at(register).load(value_type(f.type).times(LANES))
        return absolute(value) if f.abs else value

    result = Variable(loaded(0))
    with loop(_count(f), 1) as register:
        result.set(_reduced(f, result.get(), loaded(register)))
    m.set("result", result.get())


@tcgen05("tcgen05.<what>.sync.aligned", "", what="wait::ld wait::st")
def wait(m: Machine, f: Form) -> None:
    """Loads and stores are complete as they are issued, so only the warp's lanes have to meet."""
    m.converge()


_REGISTER = U32.times(LANES)
_GROUP, _GROUPS_A_WORD = 4, 8
_NAN_RANK = 0x7FFF_FFFF


def _words(f: Form) -> int:
    return -(-int(f.num[1:]) // (_GROUP * _GROUPS_A_WORD))


def _rank(f: Form, key: Value) -> Value:
    return select(is_nan(key), _NAN_RANK, ordered(key) if f.operation == "max" else ~ordered(key))


@tcgen05(
    "tcgen05.ld.red?.spcompress.sync.aligned.<shape>.<num>.<operation>.sp::2:4.abs?.NaN?.<type>.b2",
    lambda f: f"indices=b32*{_words(f)}, r=b32*{int(f.num[1:]) // 2}&, result=f32 if red, [taddr]",
    since="sm_107a",
    valid=lambda f: f.red or not f.NaN,
    shape="32x32b",
    num="x4 x8 x16 x32 x64 x128",
    operation="min max",
    type="f32",
)
def load_compressed(m: Machine, f: Form) -> None:
    """Rubin makes activations 2:4 sparse on their way out."""
    fragment, indices = _Fragment(m, f), scratch(_words(f) * _REGISTER.size)
    zero_bytes(indices, _words(f) * _REGISTER.size)
    extreme = Variable(F32.times(LANES))
    with loop(int(f.num[1:]) // _GROUP) as group:
        numbers = [fragment.read(group * _GROUP + at).view(F32) for at in range(_GROUP)]
        keys = [absolute(number) for number in numbers] if f.abs else numbers
        word, chosen = group // _GROUPS_A_WORD, best_two([_rank(f, key) for key in keys])
        pair = (chosen[0] | chosen[1] << 2) << group % _GROUPS_A_WORD * 4
        indices.store(indices.load(_REGISTER, word) | pair, word)
        for place, index in enumerate(chosen):
            low, high = (select(index & 1 != 0, numbers[at + 1], numbers[at]) for at in (0, 2))
            m.registers("r").at(group * 2 + place).store(select(index > 1, high, low))
        if f.red:
            best = _reduced(f, _reduced(f, keys[0], keys[1]), _reduced(f, keys[2], keys[3]))
            extreme.set(select(group == 0, best, _reduced(f, extreme.get(), best)))
    m.set_all("indices", [indices.load(_REGISTER, word) for word in range(_words(f))])
    if f.red:
        m.set("result", extreme.get())
