"""Start the ranks yourself and hand them the unique id, as Ray, Dask and other frameworks do.

python examples/actors.py
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import nccl.core as nccl

WORKERS = 2


def work(rank, unique_id):
    import torch  # Here, since the process that starts the workers has no need of it.

    device = "cpu"
    if nccl.backend() != "host":
        gpus = torch.cuda.device_count()
        if gpus < WORKERS:  # RCCL lets ranks share a GPU only if it takes them for separate nodes.
            os.environ["NCCL_HOSTID"] = f"worker-{rank}"
        device = f"cuda:{rank % gpus}"
        torch.cuda.set_device(device)

    with nccl.Communicator.init(WORKERS, rank, unique_id, timeout=120) as comm:
        values = torch.full((1,), rank + 1.0, device=device)
        comm.allreduce(values, values, nccl.SUM)
        comm.synchronize()
        return values.item()


if __name__ == "__main__":
    # An id makes one communicator, and the process that made it must live until all have joined.
    unique_id = nccl.get_unique_id()
    # Not "fork": a GPU runtime does not survive one.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        sums = list(pool.map(work, range(WORKERS), [unique_id] * WORKERS))
    print(f"each of {WORKERS} workers has the sum: {sums}")
