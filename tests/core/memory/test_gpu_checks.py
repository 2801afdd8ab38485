"""What core checks only on a GPU library, run with no GPU over the stand-ins for RCCL and HIP."""

import contextlib
import gc
import threading
from unittest import mock

import numpy as np
import pytest

import nccl.core
from nccl import _library, _runtime, bindings
from nccl._hip_compat.cuda_core_shim import Device
from nccl._waiting import wait_until
from nccl.core import SUM, Communicator, NCCLError, NcclInvalid
from nccl.core._engine import staging
from nccl.core._handle import teardown
from nccl.core._workarounds import fp8_sums
from support import mock_hip, reference, stand_in
from support.arrays import dtype_named
from support.producers import ROCM, ROCM_HOST, CudaArrayInterface, DLPackProducer
from support.ranks import run_threads
from support.stand_in import controls, gpu_array, needs_hip_python, on_stand_in


def one_rank(**keywords):
    return Communicator.init(1, 0, nccl.core.get_unique_id(), **keywords)


def as_rocm(array, **fields):
    return DLPackProducer(array, device_type=ROCM, **fields)


@pytest.mark.parametrize("versioned", [True, False])
@on_stand_in()
def test_dlpack_with_a_byte_offset(versioned):
    sent, received = gpu_array(np.arange(6.0)), gpu_array(np.zeros(6))
    with one_rank() as comm:
        comm.allreduce(
            as_rocm(sent, versioned=versioned, byte_offset=24, shape=(3,)),
            as_rocm(received, versioned=versioned, byte_offset=8, shape=(3,)),
            SUM,
        )
    assert received.tolist() == [0, 3, 4, 5, 0, 0]


@pytest.mark.parametrize("stream", [None, 0, 1, 2])
@on_stand_in()
def test_a_rocm_producer_is_never_given_stream_1_or_2(stream):
    producer = as_rocm(gpu_array([1.0]))
    with one_rank() as comm:
        comm.allreduce(producer, producer, SUM, stream=stream)
    assert producer.streams and not {1, 2} & set(producer.streams)


@pytest.mark.parametrize("entries", [{"version": 2}, {}, {"stream": 1}, {"stream": 2}], ids=str)
@on_stand_in()
def test_the_cuda_array_interface(entries):
    sent, received = gpu_array([1.0, 2.0]), gpu_array([0.0, 0.0])
    buffers = [CudaArrayInterface(array, **entries) for array in (sent, received)]
    stream = stand_in.new_stream()
    with one_rank() as comm, stand_in.stuck(0):
        comm.allreduce(*buffers, SUM, stream=stream)  # the stand-in HIP refuses handles 1 and 2
        assert _runtime.stream_done(stream) == ("stream" not in entries)
    assert received.tolist() == [1, 2]


@pytest.mark.parametrize("protocol", ["dlpack", "interface", "buffer"])
@on_stand_in()
def test_another_gpus_memory_is_refused(protocol):
    elsewhere = gpu_array(np.ones(4, np.int8), device=1)
    sendbuf = {
        "dlpack": as_rocm(elsewhere, device_id=1),
        "interface": CudaArrayInterface(elsewhere),
        "buffer": nccl.core.mem_alloc(4, device=1),
    }[protocol]
    received = gpu_array(np.zeros(4, np.int8))
    with one_rank() as comm, pytest.raises(NcclInvalid, match=r"sendbuf.*(GPU|device) 1"):
        comm.allreduce(sendbuf, as_rocm(received), SUM)
    assert not received.any()


def pageable(protocol, array):
    wrappers = {"numpy": np.asarray, "dlpack": DLPackProducer, "interface": CudaArrayInterface}
    return wrappers[protocol](array)


def calls_on_pageable_memory(protocol):
    """The kinds of memory that the library is given for two pageable arrays."""
    sent, received, seen = np.array([1.0, 2.0]), np.zeros(2), []

    class Spy:
        follows_streams = may_return_early = False
        needs_device, succeeds_early, datatypes, ops, kinds = False, [], [], [], ["allreduce"]

        def reroute(self, call):
            seen.extend([call.send, call.recv])

    with one_rank() as comm:
        comm._handle.observe(Spy(), None, None)
        comm.allreduce(pageable(protocol, sent), pageable(protocol, received), SUM)
        assert received.tolist() == [1, 2]
        return [_runtime.pointer_info(address)[0] for address in seen]


@pytest.mark.parametrize("protocol", ["numpy", "dlpack", "interface"])
@on_stand_in()
def test_pageable_memory_is_copied_through_the_gpu(protocol):
    assert calls_on_pageable_memory(protocol) == ["device"] * 2


@pytest.mark.parametrize("protocol", ["numpy", "dlpack", "interface"])
@on_stand_in(NCCL4PY_ALLOW_HOST_MEMORY="1")
def test_an_apu_can_be_given_pageable_memory_itself(protocol):
    assert calls_on_pageable_memory(protocol) == ["pageable"] * 2


