"""What the library under test is, and what it can do."""

import os
from typing import NoReturn

from support import real_rccl


def skip(reason: str) -> NoReturn:
    import pytest  # Here, so that the many scripts that never skip start sooner.

    pytest.skip(reason)


def on_gpu() -> bool:
    """Whether the tests run on a GPU library, as opposed to the host backend or a profile."""
    from nccl import _library

    return _library.load().backend != "host"


def require(*features: str) -> None:
    """Skip the test unless the library has every feature or C symbol."""
    import nccl.core

    for feature in features:
        if not nccl.core.supports(feature):
            skip(f"the loaded library lacks {feature}")


def under_mpirun() -> bool:
    return any(name in os.environ for name in ("PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"))


def own_node(rank: int) -> dict[str, str]:
    """Variables that make a GPU library take a process for a node, so ranks can share a GPU."""
    if real_rccl.selected():  # The network would wait for kernels, and there are GPUs enough.
        return {"HIP_VISIBLE_DEVICES": str(rank % real_rccl.GPUS)}
    return {"NCCL_HOSTID": f"test-node-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
