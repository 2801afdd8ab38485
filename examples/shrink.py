"""Carry on after a rank has died. Needs ROCm 7.1 or later, or the host backend.

python -m nccl run -n 3 examples/shrink.py

Not for mpirun, which ends the job when a rank dies.
The library does not say which rank died: a real job hears that from its scheduler or heartbeats.
"""

import os

import torch

import nccl.core as nccl

comm = nccl.Communicator.from_env(call_timeout=60)
if comm.nranks < 2:
    raise SystemExit("one rank has to survive: start two or more")
before, dead = comm.nranks, comm.nranks - 1
comm.gather_object("ready", root=dead)  # So no call is under way when that rank dies.
if comm.rank == dead:
    os._exit(0)  # With no clean-up. Any other status would make the launcher end the job.

# ABORT first stops whatever still waits for the dead rank.
with comm.shrink([dead], flag=nccl.CommShrinkFlag.ABORT, timeout=60) as survivors:
    comm.abort()
    ones = torch.ones(1, device="cpu" if nccl.backend() == "host" else "cuda")
    survivors.allreduce(ones, ones, nccl.SUM)
    survivors.synchronize()
    if survivors.rank == 0:
        print(f"{before} ranks before, {int(ones)} after")
