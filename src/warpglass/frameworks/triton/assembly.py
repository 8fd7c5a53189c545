"""Triton ends a compile by making a cubin, which can take longer than all the rest. Only the PTX runs here, so ptxas
merely verifies it, and the cubin is made when someone asks for it or for its registers."""

from __future__ import annotations

import re
import tempfile
import threading
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton import knobs
from triton.backends.nvidia import compiler
from triton.backends.nvidia.compiler import CUDABackend, sm_arch_from_capability
from triton.compiler.compiler import AsmDict, CompiledKernel
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITCallable

from warpglass.api.gpu import GPU
from warpglass.api.kernel import Kernel
from warpglass.api.occupancy import occupancy
from warpglass.errors import LoadError
from warpglass.files.cache import digest
from warpglass.frameworks.hooks import around
from warpglass.hardware.spec import WARP_SIZE
from warpglass.ptx.options import with_options
from warpglass.toolchain import locate
from warpglass.toolchain.process import CompileError, run_tool

_ABSENT_KERNEL = "warpglass_verifies_only"
_LATE_CUBIN = "assembled.bin"
_DEFERRED = ("kernel", "n_regs", "n_spills", "n_max_threads")
_loading = threading.RLock()
_make_cubin = CUDABackend.make_cubin


def _run_on(tool: Any, options: list[str], name: str, content: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="warpglass-") as folder:
        Path(folder, name).write_bytes(content)
        return run_tool(Path(tool.path), [*options, name], Path(folder))


class Binary:
    """What Triton hands its driver in place of the cubin."""

    def __init__(self, compiled: Any) -> None:
        self.ptx: str = compiled.asm["ptx"]
        self.ptx_path: str = next(path for path in compiled.metadata_group.values() if path.endswith(".ptx"))
        # Inductor pickles this, and Triton's own class of metadata has no name to be found by.
        self._metadata, self._hash = SimpleNamespace(**compiled.metadata._asdict()), compiled.hash
        self.options = ["--fmad=false"] * (not self._metadata.enable_fp_fusion)
        self.options += [self._metadata.ptx_options or "", *["-O0"] * knobs.nvidia.disable_ptxas_opt]
        self.is_deferred = not compiled.kernel
        if not self.is_deferred:
            self.cubin = compiled.kernel

    @cached_property
    def cubin(self) -> bytes:
        cache, target = get_cache_manager(self._hash), self._metadata.target
        if (path := cache.get_file(_LATE_CUBIN)) is None:
            path = cache.put(_make_cubin(CUDABackend(target), self.ptx, {}, self._metadata, target.arch), _LATE_CUBIN)
        return Path(path).read_bytes()

    @cached_property
    def usage(self) -> dict[str, int]:
        """Of registers, and of the stack and local memory in bytes."""
        report = _run_on(knobs.nvidia.cuobjdump, ["--dump-resource-usage"], "kernel.cubin", self.cubin)
        names = ("REG", "STACK", "LOCAL")
        return {name: max(map(int, re.findall(rf"\b{name}:(\d+)", report)), default=0) for name in names}


