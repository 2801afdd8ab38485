"""Makes ``import cuda.core`` give the HIP shim, without hiding anything that is installed.

Where no ``cuda.core`` is installed, placeholders go into ``sys.modules``. An installed one is
imported as usual, when someone asks for it, and the shim's few names are then laid over it.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader, find_spec, module_from_spec
from types import ModuleType

from nccl import _settings
from nccl._errors import WrongValue

TYPE_CHECKING = False  # this runs on every `import nccl`, which should not pay for typing
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_SHIM = "nccl._hip_compat.cuda_core_shim"
_POINTER_TYPES = ("DevicePointerT", "DevicePointerType")
_STREAM_TYPES = ("IsStreamT", "IsStreamType")
_TYPES = _POINTER_TYPES + _STREAM_TYPES

# Each module below cuda.core, parents first: the module of the shim behind it, and its names.
_PUBLIC = {
    "": ("", ("Buffer", "Device", "Event", "MemoryResource", "Stream", *_TYPES)),
    ".system": (".system", ("get_num_devices",)),
    ".typing": (".typing", _TYPES),
    ".utils": (".utils", ("StridedMemoryView", "args_viewable_as_strided_memory")),
}
# An installed package keeps these to itself, since its compiled modules take their types there.
_PRIVATE = {
    "._stream": ("", ("Stream", *_STREAM_TYPES)),
    "._memory": ("", ("Buffer", "MemoryResource", *_POINTER_TYPES)),
    "._memory._buffer": ("", ("Buffer", "MemoryResource", *_POINTER_TYPES)),
}
_MODULES = _PUBLIC | _PRIVATE
_CORE, _OLD_CORE = "cuda.core", "cuda.core.experimental"


def _import(name: str) -> ModuleType:
    """How a module is unpickled, so that the receiving process imports `nccl` first."""
    return import_module(name)


def _lay_over(module: ModuleType, name: str, suffix: str) -> None:
    """Give a module the shim's names. Its own code goes on seeing its own, in its globals."""
    source, names = _MODULES[suffix]
    assigned: dict[str, object] = {}

    def shown(attribute: str) -> property:
        def get(_: object) -> object:
            if attribute in assigned:
                return assigned[attribute]
            return getattr(import_module(_SHIM + source), attribute)

        return property(
            get,
            lambda _, value: assigned.update({attribute: value}),
            lambda _: assigned.__delitem__(attribute),
        )

    members: dict[str, object] = {attribute: shown(attribute) for attribute in names}
    members["__dir__"] = lambda self: sorted({*vars(self), *names})
    members["__reduce__"] = lambda _: (_import, (name,))
    module.__class__ = type("module", (type(module),), members)


def _stand_in(module: ModuleType, name: str, suffix: str, advice: str) -> None:
    """Make a module one that has the shim's names alone."""

    def refuse(attribute: str) -> object:
        raise AttributeError(
            f"module {name!r} has no attribute {attribute!r}: it is nccl4py's HIP shim, which "
            f"has only what nccl4py needs. {advice}"
        )

    vars(module).update(__doc__=f"nccl4py's HIP shim for {name}.", __getattr__=refuse)
    vars(module).update(__all__=list(_MODULES[suffix][1]))
    _lay_over(module, name, suffix)


class _Installed:
    """Imports the modules of an installed cuda.core, and supplies those that it lacks."""

    def __init__(self, loader: Any, suffix: str) -> None:
        self._loader, self._suffix = loader, suffix

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        suffix = name.removeprefix(_CORE).removeprefix(".experimental")
        if not name.startswith(_CORE) or suffix not in _MODULES:
            return None
        spec: Any = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        if spec.loader is None or suffix in _PUBLIC:
            spec.loader = cls(spec.loader, suffix)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader and self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        name, suffix = module.__name__, self._suffix
        if self._loader:
            module.__loader__ = module.__spec__.loader = self._loader
            try:
                self._loader.exec_module(module)
                _lay_over(module, name, suffix)
            except ImportError as error:
                _stand_in(module, name, suffix, f"The installed one does not import: {error}")
        elif name.startswith(_OLD_CORE):
            newer = import_module(_CORE + suffix)
            module.__getattr__ = lambda attribute: getattr(newer, attribute)
            _lay_over(module, name, suffix)
        else:
            _stand_in(module, name, suffix, "The installed cuda.core has no such module")
        if name == _CORE:
            _bind_children(module)


def _bind_children(core: ModuleType) -> None:
    for suffix in filter(None, _PUBLIC):
        setattr(core, suffix[1:], import_module(_CORE + suffix))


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


def _supply_all(cuda: ModuleSpec | None) -> None:
    """Put the shim in ``sys.modules``, under the real ``cuda`` package if there is one."""
    for suffix in _MODULES:
        name = _CORE + suffix
        module = module_from_spec(ModuleSpec(name, None, origin=_SHIM, is_package=True))
        _stand_in(module, name, suffix, "NVIDIA's cuda-core package has the rest")
        if suffix:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)
        sys.modules[name] = sys.modules[_OLD_CORE + suffix] = module
    core = sys.modules[_CORE]
    vars(core)["experimental"] = core
    if "cuda" not in sys.modules:
        if cuda is None:
            cuda = ModuleSpec("cuda", None)
            cuda.submodule_search_locations = _SearchPath()  # pyright: ignore[reportAttributeAccessIssue]
        elif cuda.submodule_search_locations is None:  # a plain module has the name
            return
        package = sys.modules["cuda"] = module_from_spec(cuda)
        if cuda.has_location and cuda.loader:  # its __init__.py runs when someone uses it
            LazyLoader(cuda.loader).exec_module(package)
    setattr(sys.modules["cuda"], "core", core)  # noqa: B010 (vars() would run a lazy package)


def register() -> None:
    """Make ``cuda.core`` have a `Device` that works here, unless NCCL4PY_CUDA_SHIM is 0."""
    with suppress(WrongValue):  # refused with the other settings, since an import should not fail
        if not _settings.cuda_shim():
            return
    imported = _CORE in sys.modules
    if not imported:
        cuda = (
            getattr(sys.modules["cuda"], "__spec__", None)
            if "cuda" in sys.modules
            else find_spec("cuda")
        )
        core = cuda and PathFinder.find_spec(_CORE, list(cuda.submodule_search_locations or ()))
        if not (core and core.loader):
            _supply_all(cuda)
            return
    elif f"{_CORE}._version" not in sys.modules:
        return  # not NVIDIA's: the program chose it, and it may well drive this GPU

    from nccl._library import places

    if places.only_nvidia_gpus():
        return  # the installed one works, and other libraries need its Device
    sys.meta_path.insert(0, _Installed)  # pyright: ignore[reportArgumentType]
    if imported:
        for suffix in _PUBLIC:
            for name in (_CORE + suffix, _OLD_CORE + suffix):
                if isinstance(module := sys.modules.get(name), ModuleType):
                    _lay_over(module, name, suffix)
        _bind_children(sys.modules[_CORE])
