"""One test body for every array library.

The `xp` fixture gives each library that suits the backend: NumPy and CPU torch on the host
backend, torch and CuPy on a GPU. Tests state inputs and answers in NumPy, move them over with
`xp.array`, and bring results back with `xp.numpy`, which waits for the GPU.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from nccl._waiting import wait_until
from support import mock_hip, real_rccl
from support.machine import on_gpu, skip


def dtype_named(name: str) -> np.dtype:
    """A NumPy dtype, from ml_dtypes if need be. Skips the test if that is missing."""
    if name.startswith(("bfloat", "float8")):
        if not importlib.util.find_spec("ml_dtypes"):
            skip("ml_dtypes is not installed")
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    return np.dtype(name)


def as_bytes(values: np.ndarray) -> np.ndarray:
    return np.frombuffer(bytearray(values.tobytes()), np.uint8)


def assert_same(actual: np.ndarray, expected: Any) -> None:
    """Fail unless `actual` has the very shape and bits of `expected`, cast to its dtype."""
    expected = np.asarray(expected).astype(actual.dtype)
    if actual.shape != expected.shape or actual.tobytes() != expected.tobytes():
        raise AssertionError(f"got {actual!r}\nexpected {expected!r}")


class Arrays:
    """An array library. Instances hold no state, so they can be sent to other processes."""

    name: str

    @property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    def installed(self) -> bool:
        return importlib.util.find_spec(self.name) is not None

    def has(self, dtype: np.dtype) -> bool:
        return True

    def array(self, values: Any, dtype: Any = None) -> Any:
        """A C-ordered copy of `values`, in memory that the loaded library accepts."""
        return self._from_numpy(np.array(values, dtype=dtype, order="C"))

    def zeros(self, shape: Any, dtype: Any = "float32") -> Any:
        return self.array(np.zeros(shape, dtype))

    def full(self, shape: Any, value: Any, dtype: Any = "float32") -> Any:
        return self.array(np.full(shape, value, dtype))

    def list(self, array: Any) -> Any:
        return self.numpy(array).tolist()

    def lets_go(self, comm: Any, released: Callable[[], bool]) -> bool:
        """Whether `comm` lets go of this library's arrays when it should: for most, at once."""
        return released()

    def permute(self, array: Any, axes: Any) -> Any:
        return array.transpose(tuple(axes))

    def numpy(self, array: Any) -> np.ndarray:
        raise NotImplementedError

    def pointer(self, array: Any) -> int:
        raise NotImplementedError

    def _from_numpy(self, values: np.ndarray) -> Any:
        raise NotImplementedError


class NumpyArrays(Arrays):
    name = "numpy"

    def numpy(self, array: Any) -> np.ndarray:
        return array.copy()

    def pointer(self, array: Any) -> int:
        return array.ctypes.data

    def _from_numpy(self, values: np.ndarray) -> Any:
        return values


class TorchArrays(Arrays):
    name = "torch"

    def has(self, dtype: np.dtype) -> bool:
        return isinstance(getattr(self.module, dtype.name, None), self.module.dtype)

    def permute(self, array: Any, axes: Any) -> Any:
        return array.permute(tuple(axes))

    def numpy(self, array: Any) -> np.ndarray:
        if array.is_cuda:
            self.module.cuda.synchronize()
        dtype = dtype_named(str(array.dtype).removeprefix("torch."))
        if array.numel() == 0:
            return np.empty(tuple(array.shape), dtype)
        # As bytes, because torch cannot hand bfloat16 or fp8 to NumPy.
        flat = self.module.empty(array.numel(), dtype=array.dtype)
        flat.view(array.shape).copy_(array.detach())
        return flat.view(self.module.uint8).numpy().view(dtype).reshape(tuple(array.shape))

    def pointer(self, array: Any) -> int:
        return array.data_ptr()

    def _from_numpy(self, values: np.ndarray) -> Any:
        torch = self.module
        device = "cuda" if on_gpu() else "cpu"
        tensor = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=device)
        if values.size:
            tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(as_bytes(values)))
        return tensor


class CupyArrays(Arrays):
    name = "cupy"

    def has(self, dtype: np.dtype) -> bool:
        return dtype.type.__module__ == "numpy" and dtype.kind in "biufc"

    def numpy(self, array: Any) -> np.ndarray:
        array.device.synchronize()
        return array.get()

    def pointer(self, array: Any) -> int:
        return array.data.ptr

    def _from_numpy(self, values: np.ndarray) -> Any:
        return self.module.asarray(values)


class MockArrays(Arrays):
    name = "mock"
    has = CupyArrays.has

    def installed(self) -> bool:
        return True

    def lets_go(self, comm: Any, released: Callable[[], bool]) -> bool:
        comm.synchronize()  # An unknown allocator's memory is kept until the stream has passed.
        return wait_until(released, 60)  # The watchdog may have seen that first.

    def numpy(self, array: Any) -> np.ndarray:
        if mock_hip.kernels_launched() > array.kernels_before:
            skip("the result needs kernels, and the mock HIP runs none")
        return array.values.copy()

    def pointer(self, array: Any) -> int:
        return array.values.ctypes.data

    def _from_numpy(self, values: np.ndarray) -> Any:
        return mock_hip.MockArray(values)


NUMPY, TORCH, CUPY, MOCK = NumpyArrays(), TorchArrays(), CupyArrays(), MockArrays()


def libraries() -> list[Arrays]:
    """The libraries whose arrays the backend accepts, installed or not."""
    if real_rccl.selected():
        return [MOCK]
    return [TORCH, CUPY] if on_gpu() else [NUMPY, TORCH]


def default_arrays() -> Arrays:
    """One suitable library, for tests of something other than arrays."""
    for library in libraries():
        if library.installed():
            return library
    skip("neither torch nor CuPy is installed")