class Function:
    """What Triton keeps in place of a CUfunction."""

    def __init__(self, gpu: GPU, name: str, binary: Binary | bytes) -> None:
        if not isinstance(binary, Binary):
            raise LoadError(f"{name} comes without PTX, and a cubin cannot run; unset TRITON_STORE_BINARY_ONLY")
        self._gpu, self._name, self._binary = gpu, name, binary

    @property
    def n_regs(self) -> int:
        return self._binary.usage["REG"]

    @property
    def n_spills(self) -> int:
        return (self._binary.usage["STACK"] + self._binary.usage["LOCAL"]) // 4

    @cached_property
    def kernel(self) -> Kernel:
        """Lowered at the first launch, since a kernel that is only warmed up may never run."""
        ptx = with_options(self._binary.ptx, self._binary.options)
        return self._gpu.load_ptx(ptx, self._binary.ptx_path)[self._name]

    def resident_blocks(self, threads: int, shared_bytes: int, cluster: int | None = None) -> int:
        fit = occupancy(self._gpu, threads=threads, registers=self.n_regs, shared_bytes=shared_bytes, cluster=cluster)
        return fit.blocks_per_wave

    @property
    def n_max_threads(self) -> int:
        """The largest block that the register file holds."""
        sm, block = self._gpu.spec.sm, self._gpu.spec.block
        units = max(-(-self.n_regs * WARP_SIZE // sm.register_unit), 1)
        warps = block.max_registers // (units * sm.register_unit) // sm.schedulers * sm.schedulers
        return min(warps * WARP_SIZE, block.max_threads)


class _Stages(AsmDict):  # type: ignore[misc]
    binary: Binary

    def __getitem__(self, stage: str) -> Any:
        return self.binary.cubin if stage == "cubin" else super().__getitem__(stage)

    def get(self, stage: str, default: Any = None) -> Any:
        return self.binary.cubin if stage == "cubin" else super().get(stage, default)

    def items(self) -> Any:
        return {stage: self[stage] for stage in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()


def _can_wait(ptx: str, options: Any) -> bool:
    """Under a limit on registers, whether the kernel assembles and fits is part of its behaviour."""
    is_wanted = knobs.compilation.dump_ir or knobs.compilation.store_binary_only or knobs.nvidia.dump_ptxas_log
    return not (is_wanted or options.ptx_options or "maxnreg" in ptx)


def _is_sound(ptx: str, capability: int) -> bool:
    """Asked for a kernel that is not there, ptxas reads and checks the whole file, and then stops."""
    options = [f"--gpu-name={sm_arch_from_capability(capability)}", f"--entry={_ABSENT_KERNEL}"]
    try:
        _run_on(compiler.get_ptxas(capability), options, "kernel.ptx", ptx.encode())
    except CompileError as error:
        return _ABSENT_KERNEL in str(error)
    return False


def _deferred(compiled: Any, name: str) -> Any:
    if name == "kernel" and "binary" in vars(compiled):
        return compiled.binary.cubin
    if name in _DEFERRED and (function := vars(compiled).get("function")):
        return getattr(function, name)
    raise AttributeError(f"{type(compiled).__name__!r} object has no attribute {name!r}")


@cache
def _ptxas_that_knows(own: str, capability: int) -> Any:
    """Triton's own may be older than the GPU. None where it will do, or where no other would."""
    candidates = Path(own), *locate.programs("ptxas")
    known = (each for each in candidates if f"sm_{capability}" in run_tool(each, ["--help"]))
    return None if (found := next(known, Path(own))) == Path(own) else knobs.NvidiaTool.from_path(str(found))


def install() -> None:
    @around(compiler, "get_ptxas")
    def _(original: Any, capability: int) -> Any:
        return _ptxas_that_knows((own := original(capability)).path, capability) or own

    # A real GPU that shares Triton's cache must never find an entry without a cubin.
    @around(CUDABackend, "hash")
    def _(original: Any, backend: Any) -> str:
        return f"{original(backend)}-warpglass"

    # PTX names the files that it came from, and Triton's own key would outlast a move of them.
    plain_key = JITCallable.cache_key.fget
    JITCallable.cache_key = property(lambda code: digest(plain_key(code), code.fn.__code__.co_filename))

    @around(CUDABackend, "make_cubin")
    def _(assemble: Any, backend: Any, ptx: str, metadata: Any, options: Any, capability: int) -> Any:
        if _can_wait(ptx, options) and _is_sound(ptx, capability):
            return b""
        return assemble(backend, ptx, metadata, options, capability)

    @around(CompiledKernel, "__init__")
    def _(initialize: Any, compiled: Any, *args: Any, **kwargs: Any) -> None:
        initialize(compiled, *args, **kwargs)
        if "ptx" in compiled.asm:
            compiled.binary, compiled.asm = Binary(compiled), _Stages(compiled.asm)
            compiled.asm.binary = compiled.binary
            del compiled.kernel

    @around(CompiledKernel, "_init_handles")
    def _(load: Any, compiled: Any) -> Any:
        if compiled.module is not None or "binary" not in vars(compiled):
            return load(compiled)
        with _loading:
            compiled.kernel = compiled.binary
            try:
                return load(compiled)
            finally:
                for name in _DEFERRED:
                    vars(compiled).pop(name, None)

    CompiledKernel.__getattr__ = _deferred
