"""What nvcc's generated code registers, and launches, attributes and occupancy."""

from __future__ import annotations

import ctypes
import math
import struct
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from warpglass.cuda.abi import Int, Interface, Pointer, Size, UInt
from warpglass.cuda.functions import Function
from warpglass.cuda.runtime.state import Symbol
from warpglass.cuda.runtime.structures import Dim3, FunctionAttributes, KernelParameters, LaunchConfig
from warpglass.engine import geometry
from warpglass.hardware.spec import WARP_SIZE
from warpglass.runtime import pointers
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.memory import Kind
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import Event

VALUE_BYTES = 64

_ATTRIBUTE = struct.Struct(f"i4x{VALUE_BYTES}s")
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC, _EVENTS = 2, 4, 6, (7, 12)
_CARVEOUT = 9
_CARVEOUTS = (-1, 100, 0, 50)  # for each cudaFuncCache
_BUFFER, _BUFFER_SIZE = 1, 2  # keys in a launch's `extra`
_SharedForBlock = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int32)


@dataclass(frozen=True)
class Attributes:
    """The value of each launch attribute that was given. Those that no property here reads are hints."""

    values: dict[int, bytes] = field(default_factory=dict)

    @staticmethod
    def of(config: LaunchConfig) -> Attributes:
        array = pointers.read_bytes(config.attributes, config.attribute_count * _ATTRIBUTE.size)
        return Attributes(dict(_ATTRIBUTE.iter_unpack(array)))

    def value(self, kind: int) -> bytes:
        return self.values.get(kind, b"").ljust(VALUE_BYTES, b"\0")

    def is_set(self, kind: int) -> bool:
        return any(self.value(kind)[:4])

    @property
    def cluster(self) -> geometry.Dim3 | None:
        sizes = Dim3.from_buffer_copy(self.value(_CLUSTER)).sizes
        return sizes if any(sizes) else None

    @property
    def events(self) -> list[int]:
        return [int.from_bytes(self.values[kind][:8], "little") for kind in _EVENTS if kind in self.values]


class KernelNode(NamedTuple):
    """What a graph keeps of a launch beside the launch itself. New parameters leave the attributes as they are."""

    function: int
    attributes: Attributes


def bind_launch(
    function: Function, config: LaunchConfig | KernelParameters, values: list[bytes], given: Attributes, is_node: bool
) -> KernelLaunch:
    shapes, is_cooperative = (config.grid.sizes, config.block.sizes), given.is_set(_COOPERATIVE)
    work = function.launch(*shapes, values, config.shared_bytes, given.cluster, is_cooperative, is_node)
    work.is_cooperative, work.is_programmatic = is_cooperative, given.is_set(_PROGRAMMATIC)
    return work


