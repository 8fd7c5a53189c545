"""Python methods that C can call.

A method's annotations give its C signature. Each is one of the aliases here, a `ctypes.Structure` that is passed by
value, or another class, for which C passes a handle. A parameter with a default is not C's. The method returns nothing
for success, or else the C result.
"""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple, Self, TypeAlias, TypeVar

from warpglass.api.gpu import GPU
from warpglass.cuda.functions import Function
from warpglass.cuda.runtime.state import Runtime
from warpglass.errors import Error
from warpglass.runtime import pointers
from warpglass.runtime.memory import Memory
from warpglass.runtime.status import CudaError, Status
from warpglass.runtime.streams import Scheduler
from warpglass.runtime.tasks import Stream

Pointer: TypeAlias = Annotated[int, ctypes.c_uint64]
Size: TypeAlias = Annotated[int, ctypes.c_uint64]
Int: TypeAlias = Annotated[int, ctypes.c_int32]
Long: TypeAlias = Annotated[int, ctypes.c_int64]
Float: TypeAlias = Annotated[float, ctypes.c_float]
Double: TypeAlias = Annotated[float, ctypes.c_double]
UInt: TypeAlias = Annotated[int, ctypes.c_uint32]
Device: TypeAlias = Annotated[int, ctypes.c_int32, "an ordinal, which is checked before the call"]

_Object = TypeVar("_Object")
_callbacks: list[object] = []  # native code may call one until the process ends


class UnsupportedCall(Error):
    """A function that is exported only so that a program links."""

    def __init__(self, name: str, mend: str = "take the call out of the program") -> None:
        super().__init__(f"{name} is not supported; {mend}")


def parameters_of(method: Callable[..., Any]) -> list[Any]:
    _, *parameters = inspect.signature(method, eval_str=True).parameters.values()
    return [each.annotation for each in parameters if each.default is each.empty]


def _is_handle(hint: Any) -> bool:
    return not (hasattr(hint, "__metadata__") or issubclass(hint, ctypes.Structure))


def c_type(hint: Any) -> Any:
    return ctypes.c_uint64 if _is_handle(hint) else getattr(hint, "__metadata__", [hint])[0]


def callback(function: Callable[..., int], parameters: Sequence[Any]) -> int:
    """The address at which C can call `function`."""
    _callbacks.append(made := ctypes.CFUNCTYPE(ctypes.c_uint64, *map(c_type, parameters))(function))
    return ctypes.cast(made, ctypes.c_void_p).value or 0


class Export(NamedTuple):
    """`parameters` stands for the annotations of a method that serves several signatures."""

    owner: type[Interface]
    method: Callable[..., Any]
    parameters: Sequence[Any] | None

    def bind(self, runtime: Runtime, name: str) -> tuple[Callable[..., Any], Sequence[Any]]:
        """A function of C's arguments, and their annotations."""
        owner, method = self.owner.of(runtime), self.method
        parameters = parameters_of(method) if self.parameters is None else self.parameters
        special = {Stream: runtime.stream, Function: runtime.function, Device: owner.require_device}
        lookups: list[tuple[int, Any]] = [
            (index, special.get(hint) or partial(owner.get, kind=hint))
            for index, hint in enumerate(parameters)
            if hint is Device or _is_handle(hint)
        ]

        def call(*arguments: Any) -> Any:
            values = list(arguments)
            for index, look_up in lookups:
                values[index] = look_up(values[index])
            return method(owner, *values)

        return partial(owner.call, name, call), parameters


EXPORTS: dict[str, Export] = {}


class Interface:
    """A part of a C library, with its state. Each method whose name has a capital is the C function of that name."""

    def __init_subclass__(cls) -> None:
        for name, method in vars(cls).items():
            if not name.islower():
                cls.export(name.removeprefix(f"_{cls.__name__}"), method)  # Python mangles __cudaRegisterManagedVar

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.handles, self.stream = runtime, runtime.handles, runtime.stream
        self._kept: dict[bytes, ctypes.Array[ctypes.c_char]] = {}

    @classmethod
    def export(cls, name: str, method: Callable[..., Any], parameters: Sequence[Any] | None = None) -> None:
        EXPORTS[name] = Export(cls, method, parameters)

    @classmethod
    def of(cls, runtime: Runtime) -> Self:
        """A process has one of each."""
        found: Self = runtime.interfaces.get(cls) or runtime.interfaces.setdefault(cls, cls(runtime))
        return found

    @property
    def gpu(self) -> GPU:
        return self.runtime.context

    @property
    def memory(self) -> Memory:
        return self.runtime.context.memory

    @property
    def scheduler(self) -> Scheduler:
        return self.runtime.context.scheduler

    def call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Every call passes here, so that a library can give its own status for a failure."""
        return function(*arguments)

    def get(self, handle: int, kind: type[_Object]) -> _Object:
        return self.handles.get(handle, kind)

    def give(self, out: int, thing: object) -> None:
        """Writes a handle to `thing`."""
        pointers.write_word(out, self.handles.of(thing))

    def keep(self, content: bytes) -> int:
        """The address of a copy that ends in a zero and lasts."""
        return ctypes.addressof(self._kept.setdefault(content, ctypes.create_string_buffer(content)))

    def require_device(self, ordinal: int) -> int:
        if not 0 <= ordinal < (count := len(self.runtime.gpus)):
            there = "is one GPU" if count == 1 else f"are {count} GPUs"
            raise CudaError(Status.INVALID_DEVICE, f"there {there}, so there is no device {ordinal}; --gpus gives more")
        return ordinal

    def refuse_in_capture(self) -> None:
        """For a call that no graph can hold, unless the capture modes allow it."""
        for gpu in self.runtime.gpus:
            gpu.scheduler.captures.refuse_unsafe(self.runtime.thread.capture_mode)
