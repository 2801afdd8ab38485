"""Device communicators and teams, over a stand-in that aborts where a library would misbehave.

This shows what reaches the C functions, not how a real library answers.
"""

import pytest

import nccl.core as nc

pytestmark = pytest.mark.host

# The size of the requirements in each version; 0 where they do not state it.
SIZES = {22803: 0, 22809: 0, 22902: 72, 22907: 88, 23004: 96, 23007: 96, 23203: 120, 23207: 136}


@pytest.mark.parametrize("version", [*SIZES, 23500])
def test_each_version_is_given_its_own_layout(run, version):
    words = run(
        """
        made = comm.create_dev_comm(Requirements(lsa_multimem=True, lsa_barrier_count=7))
        struct = made.dev_comm
        assert (struct.rank, struct.n_ranks, struct.lsa_rank, struct.lsa_size) == (0, 1, 0, 1)
        assert isinstance(struct, bindings.DevComm) and made.ptr == struct.ptr
        """,
        version,
    )
    known = min(version, 23207)
    expected = [f"size={SIZES[known]}", f"version={known}"] if SIZES[known] else []
    expected += ["multimem=1", "lsa_barriers=7"]
    expected += ["barriers=0", "contexts=4", "counters=0"] if version > 22803 else []
    expected += [f"traffic_class={-(2**31)}", "world_barriers=0"] if version > 23000 else []
    assert words == expected


def test_the_stand_in_fails_on_an_overlong_struct(run):
    with pytest.raises(AssertionError, match=r"stand-in: not given->size <= sizeof r"):
        run("""
            import ctypes
            newest, out = bindings.DevCommRequirements(), bindings.DevComm()
            newest.version = 23004
            library = ctypes.CDLL(str(nc.get_lib_path()))
            library.ncclDevCommCreate(*map(ctypes.c_void_p, (comm.ptr, newest.ptr, out.ptr)))
        """)


@pytest.mark.parametrize(
    ("version", "option", "needed"),
    [
        (22803, "barrier_count=1", "2.28.7"),
        (22809, "gin_queue_depth=8", "2.29.7"),
        (22907, "world_gin_barrier_count=1", "2.30.0"),
        (23004, "gin_va_signals_required=False", "2.30.7"),
        (23007, "cft_caps=nc.NcclCftCap.CFT", "2.31.0"),
        (23203, "gin_connection_type=4, gin_custom_peers=[0]", "2.32.6"),
    ],
)
def test_an_option_that_the_library_is_too_old_for_is_refused(run, version, option, needed):
    source = f"""
        with nc.group(), pytest.raises(nc.NcclInvalid, match="needs version {needed} .* leave it"):
            comm.create_dev_comm(Requirements({option}))
    """
    assert run(source, version) == []


def test_the_bindings_fit_the_layout_too_in_each_call_form(run):
    words = run("""
        wanted = bindings.DevCommRequirements()
        wanted.world_gin_barrier_count = 3
        made = bindings.dev_comm_create(comm.ptr, wanted)
        assert (made.n_ranks, len(bytes(made)), made.gin_is_railed) == (1, 240, False)
        assert not hasattr(made, "cft_rank") and (wanted.size_, wanted.version) == (136, 23207)
        bindings.dev_comm_destroy(comm.ptr, made)

        own, followed = bindings.DevComm(), Requirements()
        address = followed.ptr
        followed.gin_counter_count = 5
        bindings.dev_comm_create(comm.ptr, address, own.ptr)
        assert own.n_ranks == 1

        wanted.version = 22907  # as for a kernel that was compiled with those headers
        assert not hasattr(bindings.dev_comm_create(comm.ptr, wanted.ptr), "magic")
        wanted.cft_barrier_count = 1
        with pytest.raises(nc.NcclInvalid, match="cft_barrier_count needs version 2.31"):
            bindings.dev_comm_create(comm.ptr, wanted)
        wanted.size_ = 200
        with pytest.raises(nc.NcclInvalid, match="claim 200 bytes"):
            bindings.dev_comm_create(comm.ptr, wanted)
        with pytest.raises(nc.NCCLError, match="ncclTeamLsa: the communicator is null"):
            bindings.team_lsa(0)
        with pytest.raises(ValueError, match="must not be null"):
            bindings.team_rank_to_world(comm.ptr, None, 0)
    """)
    assert words.count("size=96") == 3
    assert {"world_barriers=3", "destroyed", "counters=5", "version=22907"} <= set(words)


