"""What programs really pass, for the type checkers to accept. It runs too, on one rank."""

import numpy as np

import nccl.core as nccl
from nccl import bindings
from nccl._hip_compat.cuda_core_shim import Device

zero, one = np.int64(0), np.int32(1)
counts = np.array([4])
send, recv = np.ones(4, np.float32), np.zeros(4, np.float32)

with nccl.Communicator.init(one, zero, nccl.get_unique_id(), timeout=np.float64(30)) as comm:
    rank: int = comm.rank
    device = Device(zero)
    stream = device.create_stream()
    comm.allreduce(send, recv, nccl.SUM, stream=stream)
    comm.allreduce(bytearray(4), memoryview(bytearray(4)), nccl.MAX, stream=np.uint64(0))
    comm.broadcast(send, recv, zero, stream=nccl.CURRENT_STREAM)
    comm.reduce(send, recv, nccl.SUM, root=zero)
    comm.gather(send, recv, zero)
    comm.scatter(send, recv, zero)
    with nccl.group():
        comm.send(send, zero)
        comm.recv(recv, zero)
    comm.alltoallv(send, recv, counts, [np.int64(4)], counts * 0, (0,))
    comm.allgatherv(send, recv, counts)
    comm.reduce_scatterv(send, recv, counts, nccl.SUM)
    with comm.create_pre_mul_sum(np.float32(0.5), nccl.FLOAT32) as halved:
        comm.allreduce(send, recv, halved)
    with comm.register_buffer(nccl.mem_alloc(np.int64(16), zero)) as registration:
        size: int = registration.size
    comm.split(zero, one, nccl.NCCLConfig(max_ctas=2)).destroy()
    comm.synchronize(stream, timeout=5)
    healthy: bool = comm.get_async_error() == nccl.Result.Success
    bindings.bcast(send.ctypes.data, send.size, nccl.FLOAT32, zero, comm.ptr, 0)

for each in nccl.Communicator.init_all([zero]):
    try:
        each.shrink(np.arange(1))
    except nccl.NCCLError as error:
        status: int = error.status
    except (nccl.NcclInvalid, nccl.PeerFailure, nccl.NotSupportedError):
        each.abort()
