"""The ways of making a communicator."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nccl import _library, _runtime, bindings
from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl._waiting import resolve_timeout
from nccl.bindings._internal import calls, symbols
from nccl.core._compiled.refusals import integer
from nccl.core._link import Link
from nccl.core._steps import Step
from nccl.core.config import NCCLConfig, communicator_struct, is_blocking
from nccl.core.constants import NCCL_SPLIT_NOCOLOR, CommShrinkFlag
from nccl.core.cuda import get_device_id
from nccl.core.group import group
from nccl.core.utils import UniqueId, get_unique_id

if TYPE_CHECKING:
    from typing_extensions import Self


def _current_device() -> int:
    # With no GPU, the library's own error says more than the runtime's.
    with suppress(_runtime.HIPError):
        if _runtime.available():
            return _runtime.get_device()
    return -1


def _id_bytes(unique_id: object) -> list[bytes]:
    ids = list(unique_id) if isinstance(unique_id, (list, tuple)) else [unique_id]
    if not ids or not all(isinstance(each, UniqueId) for each in ids):
        raise WrongType(
            "unique_id must be a UniqueId, or a list of them, from get_unique_id(); "
            "UniqueId.from_bytes() rebuilds one from bytes."
        )
    contents = [bytes(each) for each in ids if isinstance(each, UniqueId)]
    if not all(map(any, contents)) and not os.environ.get("NCCL_COMM_ID"):
        raise NcclInvalid("unique_id is empty: pass the one that a rank got from get_unique_id().")
    return contents


def _start(
    awaited: str,
    call: Callable[[int, Any], None],
    config: NCCLConfig | None,
    timeout: float | None,
    parent: Link | None = None,
    device: int | None = None,
) -> tuple[Link, Step]:
    """A new link, and the step in which `call(slot, config)` has the library fill it in."""
    seconds, struct = resolve_timeout(timeout), communicator_struct(config)
    if device is None:
        device = parent.device if parent else _current_device()
    link = Link.owned(is_blocking(config, parent.blocking if parent else True))
    link.device = device
    # The library keeps a pointer to the config's name, and children inherit it.
    link.kept = [struct, parent.kept if parent else None]
    step = Step(
        awaited, lambda: call(link.handle_ptr, struct), link=parent, child=link, timeout=seconds
    )
    return link, step


def _joining(
    nranks: int,
    rank: int,
    unique_id: object,
    config: NCCLConfig | None,
    timeout: float | None,
    device: int | None = None,
) -> tuple[Link, Step]:
    nranks = integer("nranks", nranks, 1)
    rank = integer("rank", rank, 0, nranks - 1)
    ids = _id_bytes(unique_id)
    # Further ids only spread the load, so a library without the scalable call can use the first.
    scalable = len(ids) > 1 and symbols.find("ncclCommInitRankScalable")

    def join(slot: int, struct: Any) -> None:
        if scalable:
            calls.comm_init_rank_scalable(
                slot, nranks, rank, len(ids), joined, struct or bindings.Config()
            )
        elif struct is None:
            calls.comm_init_rank(slot, nranks, ids[0], rank)
        else:
            calls.comm_init_rank_config(slot, nranks, ids[0], rank, struct)

    joined = b"".join(ids)
    awaited = f"all {nranks} ranks to join in init (this is rank {rank})"
    return _start(awaited, join, config, timeout, device=device)


def _device_list(devices: int | Sequence[int] | None) -> list[int]:
    on_host = _library.load().backend == "host"
    if devices is None:
        devices = 1 if on_host else _runtime.device_count()
        if not devices:
            raise NcclInvalid("there is no GPU to use: run `python -m nccl doctor`.")
    if isinstance(devices, int):
        chosen = list(range(integer("devices", devices, 0, 2**16)))
    elif isinstance(devices, (list, tuple, range)):
        chosen = [get_device_id(device) for device in devices]
    else:
        raise WrongType(f"devices must be None, a count or a list, not {type(devices).__name__}.")
    if len(set(chosen)) < len(chosen):
        raise WrongValue(f"devices names a GPU twice ({chosen}): each rank needs its own.")
    if on_host:
        return [-1] * len(chosen)
    if _runtime.available() and max(chosen, default=-1) >= (count := _runtime.device_count()):
        raise WrongValue(f"devices names GPU {max(chosen)}, but this process sees {count}.")
    return chosen


class Creation:
    """The methods of `Communicator` that make one.

    Each takes `timeout` in seconds, by default NCCL4PY_TIMEOUT. Expiry or Ctrl-C aborts the new
    communicator and its parent; expiry raises `TimeoutError`.
    """

    __slots__ = ()

    if TYPE_CHECKING:
        _link: Any

    @classmethod
    def _made_by(cls, link: Link, step: Step) -> Self:
        comm = cls()
        comm._link = link
        step.submit()
        return comm

    @classmethod
    def init(
        cls,
        nranks: int,
        rank: int,
        unique_id: UniqueId | Sequence[UniqueId],
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
    ) -> Self:
        """Join a communicator as `rank` of `nranks`, on this thread's current GPU.

        All ranks pass the same `unique_id`, or the same list of them. After `timeout` seconds
        the attempt is aborted and `TimeoutError` raised.
        """
        comm = cls()
        comm.initialize(nranks, rank, unique_id, config, timeout=timeout)
        return comm

    def initialize(
        self,
        nranks: int,
        rank: int,
        unique_id: UniqueId | Sequence[UniqueId],
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """`init`, into a communicator that is null or closed."""
        if not self._link.closed:
            raise NcclInvalid("this communicator is already initialized: destroy it first.")
        link, step = _joining(nranks, rank, unique_id, config, timeout)
        # Another thread may be looking at the old link, with no lock on a free-threaded Python.
        link.kept.append(self._link)
        self._link = link
        step.submit()

    @classmethod
    def init_all(
        cls, devices: int | Sequence[int] | None = None, *, timeout: float | None = None
    ) -> list[Self]:
        """One rank for each GPU, all in this process. One thread must group its calls on them.

        `devices` is a list of GPUs, a count, or None for all. On the host backend it only sets
        the number of ranks, and None gives one.
        """
        chosen = _device_list(devices)
        if not chosen:
            return []
        unique_id = get_unique_id()
        with group():
            return [
                cls._made_by(*_joining(len(chosen), rank, unique_id, None, timeout, device))
                for rank, device in enumerate(chosen)
            ]

    def split(
        self,
        color: int | None = None,
        key: int = 0,
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
    ) -> Self:
        """A communicator of the ranks that pass the same `color`, ordered by `key`.

        Every rank must call it. A rank that passes no colour gets a null communicator. Expiry of
        `timeout` aborts this communicator too.
        """
        parent: Link = self._link.prepare()
        symbols.need("ncclCommSplit")
        color = NCCL_SPLIT_NOCOLOR if color is None else integer("color", color, -1)
        key = integer("key", key)
        link, step = _start(
            f"all {parent.nranks} ranks to call split (this is rank {parent.rank})",
            lambda slot, struct: calls.comm_split(parent.handle, color, key, slot, struct),
            config,
            timeout,
            parent,
        )
        if color != NCCL_SPLIT_NOCOLOR:
            return self._made_by(link, step)
        link.discard("is null, as split was given no colour")
        link.forget()
        return self._made_by(link, Step(step.awaited, step.call, link=parent, timeout=step.seconds))

    def shrink(
        self,
        exclude_ranks: Sequence[int] | None = None,
        config: NCCLConfig | None = None,
        flag: CommShrinkFlag = CommShrinkFlag.DEFAULT,
        *,
        timeout: float | None = None,
    ) -> Self:
        """A communicator without `exclude_ranks`. All other ranks call it, and those do not.

        After a rank has died, pass `flag=CommShrinkFlag.ABORT`. Expiry of `timeout` aborts this
        communicator too.
        """
        parent: Link = self._link.identify()
        symbols.need("ncclCommShrink")
        flags = integer("flag", flag, 0, 1)
        given = () if exclude_ranks is None else exclude_ranks
        if not hasattr(given, "__iter__"):
            raise WrongType(f"exclude_ranks must be a list of ranks, not {given!r}.")
        ranks = sorted({integer("exclude_ranks", rank, 0, parent.nranks - 1) for rank in given})
        if not ranks or parent.rank in ranks:
            raise NcclInvalid(
                f"exclude_ranks is {ranks}: it must name at least one rank, and not this one "
                f"({parent.rank}), since excluded ranks do not call shrink."
            )
        if parent.finalized:
            raise NcclInvalid(f"this communicator {parent.refusal}.")
        if not parent.blocking:
            parent.settle()
        excluded = (ctypes.c_int * len(ranks))(*ranks)
        link, step = _start(
            f"all ranks but {ranks} to call shrink (this is rank {parent.rank})",
            lambda slot, struct: calls.comm_shrink(
                parent.handle, excluded, len(ranks), slot, struct, flags
            ),
            config,
            timeout,
            parent,
        )
        link.kept.append(excluded)
        return self._made_by(link, step)

    def get_unique_id(self) -> UniqueId:
        """An id by which newcomers join in `grow`. One member makes it."""
        with self._link.prepare() as handle:
            return UniqueId(bindings.comm_get_unique_id(handle))

    def grow(
        self,
        nranks: int,
        unique_id: UniqueId | None = None,
        rank: int | None = None,
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
    ) -> Self:
        """A communicator of `nranks`: these members, then newcomers.

        Members pass no `rank`, and the one that made `unique_id` passes it. A newcomer calls this
        on `Communicator()`, with the id and its rank.
        """
        if rank is not None and not self._link.closed:
            raise NcclInvalid(
                "rank is for newcomers, who call Communicator().grow(): leave it out."
            )
        parent: Link | None = self._link.prepare() if rank is None else None
        symbols.need("ncclCommGrow")
        nranks = integer("nranks", nranks, parent.nranks + 1 if parent else 2)
        place = -1 if rank is None else integer("rank", rank, 0, nranks - 1)
        id_bytes = None if unique_id is None and parent else _id_bytes(unique_id)[0]
        link, step = _start(
            f"all {nranks} ranks to call grow",
            lambda slot, struct: calls.comm_grow(
                parent.handle if parent else 0, nranks, id_bytes, place, slot, struct
            ),
            config,
            timeout,
            parent,
        )
        link.kept.append(id_bytes)
        return self._made_by(link, step)
