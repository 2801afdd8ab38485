"""The RCCL C API: everything in `nccl.bindings.nccl`, and RCCL's two extensions."""

from typing import TYPE_CHECKING

from nccl._deferred import defer
from nccl.bindings import nccl
from nccl.bindings.nccl import __version__ as __version__

if TYPE_CHECKING:  # mypy cannot follow an __all__ that is put together
    from nccl.bindings import rocm_extensions as rocm_extensions
    from nccl.bindings._internal.calls import *  # noqa: F403
    from nccl.bindings._internal.declarations import *  # noqa: F403
    from nccl.bindings._internal.rare_declarations import *  # noqa: F403
    from nccl.bindings.nccl import *  # noqa: F403
    from nccl.bindings.rocm_extensions import *  # noqa: F403
else:
    _EXTENSIONS = "all_reduce_with_bias all_to_all_v"
    __all__ = nccl.__all__ + _EXTENSIONS.split()
    # Not a star import, which would load what is deferred.
    globals().update((name, vars(nccl)[name]) for name in vars(nccl).keys() & __all__)
    defer(
        __name__, nccl._DEFERRED, {f"{__name__}.rocm_extensions": f"rocm_extensions {_EXTENSIONS}"}
    )
