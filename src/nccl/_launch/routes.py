"""How the ranks that a launcher started reach each other."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import importlib.util
import os
import sys
from typing import Any

from nccl._errors import NcclInvalid
from nccl._launch import launchers, stores
from nccl._launch.channels import Channel, Deadline, Errands, FolderStore
from nccl._launch.launchers import FOLDER_VARIABLE, Placement
from nccl._launch.mpi import MpiChannel, import_mpi

# Without one of these there is no process manager, and starting MPI gives one rank or ends us.
_MPI_MANAGERS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_APINFO")
_USE_MPI = "Install mpi4py and start with mpirun or srun --mpi=pmix (or pmi2)"


def _obstacle_to_torch(placement: Placement) -> str | None:
    """What to do so that torchrun's store can be used: None if nothing, empty if there is none."""
    if placement.launcher is not launchers.TORCHRUN:
        return ""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        return f"Set {' and '.join(missing)} as torchrun does"
    return None if importlib.util.find_spec("torch") else "Install torch"


def _can_start_mpi(placement: Placement) -> bool:
    return placement.launcher is not launchers.RUN and any(n in os.environ for n in _MPI_MANAGERS)


def _no_way(placement: Placement, remedy: str) -> NcclInvalid:
    return NcclInvalid(
        f"this is {placement}, with no way to reach the others. "
        f"{remedy or _USE_MPI}, or set {FOLDER_VARIABLE} to a folder that all ranks share"
    )


def connect(placement: Placement, timeout: float | None, deadline: Deadline) -> Channel:
    """The first way to reach the other ranks: torchrun's store, mpi4py, or a shared folder."""
    _, rank, nranks = placement
    if (remedy := _obstacle_to_torch(placement)) is None:
        return stores.connect(_torchrun_store(placement, deadline), rank, nranks, deadline)
    if _can_start_mpi(placement):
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
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        _check_folder(folder, folder)
        # Jobs that share the folder at the same time must not answer each other.
        job = os.fsencode(launchers.job_name(placement))
        store = FolderStore(folder, job.hex() and hashlib.sha256(job).hexdigest()[:16])
        return stores.connect(store, rank, nranks, deadline)
    raise _no_way(placement, remedy)


def foresee(placement: Placement) -> str:
    """The way that `connect` will try first, found without starting or making anything."""
    if (remedy := _obstacle_to_torch(placement)) is None:
        return "torchrun's store at {}:{}".format(*_master())
    if _can_start_mpi(placement) and importlib.util.find_spec("mpi4py"):
        return "mpi4py"
    if folder := os.environ.get(FOLDER_VARIABLE):
        existing = os.path.abspath(folder)
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        _check_folder(folder, existing)
        return f"the folder {folder}"
    raise _no_way(placement, remedy)


def _check_folder(folder: str, path: str) -> None:
    if not (os.path.isdir(path) and os.access(path, os.R_OK | os.W_OK | os.X_OK)):
        raise NcclInvalid(
            f"{FOLDER_VARIABLE}={folder} must be a writable folder, or one that can be made"
        )


def running_torch_distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _master() -> tuple[str, int]:
    port = launchers.read_integer("MASTER_PORT") or 0
    if not 0 < port < 2**16:
        raise NcclInvalid(f"MASTER_PORT={port} must be from 1 to 65535")
    return os.environ["MASTER_ADDR"], port


# Kept for the life of the process: one of them may be the server that other ranks still use.
_tcp_stores: dict[tuple[str, int], Any] = {}


def _torchrun_store(placement: Placement, deadline: Deadline) -> Any:
    dist = running_torch_distributed()
    if dist and (dist.get_rank(), dist.get_world_size()) == placement[1:]:
        return dist.distributed_c10d._get_default_store()
    address, port = _master()
    if (address, port) not in _tcp_stores:
        dist = importlib.import_module("torch.distributed")
        agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        deadline.awaited = f"the store at {address}:{port} (MASTER_ADDR and MASTER_PORT)"
        with contextlib.closing(Errands()) as errands:
            _tcp_stores[address, port] = errands.call(
                lambda: dist.TCPStore(
                    address,
                    port,
                    is_master=placement.rank == 0 and not agent_serves,
                    timeout=datetime.timedelta(days=1),  # Our own deadline is the one that counts.
                    wait_for_workers=False,
                    multi_tenant=True,  # A later init_process_group() shares the server.
                ),
                deadline,
            )
    return _tcp_stores[address, port]
