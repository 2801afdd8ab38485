"""From a launcher, a group or a store to a communicator."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, SupportsIndex, TypeVar

from nccl import _backend, _runtime, _settings, _waiting
from nccl._errors import NCCLError, NcclInvalid, PeerFailure
from nccl._integers import integer
from nccl._launch import addresses, gpus, hosts, launchers, mpi, naming, routes, stores, table
from nccl._launch.channels import (
    Channel,
    Deadline,
    Message,
    describe_failure,
    raise_if_failure,
)
from nccl._launch.launchers import Placement
from nccl.bindings import Result

T = TypeVar("T", covariant=True)

_SECONDS_TO_REPORT_BAD_TIMEOUT = 5.0
_INIT = "the library's init"
_NETWORK_ERRORS = (Result.SystemError, Result.InternalError, Result.RemoteError, Result.Timeout)


class Maker(Protocol[T]):
    """What joining needs from the layer above, which makes the communicator."""

    @property
    def timeout(self) -> float | None: ...

    def check_arguments(self) -> None: ...

    def new_id(self) -> bytes: ...

    def make(
        self,
        nranks: int,
        rank: int,
        local_rank: int,
        root: tuple[int, object] | None,
        unique_id: bytes,
        seconds: float,
    ) -> T:
        """`root` is the family and address of rank 0, if the ranks are on several machines."""
        ...


def from_env(maker: Maker[T]) -> T:
    placement = launchers.detect()
    if placement is None:
        return _join(maker, 0, 1, lambda _: Channel())
    if doubt := launchers.doubt(placement):
        _waiting.warn(doubt)
    connect = functools.partial(routes.Route, placement, maker.timeout)
    try:
        return _join(maker, placement.rank, placement.nranks, connect, placement)
    finally:
        # A program that has started MPI itself also decides how a crash ends it.
        if placement.launcher is table.PMI and not mpi.running_world(*placement[1:]):
            mpi.end_job_after_traceback()


def from_mpi(maker: Maker[T], comm: Any) -> T:
    module = mpi.import_mpi(maker.timeout)
    comm = module.COMM_WORLD if comm is None else comm
    if not isinstance(comm, module.Comm) or comm == module.COMM_NULL or comm.Is_inter():
        raise NcclInvalid(f"comm must be an mpi4py intracommunicator with this rank, not {comm!r}")
    return _join(maker, comm.rank, comm.size, functools.partial(mpi.MpiChannel, comm))


def from_torch(maker: Maker[T], group: Any) -> T:
    dist = routes.running_torch_distributed()
    if dist is None:
        raise NcclInvalid(
            "torch.distributed is not initialised: call torch.distributed.init_process_group() "
            "first, or use Communicator.from_env()"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise NcclInvalid(
            f"group must be a torch.distributed group that this rank belongs to, not {group!r}"
        )
    if dist.get_backend(group) == "mpi":
        raise NcclInvalid("a group on torch's MPI backend has no store: use from_mpi()")
    # Unlike the group's collectives, its store needs no GPU and can be left on a timeout.
    store = dist.distributed_c10d._get_process_group_store(group)
    return from_store(maker, store, dist.get_rank(group), dist.get_world_size(group))


def from_store(maker: Maker[T], store: Any, rank: SupportsIndex, nranks: SupportsIndex) -> T:
    if not all(callable(getattr(store, name, None)) for name in ("set", "get")):
        raise NcclInvalid(
            f"store must have set(key, value) and get(key), which {type(store).__name__} lacks"
        )
    rank, nranks = integer("rank", rank), integer("nranks", nranks)
    if not 0 <= rank < nranks:
        raise NcclInvalid(f"rank={rank} is out of range: it must be from 0 to below {nranks=}")
    return _join(maker, rank, nranks, functools.partial(stores.connect, store, rank, nranks))


def _join(
    maker: Maker[T],
    rank: int,
    nranks: int,
    connect: Callable[[Deadline], Channel],
    placement: Placement | None = None,
) -> T:
    """Prepare this rank, agree with the others on going ahead, and initialise."""
    seconds, own_error = _SECONDS_TO_REPORT_BAD_TIMEOUT, None
    try:
        seconds = _waiting.resolve_timeout(maker.timeout)
        report = _prepare(maker, nranks, placement)
    except Exception as error:
        # This rank still takes part, or the others would never learn why it is missing.
        own_error, report = error, describe_failure(rank, error)
    deadline = Deadline(seconds, rank)

    def open_channel() -> contextlib.closing[Channel]:
        return contextlib.closing(connect(deadline) if nranks > 1 else Channel())

    if own_error is not None:
        with contextlib.suppress(Exception), open_channel() as channel:
            channel.agree(report, _decide)
        raise own_error

    meeting = _Meeting(maker, rank, report)
    with open_channel() as channel:
        with _announcing(channel, rank):
            verdict = channel.agree(report, meeting.decide)
        if meeting.error:
            raise meeting.error
        raise_if_failure(verdict)
        with _announcing(channel, rank):
            if placement and verdict["device"] is not None:
                _runtime.set_device(verdict["device"])
            return meeting.init(nranks, verdict, channel, deadline)


class _Meeting(Generic[T]):
    """One rank's part from the verdict on."""

    def __init__(self, maker: Maker[T], rank: int, report: Message) -> None:
        self._maker, self._rank, self._report = maker, rank, report
        self._reports: list[Message] = []  # Only rank 0 has them.
        #: What kept rank 0 from making the id.
        self.error: Exception | None = None

    def decide(self, reports: list[Message]) -> list[Message]:
        self._reports, verdicts = reports, _decide(reports)
        if "machines" not in verdicts[0]:
            return verdicts
        try:
            _choose_network(verdicts[0])
            # RCCL listens in the process that made the id, so it must be one that stays for init.
            unique_id = self._maker.new_id().hex()
        except Exception as error:
            self.error = error
            return [describe_failure(0, error)] * len(reports)
        return [verdict | {"id": unique_id} for verdict in verdicts]

    def init(self, nranks: int, verdict: Message, channel: Channel, deadline: Deadline) -> T:
        _choose_network(verdict)
        unique_id, start = bytes.fromhex(verdict["id"]), time.monotonic()
        uses_network = bool(self._report["interfaces"])
        due = start + channel.check_seconds
        to_speak = uses_network and "speaks" in verdict

        def account() -> str:
            return (
                f"All {nranks} ranks had met, on {self._hosts(verdict)}. {self._silence(channel)}"
                f"{hosts.advice(unique_id)}."
            )

        def check() -> None:
            nonlocal due, to_speak
            if time.monotonic() >= due:  # Not always, or thousands of ranks would flood a store.
                channel.check()
                due = time.monotonic() + channel.check_seconds
            if to_speak and (waited := time.monotonic() - start) > _waiting.SECONDS_BEFORE_NOTICE:
                to_speak = False
                _waiting.say(f"rank {self._rank} has waited {waited:.0f} s in {_INIT}. {account()}")

        try:
            with _waiting.watching(check), _awaiting_the_cause(channel):
                root = addresses.in_unique_id(unique_id) if verdict["machines"] > 1 else None
                place = nranks, self._rank, verdict["local_rank"], root
                return self._maker.make(*place, unique_id, deadline.remaining())
        except PeerFailure as error:
            if silence := self._silence(channel):
                error._extend(silence.rstrip())
            raise
        except TimeoutError as error:
            if uses_network:
                error.args = (f"timed out after {deadline} in {_INIT}. {account()}",)
            raise
        except NCCLError as error:
            if uses_network and error.status in _NETWORK_ERRORS:
                error._extend(account())
            raise

    def _hosts(self, verdict: Message) -> str:
        if self._reports:
            return hosts.labels(self._reports, range(len(self._reports)))
        if verdict["machines"] == 1:
            return verdict["root"]
        own = hosts.label(self._report, [self._rank])
        return f"{verdict['machines']:,} hosts: rank 0's is {verdict['root']}, and this is {own}"

    def _silence(self, channel: Channel) -> str:
        silent = hosts.labels(self._reports, channel.silent_ranks())
        return silent and f"Nothing has been heard from {silent} since the ranks met. "


