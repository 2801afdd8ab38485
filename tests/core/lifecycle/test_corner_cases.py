"""The seams of a communicator's life: looking at it, tasks, forks, settings and scale."""

import asyncio
import contextlib
import gc
import sys
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest

import nccl.core as nc
from nccl import _settings, bindings
from nccl._waiting import wait_until
from support.checks import assert_works, refused
from support.ranks import rank_scripts, run_threads
from support.scripts import finish, read_line, run_script


def waits_in_library(comm):
    return wait_until(lambda: [c.progress for c in comm.history()][-1:] == ["in library"], 60)


@pytest.mark.host
def test_wrapping_a_handle_does_not_keep_destroy_from_waiting():
    comm, peer = nc.Communicator.init_all(2)

    def body(index):
        if index == 0:
            return comm.allreduce(values[0], values[0], nc.SUM)
        assert waits_in_library(comm)
        if index == 1:
            nc.Communicator(comm.ptr)
            return comm.destroy()
        assert wait_until(lambda: not comm.is_valid, 60)
        peer.allreduce(values[1], values[1], nc.SUM)

    values = np.ones((2, 1))
    run_threads(3, body)
    assert (values == 2).all()
    peer.destroy()


@pytest.mark.host
@pytest.mark.needs("shrink")
@pytest.mark.parametrize("look", ["nc.Communicator(comm.ptr)", "repr(comm)", "pass"])
@pytest.mark.parametrize("blocking", [True, False])
def test_a_survivor_can_shrink_whatever_it_has_looked_at(look, blocking):
    join = f"comm = nc.Communicator.init(2, rank, unique_id, nc.NCCLConfig(blocking={blocking}))\n"
    survivor = f"""{join}
from nccl._waiting import wait_until
assert wait_until(lambda: comm._handle.identified, 60)
{look}
input("joined\\n")
assert wait_until(lambda: comm.get_async_error() == nc.Result.RemoteError, 60)
{look}
try:
    comm.synchronize()
except nc.NCCLError as error:
    print(error.peer)
assert_works(comm.shrink([1], flag=nc.CommShrinkFlag.ABORT))
"""
    with rank_scripts(survivor, join + "print(comm.rank); input()") as (first, victim):
        read_line(first), read_line(victim)
        victim.kill()
        print(file=first.stdin, flush=True)
        assert finish(first) == "1\n"


@pytest.mark.host
@pytest.mark.needs("shrink")
def test_a_failed_shrink_can_be_tried_again():
    comms = nc.Communicator.init_all(4)

    def disputed(rank):
        with pytest.raises(nc.NCCLError):
            comms[rank].shrink([2, 3] if rank == 1 else [3])

    run_threads(3, disputed)
    for smaller in run_threads(3, lambda rank: comms[rank].shrink([3])):
        assert smaller.nranks == 3
        smaller.abort()
    for comm in comms:
        comm.abort()


@pytest.mark.host
def test_a_handle_that_its_group_has_yet_to_make_is_refused_at_once():
    with nc.group():
        handle = bindings.comm_init_rank(1, bindings.get_unique_id(), 0)
        comm = nc.Communicator(handle)
        with pytest.raises(nc.NCCLError, match="group"):
            _ = comm.rank
    with comm:
        assert_works(comm)


@pytest.mark.parametrize("intruder", ["call", "group"])
def test_a_group_does_not_capture_another_task(comm, mem, intruder):
    sent, by_child = mem.full(1, 5), mem.zeros(1)

    async def child():
        comm.broadcast(sent, by_child, 0)

    async def holder(opened, tried):
        with nc.group():
            await asyncio.create_task(child())
            opened.set()
            await tried.wait()

    async def other(opened, tried):
        await opened.wait()
        with refused("task"):
            comm.broadcast(sent, sent, 0) if intruder == "call" else nc.group_start()
        tried.set()

    async def both():
        events = asyncio.Event(), asyncio.Event()
        await asyncio.gather(holder(*events), other(*events))

    asyncio.run(both())
    assert mem.list(by_child) == [5]
    assert_works(comm)


@pytest.mark.host
def test_a_forked_child_is_outside_its_parents_group():
    run_script("""
        import os, numpy as np, nccl.core as nc
        from support.checks import assert_works

        comm, received = nc.Communicator.init_all(1)[0], np.zeros(1)
        try:
            with nc.group():
                comm.allreduce(np.ones(1), received, nc.SUM)
                if not (child := os.fork()):
                    assert_works(nc.Communicator.init_all(1)[0])
        except nc.NcclInvalid as error:
            os._exit(child or "forked" not in str(error) or int(received[0]))
        assert child and os.waitpid(child, 0)[1] == 0 and received[0] == 1
    """)