def test_requests_give_handles_in_their_order(run):
    words = run(
        """
        lsa, other = comm.team_lsa, nc.NCCLTeam(1, 0, 5)
        made = comm.create_dev_comm(Requirements(
            teams=[nc.TeamRequirement(*each) for each in [(lsa, True), (other,), (lsa,)]],
            resources=(
                nc.LLA2ARequirement(2, 3, 12),
                nc.LsaBarrierRequirement(lsa, 4),
                nc.GinBarrierRequirement(comm.team_rail, 5),
            ),
            gin_connection_type=nc.NcclGinConnectionType.CUSTOM_ARRAY,
            gin_custom_peers=np.array([0, 0]),
        ))
        slots, barriers, gin = made.resource_handles
        assert (slots.buf_handle, slots.n_slots, gin.signal0) == (2000, 6, 50)
        assert repr(barriers) == "LsaBarrierHandle(buf_handle=401, n_barriers=4)"
        assert np.frombuffer(bytes(barriers), np.int32).tolist() == [401, 4]
        assert made.resource_handles == (slots, barriers, gin) and len({slots, gin}) == 2
        assert made.multimem_handle(lsa).mc_base_pointer == 0x7000
        with pytest.raises(KeyError, match="multimem=True"):
            made.multimem_handle(other)
        """,
        23207,
    )
    assert words[-4:] == ["peer=0", "peer=0", "team=1,0,1,1", "team=1,0,5,0"]


def test_bad_requests_do_not_reach_the_library(run):
    source = """
        lsa = comm.team_lsa
        for message, wanted in {
            "must be NCCLDevCommRequirements": {"lsa_barrier_count": 1},
            "teams must hold TeamRequirement": Requirements(teams=[lsa]),
            "teams must be a sequence": Requirements(teams=nc.TeamRequirement(lsa)),
            "must be an NCCLTeam": Requirements(teams=[nc.TeamRequirement((1, 0, 1))]),
            "team.n_ranks is 2": Requirements(teams=[nc.TeamRequirement(nc.NCCLTeam(2, 0, 1))]),
            "resources must hold": Requirements(resources=[nc.TeamRequirement(lsa)]),
            "n_barriers is -1": Requirements(resources=[nc.LsaBarrierRequirement(lsa, -1)]),
            "can count": Requirements(resources=[nc.LLA2ARequirement(2**10, 2**20, 8)]),
            "gin_custom_peers is 1": Requirements(gin_connection_type=4, gin_custom_peers=[1]),
        }.items():
            with pytest.raises(nc.NcclInvalid, match=message) as caught:
                comm.create_dev_comm(wanted)
            assert caught.value.rank == 0
    """
    assert run(source, 23207) == []


def test_requirements_are_checked_as_they_are_set():
    wanted = nc.NCCLDevCommRequirements(gin_traffic_class=-1, gin_type=nc.NcclGinType(7))
    with pytest.raises(AttributeError, match="did you mean lsa_barrier_count"):
        wanted.lsa_barriers_count = 1
    with pytest.raises(ValueError, match="barrier_count is -1"):
        wanted.barrier_count = -1
    with pytest.raises(TypeError, match="lsa_multimem must be"):
        wanted.lsa_multimem = "yes"
    wanted.teams = [nc.TeamRequirement(nc.NCCLTeam(1, 0, 1))]
    with pytest.raises(nc.NcclInvalid, match="ptr cannot show teams"):
        _ = wanted.ptr
    with pytest.raises(TypeError, match="request one from create_dev_comm"):
        nc.MultimemHandle()


def test_closing_releases_once_and_destroy_closes_the_rest(run):
    words = run("""
        first, second = comm.create_dev_comm(), comm.create_dev_comm()
        first.close(), first.close()
        print("between")
        assert second.is_valid and not first.is_valid
        comm.destroy()
        for made in first, second:
            for use in "ptr", "dev_comm", "resource_handles":
                with pytest.raises(RuntimeError, match="DevCommResource has been closed"):
                    getattr(made, use)
        for use in comm.create_dev_comm, lambda: comm.team_world, lambda: comm.device_api_support:
            with pytest.raises(nc.NcclInvalid, match="has been destroyed"):
                use()
    """)
    assert words[-3:] == ["destroyed", "between", "destroyed"]


