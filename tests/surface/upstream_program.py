"""A two-rank program in nccl4py 0.7.0's own terms. It prints its results as JSON.

Arguments: the rank, the unique id in hexadecimal, torch's device, and optionally a folder with
NVIDIA's nccl4py in it, to be used in place of ours.
"""

import json
import sys
import types

import torch

rank, unique_id, device, *upstream = int(sys.argv[1]), *sys.argv[2:]
if upstream:
    # Theirs is a namespace package, which loses to ours wherever it stands on the path.
    sys.path.insert(0, upstream[0])
    sys.modules["nccl"] = types.ModuleType("nccl")
    sys.modules["nccl"].__path__ = [f"{upstream[0]}/nccl"]

import nccl.core as nc  # noqa: E402
from nccl.bindings import nccl as bindings  # noqa: E402

results = {}


def record(name, tensor):
    if tensor.is_cuda:
        torch.cuda.synchronize()
    results[name] = tensor.double().tolist()


def sample(dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return (torch.rand(6, generator=generator) * 9 + 1).to(dtype).to(device)


def zeros(count, dtype=torch.float32):
    return torch.zeros(count, dtype=dtype, device=device)


send = sample()
config = nc.NCCLConfig(min_ctas=1, max_ctas=2)
comm = nc.Communicator.init(2, rank, nc.UniqueId.from_bytes(bytes.fromhex(unique_id)), config)
results["place"] = [comm.rank, comm.nranks, int(comm.get_async_error())]
results["library"] = str(nc.get_version().libnccl.version)

for dtype in (torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.double):
    for op in nc.NcclRedOp:
        buffer = sample(dtype)
        comm.allreduce(buffer, buffer, op)
        record(f"allreduce {dtype} {op.name}", buffer)

for name, count, arguments in [
    ("reduce", 6, [nc.SUM, 1]),
    ("broadcast", 6, [1]),
    ("allgather", 12, []),
    ("reduce_scatter", 3, [nc.MAX]),
    ("alltoall", 6, []),
    ("gather", 12, [0]),
    ("scatter", 3, [1]),
]:
    getattr(comm, name)(send, recv := zeros(count), *arguments)
    record(name, recv)

recv = zeros(6)
with nc.group():
    comm.send(send, 1 - rank)
    comm.recv(recv, 1 - rank)
record("exchange", recv)

weighted = comm.create_pre_mul_sum(0.5 + rank, nc.FLOAT32)
registration = comm.register_buffer(recv)
comm.allreduce(send, recv, weighted)
record("weighted sum", recv)
results["registered bytes"] = registration.size

reversed_comm = comm.split(color=0, key=-rank)
reversed_comm.allgather(send, both := zeros(12))
record("allgather after split", both)

handle = bindings.Comm(comm.ptr)
bindings.all_reduce(
    send.data_ptr(), recv.data_ptr(), 6, bindings.DataType.Float32, bindings.RedOp.Min, handle, 0
)
record("bindings", recv)

try:
    comm.allgather(send, zeros(7))
except nc.NcclInvalid:
    results["short buffer"] = "refused"

reversed_comm.destroy()
comm.destroy()
results["closed"] = [comm.is_valid, weighted.is_valid, registration.is_valid]
print(json.dumps({"module": nc.__file__, "results": results}))
