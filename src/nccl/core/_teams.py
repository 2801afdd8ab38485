"""Asking the library for teams, and checking those that it is given: it checks none itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import SupportsIndex

from nccl import bindings
from nccl._errors import NCCLError, WrongType, WrongValue
from nccl._integers import integer, rank_or_raise
from nccl.bindings._internal import symbols
from nccl.core._handle.handle import CommHandle
from nccl.core.team import NCCLTeam


def ask(handle: CommHandle, function: Callable[..., bindings.Team], *arguments: int) -> NCCLTeam:
    struct = handle.holding(lambda comm: function(comm, *arguments))
    return NCCLTeam(struct.n_ranks, struct.rank, struct.stride)


def basic(handle: CommHandle, function: Callable[..., bindings.Team]) -> NCCLTeam:
    """A team that always has this rank in it, so that an empty one is the library's failure."""
    team = ask(handle, function)
    if not team.n_ranks:
        detail = f"{function.__name__}: the library could not set up its device API."
        status = bindings.Result.InvalidUsage
        raise handle.locate(NCCLError(status, detail, symbols.device_api_advice()))
    return team


def to_struct(handle: CommHandle, team: object) -> bindings.Team:
    if not isinstance(team, NCCLTeam):
        raise WrongType(f"a team must be an NCCLTeam, such as comm.team_lsa, not {team!r}.")
    struct = bindings.Team()
    struct.n_ranks = integer("team.n_ranks", team.n_ranks, 1, handle.nranks)
    struct.rank = rank_or_raise("team.rank", team.rank, struct.n_ranks)
    struct.stride = integer("team.stride", team.stride, 1)
    first = handle.rank - struct.rank * struct.stride
    last = first + (struct.n_ranks - 1) * struct.stride
    if first < 0 or last >= handle.nranks:
        raise WrongValue(
            f"{team} would span the ranks {first} to {last} of {handle.nranks}: pass a team that "
            "this rank got from this communicator."
        )
    return struct


def member(
    handle: CommHandle, team: object, name: str, rank: SupportsIndex
) -> tuple[bindings.Team, int]:
    """A team, and the argument `name` that numbers one of its members."""
    struct = to_struct(handle, team)
    return struct, rank_or_raise(name, rank, struct.n_ranks)
