"""Communicators in one line, on the launchers and stores that people already run.

The work is in the submodules, which are imported at the first call to keep ``nccl.core`` light.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import Self

    from nccl.core import NCCLConfig

__all__ = ["Bootstrap"]


class Bootstrap:
    """The constructors of ``Communicator`` that pass the unique id around themselves.

    Each is collective: every rank calls it, and every call gives a new communicator. If one rank
    fails, it raises its own error and the others raise ``RuntimeError`` quoting it. ``timeout``
    is in seconds, and covers the exchange and the initialisation together.
    """

    __slots__ = ()

    @classmethod
    def from_env(cls, *, config: NCCLConfig | None = None, timeout: float | None = None) -> Self:
        """Join the ranks that a launcher started, on the GPU given by the local rank.

        Works under ``python -m nccl run``, ``torchrun``, ``mpirun`` and ``srun``. Under plain
        ``python`` it gives a communicator of one rank on the current GPU.
        """
        from nccl._launch import rendezvous

        return rendezvous.from_env(cls, config, timeout)

    @classmethod
    def from_mpi(
        cls, comm: Any = None, *, config: NCCLConfig | None = None, timeout: float | None = None
    ) -> Self:
        """Join the ranks of an mpi4py communicator (default ``COMM_WORLD``) on the current GPU."""
        from nccl._launch import rendezvous

        return rendezvous.from_mpi(cls, comm, config, timeout)

    @classmethod
    def from_torch(
        cls, group: Any = None, *, config: NCCLConfig | None = None, timeout: float | None = None
    ) -> Self:
        """Join the ranks of a ``torch.distributed`` group (default: all) on the current GPU."""
        from nccl._launch import rendezvous

        return rendezvous.from_torch(cls, group, config, timeout)

    @classmethod
    def from_store(
        cls,
        store: Any,
        rank: int,
        nranks: int,
        *,
        config: NCCLConfig | None = None,
        timeout: float | None = None,
    ) -> Self:
        """Join ``nranks`` ranks through a key-value store, on the current GPU.

        ``store.set(key, value)`` takes a string and bytes, and replaces any earlier value.
        ``store.get(key)`` gives those bytes; for a key not yet set it may wait, return ``None``
        or raise ``KeyError``. Both are called from helper threads. A store can be used again and
        again, but by one set of ranks at a time.
        """
        from nccl._launch import rendezvous

        return rendezvous.from_store(cls, store, rank, nranks, config, timeout)
