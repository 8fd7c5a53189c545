"""A kernel, and how it is launched."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from warpglass.api.arguments import pack
from warpglass.api.checking import Report, check
from warpglass.api.occupancy import occupancy, register_shortage
from warpglass.api.shapes import dimensions, integer
from warpglass.engine.geometry import checked_geometry
from warpglass.engine.launch import Launch, Observer
from warpglass.engine.program.program import Program
from warpglass.errors import LaunchError
from warpglass.hardware.catalogue import find_gpu, for_timing
from warpglass.hardware.occupancy import Occupancy
from warpglass.hardware.spec import GpuSpec
from warpglass.ptx.steering import follows_pointers
from warpglass.ptx.syntax import Function
from warpglass.runtime.launches import Configuration, KernelLaunch, LoadedKernel, Shape
from warpglass.toolchain.names import demangle

if TYPE_CHECKING:
    from warpglass.api.module import Module
    from warpglass.api.profile import Profile
    from warpglass.timing.result import Progress

_KEPT_GEOMETRIES = 64


class Kernel(LoadedKernel):
    def __init__(self, module: Module, program: Program) -> None:
        self.module, self.gpu, self.memory = module, module.gpu, module.gpu.memory
        super().__init__(self.gpu.device, program, module.ptx, self.gpu.numerics == "exact")
        self.checked_geometry = lru_cache(_KEPT_GEOMETRIES)(partial(checked_geometry, program, self.gpu.spec))
        self.register_shortage = lru_cache(partial(register_shortage, module.ptx, program.entry, self.gpu.spec))

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.gpu.spec.name}>"

    def sibling(self, symbol: str) -> Kernel:
        return self.module[symbol]

    @property
    def entry(self) -> Function:
        return self.program.entry

    @property
    def parameter_sizes(self) -> list[int]:
        return [parameter.size for parameter in self.program.places.params]

    @property
    def static_shared_bytes(self) -> int:
        return self.program.places.static_shared_bytes

    def __call__(
        self,
        grid: Shape,
        block: Shape,
        args: Sequence[Any] = (),
        shared_bytes: int = 0,
        cluster: Shape | None = None,
        carveout: int | None = None,
    ) -> None:
        """Run to the end. Arrays change in place. `carveout` is a preference, which no result depends on."""
        launch = self.bind(Configuration(grid, block, args, shared_bytes, cluster, carveout))
        if self.gpu.is_direct:
            launch.run()
        else:
            self.gpu.issue(launch, self.gpu.scheduler.legacy, waits=True)

    def check(
        self,
        grid: Shape,
        block: Shape,
        args: Sequence[Any] = (),
        shared_bytes: int = 0,
        cluster: Shape | None = None,
        carveout: int | None = None,
        *,
        strict: bool = False,
        seed: int | None = None,
        after: Report | None = None,
    ) -> Report:
        """Run, and report races, missing waits and fences, faults and deadlocks. Arrays change in place.

        `strict` makes findings of the notes. Each `seed` gives another order of blocks and warps.
        `after` is the report of the launch that this one overlaps, as a programmatic dependent launch.
        """
        seed = None if seed is None else integer("seed", seed, 0, 1 << 64)
        launch = self.bind(Configuration(grid, block, args, shared_bytes, cluster, carveout))
        return check(launch, strict, seed, after)

    def profile(
        self,
        grid: Shape,
        block: Shape,
        args: Sequence[Any] = (),
        shared_bytes: int = 0,
        cluster: Shape | None = None,
        carveout: int | None = None,
        *,
        sample: bool = True,
        warm: bool = False,
        spec: GpuSpec | None = None,
        progress: Progress | None = None,
    ) -> Profile:
        """Predict the launch's time and counters. Arrays stay as they were.

        Without `sample`, every block runs and every SM is simulated. `spec` times it on another GPU, or an altered one.
        With `warm`, it is also timed straight after itself, on what it left in the L2.
        """
        from warpglass.api.profile import Profile
        from warpglass.report.profile.progress import shown
        from warpglass.timing import model

        if progress is not None and not callable(progress):
            raise LaunchError(f"progress is {reprlib.repr(progress)}; pass a function of a stage and a share, or None")
        timed = for_timing(self.gpu.spec if spec is None else find_gpu(getattr(spec, "spec", spec)))
        launch = self.bind(Configuration(grid, block, args, shared_bytes, cluster, carveout))
        with nullcontext(progress) if progress else shown(self.name, "profiling") as update:
            return Profile.of(model.profile(launch.prepare, timed, carveout, sample, update, warm))

    def prepare(
        self,
        grid: Shape,
        block: Shape,
        args: Sequence[Any] = (),
        shared_bytes: int = 0,
        cluster: Shape | None = None,
        carveout: int | None = None,
        *,
        observer: Observer | None = None,
    ) -> Launch:
        """A checked launch that has not begun, for `GPU.run_together`."""
        return self.bind(Configuration(grid, block, args, shared_bytes, cluster, carveout)).prepare(observer=observer)

    def bind(self, configuration: Configuration, is_captured: bool = False) -> KernelLaunch:
        """The work item. One that `is_captured` runs later, when a caching allocator may count its memory as free."""
        grid, block, args, shared_bytes, cluster, carveout = configuration
        places, memory = self.program.places, self.gpu.memory
        try:
            if carveout is not None:
                integer("carveout", carveout, -1, 100)
            clustered = None if cluster is None else dimensions("the cluster", cluster)
            shared_bytes = integer("shared_bytes", shared_bytes)
            shape = dimensions("the grid", grid), dimensions("the block", block)
            geometry = self.checked_geometry(*shape, clustered, shared_bytes)
            if problem := self.register_shortage(geometry.threads):
                raise LaunchError(problem)
            params, allocations = pack(places.params, places.param_bytes, args, self.argument_names)
        except LaunchError as error:
            raise LaunchError(f"cannot launch {demangle(self.name)}: {error}") from None
        if not memory.is_empty:
            with self.gpu.host.lock:
                allocations = memory.reachable(params, allocations, self.follows_pointers, is_captured)
        launch = KernelLaunch(self, configuration, geometry, params, allocations)
        if is_captured:
            launch.reached_later = memory.reached_later(params, self.follows_pointers, allocations)
        return launch

    @cached_property
    def follows_pointers(self) -> bool:
        return follows_pointers(self.entry)

    def occupancy(
        self,
        block: Shape,
        shared_bytes: int = 0,
        *,
        grid: Shape | None = None,
        carveout: int | None = None,
        cluster: Shape | None = None,
    ) -> Occupancy:
        """With the registers and the static shared memory that ptxas gives this kernel."""
        return occupancy(
            self.gpu,
            threads=block,
            shared_bytes=shared_bytes,
            carveout=carveout,
            grid=grid,
            cluster=cluster,
            kernel=self,
        )
