"""The functions that a kernel calls and the driver provides: printf, assert, malloc, conditions and launches."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from warpglass.engine import printf
from warpglass.engine.children import FIRE_AND_FORGET, PER_THREAD_STREAM, Child, Children, Request, Transfer
from warpglass.engine.faults import fault_at
from warpglass.engine.geometry import Dim3
from warpglass.engine.launch import Resident, lanes_in
from warpglass.engine.native.state import LOCAL_WINDOW, SHARED_WINDOW, Block, Warp
from warpglass.engine.program.image import FIRST_FUNCTION, FUNCTION_SPACING
from warpglass.engine.program.ops import Known
from warpglass.engine.program.places import DEVICE_RUNTIME, passing_offsets, size_of
from warpglass.errors import KernelFault, LaunchError
from warpglass.isa.machine import OFFSET_MASK

_MAX_TEXT_BYTES = 1 << 16
_WORD_MASK = 0xFFFF_FFFF
_OUT_OF_MEMORY, _INVALID_CONFIGURATION = 2, 9
_ERRORS = {0: "no error", _OUT_OF_MEMORY: "out of memory", _INVALID_CONFIGURATION: "invalid configuration argument"}


class _Thread:
    """One calling thread, and memory as it sees it through generic addresses."""

    def __init__(self, resident: Resident, lane: int) -> None:
        self.resident, self.launch, self.lane = resident, resident.launch, lane
        self._warp = Warp.from_address(resident.state.note.warp)

    @property
    def identity(self) -> tuple[int, ...]:
        """Its cluster, its block there, its warp and its lane."""
        start = ctypes.addressof(self.resident.state)
        return self.resident.state.index, self._warp.block - start, ctypes.addressof(self._warp) - start, self.lane

    def write(self, address: int, content: bytes) -> None:
        ctypes.memmove(self.locate(address, len(content))[0], content, len(content))

    def fault(self, kind: str, problem: str, address: int | None = None) -> KernelFault:
        return fault_at(self.launch, self.resident.state.note, self.lane, kind, problem, address)

    def locate(self, address: int, size: int) -> tuple[int, int]:
        """The host address, and how many bytes are there: at least `size`."""
        plan, (window, offset) = self.launch.plan, divmod(address, 1 << 32)
        if window == LOCAL_WINDOW >> 32:
            pointer, room = self._warp.local + self.lane * plan.local_bytes + offset, plan.local_bytes - offset
        elif window == SHARED_WINDOW >> 32:
            block = Block.from_address(self._warp.block)
            pointer = block.shared + (offset & OFFSET_MASK)
            room = block.shared_first + block.shared_size - offset if offset >= block.shared_first else 0
        else:
            pointer, room = address, self.launch.memory.readable_from(address)
        if room < size:
            raise self.fault("out-of-bounds", f"out-of-bounds access at {address:#x}, in the call's arguments", address)
        return pointer, room

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(self.locate(address, size)[0], size)

    def read_text(self, address: int) -> str:
        pointer, room = self.locate(address, 1)
        size = min(room, 256)
        if b"\0" not in ctypes.string_at(pointer, size):
            size = min(room, _MAX_TEXT_BYTES)
        return ctypes.string_at(pointer, size).partition(b"\0")[0].decode(errors="replace")


def _vprintf(thread: _Thread, template: int = 0, arguments: int = 0, *_: int) -> int:
    if not template:
        return -1
    text, count = printf.render(thread.read_text(template), arguments, thread.read, thread.read_text)
    thread.launch.print(thread.resident.state.index, text)
    return count


def _assert_fail(thread: _Thread, message: int = 0, file: int = 0, line: int = 0, function: int = 0, *_: int) -> int:
    condition, path, name = (thread.read_text(text) if text else "" for text in (message, file, function))
    raise thread.fault("trap", f"assertion `{condition}` failed in {name or 'a function'} at {path}:{line}")


def _malloc(thread: _Thread, size: int = 0, *_: int) -> int:
    heap, observer = thread.launch.device.heap, thread.launch.observer
    return observer.allocate(heap, size) if observer else heap.allocate(size)


def _free(thread: _Thread, address: int = 0, *_: int) -> int:
    heap, observer = thread.launch.device.heap, thread.launch.observer
    call = thread.resident.state.note
    if address and not (observer.free(heap, address, call, thread.lane) if observer else heap.free(address)):
        raise thread.fault(
            "trap", f"free of {address:#x}, which malloc did not return or which is already free", address
        )
    return 0


def _set_condition(thread: _Thread, handle: int = 0, value: int = 0, *_: int) -> int:
    """A condition's handle is the address of its value."""
    if not any(each.writable and each.start == handle <= each.end - 4 for each in thread.launch.memory.allocations):
        raise thread.fault("trap", f"{handle:#x} is not the handle of a graph's condition")
    ctypes.c_uint32.from_address(handle).value = value
    return 0


def _children(thread: _Thread) -> Children:
    if thread.launch.children is None:
        raise thread.fault("trap", "a kernel that launches kernels is checked and timed only as part of a program")
    return thread.launch.children


def _dim3(packed: int) -> Dim3:
    return packed & _WORD_MASK, packed >> 32 & _WORD_MASK, packed >> 64


