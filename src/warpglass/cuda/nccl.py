"""NCCL's public interface."""

from __future__ import annotations

import ctypes
import itertools
import re
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import ml_dtypes
import numpy as np

from warpglass.cuda.abi import Int, Interface, Pointer, Size
from warpglass.cuda.runtime.memory import Allocations
from warpglass.cuda.runtime.state import Runtime
from warpglass.errors import print_error
from warpglass.runtime import pointers
from warpglass.runtime.cluster import is_failing
from warpglass.runtime.collectives import REDUCTIONS, Collective, Communicator, Transfer
from warpglass.runtime.memory import Kind
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import Stream

VERSION = 23007
LAYOUT = "warpglass:"  # begins a configuration's netName, where a group's name and its ranks in the job follow

_CUDA_ERROR, _INVALID_ARGUMENT, _INVALID_USAGE = 1, 4, 5
_ERRORS = (
    *("no error", "unhandled cuda error", "unhandled system error", "internal error", "invalid argument"),
    *("invalid usage", "remote process exited or there was a network error", "NCCL operation in progress"),
)
_TYPES = (
    *(np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, np.float16, np.float32, np.float64),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
)
_NET_NAME_AT = 32  # in ncclConfig_t
_TIMEOUT_SECONDS, _OBSERVED_TIMEOUT_SECONDS = 2.0, 10.0

pair = ContextVar[Sequence[int]]("the two ranks of its group between which a framework is about to send", default=())


class UniqueId(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char * 128),)


class _Group(threading.local):
    """What a thread has called since ncclGroupStart."""

    def __init__(self) -> None:
        self.depth = 0
        self.transfers: dict[Stream, list[Transfer]] = {}
        self.waits: list[Callable[[], None]] = []
        ctypes.pythonapi.PyGILState_Ensure()  # as for ThreadState


def _dtype(number: int) -> np.dtype[Any]:
    require(0 <= number < len(_TYPES), reason=f"{number} is not an ncclDataType_t")
    return np.dtype(_TYPES[number])


