"""A CUDA toolkit for a command's processes: the real compiler and headers, with our libraries, nvcc and nvidia-smi."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import shlex
import sys
import sysconfig
from pathlib import Path

from warpglass.cuda import libraries
from warpglass.errors import LoadError
from warpglass.files import cache
from warpglass.programs import clocks, session, standing_in
from warpglass.toolchain import locate
from warpglass.toolchain.process import c_compiler

_STARTUP = Path(__file__).with_name("startup")
# Their usual places may hold cubins whose PTX we have never seen.
_CUBIN_CACHES = {"CUPY_CACHE_DIR", "DG_JIT_CACHE_DIR", "PYCUDA_CACHE_DIR", "TILELANG_CACHE_DIR"}


@functools.cache
def folder() -> Path:
    """Its place is stable, as a build system remembers it."""
    c_compiler()
    nvcc = locate.find_nvcc()
    files = [*libraries.inputs(), Path(__file__), *([nvcc] if nvcc else [])]
    states = [(str(path), (found := path.stat()).st_size, found.st_mtime_ns) for path in files]
    key = cache.digest(states, sys.executable, os.uname().machine)
    return cache.folder("toolkit", key, functools.partial(_build, nvcc))


def _build(nvcc: Path | None, root: Path) -> None:
    from warpglass.cuda.server import exported_names

    for name in ("bin", "lib", "include"):
        (root / name).mkdir()
    (root / "lib64").symlink_to("lib")
    (root / locate.STAND_IN_MARK).touch()
    libraries.build(root / "lib", exported_names())
    _write_command(root / "bin/nvidia-smi", "warpglass.programs.smi")
    if nvcc is None:
        return
    real = nvcc.parent.parent
    _write_command(root / "bin/nvcc", "warpglass.programs.nvcc", f'{shlex.quote(str(nvcc))} "$0"')
    _write_script(root / "bin/nvlink", _device_linker(real / "bin/nvlink"))
    (root / "nvvm").symlink_to(real / "nvvm")
    _link_missing(root / "bin", real / "bin")
    # The headers that the compiler's own installation lacks, such as cuBLAS's, may come from another.
    for other in (real, *locate.cuda_roots()):
        _link_missing(root / "include", other / "include")
        for name in ("lib64", "lib"):
            _link_missing(root / "lib", other / name)
    for headers in locate.nccl_headers():
        _link_missing(root / "include", headers)
    for library in list((root / "lib").glob("libnv*.so.[0-9]*")):
        with contextlib.suppress(FileExistsError):  # PyPI's packages have no name that -l would find
            (root / "lib" / f"{library.name.partition('.so')[0]}.so").symlink_to(library.name)
    (root / "bin/nvcc.profile").unlink()
    (root / "bin/nvcc.profile").write_text(_profile(real))


def _profile(real: Path) -> str:
    """nvcc finds all its parts from here."""
    macros = "" if locate.has_own_headers(real) else f'"-D{locate.MIXED_HEADERS_MACRO}"'
    return (
        "TOP = $(_HERE_)/..\nCICC_PATH = $(TOP)/nvvm/bin\nNVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice\n"
        "LD_LIBRARY_PATH += $(TOP)/lib:\nPATH += $(CICC_PATH):$(_HERE_):\n"
        f'INCLUDES += "-I$(TOP)/include" {macros} $(_SPACE_)\n'
        'SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)\n'
        'LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib"\n'
    )


def _device_linker(real: Path) -> str:
    """Our static libraries are scripts for the host's linker, which nvlink takes for damaged archives."""
    names = [each.stem.removeprefix("lib") for each in libraries.LIBRARIES]
    ours = "|".join(f"-l{name}_static|*lib{name}_static.a" for name in names)
    without_ours = f'for word; do shift; case $word in {ours}) ;; *) set -- "$@" "$word";; esac; done'
    return f'{without_ours}\nexec {shlex.quote(str(real))} "$@"'


