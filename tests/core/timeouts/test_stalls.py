"""With no timeout: a stall is explained, and a rank that differs or dies is an error."""

import re
import signal

import pytest

from nccl._waiting import wait_until
from support.altered import altered_host_backend
from support.launchers import NCCL4PY, launch
from support.machine import on_gpu
from support.ranks import rank_scripts
from support.scripts import finish, read_line, run_script

JOIN = """
import pytest
from nccl import _waiting
from support import mock_hip, real_rccl
comm = nc.Communicator.init(nranks, rank, unique_id, nc.NCCLConfig(comm_name="tp"))
buffer = mock_hip.like_cupys(3) if real_rccl.selected() else mem.full(3, 1)
def read():  # As `item()` does, which is harder on other threads than a wait for the stream is.
    mock_hip.controls().standInCopyToPageable() if real_rccl.selected() else buffer.tolist()
def reduce(op=nc.SUM): comm.allreduce(buffer, buffer, op)
"""
CONNECT = JOIN + "assert_works(comm); read(); mock_hip.hold_kernels()\n"
SOON = "_waiting.SECONDS_BEFORE_NOTICE = 1.5\n"
IDLE = "input('idle\\n')\n"


@pytest.fixture
def gpu_library():
    if not on_gpu():
        pytest.skip("the host backend finds this by itself, and its calls return only when done")


def notice_of(process):
    while not (line := process.stderr.readline()).startswith("nccl4py: "):
        assert line, "the process has ended"
    return line


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("waiter", "late", "words"),
    [
        (
            "reduce()",
            "reduce()",
            "call 2 on .tp.: rank 0 waits in allreduce.* stopped after call 1",
        ),
        ("comm.recv(buffer, 1)", "comm.send(buffer, 0)", "rank 0 waits in recv.*rank 1 did not"),
    ],
    ids=["collective", "receive"],
)
def test_a_stall_is_explained_once_and_the_job_goes_on(waiter, late, words):
    end = "; read(); comm.destroy()"
    with rank_scripts(CONNECT + SOON + waiter + end, CONNECT + IDLE + late + end) as (
        first,
        second,
    ):
        assert re.match(rf"nccl4py: still waiting after \d+ s: .*{words}", notice_of(first))
        assert "still waiting" not in second.communicate("\n", timeout=60)[1]
        assert "still waiting" not in first.communicate(timeout=60)[1]
    assert (first.returncode, second.returncode) == (0, 0)


def test_a_program_that_reads_its_result_says_what_it_waits_for():
    with rank_scripts(CONNECT + SOON + "reduce(); read()", CONNECT + IDLE) as (first, second):
        assert f"rank 1 stopped after call 1 (pid {second.pid} " in notice_of(first)


def test_an_idle_program_says_nothing_and_outlives_its_peer():
    source = JOIN + SOON + "reduce(); read(); input('done\\n')\n"
    idle = "assert _waiting.wait_until(lambda: comm._handle.seat.quiet > 3, 60); comm.destroy()"
    with rank_scripts(source + idle, source + "import os; os._exit(0)") as (survivor, leaver):
        read_line(survivor)
        leaver.communicate("\n", timeout=60)
        errors = survivor.communicate("\n", timeout=60)[1]
    assert survivor.returncode == 0 and "nccl4py" not in errors, errors


@pytest.mark.parametrize("end", ["import os; os.kill(os.getpid(), 9)", "", "comm.destroy()"])
def test_a_rank_that_has_gone_is_an_error_for_one_that_waits(gpu_library, end):
    source = """
input("ready\\n")
with pytest.raises(nc.NCCLError) as caught:
    reduce()
    comm.synchronize()
assert caught.value.status in (nc.Result.RemoteError, nc.Result.SystemError) and comm.is_valid
assert not real_rccl.selected() or caught.value.peer == 1
comm.abort()
"""
    with rank_scripts(CONNECT + source, CONNECT + end) as (survivor, leaver):
        read_line(survivor)
        assert wait_until(lambda: leaver.poll() is not None, 60)
        print(file=survivor.stdin, flush=True)
        finish(survivor)


