"""Sum a tensor over all ranks.

python -m nccl run -n 2 examples/allreduce.py
torchrun --nproc-per-node 2 examples/allreduce.py
mpirun -np 2 python examples/allreduce.py
"""

import torch

import nccl.core as nccl

with nccl.Communicator.from_env() as comm:
    device = "cpu" if nccl.backend() == "host" else "cuda"
    values = torch.full((4,), comm.rank + 1.0, device=device)
    comm.allreduce(values, values, nccl.SUM)
    comm.synchronize()
    if comm.rank == 0:
        print(f"sum over {comm.nranks} ranks: {values.tolist()}")
