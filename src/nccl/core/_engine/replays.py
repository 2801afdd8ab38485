"""Seeing whether the replay of a GPU graph has got stuck in a communicator's calls.

A replay runs none of our code. So a captured graph gets two more nodes, which write to pinned
memory: one before its first call on the communicator, and one after its last. Events would not do,
since they tell only of the newest replay, and a program may queue thousands.
"""

from __future__ import annotations

import ctypes
from contextlib import suppress

from nccl import _runtime
from nccl._errors import HIPError


class Replays:
    def __init__(self) -> None:
        self._runtime = runtime = _runtime.require()
        with runtime.relaxed_capture():
            self._address = runtime.malloc_pinned(2)  # never freed: a graph may outlive us
        # The first node sets both. The last clears `running`, and we clear `new`.
        self._running, self._new = (ctypes.c_bool.from_address(self._address + n) for n in (0, 1))
        self._running.value = False
        self._capture: int | None = None
        self._end: list[int] = []  # that capture's last node of ours, and those that it follows
        self._last_call: list[int] = []

    def before_calls(self, stream: int) -> None:
        capture = self._runtime.capture_on(stream).id
        if capture != self._capture:
            self._runtime.fill_on(stream, self._address, 1, 2)
            self._capture, self._end = capture, []

    def after_calls(self, stream: int) -> None:
        """Move the last node behind these calls. Nothing in the graph waits for that node."""
        runtime = self._runtime
        _, graph, calls = runtime.capture_on(stream)
        if not self._end:
            runtime.fill_on(stream, self._address, 0, 1)
            self._end = runtime.capture_on(stream).last_nodes
            runtime.set_last_nodes(stream, calls)
        else:
            for node in set(calls) - set(self._last_call):
                runtime.add_edge(graph, node, self._end[0])
            # A graph that allocates memory lets no edge go, and is right with more of them.
            with suppress(HIPError):
                for node in set(self._last_call) - set(calls):
                    runtime.remove_edge(graph, node, self._end[0])
        self._last_call = calls

    def is_in_same_replay(self) -> bool:
        """Whether a replay is under way that was so when this was last asked."""
        if self._new.value:
            self._new.value = False
            return False
        return self._running.value
