"""The RCCL C API: everything in `nccl.bindings.nccl`, and RCCL's two extensions."""

from nccl.bindings import nccl, rocm_extensions
from nccl.bindings.nccl import *  # noqa: F403
from nccl.bindings.nccl import __version__ as __version__
from nccl.bindings.rocm_extensions import *  # noqa: F403

__all__ = []
__all__ += nccl.__all__
__all__ += rocm_extensions.__all__
