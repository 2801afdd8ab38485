"""What a program asks of a device communicator, and the linked structs that say it in C."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from nccl import bindings
from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl._integers import INT_MAX, integer, rank_or_raise
from nccl.bindings._internal import layouts, symbols
from nccl.bindings._internal.structs import Struct
from nccl.core import _teams
from nccl.core._device_handles import ResourceStruct
from nccl.core._handle.handle import CommHandle
from nccl.core.config import _Options, unknown_option
from nccl.core.team import NCCLTeam
from nccl.core.typing import NcclCftCap, NcclGinConnectionType, NcclGinType

_Multimem = dict[NCCLTeam, bindings.MultimemHandle]


@dataclass(frozen=True)
class TeamRequirement:
    """A team that kernels will use, and whether it needs a multicast mapping."""

    team: NCCLTeam
    multimem: bool = False


@dataclass(frozen=True)
class LsaBarrierRequirement:
    """`n_barriers` barriers for a team of LSA peers."""

    team: NCCLTeam
    n_barriers: int


@dataclass(frozen=True)
class GinBarrierRequirement:
    """`n_barriers` barriers for a team, over GPU-initiated networking."""

    team: NCCLTeam
    n_barriers: int


@dataclass(frozen=True)
class LLA2ARequirement:
    """Room for `n_blocks` low-latency all-to-alls of so many elements of so many bytes."""

    n_blocks: int
    max_elements: int
    max_element_size: int


@dataclass(kw_only=True)
class NCCLDevCommRequirements(_Options):
    """What `create_dev_comm` is to provide, named as in `ncclDevCommRequirements_t`.

    None is the library's default. Any other value is refused if the loaded library is too old for
    the option. `gin_custom_peers` is read only if `gin_connection_type` is `CUSTOM_ARRAY`.
    """

    _struct_type: ClassVar[type[Struct]] = bindings.DevCommRequirements

    lsa_multimem: bool | None = None
    barrier_count: int | None = None
    lsa_barrier_count: int | None = None
    rail_gin_barrier_count: int | None = None
    lsa_ll_a2a_block_count: int | None = None
    lsa_ll_a2a_slot_count: int | None = None
    gin_force_enable: bool | None = None
    gin_context_count: int | None = None
    gin_signal_count: int | None = None
    gin_counter_count: int | None = None
    gin_connection_type: NcclGinConnectionType | None = None
    gin_exclusive_contexts: bool | None = None
    gin_queue_depth: int | None = None
    gin_traffic_class: int | None = None
    world_gin_barrier_count: int | None = None
    gin_strong_signals_required: bool | None = None
    gin_va_signals_required: bool | None = None
    gin_custom_stride: int | None = None
    gin_custom_peers: Sequence[int] | None = None
    gin_type: NcclGinType | None = None
    cft_caps: NcclCftCap | None = None
    cft_barrier_count: int | None = None
    teams: Sequence[TeamRequirement] = ()
    resources: Sequence[LsaBarrierRequirement | GinBarrierRequirement | LLA2ARequirement] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is NCCLDevCommRequirements and not hasattr(type(self), name):
            raise unknown_option(type(self).__name__, name, [each.name for each in fields(self)])
        if value is not None and name.endswith(("_count", "_depth", "_stride")):
            integer(name, value, 0)
        super().__setattr__(name, value)

    @property
    def ptr(self) -> int:
        """The address of a struct that follows this object, for `nccl.bindings`."""
        if self.teams or self.resources or self.gin_custom_peers is not None:
            raise NcclInvalid(
                "ptr cannot show teams, resources or gin_custom_peers, which depend on the "
                "communicator: pass these requirements to create_dev_comm()."
            )
        if "_shown" not in self.__dict__:
            self.__dict__["_shown"] = self._to_struct()
        return self.__dict__["_shown"].ptr


def build(
    handle: CommHandle, requirements: NCCLDevCommRequirements | None
) -> tuple[bindings.DevCommRequirements, _Multimem, tuple[ResourceStruct, ...]]:
    """The checked struct, which keeps its lists alive, and the handles that it points to."""
    symbols.need("ncclDevCommCreate")
    if requirements is None:
        requirements = NCCLDevCommRequirements()
    if not isinstance(requirements, NCCLDevCommRequirements):
        raise WrongType(
            f"requirements must be NCCLDevCommRequirements or None, not {requirements!r}."
        )
    struct = requirements._to_struct()
    peers = requirements.gin_custom_peers
    if requirements.gin_connection_type == NcclGinConnectionType.CUSTOM_ARRAY and peers is not None:
        name = "gin_custom_peers"
        ranks = [rank_or_raise(name, peer, handle.nranks) for peer in _listed(name, peers)]
        struct.gin_custom_array = (ctypes.c_int * len(ranks))(*ranks) if ranks else None
        struct.gin_custom_array_count = len(ranks)
    layouts.refuse_too_new(struct)
    teams, multimem = _team_nodes(handle, _listed("teams", requirements.teams))
    resources = [_resource(handle, each) for each in _listed("resources", requirements.resources)]
    struct.team_requirements_list = _linked(teams)
    struct.resource_requirements_list = _linked([node for node, _ in resources])
    return struct, multimem, tuple(made for _, made in resources)


def _listed(name: str, items: object) -> list[Any]:
    if not isinstance(items, Iterable):
        raise WrongType(f"{name} must be a sequence, not {items!r}: put it in a list.")
    return list(items)


def _linked(nodes: Sequence[Any]) -> object:
    for node, following in itertools.pairwise(nodes):
        node.next = following
    return nodes[0] if nodes else None


def _team_nodes(
    handle: CommHandle, requests: list[Any]
) -> tuple[list[bindings.TeamRequirements], _Multimem]:
    nodes: dict[NCCLTeam, bindings.TeamRequirements] = {}
    multimem: _Multimem = {}
    for request in requests:
        if not isinstance(request, TeamRequirement):
            raise WrongType(f"teams must hold TeamRequirement, not {request!r}.")
        team = _teams.to_struct(handle, request.team)
        node = nodes.setdefault(request.team, bindings.TeamRequirements())
        node.team = team
        if request.multimem:
            node.multimem = True
            node.out_multimem_handle = multimem[request.team] = bindings.MultimemHandle()
    return list(nodes.values()), multimem


def _resource(
    handle: CommHandle, request: object
) -> tuple[bindings.DevResourceRequirements, ResourceStruct]:
    node = bindings.DevResourceRequirements()
    if isinstance(request, LLA2ARequirement):
        blocks, elements, size = (
            integer(each.name, getattr(request, each.name), 0) for each in fields(request)
        )
        # The library works its size out in an int: two 16-byte lines for each 8 bytes.
        _refuse_overflow(request, max(blocks, 1) * (1 + 2 * elements * ((size + 7) // 8)) * 16)
        slots, made = bindings.ll_a2a_calc_slots(elements, size), bindings.LLA2AHandle()
        bindings.ll_a2a_create_requirement(blocks, slots, made, node)
        return node, made
    if not isinstance(request, (LsaBarrierRequirement, GinBarrierRequirement)):
        raise WrongType(
            "resources must hold LsaBarrierRequirement, GinBarrierRequirement or "
            f"LLA2ARequirement, not {request!r}."
        )
    team = _teams.to_struct(handle, request.team)
    count = integer("n_barriers", request.n_barriers, 0)
    _refuse_overflow(request, count * (3 + team.n_ranks))
    if isinstance(request, LsaBarrierRequirement):
        lsa = bindings.LsaBarrierHandle()
        bindings.lsa_barrier_create_requirement(team, count, lsa, node)
        return node, lsa
    gin = bindings.GinBarrierHandle()
    handle.holding(
        lambda comm: bindings.gin_barrier_create_requirement(comm, team, count, gin, node)
    )
    return node, gin


def _refuse_overflow(request: object, size: int) -> None:
    if size > INT_MAX:
        raise WrongValue(f"{request} is more than the library can count: ask for less.")
