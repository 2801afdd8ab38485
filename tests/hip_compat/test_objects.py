"""The shim's devices, streams, events and buffers, through real hip-python on the stand-in HIP."""

import copy
import gc
import os
import pickle
import signal
import threading
import types
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nccl._hip_compat.cuda_core_shim import Buffer, Device, Event, HIPError, Stream, system
from nccl.core import backend
from support import stand_in
from support.stand_in import ask, controls, current_device, needs_hip_python, on_stand_in, stuck


@needs_hip_python
@on_stand_in()
def test_there_is_one_device_for_each_thread_and_number():
    assert system.get_num_devices() == 2
    assert Device() is Device(0) is Device(np.int64(0)) is Device(Device(0))
    assert (Device(1).device_id, current_device()) == (1, 0)
    Device(1).set_current()
    assert Device() is Device(1) and current_device() == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(Device).result().device_id == 0
        other = pool.submit(Device, 1).result()
    assert other is not Device(1) and other == Device(1) != Device(0)
    assert pickle.loads(pickle.dumps(other)) is Device(1)


@needs_hip_python
@on_stand_in()
def test_a_device_describes_itself():
    device = Device(1)
    assert (device.name, device.uuid) == ("stand-in GPU", "GPU-000000000000abc1")
    assert device.compute_capability == (9, 4) and device.compute_capability.minor == 4
    memory = device.to_system_device().memory_info
    assert (memory.free, memory.used, memory.total, current_device()) == (1000, 3001, 4001, 0)


@needs_hip_python
@on_stand_in()
def test_a_copy_waits_for_its_stream():
    values, stream = np.arange(4, dtype=np.int8), Device().create_stream()
    buffer = Device(1).allocate(4)
    assert (buffer.device_id, current_device()) == (1, 0)
    source = Buffer.from_handle(values.ctypes.data, 4)
    with stuck(stream.handle, 700), pytest.raises(HIPError):
        buffer.copy_from(source, stream=stream)
    buffer.copy_from(source, stream=stream)
    duplicate = buffer.copy_to(stream=stream)
    assert stand_in.bytes_at(duplicate.handle, 4).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="sizes differ"):
        buffer.copy_to(Buffer.allocate(3), stream=stream)


@needs_hip_python
@on_stand_in()
def test_asking_for_the_host_backend_too_late_leaves_devices_on_the_gpu():
    assert backend() == "rccl"  # which chooses the library for good
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL4PY_BACKEND", "host")
        assert Device().name == "stand-in GPU"


@needs_hip_python
@on_stand_in()
def test_a_wrong_device_number_is_refused():
    for number in (-1, 2, 2**32):
        with pytest.raises(ValueError, match="device_id must be from 0"):
            Device(number)
    for thing in (True, 0.0, "0"):
        with pytest.raises(TypeError, match="device_id must be an integer"):
            Device(thing)


@needs_hip_python
@on_stand_in(STAND_IN_HIP_DEVICES="0")
def test_without_a_gpu_the_status_is_100():
    for call in (system.get_num_devices, Device, lambda: Device(0)):
        with pytest.raises(HIPError, match="has no GPU") as caught:
            call()
        assert caught.value.status == 100


@pytest.mark.parametrize("kind", [Stream, Event, Buffer])
def test_there_is_no_constructor(kind):
    with pytest.raises(RuntimeError, match="from_handle"):
        kind()


@needs_hip_python
@on_stand_in()
def test_streams_and_events_are_made_on_their_own_device():
    stream, event = Device(1).create_stream(), Device(1).create_event()
    assert (ask("Device", stream.handle), ask("Device", event.handle)) == (1, 1)
    assert stream.record(event) is event
    assert ask("Device", stream.record(kept := stream.record()).handle) == 1 and kept.is_done
    assert current_device() == 0
    assert stream.__cuda_stream__() == (0, stream.handle)
    assert Device(1).default_stream.handle == 0


@needs_hip_python
@on_stand_in()
def test_options():
    device = Device()
    for options, flags, priority in [
        (None, 1, 0),
        ({"nonblocking": False}, 0, 0),
        (types.SimpleNamespace(nonblocking=True, priority=-1), 1, -1),
    ]:
        stream = device.create_stream(options=options)
        assert (ask("Flags", stream.handle), ask("Priority", stream.handle)) == (flags, priority)
    untimed, timed = device.create_event(), device.create_event({"timing_enabled": True})
    assert (ask("Flags", untimed.handle), ask("Flags", timed.handle)) == (2, 0)
    with pytest.raises(TypeError, match="no option 'ipc_enabled'"):
        device.create_event({"ipc_enabled": True})
    with pytest.raises(ValueError, match="not both"):
        device.create_stream(device.default_stream, {})


