"""Launches a compiled Triton kernel, with the call's arguments as the parameters that the compiler expects."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from triton.runtime import _allocation

from warpglass.api.arrays import as_buffer, is_tensor
from warpglass.api.tensor_encoding import DRIVER_SWIZZLES, Column, TensorDescription
from warpglass.api.tensor_map import TensorMap
from warpglass.cuda.runtime.state import Runtime
from warpglass.errors import KernelFault, LaunchError
from warpglass.frameworks.triton.assembly import Function
from warpglass.hardware.operators import library_figures
from warpglass.hardware.spec import WARP_SIZE
from warpglass.isa.tma.layout import ELEMENT_TYPES
from warpglass.runtime.launches import Configuration

_SCRATCH = {"global scratch memory": "*i8", "profile scratch memory": "*i8"}
_FLOATS = {"fp16": np.float16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}
_L2_PROMOTION = 128
_TYPES_BY_CODE = tuple(ELEMENT_TYPES)  # the compiler's codes are those of tensormap.replace

_encode = functools.lru_cache(maxsize=256)(TensorDescription.encode)


class HostPointerError(LaunchError, ValueError):
    """Also the ValueError that Triton raises on a GPU."""


class Launcher:
    """Kernels may touch `slack` bytes behind each tensor."""

    def __init__(self, runtime: Runtime, slack: int, source: Any, metadata: Any) -> None:
        self._runtime, self._slack, self._metadata = runtime, slack, metadata
        # Warp specialisation adds warps to those that the user asked for.
        self._threads = metadata.num_warps * WARP_SIZE
        self._cluster = metadata.num_ctas if metadata.num_ctas > 1 else None
        self._types = {**source.signature, **_SCRATCH}  # Triton's, by the arguments' names
        self._layouts = getattr(metadata, "tensordesc_meta", None) or ()  # of the host's descriptors

    def __call__(self, x: int, y: int, z: int, stream: int, function: Function, *rest: Any) -> None:
        _packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments = rest
        grid = x * self._metadata.num_ctas, y, z
        blocks = math.prod(grid)
        scratch = self._scratch(blocks, stream)
        if enter_hook is not None:
            enter_hook(launch_metadata)
        names, parameters = self._parameters((*arguments, *scratch))
        if blocks and not self._runtime.thread.native.is_dry:
            self._launch(function, grid, stream, names, parameters)
        if exit_hook is not None:
            exit_hook(launch_metadata)

    def _scratch(self, blocks: int, stream: int) -> tuple[Any, Any]:
        metadata = self._metadata
        if metadata.profile_scratch_size:
            raise LaunchError(f"{metadata.name} is instrumented by Triton, which is not supported; compile it plainly")
        if not metadata.global_scratch_size:
            return None, None
        allocate = _allocation._allocator.get()
        return allocate(blocks * metadata.global_scratch_size, metadata.global_scratch_align, stream), None

    def _launch(
        self, function: Function, grid: tuple[int, int, int], stream: int, names: list[str], parameters: list[Any]
    ) -> None:
        if self._metadata.launch_cooperative_grid:
            self._require_resident(function, math.prod(grid))
        kernel = function.kernel
        kernel.argument_names = names
        gpu, queue = kernel.gpu, self._runtime.stream(stream or 0)
        configuration = Configuration(grid, self._threads, parameters, self._metadata.shared, self._cluster, None)
        launch = kernel.bind(configuration, is_captured=queue.capture is not None)
        launch.raises, launch.is_programmatic = True, bool(getattr(self._metadata, "launch_pdl", False))
        launch.call_us = library_figures()["torch_host_us"]["triton"]
        try:
            if gpu.is_direct and not gpu.scheduler.holds(launch) and gpu.host.trial.get() is None:
                launch.run()
            else:
                gpu.issue(launch, queue)
        except KernelFault as fault:
            gpu.advise(fault, launch)
            raise

    def _require_resident(self, function: Function, blocks: int) -> None:
        if blocks > (capacity := function.resident_blocks(self._threads, self._metadata.shared)):
            raise LaunchError(
                f"cannot launch {self._metadata.name}: a cooperative grid must be resident at once, and the GPU "
                f"holds {capacity} of its {blocks} blocks; use a smaller grid"
            )

    def _parameters(self, arguments: Sequence[Any]) -> tuple[list[str], list[Any]]:
        """Their names and values. Constexprs are dropped, and tuples and descriptors spread out."""
        if len(arguments) != len(self._types):
            raise TypeError(f"the kernel takes {len(self._types) - 2} arguments ({len(arguments) - 2} given)")
        names, values, layouts = list[str](), list[Any](), iter(self._layouts)
        for (name, kind), argument in zip(self._types.items(), arguments, strict=True):
            self._add(str(name), kind, argument, layouts, names, values)
        return names, values

    def _add(self, name: str, kind: Any, value: Any, layouts: Iterator[Any], names: list[str], out: list[Any]) -> None:
        if kind == "constexpr":
            return
        if isinstance(kind, tuple):
            for index, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
                self._add(f"{name}[{index}]", item_kind, item, layouts, names, out)
        elif kind.startswith("tensordesc"):
            fields = _descriptor_fields(name, value, self._pointer(name, value.base), next(layouts, None))
            names += [name] * len(fields)
            out += fields
        else:
            names.append(name)
            out.append(self._pointer(name, value) if kind[0] == "*" else _scalar(kind, value))

    def _pointer(self, name: str, value: Any) -> Any:
        """A tensor's layout where there is one, so that a fault can name it; else the bare address."""
        if value is None or isinstance(value, int):
            return value
        # A wrapper may copy a tensor's methods, but Triton asks it only for its address.
        tensor: Any = value if is_tensor(value) else getattr(value, "base", None)
        if not is_tensor(tensor) or (tensor is not value and tensor.data_ptr() != value.data_ptr()):
            return operator.index(value.data_ptr())
        buffer = as_buffer(tensor)
        if tensor.is_cuda:
            start, end = buffer.storage
            return buffer._replace(storage=(start, end + self._slack)) if self._slack and start else buffer
        if buffer.address and not self._runtime.context.memory.find(buffer.address):
            raise HostPointerError(
                f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?); move it with .to('cuda')"
            )
        return buffer._replace(owner=None)


