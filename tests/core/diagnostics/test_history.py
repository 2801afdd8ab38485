"""What a communicator remembers of its calls, and where that shows: dumps, errors and profiles."""

import json
import pickle
import signal

import numpy as np
import pytest

import nccl.core as nc
from nccl import _dumps
from nccl._waiting import wait_until
from support.compiler import compile_library
from support.ranks import rank_scripts, run_ranks, run_threads
from support.scripts import finish, read_line, run_script, start_script


def test_every_kind_of_call_is_recorded_in_order(mem):
    def body(comm):
        one, two, peer = mem.zeros(1, "int32"), mem.zeros(2, "int32"), 1 - comm.rank
        comm.reduce(one, one, nc.MAX, 1)
        with pytest.raises(KeyError), nc.group():
            comm.allreduce(one, one, nc.SUM)
            raise KeyError
        with nc.group():
            comm.send(one, peer)
            comm.recv(two[:1], peer)
        comm.split(0).destroy()
        comm.allgatherv(one, two, [1, 1])
        comm.broadcast(*[mem.zeros(3, "complex64")] * 2, 0)
        comm.synchronize()
        return [tuple(call) for call in comm.history()]

    done = "finished", None
    assert run_ranks(2, body, fresh=True)[0] == [
        (1, 1, "reduce", 1, "int32", "MAX", 1, None, *done),
        (2, None, "send", 1, "int32", None, None, 1, *done),
        (3, None, "recv", 1, "int32", None, None, 1, *done),
        (4, 2, "split", None, None, None, None, None, *done),
        (5, 3, "allgatherv", None, "int32", None, None, None, *done),
        (6, 4, "broadcast", 3, "complex64", None, 0, None, *done),
    ]


def test_the_ring_keeps_the_last_calls_and_outlives_the_handle(comm, mem):
    values = mem.zeros(2)
    with comm.create_pre_mul_sum(1.0, nc.FLOAT32) as op:
        for _ in range(2500):
            comm.allreduce(values, values, nc.SUM)
        comm.allreduce(values, values, op)
    comm.destroy()
    history = comm.history()
    assert [call.sequence for call in history] == list(range(1478, 2502))
    assert str(history[-1]) == "allreduce of 2 float32, op custom"


@pytest.mark.host
@pytest.mark.parametrize("grouped", [False, True])
def test_an_error_names_its_place_and_the_lost_peer(grouped):
    comm, peer = nc.Communicator.init_all(2)
    comm.name, values = "tp", np.ones(4, np.float32)
    peer.abort()
    with pytest.raises(nc.NCCLError) as caught:
        if grouped:
            comm.sendrecv(values[:1], 1, values[1:], 1)
        comm.allreduce(values, values, nc.SUM)
    comm.abort()
    call = "send of 1 float32, peer 1; recv of 3" if grouped else "call 1: allreduce of 4 float32"
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.comm_name, error.rank, error.peer) == ("tp", 0, 1)
        assert 'rank 0 of 2 on "tp"' in str(error) and call in str(error)
        assert str(error).count("shrink") == 1


@pytest.mark.host
def test_an_error_names_the_call_of_its_group(comm):
    values = np.ones(4)
    with pytest.raises(nc.NCCLError, match="2 of its group's 2,002: reduce of 4"), nc.group():
        comm.broadcast(values, values, 0)
        comm.reduce(values, np.ones(4), 99, 0)
        for _ in range(2000):
            comm.broadcast(values, values, 0)


@pytest.mark.host
def test_advice_appears_once():
    comms = nc.Communicator.init_all(2)

    def body(rank):
        values = np.ones(1 + rank)
        assert comms[rank].ptr  # Once that is lent, it is the library that finds the difference.
        with comms[rank] as comm, pytest.raises(nc.NCCLError) as caught:
            comm.allreduce(values, values, nc.SUM)
        return str(caught.value)

    for message in run_threads(2, body):
        assert message.count("the same collective") + message.count("Check that") == 1, message


JOIN = """
comm = nc.Communicator.init(nranks, rank, unique_id, timeout=60)
assert_works(comm)
child, values = comm.split(0), mem.zeros(3)
"""


def dumps_in(folder):
    """With only what each process tells of itself."""
    dumps = [_dumps.read(str(path)) for path in folder.glob("*.json")]
    for dump in dumps:
        dump["communicators"] = [each for each in dump["communicators"] if each["own"]]
    return sorted(dumps, key=lambda dump: dump["communicators"][0]["rank"])


