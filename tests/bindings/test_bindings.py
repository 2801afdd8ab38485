"""nccl.bindings, called as programs for nccl4py 0.2.0 and 0.7.0 call it."""

import contextlib
import ctypes
import gc
import pickle

import numpy as np
import pytest

import nccl.core as nc
from nccl._waiting import wait_until
from nccl.bindings import nccl as b
from nccl.bindings import rocm_extensions
from nccl.bindings._internal.utils import FunctionNotFoundError, NotSupportedError
from support.ranks import run_ranks, start_ranks

FLOAT, SUM = b.DataType.Float32, b.RedOp.Sum
STRUCTS = {
    "UniqueId": ("unique_id_dtype", 128),
    "Config": ("config_dtype", 120),
    "CollConfig": ("coll_config_dtype", 72),
    "SimInfo": ("sim_info_dtype", 24),
    "WaitSignalDesc": ("wait_signal_desc_dtype", 16),
    "CommProperties": ("comm_properties_dtype", 152),
    "EncryptionConfig": ("encryption_config_dtype", 32),
}


@contextlib.contextmanager
def failing(*statuses):
    with pytest.raises(b.NCCLError) as caught:
        yield
    assert caught.value.status in statuses


@pytest.mark.parametrize("style", ["integers", "objects"])
def test_every_collective(mem, style):
    def body(rank, nranks, unique_id):
        identifier, config = b.UniqueId.from_buffer(bytes(unique_id)), b.Config()
        if style == "integers":
            comm = int(b.comm_init_rank_config(nranks, identifier.ptr, rank, config.ptr))
        else:
            comm = b.comm_init_rank_config(nranks, identifier, rank, config)
        assert (b.comm_count(comm), b.comm_user_rank(comm)) == (2, rank)
        send = mem.array([1, 2] if rank == 0 else [10, 20], "float32")

        def result(function, *arguments):
            recv = mem.zeros(4)
            assert function(mem.pointer(send), mem.pointer(recv), *arguments, comm, 0) is None
            return mem.list(recv)

        def exchange(source, target, comm, stream):
            b.group_start()
            b.send(source, 2, FLOAT, 1 - rank, comm, stream)
            b.recv(target, 2, FLOAT, 1 - rank, comm, stream)
            b.group_end()

        results = [
            result(b.all_reduce, 2, FLOAT, SUM),
            result(b.reduce, 2, FLOAT, b.RedOp.Prod, 1),
            result(b.reduce_scatter, 1, 7, 0),
            result(b.broadcast, 2, FLOAT, 1),
            result(b.all_gather, 2, FLOAT),
            result(b.gather, 1, FLOAT, 0),
            result(b.scatter, 1, FLOAT, 0),
            result(b.allto_all, 1, FLOAT),
            result(exchange),
        ]
        b.bcast(buff=mem.pointer(send), count=2, datatype=FLOAT, root=0, comm=comm, stream=0)
        assert mem.list(send) == [1, 2]
        b.comm_finalize(comm)
        b.comm_destroy(comm)
        return [[value for value in values if value] for values in results]

    assert start_ranks(2, body) == [
        [[11, 22], [], [11], [10, 20], [1, 2, 10, 20], [1, 10], [1], [1, 10], [10, 20]],
        [[11, 22], [10, 40], [22], [10, 20], [1, 2, 10, 20], [], [2], [2, 20], [1, 2]],
    ]


def test_unique_id_is_returned_or_filled():
    returned, filled = b.get_unique_id(), b.UniqueId()
    b.get_unique_id(filled.ptr)
    assert isinstance(returned, b.UniqueId)
    assert len({bytes(returned), bytes(filled), bytes(128)}) == 3
    for identifier in (returned, filled.ptr):
        b.comm_destroy(b.comm_init_rank(1, identifier, 0))


def test_handle_serves_as_an_integer_and_as_an_object():
    comm = b.comm_init_rank(1, b.get_unique_id(), 0)
    assert isinstance(comm, b.Comm) and comm and not b.Comm()
    assert int(comm) == comm.handle == ctypes.c_void_p.from_address(comm.handle_ptr).value
    assert comm == comm.handle and comm != 0 and b.Comm() == 0
    assert f"{comm:#x}" == hex(comm) == hex(comm.handle)
    assert {comm: 1}[b.Comm(comm.handle)] == 1
    assert b.comm_count(b.Comm(comm.handle)) == 1
    b.comm_abort(comm)


def test_init_all_gives_a_sequence_of_handles():
    table = np.zeros(1, np.int32)
    for devices in ([0], table.ctypes.data, 0):
        (comm,) = b.comm_init_all(1, devices)
        assert b.comm_count(comm) == 1
        b.comm_destroy(comm)


@pytest.mark.needs("scalable_init")
def test_scalable_init_takes_the_ids_as_bytes():
    comm = b.comm_init_rank_scalable(1, 0, 1, bytearray(bytes(b.get_unique_id())), 0)
    assert b.comm_user_rank(comm) == 0
    b.comm_destroy(comm)


