"""Python bindings for RCCL: `nccl.core` for programs, `nccl.bindings` for the C API.

Importing this package loads neither RCCL nor HIP.
"""

from __future__ import annotations

from nccl import _hip_compat
from nccl._version import __version__

TYPE_CHECKING = False  # importing typing would double the cost of this module
if TYPE_CHECKING:
    from nccl._version_info import VersionCode

__all__ = ["__version__", "get_version", "show_versions"]

_hip_compat.register()


def get_version() -> VersionCode:
    """The library's version code, an int such as 22707, with the details as attributes."""
    from nccl._version_info import version_code

    return version_code()


def show_versions() -> None:
    """Print the versions of this package and of the library that it uses."""
    from nccl._version_info import show_versions

    show_versions()


if not TYPE_CHECKING:  # a checker would take any name for one of these

    def __getattr__(name: str) -> object:
        if name not in ("LibraryInfo", "VersionInfo"):  # nccl4py 0.3 has them here
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from nccl import _version_info

        return getattr(_version_info, name)
