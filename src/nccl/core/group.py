"""Groups: calls that are issued together, so that they may depend on each other."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nccl._deferred import defer
from nccl.core._calls.engine import Group, group_end, group_simulate_end, group_start

if TYPE_CHECKING:
    from nccl.core._calls.simulation import GroupSimInfo

__all__ = ["GroupSimInfo", "group", "group_end", "group_simulate_end", "group_start"]
defer(__name__, {"nccl.core._calls.simulation": "GroupSimInfo"})


def group() -> Group:
    """Check the block's calls as they are made, and issue them together at its end.

    If the block raises, its calls are dropped and the thread stays usable.
    """
    return Group()
