"""The host backend when ranks die, leave or disagree."""

import re
import signal
import time

import numpy as np
import pytest

import nccl.core as nc
from host.watching import await_naps, await_segment, release
from nccl.bindings import NCCLError, Result
from support.checks import assert_works
from support.processes import unix_sockets
from support.ranks import rank_scripts, run_ranks, run_threads
from support.scripts import finish, read_line

pytestmark = pytest.mark.host

JOIN = "comm = nc.Communicator.init(nranks, rank, unique_id); data = mem.zeros(300_000)\n"
IDLE = "print('ready'); sys.stdin.read()\n"
PAUSE = "sys.stdin.readline()\n"


def failing(statement: str, warm_up: str = "pass") -> str:
    """Source that runs `statement`, and prints when and how it failed."""
    return (
        "from nccl.bindings import NCCLError\n"
        "try:\n"
        f"    {warm_up}; print('ready'); {statement}\n"
        "except NCCLError as error:\n"
        "    print(time.monotonic(), error.status, repr(str(error)))\n"
    )


def await_ready(processes):
    assert [read_line(process) for process in processes] == ["ready"] * len(processes)


def kill_and_check(processes, victim, waiting):
    killed_at = time.monotonic()
    processes[victim].kill()
    for rank in waiting:
        when, status, message = read_line(processes[rank]).split(" ", 2)
        assert int(status) == Result.RemoteError
        assert f"rank {victim} (pid {processes[victim].pid}) died" in message
        assert 0 < float(when) - killed_at < 2


def kill_during_waits(processes, victim, waiting):
    await_ready(processes)
    for rank in waiting:
        await_naps(processes[rank])
    kill_and_check(processes, victim, waiting)


WORK = {
    "allreduce": "comm.allreduce(data, data, nc.SUM)",
    "large allreduce": "comm.allreduce(large, large, nc.SUM)",
    "split": "comm.split(0, rank).destroy()",
}


@pytest.mark.parametrize("work", WORK)
def test_kill_in_the_middle_of_work(work):
    source = JOIN + "large = mem.zeros(2_000_000)\n"
    source += failing(f"[{WORK[work]} for _ in iter(int, 1)]", warm_up=WORK[work])
    with rank_scripts(*[source] * 3) as processes:
        await_ready(processes)
        kill_and_check(processes, victim=1, waiting=[0, 2])


def test_kill_reaches_a_rank_that_waits_for_another():
    sources = [JOIN + failing(f"comm.recv(data, {peer})") for peer in (1, 2)]
    with rank_scripts(*sources, JOIN + IDLE) as processes:
        kill_during_waits(processes, victim=2, waiting=[0, 1])


def test_kill_is_noticed_while_a_third_rank_is_late():
    calling = JOIN + failing("comm.broadcast(data, data, 0)")
    with rank_scripts(calling, calling, JOIN + IDLE) as processes:
        kill_during_waits(processes, victim=1, waiting=[0])


@pytest.mark.parametrize("victim", [0, 1], ids=["first to arrive", "second"])
def test_kill_during_init(victim):
    joining = failing("sys.stdin.readline(); nc.Communicator.init(nranks, rank, unique_id)")
    with rank_scripts(joining, joining, nranks=3) as processes:
        await_ready(processes)
        for process in processes:
            release(process)
            await_segment(process)
        kill_and_check(processes, victim, waiting=[1 - victim])


@pytest.mark.needs("shrink")
def test_survivors_shrink_and_go_on():
    survivor = JOIN + failing("comm.allreduce(data, data, nc.SUM)")
    survivor += "rest = comm.shrink([0], flag=nc.CommShrinkFlag.ABORT); comm.abort()\n"
    survivor += "assert_works(rest); print(rest.rank, rest.nranks)"
    with rank_scripts(JOIN + IDLE, survivor, survivor) as processes:
        kill_during_waits(processes, victim=0, waiting=[1, 2])
        assert [read_line(process) for process in processes[1:]] == ["0 2", "1 2"]


