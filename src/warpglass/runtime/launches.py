"""A kernel, and a launch of it as a work item."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from warpglass.engine import workers
from warpglass.engine.children import TAIL_LAUNCH, Children, Request, Transfer
from warpglass.engine.device import Device
from warpglass.engine.geometry import Geometry, checked_geometry
from warpglass.engine.launch import Launch, Observer
from warpglass.engine.memory import Allocation
from warpglass.engine.native.handler import Handler
from warpglass.engine.program.program import Program
from warpglass.errors import LaunchError
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.memory import Memory
from warpglass.runtime.transfers import Copy, Extent, Fill, Side
from warpglass.runtime.work import NodeType, Work

Shape: TypeAlias = int | Sequence[int]

_WORD = 8


class Configuration(NamedTuple):
    """What a launch, `Kernel.prepare`, `Kernel.check` and `Kernel.profile` all take first, in this order."""

    grid: Shape
    block: Shape
    args: Sequence[Any] = ()
    shared_bytes: int = 0
    cluster: Shape | None = None
    carveout: int | None = None


class LoadedKernel:
    """`ptx` is its module's."""

    memory: Memory

    def __init__(self, device: Device, program: Program, ptx: str, is_exact: bool) -> None:
        self.device, self.program, self.ptx, self._is_exact = device, program, ptx, is_exact
        self.name = program.entry.name
        self.argument_names: Sequence[str] = ()  # what messages call the arguments, where a framework knows
        self._observed: dict[type[Handler], Program] = {}

    def sibling(self, symbol: str) -> LoadedKernel:
        """Another kernel of its module."""
        raise NotImplementedError

    def split_arguments(self, packed: bytes) -> list[bytes]:
        """From one buffer, laid out as its parameters are."""
        return [packed[at : at + parameter.size] for parameter, at in self.program.places.params.items()]

    def program_for(self, observer: Observer | None) -> Program:
        if observer is None:
            return self.program
        if (machine := observer.machine) not in self._observed:
            plain, capability = self.program, self.device.spec.capability
            self._observed[machine] = (
                plain.with_handlers(machine)
                if machine.runs_plain_code
                else Program(plain.image, plain.entry, capability, self._is_exact, machine)
            )
        return self._observed[machine]


@dataclass(eq=False)
class KernelLaunch(Work):
    """`allocations` is the memory that it can reach, as that was when it was issued.

    With `raises`, a fault is raised in the Python code that issued it, where it runs within that call.
    """

    kernel: LoadedKernel
    configuration: Configuration
    geometry: Geometry
    params: bytes
    allocations: list[Allocation]
    is_programmatic: bool = False
    is_cooperative: bool = True
    reached_later: Callable[[], list[Allocation]] = list  # by a graph's kernel: what was allocated after it was made
    raises: bool = False
    after: KernelLaunch | None = None  # among launches that run together, the one before it in its stream
    call_us: float | None = None  # the host's time, where a framework takes longer than a call from C
    children: Children | None = None  # of its latest run, where something will run them

    kind = NodeType.KERNEL

    def __post_init__(self) -> None:
        self.name = self.kernel.name

    def host_us(self, spec: GpuSpec) -> float:
        return self.call_us or spec.launch.call_us

    @property
    def polls(self) -> bool:
        """Whether it may be waiting for another stream, or for the host."""
        return self.kernel.program.polls_memory

    def words(self) -> Iterator[tuple[int, bytes, Allocation | None, int]]:
        """Each parameter's index with each word of it, what that points into, and its value. A struct has several."""
        for index, (parameter, at) in enumerate(self.kernel.program.places.params.items()):
            for start in range(at, at + parameter.size, _WORD):
                word = self.params[start : min(start + _WORD, at + parameter.size)]
                address = int.from_bytes(word, "little")
                holders = (each for each in self.allocations if each.start <= address < each.end)
                yield index, word, next(holders, None) if len(word) == _WORD else None, address

    @property
    def updates_argument(self) -> bool:
        from warpglass.check.dataflow import updates_argument

        program = self.kernel.program
        offsets = list(program.places.params.values())
        return updates_argument(program, {offsets[index] for index, _, held, _ in self.words() if held})

    @property
    def lacks_grid_barrier(self) -> bool:
        return not self.is_cooperative and "%envreg1" in self.kernel.program.specials

    def prepare(self, *, observer: Observer | None = None) -> Launch:
        kernel, live = self.kernel, [each for each in self.allocations if not getattr(each.owner, "is_freed", False)]
        program, live = kernel.program_for(observer), live + self.reached_later()
        launch = Launch(kernel.device, program, self.geometry, self.params, live, observer, self.is_cooperative)
        launch.work = self
        if self.children:
            launch.children = self.children = Children(self._child)
        return launch

    def run(self) -> None:
        is_alone = self.kernel.program.uses_device_runtime and not self.children
        if is_alone:
            self.expect_children()
        workers.run([self.prepare()], self.kernel.device.threads)
        for child in self.take_children().launched if is_alone else ():
            child.work.run()

    def expect_children(self) -> None:
        self.children = Children(self._child)

    def take_children(self) -> Children:
        """Tail launches come last."""
        children, self.children = self.children or Children(self._child), None
        children.launched.sort(key=lambda child: child.stream == TAIL_LAUNCH)
        return children

    def _child(self, request: Request | Transfer, parameters: bytes) -> Work:
        if isinstance(request, Transfer):
            memory, target, extent = self.kernel.memory, Side(request.target, True), Extent(request.size)
            if request.source is None:
                return Fill(memory, target, bytes([request.value & 0xFF]), extent)
            return Copy(memory, target, Side(request.source, True), extent)
        kernel, (_, grid, block, shared_bytes) = self.kernel.sibling(request.entry.name), request
        if not all((*grid, *block)):
            raise LaunchError("the grid or the block is empty")
        geometry = checked_geometry(kernel.program, kernel.device.spec, grid, block, None, shared_bytes)
        packed = parameters[: kernel.program.places.param_bytes]
        configuration = Configuration(grid, block, kernel.split_arguments(packed), shared_bytes)
        child = KernelLaunch(kernel, configuration, geometry, packed, self.allocations)
        child.is_cooperative, child.reached_later, child.site = False, self.reached_later, self.site
        return child


def run_together(launches: Sequence[KernelLaunch]) -> None:
    """One may poll for what another writes."""
    prepared = prepare_together(dict.fromkeys(launches))
    workers.run(prepared, max((each.kernel.device.threads for each in launches), default=1))


def prepare_together(observers: Mapping[KernelLaunch, Observer | None]) -> list[Launch]:
    prepared = {each: each.prepare(observer=observer) for each, observer in observers.items()}
    for each, launch in prepared.items():
        launch.after = prepared[each.after] if each.after else None
    return list(prepared.values())
