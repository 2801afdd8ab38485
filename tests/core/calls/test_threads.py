"""Threads may share nccl.core, with or without the GIL."""

import contextlib
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import nccl.core as nc
from nccl._waiting import wait_until
from nccl.bindings import NCCLError
from support.checks import assert_works, refused
from support.ranks import run_ranks, run_threads
from support.scripts import run_script


def test_imports_leave_the_gil_off():
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("this Python always has the GIL")
    source = """
    import sys, nccl.core as nc, nccl.bindings.cynccl, nccl.bindings.rocm_extensions
    nc.Communicator.init(1, 0, nc.get_unique_id()).destroy()
    assert not sys._is_gil_enabled()
    """
    run_script(source, env={"PYTHON_GIL": None})


@pytest.mark.host
def test_first_use_from_many_threads_at_once():
    run_script(
        """
        import threading, nccl.core as nc
        from support.checks import assert_works
        from support.ranks import run_threads

        start = threading.Barrier(8)
        def body(_):
            start.wait()
            with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
                assert_works(comm)
        run_threads(8, body)
        """
    )


@pytest.mark.host
def test_independent_jobs_share_a_process(mem):
    def job(number):
        def body(comm):
            for step in range(50):
                total, theirs = mem.full(5, number + step), mem.zeros(5)
                with nc.group():
                    comm.send(mem.full(5, number), 1 - comm.rank)
                    comm.recv(theirs, 1 - comm.rank)
                comm.allreduce(total, total, nc.SUM)
                assert (total == 2 * (number + step)).all() and (theirs == number).all()

        run_ranks(2, body)

    run_threads(4, job)


@pytest.mark.host
def test_threads_sharing_a_communicator_get_right_results_or_a_refusal(comm, mem):
    def body(number):
        done = 0
        for step in range(300):
            recv = mem.zeros(2000)
            with contextlib.suppress(nc.NcclInvalid):
                comm.allreduce(mem.full(2000, 1000 * number + step), recv, nc.SUM)
                assert (recv == 1000 * number + step).all()
                done += 1
        return done

    assert sum(run_threads(4, body)) > 0
    assert_works(comm)


@pytest.mark.host
@pytest.mark.parametrize("first", ["allreduce", "group", "barrier", "allgather_object", "split"])
def test_a_second_thread_is_refused_while_the_first_is_in_a_call(mem, first):
    def call(comm, kind):
        values = mem.full(1, 1)
        if kind == "split":
            return comm.split(None)
        if kind in ("barrier", "allgather_object"):
            return comm.barrier() if kind == "barrier" else comm.allgather_object(1)
        with nc.group() if kind == "group" else contextlib.nullcontext():
            comm.allreduce(values, values, nc.SUM)
        assert mem.list(values) == [2]

    comm, peer = nc.Communicator.init_all(2, call_timeout=60)
    with comm, peer, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, comm, first)
        assert wait_until(comm.history, 60)
        for second in ("allreduce", "group", "barrier", "allgather_object", "split"):
            with refused("another thread", "submit"):
                call(comm, second)
        call(peer, first)
        waiting.result()
        run_threads(2, lambda rank: assert_works([comm, peer][rank]))


@pytest.mark.host
@pytest.mark.parametrize("close", ["destroy", "abort"])
def test_closing_races_with_use_and_with_itself(mem, close):
    def race():
        comm = nc.Communicator.init(1, 0, nc.get_unique_id())
        shared = comm.create_pre_mul_sum(1.0)
        start = threading.Barrier(4)

        def body(number):
            start.wait()
            if number < 2:
                shared.close()
                getattr(comm, close)()
                return
            with pytest.raises((nc.NcclInvalid, NCCLError)):
                while True:
                    recv = mem.zeros(100)
                    comm.allreduce(mem.full(100, 1), recv, nc.SUM)
                    assert recv.all()
                    comm.register_buffer(recv).close()

        run_threads(4, body)
        assert not comm.is_valid

    for _ in range(25):
        race()


@pytest.mark.host
def test_closing_a_resource_survives_an_abort_that_overtakes_it():
    run_script(
        """
        import nccl.core as nc
        from nccl import bindings

        comm = nc.Communicator.init(1, 0, nc.get_unique_id())
        op, release = comm.create_pre_mul_sum(1.0), bindings.red_op_destroy
        bindings.red_op_destroy = lambda *arguments: (comm.abort(), release(*arguments))
        op.close()
        assert not op.is_valid and not comm.is_valid
        """
    )