def test_asynchronous_state_tells_a_kill_from_an_exit():
    watcher = JOIN + "for _ in sys.stdin: print(int(comm.get_async_error()))"
    with rank_scripts(watcher, JOIN, JOIN + IDLE) as (watching, exiting, killed):

        def state():
            release(watching)
            return int(read_line(watching))

        read_line(killed)
        finish(exiting)
        assert state() == Result.Success
        killed.kill()
        killed.wait()
        assert state() == Result.RemoteError


def test_stopped_rank_is_only_slow():
    source = JOIN + "print('ready')\n" + PAUSE + "assert_works(comm)"
    with rank_scripts(source, source) as processes:
        await_ready(processes)
        processes[1].send_signal(signal.SIGSTOP)
        for process in processes:
            release(process)
        await_naps(processes[0], 8)
        processes[1].send_signal(signal.SIGCONT)
        for process in processes:
            finish(process)


def test_rank_that_vanishes_after_its_last_call_fails_nobody():
    start, end = JOIN + "comm.allreduce(data, data, nc.SUM)\n", "comm.synchronize(); comm.destroy()"
    with rank_scripts(
        start + "comm.recv(data, 1)\n" + end,
        start + PAUSE + "comm.send(data, 0)\n" + end,
        start + "import os; os._exit(0)",
    ) as (receiver, sender, vanishing):
        finish(vanishing)
        await_naps(receiver, 4)
        release(sender)
        finish(sender)
        finish(receiver)


def test_forked_child_does_not_keep_a_dead_rank_alive():
    forking = JOIN + (
        "import os\n"
        "if os.fork() == 0:\n"
        "    assert 'memfd:nccl4py' not in open('/proc/self/maps').read()\n"
        "    assert_works(nc.Communicator.init(1, 0, nc.get_unique_id()))\n"
        "    print('ready'); sys.stdin.read(); os._exit(0)\n"
        "signal.pause()"
    )
    with rank_scripts(JOIN + failing("comm.recv(data, 1)"), forking) as processes:
        kill_during_waits(processes, victim=1, waiting=[0])


def test_nothing_is_left_when_every_rank_is_killed():
    def traces(pid):
        with open(f"/proc/{pid}/maps") as maps:
            shared = [row.split(None, 5)[5].strip() for row in maps if " rw-s " in row]
        return unix_sockets(pid), shared

    with rank_scripts(JOIN + IDLE, JOIN + IDLE) as processes:
        await_ready(processes)
        (lifeline,), shared = traces(processes[0].pid)
    # They have no name that could outlive the ranks.
    assert sorted(shared) == ["/memfd:nccl4py (deleted)", "/memfd:nccl4py-page (deleted)"]
    with open("/proc/net/unix") as table:
        assert lifeline.startswith("@") and lifeline[:-1] not in table.read()


@pytest.mark.parametrize(("how", "fate"), [("destroy", "destroyed"), ("abort", "aborted")])
def test_call_that_needs_a_rank_that_has_left(how, fate):
    def body(comm):
        if comm.rank == 1:
            return getattr(comm, how)()
        with pytest.raises(NCCLError, match=rf"rank 1 \(pid \d+\) has {fate}"):
            assert_works(comm)

    run_ranks(3, body, fresh=True)


def f32(count):
    return np.ones(count, np.float32)


def allreduce(buffer, op=nc.SUM):
    return lambda comm: comm.allreduce(buffer, buffer.copy(), op)


