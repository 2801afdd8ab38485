"""Who may join a communicator of the host backend, and what it takes from the machine."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import nccl.core as nc
from host.watching import await_naps, release
from nccl._waiting import wait_until
from nccl.bindings import NCCLError, Result
from support.checks import assert_works
from support.launchers import NOBODY, skip_without_other_users
from support.processes import unix_sockets
from support.ranks import rank_scripts, run_rank_scripts, run_ranks, run_threads
from support.scripts import environment, finish, read_line, run_script

pytestmark = pytest.mark.host


def refusal(nranks, rank, unique_id):
    """The message of an init that must fail, and not by its timeout."""
    with pytest.raises(NCCLError) as caught:
        nc.Communicator.init(nranks, rank, unique_id, timeout=20)
    return str(caught.value)


def forged(offset):
    """An id with one byte changed, and a checksum (64-bit FNV-1a, at the end) to suit."""
    content = bytearray(bytes(nc.get_unique_id())[:-8])
    content[offset] ^= 1
    checksum = 0xCBF29CE484222325
    for byte in content:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return nc.UniqueId.from_bytes(content + checksum.to_bytes(8, sys.byteorder))


@pytest.mark.parametrize("offset", [0, 40, 127])
def test_damaged_id(offset):
    content = bytearray(bytes(nc.get_unique_id()))
    content[offset] ^= 1
    assert "damaged" in refusal(2, 0, nc.UniqueId.from_bytes(content))


@pytest.mark.parametrize(
    ("offset", "origin"),
    [(8, "version"), (12, "user"), (16, "machine"), (24, "network namespace")],
)
def test_id_from_elsewhere(offset, origin):
    assert f"another {origin}" in refusal(2, 0, forged(offset))


def test_more_than_64_ranks():
    assert "1 to 64 ranks, not 65" in refusal(65, 0, nc.get_unique_id())


@pytest.mark.parametrize("ranks", [(0, 0), (0, 1, 1), (0, 0, 2)], ids=str)
def test_duplicate_rank_fails_everyone(ranks):
    unique_id = nc.get_unique_id()

    for message in run_threads(len(ranks), lambda i: refusal(len(ranks), ranks[i], unique_id)):
        assert f"claim rank {ranks[1]}" in message


def test_late_duplicate_leaves_the_communicator_alone():
    unique_id = nc.get_unique_id()

    def body(rank):
        with nc.Communicator.init(2, rank, unique_id) as comm:
            if rank == 0:
                assert "claim rank 1" in refusal(2, 1, unique_id)
            assert_works(comm)

    run_threads(2, body)


def test_ranks_that_disagree_on_the_size():
    unique_id = nc.get_unique_id()
    for message in run_threads(2, lambda rank: refusal(2 + rank, rank, unique_id)):
        assert "nranks=2" in message and "nranks=3" in message


def test_id_holds_no_thread_and_once_used_no_descriptor():
    run_script("""
        import os
        import nccl.core as nc

        def held(kind):
            return len(os.listdir(f"/proc/self/{kind}"))

        nc.backend()
        descriptors, threads = held("fd"), held("task")
        ids = [nc.get_unique_id() for _ in range(20)]
        assert len(set(map(bytes, ids))) == 20 and held("task") == threads
        for unique_id in ids:
            nc.Communicator.init(1, 0, unique_id).destroy()
        assert held("fd") == descriptors
    """)


def socket_names(pid, listening=False):
    """Those of the library, which a page's socket is not."""
    return {name[1:] for name in unix_sockets(pid, listening) if name and "page" not in name}


def test_another_user_cannot_learn_or_spend_an_id():
    source = f"""
        import contextlib, os, socket
        import nccl.core as nc
        from host.test_joining import socket_names

        unique_id = nc.get_unique_id()
        (name,) = socket_names(os.getpid())
        secret = bytes(unique_id)[32:48]
        assert secret[:8][::-1].hex() not in name and secret[8:][::-1].hex() not in name
        os.seteuid({NOBODY})
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            with socket.socket(socket.AF_UNIX, kind) as other, contextlib.suppress(ConnectionError):
                other.setblocking(False)
                other.connect(f"\\0{{name}}")
                for size in range(1000):
                    other.send(bytes(size % 10))
        os.seteuid(0)
        nc.get_unique_id()  # This closes the sockets of ids that seem to be spent.
        nc.Communicator.init(1, 0, unique_id).destroy()
    """
    skip_without_other_users()
    run_script(source)


def test_another_user_gets_nothing_and_disturbs_nothing():
    skip_without_other_users()
    first = "comm = nc.Communicator.init(2, 0, unique_id); assert_works(comm)"
    second = f"""
        import array  # For recv_fds: the other user may be unable to read this Python's files.
        import os, socket, struct
        from nccl.bindings import NCCLError

        meeting_point = input()
        assert_works(nc.Communicator.init(1, 0, nc.get_unique_id()))  # Imports all that is needed.
        os.seteuid({NOBODY})
        try:
            nc.Communicator.init(2, 1, unique_id, timeout=20)
        except NCCLError as error:
            print("another user" in str(error))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as direct:
            direct.connect(f"\\0{{meeting_point}}")
            try:
                direct.send(struct.pack("4i16x", 1, 2, os.getpid(), 0))  # Asks to be rank 1.
                print(socket.recv_fds(direct, 1024, 1)[:2] == (b"", []))
            except ConnectionError:
                print(True)
        os.seteuid(0)
        assert_works(nc.Communicator.init(2, 1, unique_id))
    """
    with rank_scripts(first, second) as (host, guest):
        assert wait_until(lambda: socket_names(host.pid, listening=True), 60)
        print(*socket_names(host.pid, listening=True), file=guest.stdin, flush=True)
        assert finish(guest).split() == ["True", "True"]
        finish(host)


