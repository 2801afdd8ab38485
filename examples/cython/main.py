"""Hand a communicator to compiled code.

cythonize -i examples/cython/total.pyx
python -m nccl run -n 2 examples/cython/main.py
"""

import torch
import total

import nccl.core as nccl

with nccl.Communicator.from_env() as comm:
    device = "cpu" if nccl.backend() == "host" else "cuda"
    values = torch.full((4,), comm.rank + 1.0, device=device)
    total.sum_in_place(comm.ptr, values.data_ptr(), values.numel())
    comm.synchronize()
    if comm.rank == 0:
        print(f"sum from Cython: {values.tolist()}")