@needs_hip_python
@pytest.mark.parametrize("factory", ["create_stream", "create_event"])
@on_stand_in()
def test_an_owned_handle_is_destroyed_once_and_a_borrowed_one_never(factory):
    gc.collect()
    live = controls().standInLiveObjects()
    owned = getattr(Device(), factory)()
    borrowed = type(owned).from_handle(owned.handle)
    borrowed.close()
    assert borrowed.handle == owned.handle != 0
    del borrowed
    assert controls().standInLiveObjects() == live + 1
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.copy(owned)
    owned.close()
    owned.close()
    assert (owned.handle, controls().standInLiveObjects()) == (0, live)
    with pytest.raises(RuntimeError, match="has been closed"):
        owned.sync()
    getattr(Device(), factory)()
    assert controls().standInLiveObjects() == live


@needs_hip_python
@on_stand_in()
def test_a_borrowed_stream_object_is_kept_alive():
    borrowed = Device().create_stream(Device().create_stream())
    gc.collect()
    borrowed.sync()  # the stand-in refuses a destroyed stream
    with pytest.raises(TypeError, match="not a stream"):
        Device().create_stream("stream")


@needs_hip_python
@pytest.mark.parametrize("waiter", ["stream", "event", "device", "later stream", "null stream"])
@on_stand_in()
def test_sync_waits_for_the_work_and_lets_other_threads_run(waiter):
    device = Device(1)
    stream = device.default_stream if waiter == "null stream" else device.create_stream()
    later = device.create_stream()
    later.wait(stream)
    waiters = {"event": stream.record(), "device": device, "later stream": later}
    device.set_current()
    with ThreadPoolExecutor(1) as pool:  # whose current device is 0
        with stuck(stream.handle):
            waiting = pool.submit(waiters.get(waiter, stream).sync)
            with pytest.raises(futures.TimeoutError):
                waiting.result(0.05)
        waiting.result(30)


@needs_hip_python
@on_stand_in()
def test_ctrl_c_ends_a_streams_sync():
    stream = Device().create_stream()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with stuck(stream.handle), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        stream.sync()


@needs_hip_python
@on_stand_in()
def test_sync_reports_a_failed_stream():
    stream = Device().create_stream()
    with stuck(stream.handle, 700), pytest.raises(HIPError) as caught:
        stream.sync()
    assert (caught.value.status, controls().hipGetLastError()) == (700, 0)


@needs_hip_python
@on_stand_in()
def test_hip_pythons_own_objects_are_taken_as_handles():
    from hip import hip

    from nccl.core.cuda import get_stream_ptr

    Device()
    _, stream = hip.hipStreamCreateWithPriority(0, 0)
    _, memory = hip.hipMalloc(16)
    assert Stream.from_handle(stream).handle == get_stream_ptr(stream) == int(stream)
    assert Buffer.from_handle(memory, 16).handle == int(memory)


@needs_hip_python
@on_stand_in()
def test_a_buffer_is_allocated_on_the_current_device():
    gc.collect()
    live = controls().standInLiveObjects()
    Device(1).set_current()
    buffer = Buffer.allocate(24)
    assert (buffer.size, buffer.device_id, buffer.__dlpack_device__()) == (24, 1, (10, 1))
    assert buffer.is_device_accessible and not buffer.is_host_accessible
    assert Buffer.from_handle(buffer.handle, 24).device_id == 1
    buffer.close()
    buffer.close()
    assert controls().standInLiveObjects() == live
    with pytest.raises(HIPError, match="hipMalloc failed with error 2"):
        Buffer.allocate(2**62)


@on_stand_in()
def test_a_borrowed_buffer_asks_the_runtime_where_it_is():
    for array, device_id, on_gpu, on_cpu, dlpack in [
        (stand_in.gpu_array([1], device=1), 1, True, False, (10, 1)),
        (stand_in.gpu_array([1], allocator="hipMallocManaged"), 0, True, True, (10, 0)),
        (stand_in.gpu_array([1], allocator="hipHostMalloc"), -1, True, True, (11, 0)),
        (np.ones(1), -1, False, True, (1, 0)),
    ]:
        buffer = Buffer.from_handle(array.ctypes.data, array.nbytes)
        assert (buffer.device_id, buffer.memory_resource) == (device_id, None)
        assert (buffer.is_device_accessible, buffer.is_host_accessible) == (on_gpu, on_cpu)
        assert buffer.__dlpack_device__() == dlpack