def _scalar(kind: str, value: Any) -> Any:
    """As Triton's own launcher converts: integers wrap, and bf16 is cut from f32, not rounded."""
    if kind[0] in "iu":
        return operator.index(value) & (1 << max(int(kind[1:]), 8)) - 1
    with np.errstate(over="ignore"):
        if kind == "bf16":
            return np.float32(value).tobytes()[2:]
        if kind in _FLOATS:
            return _FLOATS[kind](value)
    raise LaunchError(f"an argument of Triton's type {kind} is not supported; pass it in a tensor")


class _DescribedMap(TensorMap):
    """A descriptor has its own shape and strides, which need not be its tensor's."""

    def __init__(self, tensor: Any, description: TensorDescription) -> None:
        self.array, self.description, self._bytes = tensor, description, _encode(description)


def _descriptor_fields(name: str, descriptor: Any, base: Any, layout: Mapping[str, Any] | None) -> list[Any]:
    """`base` is a tensor or an address. A GPU without TMA has no `layout`, and takes plain numbers."""
    extents = [*map(int, descriptor.shape), *map(int, descriptor.strides)]
    if layout is None:
        rounding = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
        return [base, *extents, descriptor.padding == "nan", *rounding, *extents]
    try:
        description = _describe(descriptor, layout)
        return [_encode(description) if isinstance(base, int) else _DescribedMap(base, description), *extents]
    except LaunchError as error:
        raise LaunchError(f"descriptor {name}: {error}") from None


def _describe(descriptor: Any, layout: Mapping[str, Any]) -> TensorDescription:
    if descriptor.strides[-1] != 1:
        raise LaunchError(f"the innermost stride is {descriptor.strides[-1]}; make the last dimension contiguous")
    # The box can be smaller than the descriptor's block, which then takes several copies.
    box: tuple[int, ...] | Column = tuple(layout["block_size"])
    steps = None
    if layout.get("is_im2col"):
        pixels, channels = layout["block_size"]
        corners = tuple(descriptor.pixel_box_lower_corner), tuple(descriptor.pixel_box_upper_corner)
        box, steps = Column(*corners, channels, pixels), descriptor.element_strides
    rounds = getattr(descriptor, "round_f32_to_tf32", False)
    *outer, row = map(int, descriptor.shape)
    swizzle, atom = DRIVER_SWIZZLES[layout["swizzle"]]
    return TensorDescription(
        address=descriptor.base.data_ptr(),
        element_type="tf32" if rounds else _TYPES_BY_CODE[layout["elem_type"]],
        shape=(*outer, 2 * row if layout["fp4_padded"] else row),  # Triton counts bytes, and the map elements
        strides=tuple(int(stride) * layout["elem_size"] for stride in descriptor.strides[:-1]),
        box=box,
        element_strides=tuple(steps or [1] * len(descriptor.shape)),
        swizzle=swizzle,
        swizzle_atom=atom,
        l2_promotion=_L2_PROMOTION,
        fill="nan" if descriptor.padding == "nan" else "zero",
    )