class Kernels(Interface):
    def __cudaRegisterLinkedBinary(self, register_symbols: Pointer, wrapper: Pointer) -> None:
        """Each relocatable object calls this under a name of its own, which nvcc's device link would have defined."""
        ctypes.CFUNCTYPE(None, ctypes.c_uint64)(register_symbols)(self.keep(struct.pack("QQ", wrapper, True)))

    def __cudaRegisterManagedVar(self, binary: Pointer, out: Pointer, _: Pointer, name: Pointer) -> None:
        """The host reaches the variable through the pointer at `out`, and names it by that pointer's value."""
        symbol = self.runtime.managed_variables[out] = Symbol(self.runtime.binary(binary), pointers.read_text(name))
        address, size = self.runtime.variable(out)
        self.runtime.managed_variables[address] = symbol
        self.memory.register(address, size, kind=Kind.MANAGED)
        pointers.write_word(out, address)

    def __cudaPopCallConfiguration(self) -> None:
        """The gate answers where one was pushed."""
        raise CudaError(Status.MISSING_CONFIGURATION)

    def cudaGetKernel(self, out: Pointer, stub: Pointer) -> None:
        require(self.runtime.symbol(stub), Status.INVALID_FUNCTION)
        pointers.write_word(out, stub)

    def cudaGetFuncBySymbol(self, out: Pointer, function: Function) -> None:
        self.give(out, function)

    def _launch(self, kernel: int, config: LaunchConfig, given: Attributes, arguments: int, extra: int = 0) -> None:
        require(not (arguments and extra), reason="pass a kernel's arguments in kernelParams or in extra, not in both")
        function, stream = self.runtime.function(kernel), self.stream(config.stream)
        values = function.split_arguments(_packed_arguments(extra)) if extra else function.read_arguments(arguments)
        work = bind_launch(function, config, values, given, stream.capture is not None)
        self.scheduler.submit(stream, work, KernelNode(kernel, given))
        for event in given.events:
            self.scheduler.record(self.get(event, Event), stream)

    def cudaLaunchKernel(
        self, kernel: Pointer, grid: Dim3, block: Dim3, arguments: Pointer, shared_bytes: Size, stream: Pointer
    ) -> None:
        self._launch(kernel, LaunchConfig(grid, block, shared_bytes, stream), Attributes(), arguments)

    def cudaLaunchCooperativeKernel(
        self, kernel: Pointer, grid: Dim3, block: Dim3, arguments: Pointer, shared_bytes: Size, stream: Pointer
    ) -> None:
        attributes = Attributes({_COOPERATIVE: b"\1"})
        self._launch(kernel, LaunchConfig(grid, block, shared_bytes, stream), attributes, arguments)

    def cudaLaunchKernelExC(self, configuration: Pointer, kernel: Pointer, arguments: Pointer) -> None:
        config = pointers.read(LaunchConfig, configuration)
        self._launch(kernel, config, Attributes.of(config), arguments)

    def cuLaunchKernel(
        self, kernel: Pointer, gx: UInt, gy: UInt, gz: UInt, bx: UInt, by: UInt, bz: UInt,
        shared_bytes: UInt, stream: Pointer, arguments: Pointer, extra: Pointer,
    ) -> None:  # fmt: skip
        config = LaunchConfig(Dim3(gx, gy, gz), Dim3(bx, by, bz), shared_bytes, stream)
        self._launch(kernel, config, Attributes(), arguments, extra)

    def cuLaunchCooperativeKernel(
        self, kernel: Pointer, gx: UInt, gy: UInt, gz: UInt, bx: UInt, by: UInt, bz: UInt,
        shared_bytes: UInt, stream: Pointer, arguments: Pointer,
    ) -> None:  # fmt: skip
        self.cudaLaunchCooperativeKernel(kernel, Dim3(gx, gy, gz), Dim3(bx, by, bz), arguments, shared_bytes, stream)

    def cuLaunchKernelEx(self, configuration: Pointer, kernel: Pointer, arguments: Pointer, extra: Pointer) -> None:
        config = _driver_config(configuration)
        self._launch(kernel, config, Attributes.of(config), arguments, extra)

    def cudaFuncSetAttribute(self, function: Function, attribute: Int, value: Int) -> None:
        function.set_attribute(attribute, value)

    def cuKernelSetAttribute(self, attribute: Int, value: Int, function: Function) -> None:
        function.set_attribute(attribute, value)

    def cudaFuncSetCacheConfig(self, kernel: Pointer, preference: UInt) -> None:
        require(preference < len(_CARVEOUTS))
        self.runtime.function(kernel).set_attribute(_CARVEOUT, _CARVEOUTS[preference])

    def cudaFuncSetSharedMemConfig(self, function: Function) -> None:
        """Banks have one size on every GPU that CUDA 13 supports."""

    def cuFuncSetBlockShape(self, function: Function) -> None:
        """PyCUDA calls this, but only cuLaunchGrid would read the shape, and that is refused."""

    def cudaFuncGetAttributes(self, out: Pointer, function: Function) -> None:
        pointers.write(out, _attributes_of(function))

    def cuFuncGetAttribute(self, out: Pointer, attribute: UInt, function: Function) -> None:
        found = _attributes_of(function)
        in_order = [
            *(found.max_threads, found.shared_bytes, found.constant_bytes, found.local_bytes, found.registers),
            *(found.ptx_version, found.binary_version, found.caches_in_l1, found.max_dynamic_shared_bytes),
            *(found.carveout, found.needs_cluster, *found.required_cluster.sizes),
            *(found.allows_large_clusters, found.scheduling_policy),
        ]
        require(attribute < len(in_order), reason=f"function attribute {attribute} is not supported")
        pointers.write_int(out, in_order[attribute])

    def cudaFuncGetName(self, out: Pointer, function: Function) -> None:
        pointers.write_word(out, self.keep(function.kernel.name.encode()))

    def cudaFuncGetParamCount(self, function: Function, out: Pointer) -> None:
        pointers.write_word(out, len(function.kernel.parameter_sizes))

    def cudaFuncGetParamInfo(self, function: Function, index: Size, out_offset: Pointer, out_size: Pointer) -> None:
        places = list(function.kernel.program.places.params.items())
        require(index < len(places))
        pointers.write_word(out_offset, places[index][1])
        pointers.write_wanted((out_size, places[index][0].size))

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, out: Pointer, function: Function, threads: Int, shared_bytes: Size
    ) -> None:
        pointers.write_int(out, function.active_blocks(threads, shared_bytes))

    def cudaOccupancyAvailableDynamicSMemPerBlock(
        self, out: Pointer, function: Function, blocks: Int, threads: Int
    ) -> None:
        require(0 < blocks <= function.active_blocks(threads, 0))
        sizes = range(function.max_dynamic_shared_bytes + 1)
        too_much = bisect_left(sizes, True, key=lambda size: function.active_blocks(threads, size) < blocks)
        pointers.write_word(out, too_much - 1)

    def cudaOccupancyMaxActiveClusters(self, out: Pointer, function: Function, configuration: Pointer) -> None:
        pointers.write_int(out, _active_clusters(function, pointers.read(LaunchConfig, configuration)))

    def cuOccupancyMaxActiveClusters(self, out: Pointer, kernel: Pointer, configuration: Pointer) -> None:
        config = _driver_config(configuration)
        pointers.write_int(out, _active_clusters(self.runtime.function(kernel), config))

    def cudaOccupancyMaxPotentialClusterSize(self, out: Pointer, function: Function, configuration: Pointer) -> None:
        pointers.write_int(out, _largest_cluster(function, pointers.read(LaunchConfig, configuration)))

    def cuOccupancyMaxPotentialClusterSize(self, out: Pointer, kernel: Pointer, configuration: Pointer) -> None:
        config = _driver_config(configuration)
        pointers.write_int(out, _largest_cluster(self.runtime.function(kernel), config))

    def cuOccupancyMaxPotentialBlockSize(
        self, out_grid: Pointer, out_block: Pointer, kernel: Pointer, shared_for: Pointer, shared_bytes: Size,
        limit: Int,
    ) -> None:  # fmt: skip
        """The largest block among those that keep the most threads on an SM, and the grid that fills the GPU."""
        require(limit >= 0)
        function = self.runtime.function(kernel)
        largest = min(limit or function.max_threads, function.max_threads)
        shared = _SharedForBlock(shared_for) if shared_for else lambda _: shared_bytes
        sizes = largest, *range(largest - largest % WARP_SIZE, 0, -WARP_SIZE)
        blocks = {threads: function.active_blocks(threads, shared(threads)) for threads in sizes}
        best = max(blocks, key=lambda threads: threads * blocks[threads])
        pointers.write_int(out_grid, blocks[best] * self.gpu.spec.sms)
        pointers.write_int(out_block, best if blocks[best] else 0)

    __cudaLaunchKernel = cudaLaunchKernel
    cudaKernelSetAttributeForDevice = cudaFuncSetAttribute
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = cudaOccupancyMaxActiveBlocksPerMultiprocessor


