"""Diffuse heat on a periodic grid that is split by rows, trading edge rows at each step.

mpirun -np 2 python examples/halo_exchange.py
"""

import torch

import nccl.core as nccl

ROWS, COLUMNS, STEPS = 8, 16, 10


def diffuse(grid):
    return (grid.roll(1, 0) + grid.roll(-1, 0) + grid.roll(1, 1) + grid.roll(-1, 1)) / 4


with nccl.Communicator.from_env() as comm:
    device = "cpu" if nccl.backend() == "host" else "cuda"
    torch.manual_seed(0)
    whole = torch.rand(comm.nranks * ROWS, COLUMNS).to(device)  # Kept to check the result.
    mine = slice(comm.rank * ROWS, (comm.rank + 1) * ROWS)
    above, below = (comm.rank - 1) % comm.nranks, (comm.rank + 1) % comm.nranks

    grid = whole.new_zeros(ROWS + 2, COLUMNS)  # With a halo row at each end.
    grid[1:-1] = whole[mine]
    for _ in range(STEPS):
        with nccl.group():
            comm.send(grid[1], above)
            comm.recv(grid[-1], below)
            comm.send(grid[-2], below)
            comm.recv(grid[0], above)
        grid, whole = diffuse(grid), diffuse(whole)

    torch.testing.assert_close(grid[1:-1], whole[mine])
    if comm.rank == 0:
        print(f"{STEPS} steps on {comm.nranks} ranks match the whole grid")
