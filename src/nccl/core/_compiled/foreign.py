"""Recognising other libraries' arrays and streams, without importing those libraries."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nccl import _library, _runtime, _settings
from nccl._errors import NcclInvalid
from nccl.bindings._internal.native import read_dlpack
from nccl.core._compiled import elements, refusals
from nccl.core.constants import CURRENT_STREAM
from nccl.core.cuda import get_stream_ptr

# Where memory can be, besides on a numbered GPU.
HOST, PINNED, ANY_GPU = -1, -2, -3

_DLPACK_CUDA, _DLPACK_ROCM, _DLPACK_MANAGED = 2, 10, 13
_DLPACK_PLACES = {1: HOST, 3: PINNED, 11: PINNED, _DLPACK_MANAGED: ANY_GPU}
_NO_SYNCHRONISATION = -1
_CUDA_NULL_STREAM = 1


class Found(NamedTuple):
    ptr: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...] | None
    element: elements.Facts
    place: int
    readonly: bool
    owner: object


def torch_of(array: object, name: str) -> Any:
    """The torch module if `array` is a tensor that holds its own elements, else None."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, getattr(torch, "Tensor", ())):
        return None
    kind: Any = type(array)
    # A subclass that dispatches in Python, as DTensor and FakeTensor do, wraps other memory.
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise refusals.wrapper_tensor(name, kind.__name__)
    if torch.nn.parameter.is_lazy(array):
        raise NcclInvalid(f"{name} is an uninitialized tensor: run its lazy module once first.")
    return torch


def cupy_of(array: object) -> Any:
    """The cupy module if `array` is one of its arrays, else None."""
    cupy = sys.modules.get("cupy")
    is_cupy = isinstance(array, getattr(cupy, "ndarray", ())) and hasattr(array, "_c_contiguous")
    return cupy if is_cupy else None


def place_of_tensor(tensor: Any, name: str) -> int:
    """The place of a tensor that is not on a GPU."""
    if not tensor.is_cpu:
        raise refusals.unusable_tensor(name, tensor, f"it is on the device {tensor.device}")
    return HOST


def check_storage(tensor: Any, name: str) -> None:
    """Refuse a tensor whose storage does not hold its elements, as after resize_(0)."""
    if tensor.is_meta:
        raise refusals.unusable_tensor(name, tensor, "")
    if tensor.numel():
        storage = tensor.untyped_storage()
        end = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
        if storage.nbytes() < end or not tensor.data_ptr():
            raise refusals.no_memory(name)


def as_ndarray(array: Any, name: str) -> np.ndarray[Any, Any] | None:
    """A NumPy view of host memory that is offered by no protocol better than NumPy's own."""
    if isinstance(array, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(array, masked.MaskedArray):
            raise NcclInvalid(
                f"{name} is a masked array, whose mask would be lost: pass its .data."
            )
        return np.asarray(array)
    if isinstance(array, np.generic):
        copy = np.array(array)
        copy.flags.writeable = False
        return copy
    if any(hasattr(type(array), each) for each in ("__dlpack__", "__cuda_array_interface__")):
        return None
    try:
        if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
            return None
        interface = getattr(array, "__array_interface__", None)
        if interface is None:
            return np.asarray(memoryview(array))
        # NumPy would ignore a mask, and may put new memory in place of a null pointer.
        if interface.get("mask") is not None:
            raise ValueError("it has a mask, which would be lost")
        data = interface.get("data")
        if isinstance(data, tuple) and not data[0] and all(interface["shape"]):
            raise ValueError("its data pointer is null")
        return np.asarray(array)
    except Exception as error:
        raise refusals.not_an_array(name, array, error) from None


def describe(array: Any, name: str, stream: Any) -> Found:
    """Describe an array by DLPack or the CUDA array interface, ordered before `stream`."""
    handle = None if stream is CURRENT_STREAM else get_stream_ptr(stream)
    try:
        if hasattr(array, "__dlpack__"):
            found = _by_dlpack(array, name, handle)
        else:
            found = _by_interface(array, name, handle)
        _check_shape(found)
    except (NcclInvalid, _runtime.HIPError):
        raise
    except Exception as error:
        raise NcclInvalid(
            f"{name}, a {type(array).__name__}, did not export its memory ({error}): "
            "pass an array that is still allocated, or a dense copy of it."
        ) from error
    return found


def _check_shape(found: Found) -> None:
    size = found.element.itemsize
    for extent in found.shape:
        size *= operator.index(extent)
        if extent < 0:
            raise ValueError(f"its shape is {found.shape}")
    if not 0 <= operator.index(found.ptr) <= found.ptr + size < 2**63:
        raise ValueError("its address or size is out of range")
    if found.byte_strides is not None and len(found.byte_strides) != len(found.shape):
        raise ValueError("its strides do not match its shape")


def _dlpack_stream(device_type: int, handle: int | None) -> int | None:
    """How DLPack spells our stream: CUDA forbids 0, ROCm forbids 1 and 2, and hosts have none."""
    if device_type not in (_DLPACK_CUDA, _DLPACK_MANAGED, _DLPACK_ROCM):
        return None
    if handle is None:
        return _NO_SYNCHRONISATION
    if device_type == _DLPACK_ROCM:
        return _runtime.hip_stream(handle)
    return handle or _CUDA_NULL_STREAM


def _by_dlpack(array: Any, name: str, handle: int | None) -> Found:
    device_type = array.__dlpack_device__()[0] if hasattr(array, "__dlpack_device__") else 1
    stream = _dlpack_stream(device_type, handle)
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**options)
    ptr, shape, strides, dtype, (device_type, device_id), readonly = read_dlpack(capsule)
    if device_type not in (_DLPACK_CUDA, _DLPACK_ROCM, *_DLPACK_PLACES) or device_id < -1:
        raise NcclInvalid(
            f"{name} is on a device of DLPack type {device_type}, which RCCL cannot reach: "
            "copy it to the communicator's device."
        )
    element = elements.of_dlpack(*dtype, name)
    byte_strides = strides and tuple(stride * element.itemsize for stride in strides)
    place = _DLPACK_PLACES.get(device_type, max(device_id, 0))
    return Found(ptr, shape, byte_strides, element, place, readonly, (array, capsule))


