"""A block's Tensor Memory, which it has to itself: the addresses into it, and its allocation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from warpglass.codegen.flow import Variable, loop, when
from warpglass.codegen.ops import copy_bytes, minimum, popcount, select, trailing_zeros
from warpglass.codegen.types import U32, U64
from warpglass.codegen.value import Value, as_value, constant
from warpglass.isa.machine import TENSOR_COLUMNS, TENSOR_UNIT_COLUMNS, Access, Machine
from warpglass.isa.matrix.layouts import COLUMN_BYTES
from warpglass.isa.registry import DATACENTER_BLACKWELL, Form, Unit, instruction

RUBIN = 107
K_96_CAPABILITIES = (103, RUBIN)

QUADRANTS = 4  # of 32 lanes, one for each warp of a warpgroup
BAND_LANES, ALL_BANDS, ALTERNATE_BANDS = 16, 0xFF, 0x55  # observers follow the lanes in bands
_UNIT = TENSOR_UNIT_COLUMNS
QUADRANT_BYTES = TENSOR_COLUMNS * COLUMN_BYTES
_USUAL_COLUMNS = 512
_NOWHERE = 1 << 16

tcgen05 = partial(instruction, unit=Unit.TENSOR, since=DATACENTER_BLACKWELL, group="cta_group::1 cta_group::2")


@dataclass(frozen=True)
class TmemAddress:
    """A Tensor Memory address, and the operand that gave it."""

    name: str
    lane: Value
    column: Value

    @staticmethod
    def of(name: str, address: Value) -> TmemAddress:
        address = address.to(U32)
        return TmemAddress(name, address >> 16, address & 0xFFFF)


def units(column: Value, columns: Value) -> Value:
    """A mask of the units that some columns lie in. Those beyond any Tensor Memory set a bit that is never held."""
    first, last = (minimum(at // _UNIT, TENSOR_COLUMNS // _UNIT) for at in (column, column + columns - 1))
    return (2 << last) - (1 << first)


def bands_at(lane: Value, lanes: int) -> Value:
    return (1 << -(-lanes // BAND_LANES)) - 1 << lane // BAND_LANES


def shift_down(cells: Value, columns: Value | int) -> None:
    """Each of a quadrant's lanes but the last takes the cells of the next."""
    with loop(columns) as index:
        column = cells + index * COLUMN_BYTES
        copy_bytes(column, column + U32.size, COLUMN_BYTES - U32.size)


class TensorMemory:
    """The Tensor Memory of one block of the cluster. Faults blame `lane`."""

    def __init__(self, m: Machine, rank: Value, lane: Value | int = -1) -> None:
        self.m, self.rank, self.lane = m, rank, lane
        self.ledger, self._cells = m.tensor_memory(rank)

    def columns(self, place: TmemAddress, count: Value | int) -> Value:
        """A pointer to the first of so many allocated columns, in the first quadrant."""
        count, held = as_value(count, U32), self.ledger.held
        problem = (
            f"{place.name} reaches columns {{}} to {{}} of Tensor Memory, but the block of rank {{}} has not allocated "
            "them all: it holds {} columns"
        )
        details = place.column, place.column + count - 1, self.rank, popcount(held) * _UNIT
        self.m.require(units(place.column, count) & ~held == 0, "out-of-bounds", problem, *details, lane=self.lane)
        return self._cells + place.column.to(U64) * COLUMN_BYTES

    def touch(self, column: Value, count: Value | int, bands: Value | int = ALL_BANDS, *, write: bool = False) -> None:
        lanes = self.m.mask if isinstance(self.lane, int) else 1 << self.lane
        self.m.touch_tensor_memory(self.rank, bands, column, as_value(count, U32), lanes, write=write)

    def require_lane(self, place: TmemAddress, condition: Value, rule: str, *details: Value) -> None:
        problem = f"{place.name} starts at lane {{}} of Tensor Memory, but {rule}"
        self.m.require(condition, "out-of-bounds", problem, place.lane, *details, lane=self.lane)


def blocks_of(f: Form) -> int:
    return int(f.group[-1])


def own_rank(m: Machine, f: Form) -> Value:
    rank, size = m.special("%cluster_ctarank"), m.special("%cluster_nctarank")
    if f.get("group") == "cta_group::2":
        problem = "cta_group::2 needs a pair of blocks, but the cluster has {}; launch clusters of an even size"
        m.require(size % 2 == 0, "trap", problem, size)
    return rank