def _choose_network(verdict: Message) -> None:
    if verdict["machines"] == 1:
        gpus.keep_to_loopback_if_sharing()


@contextlib.contextmanager
def _awaiting_the_cause(channel: Channel) -> Iterator[None]:
    """A rank that has heard of a failure leaves, which the library may notice before we hear."""
    try:
        yield
    except NCCLError as error:
        if error.status == Result.RemoteError:
            _waiting.wait_until(lambda: False, 2 * channel.check_seconds)  # A watched wait.
        raise


@contextlib.contextmanager
def _announcing(channel: Channel, rank: int) -> Iterator[None]:
    """Pass an error of this rank's own on to the others."""
    try:
        yield
    except PeerFailure:
        raise
    except BaseException as error:
        with contextlib.suppress(Exception):
            channel.announce(describe_failure(rank, error))
        raise


def _prepare(maker: Maker[Any], nranks: int, placement: Placement | None) -> Message:
    """Do all that can fail on this rank alone, and describe the rank to the others."""
    maker.check_arguments()
    _settings.check_all()
    gpus.separate_nodes_if_asked()
    backend = _backend.get()
    return {
        "backend": backend.name,
        "spans_machines": backend.on_gpu,
        "host": os.uname().nodename,
        "boot": _boot_id(),
        "interfaces": hosts.interfaces() if backend.on_gpu and nranks > 1 else "",
        "job": naming.scheduler_job(placement)[:500] if placement else "",
        "gpus": gpus.describe(placement) if placement or nranks > 1 else None,
    }


