"""The functions of the device API whose results come back through pointers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import SupportsIndex

from nccl.bindings._internal import calls, layouts
from nccl.bindings._internal.arguments import output
from nccl.bindings._internal.declarations import DevComm
from nccl.bindings._internal.native import address
from nccl.bindings._internal.older_forms import or_storing

__all__ = [
    "dev_comm_create",
    "get_cft_device_le_info",
    "get_lsa_device_pointer",
    "get_lsa_multimem_device_pointer",
    "get_multimem_device_le_info",
    "get_multimem_device_pointer",
    "get_peer_device_le_info",
    "get_peer_device_pointer",
]

# Those that were still blank when their call returned. The library writes to them later, and
# nothing says when it has finished, so they are never freed.
_deferred: list[DevComm] = []


@or_storing(calls.dev_comm_create)
def dev_comm_create(comm: SupportsIndex, reqs: object) -> DevComm:
    """A `DevComm` in the library's own layout. Every rank must call it.

    In a group, it is filled in at the group's end. An option in the `DevCommRequirements` that the
    library is too old for raises `NcclInvalid`.
    """
    made = layouts.blank_dev_comm(address(reqs))
    calls.dev_comm_create(comm, reqs, made)
    if not made.n_ranks:
        _deferred.append(made)
    return made


def get_peer_device_pointer(window: SupportsIndex, offset: int, peer: int) -> int:
    """The address of a byte in a rank's window; 0 if that rank is outside the LSA team."""
    return output(
        ctypes.c_void_p, lambda out: calls.get_peer_device_pointer(window, offset, peer, out)
    )


def get_lsa_device_pointer(window: SupportsIndex, offset: int, lsa_rank: int) -> int:
    """The address of a byte in the window of a member of the LSA team."""
    return output(
        ctypes.c_void_p, lambda out: calls.get_lsa_device_pointer(window, offset, lsa_rank, out)
    )


def get_lsa_multimem_device_pointer(window: SupportsIndex, offset: int) -> int:
    """The LSA team's multicast address for a byte of the window; 0 without multicast."""
    return output(
        ctypes.c_void_p, lambda out: calls.get_lsa_multimem_device_pointer(window, offset, out)
    )


def get_multimem_device_pointer(window: SupportsIndex, offset: int, multimem: object) -> int:
    """The same, for the team of a `MultimemHandle`."""
    return output(
        ctypes.c_void_p,
        lambda out: calls.get_multimem_device_pointer(window, offset, multimem, out),
    )


def _endpoint(call: Callable[..., None], *arguments: object) -> tuple[int, int]:
    le_id, le_offset = ctypes.c_uint32(), ctypes.c_size_t()
    call(*arguments, le_id, le_offset)
    return le_id.value, le_offset.value


def get_peer_device_le_info(window: SupportsIndex, offset: int, peer_world: int) -> tuple[int, int]:
    """The CFT logical endpoint, and the offset in it, of a byte in a rank's window."""
    return _endpoint(calls.get_peer_device_le_info, window, offset, peer_world)


def get_cft_device_le_info(
    window: SupportsIndex, offset: int, peer_cft: int, cft_team: object
) -> tuple[int, int]:
    """The same, for a member of a CFT team."""
    return _endpoint(calls.get_cft_device_le_info, window, offset, peer_cft, cft_team)


def get_multimem_device_le_info(window: SupportsIndex, offset: int) -> tuple[int, int]:
    """The CFT multicast endpoint, and the offset in it, of a byte of the window."""
    return _endpoint(calls.get_multimem_device_le_info, window, offset)