@on_stand_in()
def test_every_call_takes_pageable_memory():
    unique_id = nccl.core.get_unique_id()

    def rank_main(rank):
        controls().hipSetDevice(rank)
        with Communicator.init(2, rank, unique_id, call_timeout=60) as comm:
            reference.check_host_buffers(comm)

    run_threads(2, rank_main)


@on_stand_in()
def test_pageable_memory_is_neither_captured_nor_registered():
    values, stream = np.ones(2), stand_in.new_stream()
    with one_rank() as comm:
        with mock_hip.capturing(stream), pytest.raises(NcclInvalid, match="graph cannot capture"):
            comm.allreduce(values, values, SUM, stream)
        with pytest.raises(NcclInvalid, match="buffer is in pageable"):
            comm.register_buffer(values)


@on_stand_in()
def test_a_call_on_pageable_memory_that_times_out_leaves_the_array_alone():
    received, stream = np.zeros(2), stand_in.new_stream(blocking=False)
    comm = one_rank(call_timeout=0.2)
    with stand_in.stuck(stream), pytest.raises(TimeoutError, match="host memory"):
        comm.allreduce(np.ones(2), received, SUM, stream)
    assert not received.any()


OWN_MEMORY = {
    "stage": lambda: (stage := staging.GpuStage(8, 0), stage.ptr),
    "scratch": lambda: (scratch := fp8_sums.Scratch(0), scratch.take(8, 0).address),
}


@pytest.mark.parametrize("kind", OWN_MEMORY)
@on_stand_in()
def test_collecting_our_gpu_memory_does_not_wait_for_a_stuck_gpu(kind):
    cycle = [OWN_MEMORY[kind]() for _ in range(3)]  # as the traceback of a timeout holds it
    addresses = [address for _, address in cycle]
    cycle.append(cycle)

    def allocated():
        return [_runtime.pointer_info(address)[0] for address in addresses].count("device")

    with stand_in.stuck(0):
        del cycle
        gc.collect()
        assert allocated() == 3
    assert wait_until(lambda: not allocated(), 60)


@pytest.mark.parametrize("calls", [1, 100])
@on_stand_in()
def test_a_call_on_another_stream_waits_for_the_last_one(calls):
    values, side = as_rocm(gpu_array([1.0])), stand_in.new_stream(blocking=False)
    with one_rank() as comm:
        with stand_in.stuck(0):
            for _ in range(calls):
                comm.allreduce(values, values, SUM)
            comm.allreduce(values, values, SUM, side)
            assert not _runtime.stream_done(side)
        comm.synchronize(side, timeout=60)


@pytest.mark.parametrize("finished", [False, True])
@on_stand_in(STAND_IN_RCCL_VERSION=22203)  # for which revoke does not wait until the stream is idle
def test_synchronize_raises_if_revoke_has_cut_a_call_short(finished):
    values = as_rocm(gpu_array([1.0]))
    with one_rank() as comm:
        with stand_in.stuck(0, 0 if finished else stand_in.BUSY):
            comm.allreduce(values, values, SUM)
            comm.revoke()
        with contextlib.nullcontext() if finished else pytest.raises(NCCLError, match="revoke"):
            comm.synchronize()
        assert comm.history()[-1].progress == ("finished" if finished else "failed")
        comm.split(0).destroy()


@on_stand_in()
def test_pinned_and_managed_memory_are_accepted():
    pinned = gpu_array([1.0, 2.0], device=1, allocator="hipHostMalloc")
    managed = gpu_array([0.0, 0.0], allocator="hipMallocManaged")
    with one_rank() as comm:
        for sendbuf in (pinned, DLPackProducer(pinned, device_type=ROCM_HOST)):
            managed[:] = 0
            comm.allreduce(sendbuf, CudaArrayInterface(managed), SUM)
            assert managed.tolist() == [1, 2]


def check_fp8(own_suffixes, other_suffixes, own_family):
    with one_rank() as comm:
        for suffix in own_suffixes + other_suffixes:
            dtype = dtype_named(f"float8_{suffix}")
            patterns = np.arange(256, dtype=np.uint8)
            sent, received = gpu_array(patterns.view(dtype)), gpu_array(np.zeros(256, dtype))
            if suffix in own_suffixes:
                comm.allreduce(as_rocm(sent[:64]), as_rocm(received[:64]), SUM)
                assert received[:64].tobytes() == patterns[:64].tobytes()
            else:
                with pytest.raises(NcclInvalid, match=own_family):
                    comm.allreduce(as_rocm(sent), as_rocm(received), SUM)
            comm.broadcast(as_rocm(sent), as_rocm(received), 0)
            assert received.tobytes() == patterns.tobytes()


