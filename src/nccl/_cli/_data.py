"""Test data with known answers, in whichever memory the library accepts. Needs only NumPy."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np

from nccl import _backend, _faults, _runtime
from nccl._arrays import dlpack
from nccl.bindings._internal.native import export_dlpack
from nccl.bindings.nccl import DataType, RedOp
from nccl.core import Communicator

OPS = {
    "sum": RedOp.Sum,
    "prod": RedOp.Prod,
    "max": RedOp.Max,
    "min": RedOp.Min,
    "avg": RedOp.Avg,
}
_REDUCERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Element(NamedTuple):
    """A data type. Those that NumPy lacks are stored as unsigned integers."""

    name: str
    code: DataType
    storage: str
    mantissa_bits: int = 0
    dlpack_code: int = 0  # of a type that NumPy lacks
    fnuz: bool = False

    @property
    def emulated(self) -> bool:
        return bool(self.dlpack_code)

    @property
    def size(self) -> int:
        return np.dtype(self.storage).itemsize

    @property
    def is_fp8(self) -> bool:
        return self.emulated and self.size == 1

    @property
    def ops(self) -> list[str]:
        # A GPU's fp8 is OCP or FNUZ, which read the same bytes a factor of two apart. Sums and
        # extremes come out as the same bytes in both; products and averages need not.
        return ["sum", "max", "min"] if self.is_fp8 else list(OPS)

    @property
    def _bias(self) -> int:
        return 2 ** (8 * self.size - 2 - self.mantissa_bits) - (not self.fnuz)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Small whole numbers as stored."""
        if not self.emulated:
            return values.astype(self.storage)
        fraction, exponent = np.frexp(np.abs(values).astype(np.float64))
        bits = (exponent + self._bias - 2 + 2 * fraction) * 2**self.mantissa_bits
        sign = (values < 0) * 2 ** (8 * self.size - 1)
        return np.where(values == 0, 0, bits + sign).astype(self.storage)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """The numbers that stored elements stand for."""
        if not self.emulated:
            return stored
        negative, bits = np.divmod(stored.astype(np.int64), 2 ** (8 * self.size - 1))
        exponent, mantissa = np.divmod(bits, 2**self.mantissa_bits)
        fraction = mantissa / 2**self.mantissa_bits + (exponent > 0)
        return (1 - 2 * negative) * fraction * 2.0 ** (np.maximum(exponent, 1) - self._bias)

    def inputs(self, op: str, nranks: int, count: int, seed: int) -> np.ndarray:
        """A row for each rank, whose reduction is exact in any order and for any number of rows."""
        random = np.random.RandomState(seed)
        if not self.mantissa_bits and op != "avg":
            noise = random.bytes(nranks * count * self.size)  # Integers wrap around.
            return np.frombuffer(noise, self.storage).reshape(nranks, count).copy()
        values = np.full((nranks, count), int(op == "prod"))
        top = 2 if self.is_fp8 else 6
        # fp8 is too coarse to add scaled values exactly, or to hold larger products.
        for _ in range({"avg": 1, "prod": 3}.get(op, 4) if self.is_fp8 else 3):
            drawn = random.randint(1, top + 1, count)
            if self.mantissa_bits and op != "avg" and not self.is_fp8:
                drawn *= random.choice((-1, 1), count)
            values[random.randint(0, nranks, count), np.arange(count)] = drawn
        return self.encode(values)

    def reduce(self, op: str, rows: np.ndarray) -> np.ndarray:
        """NumPy's answer, as numbers."""
        values = self.decode(rows)
        if op != "avg":
            return _REDUCERS[op].reduce(values, axis=0, dtype=values.dtype)
        if self.mantissa_bits:
            return values.mean(axis=0, dtype=np.float64)
        return values.sum(axis=0, dtype=values.dtype) // len(rows)

    def mismatches(self, stored: np.ndarray, expected: np.ndarray, op: str = "") -> np.ndarray:
        """Which elements are not the expected numbers."""
        values = self.decode(stored)
        if op == "avg" and self.mantissa_bits:  # The one inexact result: 1/nranks is rounded.
            rtol = min(4 * 2.0**-self.mantissa_bits, 0.25)
            return ~np.isclose(values, expected, rtol=rtol, atol=0)
        return values != expected


