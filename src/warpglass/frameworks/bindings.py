"""Connects cuda-bindings, and so cuda.core and numba-cuda, to the runtime. Its driver calls find ours by themselves."""

from __future__ import annotations

import sys

from warpglass.cuda.driver import capsules
from warpglass.frameworks.hooks import Serve, after_import
from warpglass.runtime.options import Settings


def install(serve: Serve, settings: Settings) -> None:
    """torch imports cuda-bindings wherever it is installed, so nothing is started here."""
    after_import("cuda.bindings.cyruntime", _replace_runtime)
    after_import("cuda.bindings.cynvrtc", _watch_nvrtc)
    after_import("cuda.bindings.cynvjitlink", lambda: _watch_linker(serve))


def _replace_runtime() -> None:
    """NVIDIA's runtime is linked into cuda-bindings, and would need the driver's undocumented tables."""
    capsules.redirect_all(sys.modules["cuda.bindings.cyruntime"], "libcudart.so.13")


def _watch_nvrtc() -> None:
    from warpglass.cuda.driver import compilers

    compilers.watch_nvrtc(sys.modules["cuda.bindings.cynvrtc"])


def _watch_linker(serve: Serve) -> None:
    from warpglass.cuda.driver import compilers

    compilers.LinkWatcher(sys.modules["cuda.bindings.cynvjitlink"], serve().runtime.context.spec)