FNUZ, OCP = ["e4m3fnuz", "e5m2fnuz"], ["e4m3fn", "e5m2"]


@on_stand_in()
def test_gfx942_reduces_only_fnuz_fp8():
    check_fp8(FNUZ, OCP, "FNUZ|fnuz")


@on_stand_in(STAND_IN_HIP_ARCHITECTURE="gfx950")
def test_gfx950_reduces_only_ocp_fp8():
    check_fp8(OCP, FNUZ, r"OCP|e4m3fn\b")


@pytest.mark.parametrize(
    ("gpu", "version", "own"),
    [
        ("gfx1201", 22005, FNUZ),
        ("gfx1201", 22203, FNUZ),
        ("gfx1201", 22606, OCP),
        ("gfx942", 22707, FNUZ),
        ("gfx90a", 22203, FNUZ),
        ("gfx90a", 22707, OCP),
        ("gfx1100", 22606, []),
    ],
)
@on_stand_in()
def test_the_fp8_encoding_depends_on_the_release_too(gpu, version, own):
    with (
        mock.patch.object(_runtime, "architecture", return_value=gpu),
        mock.patch.object(_library.load(), "version_code", version),
    ):
        check_fp8(own, [each for each in FNUZ + OCP if each not in own], gpu)


@pytest.mark.parametrize("timeout", [None, 60])
@on_stand_in()
def test_each_rank_gets_its_own_threads_device(timeout):
    unique_id = nccl.core.get_unique_id()

    def rank_main(rank):
        controls().hipSetDevice(1 - rank)
        values = gpu_array([rank + 1.0], device=1 - rank)
        with Communicator.init(2, rank, unique_id, timeout=timeout) as comm:
            buffer = as_rocm(values, device_id=1 - rank)
            comm.allreduce(buffer, buffer, SUM)
            return bindings.comm_cu_device(comm.ptr), stand_in.current_device(), values[0]

    assert run_threads(2, rank_main) == [(1, 1, 3), (0, 0, 3)]


@needs_hip_python
@on_stand_in()
def test_a_communicators_device():
    Device(1).set_current()
    with one_rank() as comm:
        Device(0).set_current()
        assert comm.device is Device(1)
        assert nccl.core.backend() == "rccl" and "device=1" in repr(comm)


@on_stand_in()
def test_synchronize_waits_for_the_stream():
    stream = stand_in.new_stream()
    with one_rank() as comm:
        waiter = threading.Thread(target=comm.synchronize, args=(stream,))
        with stand_in.stuck(stream):
            waiter.start()
            waiter.join(0.1)
            assert waiter.is_alive()
        waiter.join()
        assert comm.is_valid


@pytest.mark.parametrize("own_stream", [True, False])
@on_stand_in()
def test_synchronize_times_out_and_aborts(own_stream):
    stream = stand_in.new_stream() if own_stream else None
    comm = one_rank()
    with stand_in.stuck(stream or 0), pytest.raises(TimeoutError, match="stream"):
        comm.synchronize(stream, timeout=0.1)
    assert not comm.is_valid


@on_stand_in()
def test_synchronize_watches_the_null_stream_of_the_communicators_gpu():
    controls().hipSetDevice(1)
    comm = one_rank()
    with stand_in.stuck(0):
        controls().hipSetDevice(0)
        try:
            with pytest.raises(TimeoutError):
                comm.synchronize(timeout=0.1)
            assert stand_in.current_device() == 0
        finally:
            controls().hipSetDevice(1)  # so that the right null stream is let go


@on_stand_in()
def test_synchronize_reports_a_failed_stream():
    stream, comm = stand_in.new_stream(), one_rank()
    with stand_in.stuck(stream, 700), pytest.raises(RuntimeError, match="error 700"):
        comm.synchronize(stream, timeout=30)
    comm.abort()


@on_stand_in()
def test_a_loop_that_drops_communicators_does_not_outrun_their_teardown():
    handles = []
    with mock.patch.multiple(teardown, _DELAY_AFTER_DROP=600, ABORT_WAIT=60):
        for _ in range(30):
            handles.append(one_rank()._handle)
            assert sum(handle.state.name != "CLOSED" for handle in handles) <= 4
    one_rank().destroy()
    assert all(teardown.await_freed(handle, 60) for handle in handles)


@on_stand_in()
def test_dropped_communicators_that_are_stuck_do_not_keep_another_from_being_made():
    values, stream, handles = as_rocm(gpu_array([1.0])), stand_in.new_stream(), []
    with stand_in.stuck(stream), mock.patch.object(teardown, "ABORT_WAIT", 0.1):
        for _ in range(10):
            comm = one_rank()
            comm.allreduce(values, values, SUM, stream)
            handles.append(comm._handle)
            del comm
        assert not any(handle.closed for handle in handles)
    assert all(teardown.await_freed(handle, 60) for handle in handles)
