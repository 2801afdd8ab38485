"""`comm.timeout`: it applies to every call, wherever the program is when it runs out."""

import math

import pytest

import nccl.core as nc
from support import real_rccl
from support.altered import altered_host_backend
from support.checks import assert_works, refused
from support.machine import on_gpu
from support.ranks import rank_scripts, run_rank_scripts
from support.scripts import finish, read_line, run_script

# HOLD makes the mock's kernels wait for a peer, as a GPU's do.
JOIN = """
import contextlib, pytest
from support import mock_hip, real_rccl
comm = nc.Communicator.init(nranks, rank, unique_id, timeout=60)
comm.name, buffer = "tp", mem.full(3, 1)
if real_rccl.selected():
    read = lambda: mock_hip.controls().hipStreamSynchronize(None)
    hold = lambda: mock_hip.controls().standInHoldKernels(1)
else:
    read, hold = lambda: mem.list(buffer), lambda: None
def reduce(): comm.allreduce(buffer, buffer, nc.SUM)
"""
CONNECT = JOIN + "assert_works(comm); hold()\n"
IDLE = "sys.stdin.read()"


@pytest.fixture
def gpu_library():
    if not on_gpu():
        pytest.skip("the host backend's calls finish before they return")


def test_the_timeout_is_set_at_creation_or_later_and_passes_to_children():
    with nc.Communicator.init(1, 0, nc.get_unique_id(), timeout=70, call_timeout=50) as comm:
        comm.on_timeout = "keep"
        with comm.split(0, timeout=80) as child, comm.split(0, call_timeout=math.inf) as free:
            assert (comm.timeout, child.timeout, free.timeout) == (50, 50, None)
            assert child.on_timeout == "keep"
            comm.timeout, free.timeout = None, 40
            assert (comm.timeout, child.timeout, free.timeout) == (None, 50, 40)
            for each in (comm, child, free):
                assert_works(each)


@pytest.mark.parametrize("bad", [0, -1, "5", math.nan, True])
def test_an_impossible_timeout_is_refused(comm, bad):
    with refused("timeout"):
        comm.timeout = bad
    with refused("timeout"):
        comm.split(0, call_timeout=bad)
    with refused("abort", "keep"):
        comm.on_timeout = bad


@pytest.mark.parametrize("seconds", [5, 60.0, 3600])
def test_seconds_are_not_taken_for_a_stream(comm, seconds):
    with refused(f"timeout={seconds}"):
        comm.synchronize(seconds)


@pytest.mark.host
def test_none_lifts_the_variables_timeout():
    early = JOIN + "comm.timeout = None; print(flush=True); reduce(); print(read())"
    # It comes when its own limit, which is the variable's, has run out thrice.
    late = """
for _ in range(3):
    with pytest.raises(TimeoutError):
        nc.Communicator.init(2, 0, nc.get_unique_id())
comm.timeout = None
reduce()
"""
    outputs = run_rank_scripts(early, JOIN + late, env={"NCCL4PY_TIMEOUT": "0.1"})
    assert outputs[0].strip() == "[2.0, 2.0, 2.0]"


@pytest.mark.parametrize("first", [True, False], ids=["first call", "later call"])
@pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "alone"])
def test_a_call_that_the_peer_never_makes_times_out(first, grouped):
    source = f"""
hold()
comm.timeout, start = 1, time.monotonic()
with pytest.raises(TimeoutError, match=r'rank 0 of 2 on "tp", in call {2 - first}: allreduce'):
    with nc.group() if {grouped} else contextlib.nullcontext():
        reduce()
    comm.synchronize()
assert 1 <= time.monotonic() - start < 5 and not comm.is_valid
assert comm.history()[-1].progress == "failed"
"""
    join = JOIN if first else CONNECT
    with rank_scripts(join + source, join + IDLE) as (waiter, _):
        finish(waiter)


def test_a_call_that_blocks_while_it_connects_times_out():
    source = """
comm.timeout = 1
with pytest.raises(TimeoutError, match="recv of 3 float32, peer 1"):
    comm.recv(buffer, 1)
    comm.synchronize()
"""
    with rank_scripts(CONNECT + source, CONNECT + IDLE) as (waiter, _):
        finish(waiter)


@pytest.mark.parametrize("policy", ["abort", "keep"])
def test_a_program_that_reads_an_unfinished_result_is_ended(gpu_library, tmp_path, policy):
    source = CONNECT + f"comm.timeout, comm.on_timeout = 1, {policy!r}\n"
    source += "print('before', end=''); reduce(); print('unreduced', read())"
    env = {"NCCL4PY_DUMP_DIR": tmp_path}
    with rank_scripts(source, CONNECT + IDLE, env=env) as (waiter, _):
        output, errors = waiter.communicate(timeout=60)
    assert (waiter.returncode, output) == (124, "before"), errors
    assert 'on "tp", in call 2: allreduce of 3 float32' in errors and "<module>" in errors
    assert '"reason":"timeout"' in next(tmp_path.iterdir()).read_text()


