"""Comparing calls between machines: AMD's RCCL over the mock, on hosts that are network namespaces.

No kernel runs, so only the heartbeats can carry anything from one host to the other.
"""

import re
import subprocess
import sys

import pytest

from support.launchers import launch, write_script

pytestmark = pytest.mark.real_rccl

PRIVATE = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
# This shell is the first host, and the second is a namespace within it. They have no other link.
HOSTS = """
ip link set lo up; hostname first
unshare --net --uts sh -c 'hostname second; touch "$0"; exec sleep 200' "$3/up" & second=$!
trap 'kill $second' EXIT
until [ -e "$3/up" ]; do sleep 0.01; done
ip link add eth0 type veth peer name eth0 netns $second
ip address add 10.9.0.1/24 dev eth0; ip link set eth0 up
there() { nsenter --target $second --net --uts --preserve-credentials "$@"; }
there ip address add 10.9.0.2/24 dev eth0; there ip link set eth0 up; there ip link set lo up
there env RANK=1 HIP_VISIBLE_DEVICES=1 timeout 60 "$1" "$2" 2>"$3/1.log" & other=$!
RANK=0 HIP_VISIBLE_DEVICES=0 timeout 60 "$1" "$2" 2>"$3/0.log" && echo 0 || echo $?
wait $other && echo 0 || echo $?
"""

JOIN = """
import nccl.core as nc
from nccl import _waiting, bindings
from support import arrays, mock_hip
mem = arrays.default_arrays()
world = nc.Communicator.from_env(config=nc.NCCLConfig(comm_name="world"), timeout=60)
assert not world._handle.seating.neighbours()
def reduce(dtype="float32", comm=world):
    comm.allreduce(*[mem.zeros(4, dtype)] * 2, nc.SUM)
def has_failed(comm):
    return _waiting.wait_until(lambda: comm.get_async_error() != nc.Result.Success, 30)
odd = "int32" if world.rank else "float32"
reduce()
"""


@pytest.fixture
def on_two_hosts(tmp_path):
    if subprocess.run([*PRIVATE, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this user cannot make network namespaces with a link between them")

    def run(source):
        """Each rank's exit status and error output."""
        script = write_script(tmp_path, JOIN + source)
        variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": 29500}
        variables |= {"NCCL_SOCKET_IFNAME": "eth0", "NCCL4PY_SHARE_GPU": None, "HOME": tmp_path}
        variables["NCCL_HOSTID"] = "one"  # RCCL's own network would wait for the kernels.
        command = *PRIVATE, "sh", "-ec", HOSTS, "sh", sys.executable, script, tmp_path
        statuses = launch(*command, env=variables).stdout.split()[-2:]
        logs = [(tmp_path / f"{rank}.log").read_text() for rank in range(2)]
        return list(map(int, statuses)), logs

    return run


@pytest.mark.parametrize("comm", ["world", "world.split(0)"])
def test_a_difference_reaches_both_machines_while_they_run(on_two_hosts, comm):
    source = f"comm = {comm}; reduce(odd, comm); reduce(comm=comm); assert has_failed(comm)\n"
    statuses, logs = on_two_hosts(source + "reduce(comm=comm)")
    assert statuses == [1, 1], logs
    for log in logs:
        assert re.search("RanksDiffer.*\n  rank 0: .*4 float32.*\n  rank 1: .*4 int32", log), log


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("reduce(odd)", "the ranks differ on call 2"),
        ("(world.recv if world.rank else world.send)(mem.zeros(4, odd), 1 - world.rank)", "send"),
    ],
    ids=["collective", "send"],
)
def test_a_difference_in_the_last_call_fails_the_destroy(on_two_hosts, source, words):
    statuses, logs = on_two_hosts(f"{source}; world.destroy()")
    assert 1 in statuses and re.search(f"RanksDiffer.*{words}", "".join(logs)), logs


def test_ranks_that_agree_or_make_raw_calls_raise_no_alarm(on_two_hosts):
    source = """
child = world.split(0)
for dtype in ["int32", "float32"] * 20:
    reduce(dtype)
    if world.rank:
        reduce(dtype, child)
    else:
        address, code = nc.buffer.NcclBuffer(kept := mem.zeros(4)).ptr, getattr(nc, dtype.upper())
        bindings.all_reduce(address, address, 4, code, nc.SUM, child.ptr, 0)
world.sendrecv(mem.zeros(1 + world.rank), 1 - world.rank, mem.zeros(2 - world.rank), 1 - world.rank)
reduce("int64", child)
child.destroy(), world.destroy()
"""
    statuses, logs = on_two_hosts(source)
    assert statuses == [0, 0] and "nccl4py" not in "".join(logs), logs


def test_a_stall_names_the_rank_on_the_other_machine(on_two_hosts):
    source = """
import os, pathlib
_waiting.SECONDS_BEFORE_NOTICE = 2
if world.rank == 0:
    mock_hip.hold_kernels()
    reduce()
log = pathlib.Path.home() / "0.log"
os._exit(not _waiting.wait_until(lambda: "still waiting" in log.read_text(), 30))
"""
    statuses, logs = on_two_hosts(source)
    assert statuses == [0, 0], logs
    assert re.search(r"call 2 .*rank 1 stopped after call 1 \(pid \d+ on second\)", logs[0])
