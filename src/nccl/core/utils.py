"""Unique ids, versions and error strings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import packaging.version

from nccl import bindings
from nccl._errors import NotSupportedError
from nccl._versions import LibraryInfo, Version, VersionInfo, get_version, show_versions

__all__ = [
    "LibraryInfo",
    "UniqueId",
    "Version",
    "VersionInfo",
    "get_error_string",
    "get_lib_path",
    "get_lib_version",
    "get_unique_id",
    "get_version",
    "show_versions",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UniqueId:
    """The 128 bytes by which ranks find each other. It pickles, and converts to `bytes`."""

    def __init__(self, _internal: bindings.UniqueId | None = None) -> None:
        self._struct = bindings.UniqueId() if _internal is None else _internal

    @staticmethod
    def from_bytes(b: bytes | bytearray | memoryview) -> UniqueId:
        """The id with a copy of these bytes."""
        return UniqueId(bindings.UniqueId.from_buffer(bytearray(memoryview(b))))

    @property
    def ptr(self) -> int:
        """The address of the `ncclUniqueId`."""
        return self._struct.ptr

    @property
    def as_bytes(self) -> bytes:
        """A copy of the bytes."""
        return bytes(self._struct)

    @property
    def as_ndarray(self) -> np.ndarray[Any, Any]:
        """A writable view, into which an id can be received."""
        return self._struct._record().view(np.recarray)

    def __bytes__(self) -> bytes:
        return self.as_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return UniqueId.from_bytes, (self.as_bytes,)

    def __repr__(self) -> str:
        return f"<UniqueId: {self.as_bytes[:8].hex()}...{self.as_bytes[-8:].hex()}>"


def get_unique_id(empty: bool = False) -> UniqueId:
    """A new id, for one rank to pass to the others; with `empty`, a blank one to receive into.

    This process must live until the ranks have joined.
    """
    return UniqueId(None if empty else bindings.get_unique_id())


def get_lib_version() -> packaging.version.Version:
    """The library's version."""
    return Version(bindings.get_version()).nccl_version


def require_compatible_nccl(func: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make `func` raise `RuntimeError` if the library is older than the API that we declare."""

    @functools.wraps(func)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if get_lib_version() < packaging.version.Version(bindings.__version__):
            raise NotSupportedError(
                f"{func.__qualname__} asks for version {bindings.__version__} of the library, and "
                f"the loaded one is {get_lib_version()}: use a newer release."
            )
        return func(*args, **kwargs)

    return checked


def get_lib_path() -> Path:
    """The library's file."""
    return bindings.get_library_path()


def get_error_string(nccl_result: bindings.Result | int) -> str:
    """The library's words for a result code."""
    return bindings.get_error_string(nccl_result)