def _parameter_buffer(thread: _Thread, kernel: int, grid: int, block: int, shared_bytes: int) -> int:
    functions, index = thread.launch.program.image.functions, (kernel - FIRST_FUNCTION) // FUNCTION_SPACING
    if not (0 <= index < len(functions) and functions[index].is_entry):
        raise thread.fault("trap", f"{kernel:#x} is not a __global__ function")
    size = sum(size_of(each) + getattr(each, "align", 0) for each in functions[index].params)
    if not (buffer := _malloc(thread, size)):
        raise thread.fault("trap", "the heap has no room for a launch's parameters; raise cudaLimitMallocHeapSize")
    _children(thread).requests[buffer] = Request(functions[index], _dim3(grid), _dim3(block), shared_bytes), size
    return buffer


def _launch(thread: _Thread, buffer: int, stream: int) -> int:
    children = _children(thread)
    if buffer not in children.requests:
        raise thread.fault("trap", f"{buffer:#x} is not a buffer from cudaGetParameterBufferV2")
    request, size = children.requests.pop(buffer)
    parameters = thread.read(buffer, size)
    _free(thread, buffer)
    return _enqueue(thread, request, stream, parameters)


def _enqueue(thread: _Thread, request: Request | Transfer, stream: int, parameters: bytes = b"") -> int:
    children = _children(thread)
    owners = {
        0: thread.identity[:2],
        1: thread.identity[:2],
        PER_THREAD_STREAM: thread.identity,
        FIRE_AND_FORGET: object(),
    }
    try:
        with thread.launch.lock:
            children.launched.append(Child(children.bind(request, parameters), owners.get(stream, stream)))
    except LaunchError:
        return _failed(thread, _INVALID_CONFIGURATION)
    return 0


def _failed(thread: _Thread, status: int) -> int:
    _children(thread).errors[thread.identity] = status
    return status


def _error_string(thread: _Thread, status: int) -> int:
    text = _ERRORS.get(status, "unknown error").encode() + b"\0"
    if address := _malloc(thread, len(text)):
        thread.write(address, text)
    return address


def _give(thread: _Thread, out: int, value: int, size: int = 8) -> int:
    thread.write(out, value.to_bytes(size, "little"))
    return 0


def _allocate(thread: _Thread, out: int, size: int) -> int:
    _give(thread, out, address := _malloc(thread, size))
    return 0 if address else _failed(thread, _OUT_OF_MEMORY)


def _wait_for_event(thread: _Thread, *_: int) -> int:
    _children(thread).waits_for_events = True
    return 0


_DEVICE_RUNTIME: dict[str, Callable[..., int]] = {
    "GetParameterBufferV2": _parameter_buffer,
    "LaunchDeviceV2": _launch,
    "LaunchDeviceV2_ptsz": lambda thread, buffer, stream: _launch(thread, buffer, stream or PER_THREAD_STREAM),
    "MemcpyAsync": lambda thread, to, source, size, _, stream: _enqueue(thread, Transfer(to, size, source), stream),
    "MemsetAsync": lambda thread, to, value, size, stream: _enqueue(thread, Transfer(to, size, None, value), stream),
    "GetLastError": lambda thread: _children(thread).errors.pop(thread.identity, 0),
    "PeekAtLastError": lambda thread: _children(thread).errors.get(thread.identity, 0),
    "GetErrorString": _error_string,
    "GetDevice": lambda thread, out: _give(thread, out, thread.launch.device.number, 4),
    "Malloc": _allocate,
    "Free": _free,
    "StreamWaitEvent": _wait_for_event,
    **dict.fromkeys(("StreamDestroy", "EventDestroy", "EventRecord"), lambda *_: 0),
    **dict.fromkeys(
        ("StreamCreateWithFlags", "EventCreateWithFlags"),
        lambda thread, out, flags: _give(thread, out, next(_children(thread).handles)),
    ),
}
_SERVICES: dict[str, Callable[..., int]] = {
    **{DEVICE_RUNTIME + name: service for name, service in _DEVICE_RUNTIME.items()},
    "vprintf": _vprintf,
    "__assertfail": _assert_fail,
    "malloc": _malloc,
    "free": _free,
    "cudaGraphSetConditional": _set_condition,
}


def serve(resident: Resident) -> None:
    """Carry out the host call at which the cluster stopped, for each of its lanes."""
    note, program = resident.state.note, resident.launch.program
    op = program.assembly.ops[note.op - resident.launch.plan.code]
    (index,) = (item.value for item in op.items if isinstance(item, Known))
    function = program.image.functions[index]
    offsets, _ = passing_offsets(function)
    for lane in lanes_in(note.lanes):
        thread, frame = _Thread(resident, lane), LOCAL_WINDOW + resident.state.addresses[lane]
        arguments = [
            int.from_bytes(thread.read(frame + offsets[p], min(size_of(p), 16)), "little") for p in function.params
        ]
        result = (_SERVICES[function.name](thread, *arguments) % (1 << 64)).to_bytes(8, "little")
        for returned in function.returns:
            size = min(size_of(returned), 8)
            thread.write(frame + offsets[returned], result[:size])
