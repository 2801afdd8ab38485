"""NCCL4PY_CHECK: before a collective runs, its ranks compare what each is about to ask for.

The descriptions travel by an all-gather on the same communicator, which is the same call on every
rank whatever the program's call is.
"""

from __future__ import annotations

import ctypes
import math
import struct
import zlib
from itertools import zip_longest

from nccl import _backend, bindings
from nccl._errors import RanksDiffer
from nccl._waiting import Background, wait_until
from nccl.bindings import DataType, Result
from nccl.bindings._internal import calls, native, symbols
from nccl.core._calls import refusals
from nccl.core._calls.engine import Group, Request
from nccl.core._calls.staging import stage

# What an all-to-all with counts sends less what it receives, the call, and the program's line.
_SLOT = struct.Struct("<q200s304s")


def compare(requests: list[Request], grouped: bool, beside_raw_calls: bool) -> None:
    """Return if all ranks make these collectives alike, and otherwise raise on all of them."""
    if beside_raw_calls:
        raise refusals.unchecked_group()
    if not grouped:
        return _compare([(requests[0], "")])
    by_link: dict[object, list[Request]] = {}
    for request in requests:
        by_link.setdefault(request.link, []).append(request)
    # Ranks that group their collectives differently would wait for each other here.
    turns = [
        [(each, f", one of {len(own)} in a group" * (len(own) > 1)) for each in own]
        for own in by_link.values()
    ]

    def outside_the_group() -> None:
        native.set_limit(min(request.link.limit or math.inf for request in requests))
        for turn in zip_longest(*turns):
            _compare([each for each in turn if each])

    worker = Background(outside_the_group)
    try:
        worker.start()
        worker.wait(None)
    except BaseException:
        for request in requests:
            request.link.close("was aborted when its wait was interrupted", abort=True)
        raise
    if worker.error:
        raise worker.error


def _compare(turn: list[tuple[Request, str]]) -> None:
    """One collective of each link, all in one group: this thread may drive several ranks."""
    stages = [stage(each.link, "check", each.link.nranks * _SLOT.size) for each, _ in turn]
    for (request, remark), staged in zip(turn, stages, strict=True):
        _await(request, 0)
        staged.write(request.link.rank * _SLOT.size, _slot(request, remark))
    with Group():
        for (request, _), staged in zip(turn, stages, strict=True):
            link, on = request.link, request.stream
            own = staged.ptr + link.rank * _SLOT.size
            link.holding(_gather, own, staged.ptr, on)
    for (request, _), staged in zip(turn, stages, strict=True):
        _await(request, request.stream)
        _judge(request, staged.read(0, request.link.nranks * _SLOT.size))


def _gather(comm: int, own: int, everyones: int, stream: int) -> None:
    calls.all_gather(own, everyones, _SLOT.size, DataType.Uint8, comm, stream)


def _await(request: Request, stream: int) -> None:
    link, backend = request.link, _backend.get()

    def finished() -> bool:
        status = link.holding(bindings.comm_get_async_error)
        done = status != Result.InProgress and backend.stream_done(link.device, stream)
        if link.verdict is not None:  # the watchdog keeps the time
            raise link.verdict
        if status not in (Result.Success, Result.InProgress):
            raise symbols.error(status, "the comparison of the ranks' calls")
        return done and not link.closed

    try:
        if backend.on_gpu:
            wait_until(finished, None)
    except KeyboardInterrupt:
        link.close("was aborted when its wait was interrupted", abort=True)
        raise


def _slot(request: Request, remark: str) -> bytes:
    record, link, balance = request.record, request.link, 0
    words = str(record._replace(where=None))
    if request.layout:
        words += f", not in C order (layout {request.layout:x})"
    if record.count is None:
        table = list((ctypes.c_size_t * (4 * link.nranks)).from_address(request.extra))
        sent, received = table[: link.nranks], table[2 * link.nranks : 3 * link.nranks]
        if record.kind == "alltoallv":
            for peer in range(link.nranks):
                balance += _digest(link.rank, peer, sent[peer])
                balance -= _digest(peer, link.rank, received[peer])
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
    subject = f'call {request.record.collective:,} on "{request.link.name}"'
    if len(ranks_by_call) > 1:
        sides = [
            f"\n  rank {ranks[0]}{f' and {len(ranks) - 1} more' * (len(ranks) > 1)}: {call}, "
            f"at {lines[ranks[0]]}"
            for call, ranks in sorted(ranks_by_call.items(), key=lambda item: -len(item[1]))[:8]
        ]
        raise RanksDiffer(
            f"the ranks differ on {subject}, so none has made it:{''.join(sides)}\n"
            "Make the same calls, in the same order, on every rank."
        )
    if balance:
        raise RanksDiffer(
            f"the ranks' counts differ on {subject}, so none has made it: {request.record}.\n"
            "Make each rank's recvcounts[i] equal to what rank i sends it."
        )
