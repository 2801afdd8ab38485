"""From a launcher, a group or a store to a communicator."""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib.util
import math
import operator
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from nccl import _library, _waiting
from nccl._errors import NcclInvalid
from nccl._launch import launchers
from nccl._launch.channels import (
    Alone,
    Channel,
    Deadline,
    FolderStore,
    Message,
    PeerFailure,
    StoreChannel,
    describe_failure,
    raise_if_failure,
)
from nccl._launch.launchers import FOLDER_VARIABLE, Placement
from nccl._launch.mpi import MpiChannel, import_mpi
from nccl.core.config import NCCLConfig
from nccl.core.utils import UniqueId, get_unique_id

_CHECK_SECONDS = 0.25
_SECONDS_TO_REPORT_BAD_TIMEOUT = 5.0


def from_env(cls: Any, config: NCCLConfig | None, timeout: float | None) -> Any:
    placement = launchers.detect()
    if placement is None:
        return _join(cls, 0, 1, lambda _: Alone(), config, timeout)
    connect = functools.partial(_launcher_channel, placement, timeout)
    return _join(cls, placement.rank, placement.nranks, connect, config, timeout, placement)


def from_mpi(cls: Any, comm: Any, config: NCCLConfig | None, timeout: float | None) -> Any:
    mpi = import_mpi(timeout)
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Comm) or comm == mpi.COMM_NULL or comm.Is_inter():
        raise NcclInvalid(f"comm must be an mpi4py intracommunicator with this rank, not {comm!r}")
    return _join(cls, comm.rank, comm.size, functools.partial(MpiChannel, comm), config, timeout)