class Nccl(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._group, self._last_error = _Group(), ""
        self._factors: dict[int, np.ndarray | int] = {}  # of the reductions that the program has made
        self._factor_numbers = itertools.count(len(REDUCTIONS))
        self._uses = Counter[tuple[str, int]]()
        self._devices = set[int]()

    def call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A call outside any group is a group of its own, unless it only gives a text."""
        try:
            text = function(*arguments)
            if not (text or self._group.depth):
                self._launch()
        except CudaError as error:
            self._last_error = error.reason or error.status.name
            print_error(f"{name} fails: {self._last_error}")
            codes = {Status.INVALID_VALUE: _INVALID_ARGUMENT, Status.NOT_PERMITTED: _INVALID_USAGE}
            return codes.get(error.status, _CUDA_ERROR)
        return text

    def _launch(self) -> None:
        """The host then waits for as long as that does no harm, so that later work seldom has to be held back."""
        group = self._group
        transfers, waits, group.transfers, group.waits = group.transfers, group.waits, {}, []
        for wait in waits:
            wait()
        tasks = [self.runtime.gpus[at.device].scheduler.submit(at, Collective(each)) for at, each in transfers.items()]
        if issued := [task for task in tasks if task and not task.is_done]:
            timeout = _OBSERVED_TIMEOUT_SECONDS if self.runtime.host.observers else _TIMEOUT_SECONDS
            scheduler = self.runtime.gpus[next(iter(transfers)).device].scheduler
            scheduler.wait_for_ranks(self.runtime.cluster.store, lambda: all(each.is_done for each in issued), timeout)

    def ncclGetErrorString(self, code: Int) -> int:
        return self.keep(_ERRORS[code].encode() if 0 <= code < len(_ERRORS) else b"unknown result code")

    def ncclGetLastError(self) -> int:
        return self.keep(self._last_error.encode())

    def ncclGetVersion(self, out: Pointer) -> None:
        pointers.write_int(out, VERSION)

    def ncclGetUniqueId(self, out: Pointer) -> None:
        pointers.write(out, UniqueId(uuid.uuid4().hex.encode()))

    def ncclGroupStart(self) -> None:
        self._group.depth += 1

    def ncclGroupEnd(self) -> None:
        require(self._group.depth, Status.NOT_PERMITTED, "no group has been started")
        self._group.depth -= 1

    def _join(self, out: int, device: int, identity: str, rank: int, size: int, layout: Sequence[int] = ()) -> None:
        require(0 <= rank < size, reason=f"there is no rank {rank} among {size}")
        require(re.fullmatch(r"[0-9a-f]{32}", identity), reason="the identifier did not come from ncclGetUniqueId")
        cluster = self.runtime.cluster
        made = Communicator(cluster.store, self.runtime.gpus[device], identity, rank, size, layout)
        member = cluster.member(made.gpu.device.slot, is_alone=self._devices <= {device})
        self._devices.add(device)
        gpus, present = cluster.layout(rank, size, layout)
        cluster.store.note_caller()
        wait = made.announce(member, present, f"joins a communicator of {size} ranks", cluster.site(), member)
        self.give(out, made)

        def finish() -> None:
            made.members = {rank: each.detail for rank, each in wait().items()}
            made.gpus = gpus or [each.gpu for each in made.members.values()]
            reason = "Duplicate GPU detected: two ranks use the same GPU; select one for each, as with cudaSetDevice"
            require(len(set(made.gpus)) == size, Status.NOT_PERMITTED, reason)

        self._group.waits.append(finish)

    def ncclCommInitRankConfig(self, out: Pointer, size: Int, identity: UniqueId, rank: Int, config: Pointer) -> None:
        name = pointers.read_words(config + _NET_NAME_AT, 1)[0] if config else 0
        group, *ranks = (pointers.read_text(name).partition(LAYOUT)[2] if name else "").split(" ")
        if len(ranks) > size:
            ranks = [ranks[each] for each in pair.get()] or ranks
        if len(ranks) == size:
            self._uses[key := f"{group} {ranks}", rank] += 1
            identity = UniqueId(uuid.uuid5(uuid.NAMESPACE_OID, f"{key} {self._uses[key, rank]}").hex.encode())
        self._join(out, self.gpu.device.number, identity.text.decode("latin-1"), rank, size, [*map(int, ranks)])

    def ncclCommInitRank(self, out: Pointer, size: Int, identity: UniqueId, rank: Int) -> None:
        self.ncclCommInitRankConfig(out, size, identity, rank, 0)

    def ncclCommInitRankScalable(
        self, out: Pointer, size: Int, rank: Int, count: Int, identities: Pointer, config: Pointer
    ) -> None:
        self.ncclCommInitRankConfig(out, size, pointers.read(UniqueId, identities), rank, config)

    def ncclCommInitAll(self, out: Pointer, size: Int, devices: Pointer) -> None:
        require(size > 0, reason=f"a communicator cannot have {size} ranks")
        chosen = pointers.read_words(devices, size, ctypes.c_int32) if devices else range(size)
        identity, count = uuid.uuid4().hex, len(self.runtime.gpus)
        require(all(0 <= each < count for each in chosen), reason="there are too few GPUs; pass --gpus")
        for rank, device in enumerate(chosen):
            self._join(out + 8 * rank, device, identity, rank, size)

    def ncclCommSplit(self, parent: Communicator, color: Int, key: Int, out: Pointer) -> None:
        is_whole = len(parent.members) == parent.size
        require(is_whole, Status.NOT_PERMITTED, "with --ranks, a communicator cannot be split")
        own, choice = parent.members[parent.rank], (color, key, uuid.uuid4().hex)
        wait = parent.announce(own, range(parent.size), "splits a communicator", self.runtime.cluster.site(), choice)

        def finish() -> None:
            choices = {rank: each.detail for rank, each in wait().items() if each.detail[0] == color}
            ranks = sorted(choices, key=lambda rank: choices[rank][1])
            made = Communicator(parent.store, parent.gpu, choices[ranks[0]][2], ranks.index(parent.rank), len(ranks))
            made.members = dict(enumerate(parent.members[at] for at in ranks))
            made.gpus = [parent.gpus[at] for at in ranks]
            pointers.write_word(out, self.handles.of(made) if color >= 0 else 0)

        self._group.waits.append(finish)

    def ncclCommFinalize(self, group: Communicator) -> None:
        """A rank that an exception is ending waits for nothing, so that its own error is the one that is seen."""
        group.is_aborted |= is_failing()
        if group.last and not group.gpu.sticky:
            group.gpu.wait(group.last)

    def ncclCommDestroy(self, handle: Pointer) -> None:
        if handle:
            self.ncclCommFinalize(self.get(handle, Communicator))
            self.handles.drop(handle, Communicator)

    def ncclCommAbort(self, handle: Pointer) -> None:
        if handle:
            (group := self.get(handle, Communicator)).gpu.scheduler.progress()
            group.is_aborted = True
            self.ncclCommDestroy(handle)

    def ncclCommCount(self, group: Communicator, out: Pointer) -> None:
        pointers.write_int(out, group.size)

    def ncclCommUserRank(self, group: Communicator, out: Pointer) -> None:
        pointers.write_int(out, group.rank)

    def ncclCommCuDevice(self, group: Communicator, out: Pointer) -> None:
        pointers.write_int(out, group.gpu.device.number)

    def ncclCommGetAsyncError(self, group: Communicator, out: Pointer) -> None:
        pointers.write_int(out, 0)

    def ncclMemAlloc(self, out: Pointer, size: Size) -> None:
        Allocations.of(self.runtime).cudaMalloc(out, size)

    def ncclMemFree(self, address: Pointer) -> None:
        Allocations.of(self.runtime).cudaFree(address)

    def ncclCommRegister(self, group: Communicator, address: Pointer, size: Size, out: Pointer) -> None:
        pointers.write_word(out, address)

    def ncclCommDeregister(self, group: Communicator) -> None:
        """Registering only makes transfers faster."""

    ncclCommWindowRegister, ncclCommWindowDeregister = ncclCommRegister, ncclCommDeregister

    def ncclRedOpCreatePreMulSum(self, out: Pointer, scalar: Pointer, kind: Int, is_on_host: Int) -> None:
        dtype, number = _dtype(kind), next(self._factor_numbers)
        on_host = np.frombuffer(pointers.read_bytes(scalar, dtype.itemsize), dtype) if is_on_host else None
        self._factors[number] = scalar if on_host is None else on_host
        pointers.write_int(out, number)

    def ncclRedOpDestroy(self, number: Int) -> None:
        require(number in self._factors, reason=f"{number} is not a reduction that the program has made")
        del self._factors[number]

    def _add(
        self, operation: str, group: Communicator, stream: int, source: int, count: int, kind: int,
        target: int | None = None, root: int = 0, op: int | None = None,
    ) -> None:  # fmt: skip
        """With no `target`, the call has one buffer."""
        names, buffers = list(REDUCTIONS), (source, source if target is None else target)
        require(group.members, Status.NOT_PERMITTED, "the group that makes this communicator has not ended")
        require(0 <= root < group.size, reason=f"there is no rank {root} among {group.size}")
        require(op is None or op in self._factors or 0 <= op < len(names), reason=f"{op} is not an ncclRedOp_t")
        reduction, factor = None if op is None else names[op * (op not in self._factors)], self._factors.get(op or 0)
        site, device = self.runtime.cluster.site(), group.gpu.device.number
        transfer = Transfer(group, operation, *buffers, count, _dtype(kind), root, reduction, factor, site)
        for access in (*transfer.reads, *transfer.writes):
            is_reachable = group.gpu.memory.kind_of(access.address, access.size) is not Kind.PAGEABLE
            require(is_reachable, reason=f"its {access.name}, at {access.address:#x}, is not memory of a GPU")
        queue = self.stream(stream, device)
        reason = f"the stream is GPU {queue.device}'s, and the communicator GPU {device}'s"
        require(queue.device == device, reason=reason)
        group.store.note_caller()
        self._group.transfers.setdefault(queue, []).append(transfer)


def _export(name: str, operation: str, parameters: str) -> None:
    """`parameters` are those of `Nccl._add` that come before the communicator and the stream."""
    names = [*parameters.split(), "group", "stream"]
    types = {"source": Pointer, "target": Pointer, "count": Size, "group": Communicator, "stream": Pointer}

    def add(self: Nccl, *values: Any) -> None:
        self._add(operation, **dict(zip(names, values, strict=True)))

    Nccl.export(name, add, [types.get(each, Int) for each in names])


_export("ncclAllGather", "all_gather", "source target count kind")
_export("ncclAlltoAll", "all_to_all", "source target count kind")
_export("ncclAllReduce", "all_reduce", "source target count kind op")
_export("ncclReduceScatter", "reduce_scatter", "source target count kind op")
_export("ncclReduce", "reduce", "source target count kind op root")
_export("ncclBroadcast", "broadcast", "source target count kind root")
_export("ncclGather", "gather", "source target count kind root")
_export("ncclScatter", "scatter", "source target count kind root")
_export("ncclBcast", "broadcast", "source count kind root")
_export("ncclSend", "send", "source count kind root")
_export("ncclRecv", "recv", "source count kind root")