# A rank can send all its part of a small call before it dies, and the survivor then gets the sum.
LARGE = "if not real_rccl.selected(): buffer = mem.zeros(1 << 24); reduce(); comm.synchronize()\n"


@pytest.mark.parametrize(
    ("start", "its_call", "wait"),
    [(CONNECT, "", "read()"), (CONNECT + LARGE, "reduce()\n", "comm.synchronize()")],
    ids=["before its call", "in its call"],
)
def test_a_program_that_waits_for_a_killed_rank_ends(gpu_library, start, its_call, wait):
    survivor = start + SOON + IDLE + f"reduce(); {wait}; print('read')"
    with rank_scripts(survivor, start + its_call + IDLE) as both:
        for process in both:
            read_line(process)
        both[1].kill()
        both[1].wait()
        output, errors = both[0].communicate("\n", timeout=60)
    assert both[0].returncode in (1, 124) and "read" not in output
    assert f"rank 1 (pid {both[1].pid}) died" in errors or "remote process" in errors


PAST_THE_NOTICE = "assert _waiting.wait_until(lambda: comm._handle.seat.quiet > 5, 60)\n"


@pytest.mark.real_rccl
def test_a_busy_gpu_is_not_taken_for_a_wait_for_a_rank_that_has_left():
    start = JOIN + SOON + "for _ in range(70): reduce()\n"
    busy = f"""
with mock_hip.stuck(0):
    {PAST_THE_NOTICE}
    comm._handle.awaiting(past_a_look)  # A short wait for the GPU shows nothing either.
comm.destroy()
"""
    start += """
def past_a_look():
    before = comm._handle.lookout._since_asking
    _waiting.wait_until(lambda: comm._handle.lookout._since_asking != before, 60)
"""
    with rank_scripts(start + busy, start + "import os; os._exit(0)") as (survivor, _):
        finish(survivor)


@pytest.mark.real_rccl
@pytest.mark.parametrize("blocking", [True, False])
def test_a_program_that_is_idle_after_one_slow_call_says_nothing(blocking):
    join = JOIN.replace('"tp"', f'"tp", blocking={blocking}') + SOON + "comm.rank, comm.ptr\n"
    slow = "((other, _),) = comm._handle.seating.neighbours()\n"
    slow += "_waiting.wait_until(lambda: other.history() and other.quiet > 0.7, 60)\n"
    sources = f"comm.recv(buffer, 1)\n{PAST_THE_NOTICE}", slow + "comm.send(buffer, 0)\n"
    with rank_scripts(join + sources[0], join + sources[1] + "comm.synchronize()") as (idle, _):
        errors = idle.communicate(timeout=60)[1]
    assert idle.returncode == 0 and "nccl4py" not in errors, errors


@pytest.mark.real_rccl
def test_a_wait_for_submitted_calls_keeps_their_timeout():
    source = "comm.timeout = 0.5; future = comm.submit(comm.recv, buffer, 1); comm.destroy()\n"
    source += "assert isinstance(future.exception(), TimeoutError)"
    with rank_scripts(JOIN + source, JOIN + IDLE) as (waiter, _):
        finish(waiter)


@pytest.mark.parametrize("first_call", [False, True])
def test_a_rank_that_has_gone_ahead_is_ended_with_the_difference(gpu_library, first_call):
    start = JOIN + "mock_hip.hold_kernels()\n" if first_call else CONNECT
    ahead = start + "reduce(nc.MAX); read(); print('wrong')"
    later = """
from nccl._waiting import wait_until
((other, _),) = comm._handle.seating.neighbours()
assert wait_until(lambda: other.turns > comm._handle.seat.turns, 60)
with pytest.raises(nc.RanksDiffer):
    reduce()
input()
"""
    with rank_scripts(ahead, start + later) as (first, second):
        output, errors = first.communicate(timeout=60)
        assert second.communicate("\n", timeout=60) and second.returncode == 0
    assert first.returncode in (1, 124) and "wrong" not in output
    assert re.search("rank 0: allreduce .* op MAX\n  rank 1: allreduce .* op SUM", errors)


