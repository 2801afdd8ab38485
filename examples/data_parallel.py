"""Train a small model on a share of each batch, and get what one process gets from all of it.

python -m nccl run -n 2 examples/data_parallel.py
"""

import copy

import torch

import nccl.core as nccl


def train(model, inputs, targets, comm=None):
    for _ in range(20):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        if comm is not None:
            with nccl.group():
                for p in model.parameters():
                    comm.allreduce(p.grad, p.grad, nccl.AVG, stream=nccl.CURRENT_STREAM)
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad
    return torch.nn.utils.parameters_to_vector(model.parameters())


with nccl.Communicator.from_env() as comm:
    device = "cpu" if nccl.backend() == "host" else "cuda"
    torch.manual_seed(0)  # Every rank starts from the same model and data.
    layers = torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    model = torch.nn.Sequential(*layers).to(device)
    inputs = torch.randn(32 * comm.nranks, 4).to(device)
    targets = inputs.sin().sum(dim=1, keepdim=True)

    alone = train(copy.deepcopy(model), inputs, targets)
    share = slice(comm.rank, None, comm.nranks)
    together = train(model, inputs[share], targets[share], comm)

    torch.testing.assert_close(together, alone)
    if comm.rank == 0:
        print(f"{comm.nranks} ranks match one process")
