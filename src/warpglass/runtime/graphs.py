"""Graphs of work, built node by node or captured from streams, and the updates that CUDA allows of them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from graphlib import CycleError, TopologicalSorter

from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.memory import Region
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.transfers import Copy, Fill
from warpglass.runtime.work import Action, NodeType, Work


@dataclass(eq=False)
class Node:
    """`parameters` is what the program described it with, for when it asks. `origin` is the node that it copies."""

    graph: Graph
    type: NodeType
    work: Work | Graph | None
    after: list[Node]
    parameters: object = None
    origin: Node | None = None
    is_enabled: bool = True

    @property
    def inner_graphs(self) -> tuple[Graph, ...]:
        if isinstance(self.work, Graph):
            return (self.work,)
        return self.work.bodies if isinstance(self.work, Conditional) else ()


@dataclass(eq=False)
class Graph:
    nodes: list[Node] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)

    def add(self, kind: NodeType, work: Work | Graph | None, after: Iterable[Node], parameters: object = None) -> Node:
        node = Node(self, kind, work, list(after), parameters)
        require(all(each.graph is self for each in node.after) and len(set(node.after)) == len(node.after))
        if isinstance(work, MemoryNode):
            work.join(self)
        self.nodes.append(node)
        return node

    def walk(self) -> Iterator[Node]:
        """Those of its child graphs and bodies too."""
        for node in self.nodes:
            yield node
            for inner in node.inner_graphs:
                yield from inner.walk()

    @property
    def memory_nodes(self) -> list[MemoryNode]:
        return [node.work for node in self.walk() if isinstance(node.work, MemoryNode)]

    def require_clonable(self) -> None:
        reason = "a graph with allocations, frees or conditional nodes cannot be copied, or instantiated twice at once"
        require(all(node.type < NodeType.ALLOCATE for node in self.walk()), Status.NOT_SUPPORTED, reason)

    def require_removable(self) -> None:
        require(not self.memory_nodes, reason="nothing can be removed from a graph that allocates or frees")

    def remove(self, node: Node) -> None:
        self.require_removable()
        self.nodes.remove(node)
        for other in self.nodes:
            other.after = [each for each in other.after if each is not node]

    def edges(self) -> list[tuple[Node, Node]]:
        return [(earlier, node) for node in self.nodes for earlier in node.after]

    def in_order(self) -> list[Node]:
        try:
            return list(TopologicalSorter({node: node.after for node in self.nodes}).static_order())
        except CycleError:
            raise CudaError(Status.INVALID_VALUE, "the graph has a cycle") from None

    def host_us(self, spec: GpuSpec) -> float:
        return spec.launch.graph_call_us

    @property
    def prologue(self) -> Work:
        return Action(NodeType.EMPTY, "conditions", self.reset_conditions)

    def reset_conditions(self) -> None:
        for condition in self.conditions:
            if condition.default is not None:
                condition.cell.value = condition.default

    def clone(self) -> Graph:
        twin = Graph(conditions=list(self.conditions))
        twins = {node: replace(node, graph=twin, origin=node) for node in self.nodes}
        for node in twins.values():
            node.after = [twins[each] for each in node.after]
            node.work = node.work.clone() if isinstance(node.work, Graph | Conditional) else node.work
        twin.nodes = list(twins.values())
        return twin

    def copy_of(self, origin: Node) -> Node:
        for node in self.walk():
            if node.origin is origin:
                return node
        raise CudaError(Status.INVALID_VALUE, "the node was not in the graph when that was instantiated or cloned")


@dataclass(eq=False)
class GraphAllocation:
    """It keeps its address from launch to launch. `is_held` from the issue of its node to the issue of a free."""

    region: Region
    is_held: bool = False
    owner: Graph | None = None
    freers: list[Graph] = field(default_factory=list)


class MemoryNode(Action):
    """It allocates or frees."""

    def __init__(self, kind: NodeType, allocation: GraphAllocation, call: Callable[[], object]) -> None:
        super().__init__(kind, "cudaMallocAsync" if kind is NodeType.ALLOCATE else "cudaFreeAsync", call)
        self.allocation = allocation

    def join(self, graph: Graph) -> None:
        held = self.allocation
        if self.kind is NodeType.ALLOCATE:
            held.owner = graph
            return
        is_exclusive = graph is held.owner or held.owner in held.freers
        require(
            not (graph in held.freers or (is_exclusive and held.freers)),
            reason="an allocation is freed either once by its own graph, or by other graphs",
        )
        held.freers.append(graph)


@dataclass(eq=False)
class Condition:
    """A kernel sets it through its handle, which is the cell's address. Each launch begins at the default, if any."""

    cell: ctypes.c_uint32
    default: int | None


