"""The work behind the methods that make a communicator.

Each function checks its arguments and returns a `Plan`. Nothing has reached the library by then.
"""

from __future__ import annotations

import ctypes
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, SupportsIndex, TypeVar

from nccl import _backend, _faults, _pages, _runtime, _settings, bindings
from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl._integers import integer
from nccl._waiting import resolve_timeout
from nccl.bindings._internal import calls, symbols
from nccl.core._engine.engine import CommunicatorBase
from nccl.core._engine.states import State
from nccl.core._handle import stopping
from nccl.core._handle.blocking import BlockingCall
from nccl.core._handle.handle import CommHandle, job_rank, open_handles
from nccl.core._handle.timeouts import checked_timeout
from nccl.core.config import NCCLConfig, check_config, communicator_struct
from nccl.core.constants import NCCL_SPLIT_NOCOLOR, CommShrinkFlag
from nccl.core.cuda import get_device_id
from nccl.core.utils import UniqueId, get_unique_id

_Communicator = TypeVar("_Communicator", bound=CommunicatorBase)

_LONGEST_NAME = 64
#: For the `from_*` constructors, so that a job that lacks a rank does not hold its GPUs for ever.
JOINING_SECONDS = 1800.0


class Options(NamedTuple):
    """What every way of making a communicator takes."""

    config: NCCLConfig | None
    timeout: float | None  # for making it
    call_timeout: float | None  # for each of its calls


class Plan(NamedTuple):
    """A new handle, and the call that will have the library fill it in."""

    handle: CommHandle
    call: BlockingCall


def _id_bytes(unique_id: object) -> list[bytes]:
    ids = list(unique_id) if isinstance(unique_id, (list, tuple)) else [unique_id]
    if not ids or not all(isinstance(each, UniqueId) for each in ids):
        raise WrongType(
            "unique_id must be a UniqueId, or a list of them, from get_unique_id(); "
            "UniqueId.from_bytes() rebuilds one from bytes."
        )
    contents = [bytes(each) for each in ids if isinstance(each, UniqueId)]
    if not all(map(any, contents)) and not os.environ.get("NCCL_COMM_ID"):
        raise NcclInvalid("unique_id is empty: pass the one that a rank got from get_unique_id().")
    return contents


