import functools
import textwrap

import pytest

from support.altered import altered_host_backend
from support.scripts import TESTS, run_script

PRELUDE = """
import gc, numpy as np, pytest, nccl.core as nc
from nccl import bindings
from nccl.core import NCCLDevCommRequirements as Requirements
from support.ranks import run_ranks
comm = nc.Communicator.init(1, 0, nc.get_unique_id())
"""


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The variables that select support/device_calls.c as the library of a version."""
    source = (TESTS / "support" / "device_calls.c").read_text()

    @functools.cache
    def build(version):
        folder = tmp_path_factory.mktemp("device")
        return altered_host_backend(folder, source=source, version=version)

    return build


@pytest.fixture
def run(stand_in):
    """Run source over the stand-in, by default as RCCL 2.30.4, and give the words printed."""

    def run(source, version=23004, **variables):
        env = {**stand_in(version), "NCCL_CUMEM_ENABLE": None, **variables}
        return run_script(PRELUDE + textwrap.dedent(source), env=env).stdout.split()

    return run
