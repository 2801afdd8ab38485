"""Flags and sentinels. Each flag has both of the spellings that nccl4py has used."""

from enum import Enum, IntEnum, IntFlag
from typing import TYPE_CHECKING

from nccl._deferred import defer
from nccl.bindings import Config, SimInfo
from nccl.bindings._internal.structs import UNSET

if TYPE_CHECKING:
    from nccl.core._enums import CTAPolicy, WindowFlag

__all__ = [
    "CURRENT_STREAM",
    "NCCL_MAGIC",
    "NCCL_SPLIT_NOCOLOR",
    "NCCL_UNDEF_FLOAT",
    "NCCL_UNDEF_INT",
    "CTAPolicy",
    "CommShrinkFlag",
    "CommSuspendFlag",
    "WindowFlag",
]
defer(__name__, {"nccl.core._enums": "CTAPolicy WindowFlag"})

NCCL_UNDEF_INT: int = UNSET
NCCL_UNDEF_FLOAT: float = SimInfo.estimated_time.default
NCCL_MAGIC: int = Config.magic.default
NCCL_SPLIT_NOCOLOR: int = -1


class _CurrentStream(Enum):
    CURRENT_STREAM = "current"

    def __repr__(self) -> str:
        return "nccl.core.CURRENT_STREAM"


#: As `stream=`: the current stream of the buffers' own framework, torch or CuPy.
CURRENT_STREAM = _CurrentStream.CURRENT_STREAM


class CommShrinkFlag(IntEnum):
    """Whether `shrink` first ends the parent's operations, as it must after a rank has died."""

    DEFAULT = Default = 0
    ABORT = Abort = 1


class CommSuspendFlag(IntFlag):
    """What `suspend` releases."""

    MEM = Mem = 1
