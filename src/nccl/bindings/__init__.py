"""The RCCL C API: everything in `nccl.bindings.nccl`, and RCCL's two extensions."""

from typing import TYPE_CHECKING

from nccl.bindings import nccl as nccl
from nccl.bindings import rocm_extensions as rocm_extensions
from nccl.bindings.nccl import *  # noqa: F403
from nccl.bindings.nccl import __version__ as __version__
from nccl.bindings.rocm_extensions import *  # noqa: F403

if TYPE_CHECKING:  # mypy cannot follow an __all__ that is put together
    from nccl.bindings._internal.calls import *  # noqa: F403
    from nccl.bindings._internal.declarations import *  # noqa: F403
    from nccl.bindings._internal.device import *  # noqa: F403
else:
    __all__ = nccl.__all__ + rocm_extensions.__all__
