"""A program in upstream's manner, with a Device, a stream and mem_alloc, with and without a GPU."""

import importlib.util

import pytest

from support.machine import on_gpu
from support.ranks import run_rank_scripts
from support.scripts import run_script

ON_HOST = {"NCCL4PY_BACKEND": "host", "NCCL4PY_CUDA_SHIM": None}
PROGRAM = """
import numpy as np
from nccl._hip_compat.cuda_core_shim import Buffer, Device, system

device = Device(rank % system.get_num_devices())
device.set_current()
assert device.name and device.compute_capability.major >= 0
assert device.to_system_device().memory_info.total > 2**20
stream, later = device.create_stream(), device.create_stream()
comm = nc.Communicator.init(nranks, rank, unique_id)
assert comm.device.device_id == device.device_id

values, result = np.arange(4, dtype=np.int8) * (rank + 1), np.zeros(8, np.int8)
send, gathered = nc.mem_alloc(4, device), device.allocate(8, stream=stream)
send.copy_from(Buffer.from_handle(values.ctypes.data, 4), stream=stream)
comm.allreduce(send, send, nc.SUM, stream=stream)
later.wait(stream.record())
comm.allgather(send, gathered, stream=later)
done = later.record()
done.sync()
gathered.copy_to(Buffer.from_handle(result.ctypes.data, 8), stream=later)
print(result.tolist(), done.is_done)

device.sync()
nc.mem_free(send)
comm.destroy()
stream.close()
"""


@pytest.mark.parametrize(
    "where", ["host", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.hip_python])]
)
def test_the_same_program_gives_the_same_result(where):
    if where == "gpu" and not importlib.util.find_spec("hip"):
        pytest.skip("hip-python is not installed")
    if where == "host" and on_gpu():
        pytest.skip("this process makes the unique id, and has a GPU library")
    source = PROGRAM if where == "gpu" else "sys.modules['hip'] = None" + PROGRAM
    outputs = run_rank_scripts(source, source, env=ON_HOST if where == "host" else None)
    assert [each.splitlines()[-1] for each in outputs] == ["[0, 3, 6, 9, 0, 3, 6, 9] True"] * 2


def test_each_rank_has_a_device_and_it_is_the_cpu():
    source = """
        import numpy as np, pytest, types
        import nccl.core as nc
        from nccl._hip_compat.cuda_core_shim import Buffer, Device, system

        assert system.get_num_devices() == 3
        Device(5).set_current()
        assert Device().device_id == nc.cuda.get_device_id() == 5
        with pytest.raises(ValueError, match="from 0 to 63"):
            Device(64)
        buffer = Buffer.allocate(3)
        assert np.from_dlpack(buffer).size == 3
        assert (buffer.device_id, buffer.is_host_accessible) == (-1, True)
        assert nc.mem_alloc(1).memory_resource.device is Device(5)
        stream = Device().create_stream()
        assert nc.cuda.get_event_ptr(stream.record()) > 0
        on_a_gpu = types.SimpleNamespace(is_host_accessible=False, deallocate=lambda *_, **__: None)
        with pytest.raises(BufferError, match="GPU memory"):
            buffer.copy_from(Buffer.from_handle(buffer.handle, 3, on_a_gpu), stream=stream)
        stream.close()
        with pytest.raises(RuntimeError, match="has been closed"):
            stream.sync()
        """
    run_script(source, env={**ON_HOST, "NCCL4PY_RANK": 0, "NCCL4PY_NRANKS": 3})


@pytest.mark.host
def test_unless_the_host_backend_was_asked_for_there_is_no_device():
    source = """
        import pytest
        import nccl.core as nc

        with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
            for owner in (comm, nc.mem_alloc(1).memory_resource):
                with pytest.raises(nc.NcclInvalid, match="no GPU"):
                    owner.device
        """
    run_script(source, env={"NCCL4PY_BACKEND": None})
