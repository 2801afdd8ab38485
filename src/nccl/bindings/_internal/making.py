"""The functions of `nccl.bindings` that make communicators and windows, in both their forms."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar, cast

from nccl.bindings._internal import calls
from nccl.bindings._internal.declarations import UniqueId
from nccl.bindings._internal.handles import Comm, Window
from nccl.bindings._internal.native import address

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _new_comm(call: Callable[[int], object]) -> Comm:
    comm = Comm()
    call(comm.handle_ptr)
    return comm._returned()


def _is_address(value: object) -> bool:
    return hasattr(value, "__index__") and not hasattr(value, "__len__")


def _ids(ids: Any, count: int = 1) -> object:
    """Unique ids for the library to read, with their length checked where it is known."""
    size = count * UniqueId._dtype.itemsize
    if not address(ids):
        raise ValueError("the unique id must not be null")
    if not _is_address(ids) and memoryview(ids).nbytes < size:
        raise ValueError(f"buffer length must be {size} bytes, not {memoryview(ids).nbytes}")
    return ids


def _ints(values: Any, count: int) -> object:
    """A C array of ints. It is a copy, since the library may sort it."""
    if values is None or _is_address(values):
        return values
    if len(values) < count:
        raise ValueError(f"{count} values are needed, and {len(values)} were given")
    return (ctypes.c_int * len(values))(*map(operator.index, values))


def _or_as_in_c(storing: Callable[..., object]) -> Callable[[_Function], _Function]:
    """Have a function that returns a handle pass a call with one argument more to `storing`."""

    def decorate(returning: _Function) -> _Function:
        count = returning.__code__.co_argcount

        @functools.wraps(returning)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (storing if len(args) + len(kwargs) > count else returning)(*args, **kwargs)

        return cast(_Function, either)

    return decorate


def _init_rank(comm: object, nranks: int, comm_id: object, rank: int) -> int:
    return calls.comm_init_rank(comm, nranks, _ids(comm_id), rank)


def _init_rank_config(comm: object, nranks: int, comm_id: object, rank: int, config: object) -> int:
    return calls.comm_init_rank_config(comm, nranks, _ids(comm_id), rank, config)


def _init_rank_scalable(
    newcomm: object, nranks: int, myrank: int, n_id: int, comm_ids: object, config: object
) -> int:
    ids = _ids(comm_ids, n_id)
    return calls.comm_init_rank_scalable(newcomm, nranks, myrank, n_id, ids, config)


def _init_all(comm: object, ndev: int, devlist: object) -> None:
    calls.comm_init_all(comm, ndev, _ints(devlist, ndev))


def _shrink(
    comm: SupportsIndex,
    exclude_ranks_list: object,
    exclude_ranks_count: int,
    newcomm: object,
    config: object,
    shrink_flags: int,
) -> int:
    ranks = _ints(exclude_ranks_list, exclude_ranks_count)
    return calls.comm_shrink(comm, ranks, exclude_ranks_count, newcomm, config, shrink_flags)


@_or_as_in_c(_init_rank)
def comm_init_rank(nranks: int, comm_id: object, rank: int) -> Comm:
    """Join a communicator, on this thread's current GPU."""
    return _new_comm(lambda out: _init_rank(out, nranks, comm_id, rank))


@_or_as_in_c(_init_rank_config)
def comm_init_rank_config(nranks: int, comm_id: object, rank: int, config: object) -> Comm:
    """`comm_init_rank` with a `Config`."""
    return _new_comm(lambda out: _init_rank_config(out, nranks, comm_id, rank, config))


@_or_as_in_c(_init_rank_scalable)
def comm_init_rank_scalable(
    nranks: int, myrank: int, n_id: int, comm_ids: object, config: object
) -> Comm:
    """`comm_init_rank_config` with `n_id` ids, laid end to end, that share the rendezvous."""
    return _new_comm(lambda out: _init_rank_scalable(out, nranks, myrank, n_id, comm_ids, config))


@_or_as_in_c(_init_all)
def comm_init_all(ndev: int, devlist: Sequence[int] | int | None) -> list[Comm]:
    """One communicator for each listed GPU, or for the first `ndev` if the list is None."""
    handles = (ctypes.c_void_p * max(ndev, 1))()
    _init_all(handles, ndev, devlist)
    return [Comm(handle or 0)._returned() for handle in handles[:ndev]]


@_or_as_in_c(calls.comm_split)
def comm_split(comm: SupportsIndex, color: int, key: int, config: object) -> Comm:
    """A communicator of the ranks that pass the same colour; null for the colour -1."""
    return _new_comm(lambda out: calls.comm_split(comm, color, key, out, config))


@_or_as_in_c(_shrink)
def comm_shrink(
    comm: SupportsIndex,
    exclude_ranks_list: Sequence[int] | int,
    exclude_ranks_count: int,
    config: object,
    shrink_flags: int,
) -> Comm:
    """A communicator without the listed ranks, which must not make this call."""
    return _new_comm(
        lambda out: _shrink(
            comm, exclude_ranks_list, exclude_ranks_count, out, config, shrink_flags
        )
    )


def comm_get_unique_id(comm: SupportsIndex, unique_id: Any = None) -> Any:
    """Return a `UniqueId` for `comm_grow`, or write it to the address given."""
    if unique_id is not None:
        return calls.comm_get_unique_id(comm, _ids(unique_id))
    calls.comm_get_unique_id(comm, made := UniqueId())
    return made


@_or_as_in_c(calls.comm_grow)
def comm_grow(
    comm: SupportsIndex, n_ranks: int, unique_id: object, rank: int, config: object
) -> Comm:
    """A larger communicator. Members pass the rank -1, and newcomers a null `comm`."""
    return _new_comm(lambda out: calls.comm_grow(comm, n_ranks, unique_id, rank, out, config))


@_or_as_in_c(calls.comm_window_register)
def comm_window_register(comm: SupportsIndex, buff: int, size: int, win_flags: int) -> Window:
    """Register `size` bytes as a window. Every rank must call it."""
    window = Window()
    calls.comm_window_register(comm, buff, size, window.handle_ptr, win_flags)
    return window._returned()
