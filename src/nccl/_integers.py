"""The one check of an integer argument."""

from __future__ import annotations

import operator
from typing import Any

from nccl._errors import WrongType, WrongValue

INT_MAX = 2**31 - 1
SIZE_MAX = 2**63 - 1


def integer(
    name: str, value: Any, low: int = -INT_MAX - 1, high: int = INT_MAX, *, bools: bool = True
) -> int:
    """`value` as an int from `low` to `high`. Anything with `__index__` will do."""
    if not bools and type(value).__name__ in ("bool", "bool_"):
        raise WrongType(f"{name} must be an integer, and must not be a bool.")
    try:
        number = operator.index(value)
    except TypeError:
        raise WrongType(f"{name} must be an integer, not {value!r}.") from None
    if not low <= number <= high:
        raise WrongValue(f"{name} is {number}, out of range: {name} must be from {low} to {high}.")
    return number


def rank_or_raise(name: str, value: Any, nranks: int) -> int:
    return integer(name, value, 0, nranks - 1)
