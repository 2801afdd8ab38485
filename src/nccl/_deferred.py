"""Names and modules that many programs never use, and that are imported when one does."""

from __future__ import annotations

import sys
from importlib import import_module


def defer(module: str, *tables: dict[str, str]) -> None:
    """Give a module the names in `tables`: by source module, names with spaces between.

    The module imports them under TYPE_CHECKING too, for the checkers. It stays a plain module,
    which is what pickle and cloudpickle need.
    """
    namespace = vars(sys.modules[module])
    sources = [row for table in tables for row in table.items()]
    homes = {name: source for source, names in sources for name in names.split()}

    def fetch(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home = import_module(homes[name])
        is_submodule = homes[name].endswith(f".{name}") and not hasattr(home, name)
        namespace[name] = value = home if is_submodule else getattr(home, name)
        return value

    namespace["__getattr__"] = fetch
    namespace["__dir__"] = lambda: sorted({*namespace, *homes})


class LazyModule:
    """Takes the place of a module of ours, which is imported when a name in it is first read."""

    __slots__ = ("__dict__", "_source")

    def __init__(self, source: str) -> None:
        self._source = source

    def __getattr__(self, name: str) -> object:
        self.__dict__ = vars(module := import_module(self._source))  # later reads find it there
        return getattr(module, name)
