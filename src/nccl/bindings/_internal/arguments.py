"""The arguments that may be an address or a Python object, and those that carry a result."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from typing import Any

from nccl.bindings._internal.declarations import UniqueId
from nccl.bindings._internal.native import address


def output(ctype: Any, call: Callable[[Any], object]) -> int:
    """What `call` stores through a pointer to a `ctype`."""
    slot = ctype()
    call(slot)
    return slot.value or 0


def is_address(value: object) -> bool:
    return hasattr(value, "__index__") and not hasattr(value, "__len__")


def checked_ids(ids: Any, count: int = 1) -> object:
    """Unique ids for the library to read, with their length checked where it is known."""
    size = count * UniqueId._dtype.itemsize
    if not address(ids):
        raise ValueError("the unique id must not be null")
    if not is_address(ids) and memoryview(ids).nbytes < size:
        raise ValueError(f"buffer length must be {size} bytes, not {memoryview(ids).nbytes}")
    return ids


def int_array(values: Any, count: int) -> object:
    """A C array of ints. It is a copy, since the library may sort it."""
    if values is None or is_address(values):
        return values
    if len(values) < count:
        raise ValueError(f"{count} values are needed, and {len(values)} were given")
    return (ctypes.c_int * len(values))(*map(operator.index, values))
