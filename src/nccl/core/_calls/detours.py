"""The ways round the library's faults, for one communicator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nccl import _faults
from nccl._errors import NcclInvalid
from nccl.bindings._internal import calls, symbols

_BUILT_AS_ALLTOALL = ("alltoall", "gather", "scatter")

#: Makes a call in the library's place, given the communicator's handle and the stream.
Detour = Callable[[int, int], object]


class Detours:
    """What the compiled road must do for this library on this GPU. With no fault, nothing."""

    def __init__(self, device: int, nranks: int) -> None:
        self.device, self.nranks = device, nranks
        #: A call on another stream must be ordered after one on the null stream.
        self.orders_null = _faults.NULL_STREAM_UNORDERED.applies(device)
        #: The communicator's GPU must be current during a call.
        self.needs_device = _faults.DIRECT_KERNELS_NEED_DEVICE.applies(device)
        #: The library's own all-to-all with counts serves, in place of sends and receives.
        self.lists_counts = nranks > 1 and bool(symbols.find("ncclAlltoAllv"))
        #: The kinds of call that may return Success while they are in progress.
        self.succeeds_early: list[str] = []
        # `reroute` sees each call of these kinds, and each reduction of these types or by these
        # operations, as the library's codes. The code 5 stands for any pre-multiplied sum.
        self.kinds: list[str] = []
        self.datatypes: list[int] = []
        self.ops: list[int] = []

        if _faults.EARLY_SUCCESS.applies(device):
            self.succeeds_early += [*_BUILT_AS_ALLTOALL, "alltoallv"]
        if nranks == 1 and _faults.LONE_ALLTOALL_HANGS.applies(device):
            self.kinds += _BUILT_AS_ALLTOALL
        if nranks == 1 and _faults.LONE_BIAS_DROPPED.applies(device):
            self.kinds.append("allreduce_with_bias")

    def reroute(self, call: Any) -> Detour | None:
        """Refuse a `Request`, or say how else to make it, or let it pass. Nothing has run yet."""
        if call.record.kind in _BUILT_AS_ALLTOALL:
            send, recv, count, datatype = call.send, call.recv, call.count, call.datatype
            return lambda comm, on: calls.broadcast(send, recv, count, datatype, 0, comm, on)
        if call.record.kind == "allreduce_with_bias":
            raise NcclInvalid("this RCCL drops the bias of one rank: add it yourself.")
        return None
