"""Windows: memory that all ranks register together, and the ways into a peer's."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

from nccl import bindings
from nccl._errors import Closed, NcclInvalid, WrongType
from nccl._integers import integer, rank_or_raise
from nccl.bindings._internal import calls, symbols
from nccl.core import _peer_arrays, _teams
from nccl.core._device_handles import CftLeInfo, MultimemHandle
from nccl.core._engine.engine import release_after_group
from nccl.core._handle.blocking import BlockingCall
from nccl.core._handle.handle import CallFuture, CommHandle
from nccl.core._resource import CommResource
from nccl.core.constants import WindowFlag
from nccl.core.team import NCCLTeam

_Answer = TypeVar("_Answer")


class RegisteredWindowHandle(CommResource):
    """Memory that all ranks have registered together, from `Communicator.register_window`.

    It is not valid before its group has ended, nor if the library declined to make a window.

    The methods that reach other ranks' memory need `supports("peer_pointers")`, and their offsets
    are in bytes.
    """

    def __init__(
        self,
        comm: CommHandle | SupportsIndex,
        buffer_ptr: int,
        size: int,
        flags: WindowFlag | None = None,
    ) -> None:
        super().__init__(comm)
        symbols.need("ncclCommWindowRegister")
        self._ptr, self._size = buffer_ptr, size
        self._flags = WindowFlag(integer("flags", flags or 0, 0))
        self._window = bindings.Window()
        self._form = _peer_arrays.BYTES
        self._leases: weakref.WeakSet[_peer_arrays.Lease] = weakref.WeakSet()
        self._outlived = False  # it was closed while it had leases
        self._registration = CallFuture()
        owner = self._comm
        release_unused_windows(owner)

        def register(ptr: int) -> None:
            self._registration = owner.future or self._registration
            slot = self._window.handle_ptr
            calls.comm_window_register(ptr, buffer_ptr, size, slot, self._flags)

        owner.resources[self] = self._release
        awaited = f"all ranks to call register_window ({owner.title})"
        BlockingCall(
            "register_window", awaited, register, owner.timeout, handle=owner, undo=self._drop
        ).submit()

    def _release(self, comm: int) -> None:
        if self._window:
            bindings.comm_window_deregister(comm, self._window)

    @property
    def _open_to_kernels(self) -> bool:
        declined = self._registration.done and not self._window
        return not (self._closed or declined)

    def _release_when_idle(self, wait: bool) -> None:
        self._outlived = bool(self._leases)
        if not self._outlived:
            super()._release_when_idle(wait)

    @property
    def is_valid(self) -> bool:
        """Whether the window exists now."""
        return super().is_valid and bool(self._window)

    @property
    def handle(self) -> int:
        """The library's handle; 0 while there is no window."""
        self._require_open()
        return self._window.handle

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self._size

    @property
    def user_ptr(self) -> int:
        """The address of the registered memory."""
        self._require_open()
        return self._ptr

    def _ask(
        self,
        function: Callable[..., _Answer],
        offset: SupportsIndex,
        arguments: Callable[[], tuple[object, ...]] = tuple,
    ) -> _Answer:
        """`function` of the window, the offset and what `arguments` gives once it has checked."""
        self._require_open()
        owner = self._comm
        owner.require("inspect")
        try:
            if not self._window:
                raise Closed(
                    "there is no window: its group has not ended, or the library declined to make "
                    f"one. {symbols.device_api_advice()}"
                )
            checked = integer("offset", offset, 0, self._size - 1), *arguments()
        except NcclInvalid as refusal:
            owner.locate(refusal)
            raise
        return owner.holding(lambda comm: function(self._window, *checked))

    def _peer(self, peer: SupportsIndex) -> tuple[int]:
        return (rank_or_raise("peer", peer, self._comm.nranks),)

    def get_peer_device_pointer(self, peer: SupportsIndex, offset: SupportsIndex = 0) -> int | None:
        """An address in the window of the rank `peer`; None if it is outside the LSA team."""
        return self._ask(bindings.get_peer_device_pointer, offset, lambda: self._peer(peer)) or None

    def get_lsa_device_pointer(self, lsa_rank: SupportsIndex, offset: SupportsIndex = 0) -> int:
        """An address in the window of a member of the LSA team."""

        def member() -> tuple[int]:
            team = _teams.basic(self._comm, bindings.team_lsa)
            return (rank_or_raise("lsa_rank", lsa_rank, team.n_ranks),)

        return self._ask(bindings.get_lsa_device_pointer, offset, member)

    def get_lsa_multimem_device_pointer(self, offset: SupportsIndex = 0) -> int | None:
        """The address that stands for the windows of the whole LSA team; None without multicast.

        If the team has no multicast mapping yet, this makes it, and all its ranks must call.
        """
        return self._ask(bindings.get_lsa_multimem_device_pointer, offset) or None

    def get_multimem_device_pointer(
        self, multimem: MultimemHandle, offset: SupportsIndex = 0
    ) -> int | None:
        """The same for the team of a handle from `DevCommResource.multimem_handle`."""

        def struct() -> tuple[object]:
            if not isinstance(multimem, MultimemHandle):
                raise WrongType(
                    f"multimem is {multimem!r}: pass what DevCommResource.multimem_handle() gives."
                )
            if multimem._owner._comm is not self._comm:
                raise NcclInvalid("multimem belongs to another communicator: request one here.")
            multimem._owner._require_open()
            return (multimem._struct,)

        return self._ask(bindings.get_multimem_device_pointer, offset, struct) or None

    def get_peer_le_info(self, peer: SupportsIndex, offset: SupportsIndex = 0) -> CftLeInfo:
        """Where CFT finds the window of the rank `peer`. See `supports("cft")`."""
        found = self._ask(bindings.get_peer_device_le_info, offset, lambda: self._peer(peer))
        return CftLeInfo(*found)

    def get_cft_le_info(
        self, peer_cft: SupportsIndex, cft_team: NCCLTeam, offset: SupportsIndex = 0
    ) -> CftLeInfo:
        """Where CFT finds the window of a member of `cft_team`."""

        def member() -> tuple[object, ...]:
            return _teams.member(self._comm, cft_team, "peer_cft", peer_cft)[::-1]

        return CftLeInfo(*self._ask(bindings.get_cft_device_le_info, offset, member))

    def get_multimem_le_info(self, offset: SupportsIndex = 0) -> CftLeInfo:
        """Where CFT finds the window by multicast."""
        return CftLeInfo(*self._ask(bindings.get_multimem_device_le_info, offset))

    def _base_of(self, peer: SupportsIndex) -> int:
        mapped = self.get_peer_device_pointer(peer) or 0
        # The library maps this rank's memory a second time. Kernels that find a peer's address by
        # subtracting their own base need the first.
        return self._ptr if self._peer(peer) == (self._comm.rank,) else mapped

    def _lease(self) -> _peer_arrays.Lease:
        self._leases.add(lease := _peer_arrays.Lease(self._comm))
        return lease

    def peer_array(self, peer: SupportsIndex, dtype: Any = None) -> Any:
        """The window of the rank `peer`, as an array like the one that this rank registered.

        That is a torch tensor, a CuPy array or, for any other memory, an object for `from_dlpack`.
        With a torch or NumPy `dtype`, it is flat and of that type. It keeps the window mapped, even
        after `close`, until the communicator is destroyed or aborted.
        """
        address = self._base_of(peer)
        try:
            if not address:
                raise NcclInvalid(
                    f"peer is {peer}, which is outside this rank's LSA team, so its memory cannot "
                    "be addressed: choose a rank of comm.team_lsa, or use send and recv."
                )
            form = self._form if dtype is None else self._form.retyped(dtype, self._size)
        except NcclInvalid as refusal:
            self._comm.locate(refusal)
            raise
        return _peer_arrays.array(self._lease(), address, self._size, form)

    def peer_table(self) -> Any:
        """The address of every rank's window, as an int64 array on the GPU, for a kernel.

        This rank's entry is `user_ptr`, and that of a rank outside the LSA team is 0. The array is
        of the same kind as those of `peer_array`, and keeps the window mapped as they do.
        """
        addresses = [self._base_of(peer) for peer in range(self._comm.nranks)]
        return _peer_arrays.table(self._lease(), addresses, self._form.framework)

    def _summary(self) -> str:
        return f"size={self._size}, handle={self._window:#x}, flags={self._flags!r}"


def release_unused_windows(handle: CommHandle) -> None:
    """Release the closed windows whose last array has gone since.

    A finalizer cannot do it, since it might run during another thread's call on the communicator.
    """
    for window in list(handle.resources):
        if isinstance(window, RegisteredWindowHandle) and window._outlived and not window._leases:
            window._outlived = False
            release_after_group(functools.partial(window._release_when_idle, True))
