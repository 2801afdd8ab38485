"""Route tokens to experts, one on each rank, and back: an all-to-all with uneven counts.

python -m nccl run -n 3 examples/expert_routing.py
"""

import torch

import nccl.core as nccl

WIDTH = 8

with nccl.Communicator.from_env() as comm:
    device = "cpu" if nccl.backend() == "host" else "cuda"
    torch.manual_seed(comm.rank)
    tokens = torch.randn(10, WIDTH, device=device)
    experts = torch.randint(comm.nranks, (len(tokens),), device=device)
    order = experts.argsort()

    # Each expert first learns how many tokens each rank has for it.
    to_expert = torch.bincount(experts, minlength=comm.nranks)
    from_rank = torch.empty_like(to_expert)
    comm.alltoall(to_expert, from_rank)
    sent, received = (to_expert * WIDTH).tolist(), (from_rank * WIDTH).tolist()  # In elements.

    outbox = tokens[order]
    inbox = tokens.new_empty(int(from_rank.sum()), WIDTH)
    comm.alltoallv(outbox, inbox, sent, received)
    inbox *= comm.rank + 1  # This rank's expert.
    comm.alltoallv(inbox, outbox, received, sent)
    result = torch.empty_like(tokens)
    result[order] = outbox

    torch.testing.assert_close(result, tokens * (experts[:, None] + 1))
    if comm.rank == 0:
        print(f"{len(result)} tokens came back from {comm.nranks} experts")
