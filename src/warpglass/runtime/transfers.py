"""Copies and fills of one, two or three dimensions."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from warpglass import operators
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime import pointers
from warpglass.runtime.memory import Kind, Memory
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.work import Access, NodeType, Work

Route = Literal["device", "to_device", "to_host"]


class Extent(NamedTuple):
    width: int  # in bytes
    height: int = 1
    depth: int = 1


@dataclass(frozen=True)
class Side:
    """`pitch` is the bytes from row to row, and `rows` the rows of a slice. `on_device` is what the caller claims."""

    address: int
    on_device: bool = False
    pitch: int = 0
    rows: int = 0

    def box_at(self, x: int, y: int, z: int, extent: Extent) -> Side:
        """A box must end within its row and its slice. `x` counts bytes."""
        if 0 not in extent:
            require(not self.pitch or x + extent.width <= self.pitch, reason="the box runs past the end of its rows")
            is_sliced = z or extent.depth > 1
            require(not is_sliced or y + extent.height <= self.rows, reason="the box runs past the end of its slices")
        return replace(self, address=self.row_start(y, z) + x)

    def checked_kind(self, memory: Memory, extent: Extent) -> Kind:
        width, height, depth = extent
        require(height * depth == 1 or self.pitch >= width, Status.INVALID_PITCH)
        require(depth == 1 or self.rows >= height)
        require(self.address, reason="a pointer is null")
        kind = memory.kind_of(self.address, ((depth - 1) * self.rows + height - 1) * self.pitch + width)
        if self.on_device and kind is Kind.PAGEABLE and not memory.spec.reaches_pageable_memory:
            raise CudaError(Status.INVALID_VALUE, f"{self.address:#x} is not in any live allocation of the GPU")
        return kind

    def access(self, extent: Extent) -> Access:
        if extent.height * extent.depth == 1:
            return Access(self.address, extent.width)
        return Access(self.address, extent.width, (extent.depth, extent.height), (self.rows * self.pitch, self.pitch))

    def view(self, extent: Extent, element_bytes: int = 1) -> np.ndarray:
        span = (ctypes.c_char * (self.access(extent).end - self.address)).from_address(self.address)
        shape = extent.depth, extent.height, extent.width // element_bytes
        strides = self.rows * self.pitch, self.pitch, element_bytes
        return np.ndarray(shape, f"u{element_bytes}", memoryview(span), strides=strides)

    def row_start(self, y: int, z: int) -> int:
        return self.address + (z * self.rows + y) * self.pitch


@dataclass(eq=False)
class Copy(Work):
    memory: Memory
    target: Side
    source: Side
    extent: Extent

    kind = NodeType.MEMCPY

    def __post_init__(self) -> None:
        to_device, from_device = self.direction
        self.route: Route = "device" if to_device == from_device else "to_device" if to_device else "to_host"
        self.copy_engine = None if self.route == "device" else self.route
        self.name = f"memcpy {'HD'[from_device]}to{'HD'[to_device]}"
        self.size = math.prod(self.extent)

    @property
    def reads(self) -> Sequence[Access]:
        return [self.source.access(self.extent)]

    @property
    def writes(self) -> Sequence[Access]:
        return [self.target.access(self.extent)]

    @property
    def is_pinned(self) -> bool:
        return all(self.memory.kind_of(side.address, 0) is not Kind.PAGEABLE for side in (self.target, self.source))

    def costs(self, spec: GpuSpec, cached_bytes: float) -> Sequence[operators.Cost]:
        regions = [self.memory.find(side.address) for side in (self.target, self.source)] if self.memory.peers else ()
        is_peer = len({each.device for each in regions if each and each.kind is Kind.DEVICE}) > 1
        copy = operators.Copy(self.size, "peer" if is_peer else self.route, self.is_pinned)
        return [operators.cost(copy, spec, cached_bytes)]

    def host_us(self, spec: GpuSpec) -> float:
        return spec.launch.call_us if self.route == "device" else spec.host.copy_call_us

    def check(self) -> tuple[Kind, ...]:
        """The kinds of the target and the source; none, if nothing moves."""
        sides = () if 0 in self.extent else (self.target, self.source)
        return tuple(side.checked_kind(self.memory, self.extent) for side in sides)

    @property
    def direction(self) -> tuple[bool, bool]:
        """Whether the target and the source are the GPU's memory."""
        target, source = (self.memory.kind_of(side.address, 0) >= Kind.DEVICE for side in (self.target, self.source))
        return target, source

    def run(self) -> None:
        if not (kinds := self.check()):
            return
        if Kind.PAGEABLE not in kinds and self.size > self.extent.width:
            self.target.view(self.extent)[...] = self.source.view(self.extent)
            return
        move = pointers.move if Kind.PAGEABLE in kinds else ctypes.memmove
        for z in range(self.extent.depth):
            for y in range(self.extent.height):
                move(self.target.row_start(y, z), self.source.row_start(y, z), self.extent.width)


@dataclass(eq=False)
class Fill(Work):
    """`pattern` is one element."""

    memory: Memory
    target: Side
    pattern: bytes
    extent: Extent

    kind = NodeType.MEMSET
    name = "memset"

    @property
    def writes(self) -> Sequence[Access]:
        return [self.target.access(self.extent)]

    def costs(self, spec: GpuSpec, cached_bytes: float) -> Sequence[operators.Cost]:
        return [operators.cost(operators.Memset(math.prod(self.extent)), spec)]

    def check(self) -> None:
        if 0 not in self.extent:
            require(self.target.address % len(self.pattern) == 0)
            self.target.checked_kind(self.memory, self.extent)

    def run(self) -> None:
        self.check()
        if 0 not in self.extent:
            self.target.view(self.extent, len(self.pattern)).fill(int.from_bytes(self.pattern, "little"))
