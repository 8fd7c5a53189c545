"""The nodes of a graph: adding one, asking about it, and changing it or its copy in an executable graph."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from warpglass.cuda.abi import Int, Interface, Pointer, Size, UInt, UnsupportedCall, parameters_of
from warpglass.cuda.runtime.copies import Transfers, described
from warpglass.cuda.runtime.kernels import VALUE_BYTES, Attributes, KernelNode, bind_launch
from warpglass.cuda.runtime.memory import Allocations
from warpglass.cuda.runtime.state import Runtime
from warpglass.cuda.runtime.streams import Streams
from warpglass.cuda.runtime.structures import (
    AllocationParameters,
    ConditionalParameters,
    Dim3,
    HostParameters,
    KernelParameters,
)
from warpglass.runtime import pointers
from warpglass.runtime.graphs import Condition, Conditional, Form, Graph, Node, update_node
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import Event, Task
from warpglass.runtime.transfers import Copy, Fill
from warpglass.runtime.work import NodeType, Work

# A node's work, and what the program gets back when it asks for the node's parameters.
_Content: TypeAlias = tuple[Work | Graph | None, object]
_Maker: TypeAlias = Callable[..., _Content]
_UNION_AT = 16  # in cudaGraphNodeParams, and so is a copy's description within that union
_ASSIGNS_DEFAULT = 1


@dataclass(eq=False)
class Executable:
    graph: Graph
    flags: int
    origin: Graph
    last: Task | None = None  # its latest launch, which the next one follows


def nodes_at(interface: Interface, array: int, count: int) -> list[Node]:
    return [interface.get(handle, Node) for handle in pointers.read_words(array, count)]


class Nodes(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._conditions: dict[int, Condition] = {}  # by handle

    def _kernel(self, parameters: Pointer, attributes: Attributes | None = None) -> _Content:
        given = pointers.read(KernelParameters, parameters)
        if not given.function:  # the driver's structure may name a library's kernel in its next member instead
            (given.function,) = pointers.read_words(parameters + ctypes.sizeof(given), 1)
        require(not given.extra, Status.NOT_SUPPORTED, "pass a kernel node's arguments in kernelParams, not in extra")
        return self._launch(given, attributes or Attributes())

    def _launch(self, given: KernelParameters, attributes: Attributes) -> _Content:
        function = self.runtime.function(given.function)
        work = bind_launch(function, given, function.read_arguments(given.arguments), attributes, is_node=True)
        return work, KernelNode(given.function, attributes)

    def _transfer(self, *arguments: int, describe: Callable[..., Copy | Fill]) -> _Content:
        (transfer := describe(Transfers.of(self.runtime), *arguments)).check()
        return transfer, None

    def _host(self, parameters: Pointer) -> _Content:
        given = pointers.read(HostParameters, parameters)
        return Streams.of(self.runtime).host_call(given), bytes(given)

    def _child(self, handle: Pointer, is_moved: bool = False) -> _Content:
        graph = self.get(handle, Graph)
        if is_moved:
            return graph, None
        graph.require_clonable()
        return graph.clone(), None

    def _empty(self) -> _Content:
        return None, None

    def _event(self, event: Pointer) -> _Content:
        return None, self.get(event, Event)

    def _allocate(self, parameters: Pointer) -> _Content:
        given = pointers.read(AllocationParameters, parameters)
        require(given.size)
        address = self.memory.allocate(given.size)
        pointers.write_word(parameters + AllocationParameters.address.offset, address)
        work = Allocations.of(self.runtime).allocation_node(address)
        return work, bytes(pointers.read(AllocationParameters, parameters))

    def _free(self, address: Pointer) -> _Content:
        return Allocations.of(self.runtime).free_node(address), struct.pack("Q", address)

    def _conditional(self, parameters: Pointer) -> _Content:
        given = pointers.read(ConditionalParameters, parameters)
        require(given.handle in self._conditions, reason="the handle is not from cudaGraphConditionalHandleCreate")
        most = {Form.IF: 2, Form.WHILE: 1, Form.SWITCH: 1 << 16}.get(given.form, 0)
        require(0 < given.size <= most)
        bodies = tuple(Graph() for _ in range(given.size))
        pointers.write_word(parameters + ConditionalParameters.bodies.offset, self.keep(self.handles.array(bodies)))
        return Conditional(Form(given.form), self._conditions[given.handle], bodies), None

    def _add(self, kind: NodeType, make: _Maker, out: int, graph: Graph, after: int, count: int, *rest: int) -> None:
        earlier, (work, parameters) = nodes_at(self, after, count), make(self, *rest)
        self.give(out, graph.add(kind, work, earlier, parameters))

    def _change(self, kind: NodeType, make: _Maker, executable: Executable | None, node: Node, *rest: int) -> None:
        """The node itself, or else its copy in `executable`."""
        node = executable.graph.copy_of(node) if executable else node
        require(node.type is kind and kind < NodeType.ALLOCATE)
        if isinstance(node.parameters, KernelNode):
            make = partial(Nodes._kernel, attributes=node.parameters.attributes)
        work, parameters = make(self, *rest)
        if executable:
            update_node(node, work, parameters)
        else:
            node.work, node.parameters = work, parameters

    def cudaGraphAddNode(
        self, out: Pointer, graph: Graph, after: Pointer, _: Pointer, count: Size, parameters: Pointer
    ) -> None:
        kind, make, *arguments = _maker_of(parameters)
        self._add(kind, make, out, graph, after, count, *arguments)

    def cuGraphAddNode_v2(
        self, out: Pointer, graph: Graph, after: Pointer, edges: Pointer, count: Size, parameters: Pointer
    ) -> None:
        """The driver describes every type of node but a copy as the runtime does."""
        if pointers.read(ctypes.c_int32, parameters).value == NodeType.MEMCPY:
            raise UnsupportedCall("cuGraphAddNode for a copy", "use cuGraphAddMemcpyNode")
        self.cudaGraphAddNode(out, graph, after, edges, count, parameters)

    def cuGraphAddMemcpyNode(self, out: Pointer, graph: Graph, after: Pointer, count: Size, copy: Pointer) -> None:
        make = partial(Nodes._transfer, describe=Transfers.driver_copy)
        self._add(NodeType.MEMCPY, make, out, graph, after, count, copy)

    def cudaGraphNodeSetParams(self, node: Pointer, parameters: Pointer) -> None:
        kind, make, *arguments = _maker_of(parameters)
        self._change(kind, make, None, self.get(node, Node), *arguments)

    def cudaGraphExecNodeSetParams(self, executable: Pointer, node: Pointer, parameters: Pointer) -> None:
        kind, make, *arguments = _maker_of(parameters)
        self._change(kind, make, self.get(executable, Executable), self.get(node, Node), *arguments)

    def cudaGraphConditionalHandleCreate(self, out: Pointer, graph: Graph, default: UInt, flags: UInt) -> None:
        require(flags <= _ASSIGNS_DEFAULT)
        address = self.memory.allocate(4)
        self._conditions[address] = Condition(ctypes.c_uint32.from_address(address), default if flags else None)
        graph.conditions.append(self._conditions[address])
        pointers.write_word(out, address)

    def cuGraphConditionalHandleCreate(
        self, out: Pointer, graph: Graph, context: Pointer, default: UInt, flags: UInt
    ) -> None:
        self.cudaGraphConditionalHandleCreate(out, graph, default, flags)

    def cudaGraphNodeSetEnabled(self, executable: Executable, node: Node, is_enabled: UInt) -> None:
        require(node.type <= NodeType.MEMSET, reason="only kernels, copies and memsets can be disabled")
        executable.graph.copy_of(node).is_enabled = bool(is_enabled)

    def cudaGraphNodeGetEnabled(self, executable: Executable, node: Node, out: Pointer) -> None:
        pointers.write_int(out, executable.graph.copy_of(node).is_enabled)

    def cudaGraphDestroyNode(self, node: Node) -> None:
        node.graph.remove(node)
        self.handles.drop(self.handles.of(node), Node)

    def cudaGraphNodeGetType(self, node: Node, out: Pointer) -> None:
        pointers.write_int(out, node.type)

    def cudaGraphNodeGetContainingGraph(self, node: Node, out: Pointer) -> None:
        self.give(out, node.graph)

    def cudaGraphChildGraphNodeGetGraph(self, node: Node, out: Pointer) -> None:
        require(node.type is NodeType.GRAPH)
        self.give(out, node.work)

    def _get_parameters(self, node: Node, out: Pointer, kind: NodeType) -> None:
        require(node.type is kind)
        if isinstance(node.parameters, Event):
            self.give(out, node.parameters)
        elif isinstance(node.work, Copy | Fill):
            pointers.write(out, described(node.work))
        else:
            require(node.parameters)
            pointers.write(out, node.parameters)

    def _kernel_at(self, node: Node) -> tuple[KernelParameters, Attributes]:
        if not (isinstance(node.work, KernelLaunch) and isinstance(node.parameters, KernelNode)):
            raise CudaError(Status.INVALID_VALUE, "the node is no kernel that was launched through CUDA's C interfaces")
        grid, block, arguments, shared_bytes, *_ = node.work.configuration
        array = self.keep(struct.pack(f"{len(arguments)}Q", *map(self.keep, arguments)))
        shapes = [Dim3(*shape) for shape in (grid, block) if isinstance(shape, tuple)]
        return KernelParameters(node.parameters.function, *shapes, shared_bytes, array), node.parameters.attributes

    def cudaGraphKernelNodeGetParams(self, node: Node, out: Pointer) -> None:
        pointers.write(out, self._kernel_at(node)[0])

    def cudaGraphKernelNodeGetAttribute(self, node: Node, attribute: Int, out: Pointer) -> None:
        pointers.write(out, self._kernel_at(node)[1].value(attribute))

    def cudaGraphKernelNodeSetAttribute(self, node: Node, attribute: Int, value: Pointer) -> None:
        given, attributes = self._kernel_at(node)
        values = attributes.values | {attribute: pointers.read_bytes(value, VALUE_BYTES)}
        node.work, node.parameters = self._launch(given, Attributes(values))

    def cudaGraphKernelNodeCopyAttributes(self, target: Node, source: Node) -> None:
        target.work, target.parameters = self._launch(self._kernel_at(target)[0], self._kernel_at(source)[1])


def _maker_of(parameters: int) -> tuple[Any, ...]:
    """From a cudaGraphNodeParams: the node's type, and the function that makes its work, with its arguments."""
    number, at = pointers.read(ctypes.c_int32, parameters).value, parameters + _UNION_AT
    (word,) = pointers.read_words(at, 1)
    makers: dict[int, tuple[Any, ...]] = {
        NodeType.KERNEL: (Nodes._kernel, at),
        NodeType.MEMCPY: (partial(Nodes._transfer, describe=Transfers.cudaMemcpy3D), at + _UNION_AT),
        NodeType.MEMSET: (partial(Nodes._transfer, describe=Transfers.memset_node), at),
        NodeType.HOST: (Nodes._host, at),
        NodeType.GRAPH: (Nodes._child, word, pointers.read(ctypes.c_int32, at + 8).value),
        NodeType.EMPTY: (Nodes._empty,),
        NodeType.WAIT_EVENT: (Nodes._event, word),
        NodeType.RECORD_EVENT: (Nodes._event, word),
        NodeType.ALLOCATE: (Nodes._allocate, at),
        NodeType.FREE: (Nodes._free, word),
        NodeType.CONDITIONAL: (Nodes._conditional, at),
    }
    if number not in makers:
        raise UnsupportedCall(f"a graph node of type {number}")
    return NodeType(number), *makers[number]


