"""Views of other libraries' arrays."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from nccl import _runtime

from . import _dlpack, _hip

__all__ = ["StridedMemoryView", "args_viewable_as_strided_memory"]

_Result = TypeVar("_Result")

_NO_SYNCHRONISATION = -1
_NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_ML_DTYPES = {
    (4, 16): "bfloat16",
    (7, 8): "float8_e3m4",
    (8, 8): "float8_e4m3",
    (9, 8): "float8_e4m3b11fnuz",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}


def _numpy_dtype(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    if lanes == 1 and code in _NUMPY_KINDS and bits % 8 == 0:
        return np.dtype(f"{_NUMPY_KINDS[code]}{bits // 8}")
    if lanes != 1 or (code, bits) not in _ML_DTYPES:
        raise TypeError(f"NumPy has no dtype for DLPack's code {code}, {bits} bits, {lanes} lanes")
    name = _ML_DTYPES[code, bits]
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError) as error:
        raise TypeError(f"NumPy needs `pip install -U ml-dtypes` to describe {name}") from error


def _dlpack_stream(device_type: int, stream_ptr: int) -> int | None:
    """A stream handle as ``__dlpack__`` wants it: ROCm and CUDA number the null stream apart."""
    if device_type == _dlpack.ROCM:
        return _runtime.hip_stream(stream_ptr)
    if device_type in (_dlpack.CUDA, _dlpack.CUDA_MANAGED):
        return stream_ptr or 1
    return None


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
        self._dtype: np.dtype[Any] | tuple[int, int, int] | None = None
        if obj is None:
            return
        if stream_ptr is None:
            raise BufferError("stream_ptr must be a stream's handle, or -1 to skip synchronisation")
        if stream_ptr != _NO_SYNCHRONISATION:
            stream_ptr = _hip.address(stream_ptr, "stream_ptr")
        if hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__"):
            self._read_dlpack(obj, stream_ptr)
        elif (interface := getattr(obj, "__cuda_array_interface__", None)) is not None:
            self._read_interface(interface, stream_ptr)
        else:
            raise BufferError(
                f"{type(obj).__name__} supports neither DLPack nor __cuda_array_interface__"
            )

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The elements' type. bfloat16 and the 8-bit floats need the ml-dtypes package."""
        return _numpy_dtype(*self._dtype) if isinstance(self._dtype, tuple) else self._dtype

    def _read_dlpack(self, obj: Any, stream_ptr: int) -> None:
        device_type, device_id = obj.__dlpack_device__()
        if device_type in (_dlpack.ROCM, _dlpack.CUDA, _dlpack.CUDA_MANAGED):
            self.device_id = device_id
        elif device_type not in (_dlpack.CPU, _dlpack.CUDA_HOST, _dlpack.ROCM_HOST):
            raise BufferError(f"DLPack device type {device_type} is neither the CPU nor a GPU")
        self.is_device_accessible = device_type != _dlpack.CPU
        stream = _dlpack_stream(device_type, stream_ptr)
        try:
            self._capsule = obj.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            self._capsule = obj.__dlpack__(stream=stream)
        self.ptr, shape, strides, dtype, _, readonly = _dlpack.native().read_dlpack(self._capsule)
        self.shape = tuple(shape)
        self.strides = None if strides is None else tuple(strides)
        self._dtype, self.readonly = tuple(dtype), bool(readonly)

    def _read_interface(self, interface: dict[str, Any], stream_ptr: int) -> None:
        if interface.get("version", 0) < 2:
            raise BufferError("__cuda_array_interface__ must be version 2 or later")
        if interface.get("mask") is not None:
            raise BufferError("masked arrays cannot be viewed")
        self._dtype = dtype = np.dtype(interface["typestr"])
        self.ptr, self.readonly = interface["data"][0] or 0, bool(interface["data"][1])
        self.shape = tuple(interface["shape"])
        if (strides := interface.get("strides")) is not None:
            if any(stride % dtype.itemsize for stride in strides):
                raise BufferError(f"strides {strides} are not whole elements of {dtype}")
            self.strides = tuple(stride // dtype.itemsize for stride in strides)
        runtime = _hip.memory_runtime()
        # An empty array has no address to ask about.
        kind, device_id = (
            runtime.pointer_info(self.ptr) if self.ptr else ("device", runtime.get_device())
        )
        self.device_id = -1 if kind == "pinned" else device_id
        self.is_device_accessible = kind != "pageable"
        producer = interface.get("stream")
        if producer is not None and stream_ptr != _NO_SYNCHRONISATION:
            runtime.order_streams(producer, stream_ptr)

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
