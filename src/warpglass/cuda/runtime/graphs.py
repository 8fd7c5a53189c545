"""Whole graphs: capturing, listing, instantiating, updating and launching them, and their user objects."""

from __future__ import annotations

import ctypes
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warpglass.cuda.abi import Interface, Pointer, Size, UInt
from warpglass.cuda.runtime.memory import Allocations
from warpglass.cuda.runtime.nodes import Executable, nodes_at
from warpglass.runtime import pointers
from warpglass.runtime.graphs import Graph, Node, UpdateRefused, update
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import RELAXED_CAPTURE, Event, Stream
from warpglass.runtime.work import NodeType
from warpglass.toolchain.names import demangle

_REPLACE_DEPENDENCIES = 1
_EDGE_DATA_BYTES = 8
_MEMORY_NODES = NodeType.ALLOCATE, NodeType.FREE
_AUTO_FREE, _DEVICE_LAUNCH, _ALL_FLAGS = 1, 4, 15
_UPDATE_RESULT = struct.Struct("iQQ")
_Destructor = ctypes.CFUNCTYPE(None, ctypes.c_uint64)


@dataclass(eq=False)
class UserObject:
    """It keeps a graph's resources alive. One that a graph has held is never destroyed, since copies may live on."""

    data: int
    destructor: int
    references: int
    was_in_graph: bool = False