@pytest.mark.host
def test_a_timeout_and_a_signal_leave_dumps_that_belong_together(tmp_path):
    env = {"NCCL4PY_DUMP_DIR": tmp_path / "new", "NCCL4PY_DUMP_SIGNAL": "usr1"}
    waiter = JOIN + "comm.timeout = 0.1; comm.allreduce(values, values, nc.SUM)"
    with rank_scripts(waiter, JOIN + "input(); print('goes on')", env=env) as (first, late):
        assert "TimeoutError" in first.communicate(timeout=60)[1]
        late.send_signal(signal.SIGUSR1)
        assert wait_until(lambda: len(dumps_in(tmp_path / "new")) == 2, 60)
        print(file=late.stdin, flush=True)
        assert finish(late) == "goes on\n"
    dumps = dumps_in(tmp_path / "new")
    assert [dump["reason"] for dump in dumps] == ["timeout", "signal"]
    waiting, stopped = (sorted(dump["communicators"], key=lambda c: c["id"]) for dump in dumps)
    assert [each["id"] for each in waiting] == [each["id"] for each in stopped]
    assert [each["collectives"] for each in waiting + stopped] == [3, 0, 2, 0]
    last = dict(zip(dumps[0]["fields"], waiting[0]["calls"][-1], strict=True))
    assert (last["kind"], last["progress"]) == ("allreduce", "failed")


ALONE = "import nccl.core as nc; comm = nc.Communicator.init(1, 0, nc.get_unique_id())\n"


def test_a_fatal_signal_dumps_while_the_program_is_blocked_in_c(tmp_path):
    source = ALONE + "import ctypes; print(flush=True)\nwhile True: ctypes.CDLL(None).sleep(99)"
    env = {"NCCL4PY_DUMP_DIR": tmp_path, "NCCL4PY_DUMP_SIGNAL": "SIGTERM"}
    with start_script(source, env=env) as process:
        read_line(process)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert [dump["reason"] for dump in dumps_in(tmp_path)] == ["signal"]


@pytest.mark.parametrize(("ending", "dumps"), [("1 / 0", 1), ("pass", 0)])
def test_only_a_failure_leaves_a_dump(tmp_path, ending, dumps):
    run_script(ALONE + f"with comm: {ending}", env={"NCCL4PY_DUMP_DIR": tmp_path}, check=False)
    assert len(list(tmp_path.iterdir())) == dumps
    for dump in dumps_in(tmp_path):
        assert "ZeroDivisionError" in dump["communicators"][0]["error"]


@pytest.mark.host
def test_a_harmless_error_does_not_hide_a_later_failure(tmp_path):
    source = """
    import contextlib, numpy as np, nccl.core as nc
    (comm, idle), values = nc.Communicator.init_all(2, call_timeout=0.01), np.ones(1)
    for op in (99, nc.SUM):
        with contextlib.suppress(nc.NCCLError):
            comm.allreduce(values, values, op)
    """
    run_script(source, env={"NCCL4PY_DUMP_DIR": tmp_path})
    (dump,) = dumps_in(tmp_path)
    assert dump["reason"] == "timeout"
    assert sorted(each["collectives"] for each in dump["communicators"]) == [0, 2]


def test_a_dump_that_cannot_be_written_does_not_hide_the_failure(tmp_path):
    (tmp_path / "file").touch()
    env = {"NCCL4PY_DUMP_DIR": tmp_path / "file"}
    errors = run_script(ALONE + "with comm: 1 / 0", env=env, check=False).stderr
    assert "NCCL4PY_DUMP_DIR" in errors and "ZeroDivisionError" in errors.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:-9], "cut off"),
        (lambda text: "[1]", "not a dump"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3"),
    ],
)
def test_an_unreadable_dump_says_why(tmp_path, change, words):
    _dumps.write(str(tmp_path), "signal", [], [])
    (path,) = tmp_path.iterdir()
    path.write_text(change(path.read_text()))
    with pytest.raises(_dumps.UnreadableDump, match=words):
        _dumps.read(str(path))


ROCTX = r"""
#include <stdio.h>
int roctxRangePushA(const char *name) { printf("push %s\n", name); return fflush(stdout); }
int roctxRangePop(void) { puts("pop"); return fflush(stdout); }
"""


@pytest.mark.host
@pytest.mark.parametrize("asked", ["1", None])
def test_calls_are_ranges_for_a_stand_in_profiler(tmp_path, asked):
    compile_library(ROCTX, tmp_path / "librocprofiler-sdk-roctx.so.1")
    source = """
import numpy as np
comm.name, values = "tp", np.ones(4096, np.float16)
comm.allreduce(values, values, nc.SUM)
comm.sendrecv(values, 0, values.copy(), 0)
"""
    env = {"LD_LIBRARY_PATH": tmp_path, "NCCL4PY_ROCTX": asked}
    ranges = ['push nccl4py "tp" allreduce of 4,096 float16, op SUM', "pop"]
    ranges += ['push nccl4py "tp" group of 2 calls', "pop"]
    assert run_script(ALONE + source, env=env).stdout.splitlines() == (ranges if asked else [])
