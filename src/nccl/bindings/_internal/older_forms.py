"""What programs for NVIDIA's nccl4py before 0.7 need of the bindings, by release.

Two more forms need no code of their own. In 0.1 and 0.2, `get_unique_id`, `comm_get_unique_id`,
`comm_query_properties` and `group_simulate_end` fill in a struct that they are given. The names of
those releases' version objects are in `nccl._versions`.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


# 0.1, 0.2 and AMD's fork: a handle is a real int.


@functools.cache
def int_class(handle_class: type) -> type:
    """A class whose objects are both ints and of `handle_class`."""
    members = {"__reduce__": lambda self: (int, (int(self),))}
    return type(handle_class.__name__, (int, handle_class), members)


# 0.3 and 0.4: as in C, a function stores a new handle at an address and returns the status.
# In 0.2, `dev_comm_create` stores its struct in that way.


def or_storing(storing: Callable[..., object]) -> Callable[[_Function], _Function]:
    """Have a function that returns a handle pass a call with one argument more to `storing`."""

    def decorate(returning: _Function) -> _Function:
        count = returning.__code__.co_argcount

        @functools.wraps(returning)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (storing if len(args) + len(kwargs) > count else returning)(*args, **kwargs)

        return cast(_Function, either)

    return decorate


class PointerBox:
    """A place for a handle, for the call forms that take an `address` to store it at."""

    def __init__(self, ptr: SupportsIndex = 0) -> None:
        self._slot = ctypes.c_void_p(operator.index(ptr))

    @property
    def ptr(self) -> int:
        """The handle's present value."""
        return self._slot.value or 0

    @ptr.setter
    def ptr(self, value: SupportsIndex) -> None:
        self._slot.value = operator.index(value)

    @property
    def address(self) -> int:
        """Where it is stored. Keep the box until the library has stored it."""
        return ctypes.addressof(self._slot)

    def __index__(self) -> int:
        return self.ptr

    __int__ = __index__

    def __bool__(self) -> bool:
        return bool(self.ptr)

    def __repr__(self) -> str:
        return f"<PointerBox ptr={self.ptr:#x}>"
