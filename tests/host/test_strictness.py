"""What RCCL refuses, or hangs or crashes on, is an error with a reason on the host backend."""

import json
import os
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from host import c_api
from host.misuses import MISUSES
from nccl.bindings import Result
from support.scripts import run_script

HANG_SECONDS = 10
# Or else the layout of the heap decides whether a use of freed memory crashes.
SPOIL_FREED_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}


def report(name):
    """Commit a misuse in a child, and print what came of it and the library's messages."""
    reader, writer = os.pipe()
    c_api.library()
    if not os.fork():
        os.dup2(2, 1)  # RCCL prints there.
        signal.alarm(HANG_SECONDS)
        try:
            outcome = Result(MISUSES[name][0]()).name, "\n".join(c_api.failures)
        except BaseException:
            outcome = "broken", traceback.format_exc()
        os.write(writer, json.dumps(outcome).encode())
        os._exit(0)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    fate = "hangs" if status == -signal.SIGALRM else "crashes"
    print(os.read(reader, 2**16).decode() or json.dumps([fate, f"exit status {status}"]))
    os.close(reader)


def outcomes(*names):
    source = "import sys\nfrom host.test_strictness import report\n"
    source += "for name in sys.argv[1:]: report(name)"
    lines = run_script(source, *names, env=SPOIL_FREED_MEMORY, timeout=300).stdout.splitlines()
    return dict(zip(names, map(json.loads, lines), strict=True))


@pytest.fixture(scope="module")
def table():
    """Each misuse's outcome. Four processes share them out, so that hangs overlap."""
    names = list(MISUSES)
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda start: outcomes(*names[start::4]), range(4))
    return {name: outcome for part in parts for name, outcome in part.items()}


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
def test_rccl_does_not_let_it_through(name, table):
    outcome, messages = table[name]
    is_misuse = MISUSES[name][1] is not None
    for _ in range(3):  # Some are races, which RCCL survives now and then.
        if is_misuse and outcome == "Success":
            outcome, messages = outcomes(name)[name]
    assert outcome != "broken", messages
    assert (outcome != "Success") == is_misuse, (outcome, messages)
