"""A call of a math library as a work item, and how such a library reports a failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from warpglass import operators
from warpglass.cuda.abi import Interface
from warpglass.cuda.math.operands import Operand
from warpglass.cuda.runtime.state import Runtime
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime import pointers
from warpglass.runtime.memory import Kind, Memory
from warpglass.runtime.skipping import SMALL_ELEMENTS, Contents, Skipping
from warpglass.runtime.status import CudaError, require
from warpglass.runtime.tasks import Stream
from warpglass.runtime.work import Access, NodeType, Work

_Object = TypeVar("_Object")


class Refusal(Exception):
    """A status of the library's own, which the program gets, and the reason for the user."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def demand(holds: object, reason: str, status: int) -> None:
    if not holds:
        raise Refusal(status, reason)


class Library(Interface):
    """The class of each of its handles names the status for a `bad_handle`."""

    cuda_failure: int  # its status for an error of CUDA's

    def call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (Refusal, CudaError) as error:
            if str(error):
                pointers.flush_output()
                self.runtime.host.notice(f"{name.removesuffix('_v2')} fails: {error}")
            return error.status if isinstance(error, Refusal) else self.cuda_failure

    def get(self, handle: int, kind: Any) -> Any:
        found = self.handles.find(handle)
        demand(isinstance(found, kind), f"{handle:#x} is not a live {kind.__name__}", kind.bad_handle)
        return found


@dataclass(eq=False)
class Routine(Work):
    """`compute` gets the values of `inputs`, and gives those of `outputs`.

    An input that is `scaled` by a scalar of zero is not read, and counts as zero whatever it holds.
    """

    name: str = field()
    memory: Memory
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    compute: Callable[..., Any]
    work: operators.Work | None = None  # for its time; by default, its bytes are streamed once
    scaled: dict[Operand, Operand] = field(default_factory=dict)

    kind = NodeType.KERNEL

    def _is_on_device(self, access: Access) -> bool:
        return self.memory.kind_of(access.address, access.end - access.address) is not Kind.PAGEABLE

    def _is_unread(self, operand: Operand) -> bool:
        factor = self.scaled.get(operand)
        return factor is not None and all(map(self._is_on_device, factor.accesses())) and not factor.get().any()

    def _accesses(self, operands: Sequence[Operand]) -> Iterator[Access]:
        for each in operands:
            if not each.is_indirect or self._is_on_device(each.pointer_array):
                yield from each.accesses()

    @property
    def reads(self) -> Sequence[Access]:
        inputs = [each for each in self.inputs if not self._is_unread(each)]
        arrays = [each.pointer_array for each in dict.fromkeys([*inputs, *self.outputs]) if each.is_indirect]
        return [*arrays, *self._accesses(inputs)]

    @property
    def writes(self) -> Sequence[Access]:
        return list(self._accesses(self.outputs))

    def run(self) -> None:
        for access in (*self.reads, *self.writes):
            require(self._is_on_device(access), reason=f"{access.name} is not in any live allocation of the GPU")
        values = [np.zeros((1, 1, 1), np.float32) if self._is_unread(each) else each.get() for each in self.inputs]
        with np.errstate(all="ignore"):
            results = self.compute(*values)
            for output, result in zip(self.outputs, results if isinstance(results, tuple) else [results], strict=True):
                output.put(result)

    def stand_in(self, skipping: Skipping) -> bool:
        contents = skipping.worst_of(self.reads)
        if any(each.size > 4 * SMALL_ELEMENTS for each in (*self.inputs, *self.outputs)):
            contents = Contents.SKIPPED
        if contents and any(each.kept is not None for each in self.outputs):
            skipping.name_the_line("reads")
        skipping.mark(self.writes, contents)
        return contents is Contents.SKIPPED

    def costs(self, spec: GpuSpec, cached_bytes: float) -> Sequence[operators.Cost]:
        read, written = (sum(each.size for each in side) for side in (self.inputs, self.outputs))
        streamed = operators.Pointwise(max(read, written) / self.outputs[0].dtype.itemsize, read, written)
        return [operators.cost(self.work or streamed, spec, cached_bytes)]

    def issue(self, runtime: Runtime, stream: Stream) -> None:
        """One with a result for the host has ended, and has written that, when this returns."""
        gpu = runtime.context
        if gpu.is_fault_known:
            gpu.require_alive()
        if any(each.size for each in self.outputs):
            gpu.scheduler.submit(stream, self)
        if kept := [(each.host_address, each.kept) for each in self.outputs if each.kept is not None]:
            gpu.synchronize(stream)
            for address, result in kept:
                pointers.write(address, result.tobytes())
