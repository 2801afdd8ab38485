"""Which workarounds one communicator needs, and which of them each call takes."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from nccl import _faults, _library
from nccl.bindings._internal import calls, symbols
from nccl.core._engine.engine import Request, release_after_group
from nccl.core._workarounds import direct, fp8_sums, lone_bias, own_stream
from nccl.core._workarounds.direct import Workaround
from nccl.core.typing import AVG, BFLOAT16, FLOAT8E4M3, FLOAT8E5M2, MAX, MIN, SUM

_BUILT_AS_ALLTOALL = ("alltoall", "gather", "scatter")
_MAY_BE_SENDS = (*_BUILT_AS_ALLTOALL, "alltoallv", "allgather", "reduce_scatter")
_BIASED = "allreduce_with_bias"
_FP8 = (FLOAT8E4M3, FLOAT8E5M2)
_EXTREMES = (MAX, MIN)
_PRE_MUL_SUM = 5  # and every code above it
_LARGEST_SOUND_BIAS = 512 * 2**20
_WARP_SPEED_FROM = 128 * 2**20


class Workarounds:
    """What the engine must do for this library on this GPU. With no fault, nothing."""

    def __init__(self, device: int, nranks: int, may_return_early: bool) -> None:
        stack = _faults.stack_on(device)
        self.device, self.nranks, self._gpu = device, nranks, stack.gpu if stack else ""
        self._faults = has = {fault for fault in _faults.TABLE if stack and fault.affects(stack)}
        self.may_return_early = may_return_early
        #: `take_stream` must precede each call on another stream than the last.
        self.follows_streams = _faults.LAST_STREAM_REUSED in has
        self.take_stream = own_stream.UsedStreams().take
        #: The communicator's GPU must be current during a call.
        self.needs_device = _faults.DIRECT_KERNELS_NEED_DEVICE in has and nranks > 1
        #: The kinds of call that may return Success while they are in progress.
        early = may_return_early and _faults.EARLY_SUCCESS in has
        self.succeeds_early = _MAY_BE_SENDS if early else ()
        # `reroute` sees each call of these kinds, and each reduction of these types or by these
        # operations, as the library's codes. The code 5 stands for any pre-multiplied sum.
        self.kinds: list[str] = []
        self.datatypes: list[int] = []
        self.ops: list[int] = []

        self._lacks_bias = _faults.lacks_bias_kernels(device)
        if self._lacks_bias or _faults.LARGE_BIAS_WRONG in has or (nranks == 1 and has):
            self.kinds.append(_BIASED)
        if nranks == 1:
            # A mean is then a copy. For fp8, libraries lack the kernel that would scale it by 1.
            self.ops.append(AVG)
            if _faults.LONE_ALLTOALL_HANGS in has:
                self.kinds += _BUILT_AS_ALLTOALL
            if _faults.LONE_TAIL_UNWRITTEN in has:
                self.ops.append(_PRE_MUL_SUM)
            if _faults.LONE_FP8_KERNEL_MISSING in has:
                self.datatypes += _FP8
        else:
            if _faults.BFLOAT16_EXTREMES in has:
                self.ops += _EXTREMES
            if has & {_faults.FP8_MEAN_HALVED, _faults.FP8_UNALIGNED_SUM}:
                self.datatypes += _FP8
            if _faults.DIRECT_ALLTOALL_RACES in has and direct.may_have_kernels(nranks):
                self.kinds.append("alltoall")
            scatters = _faults.DIRECT_REDUCE_SCATTER_WRONG in has
            if stack and scatters and direct.may_scatter_directly(stack, nranks):
                self.kinds.append("reduce_scatter")
            if _faults.GROUPED_ALLGATHERS_CRASH in has and nranks == 8 and _has_warp_speed():
                self.kinds.append("allgather")
        self._layout = direct.Layout()
        self._large_allgathers: list[int] = []  # in the open group

    def reroute(self, call: Request) -> Workaround | None:
        """Refuse a `Request`, or say how else to make it, or let it pass. Nothing has run yet."""
        kind = call.record.kind
        if self.nranks > 1 and kind in self.kinds:
            if kind == "alltoall":
                return direct.alltoall(call, self._gpu, self._layout)
            if kind == "reduce_scatter":
                return direct.reduce_scatter(call, self._layout)
            if kind == "allgather":
                return self._check_allgather(call)
        if kind in _BUILT_AS_ALLTOALL:
            send, recv, count, datatype = call.send, call.recv, call.count, call.datatype
            return lambda comm, on: calls.broadcast(send, recv, count, datatype, 0, comm, on)
        if kind == _BIASED:
            self._check_bias(call)
        if self.nranks == 1:
            return self._reduce_alone(call)
        if call.datatype in _FP8:
            return fp8_sums.reroute(call, self._faults)
        extreme = call.datatype == BFLOAT16 and call.op in _EXTREMES
        if extreme and _faults.BFLOAT16_EXTREMES in self._faults:
            raise _faults.BFLOAT16_EXTREMES.refusal(
                "Reduce float32, or install ROCm 7.2.1 or 7.12."
            )
        return None

    def check_group(self, allreduces: list[Request]) -> None:
        """Refuse a group's all-reduces, with and without a bias, if the library would mix them."""
        if self.nranks == 1 or _faults.GROUP_SHARES_BIAS not in self._faults:
            return
        alike = collections.defaultdict(list)
        for call in allreduces:
            kernel = MAX if call.op in _EXTREMES else min(call.op, AVG)
            if call.count:
                alike[call.datatype, kernel].append((_nbytes(call), call.bias))
        for sizes in alike.values():
            # It joins calls within four times each other's size, which it knows only roughly.
            for (size, bias), (next_size, next_bias) in itertools.pairwise(sorted(sizes)):
                if bias != next_bias and next_size < max(8 * size, 4096):
                    remedy = "Make each allreduce_with_bias outside the group, or in its own."
                    raise _faults.GROUP_SHARES_BIAS.refusal(remedy)

    def _check_allgather(self, call: Request) -> None:
        size = _nbytes(call) * self.nranks
        if not call.grouped or size < _WARP_SPEED_FROM:
            return
        if self._large_allgathers and self._layout.neighbours(call.handle) in (0, self.nranks):
            remedy = "Make each outside the group, or set RCCL_WARP_SPEED_AUTO=0 on every rank."
            raise _faults.GROUPED_ALLGATHERS_CRASH.refusal(remedy)
        self._large_allgathers.append(size)
        release_after_group(self._large_allgathers.clear)

    def _check_bias(self, call: Request) -> None:
        remedy = "Call allreduce, and add the bias yourself."
        if self._lacks_bias:
            symbols.need("ncclAllReduceWithBias")
            remedy += f' On this {self._gpu}, supports("{_BIASED}") says so beforehand.'
            raise _faults.NO_BIAS_KERNELS.refusal(remedy)
        large = self.nranks > 1 and _nbytes(call) > _LARGEST_SOUND_BIAS
        if large and _faults.LARGE_BIAS_WRONG in self._faults:
            raise _faults.LARGE_BIAS_WRONG.refusal("Make calls of at most 512 MiB.")

    def _reduce_alone(self, call: Request) -> Workaround | None:
        """On one rank, every kind of reduction is an all-reduce, and a mean is a sum."""
        op = SUM if call.op == AVG else call.op
        bias = call.bias
        needs_kernel = bool(bias) or op >= _PRE_MUL_SUM
        if not needs_kernel and op == call.op:
            return None
        if bias:
            symbols.need("ncclAllReduceWithBias")
        fp8 = call.datatype in _FP8
        if needs_kernel and fp8 and _faults.LONE_FP8_KERNEL_MISSING in self._faults:
            raise _faults.LONE_FP8_KERNEL_MISSING.refusal("Use a wider dtype on one rank.")
        on_cpu = bias and _faults.LONE_BIAS_DROPPED in self._faults
        if on_cpu and fp8:
            raise _faults.LONE_BIAS_DROPPED.refusal("For fp8, add it yourself.")

        count = call.send_counts[0] if call.send_counts else call.count
        send, recv, datatype, size = call.send, call.recv, call.datatype, call.element.part_size
        split = needs_kernel and _faults.LONE_TAIL_UNWRITTEN in self._faults
        parts = list(_whole_blocks(count, size)) if split else [(0, count)]

        def reduce(comm: int, stream: int) -> None:
            for start, length in parts:
                arguments = send + start, recv + start, length, datatype, op, comm, stream
                if bias and not on_cpu:
                    calls.all_reduce_with_bias(*arguments, bias + start)
                else:
                    calls.all_reduce(*arguments)

        if on_cpu:
            return lone_bias.applied_after(reduce, call)
        return reduce


def _whole_blocks(count: int, size: int) -> Iterator[tuple[int, int]]:
    """The byte offsets and counts of calls that the one-rank kernel covers to their ends.

    It gives each of its blocks an equal share, rounded down and then up to 16 bytes.
    """

    def covered(count: int) -> int:
        blocks, pack = min(32, -(-count * size // 16384)), 16 // size
        return blocks * -(-(count // blocks) // pack) * pack

    done = 0
    while length := count - done:
        while covered(length) < length:
            length = covered(length)
        yield done * size, length
        done += length


def _nbytes(call: Request) -> int:
    return call.count * call.element.part_size


def _has_warp_speed() -> bool:
    """Only a build with it holds the name of its variable."""
    name = "RCCL_WARP_SPEED_AUTO"
    return bool(_faults.parameter(name, 1)) and _library.holds_text(_library.load().path, name)
