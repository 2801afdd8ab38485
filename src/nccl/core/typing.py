"""Data types, reductions, the other enums, and the aliases for what arguments may be."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from nccl._deferred import defer
from nccl._errors import NcclInvalid, WrongValue
from nccl.bindings._internal.declarations import DataTypeCodes, RedOpCodes

if TYPE_CHECKING:
    from nccl.core._enums import (
        NcclCommMemStat,
        NcclEncryptionMode,
        NcclGinConnectionType,
        NcclGinType,
        NcclHostCftMode,
        NcclNvlsHostMode,
    )
    from nccl.core._specs import (
        NcclBufferSpec,
        NcclDeviceSpec,
        NcclEventSpec,
        NcclScalarSpec,
        NcclStreamSpec,
    )
    from nccl.core._specs import NcclSupportedBuffer as NcclSupportedBuffer
    from nccl.core._specs import SupportsCAI as SupportsCAI
    from nccl.core._specs import SupportsDLPack as SupportsDLPack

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

    INT8 = CHAR = DataTypeCodes.Int8
    UINT8 = DataTypeCodes.Uint8
    INT32 = INT = DataTypeCodes.Int32
    UINT32 = DataTypeCodes.Uint32
    INT64 = DataTypeCodes.Int64
    UINT64 = DataTypeCodes.Uint64
    FLOAT16 = HALF = DataTypeCodes.Float16
    FLOAT32 = FLOAT = DataTypeCodes.Float32
    FLOAT64 = DOUBLE = DataTypeCodes.Float64
    BFLOAT16 = DataTypeCodes.Bfloat16
    FLOAT8E4M3 = DataTypeCodes.Float8e4m3
    FLOAT8E5M2 = DataTypeCodes.Float8e5m2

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

    SUM = RedOpCodes.Sum
    PROD = RedOpCodes.Prod
    MAX = RedOpCodes.Max
    MIN = RedOpCodes.Min
    AVG = RedOpCodes.Avg

    @classmethod
    def _missing_(cls, value: object) -> NcclRedOp:
        raise WrongValue(f"{value!r} is not a reduction: pass SUM, PROD, MAX, MIN or AVG.")


SUM = NcclRedOp.SUM
PROD = NcclRedOp.PROD
MAX = NcclRedOp.MAX
MIN = NcclRedOp.MIN
AVG = NcclRedOp.AVG


_DEFERRED = {
    "nccl.core._enums": "NcclCommMemStat NcclGinType NcclGinConnectionType NcclHostCftMode "
    "NcclNvlsHostMode NcclEncryptionMode",
    "nccl.core._specs": "NcclBufferSpec NcclDeviceSpec NcclEventSpec NcclScalarSpec NcclStreamSpec",
}
defer(__name__, _DEFERRED, {"nccl.core._specs": "NcclSupportedBuffer SupportsCAI SupportsDLPack"})
