"""NCCL4PY_CHECK: before a collective runs, its ranks compare what each is about to ask for.

Unlike the page, this reaches other machines in time, and leaves the communicator fit for use.

The descriptions travel by an all-gather on the same communicator, which is the same call on every
rank whatever the program's call is.
"""

from __future__ import annotations

import math
import struct
import zlib
from itertools import zip_longest

from nccl import _backend, bindings
from nccl._errors import RanksDiffer
from nccl._waiting import Background, wait_until
from nccl.bindings import DataType, Result
from nccl.bindings._internal import calls, native, symbols
from nccl.core._engine import differences, messages
from nccl.core._engine.engine import Group, Request
from nccl.core._engine.staging import stage
from nccl.core._engine.states import INTERRUPTED

# What an all-to-all with counts sends less what it receives, the call, and the program's line.
_SLOT = struct.Struct("<q200s304s")


def compare(requests: list[Request], grouped: bool, beside_raw_calls: bool) -> None:
    """Return if all ranks make these collectives alike, and otherwise raise on all of them."""
    if beside_raw_calls:
        raise messages.unchecked_group()
    if not grouped:
        return _compare([(requests[0], "")])
    by_handle: dict[object, list[Request]] = {}
    for request in requests:
        by_handle.setdefault(request.handle, []).append(request)
    # Ranks that group their collectives differently would wait for each other here.
    turns = [
        [(each, f", one of {len(own)} in a group" if len(own) > 1 else "") for each in own]
        for own in by_handle.values()
    ]

    def outside_the_group() -> None:
        native.set_timeout(min(request.handle.timeout or math.inf for request in requests))
        for turn in zip_longest(*turns):
            _compare([each for each in turn if each])

    worker = Background(outside_the_group)
    try:
        worker.start()
        worker.wait(None)
    except BaseException:
        for request in requests:
            request.handle.close(INTERRUPTED, abort=True)
        raise
    if worker.error:
        raise worker.error


def _compare(turn: list[tuple[Request, str]]) -> None:
    """One collective of each handle, all in one group: this thread may drive several ranks."""
    stages = [stage(each.handle, "check", each.handle.nranks * _SLOT.size) for each, _ in turn]
    for (request, remark), staged in zip(turn, stages, strict=True):
        _await(request, 0)
        staged.write(request.handle.rank * _SLOT.size, _slot(request, remark))
    with Group():
        for (request, _), staged in zip(turn, stages, strict=True):
            handle, on = request.handle, request.stream
            own = staged.ptr + handle.rank * _SLOT.size
            handle.holding(_gather, own, staged.ptr, on)
    for (request, _), staged in zip(turn, stages, strict=True):
        _await(request, request.stream)
        _judge(request, staged.read(0, request.handle.nranks * _SLOT.size))


def _gather(comm: int, own: int, everyones: int, stream: int) -> None:
    calls.all_gather(own, everyones, _SLOT.size, DataType.Uint8, comm, stream)


def _await(request: Request, stream: int) -> None:
    handle, backend = request.handle, _backend.get()

    def finished() -> bool:
        status = handle.holding(bindings.comm_get_async_error)
        done = status != Result.InProgress and backend.stream_done(handle.device, stream)
        if handle.pending_error is not None:  # the watchdog keeps the time
            raise handle.pending_error
        if status not in (Result.Success, Result.InProgress):
            raise symbols.error(status, "the comparison of the ranks' calls")
        return done and not handle.closed

    try:
        if backend.on_gpu:
            wait_until(finished, None)
    except KeyboardInterrupt:
        handle.close(INTERRUPTED, abort=True)
        raise


def _slot(request: Request, remark: str) -> bytes:
    record, handle, balance = request.record, request.handle, 0
    words = differences.words_for(record, request.manner)
    if record.count is None:
        sent, received = request.send_counts, request.recv_counts
        if record.kind in ("alltoallv", "gatherv", "scatterv"):
            for peer in range(handle.nranks):
                balance += _digest(handle.rank, peer, sent[peer])
                balance -= _digest(peer, handle.rank, received[peer])
        else:
            counts = received if record.kind == "allgatherv" else sent
            counts = [count // request.element.parts for count in counts]
            words += f", counts {counts if len(counts) <= 8 else hex(_digest(*counts))}"
    where = (record.where or "").encode(errors="replace")
    return _SLOT.pack(balance, (words + remark).encode(), where[-304:])


def _digest(*numbers: int) -> int:
    return zlib.crc32(repr(numbers).encode())


def _judge(request: Request, slots: bytes) -> None:
    ranks_by_call: dict[str, list[int]] = {}
    lines, balance = [], 0
    for rank, (own, *texts) in enumerate(_SLOT.iter_unpack(slots)):
        call, line = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
        ranks_by_call.setdefault(call, []).append(rank)
        lines.append(line)
        balance += own
    subject = f'call {request.record.collective:,} on "{request.handle.name}"'
    if len(ranks_by_call) > 1:
        sides = [
            f"\n  rank {ranks[0]}{f' and {len(ranks) - 1} more' * (len(ranks) > 1)}: {call}, "
            f"at {lines[ranks[0]]}"
            for call, ranks in sorted(ranks_by_call.items(), key=lambda item: -len(item[1]))[:8]
        ]
        raise RanksDiffer(
            f"the ranks differ on {subject}, so none has made it:{''.join(sides)}\n"
            + differences.SAME_CALLS
        )
    if balance:
        raise RanksDiffer(
            f"the ranks' counts differ on {subject}, so none has made it: {request.record}.\n"
            "Make each rank's recvcounts[i] equal to what rank i sends it."
        )
