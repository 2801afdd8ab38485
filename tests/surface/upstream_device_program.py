"""A two-rank program for the device API in nccl4py 0.7.0's own terms, printing JSON.

Arguments: as for upstream_program.py. The ranks must form one LSA team.
"""

import dataclasses
import json
import sys
import types

import torch

rank, unique_id, device, *upstream = int(sys.argv[1]), *sys.argv[2:]
if upstream:
    sys.path.insert(0, upstream[0])
    sys.modules["nccl"] = types.ModuleType("nccl")
    sys.modules["nccl"].__path__ = [f"{upstream[0]}/nccl"]

import nccl.core as nc  # noqa: E402
from nccl.bindings import nccl as bindings  # noqa: E402

results = {}


def read(address, count):
    interface = {"shape": (count,), "typestr": "<f4", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface)).tolist()


def numbers(struct):
    """The fields that are no addresses, which differ from run to run."""
    names = "version rank n_ranks n_ranks_rcp32 lsa_rank lsa_size gin_context_count cft_size"
    found = {name: getattr(struct, name) for name in names.split()}
    return found | {"barriers": struct.lsa_barrier.n_barriers, "size": len(bytes(struct))}


flag = torch.ones(1, device=device)
if upstream:  # Their allocator needs a current CUDA context.
    from cuda.core import Device

    Device(0).set_current()
values = nc.torch.empty(1024, dtype=torch.float32, device=device)
values.copy_(torch.arange(1024) + 1000 * rank)
torch.cuda.synchronize()
comm = nc.Communicator.init(2, rank, nc.UniqueId.from_bytes(bytes.fromhex(unique_id)))
results["guards"] = [comm.device_api_support, comm.multimem_support, comm.n_lsa_teams]

world, lsa, rail = comm.team_world, comm.team_lsa, comm.team_rail
teams = world, lsa, rail, comm.team_cft(), comm.team_cft_multimem
results["teams"] = [dataclasses.astuple(team) for team in teams]
results["members"] = [comm.team_rank_to_world(rail, 0), comm.team_rank_to_lsa(world, 1 - rank)]

window = comm.register_window(values, nc.WindowFlag.COLL_SYMMETRIC)
made = comm.create_dev_comm(
    nc.NCCLDevCommRequirements(
        lsa_barrier_count=3,
        teams=(nc.TeamRequirement(lsa),),
        resources=(nc.LsaBarrierRequirement(lsa, 40), nc.LLA2ARequirement(2, 16, 12)),
    )
)
results["struct"] = numbers(made.dev_comm)
results["handles"] = list(map(repr, made.resource_handles))
results["peer"] = read(window.get_peer_device_pointer(1 - rank, 8), 3)
results["member"] = read(window.get_lsa_device_pointer(1), 2)
results["multicast"] = window.get_lsa_multimem_device_pointer()

with nc.group():
    grouped = comm.create_dev_comm()
results["grouped"] = numbers(grouped.dev_comm)

wanted = bindings.DevCommRequirements()
wanted.lsa_barrier_count = 2
raw = bindings.dev_comm_create(bindings.Comm(comm.ptr), wanted.ptr)
results["bindings"] = [numbers(raw), bindings.ll_a2a_calc_slots(5, 9)]
bindings.dev_comm_destroy(bindings.Comm(comm.ptr), raw.ptr)

comm.allreduce(flag, flag, nc.SUM)  # both have finished reading
torch.cuda.synchronize()
made.close()
try:
    made.multimem_handle(lsa)
except RuntimeError as error:
    results["after closing"] = "DevCommResource has been closed" in str(error)
comm.destroy()
results["closed"] = [made.is_valid, grouped.is_valid, window.is_valid]
print(json.dumps({"module": nc.__file__, "results": results}))