def _by_interface(array: Any, name: str, handle: int | None) -> Found:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise NcclInvalid(f"{name} has a mask, which would be lost: pass its data alone.")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        # The interface has no spelling for bfloat16 or fp8, but the array may.
        own = getattr(array, "dtype", None)
        if isinstance(own, np.dtype) and own.itemsize == dtype.itemsize:
            dtype = own
    ptr, readonly = interface["data"]
    place = ANY_GPU
    if ptr and _runtime.available():
        kind, device = _runtime.pointer_info(ptr)
        place = {"pageable": HOST, "pinned": PINNED, "managed": ANY_GPU}.get(kind, device)
        if interface.get("stream") is not None and handle is not None:
            _runtime.order_streams(interface["stream"], handle)
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return Found(ptr or 0, shape, strides, elements.of_dtype(dtype, name), place, readonly, array)


def check_place(name: str, ptr: int, place: int, device: int) -> None:
    """Refuse memory that a communicator on `device` cannot reach."""
    library = _library.load()
    if library.backend == "host":
        if place != PINNED:
            raise NcclInvalid(
                f"{name} is in GPU memory, and the host backend takes only host memory. "
                f"{library.reason} `python -m nccl doctor` shows how to get RCCL."
            )
    elif place >= 0:
        raise NcclInvalid(
            f"{name} is on GPU {place}, but the communicator is on GPU {device}: move it there, "
            "or choose the device before creating the communicator."
        )
    elif place == HOST and not _settings.host_memory_allowed() and not _is_pinned(ptr):
        raise NcclInvalid(
            f"{name} is in pageable host memory, which GPU {device} cannot reach: move it to "
            "the GPU or pin it. On an APU, set NCCL4PY_ALLOW_HOST_MEMORY=1."
        )


def _is_pinned(ptr: int) -> bool:
    return _runtime.available() and _runtime.pointer_info(ptr)[0] != "pageable"


def handle_attribute(stream: object) -> str | None:
    """The attribute that holds the handle, if `stream` is torch's or CuPy's."""
    package = type(stream).__module__.partition(".")[0]
    attribute = {"torch": "cuda_stream", "cupy": "ptr"}.get(package)
    return attribute if attribute and hasattr(stream, attribute) else None


def torch_stream_getter() -> Callable[[int], int]:
    """From a device to the handle of torch's current stream there."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda device: torch.cuda.current_stream(device).cuda_stream)


def cupy_stream_getter() -> Callable[[int], Any]:
    """From a device to CuPy's current stream there."""
    return sys.modules["cupy"].cuda.get_current_stream


def only_framework() -> str | None:
    """Which of torch and CuPy is imported, if just one is."""
    imported = [name for name in ("torch", "cupy") if name in sys.modules]
    return imported[0] if len(imported) == 1 else None