def test_a_group_that_is_dropped_while_open_is_closed(comm, mem):
    untouched, group = mem.zeros(1), nc.group()
    group.__enter__()
    comm.broadcast(mem.full(1, 1), untouched, 0)
    del group
    assert_works(comm)
    assert mem.list(untouched) == [0]


@pytest.mark.host
@pytest.mark.parametrize("order", [1, -1])
def test_a_groups_timeout_spares_its_healthy_communicators(order):
    (healthy,), (stuck, idle) = nc.Communicator.init_all(1), nc.Communicator.init_all(2)
    stuck.timeout = 0.05
    with pytest.raises(TimeoutError, match=stuck.name), nc.group():
        for comm in (healthy, stuck)[::order]:
            comm.allreduce(np.ones(1), np.zeros(1), nc.SUM)
    assert not stuck.is_valid
    assert [call.progress for call in healthy.history() + stuck.history()] == ["finished", "failed"]
    assert_works(healthy)
    healthy.destroy(), idle.abort()


def test_two_splits_of_one_communicator_in_a_group_are_refused(comm):
    with refused("twice"), nc.group():
        children = [comm.split(0), comm.split(0)]
    assert not any(child.is_valid for child in children)
    assert_works(comm)


def test_a_dropped_communicator_is_freed_after_its_calls(mem):
    received = mem.zeros(2)
    with nc.group():
        comm = nc.Communicator.init(1, 0, nc.get_unique_id())
    handle = comm._handle
    with nc.group():
        comm.allreduce(mem.full(2, 3), received, nc.SUM)
        del comm
    assert wait_until(lambda: handle.state.name == "CLOSED", 60)
    assert mem.list(received) == [3, 3]


def test_a_communicator_takes_attributes_as_any_object_does():
    class Mixin:
        pass

    class Mixed(Mixin, nc.Communicator):
        pass

    for kind in (nc.Communicator, Mixed):
        comm = kind()
        with mock.patch.object(comm, "allreduce", return_value=5):
            assert comm.allreduce() == 5
        comm.itself = comm
        assert vars(comm) == {"itself": comm} and vars(kind()) == {}
        dropped = weakref.ref(comm)
        del comm
        gc.collect()
        assert dropped() is None


@pytest.mark.host
def test_calls_leave_reference_counts_as_they_were(comm, mem):
    values = mem.zeros(4)
    used = values, comm, comm._handle, nc.SUM

    def counts_after_calls():
        for _ in range(100):
            comm.allreduce(values, values, nc.SUM)
            with nc.group():
                comm.allreduce(values, values, nc.SUM)
        return np.array([sys.getrefcount(each) for each in used])

    # The watchdog's thread may hold a few at any moment.
    assert abs(counts_after_calls() - counts_after_calls()).max() < 50


def test_communicators_dropped_in_a_loop_leak_no_files():
    run_script(
        """
        import resource, nccl.core as nc
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for _ in range(128):
            nc.Communicator.init(1, 0, nc.get_unique_id())
        """
    )


@pytest.mark.thread_unsafe("it catches warnings")
def test_only_an_open_communicator_that_other_code_may_hold_warns_when_it_is_dropped():
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nc.Communicator()
        nc.Communicator.init(1, 0, nc.get_unique_id()).destroy()
        nc.Communicator.init(1, 0, nc.get_unique_id())
        comm = nc.Communicator.init(1, 0, nc.get_unique_id(), nc.NCCLConfig())
        comm.name, handle = "forgotten", comm.ptr
        nc.Communicator(handle)
        assert not caught
        del comm
    assert [(each.category, "forgotten" in str(each.message)) for each in caught] == [
        (RuntimeWarning, True)
    ]
    nc.Communicator(handle).destroy()


def events_of(function):
    """How many Python and C calls `function` makes on this thread, which a clock would blur."""
    events = 0

    def count(*_):
        nonlocal events
        events += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return events


@pytest.mark.host
@pytest.mark.parametrize("order", [1, -1])
def test_closing_a_resource_does_not_look_at_the_others(comm, order):
    compared = []

    class Counted(nc.RegisteredBufferHandle):
        __hash__ = object.__hash__

        def __eq__(self, other):
            compared.append(other)
            return self is other

    rows = np.zeros((10_000, 1))
    for handle in [Counted(comm.ptr, row.ctypes.data, 8) for row in rows][::order]:
        handle.close()
    assert len(compared) < len(rows)


