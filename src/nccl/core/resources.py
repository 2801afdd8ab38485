"""What a communicator hands out: registrations, reductions and device communicators.

Closing it closes them.
"""

from __future__ import annotations

from typing import SupportsIndex, TypeVar

from nccl import bindings
from nccl._errors import Closed, NcclInvalid
from nccl.bindings._internal import calls, layouts, native, symbols
from nccl.core import _device_handles
from nccl.core._device_handles import (
    CftLeInfo,
    GinBarrierHandle,
    LLA2AHandle,
    LsaBarrierHandle,
    MultimemHandle,
)
from nccl.core._engine.engine import Described, Element
from nccl.core._handle.blocking import BlockingCall
from nccl.core._handle.handle import CommHandle
from nccl.core._resource import CommResource
from nccl.core._windows import RegisteredWindowHandle
from nccl.core.team import NCCLTeam
from nccl.core.typing import NcclDataType

__all__ = [
    "CftLeInfo",
    "CommResource",
    "CustomRedOp",
    "DevCommResource",
    "GinBarrierHandle",
    "LLA2AHandle",
    "LsaBarrierHandle",
    "MultimemHandle",
    "RegisteredBufferHandle",
    "RegisteredWindowHandle",
]

_Resource = TypeVar("_Resource", bound=CommResource)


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