def _link_missing(target: Path, source: Path) -> None:
    for entry in source.iterdir() if source.is_dir() else ():
        if not os.path.lexists(target / entry.name):
            (target / entry.name).symlink_to(entry)


def _write_command(path: Path, module: str, arguments: str = "") -> None:
    _write_script(path, f'exec {shlex.quote(sys.executable)} -P -m {module} {arguments} "$@"')


def _write_script(path: Path, text: str) -> None:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def load() -> None:
    """From now on, whatever asks for one of NVIDIA's libraries in this process gets ours."""
    ctypes.CDLL(str(folder() / "lib" / libraries.ALL), ctypes.RTLD_GLOBAL)


def environment(of: session.Session) -> dict[str, str]:
    """What to set for a process to belong to a session. With no C compiler, it gets only `warpglass.GPU`."""
    found = {session.VARIABLE: str(of.folder), "PYTHONPATH": _before("PYTHONPATH", _STARTUP)}
    found[clocks.VARIABLE] = "predicted" * of.settings.options.keeps_time
    if of.settings.ranks:
        found |= standing_in.environment(of.settings.ranks)
    try:
        c_compiler()
    except LoadError:
        return found
    root = folder()
    if re.search(r"[^\w@%+=,./-]", str(root)):  # the loader splits its lists at spaces, and nvcc uses a shell
        (of.folder / "toolkit").symlink_to(root)
        root = of.folder / "toolkit"
    # A library that is already loaded is not looked for, so a script may put NVIDIA's own first in LD_LIBRARY_PATH.
    stand_ins = [str(root / "lib" / each.soname) for each in libraries.LIBRARIES]
    found |= {
        # Commands that come with our packages, such as ninja and torchrun, are found though no venv is active.
        "PATH": os.pathsep.join([_before("PATH", root / "bin"), sysconfig.get_path("scripts")]),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", root / "lib"),
        "LD_PRELOAD": os.pathsep.join([_before("LD_PRELOAD", root / "lib" / libraries.ALL), *stand_ins]),
        "ASAN_OPTIONS": _before("ASAN_OPTIONS", "verify_asan_link_order=0"),
        "TRITON_LIBCUDA_PATH": str(root / "lib"),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch would compile kernels to replace operators that we replace
        "TORCH_COMPILE_CACHE_KEY_TAG": _before("TORCH_COMPILE_CACHE_KEY_TAG", "warpglass"),  # a GPU may share the cache
        "USE_PYTORCH_KERNEL_CACHE": "0",  # it holds cubins alone
        "WARPGLASS_STARTUP": str(_STARTUP),
        "WARPGLASS_PYTHON": sys.executable,
        "WARPGLASS_LIBPYTHON": _python_library(),
    }
    for variable in _CUBIN_CACHES - os.environ.keys():
        with contextlib.suppress(OSError):
            (own := cache.home() / "cubins" / variable.partition("_")[0].lower()).mkdir(parents=True, exist_ok=True)
            found[variable] = str(own)
    if of.settings.is_profiled:
        found["NVTX_INJECTION64_PATH"] = str(root / "lib" / libraries.NVTX)
    if (root / "bin/nvcc").exists():
        found |= dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(root))
        found["CUDACXX"] = str(root / "bin/nvcc")
        # For a build that names NVIDIA's own nvcc by its path.
        found["NVCC_PREPEND_FLAGS"] = f"-cudart=shared {os.environ.get('NVCC_PREPEND_FLAGS', '')}"
    return found


def _before(variable: str, first: object) -> str:
    return os.pathsep.join([str(first), *filter(None, [os.environ.get(variable)])])


def _python_library() -> str:
    folders = sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib"), sysconfig.get_config_var("LIBPL")
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    return next((str(path) for at in folders if at for path in sorted(Path(at).glob(f"{name}*"))), name)