# What ranks 0 and 1 call, what rank 2 calls, and the two sides that every error must show.
DISAGREEMENTS = {
    "count": (allreduce(f32(4)), allreduce(f32(5)), "count=4", "count=5"),
    "empty": (allreduce(f32(4)), allreduce(f32(0)), "count=4", "count=0"),
    "large": (allreduce(f32(400_000)), allreduce(f32(400_001)), "count=400000", "count=400001"),
    "dtype": (allreduce(f32(4)), allreduce(np.ones(4, np.int32)), "=float32", "=int32"),
    "op": (allreduce(f32(4)), allreduce(f32(4), nc.MAX), "op=sum", "op=max"),
    "root": (
        lambda comm: comm.broadcast(f32(4), f32(4), 0),
        lambda comm: comm.broadcast(f32(4), f32(4), 2),
        *("root=0", "root=2"),
    ),
    "collective": (
        allreduce(f32(4)),
        lambda comm: comm.allgather(f32(4), f32(12)),
        *("AllReduce(", "AllGather("),
    ),
    "split": (allreduce(f32(4)), lambda comm: comm.split(0), "AllReduce(", "CommSplit"),
    "send": (allreduce(f32(4)), lambda comm: comm.send(f32(4), 0), "AllReduce(", "Send("),
    "uneven": (
        lambda comm: comm.alltoallv(f32(3), f32(3), [1, 1, 1], [1, 1, 1]),
        lambda comm: comm.alltoallv(f32(4), f32(3), [2, 1, 1], [1, 1, 1]),
        *("rank 2 sends 2", "rank 0 expects 1"),
    ),
}


def message_of(call, comm):
    assert comm.ptr  # Once that is lent, only the library compares the calls.
    with pytest.raises(NCCLError) as caught:
        call(comm)
    assert caught.value.status == Result.InvalidUsage
    return str(caught.value)


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_every_rank_sees_both_sides_of_a_disagreement(case):
    usual, odd, *sides = DISAGREEMENTS[case]
    for message in run_ranks(3, lambda comm: message_of(odd if comm.rank == 2 else usual, comm)):
        assert all(side in message for side in [*sides, "rank 2"]), message


def test_mismatched_receive_fails_the_sender_too_and_writes_nothing():
    def body(comm):
        buffer = np.full(4 + comm.rank, comm.rank, np.float32)
        message = message_of(
            lambda _: (comm.recv if comm.rank else comm.send)(buffer, 1 - comm.rank), comm
        )
        assert (buffer == comm.rank).all()
        return message

    for message in run_ranks(2, body):
        assert re.search(r"rank 0 called Send\(count=4.*rank 1 called Recv\(count=5", message)


def test_a_receive_that_has_just_begun_to_wait_lets_no_other_send_go():
    def body(comm):
        for _ in range(30):
            with comm.split(0, comm.rank) as pair:
                pair.barrier()
                assert pair.ptr
                call = pair.recv if pair.rank else pair.send
                with pytest.raises(NCCLError, match="disagree"):
                    call(np.zeros(4 + pair.rank), 1 - pair.rank)

    run_ranks(2, body)


def test_a_send_fails_if_its_receiver_was_killed_while_it_waited():
    sender = JOIN + PAUSE + failing("comm.send(data[:4], 1); print('sent')")
    with rank_scripts(sender, JOIN + failing("comm.recv(data[:4], 0)")) as (first, second):
        await_ready([second])
        await_naps(second)
        second.kill()
        second.wait()
        release(first)
        await_ready([first])
        assert "died" in read_line(first)


@pytest.mark.parametrize("call", ["send", "recv"])
def test_ranks_that_wait_for_each_other_are_told_to_group(call):
    def exchange(comm):
        getattr(comm, call)(f32(4), 1 - comm.rank)

    for message in run_ranks(2, lambda comm: message_of(exchange, comm)):
        assert "deadlock" in message and "group" in message


def test_send_to_self_needs_its_receive(comm):
    assert "Nothing matches Send" in message_of(lambda _: comm.send(f32(4), 0), comm)


@pytest.mark.needs("shrink")
def test_survivors_that_exclude_different_ranks():
    comms = nc.Communicator.init_all(4)

    def shrink(rank):
        return message_of(lambda comm: comm.shrink([2, 3] if rank else [3]), comms[rank])

    for message in run_threads(2, shrink):
        assert "excludes rank 3" in message and "excludes ranks 2, 3" in message
    for comm in comms:
        comm.destroy()


def test_failure_is_reported_again_by_synchronize_and_by_later_calls():
    def body(comm):
        first = message_of(allreduce(f32(4 + comm.rank)), comm)
        later = [message_of(call, comm) for call in (type(comm).synchronize, allreduce(f32(1)))]
        assert all("count=5" in message for message in [first, *later])

    run_ranks(2, body)
