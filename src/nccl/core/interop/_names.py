"""The names by which torch's graphs, which hold only plain values, refer to communicators."""

from __future__ import annotations

import ctypes
import itertools
import sys
import weakref
from typing import NamedTuple

from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl.core.communicator import Communicator
from nccl.core.interop import _dynamo

_AUTOMATIC = "#"
_by_name: weakref.WeakValueDictionary[str, Communicator] = weakref.WeakValueDictionary()
_by_communicator: weakref.WeakKeyDictionary[Communicator, str] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


class Named(NamedTuple):
    """What a graph knows of a communicator."""

    name: str
    nranks: int


def bind(comm: Communicator, name: str) -> None:
    if not isinstance(comm, Communicator):
        raise WrongType(f"bind takes a Communicator and then a name, not {type(comm).__name__}.")
    if not isinstance(name, str) or name.startswith(_AUTOMATIC):
        raise WrongValue(f"name is {name!r}: pass a string that does not begin with {_AUTOMATIC}.")
    other = _by_name.get(name)
    if other is not None and other is not comm:
        if other.is_valid:
            raise WrongValue(
                f"another communicator is bound to {name!r}: close it, or choose another name."
            )
        _by_communicator.pop(other, None)
    _by_name[name], _by_communicator[comm] = comm, name


def name_of(comm: Communicator) -> tuple[str, int]:
    """A communicator's name and size."""
    # torch.compile takes id() for a constant, and traces again for any other object. Its older
    # releases pass nothing but constants to a function that it calls while tracing.
    return _name_at(id(comm))


@_dynamo.run_while_tracing
def _name_at(address: int) -> tuple[str, int]:
    comm: Communicator = ctypes.cast(address, ctypes.py_object).value
    name = _by_communicator.get(comm)
    if name is None:
        # A number is the same in each run, so the compiler finds the graph in its cache.
        name = _by_communicator[comm] = f"{_AUTOMATIC}{next(_numbers)}"
    if name.startswith(_AUTOMATIC) and sys.modules["torch"].compiler.is_exporting():
        # In a process that loads the program, the number could be another communicator's.
        name = f"{name}-{comm._handle.id}-{comm.rank}"
    _by_name[name] = comm
    return name, comm.nranks


def find(name: str, nranks: int) -> Communicator:
    comm = _by_name.get(name)
    if comm is None:
        raise NcclInvalid(
            f"this graph's communicator, {name!r}, has been dropped or is another process's. Keep "
            "it for as long as the graph. For a saved program, call nccl.core.torch.bind(comm, "
            "name) with the same name before exporting it and before loading it."
        )
    if comm.nranks != nranks:
        raise NcclInvalid(
            f"this graph was made for {nranks} ranks, and its communicator now has {comm.nranks}: "
            "export it again, or call torch.compiler.reset()."
        )
    return comm
