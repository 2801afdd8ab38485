"""An outside Cython module builds against the installed cynccl.pxd, with no vendor header."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import nccl
from support.compiler import compile_library
from support.scripts import run_script

MODULE = """
from libc.stdint cimport intptr_t
from nccl.bindings.cynccl cimport *

def version():
    cdef int code
    ncclGetVersion(&code)
    return code, ncclGetErrorString(ncclInvalidArgument).decode()

def alltoall(intptr_t send, intptr_t recv, size_t count, intptr_t comm):
    cdef ncclResult_t result
    with nogil:
        result = ncclAlltoAll(
            <void*>send, <void*>recv, count, ncclFloat32, <ncclComm_t>comm, <cudaStream_t>0)
    return result

def encrypt():
    with nogil:
        ncclSetEncryption(NULL)
"""

PROGRAM = """
import pytest, nccl.core as nc, outside
from nccl.bindings import get_version
from support.arrays import default_arrays

code, text = outside.version()  # The first call loads the library.
assert code == get_version() and text.startswith("invalid argument")

mem = default_arrays()
send, recv = mem.full(2, 5), mem.zeros(2)
with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
    assert outside.alltoall(mem.pointer(send), mem.pointer(recv), 2, comm.ptr) == 0
    assert mem.list(recv) == [5, 5]
if not nc.supports("encryption"):
    with pytest.raises(NotImplementedError, match="ncclSetEncryption"):
        outside.encrypt()
"""


@pytest.mark.slow
def test_outside_module_compiles_as_c_and_runs(tmp_path):
    pytest.importorskip("Cython")
    (tmp_path / "outside.pyx").write_text(MODULE)
    site = Path(nccl.__file__).parent.parent
    subprocess.run(
        [sys.executable, "-m", "cython", "-3", "-I", site, "outside.pyx"], cwd=tmp_path, check=True
    )
    compile_library(
        tmp_path / "outside.c", tmp_path / "outside.so", "-I", sysconfig.get_path("include")
    )
    run_script(PROGRAM, cwd=tmp_path)
