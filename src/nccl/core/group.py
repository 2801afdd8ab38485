"""Groups: calls that are issued together, so that they may depend on each other."""

from __future__ import annotations

from typing import Literal, overload

from nccl import bindings
from nccl._errors import FunctionNotFoundError, WrongType
from nccl.bindings._internal.native import group_depth
from nccl.core._calls.engine import Group, abandon, open_group
from nccl.core.constants import NCCL_UNDEF_FLOAT

__all__ = ["GroupSimInfo", "group", "group_end", "group_simulate_end", "group_start"]

_ALL = 2**62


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


def group_start() -> None:
    """Open a group in this thread. Groups nest. Prefer `with group():`."""
    depth = group_depth()
    try:
        open_group()
    except BaseException:
        if group_depth() > depth:
            abandon(depth, _ALL, _ALL)
        raise


@overload
def group_end(*, simulate: Literal[False] = False) -> None: ...
@overload
def group_end(*, simulate: Literal[True]) -> GroupSimInfo: ...
@overload
def group_end(*, simulate: bool) -> GroupSimInfo | None: ...
def group_end(*, simulate: bool = False) -> GroupSimInfo | None:
    """Close a group. The outermost end issues its calls or, with `simulate`, only times them."""
    if not simulate:
        return bindings.group_end()
    group_simulate_end(info := GroupSimInfo())
    return info


def group_simulate_end(sim_info: GroupSimInfo | None) -> None:
    """Close a group without running its calls, and put their estimated time in `sim_info`."""
    if sim_info is not None and not isinstance(sim_info, GroupSimInfo):
        raise WrongType(f"sim_info must be a GroupSimInfo, not {type(sim_info).__name__}.")
    try:
        bindings.group_simulate_end(sim_info and sim_info.ptr)
    except FunctionNotFoundError:
        if depth := group_depth():
            abandon(depth - 1, *((0, 0) if depth == 1 else (_ALL, _ALL)))
        raise


def group() -> Group:
    """Check the block's calls as they are made, and issue them together at its end.

    If the block raises, its calls are dropped and the thread stays usable.
    """
    return Group()
