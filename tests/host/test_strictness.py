"""What RCCL refuses, or hangs or crashes on, is an error with a reason on the host backend."""

import json
import os
import select
import signal
import traceback

import pytest

from host import c_api
from host.misuses import MISUSES
from nccl.bindings import Result
from support.processes import page_faults
from support.scripts import run_script

HANG_SECONDS = 10
TIMEOUT = 200
# Or else the layout of the heap decides whether a use of freed memory crashes. This also turns off
# the huge pages of the other tests, which are quicker but hide one such crash.
SPOIL_FREED_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}


def hangs(child, reader):
    """Whether `child` stops touching new memory before it answers or ends.

    Time alone cannot tell: RCCL touches 300 MB a rank to join, which takes long on a busy machine.
    """
    faults, idle_seconds = None, 0
    while not select.select([reader], [], [], 1)[0]:
        before, faults = faults, page_faults(child)
        idle_seconds = idle_seconds + 1 if faults == before else 0
        if idle_seconds == HANG_SECONDS:
            return True
    return False


def report(name):
    """Commit a misuse in a child, and print what came of it and the library's messages."""
    reader, writer = os.pipe()
    c_api.library()
    if not (child := os.fork()):
        os.dup2(2, 1)  # RCCL prints there.
        signal.alarm(TIMEOUT)  # In case its parent is killed first.
        try:
            outcome = Result(MISUSES[name][0]()).name, "\n".join(c_api.failures)
        except BaseException:
            outcome = "broken", traceback.format_exc()
        os.write(writer, json.dumps(outcome).encode())
        os._exit(0)
    os.close(writer)
    if stuck := hangs(child, reader):
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    fate = "hangs" if stuck else "crashes"
    print(os.read(reader, 2**16).decode() or json.dumps([fate, f"exit status {status}"]))
    os.close(reader)


def outcomes(*names):
    source = "import sys\nfrom host.test_strictness import report\n"
    source += "for name in sys.argv[1:]: report(name)"
    lines = run_script(source, *names, env=SPOIL_FREED_MEMORY, timeout=TIMEOUT).stdout.splitlines()
    return dict(zip(names, map(json.loads, lines), strict=True))


@pytest.fixture(scope="module")
def table():
    return outcomes(*MISUSES)


@pytest.mark.host
@pytest.mark.needs("shrink", "scalable_init")
@pytest.mark.parametrize("name", MISUSES)
def test_host_backend_gives_a_clear_error(name, table):
    outcome, messages = table[name]
    if (expected := MISUSES[name][1]) is None:
        assert outcome == "Success", messages
    else:
        assert outcome in ("InvalidArgument", "InvalidUsage"), messages
        assert expected in messages


@pytest.mark.real_rccl
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", MISUSES)
def test_rccl_does_not_let_it_through(name):
    is_misuse = MISUSES[name][1] is not None
    for _ in range(4 if is_misuse else 1):  # Some are races, which RCCL survives now and then.
        outcome, messages = outcomes(name)[name]
        if outcome != "Success":
            break
    assert outcome != "broken", messages
    assert (outcome != "Success") == is_misuse, (outcome, messages)
