"""Programs that are written for NVIDIA's nccl4py 0.7.0, under theirs and under ours."""

import contextlib
import json
import os
from pathlib import Path

import pytest

import nccl.core as nc
from support.lsa_team import ONE_LSA_TEAM
from support.machine import on_gpu, own_node
from support.scripts import finish, start_script

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).with_name("upstream_program.py").read_text()
DEVICE_PROGRAM = Path(__file__).with_name("upstream_device_program.py").read_text()


def run_program(*upstream, program=PROGRAM, variables=own_node):
    pytest.importorskip("torch")
    arguments = nc.get_unique_id().as_bytes.hex(), "cuda" if on_gpu() else "cpu", *upstream
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(start_script(program, rank, *arguments, env=variables(rank)))
            for rank in range(2)
        ]
        reports = [json.loads(finish(rank, timeout=90).splitlines()[-1]) for rank in ranks]
    for report in reports:
        assert report["module"].startswith(upstream[0] if upstream else nc.__file__)
    return [report["results"] for report in reports]


@pytest.mark.host
def test_program_runs_on_the_host_backend():
    first, second = run_program()
    assert first["allgather"] == second["exchange"] + first["exchange"]
    assert first["allgather after split"] == first["exchange"] + second["exchange"]
    assert first["bindings"] == list(map(min, first["exchange"], second["exchange"]))
    assert (first["short buffer"], first["closed"]) == ("refused", [False] * 3)


@pytest.fixture
def upstream():
    if not (folder := os.getenv("NCCL4PY_TEST_UPSTREAM")):
        pytest.skip("NVIDIA's nccl4py was not given: see ci/gpu-test --upstream")
    return folder


@pytest.mark.gpu
def test_same_results_as_under_nvidias_package(upstream):
    ours = run_program()
    assert len(ours[0]) > 40
    assert ours == run_program(upstream)


@pytest.mark.gpu
def test_same_results_from_the_device_api(upstream):
    if nc.get_lib_version() < nc.get_version().nccl_bindings:
        pytest.skip("NVIDIA's nccl4py refuses the device API of a library older than itself")
    options = {"program": DEVICE_PROGRAM, "variables": lambda rank: ONE_LSA_TEAM}
    ours = run_program(**options)
    assert [each["peer"] for each in ours] == [[1002, 1003, 1004], [2, 3, 4]]
    assert ours == run_program(upstream, **options)