def test_the_next_call_raises_for_one_that_has_stalled(gpu_library):
    source = """
from nccl._waiting import wait_until
comm.timeout = 0.5
reduce()
assert wait_until(lambda: comm.get_async_error() == nc.Result.Timeout, 60)
with pytest.raises(TimeoutError, match="call 2"):
    reduce()
assert not comm.is_valid
"""
    with rank_scripts(CONNECT + source, CONNECT + IDLE) as (waiter, _):
        finish(waiter)


def test_destroy_times_out_and_frees_the_gpu(gpu_library):
    source = """
comm.timeout = 0.5
reduce()
with pytest.raises(TimeoutError, match="has been aborted"):
    comm.destroy()
read()
"""
    with rank_scripts(CONNECT + source, CONNECT + IDLE) as (waiter, _):
        finish(waiter)


def test_synchronize_keeps_its_own_longer_timeout(gpu_library):
    source = """
comm.timeout, start = 0.1, time.monotonic()
reduce()
with pytest.raises(TimeoutError, match="after 2 s"):
    comm.synchronize(timeout=2)
"""
    with rank_scripts(CONNECT + source, CONNECT + IDLE) as (waiter, _):
        finish(waiter)


@pytest.mark.kernels
def test_a_dead_peer_ends_a_program_that_reads(gpu_library):
    source = CONNECT + "comm.timeout = 2; input('joined\\n'); reduce(); print(read())"
    with rank_scripts(source, CONNECT + IDLE) as (survivor, victim):
        read_line(survivor)
        victim.kill()
        output, errors = survivor.communicate("\n", timeout=60)
    assert survivor.returncode in (1, 124) and not output and '"tp"' in errors


def test_an_idle_program_is_left_alone():
    source = """
reduce()
comm.synchronize()
comm.timeout = 0.3
other = nc.Communicator.init(1, 0, nc.get_unique_id(), call_timeout=0.3)
other.allreduce(buffer, buffer, nc.SUM)
with pytest.raises(TimeoutError):  # Idle for longer than the limit and its grace.
    nc.Communicator.init(2, 0, nc.get_unique_id(), timeout=2)
comm.timeout = 60
assert_works(comm)
assert [call.progress for call in other.history()] == ["finished"]
"""
    run_rank_scripts(JOIN + source, JOIN + source)


@pytest.mark.needs("shrink")
@pytest.mark.kernels
def test_a_kept_communicator_shrinks_the_late_rank_away():
    source = """
comm.timeout, comm.on_timeout = 1, "keep"
with pytest.raises((TimeoutError, nc.NCCLError)):
    reduce()
    comm.synchronize()
assert comm.is_valid
with comm.shrink([2], flag=nc.CommShrinkFlag.ABORT, timeout=60, call_timeout=60) as smaller:
    assert_works(smaller)
comm.destroy()
"""
    with rank_scripts(CONNECT + source, CONNECT + source, CONNECT + IDLE) as (first, second, _):
        finish(first), finish(second)


@pytest.mark.real_rccl
def test_a_timeout_is_withdrawn_if_the_call_ends_before_it_is_raised():
    source = """
from nccl._waiting import wait_until
comm.timeout, comm.on_timeout = 2, "keep"
reduce()
assert wait_until(lambda: comm.get_async_error() == nc.Result.Timeout, 60)
mock_hip.controls().standInHoldKernels(0)
reduce()
comm.synchronize()
assert {call.progress for call in comm.history()} == {"finished"}
"""
    assert real_rccl.selected()
    with rank_scripts(CONNECT + source, CONNECT + IDLE) as (waiter, _):
        finish(waiter)


TWO_RANKS = """
import weakref, numpy as np, pytest, nccl.core as nc
from nccl._waiting import wait_until
from support import mock_hip
a, b = comms = nc.Communicator.init_all(2, call_timeout=60)
def array(device):
    mock_hip.controls().hipSetDevice(device)
    return mock_hip.MockArray(np.ones(3, np.float32))
x, y = array(0), array(1)
def reduce(x=x, op=nc.SUM, other_op=nc.SUM):
    with nc.group():
        a.allreduce(x, x, op)
        b.allreduce(y, y, other_op)
reduce()
a.timeout = b.timeout = 0.5
"""


