"""Reach other ranks' memory from a program's own kernels, on the GPUs of one machine.

NCCL_CUMEM_ENABLE=1 python -m nccl run -n 2 examples/device_api/main.py

It needs Triton, and nvcc or hipcc with the library's headers. It has not been run with hipcc.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

import nccl.core as nccl

COUNT = 1024


@triton.jit
def sum_windows(table, total, nranks: tl.constexpr, count: tl.constexpr):
    places = tl.arange(0, count)
    running = tl.zeros([count], tl.float32)
    for peer in tl.static_range(nranks):
        window = tl.load(table + peer).to(tl.pointer_type(tl.float32))
        running += tl.load(window + places)
    tl.store(total + places, running)


def compile_barrier_kernel():
    """A kernel must be compiled with the headers of the library that is loaded."""
    include = nccl.get_lib_path().resolve().parent.parent / "include"
    if torch.version.hip:
        compiler = ["hipcc", "-fPIC", f"-I{include}/rccl"]
    else:
        compiler = ["nvcc", "-arch=native", "-Xcompiler=-fPIC", "--expt-relaxed-constexpr"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("barrier.cu"), f"{folder}/barrier.so"
        flags = ["-std=c++17", "-shared", f"-I{include}", "-o", built]
        subprocess.run([*compiler, *flags, source], check=True)
        launch = ctypes.CDLL(built).launch
    launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    return launch


if not nccl.supports("device_api"):
    sys.exit("the loaded library has no device API")

with nccl.Communicator.from_env() as comm:
    if comm.team_lsa.n_ranks < comm.nranks:
        sys.exit("these ranks cannot all address each other's memory")
    values = nccl.torch.empty(COUNT, dtype=torch.float32).fill_(comm.rank + 1)
    window = comm.register_window(values, nccl.WindowFlag.COLL_SYMMETRIC)

    if nccl.supports("peer_pointers"):
        table, total = window.peer_table(), torch.empty_like(values)
        torch.cuda.synchronize()
        comm.barrier()  # Every rank has filled its window.
        sum_windows[(1,)](table, total, comm.nranks, COUNT)
        print(f"rank {comm.rank} summed the windows: {total.unique().tolist()}")

    # The kernel's first barrier also waits for the other ranks' sums.
    dev_comm = comm.create_dev_comm(nccl.NCCLDevCommRequirements(lsa_barrier_count=1))
    launch = compile_barrier_kernel()
    launch(dev_comm.ptr, window.handle, COUNT, torch.cuda.current_stream().cuda_stream)
    print(f"rank {comm.rank} has after the barrier: {values.unique().tolist()}")
