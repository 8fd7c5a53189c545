"""A GPU in software."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from warpglass.api.arrays import as_buffer
from warpglass.api.module import Library, Module, load_unit
from warpglass.engine import workers
from warpglass.engine.device import Device
from warpglass.engine.launch import Launch
from warpglass.errors import Error, LoadError, located
from warpglass.files.text import normalize
from warpglass.hardware.catalogue import find_gpu
from warpglass.hardware.spec import GpuSpec
from warpglass.hardware.targets import Target
from warpglass.ptx import text
from warpglass.runtime.context import Context
from warpglass.runtime.host import host
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.options import NUMERICS, checked_count, checked_threads
from warpglass.toolchain import fatbin

_CUDA_SUFFIXES = (".cu", ".cuh")


class GPU(Context):
    """`gpu` is a name in the catalogue or a TOML file, and `threads` the host threads to use: by default, every core.

    With `numerics="fast"`, Tensor Cores add in plain FP32. `stack_bytes` is a thread's room for recursion and
    alloca, and `heap_bytes` the GPU's for device-side malloc.
    """

    def __init__(
        self,
        gpu: str | os.PathLike[str] | GpuSpec = "h100",
        threads: int | None = None,
        numerics: str = "exact",
        *,
        stack_bytes: int = 16 << 10,
        heap_bytes: int = 8 << 20,
    ) -> None:
        if numerics not in NUMERICS:
            raise Error(f'numerics must be "fast" or "exact", not {reprlib.repr(numerics)}')
        named = find_gpu(gpu)
        spec = host.spec or named
        checked_count("stack_bytes", stack_bytes, 512 << 10)
        checked_count("heap_bytes", heap_bytes, spec.memory_bytes)
        super().__init__(host, Device(spec, checked_threads(threads), stack_bytes, heap_bytes), numerics)

    def __repr__(self) -> str:
        return f"GPU({self.spec.name!r}, threads={self.threads}, numerics={self.numerics!r})"

    @property
    def name(self) -> str:
        return self.spec.name

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: str | Iterable[str] = (),
        name_expressions: Iterable[str] = (),
    ) -> Module | Library:
        """A .ptx file, a .cu file through NVRTC, or a fat binary, program, object or library that nvcc built.

        A name expression, as `gemm<16>`, instantiates a template.
        """
        if not isinstance(path, str | os.PathLike) or "\n" in str(path):
            raise LoadError(f"load takes the path of a file, not {reprlib.repr(path)}; PTX text goes to load_ptx")
        if Path(path).suffix.lower() not in _CUDA_SUFFIXES:
            if include_dirs or options or name_expressions:
                raise LoadError(f"{os.fspath(path)} is not a .cu file, so it takes no compiler options; leave them out")
            if fatbin.is_binary(path):
                units = fatbin.read_units(path)
                return load_unit(self, units[0]) if len(units) == 1 else Library(self, units, os.fspath(path))
            return Module(self, text.read(path), os.fspath(path))
        from warpglass.toolchain.nvrtc import compile_cuda

        compiled = compile_cuda(
            path,
            Target.best_for(self.spec),
            include_dirs=include_dirs,
            options=options,
            name_expressions=name_expressions,
        )
        return Module(self, compiled.ptx, f"{os.fspath(path)}'s PTX", compiled.lowered_names)

    def load_ptx(self, ptx: str | bytes, name: str = "<ptx>") -> Module:
        """PTX that is not in a file. `name` is what messages call it."""
        return Module(self, text.decode(ptx, name) if isinstance(ptx, bytes) else normalize(ptx), name)

    def load_fatbin(self, data: bytes, name: str = "<fat binary>") -> Module:
        """The best PTX in a fat binary that this GPU could run."""
        with located(name):
            images = fatbin.read_images(data)
        return load_unit(self, fatbin.Unit(name, images))

    def register(self, array: Any, name: str = "a registered array") -> int:
        """Make an array reachable through a pointer that is not an argument, until `unregister`. Gives that pointer."""
        buffer = as_buffer(array)
        self.device.allocations[id(array)] = buffer.allocation(name)
        return buffer.address

    def unregister(self, array: Any) -> None:
        if self.device.allocations.pop(id(array), None) is None:
            raise Error("this array is not registered; pass the same object that was given to register")

    def run_together(self, *launches: Launch) -> None:
        """Run launches from `Kernel.prepare` at once, as on separate streams: one may poll for another's data."""
        if self.is_direct:
            workers.run(launches, self.threads)
        else:
            self.issue_together([launch.work for launch in launches if isinstance(launch.work, KernelLaunch)])
