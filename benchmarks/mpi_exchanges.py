"""Each kind of exchange, written once for the host backend and once for mpi4py, with its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

import nccl.core as nccl

# A step's argument is its root, which goes round the ranks, so no root can run ahead of the others.
Step = Callable[[int], object]


class Exchange(NamedTuple):
    host: Step
    mpi: Step
    sent: np.ndarray
    received: np.ndarray
    expected: Any  # After a step whose root is 0; None where nothing arrives.
    only_root_sends: bool = False

    def on_new_input(self, step: Step, rank: int) -> Step:
        """`step`, after writing what it sends."""

        def write_and_step(root: int) -> None:
            if root == rank or not self.only_root_sends:
                self.sent.fill(rank + 1)
            step(root)

        return write_and_step


def exchanges(comm: nccl.Communicator, size: int) -> dict[str, Exchange]:
    """`size` is a rank's larger buffer in bytes, or more if it has to hold a block for each."""
    world, rank, nranks = MPI.COMM_WORLD, comm.rank, comm.nranks
    block, ranks = max(size // 4 // nranks, 2), np.arange(nranks)
    x, y = np.full(size // 4, rank + 1, np.float32), np.empty(size // 4, np.float32)
    whole_x, whole_y = np.resize(x, block * nranks), np.resize(y, block * nranks)
    part_x, part_y = whole_x[:block], whole_y[:block]
    counts, starts = [block] * nranks, (ranks * block).tolist()
    total, gathered = (ranks + 1).sum(), np.repeat(ranks + 1, block)
    after, before, partner = (rank + 1) % nranks, (rank - 1) % nranks, rank ^ 1

    def there_and_back(send: Callable[..., object], recv: Callable[..., object]) -> Step:
        if rank < partner:
            return lambda _: (send(x, partner), recv(y, partner))
        return lambda _: (recv(y, partner), send(x, partner))

    def grouped_ring(_: int) -> None:
        nccl.group_start()
        comm.send(x, after)
        comm.recv(y, before)
        nccl.group_end()

    def mpi_grouped_ring(_: int) -> None:
        MPI.Request.Waitall([world.Isend(x, after), world.Irecv(y, before)])

    return {
        "allreduce": Exchange(
            lambda _: comm.allreduce(x, y, nccl.SUM),
            lambda _: world.Allreduce(x, y, MPI.SUM),
            *(x, y, total),
        ),
        "reduce": Exchange(
            lambda root: comm.reduce(x, y, nccl.SUM, root),
            lambda root: world.Reduce(x, y, MPI.SUM, root),
            *(x, y, None if rank else total),
        ),
        "reduce_scatter": Exchange(
            lambda _: comm.reduce_scatter(whole_x, part_y, nccl.SUM),
            lambda _: world.Reduce_scatter_block(whole_x, part_y, MPI.SUM),
            *(whole_x, part_y, total),
        ),
        "broadcast": Exchange(
            lambda root: comm.broadcast(own := x if root == rank else y, own, root),
            lambda root: world.Bcast(x if root == rank else y, root),
            *(x, y, 1 if rank else None),
            only_root_sends=True,
        ),
        "allgather": Exchange(
            lambda _: comm.allgather(part_x, whole_y),
            lambda _: world.Allgather(part_x, whole_y),
            *(part_x, whole_y, gathered),
        ),
        "gather": Exchange(
            lambda root: comm.gather(part_x, whole_y, root),
            lambda root: world.Gather(part_x, whole_y, root),
            *(part_x, whole_y, None if rank else gathered),
        ),
        "scatter": Exchange(
            lambda root: comm.scatter(whole_x, part_y, root),
            lambda root: world.Scatter(whole_x, part_y, root),
            *(whole_x, part_y, 1),
            only_root_sends=True,
        ),
        "alltoall": Exchange(
            lambda _: comm.alltoall(whole_x, whole_y),
            lambda _: world.Alltoall(whole_x, whole_y),
            *(whole_x, whole_y, gathered),
        ),
        "alltoallv": Exchange(
            lambda _: comm.alltoallv(whole_x, whole_y, counts, counts),
            lambda _: world.Alltoallv([whole_x, (counts, starts)], [whole_y, (counts, starts)]),
            *(whole_x, whole_y, gathered),
        ),
        "ping_pong": Exchange(
            there_and_back(comm.send, comm.recv),
            there_and_back(world.Send, world.Recv),
            *(x, y, partner + 1),
        ),
        "ring": Exchange(
            lambda _: comm.sendrecv(x, after, y, before),
            lambda _: world.Sendrecv(x, after, 0, y, before),
            *(x, y, before + 1),
        ),
        "grouped_ring": Exchange(grouped_ring, mpi_grouped_ring, x, y, before + 1),
    }
