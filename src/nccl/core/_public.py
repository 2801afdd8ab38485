"""Every name that `nccl.core` offers."""

import nccl.core.communicator as communicator
import nccl.core.resources as resources
import nccl.core.typing as typing
import nccl.core.utils as utils
from nccl._errors import NCCLError
from nccl._version import __version__
from nccl.core._features import backend, features, supports
from nccl.core.buffer import mem_alloc, mem_free
from nccl.core.communicator import *  # noqa: F403
from nccl.core.constants import (
    CURRENT_STREAM,
    NCCL_SPLIT_NOCOLOR,
    CommShrinkFlag,
    CommSuspendFlag,
    CTAPolicy,
    WindowFlag,
)
from nccl.core.encryption import NCCLEncryptionConfig, set_encryption
from nccl.core.group import GroupSimInfo, group, group_end, group_simulate_end, group_start
from nccl.core.interop import cupy, torch
from nccl.core.params import dump_params, params
from nccl.core.resources import *  # noqa: F403
from nccl.core.typing import *  # noqa: F403
from nccl.core.utils import *  # noqa: F403

__all__ = [
    "CURRENT_STREAM",
    "NCCL_SPLIT_NOCOLOR",
    "CTAPolicy",
    "CommShrinkFlag",
    "CommSuspendFlag",
    "GroupSimInfo",
    "NCCLEncryptionConfig",
    "NCCLError",
    "WindowFlag",
    "__version__",
    "backend",
    "cupy",
    "dump_params",
    "features",
    "group",
    "group_end",
    "group_simulate_end",
    "group_start",
    "mem_alloc",
    "mem_free",
    "params",
    "set_encryption",
    "supports",
    "torch",
]
__all__ += communicator.__all__
__all__ += resources.__all__
__all__ += typing.__all__
__all__ += utils.__all__
