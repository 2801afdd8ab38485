"""Sums and means of fp8 between ranks, for a library that gets them wrong.

Its kernel adds only whole, aligned runs of 16 bytes rightly. Each rank knows only its own buffers'
alignment, so none may refuse: a rank that needs to reduces a padded copy. The counts that the
library sees are rounded up alike on all of them.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from nccl import _backend, _faults, _runtime, bindings
from nccl._errors import HIPError, NcclInvalid
from nccl.bindings import DataType, RedOp
from nccl.bindings._internal import calls
from nccl.core._engine.engine import HandleBase, Request, TwoPartCall
from nccl.core._engine.freeing import free_with
from nccl.core._workarounds import direct

# Those that `Reduction._reduce` knows how to make.
_KINDS = ("allreduce", "allreduce_with_bias", "reduce", "reduce_scatter", "reduce_scatterv")
_ALIGNMENT = 16
_SMALLEST_BLOCK = 4096
_HOST_SCALAR = 1
_MANTISSA_BITS: dict[int, int] = {DataType.Float8e4m3: 3, DataType.Float8e5m2: 2}


def reroute(call: Request, faults: Collection[_faults.Fault]) -> Reduction | None:
    """The workaround for a `Request`, if it needs one."""
    if call.op in (RedOp.Prod, RedOp.Max, RedOp.Min):
        return None
    if call.record.kind not in _KINDS:
        raise NcclInvalid(f"this RCCL may get fp8 wrong in {call.record.kind}: use a wider dtype.")
    reduction = Reduction(call, call.op == RedOp.Avg and _faults.FP8_MEAN_HALVED in faults)
    if _faults.FP8_UNALIGNED_SUM in faults and not reduction.is_aligned:
        reduction.scratch = Scratch.of(call.handle)
    return reduction if reduction.scratch or reduction.rescaled else None


class Reduction(TwoPartCall):
    """One call, whose send buffer is a run of parts: one, or one for each rank."""

    def __init__(self, call: Request, rescaled: bool) -> None:
        self.call, self.kind, handle = call, call.record.kind, call.handle
        self.rescaled = rescaled
        self.scratch: Scratch | None = None
        scatters = self.kind.startswith("reduce_scatter")
        self.counts = call.send_counts or [call.count] * (handle.nranks if scatters else 1)
        self.own = handle.rank if scatters else 0
        self.recv = call.recv if call.record.root in (None, handle.rank) else 0
        self.bias = call.bias
        self._block: Block | None = None
        self._result = self._stream = 0

    @property
    def is_aligned(self) -> bool:
        numbers = self.call.send, self.recv, self.bias, *self.counts
        return not any(self.counts) or not any(number % _ALIGNMENT for number in numbers)

    def __call__(self, comm: int, stream: int) -> None:
        _backend.get().on_device(self.call.handle.device, lambda: self._start(comm, stream))

    def _start(self, comm: int, stream: int) -> None:
        if not self.scratch:
            self._reduce(self.call.send, self.recv, self.bias, self.counts, comm, stream)
            return
        runtime = self.scratch.runtime
        padded = [-(-count // _ALIGNMENT) * _ALIGNMENT for count in self.counts]
        self._block = self.scratch.take(sum(padded) * (2 if self.bias else 1), stream)
        *starts, end = _starts(self._block.address, padded)
        for start, source, count in zip(
            starts, _starts(self.call.send, self.counts), self.counts, strict=False
        ):
            runtime.copy_on(stream, start, source, count)
        if self.bias:
            runtime.copy_on(stream, end, self.bias, self.call.count)
        self._result, self._stream = starts[self.own], stream
        self._reduce(starts[0], self._result, end, padded, comm, stream)

    def after_launch(self) -> None:
        """Copy the result to where it belongs."""
        _backend.get().on_device(self.call.handle.device, self._finish)

    def _finish(self) -> None:
        block, self._block = self._block, None
        if self.scratch and block:
            if self.recv:
                count = self.counts[self.own]
                self.scratch.runtime.copy_on(self._stream, self.recv, self._result, count)
            self.scratch.give_back(block, self._stream)

    def _reduce(
        self, send: int, recv: int, bias: int, counts: list[int], comm: int, stream: int
    ) -> None:
        with self._operator(comm) as op:
            how = counts[0], self.call.datatype, op
            if self.kind == "allreduce":
                calls.all_reduce(send, recv, *how, comm, stream)
            elif self.kind == "allreduce_with_bias":
                calls.all_reduce_with_bias(send, recv, *how, comm, stream, bias)
            elif self.kind == "reduce":
                calls.reduce(send, recv, *how, self.call.record.root or 0, comm, stream)
            elif self.kind == "reduce_scatter":
                calls.reduce_scatter(send, recv, *how, comm, stream)
            else:
                starts = _starts(send, counts)
                direct.reduce_to_each(starts, counts, recv, self.own, *how[1:], comm, stream)

    @contextmanager
    def _operator(self, comm: int) -> Iterator[int]:
        if not self.rescaled:
            yield self.call.op
            return
        datatype = self.call.datatype
        scale = ctypes.c_uint8(_nearest_fnuz(1 / self.call.handle.nranks, _MANTISSA_BITS[datatype]))
        op = bindings.red_op_create_pre_mul_sum(
            ctypes.addressof(scale), datatype, _HOST_SCALAR, comm
        )
        try:
            yield op
        finally:  # A call has its own copy of the operator, even in a group.
            bindings.red_op_destroy(op, comm)


def _starts(first: int, counts: list[int]) -> list[int]:
    """Where each part starts, and then where the last ends."""
    return list(itertools.accumulate(counts, initial=first))


def _nearest_fnuz(value: float, mantissa_bits: int) -> int:
    """The byte for a number from 0 to 1."""
    bias = 2 ** (6 - mantissa_bits)
    exponent = max(math.frexp(value)[1] - 1 + bias, 1)
    return (exponent - 1 << mantissa_bits) + round(value * 2 ** (bias - exponent + mantissa_bits))


class Block(NamedTuple):
    address: int
    size: int
    last_use: int  # an event; 0 for a block that a graph keeps


class Scratch:
    """A communicator's spare GPU memory, which is freed with it.

    HIP's own stream-ordered allocator would suit, but it loses data in ROCm 7.2.
    """

    def __init__(self, device: int) -> None:
        self.runtime = _runtime.require()
        self._all: list[Block] = []
        self._idle: dict[int, list[Block]] = {}
        free_with(self, device, partial(_free, self.runtime, self._all))

    @classmethod
    def of(cls, handle: HandleBase) -> Scratch:
        found = next((each for each in handle.kept if isinstance(each, cls)), None)
        if found is None:
            handle.kept.append(found := cls(handle.device))
        return found

    def take(self, needed: int, stream: int) -> Block:
        size = max(1 << (needed - 1).bit_length(), _SMALLEST_BLOCK)
        capturing = self.runtime.is_capturing(stream)
        if not capturing and (idle := self._idle.get(size)):
            block = idle.pop()
            self.runtime.wait_event(stream, block.last_use)
            return block
        with self.runtime.relaxed_capture():
            address = self.runtime.malloc(size)
        self._all.append(Block(address, size, 0 if capturing else self.runtime.create_event()))
        return self._all[-1]

    def give_back(self, block: Block, stream: int) -> None:
        if block.last_use:
            self.runtime.record_event(block.last_use, stream)
            self._idle.setdefault(block.size, []).append(block)


def _free(runtime: _runtime.Runtime, blocks: list[Block]) -> None:
    for block in blocks:
        with suppress(HIPError):
            runtime.free(block.address)
            if block.last_use:
                runtime.destroy_event(block.last_use)