@contextmanager
def each_tensor_memory(m: Machine, f: Form, lane: Value) -> Iterator[TensorMemory]:
    """Of this block, or of both blocks of its pair."""
    first = own_rank(m, f) & -blocks_of(f)
    with loop(first + blocks_of(f), first) as rank:
        yield TensorMemory(m, rank, lane)


def _columns(m: Machine, f: Form) -> Value:
    count = m.scalar("columns", trailing_zeros(m.mask))
    problem = "nCols must be the same in all lanes of the warp, not {} in one"
    m.require(m.get("columns") == count, "trap", problem, count)
    most = TENSOR_COLUMNS if f.exclusive and m.capability == RUBIN else _USUAL_COLUMNS
    is_whole = count % _UNIT == 0 if f.exclusive else popcount(count) == 1
    rule = f"a multiple of {_UNIT}" if f.exclusive else "a power of two"
    problem = f"nCols is {{}}, but it must be {rule} from {_UNIT} to {most}"
    m.require(is_whole & (count >= _UNIT) & (count <= most), "trap", problem, count)
    return count


def _first_free(tmem: TensorMemory, count: Value, is_exclusive: bool) -> Value:
    held = tmem.ledger.held
    if is_exclusive:
        return select(held == 0, constant(0, U32), _NOWHERE)
    found = Variable(constant(_NOWHERE, U32))
    with when(tmem.ledger.is_exclusive == 0), loop(_USUAL_COLUMNS, step=count) as column:
        found.set(select((found.get() == _NOWHERE) & (units(column, count) & held == 0), column, found.get()))
    return found.get()


def _meet_peer(m: Machine, tmem: TensorMemory) -> None:
    ledger, peer = tmem.ledger, TensorMemory(m, tmem.rank ^ 1).ledger
    with when(ledger.requests == ledger.grants):
        ledger.requests += 1
        m.signal()
    reason = "waits for a warp of its peer, the block of rank {}, to join this tcgen05.alloc"
    m.wait(select(peer.requests < ledger.requests, m.mask, 0), reason, tmem.rank ^ 1)


@tcgen05("tcgen05.alloc.exclusive?.<group>.sync.aligned.<space>?.b32", "[to], columns:u32", space="shared::cta")
def allocate(m: Machine, f: Form) -> None:
    m.converge()
    tmem, count, lane = TensorMemory(m, own_rank(m, f)), _columns(m, f), trailing_zeros(m.mask)
    ledger = tmem.ledger
    m.require(ledger.has_relinquished == 0, "trap", "tcgen05.alloc after the block's tcgen05.relinquish_alloc_permit")
    if blocks_of(f) == 2:
        _meet_peer(m, tmem)
    column = _first_free(tmem, count, bool(f.exclusive))
    reason = "waits for {} columns of Tensor Memory, while its own block holds {}"
    m.wait(select(column == _NOWHERE, m.mask, 0), reason, count, popcount(ledger.held) * _UNIT)
    ledger.held |= units(column, count)
    ledger.grants, ledger.is_exclusive = ledger.requests, int(bool(f.exclusive))
    m.answer_for_tensor_memory()
    m.locate(Access.of(f.space), m.lane_address("to", lane), U32.size, lane, align=U32.size, write=True).store(column)


@tcgen05("tcgen05.dealloc.exclusive?.<group>.sync.aligned.b32", "address:b32, columns:u32")
def deallocate(m: Machine, f: Form) -> None:
    m.converge()
    tmem, count = TensorMemory(m, own_rank(m, f)), _columns(m, f)
    ledger, address = tmem.ledger, m.scalar("address", trailing_zeros(m.mask))
    freed = units(select(address < _NOWHERE, address, _NOWHERE), count)
    problem = "taddr {:#x} and nCols {} are not Tensor Memory that tcgen05.alloc gave this block; it holds {} columns"
    is_held = (address % _UNIT == 0) & (freed & ~ledger.held == 0)
    m.require(is_held, "out-of-bounds", problem, address, count, popcount(ledger.held) * _UNIT)
    problem = "tcgen05.dealloc must have .exclusive if and only if its tcgen05.alloc has"
    m.require(ledger.is_exclusive == int(bool(f.exclusive)), "trap", problem)
    tmem.touch(address, count, write=True)
    ledger.held &= ~freed
    ledger.is_exclusive = select(ledger.held == 0, 0, ledger.is_exclusive)
    m.signal()


@tcgen05("tcgen05.relinquish_alloc_permit.<group>.sync.aligned", "")
def relinquish(m: Machine, f: Form) -> None:
    m.converge()
    TensorMemory(m, own_rank(m, f)).ledger.has_relinquished = 1