def from_torch(cls: Any, group: Any, config: NCCLConfig | None, timeout: float | None) -> Any:
    dist = _running_torch_distributed()
    if dist is None:
        raise NcclInvalid(
            "torch.distributed is not initialised: call torch.distributed.init_process_group() "
            "first, or use Communicator.from_env()"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise NcclInvalid(
            f"group must be a torch.distributed group that this rank belongs to, not {group!r}"
        )
    if dist.get_backend(group) == "mpi":
        raise NcclInvalid("a group on torch's MPI backend has no store: use from_mpi()")
    # Unlike the group's collectives, its store needs no GPU and can be left on a timeout.
    store = dist.distributed_c10d._get_process_group_store(group)
    return from_store(cls, store, dist.get_rank(group), dist.get_world_size(group), config, timeout)


def from_store(
    cls: Any, store: Any, rank: int, nranks: int, config: NCCLConfig | None, timeout: float | None
) -> Any:
    if not all(callable(getattr(store, name, None)) for name in ("set", "get")):
        raise NcclInvalid(
            f"store must have set(key, value) and get(key), which {type(store).__name__} lacks"
        )
    try:
        rank, nranks = operator.index(rank), operator.index(nranks)
    except TypeError:
        raise NcclInvalid(f"rank and nranks must be integers, not {rank!r}, {nranks!r}") from None
    if not 0 <= rank < nranks:
        raise NcclInvalid(f"rank={rank} is out of range: it must be from 0 to below {nranks=}")
    connect = functools.partial(StoreChannel, store, rank, nranks)
    return _join(cls, rank, nranks, connect, config, timeout)


def _join(
    cls: Any,
    rank: int,
    nranks: int,
    connect: Callable[[Deadline], Channel],
    config: NCCLConfig | None,
    timeout: float | None,
    placement: Placement | None = None,
) -> Any:
    """Prepare this rank, agree with the others on going ahead, and initialise."""
    seconds, own_error = _SECONDS_TO_REPORT_BAD_TIMEOUT, None
    try:
        seconds = _waiting.resolve_timeout(timeout)
        report = _prepare(rank, nranks, config, placement)
    except Exception as error:
        # This rank still takes part, or the others would never learn why it is missing.
        own_error, report = error, describe_failure(rank, error)
    deadline = Deadline(seconds)
    if own_error is not None:
        with contextlib.suppress(Exception):
            channel = connect(deadline) if nranks > 1 else Alone()
            with contextlib.closing(channel):
                channel.agree(report, _decide)
        raise own_error

    channel = connect(deadline) if nranks > 1 else Alone()
    with contextlib.closing(channel):
        with _announcing(channel, rank):
            verdict = channel.agree(report, _decide)
        raise_if_failure(verdict)
        if "refusal" in verdict:
            raise NcclInvalid(verdict["refusal"])
        with _announcing(channel, rank), _waiting.watching(_now_and_then(channel.check)):
            unique_id = UniqueId.from_bytes(bytes.fromhex(verdict["id"]))
            # None would bring back NCCL4PY_TIMEOUT, which timeout=inf has set aside.
            left = deadline.remaining() or math.inf
            return cls.init(nranks, rank, unique_id, config, timeout=left)


@contextlib.contextmanager
def _announcing(channel: Channel, rank: int) -> Iterator[None]:
    """Pass an error of this rank's own on to the others."""
    try:
        yield
    except PeerFailure:
        raise
    except BaseException as error:
        with contextlib.suppress(Exception):
            channel.announce(describe_failure(rank, error))
        raise


def _now_and_then(check: Callable[[], None]) -> Callable[[], None]:
    """`check`, thinned out so that thousands of waiting ranks do not flood one store."""
    due = time.monotonic() + _CHECK_SECONDS

    def thinned() -> None:
        nonlocal due
        if time.monotonic() >= due:
            check()
            due = time.monotonic() + _CHECK_SECONDS

    return thinned


def _prepare(
    rank: int, nranks: int, config: NCCLConfig | None, placement: Placement | None
) -> Message:
    """Do all that can fail on this rank alone, and describe the rank to the others."""
    if config is not None and not isinstance(config, NCCLConfig):
        raise NcclInvalid(f"config must be an NCCLConfig or None, not {type(config).__name__}")
    launchers.separate_nodes_if_asked()
    library = _library.load()
    if placement is not None:
        launchers.choose_gpu(placement)
    report: Message = {
        "nranks": nranks,
        "backend": library.backend,
        "host": os.uname().nodename,
        "boot": _boot_id(),
    }
    if rank == 0:
        # RCCL listens in the process that made the id, so it must be one that stays for init.
        report["id"] = bytes(get_unique_id()).hex()
    return report


def _boot_id() -> str:
    """Tells apart machines that have the same name."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def _decide(reports: list[Message]) -> Message:
    """The unique id if these ranks can form a communicator, or else why they cannot."""
    for report in reports:
        if "failure" in report:
            return report
    root = reports[0]
    for rank, report in enumerate(reports):
        if report["nranks"] != root["nranks"]:
            refusal = (
                f"the ranks disagree on their number: rank 0 says {root['nranks']} "
                f"and rank {rank} says {report['nranks']}"
            )
        elif report["backend"] != root["backend"]:
            refusal = (
                f"rank 0 on {root['host']} has the {root['backend']} backend and rank {rank} on "
                f"{report['host']} has {report['backend']}. Run `python -m nccl doctor` on both"
            )
        elif root["backend"] == "host" and any(report[k] != root[k] for k in ("host", "boot")):
            refusal = (
                f"the host backend cannot span more than one machine, and rank 0 is on "
                f"{root['host']} while rank {rank} is on {report['host']}. Keep the ranks on one "
                "machine, or use RCCL: `python -m nccl doctor` says why it was not chosen"
            )
        else:
            continue
        return {"refusal": refusal}
    return {"id": root["id"]}


def _launcher_channel(placement: Placement, timeout: float | None, deadline: Deadline) -> Channel:
    """The first way to reach the other ranks: torchrun's store, mpi4py, or a shared folder."""
    launcher, rank, nranks = placement
    remedy = ""
    if launcher is launchers.TORCHRUN:
        if missing := [name for name in launcher.job if not os.environ.get(name)]:
            remedy = f"Set {' and '.join(missing)} as torchrun does"
        elif importlib.util.find_spec("torch") is None:
            remedy = "Install torch"
        else:
            return StoreChannel(_torchrun_store(placement, deadline), rank, nranks, deadline)
    # Without a process manager to talk to, starting MPI gives one rank or ends the process.
    managed = any(name in os.environ for name in ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"))
    if launcher is not launchers.RUN and managed:
        try:
            world = import_mpi(timeout).COMM_WORLD
        except (ImportError, NcclInvalid) as error:
            remedy = remedy or str(error)
        else:
            if (world.rank, world.size) == (rank, nranks):
                return MpiChannel(world, deadline)
            remedy = remedy or (
                f"mpi4py sees rank {world.rank} of {world.size}, so it uses another MPI than the "
                "launcher: install an mpi4py that matches"
            )
    if folder := os.environ.get(FOLDER_VARIABLE):
        return StoreChannel(_folder_store(folder, launcher), rank, nranks, deadline)
    remedy = remedy or "Install mpi4py and start with mpirun or srun --mpi=pmix (or pmi2)"
    raise NcclInvalid(
        f"this is rank {rank} of {nranks} under {launcher.name}, with no way to reach the others. "
        f"{remedy}, or set {FOLDER_VARIABLE} to a folder that all ranks share"
    )


def _folder_store(folder: str, launcher: launchers.Launcher) -> FolderStore:
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError("no permission to write there")
    except OSError as error:
        raise NcclInvalid(
            f"{FOLDER_VARIABLE}={folder} must be a writable folder: {error}"
        ) from None
    if launcher is launchers.RUN:
        return FolderStore(folder)
    # Jobs that share the folder at the same time must not answer each other.
    job = "\n".join(os.environ.get(name, "") for name in launcher.job)
    return FolderStore(folder, f"{zlib.crc32(os.fsencode(job)):08x}")


def _running_torch_distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


# Kept for the life of the process: one of them may be the server that other ranks still use.
_tcp_stores: dict[tuple[str, int], Any] = {}


def _torchrun_store(placement: Placement, deadline: Deadline) -> Any:
    dist = _running_torch_distributed()
    if dist and (dist.get_rank(), dist.get_world_size()) == placement[1:]:
        return dist.distributed_c10d._get_default_store()
    address, port = os.environ["MASTER_ADDR"], launchers.read_integer("MASTER_PORT") or 0
    if not 0 < port < 2**16:
        raise NcclInvalid(f"MASTER_PORT={port} must be from 1 to 65535")
    if (address, port) not in _tcp_stores:
        dist = importlib.import_module("torch.distributed")
        agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        deadline.awaited = f"the store at {address}:{port} (MASTER_ADDR and MASTER_PORT)"
        _tcp_stores[address, port] = deadline.call(
            lambda: dist.TCPStore(
                address,
                port,
                is_master=placement.rank == 0 and not agent_serves,
                timeout=datetime.timedelta(days=1),  # Our own deadline is the one that counts.
                wait_for_workers=False,
                multi_tenant=True,  # A later init_process_group() shares the server.
            )
        )
    return _tcp_stores[address, port]
