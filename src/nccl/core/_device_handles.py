"""What the device API gives a program to pass to its kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from nccl import bindings
from nccl._errors import WrongType

ResourceStruct: TypeAlias = (
    bindings.LsaBarrierHandle | bindings.GinBarrierHandle | bindings.LLA2AHandle
)


@dataclass(frozen=True, slots=True)
class CftLeInfo:
    """A place in a window as CFT names it: a logical endpoint, and an offset in that."""

    le_id: int
    le_offset: int


class _View:
    """A live view of a struct that the library fills in. `bytes` gives the struct, for a kernel."""

    _struct: Any
    _owner: Any  # the DevCommResource

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise WrongType(
            f"a {type(self).__name__} cannot be made by hand: request one from create_dev_comm()."
        )

    def __bytes__(self) -> bytes:
        return bytes(self._struct)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _View) and other._struct is self._struct

    def __hash__(self) -> int:
        return hash(self._struct.ptr)

    def __repr__(self) -> str:
        names = [name for name, each in vars(type(self)).items() if isinstance(each, property)]
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)}' for n in names)})"


class MultimemHandle(_View):
    """A team's multicast mapping, from `DevCommResource.multimem_handle`."""

    @property
    def mc_base_pointer(self) -> int:
        """The address at which the mapping begins."""
        return self._struct.mc_base_ptr


class LsaBarrierHandle(_View):
    """The barriers that an `LsaBarrierRequirement` asked for."""

    @property
    def buf_handle(self) -> int:
        """Their place among the device communicator's resources."""
        return self._struct.buf_handle

    @property
    def n_barriers(self) -> int:
        """How many there are."""
        return self._struct.n_barriers


class GinBarrierHandle(_View):
    """The barriers that a `GinBarrierRequirement` asked for."""

    @property
    def signal0(self) -> int:
        """The first of the signals that they use."""
        return self._struct.signal0


class LLA2AHandle(_View):
    """The slots that an `LLA2ARequirement` asked for."""

    @property
    def buf_handle(self) -> int:
        """Their place among the device communicator's resources."""
        return self._struct.buf_handle

    @property
    def n_slots(self) -> int:
        """How many each block has."""
        return self._struct.n_slots


_VIEWS = {getattr(bindings, each.__name__): each for each in _View.__subclasses__()}


def view(struct: ResourceStruct | bindings.MultimemHandle, owner: object) -> Any:
    made = object.__new__(_VIEWS[type(struct)])
    made._struct, made._owner = struct, owner
    return made