def _export(kind: NodeType, name: str, maker: Callable[..., Any], noun: str = "Params", form: str = "") -> None:
    """The functions for one type of node all end in the parameters of its `maker`, which may describe a transfer."""
    last = parameters_of(maker)
    make = partial(Nodes._transfer, describe=maker) if kind in (NodeType.MEMCPY, NodeType.MEMSET) else maker
    functions: dict[str, tuple[Callable[..., None], list[Any]]] = {
        f"Add{name}Node": (lambda self, *rest: self._add(kind, make, *rest), [Pointer, Graph, Pointer, Size]),
        f"{name}NodeSet{noun}": (lambda self, *rest: self._change(kind, make, None, *rest), [Node]),
        f"Exec{name}NodeSet{noun}": (lambda self, *rest: self._change(kind, make, *rest), [Executable, Node]),
    }
    for stem, (method, first) in functions.items():
        if stem.startswith("Add") or kind not in (NodeType.EMPTY, NodeType.ALLOCATE, NodeType.FREE):
            Nodes.export(f"cudaGraph{stem}{form}", method, [*first, *last])
    if kind not in (NodeType.KERNEL, NodeType.GRAPH, NodeType.EMPTY):
        Nodes.export(f"cudaGraph{name}NodeGet{noun}", partial(Nodes._get_parameters, kind=kind))


_export(NodeType.KERNEL, "Kernel", Nodes._kernel)
_export(NodeType.HOST, "Host", Nodes._host)
_export(NodeType.MEMSET, "Memset", Transfers.memset_node)
_export(NodeType.MEMCPY, "Memcpy", Transfers.cudaMemcpy3D)
_export(NodeType.MEMCPY, "Memcpy", Transfers.cudaMemcpy, form="1D")
_export(NodeType.MEMCPY, "Memcpy", Transfers.cudaMemcpyToSymbol, form="ToSymbol")
_export(NodeType.MEMCPY, "Memcpy", Transfers.cudaMemcpyFromSymbol, form="FromSymbol")
_export(NodeType.GRAPH, "ChildGraph", Nodes._child)
_export(NodeType.RECORD_EVENT, "EventRecord", Nodes._event, "Event")
_export(NodeType.WAIT_EVENT, "EventWait", Nodes._event, "Event")
_export(NodeType.EMPTY, "Empty", Nodes._empty)
_export(NodeType.ALLOCATE, "MemAlloc", Nodes._allocate)
_export(NodeType.FREE, "MemFree", Nodes._free)
