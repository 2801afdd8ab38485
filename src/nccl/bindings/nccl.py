"""The RCCL C API, function for function. Nothing is checked: pointers and streams are ints.

A struct argument is an address or an object. A failure raises `NCCLError`; InProgress does not.
The functions whose results come back through pointers are written out. The others, with the enums
and structs, are derived from cynccl.pxd.

The call forms of earlier nccl4py releases work too. In those, a function stores its result at an
address that it is given.
"""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any, SupportsIndex

from nccl import _library
from nccl._errors import NCCLError
from nccl.bindings._internal import calls, declarations, device, symbols
from nccl.bindings._internal.arguments import checked_ids, is_address, output
from nccl.bindings._internal.calls import *  # noqa: F403
from nccl.bindings._internal.constructors import (
    comm_get_unique_id,
    comm_grow,
    comm_init_all,
    comm_init_rank,
    comm_init_rank_config,
    comm_init_rank_scalable,
    comm_shrink,
    comm_split,
    comm_window_register,
)
from nccl.bindings._internal.declarations import *  # noqa: F403
from nccl.bindings._internal.declarations import CommProperties, Result, SimInfo, UniqueId
from nccl.bindings._internal.device import *  # noqa: F403
from nccl.bindings._internal.handles import Comm, Window
from nccl.bindings._internal.native import address
from nccl.bindings._internal.older_forms import PointerBox
from nccl.bindings._internal.structs import API_VERSION

__version__ = symbols.dotted(API_VERSION)

__all__ = [
    "Comm",
    "NCCLError",
    "PointerBox",
    "Window",
    "check_status",
    "comm_count",
    "comm_cu_device",
    "comm_get_async_error",
    "comm_get_unique_id",
    "comm_grow",
    "comm_init_all",
    "comm_init_rank",
    "comm_init_rank_config",
    "comm_init_rank_scalable",
    "comm_mem_stats",
    "comm_query_properties",
    "comm_register",
    "comm_shrink",
    "comm_split",
    "comm_user_rank",
    "comm_window_register",
    "get_library_path",
    "get_unique_id",
    "get_version",
    "group_simulate_end",
    "mem_alloc",
    "param_get_all_keys",
    "param_get_parameter",
    "red_op_create_pre_mul_sum",
    "win_get_user_ptr",
]
__all__ += calls.__all__
__all__ += declarations.__all__
__all__ += device.__all__


def check_status(status: int) -> None:
    """Raise `NCCLError` unless `status` is Success or InProgress."""
    if status not in (Result.Success, Result.InProgress):
        raise NCCLError(status)


def get_library_path() -> Path:
    """The file of the library in use."""
    return Path(_library.load().path)


def get_version() -> int:
    """The library's version code: major * 10000 + minor * 100 + patch."""
    return output(ctypes.c_int, calls.get_version)


def get_unique_id(unique_id: Any = None) -> Any:
    """Start a rendezvous and return its `UniqueId`, or write that to the address given."""
    if unique_id is not None:
        return calls.get_unique_id(unique_id if is_address(unique_id) else checked_ids(unique_id))
    calls.get_unique_id(made := UniqueId())
    symbols.forget_last_message()
    return made


def mem_alloc(size: int) -> int:
    """Allocate memory that suits every kind of registration, and return its address."""
    return output(ctypes.c_void_p, lambda out: calls.mem_alloc(out, size))


def comm_get_async_error(comm: SupportsIndex) -> int:
    """The communicator's state as a `Result` code."""
    return output(ctypes.c_int, lambda out: calls.comm_get_async_error(comm, out))


def comm_count(comm: SupportsIndex) -> int:
    """The number of ranks."""
    return output(ctypes.c_int, lambda out: calls.comm_count(comm, out))


def comm_cu_device(comm: SupportsIndex) -> int:
    """The index of the communicator's GPU; -1 on the host backend."""
    return output(ctypes.c_int, lambda out: calls.comm_cu_device(comm, out))


def comm_user_rank(comm: SupportsIndex) -> int:
    """This rank's number."""
    return output(ctypes.c_int, lambda out: calls.comm_user_rank(comm, out))


def comm_mem_stats(comm: SupportsIndex, stat: int) -> int:
    """The figure that a `CommMemStat` names."""
    return output(ctypes.c_uint64, lambda out: calls.comm_mem_stats(comm, stat, out))


def comm_query_properties(comm: SupportsIndex, props: object = None) -> Any:
    """Return the communicator's `CommProperties`, or fill in the struct given."""
    if props is not None:
        return calls.comm_query_properties(comm, props)
    made = CommProperties()
    made.version = min(API_VERSION, get_version())
    calls.comm_query_properties(comm, made)
    return made


def comm_register(comm: SupportsIndex, buff: int, size: int) -> int:
    """Register `size` bytes for zero-copy transfers, and return the registration's handle."""
    return output(ctypes.c_void_p, lambda out: calls.comm_register(comm, buff, size, out))


def win_get_user_ptr(comm: SupportsIndex, win: SupportsIndex) -> int:
    """The address that a window was registered with."""
    return output(ctypes.c_void_p, lambda out: calls.win_get_user_ptr(comm, win, out))


def red_op_create_pre_mul_sum(
    scalar: int, datatype: int, residence: int, comm: SupportsIndex
) -> int:
    """A sum that first multiplies this rank's input by the value at the address `scalar`."""
    return output(
        ctypes.c_int,
        lambda out: calls.red_op_create_pre_mul_sum(out, scalar, datatype, residence, comm),
    )


def group_simulate_end(sim_info: object = None) -> Any:
    """End a group without launching it. Return a `SimInfo`, or fill in the one given."""
    if address(sim_info):
        return calls.group_simulate_end(sim_info)
    # With a null pointer the library would launch the group after all.
    calls.group_simulate_end(made := SimInfo())
    return made


def param_get_parameter(key: str) -> str:
    """The value of one of the library's parameters; KeyError if it has no such key."""
    value, length = ctypes.c_void_p(), ctypes.c_int()
    try:
        calls.param_get_parameter(key.encode(), value, length)
    except NCCLError as error:
        if error.status == Result.InvalidArgument:
            raise KeyError(key) from None
        raise
    return ctypes.string_at(value, length.value).decode() if value else ""


def param_get_all_keys() -> list[str]:
    """The names of the library's parameters."""
    table, length = ctypes.POINTER(ctypes.c_char_p)(), ctypes.c_int()
    calls.param_get_all_parameter_keys(ctypes.addressof(table), length)
    return [key.decode() for key in table[: length.value]]
