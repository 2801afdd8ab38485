"""Data types, reductions, the other enums, and the aliases for what arguments may be."""

from __future__ import annotations

from enum import IntEnum, IntFlag
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np

from nccl import bindings
from nccl._errors import NcclInvalid, WrongValue
from nccl._hip_compat.cuda_core_shim import Buffer, Device, Event, IsStreamType, Stream
from nccl.core.constants import _CurrentStream

__all__ = [
    "AVG",
    "BFLOAT16",
    "CHAR",
    "DOUBLE",
    "FLOAT",
    "FLOAT8E4M3",
    "FLOAT8E5M2",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "HALF",
    "INT",
    "INT8",
    "INT32",
    "INT64",
    "MAX",
    "MIN",
    "PROD",
    "SUM",
    "UINT8",
    "UINT32",
    "UINT64",
    "NcclBufferSpec",
    "NcclCftCap",
    "NcclCftTeamMode",
    "NcclCommMemStat",
    "NcclDataType",
    "NcclDeviceSpec",
    "NcclEncryptionMode",
    "NcclEventSpec",
    "NcclGinConnectionType",
    "NcclGinType",
    "NcclHostCftMode",
    "NcclInvalid",
    "NcclNvlsHostMode",
    "NcclRedOp",
    "NcclScalarSpec",
    "NcclStreamSpec",
]


class NcclDataType(IntEnum):
    """One of the library's element types. `NcclDataType(x)` takes its code or a NumPy dtype."""

    INT8 = CHAR = bindings.DataType.Int8
    UINT8 = bindings.DataType.Uint8
    INT32 = INT = bindings.DataType.Int32
    UINT32 = bindings.DataType.Uint32
    INT64 = bindings.DataType.Int64
    UINT64 = bindings.DataType.Uint64
    FLOAT16 = HALF = bindings.DataType.Float16
    FLOAT32 = FLOAT = bindings.DataType.Float32
    FLOAT64 = DOUBLE = bindings.DataType.Float64
    BFLOAT16 = bindings.DataType.Bfloat16
    FLOAT8E4M3 = bindings.DataType.Float8e4m3
    FLOAT8E5M2 = bindings.DataType.Float8e5m2

    @classmethod
    def _missing_(cls, value: object) -> NcclDataType:
        if value is None or isinstance(value, (int, np.generic)):
            raise WrongValue(f"{value!r} is not a data type: pass a constant such as FLOAT32.")
        return cls.from_numpy_dtype(value)

    @classmethod
    def from_numpy_dtype(cls, dtype: Any) -> NcclDataType:
        """The type that holds a NumPy dtype's values."""
        try:
            return _DATATYPES_BY_NAME[str(np.dtype(dtype))]
        except (KeyError, TypeError, ValueError):
            known = ", ".join(_DATATYPES_BY_NAME)
            raise WrongValue(f"the library has no dtype {dtype}: use one of {known}.") from None

    @property
    def itemsize(self) -> int:
        """The size of an element in bytes."""
        return _NAMES_AND_SIZES[self][1]

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The NumPy dtype. bfloat16 and fp8 need the package ml-dtypes."""
        return _numpy_dtype(_NAMES_AND_SIZES[self][0])


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        try:
            __import__("ml_dtypes")
        except ImportError:
            raise NcclInvalid(f"NumPy has no {name} of its own: install ml-dtypes.") from None
    return np.dtype(name)


INT8 = CHAR = NcclDataType.INT8
UINT8 = NcclDataType.UINT8
INT32 = INT = NcclDataType.INT32
UINT32 = NcclDataType.UINT32
INT64 = NcclDataType.INT64
UINT64 = NcclDataType.UINT64
FLOAT16 = HALF = NcclDataType.FLOAT16
FLOAT32 = FLOAT = NcclDataType.FLOAT32
FLOAT64 = DOUBLE = NcclDataType.FLOAT64
BFLOAT16 = NcclDataType.BFLOAT16
FLOAT8E4M3 = NcclDataType.FLOAT8E4M3
FLOAT8E5M2 = NcclDataType.FLOAT8E5M2

_NAMES_AND_SIZES = {
    INT8: ("int8", 1),
    UINT8: ("uint8", 1),
    INT32: ("int32", 4),
    UINT32: ("uint32", 4),
    INT64: ("int64", 8),
    UINT64: ("uint64", 8),
    FLOAT16: ("float16", 2),
    FLOAT32: ("float32", 4),
    FLOAT64: ("float64", 8),
    BFLOAT16: ("bfloat16", 2),
    FLOAT8E4M3: ("float8_e4m3fn", 1),
    FLOAT8E5M2: ("float8_e5m2", 1),
}
_DATATYPES_BY_NAME = {name: datatype for datatype, (name, _) in _NAMES_AND_SIZES.items()}


class NcclRedOp(IntEnum):
    """A built-in reduction."""

    SUM = bindings.RedOp.Sum
    PROD = bindings.RedOp.Prod
    MAX = bindings.RedOp.Max
    MIN = bindings.RedOp.Min
    AVG = bindings.RedOp.Avg

    @classmethod
    def _missing_(cls, value: object) -> NcclRedOp:
        raise WrongValue(f"{value!r} is not a reduction: pass SUM, PROD, MAX, MIN or AVG.")


SUM = NcclRedOp.SUM
PROD = NcclRedOp.PROD
MAX = NcclRedOp.MAX
MIN = NcclRedOp.MIN
AVG = NcclRedOp.AVG


class NcclCommMemStat(IntEnum):
    """A figure about a communicator's GPU memory, for `get_mem_stat`."""

    GPU_MEM_SUSPEND = GpuMemSuspend = bindings.CommMemStat.GpuMemSuspend
    GPU_MEM_SUSPENDED = GpuMemSuspended = bindings.CommMemStat.GpuMemSuspended
    GPU_MEM_PERSIST = GpuMemPersist = bindings.CommMemStat.GpuMemPersist
    GPU_MEM_TOTAL = GpuMemTotal = bindings.CommMemStat.GpuMemTotal


