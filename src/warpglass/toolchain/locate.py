"""Where the CUDA toolchain is installed: PyPI's wheels first, then toolkits."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from warpglass.errors import install_hint

CUDA_MAJOR = 13
STAND_IN_MARK = "warpglass"  # a file in the toolkit that a command's processes get
MIXED_HEADERS_MACRO = "CCCL_DISABLE_CTK_COMPATIBILITY_CHECK"
INSTALL_HINT = install_hint("cuda")

_EXECUTABLE_SUFFIX = ".exe" if sys.platform == "win32" else ""
_NVRTC_PATTERNS = ("lib/libnvrtc.so.*", "lib64/libnvrtc.so.*", "bin/nvrtc64_*_0.dll", "bin/*/nvrtc64_*_0.dll")


def cuda_roots() -> list[Path]:
    """Folders laid out like a toolkit, with `bin`, `include` and `lib`, in order of preference."""
    roots = [folder / "cu13" for folder in package_folders("nvidia")]
    roots += [Path(value) for name in ("CUDA_HOME", "CUDA_PATH") if (value := os.environ.get(name))]
    found = filter(None, (shutil.which("nvcc", path=folder) for folder in os.get_exec_path()))
    roots += [Path(nvcc).resolve().parent.parent for nvcc in found]
    roots.append(Path("/usr/local/cuda"))
    real = (root.resolve() for root in roots if os.path.isdir(root) and not (root / STAND_IN_MARK).exists())
    return list(dict.fromkeys(real))


def nccl_headers() -> list[Path]:
    """The folder of NCCL's own package, which comes with torch."""
    return [path for folder in package_folders("nvidia") if (path := folder / "nccl" / "include").is_dir()][:1]


def _runtime_release(root: Path) -> int:
    with suppress(OSError):
        if found := re.search(rb"#define CUDART_VERSION +(\d+)", (root / "include/cuda_runtime_api.h").read_bytes()):
            return int(found[1])
    return 0


def has_own_headers(root: Path) -> bool:
    """PyPI's packages share a folder, so torch's older runtime headers may lie beside a newer compiler."""
    runtime = _runtime_release(root)
    compilers = [each.name.split("-")[1] for each in root.parent.parent.glob("nvidia_cuda_nvcc-*.dist-info")]
    return all(each.startswith(f"{runtime // 1000}.{runtime % 1000 // 10}.") for each in compilers)


def find_nvcc() -> Path | None:
    """One with the runtime API that we answer: the user's toolkit, or else PyPI's."""
    for nvcc in sorted(programs("nvcc"), key=lambda path: path.parent.parent.name == f"cu{CUDA_MAJOR}"):
        if _runtime_release(nvcc.parent.parent) // 1000 == CUDA_MAJOR:
            return nvcc
    return None


def programs(name: str) -> list[Path]:
    """Every installed copy of a toolchain program, Triton's included, in order of preference."""
    found = [root / "bin" / (name + _EXECUTABLE_SUFFIX) for root in cuda_roots()]
    for folder in package_folders("triton"):
        found += sorted(folder.glob(f"backends/nvidia/bin/{name}*"))
    return [path for path in found if path.is_file() and os.access(path, os.X_OK)]


def nvrtc_libraries() -> list[tuple[Path, Path]]:
    """Each NVRTC shared library, with the root that it belongs to."""
    found = ((min(root.glob(pattern), default=None), root) for root in cuda_roots() for pattern in _NVRTC_PATTERNS)
    return [(library, root) for library, root in found if library]


def include_folders(root: Path) -> list[Path]:
    """The CUDA and CCCL headers of one installation."""
    return [folder for folder in (root / "include", root / "include" / "cccl") if folder.is_dir()]


def package_folders(name: str) -> list[Path]:
    """Where a package lives, without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