def _shortened(name: str) -> str:
    """A child's name, which grows with each generation, with a checksum in place of its middle."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:16]}~{zlib.crc32(ascii(name).encode()):08x}~{name[-16:]}"


def _plan(
    kind: str,
    awaited: str,
    function: Callable[[int, int, Any], object],
    options: Options,
    comm_id: str,
    nranks: int,
    parent: CommHandle | None = None,
    device: int | None = None,
) -> Plan:
    """Plan to call `function(parent's ncclComm_t, address for the new one, ncclConfig_t)`.

    `comm_id` must be the same on all ranks, since hang dumps are matched by it. `nranks` is the
    most ranks that it can have.
    """
    config, timeout = options.config, options.timeout
    call_timeout = checked_timeout("call_timeout", options.call_timeout)
    seconds = parent.timeout if parent and timeout is None else resolve_timeout(timeout)
    struct, blocking = None, parent.blocking if parent else True
    if config is not None:
        struct = communicator_struct(config)
        blocking = config.blocking is None or bool(config.blocking)
    forced = _settings.forced_blocking()
    handle = CommHandle.pending(_shortened(comm_id), blocking if forced is None else forced, parent)
    if config and config.comm_name:
        handle.name = config.comm_name
    elif parent:
        handle.name = _shortened(parent.name + comm_id.removeprefix(parent.id))
    if device is None:
        device = parent.device if parent else _backend.get().current_device()
    handle.device = device
    seating, in_job = handle.seating, parent.seating.about.job_rank if parent else job_rank()
    seating.publish(job_rank=parent.rank if parent and in_job is None else in_job)
    seating.seats = nranks
    # Other code may have made children of a lent parent, which would then not be numbered alike.
    if parent and parent.seating.key and not parent.lent:
        seating.key = _pages.key_for(parent.seating.key, comm_id.removeprefix(parent.id))
        handle.lookout.link = parent.lookout.link
    if device >= 0:
        stopping.refuse_if_gpu_is_held(device)
    if call_timeout:
        handle.timekeeper.set_timeout(call_timeout)
    # The library keeps a pointer to the config's name, which a child with no config inherits.
    handle.kept = [*(parent.kept[:1] if parent and config is None else [struct]), function]

    def create(parent_ptr: int) -> None:
        function(parent_ptr, handle.ptr_address, struct)

    return Plan(handle, BlockingCall(kind, awaited, create, seconds, handle=parent, child=handle))


def init(
    nranks: SupportsIndex,
    rank: SupportsIndex,
    unique_id: object,
    options: Options,
    device: int | None = None,
) -> Plan:
    size = integer("nranks", nranks, 1)
    own = integer("rank", rank, 0, size - 1)
    ids = _id_bytes(unique_id)
    joined = b"".join(ids)
    # Further ids only spread the load, so a library without the scalable call can use the first.
    scalable = len(ids) > 1 and symbols.find("ncclCommInitRankScalable")
    symbols.need("ncclCommInitRankConfig")

    def join(_: int, slot: int, struct: Any) -> None:
        # Never ncclCommInitRank, which frees the communicator as it fails, under our abort.
        struct = struct or bindings.Config()
        if scalable:
            calls.comm_init_rank_scalable(slot, size, own, len(ids), joined, struct)
        else:
            calls.comm_init_rank_config(slot, size, ids[0], own, struct)

    awaited = f"all {size} ranks to join in init (this is rank {own})"
    key = _pages.key_for(joined, "" if any(joined) else os.environ["NCCL_COMM_ID"])
    plan = _plan("init", awaited, join, options, key[:8], size, device=device)
    plan.handle.rank, plan.handle.nranks, plan.handle.seating.key = own, size, key
    return plan


def device_list(devices: object) -> list[int]:
    on_host = not _backend.get().on_gpu
    if devices is None:
        devices = 1 if on_host else _runtime.device_count()
        if not devices:
            raise NcclInvalid("there is no GPU to use: run `python -m nccl doctor`.")
    if hasattr(devices, "__index__") and not hasattr(devices, "__len__"):
        chosen = list(range(integer("devices", devices, 0, 2**16)))
    elif isinstance(devices, (list, tuple, range)):
        chosen = [get_device_id(device) for device in devices]
    else:
        raise WrongType(f"devices must be None, a count or a list, not {type(devices).__name__}.")
    if len(set(chosen)) < len(chosen):
        raise WrongValue(f"devices names a GPU twice ({chosen}): each rank needs its own.")
    if on_host:
        return [-1] * len(chosen)
    if _runtime.available() and max(chosen, default=-1) >= (count := _runtime.device_count()):
        raise WrongValue(f"devices names GPU {max(chosen)}, but this process sees {count}.")
    return chosen


@dataclass
class Maker(Generic[_Communicator]):
    """What `nccl._launch` needs in order to make a communicator for a `from_*` constructor."""

    init: Callable[..., _Communicator]
    config: NCCLConfig | None
    timeout: float | None
    call_timeout: float | None

    def __post_init__(self) -> None:
        if self.timeout is None and not _settings.has_default_timeout():
            self.timeout = JOINING_SECONDS

    def check_arguments(self) -> None:
        checked_timeout("call_timeout", self.call_timeout)
        check_config(self.config)

    def new_id(self) -> bytes:
        return bytes(get_unique_id())

    def make(
        self,
        nranks: int,
        rank: int,
        local_rank: int,
        root: tuple[int, object] | None,
        unique_id: bytes,
        seconds: float,
    ) -> _Communicator:
        known = UniqueId.from_bytes(unique_id)
        comm = self.init(
            nranks, rank, known, self.config, timeout=seconds, call_timeout=self.call_timeout
        )
        comm._handle.local_rank, comm._handle.all_ours = local_rank, True
        # With that variable all communicators have one id, which would mix up their beats.
        if root is not None and not os.environ.get("NCCL_COMM_ID"):
            comm._handle.lookout.link_to_other_machines(unique_id, *root)
        return comm


def split(
    parent: CommHandle, color: SupportsIndex | None, key: SupportsIndex, options: Options
) -> Plan:
    symbols.need("ncclCommSplit")
    part = NCCL_SPLIT_NOCOLOR if color is None else integer("color", color, -1)
    order = integer("key", key)
    if parent.device >= 0:
        _check_msccl(parent)
    handle, call = _plan(
        "split",
        f"all {parent.nranks} ranks to call split ({parent.title})",
        lambda comm, slot, struct: calls.comm_split(comm, part, order, slot, struct),
        options,
        f"{parent.id}/{parent.children['split']}.{part}",
        parent.nranks,
        parent,
    )
    if part == NCCL_SPLIT_NOCOLOR:
        handle.disown("is null, as split was given no colour")
        call = BlockingCall("split", call.awaited, call.function, call.seconds, handle=parent)

    _count_child(parent, "split", call)
    return Plan(handle, call)


def _count_child(parent: CommHandle, way: str, call: BlockingCall) -> None:
    def uncount() -> None:  # the ranks that made no such call would number later ones lower
        parent.children[way] -= 1

    parent.children[way] += 1
    call.undo = uncount


def _check_msccl(parent: CommHandle) -> None:
    fault = _faults.SPLIT_WITH_MSCCL
    if fault.applies(parent.device) and _faults.parameter("RCCL_MSCCL_ENABLE", 1):
        # It serves only communicators with eight GPUs of a machine, unless it is forced.
        fewest = 2 if _faults.parameter("RCCL_MSCCL_FORCE_ENABLE", 0) else 8
        if sum(handle.id == parent.id for handle in open_handles()) >= fewest:
            raise fault.refusal("Set RCCL_MSCCL_ENABLE=0 on every rank, before the program starts.")


def shrink(
    parent: CommHandle,
    exclude_ranks: Iterable[SupportsIndex] | None,
    flag: CommShrinkFlag,
    options: Options,
) -> Plan:
    symbols.need("ncclCommShrink")
    flags = integer("flag", flag, 0, 1)
    given = () if exclude_ranks is None else exclude_ranks
    if not hasattr(given, "__iter__"):
        raise WrongType(f"exclude_ranks must be a list of ranks, not {given!r}.")
    ranks = sorted({integer("exclude_ranks", rank, 0, parent.nranks - 1) for rank in given})
    if not ranks or parent.rank in ranks:
        raise NcclInvalid(
            f"exclude_ranks is {ranks}: it must name at least one rank, and not this one "
            f"({parent.rank}), since excluded ranks do not call shrink."
        )
    stalled = parent.state is State.STALLED
    if stalled:
        flags = CommShrinkFlag.ABORT  # without it, shrink would wait for the call that is stuck
    stops_kernels = flags == CommShrinkFlag.ABORT and parent.device >= 0
    if stops_kernels:
        stopping.refuse_if_unstoppable(parent)

    def prepare() -> None:  # only once it is certain that the shrink will be made
        if stalled:
            parent.timekeeper.set_reported(True)
        if stops_kernels:
            parent.cut_short("shrink()")
            stopping.before_shrink(parent)

    way = _shortened(f"without-{'-'.join(map(str, ranks))}")
    excluded = (ctypes.c_int * len(ranks))(*ranks)
    plan = _plan(
        "shrink",
        f"all ranks but {ranks} to call shrink ({parent.title})",
        lambda comm, slot, struct: calls.comm_shrink(
            comm, excluded, len(ranks), slot, struct, flags
        ),
        options,
        f"{parent.id}/{way}" + (f".{parent.children[way]}" if parent.children[way] else ""),
        parent.nranks - len(ranks),
        parent,
    )
    _count_child(parent, way, plan.call)
    plan.call.prepare = prepare
    return plan


def grow(
    parent: CommHandle | None,
    nranks: SupportsIndex,
    unique_id: UniqueId | None,
    rank: SupportsIndex | None,
    options: Options,
) -> Plan:
    """For a member, which has a `parent`, or a newcomer, which has a `rank`."""
    symbols.need("ncclCommGrow")
    size = integer("nranks", nranks, parent.nranks + 1 if parent else 2)
    place = -1 if rank is None else integer("rank", rank, 0, size - 1)
    id_bytes = None if unique_id is None and parent else _id_bytes(unique_id)[0]
    plan = _plan(
        "grow",
        f"all {size} ranks to call grow",
        lambda comm, slot, struct: calls.comm_grow(comm, size, id_bytes, place, slot, struct),
        options,
        f"{parent.id}/grown.{parent.seating.about.grows}" if parent else "grown",
        size,
        parent,
    )
    handle, key = plan.handle, "" if id_bytes is None else _pages.key_for(id_bytes)
    handle.all_ours, handle.lookout.link = False, None  # nothing is known of the newcomers
    if parent:
        parent.seating.publish(grows=parent.seating.about.grows + 1, grown_key=key)

    def share_key() -> None:
        """Newcomers know only the unique id, and most members only the parent."""
        if found := key or (parent and parent.seating.key_of_grown(lambda: handle.closed)):
            handle.seating.publish(alias=handle.id if parent else "")
            handle.name = found[:8] if handle.name == handle.id else handle.name
            handle.id, handle.seating.key = found[:8], found

    plan.call.prepare = share_key
    return plan
