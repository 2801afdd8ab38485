"""The shim and the runtime calls on a real GPU: through HIP, or on NVIDIA's through the bridge."""

import numpy as np
import pytest

import nccl.core
from nccl import _runtime
from nccl._hip_compat.cuda_core_shim import Buffer, Device, system
from nccl._hip_compat.cuda_core_shim.utils import StridedMemoryView
from nccl.core.cuda import get_device_id, get_stream_ptr
from support.producers import CudaArrayInterface
from support.ranks import run_ranks
from support.scripts import run_script
from support.stand_in import needs_hip_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def keep_busy(torch, stream):
    """Queue a few hundred milliseconds of work."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        torch.cuda._sleep(500_000_000)


def test_the_runtime_describes_real_memory(torch):
    tensor, pinned = torch.zeros(4, device="cuda"), torch.zeros(4).pin_memory()
    assert _runtime.device_count() == torch.cuda.device_count()
    assert _runtime.pointer_info(tensor[1:].data_ptr()) == ("device", 0)
    assert _runtime.pointer_info(pinned.data_ptr())[0] == "pinned"
    assert _runtime.pointer_info(np.zeros(4).ctypes.data) == ("pageable", -1)
    assert _runtime.architecture(0).startswith("gfx") == bool(torch.version.hip)
    with pytest.raises(_runtime.HIPError):
        _runtime.set_device(1000)
    assert (tensor + 1).sum().item() == 4  # torch would raise an error that we left behind


def test_the_runtime_is_found_without_a_framework():
    run_script(
        """
        import numpy as np
        from nccl import _runtime
        from nccl.core import mem_alloc
        sent, back, buffer = np.arange(4), np.zeros(4, int), mem_alloc(32)
        _runtime.memcpy(buffer.handle, sent.ctypes.data, 32)
        _runtime.memcpy(back.ctypes.data, buffer.handle, 32)
        assert back.tolist() == [0, 1, 2, 3]
        """
    )


def test_framework_streams_and_devices(torch):
    cupy = pytest.importorskip("cupy")
    of_torch, of_cupy = torch.cuda.Stream(), cupy.cuda.Stream()
    assert get_stream_ptr(of_torch) == of_torch.cuda_stream != 0
    assert get_stream_ptr(of_cupy) == of_cupy.ptr != 0
    assert get_stream_ptr(cupy.cuda.Stream.null) == 0
    assert get_device_id(cupy.cuda.Device(0)) == 0
    with torch.cuda.stream(of_torch):
        assert get_stream_ptr(torch.accelerator.current_stream()) == of_torch.cuda_stream


@needs_hip_python
def test_a_device_describes_itself_as_torch_does(torch):
    device, expected = Device(0), torch.cuda.get_device_properties(0)
    assert device.name == expected.name
    assert device.compute_capability == (expected.major, expected.minor)
    assert device.to_system_device().memory_info.total == torch.cuda.mem_get_info(0)[1]


@needs_hip_python
@pytest.mark.parametrize("waiter", ["stream", "event", "device", "later stream"])
def test_sync_waits_for_real_work(torch, waiter):
    assert system.get_num_devices() == torch.cuda.device_count()
    stream, later = Device().create_stream(), Device().create_stream()
    keep_busy(torch, stream)
    event = stream.record()
    later.wait(event)
    assert not event.is_done
    {"stream": stream, "event": event, "device": Device(), "later stream": later}[waiter].sync()
    assert event.is_done


@needs_hip_python
def test_torch_shares_a_shim_buffer(torch):
    buffer = Buffer.allocate(8)
    tensor = torch.from_dlpack(buffer)
    assert (tensor.data_ptr(), tensor.is_cuda) == (buffer.handle, True)
    tensor.fill_(5)
    assert torch.from_dlpack(Buffer.from_handle(buffer.handle, 4)).tolist() == [5] * 4


@needs_hip_python
def test_a_view_orders_streams(torch):
    tensor = torch.zeros(4, 6, device="cuda").t()
    for stream in (-1, 0):
        view = StridedMemoryView(tensor, stream)
        assert (view.ptr, view.strides, view.device_id) == (tensor.data_ptr(), (1, 6), 0)
    producer, consumer = Device().create_stream(), Device().create_stream()
    keep_busy(torch, producer)
    view = StridedMemoryView(CudaArrayInterface(tensor, stream=producer.handle), consumer.handle)
    assert (view.shape, view.strides, view.device_id) == ((6, 4), (1, 6), 0)
    assert not consumer.record().is_done
    consumer.sync()


@needs_hip_python
def test_two_ranks_reduce_on_a_shim_stream():
    def body(comm):
        stream, buffer = comm.device.create_stream(), nccl.core.mem_alloc(4, comm.device)
        values = np.full(4, comm.rank + 1, np.int8)
        _runtime.memcpy(buffer.handle, values.ctypes.data, 4)
        comm.allreduce(buffer, buffer, nccl.core.SUM, stream=stream)
        stream.sync()
        _runtime.memcpy(values.ctypes.data, buffer.handle, 4)
        return values.tolist()

    assert run_ranks(2, body) == [[3] * 4] * 2
