"""Copies and fills, and the variables that they may name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from warpglass.cuda.abi import Device, Int, Interface, Pointer, Size, UInt, parameters_of
from warpglass.cuda.runtime.structures import CopyParameters, FillParameters, PitchedPointer, Place, Triple
from warpglass.cuda.runtime.textures import Array
from warpglass.runtime import pointers
from warpglass.runtime.status import Status, require
from warpglass.runtime.tasks import Stream
from warpglass.runtime.transfers import Copy, Extent, Fill, Side

_TO_DEVICE, _FROM_DEVICE, _WITHIN_DEVICE, INFERRED = 1, 2, 3, 4  # cudaMemcpyKind
HOST, DEVICE, _ARRAY, _UNIFIED = 1, 2, 3, 4  # CUmemorytype
_DIRECTIONS = {"HtoD": _TO_DEVICE, "DtoH": _FROM_DEVICE, "DtoD": _WITHIN_DEVICE, "": INFERRED}

# The members of one side of CUDA_MEMCPY2D and CUDA_MEMCPY3D, each of which takes a word.
_SIDE_2D = ("x", "y", "type", "host", "device", "array", "pitch")
_SIDE_3D = ("x", "y", "z", "lod", "type", "host", "device", "array", "reserved", "pitch", "rows")


def _claims(direction: int) -> tuple[bool, bool]:
    """Whether the target and the source are said to be on the device."""
    require(0 <= direction <= INFERRED, Status.INVALID_DIRECTION)
    return direction in (_TO_DEVICE, _WITHIN_DEVICE), direction in (_FROM_DEVICE, _WITHIN_DEVICE)


class Transfers(Interface):
    """Each method only describes its transfer, for a stream or a graph. `export_transfer` makes the C functions."""

    def cudaMemcpy(self, target: Pointer, source: Pointer, size: Size, direction: Int) -> Copy:
        to_device, from_device = _claims(direction)
        return Copy(self.memory, Side(target, to_device), Side(source, from_device), Extent(size))

    def cudaMemcpyPeer(self, target: Pointer, to: Device, source: Pointer, origin: Device, size: Size) -> Copy:
        return self.cudaMemcpy(target, source, size, _WITHIN_DEVICE)

    def cudaMemcpy2D(
        self, target: Pointer, target_pitch: Size, source: Pointer, source_pitch: Size, width: Size,
        height: Size, direction: Int,
    ) -> Copy:  # fmt: skip
        to_device, from_device = _claims(direction)
        require(width <= min(target_pitch, source_pitch), Status.INVALID_PITCH, "the width is more than a pitch")
        sides = Side(target, to_device, target_pitch), Side(source, from_device, source_pitch)
        return Copy(self.memory, *sides, Extent(width, height))

    def _side(self, place: Place, on_device: bool, extent: Extent) -> Side:
        if place.array:
            require(not place.pointer.address, reason="a side of a copy is an array or a pointer, not both")
            array, at = self.get(place.array, Array), place.position
            return array.box_at(at.x * array.texel.size, at.y, at.z, extent)
        pointer, at = place.pointer, place.position
        require(pointer.pitch >= extent.width or extent.height * extent.depth <= 1, Status.INVALID_PITCH)
        return Side(pointer.address, on_device, pointer.pitch, pointer.rows).box_at(at.x, at.y, at.z, extent)

    def cudaMemcpy3D(self, parameters: Pointer) -> Copy:
        given = pointers.read(CopyParameters, parameters)
        to_device, from_device = _claims(given.direction)
        array = given.source.array or given.target.array  # with one, the width counts its texels
        width = given.extent.x * (self.get(array, Array).texel.size if array else 1)
        extent = Extent(width, given.extent.y, given.extent.z)
        sides = self._side(given.target, to_device, extent), self._side(given.source, from_device, extent)
        return Copy(self.memory, *sides, extent)

    def cudaMemcpy2DToArray(
        self, array: Pointer, x: Size, y: Size, source: Pointer, pitch: Size, width: Size, height: Size,
        direction: Int,
    ) -> Copy:  # fmt: skip
        target = self.get(array, Array).box_at(x, y, 0, Extent(width, height))
        return self.cudaMemcpy2D(target.address, target.pitch, source, pitch, width, height, direction)

    def cudaMemcpy2DFromArray(
        self, target: Pointer, pitch: Size, array: Pointer, x: Size, y: Size, width: Size, height: Size,
        direction: Int,
    ) -> Copy:  # fmt: skip
        source = self.get(array, Array).box_at(x, y, 0, Extent(width, height))
        return self.cudaMemcpy2D(target, pitch, source.address, source.pitch, width, height, direction)

    def cudaMemcpy2DArrayToArray(
        self, target: Pointer, to_x: Size, to_y: Size, source: Pointer, x: Size, y: Size, width: Size,
        height: Size, direction: Int,
    ) -> Copy:  # fmt: skip
        side = self.get(source, Array).box_at(x, y, 0, Extent(width, height))
        return self.cudaMemcpy2DToArray(target, to_x, to_y, side.address, side.pitch, width, height, direction)

    def _byte_of(self, array: int, x: int, y: int) -> int:
        return self.get(array, Array).box_at(x, y, 0, Extent(0)).address

    def cudaMemcpyToArray(self, array: Pointer, x: Size, y: Size, source: Pointer, size: Size, direction: Int) -> Copy:
        return self.cudaMemcpy(self._byte_of(array, x, y), source, size, direction)

    def cudaMemcpyFromArray(
        self, target: Pointer, array: Pointer, x: Size, y: Size, size: Size, direction: Int
    ) -> Copy:
        return self.cudaMemcpy(target, self._byte_of(array, x, y), size, direction)

    def _within(self, symbol: int, size: int, offset: int) -> int:
        address, room = self.runtime.variable(symbol)
        require(offset + size <= room, reason=f"{size} bytes at offset {offset} do not fit a variable of {room}")
        return address + offset

    def cudaMemcpyToSymbol(self, symbol: Pointer, source: Pointer, size: Size, offset: Size, direction: Int) -> Copy:
        require(direction in (_TO_DEVICE, _WITHIN_DEVICE, INFERRED), Status.INVALID_DIRECTION)
        return self.cudaMemcpy(self._within(symbol, size, offset), source, size, direction)

    def cudaMemcpyFromSymbol(self, target: Pointer, symbol: Pointer, size: Size, offset: Size, direction: Int) -> Copy:
        require(direction in (_FROM_DEVICE, _WITHIN_DEVICE, INFERRED), Status.INVALID_DIRECTION)
        return self.cudaMemcpy(target, self._within(symbol, size, offset), size, direction)

    def cudaMemset(self, address: Pointer, value: Int, size: Size) -> Fill:
        return Fill(self.memory, Side(address, True), bytes([value & 0xFF]), Extent(size))

    def cudaMemset2D(self, address: Pointer, pitch: Size, value: Int, width: Size, height: Size) -> Fill:
        return Fill(self.memory, Side(address, True, pitch), bytes([value & 0xFF]), Extent(width, height))

    def cudaMemset3D(self, pointer: PitchedPointer, value: Int, extent: Triple) -> Fill:
        side = Side(pointer.address, True, pointer.pitch, pointer.rows)
        return Fill(self.memory, side, bytes([value & 0xFF]), Extent(extent.x, extent.y, extent.z))

    def memset_node(self, parameters: Pointer) -> Fill:
        given = pointers.read(FillParameters, parameters)
        require(given.element_bytes in (1, 2, 4))
        return self.memset_2d(given.address, given.pitch, given.value, given.width, given.height, given.element_bytes)

    def memset_2d(self, target: Pointer, pitch: Size, value: UInt, width: Size, height: Size, size: int) -> Fill:
        """Of elements of `size` bytes."""
        pattern = value.to_bytes(4, "little")[:size]
        return Fill(self.memory, Side(target, True, pitch), pattern, Extent(width * size, height))

    def memset_1d(self, target: Pointer, value: UInt, count: Size, size: int) -> Fill:
        return self.memset_2d(target, 0, value, count, 1, size)

    def driver_copy(self, description: Pointer, dimensions: int = 3) -> Copy:
        members = _SIDE_3D if dimensions == 3 else _SIDE_2D
        count = len(members)
        words = pointers.read_words(description, 2 * count + dimensions)
        extent = Extent(*words[2 * count :])
        described = (dict(zip(members, words[at : at + count], strict=True)) for at in (0, count))
        source, target = (self._driver_side(each, extent) for each in described)
        return Copy(self.memory, target, source, extent)

    def _driver_side(self, members: dict[str, int], extent: Extent) -> Side:
        kind, rows = members["type"] & 0xFFFF_FFFF, members.get("rows", 0)
        require(HOST <= kind <= _UNIFIED)
        memory = Side(members["host" if kind == HOST else "device"], kind == DEVICE, members["pitch"], rows)
        whole = self.get(members["array"], Array) if kind == _ARRAY else memory
        return whole.box_at(members["x"], members["y"], members.get("z", 0), extent)


def export_transfer(owner: type[Interface], name: str, async_name: str, describe: Callable[..., Copy | Fill]) -> None:
    """The asynchronous form takes a stream last."""

    def start(self: Interface, arguments: Sequence[int], handle: int, is_async: bool) -> None:
        transfer, stream = describe(self, *arguments), self.stream(handle)
        if not is_async and name.startswith("cuda"):
            self.scheduler.captures.refuse([stream], Status.CAPTURE_UNSUPPORTED)
        if isinstance(transfer, Copy):
            self.gpu.copy(transfer, stream, is_async)
        else:
            self.gpu.fill(transfer, stream)

    parameters = parameters_of(describe)
    owner.export(name, lambda self, *rest: start(self, rest, 0, False), parameters)
    owner.export(async_name, lambda self, *rest: start(self, rest[:-1], rest[-1], True), [*parameters, Pointer])


_export = partial(export_transfer, Transfers)
for _name, _describe in vars(Transfers).items():
    if _name.startswith("cuda"):
        _export(_name, f"{_name}Async", _describe)
for _name, _direction in _DIRECTIONS.items():
    _describe, _version = partial(Transfers.cudaMemcpy, direction=_direction), "_v2" if _name else ""
    _export(f"cuMemcpy{_name}{_version}", f"cuMemcpy{_name}Async{_version}", _describe)
for _count in (2, 3):
    _export(f"cuMemcpy{_count}D_v2", f"cuMemcpy{_count}DAsync_v2", partial(Transfers.driver_copy, dimensions=_count))
for _bits in (8, 16, 32):
    _export(f"cuMemsetD{_bits}_v2", f"cuMemsetD{_bits}Async", partial(Transfers.memset_1d, size=_bits // 8))
    _export(f"cuMemsetD2D{_bits}_v2", f"cuMemsetD2D{_bits}Async", partial(Transfers.memset_2d, size=_bits // 8))


class Copies(Interface):
    def cudaGetSymbolAddress(self, out: Pointer, symbol: Pointer) -> None:
        pointers.write_word(out, self.runtime.variable(symbol)[0])

    def cudaGetSymbolSize(self, out: Pointer, symbol: Pointer) -> None:
        pointers.write_word(out, self.runtime.variable(symbol)[1])

    def cudaMemcpyBatchAsync(
        self, targets: Pointer, sources: Pointer, sizes: Pointer, count: Size,
        hints: Pointer, hint_starts: Pointer, hint_count: Size, stream: Pointer,
    ) -> None:  # fmt: skip
        require(0 < hint_count <= count)
        columns = [pointers.read_words(array, count) for array in (targets, sources, sizes)]
        for target, source, size in zip(*columns, strict=True):
            copy = Transfers.of(self.runtime).cudaMemcpy(target, source, size, INFERRED)
            self.gpu.copy(copy, self.stream(stream), is_async=True)

    def cuStreamWriteValue32_v2(self, stream: Stream, address: Pointer, value: UInt) -> None:
        self.gpu.fill(Fill(self.memory, Side(address, True), value.to_bytes(4, "little"), Extent(4)), stream)

    def cuStreamWriteValue64_v2(self, stream: Stream, address: Pointer, value: Size) -> None:
        self.gpu.fill(Fill(self.memory, Side(address, True), value.to_bytes(8, "little"), Extent(8)), stream)


def described(transfer: Copy | Fill) -> CopyParameters | FillParameters:
    width, height, depth = transfer.extent
    if isinstance(transfer, Fill):
        side, size = transfer.target, len(transfer.pattern)
        value = int.from_bytes(transfer.pattern, "little")
        return FillParameters(side.address, side.pitch, value, size, width // size, height)
    places = [
        Place(0, Triple(), PitchedPointer(side.address, side.pitch or width, width, side.rows or height))
        for side in (transfer.source, transfer.target)
    ]
    to_device, from_device = transfer.direction
    return CopyParameters(*places, Triple(width, height, depth), _TO_DEVICE * to_device + _FROM_DEVICE * from_device)