@pytest.mark.real_rccl
def test_a_program_that_has_heard_of_one_failure_is_not_ended_for_its_twin():
    source = """
with mock_hip.kernels_held():
    reduce()
    with pytest.raises(TimeoutError):
        a.synchronize()
    assert not wait_until(lambda: not b.is_valid, 2.5)
    with pytest.raises(TimeoutError):
        b.synchronize()
"""
    run_script(TWO_RANKS + source)


@pytest.mark.real_rccl
def test_a_finalizer_that_blocks_does_not_make_finished_calls_late():
    source = """
import threading
entered, temporary = threading.Event(), array(0)
weakref.finalize(temporary, lambda: (entered.set(), threading.Event().wait()))
with mock_hip.kernels_held():
    reduce(temporary)
    del temporary
assert entered.wait(60)
reduce()
assert not wait_until(lambda: a.get_async_error() != nc.Result.Success, 1.5)
"""
    run_script(TWO_RANKS + source)


@pytest.mark.real_rccl
def test_a_harmless_error_does_not_end_the_watch():
    source = """
with pytest.raises(nc.NCCLError):
    a.allreduce(x, x, 99)
with mock_hip.kernels_held():
    reduce()
    assert wait_until(lambda: a.get_async_error() == nc.Result.Timeout, 60)
    a.abort(), b.abort()
"""
    run_script(TWO_RANKS + source)


@pytest.mark.real_rccl
def test_a_multiplier_lives_until_its_kernel_has_run():
    source = """
a.timeout = b.timeout = None
scalar = array(0)[:1]
alive = weakref.ref(scalar)
with mock_hip.kernels_held():
    with a.create_pre_mul_sum(scalar) as op, b.create_pre_mul_sum(1.0, nc.FLOAT32) as other_op:
        reduce(op=op, other_op=other_op)
    del scalar
    a.history()
    assert alive() is not None
assert wait_until(lambda: alive() is None, 60)
"""
    run_script(TWO_RANKS + source)


@pytest.mark.real_rccl
def test_an_unrelated_exception_does_not_end_the_watch():
    source = """
other = a.init(1, 0, nc.get_unique_id())
with mock_hip.kernels_held():
    reduce()
    assert wait_until(lambda: a.get_async_error() == nc.Result.Timeout, 60)
    with pytest.raises(KeyError), other:
        raise KeyError
    mock_hip.controls().hipStreamSynchronize(None)
"""
    assert run_script(TWO_RANKS + source, check=False).returncode == 124


@pytest.mark.real_rccl
@pytest.mark.needs("shrink")
def test_a_refused_shrink_leaves_the_work_of_its_parent_alone():
    source = """
a.timeout = b.timeout = None
with mock_hip.kernels_held():
    reduce()
    with pytest.raises(nc.NcclInvalid, match="timeout"):
        a.shrink([1], flag=nc.CommShrinkFlag.ABORT, timeout=-1)
a.synchronize()
assert a.history()[-1].progress == "finished"
"""
    run_script(TWO_RANKS + source)


@pytest.mark.host
def test_a_shrink_that_fails_after_a_timeout_raises_its_own_error(tmp_path):
    source = """
        import numpy as np, pytest, nccl.core as nc
        comm, late = nc.Communicator.init_all(2, call_timeout=0.05)
        comm.on_timeout = "keep"
        with pytest.raises(TimeoutError):
            comm.recv(np.ones(1), 1)
        with pytest.raises(nc.NCCLError, match="ncclCommShrink") as caught:
            comm.shrink([1], timeout=60)
        assert caught.value.status == nc.Result.SystemError
        """
    failing = "int ncclCommShrink(void) { return 2; }"
    run_script(source, env=altered_host_backend(tmp_path, source=failing))


def test_options_that_are_set_before_initialize_are_kept():
    comm = nc.Communicator()
    comm.timeout, comm.on_timeout = 50, "keep"
    comm.initialize(1, 0, nc.get_unique_id())
    with comm:
        assert (comm.timeout, comm.on_timeout) == (50, "keep")


@pytest.mark.host
def test_destroy_does_not_time_out_in_the_abort_of_a_failed_communicator(tmp_path):
    source = """
        import numpy as np, pytest, nccl.core as nc
        comm, late = nc.Communicator.init_all(2, call_timeout=0.05)
        comm.on_timeout = "keep"
        with pytest.raises(TimeoutError):
            comm.recv(np.ones(1), 1)
        comm.destroy()
        assert not comm.is_valid
        """
    slow = "int usleep(unsigned); int ncclCommAbort(void *comm) { return usleep(500000); }"
    run_script(source, env=altered_host_backend(tmp_path, source=slow))