class Graphs(Interface):
    def cudaStreamBeginCapture(self, stream: Stream, mode: UInt) -> None:
        self.scheduler.captures.begin(stream, mode)

    def cudaStreamBeginCaptureToGraph(
        self, stream: Stream, graph: Graph, after: Pointer, _: Pointer, count: Size, mode: UInt
    ) -> None:
        dependencies = nodes_at(self, after, count)
        self.scheduler.captures.begin(stream, mode, graph)
        stream.dependencies = dependencies

    def cudaStreamEndCapture(self, stream: Pointer, out: Pointer) -> None:
        pointers.write_wanted((out, 0))
        graph = self.scheduler.captures.end(self.stream(stream))
        if out:
            self.give(out, graph)

    def cudaStreamIsCapturing(self, stream: Stream, out: Pointer) -> None:
        require(stream is not self.scheduler.legacy or not self.scheduler.captures.blocking, Status.CAPTURE_IMPLICIT)
        pointers.write_int(out, 0 if stream.capture is None else 1 if stream.capture.is_valid else 2)

    def cudaStreamGetCaptureInfo(
        self, stream: Stream, out_status: Pointer, out_identity: Pointer, out_graph: Pointer,
        out_nodes: Pointer, out_edges: Pointer, out_count: Pointer,
    ) -> None:  # fmt: skip
        self.cudaStreamIsCapturing(stream, out_status)
        if capture := stream.capture:
            handle, count = self.handles.of, len(stream.dependencies)
            nodes = self.keep(self.handles.array(stream.dependencies))
            edges = self.keep(bytes(_EDGE_DATA_BYTES * count))
            pointers.write_wanted((out_identity, handle(capture)), (out_graph, handle(capture.graph)))
            pointers.write_wanted((out_nodes, nodes), (out_edges, edges), (out_count, count))

    def cudaStreamUpdateCaptureDependencies(
        self, stream: Stream, nodes: Pointer, _: Pointer, count: Size, flags: UInt
    ) -> None:
        require(stream.capture, Status.ILLEGAL_STATE)
        kept = [] if flags == _REPLACE_DEPENDENCIES else stream.dependencies
        stream.dependencies = list(dict.fromkeys([*kept, *nodes_at(self, nodes, count)]))

    def cudaThreadExchangeStreamCaptureMode(self, mode: Pointer) -> None:
        wanted = pointers.read(ctypes.c_int32, mode).value
        require(0 <= wanted <= RELAXED_CAPTURE)
        pointers.write_int(mode, self.runtime.thread.capture_mode)
        self.runtime.thread.capture_mode = wanted

    def cudaGraphCreate(self, out: Pointer, flags: UInt) -> None:
        require(not flags)
        self.give(out, Graph())

    def cudaGraphDestroy(self, graph: Pointer) -> None:
        self.handles.drop(graph, Graph)

    def cudaGraphClone(self, out: Pointer, graph: Graph) -> None:
        graph.require_clonable()
        self.give(out, graph.clone())

    def cudaGraphNodeFindInClone(self, out: Pointer, node: Node, graph: Graph) -> None:
        self.give(out, graph.copy_of(node))

    def _list(self, nodes: Sequence[Node], out: int, count: int, edge_data: int = 0) -> None:
        """With no array, only the count. Otherwise `count` first holds the array's length."""
        if out:
            (room,) = pointers.read_words(count, 1)
            nodes = nodes[:room]
            pointers.write(out, self.handles.array(nodes))
            pointers.write(edge_data, bytes(_EDGE_DATA_BYTES * len(nodes) * bool(edge_data)))
        pointers.write_word(count, len(nodes))

    def cudaGraphGetNodes(self, graph: Graph, out: Pointer, count: Pointer) -> None:
        self._list(graph.nodes, out, count)

    def cudaGraphGetRootNodes(self, graph: Graph, out: Pointer, count: Pointer) -> None:
        self._list([node for node in graph.nodes if not node.after], out, count)

    def cudaGraphGetEdges(self, graph: Graph, starts: Pointer, ends: Pointer, data: Pointer, count: Pointer) -> None:
        edges = graph.edges()
        self._list([earlier for earlier, _ in edges], starts, count)
        self._list([later for _, later in edges], ends, count, data)

    def cudaGraphNodeGetDependencies(self, node: Node, out: Pointer, data: Pointer, count: Pointer) -> None:
        self._list(node.after, out, count, data)

    def cudaGraphNodeGetDependentNodes(self, node: Node, out: Pointer, data: Pointer, count: Pointer) -> None:
        self._list([later for later in node.graph.nodes if node in later.after], out, count, data)

    def _edges(self, graph: int, starts: int, ends: int, count: int) -> list[tuple[Node, Node]]:
        edges = list(zip(nodes_at(self, starts, count), nodes_at(self, ends, count), strict=True))
        require(all(node.graph is self.get(graph, Graph) for edge in edges for node in edge))
        return edges

    def cudaGraphAddDependencies(self, graph: Pointer, starts: Pointer, ends: Pointer, _: Pointer, n: Size) -> None:
        for first, second in self._edges(graph, starts, ends, n):
            require(first is not second and first not in second.after)
            second.after.append(first)

    def cudaGraphRemoveDependencies(self, graph: Pointer, starts: Pointer, ends: Pointer, _: Pointer, n: Size) -> None:
        self.get(graph, Graph).require_removable()
        for first, second in self._edges(graph, starts, ends, n):
            require(first in second.after)
            second.after.remove(first)

    def cudaGraphInstantiate(self, out: Pointer, origin: Graph, flags: Size) -> None:
        require(flags <= _ALL_FLAGS and not (flags & _AUTO_FREE and flags & _DEVICE_LAUNCH))
        origin.in_order()
        if any(isinstance(each, Executable) and each.origin is origin for each in self.handles.all()):
            origin.require_clonable()
        self.give(out, Executable(origin.clone(), flags, origin))

    def cudaGraphInstantiateWithParams(self, out: Pointer, graph: Graph, parameters: Pointer) -> None:
        self.cudaGraphInstantiate(out, graph, *pointers.read_words(parameters, 1))
        pointers.write(parameters + 16, struct.pack("Qi", 0, 0))  # no node at fault, and success

    def cudaGraphExecGetFlags(self, executable: Executable, out: Pointer) -> None:
        pointers.write_word(out, executable.flags)

    def cudaGraphExecUpdate(self, executable: Executable, graph: Graph, out: Pointer) -> None:
        try:
            update(executable.graph, graph)
        except UpdateRefused as error:
            nodes = [self.handles.of(node) if node else 0 for node in (error.node, error.earlier)]
            pointers.write(out, _UPDATE_RESULT.pack(error.change, *nodes))
            raise
        pointers.write(out, _UPDATE_RESULT.pack(0, 0, 0))

    def cudaGraphExecDestroy(self, executable: Pointer) -> None:
        self.handles.drop(executable, Executable)

    def cudaGraphUpload(self, executable: Executable, stream: Stream) -> None:
        """There is nothing to move."""

    def cudaGraphLaunch(self, executable: Executable, stream: Stream) -> None:
        if Allocations.of(self.runtime).of_graphs:
            _hold_memory(executable)
        if executable.last and executable.last.stream is not stream and not stream.capture:
            self.scheduler.wait(stream, Event(task=executable.last))
        executable.last = self.scheduler.submit(stream, executable.graph)

    def cudaGraphDebugDotPrint(self, graph: Graph, path: Pointer) -> None:
        lines, numbers = ["digraph dot {"], {node: number for number, node in enumerate(graph.nodes)}
        for node, number in numbers.items():
            label = demangle(node.work.kernel.name) if isinstance(node.work, KernelLaunch) else node.type.name
            lines.append(f"  node_{number} [label={json.dumps(label)}];")
        lines += [f"  node_{numbers[earlier]} -> node_{numbers[later]};" for earlier, later in graph.edges()]
        try:
            Path(pointers.read_text(path)).write_text("\n".join([*lines, "}\n"]), encoding="utf-8")
        except OSError as error:
            raise CudaError(Status.OPERATING_SYSTEM, f"cannot write {error.filename}: {error.strerror}") from None

    def cudaUserObjectCreate(self, out: Pointer, data: Pointer, destructor: Pointer, references: UInt) -> None:
        require(destructor and references)
        self.give(out, UserObject(data, destructor, references))

    def cudaUserObjectRetain(self, held: UserObject, count: UInt) -> None:
        held.references += count

    def cudaUserObjectRelease(self, held: UserObject, count: UInt) -> None:
        require(0 < count <= held.references)
        held.references -= count
        if not (held.references or held.was_in_graph):
            self.handles.drop(self.handles.of(held), UserObject)
            _Destructor(held.destructor)(held.data)

    def cudaGraphRetainUserObject(self, graph: Graph, held: UserObject) -> None:
        held.was_in_graph = True

    def cudaGraphReleaseUserObject(self, graph: Graph, held: UserObject) -> None:
        require(held.was_in_graph)

    cudaGraphInstantiateWithFlags = cudaGraphInstantiate


def _hold_memory(launched: Executable) -> None:
    nodes = launched.graph.memory_nodes
    made, freed = ({node.allocation for node in nodes if node.kind is kind} for kind in _MEMORY_NODES)
    require(
        launched.flags & _AUTO_FREE or not any(each.is_held for each in made),
        reason="the graph's last launch allocated memory that has not been freed",
    )
    require(all(each.is_held for each in freed - made), reason="the graph frees memory that is not allocated")
    for each in made | freed:
        each.is_held = each not in freed
