"""Kernels with their attributes, and the launches that CUDA accepts of them."""

from __future__ import annotations

import math

from warpglass.api.kernel import Kernel
from warpglass.api.occupancy import resources_of
from warpglass.engine.geometry import Dim3
from warpglass.errors import LaunchError
from warpglass.hardware.occupancy import Demand, Occupancy
from warpglass.hardware.spec import WARP_SIZE
from warpglass.runtime import pointers
from warpglass.runtime.launches import Configuration, KernelLaunch
from warpglass.runtime.status import CudaError, Status, require
from warpglass.toolchain.names import demangle
from warpglass.toolchain.ptxas import Resources

PORTABLE_CLUSTER_BLOCKS = 8

# cudaFuncAttribute and CUfunction_attribute agree on these.
_MAX_DYNAMIC_SHARED, _CARVEOUT, _CLUSTER_WIDTH, _CLUSTER_DEPTH, _NON_PORTABLE, _SCHEDULING_POLICY = 8, 9, 11, 13, 14, 15


class Function:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self._spec = kernel, kernel.gpu.spec
        self.directives = kernel.program.entry.directives
        self.max_dynamic_shared_bytes = max(self._spec.block.default_shared_bytes - kernel.static_shared_bytes, 0)
        self.carveout: int | None = None
        self.required_cluster = [*self.directives.get("reqnctapercluster", ()), 0, 0, 0][:3]
        self.allows_large_clusters = False

    @property
    def resources(self) -> Resources:
        return resources_of(self.kernel, self._spec)

    @property
    def max_threads(self) -> int:
        sizes = self.directives.get("reqntid") or self.directives.get("maxntid") or (self._spec.block.max_threads,)
        counts = range(min(math.prod(sizes), self._spec.block.max_threads), 0, -WARP_SIZE)
        return next((threads for threads in counts if self.occupancy(threads, 0).limits["registers"]), 0)

    @property
    def max_cluster_blocks(self) -> int:
        limit = self._spec.max_cluster_blocks
        return limit if self.allows_large_clusters else min(limit, PORTABLE_CLUSTER_BLOCKS)

    def set_attribute(self, attribute: int, value: int) -> None:
        if attribute == _MAX_DYNAMIC_SHARED:
            room = self._spec.block.max_shared_bytes - self.kernel.static_shared_bytes
            require(0 <= value <= room, reason=f"{self._spec.name} has room for {room} bytes of dynamic shared memory")
            self.max_dynamic_shared_bytes = value
        elif attribute == _CARVEOUT:
            require(-1 <= value <= 100)
            self.carveout = None if value < 0 else value
        elif _CLUSTER_WIDTH <= attribute <= _CLUSTER_DEPTH:
            require(value >= 0)
            require("reqnctapercluster" not in self.directives, Status.NOT_PERMITTED)
            self.required_cluster[attribute - _CLUSTER_WIDTH] = value
        elif attribute == _NON_PORTABLE:
            self.allows_large_clusters = bool(value)
        else:
            require(attribute == _SCHEDULING_POLICY)

    def occupancy(self, threads: int, dynamic_shared_bytes: int, cluster_blocks: int | None = None) -> Occupancy:
        used = self.resources
        shared_bytes = used.static_shared_bytes + dynamic_shared_bytes
        demand = Demand(threads, used.registers, shared_bytes, used.barriers, self.carveout, cluster_blocks)
        return Occupancy(self._spec, demand)

    def active_blocks(self, threads: int, dynamic_shared_bytes: int) -> int:
        """On one SM."""
        require(threads > 0)
        if dynamic_shared_bytes > self.max_dynamic_shared_bytes:
            return 0
        return self.occupancy(threads, dynamic_shared_bytes).blocks_per_sm

    def active_clusters(self, threads: int, dynamic_shared_bytes: int, blocks: int) -> int:
        """On the GPU."""
        require(0 < blocks <= self.max_cluster_blocks, Status.INVALID_CLUSTER_SIZE)
        if not self.active_blocks(threads, dynamic_shared_bytes):
            return 0
        return self.occupancy(threads, dynamic_shared_bytes, blocks).blocks_per_wave // blocks

    def read_arguments(self, array: int) -> list[bytes]:
        """From an array that has a pointer to each."""
        sizes = self.kernel.parameter_sizes
        return list(map(pointers.read_bytes, pointers.read_words(array, len(sizes)), sizes))

    def split_arguments(self, packed: bytes) -> list[bytes]:
        arguments = self.kernel.split_arguments(packed)
        require(list(map(len, arguments)) == list(self.kernel.parameter_sizes))
        return arguments

    def launch(
        self,
        grid: Dim3,
        block: Dim3,
        arguments: list[bytes],
        shared_bytes: int,
        cluster: Dim3 | None,
        is_cooperative: bool,
        is_captured: bool,
    ) -> KernelLaunch:
        """Checked, and ready to be given to a stream."""
        if cluster is None and all(self.required_cluster):
            cluster = self.required_cluster[0], self.required_cluster[1], self.required_cluster[2]
        try:
            self._check_shape(grid, block, shared_bytes, cluster)
            self._check_room(math.prod(grid), math.prod(block), shared_bytes, cluster, is_cooperative)
        except CudaError as error:
            raise CudaError(error.status, f"cannot launch {demangle(self.kernel.name)}: {error.reason}") from None
        configuration = Configuration(grid, block, arguments, shared_bytes, cluster, self.carveout)
        launch = self.kernel.bind(configuration, is_captured)
        if (gpu := self.kernel.gpu).spec.reaches_pageable_memory:
            launch.allocations += gpu.memory.pageable(launch.params, self.kernel.follows_pointers)
        return launch

    def _check_shape(self, grid: Dim3, block: Dim3, shared_bytes: int, cluster: Dim3 | None) -> None:
        if not (all(grid) and all(block)):
            raise CudaError(Status.INVALID_VALUE, f"the grid {grid} or the block {block} is empty")
        require(
            shared_bytes <= self.max_dynamic_shared_bytes,
            reason=f"{shared_bytes} bytes of dynamic shared memory are over its {self.max_dynamic_shared_bytes}; "
            "raise cudaFuncAttributeMaxDynamicSharedMemorySize",
        )
        require(
            cluster is None or 0 < math.prod(cluster) <= self.max_cluster_blocks,
            Status.INVALID_CLUSTER_SIZE,
            f"the cluster {cluster} must have 1 to {self.max_cluster_blocks} blocks; more than "
            f"{PORTABLE_CLUSTER_BLOCKS} need cudaFuncAttributeNonPortableClusterSizeAllowed",
        )
        try:
            self.kernel.checked_geometry(grid, block, cluster, shared_bytes)
        except LaunchError as error:
            status = Status.INVALID_CLUSTER_SIZE if "cluster" in str(error) else Status.INVALID_VALUE
            raise CudaError(status, str(error)) from None

    def _check_room(
        self, blocks: int, threads: int, shared_bytes: int, cluster: Dim3 | None, is_cooperative: bool
    ) -> None:
        if problem := self.kernel.register_shortage(threads):
            raise CudaError(Status.OUT_OF_RESOURCES, problem)
        if is_cooperative:
            room = self.occupancy(threads, shared_bytes, cluster and math.prod(cluster)).blocks_per_wave
            require(
                blocks <= room, Status.COOPERATIVE_TOO_LARGE, f"{blocks} blocks are over the {room} that fit at once"
            )