def test_one_thread_makes_several_ranks_in_a_group(run):
    words = run("""
        comms = nc.Communicator.init_all(2)
        with nc.group():
            made = [each.create_dev_comm() for each in comms]
            structs = [each.dev_comm for each in made]
            assert [each.n_ranks for each in structs] == [0, 0]
        assert [(each.rank, each.n_ranks) for each in structs] == [(0, 2), (1, 2)]
        print("dropping")
        with pytest.raises(ZeroDivisionError), nc.group():
            dropped = comm.create_dev_comm()
            1 / 0
        assert not dropped.is_valid
        comm.destroy()
    """)
    assert words[-1] == "dropping"


def test_on_a_non_blocking_communicator_the_struct_is_awaited(run):
    run("""
        def body(comm):
            return comm.create_dev_comm().dev_comm.n_ranks
        assert run_ranks(2, body, config={"blocking": False}) == [2, 2]
    """)


@pytest.mark.parametrize(
    ("cause", "error"),
    [
        ("lonely.timeout = 0.2", "nc.NCCLTimeoutError, match='all ranks to call create_dev_comm'"),
        ("threading.Thread(target=interrupt).start()", "KeyboardInterrupt"),
    ],
)
def test_waiting_for_a_missing_rank_ends(run, cause, error):
    words = run(f"""
        import os, signal, threading
        from nccl._waiting import wait_until
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
        lonely, absent = nc.Communicator.init_all(2)
        def interrupt():
            wait_until(lambda: any("dev_comm" in str(call) for call in lonely.history()), 30)
            os.kill(os.getpid(), signal.SIGINT)
        with pytest.raises({error}):
            {cause}
            lonely.create_dev_comm()
        assert not lonely.is_valid
    """)
    assert "lsa_barriers=0" in words and "destroyed" not in words


def test_a_finalized_communicator_has_teams_and_makes_nothing(run):
    source = """
        comm.finalize()
        assert comm.team_world == nc.NCCLTeam(1, 0, 1)
        with pytest.raises(nc.NcclInvalid, match="finalized"):
            comm.create_dev_comm()
    """
    assert run(source) == []


@pytest.mark.parametrize(("setting", "advice"), [(None, "NCCL_CUMEM_ENABLE=1"), (1, "peer access")])
def test_a_refusal_names_the_setting_that_rccl_needs(run, setting, advice):
    source = f"""
        window = comm.register_window(np.zeros(4))
        for use in comm.create_dev_comm, window.peer_table, lambda: comm.team_lsa:
            with pytest.raises(nc.NCCLError, match="{advice}"):
                use()
            if use == window.peer_table:
                import os
                os.environ["LSA_SIZE"] = "0"
        comm.barrier()
        comm.destroy()
    """
    assert "destroyed" not in run(source, NO_SYMMETRY=1, NCCL_CUMEM_ENABLE=setting)


def test_teams(run):
    source = """
        def body(comm):
            world, lsa, rail = comm.team_world, comm.team_lsa, comm.team_rail
            with pytest.raises(ValueError, match="team_rank is 2"):
                comm.team_rank_to_world(rail, 2)
            with pytest.raises(ValueError, match="would span the ranks"):
                comm.team_rank_to_lsa(nc.NCCLTeam(4, (comm.rank + 1) % 4, 1), 0)
            with pytest.raises(ValueError, match="mode is 3"):
                comm.team_cft(3)
            by_lsa = comm.team_cft(nc.NcclCftTeamMode.HIER_LSA)
            cft = comm.team_cft(), by_lsa, comm.team_cft_multimem
            assert [team.stride for team in cft] == [1, 3, 9]
            members = comm.team_rank_to_world(rail, 0), comm.team_rank_to_lsa(world, 2)
            return world, lsa, rail, *members
        T = nc.NCCLTeam
        assert run_ranks(4, body)[3] == (T(4, 3, 1), T(2, 1, 1), T(2, 1, 2), 1, 0)
    """
    run(source, 23207, LSA_SIZE=2)


def test_without_the_device_api_the_guards_say_no(comm):
    guards = comm.device_api_support, comm.multimem_support, comm.host_rma_support
    assert guards == (False, False, False) and not nc.supports("device_api")
    assert comm.gin_type is comm.railed_gin_type is nc.NcclGinType.NONE
    with pytest.raises(NotImplementedError, match="ncclDevCommCreate"):
        comm.create_dev_comm()
    with pytest.raises(NotImplementedError, match="ncclTeamLsa"):
        _ = comm.team_lsa


def test_the_decorator_that_asks_for_the_newest_library(run):
    source = """
        try:
            print(nc.utils.require_compatible_nccl(abs)(-2))
        except RuntimeError as error:
            print(error)
    """
    assert run(source, 23207) == ["2"]
    assert " ".join(run(source)).startswith("abs asks for version 2.32.7")
