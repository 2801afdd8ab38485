"""Ranks that can address each other's memory, although they share a GPU."""

#: These undo `machine.own_node`, since ranks on separate nodes are in separate LSA teams.
ONE_LSA_TEAM = {
    "NCCL_HOSTID": "test-node",
    "NCCL4PY_SHARE_GPU": None,
    "NCCL_MULTI_RANK_GPU_ENABLE": 1,
    "NCCL_NVLS_ENABLE": 0,
    "NCCL_CUMEM_ENABLE": 1,
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": 1,
}
