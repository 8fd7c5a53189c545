"""Several GPUs, joined by NVLink."""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warpglass.api.arrays import as_buffer
from warpglass.api.gpu import GPU
from warpglass.engine.device import Fabric
from warpglass.errors import Error
from warpglass.hardware.spec import GpuSpec
from warpglass.isa.machine import ENDPOINT_SHIFT, MULTICAST_WINDOW
from warpglass.isa.tma.layout import CHUNK

_USUAL_DOMAIN = 8


class Multicast(NamedTuple):
    """`address` is a pointer for multimem instructions, and `endpoint` the identifier for fabric ones."""

    address: int
    endpoint: int


class Node:
    """`count` GPUs of one kind, each of which reaches the others' memory. `node[0]` is a `GPU` made with `options`."""

    def __init__(self, gpu: str | os.PathLike[str] | GpuSpec = "h100", count: int = 2, **options: Any) -> None:
        first = GPU(gpu, **options)
        links = first.spec.links
        if not links.nvlink_gb_per_s:
            raise Error(f"{first.name} has no NVLink, so it has no peers; choose a GPU such as h100 or b200")
        most = links.nvlink_gpus or _USUAL_DOMAIN
        if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= most:
            raise Error(f"count is {reprlib.repr(count)}, but NVLink joins from 1 to {most} of {first.name}")
        self.gpus = (first, *(GPU(first.spec, **options) for _ in range(count - 1)))
        self._fabric = Fabric()
        for number, each in enumerate(self.gpus):
            each.device.fabric, each.device.number = self._fabric, number

    def __repr__(self) -> str:
        return f"Node({self.gpus[0].name!r}, {len(self)})"

    def __len__(self) -> int:
        return len(self.gpus)

    def __iter__(self) -> Iterator[GPU]:
        return iter(self.gpus)

    def __getitem__(self, number: int) -> GPU:
        return self.gpus[number]

    def place(self, array: Any, gpu: int) -> int:
        """Put an array in the memory of the GPU of that number, where every GPU reaches it. Gives its pointer."""
        if isinstance(gpu, bool) or not isinstance(gpu, int) or not 0 <= gpu < len(self):
            raise Error(f"gpu is {reprlib.repr(gpu)}; this node's GPUs are numbered 0 to {len(self) - 1}")
        buffer, homes = as_buffer(array), self._fabric.homes
        allocation = buffer.allocation(f"placed array {len(homes)}, on GPU {gpu}")
        start, end = allocation.own_range
        for other, home in homes.items():
            if other.own_range[0] < end and start < other.own_range[1]:
                raise Error(f"this array overlaps one that is already on GPU {home}; place each array once")
        homes[allocation] = gpu
        return buffer.address

    def endpoint(self, array: Any) -> int:
        """The identifier by which fabric instructions reach a placed array, or a dense part of one."""
        _, start, size = self._bound(array)
        return self._fabric.add_endpoint([start], size, is_multicast=False)

    def multicast(self, arrays: Sequence[Any]) -> Multicast:
        """One name for placed arrays of one size, each on another GPU."""
        if not isinstance(arrays, list | tuple) or not arrays:
            raise Error(f"multicast takes a list of placed arrays, not {reprlib.repr(arrays)}")
        homes, starts, sizes = zip(*map(self._bound, arrays), strict=True)
        if len(set(homes)) < len(homes) or len(set(sizes)) > 1:
            raise Error(f"these arrays have {sizes} bytes, on GPUs {homes}; give arrays of one size, one on each GPU")
        endpoint = self._fabric.add_endpoint(starts, sizes[0], is_multicast=True)
        return Multicast(MULTICAST_WINDOW + (endpoint << ENDPOINT_SHIFT), endpoint)

    def _bound(self, array: Any) -> tuple[int, int, int]:
        """The GPU, the address and the size of what an endpoint is to name."""
        buffer = as_buffer(array)
        start, end = buffer.allocation("").own_range
        if start != buffer.address or end - start != math.prod(buffer.shape) * buffer.itemsize or start % CHUNK:
            raise Error(f"an endpoint needs a contiguous array that starts on a multiple of {CHUNK} bytes; copy it")
        for allocation, home in self._fabric.homes.items():
            if allocation.own_range[0] <= start and end <= allocation.own_range[1]:
                return home, start, end - start
        raise Error("this array is on no GPU of the node; give it to Node.place first")