class NcclGinType(IntEnum):
    """A kind of GPU-initiated networking. RCCL's own kinds are named by number, as `TYPE_6`."""

    NONE = bindings.GinType.NONE
    PROXY = bindings.GinType.PROXY
    GDAKI = bindings.GinType.GDAKI
    GPI = bindings.GinType.GPI
    EFA_GDA = bindings.GinType.EFA_GDA

    @classmethod
    def _missing_(cls, value: object) -> NcclGinType | None:
        if not isinstance(value, int) or not 0 <= value < 64:
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"TYPE_{value}", value
        return member


class NcclGinConnectionType(IntEnum):
    """Which ranks GPU-initiated networking connects."""

    NONE = bindings.GinConnectionType.NONE
    FULL = bindings.GinConnectionType.FULL
    RAIL = bindings.GinConnectionType.RAIL
    CUSTOM_STRIDE = bindings.GinConnectionType.CUSTOM_STRIDE
    CUSTOM_ARRAY = bindings.GinConnectionType.CUSTOM_ARRAY


class NcclCftTeamMode(IntEnum):
    """How the ranks of a CFT team are arranged."""

    FLAT = bindings.CftTeamMode.FLAT
    HIER_MULTIMEM = bindings.CftTeamMode.HIER_MULTIMEM
    HIER_LSA = bindings.CftTeamMode.HIER_LSA


class NcclCftCap(IntFlag):
    """A value for `NCCLDevCommRequirements.cft_caps`."""

    NONE = int(bindings.CftCap.NONE)
    CFT = int(bindings.CftCap.CFT)
    MULTIMEM = int(bindings.CftCap.MULTIMEM)


class NcclHostCftMode(IntEnum):
    """A value for `NCCLConfig.host_cft_mode`."""

    DEFAULT = bindings.HostCftMode.Default
    ENABLE = bindings.HostCftMode.Enable
    DISABLE = bindings.HostCftMode.Disable
    FALLBACK = bindings.HostCftMode.Fallback


class NcclNvlsHostMode(IntFlag):
    """A value for `NCCLConfig.nvls_host_mode`."""

    ENABLE = int(bindings.NvlsHostMode.Enable)
    DISABLE_TRANSPORT = int(bindings.NvlsHostMode.DisableTransport)
    DISABLE_SYMMETRIC_MULTIMEM = int(bindings.NvlsHostMode.DisableSymmetricMultimem)
    DISABLE = int(bindings.NvlsHostMode.Disable)


class NcclEncryptionMode(IntEnum):
    """How socket traffic is protected."""

    NONE = bindings.EncryptionMode.NONE
    PSK = bindings.EncryptionMode.PSK


class SupportsDLPack(Protocol):
    """An array that exports itself by DLPack."""

    def __dlpack__(self, /, *, stream: Any = None) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsCAI(Protocol):
    """An array with the CUDA array interface."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


class _SupportsArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...


class _SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _TorchStream(Protocol):
    def wait_stream(self, stream: Any, /) -> None: ...


class _CupyStream(Protocol):
    ptr: int


NcclSupportedBuffer: TypeAlias = (
    Buffer | SupportsDLPack | SupportsCAI | _SupportsArrayInterface | _SupportsBuffer
)
NcclBufferSpec: TypeAlias = NcclSupportedBuffer
NcclScalarSpec: TypeAlias = int | float | NcclSupportedBuffer
NcclStreamSpec: TypeAlias = (
    Stream | IsStreamType | _TorchStream | _CupyStream | _CurrentStream | SupportsIndex
)
NcclDeviceSpec: TypeAlias = Device | SupportsIndex
NcclEventSpec: TypeAlias = Event | SupportsIndex
