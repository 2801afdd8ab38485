"""The device API on a real library, where two ranks on one GPU can form an LSA team."""

import shutil

import pytest

import nccl.core as nc
from support import launchers
from support.lsa_team import ONE_LSA_TEAM
from support.ranks import run_rank_scripts
from support.samples import samples_of
from support.scripts import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.kernels, pytest.mark.needs("device_api")]


def run_example(nranks):
    launchers.require_modules("torch", "triton")
    if not (shutil.which("nvcc") or shutil.which("hipcc")):
        pytest.skip("there is no compiler for kernels")
    example = ROOT / "examples" / "device_api" / "main.py"
    done = launchers.launch(*launchers.run(nranks), example, env=ONE_LSA_TEAM)
    return done.stdout


@pytest.mark.slow
def test_the_example_on_one_rank():
    output = run_example(1)
    assert "rank 0 has after the barrier: [11.0]" in output
    assert ("rank 0 summed the windows: [1.0]" in output) == nc.supports("peer_pointers")


@pytest.mark.slow
@pytest.mark.needs("peer_pointers")
def test_the_example_on_two_ranks():
    output = run_example(2)
    for rank, value in enumerate([21.0, 12.0]):
        assert f"rank {rank} summed the windows: [3.0]" in output
        assert f"rank {rank} has after the barrier: [{value}]" in output


@pytest.mark.needs("peer_pointers")
def test_the_manuals_sample_where_its_guard_holds(tmp_path):
    launchers.require_modules("torch")
    (sample,) = samples_of(ROOT / "docs" / "device-api.md")
    script = launchers.write_script(tmp_path, f"{sample.source}print('reached', peer)\n")
    output = launchers.launch(*launchers.run(2), script, env=ONE_LSA_TEAM).stdout
    assert "reached 0" in output and "reached 1" in output


@pytest.mark.parametrize("blocking", [True, False])
def test_one_rank_reads_its_struct_and_handles_in_the_librarys_layout(blocking):
    source = f"""
        comm = nc.Communicator.init(1, 0, unique_id, nc.NCCLConfig(blocking={blocking}))
        lsa = comm.team_lsa
        assert lsa == comm.team_world == comm.team_rail == nc.NCCLTeam(1, 0, 1)
        requests = [nc.LsaBarrierRequirement(lsa, 40), nc.LLA2ARequirement(2, 16, 12)]
        made = comm.create_dev_comm(
            nc.NCCLDevCommRequirements(lsa_barrier_count=3, resources=requests)
        )
        struct, (barriers, slots) = made.dev_comm, made.resource_handles
        assert (struct.n_ranks, struct.lsa_size, struct.lsa_barrier.n_barriers) == (1, 1, 3)
        assert struct.resource_window and struct.resource_window_inlined.lsa_flat_base
        assert (barriers.n_barriers, slots.n_slots) == (40, 32)
        assert len({{struct.lsa_barrier.buf_handle, barriers.buf_handle, slots.buf_handle}}) == 3
        with nc.group():
            second = comm.create_dev_comm()
        assert second.dev_comm.n_ranks == 1
        made.close()
        assert_works(comm)
        comm.destroy()
        assert not second.is_valid
    """
    run_rank_scripts(source, env=ONE_LSA_TEAM)


@pytest.mark.needs("peer_pointers")
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_two_ranks_write_to_each_other_through_arrays(framework):
    launchers.require_modules(framework)
    source = f"""
        import {framework} as xp
        comm = nc.Communicator.init(2, rank, unique_id)
        assert comm.device_api_support and comm.team_lsa == nc.NCCLTeam(2, rank, 1)
        own = nc.{framework}.empty((4, 256), dtype=xp.float16).T
        own[...] = 0
        with comm.register_window(own, nc.WindowFlag.COLL_SYMMETRIC) as window:
            theirs, table = window.peer_array(1 - rank), window.peer_table()
            assert type(theirs) is type(table) is type(own) and theirs.shape == own.shape
            assert window.peer_array(0, "int32").shape == (512,) and table.dtype == xp.int64
            assert int(table[rank]) == window.user_ptr
            assert int(table[1 - rank]) == window.get_peer_device_pointer(1 - rank)
        assert float(own.sum()) == 0
        comm.barrier()
        theirs[200, 3] = 5 + rank  # The window is closed, and the array keeps it mapped.
        assert float(theirs.sum()) == 5 + rank
        comm.barrier()
        assert float(own[200, 3]) == 6 - rank
        del theirs, table
        comm.close_all_resources()
        assert not comm._handle.resources
        assert_works(comm)
        comm.destroy()
    """
    run_rank_scripts(source, source, env=ONE_LSA_TEAM)


@pytest.mark.needs("peer_pointers")
def test_creation_times_out_when_a_rank_never_calls():
    waiting = """
        import pytest
        comm = nc.Communicator.init(2, rank, unique_id)
        comm.timeout = 1
        with pytest.raises(nc.NCCLTimeoutError, match="all ranks to call create_dev_comm"):
            comm.create_dev_comm(nc.NCCLDevCommRequirements(lsa_barrier_count=1))
        assert not comm.is_valid
        print("timed out")
    """
    absent = """
        comm = nc.Communicator.init(2, rank, unique_id)
        sys.stdin.read()
        comm.abort()
    """
    assert "timed out" in run_rank_scripts(waiting, absent, env=ONE_LSA_TEAM)[0]


def test_the_refusal_without_cumem_names_the_setting():
    source = """
        import pytest
        comm = nc.Communicator.init(1, 0, unique_id)
        assert not comm.device_api_support
        with pytest.raises(nc.NCCLError, match="needs NCCL_CUMEM_ENABLE=1"):
            comm.create_dev_comm()
        assert_works(comm)
        comm.destroy()
    """
    run_rank_scripts(source, env={"NCCL_CUMEM_ENABLE": 0})