class Form(IntEnum):
    IF = 0
    WHILE = 1
    SWITCH = 2


@dataclass(eq=False)
class Conditional(Work):
    """Graphs that run once, again and again or not at all, as a kernel decides."""

    form: Form
    condition: Condition
    bodies: tuple[Graph, ...]
    chosen: Graph | None = None  # running it only chooses; the scheduler then takes this body and queues it

    kind = NodeType.CONDITIONAL
    name = "conditional node"

    def clone(self) -> Conditional:
        return Conditional(self.form, self.condition, tuple(body.clone() for body in self.bodies))

    def run(self) -> None:
        value = self.condition.cell.value
        index = value if self.form is Form.SWITCH else int(not value)
        self.chosen = self.bodies[index] if index < len(self.bodies) else None


class Change(IntEnum):
    """Numbered as cudaGraphExecUpdateResult."""

    TOPOLOGY = 2
    TYPE = 3
    PARAMETERS = 5
    ATTRIBUTES = 8


class UpdateRefused(CudaError):
    """`node` is the new one that is at fault, and `earlier` its dependency that has no match."""

    def __init__(self, change: Change, node: Node | None = None, earlier: Node | None = None) -> None:
        super().__init__(Status.GRAPH_UPDATE_FAILED)
        self.change, self.node, self.earlier = change, node, earlier


def update(old: Graph, new: Graph) -> None:
    """All of it, or nothing."""
    for kept, given in list(_pairs(old, new)):
        _take(kept, given)
    old.conditions = list(new.conditions)


def update_node(node: Node, work: Work | Graph | None, parameters: object) -> None:
    new = replace(node, work=work, parameters=parameters)
    for each in (node.work, work):
        if isinstance(each, Copy) and (each.extent.height * each.extent.depth != 1 or not each.size):
            raise CudaError(Status.INVALID_VALUE, "an executable graph's copy can change only between 1-D ones")
    try:
        for kept, given in list(_matched(node, new)):
            _take(kept, given)
    except UpdateRefused as error:
        raise CudaError(Status.INVALID_VALUE, f"this changes the node's {error.change.name.lower()}") from None


def _take(kept: Node, given: Node) -> None:
    for old, new in zip(kept.inner_graphs, given.inner_graphs, strict=True):
        old.conditions = list(new.conditions)
    if isinstance(given.work, Conditional):
        kept.work = replace(given.work, bodies=kept.inner_graphs)
    elif not isinstance(given.work, Graph):
        kept.work, kept.parameters = given.work, given.parameters


def _exits(graph: Graph) -> list[Node]:
    followed = {earlier for earlier, _ in graph.edges()}
    return [node for node in graph.nodes if node not in followed]


def _pairs(old: Graph, new: Graph) -> Iterator[tuple[Node, Node]]:
    """The nodes that nothing follows are paired in their order, and from there on each node's dependencies."""
    exits = _exits(old), _exits(new)
    if len(old.nodes) != len(new.nodes):
        raise UpdateRefused(Change.TOPOLOGY)
    if len(exits[0]) != len(exits[1]):
        raise UpdateRefused(Change.TOPOLOGY, next(reversed(exits[1]), None))
    waiting = list(zip(*exits, strict=True))
    partners, taken = dict(waiting), set(exits[1])
    for kept, given in waiting:
        if len(kept.after) != len(given.after):
            raise UpdateRefused(Change.TOPOLOGY, given)
        for before, other in zip(kept.after, given.after, strict=True):
            if before not in partners and other not in taken:
                partners[before] = other
                taken.add(other)
                waiting.append((before, other))
            elif partners.get(before) is not other:
                raise UpdateRefused(Change.TOPOLOGY, given, other)
    for kept, given in waiting:
        yield from _matched(kept, given)


def _matched(kept: Node, given: Node) -> Iterator[tuple[Node, Node]]:
    if kept.type is not given.type:
        raise UpdateRefused(Change.TYPE, given)
    if _fixed(kept.work) != _fixed(given.work):
        raise UpdateRefused(Change.ATTRIBUTES if isinstance(given.work, KernelLaunch) else Change.PARAMETERS, given)
    yield kept, given
    for old, new in zip(kept.inner_graphs, given.inner_graphs, strict=True):
        yield from _pairs(old, new)


def _fixed(work: Work | Graph | None) -> object:
    """What no update may change."""
    if isinstance(work, KernelLaunch):
        return work.is_cooperative or None
    if isinstance(work, Copy):
        return work.name  # which tells the kinds of its memory
    if isinstance(work, Fill) and work.extent.height > 1:
        return work.extent, work.target.pitch, len(work.pattern)
    return (work.form, len(work.bodies)) if isinstance(work, Conditional) else None