@pytest.mark.host
@pytest.mark.thread_unsafe("it counts the process's communicators")
def test_a_call_costs_the_same_among_many_communicators_and_resources(comm):
    values, op = np.ones(1), comm.create_pre_mul_sum(1.0)

    def use():
        nc.Communicator(comm.ptr).allreduce(values, values, int(op))

    use()
    few = events_of(use)
    others = [nc.Communicator.init(1, 0, nc.get_unique_id()) for _ in range(200)]
    kept = [(comm.create_pre_mul_sum(1.0), other.ptr) for other in others]
    assert kept and events_of(use) <= few + 10
    for other in others:
        other.destroy()


@pytest.mark.thread_unsafe("it sets variables")
@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 30),
        (" 30s ", 30),
        ("1.5 S", 1.5),
        ("5min", 300),
        ("2h", 7200),
        ("250ms", 0.25),
        ("inf", None),
        ("", None),
    ],
)
def test_a_timeout_as_people_type_it(monkeypatch, comm, text, seconds):
    monkeypatch.setenv("NCCL4PY_TIMEOUT", text)
    assert comm.timeout == seconds


@pytest.mark.thread_unsafe("it sets variables")
@pytest.mark.parametrize(
    ("name", "text"),
    [("NCCL4PY_TIMEOUT", text) for text in ("0", "-1", "soon", "nan", "s", "1,5")]
    + [("NCCL_COMM_BLOCKING", "true"), ("NCCL4PY_CHECK", "maybe")]
    + [("NCCL4PY_ALLOW_HOST_MEMORY", "2"), ("NCCL4PY_DUMP_SIGNAL", "SIGKILL")],
)
def test_a_bad_setting_is_refused_before_a_communicator_exists(monkeypatch, name, text):
    unique_id, comm = nc.get_unique_id(), nc.Communicator()
    monkeypatch.setenv(name, text)
    with refused(name, repr(text), "set it to"):
        comm.initialize(1, 0, unique_id, timeout=60)
    assert not comm.is_valid


@pytest.mark.thread_unsafe("it sets variables")
@pytest.mark.parametrize(
    ("text", "blocking"), [("0 ", False), (" 01", True), ("0x0", False), ("2", None), ("", None)]
)
def test_blocking_is_read_as_rccl_reads_it(monkeypatch, text, blocking):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", text)
    assert _settings.forced_blocking() is blocking


@pytest.mark.host
def test_a_handler_can_destroy_amid_a_split():
    run_script("""
        import signal, threading, pytest, nccl.core as nc
        from core.lifecycle.test_corner_cases import waits_in_library

        comm, idle = nc.Communicator.init_all(2)
        def handler(*_):
            comm.destroy()
            raise LookupError
        signal.signal(signal.SIGUSR1, handler)
        ring = lambda: waits_in_library(comm) and signal.raise_signal(signal.SIGUSR1)
        threading.Thread(target=ring).start()
        with pytest.raises(LookupError):
            comm.split(0)
        assert not comm.is_valid
    """)


def test_a_grouped_init_that_the_library_refuses_raises_its_error():
    with pytest.raises(nc.NCCLError), nc.group():
        config = nc.NCCLConfig(blocking=7)
        comms = [nc.Communicator.init(1, 0, nc.get_unique_id(), config) for _ in range(2)]
    assert not any(comm.is_valid for comm in comms)


def test_a_group_that_a_finished_task_opened_can_be_used(comm, mem):
    async def start():
        nc.group_start()

    async def main(received):
        await asyncio.create_task(start())
        comm.broadcast(mem.full(1, 3), received, 0)
        nc.group_end()

    asyncio.run(main(received := mem.zeros(1)))
    assert mem.list(received) == [3]


@pytest.mark.host
def test_a_timeout_does_not_keep_the_callers_arrays_alive():
    comm, idle = nc.Communicator.init_all(2, call_timeout=0.01)

    def step():
        values = np.ones(1)
        with contextlib.suppress(TimeoutError):
            comm.allreduce(values, values, nc.SUM)
        return weakref.ref(values)

    alive = step()
    gc.collect()
    assert alive() is None and not comm.is_valid
    idle.abort()


@pytest.mark.host
def test_real_interrupts_leave_no_group_open():
    run_script("""
        import random, signal, nccl.core as nc
        from nccl.bindings._internal.native import group_depth

        nc.group_start(), nc.group_end()
        random.seed(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for trial in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
                while True:
                    with nc.group():
                        pass
                    try:
                        nc.group_start()
                    finally:
                        nc.group_end()
            except KeyboardInterrupt:
                assert not group_depth()
    """)
