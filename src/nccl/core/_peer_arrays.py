"""Arrays over other ranks' windows, in the framework of the array that was registered."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nccl import _backend, _runtime
from nccl._arrays import dlpack
from nccl._errors import NcclInvalid, WrongType
from nccl._hip_compat.cuda_core_shim import _hip
from nccl.bindings._internal.native import export_dlpack
from nccl.core._engine import elements
from nccl.core._engine.engine import Element
from nccl.core._engine.freeing import free_with
from nccl.core._handle.handle import CommHandle

_DLPACK_CODES = range(15)


@dataclass(frozen=True)
class Form:
    """How an array shows a window's bytes."""

    framework: Any  # the module torch or cupy, or None for plain DLPack
    dtype: Any  # the framework's, or else a dlpack.DataType
    shape: tuple[int, ...] | None = None  # None for flat
    strides: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: Any, element: Element) -> Form:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and isinstance(array, torch.Tensor):
            return cls(torch, array.dtype, tuple(array.shape), array.stride())
        if cupy and isinstance(array, cupy.ndarray):
            return cls(cupy, array.dtype, array.shape, array.strides)
        return cls(None, _dlpack_type(element.name, element.itemsize) or BYTES.dtype)

    def retyped(self, dtype: Any, nbytes: int) -> Form:
        """A flat form with another dtype. A torch dtype makes it a tensor's."""
        torch = sys.modules.get("torch")
        if torch and isinstance(dtype, torch.dtype):
            form = Form(torch, dtype)
        else:
            try:
                dtype = np.dtype(getattr(dtype, "numpy_dtype", dtype))
            except TypeError:
                raise WrongType(f"dtype must be a torch or NumPy dtype, not {dtype!r}.") from None
            facts = elements.of_dtype(dtype, "the array")
            if self.framework is None:
                own = _dlpack_type(facts.name, facts.itemsize)
            else:
                own = getattr(torch, facts.name, None) if self.framework is torch else dtype
            if own is None:
                raise WrongType(f"dtype is {dtype}, which the array cannot have: choose a number.")
            form = Form(self.framework, own)
        if nbytes % dtype.itemsize:
            raise NcclInvalid(
                f"the window's {nbytes} bytes are not whole elements of {dtype}: choose another."
            )
        return form


BYTES = Form(None, dlpack.DataType(0, 8, 1))


def _dlpack_type(name: str, itemsize: int) -> dlpack.DataType | None:
    candidates = (dlpack.DataType(code, itemsize * 8, 1) for code in _DLPACK_CODES)
    return next((each for each in candidates if each.name == name), None)


class Lease:
    """Held by an array. It counts as a user of the communicator, which is then not dropped."""

    def __init__(self, handle: CommHandle) -> None:
        self.handle = handle
        #: Memory on the CPU that is the array's own.
        self.on_cpu: object = None
        self._creator = os.getpid()
        handle.users += 1

    def __del__(self, may_release: Any = _hip.may_release) -> None:
        if may_release(self._creator):
            self.handle.lose_user()


class FlatArray:
    """Memory with an element type, for any framework's `from_dlpack`."""

    def __init__(self, lease: Lease, ptr: int, nbytes: int, dtype: dlpack.DataType) -> None:
        self._lease, self._ptr, self._nbytes, self._dtype = lease, ptr, nbytes, dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        if not _backend.get().on_gpu:
            return dlpack.CPU, 0
        return dlpack.CUDA if _hip.on_nvidia() else dlpack.ROCM, self._lease.handle.device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # Only the program knows what work writes to a window, so `stream` is ordered after none.
        device = self.__dlpack_device__()
        dlpack.check_export("a window", device, dl_device, copy)
        versioned = max_version is not None and max_version[0] >= 1
        code, bits, _ = self._dtype
        return export_dlpack(self._lease, self._ptr, self._nbytes, *device, versioned, code, bits)

    def __repr__(self) -> str:
        count = self._nbytes // self._dtype.itemsize
        return f"<FlatArray: {count} x {self._dtype.name} at {self._ptr:#x}>"


def array(lease: Lease, ptr: int, nbytes: int, form: Form) -> Any:
    if form.framework is None:
        return FlatArray(lease, ptr, nbytes, form.dtype)
    is_torch = form.framework.__name__ == "torch"
    if is_torch and _backend.get().on_gpu:
        form.framework.cuda.init()  # from_dlpack does not, in every release
    # As bytes, since a framework has dtypes that it cannot import.
    flat = form.framework.from_dlpack(FlatArray(lease, ptr, nbytes, BYTES.dtype)).view(form.dtype)
    if form.shape is None:
        return flat
    if is_torch:
        return flat.as_strided(form.shape, form.strides)
    return form.framework.ndarray(form.shape, form.dtype, flat.data, form.strides)


def table(lease: Lease, addresses: list[int], framework: Any) -> Any:
    values = np.array(addresses, np.int64)
    ptr, backend = values.ctypes.data, _backend.get()

    def upload() -> int:
        on_gpu = _runtime.malloc(values.nbytes)
        free_with(lease, lease.handle.device, partial(_runtime.free, on_gpu))
        _runtime.memcpy(on_gpu, values.ctypes.data, values.nbytes)
        return on_gpu

    if backend.on_gpu:
        ptr = backend.on_device(lease.handle.device, upload)
    else:
        lease.on_cpu = values
    form = Form(framework, None).retyped(values.dtype, values.nbytes)
    return array(lease, ptr, values.nbytes, form)
