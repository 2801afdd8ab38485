"""The outcome of a group that is only timed."""

from __future__ import annotations

from nccl import bindings
from nccl.core.constants import NCCL_UNDEF_FLOAT


class GroupSimInfo:
    """The library's estimate for a simulated group."""

    def __init__(self, estimated_time: float = NCCL_UNDEF_FLOAT) -> None:
        self._struct = bindings.SimInfo()
        self._struct.estimated_time = estimated_time

    @property
    def ptr(self) -> int:
        """The address of the `ncclSimInfo_t`."""
        return self._struct.ptr

    @property
    def estimated_time(self) -> float:
        """The estimate, as the library gives it; -1 before a simulation."""
        return self._struct.estimated_time

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GroupSimInfo) and self.estimated_time == other.estimated_time

    def __hash__(self) -> int:
        return hash(self.estimated_time)

    def __repr__(self) -> str:
        return f"GroupSimInfo(estimated_time={self.estimated_time})"


GroupSimInfo.__module__ = "nccl.core.group"
