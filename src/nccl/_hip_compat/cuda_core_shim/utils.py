"""Views of other libraries' arrays."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from nccl import _arrays
from nccl._arrays import dlpack

from . import _hip

__all__ = ["StridedMemoryView", "args_viewable_as_strided_memory"]

_Result = TypeVar("_Result")

_NO_SYNCHRONISATION = -1


def _numpy_dtype(dtype: dlpack.DataType) -> np.dtype[Any]:
    if dtype.lanes != 1:
        raise TypeError(f"NumPy has no dtype for {dtype.name}, which has {dtype.lanes} lanes")
    with suppress(TypeError):
        return np.dtype(dtype.name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), dtype.name))
    except (ImportError, AttributeError) as error:
        raise TypeError(
            f"NumPy has no dtype for {dtype.name}: `pip install -U ml-dtypes` may add it"
        ) from error


class StridedMemoryView:
    """Where an array's elements are, read through DLPack or else ``__cuda_array_interface__``.

    Work put on the stream ``stream_ptr`` from now on waits for the array's pending work. Pass -1
    to skip that. The view keeps the array alive.

    Attributes:
        ptr: The address of the first element.
        shape: The length of each axis.
        strides: The step of each axis, in elements; None if the array is dense, in C order,
            and gave none.
        device_id: The GPU that the memory is on, or -1 for host memory.
        is_device_accessible: Whether a GPU can use the memory.
        readonly: Whether the array forbids writing.
        exporting_obj: The array.
    """

    def __init__(self, obj: Any = None, stream_ptr: int | None = None) -> None:
        self.ptr: int = 0
        self.shape: tuple[int, ...] | None = None
        self.strides: tuple[int, ...] | None = None
        self.device_id: int = -1
        self.is_device_accessible: bool = False
        self.readonly: bool = False
        self.exporting_obj: Any = obj
        self._dtype: np.dtype[Any] | dlpack.DataType | None = None
        if obj is None:
            return
        if stream_ptr is None:
            raise BufferError("stream_ptr must be a stream's handle, or -1 to skip synchronisation")
        stream = (
            None if stream_ptr == _NO_SYNCHRONISATION else _hip.address(stream_ptr, "stream_ptr")
        )
        name = type(obj).__name__
        if not hasattr(obj, "__dlpack__"):
            interface = getattr(obj, "__cuda_array_interface__", None)
            if interface is None:
                raise BufferError(f"{name} supports neither DLPack nor __cuda_array_interface__")
            if interface.get("version", 0) < 2:
                raise BufferError("__cuda_array_interface__ must be version 2 or later")
        found = self._found = _arrays.read(obj, name, stream, _hip.memory_runtime)
        self.ptr, self.shape, self.strides = found.ptr, found.shape, found.strides
        self._dtype, self.readonly = found.dtype, found.readonly
        self.is_device_accessible = found.memory != "pageable"
        if found.memory is None:  # an empty array has no address to ask about
            self.device_id = _hip.memory_runtime().get_device()
        elif found.memory in ("device", "managed"):
            self.device_id = found.device

    @classmethod
    def from_any_interface(cls, obj: Any, stream_ptr: int | None = None) -> StridedMemoryView:
        """The constructor, under the names that it has in newer releases of cuda.core."""
        return cls(obj, stream_ptr)

    from_dlpack = from_cuda_array_interface = from_any_interface

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The elements' type. bfloat16 and the 8-bit floats need the ml-dtypes package."""
        return _numpy_dtype(self._dtype) if isinstance(self._dtype, tuple) else self._dtype

    def __repr__(self) -> str:
        return (
            f"<StridedMemoryView ptr={self.ptr:#x} shape={self.shape} strides={self.strides} "
            f"device_id={self.device_id}>"
        )


class _Viewable:
    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def view(self, stream_ptr: int | None = None) -> StridedMemoryView:
        return StridedMemoryView(self.obj, stream_ptr)


def args_viewable_as_strided_memory(
    arg_indices: Iterable[int],
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Decorate a function so that the positional arguments at ``arg_indices`` arrive as proxies.

    A proxy's ``view(stream_ptr)`` gives a `StridedMemoryView`, and its ``obj`` is the argument.
    """
    indices = tuple(arg_indices)

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> _Result:
            swapped = list(args)
            for index in indices:
                swapped[index] = _Viewable(args[index])
            return function(*swapped, **kwargs)

        return call

    return decorate