def test_failed_allocation_is_an_error_on_every_rank():
    source = """
        import resource
        from nccl.bindings import NCCLError

        assert_works(nc.Communicator.init(1, 0, nc.get_unique_id()))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, limits[1]))
        try:
            nc.Communicator.init(nranks, rank, unique_id, timeout=20)
        except NCCLError as error:
            print(error.status, "KiB of shared memory" in str(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_works(nc.Communicator.init(1, 0, nc.get_unique_id()))
    """
    for output in run_rank_scripts(source, source):
        status, explained = output.split()
        assert int(status) in (Result.SystemError, Result.RemoteError) and explained == "True"


def test_running_out_of_descriptors_is_an_error():
    source = """
        import os, resource
        from nccl.bindings import NCCLError

        assert_works(nc.Communicator.init(1, 0, nc.get_unique_id()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        kept = []
        try:
            while True:
                kept.append(nc.Communicator.init(1, 0, nc.get_unique_id()))
        except NCCLError as error:
            print(error.status, "ulimit" in str(error))
        assert_works(kept[0])
    """
    assert run_rank_scripts(source) == [f"{Result.SystemError:d} True\n"]


def test_full_dev_shm_does_not_matter():
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec"]
    fill = "mount -t tmpfs -o size=4k none /dev/shm; head -c 4096 /dev/zero >/dev/shm/full"
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, fill], capture_output=True).returncode
    ):
        pytest.skip("cannot make a mount namespace here")
    done = subprocess.run(
        [*private, f'{fill}; exec "$0" -m nccl selftest -n 2', sys.executable],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("nranks", "most_mib"), [(2, 2), (8, 16), (64, 40)])
def test_shared_memory_is_bounded(nranks, most_mib):
    done = run_script(
        """
        import sys
        import numpy as np
        import nccl.core as nc

        def mapped():
            spans = [row.split()[0] for row in open("/proc/self/maps") if "memfd:nccl4py " in row]
            return sum(int(s.split("-")[1], 16) - int(s.split("-")[0], 16) for s in spans)

        comms = nc.Communicator.init_all(int(sys.argv[1]))
        buffers = [np.ones(2**23 // len(comms), np.float32) for _ in comms]
        before = mapped()
        with nc.group():
            for comm, buffer in zip(comms, buffers):
                comm.allreduce(buffer, buffer, nc.SUM)
        assert all((buffer == len(comms)).all() for buffer in buffers) and mapped() == before
        for comm in comms:
            comm.destroy()
        print(before, mapped())
        """,
        nranks,
    )
    during, after = map(int, done.stdout.split())
    assert 0 < during <= most_mib * 2**20 and after == 0


def test_64_processes():
    source = """
        import os
        import numpy as np

        for rank in range(nranks):
            if os.fork() == 0:
                comm = nc.Communicator.init(nranks, rank, unique_id)
                assert_works(comm)
                got = np.zeros(nranks, np.int32)
                comm.alltoall(np.arange(nranks, dtype=np.int32) + 100 * rank, got)
                os._exit(got.tolist() != [100 * peer + rank for peer in range(nranks)])
        print(sum(os.wait()[1] == 0 for _ in range(nranks)))
    """
    assert run_rank_scripts(source, nranks=64, env={"OPENBLAS_NUM_THREADS": 1}) == ["64\n"]


def test_waiting_rank_sleeps():
    source = """
        comm = nc.Communicator.init(nranks, rank, unique_id)
        assert_works(comm)
        print("ready")
        start, busy = time.monotonic(), time.thread_time()
        if rank:
            sys.stdin.readline()
        assert_works(comm)
        print((time.thread_time() - busy) / (time.monotonic() - start))
    """
    with rank_scripts(source, source) as (waiting, late):
        read_line(waiting)
        await_naps(waiting, 8)
        release(late)
        assert float(read_line(waiting)) < 0.2
        finish(late)


def test_large_calls_when_one_rank_cannot_read_its_peers():
    source = """
        import os
        import numpy as np

        os.environ["NCCL_P2P_DISABLE"] = str(rank)
        comm = nc.Communicator.init(nranks, rank, unique_id)
        assert_works(comm)
        own, got = np.arange(2.0**19) + rank, np.zeros(2**19)
        with nc.group():
            comm.send(own, 1 - rank)
            comm.recv(got, 1 - rank)
        assert (got - own == 1 - 2 * rank).all()
        comm.allreduce(own, own, nc.SUM)
        assert (own == 2 * np.arange(2**19) + 1).all()
    """
    run_rank_scripts(source, source)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("count", [100, 100_000])
def test_all_ranks_get_the_bits_of_a_sum_in_rank_order(dtype, count):
    inputs = np.random.default_rng(0).normal(size=(5, count)).astype(dtype)

    def body(comm):
        comm.allreduce(values := inputs[comm.rank].copy(), values, nc.SUM)
        return values.tobytes()

    expected = sum(inputs.astype(np.promote_types(dtype, "float32"))).astype(dtype)
    assert set(run_ranks(5, body)) == {expected.tobytes()}
