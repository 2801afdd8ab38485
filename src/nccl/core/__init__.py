"""Checked collectives on arrays: `Communicator`, and what goes with it.

The modules load when the first name is used, so importing this costs a program next to nothing.
"""

import importlib
import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nccl.core._public import *  # noqa: F403
else:

    def _load() -> None:
        public = importlib.import_module("nccl.core._public")
        device_api = importlib.import_module("nccl.core._device_api")
        globals().update({name: getattr(public, name) for name in public.__all__})
        globals().update(device_api.CLASSES, __all__=public.__all__)
        sys.modules[__name__].__class__ = ModuleType

    def __getattr__(name: str) -> object:
        # The package's own modules ask for each other by name while they load.
        if name in ("__all__", "__version__") or not name.startswith("_"):
            _load()
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        _load()
        return sorted(globals())

    class _Unloaded(ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            # Importing a submodule binds its name here, and two share theirs with a public object.
            if name in ("group", "params") and isinstance(value, ModuleType):
                value = getattr(value, name)
            super().__setattr__(name, value)

    sys.modules[__name__].__class__ = _Unloaded
