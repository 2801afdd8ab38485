"""Send a state dict of mixed dtypes from a trainer (rank 0) to its workers.

python -m nccl run -n 3 examples/state_dict.py
"""

import torch

import nccl.core as nccl


def make_model(seed, device):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8).bfloat16(), torch.nn.BatchNorm1d(8))
    model[1](torch.randn(4, 8))  # Moves the float32 statistics and the int64 counter.
    model.register_buffer("mask", torch.rand(8) < 0.5)
    model.register_buffer("quantised", torch.randint(-999, 999, (8,), dtype=torch.int16))
    return model.to(device)


with nccl.Communicator.from_env() as comm:
    device = "cpu" if nccl.backend() == "host" else "cuda"
    state = make_model(comm.rank, device).state_dict()

    # A state dict shares its model's memory, so receiving into it updates the model.
    with nccl.group():
        for tensor in state.values():
            comm.broadcast(tensor, tensor, root=0)
    comm.synchronize()

    torch.testing.assert_close(state, make_model(0, device).state_dict(), rtol=0, atol=0)
    if comm.rank == comm.nranks - 1:
        dtypes = {tensor.dtype for tensor in state.values()}
        print(f"rank {comm.rank} has the trainer's {len(state)} tensors of {len(dtypes)} dtypes")