def _attributes_of(function: Function) -> FunctionAttributes:
    return FunctionAttributes(
        shared_bytes=function.resources.static_shared_bytes,
        constant_bytes=function.kernel.program.image.constants.nbytes,
        local_bytes=function.resources.stack_bytes,
        max_threads=function.max_threads,
        registers=function.resources.registers,
        ptx_version=function.kernel.module.target.capability,
        binary_version=function.kernel.gpu.spec.capability,
        max_dynamic_shared_bytes=function.max_dynamic_shared_bytes,
        carveout=-1 if function.carveout is None else function.carveout,
        needs_cluster="explicitcluster" in function.directives,
        required_cluster=Dim3(*function.required_cluster),
        allows_large_clusters=function.allows_large_clusters,
    )


def _active_clusters(function: Function, config: LaunchConfig, blocks: int = 0) -> int:
    """Of so many `blocks`, or else of the size that the launch or the kernel asks for."""
    blocks = blocks or math.prod(Attributes.of(config).cluster or function.required_cluster)
    return function.active_clusters(math.prod(config.block.sizes), config.shared_bytes, blocks)


def _largest_cluster(function: Function, config: LaunchConfig) -> int:
    fixed = math.prod(function.required_cluster)
    sizes = [fixed] if fixed else range(function.max_cluster_blocks, 0, -1)
    return next((size for size in sizes if _active_clusters(function, config, size)), 0)


def _driver_config(address: int) -> LaunchConfig:
    """CUlaunchConfig is the runtime's structure, but for a narrower size of shared memory."""
    config = pointers.read(LaunchConfig, address)
    config.shared_bytes &= 0xFFFF_FFFF
    return config


def _packed_arguments(extra: int) -> bytes:
    """`extra` lists keys and values, up to a zero."""
    given: dict[int, int] = {}
    while key := pointers.read_words(extra, 1)[0]:
        require(key in (_BUFFER, _BUFFER_SIZE) and key not in given, reason="a launch's extra has an unknown key")
        given[key] = pointers.read_words(extra + 8, 1)[0]
        extra += 16
    if not given:
        return b""
    require(len(given) == 2, reason="a launch's extra needs both a buffer and its size")
    return bytes(pointers.read_words(given[_BUFFER], pointers.read_words(given[_BUFFER_SIZE], 1)[0], ctypes.c_uint8))
