"""Arrays of every kind as ranges of host memory, without a copy."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from warpglass.engine.memory import Allocation, Range, address_of
from warpglass.errors import LaunchError
from warpglass.runtime.host import host


class Buffer(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    writable: bool
    view: Range
    storage: Range  # of the memory that it is a view of
    owner: Any  # keeps the memory alive, which a pointer to a GPU's does not
    element_type: Any

    @property
    def dtype(self) -> str:
        dtype = self.element_type
        return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")

    def allocation(self, name: str) -> Allocation:
        layout = self.itemsize, self.shape, self.strides
        return Allocation(*self.storage, name, self.writable, self.view, self.owner, layout)


def _span(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Range:
    if 0 in shape:
        return address, address
    low, high = address, address + itemsize
    for axis, stride in enumerate(strides):
        if stride < 0:
            low += (shape[axis] - 1) * stride
        else:
            high += (shape[axis] - 1) * stride
    return low, high


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Buffer) or hasattr(value, "__dlpack__")


def as_buffer(array: Any) -> Buffer:
    """A NumPy array, a torch tensor or a DLPack object."""
    if isinstance(array, Buffer):
        return array
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    if is_tensor(array):
        return _from_torch(array)
    if not is_array(array):
        raise LaunchError(f"a {type(array).__name__} is not an array; pass a NumPy array, a tensor or a DLPack object")
    try:
        return _from_numpy(np.from_dlpack(array))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise LaunchError(
            f"this {type(array).__name__} cannot be shared through DLPack ({error}); it must be in host memory, in a "
            "type that NumPy has, so view it as integers of the same size"
        ) from None


def _from_numpy(array: np.ndarray) -> Buffer:
    if array.dtype.hasobject:
        raise LaunchError("an array of Python objects has no device form; give it a numeric dtype")
    if not array.dtype.isnative:
        raise LaunchError(
            f"the array is big-endian ({array.dtype}); convert it with .astype(a.dtype.newbyteorder('='))"
        )
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    layout = address_of(array), array.shape, array.strides, array.itemsize
    view = _span(*layout)
    storage = view if root is array else _span(address_of(root), root.shape, root.strides, root.itemsize)
    return Buffer(*layout, array.flags.writeable, view, storage, array, array.dtype)


def _from_torch(tensor: Any) -> Buffer:
    if not (tensor.is_cpu or (tensor.is_cuda and host.serves_cuda)) or str(tensor.layout) != "torch.strided":
        raise LaunchError(f"the tensor is {tensor.layout} on {tensor.device}; pass a dense tensor on the CPU")
    storage, itemsize = tensor.untyped_storage(), tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    bounds = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    layout = tensor.data_ptr(), tuple(tensor.shape), strides, itemsize
    return Buffer(*layout, True, _span(*layout), bounds, None if tensor.is_cuda else tensor, tensor.dtype)
