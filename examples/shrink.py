"""Carry on after a rank has died. Needs ROCm 7.1 or later, or the host backend.

python -m nccl run -n 3 examples/shrink.py

Not for mpirun, which ends the job when a rank dies.
The library does not say which rank died: a real job hears that from its scheduler or heartbeats.
"""

import os

import torch

import nccl.core as nccl


def count_ranks(comm):
    ones = torch.ones(1, device="cpu" if nccl.backend() == "host" else "cuda")
    comm.allreduce(ones, ones, nccl.SUM)
    comm.synchronize(timeout=60)
    return int(ones)


comm = nccl.Communicator.from_env()
if comm.nranks < 2:
    raise SystemExit("one rank has to survive: start two or more")
before = count_ranks(comm)

dead = comm.nranks - 1
if comm.rank == dead:
    os._exit(0)  # With no clean-up. Any other status would make the launcher end the job.

# ABORT first stops whatever still waits for the dead rank.
with comm.shrink([dead], flag=nccl.CommShrinkFlag.ABORT, timeout=60) as survivors:
    comm.abort()
    after = count_ranks(survivors)
    if survivors.rank == 0:
        print(f"{before} ranks before, {after} after")
