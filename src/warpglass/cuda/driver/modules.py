"""Modules, libraries and the driver's linker. With one context, a library is a module and a kernel is a function."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from warpglass.api.module import Module
from warpglass.cuda.abi import Int, Interface, Pointer, Size, UInt
from warpglass.cuda.driver import cubins
from warpglass.cuda.functions import Function
from warpglass.cuda.runtime.state import Runtime
from warpglass.errors import LoadError
from warpglass.ptx.options import with_options
from warpglass.runtime import pointers
from warpglass.runtime.status import CudaError, Status, require
from warpglass.toolchain.fatbin_linking import link

_LAZY_LOADING = 2
_JIT_OPTIONS = {0: "--maxrregcount", 7: "--opt-level"}  # by CUjit_option
_LOG_BUFFERS = 3, 5  # the next option is the size of each


@dataclass(eq=False)
class LoadedModule:
    module: Module
    functions: dict[str, Function] = field(default_factory=dict)

    bad_handle = Status.INVALID_HANDLE


@dataclass(eq=False)
class Linker:
    options: list[str]
    modules: list[str] = field(default_factory=list)
    output: ctypes.Array[ctypes.c_char] | None = None

    bad_handle = Status.INVALID_HANDLE


class Modules(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._numbers = itertools.count(1)
        self._loaded: dict[Module, LoadedModule] = {}

    def cuModuleLoad(self, module: Pointer, path: Pointer) -> None:
        name = pointers.read_text(path)
        self._load(module, _read_file(name), name)

    def cuModuleLoadData(self, module: Pointer, image: Pointer) -> None:
        self.cuModuleLoadDataEx(module, image, 0, 0, 0)

    def cuModuleLoadDataEx(
        self, module: Pointer, image: Pointer, count: UInt, options: Pointer, values: Pointer
    ) -> None:
        with _loading(Status.INVALID_IMAGE):
            data = cubins.image_at(image)
        self._load(module, data, f"module {next(self._numbers)}", _ptxas_options(count, options, values))

    def cuModuleUnload(self, module: Pointer) -> None:
        self.scheduler.finish_all()
        loaded = self._loaded.pop(self.handles.drop(module, LoadedModule).module)
        for function in loaded.functions.values():
            self.handles.drop(self.handles.of(function), Function)

    def cuModuleGetLoadingMode(self, mode: Pointer) -> None:
        pointers.write_int(mode, _LAZY_LOADING)

    def cuModuleGetFunction(self, out: Pointer, loaded: LoadedModule, name: Pointer) -> None:
        self.give(out, _function(loaded, pointers.read_text(name)))

    def cuModuleGetFunctionCount(self, out: Pointer, loaded: LoadedModule) -> None:
        pointers.write_int(out, len(loaded.module))

    def cuModuleEnumerateFunctions(self, out: Pointer, count: UInt, loaded: LoadedModule) -> None:
        for index, symbol in enumerate(list(loaded.module)[:count]):
            self.give(out + 8 * index, _function(loaded, symbol))

    def cuModuleGetGlobal_v2(self, address: Pointer, size: Pointer, loaded: LoadedModule, name: Pointer) -> None:
        require((symbol := pointers.read_text(name)) in loaded.module.variable_symbols, Status.NOT_FOUND)
        variable = loaded.module.variable(symbol)
        pointers.write_wanted((address, variable.ctypes.data), (size, variable.nbytes))

    def cuLibraryGetModule(self, out: Pointer, library: LoadedModule) -> None:
        self.give(out, library)

    def cuKernelGetFunction(self, out: Pointer, kernel: Pointer) -> None:
        self.give(out, self.get(kernel, Function))

    def cuFuncGetModule(self, out: Pointer, function: Pointer) -> None:
        module = self.get(function, Function).kernel.module
        require(module in self._loaded, Status.NOT_FOUND)
        self.give(out, self._loaded[module])

    def cuLinkCreate_v2(self, option_count: UInt, options: Pointer, values: Pointer, out: Pointer) -> None:
        self.give(out, Linker(_ptxas_options(option_count, options, values)))

    def cuLinkAddData_v2(self, linker: Pointer, kind: Int, data: Pointer, size: Size, name: Pointer) -> None:
        label = pointers.read_text(name) if name else "an input of the linker"
        self._add(linker, pointers.read_bytes(data, size), label)

    def cuLinkAddFile_v2(self, linker: Pointer, kind: Int, path: Pointer) -> None:
        name = pointers.read_text(path)
        self._add(linker, _read_file(name), name)

    def cuLinkComplete(self, linker: Linker, image: Pointer, size: Pointer) -> None:
        """The image is PTX, which loads wherever a cubin would."""
        with _loading():
            linker.output = ctypes.create_string_buffer(with_options(link(linker.modules), linker.options).encode())
        pointers.write_wanted((image, ctypes.addressof(linker.output)), (size, len(linker.output)))

    def cuLinkDestroy(self, linker: Pointer) -> None:
        self.handles.drop(linker, Linker)

    def _add(self, linker: int, image: bytes, name: str) -> None:
        with _loading():
            self.get(linker, Linker).modules += cubins.ptx_modules(image, name, self.gpu.spec)

    def _load(self, out: int, image: bytes, name: str, options: Sequence[str] = ()) -> None:
        with _loading():
            ptx = with_options(link(cubins.ptx_modules(image, name, self.gpu.spec)), options)
            module = self.gpu.load_ptx(ptx, name)
        self._loaded[module] = LoadedModule(module)
        self.give(out, self._loaded[module])


def _function(loaded: LoadedModule, symbol: str) -> Function:
    if symbol not in loaded.functions:
        require(symbol in list(loaded.module), Status.NOT_FOUND, f"{loaded.module.name} has no kernel {symbol!r}")
        with _loading(Status.NOT_SUPPORTED):
            loaded.functions[symbol] = Function(loaded.module[symbol])
    return loaded.functions[symbol]


@contextlib.contextmanager
def _loading(status: Status = Status.INVALID_PTX) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        status = Status.NO_KERNEL_IMAGE if isinstance(error, cubins.NoKernelImage) else status
        raise CudaError(status, str(error)) from None


def _ptxas_options(count: int, options: int, values: int) -> list[str]:
    """The logs are emptied, since programs print them."""
    keys = pointers.read_words(options, count, ctypes.c_uint32)
    given = dict(zip(keys, pointers.read_words(values, count), strict=True))
    for log in _LOG_BUFFERS:
        if given.get(log) and given.get(log + 1):
            pointers.write(given[log], b"\0")
    known = {key: value for key, value in given.items() if key in _JIT_OPTIONS and (key or value)}
    return [f"{_JIT_OPTIONS[key]}={value & 0xFFFF}" for key, value in known.items()]


def _read_file(name: str) -> bytes:
    require(Path(name).is_file(), Status.FILE_NOT_FOUND, f"{name} is not a file")
    try:
        return Path(name).read_bytes()
    except OSError as error:
        raise CudaError(Status.FILE_NOT_FOUND, f"cannot read {name}: {error.strerror}") from None
