"""The calls into the GPU runtime that need no hip-python, over the stand-in HIP."""

import ctypes
import pickle

import numpy as np
import pytest

from nccl import _library, _runtime
from nccl._errors import NotSupportedError
from support import stand_in
from support.stand_in import controls, gpu_array, needs_hip_python, on_stand_in


@pytest.mark.host
def test_the_host_backend_has_no_runtime():
    assert not _runtime.available()
    assert (_runtime.device_count(), _runtime.architecture(0)) == (0, "")
    with pytest.raises(NotSupportedError, match="no GPU runtime"):
        _runtime.get_device()


@on_stand_in()
def test_the_runtime_is_the_one_that_rccl_links():
    assert _library.load().backend == "rccl"
    assert _library.mapped("libamdhip64") == [_runtime.find().path]
    assert (_runtime.device_count(), _runtime.architecture(1)) == (2, "gfx942")
    _runtime.set_device(1)
    assert _runtime.get_device() == stand_in.current_device() == 1


@on_stand_in(STAND_IN_HIP_DEVICES="0")
def test_no_gpu_is_a_count_of_zero():
    assert _runtime.device_count() == 0
    assert controls().hipGetLastError() == 0


@on_stand_in()
def test_a_failure_raises_and_leaves_no_last_error():
    with pytest.raises(_runtime.HIPError, match="hipSetDevice failed with error 101") as caught:
        _runtime.set_device(2)
    assert pickle.loads(pickle.dumps(caught.value)).status == 101
    assert controls().hipGetLastError() == 0
    with pytest.raises(_runtime.HIPError, match="no GPU"):
        _runtime.set_device(2**32)


@on_stand_in()
def test_kinds_of_memory():
    kinds = {"hipMalloc": "device", "hipHostMalloc": "pinned", "hipMallocManaged": "managed"}
    for allocator, kind in kinds.items():
        array = gpu_array([1, 2, 3], device=1, allocator=allocator)
        assert _runtime.pointer_info(array[1:].ctypes.data) == (kind, 1)
    assert _runtime.pointer_info(np.zeros(3).ctypes.data) == ("pageable", -1)


@on_stand_in()
def test_memory_that_the_runtime_refuses_to_describe_is_pageable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAND_IN_HIP_STRICT", "1")
        assert _runtime.pointer_info(np.zeros(3).ctypes.data) == ("pageable", -1)
    assert controls().hipGetLastError() == 0


@on_stand_in()
def test_memory_round_trip():
    sent, back = np.arange(5), np.zeros(5, int)
    live, ptr = controls().standInLiveObjects(), _runtime.malloc(sent.nbytes)
    _runtime.memcpy(ptr, sent.ctypes.data, sent.nbytes)
    _runtime.memcpy(back.ctypes.data, ptr, sent.nbytes)
    _runtime.free(ptr)
    assert back.tolist() == sent.tolist()
    assert controls().standInLiveObjects() == live


@on_stand_in()
def test_ordering_makes_one_stream_wait_for_another():
    producer, consumer = stand_in.new_stream(), stand_in.new_stream()
    live = controls().standInLiveObjects()
    with stand_in.stuck(producer):
        assert _runtime.stream_done(consumer)
        _runtime.order_streams(producer, consumer)
        assert not _runtime.stream_done(consumer)
        assert controls().hipGetLastError() == 0
    assert _runtime.stream_done(consumer)
    assert controls().standInLiveObjects() == live


@on_stand_in()
def test_a_failed_stream_raises():
    stream = stand_in.new_stream()
    with stand_in.stuck(stream, 700), pytest.raises(_runtime.HIPError, match="error 700"):
        _runtime.stream_done(stream)


@pytest.mark.parametrize("default", [1, 2])
@on_stand_in()
def test_cudas_default_streams_become_the_null_stream(default):
    assert controls().hipStreamQuery(ctypes.c_void_p(default)) == 400
    consumer = stand_in.new_stream()
    with stand_in.stuck(0):
        _runtime.order_streams(default, consumer)
        assert not _runtime.stream_done(consumer)
        assert not _runtime.stream_done(default)


@needs_hip_python
@on_stand_in()
def test_layouts_and_constants_are_those_of_hip_python():
    from hip import hip

    properties = hip.hipDeviceProp_t()
    assert properties.c_sizeof() == _runtime._PROPERTIES_SIZE
    ctypes.memmove(int(properties) + _runtime._ARCHITECTURE_OFFSET, b"gfx0\0", 5)
    assert properties.gcnArchName in (b"gfx0", "gfx0")
    ctypes.memmove(int(properties) + _runtime._CAPABILITY_OFFSET, (ctypes.c_int * 2)(9, 4), 8)
    assert (properties.major, properties.minor) == (9, 4)

    ours = _runtime._PointerAttributes(type=3, device=7, is_managed=5)
    theirs = hip.hipPointerAttribute_t()
    ctypes.memmove(int(theirs), ctypes.addressof(ours), theirs.c_sizeof())
    assert (theirs.type.name, theirs.device, theirs.isManaged) == ("hipMemoryTypeManaged", 7, 5)

    names = {kind: hip.hipMemoryType(code).name for code, kind in _runtime._MEMORY_KINDS.items()}
    assert names == {
        "pageable": "hipMemoryTypeUnregistered",
        "pinned": "hipMemoryTypeHost",
        "managed": "hipMemoryTypeManaged",
    }
    assert hip.hipError_t(_runtime.INVALID_VALUE).name == "hipErrorInvalidValue"
    assert hip.hipError_t(_runtime.NO_DEVICE).name == "hipErrorNoDevice"
    assert hip.hipError_t(_runtime.NOT_READY).name == "hipErrorNotReady"
    assert hip.hipError_t(_runtime._NO_DRIVER).name == "hipErrorInsufficientDriver"
    assert hip.hipMemcpyKind(_runtime._MEMCPY_DEFAULT).name == "hipMemcpyDefault"
    assert hip.hipEventDisableTiming == _runtime.EVENT_DISABLE_TIMING