def test_handle_of_a_non_blocking_split_arrives_later(mem):
    def wait(comm):
        assert wait_until(lambda: b.comm_get_async_error(comm) != b.Result.InProgress, 60)
        assert b.comm_get_async_error(comm) == b.Result.Success

    def body(rank, nranks, unique_id):
        config = b.Config()
        config.blocking = 0
        parent = b.comm_init_rank_config(nranks, unique_id.ptr, rank, config)
        wait(parent)
        child = b.comm_split(parent, 0, -rank, 0)
        wait(parent)
        wait(child)
        child_rank = b.comm_user_rank(child)
        word = mem.zeros(1)  # The peer may still be finishing its half of the split.
        b.all_reduce(mem.pointer(word), mem.pointer(word), 1, FLOAT, SUM, parent, 0)
        wait(parent)
        mem.list(word)
        b.comm_abort(child)
        b.comm_abort(parent)
        return child_rank

    assert start_ranks(2, body) == [1, 0]


@pytest.mark.host
@pytest.mark.needs("shrink")
def test_shrink_takes_a_list_or_an_address():
    def body(comm):
        if comm.rank == 0:
            return None
        excluded = np.zeros(1, np.int32)
        smaller = b.comm_shrink(comm.ptr, [0] if comm.rank == 1 else excluded.ctypes.data, 1, 0, 0)
        rank = b.comm_user_rank(smaller)
        b.comm_destroy(smaller)
        return rank

    assert run_ranks(3, body) == [None, 0, 1]


def test_memory_registration_and_operators(comm, mem):
    memory = b.mem_alloc(4096)
    registration = b.comm_register(comm.ptr, memory, 4096)
    scalar, send, recv = np.array([3], np.float32), mem.full(2, 2), mem.zeros(2)
    op = b.red_op_create_pre_mul_sum(
        scalar.ctypes.data, FLOAT, b.ScalarResidence.HostImmediate, comm.ptr
    )
    b.all_reduce(mem.pointer(send), memory, 2, FLOAT, op, comm.ptr, 0)
    b.broadcast(memory, mem.pointer(recv), 2, FLOAT, 0, comm.ptr, 0)
    assert mem.list(recv) == [6, 6]
    b.red_op_destroy(op, comm.ptr)
    b.comm_deregister(comm.ptr, registration)
    b.mem_free(memory)


@pytest.mark.needs("simulation")
def test_simulation_is_returned_or_filled(mem):
    def body(comm):
        buffer, filled = mem.zeros(64), b.SimInfo()
        results = []
        for arguments in ([], [filled.ptr]):
            b.group_start()
            b.all_reduce(mem.pointer(buffer), mem.pointer(buffer), 64, FLOAT, SUM, comm.ptr, 0)
            results.append(b.group_simulate_end(*arguments))
        assert results[0].estimated_time == filled.estimated_time >= 0

    run_ranks(2, body, fresh=True)


def test_null_communicator_is_an_error_not_a_crash():
    for function, arguments in [
        (b.all_reduce, (0, 0, 1, FLOAT, SUM)),
        (b.all_gather, (0, 0, 1, FLOAT)),
        (b.allto_all, (0, 0, 1, FLOAT)),
        (b.send, (0, 1, FLOAT, 0)),
    ]:
        for null in (0, b.Comm()):
            with failing(4):
                function(*arguments, null, 0)
    with failing(4):
        b.comm_count(0)
    b.comm_destroy(0)
    b.comm_abort(b.Comm())


def test_short_or_null_struct_argument_is_an_error_not_a_crash():
    for bad, message in [(0, "must not be null"), (bytes(5), "buffer length must be 128")]:
        with pytest.raises(ValueError, match=message):
            b.comm_init_rank(1, bad, 0)
    with pytest.raises(ValueError, match="2 values are needed"):
        b.comm_init_all(2, [0])
    with pytest.raises((b.NCCLError, TypeError)):
        b.comm_init_rank_config(1, b.get_unique_id(), 0, b.SimInfo())


def test_errors(comm):
    b.check_status(b.Result.Success)
    b.check_status(b.Result.InProgress)
    with pytest.raises(b.NCCLError) as caught:
        b.check_status(4)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value)), b.NCCLError(4)):
        assert error.status == 4 and str(error).startswith("InvalidArgument (4): invalid argument")
    with failing(5):
        b.group_end()
    with pytest.raises(b.NCCLError, match=r"(?i)root"):
        b.bcast(0, 0, FLOAT, 3, comm.ptr, 0)
    assert "root" in b.get_last_error(comm.ptr)
    with pytest.raises(b.NCCLError) as caught:
        b.check_status(2)
    assert "root" not in str(caught.value)  # The library's last message is stale by now.