@pytest.mark.host
def test_a_call_that_succeeds_only_by_being_aborted_raises(tmp_path):
    source = """
        import numpy as np, pytest, nccl.core as nc
        (comm, other), values = nc.Communicator.init_all(2), np.ones(2)
        ahead = comm.submit(comm.allreduce, values, values, nc.SUM)
        while not comm._handle.seat.turns:
            pass
        with pytest.raises(nc.RanksDiffer):
            other.broadcast(values, values, 0)
        assert isinstance(ahead.exception(60), nc.RanksDiffer)
        """
    like_a_gpus = """
        int usleep(unsigned);
        static _Atomic int aborts;
        int ncclCommAbort(void *comm) { aborts++; return 0; }
        int ncclAllReduce(void) { while (aborts < 2) usleep(1000); return 0; }
        """
    run_script(source, env=altered_host_backend(tmp_path, source=like_a_gpus))


@pytest.mark.parametrize("call", ["reduce()", "comm.recv(buffer, 1)"])
def test_ctrl_c_ends_a_first_call_whose_peer_is_absent(call):
    source = f"""
mock_hip.hold_kernels()
import threading
from nccl._waiting import wait_until
def announce():
    wait_until(lambda: comm._handle.begun and comm._handle.seat.quiet > 0.2, 60)
    print(flush=True)
threading.Thread(target=announce).start()
with pytest.raises(KeyboardInterrupt):
    {call}
    comm.synchronize()
"""
    with rank_scripts(JOIN + source, JOIN + IDLE) as (waiter, _):
        read_line(waiter)
        waiter.send_signal(signal.SIGINT)
        finish(waiter, 10)


@pytest.mark.kernels
def test_a_programs_own_handler_for_ctrl_c_aborts_nothing():
    source = """
import os, threading
from nccl._waiting import wait_until
signal.signal(signal.SIGINT, lambda *_: None)
def interrupt():
    wait_until(lambda: comm._handle.begun, 60)
    os.kill(os.getpid(), signal.SIGINT)
    wait_until(lambda: comm._handle.seat.quiet > 1, 60)
    print(flush=True)
threading.Thread(target=interrupt).start()
assert_works(comm)
"""
    with rank_scripts(JOIN + source, JOIN + "input(); assert_works(comm)") as (waiter, late):
        read_line(waiter)
        print(file=late.stdin, flush=True)
        finish(waiter), finish(late)


@pytest.mark.parametrize("burst", [33, 40, 100])
def test_a_timeout_finds_the_call_in_a_burst_that_has_no_event(gpu_library, burst):
    calls = f"comm.timeout = 600\nfor _ in range(100 + {burst}): reduce()\n"
    start = JOIN + "for _ in range(70): reduce()\nread()\n" + calls
    stuck = "mock_hip.hold_kernels(); reduce(); comm._handle.timekeeper.own_timeout = 2\n"
    stuck += "print(flush=True); read()"
    with rank_scripts(start + stuck, start + IDLE) as (waiter, _):
        read_line(waiter)
        errors = waiter.communicate(timeout=25)[1]  # which 16 times the timeout would overrun
    assert waiter.returncode == 124 and f"rank 1 stopped after call {170 + burst} " in errors, (
        errors
    )


def test_status_shows_who_is_behind():
    with rank_scripts(CONNECT + "reduce(); read()", CONNECT + IDLE) as (first, second):
        read_line(second)

        def own_job():
            jobs = launch(*NCCL4PY, "status").stdout.split("Job ")
            return next(job for job in jobs if re.search(rf" {second.pid} ", job))

        assert wait_until(lambda: "stopped after call 1" in own_job(), 60)
        shown = own_job()
    assert '"tp": 2 ranks' in shown
    assert re.search(rf"0 +- +{first.pid} +2 +allreduce of 3 float32, op SUM: (queued|in l)", shown)
    assert re.search(rf"1 +- +{second.pid} +1 +1 +allreduce .* s ago", shown)
    assert not re.search(rf" {second.pid} ", launch(*NCCL4PY, "status").stdout)
