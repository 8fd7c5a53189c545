"""Communicators, and collectives, sends and receives as work items: what each moves, computes and costs."""

from __future__ import annotations

import ctypes
import functools
import os
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from warpglass import operators
from warpglass.hardware.spec import GpuSpec
from warpglass.operators import link_domain
from warpglass.runtime.context import Context
from warpglass.runtime.rendezvous import Arrival, Peer, Rendezvous, Store
from warpglass.runtime.skipping import MOST_ELEMENTS, SMALL_ELEMENTS, Contents, Skipping
from warpglass.runtime.status import CudaError, Status
from warpglass.runtime.streams import CollectiveWork
from warpglass.runtime.tasks import Task
from warpglass.runtime.work import Access, NodeType, Site

REDUCTIONS = {"sum": np.add, "product": np.multiply, "max": np.fmax, "min": np.fmin, "average": np.add}


class Member(NamedTuple):
    """`gpu` counts the whole job's GPUs. `name` is the rank that its launcher gave it, if one did."""

    process: int
    gpu: int
    name: str | None


@dataclass(eq=False)
class Communicator:
    """`members` are the ranks that really run. Each also stands for the absent ones that follow it.

    `gpus` has the GPU of every rank.
    """

    store: Store
    gpu: Context
    identity: str
    rank: int
    size: int
    in_job: Sequence[int] = ()  # its ranks as the whole job numbers them, where a framework says
    members: dict[int, Member] = field(default_factory=dict)
    gpus: Sequence[int] = ()
    last: Task | None = None  # NCCL runs a communicator's work in the order of its calls, whatever the streams
    is_aborted: bool = False
    _counts: Counter[tuple[str, int]] = field(default_factory=Counter)

    def next_key(self, channel: str = "all", slot: int | None = None) -> str:
        """A rank that sends to itself has both slots."""
        self._counts[counter := (channel, self.rank if slot is None else slot)] += 1
        return f"{self.identity}-{channel}-{self._counts[counter]}"

    def peer(self, rank: int) -> Peer:
        if (member := self.members.get(rank)) is None and len(self.in_job) == self.size:
            return Peer(None, f"rank {self.in_job[rank]}", self.in_job[rank])
        return Peer(member and member.process, (member and member.name) or f"rank {rank}")

    @functools.cached_property
    def stand_ins(self) -> list[int]:
        """For each rank, the member whose values it is taken to have."""
        present = sorted(self.members)
        return [present[bisect_right(present, rank) - 1] for rank in range(self.size)]

    @functools.cached_property
    def per_domain(self) -> int:
        return max(Counter(gpu // link_domain(self.gpu.spec) for gpu in self.gpus).values())

    def is_near(self, rank: int) -> bool:
        return len({self.gpus[each] // link_domain(self.gpu.spec) for each in (rank, self.rank)}) == 1

    def announce(
        self, member: Member, ranks: Sequence[int], action: str, site: Site | None, detail: object
    ) -> Callable[[], dict[int, Arrival]]:
        """To the hosts of `ranks`. Gives a function that waits for them all."""
        store, name = self.store, member.name or f"rank {self.rank}"
        arrival = Arrival(self.next_key(), self.rank, len(ranks), member.process, name, action, action, site, 0, detail)
        rendezvous = store.arrive(arrival, {rank: self.peer(rank) for rank in ranks})

        def wait() -> dict[int, Arrival]:
            self.gpu.scheduler.wait_for_ranks(store, lambda: store.is_met(rendezvous))
            return dict(sorted(rendezvous.arrivals.items()))

        return wait


class _Pattern(NamedTuple):
    """A sliced source has a part for each rank, and so has a joined target. `timed_as` names its cost."""

    timed_as: Any
    from_root: bool = False
    to_root: bool = False
    is_sliced: bool = False
    is_joined: bool = False


_PATTERNS = {
    "all_reduce": _Pattern("all_reduce"),
    "reduce": _Pattern("reduce", to_root=True),
    "broadcast": _Pattern("broadcast", from_root=True),
    "all_gather": _Pattern("all_gather", is_joined=True),
    "reduce_scatter": _Pattern("reduce_scatter", is_sliced=True),
    "all_to_all": _Pattern("all_to_all", is_sliced=True, is_joined=True),
    "gather": _Pattern("all_to_all", to_root=True, is_joined=True),
    "scatter": _Pattern("all_to_all", from_root=True, is_sliced=True),
    "send": _Pattern("send"),
    "recv": _Pattern("send"),
}
_SENDER, _RECEIVER = 0, 1  # the slots of a send and its receive


@dataclass(eq=False)
class Transfer:
    """One call. `count` is the elements of one rank's part, and `root` the peer of a send or a receive. The source is
    first multiplied by `factor`, which is a value or its address on the GPU."""

    group: Communicator
    operation: str
    source: int
    target: int
    count: int
    dtype: np.dtype[Any]
    root: int = 0
    reduction: str | None = None
    factor: np.ndarray | int | None = None
    site: Site | None = None

    def __post_init__(self) -> None:
        group, pattern = self.group, _PATTERNS[self.operation]
        self.pattern, self.is_pair = pattern, pattern.timed_as == "send"
        if self.is_pair:
            self.slot, self.senders, self.receivers = int(self.operation == "recv"), [_SENDER], [_RECEIVER]
            ranks = {self.slot: group.rank, 1 - self.slot: self.root}
        else:
            self.slot, ranks = group.rank, {rank: rank for rank in group.members}
            self.senders = [group.stand_ins[self.root]] if pattern.from_root else list(ranks)
            self.receivers = [self.root] if pattern.to_root else list(ranks)
        self.peers = {slot: group.peer(rank) for slot, rank in ranks.items() if rank in group.members}
        self.size = size = self.count * self.dtype.itemsize
        has_input = not pattern.from_root or self.root == group.rank or self.source == self.target
        sends = self.slot in self.senders and has_input
        self.reads = [Access(self.source, size * group.size**pattern.is_sliced, name="input")] * bool(sends and size)
        receives = size and self.slot in self.receivers
        self.writes = [Access(self.target, size * group.size**pattern.is_joined, name="output")] * bool(receives)

    def next_key(self) -> str:
        ends = (self.group.rank, self.root)[:: -1 if self.slot else 1]
        return self.group.next_key(f"{ends[0]}to{ends[1]}" if self.is_pair else "all", self.slot)

    def arrive(self, key: str, time_us: float) -> tuple[Rendezvous, np.ndarray | None]:
        """Gives its own values too."""
        group, store, contents = self.group, self.group.store, self._contents()
        values = self._values() if self.reads and contents is not Contents.SKIPPED else None
        others = [to for to in self.receivers if to in self.peers and to != self.slot]
        paths = [store.folder / f"{key}.{self.slot}.{to}" for to in others]
        if values is not None and paths:
            paths[0].write_bytes(values.view(np.uint8).data)
            for path in paths[1:]:
                os.link(paths[0], path)
        signature = f"{self.count:,} {self.dtype.name}"
        if self.is_pair:
            peer = group.peer(self.root).rank
            action = f"receives {signature} from {peer}" if self.slot == _RECEIVER else f"sends {signature} to {peer}"
        else:
            rooted = f" with root {self.root}" * (self.pattern.from_root or self.pattern.to_root)
            reduction = f" ({self.reduction})" if self.reduction else ""
            action = signature = f"calls {self.operation}{reduction} of {signature}{rooted}"
        who = store.process, group.peer(group.rank).rank
        arrival = Arrival(key, self.slot, len(self.peers), *who, action, signature, self.site, time_us, contents)
        return store.arrive(arrival, self.peers), values

    def _contents(self) -> Contents:
        if not (gpu := self.group.gpu).host.options.shapes_only:
            return Contents.REAL
        count = self.count * self.group.size ** (self.pattern.is_sliced or self.pattern.is_joined)
        if count > (MOST_ELEMENTS if self.dtype.kind in "iu" else SMALL_ELEMENTS):
            return Contents.SKIPPED
        needs_absent_ranks = len(self.group.members) < self.group.size and not self.reads
        return Contents.STAND_IN if needs_absent_ranks else gpu.skipping.worst_of(self.reads)

    def _values(self) -> np.ndarray:
        def at(address: int, size: int) -> np.ndarray:
            return np.frombuffer(ctypes.string_at(address, size), self.dtype)

        values, factor = at(self.source, self.reads[0].size), self.factor
        if self.reduction == "average" and self.dtype.kind not in "iu":
            factor = np.array(1 / self.group.size, self.dtype)
        if factor is None:
            return values
        with np.errstate(all="ignore"):
            return np.asarray(values * (at(factor, self.dtype.itemsize) if isinstance(factor, int) else factor))

    def deliver(self, rendezvous: Rendezvous, own: np.ndarray | None) -> Contents:
        """Gives what the target then holds."""
        contents = max(Contents(each.detail) for each in rendezvous.arrivals.values())
        first, parts = self.group.rank * self.count * self.pattern.is_sliced, {}
        for slot in self.senders if self.writes else ():
            path = self.group.store.folder / f"{rendezvous.key}.{slot}.{self.slot}"
            if slot == self.slot and own is not None:
                parts[slot] = own[first : first + self.count]
            elif path.exists():
                content = np.fromfile(path, np.uint8, self.size, offset=first * self.dtype.itemsize)
                parts[slot] = content.view(self.dtype)
                path.unlink()
            else:
                contents = Contents.SKIPPED
        if self.writes and contents is not Contents.SKIPPED:
            result = np.ascontiguousarray(self._combined(parts))
            ctypes.memmove(self.target, result.ctypes.data, result.nbytes)
        return contents

    def _combined(self, parts: dict[int, np.ndarray]) -> np.ndarray:
        if self.pattern.is_joined:
            return np.concatenate([parts[rank] for rank in self.group.stand_ins])
        if not self.reduction:
            return parts[self.senders[0]]
        combine, repeats = REDUCTIONS[self.reduction], Counter(self.group.stand_ins)
        with np.errstate(all="ignore"):  # in the order of the ranks, rounding at each as a ring does
            repeated = {"max": None, "min": None, "product": np.power}.get(self.reduction, np.multiply)
            terms = [
                repeated(part, np.array(repeats[rank])).astype(self.dtype) if repeated and repeats[rank] > 1 else part
                for rank, part in parts.items()
            ]
            total: np.ndarray = functools.reduce(combine, terms)
        if self.reduction == "average" and self.dtype.kind in "iu":
            return np.asarray((total - np.fmod(total, self.group.size)) // self.group.size)
        return total


@dataclass
class _Round:
    """One issue of the work, which a graph may repeat."""

    keys: list[str]
    time_us: float = 0.0
    met: list[tuple[Rendezvous, np.ndarray | None]] = field(default_factory=list)


class Collective(CollectiveWork):
    """The calls of one group in one stream, which NCCL runs as one kernel."""

    kind = NodeType.KERNEL

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self.transfers, self.groups = transfers, list(dict.fromkeys(each.group for each in transfers))
        self.store = self.groups[0].store
        self.name = "nccl_" + "_".join(dict.fromkeys(each.operation for each in transfers))
        # torch makes an all-to-all of sends and receives, with one from each rank to itself.
        self.is_between_pairs = all(each.is_pair and each.root != each.group.rank for each in transfers)
        self._rounds, self._round = deque[_Round](), _Round([])

    @property
    def reads(self) -> Sequence[Access]:
        factors = [Access(at, each.dtype.itemsize) for each in self.transfers if isinstance(at := each.factor, int)]
        return [*(access for each in self.transfers for access in each.reads), *factors]

    @property
    def writes(self) -> Sequence[Access]:
        return [access for each in self.transfers for access in each.writes]

    def enqueue(self, task: Task) -> list[Task]:
        self._rounds.append(_Round([each.next_key() for each in self.transfers]))
        earlier = [group.last for group in self.groups if group.last]
        for group in self.groups:
            group.last = task
        return earlier

    def meet(self, task: Task) -> bool:
        now, gpu = self._rounds[0], self.groups[0].gpu
        is_aborted = self.store.has_failed or any(group.is_aborted for group in self.groups)
        if not (is_aborted or (not now.met and self._lost())):
            if not now.met:
                now.time_us = gpu.ready_us(task, task.after) if gpu.host.keeps_time else 0.0
                now.met = [each.arrive(key, now.time_us) for each, key in zip(self.transfers, now.keys, strict=True)]
            if not all([self.store.is_met(rendezvous) for rendezvous, _ in now.met]):  # noqa: C419 (each is checked)
                return False
        for rendezvous, _ in now.met:
            self.store.withdraw(rendezvous)
        self._round = self._rounds.popleft()
        return True

    def _lost(self) -> Access | None:
        memory = self.groups[0].gpu.memory
        return next((each for each in (*self.reads, *self.writes) if memory.find(each.address) is None), None)

    def run(self) -> None:
        if lost := self._lost():
            raise CudaError(Status.ILLEGAL_ADDRESS, f"the memory of its {lost.name or 'factor'} has been freed")
        self.stand_in(None)

    def stand_in(self, skipping: Skipping | None) -> bool:
        met, self._round = self._round.met, _Round([])
        for transfer, (rendezvous, own) in zip(self.transfers, met, strict=False):
            contents = transfer.deliver(rendezvous, own) if rendezvous.is_full else Contents.SKIPPED
            if skipping:
                skipping.mark(transfer.writes, contents)
        return True

    def costs(self, spec: GpuSpec, cached_bytes: float) -> Sequence[operators.Cost]:
        """First it spins until the last rank has come, which takes no kernel of its own."""
        costs = [operators.cost(part, spec) for part in self.parts]
        times = [each.time_us for rendezvous, _ in self._round.met for each in rendezvous.arrivals.values()]
        late_us = max(times, default=0) - self._round.time_us
        spinning = operators.Cost(late_us, bound="link", kernels=0, sm_share=costs[0].sm_share if costs else 0)
        return [spinning, *costs] if late_us > 0 else costs

    @functools.cached_property
    def parts(self) -> list[operators.Collective]:
        """Calls of one kind share their latency, and a link carries both directions at once."""
        sizes, peers = Counter[tuple[Communicator, str]](), dict[Communicator, set[int]]()
        for each in self.transfers:
            whole = each.size * each.group.size ** (each.pattern.is_sliced or each.pattern.is_joined)
            sizes[each.group, each.operation] += whole
            if each.is_pair:
                peers.setdefault(each.group, set()).add(each.root)
        parts = [
            operators.Collective(timed_as, size, group.size, group.per_domain)
            for (group, operation), size in sizes.items()
            if (timed_as := _PATTERNS[operation].timed_as) != "send"
        ]
        for group, ranks in peers.items():
            size, near = max(sizes[group, "send"], sizes[group, "recv"]), sum(map(group.is_near, ranks - {group.rank}))
            if group.rank in ranks:
                parts.append(operators.Collective("all_to_all", size, len(ranks), near + 1))
            else:
                parts.append(operators.Collective("send", size, 2, 1 + (near == len(ranks))))
        return parts
