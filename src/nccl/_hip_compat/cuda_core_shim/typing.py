"""Types for annotations, under their old and new names."""

from __future__ import annotations

from typing import Protocol, TypeAlias, runtime_checkable

__all__ = ["DevicePointerT", "DevicePointerType", "IsStreamT", "IsStreamType"]


@runtime_checkable
class IsStreamType(Protocol):
    """Anything that stands for a GPU stream."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The protocol's version, which is 0, and the stream's handle."""
        ...


DevicePointerType: TypeAlias = int | None
DevicePointerT: TypeAlias = DevicePointerType
IsStreamT: TypeAlias = IsStreamType
