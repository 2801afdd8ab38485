"""Python's numbers as `allreduce_scalar` sends and combines them."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

from nccl._errors import NcclInvalid, RanksDiffer, WrongType, WrongValue
from nccl.core.typing import AVG, MAX, MIN, PROD, SUM, NcclRedOp

# The op, the index of the type, and the value.
SLOT = struct.Struct("<BB22s")
_TYPES = (bool, int, float, complex)
_PARTS = struct.Struct("<dd6x")
_COMBINE: dict[int, Callable[[Any, Any], Any]] = {
    SUM: operator.add,
    AVG: operator.add,
    PROD: operator.mul,
    MAX: lambda a, b: a if a > b or a != a else b,  # a NaN wins
    MIN: lambda a, b: a if a < b or a != a else b,
}


def packed(value: Any, op: NcclRedOp) -> bytes:
    if not isinstance(op, int) or op not in _COMBINE:
        raise WrongType(f"op is {op!r}: pass nccl.core.SUM, PROD, MAX, MIN or AVG.")
    if hasattr(value, "item") and all(extent == 1 for extent in getattr(value, "shape", ())):
        value = value.item()
    kind = next((kind for kind in _TYPES if issubclass(type(value), kind)), None)
    if kind is None:
        raise WrongType(
            f"value is a {type(value).__name__}: pass a number or an array of one element, or use "
            "allreduce for arrays and allgather_object for other objects."
        )
    if kind is complex and op in (MAX, MIN):
        raise NcclInvalid("op has no meaning for a complex value: use SUM, PROD or AVG.")
    if kind in (float, complex):
        return SLOT.pack(op, _TYPES.index(kind), _PARTS.pack(value.real, value.imag))
    if abs(value := operator.index(value)) >> 175:
        raise WrongValue("value has more than 175 bits: use allgather_object.")
    return SLOT.pack(op, _TYPES.index(kind), value.to_bytes(_PARTS.size, "little", signed=True))


def combined(slots: bytes) -> Any:
    """The ranks' values in their order, by Python's own arithmetic."""
    ops, values = [], []
    for op, index, content in SLOT.iter_unpack(slots):
        if (kind := _TYPES[index]) in (float, complex):
            real, imaginary = _PARTS.unpack(content)
            values.append(real if kind is float else complex(real, imaginary))
        else:
            values.append(kind(int.from_bytes(content, "little", signed=True)))
        ops.append(NcclRedOp(op))
    for rank, op in enumerate(ops):
        if op != ops[0]:
            raise RanksDiffer(
                f"the ranks differ on allreduce_scalar: rank 0 has the op {ops[0].name.upper()}, "
                f"and rank {rank} has {op.name.upper()}. Pass the same op on every rank."
            )
    total = functools.reduce(_COMBINE[ops[0]], values)
    return total / len(values) if ops[0] == AVG else total
