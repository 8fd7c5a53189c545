"""The observer of a checked launch. It gives native code its tables and memory, and collects what that has seen."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Collection
from ctypes import sizeof
from itertools import chain, compress
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from warpglass.check.findings import Side
from warpglass.check.kernel_info import KernelInfo
from warpglass.check.native.instrumentation import CheckingMachine, address_of_routine
from warpglass.check.native.state import (
    CELLS,
    DEFERRED_READS,
    LINE,
    MBARRIER_AGENTS,
    MOST_SHARDS,
    ROWS_AT_ONCE,
    SHADOW_PAGE,
    VIOLATIONS,
    ZONES,
    AgentKind,
    BlockState,
    ClusterState,
    DeferredRead,
    Definedness,
    Epoch,
    Exemption,
    LaunchState,
    Layer,
    RegisterShadow,
    ShadowCell,
    TensorCell,
    Violation,
    WarpState,
    clock_bytes,
)
from warpglass.check.shards import VECTOR_ALIGN, Arrays, Shard, WatchedHeap, private_copy, release
from warpglass.check.symbols import EVERYWHERE, Symbol, SymbolTable, side_at
from warpglass.codegen.types import PTR, U32, U64
from warpglass.engine import workers
from warpglass.engine.launch import Launch, Observer, Resident
from warpglass.engine.memory import Heap, Range, address_of
from warpglass.engine.native.state import Note, Status, Warp, round_up
from warpglass.engine.program.program import Program
from warpglass.errors import KernelFault, LaunchError
from warpglass.isa.machine import LANES

if TYPE_CHECKING:
    from warpglass.check.allocations import Buffer, Buffers

_ASYNC_PROXY = ("cp.async.bulk", "cp.reduce", "wgmma", "tcgen05", "st.async", "red.async", "clusterlaunch")
_LEAST_CHUNK_BYTES = 1 << 16
_LEAST_SLAB_CELLS = 128
_TOUCH_FREED = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_uint32] * 2, *[ctypes.c_uint64] * 2)
_CAVEATS = (
    "Not checked: races with what other GPUs do at the same time.",
    "A launch has thousands of findings and notes, and some are not listed. Mend those that are, and check again.",
    f"Copies complete on more than {MBARRIER_AGENTS} mbarriers of a block, so a wait on the wrong one may be missed.",
)

_kernel_info = {strict: WeakKeyDictionary[Program, KernelInfo]() for strict in (False, True)}


class Checker(Observer):
    """For one launch. `buffers` is the memory of the whole program, if that is being checked. `close` frees its own."""

    machine, has_events = CheckingMachine, False

    def __init__(
        self, strict: bool, seed: int | None, buffers: Buffers | None = None, keeps_footprint: bool = False
    ) -> None:
        self.strict, self._seed, self.buffers, self.keeps_footprint = strict, seed, buffers, keeps_footprint
        self._plan, self._clusters = LaunchState(), list[ClusterState]()
        self._heap: WatchedHeap | None = None
        self._is_speculative = False
        self.shards: list[Shard] = []
        self.residents: list[Resident] = []

    def begin(self, launch: Launch) -> np.ndarray | None:
        if launch.program not in (known := _kernel_info[self.strict]):
            known[launch.program] = KernelInfo(launch.program, Exemption(0) if self.strict else ~Exemption(0))
        self.launch, self.kernel_info, self._lock = launch, known[launch.program], threading.Lock()
        self.symbols = SymbolTable(launch, self.kernel_info)
        self._arrays = Arrays(launch.memory, self.symbols.assign(), self.kernel_info.global_atomics, self.buffers)
        self._table, self._start = self._arrays.bounds.table, address_of_routine("barriers.start_cluster", PTR)
        self.keeps_footprint |= self.kernel_info.uses("griddepcontrol.launch_dependents")
        self._plan_shape()
        self._plan_ops()
        if heap := vars(launch.device).get("heap"):
            self._heap = WatchedHeap(heap)
        if self._seed is None:
            return None
        random = np.random.default_rng(self._seed)
        self._plan.seed = int(random.integers(1, 1 << 63))
        # A block may wait for an earlier one, so only those that the GPU holds at once change places.
        order, together = np.arange(launch.clusters), max(launch.capacity, 1)
        return order[np.lexsort([random.random(launch.clusters), order // together])]

    def _plan_shape(self) -> None:
        state, plan, info = self._plan, self.launch.plan, self.kernel_info
        is_async = info.uses(*_ASYNC_PROXY)
        state.blocks, state.block_warps, state.warps = plan.blocks, plan.warps, plan.blocks * plan.warps
        agent_kinds = AgentKind.TENSOR_LOADS if is_async else AgentKind.COPIES + info.uses("cp.async")
        state.first_mbarrier_agent = state.warps * (AgentKind.MBARRIERS if info.uses("tcgen05") else agent_kinds)
        state.agents = round_up(state.first_mbarrier_agent + is_async * plan.blocks * MBARRIER_AGENTS, ROWS_AT_ONCE)
        state.clock_bytes, state.tree_depth = clock_bytes(state.agents), (self.launch.clusters - 1).bit_length()
        state.carried_layers = 1 + (Layer.PROXIED_GLOBAL if is_async else Layer.KNOWN)
        state.shared_start, state.shared_end, state.local_bytes = plan.shared_start, plan.shared_end, plan.local_bytes
        state.shared_stride = round_up(plan.shared_end, LINE)
        state.zone_shift = max(((state.shared_stride - 1) // ZONES).bit_length(), (2 * VECTOR_ALIGN).bit_length())
        state.publishes, state.defers_reads = info.publishes, plan.blocks == 1 and not is_async
        relaxed = [form for form in info.forms if form.opcode.startswith("mbarrier") and "relaxed" in form]
        state.has_relaxed_mbarriers = any("_tx" not in form.get("action") for form in relaxed)
        state.has_cluster_fences = is_async or any("cluster" in f for f in info.forms if f.opcode.startswith("fence"))
        state.tracks_exits = is_async or plan.blocks > 1 or info.uses("bar")
        state.fences_mbarriers = info.uses("fence.mbarrier_init")
        slab_cells = max(plan.blocks * state.shared_stride // LINE, _LEAST_SLAB_CELLS) // 2 * 2
        state.read_stride = (slab_cells + 2) * sizeof(ShadowCell)  # so a cell and its reads share no set of the cache
        largest = 2 * len(Layer) * state.clock_bytes + (plan.warps + 1) * state.read_stride
        state.chunk_bytes = _LEAST_CHUNK_BYTES + largest

    def _plan_ops(self) -> None:
        state, kernel_info = self._plan, self.kernel_info
        self._shared_ends = np.array([*self.symbols.shared_ends(), 0xFFFF_FFFF], np.uint32)
        state.op_table, state.stub_table = address_of(self._table), address_of(kernel_info.instrumentation.table)
        state.op_numbers, state.operands = address_of(kernel_info.numbers), address_of(kernel_info.operands)
        state.shared_ends, state.tracked = address_of(self._shared_ends), address_of(kernel_info.tracked)
        state.op_flags = (address_of(kernel_info.op_flags) - (self.launch.plan.code >> 3)) % (1 << 64)
        state.initial_shadows = kernel_info.initial_shadows.ctypes.data
        state.initial_shadow_bytes = kernel_info.initial_shadows.nbytes
        state.shadow_bytes, state.exemptions = len(kernel_info.tracked) * sizeof(RegisterShadow), kernel_info.exemptions
        state.keeps_footprint = self.keeps_footprint

    def _add_shard(self) -> None:
        shard = Shard(self._plan, self._arrays, self.kernel_info, self._is_speculative)
        self.shards.append(shard)
        if self._heap:
            self._heap_region = shard.add(self._arrays.add(self._heap.start, self._heap.start + len(self._heap.states)))
            self._heap_region.heap = address_of(self._heap.states)

    def admit(self, resident: Resident) -> None:
        """Where threads share the launch, each has one resident."""
        with self._lock:
            if self._is_speculative or not self.shards:
                self._add_shard()
            shard = self.shards[-1]
        state, cluster = shard.state, private_copy(ClusterState())
        shared_bytes = state.blocks * state.shared_stride
        tensor_cells = state.blocks * CELLS * self.launch.program.has_tensor_memory
        sizes = {
            "warps": state.warps * sizeof(WarpState),
            "blocks": state.blocks * sizeof(BlockState),
            "words": shared_bytes,
            "local_words": state.warps * LANES * state.local_bytes,
            "shadows": state.warps * state.shadow_bytes,
            "deferred": state.defers_reads * (DEFERRED_READS + 1) * sizeof(DeferredRead),
            "remote_accesses": state.blocks * state.agents * sizeof(Epoch),
            "tensor_cells": tensor_cells * sizeof(TensorCell),
            "tensor_origins": tensor_cells * 8,
        }
        for name, size in sizes.items():
            setattr(cluster, name, shard.zeros(size))
        cluster.launch = ctypes.addressof(state)
        resident.state.watch, resident.state.on_start = ctypes.addressof(cluster), self._start
        self._clusters.append(cluster)
        self.residents.append(resident)

    def allocate(self, heap: Heap, size: int) -> int:
        if self._heap is None:
            return heap.allocate(size)
        address = self._heap.allocate(size)
        if self._heap.has_reused:  # the allocator orders a block's old and new owners
            ctypes.memset(self._heap_region.pages, 0, (len(self._heap.states) // SHADOW_PAGE + 2) * PTR.size)
            self._heap.has_reused = False
        return address

    def free(self, heap: Heap, address: int, call: Note, lane: int) -> bool:
        if self._heap is None:
            return heap.free(address)
        touch_freed = _TOUCH_FREED(address_of_routine("memory.touch_freed", PTR, U32, U32, U64, U64))
        warp, place = Warp.from_address(call.warp).watch, call.op - self.launch.plan.code
        touch_freed(warp, place, lane, address, self._heap.size_of(address))
        return self._heap.free(address)

    def observe(self, resident: Resident, events: np.ndarray) -> None:
        """The handlers call the checker themselves, and write no events."""

    def run_on_threads(self) -> bool:
        """Gives whether the launch has run, and shown what it would on one thread. If not, it is as if not begun.

        Where stores may go anywhere, the first attempt guesses that they spare the arrays which are read.
        """
        launch, info, written = self.launch, self.kernel_info, self._arrays.bounds.written
        if info.needs_one_thread or self._heap or launch.beside:
            return False
        threads = min(launch.device.threads, launch.clusters, MOST_SHARDS)
        if info.guesses_unwritten and EVERYWHERE in written:
            if self._attempt(threads, [each for each in written if each != EVERYWHERE]):
                return True
            info.guesses_unwritten = False
        if threads == 1:
            return False
        info.needs_one_thread = not self._attempt(threads, written)  # its next launch is likely to be alike
        return not info.needs_one_thread

    def _attempt(self, threads: int, written: list[Range]) -> bool:
        self._is_speculative, self._arrays.written = True, written
        try:
            workers.run([self.launch], threads)
            is_table_full = self._any("unlisted") or len(self.violations()) >= VIOLATIONS // 2
            is_whole = not (self._any("must_stop") or is_table_full or self._arrays.are_contended())
        except (KernelFault, MemoryError):
            is_whole = False
        finally:
            self._is_speculative, self._arrays.written = False, self._arrays.bounds.written
            for shard in self.shards:
                shard.count_values()
        self.raise_error()
        if not is_whole:
            self._arrays.restore()
            self._close_shards()
            self.launch.restart()
        return is_whole

    def _any(self, name: str) -> bool:
        return any(getattr(shard.state, name) for shard in self.shards)

    def raise_error(self) -> None:
        """That of a callback, if one has failed other than for lack of memory."""
        for shard in self.shards:
            if shard.error and not isinstance(shard.error, MemoryError):
                raise shard.error from None

    @property
    def first_mbarrier_agent(self) -> int:
        return int(self._plan.first_mbarrier_agent)

    @property
    def is_out_of_memory(self) -> bool:
        return self._any("must_stop")

    @property
    def caveats(self) -> tuple[str, ...]:
        applies = self.kernel_info.uses("fabric", "multimem"), *map(self._any, ("unlisted", "shares_mbarrier_agents"))
        return tuple(compress(_CAVEATS, applies))

    @property
    def triggers_early(self) -> bool:
        return self._any("triggers_early")

    @property
    def touched_buffers(self) -> list[Buffer]:
        return [array.buffer for _, array in sorted(self._arrays.touched.items()) if array.buffer]

    def is_stopped_by(self, fault: KernelFault) -> bool:
        """Of launches that ran together, whether the fault is this one's."""
        statuses = {each.state.status for each in self.residents if each.state.live_warps}
        return bool(statuses if fault.kind == "deadlock" else statuses & {Status.FAULT, Status.HOST_CALL})

    def side_at(self, place: int, action: str) -> Side:
        """Of no thread in particular."""
        if (place, action) not in (sides := self.kernel_info.sides):
            sides[place, action] = side_at(self.launch, place, action, None, None)
        return sides[place, action]

    def bounds_at(self, place: int, operand: int) -> tuple[int, int]:
        """The start and the size of what one of an op's addresses must stay in."""
        info = self._table[self.kernel_info.numbers[place >> 3]]
        return int(info["bound_start"][operand]), int(info["bound_size"][operand])

    def allocation_of(self, symbol: Symbol | None) -> Side | None:
        buffer = self.buffers.at(symbol.start) if self.buffers and symbol else None
        return buffer.made if buffer else None

    def keep_origins(self) -> None:
        """Of the undefined values that the launch has left in memory."""
        for _, _, buffer, _, regions in self._arrays.touched.values():
            for state, store in chain(*(enumerate(each.undefined_stores, Definedness.UNWRITTEN) for each in regions)):
                if buffer and self.buffers and store.address and (source := self.buffers.at(store.address)):
                    use = self.side_at(store.load, "computes with it") if state == Definedness.COMPUTED else None
                    buffer.origins[state] = source.origin_at(store.address, use)

    def violations(self) -> list[Violation]:
        """In the order in which one thread would first see them."""
        merged: dict[int, Violation] = {}
        for each in sorted((each for shard in self.shards for each in shard.violations()), key=lambda each: each.order):
            if (first := merged.setdefault(each.key, each)) is not each:
                first.count += each.count
        return list(merged.values())

    def _close_shards(self) -> None:
        for cluster in self._clusters:
            release(cluster.arena)
        for shard in self.shards:
            shard.close()
        self._clusters, self.shards, self.residents = [], [], []

    def close(self) -> None:
        if self._heap:
            self._heap.release()
        for buffer in self.touched_buffers if self.shards else ():
            if not buffer.values.undefined:
                buffer.reset()
        self._close_shards()


def run_checked(checkers: Collection[Checker], prepare: Callable[[], list[Launch]]) -> KernelFault | None:
    """Runs together the launches that are prepared with these checkers. Gives what stopped them, if anything did."""
    try:
        launches = prepare()
        if len(launches) > 1 or not all(checker.run_on_threads() for checker in checkers):
            workers.run(launches, 1)
    except (KernelFault, MemoryError) as stop:
        if isinstance(stop, KernelFault) and not any(checker.is_out_of_memory for checker in checkers):
            return stop
        for checker in checkers:
            checker.raise_error()
        raise LaunchError("this host has too little memory to check the kernel; check it on a smaller input") from None
    return None
