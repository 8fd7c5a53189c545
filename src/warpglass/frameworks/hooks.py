"""Adapts each library as a program imports it, so that a program which never does pays nothing."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from warpglass.errors import Error, install_hint, print_error

if TYPE_CHECKING:
    from warpglass.cuda.server import Server
    from warpglass.runtime.options import Settings

# Each adapter is called with the process's CUDA and the command's settings.
_ADAPTERS = {
    "torch": "torch.attach:install",
    "torch.distributed.distributed_c10d": "torch.distributed:install",
    "torch._inductor": "torch.attach:adapt_inductor",
    "torch.utils.benchmark": "torch.attach:adapt_timer",
    "torchvision": "torch.attach:adapt_torchvision",
    "triton": "triton.driver:install",
    "cuda.bindings": "bindings:install",
    "cupy": "cupy:install",
    "tilelang.profiler.bench": "timers:adapt_tilelang",
}
# A library's private parts change between releases. Each has its oldest, its newest, and the extra that installs it.
_RELEASES = {
    "torch": ((2, 14), (2, 14), "triton"),
    "triton": ((3, 6), (3, 9), "triton"),
    "cuda.bindings": ((12, 0), (13, 9), "bindings"),
    "cupy": ((14, 0), (14, 3), "cupy"),
}
# These fail in their own words, or go on without a GPU.
_UNSUPPORTED = {
    "jax_plugins.xla_cuda13": "JAX needs NVIDIA's closed libraries for a GPU, so here JAX has only the CPU",
    "cuda.tile._compile": "cuTile makes machine code and no PTX, so its kernels cannot run here",
}

shortages: list[str] = []  # what held the memory when a framework last ran out of it


class Serve:
    """Calling it gives the process's CUDA, which is started the first time."""

    def __init__(self, start: Callable[[], Server]) -> None:
        self._start, self._lock = start, threading.RLock()
        self._server: Server | None = None
        self._actions: list[Callable[[Server], None]] = []

    def __call__(self) -> Server:
        with self._lock:
            if self._server is None:
                self._server = self._start()
                for action in self._actions:
                    action(self._server)
                self._server.open()
            return self._server

    def when_started(self, action: Callable[[Server], None]) -> None:
        with self._lock:
            self._actions.append(action)
            if self._server:
                action(self._server)


def install(serve: Serve, settings: Callable[[], Settings]) -> None:
    def adapt(library: str, adapter: str) -> None:
        if library in _RELEASES:
            _require_release(sys.modules[library], *_RELEASES[library])
        module, function = adapter.split(":")
        getattr(importlib.import_module(f"{__package__}.{module}"), function)(serve, settings())

    for library, adapter in _ADAPTERS.items():
        after_import(library, functools.partial(adapt, library, adapter))
    for library, reason in _UNSUPPORTED.items():
        after_import(library, functools.partial(print_error, reason))


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once the module `name` has run: at once, if it already has."""

    def act(module: ModuleType) -> None:
        if getattr(module, "__file__", None):  # and not a folder that merely has its name
            action()

    wrapt.register_post_import_hook(act, name)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator: the function takes the place of `owner.name`, and gets the original before the arguments."""

    def decorate(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)

    return decorate


def _require_release(library: ModuleType, oldest: tuple[int, int], newest: tuple[int, int], extra: str) -> None:
    from warpglass.toolchain.locate import CUDA_MAJOR

    version = str(getattr(library, "__version__", "0.0"))
    wanted = " to ".join(dict.fromkeys("{}.{}".format(*each) for each in (oldest, newest)))
    if library.__name__ == "torch" and not (library.version.cuda or "").startswith(f"{CUDA_MAJOR}."):
        raise Error(
            f"torch {version} is not built for CUDA {CUDA_MAJOR}; install the wheel that is, with: "
            f"pip install --force-reinstall 'torch=={wanted}.*'"
        )
    if not oldest <= tuple(map(int, version.split(".")[:2])) <= newest:
        raise Error(f"{library.__name__} {version} is installed, and Warpglass needs {wanted}; {install_hint(extra)}")
