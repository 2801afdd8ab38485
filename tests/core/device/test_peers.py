"""Pointers and arrays into other ranks' windows, over a stand-in whose ranks are threads."""

import pytest

pytestmark = pytest.mark.host


def test_pointers_and_the_table_within_and_beyond_the_lsa_team(run):
    source = """
        def body(comm):
            own = np.full(4, comm.rank, np.float32)
            window = comm.register_window(own)
            bases = comm.allgather_object(own.ctypes.data)
            near, far = comm.rank ^ 1, comm.rank ^ 2
            assert window.get_peer_device_pointer(near, 8) == bases[near] + 8
            assert window.get_lsa_device_pointer(near % 2, 15) == bases[near] + 15
            assert window.get_peer_device_pointer(far) is None
            expected = [base if peer in (near, comm.rank) else 0 for peer, base in enumerate(bases)]
            table = np.from_dlpack(window.peer_table())
            assert (table.dtype, table.tolist()) == (np.int64, expected)
            for peer in near, comm.rank:
                seen = np.from_dlpack(window.peer_array(peer))
                assert (seen.dtype, seen.tolist()) == (np.float32, [peer] * 4)
            with pytest.raises(nc.NcclInvalid, match="outside this rank's LSA team"):
                window.peer_array(far)
            comm.barrier()
        run_ranks(4, body)
    """
    run(source, LSA_SIZE=2)


def test_a_peers_tensor_is_like_ones_own(run):
    pytest.importorskip("torch")
    run("""
        import torch
        def body(comm):
            own = torch.zeros(2, 3, 4, dtype=torch.bfloat16).permute(2, 0, 1)
            window = comm.register_window(own)
            theirs = window.peer_array(1 - comm.rank)
            assert (theirs.dtype, theirs.shape) == (own.dtype, own.shape)
            assert theirs.stride() == own.stride()
            theirs[3, 1, 0] = 5 + comm.rank
            comm.barrier()
            assert own[3, 1, 0] == own.sum() == 6 - comm.rank
            for dtype in torch.int32, np.int32, nc.INT32:
                flat = window.peer_array(0, dtype)
                assert (flat.dtype, flat.shape) == (torch.int32, (12,))
            table = window.peer_table()
            assert table.dtype == torch.int64 and table[comm.rank] == own.data_ptr()
            raw = comm.register_window(nc.mem_alloc(16))
            assert raw.peer_array(0, torch.float64).shape == (2,)
            assert torch.from_dlpack(raw.peer_array(0, "float32")).dtype == torch.float32
            comm.barrier()
        run_ranks(2, body)
    """)


def test_multicast_and_cft(run):
    source = """
        window, lsa = comm.register_window(np.zeros(4)), comm.team_lsa
        made = comm.create_dev_comm(Requirements(teams=[nc.TeamRequirement(lsa, multimem=True)]))
        handle = made.multimem_handle(lsa)
        assert window.get_lsa_multimem_device_pointer() is None
        assert window.get_lsa_multimem_device_pointer(8) == 0x6008
        assert window.get_multimem_device_pointer(handle, 8) == 0x7008
        assert window.get_peer_le_info(0, 8) == nc.CftLeInfo(10, 2**40 + 8)
        assert window.get_cft_le_info(0, comm.team_cft(2), 4) == nc.CftLeInfo(23, 4)
        assert window.get_multimem_le_info(2) == nc.CftLeInfo(30, 2)
        foreign = nc.Communicator.init(1, 0, nc.get_unique_id()).register_window(np.zeros(4))
        with pytest.raises(nc.NcclInvalid, match="another communicator"):
            foreign.get_multimem_device_pointer(handle)
        made.close()
        with pytest.raises(RuntimeError, match="DevCommResource has been closed"):
            window.get_multimem_device_pointer(handle)
    """
    run(source, 23207)


