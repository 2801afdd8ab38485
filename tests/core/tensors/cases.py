"""The calls that return a tensor, each with what it must give."""

import torch

import nccl.core as nc
from support.machine import on_gpu

SHAPE = (6, 2, 6)  # Two ranks can cut the first and the last axis, and so can three.


def device():
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu() else torch.device("cpu")


def values(seed, shape=SHAPE, dtype=torch.float64):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 10, shape, generator=generator).to(device(), dtype)


def splits(rank, nranks):
    """Each rank sends nothing to rank 0, one row to most others, and the rest to the last."""
    sent = [0, *[1] * (nranks - 2), SHAPE[0] - (nranks - 2)]
    return sent, [sent[rank]] * nranks


def uneven(xs, rank):
    return torch.cat([x.split(splits(rank, len(xs))[0])[rank] for x in xs])


# For each case, the call, and its result from all ranks' inputs.
CASES = {
    "allreduce": (nc.torch.allreduce, lambda xs, rank: sum(xs)),
    "allreduce AVG": (
        lambda comm, x: nc.torch.allreduce(comm, x, nc.AVG),
        lambda xs, rank: sum(xs) / len(xs),
    ),
    "allgather": (nc.torch.allgather, lambda xs, rank: torch.cat(xs)),
    "allgather -1": (
        lambda comm, x: nc.torch.allgather(comm, x, -1),
        lambda xs, rank: torch.cat(xs, -1),
    ),
    "reduce_scatter": (nc.torch.reduce_scatter, lambda xs, rank: sum(xs).chunk(len(xs))[rank]),
    "reduce_scatter AVG 2": (
        lambda comm, x: nc.torch.reduce_scatter(comm, x, nc.AVG, dim=2),
        lambda xs, rank: (sum(xs) / len(xs)).chunk(len(xs), 2)[rank],
    ),
    "alltoall": (
        nc.torch.alltoall,
        lambda xs, rank: torch.cat([x.chunk(len(xs))[rank] for x in xs]),
    ),
    "alltoall splits": (
        lambda comm, x: nc.torch.alltoall(comm, x, *splits(comm.rank, comm.nranks)),
        uneven,
    ),
    "broadcast": (lambda comm, x: nc.torch.broadcast(comm, x, 1), lambda xs, rank: xs[1]),
}


def expected(name, rank, nranks):
    """A case's result for `values(rank)`, a gradient for that result, and the input's gradient."""
    xs = [values(each).requires_grad_() for each in range(nranks)]
    results = [CASES[name][1](xs, each) for each in range(nranks)]
    weights = [values(10 + each, result.shape) for each, result in enumerate(results)]
    loss = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
    gradients = torch.autograd.grad(loss, xs, materialize_grads=True)
    return results[rank].detach(), weights[rank], gradients[rank]
