"""StridedMemoryView."""

import gc
import weakref

import numpy as np
import pytest

from nccl import _arrays, _runtime
from nccl._hip_compat.cuda_core_shim.utils import StridedMemoryView, args_viewable_as_strided_memory
from support import stand_in
from support.arrays import dtype_named
from support.producers import CUDA, ROCM, ROCM_HOST, CudaArrayInterface, DLPackProducer
from support.stand_in import gpu_array, on_stand_in


def test_a_host_array():
    array = np.zeros((4, 6), np.float32)[1:, ::2]
    view = StridedMemoryView(array, stream_ptr=-1)
    assert (view.ptr, view.shape, view.strides) == (array.ctypes.data, (3, 3), (6, 2))
    assert (view.dtype, view.device_id, view.exporting_obj is array) == (np.float32, -1, True)
    assert not view.is_device_accessible and not view.readonly


def test_a_view_keeps_its_array_alive_and_no_longer():
    array = np.zeros(3)
    alive, view = weakref.ref(array), StridedMemoryView(array, -1)
    del array
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


def test_an_empty_view():
    view = StridedMemoryView()
    assert (view.ptr, view.shape, view.dtype, view.exporting_obj) == (0, None, None, None)


@pytest.mark.parametrize("versioned", [True, False])
def test_rocm_memory_with_a_byte_offset(versioned):
    array = np.arange(8, dtype=np.int32)
    fields = {"device_type": ROCM, "device_id": 3, "byte_offset": 12, "shape": (5,)}
    view = StridedMemoryView(DLPackProducer(array, versioned=versioned, **fields), -1)
    assert (view.ptr, view.shape, view.device_id) == (array[3:].ctypes.data, (5,), 3)
    assert view.is_device_accessible


def test_the_read_only_flag():
    assert StridedMemoryView(DLPackProducer(np.zeros(2), flags=1), -1).readonly


@pytest.mark.parametrize(
    "name",
    [
        *("bool", "int16", "uint64", "float16", "complex64", "bfloat16"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    ],
)
def test_dtypes(name):
    dtype = dtype_named(name)
    assert StridedMemoryView(DLPackProducer(np.zeros(2, dtype)), -1).dtype == dtype


def test_a_dtype_that_numpy_lacks():
    view = StridedMemoryView(DLPackProducer(np.zeros(2, np.float32), lanes=4), -1)
    with pytest.raises(TypeError, match="4 lanes"):
        _ = view.dtype


@pytest.mark.parametrize(
    ("device_type", "asked"),
    [(ROCM, [-1, 0, 0, 0, 64]), (CUDA, [-1, 1, 1, 2, 64]), (ROCM_HOST, [None] * 5)],
)
def test_the_producer_gets_the_stream_in_its_own_numbering(device_type, asked):
    producer = DLPackProducer(np.zeros(2), device_type=device_type)
    for stream in (-1, 0, 1, 2, 64):
        StridedMemoryView(producer, stream)
    assert producer.streams == asked


@pytest.mark.parametrize(
    ("obj", "stream", "message"),
    [
        (np.zeros(2), None, "stream_ptr must be"),
        ([1, 2], -1, "list supports neither"),
        (DLPackProducer(np.zeros(2), device_type=7), -1, "device type 7"),
        (CudaArrayInterface(np.zeros(2), version=1), -1, "version 2 or later"),
        (CudaArrayInterface(np.zeros(2), mask=np.ones(2)), -1, "masked"),
        (CudaArrayInterface(np.zeros(2), strides=(12,)), -1, "whole elements"),
    ],
)
def test_what_cannot_be_viewed(obj, stream, message):
    with pytest.raises(BufferError, match=message):
        StridedMemoryView(obj, stream)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": (-1, -2)}, "its shape is"),
        ({"strides": (8, 8)}, "do not match its shape"),
        ({"shape": (2**61,)}, "out of range"),
    ],
)
def test_a_description_that_makes_no_sense(fields, message):
    with pytest.raises(ValueError, match=message):
        _arrays.read(CudaArrayInterface(np.zeros(2), **fields), "array", None)


def test_the_stride_of_an_axis_of_one_element_may_be_anything():
    found = _arrays.read(CudaArrayInterface(np.zeros((1, 2)), strides=(3, 8)), "array", None)
    assert found.strides[1] == 1


def test_the_arrays_own_dtype_names_what_the_interface_cannot():
    array = CudaArrayInterface(np.zeros(2, np.uint16), typestr="|V2")
    array.dtype = dtype_named("bfloat16")
    assert _arrays.read(array, "array", None).dtype.name == "bfloat16"


@pytest.mark.parametrize("version", [2, 3])
@on_stand_in()
def test_the_cuda_array_interface(version):
    array = gpu_array(np.zeros((2, 6), np.int16), device=1)[:, ::3]
    view = StridedMemoryView(CudaArrayInterface(array, version=version), 0)
    assert (view.ptr, view.shape, view.strides) == (array.ctypes.data, (2, 2), (6, 3))
    assert (view.dtype, view.device_id, view.is_device_accessible) == (np.int16, 1, True)
    empty = StridedMemoryView(CudaArrayInterface(np.zeros(0), data=(0, False)), 0)
    assert (empty.ptr, empty.shape, empty.device_id) == (0, (0,), 0)


@pytest.mark.parametrize("named", [1, 2, "own"])
@on_stand_in()
def test_the_consumer_waits_for_the_interfaces_stream(named):
    producer, consumer = stand_in.new_stream() if named == "own" else 0, stand_in.new_stream()
    array = CudaArrayInterface(gpu_array([1.0]), stream=producer or named)
    with stand_in.stuck(producer):
        StridedMemoryView(array, -1)
        assert _runtime.stream_done(consumer)
        StridedMemoryView(array, consumer)
        assert not _runtime.stream_done(consumer)


def test_chosen_arguments_become_viewable():
    @args_viewable_as_strided_memory((1,))
    def describe(label, array, *, stream):
        return label, array.view(stream).shape, array.obj

    array = np.zeros((2, 3))
    label, shape, original = describe("x", array, stream=-1)
    assert (label, shape, describe.__name__) == ("x", (2, 3), "describe") and original is array