def _boot_id() -> str:
    """Tells apart machines that have the same name."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def _decide(reports: list[Message]) -> list[Message]:
    """For each rank, its place on its machine, or else why they cannot join."""
    for report in reports:
        if "failure" in report:
            return [report] * len(reports)
    machines: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    verdicts: list[Message] = [{} for _ in reports]
    try:
        for rank, report in enumerate(reports):
            _check_fit(reports[0], rank, report)
            machines[report["host"], report["boot"]].append(rank)
        for (host, _), ranks in machines.items():
            devices = gpus.assign({r: view for r in ranks if (view := reports[r]["gpus"])}, host)
            for local_rank, rank in enumerate(ranks):
                verdicts[rank] |= {"local_rank": local_rank, "device": devices.get(rank)}
    except NcclInvalid as error:
        return [{"refusal": str(error)}] * len(reports)
    first, *others = machines.values()
    for verdict in verdicts:
        verdict |= {"machines": len(machines), "root": hosts.label(reports[0], first)}
    for ranks in (first, *others[:1]):  # If rank 0's machine has died, another must speak.
        verdicts[ranks[0]]["speaks"] = True
    return verdicts


def _check_fit(root: Message, rank: int, report: Message) -> None:
    if root["job"] and report["job"] not in ("", root["job"]):
        raise NcclInvalid(
            f"two jobs have met: rank 0 has {root['job']} and rank {rank} has {report['job']}. "
            f"Give each job its own MASTER_PORT or {table.FOLDER_VARIABLE}"
        )
    if report["backend"] != root["backend"]:
        raise NcclInvalid(
            f"rank 0 on {root['host']} has the {root['backend']} backend and rank {rank} on "
            f"{report['host']} has {report['backend']}. Run `python -m nccl doctor` on both"
        )
    if not root["spans_machines"] and any(report[key] != root[key] for key in ("host", "boot")):
        raise NcclInvalid(
            f"the host backend cannot span more than one machine, and rank 0 is on "
            f"{root['host']} while rank {rank} is on {report['host']}. Keep the ranks on one "
            "machine, or use RCCL: `python -m nccl doctor` says why it was not chosen"
        )
