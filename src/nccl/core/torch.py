"""`nccl.core.interop.torch` under the name that `nccl.core` gives it, for import statements."""

import sys

from nccl.core.interop import torch as _module
from nccl.core.interop.torch import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = _module
