"""torchvision's operators, such as `nms` and `roi_align`. Its wheel has them as machine code for most GPUs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpglass.frameworks.hooks import Choices, Serve
from warpglass.frameworks.torch import attach, private

if TYPE_CHECKING:
    from warpglass.cuda.runtime.state import Runtime


def install(serve: Serve, choices: Choices) -> None:
    names = [name for name in private.registrations("CUDA") if name.startswith("torchvision::")]
    attach.replace(serve, "torchvision", [("CUDA", name, "vision") for name in names])


def replacement(runtime: Runtime, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    from warpglass.frameworks.torch.operators import Operator

    if _has_ptx(runtime):
        return lambda keys, args, kwargs: original(keys, *args, **kwargs)
    operator = Operator(runtime, name, original)
    operator.signature.has_dynamic_shapes = name == "torchvision::nms"  # which its schema does not say
    return operator


def _has_ptx(runtime: Runtime) -> bool:
    """Whoever has built its kernels with PTX wants them run and checked."""
    from warpglass.toolchain.fatbin import best_image, read_units

    libraries = Path(sys.modules["torchvision"].__path__[0]).glob("_C*.so")
    units = [unit for library in libraries for unit in read_units(library)]
    return bool(units) and all(best_image(unit.images, runtime.gpus[0].spec, "ptx") for unit in units)
