"""Makes ``import cuda.core`` give the HIP shim, without hiding the rest of ``cuda``.

This runs on every ``import nccl``, so it only puts placeholders in ``sys.modules``.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_SHIM = "nccl._hip_compat.cuda_core_shim"
_POINTER_TYPES = ("DevicePointerT", "DevicePointerType")
_STREAM_TYPES = ("IsStreamT", "IsStreamType")
_TYPES = _POINTER_TYPES + _STREAM_TYPES

# Each module below cuda.core, parents first: the module of the shim behind it, and its names.
_MODULES = {
    "": ("", ("Buffer", "Device", "Event", "MemoryResource", "Stream", *_TYPES)),
    ".system": (".system", ("get_num_devices",)),
    ".typing": (".typing", _TYPES),
    ".utils": (".utils", ("StridedMemoryView", "args_viewable_as_strided_memory")),
    "._stream": ("", ("Stream", *_STREAM_TYPES)),
    "._memory": ("", ("Buffer", "MemoryResource", *_POINTER_TYPES)),
    "._memory._buffer": ("", ("Buffer", "MemoryResource", *_POINTER_TYPES)),
}


def _placeholder(name: str, source: str, names: tuple[str, ...]) -> ModuleType:
    def resolve(attribute: str) -> object:
        if attribute not in names:
            raise AttributeError(
                f"module {name!r} has no attribute {attribute!r}: it is nccl4py's HIP shim, which "
                "has only what nccl4py needs. Set NCCL4PY_CUDA_SHIM=0 to use an installed cuda.core"
            )
        value = getattr(importlib.import_module(source), attribute)
        setattr(module, attribute, value)
        return value

    module = importlib.util.module_from_spec(ModuleSpec(name, None, origin=source, is_package=True))
    vars(module).update(
        __doc__=f"nccl4py's HIP shim for {name}.",
        __all__=list(names),
        __getattr__=resolve,
        __dir__=lambda: sorted({*vars(module), *names}),
    )
    return module


class _SearchPath:
    """Where ``cuda.*`` is now, so that a later change to ``sys.path`` is seen."""

    def _folders(self) -> list[str]:
        spec = PathFinder.find_spec("cuda")
        return list(spec.submodule_search_locations or ()) if spec else []

    def __iter__(self) -> Iterator[str]:
        return iter(self._folders())

    def __len__(self) -> int:
        return len(self._folders())

    def __getitem__(self, index: int) -> str:
        return self._folders()[index]


def _cuda_package() -> ModuleType | None:
    """The real ``cuda`` package, or else a new one; None if the name belongs to a plain module."""
    if "cuda" in sys.modules:
        return sys.modules["cuda"]
    spec = importlib.util.find_spec("cuda")
    if spec is None:
        spec = ModuleSpec("cuda", None)
        spec.submodule_search_locations = _SearchPath()  # pyright: ignore[reportAttributeAccessIssue]
    elif spec.submodule_search_locations is None:
        return None
    package = sys.modules["cuda"] = importlib.util.module_from_spec(spec)
    if spec.has_location and spec.loader:  # its __init__.py runs when someone uses it
        importlib.util.LazyLoader(spec.loader).exec_module(package)
    return package


def register() -> None:
    """Register the shim, unless ``cuda.core`` is imported already or NCCL4PY_CUDA_SHIM is 0."""
    opted_out = os.environ.get("NCCL4PY_CUDA_SHIM", "").lower() in ("0", "false", "no", "off")
    if opted_out or "cuda.core" in sys.modules:
        return
    modules: dict[str, ModuleType] = {}
    for suffix, (source, names) in _MODULES.items():
        module = modules[suffix] = _placeholder("cuda.core" + suffix, _SHIM + source, names)
        if suffix:
            parent, _, child = suffix.rpartition(".")
            setattr(modules[parent], child, module)
        sys.modules["cuda.core" + suffix] = sys.modules["cuda.core.experimental" + suffix] = module
    core = modules[""]
    vars(core)["experimental"] = core
    package = _cuda_package()
    if package is not None:
        setattr(package, "core", core)  # noqa: B010 (vars() would run a lazy package)