def test_bad_arguments_do_not_reach_the_library(run):
    source = """
        window = comm.register_window(np.zeros(3, np.float32))
        for message, use in {
            "peer is 1": lambda: window.get_peer_device_pointer(1),
            "peer is -1": lambda: window.peer_array(-1),
            "peer must be an integer": lambda: window.get_peer_le_info(0.0),
            "lsa_rank is 1": lambda: window.get_lsa_device_pointer(1),
            "peer_cft is 1": lambda: window.get_cft_le_info(1, comm.team_cft()),
            "offset is 12": lambda: window.get_lsa_device_pointer(0, 12),
            "offset is -1": lambda: window.get_lsa_multimem_device_pointer(-1),
            "multimem is 7": lambda: window.get_multimem_device_pointer(7),
            "not whole elements": lambda: window.peer_array(0, np.float64),
            "must be a torch or NumPy dtype": lambda: window.peer_array(0, "quaternion"),
            "cannot have": lambda: window.peer_array(0, "S4"),
        }.items():
            with pytest.raises(nc.NcclInvalid, match=message) as caught:
                use()
            assert caught.value.rank == 0
        with nc.group():
            early = comm.register_window(np.zeros(3))
            with pytest.raises(RuntimeError, match="its group has not ended"):
                early.peer_table()
        window.close()
        with pytest.raises(RuntimeError, match="has been closed"):
            window.get_peer_device_pointer(0)
    """
    run(source, 23207)


def test_a_window_that_the_library_declined_names_the_setting(run):
    source = """
        with pytest.raises(RuntimeError, match="declined.*NCCL_CUMEM_ENABLE=1"):
            comm.register_window(np.zeros(3)).peer_array(0)
    """
    run(source, NO_WINDOW=1)


def test_a_library_from_before_peer_pointers_says_so(run):
    source = """
        assert nc.supports("device_api") and not nc.supports("peer_pointers")
        with pytest.raises(NotImplementedError, match="ncclGetPeerDevicePointer"):
            comm.register_window(np.zeros(3)).peer_table()
    """
    run(source, 22803)


@pytest.mark.parametrize("call", ["peer_array(0)", "peer_table()"])
def test_an_array_keeps_its_closed_window_until_it_has_gone(run, call):
    words = run(f"""
        import weakref
        own = np.ones(4)
        memory = weakref.ref(own)
        with comm.register_window(own) as window:
            part = np.from_dlpack(window.{call})[:1]
        del own
        comm.register_window(np.ones(4)).close()
        assert memory() is not None and not window.is_valid
        print("dropping")
        del part
        comm.register_window(np.ones(4))
        print("registered")
        assert memory() is None
        comm.destroy()
    """)
    assert words == ["deregistered=1", "dropping", "deregistered=0", "registered", "deregistered=2"]


def test_an_array_keeps_its_communicator_from_being_dropped(run):
    words = run("""
        from nccl._waiting import wait_until
        from nccl.core._engine.states import State
        with comm.register_window(np.ones(4)) as window:
            array, handle = window.peer_array(0), comm._handle
        del comm
        gc.collect()
        assert handle.users == 1 and np.from_dlpack(array).sum() == 4
        print("dropping")
        del array
        assert wait_until(lambda: handle.state is State.CLOSED, 30)
    """)
    assert words == ["dropping", "deregistered=0"]


@pytest.mark.parametrize("make", ["register_window(np.ones(4))", "create_dev_comm()"])
def test_what_kernels_use_outlasts_its_dropped_communicator(run, make):
    run(f"""
        from nccl.core._handle import teardown
        resource = comm.{make}
        with pytest.warns(RuntimeWarning, match="window or device communicator.*destroy"):
            del comm
        assert not teardown._dropped and resource.is_valid
    """)


def test_a_declined_window_does_not_keep_its_dropped_communicator(run):
    source = """
        from nccl._waiting import wait_until
        from nccl.core._engine.states import State
        window, handle = comm.register_window(np.ones(4)), comm._handle
        del comm
        assert wait_until(lambda: handle.state is State.CLOSED, 30)
    """
    run(source, NO_WINDOW=1)


def test_a_window_that_waits_for_its_group_keeps_its_dropped_communicator(run):
    run("""
        with nc.group():
            window = comm.register_window(np.ones(4))
            with pytest.warns(RuntimeWarning, match="window or device communicator"):
                del comm
        assert window.is_valid
    """)