def test_missing_function_is_caught_by_programs_for_either_upstream():
    assert issubclass(NotSupportedError, RuntimeError)
    assert issubclass(FunctionNotFoundError, NotImplementedError)
    if nc.supports("encryption"):
        pytest.skip("the loaded library has every function")
    with pytest.raises(FunctionNotFoundError, match="ncclSetEncryption"):
        b.set_encryption(0)


@pytest.mark.parametrize("name", STRUCTS)
def test_struct_copies_and_views(name):
    cls, dtype, size = getattr(b, name), getattr(b, STRUCTS[name][0]), STRUCTS[name][1]
    original = cls()
    raw = bytes(original)
    assert len(raw) == dtype.itemsize == memoryview(original).nbytes == size
    assert int(original) == original.ptr and ctypes.string_at(original.ptr, size) == raw

    data = np.frombuffer(bytearray(raw), dtype)
    assert bytes(cls.from_buffer(raw)) == bytes(cls.from_data(data)) == raw
    assert cls.from_buffer(raw) == original
    address = data.ctypes.data
    assert cls.from_data(data).ptr == cls.from_ptr(address, owner=data).ptr == address
    assert cls.from_ptr(address).ptr != address and cls.from_ptr(address) == original
    with pytest.raises(ValueError, match=r"^buffer length must be"):
        cls.from_buffer(raw[:-1])
    with pytest.raises(ValueError):
        cls.from_ptr(0)
    with pytest.raises((TypeError, ValueError)):
        cls.from_data(np.zeros(1, np.int32))


def test_a_copy_of_an_id_is_writable_and_its_own():
    memory = bytearray(128)
    shared = b.UniqueId.from_buffer(memory)
    copies = pickle.loads(pickle.dumps(shared)), nc.UniqueId.from_bytes(memory)
    memory[0] = 1
    assert [bytes(each)[0] for each in (shared, *copies)] == [1, 0, 0]
    copies[0][0] = shared
    assert (
        bytes(copies[0])[0] == 1 and nc.UniqueId.from_bytes(bytes(128)).as_ndarray.flags.writeable
    )


def test_a_struct_over_scattered_bytes_is_a_copy_that_refuses_writes():
    made = b.UniqueId.from_buffer(np.arange(256, dtype=np.uint8)[::2])
    assert bytes(made) == bytes(range(0, 256, 2)) and memoryview(made).readonly


def test_the_place_of_a_handle_that_is_yet_to_come_outlives_its_owner():
    place = b.Comm()._returned().handle_ptr
    others = [b.Comm() for _ in range(1000)]
    assert place not in [each.handle_ptr for each in others]


def test_config_starts_unset_and_owns_its_strings():
    config = b.Config()
    assert (config.size_, config.magic, config.blocking) == (120, 0xCAFEBEEF, -(2**31))
    assert config.version >= 23200 and not config.net_name
    config.net_name = "".join(["Sock", "et"])
    config.max_ctas = 4
    gc.collect()
    _reusing_freed_memory = [f"{number:06}".encode() for number in range(1000)]
    with pytest.raises(TypeError, match="net_name is a pointer"):
        pickle.dumps(config)
    view = b.Config.from_ptr(config.ptr, readonly=True, owner=config)
    del config
    assert (view.net_name, view.max_ctas) == ("Socket", 4)
    with pytest.raises(ValueError):
        view.max_ctas = 5
    with pytest.raises(OverflowError):
        b.Config().max_ctas = 2**32


def test_all_to_all_v_counts_in_elements(mem):
    if not (nc.supports("ncclAlltoAllv") or nc.supports("ncclAllToAllv")):
        pytest.skip("the loaded library has no all-to-all with counts")

    def body(comm):
        send, recv = mem.array(np.arange(1, 4) + 10 * comm.rank, "float32"), mem.zeros(4)
        size = comm.rank + 1
        tables = np.array([[1, 2], [0, 1], [size, size], [0, 2]], np.uintp)
        rows = [row.ctypes.data for row in tables]
        arguments = [mem.pointer(send), *rows[:2], mem.pointer(recv), *rows[2:], FLOAT, comm.ptr, 0]
        for position in (1, 2, 4, 5):
            with failing(4):
                rocm_extensions.all_to_all_v(*arguments[:position], 0, *arguments[position + 1 :])
        rocm_extensions.all_to_all_v(*arguments)
        return mem.list(recv)

    assert run_ranks(2, body) == [[1, 0, 11, 0], [2, 3, 12, 13]]


@pytest.mark.kernels
def test_all_reduce_with_bias_takes_the_bias_last(comm, mem):
    send, recv, bias = mem.full(2, 1), mem.zeros(2), mem.full(2, 10)
    arguments = mem.pointer(send), mem.pointer(recv), 2, FLOAT, SUM, comm.ptr, 0, mem.pointer(bias)
    if nc.supports("allreduce_with_bias"):
        rocm_extensions.all_reduce_with_bias(*arguments)
        assert mem.list(recv) == [11, 11]
    else:
        with pytest.raises(NotImplementedError, match="ncclAllReduceWithBias"):
            rocm_extensions.all_reduce_with_bias(*arguments)
