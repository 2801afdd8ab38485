"""An asyncio server whose requests each need a sum over the ranks, while one rank is late.

    python -m nccl run -n 2 examples/async_server.py

Rank 0 takes the requests and sends each to the other ranks, which follow in a plain loop.
"""

import asyncio
import time

import numpy as np

import nccl.core as nccl

REQUESTS, LATENESS = 16, 0.5


def own_part(comm: nccl.Communicator, request: int) -> np.ndarray:
    return np.full(4, float(request * (comm.rank + 1)))


async def answer(comm: nccl.Communicator, request: int) -> float:
    await asyncio.sleep(request % 5 / 1000)  # The requests arrive in any order.
    values = own_part(comm, request)
    # With no await between them, no other request's calls can come between these two.
    comm.submit(comm.broadcast_object, request)
    await comm.submit(comm.allreduce, values, values, nccl.SUM)
    return values[0]


async def serve(comm: nccl.Communicator) -> None:
    answers, ticks = asyncio.gather(*(answer(comm, n) for n in range(REQUESTS))), []
    while not answers.done():
        ticks.append(time.monotonic())
        await asyncio.sleep(0.005)
    assert answers.result() == [n * sum(range(comm.nranks + 1)) for n in range(REQUESTS)]
    await comm.submit(comm.broadcast_object, None)
    pause = max(np.diff(ticks), default=0)
    print(f"{REQUESTS} right sums; the loop ran {len(ticks)} times, {pause:.3f} s apart at most")


with nccl.Communicator.from_env() as comm:
    if comm.rank == 0:
        asyncio.run(serve(comm))
    else:
        time.sleep(LATENESS)
        while (request := comm.broadcast_object(None)) is not None:
            values = own_part(comm, request)
            comm.allreduce(values, values, nccl.SUM)
