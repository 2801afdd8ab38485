"""What a communicator hands out: registrations, reductions and device communicators.

Closing it closes them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from nccl import bindings
from nccl._errors import Closed, NCCLError, NcclInvalid, WrongType
from nccl._integers import integer, rank_or_raise
from nccl._waiting import Once
from nccl.bindings import Result
from nccl.bindings._internal import calls, layouts, native, symbols
from nccl.core import _device_handles, _peer_arrays, _teams
from nccl.core._device_handles import (
    CftLeInfo,
    GinBarrierHandle,
    LLA2AHandle,
    LsaBarrierHandle,
    MultimemHandle,
)
from nccl.core._engine.engine import Described, Element, release_after_group
from nccl.core._handle.blocking import BlockingCall
from nccl.core._handle.handle import CallFuture, CommHandle
from nccl.core.constants import WindowFlag
from nccl.core.team import NCCLTeam
from nccl.core.typing import NcclDataType

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "CftLeInfo",
    "CustomRedOp",
    "DevCommResource",
    "GinBarrierHandle",
    "LLA2AHandle",
    "LsaBarrierHandle",
    "MultimemHandle",
    "RegisteredBufferHandle",
    "RegisteredWindowHandle",
]

_Resource = TypeVar("_Resource", bound="CommResource")
_Answer = TypeVar("_Answer")


class CommResource:
    """Something that lives in a communicator until either is closed. It is a context manager."""

    def __init__(self, comm: CommHandle | SupportsIndex) -> None:
        self._comm = CommHandle.of(comm)
        self._comm.require("call")
        self._closing = Once()
        self._memory: Described | None = None

    def _release(self, comm: int) -> None:
        raise NotImplementedError

    @property
    def _closed(self) -> bool:
        return self._closing.claimed or self._comm.closed

    @property
    def _open_to_kernels(self) -> bool:
        """Whether kernels may be using it, with no call that would tell us when they are done."""
        return False

    def _require_open(self) -> None:
        if self._closed:
            what = f"this {type(self).__name__} has been closed, alone or with its communicator"
            raise self._comm.locate(Closed(f"{what}: make a new one."))

    def _drop(self) -> None:
        """Mark it closed, and take it off the communicator's list."""
        self._closing.claim()
        self._comm.resources.pop(self, None)
        if self._memory in self._comm.registered:
            self._comm.registered.remove(self._memory)

    def _drop_and_release(self, comm: int) -> None:
        self._drop()
        self._release(comm)

    def _close(self, wait: bool) -> None:
        if self._closing.claim():
            release_after_group(lambda: self._release_when_idle(wait))

    def _release_when_idle(self, wait: bool) -> None:
        owner = self._comm
        try:
            if (
                not owner.blocking
                and (owner.settle() if wait else owner.status()) == Result.InProgress
            ):
                return  # the communicator's teardown releases it
            owner.holding(self._drop_and_release)
        except (Closed, NCCLError) as error:
            if isinstance(error, TimeoutError) or not owner.closed:  # else it ended with its owner
                raise
        self._memory = None

    @property
    def is_valid(self) -> bool:
        """False once this, or its communicator, has been closed."""
        return not self._closed

    def close(self) -> None:
        """Release it; in a group, at the group's end. A second call does nothing."""
        self._close(wait=True)

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        # The call in progress may be waiting for a peer that the exception is about.
        self._close(wait=exc_type is None)

    def _summary(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {'closed' if self._closed else self._summary()}>"


class RegisteredBufferHandle(CommResource):
    """Memory registered for zero-copy transfers, from `Communicator.register_buffer`."""

    _handle: int

    def __init__(self, comm: CommHandle | SupportsIndex, buffer_ptr: int, size: int) -> None:
        super().__init__(comm)
        self._size = size

        def register(ptr: int) -> None:
            self._handle = bindings.comm_register(ptr, buffer_ptr, size)
            self._comm.resources[self] = self._release

        self._comm.holding(register)

    def _release(self, comm: int) -> None:
        bindings.comm_deregister(comm, self._handle)

    @property
    def handle(self) -> int:
        """The library's handle."""
        self._require_open()
        return self._handle

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self._size

    def _summary(self) -> str:
        return f"size={self._size}, handle={self._handle:#x}"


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


class DevCommResource(CommResource):
    """A communicator for kernels to use, from `Communicator.create_dev_comm`.

    Close it only when the kernels that use it have finished.
    """

    def __init__(
        self,
        comm: CommHandle | SupportsIndex,
        reqs_lowpp: bindings.DevCommRequirements | int,
        team_multimem_lowpp: dict[NCCLTeam, bindings.MultimemHandle] | None = None,
        resource_handle_lowpps: tuple[_device_handles.ResourceStruct, ...] | None = None,
    ) -> None:
        super().__init__(comm)
        symbols.need("ncclDevCommCreate")
        # The library fills these in, perhaps after its function has returned.
        self._struct = layouts.blank_dev_comm(native.address(reqs_lowpp))
        self._multimem = team_multimem_lowpp or {}
        self._handles = resource_handle_lowpps or ()
        self._requirements, self._filled = reqs_lowpp, False
        owner = self._comm

        def create(ptr: int) -> None:
            calls.dev_comm_create(ptr, self._requirements, self._struct)

        owner.resources[self] = self._release
        awaited = f"all ranks to call create_dev_comm ({owner.title})"
        BlockingCall(
            "create_dev_comm", awaited, create, owner.timeout, handle=owner, undo=self._drop
        ).submit()

    def _release(self, comm: int) -> None:
        if self._struct.n_ranks:
            bindings.dev_comm_destroy(comm, self._struct)

    @property
    def _open_to_kernels(self) -> bool:
        return not self._closed

    def _await_creation(self) -> None:
        self._require_open()
        if not (self._filled or self._comm.blocking):
            self._comm.require("call")
            self._require_open()
            self._filled = bool(self._struct.n_ranks)

    @property
    def dev_comm(self) -> bindings.DevComm:
        """The struct, in the loaded library's layout. A kernel takes its `bytes` by value."""
        self._await_creation()
        return self._struct

    @property
    def ptr(self) -> int:
        """The address of the `ncclDevComm_t`, in the CPU's memory."""
        return self.dev_comm.ptr

    @property
    def resource_handles(self) -> tuple[LsaBarrierHandle | GinBarrierHandle | LLA2AHandle, ...]:
        """A handle for each of the requirements' `resources`, in their order."""
        self._await_creation()
        return tuple(_device_handles.view(struct, self) for struct in self._handles)

    def multimem_handle(self, team: NCCLTeam) -> MultimemHandle:
        """The multicast mapping of a team that was requested with one; else `KeyError`."""
        self._await_creation()
        if team not in self._multimem:
            raise KeyError(
                f"no multimem handle was requested for {team!r}: add "
                "TeamRequirement(team, multimem=True) to the requirements' teams."
            )
        return _device_handles.view(self._multimem[team], self)

    def _summary(self) -> str:
        return f"ptr={self._struct.ptr:#x}"


class CustomRedOp(CommResource):
    """A pre-multiplied sum, from `Communicator.create_pre_mul_sum`. Pass it as `op`."""

    _code: int

    def __init__(
        self,
        comm: CommHandle | SupportsIndex,
        scalar_ptr: int,
        datatype: NcclDataType,
        residence: bindings.ScalarResidence,
    ) -> None:
        super().__init__(comm)
        self._datatype = NcclDataType(datatype)
        self._reads_memory = residence == bindings.ScalarResidence.Device

        def create(ptr: int) -> None:
            self._code = bindings.red_op_create_pre_mul_sum(scalar_ptr, datatype, residence, ptr)
            self._comm.resources[self], self._comm.custom_ops[self._code] = self._release, self

        self._comm.holding(create)

    def _release(self, comm: int) -> None:
        self._comm.custom_ops.pop(self._code, None)
        bindings.red_op_destroy(self._code, comm)

    def _code_for(self, handle: CommHandle, element: Element) -> tuple[int, object]:
        if not self.is_valid:
            raise Closed("op has been closed: make a new one with create_pre_mul_sum().")
        if handle is not self._comm:
            raise NcclInvalid("op belongs to another communicator: create one on this one.")
        if element.datatype != self._datatype:
            raise NcclInvalid(
                f"op was made for {self._datatype.name}, but sendbuf has the dtype {element.name}: "
                "give create_pre_mul_sum() that datatype."
            )
        return self._code, self._memory if self._reads_memory else None

    @property
    def op(self) -> int:
        """The library's code for it."""
        self._require_open()
        return self._code

    def __int__(self) -> int:
        return self.op

    def _summary(self) -> str:
        return f"PreMulSum, dtype={self._datatype.name}, op={self._code}"


def keeping(resource: _Resource, memory: Described) -> _Resource:
    """`resource`, which now keeps `memory` alive for as long as it is open."""
    resource._memory = memory
    if memory.is_tensor and not isinstance(resource, CustomRedOp):
        resource._comm.registered.append(memory)
    return resource