ELEMENTS = {
    element.name: element
    for element in (
        Element("int8", DataType.Int8, "i1"),
        Element("uint8", DataType.Uint8, "u1"),
        Element("int32", DataType.Int32, "i4"),
        Element("uint32", DataType.Uint32, "u4"),
        Element("int64", DataType.Int64, "i8"),
        Element("uint64", DataType.Uint64, "u8"),
        Element("float16", DataType.Float16, "f2", 10),
        Element("float32", DataType.Float32, "f4", 23),
        Element("float64", DataType.Float64, "f8", 52),
        Element("bfloat16", DataType.Bfloat16, "u2", 7, dlpack_code=4),
        Element("fp8_e4m3", DataType.Float8e4m3, "u1", 3, dlpack_code=10),
        Element("fp8_e5m2", DataType.Float8e5m2, "u1", 2, dlpack_code=12),
    )
}


def available_elements() -> list[Element]:
    """The data types that the loaded library has."""
    has_fp8 = _backend.get().library.version_code >= _faults.OLDEST_SUPPORTED
    return [element for element in ELEMENTS.values() if has_fp8 or not element.is_fp8]


def in_own_encoding(element: Element) -> Element | None:
    """The type as the library reads it on the current GPU, if that is known."""
    if not element.is_fp8:
        return element
    encoding = _faults.fp8_encoding(_backend.get().current_device())
    if encoding == "fnuz":
        return element._replace(fnuz=True, dlpack_code=element.dlpack_code + 1)
    return element if encoding else None


class _Typed:
    """Shows stored elements through DLPack, which has the types that NumPy lacks."""

    def __init__(self, array: Any, element: Element) -> None:
        self._array, self._element = array, element

    def __dlpack_device__(self) -> tuple[int, int]:
        runtime = _runtime.find()
        if runtime is None:
            return dlpack.CPU, 0
        return dlpack.CUDA if runtime.nvidia else dlpack.ROCM, runtime.get_device()

    def __dlpack__(self, **options: Any) -> object:
        array, element = self._array, self._element
        place = address(array), array.size * element.size, *self.__dlpack_device__()
        return export_dlpack(array, *place, False, element.dlpack_code, 8 * element.size)


def typed(array: Any, element: Element) -> Any:
    """What `upload` gave, as the checked calls take it."""
    return _Typed(array, element) if element.emulated else array


class GpuArray:
    """A flat array in GPU memory, or a slice of one."""

    def __init__(self, pointer: int, count: int, dtype: np.dtype, base: GpuArray | None) -> None:
        self.pointer, self.size, self.dtype = pointer, count, dtype
        self._base = base
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (count,),
            "typestr": dtype.str,
            "data": (pointer, False),
        }

    def __getitem__(self, part: slice) -> GpuArray:
        start, stop, _ = part.indices(self.size)
        return GpuArray(self.pointer + start * self.dtype.itemsize, stop - start, self.dtype, self)


def upload(values: np.ndarray) -> Any:
    """A flat copy that the library accepts: on the current GPU, or a NumPy array."""
    if not _backend.get().on_gpu:
        return values.flatten()
    if not _runtime.available():
        raise RuntimeError("no HIP runtime was found beside RCCL: run `python -m nccl doctor`")
    values = np.ascontiguousarray(values)
    array = GpuArray(_runtime.malloc(max(values.nbytes, 1)), values.size, values.dtype, None)
    # Not at exit: freeing waits for the GPU, which may be stuck in a collective.
    weakref.finalize(array, _runtime.free, array.pointer).atexit = False
    if values.size:
        _runtime.memcpy(array.pointer, values.ctypes.data, values.nbytes)
    return array


def download(array: Any) -> np.ndarray:
    """The contents of what `upload` gave."""
    if isinstance(array, np.ndarray):
        return array
    values = np.empty(array.size, array.dtype)
    if values.size:
        _runtime.memcpy(values.ctypes.data, array.pointer, values.nbytes)
    return values


def collect(comm: Communicator, value: float) -> np.ndarray:
    """Every rank's value."""
    send, recv = upload(np.array([value], np.float64)), upload(np.full(comm.nranks, -1.0))
    comm.allgather(send, recv)
    comm.synchronize()
    return download(recv)


def address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.pointer


def blank(count: int, dtype: Any) -> np.ndarray:
    """Elements for a result to overwrite, with a pattern that no small whole number has."""
    return np.full(count * np.dtype(dtype).itemsize, 0x6B, np.uint8).view(dtype)
