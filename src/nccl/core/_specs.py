"""The aliases of `nccl.core.typing` for what arguments may be. Only annotations need them."""

from typing import Any, Protocol, SupportsIndex, TypeAlias

from nccl._hip_compat.cuda_core_shim import Buffer, Device, Event, IsStreamType, Stream
from nccl.core.constants import _CurrentStream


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
